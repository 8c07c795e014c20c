"""The two inner steps of Farnebäck's method (2003), with OpenCV's conventions at the borders.

Near each pixel the image is modeled as f(p) = p'Ap + b'p + c. If it moves by d, then
A d = (b1 - b2) / 2, which is solved by least squares over a window.
"""

from typing import Any, NamedTuple

import numpy as np

from vnpipe.pipeline.extractors.flow.compiling import compile_inline, compile_kernel
from vnpipe.pipeline.extractors.flow.simd import (
    LANES,
    QUAD,
    Floats,
    Indices,
    compute_floor,
    fill_vector,
    load_vector,
    sample_plane,
    sample_quads,
    select_less,
    shift_lanes,
    store_indices,
    store_quads,
    store_vector,
)

TERM_COUNT = 5  # of a pixel's polynomial, and of its equations
ITERATION_COUNT = 3
FIT_RADIUS, FIT_SIGMA = 5, 1.2
WINDOW_SIZE = 15  # `_sum_window` is written for this size
MARGIN = LANES  # columns on each side of a scratch row, for its replicated border
_WINDOW_RADIUS = WINDOW_SIZE // 2
# OpenCV adds 0.001 to the determinant of window *means*, with A the *mean* of the two frames'.
_REGULARIZER = 1e-3 * (2 * WINDOW_SIZE) ** 4
_LANE_INDICES = np.arange(LANES, dtype=np.float32)


class PolynomialFit(NamedTuple):
    """A frame's coefficients (bx, by, Axx, Ayy, Axy), in a layout for each of its two pairs."""

    blocks: Floats  # (H, pitch / 16, 5, 16), read sequentially as a pair's first frame
    # Read at random as a pair's second frame. Both have two extra rows of zeros.
    quads: Floats  # (H + 2, pitch, 4)
    axy: Floats  # (H + 2, pitch)


def _compute_fit_filters() -> tuple[Floats, Floats, Floats, np.float32]:
    """Return the separable filters of the Gaussian least-squares fit, and the scale of Axy."""
    offsets = np.arange(-FIT_RADIUS, FIT_RADIUS + 1)
    gaussian = np.exp(-(offsets**2) / (2 * FIT_SIGMA**2))
    gaussian /= gaussian.sum()
    y, x = (axis.ravel() for axis in np.meshgrid(offsets, offsets, indexing="ij"))
    basis = np.stack([x**0, x, y, x * x, y * y, x * y])
    inverse = np.linalg.inv(basis * np.outer(gaussian, gaussian).ravel() @ basis.T)
    linear, constant, square, cross = inverse[[1, 0, 3, 5], [1, 3, 3, 5]]
    smooth, slope, curve = (
        (gaussian * factor)[FIT_RADIUS:].astype(np.float32)
        for factor in (1, linear * offsets, constant + square * offsets**2)
    )
    return smooth, slope, curve, np.float32(cross / linear**2 / 2)


_SMOOTH, _SLOPE, _CURVE, _CROSS_SCALE = _compute_fit_filters()


@compile_inline
def _replicate_borders(rows: Floats, row_count: int, width: int) -> None:
    for row in range(row_count):
        start = row * rows.shape[1] + MARGIN
        store_vector(rows, start - MARGIN, rows[row, MARGIN])
        store_vector(rows, start + width, rows[row, MARGIN + width - 1])


@compile_inline
def _load_block(blocks: Floats, pixel: int) -> Any:
    offset = pixel * TERM_COUNT
    return (
        load_vector(blocks, offset),
        load_vector(blocks, offset + LANES),
        load_vector(blocks, offset + 2 * LANES),
        load_vector(blocks, offset + 3 * LANES),
        load_vector(blocks, offset + 4 * LANES),
    )


