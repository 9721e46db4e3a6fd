"""Sequences and optionals."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.boxes import Box
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, rank, type_of
from unfreeze.formats.importing.conversions import as_dtype, as_scalar
from unfreeze.formats.onnx import tensors
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.ops.control.lists import relabel


def empty_list_of(node: Source, item: TensorType) -> Any:
    like: Any = Box(item.dtype, item.containers, ()) if item.containers else np.empty((0,), item.dtype)
    return ops.empty_list(node.scope.trace.literal(like))


def is_optional(x: Variable) -> bool:
    return type_of(x).containers[:1] == ("optional",)


@rule("SequenceEmpty")
def _sequence_empty(node: Source) -> Any:
    return empty_list_of(node, TensorType(tensors.dtype_of(node.get("dtype", onnx.TensorProto.FLOAT)), None))


@rule("SequenceConstruct")
def _sequence_construct(node: Source, first: Variable, *others: Variable) -> Any:
    return ops.make_list([first, *others])


@rule("SequenceLength")
def _sequence_length(node: Source, items: Variable) -> Any:
    return ops.list_length(items)


@rule("SequenceAt")
def _sequence_at(node: Source, items: Variable, position: Variable) -> Any:
    return ops.list_get(items, as_scalar(position))


@rule("SequenceInsert")
def _sequence_insert(node: Source, items: Variable, item: Variable, position: Variable | None = None) -> Any:
    return ops.list_insert(items, item, position)


@rule("SequenceErase")
def _sequence_erase(node: Source, items: Variable, position: Variable | None = None) -> Any:
    return ops.list_erase(items, -1 if position is None else position)


@rule("ConcatFromSequence")
def _concat_from_sequence(node: Source, items: Variable) -> Any:
    axis = node.require("axis")
    if not node.get("new_axis", 0):
        return ops.list_concatenate(items, axis)
    return ops.moveaxis(ops.list_stack(items), 0, axis) if axis else ops.list_stack(items)


@rule("SplitToSequence")
def _split_to_sequence(node: Source, x: Variable, split: Variable | None = None) -> Any:
    axis, keepdims = node.get("axis", 0), node.get("keepdims", 1)
    if split is None and not keepdims:
        return ops.list_unstack(ops.moveaxis(x, axis, 0) if axis else x)
    lengths = node.literal(1, dtypes.INT64) if split is None else as_dtype(split, dtypes.INT64)
    if rank(lengths) == 0:
        total, step = ops.size(x, axis), ops.check(lengths, lengths > 0, "expected a positive length for the parts")
        lengths = ops.minimum(step, total - ops.iota((total + step - 1) // step) * step)
    return ops.list_split(x, lengths, axis)


@rule("Optional")
def _optional(node: Source, item: Variable | None = None) -> Any:
    if item is not None:
        node.ignore("type")
        return ops.make_optional(item)
    return relabel(empty_list_of(node, tensors.type_of(node.require("type"))), "optional")


@rule("OptionalHasElement")
def _optional_has_element(node: Source, x: Variable | None = None) -> Any:
    return ops.optional_has_value(x) if x is not None and is_optional(x) else node.literal(x is not None)


@rule("OptionalGetElement")
def _optional_get_element(node: Source, x: Variable) -> Any:
    return ops.optional_value(x) if is_optional(x) else x
