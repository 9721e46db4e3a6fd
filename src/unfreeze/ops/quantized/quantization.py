"""Linear quantisation, for the readers of quantised models.

Integers carry no gradient. So an op that makes them also has a *twin*: the same numbers as floats, before they were
rounded. Whatever turns the integers back into floats takes its values from them, and its gradient through the twin.
"""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.op import composite
from unfreeze.core.schema import DTypeLike, Float, Integer, Role, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.types import normalize_axis
from unfreeze.core.variable import Variable, map_operands, producer, rank, sizes_of, type_of
from unfreeze.ops._precision import widened
from unfreeze.ops._rules import require_broadcasts_to
from unfreeze.ops.elementwise.arithmetic import maximum, minimum
from unfreeze.ops.elementwise.bits import bitwise_and, right_shift
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.elementwise.rounding import clip, round
from unfreeze.ops.indexing.indexing import take
from unfreeze.ops.quantized.narrowing import narrow_cast
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes.coordinates import along
from unfreeze.ops.shapes.creation import cast, iota, size, stop_gradient
from unfreeze.ops.shapes.shapes import broadcast_to, reshape

__all__: list[str] = []

Encoded: TypeAlias = Annotated[Any, Role("iuf", shared=False, learned=False)]
"""Levels, scales and zero points, which stand for weights only together."""

KEEPS_LEVELS = Trait.ARRANGES | Trait.LOOKS_UP | Trait.JOINS | Trait.CHOOSES
"""Ops that make of the twins of their operands the twin of their result."""


def _as(x: Tensor, dtype: DType) -> Tensor:
    if x.dtype.itemsize == 1 and x.dtype.isbuiltin != 1:  # NumPy cannot convert between all of the narrow types
        x = cast(x, "float32")
    return x if x.dtype == dtype else cast(x, dtype)


def spread(setting: Tensor, x: Tensor, dtype: DType, axis: int | None, block_size: int) -> Tensor:
    """A scale or zero point as `dtype`, ready to broadcast to `x`."""
    setting = _as(setting, dtype)
    if rank(setting) <= 1 and all(assumptions.are_equal(extent, 1) for extent in sizes_of(setting)):
        return reshape(setting, ()) if rank(setting) else setting
    if axis is not None and block_size:
        assumptions.require_equal(rank(setting), rank(x), "the ranks of x and of its blocked scales and zero points")
        axis = normalize_axis(axis, rank(x))
        blocks = (sizes_of(x)[axis] + block_size - 1) // block_size
        assumptions.require_equal(sizes_of(setting)[axis], blocks, "the number of scales and that of blocks")
        setting = _repeated(setting, x, axis, block_size)
    elif axis is not None and rank(setting) == 1 and rank(x) > 1:
        assumptions.require_at_least(rank(x), max(axis + 1, -axis), f"the rank of x, for axis {axis},")
        setting = along(setting, axis, rank(x))
    require_broadcasts_to(sizes_of(setting), sizes_of(x))
    return setting


