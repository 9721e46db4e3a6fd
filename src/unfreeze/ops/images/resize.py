"""Resampling a tensor to other sizes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.op import composite
from unfreeze.core.schema import Axes, Role, Sizes, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.types import normalize_axes
from unfreeze.core.variable import rank, type_of
from unfreeze.ops.elementwise.arithmetic import ceil, floor, maximum, minimum
from unfreeze.ops.elementwise.logic import where
from unfreeze.ops.elementwise.rounding import clip, round
from unfreeze.ops.images.filters import BLURRING, DIAMETERS, filter_weights
from unfreeze.ops.indexing.indexing import take
from unfreeze.ops.nn.convolution import entries, size_entries
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes import creation
from unfreeze.ops.shapes.creation import cast, iota
from unfreeze.ops.shapes.shapes import expand_dims

__all__ = ["resize"]

Geometry: TypeAlias = Annotated[Any, Role("f", shared=False, learned=False)]
"""Floats that say where things are, whatever the dtype of the things."""

_FINEST_SCALE = 2**16  # the largest denominator: a scale of 0.7 means 7/10, even after a trip through float32


def double(x: Tensor) -> Tensor:
    """Places are worked out in float64, dividing last, so that one that lies on a pixel or a tie is exactly there."""
    return cast(x, "float64")


def pixel(place: Tensor, extent: Tensor) -> Tensor:
    """The index of a whole-numbered place, or of the nearer edge."""
    return clip(cast(place, "int64"), 0, extent - 1)


def region_places(start: Tensor, stop: Tensor, extent: Tensor, length: Tensor) -> Tensor:
    """`length` evenly spaced places between two shares of the way from the first pixel to the last."""
    steps, last = double(iota(length)), double(extent - 1)
    spaced = (start * (double(length - 1) - steps) + stop * steps) * last / double(maximum(length - 1, 1))
    return where(length > 1, spaced, (start + stop) * last / 2)


class _Stretch(NamedTuple):
    """An axis of `extent` pixels becomes one of `length`, at a scale of `up / down`."""

    extent: Tensor
    length: Tensor
    up: Tensor
    down: Tensor

    def span(self, count: int) -> Tensor:
        """How many old pixels `count` new ones cover, rounded up."""
        if dtypes.is_float(self.up.dtype):
            return cast(ceil(count * self.down / self.up), "int64")
        return (count * self.down + self.up - 1) // self.up

    def keeps_pixels(self) -> bool:
        up, down = type_of(self.up).contents, type_of(self.down).contents
        return up is not None and down is not None and bool(assumptions.are_equal(up[0], down[0]))


def _to_sizes(extents: Sequence[Tensor], lengths: Sequence[Tensor], aspect: str) -> list[_Stretch]:
    if aspect == "stretch":
        return [_Stretch(extent, length, length, extent) for extent, length in zip(extents, lengths, strict=True)]
    up, down = lengths[0], extents[0]
    for length, extent in zip(lengths[1:], extents[1:], strict=True):
        better = length * down < up * extent if aspect == "not_larger" else length * down > up * extent
        up, down = where(better, length, up), where(better, extent, down)
    return [_Stretch(extent, (2 * up * extent + down) // (2 * down), up, down) for extent in extents]


def _by_number(extent: Tensor, scale: float) -> _Stretch:
    if not 0 < scale < math.inf:
        raise OpError(f"expected each scale to be finite and above 0, got {scale}")
    up, down = Fraction(scale).limit_denominator(_FINEST_SCALE).as_integer_ratio()
    one = creation.size(extent)
    return _Stretch(extent, extent * up // down, one * up, one * down)


def _by_tensor(extent: Tensor, scale: Tensor) -> _Stretch:
    scale = cast(scale, np.promote_types(scale.dtype, np.float32))
    return _Stretch(
        extent, cast(cast(extent, scale.dtype) * scale, "int64"), double(scale), double(creation.size(extent))
    )


def _places(stretch: _Stretch, coordinates: str) -> Tensor:
    """Where each new pixel lies among the old ones."""
    extent, length, up, down = map(double, stretch)
    steps = double(iota(stretch.length))
    if coordinates == "asymmetric":
        return steps * down / up
    if coordinates == "align_corners":
        return steps * (extent - 1) / maximum(length - 1, 1)
    centres = (steps + 0.5) * down / up
    match coordinates:
        case "tf_half_pixel_for_nn":
            return centres
        case "pytorch_half_pixel":
            return where(length > 1, centres - 0.5, 0)
        case "half_pixel_symmetric":
            return centres - 0.5 + (extent - length * down / up) / 2
    return centres - 0.5


def _rounded(places: Tensor, rounding: str) -> Tensor:
    if rounding in ("floor", "round_prefer_ceil"):
        return floor(places if rounding == "floor" else places + 0.5)
    return ceil(places if rounding == "ceil" else places - 0.5)


def _area_taps(stretch: _Stretch, align_corners: bool) -> tuple[Tensor, Tensor]:
    """The old pixels under each new one, and how much of each it covers."""
    if align_corners:
        shared = cast(stretch.length > 1, "int64")
        stretch = stretch._replace(up=stretch.length - shared, down=maximum(stretch.extent - shared, 1))
    steps, up, down = expand_dims(double(iota(stretch.length)), 1), double(stretch.up), double(stretch.down)
    start, stop = steps * down / up, (steps + 1) * down / up
    taps = floor(start) + double(iota(stretch.span(1) + 1))
    return taps, maximum(minimum(taps + 1, stop) - maximum(taps, start), 0)


@dataclass(frozen=True)
class _Filter:
    method: str
    antialias: bool
    cubic_coefficient: float
    subpixels: int

    def taps(self, places: Tensor, stretch: _Stretch) -> tuple[Tensor, Tensor]:
        """The old pixels within reach of each place, and their weights."""
        if self.subpixels:
            places = round(places * self.subpixels) / self.subpixels
        places, diameter = expand_dims(places, 1), DIAMETERS[self.method]
        count, width = diameter, 1.0
        if self.antialias:
            count, width = (
                maximum(stretch.span(diameter), diameter),
                maximum(double(stretch.down) / double(stretch.up), 1),
            )
        taps = floor(places - width * diameter / 2) + 1 + double(iota(count))
        return taps, filter_weights(self.method, (taps - places) / width, self.cubic_coefficient)


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    """`values`, ready to broadcast against `x` with their last axis at `axis`."""
    return expand_dims(values, range(axis + 1 - rank(x), 0))


def _blend(x: Tensor, axis: int, taps: Tensor, weights: Tensor, exclude_outside: bool) -> Tensor:
    extent = creation.size(x, axis)
    if exclude_outside:
        weights = where((taps >= 0) & (taps < double(extent)), weights, 0)
    total = reductions.sum(weights, 1, keepdims=True)
    shares = cast(weights / where(abs(total) > 0, total, 1), x.dtype)
    gathered = take(x, pixel(taps, extent), axis)
    return reductions.sum(gathered * _along(shares, axis + 1, gathered), axis + 1)


@composite(traits=Trait.CHOOSES)
def resize(
    x: Tensor,
    size: Sizes | None = None,
    dynamic_scale: Geometry | None = None,
    region: Geometry | None = None,
    *,
    scale: float | Sequence[float] | None = None,
    axes: Axes = None,
    method: Literal["nearest", "linear", "cubic", "area", "lanczos3", "lanczos5", "gaussian", "mitchell"] = "linear",
    coordinates: Literal[
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "tf_half_pixel_for_nn",
        "align_corners",
        "asymmetric",
    ] = "half_pixel",
    rounding: Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"] = "round_prefer_floor",
    aspect: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    antialias: bool = False,
    exclude_outside: bool = False,
    cubic_coefficient: float = -0.75,
    subpixels: int = 0,
    fill: float = 0.0,
) -> Tensor:
    """Resamples `axes` (by default those after batch and channels) to a `size`, or by a `scale`.

    `dynamic_scale` is a scale that is a tensor. The options mean what they do in ONNX's Resize. `region` holds the
    start for each axis and then the stops, with 0 at the first pixel and 1 at the last; it takes the place of
    `coordinates`, and what lies outside `x` is `fill`. `subpixels` rounds places to that many steps a pixel, as
    TensorFlow's bicubic table does with 1024. Only `"nearest"` takes dtypes other than floats.
    """
    if [size is None, dynamic_scale is None, scale is None].count(False) != 1:
        raise OpError("expected exactly one of size, scale and dynamic_scale")
    if method != "nearest" and not dtypes.is_float(x.dtype):
        raise OpError(f"expected x to be of float dtype for the method {method!r}, got {x.dtype}; use ops.cast")
    if method == "area" and region is not None:
        raise OpError("expected no region with the method 'area'")
    if axes is None:
        assumptions.require_at_least(rank(x), 3, "the rank of x, if no axes are given,")
    chosen = normalize_axes(range(2, rank(x)) if axes is None else axes, rank(x))
    extents = [creation.size(x, axis) for axis in chosen]
    if size is not None:
        stretches = _to_sizes(extents, size_entries(size, len(chosen)), aspect)
    elif scale is None:
        stretches = list(map(_by_tensor, extents, entries(dynamic_scale, len(chosen), "dynamic_scale")))
    else:
        scales = scale if isinstance(scale, Sequence) else (scale,) * len(chosen)
        assumptions.require_equal(len(scales), len(chosen), "the number of scales and that of axes")
        stretches = list(map(_by_number, extents, scales))
    bounds = [] if region is None else entries(double(region), 2 * len(chosen), "region")
    kernel = _Filter(method, antialias, cubic_coefficient, subpixels)
    moves_pixels = bool(bounds) or method in BLURRING or coordinates == "tf_half_pixel_for_nn"

    outside = []
    for number, (axis, stretch) in enumerate(zip(chosen, stretches, strict=True)):
        if not moves_pixels and stretch.keeps_pixels():
            continue
        if bounds:
            places = region_places(bounds[number], bounds[number + len(chosen)], stretch.extent, stretch.length)
            outside.append(_along((places < 0) | (places > double(stretch.extent - 1)), axis, x))
        else:
            places = _places(stretch, coordinates)
        if method == "nearest":
            x = take(x, pixel(_rounded(places, rounding), stretch.extent), axis)
        elif method == "area":
            x = _blend(x, axis, *_area_taps(stretch, coordinates == "align_corners"), exclude_outside)
        else:
            x = _blend(x, axis, *kernel.taps(places, stretch), exclude_outside)
    for mask in outside:
        x = where(mask, cast(np.float64(fill), x.dtype), x)
    return x
