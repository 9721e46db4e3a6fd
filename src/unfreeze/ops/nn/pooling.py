"""Pooling by norms, and max pooling that can be undone, on `(batch, channels, *spatial)` tensors."""

from __future__ import annotations

import math

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions
from unfreeze.core.op import composite
from unfreeze.core.schema import Float, Indices, Real, Sizes, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.variable import rank
from unfreeze.ops._precision import restored, widened
from unfreeze.ops.elementwise.logic import equal, isfinite, not_equal, where
from unfreeze.ops.indexing.indexing import check_indices
from unfreeze.ops.indexing.scattering import scatter_along_axis
from unfreeze.ops.nn.convolution import blank, channels_last, max_pool, pool_geometry, size_entries, tap_axes
from unfreeze.ops.nn.windows import Padding, PerAxis, windows
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes.creation import cast, iota, shape, size, stop_gradient
from unfreeze.ops.shapes.shapes import check_shape, expand_dims, moveaxis, reshape

__all__ = ["lp_pool", "max_pool_with_indices", "max_unpool"]


@composite(traits=Trait.POOLS)
def lp_pool(
    x: Float,
    window: PerAxis,
    p: float = 2.0,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilations: PerAxis = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The `p`-norm of each window. Its gradient is 0 where a window holds only zeros."""
    if not 0 < p < math.inf:
        raise OpError(f"expected a finite p above 0, got {p}")
    geometry = pool_geometry(window, strides, padding=padding, dilations=dilations, ceil_mode=ceil_mode)
    patches, taps = windows(abs(channels_last(widened(x))), **geometry), tap_axes(x)
    peak = stop_gradient(reductions.max(patches, taps))
    unit = where((peak > 0) & isfinite(peak), peak, 1)  # keeps the powers in range
    total = reductions.sum((patches / expand_dims(unit, taps)) ** p, taps)
    empty = equal(peak, 0)
    return restored(moveaxis(where(empty, 0, where(empty, 1, total) ** (1 / p) * unit), -1, 1), x)


@composite(traits=Trait.CHOOSES | Trait.POOLS)
def max_pool_with_indices(
    x: Real,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = 0,
    dilations: PerAxis = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """`max_pool`, and the int64 position of each first maximum within its own channel, read flat."""
    geometry = pool_geometry(window, strides, padding=padding, dilations=dilations, ceil_mode=ceil_mode)
    largest, area = max_pool(x, **geometry), size(x, range(2, rank(x)))
    patches = windows(channels_last(x), **geometry)
    positions = windows(reshape(iota(area), (1, shape(x)[2:], 1)), **geometry, fill=-1)
    wins = equal(patches, expand_dims(channels_last(largest), tap_axes(x))) | not_equal(patches, patches)
    return largest, moveaxis(reductions.min(where(wins & (positions >= 0), positions, area), tap_axes(x)), -1, 1)


@composite()
def max_unpool(x: Real, indices: Indices, output_size: Sizes) -> Tensor:
    """Zeros of the spatial sizes `output_size`, with `x` at the `indices` that `max_pool_with_indices` gives."""
    assumptions.require_at_least(rank(x), 3, "the rank of x")
    extents = size_entries(output_size, rank(x) - 2)
    planes, area = size(x, (0, 1)), math.prod(extents)
    canvas, flat = blank(x, (planes, area)), (planes, size(x, range(2, rank(x))))
    places = check_indices(reshape(check_shape(cast(indices, "int64"), x), flat), canvas, 1)
    return reshape(scatter_along_axis(canvas, places, reshape(x, flat), 1), (shape(x)[:2], *extents))
