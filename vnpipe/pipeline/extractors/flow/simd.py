"""A Numba type for 16 float32 values that are processed together (SIMD).

LLVM's auto-vectorizer fails on loops with many outputs, carried state or scattered loads, and
Farnebäck's method has all three. These vectors are explicit. LLVM lowers them to the registers of
the processor: one AVX-512 register, two AVX2 registers or four NEON ones.

A quad is four consecutive lanes. Shuffles stay inside a quad, since crossing quads is often slow.

Nothing here checks bounds. Indices count float32 values from the start of a contiguous array.
"""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.uint32]

LANES, QUAD = 16, 4

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT, LANES)


def allocate_aligned(*shape: int) -> Floats:
    """Return zeros that start on a cache line, so that no vector spans two lines."""
    size = math.prod(shape)
    buffer = np.zeros(size + LANES, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % LANES
    return buffer[start : start + size].reshape(shape)


def compute_pitch(width: int) -> int:
    """Round `width` up to whole vectors. The padding is computed, but affects no result."""
    return math.ceil(width / LANES) * LANES


class _VectorType(types.Type):
    pass


vector = _VectorType("float32x16")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _build_intrinsic(
    return_type: Any, *parameter_types: Any
) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)` callable from compiled code.

    `parameter_types` has a type for each argument. A number passed for a `vector` fills every lane,
    an array arrives as the address of its data, and an `IntegerLiteral` as a Python int.
    """

    def create_intrinsic(emit: Callable[..., Any]) -> Any:
        def convert_argument(
            context: Any, builder: Any, value: Any, actual_type: Any, expected_type: Any
        ) -> Any:
            if expected_type is types.Array:
                return context.make_array(actual_type)(context, builder, value).data
            if expected_type is types.IntegerLiteral:
                return actual_type.literal_value
            if expected_type is vector and actual_type != vector:
                number = context.cast(builder, value, actual_type, types.float32)
                return _fill_lanes(builder, number)
            return context.cast(builder, value, actual_type, expected_type)

        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = cgutils.unpack_tuple(builder, arguments[0])
            typed_values = zip(values, signature.args[0], parameter_types, strict=True)
            result = emit(
                builder, *(convert_argument(context, builder, *item) for item in typed_values)
            )
            return context.get_dummy_value() if result is None else result

        def infer_signature(_context: Any, *actual_types: Any) -> Any:
            return return_type(types.StarArgTuple.from_types(actual_types)), generate_code

        return intrinsic(prefer_literal=types.IntegerLiteral in parameter_types)(infer_signature)

    return create_intrinsic


def _shuffle_lanes(builder: Any, first: Any, second: Any, lanes: Iterable[int]) -> Any:
    mask = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(mask))(mask))


def _shuffle_quads(builder: Any, first: Any, second: Any, pattern: Iterable[int]) -> Any:
    """Apply `pattern` to every quad: 0-3 select `first`'s lanes, and 4-7 `second`'s."""
    offsets = [lane % QUAD + lane // QUAD * LANES for lane in pattern]
    lanes = (quad + offset for quad in range(0, LANES, QUAD) for offset in offsets)
    return _shuffle_lanes(builder, first, second, lanes)


def _transpose_quads(builder: Any, rows: list[Any]) -> list[Any]:
    """Transpose each 4x4 matrix that four vectors hold, a row in each."""
    upper, lower = (
        [_shuffle_quads(builder, left, right, pattern) for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))]
        for left, right in (rows[:2], rows[2:])
    )
    return [
        _shuffle_quads(builder, left, right, pattern)
        for left, right in zip(upper, lower, strict=True)
        for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))
    ]


def _fill_lanes(builder: Any, number: Any) -> Any:
    single = builder.insert_element(
        ir.VectorType(number.type, LANES)(ir.Undefined), number, _INT(0)
    )
    return _shuffle_lanes(builder, single, single, [0] * LANES)


def _get_pointer(builder: Any, data: Any, index: Any, value_type: Any = _FLOATS) -> Any:
    return builder.bitcast(builder.gep(data, [index]), value_type.as_pointer())


def _load_lane_indices(builder: Any, indices: Any, first: Any) -> list[Any]:
    slots = (builder.gep(indices, [builder.add(first, first.type(lane))]) for lane in range(LANES))
    return [builder.zext(builder.load(slot), first.type) for slot in slots]


def _load_pieces(builder: Any, data: Any, starts: list[Any]) -> Any:
    """Return one vector, concatenated from an equally long load at each of `starts`."""
    value_type = ir.VectorType(_FLOAT, LANES // len(starts))
    parts = [
        builder.load(_get_pointer(builder, data, start, value_type), align=4) for start in starts
    ]
    while len(parts) > 1:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [
            _shuffle_lanes(builder, low, high, range(2 * low.type.count)) for low, high in pairs
        ]
    return parts[0]


def _interpolate_linear(builder: Any, start: Any, end: Any, fraction: Any) -> Any:
    step = builder.fmul(builder.fsub(end, start), fraction, flags=["contract"])
    return builder.fadd(start, step, flags=["contract"])


def _overload_operator(python_operator: Any, name: str) -> None:
    @_build_intrinsic(vector, vector, vector)
    def emit_operation(builder: Any, left: Any, right: Any) -> Any:
        return getattr(builder, name)(left, right, flags=["contract"])  # allows fused multiply-add

    @overload(python_operator, strict=False)
    def select_implementation(left: Any, right: Any) -> Any:
        return (
            (lambda left, right: emit_operation(left, right)) if vector in (left, right) else None
        )


for _operator, _name in [
    (operator.add, "fadd"),
    (operator.iadd, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
]:
    _overload_operator(_operator, _name)


@_build_intrinsic(vector, vector)
def fill_vector(_builder: Any, number: Any) -> Any:
    """Return a vector with `number` in every lane."""
    return number


@_build_intrinsic(vector, types.Array, types.intp)
def load_vector(builder: Any, data: Any, index: Any) -> Any:
    return builder.load(_get_pointer(builder, data, index), align=4)


@_build_intrinsic(types.void, types.Array, types.intp, vector)
def store_vector(builder: Any, data: Any, index: Any, values: Any) -> None:
    builder.store(values, _get_pointer(builder, data, index), align=4)


@_build_intrinsic(types.void, types.Array, types.intp, vector)
def store_indices(builder: Any, indices: Any, index: Any, values: Any) -> None:
    builder.store(
        builder.fptosi(values, _INTS), _get_pointer(builder, indices, index, _INTS), align=4
    )


@_build_intrinsic(vector, vector, vector, types.IntegerLiteral)
def shift_lanes(builder: Any, low: Any, high: Any, lanes: int) -> Any:
    """Return a row's values at offset `lanes`, given those at offsets 0 (`low`) and 4 (`high`)."""
    return _shuffle_quads(builder, low, high, range(lanes, lanes + QUAD))


@_build_intrinsic(vector, vector)
def compute_floor(builder: Any, values: Any) -> Any:
    signature = ir.FunctionType(_FLOATS, [_FLOATS])
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.floor.v{LANES}f32")
    return builder.call(function, [values])


@_build_intrinsic(vector, vector, vector, vector, vector)
def select_less(builder: Any, values: Any, limit: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in lanes where value < limit, and `if_false` elsewhere and for NaN."""
    return builder.select(builder.fcmp_ordered("<", values, limit), if_true, if_false)


@_build_intrinsic(types.void, types.Array, types.intp, types.UniTuple(vector, QUAD))
def store_quads(builder: Any, data: Any, index: Any, planes: Any) -> None:
    """Interleave four vectors, so that each lane becomes a quad."""
    rows = _transpose_quads(builder, cgutils.unpack_tuple(builder, planes))
    for lane in range(LANES):
        row, first = rows[lane % QUAD], lane - lane % QUAD
        quad = _shuffle_lanes(builder, row, row, range(first, first + QUAD))
        offset = builder.add(index, index.type(lane * QUAD))
        builder.store(quad, _get_pointer(builder, data, offset, quad.type), align=4)


@_build_intrinsic(types.UniTuple(vector, QUAD), types.Array, types.intp, types.Array, types.intp)
def gather_quads(builder: Any, data: Any, offset: Any, indices: Any, first: Any) -> Any:
    """Return the four values that start `offset` after each of `indices[first:first + 16]`."""
    data, starts = builder.gep(data, [offset]), _load_lane_indices(builder, indices, first)
    rows = [_load_pieces(builder, data, starts[row::QUAD]) for row in range(QUAD)]
    return cgutils.pack_array(builder, _transpose_quads(builder, rows))


_SAMPLING_TYPES = types.Array, types.intp, types.Array, types.intp, vector, vector


@_build_intrinsic(types.UniTuple(vector, QUAD), *_SAMPLING_TYPES)
def sample_quads(
    builder: Any, data: Any, pitch: Any, pixels: Any, first: Any, right: Any, down: Any
) -> Any:
    """Sample (H, pitch, 4) bilinearly, `right` of and `down` from `pixels[first:first + 16]`.

    One load reads a corner's four values, which is faster than four gathers on every processor.
    """
    quad = pitch.type(QUAD)
    starts = [builder.mul(pixel, quad) for pixel in _load_lane_indices(builder, pixels, first)]
    edges = data, builder.gep(data, [builder.mul(pitch, quad)])
    corners = [corner for edge in edges for corner in (edge, builder.gep(edge, [quad]))]
    rows = []
    for row in range(QUAD):
        a, b, c, d = (_load_pieces(builder, corner, starts[row::QUAD]) for corner in corners)
        x, y = (
            _shuffle_quads(builder, fraction, fraction, [row] * QUAD) for fraction in (right, down)
        )
        top, bottom = _interpolate_linear(builder, a, b, x), _interpolate_linear(builder, c, d, x)
        rows.append(_interpolate_linear(builder, top, bottom, y))
    return cgutils.pack_array(builder, _transpose_quads(builder, rows))


@_build_intrinsic(vector, *_SAMPLING_TYPES)
def sample_plane(
    builder: Any, data: Any, pitch: Any, pixels: Any, first: Any, right: Any, down: Any
) -> Any:
    """Sample (H, pitch) like `sample_quads`. One load reads two horizontally adjacent corners."""
    starts = _load_lane_indices(builder, pixels, first)
    halves = [[start for lane, start in enumerate(starts) if lane & 2 == half] for half in (0, 2)]
    edges = []
    for edge in data, builder.gep(data, [pitch]):
        low, high = (_load_pieces(builder, edge, half) for half in halves)
        a, b = (_shuffle_quads(builder, low, high, range(side, 2 * QUAD, 2)) for side in (0, 1))
        edges.append(_interpolate_linear(builder, a, b, right))
    return _interpolate_linear(builder, edges[0], edges[1], down)
