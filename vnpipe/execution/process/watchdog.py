"""The timeout for one clip, enforced inside the worker.

A hang in native code never returns to Python, so only terminating the process stops it. The default
action of SIGALRM does that, and the scheduler then sees a worker crash.
"""

import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

from vnpipe.errors import WorkerLostError

STALL_TIMEOUT_SECONDS = 60.0  # between two heartbeats
_MAX_TIMER_SECONDS = 1e8  # `setitimer` rejects infinity

_active_timeout: tuple[float, float] | None = None  # the clip's start time, and its timeout


@contextmanager
def enforce_timeout(timeout_seconds: float) -> Iterator[None]:
    """Limit the block to `timeout_seconds`. The process is killed if heartbeats stop."""
    global _active_timeout
    _active_timeout = time.monotonic(), timeout_seconds
    try:
        # Not limited to `timeout_seconds`, because imports may precede the first heartbeat.
        with kill_after(STALL_TIMEOUT_SECONDS):
            yield
    finally:
        _active_timeout = None


@contextmanager
def kill_after(seconds: float) -> Iterator[None]:
    """Kill the process if the block runs for `seconds`."""
    signal.setitimer(signal.ITIMER_REAL, min(seconds, _MAX_TIMER_SECONDS))
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def send_heartbeat() -> None:
    """Restart the stall timer, or raise `WorkerLostError` if the clip's timeout has expired."""
    if _active_timeout is not None:
        start_time, timeout_seconds = _active_timeout
        if time.monotonic() - start_time > timeout_seconds:
            raise WorkerLostError(
                f"clip timed out after {timeout_seconds:g} s; increase --time-limit"
            )
        signal.setitimer(signal.ITIMER_REAL, min(timeout_seconds, STALL_TIMEOUT_SECONDS))
