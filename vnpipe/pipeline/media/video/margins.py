"""Replacing a video's black bars with those of a model's training clips.

Stores keep their clips' bars, and some datasets have them throughout: every Hockey clip does.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from vnpipe.pipeline.media.video.borders import find_content_bounds
from vnpipe.pipeline.media.video.scaling import Crop, FrameScaler, RgbFrame
from vnpipe.stores.catalog.features.timing import sample_even_indices

if TYPE_CHECKING:
    from vnpipe.stores.reader.base import FeatureReader

_SAMPLE_CLIP_COUNT = 32
_MIN_CLIP_FRACTION = 0.75  # of the clips that must have a bar for it to be used


class Margins(NamedTuple):
    """The thickness of each of two opposite bars, as a fraction of the frame's width or height."""

    horizontal: float = 0.0  # the left and right bars
    vertical: float = 0.0  # the top and bottom bars

    @classmethod
    def from_content(cls, content: Crop | None, width: int, height: int) -> Margins:
        if content is None:
            return cls()
        return cls((1 - content.width / width) / 2, (1 - content.height / height) / 2)


def measure_frame_margins(rgb: RgbFrame) -> Margins:
    """Return the bars of one frame (3, H, W)."""
    _, height, width = rgb.shape
    return Margins.from_content(find_content_bounds([rgb.transpose(1, 2, 0)]), width, height)


def measure_margins(clips: Sequence[tuple[FeatureReader, int]]) -> Margins | None:
    """Return the bars that most of `clips` (store, index) have, or None if that is unknown."""
    indices = np.unique(sample_even_indices(_SAMPLE_CLIP_COUNT, len(clips)))
    clip_margins = [margins for index in indices if (margins := _read_clip_margins(*clips[index]))]
    if not clip_margins:
        return None
    is_common = np.mean(np.greater(clip_margins, 0), axis=0) >= _MIN_CLIP_FRACTION
    return Margins(*(np.median(clip_margins, axis=0) * is_common).tolist())


def _read_clip_margins(store: FeatureReader, index: int) -> Margins | None:
    record = store.clips[index]
    match record.margins:
        case [float(x), float(y)] if 0 <= x < 0.5 and 0 <= y < 0.5:
            return Margins(x, y)
    # Release 0.2.0 and earlier did not record margins, so measure them on a stored frame.
    if features := {"keyframes", "rgb"} & record.digests.keys():
        return measure_frame_margins(store.read(min(features), index, slice(1))[0])
    return None


class MarginScaler(FrameScaler):
    """Scales the region `content` (None: the whole frame), and pads it with black `margins`."""

    def __init__(self, size: int, content: Crop | None, margins: Margins) -> None:
        super().__init__(size, content)
        self._margins, self._chroma_reformatter = margins, VideoReformatter()

    def __call__(self, frame: av.VideoFrame) -> RgbFrame:
        self.inspect_frame(frame)
        max_pixels = (self._size - 1) // 2
        x, y = (min(round(fraction * self._size), max_pixels) for fraction in self._margins)
        rgb = self._scale_frame(frame, self._size - 2 * x, self._size - 2 * y)
        return np.pad(rgb, ((0, 0), (y, y), (x, x))) if x or y else rgb

    def convert_frame(self, frame: av.VideoFrame) -> NDArray[np.uint8]:
        image = super().convert_frame(frame)
        x, y = (
            round(size * fraction / (1 - 2 * fraction))
            for size, fraction in zip(image.shape[1::-1], self._margins, strict=True)
        )
        return np.pad(image, ((y, y), (x, x), (0, 0))) if x or y else image

    def _crop_frame(self, frame: av.VideoFrame, crop: Crop) -> av.VideoFrame:
        # FFmpeg rounds a crop of subsampled chroma to even values, so convert to 4:4:4 first.
        if not frame.format.is_rgb and any(value % 2 for value in crop):
            pixel_format = "yuv444p16le" if frame.format.components[0].bits > 8 else "yuv444p"
            frame = self._chroma_reformatter.reformat(frame, format=pixel_format, threads=1)
        return super()._crop_frame(frame, crop)
