"""The extraction settings that determine the values of the feature arrays."""

from collections.abc import Mapping
from typing import Any, Self, get_args

import msgspec
import numpy as np

from vnpipe.errors import InputError
from vnpipe.stores.catalog.recipe_choices import Fit, FlowMethod, FrameCount, check_frame_rate

MAX_FRAMES = 10_000
MIN_SIZE, MAX_SIZE = 16, 1024


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The extraction settings that all clips of a store share.

    Attributes:
        frames: Frames per clip, after trimming or padding, or "all" if each clip keeps its own
            length. `extract` defaults to the mean length.
        size: Width and height of a stored frame, in pixels.
        fit: Which frames a longer clip keeps: "head", "center" or "spread".
        fps: Maximum frame rate, or None for each video's frame rate.
        flow: Optical flow method: "farneback", "dis" or "tvl1".
    """

    # A renamed field must keep its serialized key: `msgspec.field(name=...)`.
    frames: FrameCount = 2
    size: int = 224
    fit: Fit = "head"
    fps: int | float | None = None  # `int` keeps 10 from being serialized again as 10.0
    flow: FlowMethod = "farneback"

    def __post_init__(self) -> None:
        for option, value, minimum, maximum in (
            ("--frames", 2 if self.frames == "all" else self.frames, 2, MAX_FRAMES),
            ("--size", self.size, MIN_SIZE, MAX_SIZE),
        ):
            if not isinstance(value, int) or not minimum <= value <= maximum:
                alternative = "`all` or " if option == "--frames" else ""
                raise InputError(
                    f"{option} takes {alternative}an integer from {minimum} to {maximum:,}, "
                    f"not {value}."
                )
        for option, choice, choices in (
            ("--fit", self.fit, get_args(Fit)),
            ("--flow", self.flow, get_args(FlowMethod)),
        ):
            if choice not in choices:
                raise InputError(f"{option} takes {', '.join(choices)}; not {choice}.")
        check_frame_rate("--fps", self.fps)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Return the recipe that `to_dict` serialized as `values`."""
        return msgspec.convert(values, cls)

    @property
    def fixed_frames(self) -> int:
        """`frames`, for a recipe that cannot be `--frames all`, such as a run's."""
        assert self.frames != "all"
        return self.frames

    def to_dict(self) -> dict[str, Any]:
        """Return the settings by serialized key, as JSON values."""
        return dict(msgspec.to_builtins(self, enc_hook=np.generic.item))

    def __str__(self) -> str:
        rate = f"at most {self.fps:g} fps" if self.fps else "source frame rate"
        shape = f"{self.frames} frames of {self.size}x{self.size}"
        fit = "" if self.frames == "all" else f", fit {self.fit}"
        return f"{shape}{fit}, {rate}, {self.flow} flow"
