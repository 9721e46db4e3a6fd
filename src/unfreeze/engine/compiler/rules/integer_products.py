"""Products and convolutions of two tensors of bytes, with exact int32 sums.

A *word* holds neighbouring elements of the depth, and one instruction adds the products of two words. Most processors
can do that exactly for pairs of int16, which also have room to take the zero points off first. Some can for four bytes.
Plain AVX2 multiplies bytes too, but saturates each pair's sum, so it gets only weights that cannot reach the limit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from unfreeze.core import assumptions, sizes
from unfreeze.core.dtypes import FLOAT32, INT32, Array, DType
from unfreeze.core.sizes import Size
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Apply, Const, Expr, Index, guarded
from unfreeze.engine.compiler.ir.references import derive
from unfreeze.engine.compiler.ir.scalar_math import NARROW, converted
from unfreeze.engine.compiler.ir.values import Cost, Encoded, Read, Shape, Value
from unfreeze.engine.compiler.rules import narrow_products, products, rewrites
from unfreeze.engine.compiler.rules.decoding import BYTES, decoded, encoded
from unfreeze.engine.compiler.rules.registry import Tiling

INT8, UINT8, INT16 = np.dtype("int8"), np.dtype("uint8"), np.dtype("int16")
_MOST_TERMS = 2**31 // 255**2
"""No sum of so many products of centred bytes overflows."""
_FEW_BITS = ("int4", "uint4", "int2", "uint2")

Arrange: TypeAlias = Callable[[Value, Value | None], Value]
"""Makes the left matrices of a tensor. Padding gets the second argument, or without that zeros."""


def operands(x: Value, y: Value, terms: Size) -> tuple[Encoded, Encoded] | None:
    """The levels of both, if they are bytes with whole zero points."""
    left, right = encoded(x), encoded(y)
    if left is None or right is None:
        return None
    if right.levels.dtype.name in _FEW_BITS:
        right = right.map(_in_bytes(right.scale))
    for parts in (left, right):
        if parts.levels.dtype not in BYTES or (parts.zero is not None and parts.zero.dtype != parts.levels.dtype):
            return None
    is_safe = assumptions.is_nonnegative(_MOST_TERMS - terms) and assumptions.is_nonnegative(terms - 1)
    return (left, right) if is_safe else None


def _in_bytes(scale: Value | None) -> Callable[[Value], Value]:
    def widen(part: Value) -> Value:
        is_served = part is not scale and part.constant is not None
        return values.constant(derive(np.asarray, part.constant, INT8)) if is_served else part

    return widen


def _mapped(function: str, dtype: DType, x: Value, *others: Value) -> Value:
    return rewrites.elementwise(function, (x, *others), dtype, x.shape)


def as_dtype(x: Value, dtype: DType) -> Value:
    if x.constant is not None:
        return values.constant(derive(np.asarray, x.constant, dtype))
    if x.dtype.name in NARROW:
        x = decoded(Encoded(x), FLOAT32)
    return x if x.dtype == dtype else _mapped("cast", dtype, x)


def centred(parts: Encoded) -> Value:
    """`levels - zero` as int16."""
    levels, zero = parts.levels, parts.zero
    if levels.constant is not None and zero is not None and zero.constant is not None:
        return values.constant(derive(np.subtract, as_dtype(levels, INT16).constant, zero.constant))
    key = "centred", zero and (zero if zero.constant is None or zero.size != 1 else values.uniform_value(zero))
    if key not in levels.derived:
        wide = as_dtype(levels, INT16)
        levels.derived[key] = wide if zero is None else _mapped("subtract", INT16, wide, as_dtype(zero, INT16))
    return levels.derived[key]


def scaled(sums: Value, dtype: DType, *scales: Value | None) -> Value:
    """The floats that `sums` stand for. The scales broadcast to them."""
    present = [as_dtype(scale, dtype) for scale in scales if scale is not None]
    if len(present) == 2 and all(scale.constant is not None for scale in present):
        present = [values.constant(derive(np.multiply, *(scale.constant for scale in present)))]
    rank = len(sums.shape)
    present = [values.reshape(scale, (1,) * (rank - len(scale.shape)) + scale.shape) for scale in present]
    result = decoded(Encoded(sums, *present[:1]), dtype)
    return _mapped("multiply", dtype, result, present[1]) if present[1:] else result


def biased(x: Value, bias: Value) -> Value:
    """`x + bias`. A constant bias becomes a zero point of the sums, so that requantising is one multiplication."""
    parts = x.encoded
    if parts and parts.scale and parts.scale.constant is not None and bias.constant is not None:
        with np.errstate(all="ignore"):
            is_safe = (np.abs(bias.constant / parts.scale.constant) < 2.0**40).all()
        if is_safe:
            zero = derive(np.negative, derive(np.divide, bias.constant, parts.scale.constant))
            return decoded(parts._replace(zero=values.constant(zero)), x.dtype)
    return _mapped("add", x.dtype, x, bias)


def framed(x: Value, before: Sequence[Size], shape: Shape, fill: Value | None) -> Value:
    """`x` inside a larger tensor that is stored. `fill` broadcasts to that."""
    if shape == x.shape:
        return x
    if x.constant is not None and fill is None:
        widths = [(first, whole - first - own) for first, whole, own in zip(before, shape, x.shape, strict=True)]
        return values.constant(derive(np.pad, x.constant, widths))
    around = values.broadcast(fill or values.constant(np.zeros((), x.dtype)), shape)

    def element(read: Read, index: Index) -> Expr:
        inside = tuple(position - first for position, first in zip(index, before, strict=True))
        return guarded(tuple(zip(inside, x.shape, strict=True)), read(x, inside), read(around, index))

    return Value(x.dtype, shape, (x, around), element, access="moved")


def lengthened(x: Value, axis: int, multiple: int, fill: Value | None = None) -> Value:
    shape = list(x.shape)
    shape[axis] = sizes.ceildiv(shape[axis], multiple) * multiple
    return framed(x, [0] * len(shape), tuple(shape), fill)


def longest_word(tiling: Tiling) -> int:
    return 4 if tiling.byte_dot is not None or tiling.has_saturating_dot else 2


def matmul(x: Value, y: Value, batch: Shape, tiling: Tiling) -> Value | None:
    """None unless both are bytes whose scales and zero points stay the same along the depth."""
    if (found := operands(x, y, x.shape[-1])) is None:
        return None
    left, right = found
    if not (left.is_even_along(-1) and right.is_even_along(-2)):
        return None
    word = longest_word(tiling)
    padded = right._replace(levels=lengthened(right.levels, -2, word))
    total = sums(left, padded, lambda rows, fill: lengthened(rows, -1, word, fill), batch, tiling)
    return scaled(total, x.dtype, left.scale, right.scale)


def sums(x: Encoded, y: Encoded, arrange: Arrange, batch: Shape, tiling: Tiling) -> Value:
    """`arrange(x - zero) @ (y - zero)` in int32, for a depth of whole words."""
    if y.levels.constant is None:
        return of_pairs(arrange(centred(x), None), centred(y), batch, tiling)
    weight, zero = _signed(y)
    if zero is None and tiling.byte_dot is not None:
        return _of_bytes(x, weight, arrange, batch, tiling, tiling.byte_dot)
    if zero is None and tiling.has_saturating_dot and _cannot_saturate(weight):
        return _of_bytes(x, weight, arrange, batch, tiling, UINT8)

    left, columns = arrange(centred(x), None), weight.shape[-1]
    tile = tiling.tile(INT32, left.shape[-2], columns, spare=1)
    panels = products.panels(values.constant(derive(_words, weight, 2)), tile[1])
    pairs = narrow_products.unpanelled(panels)
    wide = _free("widen_pairs", pairs)
    if zero is not None:
        wide = _free("subtract_from_pairs", wide, narrow_products.widened_to(zero, pairs.shape[-1]))
    return products.product(left, narrow_products.from_panels(panels, wide, batch, True), batch, columns, tile, INT32)


def _cannot_saturate(weight: Array) -> bool:
    """Whether any two bytes times any two weights add up to an int16. Quantisers call that a reduced range."""
    return bool(weight.min(initial=0) >= -64 and weight.max(initial=0) <= 64)


def _free(function: str, x: Value, *others: Value) -> Value:
    result = values.elementwise(function, (x, *others), INT32, x.shape)
    result.cost = Cost.FREE
    return result


def _signed(y: Encoded) -> tuple[Array, Value | None]:
    """Constant levels as int8, and as int16 what is still to be taken off them."""
    levels = y.levels.constant
    assert levels is not None
    zero = as_dtype(y.zero or values.constant(np.zeros((1,) * levels.ndim, INT8)), INT16)
    if zero.constant is not None:
        low, high = (bound(-2, keepdims=True) - zero.constant for bound in (levels.min, levels.max))
        if low.min(initial=0) >= -128 and high.max(initial=0) <= 127:
            return levels if y.zero is None and levels.dtype == INT8 else derive(_less, levels, zero.constant), None
    middle = np.array(0 if levels.dtype == INT8 else 128, INT16)
    if zero.constant is None:
        return derive(_less, levels, middle), _mapped("subtract", INT16, zero, values.constant(middle))
    return derive(_less, levels, middle), values.constant(derive(np.subtract, zero.constant, middle))


def _less(levels: Array, zero: Array) -> Array:
    return levels.view(INT8) - zero.astype(INT8)  # wraps round to the right answer


def _words(array: Array, count: int) -> Array:
    """Joins each `count` rows into one row of words."""
    *batch, depth, columns = array.shape
    joined = np.empty((*batch, depth // count, columns, count), array.dtype)
    for place in range(count):
        joined[..., place] = array[..., place::count, :]
    return joined.view(f"i{count * array.itemsize}")[..., 0]


def of_pairs(x: Value, y: Value, batch: Shape, tiling: Tiling) -> Value:
    """`x @ y` in int32, for int16 operands of an even depth."""

    def element(read: Read, index: Index) -> Expr:
        *at, word, column = index
        low, high = (converted(read(y, (*at, 2 * word + place, column)), INT32) for place in (0, 1))
        halves = Apply(INT32, "bitwise_and", (low, Const(INT32, 0xFFFF))), Apply(INT32, "shift_left", (high, _SIXTEEN))
        return Apply(INT32, "bitwise_or", halves)

    if y.constant is None:
        words = Value(INT32, (*y.shape[:-2], y.shape[-2] // 2, y.shape[-1]), (y,), element, Cost.CHEAP, "moved")
    else:
        words = values.constant(derive(_words, y.constant, 2))
    return _of_words(x, words, batch, tiling)


_SIXTEEN = Const(INT32, 16)


def _of_words(x: Value, words: Value, batch: Shape, tiling: Tiling) -> Value:
    spare = 1 if x.dtype == INT16 else 2 if tiling.byte_dot is None else 0  # for products on their way to the sums
    tile = tiling.tile(INT32, x.shape[-2], words.shape[-1], spare)
    right = products.packed_right(products.panels(words, tile[1]), batch)
    return products.product(x, right, batch, words.shape[-1], tile, INT32)


def _of_bytes(x: Encoded, weight: Array, arrange: Arrange, batch: Shape, tiling: Tiling, dtype: DType) -> Value:
    """The instruction takes the levels of `x` as they are, in `dtype`. The zero point's share comes off afterwards."""

    def moved(levels: Value) -> Value:
        if levels.dtype == dtype:
            return levels
        if levels.constant is not None:
            return values.constant(derive(_with_other_sign, levels.constant, dtype))
        flipped = _mapped(
            "bitwise_xor", levels.dtype, levels, values.constant(np.array(128, np.uint8).view(levels.dtype))
        )
        return levels.derived.setdefault("other sign", _mapped("cast", dtype, flipped))

    zero = moved(x.zero or values.constant(np.zeros((), x.levels.dtype)))
    is_centred = values.uniform_value(zero) == 0
    left = arrange(moved(x.levels), None if is_centred else zero)
    total = _of_words(left, values.constant(derive(_words, weight, 4)), batch, tiling)
    if is_centred:
        return total
    column_sums = values.constant(derive(_column_sums, weight))
    zero = as_dtype(values.reshape(zero, ()) if zero.size == 1 else zero, INT32)
    if zero.constant is not None:
        share = values.constant(derive(np.multiply, zero.constant, column_sums.constant))
    else:
        shape = assumptions.broadcast_shapes(zero.shape, column_sums.shape)
        share = rewrites.elementwise("multiply", (zero, column_sums), INT32, shape)
    return _mapped("subtract", INT32, total, share)


def _with_other_sign(levels: Array, dtype: DType) -> Array:
    return np.asarray(levels.view(UINT8) ^ UINT8.type(128)).view(dtype)


def _column_sums(weight: Array) -> Array:
    total: Array = weight.sum(-2, INT32, keepdims=True)
    return total
