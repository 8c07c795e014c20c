"""The workers of the standard features that are computed from video frames."""

from typing import Any, override

import cv2
import numpy as np
from numpy.typing import NDArray

from vnpipe.pipeline.extractors.base import FeatureWorker, StepWriter
from vnpipe.pipeline.extractors.flow import create_flow_estimator
from vnpipe.pipeline.media.video.scaling import RgbFrame
from vnpipe.pipeline.media.video.source_frame import SourceFrame
from vnpipe.stores.catalog.features.standard import FLOW_UNITS_PER_PIXEL
from vnpipe.stores.catalog.features.timing import FrameBounds
from vnpipe.stores.catalog.recipe import Recipe

_DCT_NOISE_FLOOR = 0.5  # rounding to integer gray levels gives coefficients of this size


class FrameWorker(FeatureWorker):
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe


class FlowWorker(FrameWorker):
    """Optical flow (2, H, W) between consecutive frames, in fixed point."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._estimator = create_flow_estimator(recipe.flow, recipe.size)
        if recipe.flow == "farneback":  # compiles or loads the kernel, outside any clip's timeout
            self._estimator.set_first_frame(blank := np.zeros((recipe.size,) * 2, np.uint8))
            self._estimator.compute_flow(blank)

    @override
    def process_frame(self, index: int, frame: SourceFrame) -> None:
        gray: Any = cv2.cvtColor(cv2.merge(list(frame.rgb)), cv2.COLOR_RGB2GRAY)
        if index == 0:
            self._estimator.set_first_frame(gray)
            return
        flow = self._estimator.compute_flow(gray)
        for pixels, units in zip(flow, self._writer.allocate_step(), strict=True):
            # Scales, rounds and saturates in one pass.
            cv2.addWeighted(pixels, FLOW_UNITS_PER_PIXEL, pixels, 0, 0, units, cv2.CV_16S)


class PseudoFlowWorker(FrameWorker):
    """Each frame minus the next one (3, H, W)."""

    _previous_rgb: RgbFrame

    @override
    def process_frame(self, index: int, frame: SourceFrame) -> None:
        if index > 0:
            previous, current, difference = (  # as 2D images; this is twice as fast as NumPy
                planes.reshape(-1, self._recipe.size)
                for planes in (self._previous_rgb, frame.rgb, self._writer.allocate_step())
            )
            cv2.subtract(previous, current, difference, dtype=cv2.CV_16S)
        self._previous_rgb = frame.rgb


class KeyframeWorker(FrameWorker):
    """The frame (3, H, W) at which each step starts."""

    @override
    def start_clip(self, bounds: FrameBounds, writer: StepWriter) -> None:
        super().start_clip(bounds, writer)
        self._repeat_counts = np.bincount(bounds[:, 0].astype(np.intp))

    @override
    def process_frame(self, index: int, frame: SourceFrame) -> None:
        for _ in range(self._repeat_counts[index]):
            self._writer.allocate_step()[:] = frame.rgb


class RgbWorker(KeyframeWorker):
    """Every frame (3, H, W). A short clip is padded with its last frame."""

    @override
    def start_clip(self, bounds: FrameBounds, writer: StepWriter) -> None:
        super().start_clip(bounds, writer)
        if self._recipe.frames != "all":
            self._repeat_counts[-1] += self._recipe.frames - len(bounds)


class TimestampWorker(FrameWorker):
    @override
    def process_frame(self, index: int, frame: SourceFrame) -> None:
        self._writer.allocate_step()[...] = frame.seconds


class FingerprintWorker(FrameWorker):
    """The perceptual hashes (32,) of evenly spaced frames, computed together at the end."""

    @override
    def start_clip(self, bounds: FrameBounds, writer: StepWriter) -> None:
        super().start_clip(bounds, writer)
        self._indices = bounds[:, 0].astype(np.intp).tolist()
        self._thumbnails: dict[int, NDArray[np.uint8]] = {}

    @override
    def process_frame(self, index: int, frame: SourceFrame) -> None:
        if index in self._indices:
            self._thumbnails[index] = _make_thumbnail(frame.rgb)

    @override
    def finish_clip(self) -> None:
        for frame_hash in _hash_thumbnails([self._thumbnails[index] for index in self._indices]):
            self._writer.allocate_step()[:] = frame_hash


def hash_frame(rgb: RgbFrame) -> NDArray[np.uint8]:
    """Return the perceptual hash (32,) that `fingerprint` stores for a frame (3, H, W)."""
    return _hash_thumbnails([_make_thumbnail(rgb)]).ravel()


def _make_thumbnail(rgb: RgbFrame) -> NDArray[np.uint8]:
    return np.asarray(cv2.resize(rgb[1], (32, 32), interpolation=cv2.INTER_AREA), np.uint8)


def _hash_thumbnails(thumbnails: list[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """Return 256-bit hashes (N, 32) that are robust to re-encoding; zeros for a blank frame.

    The bits are the signs of the low-frequency DCT coefficients. The first row and column are
    excluded, because black bars and horizons dominate them.
    """
    images = np.array(thumbnails, np.float32)
    coefficients = np.array([cv2.dct(image)[1:17, 1:17] for image in images]).reshape(-1, 256)
    is_blank = (np.abs(coefficients) < _DCT_NOISE_FLOOR).mean(axis=1, keepdims=True) > 0.5
    return np.packbits((coefficients > 0) & ~is_blank, axis=1)


FRAME_WORKERS: dict[str, type[FrameWorker]] = {
    "flow": FlowWorker,
    "pseudo_flow": PseudoFlowWorker,
    "keyframes": KeyframeWorker,
    "rgb": RgbWorker,
    "fingerprint": FingerprintWorker,
    "timestamps": TimestampWorker,
}
