"""A decoded frame, which is converted only to the forms that some feature reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import av
import numpy as np
from numpy.typing import NDArray

from vnpipe.pipeline.media.video.scaling import FrameScaler, RgbFrame, fit_pixel_count


@dataclass(frozen=True)
class SourceFrame:
    seconds: float  # after the video's first frame
    scale_frame: Callable[[], RgbFrame]
    convert_frame: Callable[[], NDArray[np.uint8]]
    resize_frame: Callable[[int], NDArray[np.uint8]] | None = None  # faster than resizing `image`
    # By feature: the result of its extractor's `prepare_frame`, if that was called in advance.
    prepared_images: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    @classmethod
    def from_decoded(cls, seconds: float, frame: av.VideoFrame, scaler: FrameScaler) -> Self:
        return cls(
            seconds,
            partial(scaler, frame),
            partial(scaler.convert_frame, frame),
            partial(scaler.resize_frame, frame),
        )

    @classmethod
    def from_rgb(cls, seconds: float, rgb: RgbFrame) -> Self:
        """Return a frame whose source pixels are the scaled ones."""
        return cls(seconds, lambda: rgb, lambda: rgb.transpose(1, 2, 0))

    @cached_property
    def rgb(self) -> RgbFrame:
        """The frame at the recipe's size, (3, size, size)."""
        return self.scale_frame()

    @cached_property
    def image(self) -> NDArray[np.uint8]:
        """The source's upright RGB pixels, (H, W, 3). All features share them: it is read-only."""
        image = self.convert_frame()
        image.flags.writeable = False
        return image

    def resize_image(self, pixel_count: int) -> NDArray[np.uint8]:
        """Return `image` with about `pixel_count` pixels, and the same aspect ratio."""
        if self.resize_frame is not None:
            return self.resize_frame(pixel_count)
        height, width = self.image.shape[:2]
        frame = av.VideoFrame.from_ndarray(np.array(self.image), "rgb24")
        resized = frame.reformat(*fit_pixel_count(width, height, pixel_count), threads=1)
        return np.asarray(resized.to_ndarray(), np.uint8)
