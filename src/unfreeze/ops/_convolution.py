"""Convolution and pooling in any number of spatial axes, on `(batch, channels, *spatial)` tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from unfreeze.core import assumptions
from unfreeze.core.op import composite
from unfreeze.core.schema import Float, Real, Tensor
from unfreeze.core.variable import rank
from unfreeze.ops import _reductions as reductions
from unfreeze.ops._creation import iota, shape, size
from unfreeze.ops._indexing import slice
from unfreeze.ops._logic import equal, where
from unfreeze.ops._shapes import broadcast_to, expand_dims, moveaxis, reshape, transpose
from unfreeze.ops._windows import Padding, PerAxis, overlap_add, per_axis, sweeps, windows

__all__ = ["avg_pool", "conv", "max_pool"]


def _channels_last(x: Tensor) -> Tensor:
    assumptions.require_at_least(rank(x), 3, "the rank of x")
    return moveaxis(x, 1, -1)


def _tap_axes(x: Tensor) -> range:
    """Where the windows of `x` have their taps."""
    return range(rank(x) - 1, 2 * rank(x) - 3)


@composite()
def conv(
    x: Float,
    weight: Float,
    bias: Float | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlates `x` with `weight`, of shape `(filters, channels / groups, *window)`.

    `padding` is a number, one for each axis, a `(before, after)` pair for each axis, `"same"` (the odd element
    goes after) or `"same_lower"`.
    """
    assumptions.require_equal(rank(x), rank(weight), "the ranks of x and weight")
    image = _channels_last(x)
    filters, depth, *window = weight._type.shape
    window = [assumptions.fixed(extent) for extent in window]
    assumptions.require_at_least(groups, 1, "groups")
    assumptions.require_equal(x._type.shape[1], depth * groups, "the channels of x and those that weight takes")
    assumptions.require_equal(filters % groups, 0, "the filters left over by the groups and 0")

    patches = windows(image, window, strides, dilations, padding)
    places = shape(patches)[: rank(x) - 1]
    rows, taps = size(patches, range(rank(x) - 1)), math.prod(window)
    depth, width = size(weight, 1), size(weight, 0) // groups
    kernel = transpose(reshape(weight, (groups, width, depth, taps)), (0, 3, 2, 1))
    if groups == 1:
        product = reshape(patches, (rows, taps * depth)) @ reshape(kernel, (taps * depth, width))
    elif weight._type.shape[:2] == (groups, 1):  # depthwise: matrices of one column would waste the vector unit
        product = reductions.sum(
            reshape(patches, (rows, taps, groups)) * transpose(reshape(weight, (groups, taps))), axis=1
        )
    else:
        grouped = transpose(reshape(patches, (rows, taps, groups, depth)), (2, 0, 1, 3))
        product = reshape(grouped, (groups, rows, taps * depth)) @ reshape(kernel, (groups, taps * depth, width))
        product = moveaxis(product, 0, 1)
    result = reshape(product, (places, size(weight, 0)))
    if bias is not None:
        assumptions.require_equal(rank(bias), 1, "the rank of bias and 1")
        assumptions.require_equal(bias._type.shape[0], filters, "the size of bias and the number of filters")
        result = result + bias
    return moveaxis(result, -1, 1)


def _geometry(window: PerAxis, strides: PerAxis | None, **others: Any) -> dict[str, Any]:
    return {"window": window, "strides": window if strides is None else strides, **others}


def _max_pool_gradient(g: Tensor, out: Tensor, x: Tensor, **attributes: Any) -> Tensor:
    geometry, image = _geometry(**attributes), _channels_last(x)
    patches = windows(image, **geometry, fill=-math.inf)
    taps = size(patches, _tap_axes(x))
    flat = reshape(patches, (shape(patches)[: rank(x) - 1], taps, size(x, 1)))
    first = equal(reductions.argmax(flat, -2, keepdims=True), expand_dims(iota(taps), -1))
    spread = where(first, expand_dims(_channels_last(g), -2), 0)
    return moveaxis(overlap_add(reshape(spread, shape(patches)), image, **geometry), -1, 1)


@composite(_max_pool_gradient)
def max_pool(
    x: Real,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilations: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each window. `strides` defaults to `window`. The first of ties gets the gradient."""
    geometry = _geometry(window, strides, padding=padding, dilations=dilations, ceil_mode=ceil_mode)
    return moveaxis(reductions.max(windows(_channels_last(x), **geometry, fill=-math.inf), _tap_axes(x)), -1, 1)


@composite()
def avg_pool(
    x: Float,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilations: PerAxis = 1,
    ceil_mode: bool = False,
    count_padding: bool = False,
) -> Tensor:
    """The mean of each window. Padding counts as zeros with `count_padding`, and is left out without."""
    geometry, image = (
        _geometry(window, strides, padding=padding, dilations=dilations, ceil_mode=ceil_mode),
        _channels_last(x),
    )
    total = reductions.sum(windows(image, **geometry), _tap_axes(x))
    if count_padding and (isinstance(padding, str) or not ceil_mode):
        return moveaxis(total / math.prod(per_axis(window, rank(x) - 2, "window")), -1, 1)
    counted = [size(image, axis) for axis in range(1, rank(x) - 1)]
    if count_padding:  # the padding counts, but not what ceil_mode lets a window overhang
        axes = sweeps(image._type.shape, **geometry)
        counted = [extent + axis.before + axis.after for extent, axis in zip(counted, axes, strict=True)]
        geometry["padding"] = 0
    ones = broadcast_to(np.ones((), x.dtype), (1, *counted, 1))
    count = reductions.sum(windows(ones, **geometry), _tap_axes(x))
    return moveaxis(total / slice(count, [0] * (rank(x) - 2), shape(total)[1:-1], range(1, rank(x) - 1)), -1, 1)
