"""Shapes, slices, gathers and scatters."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes, sizes
from unfreeze.core.types import TensorType, normalize_axes, normalize_axis
from unfreeze.core.variable import Variable, array_of, is_stored, rank, sizes_of, type_of
from unfreeze.formats.importing.conversions import int64
from unfreeze.formats.samediff.arrays import DTYPE_NUMBERS
from unfreeze.formats.samediff.export.target import Target, rule

_INT32_LIMIT = 2**31 - 1


def _vector(x: Variable) -> Any:
    return int64(ops.reshape(x, (1,)) if x.shape == () else x)


def _packed(items: Sequence[Any]) -> Any:
    """An int64 vector of numbers and scalars."""
    items = [array_of(item).item() if isinstance(item, Variable) and is_stored(item) else item for item in items]
    if not any(isinstance(item, Variable) for item in items):
        return np.array(items, np.int64)
    return ops.stack([int64(item) if isinstance(item, Variable) else np.array(item, np.int64) for item in items])


def _entries(target: Target, vector: Variable) -> list[Any]:
    if (known := target.known(vector)) is not None:
        return list(known.ravel().tolist())
    whole = _vector(vector)
    return [ops.take(whole, place) for place in range(len(type_of(vector).entries()))]


def broadcast_together(target: Target, *operands: Variable) -> list[Any]:
    """For kernels that want one shape."""
    wanted = target.results[0].sizes
    fits = [wanted is not None and type_of(item).sizes == wanted for item in operands]
    if all(fits):
        return list(operands)
    if (static := target.results[0].static_shape) is not None:
        shape: Any = np.array(static, np.int64)
    elif any(fits):
        shape = ops.shape(operands[fits.index(True)])
    else:
        vector = TensorType(dtypes.INT64, None if wanted is None else (len(wanted),))
        shapes = [ops.shape(item) for item in operands if item.shape != ()]
        shape = functools.reduce(functools.partial(target.emit, "broadcast_dynamic_shape", giving=vector), shapes)
    return [item if fit else _broadcast(target, item, shape, wanted) for item, fit in zip(operands, fits, strict=True)]


def _broadcast(target: Target, x: Variable, shape: Any, wanted: tuple[sizes.Size, ...] | None) -> Any:
    """SameDiff has no gradient of `broadcast_to`, but has one of a product."""
    giving = TensorType(x.dtype, wanted)
    if not target.trains(x):
        return target.emit("broadcast_to", x, shape, giving=giving)
    ones = target.emit("broadcast_to", np.ones((), x.dtype), shape, giving=giving)
    return target.emit("multiply", x, ones, giving=giving)


@rule("where")
def _where(target: Target, *operands: Variable) -> Any:
    """SameDiff has no gradient of `select`. Swapping pairs has one, and unlike a product it hides NaN and infinity."""
    condition, x, y = broadcast_together(target, *operands)
    if not target.trains(x, y):
        return target.emit("select", condition, x, y)
    pairs = ops.stack([ops.reshape(y, [-1]), ops.reshape(x, [-1])], 1)
    lengths = int64(ops.reshape(condition, [-1])) + 1
    properties = {"seqDim": np.int32(1), "batchDim": np.int32(0)}
    swapped = target.emit("reverse_sequence", pairs, lengths, axis=1, properties=properties, giving=type_of(pairs))
    return ops.reshape(ops.slice(swapped, [0], [1], [1]), ops.shape(condition))


@rule("identity", "check_shape", "check_indices")
def _unchanged(target: Target, x: Variable, *others: Variable, **attributes: Any) -> Any:
    return x


@rule("cast")
def _cast(target: Target, x: Variable, dtype: dtypes.DType) -> Any:
    if x.dtype != dtype and dtypes.STRING in (x.dtype, dtype):
        return None
    return x if x.dtype == dtype else target.emit("cast", x, number=DTYPE_NUMBERS[dtype.name])


@rule("bitcast")
def _bitcast(target: Target, x: Variable, dtype: dtypes.DType) -> Any:
    return target.emit("bitcast", x, number=DTYPE_NUMBERS[dtype.name])


@rule("shape")
def _shape(target: Target, x: Variable) -> Any:
    static = type_of(x).static_shape
    return target.emit("shape_of", x) if static is None else np.array(static, np.int64)


@rule("size")
def _size(target: Target, x: Variable, axis: Any) -> Any:
    if (known := target.results[0].contents) and isinstance(known[0], int):
        return np.int64(known[0])
    if axis is None:
        return target.emit("size", x)
    if isinstance(axis, int):
        return target.emit("size_at", x, axis=axis, properties={"dimension": np.int32(axis)})
    return functools.reduce(ops.multiply, (ops.size(x, item) for item in axis)) if axis else np.int64(1)


@rule("fill_like")
def _fill_like(target: Target, x: Variable, value: Variable) -> Any:
    return ops.broadcast_to(value, ops.shape(x))


@rule("iota")
def _iota(target: Target, count: Variable) -> Any:
    return target.emit("range", np.int64(0), int64(count), np.int64(1), dtype=dtypes.INT64)


@rule("range_length")
def _range_length(target: Target, start: Variable, stop: Variable, step: Variable) -> Any:
    if dtypes.is_float(start.dtype):
        return int64(ops.maximum(ops.ceil((stop - start) / step), 0))
    return ops.maximum(-((int64(start) - int64(stop)) // int64(step)), 0)


@rule("reshape")
def _reshape(target: Target, x: Variable, shape: Variable, zero_copies: bool) -> Any:
    if zero_copies and any(entry is None or entry == 0 for entry in type_of(shape).entries()):
        entries = _entries(target, shape)
        for axis, entry in enumerate(entries[: rank(x)]):
            if isinstance(entry, Variable):
                entries[axis] = ops.where(ops.equal(entry, 0), ops.size(x, axis), entry)
            elif entry == 0:
                entries[axis] = ops.size(x, axis)
        return target.emit("reshape", x, _packed(entries))
    return target.emit("reshape", x, int64(ops.expand_dims(shape, 0) if shape.shape == () else shape))


@rule("expand_dims")
def _expand_dims(target: Target, x: Variable, axis: Any) -> Any:
    axes = [axis] if isinstance(axis, int) else list(axis)
    if x.shape and not any(map(is_above_one, sizes_of(x))):  # ND4J's kernel takes one element for a scalar
        lengths: list[Any] = [ops.size(x, place) for place in range(rank(x))]
        for place in sorted(normalize_axes(axes, rank(x) + len(axes))):
            lengths.insert(place, 1)
        return target.emit("reshape", x, _packed(lengths))
    if len(axes) == 1:
        axis = axes[0] if x.shape is None else normalize_axis(axes[0], rank(x) + 1)  # ND4J misplaces a negative one
        return target.emit("expand_dims", x, axis=axis)
    return functools.reduce(ops.expand_dims, sorted(normalize_axes(axes, rank(x) + len(axes))), x)


@rule("squeeze")
def _squeeze(target: Target, x: Variable, axis: Any) -> Any:
    if axis is None and (static := type_of(x).static_shape) is not None:
        axis = [place for place, size in enumerate(static) if size == 1]
    if axis is None:
        return target.emit("squeeze", x)
    axes = (axis,) if isinstance(axis, int) else tuple(axis)
    if x.shape is not None:  # the gradient puts them back one by one
        axes = tuple(sorted(normalize_axes(axes, rank(x))))
    return target.emit("squeeze", x, axes=axes) if axes else x


@rule("transpose")
def _transpose(target: Target, x: Variable, axes: Sequence[int] | None) -> Any:
    if axes is None:
        return target.emit("transpose", x)
    order = normalize_axes(axes, len(axes))
    return x if list(order) == sorted(order) else target.emit("permute", x, axes=order)


@rule("broadcast_to")
def _broadcast_to(target: Target, x: Variable, shape: Variable) -> Any:
    return _broadcast(target, x, _vector(shape), target.results[0].sizes)


@rule("sum_like")
def _sum_like(target: Target, x: Variable, like: Variable) -> Any:
    x = ops.sum(x, range(rank(x) - rank(like)))
    for axis, (size, wanted) in enumerate(zip(sizes_of(x), sizes_of(like), strict=True)):
        if size != wanted and wanted == 1:
            x = ops.sum(x, axis, keepdims=True)
        elif size != wanted and not isinstance(wanted, int):  # only the run can tell whether this axis was broadcast
            length = ops.size(like, axis)
            either = ops.where(ops.equal(length, 1), ops.sum(x, axis, keepdims=True), x)
            x = ops.slice(either, [0], [length], [axis])
    return x


@rule("concatenate")
def _concatenate(target: Target, tensors: Sequence[Variable], axis: int) -> Any:
    return target.emit("concat", *tensors, axis=axis, properties={"concatDimension": np.int32(axis)})


@rule("stack")
def _stack(target: Target, tensors: Sequence[Variable], axis: int) -> Any:
    return target.emit("stack", *tensors, axis=axis, properties={"jaxis": np.int32(axis)})


def _from_front(target: Target, indices: Variable, x: Variable, axis: int) -> Any:
    """ND4J does not count negative indices from the end."""
    known = target.known(indices)
    if indices.dtype.kind == "u" or (known is not None and (known >= 0).all()):
        return indices if indices.dtype == dtypes.INT32 else int64(indices)
    return int64(indices) + int64(indices < 0) * ops.size(x, axis)


def _take_with_gradient(target: Target, x: Variable, places: Variable, axis: int) -> list[Any] | None:
    """SameDiff's gradient of `gather` is wrong, so one place is a slice and a table's rows are a product."""
    if places.shape == ():
        start = ops.reshape(int64(places), [1])
        return [ops.squeeze(ops.slice(x, start, start + 1, [axis]), axis)]
    table = target.wire(x).array
    if table is None or (table.ndim, axis) != (2, 0) or not np.isfinite(table).all():
        return None
    return [ops.cast(ops.equal(ops.expand_dims(int64(places), -1), ops.iota(len(table))), x.dtype) @ x]


@rule("take_along_axis")
def _take_along_axis(target: Target, x: Variable, indices: Variable, axis: int) -> Any:
    """One element of each row, as a loss picks its class, is a masked sum, of which SameDiff has the gradient."""
    axis = normalize_axis(axis, rank(x))
    if not target.trains(x) or sizes_of(indices)[axis] != 1:
        return None
    positions = ops.reshape(ops.iota(ops.size(x, axis)), [-1, *[1] * (rank(x) - axis - 1)])
    is_picked = ops.equal(int64(_from_front(target, indices, x, axis)), positions)
    return ops.sum(ops.where(is_picked, x, 0), axis, keepdims=True)


@rule("take")
def _take(target: Target, x: Variable, indices: Variable, axis: int) -> Any:
    places = _from_front(target, indices, x, axis)
    if target.trains(x) and (found := _take_with_gradient(target, x, places, normalize_axis(axis, rank(x)))):
        return found
    if x.dtype == dtypes.BOOL:  # ND4J gathers only numbers
        return ops.cast(ops.take(ops.cast(x, "int8"), indices, axis), dtypes.BOOL)
    if x.shape is not None and rank(x) == 1 and places.shape is not None and rank(places) > 1:
        # From a vector, ND4J misreads indices of a higher rank.
        return ops.reshape(ops.take(x, ops.reshape(indices, [ops.size(indices)])), ops.shape(indices))
    return target.emit("gather", x, places, axis=axis, properties={"jaxis": np.int32(axis)})


@rule("scatter_add")
def _scatter_add(target: Target, x: Variable, indices: Variable, updates: Variable, axis: int) -> Any:
    axis, counts = normalize_axis(axis, rank(x)), ops.shape(x)
    rows = ops.reshape(_from_front(target, indices, x, axis), [ops.size(indices)])
    updates = ops.moveaxis(ops.reshape(updates, [counts[:axis], ops.size(indices), counts[axis + 1 :]]), axis, 0)
    moved = ops.moveaxis(x, axis, 0)
    result = target.emit("scatter_add", moved, rows, updates, giving=type_of(moved).with_shape(sizes_of(moved)))
    return ops.moveaxis(result, 0, axis)


@rule("combine_rows")
def _combine_rows(target: Target, x: Variable, rows: Variable, updates: Variable, mode: str) -> Any:
    if mode != "set":
        return target.emit(f"scatter_{'mul' if mode == 'multiply' else mode}", x, rows, updates)
    # SameDiff has no class for `scatter_upd`. Each row is the last one, of the old and the new, that is meant for it.
    count = ops.size(x, 0)
    old, new = ops.iota(count), count + ops.iota(ops.size(rows))
    last = target.emit("scatter_max", old, rows, new, giving=type_of(old).with_shape(sizes_of(old)))
    return ops.take(ops.concatenate([x, updates]), last)


def _bound_from_front(x: Variable, axis: int, bound: Any) -> Any:
    """ND4J's slices have the wrong size if an end is negative or lies beyond the axis."""
    size = ops.size(x, axis)
    if isinstance(bound, Variable):
        return ops.minimum(ops.maximum(bound + int64(bound < 0) * size, 0), size)
    return bound and (ops.minimum(size, bound) if bound > 0 else ops.maximum(size + bound, 0))


