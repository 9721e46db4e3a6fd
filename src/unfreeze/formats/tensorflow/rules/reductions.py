"""Reductions, running totals, ranks, searches and counts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.constants import constant_list, constant_scalar
from unfreeze.formats.importing.conversions import as_dtype, as_scalar, int64
from unfreeze.formats.tensorflow.idioms import conjugate, plain_rules, require_ranks
from unfreeze.formats.tensorflow.source import Source, rule


def _mean(x: Variable, axes: list[int], keepdims: bool) -> Any:
    if dtypes.carries_gradient(x.dtype):
        return ops.mean(x, axes, keepdims)
    return as_dtype(ops.truncate_divide(ops.sum(int64(x), axes, keepdims), ops.size(x, axes)), x.dtype)


def _euclidean_norm(x: Variable, axes: list[int], keepdims: bool) -> Any:
    if dtypes.is_float(x.dtype):
        return ops.norm(x, axes, keepdims)
    squares = ops.sum(x * conjugate(x), axes, keepdims)
    return as_dtype(ops.sqrt(squares if x.dtype.kind == "c" else ops.cast(squares, "float64")), x.dtype)


def _reduction(op_type: str, reduce: Callable[..., Any]) -> None:
    @rule(op_type)
    def translate(node: Source, x: Variable, axes: Variable) -> Any:
        return reduce(x, constant_list(axes), node.get("keep_dims", False))


_reduction("Sum", ops.sum)
_reduction("Prod", ops.prod)
_reduction("Max", ops.max)
_reduction("Min", ops.min)
_reduction("All", ops.all)
_reduction("Any", ops.any)
_reduction("Mean", _mean)
_reduction("EuclideanNorm", _euclidean_norm)


def _numeric(x: Variable) -> Any:
    return ops.cast(x, "uint8") if x.dtype.kind == "b" else x


@rule("ArgMax")
def _arg_max(node: Source, x: Variable, axis: Variable) -> Any:
    return as_dtype(ops.argmax(_numeric(x), constant_scalar(axis)), node.dtype("output_type", "int64"))


@rule("ArgMin")
def _arg_min(node: Source, x: Variable, axis: Variable) -> Any:
    return as_dtype(ops.argmin(_numeric(x), constant_scalar(axis)), node.dtype("output_type", "int64"))


def _running_logsumexp(x: Variable, axis: int, *, exclusive: bool, reverse: bool) -> Any:
    rows = ops.moveaxis(x, axis, 0)

    def advance(total: Variable, row: Variable) -> Any:
        new = ops.logsumexp(ops.stack([total, row]), 0)
        return new, total if exclusive else new

    start = ops.full(ops.shape(rows)[1:], np.array(-np.inf, x.dtype))
    return ops.moveaxis(ops.scan(advance, start, rows, reverse=reverse)[1], 0, axis)


def _running(op_type: str, accumulate: Callable[..., Any]) -> None:
    @rule(op_type)
    def translate(node: Source, x: Variable, axis: Variable) -> Any:
        options = {name: node.get(name, False) for name in ("exclusive", "reverse")}
        return accumulate(x, constant_scalar(axis), **options)


_running("Cumsum", ops.cumsum)
_running("Cumprod", ops.cumprod)
_running("CumulativeLogsumexp", _running_logsumexp)


@rule("TopK", "TopKV2")
def _top_k(node: Source, x: Variable, k: Variable | None = None) -> Any:
    node.ignore("sorted")  # without it any order will do
    values, places = ops.top_k(x, node.require("k") if k is None else k)
    return values, as_dtype(places, node.dtype("index_type", "int32"))


@rule("ApproxTopK")
def _approx_top_k(node: Source, x: Variable) -> Any:
    node.ignore("recall_target", "reduction_input_size_override")
    if not node.get("aggregate_to_topk", True):
        raise NotImplementedError("ApproxTopK is supported only with aggregate_to_topk")
    values, places = ops.top_k(x, node.require("k"), node.get("reduction_dimension", -1), node.get("is_max_k", True))
    return values, ops.cast(places, "int32")


@rule("InTopK", "InTopKV2")
def _in_top_k(node: Source, scores: Variable, targets: Variable, k: Variable | None = None) -> Any:
    return ops.in_top_k(scores, targets, node.require("k") if k is None else k)


@rule("NthElement")
def _nth_element(node: Source, x: Variable, n: Variable) -> Any:
    return ops.nth_element(x, n, -1, node.get("reverse", False))


@rule("LowerBound", "UpperBound")
def _bound(node: Source, ordered: Variable, values: Variable) -> Any:
    places = ops.searchsorted(ordered, values, "left" if node.op_type == "LowerBound" else "right")
    return as_dtype(places, node.dtype("out_type", "int32"))


@rule("Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2")
def _unique(node: Source, x: Variable, axis: Variable | None = None) -> Any:
    values, _, *numbers = ops.unique(x, (constant_list(axis) or [None])[0], sorted=False)
    wanted = numbers if "Counts" in node.op_type else numbers[:1]
    return values, *(as_dtype(item, node.dtype("out_idx", "int32")) for item in wanted)


@rule("ListDiff")
def _list_diff(node: Source, x: Variable, y: Variable) -> Any:
    values, places = ops.setdiff(x, y)
    return values, as_dtype(places, node.dtype("out_idx", "int32"))


def _weights_or_ones(weights: Variable, x: Variable) -> Any:
    """No weights are given as an empty tensor."""
    if 0 in (weights.shape or ()):
        return ops.ones_like(x, weights.dtype)
    missing = ops.where(ops.equal(ops.size(weights), 0), ops.size(x), 0)
    return ops.reshape(ops.pad(ops.reshape(weights, -1), (0, missing), value=1), ops.shape(x))


@rule("Bincount")
def _bincount(node: Source, x: Variable, size: Variable, weights: Variable) -> Any:
    return ops.bincount(x, _weights_or_ones(weights, x), size)


@rule("DenseBincount")
def _dense_bincount(node: Source, x: Variable, size: Variable, weights: Variable) -> Any:
    """Each row of a matrix is counted apart."""
    require_ranks(x)
    is_binary, size = node.get("binary_output", False), int64(as_scalar(size))
    x = ops.check(x, x >= 0, "expected numbers from 0 up")
    batch = ops.shape(x)[:-1]
    rows = ops.prod(batch)
    bins = ops.minimum(int64(x), size) + ops.reshape(ops.iota(rows), [batch, 1]) * (size + 1)
    counts = ops.bincount(bins, None if is_binary else _weights_or_ones(weights, bins), rows * (size + 1))
    counts = ops.reshape(counts, [batch, size + 1])[..., :-1]
    return ops.cast(counts > 0, weights.dtype) if is_binary else counts


@rule("HistogramFixedWidth")
def _histogram(node: Source, x: Variable, limits: Variable, bins: Variable) -> Any:
    return as_dtype(ops.histogram(x, limits[0], limits[1], bins), node.dtype("dtype", "int32"))


plain_rules(Where=ops.argwhere, InvertPermutation=ops.invert_permutation)
