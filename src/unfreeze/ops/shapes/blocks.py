"""Moving blocks of pixels between the spatial axes and the channels or the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions
from unfreeze.core.op import composite
from unfreeze.core.schema import Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.variable import rank, sizes_of, type_of
from unfreeze.ops.shapes.coordinates import extents
from unfreeze.ops.shapes.creation import size
from unfreeze.ops.shapes.shapes import moveaxis, reshape, transpose

__all__ = ["batch_to_space", "depth_to_space", "space_to_batch", "space_to_depth"]


def _divided(x: Tensor, axis: int, blocks: Sequence[int]) -> Tensor:
    result = size(x, axis)
    for block in blocks:
        assumptions.require_at_least(block, 1, "the size of a block")
        for extent in type_of(result).contents or ():
            if assumptions.are_equal(extent % block, 0) is False:
                raise OpError(f"expected a size that the block divides, got {assumptions.shown(sizes_of(x)[axis])}")
        result = result // block
    return result


def _cut(x: Tensor, blocks: Sequence[int]) -> tuple[Tensor, list[Tensor]]:
    """Each axis after the first as (block, place in the block), and the numbers of blocks."""
    assumptions.require_at_least(rank(x), len(blocks) + 1, "the rank")
    counts = [_divided(x, axis, [block]) for axis, block in enumerate(blocks, 1)]
    pairs = [extent for pair in zip(counts, blocks, strict=True) for extent in pair]
    return reshape(x, [size(x, 0), *pairs, *extents(x)[len(blocks) + 1 :]]), counts


def _depth_order(spatial: int, mode: str) -> list[int]:
    """From the axes that `_cut` gives to those of the deep tensor."""
    inside, channel = range(2, 2 * spatial + 1, 2), 2 * spatial + 1
    return [0, *range(1, 2 * spatial, 2), *([*inside, channel] if mode == "DCR" else [channel, *inside])]


def _batch_order(spatial: int, ndim: int) -> list[int]:
    return [*range(2, 2 * spatial + 1, 2), 0, *range(1, 2 * spatial, 2), *range(2 * spatial + 1, ndim)]


def _untranspose(x: Tensor, order: list[int]) -> Tensor:
    return transpose(x, [order.index(axis) for axis in range(len(order))])


@composite(traits=Trait.REORDERS)
def space_to_depth(x: Tensor, block: int, mode: Literal["DCR", "CRD"] = "DCR", channels_last: bool = False) -> Tensor:
    """Moves blocks of side `block` into the channels. With "DCR" the old channel varies fastest, with "CRD" slowest."""
    assumptions.require_at_least(rank(x), 3, "the rank")
    x, spatial = x if channels_last else moveaxis(x, 1, -1), rank(x) - 2
    cut, counts = _cut(x, [block] * spatial)
    deep = reshape(transpose(cut, _depth_order(spatial, mode)), [size(x, 0), *counts, size(x, -1) * block**spatial])
    return deep if channels_last else moveaxis(deep, -1, 1)


@composite(traits=Trait.REORDERS)
def depth_to_space(x: Tensor, block: int, mode: Literal["DCR", "CRD"] = "DCR", channels_last: bool = False) -> Tensor:
    """Undoes `space_to_depth`. With "CRD" this is a pixel shuffle."""
    assumptions.require_at_least(rank(x), 3, "the rank")
    x = x if channels_last else moveaxis(x, 1, -1)
    batch, *counts, _ = extents(x)
    blocks = [block] * len(counts)
    channels = _divided(x, -1, blocks)
    cut = reshape(x, [batch, *counts, *([*blocks, channels] if mode == "DCR" else [channels, *blocks])])
    cut = _untranspose(cut, _depth_order(len(counts), mode))
    flat = reshape(cut, [batch, *(count * block for count in counts), channels])
    return flat if channels_last else moveaxis(flat, -1, 1)


@composite()
def space_to_batch(x: Tensor, blocks: Sequence[int]) -> Tensor:
    """Cuts the axes after the first into blocks, and makes each place in a block a batch of its own."""
    cut, counts = _cut(x, blocks)
    moved = transpose(cut, _batch_order(len(blocks), rank(cut)))
    return reshape(moved, [size(moved, range(len(blocks) + 1)), *counts, *extents(x)[len(blocks) + 1 :]])


@composite()
def batch_to_space(x: Tensor, blocks: Sequence[int]) -> Tensor:
    """Undoes `space_to_batch`."""
    assumptions.require_at_least(rank(x), len(blocks) + 1, "the rank")
    batch, rest = _divided(x, 0, blocks), extents(x)[1:]
    cut = reshape(x, [*blocks, batch, *rest])
    grown = [extent * block for extent, block in zip(rest, blocks, strict=False)]
    return reshape(_untranspose(cut, _batch_order(len(blocks), rank(cut))), [batch, *grown, *rest[len(blocks) :]])
