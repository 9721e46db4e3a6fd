"""TensorArrays as lists. TensorFlow orders their ops by a dummy `flow` tensor, and ours is the list itself."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Variable, type_of
from unfreeze.formats.importing.effects import Value
from unfreeze.formats.importing.nodes import Rule
from unfreeze.formats.tensorflow.rules.lists import concatenated, item_at, stacked
from unfreeze.formats.tensorflow.tensors import Shape
from unfreeze.formats.tensorflow.translation import Step, stateful


@dataclass(frozen=True, eq=False)
class _Handle:
    empty: Variable
    element_shape: Shape
    grows: bool


def _versions(name: str) -> Callable[[Rule], Rule]:
    return stateful(*(f"TensorArray{name}{version}" for version in ("", "V2", "V3")))


@_versions("")
def _create(step: Step, size: Value) -> Any:
    step.ignore("clear_after_read", "identical_element_shapes", "tensor_array_name")
    empty = ops.empty_list(np.zeros((), step.dtype("dtype")), step.effects.dereference(size))
    handle = _Handle(empty, step.get("element_shape"), step.get("dynamic_size", False))
    return (handle, empty) if step.op_type.endswith("V3") else [handle]


def _array_op(name: str) -> Callable[[Rule], Rule]:
    """Registers `rule(step, handle, items, *tensors)` for an op that takes `(handle, *tensors, flow)`."""

    def register(rule: Rule) -> Rule:
        def with_items(step: Step, handle: Value, first: Value, *others: Value) -> Any:
            if not isinstance(handle, _Handle):
                raise ValueError("expected the handle of a TensorArray as the first input")
            *tensors, flow = map(step.effects.dereference, (first, *others))
            # Before V3, the first flow is a constant.
            return rule(step, handle, flow if type_of(flow).containers else handle.empty, *tensors)

        _versions(name)(with_items)
        return rule

    return register


def _inside(handle: _Handle, items: Variable, indices: Variable) -> Any:
    """Our lists count negative indices from the end and always grow, where TensorFlow reports an error."""
    valid = indices >= 0
    if not handle.grows:
        valid &= ops.cast(indices, "int64") < ops.list_length(items)
    return ops.check(indices, valid, "expected an index inside the TensorArray")


@_array_op("Write")
def _write(step: Step, handle: _Handle, items: Variable, index: Variable, value: Variable) -> Any:
    return ops.list_set(items, _inside(handle, items, index), value)


@_array_op("Read")
def _read(step: Step, handle: _Handle, items: Variable, index: Variable) -> Any:
    return item_at(items, index, handle.element_shape)


@_array_op("Size")
def _size(step: Step, handle: _Handle, items: Variable) -> Any:
    return ops.cast(ops.list_length(items), "int32")


@_array_op("Gather")
def _gather(step: Step, handle: _Handle, items: Variable, indices: Variable) -> Any:
    return stacked(items, indices, handle.element_shape, step.get("element_shape"))


@_array_op("Pack")
def _pack(step: Step, handle: _Handle, items: Variable) -> Any:
    return stacked(items, None, handle.element_shape, step.get("element_shape"))


@_array_op("Scatter")
def _scatter(step: Step, handle: _Handle, items: Variable, indices: Variable, value: Variable) -> Any:
    return ops.list_put(items, _inside(handle, items, indices), ops.list_unstack(value))


@_array_op("Unpack")
def _unpack(step: Step, handle: _Handle, items: Variable, value: Variable) -> Any:
    return ops.list_put(items, ops.iota(ops.size(value, 0)), ops.list_unstack(value))


@_array_op("Concat")
def _concat(step: Step, handle: _Handle, items: Variable) -> Any:
    step.ignore("element_shape_except0")
    return concatenated(items)


@_array_op("Split")
def _split(step: Step, handle: _Handle, items: Variable, value: Variable, lengths: Variable) -> Any:
    return ops.list_put(items, ops.iota(ops.size(lengths)), ops.list_split(value, lengths))


@_versions("Close")
def _close(step: Step, handle: Value) -> Any:
    return ()
