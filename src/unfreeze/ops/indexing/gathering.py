"""Picking elements by tensors of indices. Negative ones count from the end, and one out of range is an error."""

from __future__ import annotations

from collections.abc import Sequence

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions
from unfreeze.core.op import composite
from unfreeze.core.schema import Indices, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.types import normalize_axis
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops.indexing.indexing import take
from unfreeze.ops.shapes.coordinates import (
    along,
    coordinates,
    extents,
    flat_positions,
    positions,
    ravel,
    require_same_sizes,
)
from unfreeze.ops.shapes.creation import iota, size
from unfreeze.ops.shapes.ranges import zeros
from unfreeze.ops.shapes.shapes import expand_dims, reshape, transpose

__all__ = ["gather", "gather_nd", "take_along_axis"]


def merge_leading(x: Tensor, count: int) -> Tensor:
    """`x` with its first `count` axes as one."""
    return reshape(x, [size(x, range(count)), *extents(x)[count:]])


@composite(traits=Trait.LOOKS_UP)
def take_along_axis(x: Tensor, indices: Indices, axis: int = -1) -> Tensor:
    """Each element is picked along `axis` by its own index. `indices` has the rank of `x`; other axes broadcast."""
    assumptions.require_equal(rank(indices), rank(x), "the ranks of indices and x")
    axis = normalize_axis(axis, rank(x))
    places = [positions(indices, size(x, a)) if a == axis else coordinates(x, a) for a in range(rank(x))]
    return take(ravel(x), flat_positions(places, extents(x)))


@composite(traits=Trait.LOOKS_UP)
def gather(x: Tensor, indices: Indices, axis: int | None = None, batch_dims: int = 0) -> Tensor:
    """`take` for each item of a batch: `x` and `indices` share their first `batch_dims` axes.

    `axis` is by default the first one after those. A negative `batch_dims` counts from the rank of `indices`.
    """
    batch = batch_dims + rank(indices) if batch_dims < 0 else batch_dims
    axis = normalize_axis(batch if axis is None else axis, rank(x))
    if not 0 <= batch <= min(axis, rank(indices)):
        raise OpError(f"expected batch_dims to be at most the axis and the rank of indices, got {batch_dims}")
    if batch == 0:
        return take(x, indices, axis)
    require_same_sizes(x, indices, range(batch), "x and indices")
    picked = expand_dims(positions(indices, size(x, axis)), range(batch, axis))
    places = [along(iota(size(x, a)), a, rank(picked)) for a in range(axis)]
    return take(merge_leading(x, axis + 1), flat_positions([*places, picked], extents(x)[: axis + 1]))


def tuple_positions(x: Tensor, indices: Tensor, batch: int = 0) -> tuple[Tensor, int]:
    """Where the tuples in the last axis of `indices` point, once some leading axes of `x` are merged; and how many."""
    assumptions.require_at_least(rank(indices), batch + 1, "the rank of indices")
    count = batch + assumptions.fixed(sizes_of(indices)[-1])
    assumptions.require_at_least(rank(x), count, "the rank of x, for index tuples this long,")
    require_same_sizes(x, indices, range(batch), "x and indices")
    places = [along(iota(size(x, a)), a, rank(indices) - 1) for a in range(batch)]
    places += [positions(take(indices, a - batch, -1), size(x, a)) for a in range(batch, count)]
    origin = zeros([size(indices, a) for a in range(rank(indices) - 1)], "int64")
    return (origin + flat_positions(places, extents(x)[:count]) if count else origin), count


@composite(traits=Trait.LOOKS_UP)
def gather_nd(x: Tensor, indices: Indices, batch_dims: int = 0) -> Tensor:
    """The slices of `x` at the index tuples in the last axis of `indices`, after `batch_dims` axes that both share."""
    assumptions.require_at_least(batch_dims, 0, "batch_dims")
    places, count = tuple_positions(x, indices, batch_dims)
    return take(merge_leading(x, count), places)


@composite()
def take_jointly(x: Tensor, indices: Sequence[Indices], axes: Sequence[int], in_place: bool) -> Tensor:
    """NumPy's indexing by several arrays, one for each of `axes`. Their axes come first, unless `in_place`."""
    axes = [normalize_axis(axis, rank(x)) for axis in axes]
    sizes = [size(x, axis) for axis in axes]
    places = flat_positions(map(positions, indices, sizes), sizes)
    others = [axis for axis in range(rank(x)) if axis not in axes]
    at = axes[0] if in_place else 0
    x = transpose(x, [*others[:at], *axes, *others[at:]])
    end = at + len(axes)
    return take(reshape(x, [*extents(x)[:at], size(x, range(at, end)), *extents(x)[end:]]), places, at)
