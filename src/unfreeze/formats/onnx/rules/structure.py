"""Shapes, and ops that move elements to places that do not depend on the data."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, rank, type_of
from unfreeze.formats.importing.constants import constant_list
from unfreeze.formats.importing.conversions import as_dtype, as_scalar
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._operands import count


@rule("Shape")
def _shape(node: Source, x: Variable) -> Any:
    return ops.shape(x)[node.get("start") or None : node.get("end")]


@rule("Size")
def _size(node: Source, x: Variable) -> Any:
    return ops.size(x)


@rule("Expand")
def _expand(node: Source, x: Variable, shape: Variable) -> Any:
    # Unlike in broadcast_to, a 1 in the shape keeps the size that x has.
    return ops.broadcast_to(x, ops.shape(ops.zeros_like(x, "bool") | ops.zeros(shape, "bool")))


@rule("Reshape")
def _reshape(node: Source, x: Variable, shape: Variable) -> Any:
    return ops.reshape(x, shape, zero_copies=not node.get("allowzero", 0))


@rule("Flatten")
def _flatten(node: Source, x: Variable) -> Any:
    return ops.flatten(x, node.get("axis", 1))


@rule("Unsqueeze")
def _unsqueeze(node: Source, x: Variable, axes: Variable | None = None) -> Any:
    return ops.expand_dims(x, node.axes(axes))


@rule("Squeeze")
def _squeeze(node: Source, x: Variable, axes: Variable | None = None) -> Any:
    return ops.squeeze(x, node.axes(axes))


@rule("Transpose")
def _transpose(node: Source, x: Variable) -> Any:
    return ops.transpose(x, node.get("perm"))


@rule("Concat")
def _concat(node: Source, *tensors: Variable) -> Any:
    return ops.concatenate(tensors, node.require("axis"))


@rule("Split")
def _split(node: Source, x: Variable, sizes: Variable | None = None) -> Any:
    axis, parts = node.get("axis", 0), node.output_count
    if (given := node.get("split") if sizes is None else sizes) is not None:
        return ops.split(x, given, axis, parts)
    if node.get("num_outputs", parts) != parts:
        raise ValueError(f"expected num_outputs to be {parts}, the number of outputs, got {node.get('num_outputs')}")
    if node.opset < 18:
        return ops.split(x, parts, axis)
    extent = ops.size(x, axis)
    chunk = (extent + (parts - 1)) // parts
    return ops.split(x, [ops.clip(extent - part * chunk, 0, chunk) for part in range(parts)], axis)


@rule("Slice")
def _slice(node: Source, x: Variable, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None) -> Any:
    if node.opset < 10:
        return ops.slice(x, node.require("starts"), node.require("ends"), node.get("axes"))
    axes, steps = constant_list(axes), constant_list(steps)
    if steps and min(steps) < 0:  # going backwards from before the front, Python takes nothing and ONNX the front
        fronts = ops.stack([-ops.size(x, axis) for axis in axes or range(len(steps))])
        starts = ops.maximum(as_dtype(starts, dtypes.INT64), fronts)
    return ops.slice(x, starts, ends, axes, steps)


@rule("Pad")
def _pad(node: Source, x: Variable, pads: Any = None, value: Any = None, axes: Variable | None = None) -> Any:
    mode, chosen = node.get("mode", "constant"), constant_list(axes)
    if node.opset < 11:
        pads, value = node.require("pads"), node.get("value")
    else:
        value = None if value is None or value.shape == (0,) else as_scalar(value)
        if pads is not None and not all(isinstance(width, int) for width in type_of(pads).contents or [None]):
            return ops.pad(x, ops.transpose(ops.reshape(pads, [2, -1])), mode, value, chosen)
        pads = constant_list(pads) or []
    half = rank(x) if chosen is None else len(chosen)
    if len(pads) != 2 * half:
        raise ValueError(f"expected {2 * half} pads, two for each axis, got {len(pads)}")
    return ops.pad(x, list(zip(pads[:half], pads[half:], strict=True)), mode, value, chosen) if half else x


@rule("Tile")
def _tile(node: Source, x: Variable, repeats: Variable) -> Any:
    if x.shape is not None and type_of(repeats).static_shape not in (None, (len(x.shape),)):
        raise ValueError(f"expected one count for each of {len(x.shape)} axes, got shape {repeats.shape}")
    return ops.tile(x, repeats)


@rule("Trilu")
def _trilu(node: Source, x: Variable, offset: Variable | None = None) -> Any:
    return (ops.triu if node.get("upper", 1) else ops.tril)(x, 0 if offset is None else count(offset))


@rule("DepthToSpace", "SpaceToDepth")
def _move_blocks(node: Source, x: Variable) -> Any:
    move = ops.depth_to_space if node.op_type == "DepthToSpace" else ops.space_to_depth
    return move(x, node.require("blocksize"), node.get("mode", "DCR"))


@rule("ReverseSequence")
def _reverse_sequence(node: Source, x: Variable, lengths: Variable) -> Any:
    return ops.reverse_sequence(x, lengths, node.get("time_axis", 0), node.get("batch_axis", 1))
