"""The allowed values of recipe settings. `--help` imports these without msgspec."""

from typing import Literal

from vnpipe.errors import InputError

FrameCount = int | Literal["all"]
Fit = Literal["head", "center", "spread"]
FlowMethod = Literal["farneback", "dis", "tvl1"]


def parse_frame_count(text: str) -> FrameCount:
    """Return the value of `--frames`."""
    try:
        return "all" if text.lower() == "all" else int(text)
    except ValueError:
        raise InputError(f"--frames takes `all` or an integer, not {text}.") from None


def check_frame_rate(option: str, fps: float | None) -> None:
    """Raise `InputError` if `fps`, the value of `option`, is given and out of range."""
    if fps is not None and not 0.01 <= fps <= 1000:
        raise InputError(f"{option} takes a number from 0.01 to 1,000, not {fps}.")
