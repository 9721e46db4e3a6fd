"""Reading `(batch, channels, *spatial)` tensors at places between their pixels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from unfreeze.core import assumptions
from unfreeze.core.op import composite
from unfreeze.core.schema import Float, Indices, Sizes, Tensor
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops._precision import restored, widened
from unfreeze.ops.elementwise.arithmetic import ceil, floor, maximum, minimum
from unfreeze.ops.elementwise.logic import isnan, where
from unfreeze.ops.elementwise.rounding import clip, round
from unfreeze.ops.images.filters import filter_weights
from unfreeze.ops.images.resize import Geometry, double, pixel, region_places
from unfreeze.ops.indexing.indexing import check_indices, stack, take
from unfreeze.ops.nn.convolution import channels_last, size_entries
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes.creation import cast, iota, ones_like, size
from unfreeze.ops.shapes.shapes import expand_dims, moveaxis, reshape

__all__ = ["affine_grid", "crop_and_resize", "grid_sample", "roi_align"]


class _Taps(NamedTuple):
    """Whole-numbered places along one spatial axis, and their weights. The last axis runs over a sample's taps."""

    places: Tensor
    weights: Tensor


def _taps(places: Tensor, method: str) -> _Taps:
    if method == "nearest":
        nearest = expand_dims(round(places), -1)
        return _Taps(nearest, where(isnan(nearest), nearest, ones_like(nearest)))
    first = floor(places)
    if method == "linear":  # spelled out, for a gradient that is one-sided on a pixel
        return _Taps(stack([first, first + 1], -1), stack([first + 1 - places, places - first], -1))
    around = expand_dims(first, -1) + np.arange(-1.0, 3.0)
    return _Taps(around, filter_weights("cubic", around - expand_dims(places, -1), -0.75))


def _terms(x: Tensor, images: Tensor, axes: Sequence[_Taps], zero_outside: bool = False) -> Tensor:
    """Weighted pixels as `(*samples, *taps, channels)`. The image numbers and the axes broadcast to the samples."""
    count = len(axes)
    rows, weights, inside = expand_dims(images, range(-count, 0)), 1.0, True
    for axis, taps in enumerate(axes):
        others = [other - count for other in range(count) if other != axis]
        places, extent = expand_dims(taps.places, others), size(x, axis + 2)
        rows = rows * extent + pixel(places, extent)
        weights = weights * expand_dims(taps.weights, others)
        if zero_outside:
            inside = inside & (places >= 0) & (places < double(extent))
    pixels = take(reshape(channels_last(x), (size(x, (0, *range(2, rank(x)))), size(x, 1))), rows)
    if zero_outside:
        pixels = where(expand_dims(inside, -1), pixels, 0)
    return pixels * expand_dims(cast(weights, x.dtype), -1)


def interpolated(x: Tensor, places: Sequence[Tensor]) -> Tensor:
    """`x` at float64 `(batch, *samples)` places along each axis, as `(batch, *samples, channels)`. Outside is 0."""
    images = expand_dims(iota(size(x, 0)), range(1, rank(places[0])))
    terms = _terms(x, images, [_taps(along, "linear") for along in places], zero_outside=True)
    return reductions.sum(terms, range(-len(places) - 1, -1))


def _reflected(places: Tensor, extent: Tensor, align_corners: bool) -> Tensor:
    """Mirrors whole-numbered places at the outer pixels' centres, or else at their edges."""
    period = maximum(2 * extent - 2, 1) if align_corners else 2 * extent
    turned = places % period
    return minimum(turned, period - turned - (0 if align_corners else 1))


@composite()
def grid_sample(
    x: Float,
    grid: Geometry,
    *,
    method: Literal["nearest", "linear", "cubic"] = "linear",
    padding: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
) -> Tensor:
    """Reads `x` at the points of `grid`, of shape `(batch, *places, spatial axes)`, to `(batch, channels, *places)`.

    A point names the last axis first. -1 and 1 are the edges of `x`, or its outer pixels with `align_corners`.
    """
    assumptions.require_at_least(rank(x), 3, "the rank of x")
    assumptions.require_equal(rank(grid), rank(x), "the ranks of grid and x")
    count = rank(x) - 2
    assumptions.require_equal(sizes_of(grid)[0], sizes_of(x)[0], "the batch sizes of grid and x")
    assumptions.require_equal(sizes_of(grid)[-1], count, "the last size of grid and the number of spatial axes")
    axes = []
    for axis in range(count):
        extent, share = double(size(x, axis + 2)), (double(grid[..., count - 1 - axis]) + 1) / 2
        taps = _taps(share * (extent - 1) if align_corners else share * extent - 0.5, method)
        if padding == "reflection":
            taps = taps._replace(places=_reflected(taps.places, extent, align_corners))
        axes.append(taps)
    terms = _terms(x, expand_dims(iota(size(x, 0)), range(-count, 0)), axes, padding == "zeros")
    return moveaxis(reductions.sum(terms, range(-count - 1, -1)), -1, 1)


