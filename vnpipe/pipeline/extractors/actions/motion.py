"""Locating and measuring the motion that keeps changing direction.

Fighting people reverse direction often. Vehicles and pedestrians do not. A cell's reversal is its
mean flow length minus the length of its mean flow.
"""

import threading
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from vnpipe.pipeline.extractors.actions.layout import (
    SAMPLE_INTERVAL_SECONDS,
    MotionStatistics,
    Region,
)
from vnpipe.pipeline.extractors.flow import FlowEstimator, GrayFrame

type _Floats = NDArray[np.float32]

FLOW_PIXEL_COUNT = 320 * 240
_CELL_PIXELS = 4  # the side of one cell of a motion map

_NOISE_GRAY_LEVELS = 4.0  # flow is unreliable where the brightness changes by less than this
# Over a longer interval, erratic motion cancels out, so its flow does not grow in proportion.
_RELATIVE_INTERVAL_LIMITS = 0.01, 2.0
_NOISE_SPEED = 0.3
_MIN_PEAK_REVERSAL = 0.1  # the calmest fight in the training sets has 0.2
_MIN_SIDE_FRACTION = 0.2  # of the image's shorter side
_SIDE_COUNT = 7
_SIDE_PENALTY_EXPONENT = 0.7  # with 0 the largest square would win, and with 2 the smallest
_CONTEXT_SCALE = 1.7
_BODY_ACTIVITY_FRACTION = 0.25  # of the highest activity in the square

_thread_state = threading.local()


class Motion(NamedTuple):
    region: Region
    statistics: MotionStatistics


class _Square(NamedTuple):
    """A square on a motion map, in cells."""

    center_x: float
    center_y: float
    side: float

    def select_cells(self, shape: tuple[int, ...], scale: float = 1) -> tuple[slice, slice]:
        """Return its rows and columns after scaling it, and moving or cutting it to fit `shape`."""

        def select_range(center: float, size: int) -> slice:
            length = min(size, round(scale * self.side))
            start = round(min(max(0, center - length / 2), size - length))
            return slice(start, start + length)

        return select_range(self.center_y, shape[0]), select_range(self.center_x, shape[1])


def has_changes(frames: Sequence[GrayFrame]) -> bool:
    """Return whether any part of the image changes by more than noise. It needs no flow."""
    return any(
        _measure_change(first, second).max() > _NOISE_GRAY_LEVELS
        for first, second in pairwise(frames)
    )


def find_motion(frames: Sequence[GrayFrame], seconds: Sequence[float]) -> Motion | None:
    """Return the motion of at least two `frames` at the times `seconds`, unless it is too weak."""
    intervals = (np.diff(seconds) / SAMPLE_INTERVAL_SECONDS).clip(*_RELATIVE_INTERVAL_LIMITS)
    flows = _compute_flows(frames) / intervals.astype(np.float32)[:, None, None, None]
    camera_flows = np.median(flows, axis=(2, 3), keepdims=True)
    flows -= camera_flows
    changes = np.stack([_measure_change(*pair) for pair in pairwise(frames)])
    reliable_flows = _weight_flows(flows, changes)
    activity = np.linalg.norm(reliable_flows, axis=1).mean(axis=0)
    reversal = (activity - np.linalg.norm(reliable_flows.mean(axis=0), axis=0)).clip(min=0)
    if (peak_reversal := float(_blur(reversal, 1.5).max())) < _MIN_PEAK_REVERSAL:
        return None
    square = _find_square(reversal)
    cells = (..., *square.select_cells(reversal.shape))
    flows = flows[cells]
    statistics = MotionStatistics(
        mean_reversal=float(reversal[cells].mean()),
        peak_reversal=peak_reversal,
        background_reversal=float(np.median(reversal)),
        camera_speed=float(np.linalg.norm(camera_flows, axis=1).mean()),
        speed=float(np.linalg.norm(flows, axis=1).mean()),
        acceleration=float(np.linalg.norm(np.diff(flows, axis=0), axis=1).mean()),
        brightness_change=float(changes[cells].mean()),
        vertical_speed=float(np.abs(flows[:, 1]).mean()),
        side=square.side * _CELL_PIXELS,
    )
    height, width = reversal.shape
    rows, columns = _include_moving_bodies(square, activity).select_cells(reversal.shape)
    bounds = columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start
    return Motion(Region(*np.divide(bounds, (width, height) * 2).tolist()), statistics)


