"""Lists of tensors, which share a dtype but may differ in shape, and optional values.

The gradient of a list is a list of the same length, in which an empty slot stands for zeros.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.boxes import Box
from unfreeze.core.op import composite, no_gradient, primitive
from unfreeze.core.schema import Indices, Item, Maybe, Sizes, Template, Tensor, TensorList
from unfreeze.core.types import TensorType, join, normalize_axis
from unfreeze.core.variable import trace_of, type_of
from unfreeze.ops.elementwise.logic import where
from unfreeze.ops.indexing.indexing import concatenate, out_of_range
from unfreeze.ops.shapes.creation import cast, iota, shape, zeros_like
from unfreeze.ops.shapes.shapes import broadcast_to, reshape

__all__ = [
    "empty_list",
    "list_concatenate",
    "list_erase",
    "list_get",
    "list_insert",
    "list_length",
    "list_put",
    "list_set",
    "list_split",
    "list_stack",
    "list_take",
    "list_unstack",
    "make_list",
    "make_optional",
    "optional_has_value",
    "optional_value",
]


def _list_of(item: TensorType) -> TensorType:
    return TensorType(item.dtype, item.sizes, containers=("list", *item.containers), vacant=item.vacant)


def _item_of(items: TensorType) -> TensorType:
    return TensorType(
        items.dtype, items.sizes, containers=items.containers[1:], vacant=items.vacant and len(items.containers) > 1
    )


def _new_list(like: Any, items: Any) -> Box:
    return Box(like.dtype, ("list", *(like.containers if isinstance(like, Box) else ())), tuple(items))


def _zeros(like: Any) -> Any:
    return (
        like.holding([None] * len(like.items))
        if isinstance(like, Box)
        else None
        if like is None
        else np.zeros_like(like)
    )


def _written(items: Box, like: Any) -> list[Any]:
    if like is None and any(item is None for item in items.items):
        raise OpError("expected a value in each slot that is read, but one was never written")
    return [_zeros(like) if item is None else item for item in items.items]


def zeros_for(value: Any) -> Any:
    """The zero cotangent of a tensor or a container."""
    if not type_of(value).containers:
        return zeros_like(value)
    return relabel(empty_list(_only_type(value), list_length(relabel(value, "list"))), type_of(value).containers[0])


def _only_type(value: Any) -> Any:
    """A literal with the dtype and containers of an item of `value`."""
    inner = type_of(value).containers[1:]
    blank: Any = Box(value.dtype, inner, ()) if inner else np.zeros((), value.dtype)
    return trace_of(value).literal(blank)


def add_values(a: Any, b: Any) -> Any:
    """The sum of two cotangents of a tensor or a container."""
    if not type_of(a).containers:
        return a + b
    total, more = relabel(a, "list"), relabel(b, "list")
    return relabel(list_put(total, iota(list_length(more)), more, add=True), type_of(a).containers[0])


def _relabel_type(x: TensorType, container: Literal["list", "optional"]) -> TensorType:
    if not x.containers:
        raise OpError(f"expected a list or an optional, got {x}")
    return replace(x, containers=(container, *x.containers[1:]))


@primitive(_relabel_type, lambda g, out, x, container: relabel(g, type_of(x).containers[0]))
def relabel(x: Item, container: Literal["list", "optional"]) -> Tensor:
    """An optional as a list of one item or none, or the reverse."""
    return replace(x, containers=(container, *x.containers[1:]))


@primitive(lambda like, length: replace(_list_of(like), sizes=None, vacant=True), no_gradient)
def empty_list(like: Template, length: Indices = 0) -> Tensor:
    """A list of `length` empty slots, for items with the dtype of `like`."""
    assumptions.require_at_least(length.item(), 0, "the length")
    return _new_list(like, [None] * length.item())


def _make_list_type(items: Sequence[TensorType]) -> TensorType:
    if not items:
        raise OpError("expected at least one item; use empty_list")
    return _list_of(functools.reduce(functools.partial(join, what="the items"), items))


@primitive(
    _make_list_type, lambda g, out, items: (tuple(list_get(g, place, item) for place, item in enumerate(items)),)
)
def make_list(items: Sequence[Item]) -> Tensor:
    """A list of these tensors."""
    return _new_list(items[0], items)


@primitive(lambda items: TensorType(dtypes.INT64, ()))
def list_length(items: TensorList) -> Tensor:
    """The number of slots, as an int64 scalar."""
    return len(items.items)


def _places(indices: Tensor, length: int, grows: bool = False) -> list[int]:
    places: list[int] = indices.ravel().tolist()
    for place in places:
        if place < -length or (place >= length and not grows):
            raise out_of_range(place, length, from_end=True)
    return [place + length if place < 0 else place for place in places]


@primitive(
    lambda items, indices: items, lambda g, out, items, indices: list_put(zeros_for(items), indices, g, add=True)
)
def list_take(items: TensorList, indices: Indices) -> Tensor:
    """A list of the items at `indices`. Negative ones count from the end."""
    return items.holding(items.items[place] for place in _places(indices, len(items.items)))


def _sum(a: Any, b: Any) -> Any:
    if a is None or b is None:
        return b if a is None else a
    return a.holding(map(_sum, a.items, b.items)) if isinstance(a, Box) else np.asarray(a + b)


def _list_put_gradient(g: Tensor, out: Tensor, items: Tensor, indices: Tensor, new: Tensor, add: bool) -> Any:
    indices = cast(indices, "int64")
    places = where(indices < 0, indices + list_length(items), indices)
    kept = g if add else list_put(g, places, zeros_for(new))
    return list_take(kept, iota(list_length(items))), None, list_take(g, places)


@primitive(lambda items, indices, new, add: join(items, new, "the list and its new items"), _list_put_gradient)
def list_put(items: TensorList, indices: Indices, new: TensorList, *, add: bool = False) -> Tensor:
    """The list with the items of `new` written, or added, at `indices`. It grows to hold an index past its end."""
    places = _places(indices, len(items.items), grows=True)
    if len(places) != len(new.items) or not (add or len(set(places)) == len(places)):
        raise OpError(f"expected {len(new.items)} different indices, one for each new item, got {places}")
    if places == [len(items.items)]:
        return items.appended(new.items[0])
    slots = [*items.items, *[None] * (max(places, default=-1) + 1 - len(items.items))]
    for place, item in zip(places, new.items, strict=True):
        slots[place] = _sum(slots[place], item) if add else item
    return items.holding(slots)


def _own_size(size: sizes.Size) -> sizes.Size:
    """A size without a name may differ from item to item, so two items must not be taken to share it."""
    try:
        return assumptions.unknown() if sizes.public_size(size) is None else size
    except assumptions.DataDependentSizeError:  # a plan only ever holds lists whose items agree
        return size


def _sole_item_type(items: TensorType, like: TensorType | None) -> TensorType:
    item = _item_of(items)
    item = replace(item, sizes=item.sizes and tuple(map(_own_size, item.sizes)))
    return item if like is None else like if like.containers else TensorType(item.dtype, like.sizes)


@primitive(_sole_item_type, lambda g, out, items, like: make_list([g]))
def sole_item(items: TensorList, like: Template | None = None) -> Tensor:
    """The item of a list of one. With `like`, which must have its shape, an empty slot gives zeros."""
    if len(items.items) != 1:
        raise OpError(f"expected one value, got {len(items.items)}")
    (item,) = _written(items, like)
    if like is not None and item.shape != like.shape:
        raise OpError(f"expected an item of shape {like.shape}, got {item.shape}")
    return item


@composite()
def list_get(items: TensorList, index: Indices, like: Template | None = None) -> Tensor:
    """The item at `index`. An empty slot is an error, or zeros if `like` gives the shape of the item."""
    return sole_item(list_take(items, index), like)


@composite()
def list_set(items: TensorList, index: Indices, item: Item) -> Tensor:
    """The list with `item` at `index`. It grows to hold an index past its end."""
    return list_put(items, index, make_list([item]))


def _from_front(items: Tensor, position: Tensor) -> Tensor:
    position = reshape(cast(position, "int64"), ())
    return where(position < 0, position + list_length(items), position)


@composite()
def list_insert(items: TensorList, item: Item, position: Indices | None = None) -> Tensor:
    """The list with `item` put in before `position`, by default at the end."""
    length = list_length(items)
    longer = list_set(items, length, item)
    if position is None:
        return longer
    at, slots = _from_front(items, position), iota(length + 1)
    valid = (at >= 0) & (at <= length)
    return list_take(
        longer, where(valid, where(slots < at, slots, where(slots > at, slots - 1, length)), _beyond(at, length))
    )


def _beyond(at: Tensor, length: Tensor) -> Tensor:
    """An index that `list_take` refuses, for a position that is out of range."""
    return where(at < 0, at - length - 1, at + 1)


@composite()
def list_erase(items: TensorList, position: Indices = -1) -> Tensor:
    """The list without the item at `position`."""
    at, slots = _from_front(items, position), iota(list_length(items))
    moved_last = list_take(
        items, concatenate([where(slots < at, slots, slots + 1)[:-1], reshape(cast(position, "int64"), (1,))])
    )
    return list_take(moved_last, slots[:-1])


@primitive(lambda items, like: join(items, like, "both lists"), lambda g, out, items, like: g)
def list_fill(items: TensorList, like: TensorList) -> Tensor:
    """The list with each empty slot filled by zeros, shaped like the item of `like` at that place."""
    return items.holding(
        _zeros(model) if item is None else item for item, model in zip(items.items, like.items, strict=True)
    )


def _require_tensors(items: TensorType) -> TensorType:
    if len(items.containers) > 1:
        raise OpError(f"expected a list of tensors, got {items}")
    return _item_of(items)


def _list_stack_type(items: TensorType, like: TensorType | None) -> TensorType:
    inner = _require_tensors(items).sizes if like is None else like.sizes
    return TensorType(items.dtype, None if inner is None else (assumptions.unknown(), *inner))


@primitive(_list_stack_type, lambda g, out, items, like: list_unstack(g))
def list_stack(items: TensorList, like: Template | None = None) -> Tensor:
    """The items along a new first axis. With `like` for their shape, empty slots are zeros and there may be none."""
    parts = _written(items, like)
    shapes = {part.shape for part in (*parts, *([] if like is None else [like]))}
    if len(shapes) != 1:
        raise OpError(f"expected items of one shape, got {sorted(shapes) or 'no items and no `like`'}")
    return np.stack(parts) if parts else np.zeros((0, *like.shape))  # type: ignore[union-attr]


def _list_unstack_type(x: TensorType) -> TensorType:
    if x.sizes == ():
        raise OpError("expected a tensor with at least one axis, got a scalar")
    return TensorType(x.dtype, x.sizes and x.sizes[1:], containers=("list",))


def _list_unstack_gradient(g: Tensor, out: Tensor, x: Tensor) -> Tensor:
    return list_stack(g, broadcast_to(np.zeros((), x.dtype), shape(x)[1:]))


@primitive(_list_unstack_type, _list_unstack_gradient)
def list_unstack(x: Tensor) -> Tensor:
    """A list of the rows of `x`."""
    return _new_list(x, (x[row, ...] for row in range(len(x))))


def _with_unknown_axis(x: TensorType, axis: int) -> tuple[Any, ...] | None:
    if x.sizes is None:
        return None
    return tuple(
        assumptions.unknown() if a == normalize_axis(axis, x.ndim) else extent for a, extent in enumerate(x.shape)
    )


@primitive(lambda items, axis: TensorType(dtypes.INT64, (assumptions.unknown(),)))
def list_sizes(items: TensorList, axis: int = 0) -> Tensor:
    """The size of each item along `axis`."""
    return [item.shape[normalize_axis(axis, item.ndim)] for item in _written(items, None)]


@primitive(
    lambda items, axis: TensorType(items.dtype, _with_unknown_axis(_require_tensors(items), axis)),
    lambda g, out, items, axis: list_split(g, list_sizes(items, axis), axis),
)
def list_concatenate(items: TensorList, axis: int = 0) -> Tensor:
    """The items joined along an existing axis."""
    return concatenate(_written(items, None), axis)


@primitive(
    lambda x, lengths, axis: TensorType(x.dtype, _with_unknown_axis(x, axis), containers=("list",)),
    lambda g, out, x, lengths, axis: list_concatenate(list_fill(g, out), axis),
)
def list_split(x: Tensor, lengths: Sizes, axis: int = 0) -> Tensor:
    """A list of consecutive pieces of `x`, with these lengths along `axis`."""
    if lengths.sum() != x.shape[normalize_axis(axis, x.ndim)] or (lengths < 0).any():
        raise OpError(f"expected lengths that add up to {x.shape[axis]}, got {lengths.tolist()}")
    return _new_list(x, np.split(x, np.cumsum(lengths)[:-1], axis)[: lengths.size])


@composite()
def make_optional(item: Item) -> Tensor:
    """An optional that holds `item`."""
    return relabel(make_list([item]), "optional")


@composite()
def optional_has_value(optional: Maybe) -> Tensor:
    """Whether the optional holds a value, as a bool scalar."""
    return list_length(relabel(optional, "list")) > 0


@composite()
def optional_value(optional: Maybe) -> Tensor:
    """What the optional holds; an error if it is empty."""
    return sole_item(relabel(optional, "list"))
