"""Diagonals, triangles and bands of matrices. Offsets above 0 lie above the main diagonal."""

from __future__ import annotations

from unfreeze.core import assumptions, dtypes
from unfreeze.core.op import composite
from unfreeze.core.schema import DTypeLike, Indices, Tensor
from unfreeze.core.types import normalize_axes
from unfreeze.core.variable import rank
from unfreeze.ops.elementwise.arithmetic import maximum, minimum
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.indexing.indexing import take
from unfreeze.ops.shapes.coordinates import extents, scalar
from unfreeze.ops.shapes.creation import cast, iota, size, zero_of
from unfreeze.ops.shapes.padding import pad
from unfreeze.ops.shapes.shapes import broadcast_to, expand_dims, reshape, transpose

__all__ = ["band_part", "diag_embed", "diagonal", "eye", "set_diagonal", "tri", "tril", "triu"]


def _offsets(rows: Tensor, columns: Tensor | None) -> Tensor:
    """Which diagonal each element of a matrix is on."""
    return iota(scalar(rows if columns is None else columns, "columns")) - expand_dims(iota(scalar(rows, "rows")), 1)


def _offsets_in(x: Tensor) -> Tensor:
    assumptions.require_at_least(rank(x), 2, "the rank")
    return _offsets(size(x, -2), size(x, -1))


@composite()
def eye(rows: Indices, columns: Indices | None = None, offset: Indices = 0, dtype: DTypeLike = "float32") -> Tensor:
    """A matrix with ones on one diagonal and zeros elsewhere. It is square unless `columns` is given."""
    return cast(equal(_offsets(rows, columns), scalar(offset, "offset")), dtype)


@composite()
def tri(rows: Indices, columns: Indices | None = None, offset: Indices = 0, dtype: DTypeLike = "float32") -> Tensor:
    """A matrix with ones on and below one diagonal, and zeros above it."""
    return cast(_offsets(rows, columns) <= scalar(offset, "offset"), dtype)


@composite()
def tril(x: Tensor, offset: Indices = 0) -> Tensor:
    """The matrices in the last two axes, with zeros above one diagonal."""
    return where(_offsets_in(x) <= scalar(offset, "offset"), x, zero_of(x.dtype))


@composite()
def triu(x: Tensor, offset: Indices = 0) -> Tensor:
    """The matrices in the last two axes, with zeros below one diagonal."""
    return where(_offsets_in(x) >= scalar(offset, "offset"), x, zero_of(x.dtype))


@composite()
def band_part(x: Tensor, below: Indices, above: Indices) -> Tensor:
    """Zeros but for the main diagonal and this many below and above it. A negative count keeps that whole side."""
    offsets, below, above = _offsets_in(x), scalar(below, "below"), scalar(above, "above")
    return where(((below < 0) | (offsets >= -below)) & ((above < 0) | (offsets <= above)), x, zero_of(x.dtype))


def _diagonal_length(rows: Tensor, columns: Tensor, offset: int) -> Tensor:
    return maximum(minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)


@composite()
def diagonal(x: Tensor, offset: int = 0, axis1: int = -2, axis2: int = -1) -> Tensor:
    """One diagonal of the matrices in two axes, by default the last two. It becomes the last axis."""
    pair = normalize_axes((axis1, axis2), rank(x))
    x = transpose(x, [*(axis for axis in range(rank(x)) if axis not in pair), *pair])
    *batch, rows, columns = extents(x)
    places = iota(_diagonal_length(rows, columns, offset)) * (columns + 1) + max(offset, 0) - min(offset, 0) * columns
    return take(reshape(x, [*batch, rows * columns]), places, -1)


def _spread(values: Tensor, extent: Tensor, offset: int) -> Tensor:
    """A diagonal's values, shaped to broadcast along the rows or columns that they lie in."""
    return expand_dims(pad(values, (0, extent - size(values, -1)), axes=[-1]), -1 if offset >= 0 else -2)


@composite()
def diag_embed(x: Tensor, offset: int = 0) -> Tensor:
    """Square matrices with the last axis of `x` on one diagonal, and zeros elsewhere."""
    side = size(x, -1) + abs(offset)
    return where(eye(side, side, offset, dtypes.BOOL), _spread(x, side, offset), zero_of(x.dtype))


@composite()
def set_diagonal(x: Tensor, values: Tensor, offset: int = 0) -> Tensor:
    """The matrices in the last two axes, with one diagonal replaced by `values`, which broadcast to it."""
    chosen = equal(_offsets_in(x), offset)
    *batch, rows, columns = extents(x)
    values = broadcast_to(values, [*batch, _diagonal_length(rows, columns, offset)])
    return where(chosen, _spread(values, rows if offset >= 0 else columns, offset), x)
