"""Tensor lists, as pairs of plain tensors.

SameDiff's own `TensorArray` is changed in place, and so cannot stand for a list that is read again after a write.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unfreeze import ops
from unfreeze.core.types import TensorType, normalize_axis
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing.conversions import int64
from unfreeze.formats.samediff.export.target import HIGHEST_ITEM_RANK, Target, list_rule
from unfreeze.ops.shapes.creation import zero_of

_FILLED, _COUNT, _SHAPE = range(3)
_WIDTH = _SHAPE + HIGHEST_ITEM_RANK
_FIRST_ROW = np.array([[1, 1] + [0] * HIGHEST_ITEM_RANK], np.int64)


class Flat(NamedTuple):
    """Slot 0 is an extra one that holds a single zero, because many of ND4J's kernels fail on an empty tensor."""

    values: Any
    """The elements of all items, one item after another."""
    table: Any
    """A row for each slot: whether it is filled, its number of elements and its shape. An empty slot has zeros."""

    @property
    def counts(self) -> Any:
        return self.table[:, _COUNT]

    @property
    def slots(self) -> Any:
        return ops.size(self.table, 0)


def _after_zero(target: Target, *tensors: Variable) -> Any:
    zero = target.literal(zero_of(tensors[0].dtype).reshape(1))
    return ops.concatenate([zero, *(ops.reshape(x, [ops.size(x)]) for x in tensors)])


def _row(target: Target, shape: Sequence[Any]) -> list[Any]:
    """The entries for an item of this shape."""
    zero, one = (target.literal(np.array(number, np.int64)) for number in (0, 1))
    return [one, math.prod(shape, start=one), *shape, *[zero] * (_WIDTH - _SHAPE - len(shape))]


def _sizes(x: Variable) -> list[Any]:
    return [ops.size(x, axis) for axis in range(rank(x))]


def _table(target: Target, row: Sequence[Any], count: Any) -> Any:
    """`count` slots, whose entries in `row` are scalars, or vectors with one for each."""
    columns = [ops.broadcast_to(entry, [count]) for entry in row]
    return ops.concatenate([target.literal(_FIRST_ROW), ops.stack(columns, 1)])


def _flat(target: Target, items: Variable) -> Flat:
    return Flat(*target.parts(items))


def _starts(counts: Any) -> Any:
    return ops.cumsum(counts) - counts


def _locate(counts: Any) -> tuple[Any, Any]:
    """For runs of these lengths: which run each element is in, and its place in that run."""
    ends, total = ops.cumsum(counts), ops.sum(counts)
    marks = ops.scatter_add(ops.zeros([total + 1], "int64"), ends, ops.ones_like(ends))
    runs = ops.cumsum(marks)[:total]
    return runs, ops.iota(total) - ops.take(ends - counts, runs)


def _gathered(source: Flat, slots: Any, table: Any) -> Flat:
    """The items at `slots`, in the shapes that `table` gives. An empty slot gives zeros."""
    runs, places = _locate(table[:, _COUNT])
    owners = ops.take(slots, runs)
    positions = (ops.take(_starts(source.counts), owners) + places) * ops.take(source.table[:, _FILLED], owners)
    return Flat(ops.take(source.values, positions), table)


def _slots_of(target: Target, indices: Variable, items: Flat) -> Any:
    """With the extra slot in front."""
    places = int64(indices)
    return _after_zero(target, places + 1 + int64(places < 0) * (items.slots - 1))


def _lengthened(items: Flat, count: Any) -> Flat:
    """With empty slots up to `count`, and one more."""
    blank = ops.zeros([ops.maximum(count - items.slots, 0) + 1, _WIDTH], "int64")
    return items._replace(table=ops.concatenate([items.table, blank]))


def _shape_of_first(items: Flat, type: TensorType, start: int = 0) -> list[Any]:
    """The sizes of `type` from `start` on are those of the first item."""
    sizes = enumerate(type.shape[start:], _SHAPE)
    return [size if isinstance(size, int) else items.table[1, column] for column, size in sizes]


@list_rule("identity", "relabel", "stop_gradient")
def _unchanged(target: Target, items: Variable, **attributes: Any) -> Any:
    return _flat(target, items)


@list_rule("empty_list")
def _empty_list(target: Target, like: Variable, length: Variable) -> Any:
    zero = target.literal(zero_of(like.dtype).reshape(1))
    count = ops.reshape(int64(length), ())
    return Flat(zero, _lengthened(Flat(zero, target.literal(_FIRST_ROW)), count + 1).table[:-1])


