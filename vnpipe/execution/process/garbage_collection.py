"""Disabling the cyclic garbage collector during work that allocates many long-lived objects."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()
_pause_count = 0  # across threads: the first pause saves the caller's setting, the last restores it
_was_enabled = False


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector inside the block. Blocks may overlap, in any threads."""
    global _pause_count, _was_enabled
    with _lock:
        if not _pause_count:
            _was_enabled = gc.isenabled()
            gc.disable()
        _pause_count += 1
    try:
        yield
    finally:
        with _lock:
            _pause_count -= 1
            if not _pause_count and _was_enabled:
                gc.enable()