@compile_kernel
def fit_polynomials(image: Floats, width: int, fit: PolynomialFit, scratch: Floats) -> None:
    """Fit a polynomial at each pixel of `image` (H, pitch): 3 vertical filters, 5 horizontal."""
    height, pitch = image.shape
    stride = scratch.shape[1]
    for y in range(height):
        for x in range(0, pitch, LANES):
            center = load_vector(image, y * pitch + x)
            smooth, slope, curve = center * _SMOOTH[0], fill_vector(-0.0), center * _CURVE[0]
            for k in range(1, FIT_RADIUS + 1):
                above = load_vector(image, max(y - k, 0) * pitch + x)
                below = load_vector(image, min(y + k, height - 1) * pitch + x)
                smooth += (below + above) * _SMOOTH[k]
                slope += (below - above) * _SLOPE[k]
                curve += (below + above) * _CURVE[k]
            store_vector(scratch, MARGIN + x, smooth)
            store_vector(scratch, MARGIN + x + stride, slope)
            store_vector(scratch, MARGIN + x + 2 * stride, curve)
        _replicate_borders(scratch, 3, width)

        for x in range(0, pitch, LANES):
            smooth_index = MARGIN + x
            slope_index, curve_index = MARGIN + x + stride, MARGIN + x + 2 * stride
            axx = load_vector(scratch, smooth_index) * _CURVE[0]
            by = load_vector(scratch, slope_index) * _SMOOTH[0]
            ayy = load_vector(scratch, curve_index) * _SMOOTH[0]
            bx = axy = fill_vector(-0.0)
            for k in range(1, FIT_RADIUS + 1):
                left = load_vector(scratch, smooth_index - k)
                right = load_vector(scratch, smooth_index + k)
                bx += (right - left) * _SLOPE[k]
                axx += (right + left) * _CURVE[k]
                left = load_vector(scratch, slope_index - k)
                right = load_vector(scratch, slope_index + k)
                by += (right + left) * _SMOOTH[k]
                axy += (right - left) * _SLOPE[k]
                right = load_vector(scratch, curve_index + k)
                left = load_vector(scratch, curve_index - k)
                ayy += (right + left) * _SMOOTH[k]
            pixel, terms = y * pitch + x, (bx, by, axx, ayy, axy * _CROSS_SCALE)
            for term in range(TERM_COUNT):
                store_vector(fit.blocks, pixel * TERM_COUNT + term * LANES, terms[term])
            store_quads(fit.quads, pixel * QUAD, terms[:4])
            store_vector(fit.axy, pixel, terms[4])


class Workspace(NamedTuple):
    """The buffers that `refine_flow` uses in one pass over an image. They fit in the CPU cache."""

    column_weights: Floats  # (pitch,)
    row_weights: Floats  # (H,)
    targets: Indices  # (pitch,): the top left neighbor of each displaced pixel of a row
    fractions: Floats  # (pitch / 16, 3, 16): x and y offsets from it; the first frame's weight
    ring: Floats  # (15, pitch / 16, 5, 16): a ring buffer of the window's equations
    sums: Floats  # (5, pitch + 2 * MARGIN): their column sums


@compile_inline
def _warp_row(flow: Floats, width: int, y: int, workspace: Workspace) -> None:
    """Displace row `y`. A pixel that leaves the frame samples zeros, and gets weight 2."""
    _, height, pitch = flow.shape
    zero_index, columns = fill_vector(height * pitch), load_vector(_LANE_INDICES, 0)
    for x in range(0, pitch, LANES):
        target_x = columns + load_vector(flow, y * pitch + x)
        target_y = y + load_vector(flow, (height + y) * pitch + x)
        column, row = compute_floor(target_x), compute_floor(target_y)
        # Each product is negative exactly where -1 < coordinate < length - 1.
        x_excess = (column + 1) * (column - (width - 1))
        y_excess = (row + 1) * (row - (height - 1))
        # The maximum of the two, or NaN if either is NaN.
        excess = select_less(x_excess, y_excess, y_excess, x_excess) + (y_excess - y_excess)
        targets = select_less(excess, 0, row * pitch + column, zero_index)
        store_indices(workspace.targets, x, targets)
        store_vector(workspace.fractions, 3 * x, target_x - column)
        store_vector(workspace.fractions, 3 * x + LANES, target_y - row)
        store_vector(workspace.fractions, 3 * x + 2 * LANES, select_less(excess, 0, 1, 2))
        columns += LANES


@compile_inline
def _build_equations(
    first: PolynomialFit, second: PolynomialFit, flow: Floats, y: int, x: int, workspace: Workspace
) -> Any:
    """Return A'A (xx, xy, yy) and A'(b1 - b2) (x, y) for 16 pixels. A is the two frames' sum."""
    _, height, pitch = flow.shape
    right = load_vector(workspace.fractions, 3 * x)
    down = load_vector(workspace.fractions, 3 * x + LANES)
    bx2, by2, axx2, ayy2 = sample_quads(second.quads, pitch, workspace.targets, x, right, down)
    axy2 = sample_plane(second.axy, pitch, workspace.targets, x, right, down)
    bx1, by1, axx1, ayy1, axy1 = _load_block(first.blocks, y * pitch + x)

    first_weight = load_vector(workspace.fractions, 3 * x + 2 * LANES)
    weight = load_vector(workspace.column_weights, x) * workspace.row_weights[y]
    axx = (axx1 * first_weight + axx2) * weight
    ayy = (ayy1 * first_weight + ayy2) * weight
    axy = (axy1 * first_weight + axy2) * weight
    dx, dy = load_vector(flow, y * pitch + x), load_vector(flow, (height + y) * pitch + x)
    bx = (bx1 - bx2) * weight + axx * dx + axy * dy
    by = (by1 - by2) * weight + axy * dx + ayy * dy
    return (
        axx * axx + axy * axy,
        (axx + ayy) * axy,
        ayy * ayy + axy * axy,
        axx * bx + axy * by,
        axy * bx + ayy * by,
    )


