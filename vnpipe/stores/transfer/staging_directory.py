"""The hidden directory in which a single-file store is built. Its lock also locks that file."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vnpipe.errors import InputError, VnpipeError
from vnpipe.stores.backends.base import LOCK_KEY
from vnpipe.stores.backends.directory import DirectoryBackend
from vnpipe.stores.catalog.catalog import CATALOG_KEY, Catalog
from vnpipe.stores.formats.base import StoreFormat
from vnpipe.stores.formats.zarr_format import ZarrFormat
from vnpipe.stores.locations import Location, create_format, is_single_file
from vnpipe.stores.writer import clean_up_job

# Written by `extract`: the signature of the file that the staging directory updates.
UNPACKED_KEY = "catalog/unpacked"


def get_staging_directory(target: Path) -> DirectoryBackend:
    return DirectoryBackend(target.with_name(f".{target.name}.staging"), display_path=target)


def read_staged_catalog(staging: DirectoryBackend) -> Catalog | None:
    with suppress(VnpipeError):
        return ZarrFormat(staging).read_catalog(allow_backup=True)
    return None


def describe_unfinished_job(target: Path) -> str:
    directory = target.with_name(get_staging_directory(target).path.name)
    return (
        f"A job that writes {target} has not finished, and its work is in {directory}. Run that "
        f"`extract` or `copy` again to resume it, or delete {directory} to discard it."
    )


def open_format(location: Location) -> StoreFormat:
    """Like `create_format`, but report an unfinished job if only its staging directory exists."""
    is_missing_file = is_single_file(location) and not location.exists()
    if is_missing_file and (get_staging_directory(Path(location)).path / CATALOG_KEY).exists():
        raise InputError(describe_unfinished_job(Path(location)))
    return create_format(location)


def open_target(target: Path) -> StoreFormat:
    """Open a single-file store that is about to be replaced."""
    store = create_format(target)
    try:
        store.read_catalog_checksum()  # opens the file
    except InputError as error:
        cause = str(error).removesuffix(" Copy it again.")
        raise InputError(f"{cause} To write {target}, delete it first.") from None
    return store


@contextmanager
def lock_staging_directory(target: Path) -> Iterator[DirectoryBackend]:
    """Lock the directory, and delete it on exit, unless an error leaves new features in it."""
    with (staging := get_staging_directory(target)).acquire_lock():
        try:
            yield staging
        except BaseException:
            if has_new_features(staging, target):
                with suppress(VnpipeError):
                    clean_up_job(staging)
            else:
                shutil.rmtree(staging.path, ignore_errors=True)
            raise
        shutil.rmtree(staging.path, ignore_errors=True)


def clear_staging_directory(staging: DirectoryBackend) -> None:
    for key, _, _ in list(staging.list_files()):
        if not key.startswith(LOCK_KEY):
            staging.delete_file(key)


def has_new_features(staging: DirectoryBackend, target: Path) -> bool:
    """Return whether `staging` contains a feature that `target` does not."""
    new_digests = _list_digests(read_staged_catalog(staging))
    with suppress(VnpipeError):
        new_digests -= _list_digests(create_format(target).read_catalog(allow_backup=True))
    return bool(new_digests)


def _list_digests(catalog: Catalog | None) -> set[tuple[str, str]]:
    clips = catalog.clips if catalog else []
    return {(clip.clip_id, digest) for clip in clips for digest in clip.digests.values()}
