"""Dense optical flow between consecutive grayscale frames."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import cv2
import numpy as np
from numpy.typing import NDArray

from vnpipe.errors import InputError
from vnpipe.stores.catalog.recipe_choices import FlowMethod

GrayFrame = NDArray[np.uint8]  # (H, W)


class FlowEstimator(Protocol):
    """Computes the flow of one clip at a time, in one thread. It can be reused for more clips."""

    def set_first_frame(self, gray: GrayFrame) -> None:
        """Start a new clip with `gray`."""

    def compute_flow(self, gray: GrayFrame) -> NDArray[np.float32]:
        """Return dx, dy (2, H, W) in pixels from the previous frame, valid until the next call."""


class _OpenCvEstimator:
    def __init__(self, create_algorithm: Callable[[], Any]) -> None:
        self._create_algorithm = create_algorithm

    def set_first_frame(self, gray: GrayFrame) -> None:
        # A new object for each clip: DIS changes its own parameters, which alters later results.
        self._algorithm = self._create_algorithm()
        self._previous_frame = gray

    def compute_flow(self, gray: GrayFrame) -> NDArray[np.float32]:
        flow = self._algorithm.calc(self._previous_frame, gray, None)
        self._previous_frame = gray
        return np.ascontiguousarray(flow.transpose(2, 0, 1))


def create_flow_estimator(method: FlowMethod, size: int) -> FlowEstimator:
    """Return a new estimator for frames of `size` x `size` pixels."""
    match method:
        case "farneback":
            from vnpipe.pipeline.extractors.flow.farneback import Farneback  # imports Numba

            return Farneback(size, size)
        case "dis":
            return _OpenCvEstimator(
                partial(cv2.DISOpticalFlow.create, cv2.DISOPTICAL_FLOW_PRESET_FAST)
            )
        case "tvl1":
            require_tvl1()
            return _OpenCvEstimator(cv2.optflow.DualTVL1OpticalFlow.create)


def require_tvl1() -> None:
    """Raise `InputError` if the installed OpenCV lacks TV-L1."""
    if not hasattr(getattr(cv2, "optflow", None), "DualTVL1OpticalFlow"):
        raise InputError(
            "--flow tvl1 needs the package opencv-contrib-python-headless, and another OpenCV "
            "distribution has replaced it. Uninstall every opencv-* package, then run: "
            "pip install opencv-contrib-python-headless"
        )
