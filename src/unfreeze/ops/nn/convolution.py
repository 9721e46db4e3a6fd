"""Convolution and pooling in any number of spatial axes, on `(batch, channels, *spatial)` tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.op import composite
from unfreeze.core.schema import Float, Real, Sizes, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.variable import rank, sizes_of, type_of
from unfreeze.ops._precision import restored, widened
from unfreeze.ops.elementwise.arithmetic import maximum
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.indexing.indexing import slice, unslice
from unfreeze.ops.indexing.subscript import END
from unfreeze.ops.nn.windows import Padding, PerAxis, overlap_add, per_axis, sweeps, windows
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes.creation import cast, iota, shape, size
from unfreeze.ops.shapes.shapes import broadcast_to, expand_dims, flatten, moveaxis, reshape, transpose

__all__ = ["avg_pool", "col2im", "conv", "conv_transpose", "dilate", "im2col", "max_pool"]


def _losing_fill(x: Tensor) -> float:
    """Padding that never wins a maximum. In a float without infinities, -inf would become NaN."""
    return float(dtypes.lowest(x.dtype)) if dtypes.is_float(x.dtype) else -math.inf


def channels_last(x: Tensor) -> Tensor:
    assumptions.require_at_least(rank(x), 3, "the rank of x")
    return moveaxis(x, 1, -1)


def tap_axes(x: Tensor) -> range:
    """Where the windows of `x` have their taps."""
    return range(rank(x) - 1, 2 * rank(x) - 3)


def entries(vector: Tensor, count: int, name: str) -> list[Tensor]:
    """The elements of a vector that must have `count` of them, each as a scalar."""
    flat = reshape(vector, (size(vector),))
    assumptions.require_equal(sizes_of(flat)[0], count, f"the length of {name} and the number of its axes")
    return [flat[position] for position in range(count)]


def size_entries(vector: Tensor, count: int) -> list[Tensor]:
    return entries(cast(vector, "int64"), count, "the size")


def blank(like: Tensor, extents: Sequence[Any]) -> Tensor:
    """Zeros of the dtype of `like`."""
    return broadcast_to(np.zeros((), like.dtype), tuple(extents))


def _add_bias(image: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return image
    assumptions.require_equal(rank(bias), 1, "the rank of bias and 1")
    assumptions.require_equal(sizes_of(bias)[0], sizes_of(image)[-1], "the size of bias and the number of filters")
    return image + bias


def _conv_gradient(
    g: Tensor, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, **geometry: Any
) -> Any:
    """The body's gradient, in the forms that make the fastest kernels."""
    if groups != 1:
        return NotImplemented
    image, window = channels_last(x), [assumptions.fixed(extent) for extent in sizes_of(weight)[2:]]
    patches = windows(image, window, **geometry)
    rows, kernel = flatten(channels_last(g), -1), channels_last(weight)
    by_weight = moveaxis(reshape(transpose(rows) @ flatten(patches, rank(x) - 1), shape(kernel)), -1, 1)
    axes = sweeps(sizes_of(image), window, ceil_mode=False, **geometry)
    margins: Any = [(axis.reach - 1 - axis.before, axis.reach - 1 - axis.after) for axis in axes]
    if all(axis.stride == 1 for axis in axes) and all(isinstance(m, int) and m >= 0 for pair in margins for m in pair):
        spatial = range(2, rank(x))
        mirrored = slice(weight, [-1] * len(spatial), [-END] * len(spatial), spatial, [-1] * len(spatial))
        by_x = conv(
            g,
            moveaxis(weight if max(window) == 1 else mirrored, 0, 1),
            padding=margins,
            dilations=geometry["dilations"],
        )
    else:
        by_x = moveaxis(
            overlap_add(reshape(rows @ flatten(kernel, 1), shape(patches)), image, window, **geometry), -1, 1
        )
    return by_x, by_weight, None if bias is None else reductions.sum(rows, axis=0)


@composite(_conv_gradient, traits=Trait.CONVOLVES | Trait.HOLDS_WEIGHTS)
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
    image, weight, bias = channels_last(widened(x)), widened(weight), None if bias is None else widened(bias)
    filters, depth, *extents = sizes_of(weight)
    window = [assumptions.fixed(extent) for extent in extents]
    assumptions.require_at_least(groups, 1, "groups")
    assumptions.require_equal(sizes_of(x)[1], depth * groups, "the channels of x and those that weight takes")
    assumptions.require_equal(filters % groups, 0, "the filters left over by the groups and 0")

    patches = windows(image, window, strides, dilations, padding)
    places = shape(patches)[: rank(x) - 1]
    rows, taps = size(patches, range(rank(x) - 1)), math.prod(window)
    depth, width = size(weight, 1), size(weight, 0) // groups
    kernel = transpose(reshape(weight, (groups, width, depth, taps)), (0, 3, 2, 1))
    if groups == 1:
        product = reshape(patches, (rows, taps * depth)) @ reshape(kernel, (taps * depth, width))
    elif sizes_of(weight)[:2] == (groups, 1):  # depthwise: matrices of one column would waste the vector unit
        product = reductions.sum(
            reshape(patches, (rows, taps, groups)) * transpose(reshape(weight, (groups, taps))), axis=1
        )
    else:
        grouped = transpose(reshape(patches, (rows, taps, groups, depth)), (2, 0, 1, 3))
        product = reshape(grouped, (groups, rows, taps * depth)) @ reshape(kernel, (groups, taps * depth, width))
        product = moveaxis(product, 0, 1)
    return restored(moveaxis(_add_bias(reshape(product, (places, size(weight, 0))), bias), -1, 1), x)


