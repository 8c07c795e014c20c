"""A task that fails on request, as a decoder might. Workers import it by name."""

import ctypes
import os
import signal
import time
from pathlib import Path

from vnpipe.execution.process.watchdog import send_heartbeat


def inject_fault(fault):
    """Cause the named `fault`. Return HOME for "home", and any other value unchanged."""
    send_heartbeat()
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        ctypes.PyDLL(None).sleep(600)  # native code that holds the GIL
    while fault == "slow":
        time.sleep(0.05)
        send_heartbeat()
    if fault == "raise":
        raise ValueError("invalid file")
    return os.environ["HOME"] if fault == "home" else fault


def simulate_crashes(crash_count, counter_path):
    """Crash in the first `crash_count` attempts, then return the number of the attempt."""
    with Path(counter_path).open("ab") as counter:
        counter.write(b".")
        attempt = counter.tell()
    return inject_fault("crash" if attempt <= crash_count else attempt)


def describe_worker(_):
    """Return the process id and the visible GPUs, slowly enough that other workers get tasks."""
    time.sleep(0.01)
    return os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")
