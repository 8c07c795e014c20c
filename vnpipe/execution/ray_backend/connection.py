"""Finding a Ray cluster, and connecting to it without changing the caller's process."""

import faulthandler
import logging
import os
import resource
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from vnpipe.errors import VnpipeError
from vnpipe.execution.ray_backend.environment import NO_TELEMETRY_ENVIRONMENT, patch_environment


class RayStartError(VnpipeError):
    """Ray did not start, or could not connect to its cluster. No task has run."""


def is_ray_initialized() -> bool:
    """Return whether this process is connected to Ray, without importing Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def find_cluster_address(address: str | None) -> str | None:
    """Return `address` or `RAY_ADDRESS`, else the address of this machine's cluster, else None.

    Raises `VnpipeError` if a named cluster is unreachable, or if `auto` finds none.
    """
    address = address or os.environ.get("RAY_ADDRESS")
    if address and address != "auto":
        if not _is_reachable(address):
            raise VnpipeError(f"No Ray cluster responds at {address}. Check it with `ray status`.")
        return address
    custom_directory = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR")
    for directory in filter(None, [custom_directory, "/tmp"]):
        path = Path(directory, "ray", "ray_current_cluster")  # written by `ray start`
        if path.is_file() and _is_reachable(local_address := path.read_text().strip()):
            return local_address
    if address:
        raise VnpipeError("No Ray cluster is running on this machine. Start one with `ray start`.")
    return None


def _is_reachable(address: str) -> bool:
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        socket.create_connection((url.hostname, url.port or 0), timeout=10).close()
    except OSError, ValueError:
        return False
    return True


@contextmanager
def connect_to_cluster(address: str) -> Iterator[None]:
    """Connect to the running cluster at `address` for the duration of the block."""
    with patch_environment(NO_TELEMETRY_ENVIRONMENT), init_ray(address):
        yield


@contextmanager
def init_ray(address: str, **options: Any) -> Iterator[None]:
    """Call `ray.init`. On exit, shut Ray down and restore the process settings that it changed."""
    import ray

    with ExitStack() as cleanup:
        # `ray.init` changes the file limit and enables faulthandler; `ray.shutdown` undoes neither.
        file_limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        cleanup.callback(resource.setrlimit, resource.RLIMIT_NOFILE, file_limits)
        if not faulthandler.is_enabled():
            cleanup.callback(faulthandler.disable)
        cleanup.callback(ray.shutdown)
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except Exception as error:  # Ray raises its timeouts as plain `Exception`
            reason = str(error).strip().partition("\n")[0]
            raise RayStartError(f"Ray cannot start or connect at {address}: {reason}") from error
        finally:
            is_main_thread = threading.current_thread() is threading.main_thread()
            if sigterm_handler is not None and is_main_thread:
                signal.signal(signal.SIGTERM, sigterm_handler)  # `ray.init` replaces it
        yield
