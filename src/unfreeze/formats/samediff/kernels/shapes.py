"""Shapes, joining and splitting, slices, padding and blocks."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.types import normalize_axes
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.conversions import as_dtype, as_scalar
from unfreeze.formats.importing.strided_slice import strided_slice
from unfreeze.formats.samediff.settings import as_indices, as_sizes, axes_from, number_from
from unfreeze.formats.samediff.table import (
    B,
    D,
    I,
    Is,
    MaybeI,
    T,
    backward,
    dtype_of,
    kernel,
    pull_back,
)

_C_ORDER, _F_ORDER = ord("c"), ord("f")


@kernel("broadcast_to")
def broadcast_to(x: Variable, shape: Variable) -> Any:
    return ops.broadcast_to(x, as_sizes(shape))


@kernel("broadcast_dynamic_shape")
def broadcast_dynamic_shape(x: Variable, y: Variable) -> Any:
    return as_dtype(borrowed.broadcast_shape(as_sizes(x), as_sizes(y)), x.dtype)


@kernel("expand_dims")
def expand_dims(x: Variable, given: Variable | None = None, *, axis: MaybeI = None) -> Any:
    return ops.expand_dims(x, number_from(given, 0) if axis is None else axis)


@kernel("squeeze")
def squeeze(x: Variable, given: Variable | None = None, *, axes: Is = ()) -> Any:
    return ops.squeeze(x, axes or axes_from(given, ()) or None)


@kernel("flatten")
def flatten(first: Variable, *others: Variable, order: I = _C_ORDER) -> Any:
    parts = [ops.transpose(x) if abs(order) == _F_ORDER else x for x in (first, *others)]
    return ops.concatenate([ops.reshape(as_dtype(x, first.dtype), -1) for x in parts])


@kernel("flatten_2d")
def flatten_2d(x: Variable, *, axis: I = 1) -> Any:
    return ops.flatten(x, axis)


@kernel("permute", "transpose")
def permute(x: Variable, given: Variable | None = None, *, axes: Is = ()) -> Any:
    return ops.transpose(x, axes_from(given, axes) or None)


@kernel("reshape")
def reshape(x: Variable, given: Variable | None = None, *, shape: Is = ()) -> Any:
    order, listed = (-shape[0], shape[1:]) if shape and -shape[0] in (_C_ORDER, _F_ORDER) else (_C_ORDER, shape)
    wanted = listed if given is None else as_sizes(given)
    return ops.reshape(x, wanted) if order == _C_ORDER else ops.transpose(ops.reshape(ops.transpose(x), wanted[::-1]))


@kernel("reshapeas")
def reshapeas(x: Variable, like: Variable) -> Any:
    return ops.reshape(x, ops.shape(like))


@kernel("rank")
def rank_of(x: Variable) -> Any:
    return ops.cast(ops.size(ops.shape(x)), dtypes.INT32)


@kernel("shape_of")
def shape_of(x: Variable, *, number: MaybeI = None, dtype: D = None) -> Any:
    return as_dtype(ops.shape(x), dtype if number is None else dtype_of(number))


@kernel("shapes_of")
def shapes_of(*tensors: Variable) -> Any:
    return [ops.shape(x) for x in tensors]


@kernel("size")
def size(x: Variable, *, dtype: D = None) -> Any:
    return as_dtype(ops.size(x), dtype)


@kernel("size_at")
def size_at(x: Variable, *, axis: I) -> Any:
    return ops.size(x, axis)


def _tiled_to(x: Variable, shape: Any) -> Any:
    sizes = ops.shape(ops.expand_dims(x, range(len(shape) - rank(x))))
    return ops.reshape(ops.tile(x, [wanted // sizes[axis] for axis, wanted in enumerate(shape)]), shape)


@kernel("tile_to_shape")
def tile_to_shape(x: Variable, *, shape: Is) -> Any:
    return _tiled_to(x, shape)


@kernel("tile_to_shape_bp")
def tile_to_shape_bp(x: Variable, gradient: Variable) -> Any:
    return pull_back(functools.partial(_tiled_to, shape=list(ops.shape(gradient))), [x], [gradient])


@kernel("tile")
def tile(x: Variable, given: Variable | None = None, *, repeats: Is = ()) -> Any:
    return ops.tile(x, repeats if given is None else as_sizes(given))


backward("tile_bp", tile, outputs=1)


@kernel("repeat")
def repeat(x: Variable, *, repeats: Is, axis: I) -> Any:
    return ops.repeat(x, repeats[0] if len(repeats) == 1 else list(repeats), axis)


@kernel("reverse")
def reverse(x: Variable, given: Variable | None = None, *, axes: Is = ()) -> Any:
    return ops.flip(x, axes_from(given, axes))


backward("reverse_bp", reverse, outputs=1)


@kernel("reverse_sequence")
def reverse_sequence(x: Variable, lengths: Variable, *, axis: I, batch_axis: I = 0) -> Any:
    return ops.reverse_sequence(x, as_sizes(lengths), axis, batch_axis)


@kernel("roll")
def roll(
    x: Variable, shifts: Variable | None = None, given: Variable | None = None, *, shift: I = 0, axes: Is = ()
) -> Any:
    return ops.roll(x, shift if shifts is None else as_sizes(shifts), axes_from(given, axes) or None)


def _joined(*tensors: Variable, axis: int) -> Any:
    # ND4J skips empty arrays whatever their shape, and reads scalars as vectors.
    parts = [x for x in tensors if 0 not in (x.shape or ())] or list(tensors)
    if (shape := parts[0].shape) and all(x.shape and len(x.shape) == len(shape) for x in tensors):
        others = [
            sizes
            for at, sizes in enumerate(zip(*(x.shape or () for x in tensors), strict=True))
            if at != axis % len(shape)
        ]
        if all(len({size for size in sizes if isinstance(size, int)}) <= 1 for sizes in others):
            parts = list(tensors)  # the empty ones fit, and count where the others turn out empty too
    return ops.concatenate([as_dtype(ops.reshape(x, 1) if x.shape == () else x, parts[0].dtype) for x in parts], axis)


@kernel("concat")
def concat(first: Variable, *others: Variable, axis: I = 0, axis_is_last_input: B = False) -> Any:
    if axis_is_last_input:
        return _joined(first, *others[:-1], axis=number_from(others[-1], axis))
    return _joined(first, *others, axis=axis)


@kernel("concat_bp")
def concat_bp(first: Variable, *others: Variable, axis: I = 0, axis_is_last_input: B = False) -> Any:
    *tensors, gradient = first, *(others[:-1] if axis_is_last_input else others)
    axis = number_from(others[-1] if axis_is_last_input else None, axis)
    return pull_back(functools.partial(_joined, axis=axis), tensors, [gradient])


@kernel("stack")
def stack(first: Variable, *others: Variable, axis: I = 0) -> Any:
    return ops.stack([as_dtype(x, first.dtype) for x in (first, *others)], axis)


@kernel("parallel_stack")
def parallel_stack(first: Variable, *others: Variable) -> Any:
    return stack(first, *others)


@kernel("unstack")
def unstack(x: Variable, *, axis: I = 0, count: MaybeI = None) -> Any:
    is_known = x.shape is not None and isinstance(x.shape[normalize_axes(axis, len(x.shape))[0]], int)
    return ops.unstack(x, axis, None if is_known else count)


@kernel("split")
def split(x: Variable, given: Variable | None = None, *, count: I, axis: MaybeI = None) -> Any:
    if given is not None and x.shape == ():  # TensorFlow's order
        x, given = given, x
    return ops.split(x, count, number_from(given, 0) if axis is None else axis)


@kernel("split_v")
def split_v(x: Variable, sizes: Variable, given: Variable | None = None, *, axis: MaybeI = None) -> Any:
    return ops.split(x, as_sizes(sizes), number_from(given, 0) if axis is None else axis)


@kernel("slice")
def slice_by_size(
    x: Variable, begin: Variable | None = None, lengths: Variable | None = None, *, bounds: Is = ()
) -> Any:
    if begin is None or lengths is None:
        starts, counts = np.array(bounds, np.int64).reshape(2, -1)
    else:
        starts, counts = (as_dtype(as_sizes(item), dtypes.INT64) for item in (begin, lengths))
    return borrowed.slice_by_size(x, starts, counts)


backward("slice_bp", slice_by_size, outputs=1)


@kernel("strided_slice")
def strided(
    x: Variable,
    begin: Variable | None = None,
    end: Variable | None = None,
    strides: Variable | None = None,
    *,
    begin_mask: I = 0,
    ellipsis_mask: I = 0,
    end_mask: I = 0,
    new_axis_mask: I = 0,
    shrink_axis_mask: I = 0,
    bounds: Is = (),
) -> Any:
    if begin is None or end is None:
        if len(bounds) % 3:
            raise OpError(f"expected begin, end and strides of one length after the five masks, got {bounds}")
        starts, stops, steps = np.array(bounds, np.int64).reshape(3, -1).tolist()
    else:
        starts, stops = as_sizes(begin), as_sizes(end)
        steps = [1] * len(list(starts)) if strides is None else axes_from(strides, ())
    return strided_slice(
        x,
        starts,
        stops,
        steps,
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )


@kernel("strided_slice_bp", arguments_of=strided)
def strided_slice_bp(x: Variable, gradient: Variable, *bounds: Variable, **arguments: Any) -> Any:
    return pull_back(lambda x: strided(x, *bounds, **arguments), [x], [gradient])


@kernel("pad")
def pad(x: Variable, widths: Variable, given: Variable | None = None, *, mode: I = 0, value: T = 0.0) -> Any:
    if mode not in (0, 1, 2):
        raise OpError(f"expected the mode 0 (constant), 1 (reflect) or 2 (symmetric), got {mode}")
    if mode:
        return mirror_pad(x, widths, mode=mode - 1)
    return ops.pad(
        x, as_indices(widths), value=as_dtype(np.array(value) if given is None else as_scalar(given), x.dtype)
    )


@kernel("mirror_pad")
def mirror_pad(x: Variable, widths: Variable, *, mode: I = 0) -> Any:
    return ops.pad(x, as_indices(widths), "symmetric" if mode else "reflect")


@kernel("space_to_depth")
def space_to_depth(x: Variable, *, block: I, channels_last: I = 0) -> Any:
    return ops.space_to_depth(x, block, channels_last=bool(channels_last))


@kernel("depth_to_space")
def depth_to_space(x: Variable, *, block: I, channels_last: I = 0) -> Any:
    return ops.depth_to_space(x, block, channels_last=bool(channels_last))


@kernel("space_to_batch")
def space_to_batch(x: Variable, widths: Variable, *, block: I) -> Any:
    return borrowed.padded_to_batch(x, [block, block], as_indices(widths))


@kernel("space_to_batch_nd")
def space_to_batch_nd(x: Variable, blocks: Variable, widths: Variable) -> Any:
    return borrowed.padded_to_batch(x, axes_from(blocks, ()), as_indices(widths))


@kernel("batch_to_space")
def batch_to_space(x: Variable, crops: Variable, *, block: I) -> Any:
    return borrowed.cropped_to_space(x, [block, block], as_dtype(crops, dtypes.INT64))


@kernel("batch_to_space_nd")
def batch_to_space_nd(x: Variable, blocks: Variable, crops: Variable) -> Any:
    return borrowed.cropped_to_space(x, axes_from(blocks, ()), as_dtype(crops, dtypes.INT64))