def _repeated(setting: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    counts, extent = type_of(setting).static_shape, sizes_of(x)[axis]
    if counts is None or counts[axis] * block_size != extent or 0 in counts:
        return take(setting, iota(size(x, axis)) // block_size, axis)
    # Whole blocks need no look-up, and so their gradient is a plain sum.
    before, after = counts[: axis + 1], counts[axis + 1 :]
    blocks = broadcast_to(reshape(setting, (*before, 1, *after)), (*before, block_size, *after))
    return reshape(blocks, (*before[:-1], extent, *after))


@composite()
def quantize(
    x: Float,
    scale: Encoded,
    zero: Encoded | None = None,
    *,
    dtype: DTypeLike,
    axis: int | None = 1,
    block_size: int = 0,
    saturate: bool = True,
) -> tuple[Tensor, Tensor]:
    """`x / scale + zero` rounded to `dtype`, and its twin.

    A vector of scales lies along `axis`, or with `block_size` each scale serves so many elements along it. Without
    an axis, the scales broadcast.
    """
    ratio = widened(x / spread(scale, x, x.dtype, axis, block_size))
    shift = None if zero is None else spread(zero, x, ratio.dtype, axis, block_size)
    twin = ratio if shift is None else ratio + shift
    if dtypes.is_float(dtype):
        import ml_dtypes

        high = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        return narrow_cast(twin, dtype, saturate or "float8" not in dtype.name), clip(twin, -high, high)
    low, high = dtypes.integer_limits(dtype)
    whole = clip(round(ratio) if shift is None else round(ratio) + shift, low, high)
    # Up to half a level past the ends, a value is only rounded. So it keeps its gradient, as in PyTorch.
    return cast(whole if dtype.isbuiltin == 1 else cast(whole, "int32"), dtype), clip(twin, low - 0.5, high + 0.5)


@composite()
def dynamic_quantize(x: Float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`x` as uint8 over its own range and 0, the scale, the zero point, and the twin. The range has no gradient."""
    fixed = stop_gradient(x)
    low, high = minimum(reductions.min(fixed), 0), maximum(reductions.max(fixed), 0)
    scale = where(equal(low, high), 1, (high - low) / 255)
    zero = round(clip(-low / scale, 0, 255))
    return cast(clip(round(x / scale) + zero, 0, 255), "uint8"), scale, cast(zero, "uint8"), x / scale + zero


@composite()
def dequantize(
    levels: Encoded,
    scale: Encoded | None,
    zero: Encoded | None = None,
    *,
    dtype: DTypeLike,
    axis: int | None = 1,
    block_size: int = 0,
) -> Tensor:
    """`(levels - zero) * scale` as `dtype`; see `quantize`."""
    wide = dtypes.FLOAT32 if dtypes.is_narrow_float(dtype) else dtype
    x = _as(levels, wide)
    x = x if zero is None else x - spread(zero, x, wide, axis, block_size)
    return _as(x if scale is None else x * spread(scale, x, wide, axis, block_size), dtype)


@composite()
def unpack_fields(packed: Integer, bits: int, rows: int, columns: int) -> Tensor:
    """A uint8 matrix of the first `columns` fields of `bits` bits in each row. A byte holds its lowest field first."""
    if packed.dtype != "uint8" or bits not in (1, 2, 4, 8):
        raise OpError(f"expected uint8 with fields of 1, 2, 4 or 8 bits, got {packed.dtype} and {bits}")
    fields = right_shift(reshape(packed, (rows, -1, 1)), np.arange(0, 8, bits, dtype=np.uint8))
    return reshape(bitwise_and(fields, 2**bits - 1), (rows, -1))[:, :columns]


@composite()
def accumulator(x: Float) -> Tensor:
    """A sum of products of levels as int32, which wraps around. Its twin is `x`."""
    return cast(cast(x, "int64"), "int32")


@composite(lambda g, out, levels, twin: (None, g))
def straight_through(levels: Encoded, twin: Float) -> Tensor:
    """The values of `levels`, with the dtype and the gradient of `twin`."""
    return _as(levels, twin.dtype)


def _twin(x: Variable, known: dict[Variable, Variable | None]) -> Variable | None:
    node = producer(x)
    if node is None or not (dtypes.kind(x.dtype) in "iu" or x.dtype.itemsize == 1) or x.dtype.itemsize == 8:
        return None
    if node.op.name in ("quantize", "dynamic_quantize"):
        return node.outputs[-1] if x is node.outputs[0] else None
    if node.op.name == "accumulator":
        return node.inputs[0]
    if not node.op.has(KEEPS_LEVELS):
        return None
    levels = [item for role, item in node.op.schema.paired(node.operands) if role.shared]
    for item in levels:
        if item not in known:
            known[item] = _twin(item, known)
    if (found := next((twin for item in levels if (twin := known[item]) is not None), None)) is None:
        return None

    def as_float(item: Variable) -> Tensor:
        return _as(item if known[item] is None else known[item], found.dtype)

    operands = [
        map_operands(as_float, (entry,))[0] if role.shared else entry
        for role, entry in zip(node.op.schema.roles, node.operands, strict=True)
    ]
    results = node.op(*operands, **node.attributes)
    return results[node.outputs.index(x)] if node.op.schema.returns_many else results  # type: ignore[no-any-return]


def differentiable(levels: Variable) -> Any:
    """`levels` as floats with a gradient if they were quantised within the graph, or else as they are."""
    twin = _twin(levels, {})
    return levels if twin is None else straight_through(levels, twin)
