"""Convolutions, pooling, patches and upsampling.

Arguments come as a window, strides, paddings and dilations (one of each for every spatial axis), the padding mode,
and then the layout, in which 0 means channels first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.constants import constant_list
from unfreeze.formats.samediff.table import D, I, Is, T, backward, kernel, pull_back

_SAME, _CAUSAL = 1, 2


def _channels_first(x: Any, last: int) -> Any:
    return ops.moveaxis(x, -1, 1) if last else x


def _restored(x: Any, last: int) -> Any:
    return ops.moveaxis(x, 1, -1) if last else x


def _floating(x: Variable, other: Variable | None = None) -> Any:
    floats = [item.dtype for item in (x, other) if item is not None and dtypes.is_float(item.dtype)]
    return x if dtypes.is_float(x.dtype) else ops.cast(x, floats[0] if floats else "float32")


@dataclass(frozen=True)
class _Sweep:
    window: tuple[int, ...]
    options: dict[str, Any]
    """The strides, padding and dilations, as our ops take them."""
    rest: tuple[int, ...]
    """The two arguments after the padding mode."""

    @staticmethod
    def read(arguments: Sequence[int], count: int) -> _Sweep:
        if len(arguments) <= 4 * count:
            raise OpError(
                f"expected i_args with {count} each of window, strides, paddings and dilations, and then the padding "
                f"mode, got {len(arguments)} in all"
            )
        window, strides, pads, dilations = (tuple(arguments[part * count :][:count]) for part in range(4))
        mode, rest = arguments[4 * count], (*arguments[4 * count + 1 :], 0, 0)
        padding: Any = "same" if mode else pads
        if mode == _CAUSAL:
            if min(window) < 1:
                raise OpError(f"expected the window's size for causal padding, got {window}")
            padding = [((taps - 1) * dilation, 0) for taps, dilation in zip(window, dilations, strict=True)]
        return _Sweep(window, {"strides": strides, "padding": padding, "dilations": dilations}, rest[:2])

    def weight(self, weight: Variable, like: Variable) -> Any:
        """From the formats `(*window, b, a)`, `(a, b, *window)` and `(a, *window, b)` to the second."""
        count, layout = len(self.window), self.rest[1]
        orders = {0: (-1, -2, *range(count)), 1: range(count + 2), 2: (0, -1, *range(1, count + 1))}
        if layout not in orders:
            raise OpError(f"expected a weight format of 0, 1 or 2, got {layout}")
        result = ops.transpose(ops.cast(weight, like.dtype), orders[layout])
        for stated, actual in zip(self.window, (result.shape or ())[2:], strict=False):
            if stated > 0 and isinstance(actual, int) and stated != actual:
                raise OpError(f"expected weights of format {layout} for a window of {self.window}, got {weight.shape}")
        return result


def _vector(bias: Variable | None, like: Variable) -> Any:
    return None if bias is None else ops.reshape(ops.cast(bias, like.dtype), (-1,))


def _depthwise(x: Any, weight: Any, bias: Any, **options: Any) -> Any:
    """For a `(multiplier, channels, *window)` weight."""
    groups = next((item.shape[1] for item in (weight, x) if item.shape and isinstance(item.shape[1], int)), None)
    if groups is None:
        raise OpError("expected the number of channels to be known; declare it with set_shape")
    filters = ops.reshape(ops.moveaxis(weight, 0, 1), (ops.size(weight, (0, 1)), 1, ops.shape(weight)[2:]))
    return ops.conv(x, filters, bias, groups=groups, **options)


def _convolution(name: str, op: Callable[..., Any], count: int) -> Callable[..., Any]:
    @kernel(name)
    def forward(x: Variable, weight: Variable, bias: Variable | None = None, *, arguments: Is) -> Any:
        sweep, x = _Sweep.read(arguments, count), _floating(x, weight)
        last = sweep.rest[0]
        return _restored(op(_channels_first(x, last), sweep.weight(weight, x), _vector(bias, x), **sweep.options), last)

    backward(f"{name}_bp", forward)
    return forward


_convolution("conv1d", ops.conv, 1)
conv2d = _convolution("conv2d", ops.conv, 2)
_convolution("conv3dnew", ops.conv, 3)
_convolution("deconv2d", ops.conv_transpose, 2)
_convolution("deconv3d", ops.conv_transpose, 3)
depthwise_conv2d = _convolution("depthwise_conv2d", _depthwise, 2)


@kernel("deconv2d_tf", "conv2d_input_bp")
def conv2d_input_bp(shape: Variable, weight: Variable, g: Variable, *, arguments: Is) -> Any:
    sweep, g = _Sweep.read(arguments, 2), _floating(g, weight)
    last, shape = sweep.rest[0], ops.reshape(ops.cast(shape, "int64"), (4,))
    size = shape[1:3] if last else shape[2:]
    result = ops.conv_transpose(_channels_first(g, last), sweep.weight(weight, g), None, size, **sweep.options)
    return _restored(result, last)


@kernel("pointwise_conv2d")
def pointwise_conv2d(x: Variable, weight: Variable, bias: Variable | None = None, *, last: I = 0, layout: I = 0) -> Any:
    return conv2d(x, weight, bias, arguments=(1, 1, 1, 1, 0, 0, 1, 1, 0, last, layout))


@kernel("sconv2d")
def sconv2d(
    x: Variable, depth: Variable, point: Variable | None = None, bias: Variable | None = None, *, arguments: Is
) -> Any:
    if point is None or (bias is None and point.shape is not None and len(point.shape) != 4):
        return depthwise_conv2d(x, depth, point, arguments=arguments)  # the third input is then the bias
    last, layout = _Sweep.read(arguments, 2).rest
    return pointwise_conv2d(depthwise_conv2d(x, depth, arguments=arguments), point, bias, last=last, layout=layout)


@kernel("sconv2d_bp")
def sconv2d_bp(x: Variable, g: Variable, depth: Variable, *others: Variable, arguments: Is) -> Any:
    return pull_back(functools.partial(sconv2d, arguments=arguments), [x, depth, *others], [g])


def _pooling(name: str, pool: Callable[..., Any], count: int) -> None:
    @kernel(name)
    def forward(x: Variable, *, arguments: Is) -> Any:
        sweep = _Sweep.read(arguments, count)
        extra, last = sweep.rest
        return _restored(pool(_channels_first(x, last), sweep.window, extra, **sweep.options), last)

    backward(f"{name}_bp", forward)


def _max_pool(x: Variable, window: Sequence[int], unused: int, **options: Any) -> Any:
    return ops.max_pool(x, window, **options)


def _avg_pool(x: Variable, window: Sequence[int], count_padding: int, **options: Any) -> Any:
    return ops.avg_pool(_floating(x), window, count_padding=bool(count_padding), **options)


_pooling("maxpool2d", _max_pool, 2)
_pooling("maxpool3dnew", _max_pool, 3)
_pooling("avgpool2d", _avg_pool, 2)
_pooling("avgpool3dnew", _avg_pool, 3)
_pooling("pnormpool2d", lambda x, window, p, **options: ops.lp_pool(_floating(x), window, p, **options), 2)


@kernel("max_pool_with_argmax")
def max_pool_with_argmax(x: Variable, *, arguments: Is, dtype: D = "int64") -> Any:
    """An index counts the elements of one example, in the layout of `x`."""
    sweep = _Sweep.read(arguments, 2)
    last = sweep.rest[1]
    x = _channels_first(x, last)
    values, places = ops.max_pool_with_indices(x, sweep.window, **sweep.options)
    channels = ops.iota(ops.size(x, 1))[:, None, None]
    indices = places * ops.size(x, 1) + channels if last else channels * ops.size(x, (2, 3)) + places
    return _restored(values, last), _restored(ops.cast(indices, dtype), last)


@kernel("im2col")
def im2col(x: Variable, *, arguments: Is, fill: T = 0.0) -> Any:
    sweep = _Sweep.read(arguments, 2)
    return ops.im2col(x, sweep.window, fill=fill, **sweep.options)


backward("im2col_bp", im2col)


@kernel("col2im")
def col2im(x: Variable, *, sh: I, sw: I, ph: I, pw: I, height: I, width: I, dh: I, dw: I, same: I = 0) -> Any:
    return ops.col2im(x, (height, width), strides=(sh, sw), padding="same" if same else (ph, pw), dilations=(dh, dw))


@kernel("extract_image_patches")
def extract_image_patches(x: Variable, *, kh: I, kw: I, sh: I, sw: I, dh: I, dw: I, same: I) -> Any:
    padding: Any = "same" if same else 0
    return borrowed.patches(x, (kh, kw), strides=(sh, sw), padding=padding, dilations=(dh, dw))


@kernel("dilation2d")
def dilation2d(
    x: Variable, weight: Variable, rates: Variable | None = None, strides: Variable | None = None, *, same: I, steps: Is
) -> Any:
    numbers = list(steps[:8]) if strides is None else constant_list(rates) + constant_list(strides)
    if len(numbers) != 8:
        raise OpError(f"expected four rates and four strides, got {numbers}")
    x = _floating(x, weight)
    image, filters = ops.moveaxis(x, -1, 1), ops.moveaxis(ops.cast(weight, x.dtype), -1, 0)
    padding: Any = "same" if same == _SAME else 0
    return ops.moveaxis(
        ops.dilate(image, filters, strides=numbers[5:7], padding=padding, dilations=numbers[1:3]), 1, -1
    )


def _upsampling(name: str, count: int) -> None:
    def repeated(x: Variable, first: int, **how: Any) -> Any:
        axes = range(2, 2 + count) if first else range(1, 1 + count)
        return ops.resize(x, axes=axes, method="nearest", coordinates="asymmetric", rounding="floor", **how)

    @kernel(name)
    def forward(x: Variable, *, arguments: Is) -> Any:
        return repeated(x, any(arguments[count : count + 1]), scale=arguments[:count])

    @kernel(f"{name}_bp")
    def gradient(x: Variable, g: Variable, *, first: I = 0) -> Any:
        size = ops.shape(g)[2:] if first else ops.shape(g)[1:-1]
        return pull_back(functools.partial(repeated, first=first, size=size), [x], [g])


_upsampling("upsampling2d", 2)
_upsampling("upsampling3d", 3)
