"""Farnebäck flow over a stream of frames.

It returns the result of `cv2.calcOpticalFlowFarneback(a, b, None, 0.5, 3, 15, 3, 5, 1.2, 0)`, but
fits each frame's polynomials once for both of its pairs, and allocates nothing per frame.
"""

from functools import partial

import cv2
import numpy as np
from numpy.typing import NDArray

from vnpipe.pipeline.extractors.flow.kernels import (
    MARGIN,
    TERM_COUNT,
    WINDOW_SIZE,
    PolynomialFit,
    Workspace,
    fit_polynomials,
    refine_flow,
)
from vnpipe.pipeline.extractors.flow.resampling import Resampler
from vnpipe.pipeline.extractors.flow.simd import QUAD, Floats, allocate_aligned, compute_pitch

PYRAMID_LEVELS = 3  # below full resolution
MIN_LEVEL_SIZE = 32
BORDER_WEIGHTS = (0.14, 0.14, 0.4472, 0.4472, 0.4472)


def _compute_border_weights(length: int) -> Floats:
    """Return each row's or column's weight: lower where the fit used replicated border pixels."""
    weights = allocate_aligned(compute_pitch(length))
    weights[:length] = 1
    weights[: len(BORDER_WEIGHTS)] *= BORDER_WEIGHTS
    weights[length - len(BORDER_WEIGHTS) : length] *= BORDER_WEIGHTS[::-1]
    return weights


def _resize_rows(image: Floats, height: int) -> Floats:
    return np.asarray(cv2.resize(image, (image.shape[1], height)), np.float32)


def _downsample_image(scale: int, image: Floats, height: int) -> Floats:
    """Blur and resize along one axis, as OpenCV does for a level `scale` times smaller."""
    sigma = (scale - 1) / 2
    blurred = cv2.GaussianBlur(image, (1, max(3, round(5 * sigma) | 1)), sigma)
    return _resize_rows(np.asarray(blurred, np.float32), height)


def _upsample_flow(flow: Floats, height: int) -> Floats:
    """Resize along one axis. Flow doubles between levels, so each axis scales it by sqrt(2)."""
    return _resize_rows(flow, height) * np.float32(2**0.5)


class _PyramidLevel:
    """One level of the pyramid, `scale` times smaller than the frame."""

    def __init__(
        self, frame_shape: tuple[int, int], scale: int, coarser: _PyramidLevel | None
    ) -> None:
        height, width = round(frame_shape[0] / scale), round(frame_shape[1] / scale)
        self.shape: tuple[int, int] = height, width
        pitch = compute_pitch(width)
        self.flow: Floats = allocate_aligned(2, height, pitch)
        self._image = allocate_aligned(height, pitch)
        self._downsample = Resampler(frame_shape, self.shape, partial(_downsample_image, scale))
        self._initial_flow = None  # the coarser level's flow, and its upsampler
        if coarser is not None:
            self._initial_flow = coarser.flow, Resampler(coarser.shape, self.shape, _upsample_flow)
        quads, axy = allocate_aligned(height + 2, pitch, QUAD), allocate_aligned(height + 2, pitch)
        self._first, self._second = (
            PolynomialFit(allocate_aligned(height, pitch * TERM_COUNT), quads, axy)
            for _ in range(2)
        )
        self._workspace = Workspace(
            column_weights=_compute_border_weights(width),
            row_weights=_compute_border_weights(height),
            targets=allocate_aligned(pitch).view(np.uint32),
            fractions=allocate_aligned(3 * pitch),
            ring=allocate_aligned(WINDOW_SIZE, pitch * TERM_COUNT),
            sums=allocate_aligned(TERM_COUNT, pitch + 2 * MARGIN),
        )

    def push_frame(self, frame: Floats) -> None:
        """Make `frame` the second of the pair, and the previous frame the first."""
        self._downsample(frame, self._image)
        self._first, self._second = self._second, self._first
        fit_polynomials(self._image, self.shape[1], self._second, self._workspace.sums)

    def solve_flow(self) -> None:
        if self._initial_flow is None:
            self.flow.fill(0)
        else:
            coarse_flow, upsample = self._initial_flow
            for coarse, fine in zip(coarse_flow, self.flow, strict=True):
                upsample(coarse, fine)
        refine_flow(self._first, self._second, self.flow, self.shape[1], self._workspace)


class Farneback:
    """A `FlowEstimator` for grayscale frames (height, width)."""

    def __init__(self, height: int, width: int) -> None:
        self._width, self._frame = width, allocate_aligned(height, compute_pitch(width))
        self._levels: list[_PyramidLevel] = []
        coarser = None
        for scale in (2**level for level in range(PYRAMID_LEVELS, -1, -1)):
            if scale == 1 or min(height, width) / scale >= MIN_LEVEL_SIZE:
                self._levels.append(coarser := _PyramidLevel((height, width), scale, coarser))

    def set_first_frame(self, gray: NDArray[np.uint8]) -> None:
        self._frame[:, : self._width] = gray
        for level in self._levels:
            level.push_frame(self._frame)

    def compute_flow(self, gray: NDArray[np.uint8]) -> Floats:
        """Return dx, dy (2, H, W) in pixels from the previous frame, valid until the next call."""
        self.set_first_frame(gray)
        for level in self._levels:
            level.solve_flow()
        return self._levels[-1].flow[..., : self._width]
