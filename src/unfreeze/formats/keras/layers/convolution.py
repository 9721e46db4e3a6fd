"""Convolutions of every kind and layout."""

from __future__ import annotations

import math
from typing import Any

from unfreeze import ops
from unfreeze.core.variable import rank
from unfreeze.formats.keras.activations import activation
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.rules import each_rank, rule, with_bias


def channels_first(call: Call, x: Any) -> Any:
    """The layout of our ops."""
    if rank(x) != call.rank + 2:
        raise ValueError(f"expected an input of rank {call.rank + 2}, got the shape {x.shape}")
    return x if call.is_channels_first else ops.moveaxis(x, -1, 1)


def in_layout(call: Call, y: Any) -> Any:
    return y if call.is_channels_first else ops.moveaxis(y, 1, -1)


def filters_first(call: Call, kernel: Any) -> Any:
    """From Keras's `(*window, channels, filters)` to `(filters, channels, *window)`."""
    window = call.per_axis("kernel_size")
    if call.major == 1 and call.rank == 1:  # it was a 2-D convolution, whose kernel changed its layout in 1.1
        is_late = kernel.shape[:2] == (window[0], 1) and kernel.shape[3] == call.get("filters")
        kernel = ops.transpose(kernel[:, 0], (2, 1, 0)) if is_late else kernel[..., 0]
    elif call.major > 1 or not call.is_channels_first:
        kernel = ops.transpose(kernel, (-1, -2, *range(rank(kernel) - 2)))
    if list(kernel.shape[2:]) != window:
        raise ValueError(f"expected a kernel of the size {window}, got one of {list(kernel.shape[2:])}")
    call.translation.convolves = True
    is_flipped = call.translation.source.backend == "theano" and max(window) > 1
    return ops.flip(kernel, range(2, rank(kernel))) if is_flipped else kernel


