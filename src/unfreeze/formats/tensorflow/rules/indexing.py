"""Gathers, scatters, segments, and sparse tensors that meet dense ones."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.constants import constant_scalar
from unfreeze.formats.importing.conversions import as_dtype, as_scalar, choice, int64
from unfreeze.formats.tensorflow.idioms import adjoint, conjugate, plain_rules
from unfreeze.formats.tensorflow.source import Source, rule


@rule("Gather", "GatherV2")
def _gather(node: Source, x: Variable, indices: Variable, axis: Variable | None = None) -> Any:
    node.ignore("validate_indices")
    along = 0 if axis is None else constant_scalar(axis)
    if batch_dims := node.get("batch_dims", 0):
        return ops.gather(x, indices, along or None, batch_dims)
    return ops.take(x, indices, along)


def _kept_tuples(node: Source, x: Variable, indices: Variable) -> Any:
    """Which index tuples count, or None if one out of range is an error."""
    if not choice(node, "bad_indices_policy", {"": False, "DEFAULT": False, "ERROR": False, "IGNORE": True}, ""):
        return None
    return ops.all((indices >= 0) & (int64(indices) < ops.shape(x)[: ops.size(indices, -1)]), -1)


@rule("GatherNd")
def _gather_nd(node: Source, x: Variable, indices: Variable) -> Any:
    if (kept := _kept_tuples(node, x, indices)) is None:
        return ops.gather_nd(x, indices)
    slices = ops.gather_nd(x, ops.where(kept[..., None], indices, 0))
    return ops.where(ops.expand_dims(kept, range(rank(kept), rank(slices))), slices, ops.zeros_like(slices))


def scatter_tuples(node: Source, x: Variable, indices: Variable, updates: Variable, mode: str) -> Any:
    if indices.shape is not None and len(indices.shape) == 1:  # a vector lists rows
        indices = indices[:, None]
    if (kept := _kept_tuples(node, x, indices)) is not None:
        indices, updates = ops.boolean_mask(indices, kept), ops.boolean_mask(updates, kept)
    if x.dtype.kind == "b" and mode == "add":
        mode = "max"
    return borrowed.updated(ops.scatter_nd, x, indices, updates, mode)


def _scatter(suffix: str, mode: str, by_tuples: bool = True) -> None:
    rule(f"Scatter{suffix}")(lambda node, x, rows, updates: borrowed.updated(ops.scatter, x, rows, updates, mode))
    if by_tuples:
        rule(f"TensorScatter{suffix}", f"ScatterNd{suffix}")(
            lambda node, x, indices, updates: scatter_tuples(node, x, indices, updates, mode)
        )


_scatter("Update", "set")
_scatter("Add", "add")
_scatter("Sub", "subtract")
_scatter("Max", "max")
_scatter("Min", "min")
_scatter("Mul", "multiply", by_tuples=False)
_scatter("Div", "divide", by_tuples=False)


@rule("ScatterNdNonAliasingAdd")
def _scatter_nd_add(node: Source, x: Variable, indices: Variable, updates: Variable) -> Any:
    return scatter_tuples(node, x, indices, updates, "add")


@rule("ScatterNd")
def _scatter_nd(node: Source, indices: Variable, updates: Variable, shape: Variable) -> Any:
    return scatter_tuples(node, ops.zeros(shape, updates.dtype), indices, updates, "add")


plain_rules(
    InplaceUpdate=ops.scatter,
    InplaceAdd=ops.scatter_add,
    InplaceSub=lambda x, rows, updates: ops.scatter_add(x, rows, -updates),
)


@rule("DynamicPartition")
def _dynamic_partition(node: Source, x: Variable, ids: Variable) -> Any:
    return ops.dynamic_partition(x, ids, node.require("num_partitions"))


@rule("DynamicStitch", "ParallelDynamicStitch")
def _dynamic_stitch(node: Source, *inputs: Variable) -> Any:
    return ops.dynamic_stitch(inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :])


def _segments(suffix: str, mode: borrowed.SegmentMode) -> None:
    def ordered(node: Source, x: Variable, ids: Variable) -> Any:
        return ops.segment_reduce(x, ids, None, int(mode == "prod"), mode)

    def unordered(node: Source, x: Variable, ids: Variable, count: Variable) -> Any:
        return borrowed.unsorted_segments(x, ids, as_scalar(count), mode)

    def of_rows(node: Source, x: Variable, rows: Variable, ids: Variable, count: Variable | None = None) -> Any:
        node.ignore("sparse_gradient")
        return ops.segment_reduce(ops.take(x, rows), ids, count, None, mode)

    if mode != "sqrt_n":
        rule(f"Segment{suffix}")(ordered)
    if mode not in ("sqrt_n", "mean"):
        rule(f"UnsortedSegment{suffix}", f"Segment{suffix}V2")(unordered)
    if mode in ("sum", "mean", "sqrt_n"):
        rule(f"SparseSegment{suffix}", f"SparseSegment{suffix}WithNumSegments")(of_rows)


_segments("Sum", "sum")
_segments("Mean", "mean")
_segments("SqrtN", "sqrt_n")
_segments("Prod", "prod")
_segments("Max", "max")
_segments("Min", "min")


@rule("SparseToDense")
def _sparse_to_dense(node: Source, indices: Variable, shape: Variable, values: Variable, default: Variable) -> Any:
    node.ignore("validate_indices")
    return ops.scatter_nd(ops.full(shape, default), ops.reshape(indices, [-1, ops.size(shape)]), values)


@rule("SparseTensorDenseAdd")
def _sparse_dense_add(node: Source, indices: Variable, values: Variable, shape: Variable, dense: Variable) -> Any:
    return ops.scatter_nd(dense, indices, values, "add")


@rule("SparseTensorDenseMatMul")
def _sparse_dense_matmul(node: Source, indices: Variable, values: Variable, shape: Variable, dense: Variable) -> Any:
    outer = int(node.get("adjoint_a", False))
    rows = ops.take(adjoint(dense, node.get("adjoint_b", False)), indices[:, 1 - outer])
    return ops.segment_reduce(rows * (conjugate(values) if outer else values)[:, None], indices[:, outer], shape[outer])


@rule("SparseReshape")
def _sparse_reshape(node: Source, indices: Variable, shape: Variable, wanted: Variable) -> Any:
    wanted = as_dtype(ops.shape(ops.reshape(ops.zeros(shape, "bool"), wanted)), shape.dtype)
    old, new = (ops.cumprod(item, exclusive=True, reverse=True) for item in (shape, wanted))
    return ops.sum(indices * old, 1, True) // new % wanted, wanted
