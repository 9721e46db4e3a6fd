"""TensorList ops, which TensorFlow 2 writes for loops."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Variable
from unfreeze.formats.tensorflow.source import Source, rule
from unfreeze.formats.tensorflow.tensors import Shape
from unfreeze.ops._creation import zero_of
from unfreeze.ops._lists import list_sizes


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
    return ops.broadcast_to(items._trace.literal(zero_of(items.dtype)), [sizes.pop() for sizes in known])


def stacked(items: Variable, indices: Variable | None, *declared: Shape) -> Any:
    like = template(items, *declared)
    return ops.list_stack(items if indices is None else ops.list_take(items, indices), like)


def concatenated(items: Variable) -> Any:
    return ops.list_concatenate(items), list_sizes(items)


def _shape(element_shape: Variable) -> Shape:
    """The scalar -1 stands for an unknown rank."""
    contents = element_shape._type.contents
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
    return ops.list_get(items, index, template(items, _shape(element_shape)))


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
    return ops.list_erase(items), ops.list_get(items, -1, template(items, _shape(element_shape)))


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


@rule("TensorListResize")
def _resize(node: Source, items: Variable, size: Variable) -> Any:
    kept = ops.iota(ops.minimum(size, _length(items)))
    return ops.list_put(ops.empty_list(node.literal(zero_of(items.dtype)), size), kept, ops.list_take(items, kept))