@list_rule("make_list")
def _make_list(target: Target, items: Sequence[Variable]) -> Any:
    rows = [ops.stack(_row(target, _sizes(item))) for item in items]
    return Flat(_after_zero(target, *items), ops.stack([target.literal(_FIRST_ROW[0]), *rows]))


@list_rule("list_length")
def _list_length(target: Target, items: Variable) -> Any:
    return _flat(target, items).slots - 1


@list_rule("list_take")
def _list_take(target: Target, items: Variable, indices: Variable) -> Any:
    slots = _slots_of(target, indices, source := _flat(target, items))
    return _gathered(source, slots, ops.take(source.table, slots))


@list_rule("list_put")
def _list_put(target: Target, items: Variable, indices: Variable, new: Variable, add: bool) -> Any:
    old, given = _flat(target, items), _flat(target, new)
    slots = _slots_of(target, indices, old)
    old = _lengthened(old, ops.max(slots) + 1)
    kept = ops.iota(old.slots - 1)
    if add:
        total = _gathered(old, kept, ops.scatter(old.table[:-1], slots, given.table, mode="max"))
        runs, places = _locate(given.counts)
        positions = ops.take(_starts(total.counts), ops.take(slots, runs)) + places
        return total._replace(values=ops.scatter_add(total.values, positions, given.values))
    both = Flat(*(ops.concatenate(pair) for pair in zip(old, given, strict=True)))
    picked = ops.scatter(kept, slots, old.slots + ops.iota(given.slots), mode="max")
    return _gathered(both, picked, ops.take(both.table, picked))


def _filled(items: Flat, table: Any) -> Flat:
    own = items.table
    return _gathered(items, ops.iota(items.slots), own + (1 - own[:, :_COUNT]) * table)


@list_rule("list_fill")
def _list_fill(target: Target, items: Variable, like: Variable) -> Any:
    return _filled(_flat(target, items), _flat(target, like).table)


def _items_and_shape(target: Target, items: Variable, like: Variable | None, axes: int) -> tuple[Flat, list[Any]]:
    """The result has `axes` axes before those of an item."""
    flat = _flat(target, items)
    if like is None:
        return flat, _shape_of_first(flat, target.results[0], axes)
    return _filled(flat, ops.stack(_row(target, _sizes(like)))), _sizes(like)


@list_rule("sole_item")
def _sole_item(target: Target, items: Variable, like: Variable | None) -> Any:
    flat, shape = _items_and_shape(target, items, like, 0)
    return ops.reshape(flat.values[1:], shape)


@list_rule("list_stack")
def _list_stack(target: Target, items: Variable, like: Variable | None) -> Any:
    flat, shape = _items_and_shape(target, items, like, 1)
    return ops.reshape(flat.values[1:], [flat.slots - 1, *shape])


@list_rule("list_unstack")
def _list_unstack(target: Target, x: Variable) -> Any:
    count, *shape = _sizes(x)
    return Flat(_after_zero(target, x), _table(target, _row(target, shape), count))


@list_rule("list_sizes")
def _list_sizes(target: Target, items: Variable, axis: int) -> Any:
    return _flat(target, items).table[1:, _SHAPE + (axis if axis >= 0 else normalize_axis(axis, rank(items)))]


@list_rule("list_concatenate")
def _list_concatenate(target: Target, items: Variable, axis: int) -> Any:
    flat, result = _flat(target, items), target.results[0]
    shape, axis = _shape_of_first(flat, result), normalize_axis(axis, result.ndim)
    lengths = flat.table[1:, _SHAPE + axis]
    outer, inner = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    runs, places = _locate(lengths * inner)
    lines = ops.take(lengths * inner, runs) * ops.expand_dims(ops.iota(outer), 1)
    joined = ops.take(flat.values, lines + ops.take(_starts(flat.counts), runs + 1) + places)
    return ops.reshape(joined, [*shape[:axis], ops.sum(lengths), *shape[axis + 1 :]])


@list_rule("list_split")
def _list_split(target: Target, x: Variable, lengths: Variable, axis: int) -> Any:
    shape, axis = _sizes(x), normalize_axis(axis, rank(x))
    inner = math.prod(shape[axis + 1 :])
    table = _table(target, _row(target, [*shape[:axis], lengths, *shape[axis + 1 :]]), ops.size(lengths))
    runs, places = _locate(table[1:, _COUNT])
    widths = ops.take(lengths * inner, runs)
    positions = places // widths * (shape[axis] * inner) + ops.take(_starts(lengths * inner), runs) + places % widths
    return Flat(_after_zero(target, ops.take(ops.reshape(x, [ops.size(x)]), positions)), table)
