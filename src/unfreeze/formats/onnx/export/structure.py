"""Shapes, slices, gathers, scatters and padding."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.registry import OPS
from unfreeze.core.types import normalize_axes, normalize_axis
from unfreeze.core.variable import Variable, rank, sizes_of, type_of
from unfreeze.formats.importing.conversions import int64
from unfreeze.formats.onnx.export.reductions import with_axes
from unfreeze.formats.onnx.export.target import RULES, Target, fresh_sizes, known, rule, vector
from unfreeze.ops._precision import widened

_REDUCTIONS = {"add": "add", "multiply": "mul", "max": "max", "min": "min"}


@rule("shape")
def _shape(target: Target, x: Variable) -> Any:
    return target.emit("Shape", x)


@rule("size")
def _size(target: Target, x: Variable, axis: Any) -> Any:
    if axis is None:
        return target.emit("Size", x)
    extents = [ops.take(ops.shape(x), np.int64(a)) for a in ([axis] if isinstance(axis, int) else axis)]
    return functools.reduce(ops.multiply, extents) if extents else np.int64(1)


@rule("fill_like")
def _fill_like(target: Target, x: Variable, value: Variable) -> Any:
    return target.emit("Expand", value, ops.shape(x))


@rule("check_shape")
def _check_shape(target: Target, x: Variable, like: Variable) -> Any:
    if x.shape is not None and type_of(x).sizes == type_of(like).sizes:
        return x
    return target.guarded(x, ops.equal(ops.shape(x), ops.shape(like)))


@rule("check_indices")
def _check_indices(target: Target, indices: Variable, like: Variable, axis: int) -> Any:
    return target.guarded(indices, (indices >= 0) & (int64(indices) < ops.size(like, axis)))


@rule("iota")
def _iota(target: Target, count: Variable) -> Any:
    return target.emit("Range", np.int64(0), int64(count), np.int64(1))


@rule("range_length")
def _range_length(target: Target, start: Variable, stop: Variable, step: Variable) -> Any:
    step = target.guarded(step, ops.not_equal(step, 0))
    if dtypes.is_float(start.dtype):
        count = int64(ops.ceil((widened(stop) - widened(start)) / widened(step)))
    else:
        count = -((int64(start) - int64(stop)) // int64(step))
    return ops.maximum(count, 0)


@rule("reshape")
def _reshape(target: Target, x: Variable, shape: Variable, zero_copies: bool) -> Any:
    # Older opsets always let a 0 copy its axis. That makes a difference only for empty tensors.
    value = known(shape)
    may_have_zeros = target.opset >= 14 if value is None else not value.all()
    return target.emit("Reshape", x, vector(shape), allowzero=1 if may_have_zeros and not zero_copies else None)


@rule("flatten")
def _flatten(target: Target, x: Variable, axis: int) -> Any:
    return target.emit("Flatten", x, axis=axis)


@rule("expand_dims")
def _expand_dims(target: Target, x: Variable, axis: Any) -> Any:
    return with_axes(target, "Unsqueeze", x, axis)


@rule("squeeze")
def _squeeze(target: Target, x: Variable, axis: Any) -> Any:
    return with_axes(target, "Squeeze", x, axis)


@rule("transpose")
def _transpose(target: Target, x: Variable, axes: Sequence[int] | None) -> Any:
    order = None if axes is None else normalize_axes(axes, len(axes))
    return x if order is not None and list(order) == sorted(order) else target.emit("Transpose", x, perm=order)


@rule("broadcast_to")
def _broadcast_to(target: Target, x: Variable, shape: Variable) -> Any:
    return target.emit("Expand", x, vector(shape))


@rule("tile")
def _tile(target: Target, x: Variable, repeats: Variable) -> Any:
    return target.emit("Tile", x, int64(repeats)) if repeats.shape == (rank(x),) != (0,) else None


@rule("concatenate")
def _concatenate(target: Target, tensors: Sequence[Variable], axis: int) -> Any:
    return target.emit("Concat", *tensors, axis=axis)


@rule("split_equally")
def _split_equally(target: Target, x: Variable, count: int, axis: int) -> Any:
    if x.shape is None or not isinstance(x.shape[axis], int):
        return None  # ONNX would let the last part be shorter
    return target.emit_many("Split", [x], target.results, axis=axis, num_outputs=count if target.opset >= 18 else None)


@rule("split_by_sizes")
def _split_by_sizes(target: Target, x: Variable, sizes: Variable, count: int, axis: int) -> Any:
    if (lengths := known(sizes)) is None or (lengths < 0).any() or target.opset < 13:
        return None
    return target.emit_many("Split", [x, vector(sizes)], target.results, axis=axis)


def _indices(indices: Variable) -> Any:
    return indices if indices.dtype == dtypes.INT32 else int64(indices)


@rule("take")
def _take(target: Target, x: Variable, indices: Variable, axis: int) -> Any:
    return target.emit("Gather", x, _indices(indices), axis=axis)


@rule("take_along_axis")
def _take_along_axis(target: Target, x: Variable, indices: Variable, axis: int) -> Any:
    axis = normalize_axis(axis, rank(x))
    if any(a != axis and size != sizes_of(indices)[a] for a, size in enumerate(sizes_of(x))):
        return None
    return target.emit("GatherElements", x, _indices(indices), axis=axis)


def _scatter_slices(target: Target, x: Variable, indices: Any, updates: Any, axis: int, mode: str | None) -> Any:
    """Not ScatterND, whose repeated indices race between ONNX Runtime's threads."""
    if mode in ("max", "min"):
        target.require(18)
    along_axis = ops.expand_dims(indices, [a for a in range(rank(x)) if a != axis])
    places = ops.broadcast_to(along_axis, ops.shape(updates))
    type = replace(type_of(x), contents=None)
    reduction = _REDUCTIONS.get(mode or "")
    result = target.emit("ScatterElements", x, places, updates, type=type, axis=axis, reduction=reduction)
    if mode in ("max", "min") and dtypes.is_float(x.dtype):  # runtimes may skip a NaN
        marks = [ops.cast(ops.isnan(item), "int32") for item in (x, updates)]
        return ops.where(_scatter_slices(target, marks[0], indices, marks[1], axis, "add") > 0, np.nan, result)
    return result


