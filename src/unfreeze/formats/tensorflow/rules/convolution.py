"""Convolution, pooling and patches in both layouts. Filters are `(*window, inputs, outputs)`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import assumptions
from unfreeze.core.variable import Variable, rank, sizes_of, type_of
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.constants import constant_list
from unfreeze.formats.importing.conversions import as_dtype, choice
from unfreeze.formats.tensorflow.idioms import pull_back, require_ranks
from unfreeze.formats.tensorflow.source import Source, rule

_CHANNELS_LAST = dict.fromkeys(["NHWC", "NDHWC", "CHANNELS_LAST"], True)
_CHANNELS_LAST |= dict.fromkeys(["NCHW", "NCDHW", "CHANNELS_FIRST"], False)


class _Layout:
    """Translates between a node's attributes, which cover all axes in its layout, and the options of our ops."""

    def __init__(self, node: Source) -> None:
        self.node, self.is_last = node, choice(node, "data_format", _CHANNELS_LAST, "NHWC")
        self.spatial_axes = slice(1, -1) if self.is_last else slice(2, None)

    def enter(self, x: Variable) -> Any:
        return ops.moveaxis(x, -1, 1) if self.is_last else x

    def leave(self, x: Variable) -> Any:
        return ops.moveaxis(x, 1, -1) if self.is_last else x

    def is_spatial(self, values: Sequence[Any], neutral: Any = 1) -> bool:
        return len(values) > 2 and values[0] == values[-1 if self.is_last else 1] == neutral

    def spatial(self, name: str, values: Sequence[Any] | None = None, neutral: Any = 1) -> Any:
        values = self.node.require(name) if values is None else values
        if not self.is_spatial(values, neutral):
            raise OpError(f"expected {name} to be {neutral} for the batch and the channels, got {values}")
        return values[self.spatial_axes]

    def padding(self) -> Any:
        widths = self.node.get("explicit_paddings", [])
        if (padding := choice(self.node, "padding", {"VALID": 0, "SAME": "same", "EXPLICIT": None})) is not None:
            return padding
        return self.spatial("explicit_paddings", list(zip(widths[::2], widths[1::2], strict=True)), (0, 0))

    def sweep(self, dilations: str = "dilations") -> dict[str, Any]:
        spacing = self.spatial(dilations) if self.node.get(dilations) else 1
        return {"strides": self.spatial("strides"), "padding": self.padding(), "dilations": spacing}


def _filters(node: Source, weight: Variable, channels: Any) -> tuple[Any, int]:
    """The weight as `conv` takes it, and the number of groups for an image of that many channels."""
    count = rank(weight) - 2
    inputs, outputs = sizes_of(weight)[-2:]
    if node.op_type.startswith("Depthwise"):
        groups = assumptions.fixed(inputs)
        weight = ops.reshape(weight, [ops.shape(weight)[:-2], 1, groups * assumptions.fixed(outputs)])
    else:  # if a size is unknown and there are groups after all, `conv` reports it
        groups = channels // inputs if isinstance(channels, int) and isinstance(inputs, int) and inputs else 1
    return ops.transpose(weight, (count + 1, count, *range(count))), node.get("groups", max(groups, 1))


@rule("Conv2D", "Conv3D", "Conv", "DepthwiseConv2dNative")
def _conv(node: Source, x: Variable, weight: Variable) -> Any:
    layout, batch_dims, batch = _Layout(node), node.get("batch_dims", 1), None
    if batch_dims != 1:
        batch = ops.shape(x)[:batch_dims]
        x = ops.reshape(x, [ops.size(x, range(batch_dims)), ops.shape(x)[batch_dims:]])
    x = layout.enter(x)
    filters, groups = _filters(node, weight, sizes_of(x)[1])
    y = layout.leave(ops.conv(x, filters, groups=groups, **layout.sweep()))
    return y if batch is None else ops.reshape(y, [batch, ops.shape(y)[1:]])


@rule("Conv2DBackpropInput", "Conv3DBackpropInputV2", "DepthwiseConv2dNativeBackpropInput")
def _conv_transpose(node: Source, shape: Variable, weight: Variable, g: Variable) -> Any:
    layout, channels = _Layout(node), None
    if shape.shape != (2,):  # else it holds the height and width alone
        channels = (type_of(shape).contents or [None] * 2)[-1 if layout.is_last else 1]
        shape = shape[layout.spatial_axes]
    filters, groups = _filters(node, weight, channels)
    return layout.leave(ops.conv_transpose(layout.enter(g), filters, None, shape, groups=groups, **layout.sweep()))