@composite()
def affine_grid(theta: Float, output_size: Sizes, *, align_corners: bool = False) -> Tensor:
    """The grid of spatial sizes `output_size` with which `grid_sample` applies the `(batch, n, n + 1)` maps `theta`."""
    assumptions.require_equal(rank(theta), 3, "the rank of theta and 3")
    count = assumptions.fixed(sizes_of(theta)[1])
    assumptions.require_equal(sizes_of(theta)[2], count + 1, "the columns of theta and one more than its rows")
    columns = expand_dims(theta, range(1, count + 1))
    grid = columns[..., count]
    for axis, length in enumerate(size_entries(output_size, count)):
        centred = double(2 * iota(length) + 1 - length) / double(maximum(length - 1, 1) if align_corners else length)
        line = expand_dims(cast(centred, theta.dtype), range(axis - count, 0))
        grid = grid + line * columns[..., count - 1 - axis]
    return grid


def _box_parts(x: Tensor, boxes: Tensor, images: Tensor) -> tuple[list[Tensor], Tensor]:
    """The four columns of `boxes`, each of shape `(boxes, 1)`, and the checked image numbers."""
    for operand, wanted, name in ((x, 4, "x"), (boxes, 2, "boxes"), (images, 1, "images")):
        assumptions.require_equal(rank(operand), wanted, f"the rank of {name} and {wanted}")
    assumptions.require_equal(sizes_of(boxes)[1], 4, "the last size of boxes and 4")
    assumptions.require_equal(sizes_of(boxes)[0], sizes_of(images)[0], "the lengths of boxes and images")
    return [double(boxes)[:, column, None] for column in range(4)], check_indices(cast(images, "int64"), x)


@composite()
def crop_and_resize(
    x: Float,
    boxes: Geometry,
    images: Indices,
    output_size: Sizes,
    *,
    method: Literal["nearest", "linear"] = "linear",
    fill: float = 0.0,
) -> Tensor:
    """Resizes box `i` of `x[images[i]]`, to `(boxes, channels, *output_size)`. What lies outside `x` is `fill`.

    A box is `(top, left, bottom, right)`, with 0 at the first pixel and 1 at the last.
    """
    edges, images = _box_parts(x, boxes, images)
    axes, outside = [], False
    for axis, length in enumerate(size_entries(output_size, 2)):
        extent = size(x, axis + 2)
        places = expand_dims(region_places(edges[axis], edges[axis + 2], extent, length), 2 - axis)
        outside = outside | (places < 0) | (places > double(extent - 1))
        axes.append(_taps(floor(places + 0.5) if method == "nearest" else places, method))
    crops = reductions.sum(_terms(x, images[:, None, None], axes), (3, 4))
    return moveaxis(where(expand_dims(outside, -1), fill, crops), -1, 1)


@composite()
def roi_align(
    x: Float,
    boxes: Geometry,
    images: Indices,
    output_size: Sizes,
    *,
    spatial_scale: float = 1.0,
    samples: int = 0,
    reduction: Literal["mean", "max"] = "mean",
    half_pixel: bool = True,
) -> Tensor:
    """Pools box `i` of `x[images[i]]` into bins, to `(boxes, channels, *output_size)`.

    A box is `(left, top, right, bottom)`, in pixels once multiplied by `spatial_scale`. A bin has `samples` points a
    side, or with 0 one for each pixel. As in ONNX, `"max"` takes the largest weighted corner of any point.
    """
    edges, images = _box_parts(x, boxes, images)
    assumptions.require_at_least(samples, 0, "samples")
    axes, used, points = [], True, 1.0
    for axis, length in enumerate(size_entries(output_size, 2)):  # each array here is (boxes, bins, points)
        start, stop = (edges[column][..., None] * spatial_scale for column in (1 - axis, 3 - axis))
        start, width = (start - 0.5, stop - start) if half_pixel else (start, maximum(stop - start, 1))
        step, extent = width / double(length), double(size(x, axis + 2))
        count = ones_like(step) * samples if samples else maximum(ceil(step), 0)
        numbers = double(iota(samples or cast(maximum(reductions.max(count), 1), "int64")))
        places = start + (double(iota(length))[:, None] + (numbers + 0.5) / maximum(count, 1)) * step
        taps = _taps(clip(places, 0, extent - 1), "linear")
        counts = expand_dims((numbers < count) & ~((places < -1) | (places > extent)), -1)
        across = (2, 4) if axis == 0 else (1, 3)
        axes.append(_Taps(expand_dims(taps.places, across), expand_dims(where(counts, taps.weights, 0), across)))
        used, points = used & expand_dims(numbers < count, across), points * count
    terms, pooled = _terms(widened(x), expand_dims(images, range(1, 5)), axes), (3, 4, 5, 6)
    points = expand_dims(points, -1)
    if reduction == "mean":
        return restored(moveaxis(reductions.sum(terms, pooled) / cast(maximum(points, 1), terms.dtype), -1, 1), x)
    largest = reductions.max(where(expand_dims(used, (5, 6, 7)), terms, -np.inf), pooled)
    return restored(moveaxis(where(points > 0, largest, 0), -1, 1), x)
