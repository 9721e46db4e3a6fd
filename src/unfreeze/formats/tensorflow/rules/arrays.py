"""Shapes, fills, joining and splitting, slices, padding and blocks."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core.variable import Variable, rank, sizes_of, type_of
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.constants import constant_list, constant_scalar
from unfreeze.formats.importing.conversions import as_dtype, as_scalar, choice, int64
from unfreeze.formats.importing.strided_slice import strided_slice
from unfreeze.formats.tensorflow.idioms import conjugate, plain_rules, pull_back
from unfreeze.formats.tensorflow.source import Source, rule

plain_rules(
    ZerosLike=ops.zeros_like,
    OnesLike=ops.ones_like,
    BroadcastTo=ops.broadcast_to,
    Tile=ops.tile,
    Range=lambda start, stop, step: ops.arange(as_scalar(start), as_scalar(stop), as_scalar(step)),
    LinSpace=ops.linspace,
    Rank=lambda x: ops.cast(ops.size(ops.shape(x)), "int32"),
    ExpandDims=lambda x, axis: ops.expand_dims(x, constant_scalar(axis)),
    Transpose=lambda x, axes: ops.transpose(x, constant_list(axes)),
    ConjugateTranspose=lambda x, axes: conjugate(ops.transpose(x, constant_list(axes))),
    Reverse=lambda x, chosen: ops.flip(x, np.flatnonzero(constant_list(chosen)).tolist()),
    ReverseV2=lambda x, axes: ops.flip(x, constant_list(axes)),
    Roll=lambda x, shifts, axes: ops.roll(x, ops.reshape(shifts, -1), constant_list(axes)),
    Concat=lambda axis, *parts: ops.concatenate(parts, constant_scalar(axis)),
    ConcatV2=lambda *inputs: ops.concatenate(inputs[:-1], constant_scalar(inputs[-1])),
    Slice=lambda x, starts, counts: borrowed.slice_by_size(x, int64(starts), int64(counts)),
    BroadcastArgs=lambda x, y: as_dtype(borrowed.broadcast_shape(x, y), x.dtype),
    SpaceToBatchND=lambda x, blocks, widths: borrowed.padded_to_batch(x, constant_list(blocks), widths),
    BatchToSpaceND=lambda x, blocks, crops: borrowed.cropped_to_space(x, constant_list(blocks), crops),
)


@rule("Shape", "ShapeN")
def _shape(node: Source, *tensors: Variable) -> Any:
    return [as_dtype(ops.shape(x), node.dtype("out_type", "int32")) for x in tensors]


@rule("Size")
def _size(node: Source, x: Variable) -> Any:
    return as_dtype(ops.size(x), node.dtype("out_type", "int32"))


@rule("Reshape")
def _reshape(node: Source, x: Variable, shape: Variable) -> Any:
    shape = ops.reshape(shape, 1) if shape.shape == () else shape
    if {0, -1} <= set(type_of(shape).contents or ()):  # TensorFlow works out the -1 from the sizes that are not 0
        rest = ops.prod(ops.maximum(ops.shape(x), 1)) // ops.prod(ops.maximum(int64(shape), 1))
        shape = ops.where(ops.equal(shape, -1), rest, int64(shape))
    return ops.reshape(x, shape)


@rule("EnsureShape")
def _ensure_shape(node: Source, x: Variable) -> Any:
    wanted = node.get("shape")
    if wanted is None:
        return x
    if x.shape is not None and len(x.shape) != len(wanted):
        raise OpError(f"expected the shape {wanted}, got {x.shape}")
    if x.shape is not None and all(size in (None, actual) for size, actual in zip(wanted, x.shape, strict=True)):
        return x
    actual, known = ops.reshape(ops.shape(x), len(wanted)), np.array([size or 0 for size in wanted], np.int64)
    sizes = [actual[axis] if size is None else size for axis, size in enumerate(wanted)]
    fits = ops.equal(actual, known) | np.array([size is None for size in wanted], bool)
    return ops.reshape(ops.check(x, fits, f"expected the shape {wanted}"), sizes)


@rule("BroadcastGradientArgs")
def _broadcast_gradient_args(node: Source, x: Variable, y: Variable) -> Any:
    """The axes along which each of two shapes may have been repeated."""
    length = ops.maximum(ops.size(x), ops.size(y))
    padded = [ops.pad(shape, (length - ops.size(shape), 0), value=1) for shape in (x, y)]
    differ = ops.any(ops.not_equal(*padded)) | ops.not_equal(ops.size(x), ops.size(y))
    return [as_dtype(ops.argwhere(ops.equal(shape, 1) & differ)[:, 0], x.dtype) for shape in padded]


@rule("ConcatOffset")
def _concat_offset(node: Source, axis: Variable, *shapes: Variable) -> Any:
    length = ops.size(shapes[0])
    chosen = ops.one_hot(int64(axis) % length, length, dtype=shapes[0].dtype)
    return ops.unstack(ops.cumsum(ops.stack(shapes) * chosen, exclusive=True), 0, len(shapes))


@rule("Fill")
def _fill(node: Source, shape: Variable, value: Variable) -> Any:
    return ops.full(shape, as_scalar(value))


@rule("Empty")
def _empty(node: Source, shape: Variable) -> Any:
    node.ignore("init")
    return ops.zeros(shape, node.dtype("dtype"))


@rule("OneHot")
def _one_hot(node: Source, indices: Variable, depth: Variable, on: Variable, off: Variable) -> Any:
    return ops.where(ops.one_hot(indices, depth, node.get("axis", -1), "bool"), on, off)


@rule("RaggedRange")
def _ragged_range(node: Source, starts: Variable, stops: Variable, steps: Variable) -> Any:
    spans = ops.cast(stops, "float64") - ops.cast(starts, "float64")
    steps = ops.check(steps, ops.not_equal(steps, 0), "expected steps other than 0")
    counts = ops.reshape(ops.cast(ops.maximum(ops.ceil(spans / ops.cast(steps, "float64")), 0), "int64"), -1)
    splits, rows = ops.pad(ops.cumsum(counts), (1, 0)), ops.repeat(ops.iota(ops.size(counts)), counts)
    first, step = (ops.take(ops.broadcast_to(item, ops.shape(counts)), rows) for item in (starts, steps))
    places = ops.iota(ops.size(rows)) - ops.take(splits, rows)
    return as_dtype(splits, node.dtype("Tsplits", "int64")), first + step * as_dtype(places, starts.dtype)


@rule("UnravelIndex")
def _unravel_index(node: Source, indices: Variable, shape: Variable) -> Any:
    indices = ops.check(indices, (indices >= 0) & (indices < ops.prod(shape)), "expected indices inside the shape")
    strides = ops.cumprod(shape, exclusive=True, reverse=True)
    return ops.moveaxis(indices[..., None] // strides % shape, -1, 0)


@rule("Squeeze")
def _squeeze(node: Source, x: Variable) -> Any:
    return ops.squeeze(x, node.get("squeeze_dims") or None)


@rule("Pack")
def _pack(node: Source, *parts: Variable) -> Any:
    return ops.stack(parts, node.get("axis", 0))


@rule("Unpack")
def _unpack(node: Source, x: Variable) -> Any:
    return ops.unstack(x, node.get("axis", 0), node.require("num"))


@rule("ParallelConcat")
def _parallel_concat(node: Source, *parts: Variable) -> Any:
    node.ignore("shape")
    return ops.concatenate(parts)


@rule("Split")
def _split(node: Source, axis: Variable, x: Variable) -> Any:
    return ops.split(x, node.require("num_split"), constant_scalar(axis))


@rule("SplitV")
def _split_v(node: Source, x: Variable, sizes: Variable, axis: Variable) -> Any:
    return ops.split(x, sizes, constant_scalar(axis), node.require("num_split"))


@rule("ReverseSequence")
def _reverse_sequence(node: Source, x: Variable, lengths: Variable) -> Any:
    return ops.reverse_sequence(x, lengths, node.require("seq_dim"), node.get("batch_dim", 0))


@rule("StridedSlice")
def _strided_slice(node: Source, x: Variable, begin: Variable, end: Variable, strides: Variable) -> Any:
    names = (f"{kind}_mask" for kind in ("begin", "end", "ellipsis", "new_axis", "shrink_axis"))
    return strided_slice(x, begin, end, constant_list(strides), **{name: node.get(name, 0) for name in names})


@rule("TensorStridedSliceUpdate")
def _strided_slice_update(node: Source, x: Variable, *inputs: Variable) -> Any:
    *bounds, values = inputs
    places = _strided_slice(node, ops.reshape(ops.iota(ops.size(x)), ops.shape(x)), *bounds)
    return ops.reshape(ops.scatter(ops.reshape(x, -1), places, values), ops.shape(x))


@rule("StridedSliceGrad")
def _strided_slice_grad(node: Source, shape: Variable, *inputs: Variable) -> Any:
    return _strided_slice_update(node, ops.zeros(shape, inputs[-1].dtype), *inputs)


@rule("Pad", "PadV2")
def _pad(node: Source, x: Variable, widths: Variable, value: Variable | None = None) -> Any:
    return x if x.shape == () else ops.pad(x, widths, value=None if value is None else as_scalar(value))


@rule("MirrorPad")
def _mirror_pad(node: Source, x: Variable, widths: Variable) -> Any:
    mode: Any = choice(node, "mode", {"REFLECT": "reflect", "SYMMETRIC": "symmetric"})
    return x if x.shape == () else ops.pad(x, widths, mode)


@rule("MirrorPadGrad")
def _mirror_pad_grad(node: Source, g: Variable, widths: Variable) -> Any:
    return pull_back(lambda x: _mirror_pad(node, x, widths), [ops.zeros_like(ops.pad(g, -widths))], g)


@rule("SpaceToBatch")
def _space_to_batch(node: Source, x: Variable, widths: Variable) -> Any:
    return borrowed.padded_to_batch(x, [node.require("block_size")] * 2, widths)


@rule("BatchToSpace")
def _batch_to_space(node: Source, x: Variable, crops: Variable) -> Any:
    return borrowed.cropped_to_space(x, [node.require("block_size")] * 2, crops)


def _channels_last(node: Source) -> bool:
    return choice(node, "data_format", {"NHWC": True, "NCHW": False}, "NHWC")


@rule("SpaceToDepth")
def _space_to_depth(node: Source, x: Variable) -> Any:
    return ops.space_to_depth(x, node.require("block_size"), channels_last=_channels_last(node))


@rule("DepthToSpace")
def _depth_to_space(node: Source, x: Variable) -> Any:
    return ops.depth_to_space(x, node.require("block_size"), channels_last=_channels_last(node))


@rule("DataFormatDimMap")
def _data_format_dim_map(node: Source, axes: Variable) -> Any:
    source, target = node.get("src_format", "NHWC"), node.get("dst_format", "NCHW")
    return ops.take(np.array([target.index(letter) for letter in source], axes.dtype), axes)


@rule("DataFormatVecPermute")
def _data_format_vec_permute(node: Source, x: Variable) -> Any:
    source, target = node.get("src_format", "NHWC"), node.get("dst_format", "NCHW")
    if rank(x) and sizes_of(x)[0] == len(source) - 2:
        source, target = (layout.replace("N", "").replace("C", "") for layout in (source, target))
    return ops.take(x, [source.index(letter) for letter in target])
