"""Flipping, rolling, repeating and splitting."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Axes, Indices, Sizes, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType, normalize_axes, normalize_axis
from unfreeze.core.variable import Variable, rank, sizes_of, type_of
from unfreeze.ops.elementwise.arithmetic import maximum
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.indexing.gathering import take_along_axis
from unfreeze.ops.indexing.indexing import check_indices, concatenate, slice, stack, take
from unfreeze.ops.indexing.subscript import END
from unfreeze.ops.shapes.coordinates import along, coordinates, extents, ravel, wide
from unfreeze.ops.shapes.creation import iota, shape, size
from unfreeze.ops.shapes.shapes import broadcast_to, expand_dims, reshape, transpose

__all__ = ["flip", "repeat", "reverse_sequence", "roll", "split", "swapaxes", "tile", "unstack"]


@composite(traits=Trait.PERMUTES)
def swapaxes(x: Tensor, axis1: int, axis2: int) -> Tensor:
    """Exchanges two axes."""
    first, second = normalize_axis(axis1, rank(x)), normalize_axis(axis2, rank(x))
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(rank(x))])


@composite(lambda g, out, x, axis: flip(g, axis), traits=Trait.REORDERS)
def flip(x: Tensor, axis: Axes = None) -> Tensor:
    """Reverses the order of the elements along `axis`, by default along all axes."""
    axes = normalize_axes(axis, rank(x))
    return slice(x, [END] * len(axes), [-END] * len(axes), axes, [-1] * len(axes))


@composite(lambda g, out, x, lengths, **axes: reverse_sequence(g, lengths, **axes), traits=Trait.REORDERS)
def reverse_sequence(x: Tensor, lengths: Indices, axis: int = 1, batch_axis: int = 0) -> Tensor:
    """Reverses the first `lengths[i]` elements along `axis` of each item `i` of a batch, and keeps the rest."""
    axis, batch_axis = normalize_axes((axis, batch_axis), rank(x))
    assumptions.require_equal(rank(lengths), 1, "the rank of lengths and that of a vector")
    assumptions.require_equal(sizes_of(lengths)[0], sizes_of(x)[batch_axis], "the sizes of lengths and the batch")
    lengths = along(wide(check_indices(lengths, iota(size(x, axis) + 1))), batch_axis, rank(x))
    steps = coordinates(x, axis)
    return take_along_axis(x, where(steps < lengths, lengths - 1 - steps, steps), axis)


@composite(lambda g, out, x, shift, axis: roll(g, -wide(shift), axis))
def roll(x: Tensor, shift: Sizes, axis: Axes = None) -> Tensor:
    """Shifts elements along each axis, and wraps them around. Without `axis`, `x` is read flat."""
    if axis is None:
        return reshape(roll(ravel(x), shift, 0), shape(x))
    axes = (axis,) if isinstance(axis, int) else axis
    shift = broadcast_to(wide(shift), [len(axes)])
    for number, rolled in enumerate(axes):
        x = take(x, (iota(size(x, rolled)) - shift[number]) % size(x, rolled), rolled)
    return x


@composite(traits=Trait.REPEATS)
def tile(x: Tensor, repeats: Sizes) -> Tensor:
    """Copies of `x` side by side, as many along each axis as `repeats` says. The two are aligned at their last axes."""
    counts = [wide(repeats)[number] for number in range(len(type_of(repeats).entries()))]
    x = expand_dims(x, range(len(counts) - rank(x)))
    pairs = list(zip([1] * (rank(x) - len(counts)) + counts, extents(x), strict=True))
    copies = broadcast_to(expand_dims(x, range(0, 2 * rank(x), 2)), [extent for pair in pairs for extent in pair])
    return reshape(copies, [count * extent for count, extent in pairs])


def _repeated_positions_type(counts: TensorType) -> TensorType:
    assumptions.require_equal(counts.ndim, 1, "the rank of repeats and that of a vector")
    for count in counts.contents or ():
        assumptions.require_at_least(count, 0, "each count")
    return TensorType(dtypes.INT64, (assumptions.unknown() if counts.contents is None else sum(counts.contents),))


@primitive(_repeated_positions_type)
def repeated_positions(counts: Indices) -> Tensor:
    """Each position `i`, `counts[i]` times."""
    if (counts < 0).any():
        raise OpError(f"expected each count to be at least 0, got {counts.min()}")
    return np.repeat(np.arange(counts.size), counts.astype(np.intp))


@composite()
def repeat(x: Tensor, repeats: Indices, axis: int | None = None) -> Tensor:
    """Repeats each slice along `axis` in place: all equally often, or each by its own count. Without `axis`, flat."""
    x, axis = (ravel(x), 0) if axis is None else (x, normalize_axis(axis, rank(x)))
    sizes = extents(x)
    if rank(repeats):
        return take(x, repeated_positions(broadcast_to(repeats, [sizes[axis]])), axis)
    copies = broadcast_to(expand_dims(x, axis + 1), [*sizes[: axis + 1], repeats, *sizes[axis + 1 :]])
    return reshape(copies, [*sizes[:axis], sizes[axis] * wide(repeats), *sizes[axis + 1 :]])


def _join(g: Sequence[Tensor], out: Any, x: Tensor, *sizes: Tensor, count: int, axis: int) -> Tensor:
    return concatenate(g, axis)


def _require_parts(count: int) -> None:
    if count < 1:
        raise OpError(f"expected at least one part, got {count}")


@composite(_join, traits=Trait.SLICES)
def split_equally(x: Tensor, count: int, axis: int) -> tuple[Tensor, ...]:
    """`split` into `count` parts of one size."""
    _require_parts(count)
    axis = normalize_axis(axis, rank(x))
    if assumptions.are_equal(sizes_of(x)[axis] % count, 0) is False:
        raise OpError(f"expected a size that {count} divides, got {assumptions.shown(sizes_of(x)[axis])}")
    sizes = extents(x)
    return unstack_parts(reshape(x, [*sizes[:axis], count, sizes[axis] // count, *sizes[axis + 1 :]]), count, axis)  # type: ignore[no-any-return]


@composite(_join, traits=Trait.SLICES)
def split_by_sizes(x: Tensor, sizes: Sizes, count: int, axis: int) -> tuple[Tensor, ...]:
    """`split` into `count` parts of the given sizes."""
    _require_parts(count)
    sizes, extent = reshape(wide(sizes), [count]), size(x, axis)
    given = [sizes[number] for number in range(count)]
    rest = extent - sum(maximum(part, 0) for part in given)
    lengths = [where(equal(part, -1), rest, part) for part in given]
    for length in lengths:
        for known in type_of(length).contents or ():
            assumptions.require_at_least(known, 0, "the size of each part")
    for total in type_of(sum(lengths[1:], lengths[0])).contents or ():
        assumptions.require_equal(total, sizes_of(x)[axis], "the sum of the sizes and the size of the axis")
    parts, start = [], 0
    for length in lengths:
        part = slice(x, [start], [start + length], [axis])
        wanted = extents(x)
        wanted[axis] = length  # which is simpler than the size that clamping the bounds gives
        parts.append(reshape(part, wanted))
        start = start + length
    return tuple(parts)


def _length(x: Any, axis: int, what: str) -> int:
    sizes = x.shape if isinstance(x, Variable) else np.shape(x)
    if sizes is None or not isinstance(length := sizes[normalize_axis(axis, len(sizes))], int):
        raise OpError(f"{what}: expected a count, as the shape of {x!r} does not tell the number of results")
    return length


def split(x: Tensor, sections: Any, axis: int = 0, count: int | None = None) -> tuple[Tensor, ...]:
    """Cuts `axis` into `sections` equal parts, or into parts of the sizes that it lists, of which one may be -1.

    Sizes may be integer variables. `count` says how many there are, where their shape does not.
    """
    if isinstance(sections, int | np.integer):
        return tuple(split_equally(x, int(sections), axis))
    if count is None:
        count = len(sections) if isinstance(sections, list | tuple) else _length(sections, 0, "split")
    return tuple(split_by_sizes(x, sections, count, axis))


@composite(lambda g, out, x, count, axis: stack(g, axis), traits=Trait.SLICES)
def unstack_parts(x: Tensor, count: int, axis: int) -> tuple[Tensor, ...]:
    """`unstack` of an axis of size `count`."""
    assumptions.require_equal(sizes_of(x)[normalize_axis(axis, rank(x))], count, "the size of the axis and count")
    return tuple(take(x, number, axis) for number in range(count))


def unstack(x: Tensor, axis: int = 0, count: int | None = None) -> tuple[Tensor, ...]:
    """The slices along `axis`, without that axis. `count` says how many there are, where the shape does not."""
    count = _length(x, axis, "unstack") if count is None else count
    return tuple(unstack_parts(x, count, axis)) if count else ()
