"""A depthwise convolution whose matrices, with one or a few filters for a channel, would be narrower than a vector."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.values import Value
from unfreeze.engine.compiler.rules import rewrites
from unfreeze.engine.compiler.rules.registry import Site
from unfreeze.engine.compiler.rules.windows import windows
from unfreeze.ops.nn.windows import Sweep, sweeps


def conv(site: Site, x: Value, weight: Value, bias: Value | None, groups: int, **geometry: Any) -> Value | None:
    filters, depth, *extents = weight.shape
    window, rank = [extent for extent in extents if isinstance(extent, int)], len(x.shape)
    if not isinstance(filters, int) or window != extents or (depth, x.dtype) != (1, dtypes.FLOAT32):
        return None
    if groups == 1 or not 1 <= filters // groups < site.tiling.lanes:
        return None
    image = values.transpose(x, (0, *range(2, rank), 1))
    if filters > groups:  # each channel is repeated for its filters
        repeated = values.broadcast(values.reshape(image, (*image.shape, 1)), (*image.shape, filters // groups))
        image = values.reshape(values.copy(repeated), (*image.shape[:-1], filters))
    kernel = values.transpose(values.reshape(weight, (filters, *window)), (*range(1, rank - 1), 0))
    result = window_sums(image, kernel, sweeps(image.shape, window, ceil_mode=False, **geometry), "multiply", x.dtype)
    if bias is not None:
        result = rewrites.elementwise("add", (result, bias), x.dtype, result.shape)
    return values.transpose(result, (0, rank - 1, *range(1, rank - 1)))


def window_sums(image: Value, kernel: Value, axes: Sequence[Sweep], multiply: str, dtype: DType) -> Value:
    """`(batch, *places, channels)`, from a channels-last image and a kernel of `(*window, channels)`."""
    patches, first_tap = windows(image, axes), len(axes) + 1
    terms = values.elementwise(
        multiply, (patches, values.reshape(kernel, patches.shape[first_tap:])), dtype, patches.shape
    )
    sums = values.reduce("add", terms, range(first_tap, first_tap + len(axes)))
    return values.reshape(sums, (*patches.shape[:first_tap], patches.shape[-1]))
