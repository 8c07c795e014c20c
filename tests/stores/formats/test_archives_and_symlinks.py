"""Stores that other tools have zipped, nested in a directory, or filled with symbolic links."""

import os
import shutil
import struct
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from synthetic_videos import extract_and_open, write_class_directories

import vnpipe
from vnpipe import InputError, VnpipeError
from vnpipe.stores.backends.directory import DirectoryBackend

SECRET = b"a private file outside the store"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    return extract_and_open(
        write_class_directories(directory / "videos", clips_per_class=1), directory / "a.zarr"
    )[1]


@pytest.fixture
def received(original):
    return Path(shutil.copytree(original.path, "received.zarr"))


def read_tree(root):
    return {
        path.relative_to(root).as_posix(): path.read_bytes()
        for path in Path(root).rglob("*")
        if path.is_file()
    }


def write_zip(store, prefixes, separator="/", method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("a.zip", "w", method) as archive:
        for key, data in read_tree(store.path).items():
            for prefix in prefixes:
                archive.writestr((prefix + key).replace("/", separator), data)
    return Path("a.zip")


def replace_with_symlink(path, target):
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    path.symlink_to(Path(target).absolute())


@pytest.mark.parametrize(
    ("prefix", "separator", "method"),
    [
        ("a.zarr/", "\\", zipfile.ZIP_DEFLATED),
        ("", "\\", zipfile.ZIP_LZMA),
        ("./sent/a.zarr/", "/", zipfile.ZIP_ZSTANDARD),
    ],
)
def test_a_store_zipped_by_another_program_opens(original, prefix, separator, method):
    verification = vnpipe.verify(write_zip(original, [prefix], separator, method), quiet=True)
    assert (verification.ok, verification.digest) == (True, original.digest)


@pytest.mark.parametrize(
    ("flags", "method", "expected"),
    [(0, 9, "Deflate64"), (0, 98, "PPMd"), (0, 77, "method 77"), (1, 99, "password")],
)
def test_a_zip_that_needs_another_program_reports_the_reason(original, flags, method, expected):
    data = bytearray((path := write_zip(original, ["a.zarr/"])).read_bytes())
    struct.pack_into("<HH", data, data.rindex(b"PK\1\2") + 8, flags, method)  # central directory
    path.write_bytes(data)
    with pytest.raises(InputError, match=f"{expected}.*Unzip it"):
        vnpipe.open_store(path)


def test_a_zip_of_two_stores_lists_both(original):
    with pytest.raises(InputError, match=r"all/test\.zarr, train\.zarr"):
        vnpipe.verify(write_zip(original, ["train.zarr/", "all/test.zarr/"]))
    with zipfile.ZipFile(write_zip(original, ["train.zarr/"]), "a") as archive:
        archive.writestr("test.h5", b"")
    with pytest.raises(InputError, match=r"test\.h5, train\.zarr"):
        vnpipe.copy("a.zip", "b.zarr")


def test_a_store_nested_by_unzipping_opens_and_two_are_listed(original):
    shutil.copytree(original.path, "a.zarr/a.zarr")
    Path("a.zarr/__MACOSX").mkdir()
    assert vnpipe.open_store("a.zarr").digest == original.digest
    shutil.copytree(original.path, "a.zarr/b.zarr")
    with pytest.raises(InputError, match=r"a\.zarr/a\.zarr, a\.zarr/b\.zarr"):
        vnpipe.open_store("a.zarr")


@pytest.mark.parametrize(
    "key", ["label", "flow", "catalog", "catalog/lock", "catalog/spare", "label/c.0", "README.md"]
)
def test_nothing_is_written_or_deleted_through_a_link(original, received, key):
    shutil.copytree(original.path / "catalog", "external")
    for name in "c.0", "zarr.json", "a.0123abcd.partial":
        Path("external", name).write_bytes(SECRET)
    expected = read_tree("external")
    replace_with_symlink(
        received / key, "external" if (received / key).is_dir() else "external/c.0"
    )
    (received / "split/c.0").unlink()  # so that there is something to repair
    for repair in vnpipe.verify, lambda store: vnpipe.copy(original.path, store):
        with suppress(VnpipeError):
            repair(received)
    assert read_tree("external") == expected


def test_a_linked_directory_is_rejected_before_anything_changes(received):
    replace_with_symlink(received / "flow", "moved")
    with (
        pytest.raises(InputError, match="flow is a symbolic link"),
        DirectoryBackend(received).acquire_lock(),
    ):
        pass
    with pytest.raises(InputError, match="outside"):
        DirectoryBackend(received).delete_file("../moved/zarr.json")


def test_a_linked_staging_directory_is_not_cleared(original):
    Path("external").mkdir()
    Path("external/notes.txt").write_bytes(SECRET)
    Path(".b.h5.staging").symlink_to("external")
    with pytest.raises(InputError):
        extract_and_open(original.path.parent / "videos", "b.h5")
    assert read_tree("external") == {"notes.txt": SECRET}


@pytest.mark.filterwarnings("ignore:These additions")
@pytest.mark.parametrize("pattern", ["flow/c*", "README.md", "label/c.0", "notes"])
def test_copy_never_includes_a_file_from_outside_the_store(received, pattern):
    Path("secret").write_bytes(SECRET)
    replace_with_symlink(next(received.glob(pattern), received / pattern), "secret")
    with suppress(VnpipeError):
        vnpipe.copy(received, "sent.zarr", quiet=True)
    assert not any(SECRET in data for data in read_tree("sent.zarr").values())


def test_a_store_whose_files_are_all_links_is_read_and_copied(original):
    shutil.copytree(original.path, "cached.zarr", copy_function=os.symlink)
    assert vnpipe.verify("cached.zarr", quiet=True).ok
    assert vnpipe.copy("cached.zarr", "b.zarr", quiet=True).digest == original.digest


def test_a_named_pipe_is_reported_as_missing_without_blocking(received):
    os.mkfifo(received / "pipe")
    with pytest.raises(FileNotFoundError):
        DirectoryBackend(received).read("pipe")
