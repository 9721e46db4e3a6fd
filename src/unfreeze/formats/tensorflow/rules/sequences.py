"""Recurrent cells, and connectionist temporal classification. Sequences are (time, batch, features)."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.conversions import int64
from unfreeze.formats.tensorflow.idioms import plain_rules, pull_back, require_ranks, sparse
from unfreeze.formats.tensorflow.source import Source, rule

plain_rules(GRUBlockCell=borrowed.block_gru)


@rule("LSTMBlockCell")
def _lstm_cell(node: Source, x: Variable, cell: Variable, hidden: Variable, weights: Variable, *rest: Variable) -> Any:
    *peepholes, bias = rest
    is_old = not node.op_type.endswith("V2")
    return borrowed.block_lstm(
        x,
        cell,
        hidden,
        weights,
        peepholes if node.get("use_peephole", False) else [],
        bias,
        forget_bias=node.get("forget_bias", 1.0 if is_old else 0.0),
        clip=node.get("cell_clip", 3.0 if is_old else 0.0),
        candidate_first=is_old,
    )


@rule("BlockLSTM", "BlockLSTMV2")
def _lstm(node: Source, longest: Variable, x: Variable, *rest: Variable) -> Any:
    is_live = (ops.iota(ops.size(x, 0)) < int64(longest))[:, None, None]
    return [ops.where(is_live, item, 0) for item in _lstm_cell(node, ops.where(is_live, x, 0), *rest)]


def _starts_run(values: Variable) -> Any:
    """Along the last axis, whether a label differs from the one before it."""
    return ops.not_equal(values, ops.pad(values, (1, -1), value=-1, axes=[-1]))


def _label_rows(rows: Variable, values: Variable, batch: Variable) -> tuple[Any, Any]:
    """A padded matrix of the labels, which are listed in order, and the length of each row."""
    lengths = ops.bincount(rows, None, batch)
    columns = ops.iota(ops.size(rows)) - ops.take(ops.cumsum(lengths, exclusive=True), rows)
    blank = ops.zeros([batch, ops.maximum(ops.max(lengths), 0)], values.dtype)
    return ops.scatter_nd(blank, ops.stack([rows, columns], 1), values), lengths


@rule("CTCLoss", "CTCLossV2")
def _ctc_loss(node: Source, logits: Variable, indices: Variable, values: Variable, frames: Variable) -> Any:
    if not node.get("ctc_merge_repeated", True):
        raise NotImplementedError("CTC is supported only with ctc_merge_repeated")
    require_ranks(logits, indices, values, frames)
    rows = indices[:, 0]
    if node.get("preprocess_collapse_repeated", False):
        kept = _starts_run(values) | _starts_run(rows)
        rows, values = ops.boolean_mask(rows, kept), ops.boolean_mask(values, kept)
    labels, lengths = _label_rows(rows, values, ops.size(logits, 1))
    fits = lengths <= int64(frames)
    if not node.get("ignore_longer_outputs_than_inputs", False):
        labels = ops.check(labels, fits, "expected no more labels than frames")

    def loss_of(logits: Variable) -> Any:
        blank = 0 if node.op_type.endswith("V2") else -1
        losses = ops.ctc_loss(ops.moveaxis(logits, 0, 1), labels, frames, lengths, blank=blank, reduction="none")
        return ops.where(fits, losses, 0)

    loss = loss_of(logits)
    return loss, *pull_back(loss_of, [logits], ops.ones_like(loss))


@rule("CTCGreedyDecoder")
def _ctc_greedy(node: Source, logits: Variable, frames: Variable) -> Any:
    logits = ops.moveaxis(logits, 0, 1)
    options = {"blank": node.get("blank_index", -1), "merge_repeated": node.get("merge_repeated", False)}
    labels = int64(ops.ctc_greedy_decode(logits, frames, **options)[0])
    best = ops.where(ops.sequence_mask(frames, ops.size(logits, 1)), ops.max(logits, 2), 0)
    return *sparse(labels, labels >= 0), -ops.sum(best, 1, True)  # TensorFlow does not normalise this score


@rule("CTCBeamSearchDecoder")
def _ctc_beam_search(node: Source, logits: Variable, frames: Variable) -> Any:
    count, width, merges = node.require("top_paths"), node.require("beam_width"), node.get("merge_repeated", True)
    labels, _, scores = ops.ctc_beam_search(ops.moveaxis(logits, 0, 1), frames, blank=-1, beam_width=width, paths=count)
    paths = []
    for path in ops.unstack(int64(labels), 1, count):
        kept = (path >= 0) & _starts_run(path) if merges else path >= 0
        order = ops.argsort(ops.cast(~kept, "int8"))
        paths.append(sparse(ops.take_along_axis(path, order), ops.take_along_axis(kept, order)))
    return *(path[part] for part in range(3) for path in paths), scores
