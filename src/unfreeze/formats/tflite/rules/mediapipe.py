"""MediaPipe's own layers. Their options are C structs of int32, in which padding 1 is SAME and 2 is VALID."""

from __future__ import annotations

import struct
from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable
from unfreeze.formats.tflite.rules.layers import channels_first, channels_last
from unfreeze.formats.tflite.source import ACTIVATIONS, Source, rule

_SAME = 1


def _fields(node: Source, count: int) -> tuple[int, ...]:
    if len(node.custom_options) < 4 * count:
        raise ValueError(f"expected {4 * count} bytes of options, got {len(node.custom_options)}")
    fields = struct.unpack_from(f"<{count}i", node.custom_options)
    if fields[0] not in (1, 2) or min(fields[1:5]) < 1 or not 0 <= sum(fields[5:]) < len(ACTIVATIONS) - 1:
        raise ValueError(f"expected a padding, then strides and sizes above 0, in its options; got {fields}")
    return fields


@rule("Convolution2DTransposeBias")
def _conv_transpose(node: Source, x: Variable, weight: Variable, bias: Variable) -> Any:
    """With SAME padding, what is cut off depends on the input's size as it would for a convolution."""
    padding, across, down = _fields(node, 3)
    y = ops.conv_transpose(channels_first(x), ops.transpose(weight, (3, 0, 1, 2)), bias, strides=(down, across))
    if padding == _SAME:
        cuts = [
            ops.maximum(ops.size(weight, axis) - (ops.size(x, axis) - 1) % stride - 1, 0)
            for axis, stride in ((1, down), (2, across))
        ]
        y = ops.slice(
            y, [cut // 2 for cut in cuts], ops.shape(y)[2:] - ops.stack([cut - cut // 2 for cut in cuts]), (2, 3)
        )
    return channels_last(y)


def _corners(places: Any, extent: Any, window: int, stride: int) -> Any:
    """Where each of so many windows starts along an axis that they overhang evenly."""
    return ops.iota(places) * stride - ops.maximum((places - 1) * stride + window - extent, 0) // 2


@rule("MaxPoolingWithArgmax2D")
def _max_pool(node: Source, x: Variable) -> Any:
    """The second result is each maximum's place within its window, as a float with 0.1 added."""
    padding, across, down, width, height, activation = _fields(node, 6)
    y, places = ops.max_pool_with_indices(
        channels_first(x), (height, width), strides=(down, across), padding="same" if padding == _SAME else 0
    )
    rows = places // ops.size(x, 2) - _corners(ops.size(y, 2), ops.size(x, 1), height, down)[:, None]
    columns = places % ops.size(x, 2) - _corners(ops.size(y, 3), ops.size(x, 2), width, across)
    return channels_last(ACTIVATIONS[activation](y)), channels_last(ops.cast(rows * width + columns, "float32") + 0.1)


@rule("MaxUnpooling2D")
def _max_unpool(node: Source, x: Variable, places: Variable) -> Any:
    _, across, down, width, height = _fields(node, 5)
    within = ops.cast(channels_first(places), "int64")
    extents = ops.size(x, 1) * height, ops.size(x, 2) * width
    rows = within // width + _corners(ops.size(x, 1), extents[0], height, down)[:, None]
    columns = within % width + _corners(ops.size(x, 2), extents[1], width, across)
    return channels_last(ops.max_unpool(channels_first(x), rows * extents[1] + columns, extents))
