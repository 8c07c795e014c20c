"""Atomic writes and locks."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from vnpipe import InputError, VnpipeError
from vnpipe.stores import files
from vnpipe.stores.backends.directory import DirectoryBackend

HOLD_LEASE_SCRIPT = """
import sys, filelock
with filelock.SoftFileLease("lock", lease_duration=float(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def disable_flock(monkeypatch, code=errno.ENOLCK):
    def raise_unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", raise_unsupported)
    monkeypatch.setattr(files, "LEASE_SECONDS", 0.6)
    monkeypatch.setattr(files, "_LEASE_MARGIN_SECONDS", 0.3)


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS])
def test_without_flock_a_store_is_still_locked(monkeypatch, code):
    disable_flock(monkeypatch, code)
    with DirectoryBackend(Path("a.zarr")).acquire_lock():
        assert str(os.getpid()) in Path("a.zarr/catalog/lock").read_text()
    assert not Path("a.zarr").exists()


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lease_is_respected_until_its_holder_stops_renewing_it(monkeypatch, stop_signal):
    """SIGSTOP simulates a holder on another machine, whose termination cannot be observed."""
    disable_flock(monkeypatch)
    arguments = [sys.executable, "-c", HOLD_LEASE_SCRIPT, str(files.LEASE_SECONDS)]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            with (
                pytest.raises(VnpipeError, match="Another process"),
                files.acquire_exclusive_lock(Path("lock"), "a"),
            ):
                pass
            holder.send_signal(stop_signal)
            monkeypatch.setattr(files, "_LEASE_MARGIN_SECONDS", 30)
            with files.acquire_exclusive_lock(Path("lock"), "a"):
                assert str(os.getpid()) in Path("lock").read_text()
        finally:
            holder.kill()


def test_the_empty_file_that_flock_left_does_not_block_a_lease(monkeypatch):
    with files.acquire_exclusive_lock(Path("lock"), "a"):
        pass
    disable_flock(monkeypatch)
    monkeypatch.setattr(files, "_LEASE_MARGIN_SECONDS", 30)
    with files.acquire_exclusive_lock(Path("lock"), "a"):
        assert str(os.getpid()) in Path("lock").read_text()


def test_a_writer_whose_lease_was_taken_over_stops(monkeypatch):
    disable_flock(monkeypatch)
    with (store := DirectoryBackend(Path("a.zarr"))).acquire_lock():
        files.write_text_atomically(Path("a.zarr/catalog/lock"), "another writer")
        with pytest.raises(VnpipeError, match="taken over"):
            for _ in range(200):
                store.delete_file("label/c.0")
                time.sleep(0.05)


def test_the_longest_file_name_is_written():
    files.write_text_atomically(path := Path("é" * 127), "text")
    assert [(child.name, child.read_text()) for child in Path().iterdir()] == [(path.name, "text")]


@pytest.mark.parametrize("name", ["directory", "file/a.html", "a" * 256, "/proc/a.html"])
def test_an_unwritable_path_is_rejected_by_the_check_and_by_the_write(name):
    Path("directory").mkdir()
    Path("file").touch()
    with pytest.raises(InputError, match="Can't write"):
        files.require_writable(Path(name))
    with pytest.raises(VnpipeError, match="Can't write"):
        files.write_text_atomically(Path(name), "text")


def test_a_missing_source_is_not_reported_as_a_write_error():
    with pytest.raises(FileNotFoundError), files.open_atomic_writer(Path("copy")) as file:
        file.write(DirectoryBackend(Path()).read("missing"))
    assert not list(Path().iterdir())


def test_checking_a_writable_path_creates_nothing():
    files.require_writable(Path("new/directory/a.html"))
    files.require_writable(Path(), is_directory=True)
    assert not list(Path().iterdir())
