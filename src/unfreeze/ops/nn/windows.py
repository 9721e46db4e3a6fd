"""Sliding windows over a channels-last tensor, which convolution and pooling are written with."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.op import primitive
from unfreeze.core.schema import Like, Real, Tensor
from unfreeze.core.sizes import Size
from unfreeze.core.types import TensorType
from unfreeze.ops.indexing.indexing import require_shape

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Literal["same", "same_lower"] | Sequence[int] | Sequence[Sequence[int]]


class Sweep(NamedTuple):
    """How a window moves along one axis: tap `t` of window `i` reads `i * stride + t * dilation - before`."""

    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size
    places: Size

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def per_axis(value: Any, axes: int, name: str) -> tuple[Any, ...]:
    values = (value,) * axes if isinstance(value, int | str) else tuple(value)
    if len(values) != axes:
        raise OpError(f"expected {name} for {axes} spatial axes, got {value}")
    return values


def sweeps(
    shape: Sequence[Size], window: PerAxis, strides: PerAxis, dilations: PerAxis, padding: Padding, ceil_mode: bool
) -> list[Sweep]:
    """One sweep for each spatial axis of a `(batch, *spatial, channels)` shape."""
    assumptions.require_at_least(len(shape), 3, "the rank")
    settings = {"window": window, "strides": strides, "dilations": dilations, "padding": padding}
    columns = [per_axis(value, len(shape) - 2, name) for name, value in settings.items()]
    result = []
    for extent, taps, stride, dilation, pad in zip(shape[1:-1], *columns, strict=True):
        assumptions.require_at_least(min(taps, stride, dilation), 1, "each window size, stride and dilation")
        reach = (taps - 1) * dilation + 1
        if isinstance(pad, str):
            count = sizes.ceildiv(extent, stride)
            total = sizes.maximum((count - 1) * stride + reach - extent, 0)
            before = total // 2 if pad == "same" else total - total // 2
            after = total - before
            assumptions.require_at_least(extent, 1, "each spatial size")
        else:
            before, after = per_axis(pad, 2, "a pair of paddings")
            assumptions.require_at_least(sizes.minimum(before, after), 0, "each padding")
            count = (extent + before + after - reach + (stride - 1 if ceil_mode else 0)) // stride + 1
            if ceil_mode:  # the last window must not start in the padding
                count = sizes.minimum(count, sizes.ceildiv(extent + before, stride))
            assumptions.require_at_least(count, 1, f"the number of places for a window of {reach}")
        result.append(Sweep(taps, stride, dilation, before, after, count))
    return result


def _windows_type(x: TensorType, fill: float = 0, **geometry: Any) -> TensorType:
    axes = sweeps(x.shape, **geometry)
    return x.with_shape((x.shape[0], *(axis.places for axis in axes), *(axis.taps for axis in axes), x.shape[-1]))


def _margins(shape: Sequence[int], axes: Sequence[Any]) -> list[tuple[int, int]]:
    """How much to pad each axis so that all windows lie inside."""
    spatial = [
        (axis.before, max(0, (axis.places - 1) * axis.stride + axis.reach - axis.before - extent))
        for extent, axis in zip(shape[1:-1], axes, strict=True)
    ]
    return [(0, 0), *spatial, (0, 0)]


def _inside(margins: Sequence[tuple[int, int]], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(before, before + extent) for (before, _), extent in zip(margins, shape, strict=True))


def fill_value(fill: float, dtype: dtypes.DType) -> Any:
    return dtypes.lowest(dtype) if fill == -np.inf else dtype.type(fill)


@primitive(_windows_type, lambda g, out, x, fill, **geometry: overlap_add(g, x, **geometry))
def windows(
    x: Real,
    window: PerAxis,
    strides: PerAxis = 1,
    dilations: PerAxis = 1,
    padding: Padding = 0,
    ceil_mode: bool = False,
    fill: float = 0.0,
) -> Tensor:
    """The windows of a `(batch, *spatial, channels)` tensor, as `(batch, *places, *window, channels)`."""
    axes: list[Any] = sweeps(x.shape, window, strides, dilations, padding, ceil_mode)
    margins, padded = _margins(x.shape, axes), x
    if any(map(any, margins)):
        extents = [extent + sum(margin) for extent, margin in zip(x.shape, margins, strict=True)]
        padded = np.full(extents, fill_value(fill, x.dtype), x.dtype)
        padded[_inside(margins, x.shape)] = x
    every = sliding_window_view(padded, [axis.reach for axis in axes], tuple(range(1, x.ndim - 1)))
    places = [slice(0, axis.places * axis.stride, axis.stride) for axis in axes]
    taps = [slice(None, None, axis.dilation) for axis in axes]
    return every[:, *places, :, *taps].transpose(*range(x.ndim - 1), *range(x.ndim, every.ndim), x.ndim - 1)


def _overlap_add_type(x: TensorType, like: TensorType, **geometry: Any) -> TensorType:
    require_shape(x, _windows_type(like, **geometry).shape, "x and the windows of like")
    return x.with_shape(like.shape)


@primitive(_overlap_add_type, lambda g, out, x, like, **geometry: windows(g, **geometry))
def overlap_add(
    x: Real,
    like: Like,
    window: PerAxis,
    strides: PerAxis = 1,
    dilations: PerAxis = 1,
    padding: Padding = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """Adds each of the windows `x` back to the place in a tensor shaped `like` that `windows` takes it from."""
    axes: list[Any] = sweeps(like.shape, window, strides, dilations, padding, ceil_mode)
    margins = _margins(like.shape, axes)
    total = np.pad(np.zeros(like.shape, x.dtype), margins)
    for tap in itertools.product(*(range(axis.taps) for axis in axes)):
        starts = [position * axis.dilation for position, axis in zip(tap, axes, strict=True)]
        places = [
            slice(start, start + (a.places - 1) * a.stride + 1, a.stride) for start, a in zip(starts, axes, strict=True)
        ]
        total[:, *places] += x[..., *tap, :]
    return total[_inside(margins, like.shape)]
