"""Activation functions. Their values and gradients stay finite for finite inputs of any size."""

from __future__ import annotations

import math

from unfreeze._util.errors import OpError
from unfreeze.core.op import composite
from unfreeze.core.schema import Axes, Float, Real, Tensor
from unfreeze.core.traits import Trait
from unfreeze.ops._precision import restored, widened
from unfreeze.ops.elementwise.arithmetic import maximum, sign
from unfreeze.ops.elementwise.logic import isfinite, where
from unfreeze.ops.elementwise.transcendental import erf, exp, expm1, log, log1p, tanh
from unfreeze.ops.indexing.indexing import concatenate
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes.creation import stop_gradient

__all__ = [
    "celu",
    "crelu",
    "elu",
    "gelu",
    "hard_sigmoid",
    "hard_swish",
    "hard_tanh",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "prelu",
    "rational_tanh",
    "rectified_tanh",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "softsign",
    "thresholded_relu",
]


def _clamped(x: Tensor, low: float, high: float) -> Tensor:
    """Unlike `clip`, has gradient 0 at the limits, as PyTorch's activations do."""
    return where(x <= low, low, where(x >= high, high, x))


@composite(lambda g, out, x: where(out <= 0, 0, g), traits=Trait.ELEMENTWISE | Trait.CHOOSES)
def relu(x: Real) -> Tensor:
    """`max(x, 0)`. NaN passes through, and the gradient at 0 is 0."""
    return maximum(x, 0)


@composite()
def crelu(x: Real) -> Tensor:
    """`relu(x)` and `relu(-x)`, joined along the last axis."""
    return concatenate([relu(x), where(x >= 0, 0, -x)], axis=-1)


@composite(lambda g, out, x: g * (out * (1 - out)), traits=Trait.ELEMENTWISE)
def sigmoid(x: Float) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    small = exp(-abs(x))  # cannot overflow
    return where(x >= 0, 1, small) / (1 + small)


@composite(traits=Trait.ELEMENTWISE)
def relu6(x: Real) -> Tensor:
    """`x` limited to the range from 0 to 6."""
    return _clamped(x, 0, 6)


@composite(traits=Trait.ELEMENTWISE)
def thresholded_relu(x: Float, threshold: float = 1.0) -> Tensor:
    """`x` above `threshold`, and 0 elsewhere."""
    return where(x <= threshold, 0, x)


@composite(traits=Trait.ELEMENTWISE)
def leaky_relu(x: Float, negative_slope: float = 0.01) -> Tensor:
    """`x` above 0, and `negative_slope * x` elsewhere."""
    return where(x > 0, x, x * negative_slope)


@composite(traits=Trait.HOLDS_WEIGHTS)
def prelu(x: Real, negative_slope: Real) -> Tensor:
    """`leaky_relu` with slopes that can be learned. They broadcast against `x`."""
    return where(x > 0, x, where(x > 0, 0, x) * negative_slope)


@composite(traits=Trait.ELEMENTWISE)
def elu(x: Float, alpha: float = 1.0) -> Tensor:
    """`x` above 0, and `alpha * (exp(x) - 1)` elsewhere."""
    return where(x > 0, x, expm1(where(x > 0, 0, x)) * alpha)