def _weight_flows(flows: _Floats, changes: _Floats) -> _Floats:
    """Suppress `flows` (pairs, 2, H, W) where the brightness `changes` (pairs, H, W) are noise.

    Lengths are reduced to about their square root, so that one fast event does not dominate.
    """
    squared_changes = np.stack([_blur(change, 0.7) for change in changes]) ** 2
    reliability = squared_changes / (squared_changes + _NOISE_GRAY_LEVELS**2)
    weights = reliability / np.sqrt(np.linalg.norm(flows, axis=1) + _NOISE_SPEED)
    return np.asarray(flows * weights[:, None])


def _compute_flows(frames: Sequence[GrayFrame]) -> _Floats:
    """Return each pair's flow at the center of each cell."""
    estimator = _get_estimator(frames[0].shape)
    estimator.set_first_frame(frames[0])
    height, width = (size // _CELL_PIXELS for size in frames[0].shape)
    centers = np.s_[_CELL_PIXELS // 2 :: _CELL_PIXELS]
    flows = np.empty((len(frames) - 1, 2, height, width), np.float32)
    for flow, frame in zip(flows, frames[1:], strict=True):
        flow[:] = estimator.compute_flow(frame)[:, centers, centers][:, :height, :width]
    return flows


def _get_estimator(shape: tuple[int, ...]) -> FlowEstimator:
    """Return this thread's estimator. It is replaced when the frames have another `shape`."""
    from vnpipe.pipeline.extractors.flow.farneback import Farneback  # imports Numba

    if getattr(_thread_state, "shape", None) != shape:
        _thread_state.estimator, _thread_state.shape = Farneback(*shape), shape
    estimator: FlowEstimator = _thread_state.estimator
    return estimator


def _measure_change(first: GrayFrame, second: GrayFrame) -> _Floats:
    """Return each cell's mean absolute difference."""
    height, width = (size // _CELL_PIXELS for size in first.shape)
    difference = cv2.absdiff(first, second)[: height * _CELL_PIXELS, : width * _CELL_PIXELS]
    cells = cv2.resize(difference.astype(np.float32), (width, height), interpolation=cv2.INTER_AREA)
    return np.asarray(cells, np.float32)


def _find_square(reversal: _Floats) -> _Square:
    """Return the square with the most `reversal` for its size, centered on its mass."""
    smoothed = _blur(reversal, 1.0)
    mass = np.maximum(smoothed - np.median(smoothed), 0).astype(np.float64) ** 2 + 1e-12
    integral = np.asarray(cv2.integral(mass))

    def place_square(side: int) -> tuple[float, int, int, int]:
        rows = integral[side:] - integral[:-side]
        sums = rows[:, side:] - rows[:, :-side]
        top, left = divmod(int(sums.argmax()), sums.shape[1])
        return sums[top, left] / side**_SIDE_PENALTY_EXPONENT, top, left, side

    sides = np.geomspace(_MIN_SIDE_FRACTION, 1, _SIDE_COUNT) * min(mass.shape)
    _, top, left, side = max(place_square(max(1, round(side))) for side in sides.tolist())
    square, offsets = mass[top : top + side, left : left + side], np.arange(side) + 0.5
    x, y = (float(np.average(offsets, weights=square.sum(axis))) for axis in (0, 1))
    return _Square(left + x, top + y, side)


def _include_moving_bodies(square: _Square, activity: _Floats) -> _Square:
    """Enlarge `square`, which often holds only limbs, to the moving areas that touch it."""
    activity = _blur(activity, 1.5)
    activity -= np.median(activity)
    min_activity = _BODY_ACTIVITY_FRACTION * activity[square.select_cells(activity.shape)].max()
    is_body = activity > min_activity
    cells = square.select_cells(activity.shape, _CONTEXT_SCALE)
    is_body[cells] = True
    _, labels = cv2.connectedComponents(is_body.astype(np.uint8))
    x, y, width, height = cv2.boundingRect((labels == labels[cells][0, 0]).astype(np.uint8))
    return _Square(x + width / 2, y + height / 2, max(width, height))


def _blur(values: _Floats, sigma: float) -> _Floats:
    return np.asarray(cv2.GaussianBlur(values, (0, 0), sigma, borderType=cv2.BORDER_REFLECT))
