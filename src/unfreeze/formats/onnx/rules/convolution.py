"""Convolution, pooling and their adjoints."""

from __future__ import annotations

import math
from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable, rank, type_of
from unfreeze.formats.importing.constants import constant_list
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._reading import convolving, pooling, sliding
from unfreeze.ops.images.sampling import interpolated
from unfreeze.ops.nn.windows import per_axis
from unfreeze.ops.shapes.coordinates import extents, flat_positions


@rule("Conv")
def _conv(node: Source, x: Variable, weight: Variable, bias: Variable | None = None) -> Any:
    return ops.conv(x, weight, bias, **convolving(node, weight))


@rule("ConvTranspose")
def _conv_transpose(node: Source, x: Variable, weight: Variable, bias: Variable | None = None) -> Any:
    settings, size = convolving(node, weight), node.get("output_shape") or None
    if size:  # it overrides the pads, and some files list the batch and the channels too
        size, settings["padding"] = size[2 - rank(weight) :], "same" if settings["padding"] == "same" else "same_lower"
    return ops.conv_transpose(x, weight, bias, size, output_padding=node.get("output_padding") or 0, **settings)


def _per_axis(settings: dict[str, Any], count: int) -> list[tuple[int, int, int, int]]:
    """The stride, dilation and two paddings of each axis."""
    columns = (per_axis(settings[name], count, name) for name in ("strides", "dilations", "padding"))
    return [(step, gap, *per_axis(pad, 2, "pads")) for step, gap, pad in zip(*columns, strict=True)]


def _place_count(extent: Any, taps: Any, step: int, gap: int, before: int, after: int) -> Any:
    return (extent + before + after - (taps - 1) * gap - 1) // step + 1


@rule("DeformConv")
def _deform_conv(
    node: Source,
    x: Variable,
    weight: Variable,
    offset: Variable,
    bias: Variable | None = None,
    mask: Variable | None = None,
) -> Any:
    settings, parts, count = convolving(node, weight), node.get("offset_group", 1), rank(x) - 2
    (batch, channels, *spatial), (filters, depth, *window) = extents(x), extents(weight)
    axes, groups = _per_axis(settings, count), settings["groups"]
    places = [_place_count(extent, taps, *axis) for extent, taps, axis in zip(spatial, window, axes, strict=True)]
    images, taps = batch * parts, ops.size(weight, range(2, count + 2))
    shifts = ops.cast(ops.reshape(offset, (images, *window, count, *places)), "float64")
    points = []
    for number, (step, gap, before, _) in enumerate(axes):  # each is (images, *window, *places)
        tap = ops.expand_dims(ops.iota(window[number]), range(number + 1 - 2 * count, 0))
        start = ops.expand_dims(ops.iota(places[number]), range(number + 1 - count, 0))
        points.append(ops.cast(tap * gap + start * step - before, "float64") + ops.take(shifts, number, count + 1))
    read = interpolated(ops.reshape(x, (images, channels // parts, *spatial)), points)
    if mask is not None:
        read = read * ops.reshape(mask, (images, *window, *places, 1))
    columns = ops.reshape(ops.moveaxis(read, -1, 1), (batch, groups, depth * taps, math.prod(places)))
    product = ops.reshape(weight, (groups, filters // groups, depth * taps)) @ columns
    result = ops.reshape(product, (batch, filters, *places))
    return result if bias is None else result + ops.expand_dims(bias, range(-count, 0))


@rule("Col2Im")
def _col2im(node: Source, x: Variable, image_shape: Variable, block_shape: Variable) -> Any:
    settings, window = sliding(node), constant_list(block_shape)
    image = constant_list(image_shape) if type_of(image_shape).contents is None else image_shape
    places = [_place_count(image[n], window[n], *axis) for n, axis in enumerate(_per_axis(settings, len(window)))]
    blocks = ops.reshape(x, (ops.size(x, 0), ops.size(x, 1) // math.prod(window), *window, *places))
    return ops.col2im(blocks, image, **settings)


@rule("MaxPool")
def _max_pool(node: Source, x: Variable) -> Any:
    column_major = node.get("storage_order", 0)
    if not node.wants(1):
        return ops.max_pool(x, **pooling(node))
    largest, indices = ops.max_pool_with_indices(x, **pooling(node))
    batch, channels, *spatial = extents(x)
    if column_major:
        places = [indices // math.prod(spatial[axis + 1 :]) % extent for axis, extent in enumerate(spatial)]
        indices = flat_positions(places[::-1], spatial[::-1])
    planes = ops.reshape(ops.iota(batch * channels), (batch, channels, *[1] * len(spatial)))
    return largest, indices + planes * math.prod(spatial)


@rule("AveragePool")
def _average_pool(node: Source, x: Variable) -> Any:
    return ops.avg_pool(x, count_padding=bool(node.get("count_include_pad", 0)), **pooling(node))


@rule("LpPool")
def _lp_pool(node: Source, x: Variable) -> Any:
    return ops.lp_pool(x, p=node.get("p", 2), **pooling(node))


@rule("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Source, x: Variable) -> Any:
    return (ops.mean if node.op_type == "GlobalAveragePool" else ops.max)(x, range(2, rank(x)), keepdims=True)


@rule("GlobalLpPool")
def _global_lp_pool(node: Source, x: Variable) -> Any:
    return ops.norm(x, range(2, rank(x)), True, ord=node.get("p", 2))


@rule("MaxUnpool")
def _max_unpool(node: Source, x: Variable, indices: Variable, output_shape: Variable | None = None) -> Any:
    window = node.require("kernel_shape")
    axes = zip(extents(x)[2:], window, _per_axis(sliding(node), len(window)), strict=True)
    spatial = [(places - 1) * step + taps - before - after for places, taps, (step, _, before, after) in axes]
    if output_shape is not None:
        spatial = [output_shape[axis + 2] for axis in range(len(window))]
    shape = [*extents(x)[:2], *spatial]
    canvas = ops.broadcast_to(node.literal(0, x.dtype), (math.prod(shape),))
    return ops.reshape(ops.scatter(canvas, ops.reshape(indices, (-1,)), ops.reshape(x, (-1,))), shape)