def geometry(call: Call, padding: str | None = None) -> dict[str, Any]:
    dilations = call.per_axis("dilation_rate", 1)
    spans = [(taps - 1) * gap for taps, gap in zip(call.per_axis("kernel_size"), dilations, strict=True)]
    is_theano = call.translation.source.backend == "theano"
    paddings = {
        "valid": 0,
        "same": [(span - span // 2, span // 2) for span in spans] if is_theano else "same",
        "causal": [(span, 0) for span in spans],
        "full": spans,
    }
    if (padding := padding or str(call.get("padding", "valid")).lower()) not in paddings:
        raise ValueError(f"expected a padding among {list(paddings)}, got {padding!r}")
    return {"strides": call.per_axis("strides", 1), "dilations": dilations, "padding": paddings[padding]}


def _bias(call: Call) -> Any:
    call.ignore("use_bias")
    return call.weight("bias")


@rule(*each_rank("Conv{}D"), slots=with_bias("kernel"))
def convolution(call: Call, x: Any) -> Any:
    kernel, batch = filters_first(call, call.weight("kernel")), None
    if kernel.shape[0] != call.require("filters"):
        raise ValueError(f"expected a kernel of {call.require('filters')} filters, got one of {kernel.shape[0]}")
    if (extra := rank(x) - call.rank - 1) > 1:  # Keras 2 takes a batch of several axes
        batch, x = ops.shape(x)[:extra], ops.reshape(x, [ops.size(x, range(extra)), ops.shape(x)[extra:]])
    image = channels_first(call, call.floats(x))
    y = in_layout(call, ops.conv(image, kernel, _bias(call), groups=call.get("groups") or 1, **geometry(call)))
    return activation(call)(y if batch is None else ops.reshape(y, [batch, ops.shape(y)[1:]]))


def _depthwise(call: Call, x: Any, bias: Any) -> Any:
    call.ignore("groups", "depth_multiplier")
    kernel = filters_first(call, call.weight("depthwise_kernel"))
    multiplier, channels, *window = kernel.shape
    kernel = ops.reshape(ops.swapaxes(kernel, 0, 1), [channels * multiplier, 1, *window])
    return ops.conv(channels_first(call, call.floats(x)), kernel, bias, groups=channels, **geometry(call))


@rule(*each_rank("DepthwiseConv{}D", (1, 2)), slots=with_bias("depthwise_kernel"))
def depthwise_convolution(call: Call, x: Any) -> Any:
    return activation(call)(in_layout(call, _depthwise(call, x, _bias(call))))


@rule(*each_rank("SeparableConv{}D", (1, 2)), slots=with_bias("depthwise_kernel", "pointwise_kernel"))
def separable_convolution(call: Call, x: Any) -> Any:
    pointwise = call.weight("pointwise_kernel", call.require("filters"))
    pointwise = ops.transpose(pointwise, (-1, -2, *range(call.rank)))
    return activation(call)(in_layout(call, ops.conv(_depthwise(call, x, None), pointwise, _bias(call))))


@rule(*each_rank("Conv{}DTranspose"), slots=with_bias("kernel"))
def transposed_convolution(call: Call, x: Any) -> Any:
    call.ignore("groups", "filters")
    image, kernel = channels_first(call, call.floats(x)), filters_first(call, call.weight("kernel"))
    settings, extras, size = geometry(call), call.get("output_padding"), None
    steps = settings["strides"]
    spans = [(taps - 1) * gap for taps, gap in zip(call.per_axis("kernel_size"), settings["dilations"], strict=True)]
    extras = extras if isinstance(extras, list) else [extras] * call.rank
    if call.major == 1:  # it stored the kernel as that of a plain convolution, and stated the result's shape
        shape = call.require("output_shape")
        kernel, size = ops.swapaxes(kernel, 0, 1), shape[2:] if call.is_channels_first else shape[1:-1]
    elif settings["padding"] == 0:
        settings["output_padding"] = [
            max(step - span - 1, 0) if extra is None else extra
            for step, span, extra in zip(steps, spans, extras, strict=True)
        ]
    elif settings["padding"] != "same" or extras[0] is not None:
        size = [
            (ops.size(image, axis) - 1) * step + (step if extra is None else 1 - span % 2 + extra)
            for axis, (step, span, extra) in enumerate(zip(steps, spans, extras, strict=True), 2)
        ]
    return activation(call)(in_layout(call, ops.conv_transpose(image, kernel, _bias(call), size, **settings)))


@rule(*each_rank("LocallyConnected{}D", (1, 2)), slots=with_bias("kernel"))
def locally_connected(call: Call, x: Any) -> Any:
    """A convolution with another kernel at each place."""
    image, kernel, count = channels_first(call, call.floats(x)), call.weight("kernel"), call.rank
    filters, implementation = call.require("filters"), call.get("implementation", 1)
    patches = ops.im2col(image, call.per_axis("kernel_size"), **geometry(call))
    places = patches.shape[2 + count :]
    if implementation == 1:
        if not call.is_channels_first:
            patches = ops.moveaxis(patches, 1, 1 + count)
        rows = ops.reshape(patches, [ops.size(x, 0), kernel.shape[1], math.prod(places)])
        y = ops.reshape(ops.einsum("bip,pif->bfp", rows, kernel), [ops.size(x, 0), filters, *places])
        y = in_layout(call, y)
    else:
        y = _sparsely_connected(call, x, kernel, places)
    if (bias := _bias(call)) is not None:
        y = y + (ops.reshape(bias, [filters, *places]) if call.is_channels_first else bias)
    return activation(call)(y)


def _sparsely_connected(call: Call, x: Any, kernel: Any, places: tuple[int, ...]) -> Any:
    """The weights are a matrix from all inputs to all outputs: whole and masked, or only the entries that count."""
    filters = call.require("filters")
    reaches: Any = call.literal(True)
    for axis, (place_count, taps, step) in enumerate(
        zip(places, call.per_axis("kernel_size"), call.per_axis("strides", 1), strict=True)
    ):
        length = x.shape[axis + 1 + call.is_channels_first]
        first = ops.iota(place_count) * step - (taps // 2 if call.get("padding") == "same" else 0)
        offsets = ops.iota(length)[:, None] - first
        others = [other for other in range(2 * call.rank) if other % call.rank != axis]
        reaches = reaches & ops.expand_dims((offsets >= 0) & (offsets < taps), others)
    channels = (0, call.rank + 1) if call.is_channels_first else (call.rank, 2 * call.rank + 1)
    shape = [filters, *places] if call.is_channels_first else [*places, filters]
    reaches = ops.broadcast_to(ops.expand_dims(reaches, channels), [*x.shape[1:], *shape])
    reaches = ops.reshape(reaches, [math.prod(x.shape[1:]), math.prod(shape)])
    if call.get("implementation") == 2:
        matrix = ops.reshape(kernel, reaches.shape)
    else:  # sorted by output, and then by input
        flat = ops.cast(ops.reshape(ops.transpose(reaches), [-1]), "int64")
        matrix = ops.take(kernel, ops.maximum(ops.cumsum(flat) - 1, 0))
        matrix = ops.transpose(ops.reshape(matrix, reaches.shape[::-1]))
    return ops.reshape(ops.flatten(x) @ ops.where(reaches, matrix, 0), [ops.size(x, 0), *shape])