@rule("Conv2DBackpropInputV2", "Conv3DBackpropInput")
def _conv_transpose_like(node: Source, x: Variable, weight: Variable, g: Variable) -> Any:
    return _conv_transpose(node, ops.shape(x), weight, g)


@rule("Conv2DBackpropFilterV2", "Conv3DBackpropFilter")
def _filter_gradient_like(node: Source, x: Variable, weight: Variable, g: Variable) -> Any:
    return pull_back(functools.partial(_conv, node, x), [weight], g)


@rule("Conv2DBackpropFilter", "Conv3DBackpropFilterV2", "DepthwiseConv2dNativeBackpropFilter")
def _filter_gradient(node: Source, x: Variable, shape: Variable, g: Variable) -> Any:
    return _filter_gradient_like(node, x, ops.zeros(node.literal(constant_list(shape)), x.dtype), g)


@rule("FusedPadConv2D")
def _fused_pad_conv(node: Source, x: Variable, widths: Variable, weight: Variable) -> Any:
    mode: Any = choice(node, "mode", {"REFLECT": "reflect", "SYMMETRIC": "symmetric"})
    return _conv(node, ops.pad(x, widths, mode), weight)


@rule("FusedResizeAndPadConv2D")
def _fused_resize_conv(node: Source, x: Variable, size: Variable, widths: Variable, weight: Variable) -> Any:
    resized = borrowed.classic_resize(x, size, "linear", node.get("resize_align_corners", False), False)
    return _fused_pad_conv(node, resized, widths, weight)


@rule("Dilation2D")
def _dilation(node: Source, x: Variable, weight: Variable) -> Any:
    layout = _Layout(node)
    return layout.leave(ops.dilate(layout.enter(x), ops.moveaxis(weight, -1, 0), **layout.sweep("rates")))


@rule("Dilation2DBackpropInput", "Dilation2DBackpropFilter")
def _dilation_gradient(node: Source, x: Variable, weight: Variable, g: Variable) -> Any:
    return pull_back(functools.partial(_dilation, node), [x, weight], g)[node.op_type.endswith("Filter")]


@rule("ExtractImagePatches", "ExtractVolumePatches")
def _patches(node: Source, x: Variable) -> Any:
    layout = _Layout(node)
    require_ranks(x)
    return borrowed.patches(x, layout.spatial("ksizes"), **layout.sweep("rates"))


def _pooled(pool: Callable[..., Any], node: Source, x: Variable, settings: Sequence[Variable] = ()) -> Any:
    layout = _Layout(node)
    window, strides = map(constant_list, settings) if settings else map(node.require, ("ksize", "strides"))
    if not (layout.is_spatial(window) and layout.is_spatial(strides)):  # such as a maximum across channels
        return pool(x[None, None], window, strides=strides, padding=layout.padding())[0, 0]
    window, strides = window[layout.spatial_axes], strides[layout.spatial_axes]
    return layout.leave(pool(layout.enter(x), window, strides=strides, padding=layout.padding()))


@rule("MaxPool", "MaxPoolV2", "MaxPool3D")
def _max_pool(node: Source, x: Variable, *settings: Variable) -> Any:
    return _pooled(ops.max_pool, node, x, settings)


@rule("AvgPool", "AvgPool3D")
def _avg_pool(node: Source, x: Variable) -> Any:
    return _pooled(ops.avg_pool, node, x)


@rule("MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad")
def _max_pool_grad(node: Source, x: Variable, y: Variable, g: Variable, *settings: Variable) -> Any:
    return pull_back(lambda x: _max_pool(node, x, *settings), [x], g)


@rule("AvgPoolGrad", "AvgPool3DGrad")
def _avg_pool_grad(node: Source, shape: Variable, g: Variable) -> Any:
    return pull_back(functools.partial(_avg_pool, node), [ops.zeros(shape, g.dtype)], g)


@rule("MaxPoolWithArgmax")
def _max_pool_with_argmax(node: Source, x: Variable) -> Any:
    layout = _Layout(node)
    values, places = ops.max_pool_with_indices(layout.enter(x), layout.spatial("ksize"), **layout.sweep())
    indices = layout.leave(places) * ops.size(x, 3) + ops.iota(ops.size(x, 3))
    if node.get("include_batch_in_index", False):
        indices = indices + ops.iota(ops.size(x, 0))[:, None, None, None] * ops.size(x, (1, 2, 3))
    return layout.leave(values), as_dtype(indices, node.dtype("Targmax", "int64"))
