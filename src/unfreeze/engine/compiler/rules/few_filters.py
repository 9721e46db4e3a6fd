"""A convolution with fewer filters than half a vector, as a mask's last layer or an audio filter has.

Its vectors hold neighbouring pixels in place of filters. So the weight is the left operand of the product, and the
panels are rows of the image, read in place from a copy that has one plane for each channel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.sizes import Size
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Const, Expr, Index, guarded, unflatten
from unfreeze.engine.compiler.ir.plans import Product
from unfreeze.engine.compiler.ir.values import Read, Value
from unfreeze.engine.compiler.rules import rewrites
from unfreeze.engine.compiler.rules.registry import Site
from unfreeze.ops.nn.windows import Sweep, sweeps

_COST_OF_COPYING = 7
"""An element, in multiply-adds of a vector."""


def conv(site: Site, x: Value, weight: Value, bias: Value | None, groups: int, **geometry: Any) -> Value | None:
    extents, lanes = [extent for extent in weight.shape if isinstance(extent, int) and extent], site.tiling.lanes
    if tuple(extents) != weight.shape or (groups, x.dtype) != (1, dtypes.FLOAT32) or 2 * extents[0] > lanes:
        return None
    filters, channels, *window = extents
    *outer, last = axes = sweeps((x.shape[0], *x.shape[2:], channels), window, ceil_mode=False, **geometry)
    reads_of_an_element = math.prod(axis.taps / axis.stride for axis in axes)
    if reads_of_an_element * (1 - filters / lanes) < _COST_OF_COPYING:
        return None
    # A stride becomes that many *phases* of each row, so that a vector's pixels still lie side by side.
    phases, steps = last.stride, last.taps // last.stride
    if phases * steps != last.taps or (phases > 1 and last.dilation > 1):
        return None
    if not assumptions.is_nonnegative(last.places - 2 * lanes):
        return None

    height, width = site.tiling.tile(x.dtype, filters, last.places)
    planes = _planes(x, axes, sizes.ceildiv(last.places, width) * width + (steps - 1) * last.dilation)
    # The innermost loop runs over the channels or along the row, whichever is longer.
    terms = [channels, *window[:-1], steps, phases]
    inner = 0 if channels > steps else len(terms) - 2
    order = [*(place for place in range(len(terms)) if place != inner), inner]
    by_term = values.transpose(values.reshape(weight, (filters, *terms)), (0, *(place + 1 for place in order)))
    rows = values.reshape(by_term, (filters, math.prod(terms)))
    rows = values.copy(rows) if rows.constant is None else rows

    def left(read: Read, at: Index, tile: Size, k: Size) -> list[Expr]:
        return [read(rows, (sizes.minimum(tile * height + row, filters - 1), k)) for row in range(height)]

    def right(read: Read, at: Index, k: Size, panel: Size) -> Expr:
        tap = unflatten(k // terms[inner], [terms[place] for place in order[:-1]])
        term = dict(zip(order, (*tap, k % terms[inner]), strict=True))
        channel, *taps, step, phase = (term[place] for place in range(len(terms)))
        lines = [place * a.stride + tap * a.dilation for a, place, tap in zip(outer, at[1:], taps, strict=True)]
        return read(planes, (at[0], *lines, channel, phase, panel * width + step * last.dilation))

    batch, taps = (x.shape[0], *(axis.places for axis in outer)), math.prod(terms) // terms[inner]
    plan = Product(batch, filters, taps, terms[inner], last.places, height, width, left, right, right_is_packed=True)
    result = Value(x.dtype, (*batch, filters, last.places), (rows, planes), plan=plan)
    if bias is not None:
        result = rewrites.elementwise("add", (result, values.reshape(bias, (filters, 1))), x.dtype, result.shape)
    return values.transpose(result, (0, len(batch), *range(1, len(batch)), len(batch) + 1))


def _planes(x: Value, axes: Sequence[Sweep], length: Size) -> Value:
    """`(batch, *lines, channels, phases, length)`, with the padding and with zeros up to the end of the last panel."""
    *outer, last = axes

    def element(read: Read, index: Index) -> Expr:
        image, *lines, channel, phase, place = index
        padded = [*lines, place * last.stride + phase]
        source = [position - axis.before for position, axis in zip(padded, axes, strict=True)]
        bounds = tuple(zip(source, x.shape[2:], strict=True))
        return guarded(bounds, read(x, (image, channel, *source)), Const(x.dtype, 0))

    lines = [extent + axis.before + axis.after for extent, axis in zip(x.shape[2:], outer, strict=False)]
    return Value(x.dtype, (x.shape[0], *lines, x.shape[1], last.stride, length), (x,), element, access="moved")
