"""The embedded Ray's temporary directory, which a later job removes if this job is killed."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

_PREFIX = "vn"
_MAX_PARENT_LENGTH = 20  # Ray's socket paths, which start with it, must fit in 107 bytes
_LOCK_NAME = "vnpipe.lock"
_MARKER_NAME = "vnpipe.owned"  # written under the lock, so a free lock means that the owner died


@contextmanager
def create_ray_directory() -> Iterator[str]:
    """Yield a new directory. When the block exits, kill its daemons and remove it."""
    with (
        tempfile.TemporaryDirectory(
            prefix=_PREFIX, dir=_get_parent_directory(), ignore_cleanup_errors=True
        ) as directory,
        _lock_directory(Path(directory)),
    ):
        Path(directory, _MARKER_NAME).touch()
        try:
            yield directory
        finally:
            _kill_daemons(directory)


def remove_abandoned_ray_directories() -> None:
    """Remove the directories of this user's jobs that were killed."""
    for marker in _get_parent_directory().glob(f"{_PREFIX}*/{_MARKER_NAME}"):
        directory = marker.parent
        with suppress(OSError):  # locked by a running job, or just removed by another job
            if not directory.is_symlink() and directory.stat().st_uid == os.getuid():
                with _lock_directory(directory):
                    shutil.rmtree(directory)


def _lock_directory(directory: Path) -> AbstractContextManager[object]:
    """Return the acquired lock. Raises `TimeoutError` if another process holds it."""
    from filelock import FileLock

    return FileLock(directory / _LOCK_NAME).acquire(blocking=False)


def _get_parent_directory() -> Path:
    default = tempfile.gettempdir()
    return Path(default if len(os.fsencode(default)) <= _MAX_PARENT_LENGTH else "/tmp")


def _kill_daemons(directory: str) -> None:
    """Kill the daemons that use `directory`. `ray.shutdown` misses those of a failed `ray.init`."""
    import psutil

    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(directory in argument for argument in child.cmdline()):
                child.kill()
