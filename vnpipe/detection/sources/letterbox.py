"""Scalers that replace a source's black bars with those of the training clips."""

import math
from pathlib import Path

import av
import numpy as np

from vnpipe.detection.sources.frames import FrameSampling
from vnpipe.pipeline.media.timing.timeline import Timeline
from vnpipe.pipeline.media.video.borders import detect_content_crop, find_content_crop
from vnpipe.pipeline.media.video.decoder import VideoDecoder
from vnpipe.pipeline.media.video.margins import MarginScaler, measure_frame_margins
from vnpipe.pipeline.media.video.scaling import Crop, FrameScaler, to_upright_image

_SAMPLE_INTERVAL_SECONDS = 1.0
_TOLERANCE_RATIO = 0.02  # of the image's longer side
_UNKNOWN_MARGINS_NOTICE = (
    "black bars were kept, since the run does not record whether its training clips had any; "
    "to remove them, use --crop or put its training store beside the run"
)


def create_file_scaler(
    path: Path, timeline: Timeline, sampling: FrameSampling, crop: Crop | None
) -> FrameScaler:
    """Return the scaler for a video file. With the user's `crop`, bars are not replaced.

    A video no longer than a stored clip, with the training clips' bars, is scaled as in `extract`.
    """
    is_clip = len(timeline) <= sampling.recipe.fixed_frames
    if crop is not None or (is_clip and _has_training_margins(path, timeline, sampling)):
        return FrameScaler(sampling.recipe.size, crop)
    return _create_scaler(sampling, detect_content_crop(path, timeline))


def _has_training_margins(path: Path, timeline: Timeline, sampling: FrameSampling) -> bool:
    """Return whether the training clips have bars, and the first frame has the same ones."""
    if sampling.margins is None or not any(sampling.margins):
        return False
    first_frame = timeline.select_frames(np.arange(1))
    (rgb,) = VideoDecoder(path).decode_rgb(first_frame, FrameScaler(sampling.recipe.size))
    difference = np.subtract(measure_frame_margins(rgb), sampling.margins)
    return bool(np.abs(difference).max() <= _TOLERANCE_RATIO + 0.5 / sampling.recipe.size)


def _create_scaler(sampling: FrameSampling, content_crop: Crop | None) -> FrameScaler:
    if sampling.margins is not None:
        return MarginScaler(sampling.recipe.size, content_crop, sampling.margins)
    scaler = FrameScaler(sampling.recipe.size)
    if content_crop is not None:
        scaler.notices.add(_UNKNOWN_MARGINS_NOTICE)
    return scaler


class BorderTracker:
    """Keeps a live source's `scaler` cropped to the region that has not always been black."""

    def __init__(self, sampling: FrameSampling, crop: Crop | None) -> None:
        self._sampling, self._is_fixed = sampling, crop is not None or sampling.margins is None
        self._next_sample_seconds = -math.inf
        self._max_image = np.zeros((0, 0, 3), np.uint8)
        self._region = Crop(0, 0, 0, 0)
        self._frame_size = 0, 0
        self.scaler = FrameScaler(sampling.recipe.size, crop)

    def update_crop(self, frame: av.VideoFrame, seconds: float) -> bool:
        """Return whether `scaler` was replaced. If so, `frame` must start a new sequence."""
        is_resized = self._frame_size != (frame.width, frame.height)
        if self._is_fixed or (seconds < self._next_sample_seconds and not is_resized):
            return False
        self._next_sample_seconds = seconds + _SAMPLE_INTERVAL_SECONDS
        self._frame_size, image = (frame.width, frame.height), to_upright_image(frame)
        is_resized = image.shape != self._max_image.shape
        self._max_image = image if is_resized else np.maximum(self._max_image, image)
        crop = find_content_crop([self._max_image])
        region = crop or Crop(0, 0, image.shape[1], image.shape[0])
        shift = np.abs(np.subtract(region, self._region)).max()
        if shift <= _TOLERANCE_RATIO * max(self._frame_size) and not is_resized:
            return False
        self._region, self.scaler = region, _create_scaler(self._sampling, crop)
        return True
