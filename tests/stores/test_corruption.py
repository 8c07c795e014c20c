"""Detection and repair of corrupt files in a Zarr store."""

import os
import shutil

import numpy as np
import pytest
from synthetic_videos import (
    extract_and_open,
    read_file_contents,
    run_cli_subprocess,
    write_class_directories,
)

import vnpipe
from vnpipe import DamagedStoreError
from vnpipe.stores.backends.directory import DirectoryBackend

CORRUPTION_KINDS = ["deleted", "emptied", "truncated", "altered", "swapped"]


def corrupt_file(path, kind, rng, other_path=None):
    """Corrupt a file without changing its timestamps, as a disk error does."""
    data, status = bytearray(path.read_bytes()), path.stat()
    if kind == "deleted":
        return path.unlink()
    if kind == "altered":
        data[rng.integers(len(data))] ^= 1 << rng.integers(8)
    if kind == "swapped":
        data, other_data = other_path.read_bytes(), data
        other_path.write_bytes(other_data)
    path.write_bytes(
        {"emptied": b"", "truncated": data[: rng.integers(1, len(data))]}.get(kind, data)
    )
    return os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def read_all_features(root):
    store = vnpipe.open_store(root)
    return [
        store.read(name, index).tobytes() for name in store.features for index in range(len(store))
    ]


@pytest.mark.parametrize("seed", range(2))
def test_corrupt_shards_are_reported_rejected_and_repaired(source, seed):
    rng = np.random.default_rng(seed)
    _, store = extract_and_open(
        write_class_directories(source, clips_per_class=30, frames=12), size=64
    )
    root, expected_values = store.path, read_all_features(store.path)
    distinct_features = ["flow", "pseudo_flow", "keyframes", "fingerprint"]  # unlike `envelope`
    rows, expected = iter(rng.permutation(len(store)).tolist()), set()
    for kind in CORRUPTION_KINDS * 10:
        feature = str(rng.choice(distinct_features if kind == "swapped" else store.features))
        corrupt_rows = [next(rows) for _ in range(2 if kind == "swapped" else 1)]
        paths = [next(root.glob(f"{feature}/c.{row}.*")) for row in corrupt_rows]
        corrupt_file(paths[0], kind, rng, paths[-1])
        expected |= {(store.clip_ids[row], feature) for row in corrupt_rows}
        with pytest.raises(DamagedStoreError, match=store.clip_ids[corrupt_rows[0]]):
            store.read(feature, corrupt_rows[0])

    verification = vnpipe.verify(root, quiet=True)
    assert {(corrupt.clip_id, corrupt.feature) for corrupt in verification.damaged} == expected
    marked_store = vnpipe.open_store(root)
    assert len(marked_store.select_clips(marked_store.features)) == 0
    for feature in marked_store.features:
        corrupt_ids = {clip_id for clip_id, name in expected if name == feature}
        assert (
            set(marked_store.select_clips([feature]).clip_ids) == set(store.clip_ids) - corrupt_ids
        )
    assert not vnpipe.verify(root, quiet=True).ok
    extract_and_open(source, size=64)
    assert vnpipe.verify(root, quiet=True).ok
    assert read_all_features(root) == expected_values


def test_a_corrupt_table_or_catalog_is_rejected_and_repaired(clips, tmp_path):
    _, store = extract_and_open(clips)
    expected_values, rng = read_all_features(store.path), np.random.default_rng(0)
    for index, (path, data) in enumerate(sorted(read_file_contents(store.path).items())):
        key = path.relative_to(store.path)
        is_shard = key.parts[0] in store.features and key.name != "zarr.json"
        if not data or is_shard or key.name == "README.md":
            continue
        copy_path = shutil.copytree(store.path, tmp_path / f"{index}.zarr")
        corrupt_file(copy_path / key, CORRUPTION_KINDS[index % 4], rng)
        with pytest.raises(DamagedStoreError, match="vnpipe verify"):
            vnpipe.open_store(copy_path)
        assert vnpipe.verify(copy_path, quiet=True).damaged_tables == [str(key)]
        assert read_all_features(copy_path) == expected_values


def test_verify_reports_the_clip_and_extract_repairs_it(clips):
    root = extract_and_open(clips)[0].store
    corrupt_file(next(root.glob("flow/c.1.*")), "altered", np.random.default_rng(0))
    process = run_cli_subprocess("verify", root)
    assert process.returncode == 1
    assert "Damaged: fight/1.mp4: flow/c.1.0.0.0.0 fails its checksum" in process.stdout
    assert "Extracted 1 clip " in run_cli_subprocess("extract", clips, "--out", root).stdout
    assert run_cli_subprocess("verify", root).returncode == 0


def test_extract_repairs_missing_and_modified_files_without_verify(clips):
    expected_values = read_all_features(root := extract_and_open(clips)[0].store)
    next(root.glob("flow/c.0.*")).unlink()
    altered = next(root.glob("envelope/c.2.*"))
    altered.write_bytes(altered.read_bytes()[::-1])
    assert extract_and_open(clips)[0].extracted == 2
    assert read_all_features(root) == expected_values


def test_verify_does_not_modify_a_locked_store(clips):
    root = extract_and_open(clips)[0].store
    next(root.glob("flow/c.0.*")).unlink()
    before = read_file_contents(root)
    with DirectoryBackend(root).acquire_lock():
        process = run_cli_subprocess("verify", root)
    assert process.returncode == 1
    assert "could not be marked" in process.stdout
    assert read_file_contents(root) == before