def is_above_one(size: sizes.Size) -> bool:
    return isinstance(size, int) and size > 1


def may_be_flat_matrix(x: Variable) -> bool:
    """ND4J takes a matrix of one row or column for a vector, and treats it otherwise."""
    return x.shape is not None and rank(x) == 2 and not all(map(is_above_one, sizes_of(x)))


@rule("slice")
def _slice(target: Target, x: Variable, starts: Variable, stops: Variable, axes: Any, steps: Any) -> Any:
    """ND4J reads the bounds as int32, so those beyond it become masks or are clamped."""
    first, last = _entries(target, starts), _entries(target, stops)
    axes = range(len(first)) if axes is None else [axis if axis >= 0 else axis + rank(x) for axis in axes]
    if not axes:
        return x
    if steps and min(steps) < 0:  # ND4J's kernel crashes on some negative strides
        backwards = [axis for axis, step in zip(axes, steps, strict=True) if step < 0]
        reversed_x = target.emit("reverse", x, axes=backwards, giving=type_of(x).with_shape(sizes_of(x)))
        starts, stops = (
            _packed([-1 - entry if step < 0 else entry for entry, step in zip(entries, steps, strict=True)])
            for entries in (first, last)
        )
        return ops.slice(reversed_x, starts, stops, axes, [abs(step) for step in steps])
    if target.trains(x) and may_be_flat_matrix(x):
        # The gradient of a slice fails if a matrix turns out to be one row.
        return ops.squeeze(ops.slice(ops.expand_dims(x, 0), starts, stops, [axis + 1 for axis in axes], steps), 0)
    count = max(axes) + 1 if x.shape is None else rank(x)  # the gradient needs a bound for each axis
    strides = [min(dict(zip(axes, steps or (), strict=False)).get(axis, 1), _INT32_LIMIT) for axis in range(count)]

    def bounds(vector: Variable, entries: list[Any], open_end: int) -> tuple[Any, int]:
        values, mask = [0] * len(strides), (1 << len(strides)) - 1
        for axis, entry, symbolic in zip(axes, entries, type_of(vector).entries(), strict=True):
            if not isinstance(entry, Variable):
                if entry * open_end >= _INT32_LIMIT:
                    continue
                entry = min(max(entry, -_INT32_LIMIT), _INT32_LIMIT)
            elif symbolic is None or (isinstance(symbolic, int) and abs(symbolic) > _INT32_LIMIT):
                entry = ops.minimum(ops.maximum(entry, -_INT32_LIMIT), _INT32_LIMIT)
            values[axis], mask = _bound_from_front(x, axis, entry), mask ^ 1 << axis
        return _packed(values), mask

    (begin, begin_mask), (end, end_mask) = bounds(starts, first, -1), bounds(stops, last, 1)
    masks = {"beginMask": begin_mask, "endMask": end_mask, "ellipsisMask": 0, "newAxisMask": 0, "shrinkAxisMask": 0}
    properties = {name: np.int32(mask) for name, mask in masks.items()}
    return target.emit(
        "strided_slice",
        x,
        begin,
        end,
        _packed(strides),
        begin_mask=begin_mask,
        end_mask=end_mask,
        properties=properties,
    )


