"""Sizes and positions as variables, for the bodies of ops that compute where elements go."""

from __future__ import annotations

from collections.abc import Iterable

from unfreeze.core import assumptions, dtypes
from unfreeze.core.schema import Tensor
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops.indexing.indexing import take
from unfreeze.ops.shapes.creation import cast, iota, size
from unfreeze.ops.shapes.shapes import expand_dims, reshape


def extents(x: Tensor) -> list[Tensor]:
    return [size(x, axis) for axis in range(rank(x))]


def ravel(x: Tensor) -> Tensor:
    return reshape(x, [size(x)])


def wide(indices: Tensor) -> Tensor:
    return indices if indices.dtype == dtypes.INT64 else cast(indices, dtypes.INT64)


def scalar(count: Tensor, name: str) -> Tensor:
    """An integer operand as an int64 scalar, or an error unless it has one element."""
    for extent in sizes_of(count):
        assumptions.require_equal(extent, 1, f"the size of {name} and 1")
    return reshape(wide(count), []) if rank(count) else wide(count)


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """A vector, shaped to broadcast along one of `ndim` axes."""
    return expand_dims(vector, [other for other in range(ndim) if other != axis % ndim])


def coordinates(x: Tensor, axis: int) -> Tensor:
    """Each element's position along `axis`, shaped to broadcast against `x`."""
    return along(iota(size(x, axis)), axis, rank(x))


def positions(indices: Tensor, extent: Tensor) -> Tensor:
    """`indices` as int64, counted from the front. One out of range is an error."""
    return take(iota(extent), indices)


def flat_positions(places: Iterable[Tensor], sizes: Iterable[Tensor]) -> Tensor:
    """Row-major offsets from the positions along one or more axes."""
    (offset, _), *rest = zip(places, sizes, strict=True)
    for place, extent in rest:
        offset = offset * extent + place
    return offset


def require_same_sizes(x: Tensor, y: Tensor, axes: Iterable[int], what: str) -> None:
    for axis in axes:
        assumptions.require_equal(sizes_of(x)[axis], sizes_of(y)[axis], f"the sizes of axis {axis} of {what}")