def _spread(image: Tensor, weight: Tensor, window: Sequence[int], groups: int) -> Tensor:
    """What each pixel adds to its window, as `(batch, *places, *window, filters)`."""
    rows, taps = size(image, range(rank(image) - 1)), math.prod(window)
    depth, width = size(weight, 0) // groups, size(weight, 1)
    kernel = transpose(reshape(weight, (groups, depth, width, taps)), (0, 1, 3, 2))
    if groups == 1:
        product = reshape(image, (rows, depth)) @ reshape(kernel, (depth, taps * width))
    else:
        product = moveaxis(reshape(image, (rows, groups, depth)), 1, 0) @ reshape(kernel, (groups, depth, taps * width))
        product = moveaxis(reshape(product, (groups, rows, taps, width)), 0, 2)
    return reshape(product, (shape(image)[:-1], *window, groups * width))


@composite(traits=Trait.CONVOLVES | Trait.HOLDS_WEIGHTS)
def conv_transpose(
    x: Float,
    weight: Float,
    bias: Float | None = None,
    output_size: Sizes | None = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilations: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """The adjoint of `conv`, for a `weight` of shape `(channels, filters / groups, *window)`.

    `padding` is cut off the result, and `output_padding` lengthens it at the end. With `"same"` or `"same_lower"`,
    each axis grows by its stride. `output_size` gives the spatial sizes outright.
    """
    assumptions.require_equal(rank(x), rank(weight), "the ranks of x and weight")
    image, count = channels_last(x), rank(x) - 2
    window = [assumptions.fixed(extent) for extent in sizes_of(weight)[2:]]
    assumptions.require_at_least(groups, 1, "groups")
    assumptions.require_equal(sizes_of(x)[1], sizes_of(weight)[0], "the channels of x and those that weight takes")
    assumptions.require_equal(sizes_of(x)[1] % groups, 0, "the channels left over by the groups and 0")
    settings = {"strides": strides, "dilations": dilations, "padding": padding, "output_padding": output_padding}
    steps, gaps, pads, extras = (per_axis(value, count, name) for name, value in settings.items())
    wanted = [None] * count if output_size is None else size_entries(output_size, count)

    wholes, starts, lengths = [], [], []
    for axis, (taps, step, gap, pad, extra) in enumerate(zip(window, steps, gaps, pads, extras, strict=True)):
        if not 0 <= extra < max(step, gap):
            raise OpError(f"expected output_padding from 0 to below the stride or the dilation, got {output_padding}")
        places = size(x, axis + 2)
        whole = (places - 1) * step + (taps - 1) * gap + 1
        if isinstance(pad, str):
            length = places * step if output_size is None else wanted[axis]
            cut = maximum(whole + extra - length, 0)
            before = cut // 2 if pad == "same" else cut - cut // 2
        else:
            before, after = per_axis(pad, 2, "a pair of paddings")
            assumptions.require_at_least(min(before, after), 0, "each padding")
            length = whole - before - after + extra if output_size is None else wanted[axis]
            for surplus in type_of(length - (whole - before - after)).contents or ():
                assumptions.require_at_least(surplus, 0, "what output_size adds to the shortest result")
                assumptions.require_at_least(max(step, gap) - 1, surplus, "the room for what output_size adds")
        wholes.append(whole)
        starts.append(before)
        lengths.append(length)

    patches = _spread(image, weight, window, groups)
    batch, filters = size(x, 0), size(patches, -1)
    like = blank(x, (batch, *lengths, filters))
    plain = (
        extra < (1 if isinstance(pad, str) else step) for pad, extra, step in zip(pads, extras, steps, strict=True)
    )
    if output_size is None and all(plain):
        result = overlap_add(patches, like, window, strides, dilations, padding)
    else:  # no convolution of the result need have the places of x, so cut the result out of the whole
        spatial = range(1, count + 1)
        total = overlap_add(patches, blank(x, (batch, *wholes, filters)), window, strides, dilations)
        kept = slice(total, starts, [start + length for start, length in zip(starts, lengths, strict=True)], spatial)
        result = unslice(kept, like, [0] * count, shape(kept)[1:-1], spatial)
    return moveaxis(_add_bias(result, bias), -1, 1)


@composite()
def dilate(x: Float, weight: Float, *, strides: PerAxis = 1, padding: Padding = 0, dilations: PerAxis = 1) -> Tensor:
    """Morphological dilation: the largest `x + weight` in each window, for a `weight` shaped `(channels, *window)`."""
    image = channels_last(x)
    assumptions.require_equal(rank(weight), rank(x) - 1, "the rank of weight and that of one image")
    assumptions.require_equal(sizes_of(x)[1], sizes_of(weight)[0], "the channels of x and of weight")
    window = [assumptions.fixed(extent) for extent in sizes_of(weight)[1:]]
    patches = windows(image, window, strides, dilations, padding, fill=_losing_fill(x))
    return moveaxis(reductions.max(patches + moveaxis(weight, 0, -1), tap_axes(x)), -1, 1)


@composite()
def im2col(
    x: Real, window: PerAxis, *, strides: PerAxis = 1, padding: Padding = 0, dilations: PerAxis = 1, fill: float = 0.0
) -> Tensor:
    """Every window of `x`, as `(batch, channels, *window, *places)`. The padding holds `fill`."""
    patches = windows(channels_last(x), window, strides, dilations, padding, fill=fill)
    return transpose(patches, (0, -1, *tap_axes(x), *range(1, rank(x) - 1)))


@composite()
def col2im(
    x: Real, output_size: Sizes, *, strides: PerAxis = 1, padding: Padding = 0, dilations: PerAxis = 1
) -> Tensor:
    """The adjoint of `im2col`: adds windows back into an image of the spatial sizes `output_size`."""
    if rank(x) < 4 or rank(x) % 2:
        raise OpError(f"expected x to be (batch, channels, *window, *places), got rank {rank(x)}")
    count = rank(x) // 2 - 1
    window = [assumptions.fixed(extent) for extent in sizes_of(x)[2 : 2 + count]]
    patches = transpose(x, (0, *range(2 + count, rank(x)), *range(2, 2 + count), 1))
    like = blank(x, (size(x, 0), *size_entries(output_size, count), size(x, 1)))
    return moveaxis(overlap_add(patches, like, window, strides, dilations, padding), -1, 1)


def pool_geometry(window: PerAxis, strides: PerAxis | None, **others: Any) -> dict[str, Any]:
    return {"window": window, "strides": window if strides is None else strides, **others}


def _max_pool_gradient(g: Tensor, out: Tensor, x: Tensor, **attributes: Any) -> Tensor:
    geometry, image = pool_geometry(**attributes), channels_last(x)
    patches = windows(image, **geometry, fill=_losing_fill(x))
    taps = size(patches, tap_axes(x))
    flat = reshape(patches, (shape(patches)[: rank(x) - 1], taps, size(x, 1)))
    first = equal(reductions.argmax(flat, -2, keepdims=True), expand_dims(iota(taps), -1))
    spread = where(first, expand_dims(channels_last(g), -2), 0)
    return moveaxis(overlap_add(reshape(spread, shape(patches)), image, **geometry), -1, 1)


@composite(_max_pool_gradient, traits=Trait.CHOOSES | Trait.POOLS)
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
    geometry = pool_geometry(window, strides, padding=padding, dilations=dilations, ceil_mode=ceil_mode)
    return moveaxis(reductions.max(windows(channels_last(x), **geometry, fill=_losing_fill(x)), tap_axes(x)), -1, 1)


@composite(traits=Trait.POOLS)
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
    geometry = pool_geometry(window, strides, padding=padding, dilations=dilations, ceil_mode=ceil_mode)
    image = channels_last(widened(x))
    total = reductions.sum(windows(image, **geometry), tap_axes(x))
    if count_padding and (isinstance(padding, str) or not ceil_mode):
        return restored(moveaxis(total / math.prod(per_axis(window, rank(x) - 2, "window")), -1, 1), x)
    counted = [size(image, axis) for axis in range(1, rank(x) - 1)]
    if count_padding:  # the padding counts, but not what ceil_mode lets a window overhang
        axes = sweeps(sizes_of(image), **geometry)
        counted = [extent + axis.before + axis.after for extent, axis in zip(counted, axes, strict=True)]
        geometry["padding"] = 0
    ones = broadcast_to(np.ones((), image.dtype), (1, *counted, 1))
    count = reductions.sum(windows(ones, **geometry), tap_axes(x))
    count = slice(count, [0] * (rank(x) - 2), shape(total)[1:-1], range(1, rank(x) - 1))
    return restored(moveaxis(total / count, -1, 1), x)