@rule("scatter_add")
def _scatter_add(target: Target, x: Variable, indices: Variable, updates: Variable, axis: int) -> Any:
    axis, counts, count = normalize_axis(axis, rank(x)), ops.shape(x), ops.size(indices)
    updates = ops.reshape(updates, (counts[:axis], count, counts[axis + 1 :]))
    return _scatter_slices(target, x, ops.reshape(int64(indices), (count,)), updates, axis, "add")


@rule("combine_rows")
def _combine_rows(target: Target, x: Variable, rows: Variable, updates: Variable, mode: str) -> Any:
    rows = int64(rows)
    if mode == "set":  # ONNX leaves open which repeat of an index stays, so they are all made the last
        turns = ops.iota(ops.size(rows))
        last = _scatter_slices(target, ops.broadcast_to(np.int64(0), [ops.size(x, 0)]), rows, turns, 0, "max")
        updates = ops.take(updates, ops.take(last, rows))
    return _scatter_slices(target, x, rows, updates, 0, mode)


def _backward_stops(x: Variable, starts: Any, stops: Any, axes: Sequence[int], steps: Sequence[int]) -> Any:
    """Going backwards, ONNX moves a start before the front onto it, and runtimes wrap the largest stop around."""
    first, last = known(starts), known(stops)
    if first is not None and last is not None and first.min() >= -1 and last[np.less(steps, 0)].max() < 2**31 - 1:
        return stops
    extents = ops.take(ops.shape(x), np.array(axes))
    return ops.where(np.less(steps, 0), ops.where(starts < -extents, 0, ops.minimum(stops, extents)), stops)


