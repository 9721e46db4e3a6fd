"""Connectionist temporal classification: the loss and two decoders. Logits are (batch, time, classes)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from unfreeze._util.errors import IndexRangeError, OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.op import composite, no_gradient, primitive
from unfreeze.core.schema import Float, Indices, Tensor
from unfreeze.core.types import TensorType
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops._precision import widened
from unfreeze.ops.control.control_flow import scan
from unfreeze.ops.elementwise.activations import log_softmax
from unfreeze.ops.elementwise.arithmetic import maximum
from unfreeze.ops.elementwise.logic import equal, not_equal, where
from unfreeze.ops.indexing.indexing import check_indices, concatenate, stack, take
from unfreeze.ops.nn.losses import Reduction, reduce_losses
from unfreeze.ops.nn.unrolling import live_steps
from unfreeze.ops.reductions.statistics import logsumexp
from unfreeze.ops.shapes.creation import cast, iota, shape, size, zeros_like
from unfreeze.ops.shapes.shapes import broadcast_to, expand_dims, flatten, moveaxis, reshape

__all__ = ["ctc_beam_search", "ctc_greedy_decode", "ctc_loss"]

_NEVER = -1e30  # a log probability of 0 that, unlike -inf, leaves gradients finite


@composite()
def ctc_loss(
    logits: Float,
    labels: Indices,
    logit_lengths: Indices | None = None,
    label_lengths: Indices | None = None,
    *,
    blank: int = 0,
    reduction: Reduction = "mean",
) -> Tensor:
    """The negative log probability of each row of `labels` over all its alignments with (batch, time, classes) logits.

    Log probabilities serve as logits too. "mean" averages over the batch, without dividing by the lengths. Labels that
    do not fit into their frames give infinity and no gradient. A label that is `blank`, or not a class, is an error.
    """
    assumptions.require_equal(rank(logits), 3, "the rank of logits and 3")
    assumptions.require_equal(rank(labels), 2, "the rank of labels and 2")
    assumptions.require_equal(sizes_of(logits)[0], sizes_of(labels)[0], "the batch sizes of logits and labels")
    batch, classes = size(logits, 0), size(logits, 2)
    frames = moveaxis(widened(logits), 1, 0)
    live = live_steps(frames, broadcast_to(size(frames, 0), [batch]) if logit_lengths is None else logit_lengths)
    scores = maximum(log_softmax(where(live, frames, 0)), _NEVER)

    # The states of an alignment are: blank, first label, blank, second label, ..., blank.
    label_lengths = broadcast_to(size(labels, 1), [batch]) if label_lengths is None else label_lengths
    used = moveaxis(live_steps(moveaxis(labels, 1, 0), label_lengths)[..., 0], 1, 0)
    gap = take(iota(classes), blank)
    labels = cast(labels, "int64")
    labels = check_indices(where(used, where(equal(labels, gap), classes, labels), gap), logits, 2)
    pairs = reshape(stack([broadcast_to(gap, shape(labels)), labels], -1), [batch, 2 * size(labels, 1)])
    states = concatenate([pairs, broadcast_to(gap, [batch, 1])], 1)
    emitted = take(flatten(scores), expand_dims(iota(batch), 1) * classes + states, 1)
    position = iota(size(states, 1))
    back_one, back_two = maximum(position - 1, 0), maximum(position - 2, 0)
    may_skip = (position >= 2) & not_equal(states, take(states, back_two, 1))

    def advance(reached: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        stepped = where(position >= 1, take(reached, back_one, 1), _NEVER)
        skipped = where(may_skip, take(reached, back_two, 1), _NEVER)
        after = where(frame[1], logsumexp(stack([reached, stepped, skipped]), 0) + frame[0], reached)
        return reshape(after, shape(reached)), None

    start = where(equal(position, 0), zeros_like(states, scores.dtype), _NEVER)
    reached, _ = scan(advance, start, (emitted, live))
    last = expand_dims(2 * cast(label_lengths, "int64"), 1)
    total = logsumexp(where(equal(position, last) | equal(position, last - 1), reached, _NEVER), 1)
    return reduce_losses(where(total < _NEVER / 2, math.inf, -total), None, reduction, logits)


def _decoded_types(logits: TensorType, lengths: TensorType | None, blank: int, *paths: int) -> Any:
    if logits.sizes is None:
        logits = logits.with_shape([assumptions.unknown() for _ in range(3)])
    assumptions.require_equal(logits.ndim, 3, "the rank of logits and 3")
    batch, time, classes = logits.shape
    assumptions.require_at_least(classes, max(blank + 1, -blank), f"the number of classes, for a blank of {blank},")
    if lengths is not None and lengths.sizes is not None:
        assumptions.require_equal(lengths.ndim, 1, "the rank of lengths and 1")
        assumptions.require_equal(lengths.shape[0], batch, "the batch sizes of lengths and logits")
    each = (batch, *paths)
    return TensorType(dtypes.INT64, (*each, time)), TensorType(dtypes.INT64, each), logits.with_shape(each)


def _frame_counts(logits: Tensor, lengths: Tensor | None) -> Tensor:
    batch, time, _ = logits.shape
    if lengths is None:
        return np.full(batch, time)
    if (outside := (lengths < 0) | (lengths > time)).any():
        raise IndexRangeError(f"expected lengths from 0 to {time}, got {lengths[outside][0]}")
    return lengths


def _log_probabilities(logits: Tensor) -> Tensor:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


@primitive(lambda logits, lengths, blank, merge_repeated: _decoded_types(logits, lengths, blank), no_gradient)
def ctc_greedy_decode(
    logits: Float, lengths: Indices | None = None, *, blank: int = 0, merge_repeated: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """The labels that the likeliest alignment spells (padded with -1), their number, and its log probability."""
    live = np.arange(logits.shape[1]) < _frame_counts(logits, lengths)[:, None]
    best = logits.argmax(-1)
    kept = live & (best != blank % logits.shape[2])
    if merge_repeated:
        kept[:, 1:] &= best[:, 1:] != best[:, :-1]
    labels = np.take_along_axis(np.where(kept, best, -1), np.argsort(~kept, axis=1, kind="stable"), 1)
    return labels, kept.sum(1), np.where(live, _log_probabilities(logits).max(-1), 0).sum(1)


def _search(frames: Tensor, blank: int, width: int) -> tuple[list[tuple[int, ...]], Tensor]:
    """Prefix search over one sequence: the best prefixes in order, and their log probabilities."""
    prefixes: list[tuple[int, ...]] = [()]
    ends_blank, ends_label = np.zeros(1), np.full(1, -np.inf)
    for frame in frames:
        count, either = len(prefixes), np.logaddexp(ends_blank, ends_label)
        last = np.array([prefix[-1] if prefix else blank for prefix in prefixes], np.intp)
        grown = either[:, None] + frame
        grown[np.arange(count), last] = ends_blank + frame[last]  # a label repeats only across a blank
        grown[:, blank] = -np.inf
        ends_blank, ends_label = either + frame[blank], ends_label + frame[last]
        rows = {prefix: row for row, prefix in enumerate(prefixes)}
        for row, prefix in enumerate(prefixes):
            if prefix and (parent := rows.get(prefix[:-1])) is not None:
                ends_label[row] = np.logaddexp(ends_label[row], grown[parent, prefix[-1]])
                grown[parent, prefix[-1]] = -np.inf
        ends_blank = np.concatenate([ends_blank, np.full(grown.size, -np.inf)])
        ends_label = np.concatenate([ends_label, grown.ravel()])
        totals = np.logaddexp(ends_blank, ends_label)
        best = np.argsort(-totals, kind="stable")[:width]
        best = best[totals[best] != -np.inf]
        places = [divmod(int(place) - count, len(frame)) for place in best]
        prefixes = [
            prefixes[place] if place < count else (*prefixes[row], label)
            for place, (row, label) in zip(best, places, strict=True)
        ]
        ends_blank, ends_label = ends_blank[best], ends_label[best]
    return prefixes, np.logaddexp(ends_blank, ends_label)


def _beam_types(logits: TensorType, lengths: TensorType | None, blank: int, beam_width: int, paths: int) -> Any:
    if not 1 <= paths <= beam_width:
        raise OpError(f"expected paths from 1 to the beam_width of {beam_width}, got {paths}")
    return _decoded_types(logits, lengths, blank, paths)


@primitive(_beam_types, no_gradient)
def ctc_beam_search(
    logits: Float, lengths: Indices | None = None, *, blank: int = 0, beam_width: int = 100, paths: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """The `paths` likeliest label sequences that a beam finds, their lengths, and their log probabilities.

    The labels are (batch, paths, time), padded with -1. Where fewer sequences exist, the rest are empty and score -inf.
    """
    batch, time, classes = logits.shape
    labels, scores = np.full((batch, paths, time), -1), np.full((batch, paths), -np.inf)
    for example, count in enumerate(_frame_counts(logits, lengths)):
        prefixes, found = _search(_log_probabilities(logits[example, :count]), blank % classes, beam_width)
        for path, prefix in enumerate(prefixes[:paths]):
            labels[example, path, : len(prefix)], scores[example, path] = prefix, found[path]
    return labels, (labels >= 0).sum(-1), scores
