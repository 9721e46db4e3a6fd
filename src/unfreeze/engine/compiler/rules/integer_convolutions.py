"""Convolutions of bytes with bytes, on the products of `integer_products.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze.core import sizes
from unfreeze.core.dtypes import INT32, Array
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.references import derive
from unfreeze.engine.compiler.ir.values import Encoded, Value
from unfreeze.engine.compiler.rules import depthwise, winograd
from unfreeze.engine.compiler.rules import integer_products as integers
from unfreeze.engine.compiler.rules.registry import Site, Tiling
from unfreeze.engine.compiler.rules.windows import windows, without_pad
from unfreeze.ops.nn.windows import Sweep, sweeps

_WINOGRAD_CHANNELS = range(64, 257)
"""With fewer the transforms cost more than they save, and with more the weights grow too much."""


def conv(site: Site, x: Value, weight: Value, bias: Value | None, groups: int, **geometry: Any) -> Value | None:
    """None unless `x` has one scale and zero point, and `weight` one for each filter at most."""
    extents = [extent for extent in weight.shape if isinstance(extent, int) and extent]
    if tuple(extents) != weight.shape or (found := integers.operands(x, weight, math.prod(extents[1:]))) is None:
        return None
    (filters, depth, *window), rank = extents, len(x.shape)
    if not (found[0].is_even_along(*range(rank)) and found[1].is_even_along(*range(1, rank))):
        return None
    spatial = range(2, rank)
    image = found[0].map(lambda part: values.transpose(part, (0, *spatial, 1)))
    kernel = found[1].map(lambda part: values.transpose(part, (*spatial, 1, 0)))
    axes: Sequence[Sweep] = sweeps(image.levels.shape, window, ceil_mode=False, **geometry)
    levels, axes = without_pad(image.levels, axes, image.only_zero())
    image = image._replace(levels=levels)

    if groups != 1 and (filters, depth) == (groups, 1):
        pixels = values.adjacent(integers.centred(image))
        sums = depthwise.window_sums(pixels, integers.centred(kernel), axes, "multiply_wide", INT32)
    elif groups == 1 and _suits_winograd(kernel, axes, site.tiling):
        sums = _by_winograd(image, kernel, axes, site.tiling)
    elif groups == 1 or depth % integers.longest_word(site.tiling) == 0:
        sums = _as_product(image, kernel, axes, groups, site.tiling)
    else:
        return None
    sums = values.reshape(sums, (x.shape[0], *(axis.places for axis in axes), filters))
    result = integers.scaled(sums, x.dtype, image.scale, kernel.scale)
    if bias is not None:
        result = integers.biased(result, bias)
    return values.transpose(result, (0, rank - 1, *range(1, rank - 1)))


def _patches(image: Value, axes: Sequence[Sweep], channels: int, fill: Value | None) -> Value:
    """Windows of `image`, with its channels filled up to `channels`."""
    if fill is not None or channels != image.shape[-1]:
        spatial = (extent + axis.before + axis.after for extent, axis in zip(image.shape[1:-1], axes, strict=True))
        before = [0, *(axis.before for axis in axes), 0]
        image = integers.framed(image, before, (image.shape[0], *spatial, channels), fill)
        axes = [axis._replace(before=0, after=0) for axis in axes]
    return windows(values.adjacent(image), axes)


def _as_product(image: Encoded, kernel: Encoded, axes: Sequence[Sweep], groups: int, tiling: Tiling) -> Value:
    levels = integers.lengthened(kernel.levels, -2, integers.longest_word(tiling))
    depth, filters = levels.shape[-2:]
    assert isinstance(depth, int)
    rows, taps = (
        sizes.product((image.levels.shape[0], *(axis.places for axis in axes))),
        math.prod(a.taps for a in axes),
    )

    def left(pixels: Value, fill: Value | None) -> Value:
        patches = _patches(pixels, axes, groups * depth, fill)
        if groups == 1:
            return values.reshape(patches, (rows, taps * depth))
        grouped = values.transpose(values.reshape(patches, (rows, taps, groups, depth)), (2, 0, 1, 3))
        return values.reshape(grouped, (groups, rows, taps * depth))

    def right(part: Value) -> Value:
        terms = sizes.product(part.shape[:-1])
        if groups == 1:
            return values.reshape(part, (terms, part.shape[-1]))
        columns = (1, 1) if part.shape[-1] == 1 else (groups, filters // groups)
        return values.transpose(values.reshape(part, (terms, *columns)), (1, 0, 2))

    matrices = kernel._replace(levels=levels).map(right)
    sums = integers.sums(image, matrices, left, () if groups == 1 else (groups,), tiling)
    return sums if groups == 1 else values.transpose(sums, (1, 0, 2))


def _suits_winograd(kernel: Encoded, axes: Sequence[Sweep], tiling: Tiling) -> bool:
    """Its transforms need int16, so it cannot beat an instruction for bytes."""
    *_, channels, filters = kernel.levels.shape
    is_plain = [(axis.taps, axis.stride, axis.dilation) for axis in axes] == [(3, 1, 1)] * 2
    is_constant = all(part.constant is not None for part in (kernel.levels, kernel.zero) if part)
    fits = channels in _WINOGRAD_CHANNELS[::2] and filters in _WINOGRAD_CHANNELS
    return is_plain and is_constant and fits and tiling.byte_dot is None


def _by_winograd(image: Encoded, kernel: Encoded, axes: Sequence[Sweep], tiling: Tiling) -> Value:
    """The weights' transform is doubled along each axis to be whole, so the result is four times the sums."""
    tiles = winograd.transformed_input(values.adjacent(integers.centred(image)), axes)
    rows = values.reshape(tiles, (16, sizes.product(tiles.shape[2:5]), tiles.shape[5]))
    weight = values.constant(derive(_transformed_weight, integers.centred(kernel).constant))
    mixed = integers.of_pairs(rows, weight, (16,), tiling)
    fourfold = winograd.transformed_output(values.reshape(mixed, (*tiles.shape[:5], weight.shape[-1])), axes)
    return values.elementwise("shift_right", (fourfold, values.constant(np.array(2, INT32))), INT32, fourfold.shape)


def _transformed_weight(kernel: Array) -> Array:
    mixed = 4 * winograd.WEIGHT_TRANSFORM @ kernel.reshape(9, -1)
    return mixed.astype(kernel.dtype).reshape(16, *kernel.shape[2:])
