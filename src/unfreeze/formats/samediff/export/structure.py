"""Shapes, slices, gathers and scatters."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes, sizes
from unfreeze.core.types import TensorType, normalize_axes, normalize_axis
from unfreeze.core.variable import Variable, rank, sizes_of, type_of
from unfreeze.formats.importing.conversions import int64
from unfreeze.formats.samediff.arrays import DTYPE_NUMBERS
from unfreeze.formats.samediff.export.target import Target, rule

_INT32_LIMIT = 2**31 - 1


def _vector(x: Variable) -> Any:
    return int64(ops.reshape(x, (1,)) if x.shape == () else x)


def _packed(items: Sequence[Any]) -> Any:
    """An int64 vector of numbers and scalars."""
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
    if any(fits):
        shape = ops.shape(operands[fits.index(True)])
    else:
        vector = TensorType(dtypes.INT64, None if wanted is None else (len(wanted),))
        shapes = [ops.shape(item) for item in operands if item.shape != ()]
        shape = functools.reduce(functools.partial(target.emit, "broadcast_dynamic_shape", giving=vector), shapes)
    return [
        item if fit else target.emit("broadcast_to", item, shape, giving=TensorType(item.dtype, wanted))
        for item, fit in zip(operands, fits, strict=True)
    ]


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
    return target.emit("shape_of", x)


@rule("size")
def _size(target: Target, x: Variable, axis: Any) -> Any:
    if axis is None:
        return target.emit("size", x)
    if isinstance(axis, int):
        return target.emit("size_at", x, axis=axis, properties={"dimension": np.int32(axis)})
    return functools.reduce(ops.multiply, (ops.size(x, item) for item in axis)) if axis else np.int64(1)


@rule("fill_like")
def _fill_like(target: Target, x: Variable, value: Variable) -> Any:
    return target.emit("broadcast_to", value, ops.shape(x))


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
    if len(axes) == 1:
        return target.emit("expand_dims", x, axis=axes[0])
    return functools.reduce(ops.expand_dims, sorted(normalize_axes(axes, rank(x) + len(axes))), x)


@rule("squeeze")
def _squeeze(target: Target, x: Variable, axis: Any) -> Any:
    if axis is None:
        return target.emit("squeeze", x)
    axes = (axis,) if isinstance(axis, int) else tuple(axis)
    return target.emit("squeeze", x, axes=axes, properties={"squeezeDims": np.array(axes, np.int32)}) if axes else x


@rule("transpose")
def _transpose(target: Target, x: Variable, axes: Sequence[int] | None) -> Any:
    if axes is None:
        return target.emit("transpose", x)
    order = np.array(normalize_axes(axes, len(axes)), np.int32)
    is_plain = order.tolist() == sorted(order.tolist())
    return x if is_plain else target.emit("transpose", x, order, properties={"permuteDims": order})


@rule("broadcast_to")
def _broadcast_to(target: Target, x: Variable, shape: Variable) -> Any:
    return target.emit("broadcast_to", x, _vector(shape))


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


@rule("take")
def _take(target: Target, x: Variable, indices: Variable, axis: int) -> Any:
    places = _from_front(target, indices, x, axis)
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
    return target.emit(f"scatter_{ {'set': 'upd', 'multiply': 'mul'}.get(mode, mode) }", x, rows, updates)


@rule("slice")
def _slice(target: Target, x: Variable, starts: Variable, stops: Variable, axes: Any, steps: Any) -> Any:
    """ND4J reads the bounds as int32, so those beyond it become masks or are clamped."""
    first, last = _entries(target, starts), _entries(target, stops)
    axes = range(len(first)) if axes is None else [axis if axis >= 0 else axis + rank(x) for axis in axes]
    if not axes:
        return x
    strides = [dict(zip(axes, steps or (), strict=False)).get(axis, 1) for axis in range(max(axes) + 1)]

    def bounds(vector: Variable, entries: list[Any], open_end: int) -> tuple[Any, int]:
        values, mask = [0] * len(strides), (1 << len(strides)) - 1
        for axis, entry, symbolic in zip(axes, entries, type_of(vector).entries(), strict=True):
            if not isinstance(entry, Variable):
                if entry * open_end * (1 if strides[axis] > 0 else -1) >= _INT32_LIMIT:
                    continue
                entry = min(max(entry, -_INT32_LIMIT), _INT32_LIMIT)
            elif symbolic is None or (isinstance(symbolic, int) and abs(symbolic) > _INT32_LIMIT):
                entry = ops.minimum(ops.maximum(entry, -_INT32_LIMIT), _INT32_LIMIT)
            values[axis], mask = entry, mask ^ 1 << axis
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


@rule("top_k")
def _top_k(target: Target, x: Variable, k: Variable, axis: int, largest: bool) -> Any:
    if not largest or axis not in (-1, rank(x) - 1) or (count := target.known(k)) is None:
        return None
    return target.emit(
        "top_k", x, k=count.item(), by_value=True, properties={"k": np.int32(count.item()), "sorted": True}
    )
