"""The ops of ONNX Runtime's highest level of optimisation, which keep channels in blocks of a vector's width.

Such a tensor declares the shape (batch, channels, height, width), but its elements are in the order
(batch, blocks, height, width, channels of a block). Standard ops between these rely on that, so the rules keep it.
"""

from __future__ import annotations

import functools
from typing import Any

from unfreeze import ops
from unfreeze.core import assumptions
from unfreeze.core.variable import Variable, sizes_of
from unfreeze.formats.onnx.channel_blocks import DOMAIN
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._reading import convolving, one_of, pooling
from unfreeze.formats.onnx.rules.fused_layers import finished_conv

blocked = functools.partial(rule, domain=DOMAIN)


def _block(node: Source) -> int:
    if not node.scope.channel_block:
        raise NotImplementedError("only stored weights and inputs of known rank are supported")
    return node.scope.channel_block


def _plain(node: Source, x: Variable) -> Any:
    block = _block(node)
    batch, channels, height, width = (ops.size(x, axis) for axis in range(4))
    parts = ops.reshape(x, (batch, channels // block, height, width, block))
    return ops.reshape(ops.moveaxis(parts, 4, 2), (batch, channels, height, width))


def _in_blocks(node: Source, x: Any) -> Any:
    block = _block(node)
    batch, channels, height, width = (ops.size(x, axis) for axis in range(4))
    parts = ops.reshape(x, (batch, channels // block, block, height, width))
    return ops.reshape(ops.moveaxis(parts, 2, 4), (batch, channels, height, width))


@blocked("ReorderInput")
def _reorder_input(node: Source, x: Variable) -> Any:
    x = ops.moveaxis(x, -1, 1) if node.get("channels_last", 0) else x
    return _in_blocks(node, ops.pad(x, (0, -ops.size(x, 1) % _block(node)), axes=(1,)))


@blocked("ReorderOutput")
def _reorder_output(node: Source, x: Variable) -> Any:
    result = _plain(node, x)[:, : node.require("channels")]
    return ops.moveaxis(result, 1, -1) if node.get("channels_last", 0) else result


@blocked("Conv")
def _conv(
    node: Source, x: Variable, weight: Variable, bias: Variable | None = None, addend: Variable | None = None
) -> Any:
    """A filter keeps its outputs in blocks, and its inputs too if they fill one. So few inputs are not in blocks."""
    block, settings = _block(node), convolving(node, weight)
    outputs, inputs, height, width = shape = [assumptions.fixed(size) for size in sizes_of(weight)]
    inner = block if inputs >= block else 1
    parts = ops.reshape(weight, (outputs // block, inputs // inner, height, width, inner, block))
    filters = ops.reshape(ops.transpose(parts, (0, 5, 1, 4, 2, 3)), shape)
    image = _plain(node, x) if inputs * settings["groups"] >= block else x
    y = ops.conv(image, filters, bias, **settings)
    return _in_blocks(node, finished_conv(node, y, None if addend is None else _plain(node, addend)))


@blocked("MaxPool")
def _max_pool(node: Source, x: Variable) -> Any:
    node.ignore("storage_order")  # of indices, which this op does not give
    return _in_blocks(node, ops.max_pool(_plain(node, x), **pooling(node)))


@blocked("AveragePool")
def _average_pool(node: Source, x: Variable) -> Any:
    count_padding = bool(node.get("count_include_pad", 0))
    return _in_blocks(node, ops.avg_pool(_plain(node, x), count_padding=count_padding, **pooling(node)))


@blocked("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Source, x: Variable) -> Any:
    """For a single pixel, both orders are the same."""
    return (ops.mean if node.op_type == "GlobalAveragePool" else ops.max)(_plain(node, x), (2, 3), keepdims=True)


@blocked("Upsample")
def _upsample(node: Source, x: Variable) -> Any:
    method: Any = one_of(node, "mode", {"nearest": "nearest", "linear": "linear"})
    coordinates, scale = node.get("coordinate_transformation_mode", "asymmetric"), node.require("scales")[2:]
    y = ops.resize(_plain(node, x), scale=scale, axes=(2, 3), method=method, coordinates=coordinates, rounding="floor")
    return _in_blocks(node, y)