@rule("slice")
def _slice(target: Target, x: Variable, starts: Variable, stops: Variable, axes: Any, steps: Any) -> Any:
    starts, stops = vector(starts), vector(stops)
    if starts.shape == (0,):
        return x
    axes = axes or (steps and range(len(steps)))
    if steps and min(steps) < 0:
        stops = _backward_stops(x, starts, stops, axes, steps)
    return target.emit("Slice", x, starts, stops, *(np.array(item, np.int64) for item in (axes, steps) if item))


@rule("unslice")
def _unslice(
    target: Target, x: Variable, like: Variable, starts: Variable, stops: Variable, axes: Any, steps: Any
) -> Any:
    starts, stops = vector(starts), vector(stops)
    for number, axis in enumerate(normalize_axes(axes or range(len(type_of(starts).entries())), rank(like))):
        extent, step = ops.size(like, axis), steps[number] if steps else 1
        start, stop = starts[number : number + 1], stops[number : number + 1]
        if step == 1:
            before = ops.clip(ops.where(start < 0, start + extent, start), 0, extent)
            x = OPS["pad_axes"](x, before, extent - before - ops.size(x, axis), None, [axis], "constant")
        else:
            counts = ops.shape(x)
            zeros = ops.broadcast_to(np.zeros((), x.dtype), (counts[:axis], extent, counts[axis + 1 :]))
            x = _scatter_slices(target, zeros, ops.slice(ops.iota(extent), start, stop, [0], [step]), x, axis, None)
    return x


@rule("pad_constant")
def _pad_constant(target: Target, x: Variable, before: Variable, after: Variable, value: Variable) -> Any:
    if x.shape == ():
        return x
    before, after = vector(before), vector(after)
    widths = ops.concatenate([before, after])
    if x.dtype == dtypes.STRING:
        places = ops.reshape(ops.iota(ops.size(x)), ops.shape(x))
        flat = ops.concatenate([ops.reshape(x, [ops.size(x)]), ops.expand_dims(value, 0)])
        return ops.take(flat, OPS["pad_constant"](places, before, after, -1))
    if (fixed := known(widths)) is not None and fixed.min() >= 0:
        return target.emit("Pad", x, widths, value)
    # Runtimes differ where a crop is wider than the tensor, so it comes second.
    grown = target.emit("Pad", x, ops.maximum(widths, 0), value, type=fresh_sizes(x.dtype, rank(x)))
    return ops.slice(grown, ops.maximum(-before, 0), ops.shape(grown) + ops.minimum(after, 0))


@rule("pad_axes")
def _pad_axes(target: Target, x: Variable, before: Variable, after: Variable, value: Any, axes: Any, mode: str) -> Any:
    sides: list[Any] = [known(before), known(after)]
    if mode not in ("edge", "reflect") or not dtypes.is_float(x.dtype) or any(side is None for side in sides):
        return None
    widths = np.zeros((2, rank(x)), np.int64)
    widths[0, normalize_axes(axes, rank(x))], widths[1, normalize_axes(axes, rank(x))] = sides
    for widest, size in zip(widths.max(0, initial=0), sizes_of(x), strict=True):
        if mode == "reflect" and widest and not (isinstance(size, int) and widest < size):
            return None  # runtimes reflect only once
    return target.emit("Pad", x, widths.ravel(), mode=mode) if widths.size and widths.min() >= 0 else None


def _triangle(upper: int, target: Target, x: Variable, offset: Variable) -> Any:
    return target.emit("Trilu", x, int64(ops.reshape(offset, ())), upper=upper) if x.dtype != dtypes.STRING else None


def _blocks(op_type: str, target: Target, x: Variable, block: int, mode: str, channels_last: bool) -> Any:
    if channels_last or rank(x) != 4 or x.dtype != dtypes.FLOAT32:
        return None
    return target.emit(op_type, x, blocksize=block, mode=None if mode == "DCR" else mode)


RULES.update(
    tril=functools.partial(_triangle, 0),
    triu=functools.partial(_triangle, 1),
    depth_to_space=functools.partial(_blocks, "DepthToSpace"),
    space_to_depth=functools.partial(_blocks, "SpaceToDepth"),
)
