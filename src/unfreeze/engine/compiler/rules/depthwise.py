"""A depthwise convolution with a few filters for each channel, whose matrices would be narrower than a vector."""

from __future__ import annotations

from typing import Any

from unfreeze.core import dtypes, sizes
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.values import Value
from unfreeze.engine.compiler.rules import rewrites
from unfreeze.engine.compiler.rules.registry import Site
from unfreeze.engine.compiler.rules.windows import windows
from unfreeze.ops.nn.windows import sweeps


def conv(site: Site, x: Value, weight: Value, bias: Value | None, groups: int, **geometry: Any) -> Value | None:
    """Repeats each channel for its filters, after which it is a plain depthwise convolution."""
    filters, depth, *extents = weight.shape
    window, rank = [extent for extent in extents if isinstance(extent, int)], len(x.shape)
    if not isinstance(filters, int) or window != extents or (depth, x.dtype) != (1, dtypes.FLOAT32):
        return None
    if groups == 1 or not 1 < filters // groups < site.tiling.lanes:
        return None
    image = values.transpose(x, (0, *range(2, rank), 1))
    repeated = values.broadcast(values.reshape(image, (*image.shape, 1)), (*image.shape, filters // groups))
    image = values.reshape(values.copy(repeated), (*image.shape[:-1], filters))
    patches = windows(image, sweeps(image.shape, window, ceil_mode=False, **geometry))
    places, taps = patches.shape[: rank - 1], sizes.product(window)
    space = (sizes.product(places), taps, filters)
    factors = values.reshape(patches, space), values.transpose(values.reshape(weight, (filters, taps)), (1, 0))
    total = rewrites.reduce("add", rewrites.elementwise("multiply", factors, x.dtype, space), [1])
    result = values.reshape(total, (*places, filters))
    if bias is not None:
        result = rewrites.elementwise("add", (result, bias), x.dtype, result.shape)
    return values.transpose(result, (0, rank - 1, *range(1, rank - 1)))
