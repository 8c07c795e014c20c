"""The images of one step that the encoders see."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from vnpipe.pipeline.extractors.actions.layout import (
    SAMPLES_PER_STEP,
    TIMING,
    MotionStatistics,
    Region,
)
from vnpipe.pipeline.extractors.actions.motion import FLOW_PIXEL_COUNT, find_motion, has_changes
from vnpipe.pipeline.extractors.flow import GrayFrame
from vnpipe.pipeline.media.video.source_frame import SourceFrame
from vnpipe.stores.catalog.features.timing import FrameBounds, sample_middle_indices

_IMAGE_SIZE = 224  # with fewer patches, both encoders lose much accuracy
_VIDEO_FRAME_COUNT = 4
MIN_STEP_FRAMES = 3  # two flows, which can differ in direction
_CHANGE_FRAME_COUNT = 5


class StepViews(NamedTuple):
    """Square crops of a step's `region`, from the source's pixels."""

    image: NDArray[np.uint8]  # (1, size, size, 3): the middle frame
    video: NDArray[np.uint8]  # (frames, size, size, 3)
    statistics: MotionStatistics
    region: Region


def list_step_bounds(frame_count: int, frame_interval: float) -> FrameBounds:
    """Return the bounds of the steps that `extract` gives a clip."""
    step_count = TIMING.count_timed_steps(frame_count, frame_interval)
    return TIMING.list_bounds(frame_count, step_count, frame_count)


def sample_step_frames(start: float, stop: float) -> list[int]:
    """Return the ascending indices of the frames to read of a step with these bounds."""
    offsets = sample_middle_indices(SAMPLES_PER_STEP, round(stop) - round(start))
    return sorted({round(start) + offset for offset in offsets})


def prepare_views(frames: Sequence[SourceFrame]) -> StepViews | None:
    """Return the views of a step's sampled `frames`, or None if nothing moves in them."""
    if len(frames) < MIN_STEP_FRAMES:
        return None
    indices = np.linspace(0, len(frames) - 1, _CHANGE_FRAME_COUNT).round().astype(int).tolist()
    grays = {index: _convert_to_gray(frames[index]) for index in indices}
    if not has_changes(list(grays.values())):
        return None
    motion = find_motion(
        [grays[n] if n in grays else _convert_to_gray(frame) for n, frame in enumerate(frames)],
        [frame.seconds for frame in frames],
    )
    if motion is None:
        return None

    def crop_frames(count: int) -> NDArray[np.uint8]:
        images = (frames[index].image for index in sample_middle_indices(count, len(frames)))
        return np.stack([_crop_image(image, motion.region) for image in images])

    return StepViews(
        crop_frames(1), crop_frames(_VIDEO_FRAME_COUNT), motion.statistics, motion.region
    )


def _convert_to_gray(frame: SourceFrame) -> GrayFrame:
    return np.asarray(cv2.cvtColor(frame.resize_image(FLOW_PIXEL_COUNT), cv2.COLOR_RGB2GRAY))


def _crop_image(image: NDArray[np.uint8], region: Region) -> NDArray[np.uint8]:
    height, width = image.shape[:2]
    left, top = int(region.x * width), int(region.y * height)
    right, bottom = (
        start + max(1, round(extent))
        for start, extent in ((left, region.width * width), (top, region.height * height))
    )
    interpolation = cv2.INTER_AREA if bottom - top > _IMAGE_SIZE else cv2.INTER_CUBIC
    crop, shape = image[top:bottom, left:right], (_IMAGE_SIZE, _IMAGE_SIZE)
    return np.asarray(cv2.resize(crop, shape, interpolation=interpolation), np.uint8)
