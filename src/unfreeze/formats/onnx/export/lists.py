"""Lists as sequences, and optionals. An empty slot is a tensor without elements, and reads as zeros."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.boxes import Box
from unfreeze.core.dtypes import DType
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, type_of
from unfreeze.formats.importing.conversions import as_scalar, int64
from unfreeze.formats.onnx import tensors
from unfreeze.formats.onnx.export.runtime_dtypes import element_code
from unfreeze.formats.onnx.export.target import (
    LITERAL_RULES,
    LOOP_HEAD,
    InexpressibleError,
    Target,
    known,
    rule,
    stored_type,
    vector,
)


def _loose(dtype: DType, *containers: Any) -> TensorType:
    return TensorType(dtype, None, containers=containers)


def _empty(target: Target, dtype: DType) -> Variable:
    return target.emit(
        "SequenceEmpty", type=_loose(dtype, "list"), dtype=element_code(stored_type(_loose(dtype)).dtype)
    )


def _at(target: Target, items: Variable, index: Any) -> Variable:
    return target.emit("SequenceAt", items, index, type=_loose(items.dtype))


def _inserted(target: Target, items: Variable, item: Any, position: Any = None) -> Variable:
    return target.emit("SequenceInsert", items, item, position, type=_loose(items.dtype, "list"))


def _scalar(index: Variable) -> Any:
    return int64(as_scalar(index))


def _flat(indices: Variable) -> Any:
    return int64(ops.reshape(indices, [ops.size(indices)]))


def _is_blank(item: Variable) -> Any:
    return ops.equal(ops.size(item), 0)


def _built(target: Target, dtype: DType, count: Any, item: Callable[[Variable], Any]) -> Variable:
    return target.repeat(count, lambda turn, items: [_inserted(target, items, item(turn))], _empty(target, dtype))[0]


def _lengthened(target: Target, items: Variable, more: Any) -> Variable:
    blank = np.zeros(0, items.dtype)
    return target.repeat(ops.maximum(more, 0), lambda _, items: [_inserted(target, items, blank)], items)[0]


def _or_zeros(target: Target, item: Variable, like: Variable | None) -> Variable:
    if like is None:
        return item
    return target.branch(_is_blank(item), lambda: ops.zeros_like(like), lambda: item, _loose(item.dtype))


def _require_tensors(target: Target, *values: Variable) -> None:
    if any(len(type.containers) > 1 for type in (*target.results, *(type_of(value) for value in values))):
        raise InexpressibleError("needs a list of lists")


@rule("list", table=LITERAL_RULES)
def _list_literal(target: Target, box: Box) -> Any:
    if len(box.containers) > 1:
        raise InexpressibleError("needs a list of lists")
    items = [np.zeros(0, box.dtype) if item is None else item for item in box.items]
    return target.emit("SequenceConstruct", *items, type=TensorType.of(box)) if items else _empty(target, box.dtype)


@rule("optional", table=LITERAL_RULES)
def _optional_literal(target: Target, box: Box) -> Any:
    if box.items and box.items[0] is not None:
        return target.emit("Optional", target.literal(box.items[0]), type=TensorType.of(box))
    return _nothing(target, TensorType.of(box))


def _nothing(target: Target, type: TensorType) -> Variable:
    held = tensors.type_proto(_loose(type.dtype, *type.containers[1:]))
    return target.emit_many("Optional", [], [type], type=held)[0]


@rule("empty_list")
def _empty_list(target: Target, like: Variable, length: Variable) -> Any:
    _require_tensors(target)
    items = _empty(target, like.dtype)
    return items if known(length) == 0 else _lengthened(target, items, _scalar(length))


@rule("make_list")
def _make_list(target: Target, items: Sequence[Variable]) -> Any:
    return target.emit("SequenceConstruct", *items)


@rule("list_length")
def _list_length(target: Target, items: Variable) -> Any:
    return target.emit("SequenceLength", items)


@rule("list_get")
def _list_get(target: Target, items: Variable, index: Variable, like: Variable | None) -> Any:
    return _or_zeros(target, _at(target, items, _scalar(index)), like)


@rule("sole_item")
def _sole_item(target: Target, items: Variable, like: Variable | None) -> Any:
    first = target.guarded(target.variable(np.int64(0)), ops.equal(ops.list_length(items), 1))
    return _or_zeros(target, _at(target, items, first), like)


@rule("list_take")
def _list_take(target: Target, items: Variable, indices: Variable) -> Any:
    indices = _flat(indices)
    return _built(target, items.dtype, ops.size(indices), lambda turn: _at(target, items, ops.take(indices, turn)))


def _updated(target: Target, items: Variable, index: Any, item: Variable, add: bool) -> Variable:
    items = _lengthened(target, items, index + 1 - ops.list_length(items))
    if add:
        old, new, type = _at(target, items, index), target.retyped(item, _loose(item.dtype)), _loose(item.dtype)
        item = target.branch(
            _is_blank(old),
            lambda: new,
            lambda: target.branch(_is_blank(new), lambda: old, lambda: old + new, type),
            type,
        )
    # Inserting first, because ONNX Runtime refuses position 0 of an empty sequence.
    return target.emit(
        "SequenceErase", _inserted(target, items, item, index), index + 1, type=_loose(item.dtype, "list")
    )


def _from_front(items: Variable, index: Any) -> Any:
    place = ops.where(index < 0, index + ops.list_length(items), index)
    return ops.where(place < 0, index, place)  # which is out of range still


@rule("list_set")
def _list_set(target: Target, items: Variable, index: Variable, item: Variable) -> Any:
    return _updated(target, items, _from_front(items, _scalar(index)), item, add=False)


@rule("list_put")
def _list_put(target: Target, items: Variable, indices: Variable, new: Variable, add: bool) -> Any:
    places = _from_front(items, _flat(indices))

    def put(turn: Variable, items: Variable) -> Any:
        return [_updated(target, items, ops.take(places, turn), _at(target, new, turn), add)]

    return target.repeat(ops.size(places), put, items)


@rule("list_insert")
def _list_insert(target: Target, items: Variable, item: Variable, position: Variable | None) -> Any:
    return _inserted(target, items, item, None if position is None else _scalar(position))


@rule("list_erase")
def _list_erase(target: Target, items: Variable, position: Variable) -> Any:
    return target.emit("SequenceErase", items, _scalar(position))


@rule("list_fill")
def _list_fill(target: Target, items: Variable, like: Variable) -> Any:
    def item(turn: Variable) -> Any:
        return _or_zeros(target, _at(target, items, turn), _at(target, like, turn))

    return _built(target, items.dtype, ops.list_length(items), item)


@rule("list_stack")
def _list_stack(target: Target, items: Variable, like: Variable | None) -> Any:
    type, length = target.results[0], ops.list_length(items)
    if like is None:
        return target.emit("ConcatFromSequence", items, axis=0, new_axis=1)

    def stacked() -> Any:
        filled = _built(target, items.dtype, length, lambda turn: _or_zeros(target, _at(target, items, turn), like))
        return target.emit("ConcatFromSequence", filled, type=type, axis=0, new_axis=1)

    return target.branch(length > 0, stacked, lambda: ops.slice(ops.expand_dims(like, 0), [0], [0]), type)


@rule("list_unstack")
def _list_unstack(target: Target, x: Variable) -> Any:
    return target.emit("SplitToSequence", x, axis=0, keepdims=0) if x.dtype in _SPLITTABLE else _rows(target, x)


_SPLITTABLE = (dtypes.FLOAT32, dtypes.FLOAT64, dtypes.INT32, dtypes.INT64)


def _rows(target: Target, x: Variable) -> Variable:
    return _built(target, x.dtype, ops.size(x, 0), lambda turn: ops.take(x, turn))


@rule("list_sizes")
def _list_sizes(target: Target, items: Variable, axis: int) -> Any:
    body, _ = target.subgraph(lambda turn, goes_on: [goes_on, ops.size(_at(target, items, turn), axis)], LOOP_HEAD)
    return target.emit("Loop", ops.list_length(items), np.True_, body=body)


@rule("list_concatenate")
def _list_concatenate(target: Target, items: Variable, axis: int) -> Any:
    return target.emit("ConcatFromSequence", items, axis=axis)


@rule("list_split")
def _list_split(target: Target, x: Variable, lengths: Variable, axis: int) -> Any:
    lengths = vector(lengths)
    if x.dtype in _SPLITTABLE:
        return target.emit("SplitToSequence", x, lengths, axis=axis)
    stops = ops.cumsum(lengths)
    starts = stops - lengths
    return _built(target, x.dtype, ops.size(lengths), lambda turn: ops.slice(x, [starts[turn]], [stops[turn]], [axis]))


@rule("make_optional")
def _make_optional(target: Target, item: Variable) -> Any:
    return target.emit("Optional", item)


@rule("optional_has_value")
def _optional_has_value(target: Target, optional: Variable) -> Any:
    return target.emit("OptionalHasElement", optional)


@rule("optional_value")
def _optional_value(target: Target, optional: Variable) -> Any:
    return target.emit("OptionalGetElement", optional)


@rule("relabel")
def _relabel(target: Target, x: Variable, container: str) -> Any:
    type = target.results[0]
    if type_of(x).containers[0] == container:
        return x
    _require_tensors(target, x)
    target.require(16)
    if container == "list":
        held, empty = (lambda: ops.make_list([ops.optional_value(x)])), (lambda: _empty(target, x.dtype))
        return target.branch(ops.optional_has_value(x), held, empty, type)
    return target.branch(
        ops.list_length(x) > 0,
        lambda: ops.make_optional(_at(target, x, np.int64(0))),
        lambda: _nothing(target, type),
        type,
    )
