"""Process-wide settings that speed models up on a CPU.

They cannot be undone, so the command line applies them and a Python call does not.
"""

import os

from vnpipe.execution.process.allocator import retain_freed_blocks


def tune_process() -> None:
    """Call this before importing PyTorch, whose OpenMP reads its settings once."""
    # By default idle threads spin, and starve the working ones when another process is busy.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    retain_freed_blocks()
