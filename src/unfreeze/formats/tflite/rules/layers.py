"""Products, convolutions and pooling. Images have their channels last, and filters are `(outputs, *window, inputs)`.

A quantised layer is its float form between `dequantize` and `quantize`, with the transposes outside those.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unfreeze import ops
from unfreeze.core import assumptions
from unfreeze.core.variable import Variable, rank, sizes_of
from unfreeze.formats.importing.conversions import int64
from unfreeze.formats.tflite.quantities import Quantity, outside_bodies
from unfreeze.formats.tflite.source import Source, Takes, rule


def channels_first(x: Any) -> Any:
    return ops.moveaxis(x, -1, 1)


def channels_last(x: Any) -> Any:
    return ops.moveaxis(x, 1, -1)


def _finished(node: Source, y: Any) -> Any:
    return channels_last(node.encoded(node.activation()(y), node.outputs[0]))


def _laid_out(weight: Quantity, *axes: int) -> Any:
    if not weight.is_stored:
        return ops.transpose(weight.wide, axes)
    with outside_bodies():
        return ops.transpose(weight.wide, axes)


def _bias(bias: Quantity | None) -> Any:
    if bias is None:
        return None
    return bias.wide if rank(bias.raw) == 1 else ops.reshape(bias.wide, -1)


def _sweep(node: Source, axes: str) -> dict[str, Any]:
    return {
        "strides": [node[f"stride_{axis}"] for axis in axes],
        "dilations": [node.get(f"dilation_{axis}_factor", 1) for axis in axes],
        "padding": node.padding(),
    }


def _convolved(node: Source, x: Quantity, filters: Any, bias: Quantity | None, axes: str) -> Any:
    channels, depth = sizes_of(x.raw)[-1], sizes_of(filters)[1]
    groups = channels // depth if isinstance(channels, int) and isinstance(depth, int) and depth else 1
    y = ops.conv(x.moved(channels_first), filters, _bias(bias), groups=max(groups, 1), **_sweep(node, axes))
    return _finished(node, y)


@rule("CONV_2D", takes=Takes.QUANTITIES)
def _conv(node: Source, x: Quantity, weight: Quantity, bias: Quantity | None = None) -> Any:
    return _convolved(node, x, _laid_out(weight, 0, 3, 1, 2), bias, "hw")


@rule("DEPTHWISE_CONV_2D", takes=Takes.QUANTITIES)
def _depthwise_conv(node: Source, x: Quantity, weight: Quantity, bias: Quantity | None = None) -> Any:
    return _convolved(node, x, _laid_out(weight, 3, 0, 1, 2), bias, "hw")


@rule("CONV_3D", takes=Takes.QUANTITIES)
def _conv_3d(node: Source, x: Quantity, weight: Quantity, bias: Quantity | None = None) -> Any:
    return _convolved(node, x, _laid_out(weight, 4, 3, 0, 1, 2), bias, "dhw")


@rule("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE", takes=Takes.QUANTITIES)
def _conv_transpose(node: Source, shape: Quantity, weight: Quantity, x: Quantity, bias: Quantity | None = None) -> Any:
    is_flat = node.op_type == "TRANSPOSE_CONV"
    filters = _laid_out(weight, 3, 0, 1, 2) if is_flat else _laid_out(weight, 4, 3, 0, 1, 2)
    sweep = _sweep(node, "hw" if is_flat else "dhw")
    return _finished(
        node, ops.conv_transpose(x.moved(channels_first), filters, _bias(bias), int64(shape.raw)[1:-1], **sweep)
    )


@rule("FULLY_CONNECTED", takes=Takes.QUANTITIES)
def _fully_connected(node: Source, x: Quantity, weight: Quantity, bias: Quantity | None = None) -> Any:
    assumptions.require_equal(rank(weight.raw), 2, "the rank of the weights and 2")
    width, shape = sizes_of(weight.raw)[1], x.raw.shape
    if node["keep_num_dims"] or (shape is not None and len(shape) == 2 and sizes_of(x.raw)[1] == width):
        rows = x.real
    else:
        rows = x.moved(lambda x: ops.reshape(x, [-1, width if isinstance(width, int) else ops.size(weight.raw, 1)]))
    return node.activation()(ops.linear(rows, _laid_out(weight, 1, 0), _bias(bias)))


@rule("BATCH_MATMUL", takes=Takes.QUANTITIES)
def _batch_matmul(node: Source, x: Quantity, y: Quantity) -> Any:
    def side(item: Quantity, is_transposed: bool) -> Any:
        return item.moved(lambda x: ops.swapaxes(x, -1, -2)) if is_transposed else item.real

    if node.dtype() == "int32" and x.raw.dtype == "int8":  # the plain sums of the levels' products
        x, y = (Quantity(ops.cast(item.raw, "int32")) for item in (x, y))
    return ops.matmul(side(x, node["adj_x"]), side(y, node["adj_y"]))


def _pooling(op_type: str, pool: Callable[..., Variable]) -> None:
    @rule(op_type, takes=Takes.QUANTITIES, keeps_scale=True)
    def translate(node: Source, x: Quantity) -> Any:
        window, strides = (node["filter_height"], node["filter_width"]), (node["stride_h"], node["stride_w"])
        return _finished(node, pool(x.moved(channels_first), window, strides=strides, padding=node.padding()))


_pooling("MAX_POOL_2D", ops.max_pool)
_pooling("AVERAGE_POOL_2D", ops.avg_pool)
_pooling("L2_POOL_2D", lambda x, window, **sweep: ops.sqrt(ops.avg_pool(ops.square(x), window, **sweep)))
