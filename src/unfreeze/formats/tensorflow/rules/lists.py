"""TensorList and Optional ops, which TensorFlow 2 writes for loops."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Variable, producer, trace_of, type_of
from unfreeze.formats.importing.constants import constant_scalar
from unfreeze.formats.tensorflow.source import Source, rule
from unfreeze.formats.tensorflow.tensors import Shape
from unfreeze.ops.control.lists import list_sizes
from unfreeze.ops.shapes.creation import zero_of


def template(items: Variable, *declared: Shape) -> Any:
    """Zeros shaped like the items if a declared shape, or what was written to the list, tells every size.

    TensorFlow reads a slot that was never written as such zeros.
    """
    shapes = [shape for shape in (*declared, items.shape) if shape is not None]
    if not shapes or len(set(map(len, shapes))) > 1:
        return None
    known = [{size for size in sizes if isinstance(size, int)} for sizes in zip(*shapes, strict=True)]
    if any(len(sizes) != 1 for sizes in known):
        return None
    return ops.broadcast_to(trace_of(items).literal(zero_of(items.dtype)), [sizes.pop() for sizes in known])


def _made_by(variable: Variable, op: str) -> list[Variable]:
    """The inputs of the node that computes `variable`, if that is an `op`."""
    while (node := producer(variable)) is not None and node.op.name in ("identity", "check"):
        variable = node.inputs[0]
    return node.inputs if node is not None and node.op.name == op else []


def _counts_from_zero(indices: Variable) -> bool:
    bounds = _made_by(indices, "arange")
    if not bounds or any(bound.kind != "constant" for bound in bounds[::2]):
        return False
    return [constant_scalar(bound) for bound in bounds[::2]] == [0, 1]


def item_at(items: Variable, index: Any, declared: Shape) -> Any:
    """A list that is just the rows of a tensor is read from that tensor, which keeps it out of compiled loop bodies."""
    rows = items
    if (put := _made_by(items, "list_put")) and _made_by(put[0], "empty_list") and _counts_from_zero(put[1]):
        rows = put[2]
    if source := _made_by(rows, "list_unstack"):
        return ops.take(source[0], index, 0)
    like, shape = template(items, declared), declared if items.shape is None else items.shape
    if like is None and shape is not None:  # the gradient of a loop sees lists without their rank, which this restores
        item = ops.list_take(items, index)
        sizes = [
            np.int64(size) if isinstance(size, int) else list_sizes(item, axis)[0] for axis, size in enumerate(shape)
        ]
        like = ops.broadcast_to(zero_of(items.dtype), ops.stack(sizes))
    return ops.list_get(items, index, like)


def stacked(items: Variable, indices: Variable | None, *declared: Shape) -> Any:
    like = template(items, *declared)
    chosen = items if indices is None else ops.list_take(items, indices)
    return ops.list_stack(chosen, ops.list_get(chosen, 0) if like is None else like)


def concatenated(items: Variable) -> Any:
    return ops.list_concatenate(items), list_sizes(items)


def _shape(element_shape: Variable) -> Shape:
    """The scalar -1 stands for an unknown rank."""
    contents = type_of(element_shape).contents
    if contents is None or element_shape.shape == ():
        return None
    return tuple(size if isinstance(size, int) and size >= 0 else None for size in contents)


def _slots(node: Source, count: Any) -> Any:
    return ops.empty_list(node.literal(zero_of(node.dtype("element_dtype"))), count)


def _length(items: Variable) -> Any:
    return ops.cast(ops.list_length(items), "int32")


@rule("EmptyTensorList")
def _empty(node: Source, element_shape: Variable, limit: Variable) -> Any:
    return _slots(node, 0)


@rule("TensorListReserve")
def _reserve(node: Source, element_shape: Variable, count: Variable) -> Any:
    return _slots(node, count)


@rule("TensorListFromTensor")
def _from_tensor(node: Source, x: Variable, element_shape: Variable) -> Any:
    return ops.list_unstack(x)


@rule("TensorListLength")
def _list_length(node: Source, items: Variable) -> Any:
    return _length(items)


@rule("TensorListElementShape")
def _element_shape(node: Source, items: Variable) -> Any:
    sizes = -1 if items.shape is None else [size if isinstance(size, int) else -1 for size in items.shape]
    return np.array(sizes, node.dtype("shape_type"))


@rule("TensorListGetItem")
def _get(node: Source, items: Variable, index: Variable, element_shape: Variable) -> Any:
    return item_at(items, index, _shape(element_shape))


@rule("TensorListSetItem")
def _set(node: Source, items: Variable, index: Variable, item: Variable) -> Any:
    valid = index >= 0
    if not node.get("resize_if_index_out_of_bounds", False):
        valid &= index < _length(items)
    return ops.list_set(items, ops.check(index, valid, "expected an index inside the list"), item)


@rule("TensorListPushBack")
def _push(node: Source, items: Variable, item: Variable) -> Any:
    return ops.list_insert(items, item)


@rule("TensorListPopBack")
def _pop(node: Source, items: Variable, element_shape: Variable) -> Any:
    return ops.list_erase(items), item_at(items, -1, _shape(element_shape))


@rule("TensorListStack")
def _stack(node: Source, items: Variable, element_shape: Variable) -> Any:
    result, count = stacked(items, None, _shape(element_shape)), node.get("num_elements", -1)
    if count < 0 or result.shape is None:
        return result
    return ops.reshape(result, ops.concatenate([np.array([count]), ops.shape(result)[1:]]))


@rule("TensorListGather")
def _gather(node: Source, items: Variable, indices: Variable, element_shape: Variable) -> Any:
    return stacked(items, indices, _shape(element_shape))


@rule("TensorListScatter", "TensorListScatterV2")
def _scatter(
    node: Source, x: Variable, indices: Variable, element_shape: Variable, count: Variable | None = None
) -> Any:
    return ops.list_put(_slots(node, 0 if count is None else ops.maximum(count, 0)), indices, ops.list_unstack(x))


@rule("TensorListScatterIntoExistingList")
def _scatter_into(node: Source, items: Variable, x: Variable, indices: Variable) -> Any:
    return ops.list_put(items, indices, ops.list_unstack(x))


@rule("TensorListConcat", "TensorListConcatV2")
def _concat(node: Source, items: Variable, *shapes: Variable) -> Any:
    node.ignore("element_shape")
    return concatenated(items)


@rule("TensorListSplit")
def _split(node: Source, x: Variable, element_shape: Variable, lengths: Variable) -> Any:
    return ops.list_split(x, lengths)


@rule("TensorListConcatLists")
def _concat_lists(node: Source, first: Variable, second: Variable) -> Any:
    return ops.list_put(first, ops.list_length(first) + ops.iota(ops.list_length(second)), second)


@rule("OptionalFromValue")
def _optional(node: Source, value: Variable) -> Any:
    return ops.make_optional(value)


@rule("OptionalHasValue")
def _has_value(node: Source, optional: Variable) -> Any:
    return ops.optional_has_value(optional)


@rule("OptionalGetValue")
def _optional_value(node: Source, optional: Variable) -> Any:
    node.ignore("output_shapes")
    return ops.optional_value(optional)


@rule("TensorListResize")
def _resize(node: Source, items: Variable, size: Variable) -> Any:
    kept = ops.iota(ops.minimum(size, _length(items)))
    return ops.list_put(ops.empty_list(node.literal(zero_of(items.dtype)), size), kept, ops.list_take(items, kept))