@compile_inline
def _push_equations(terms: Any, slot: int, x: int, workspace: Workspace) -> None:
    """Store 16 pixels' equations in the ring buffer, replacing those that leave the window."""
    for term in range(TERM_COUNT):
        ring_index = (slot + x) * TERM_COUNT + term * LANES
        sum_index = term * workspace.sums.shape[1] + MARGIN + x
        change = terms[term] - load_vector(workspace.ring, ring_index)
        store_vector(workspace.sums, sum_index, load_vector(workspace.sums, sum_index) + change)
        store_vector(workspace.ring, ring_index, terms[term])


@compile_inline
def _sum_window(sums: Floats, offset: int) -> Any:
    """Return the sum of the 15 columns around each lane, using five quad-aligned loads.

    `middle` has offsets -4, 0 and 4. The other twelve are -8, -4, 0 and 4, shifted by 1, 2 and 3.
    """
    middle = load_vector(sums, offset - QUAD) + load_vector(sums, offset)
    middle += load_vector(sums, offset + QUAD)
    low = middle + load_vector(sums, offset - 2 * QUAD)
    high = middle + load_vector(sums, offset + 2 * QUAD)
    total = middle + shift_lanes(low, high, 1)
    return total + (shift_lanes(low, high, 2) + shift_lanes(low, high, 3))


@compile_inline
def _solve_row(sums: Floats, flow: Floats, y: int) -> None:
    _, height, pitch = flow.shape
    stride = sums.shape[1]
    for x in range(0, pitch, LANES):
        xx = _sum_window(sums, MARGIN + x)
        xy = _sum_window(sums, MARGIN + x + stride)
        yy = _sum_window(sums, MARGIN + x + 2 * stride)
        inverse = 1.0 / (xx * yy - xy * xy + _REGULARIZER)
        hx = _sum_window(sums, MARGIN + x + 3 * stride)
        hy = _sum_window(sums, MARGIN + x + 4 * stride)
        store_vector(flow, y * pitch + x, (yy * hx - xy * hy) * inverse)
        store_vector(flow, (height + y) * pitch + x, (xx * hy - xy * hx) * inverse)


@compile_inline
def _run_iteration(
    first: PolynomialFit, second: PolynomialFit, flow: Floats, width: int, workspace: Workspace
) -> None:
    """Warp, window and solve in one pass down the image.

    Row y is solved once row y + 7 has entered the window. Its old flow is no longer needed then.
    """
    _, height, pitch = flow.shape
    for index in range(0, workspace.ring.size, LANES):
        store_vector(workspace.ring, index, 0.0)
    for index in range(0, workspace.sums.size, LANES):
        store_vector(workspace.sums, index, 0.0)

    slot = 0
    for y_new in range(-_WINDOW_RADIUS, height + _WINDOW_RADIUS):
        previous_slot, slot = slot, (y_new + WINDOW_SIZE) % WINDOW_SIZE * pitch
        if y_new == -_WINDOW_RADIUS or 0 < y_new < height:
            y = max(y_new, 0)
            _warp_row(flow, width, y, workspace)
            for x in range(0, pitch, LANES):
                equations = _build_equations(first, second, flow, y, x, workspace)
                _push_equations(equations, slot, x, workspace)
        else:  # a border row, repeated
            for x in range(0, pitch, LANES):
                _push_equations(_load_block(workspace.ring, previous_slot + x), slot, x, workspace)
        if y_new >= _WINDOW_RADIUS:
            _replicate_borders(workspace.sums, TERM_COUNT, width)
            _solve_row(workspace.sums, flow, y_new - _WINDOW_RADIUS)


@compile_kernel
def refine_flow(
    first: PolynomialFit, second: PolynomialFit, flow: Floats, width: int, workspace: Workspace
) -> None:
    """Refine `flow` (2, H, pitch) in place."""
    for _ in range(ITERATION_COUNT):
        _run_iteration(first, second, flow, width, workspace)