@rule("unslice")
def _unslice(
    target: Target, x: Variable, like: Variable, starts: Variable, stops: Variable, axes: Any, steps: Any
) -> Any:
    places = ops.slice(ops.reshape(ops.iota(ops.size(like)), ops.shape(like)), starts, stops, axes, steps)
    return ops.reshape(ops.scatter_add(ops.zeros([ops.size(like)], x.dtype), places, x), ops.shape(like))


@rule("pad_constant")
def _pad_constant(target: Target, x: Variable, before: Variable, after: Variable, value: Variable) -> Any:
    if not rank(x):
        return x
    widths = [int64(before), int64(after)]
    if all((known := target.known(side)) is not None and (known >= 0).all() for side in (before, after)):
        return target.emit("pad", x, ops.stack(widths, 1), value, mode=0)
    grown = [ops.maximum(side, 0) for side in widths]  # ND4J does not crop by negative widths
    padded = target.emit(
        "pad",
        x,
        ops.stack(grown, 1),
        value,
        mode=0,
        giving=type_of(x).with_shape([sizes.symbol() for _ in range(rank(x))]),
    )
    start = grown[0] - widths[0]
    return ops.slice(padded, start, start + ops.shape(x) + widths[0] + widths[1])


@rule("true_places")
def _true_places(target: Target, mask: Variable) -> Any:
    return target.emit("Where", mask)


@rule("invert_permutation")
def _invert_permutation(target: Target, order: Variable) -> Any:
    return target.emit("invert_permutation", order)
