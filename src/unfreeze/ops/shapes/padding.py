"""Growing or cropping a tensor at its borders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Sizes, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType, normalize_axes
from unfreeze.core.variable import Variable, rank
from unfreeze.ops.elementwise.arithmetic import maximum, minimum
from unfreeze.ops.elementwise.logic import where
from unfreeze.ops.indexing.indexing import take
from unfreeze.ops.reductions.reductions import sum
from unfreeze.ops.shapes.coordinates import wide
from unfreeze.ops.shapes.creation import iota, size, zero_of, zeros_like
from unfreeze.ops.shapes.shapes import broadcast_to

__all__ = ["pad"]

PadMode: TypeAlias = Literal["constant", "reflect", "symmetric", "edge", "wrap"]


def _pad_constant_type(x: TensorType, before: TensorType, after: TensorType, value: TensorType) -> TensorType:
    assumptions.require_equal(value.ndim, 0, "the rank of value and that of a scalar")
    for widths in (before, after):
        assumptions.require_equal(len(widths.entries()), x.ndim, "the number of widths and the rank")
    shape = [
        assumptions.unknown() if first is None or last is None else first + extent + last
        for first, extent, last in zip(before.entries(), x.shape, after.entries(), strict=True)
    ]
    for extent in shape:
        assumptions.require_at_least(extent, 0, "each size after cropping")
    return x.with_shape(shape)


def _pad_constant_gradient(g: Tensor, out: Tensor, x: Tensor, before: Tensor, after: Tensor, value: Tensor) -> Any:
    is_border = pad_constant(zeros_like(x, dtypes.BOOL), before, after, True)
    return pad_constant(g, -before, -after, 0), None, None, sum(where(is_border, g, 0))


@primitive(_pad_constant_type, _pad_constant_gradient, on_sizes=True)
def pad_constant(x: Tensor, before: Sizes, after: Sizes, value: Tensor) -> Tensor:
    """Element `i` is `x[i - before]` where that exists, and `value` elsewhere. There are two widths for each axis."""
    result = np.full(before + np.array(x.shape, np.int64) + after, value, np.result_type(x, value))
    kept = [
        (max(-first, 0), max(-first, min(extent, extent + last), 0), first)
        for first, extent, last in zip(before.tolist(), x.shape, after.tolist(), strict=True)
    ]
    source: Any = (*(slice(start, stop) for start, stop, _ in kept), ...)
    target: Any = (*(slice(start + shift, stop + shift) for start, stop, shift in kept), ...)
    result[target] = x[source]
    return result


def _folded(places: Tensor, extent: Tensor, mode: PadMode) -> Tensor:
    """The position inside an axis that each place, inside or not, copies."""
    if mode == "edge":
        return maximum(minimum(places, extent - 1), 0)
    if mode == "wrap":
        return places % extent
    period = 2 * extent if mode == "symmetric" else 2 * extent - 2
    phase = places % period
    return minimum(phase, period - phase - int(mode == "symmetric"))


@composite(traits=Trait.CHOOSES)
def pad_axes(
    x: Tensor, before: Sizes, after: Sizes, value: Tensor | None, axes: Sequence[int] | None, mode: PadMode
) -> Tensor:
    """`pad`, with one vector of widths for each side."""
    axes = normalize_axes(axes, rank(x))
    before, after = broadcast_to(wide(before), [len(axes)]), broadcast_to(wide(after), [len(axes)])
    if mode == "constant":
        sides = [[side[axes.index(a)] if a in axes else 0 for a in range(rank(x))] for side in (before, after)]
        return pad_constant(x, sides[0], sides[1], zero_of(x.dtype) if value is None else value)
    for number, axis in enumerate(axes):
        first, last = before[number], after[number]
        kept = size(x, axis) + minimum(first, 0) + minimum(last, 0)
        places = iota(first + size(x, axis) + last) - maximum(first, 0)
        x = take(x, _folded(places, kept, mode) - minimum(first, 0), axis)
    return x


def _is_zero(width: Any) -> bool:
    return isinstance(width, int | np.integer) and bool(width == 0)


def pad(
    x: Tensor, widths: Any, mode: PadMode = "constant", value: Tensor = None, axes: Sequence[int] | None = None
) -> Tensor:
    """Adds a border along `axes` (by default all): of `value` (by default zeros), or copied from `x` as NumPy does.

    `widths` has a `(before, after)` pair for each axis, or is one pair or one number for all; it may be or hold integer
    variables. A negative width crops. The modes are "constant", "reflect", "symmetric", "edge" and "wrap".
    """
    if isinstance(widths, Variable):
        if widths.shape == ():
            return pad_axes(x, widths, widths, value, axes, mode)
        if widths.shape is not None and isinstance(widths.shape[-1], int) and widths.shape[-1] > 2:
            raise OpError(f"pad: expected widths to be (before, after) pairs, got shape {widths.shape}")
        return pad_axes(x, widths[..., 0], widths[..., -1], value, axes, mode)
    widths = widths.tolist() if isinstance(widths, np.ndarray) else widths
    if not isinstance(widths, list | tuple):
        widths = (widths, widths)
    nested = [isinstance(pair, list | tuple | np.ndarray) for pair in widths]
    pairs = widths if all(nested) else [widths]
    if any(nested) != (bool(nested) and all(nested)) or any(len(pair) not in (1, 2) for pair in pairs):
        raise OpError(f"pad: expected widths to be (before, after) pairs, got {widths!r}")
    shape = x.shape if isinstance(x, Variable) else np.shape(x)
    named = range(len(shape)) if axes is None and shape is not None else axes
    if mode != "constant" and named is not None and len(named) == len(pairs):  # copying an axis unchanged costs time
        padded = [number for number, pair in enumerate(pairs) if not all(map(_is_zero, pair))]
        axes, pairs = [named[number] for number in padded], [pairs[number] for number in padded]
    return pad_axes(x, [pair[0] for pair in pairs], [pair[-1] for pair in pairs], value, axes, mode)
