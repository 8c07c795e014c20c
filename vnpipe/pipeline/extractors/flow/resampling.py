"""OpenCV's blur and resize as two banded matrices, one for rows and one for columns.

Both are linear and separable, so running them on an identity matrix gives their weights, borders
included. Applied together, they skip the blurred pixels that resizing would drop.
"""

import math
from collections.abc import Callable

import numpy as np

from vnpipe.pipeline.extractors.flow.compiling import compile_kernel
from vnpipe.pipeline.extractors.flow.simd import (
    LANES,
    QUAD,
    Floats,
    Indices,
    allocate_aligned,
    compute_pitch,
    fill_vector,
    gather_quads,
    load_vector,
    store_vector,
)


class Resampler:
    """Resamples from one (height, width) to another, applying `resample_rows` to both axes."""

    def __init__(
        self,
        source: tuple[int, int],
        target: tuple[int, int],
        resample_rows: Callable[[Floats, int], Floats],
    ) -> None:
        self._row_band, self._column_band = (
            _extract_band(
                resample_rows(np.eye(input_size, dtype=np.float32), output_size), multiple
            )
            for input_size, output_size, multiple in zip(source, target, (1, QUAD), strict=True)
        )
        self._is_upsampling = target > source
        height, width = (source[0], target[1]) if self._is_upsampling else (target[0], source[1])
        self._intermediate = allocate_aligned(height, compute_pitch(width))

    def __call__(self, source: Floats, target: Floats) -> None:
        """Write `target` (height, pitch). The costlier column pass runs on the fewest rows."""
        if self._is_upsampling:
            _mix_columns(source, *self._column_band, self._intermediate)
            _mix_rows(self._intermediate, *self._row_band, target)
        else:
            _mix_rows(source, *self._row_band, self._intermediate)
            _mix_columns(self._intermediate, *self._column_band, target)


def _extract_band(matrix: Floats, multiple: int) -> tuple[Indices, Floats]:
    """Return each output's first input index, and the weights from there as (taps, outputs)."""
    output_count, input_count = matrix.shape
    tap_count = math.ceil(np.count_nonzero(matrix, axis=1).max() / multiple) * multiple
    pitch = compute_pitch(output_count)
    starts, weights = np.zeros(pitch, np.uint32), allocate_aligned(tap_count, pitch)
    starts[:output_count] = (matrix != 0).argmax(axis=1).clip(max=input_count - tap_count)
    input_indices = starts[:output_count] + np.arange(tap_count)[:, None]
    weights[:, :output_count] = matrix[np.arange(output_count), input_indices]
    return starts, weights


@compile_kernel
def _mix_rows(source: Floats, starts: Indices, weights: Floats, target: Floats) -> None:
    height, pitch = target.shape
    for y in range(height):
        for x in range(0, pitch, LANES):
            total = fill_vector(0.0)
            for tap in range(len(weights)):
                total += load_vector(source, (starts[y] + tap) * pitch + x) * weights[tap, y]
            store_vector(target, y * pitch + x, total)


@compile_kernel
def _mix_columns(source: Floats, starts: Indices, weights: Floats, target: Floats) -> None:
    height, pitch = target.shape
    for y in range(height):
        for x in range(0, pitch, LANES):
            total = fill_vector(0.0)
            for tap in range(0, len(weights), QUAD):
                values = gather_quads(source, y * source.shape[1] + tap, starts, x)
                for k in range(QUAD):
                    total += values[k] * load_vector(weights, (tap + k) * pitch + x)
            store_vector(target, y * pitch + x, total)
