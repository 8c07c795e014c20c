"""Library versions, and the process-wide settings that vnpipe must not change."""

import gc
import importlib.metadata
import subprocess
import sys
from contextlib import ExitStack

import cv2
import pytest

from vnpipe.execution.process.garbage_collection import pause_garbage_collection
from vnpipe.execution.process.library_versions import get_library_versions


@pytest.mark.parametrize("distribution", ["opencv-python", None])
def test_any_opencv_distribution_has_a_version(monkeypatch, distribution):
    def get_version(name):
        if name != distribution:
            raise importlib.metadata.PackageNotFoundError(name)
        return "4.10.0"

    monkeypatch.setattr(importlib.metadata, "version", get_version)
    expected = {distribution: "4.10.0"} if distribution else {"opencv": cv2.__version__}
    assert get_library_versions(["opencv"]) == expected


def test_overlapping_pauses_restore_garbage_collection():
    with ExitStack() as second_pause:
        with pause_garbage_collection():
            second_pause.enter_context(pause_garbage_collection())
        assert not gc.isenabled()
    assert gc.isenabled()


COMPARE_SETTINGS_SCRIPT = """
import faulthandler, gc, logging, os, pathlib, resource, signal, sys
import numcodecs.blosc, vnpipe

def get_settings():
    return {
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "collector": (gc.isenabled(), gc.get_freeze_count()),
        "blosc": numcodecs.blosc.use_threads,
        "logging": (logging.root.level, logging.root.handlers[:]),
        "file limit": resource.getrlimit(resource.RLIMIT_NOFILE),
        "faulthandler": faulthandler.is_enabled(),
    }

sys.path.append(pathlib.Path("notebooks"))
original_settings = get_settings()
vnpipe.extract("videos", out="a.zarr", size=32, features="envelope", quiet=True)
vnpipe.copy("a.zarr", "a.h5", quiet=True)
vnpipe.open_store("a.h5").read("envelope", 0)
print([name for name, value in get_settings().items() if value != original_settings[name]])
"""


def test_library_calls_change_no_process_setting(clips):
    command = [sys.executable, "-c", COMPARE_SETTINGS_SCRIPT]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("[]\n", "")