@composite(traits=Trait.ELEMENTWISE)
def celu(x: Float, alpha: float = 1.0) -> Tensor:
    """`x` above 0, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if alpha == 0:
        raise OpError("expected an alpha other than 0, got 0")
    return where(x > 0, x, expm1(where(x > 0, 0, x) / alpha) * alpha)


@composite(traits=Trait.ELEMENTWISE)
def selu(x: Float) -> Tensor:
    """`1.0507 * elu(x, 1.6733)`, which keeps a mean of 0 and a variance of 1."""
    return elu(x, 1.6732632423543772) * 1.0507009873554805


@composite(lambda g, out, x: g * sigmoid(x), traits=Trait.ELEMENTWISE)
def softplus(x: Float) -> Tensor:
    """`log(1 + exp(x))`."""
    return maximum(x, 0) + log1p(exp(-abs(x)))


@composite(traits=Trait.ELEMENTWISE)
def log_sigmoid(x: Float) -> Tensor:
    """`log(sigmoid(x))`, without underflow."""
    return -softplus(-x)


@composite(lambda g, out, x: g / (1 + abs(x)) / (1 + abs(x)), traits=Trait.ELEMENTWISE)
def softsign(x: Float) -> Tensor:
    """`x / (1 + abs(x))`."""
    return where(isfinite(x), x / (1 + abs(x)), sign(x))


@composite(traits=Trait.ELEMENTWISE)
def silu(x: Float) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    return x * sigmoid(x)


@composite(traits=Trait.ELEMENTWISE)
def mish(x: Float) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return x * tanh(softplus(x))


@composite(traits=Trait.ELEMENTWISE)
def gelu(x: Float, approximate: bool = False) -> Tensor:
    """`x` times the standard normal distribution function of `x`, or with `approximate` the usual tanh formula."""
    if not approximate:
        wide = widened(x)
        return restored(wide * ((erf(wide * math.sqrt(0.5)) + 1) * 0.5), x)
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel. It is flat long before the cube would overflow.
    near = _clamped(widened(x), -30, 30)
    return x * restored(sigmoid(near * (1 + near * near * 0.044715) * math.sqrt(8 / math.pi)), x)


@composite(traits=Trait.ELEMENTWISE)
def hard_tanh(x: Float, low: float = -1.0, high: float = 1.0) -> Tensor:
    """`x` limited to the range from `low` to `high`. The gradient at the limits is 0."""
    if low > high:
        raise OpError(f"expected low to be at most high, got {low} and {high}")
    return _clamped(x, low, high)


@composite(traits=Trait.ELEMENTWISE)
def hard_sigmoid(x: Float, slope: float = 1 / 6, offset: float = 0.5) -> Tensor:
    """`slope * x + offset`, limited to the range from 0 to 1. ONNX and ND4J default to a slope of 0.2."""
    return _clamped(x * slope + offset, 0, 1)


@composite(traits=Trait.ELEMENTWISE)
def hard_swish(x: Float) -> Tensor:
    """`x * hard_sigmoid(x)`."""
    return x * hard_sigmoid(x)


@composite(traits=Trait.ELEMENTWISE)
def rational_tanh(x: Float) -> Tensor:
    """ND4J's rational approximation of `1.7159 * tanh(2 * x / 3)`."""
    y = _clamped(widened(x) * (2 / 3), -1e4, 1e4)  # flat to the last bit from here on
    odd = y * (1 + abs(y) * (1 + y * y * 1.41645))
    return restored(softsign(odd) * 1.7159, x)


@composite(traits=Trait.ELEMENTWISE)
def rectified_tanh(x: Float) -> Tensor:
    """`max(tanh(x), 0)`."""
    return relu(tanh(x))


def _shifted(x: Tensor, axis: Axes) -> Tensor:
    return x - stop_gradient(reductions.max(x, axis, keepdims=True))


@composite(lambda g, out, x, axis: out * (g - reductions.sum(g * out, axis, keepdims=True)))
def softmax(x: Float, axis: Axes = -1) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    weights = exp(_shifted(widened(x), axis))
    return restored(weights / reductions.sum(weights, axis, keepdims=True), x)


def _log_softmax_gradient(g: Tensor, out: Tensor, x: Tensor, axis: Axes) -> Tensor:
    wide = widened(g)
    return restored(wide - exp(widened(out)) * reductions.sum(wide, axis, keepdims=True), g)


@composite(_log_softmax_gradient)
def log_softmax(x: Float, axis: Axes = -1) -> Tensor:
    """`log(softmax(x))`, without overflow or underflow."""
    shifted = _shifted(widened(x), axis)
    return restored(shifted - log(reductions.sum(exp(shifted), axis, keepdims=True)), x)
