"""Choosing among boxes, and drawing them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Float, Indices, Role, Tensor
from unfreeze.core.types import TensorType
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.images.resize import Geometry
from unfreeze.ops.indexing.indexing import take
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes.creation import cast, iota, size
from unfreeze.ops.shapes.shapes import expand_dims

__all__ = ["draw_bounding_boxes", "non_max_suppression"]

Setting: TypeAlias = Annotated[Any, Role("f", learned=False)]
Overlaps: TypeAlias = Callable[[Array, Array], Array]
_BLOCK = 128


def _suppression_type(
    boxes: TensorType, scores: TensorType, *settings: TensorType | None, box_format: str
) -> tuple[TensorType, TensorType]:
    if (boxes.ndim, scores.ndim) not in ((2, 1), (3, 3)):
        raise OpError(f"expected boxes and scores of ranks 2 and 1, or 3 and 3, got {boxes.ndim} and {scores.ndim}")
    count = assumptions.require_equal(boxes.shape[-2], scores.shape[-1], "the numbers of boxes and of scores")
    assumptions.require_equal(
        boxes.shape[-1], count if box_format == "overlaps" else 4, "the columns of boxes and those needed"
    )
    if scores.ndim == 3:
        assumptions.require_equal(boxes.shape[0], scores.shape[0], "the batch sizes of boxes and scores")
    for setting in settings:
        for extent in () if setting is None else setting.shape:
            assumptions.require_equal(extent, 1, "the size of a limit or threshold and 1")
    kept = assumptions.unknown()
    return TensorType(dtypes.INT64, (kept,) if scores.ndim == 1 else (kept, 3)), scores.with_shape((kept,))


def _overlap_finder(boxes: Array, box_format: str) -> Overlaps:
    """A function that gives the overlaps of candidates with chosen boxes, whose indices broadcast."""
    if box_format == "overlaps":
        return lambda candidates, chosen: boxes[candidates, chosen]
    first, second = boxes.T[:2], boxes.T[2:]
    if box_format == "center":
        first, second = first - second / 2, first + second / 2
    lows, highs = np.minimum(first, second), np.maximum(first, second)
    areas = (highs - lows).prod(0)

    def intersection_over_union(candidates: Array, chosen: Array) -> Array:
        height, width = (
            np.maximum(np.minimum(high[candidates], high[chosen]) - np.maximum(low[candidates], low[chosen]), 0)
            for low, high in zip(lows, highs, strict=True)
        )
        shared = height * width
        return np.where(shared > 0, shared / (areas[candidates] + areas[chosen] - shared), 0)

    return intersection_over_union


def _choose(overlaps_of: Overlaps, scores: Array, candidates: Array, most_overlap: Any) -> Iterator[tuple[int, float]]:
    """Goes down the ranking a block at a time. Within a block, the bits of an integer say which boxes are out."""
    ranking, chosen = candidates[np.argsort(-scores[candidates], kind="stable")], list[int]()
    for start in range(0, len(ranking), _BLOCK):
        block = ranking[start : start + _BLOCK]
        if chosen:
            block = block[~(overlaps_of(block, np.array(chosen)[:, None]) > most_overlap).any(0)]
        beaten, out = np.packbits(overlaps_of(block, block[:, None]) > most_overlap, 1, bitorder="little"), 0
        for place, index in enumerate(block.tolist()):
            if not out >> place & 1:
                out |= int.from_bytes(beaten[place].tobytes(), "little")
                chosen.append(index)
                yield index, scores[index]


def _choose_softly(
    overlaps_of: Overlaps, scores: Array, candidates: Array, most_overlap: Any, least_score: Any, sigma: Any
) -> Iterator[tuple[int, float]]:
    scores = scores[candidates]
    while candidates.size:
        best = int(scores.argmax())
        yield int(candidates[best]), scores[best]
        overlaps = overlaps_of(candidates, candidates[best])
        stays = ~(overlaps > most_overlap)
        stays[best] = False
        scores = scores * np.exp(-0.5 * overlaps * overlaps / sigma)
        if least_score is not None:
            stays &= scores > least_score
        candidates, scores = candidates[stays], scores[stays]


@primitive(_suppression_type)
def non_max_suppression(
    boxes: Float,
    scores: Float,
    limit: Indices | None = None,
    overlap_threshold: Setting = 0.5,
    score_threshold: Setting | None = None,
    soft_sigma: Setting = 0.0,
    *,
    box_format: Literal["corners", "center", "overlaps"] = "corners",
) -> tuple[Tensor, Tensor]:
    """The int64 indices and the scores of up to `limit` best boxes, of which none overlaps a better one too much.

    A box is two opposite corners, a centre and two sides, or its row of a matrix of overlaps. It stays only while its
    score is above `score_threshold`. With `soft_sigma`, each choice scales the other scores by
    `exp(-overlap² / (2 * soft_sigma))`. For `(batch, n, 4)` boxes and `(batch, classes, n)` scores, each class is
    treated apart and an index is `(image, class, box)`.
    """
    most = scores.shape[-1] if limit is None else limit.item()
    most_overlap, least_score, sigma = (
        None if item is None else item.reshape(()) for item in (overlap_threshold, score_threshold, soft_sigma)
    )
    indices, kept, is_soft = [], [], soft_sigma.item() > 0
    finders = {image: _overlap_finder(boxes[image], box_format) for image in np.ndindex(boxes.shape[:-2])}
    for group in np.ndindex(scores.shape[:-1]):
        own = scores[group]
        given = finders[group[:1]], own, np.flatnonzero(own >= -np.inf if least_score is None else own > least_score)
        choices = _choose_softly(*given, most_overlap, least_score, sigma) if is_soft else _choose(*given, most_overlap)
        for _, (index, score) in zip(range(most), choices, strict=False):
            indices.append((*group, index))
            kept.append(score)
    return np.array(indices, np.int64).reshape((-1, 3) if scores.ndim == 3 else -1), np.array(kept)


@composite()
def draw_bounding_boxes(x: Float, boxes: Geometry, colors: Float) -> Tensor:
    """Outlines `(batch, n, 4)` boxes on `(batch, height, width, channels)` images, in the rows of `colors` by turns.

    A box is `(top, left, bottom, right)`, with 0 at the first pixel and 1 at the last. Later boxes lie on top.
    """
    for operand, wanted, name in ((x, 4, "x"), (boxes, 3, "boxes"), (colors, 2, "colors")):
        assumptions.require_equal(rank(operand), wanted, f"the rank of {name} and {wanted}")
    assumptions.require_equal(sizes_of(boxes)[0], sizes_of(x)[0], "the batch sizes of boxes and x")
    assumptions.require_equal(sizes_of(boxes)[2], 4, "the last size of boxes and 4")
    assumptions.require_at_least(sizes_of(colors)[1], sizes_of(x)[3], "the channels of colors")
    within, on_edge = True, False
    for axis in (0, 1):  # each array here is (batch, boxes, height, width)
        extent = size(x, axis + 1)
        line = expand_dims(iota(extent), 1 - axis)
        first, last = (
            cast(boxes[:, :, column, None, None] * cast(extent - 1, boxes.dtype), "int64")
            for column in (axis, axis + 2)
        )
        within, on_edge = within & (line >= first) & (line <= last), on_edge | equal(line, first) | equal(line, last)
    topmost = reductions.max(where(within & on_edge, iota(size(boxes, 1))[:, None, None], -1), 1)
    paint = take(take(colors, iota(size(x, 3)), 1), topmost % size(colors, 0))
    return where(expand_dims(topmost >= 0, -1), paint, x)
