"""Gathers, scatters, and ops that pick elements by their values."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.types import normalize_axis
from unfreeze.core.variable import Variable, rank, sizes_of
from unfreeze.formats.importing.conversions import as_dtype, choice
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._operands import count
from unfreeze.ops._precision import widened
from unfreeze.ops.indexing.indexing import check_indices
from unfreeze.ops.shapes.coordinates import along, coordinates

_REDUCTIONS = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min", "mean": "mean"}


@rule("Gather")
def _gather(node: Source, x: Variable, indices: Variable) -> Any:
    return ops.take(x, indices, node.get("axis", 0))


@rule("GatherElements")
def _gather_elements(node: Source, x: Variable, indices: Variable) -> Any:
    axis = normalize_axis(node.get("axis", 0), rank(x))
    if rank(indices) != rank(x):
        raise ValueError(f"expected indices of rank {rank(x)}, got shape {indices.shape}")
    # Indices that are shorter along another axis read the front of it, and do not broadcast.
    others = [other for other in range(rank(x)) if other != axis and sizes_of(x)[other] != sizes_of(indices)[other]]
    if others:
        x = ops.slice(x, [0] * len(others), [ops.size(indices, other) for other in others], others)
    return ops.take_along_axis(x, indices, axis)


@rule("GatherND")
def _gather_nd(node: Source, x: Variable, indices: Variable) -> Any:
    return ops.gather_nd(x, indices, node.get("batch_dims", 0))


def _scattered(node: Source, scatter: Callable[..., Any], x: Variable, indices: Variable, updates: Variable) -> Any:
    if (mode := choice(node, "reduction", _REDUCTIONS, "none")) != "mean":
        return scatter(x, indices, updates, mode=mode)
    is_float = dtypes.is_float(x.dtype)
    wide = widened(x) if is_float else as_dtype(x, "uint64" if x.dtype == "uint64" else "int64")
    total = scatter(wide, indices, as_dtype(updates, wide.dtype), mode="add")
    terms = scatter(ops.ones_like(wide), indices, ops.ones_like(updates, wide.dtype), mode="add")
    return as_dtype(total / terms if is_float else total // terms, x.dtype)


@rule("Scatter", "ScatterElements")
def _scatter_elements(node: Source, x: Variable, indices: Variable, updates: Variable) -> Any:
    return _scattered(node, partial(ops.scatter_along_axis, axis=node.get("axis", 0)), x, indices, updates)


@rule("ScatterND")
def _scatter_nd(node: Source, x: Variable, indices: Variable, updates: Variable) -> Any:
    return _scattered(node, ops.scatter_nd, x, indices, updates)


@rule("TensorScatter")
def _tensor_scatter(node: Source, cache: Variable, update: Variable, starts: Variable | None = None) -> Any:
    if (axis := normalize_axis(node.get("axis", -2), rank(cache))) == 0:
        raise ValueError("expected an axis other than the batch's")
    capacity, length, places = ops.size(cache, axis), ops.size(update, axis), coordinates(cache, axis)
    starts = node.literal([0], dtypes.INT64) if starts is None else starts
    if choice(node, "mode", {"linear": False, "circular": True}, "linear"):
        offsets = (places - along(starts, 0, rank(cache))) % capacity
    else:
        offsets = places - along(check_indices(starts, ops.iota(capacity - length + 1)), 0, rank(cache))
    sources = ops.where((offsets >= 0) & (offsets < length), capacity + offsets, places)
    return ops.take_along_axis(ops.concatenate([cache, update], axis), sources, axis)


@rule("TopK")
def _top_k(node: Source, x: Variable, k: Variable | None = None) -> Any:
    node.ignore("sorted")  # any order will do where it is 0
    wanted = node.require("k") if k is None else count(k)
    return ops.top_k(x, wanted, node.get("axis", -1), bool(node.get("largest", 1)))


@rule("Unique")
def _unique(node: Source, x: Variable) -> Any:
    return ops.unique(x, node.get("axis"), bool(node.get("sorted", 1)))


@rule("NonZero")
def _nonzero(node: Source, x: Variable) -> Any:
    return ops.transpose(ops.argwhere(x), (1, 0))


@rule("Compress")
def _compress(node: Source, x: Variable, condition: Variable) -> Any:
    return ops.compress(condition, x, node.get("axis"))
