"""Narrow tensors that stand for floats. Such a value is free, so whatever reads it widens it in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.dtypes import FLOAT32, INT32, Array, DType
from unfreeze.core.sizes import Size
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Apply, Bounds, Const, Expr, Index, Load, Position
from unfreeze.engine.compiler.ir.references import derive
from unfreeze.engine.compiler.ir.scalar_math import NARROW, converted
from unfreeze.engine.compiler.ir.values import Cost, Encoded, Read, Value
from unfreeze.engine.compiler.rules import rewrites
from unfreeze.engine.compiler.rules.registry import Site, rule

BYTES = np.dtype("int8"), np.dtype("uint8")
WORD = np.dtype("uint32")


def decoded(parts: Encoded, dtype: DType) -> Value:
    shape = parts.levels.shape
    if (view := parts.levels.view) and view[0] == "transpose":  # keeps a network channels-last
        inverse = np.argsort(view[1]).tolist()
        return values.transpose(decoded(parts.map(lambda x: values.transpose(x, inverse)), dtype), view[1])
    steps = [
        (function, values.broadcast(setting, shape))
        for function, setting in (("subtract", parts.zero), ("multiply", parts.scale))
        if setting is not None
    ]

    def element(read: Read, index: Index) -> Expr:
        result = converted(read(parts.levels, index), dtype)
        for function, setting in steps:
            result = Apply(dtype, function, (result, converted(read(setting, index), dtype)))
        return result

    inputs = (parts.levels, *(setting for _, setting in steps))
    return Value(dtype, shape, inputs, element, Cost.FREE, encoded=parts)


def encoded(x: Value) -> Encoded | None:
    """What `x` is decoded from, if it is, through any transposes, reshapes and slices."""
    if x.view is None or x.view[0] not in ("transpose", "reshape", "slice"):
        return x.encoded
    (kind, detail), source = x.view, x.inputs[0]
    if (parts := encoded(source)) is None:
        return None

    def moved(part: Value) -> Value:
        if kind == "transpose":
            return values.transpose(part, detail)
        if part is not parts.levels and part.size == 1:
            return values.reshape(part, (1,) * len(x.shape))
        if part is not parts.levels and kind == "reshape" and (kept := _kept_axes(part.shape, source.shape, x.shape)):
            return values.reshape(part, kept)
        whole = values.broadcast(part, source.shape)
        return values.reshape(whole, x.shape) if kind == "reshape" else _sliced(whole, x.shape, detail)

    return parts.map(moved)


def _kept_axes(setting: values.Shape, old: values.Shape, new: values.Shape) -> values.Shape | None:
    """The shape of a scale after a reshape of its tensor, if that leaves alone each axis along which it varies."""
    places = {(extent, sizes.product(new[axis:])): axis for axis, extent in enumerate(new)}
    kept = [places.get((old[axis], sizes.product(old[axis:]))) for axis, extent in enumerate(setting) if extent != 1]
    if None in kept or 0 in new:
        return None
    return tuple(extent if axis in kept else 1 for axis, extent in enumerate(new))


def even_bytes(x: Value) -> tuple[Encoded, Any, Any] | None:
    """If `x` decodes bytes with one ordinary scale and one whole zero point: its parts, and those two numbers."""
    parts = encoded(x)
    if parts is None or parts.scale is None or parts.levels.dtype not in BYTES or parts.levels.constant is not None:
        return None
    scale, zero = values.uniform_value(parts.scale), parts.only_zero()
    if scale is None or zero is None or zero.dtype != parts.levels.dtype or not 2.0**-60 < scale < 2.0**60:
        return None
    return parts, scale, zero


def _sliced(x: Value, shape: values.Shape, spans: Sequence[Any]) -> Value:
    steps = [(span.start, span.step, span.length) for span in spans]
    if x.constant is not None and all(isinstance(number, int) for step in steps for number in step):
        return values.constant(derive(_slice_of, x.constant, steps))

    def locate(index: Index) -> tuple[Index, Bounds]:
        return tuple(start + step * position for (start, step, _), position in zip(steps, index, strict=True)), ()

    return values.view(x, shape, ("slice", tuple(spans)), locate)


def _slice_of(array: Array, steps: Sequence[tuple[int, int, int]]) -> Array:
    from_starts = array[tuple(slice(start, None, step) for start, step, _ in steps)]
    return from_starts[tuple(slice(length) for _, _, length in steps)]


def inlined(x: Value) -> tuple[Callable[[Read, Index], Expr], tuple[Value, ...]]:
    """Reads `x` by doing all the free work under it, even if some of that is stored too. Also gives what is left."""
    free, sources, pending = set[Value](), dict[Value, None](), [x]
    while pending:
        value = pending.pop()
        if value.cost is not Cost.FREE or value.element is None:
            sources[value] = None
        elif value not in free:
            free.add(value)
            pending += value.inputs

    def element(read: Read, index: Index) -> Expr:
        def step(value: Value, position: Index) -> Expr:
            return value.element(step, position) if value.element and value in free else read(value, position)

        return step(x, index)

    return element, tuple(sources)


def is_decodable(dtype: DType) -> bool:
    return values.has_arithmetic(dtype) or dtype.name in NARROW


def _spread(setting: Value | None, shape: values.Shape, axis: int | None, block_size: int) -> Value | None:
    """A scale or zero point with the rank of its tensor."""
    if setting is None:
        return None
    if (packed := setting.source("fields")) and setting.view and packed.constant is not None:
        setting = values.constant(derive(_fields_of, packed.constant, setting.view[1], setting.shape[1]))
    ones = [1] * len(shape)
    if (array := setting.constant) is not None and array.size and (array == array.flat[0]).all():
        return values.constant(array.flat[:1].reshape(ones))
    if len(setting.shape) <= 1 and all(assumptions.are_equal(extent, 1) for extent in setting.shape):
        return values.reshape(setting, ones)
    if axis is not None and block_size:
        return _in_blocks(setting, axis % len(shape), block_size, shape[axis])
    if axis is not None and len(setting.shape) == 1:
        return values.reshape(setting, [*ones[: axis % len(shape)], *setting.shape, *ones[axis % len(shape) + 1 :]])
    return values.reshape(setting, [*ones[len(setting.shape) :], *setting.shape])


def _in_blocks(setting: Value, axis: int, block_size: int, extent: Size) -> Value:
    def locate(index: Index) -> tuple[Index, Bounds]:
        return (*index[:axis], index[axis] // block_size, *index[axis + 1 :]), ()

    shape = (*setting.shape[:axis], extent, *setting.shape[axis + 1 :])
    return values.view(setting, shape, ("blocks", (axis, block_size)), locate, repeats=True)


def _is_plain_constant(x: Value) -> bool:
    """A bias or a number, which is better folded."""
    return x.constant is not None and (len(x.shape) < 2 or x.constant.size < 2)


@rule("dequantize", narrow=True)
def _dequantize(
    site: Site, levels: Value, scale: Value | None, zero: Value | None, dtype: DType, axis: int | None, block_size: int
) -> Value | None:
    if dtype not in (FLOAT32, dtypes.FLOAT64) or _is_plain_constant(levels):
        return None
    inner = encoded(levels)
    if inner and inner.scale is None and inner.zero is None and inner.levels.dtype.itemsize <= 2:  # an exact cast
        levels = inner.levels
    scale, zero = (_spread(setting, levels.shape, axis, block_size) for setting in (scale, zero))
    return decoded(Encoded(levels, scale, None if zero is None or values.uniform_value(zero) == 0 else zero), dtype)


@rule("straight_through", narrow=True)
def _straight_through(site: Site, levels: Value, twin: Value) -> Value | None:
    is_served = twin.dtype in (FLOAT32, dtypes.FLOAT64) and levels.dtype.itemsize <= 2
    return decoded(Encoded(levels), twin.dtype) if is_served and not _is_plain_constant(levels) else None


@rule("accumulator")
def _accumulator(site: Site, x: Value) -> Value | None:
    parts = encoded(x)
    is_whole = parts is not None and parts.scale is None and parts.zero is None and parts.levels.dtype == INT32
    return parts.levels if parts and is_whole else None


def _divided(x: Value, step: Value) -> Value:
    """Only the scale of exact sums takes the division in. Anything else must round just as the reference does."""
    parts = encoded(x)
    if parts and parts.levels.dtype == INT32 and parts.scale and parts.scale.constant is not None:
        scale, divisor = parts.scale.constant, values.uniform_value(step)
        if (
            divisor is not None
            and scale.dtype == FLOAT32
            and abs(divisor) > 2.0**-60
            and abs(scale).max(initial=0) < 2.0**60
        ):
            return decoded(parts._replace(scale=values.constant(derive(np.divide, scale, divisor))), FLOAT32)
    return rewrites.elementwise("divide", (x, step), FLOAT32, x.shape)


@rule("quantize")
def _quantize(
    site: Site, x: Value, scale: Value, zero: Value | None, dtype: DType, axis: int | None, block_size: int, **_: bool
) -> Value | None:
    """The levels are stored, so a product requantises as it stores, and only bytes pass to the next layer."""
    whole_zero = zero is None or zero.dtype == dtype
    if dtype not in BYTES or not whole_zero or (x.dtype, scale.dtype) != (FLOAT32, FLOAT32) or x.constant is not None:
        return None
    step = _spread(scale, x.shape, axis, block_size)
    assert step is not None
    shift = _spread(zero, x.shape, axis, block_size) or values.constant(np.zeros((), dtype))
    given, wanted = even_bytes(x), tuple(map(values.uniform_value, (step, shift)))
    if given and given[0].levels.dtype == dtype and given[1:] == wanted:
        return given[0].levels  # it was only moved since it was decoded
    levels = computed = rewrites.elementwise("to_level", (_divided(x, step), shift), dtype, x.shape)
    while computed.view:
        computed = computed.inputs[0]
    computed.cost = Cost.STORED
    return levels


def _fields_of(packed: Array, bits: int, columns: int) -> Array:
    fields: Array = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & np.uint8(2**bits - 1)
    return fields.reshape(len(packed), -1)[:, :columns]


def has_whole_words(packed: Value) -> bool:
    """Whether rows of bytes can be read four at a time."""
    return packed.buffer is not None and packed.shape[1] % WORD.itemsize == 0


@rule("unpack_fields")
def _unpack_fields(site: Site, packed: Value, bits: int, rows: int, columns: int) -> Value | None:
    if not (rows and isinstance(packed.size, int) and packed.size):
        return None
    packed = values.reshape(packed, (rows, packed.size // rows))
    unit = WORD if has_whole_words(packed) else packed.dtype
    per_unit = 8 * unit.itemsize // bits

    def element(read: Read, index: Index) -> Expr:
        row, column = index
        held = read(packed, (row, column // per_unit * unit.itemsize))
        if isinstance(held, Load):
            held = Load(unit, held.buffer, held.offset)
        shift = Apply(unit, "cast", (Position(dtypes.INT64, column % per_unit * bits),))
        field = Apply(unit, "bitwise_and", (Apply(unit, "shift_right", (held, shift)), Const(unit, 2**bits - 1)))
        return converted(field, packed.dtype)

    return Value(packed.dtype, site.result.shape, (packed,), element, Cost.FREE, "repeated", view=("fields", bits))
