"""Activations, softmaxes, dense layers and dropout."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._reading import known_list, one_of
from unfreeze.ops.nn.tuning import dropout_site

_PLAIN = {"HardSwish": ops.hard_swish, "Mish": ops.mish, "Softplus": ops.softplus, "Softsign": ops.softsign}
_WITH_ALPHA = {
    "Celu": (ops.celu, 1.0),
    "Elu": (ops.elu, 1.0),
    "LeakyRelu": (ops.leaky_relu, 0.01),
    "ThresholdedRelu": (ops.thresholded_relu, 1.0),
}


def scaled(x: Any, factor: float) -> Any:
    """`x * factor`, without a node for 1. Integers are truncated afterwards."""
    if factor == 1:
        return x
    if dtypes.is_float(x.dtype) or float(factor).is_integer():
        return x * factor
    return ops.cast(ops.cast(x, "float64") * factor, x.dtype)


@rule(*_PLAIN)
def _plain(node: Source, x: Variable) -> Any:
    return _PLAIN[node.op_type](x)


@rule(*_WITH_ALPHA)
def _with_alpha(node: Source, x: Variable) -> Any:
    function: Any = _WITH_ALPHA[node.op_type][0]
    return function(x, node.get("alpha", _WITH_ALPHA[node.op_type][1]))


@rule("Selu")
def _selu(node: Source, x: Variable) -> Any:
    return ops.elu(x, node.get("alpha", 1.6732631921768188)) * node.get("gamma", 1.0507010221481323)


@rule("HardSigmoid")
def _hard_sigmoid(node: Source, x: Variable) -> Any:
    return ops.hard_sigmoid(x, node.get("alpha", 0.2), node.get("beta", 0.5))


@rule("PRelu")
def _prelu(node: Source, x: Variable, slope: Variable) -> Any:
    return ops.prelu(x, slope)


@rule("Shrink")
def _shrink(node: Source, x: Variable) -> Any:
    limit, bias = node.get("lambd", 0.5), node.get("bias", 0.0)
    real = x if dtypes.is_float(x.dtype) else ops.cast(x, "float64")
    return as_dtype(ops.where(real < -limit, real + bias, ops.where(real > limit, real - bias, 0)), x.dtype)


def _gated(node: Source, activated: Any, gate: Variable | None) -> Any:
    if node.op_type.endswith("GLU") != (gate is not None):
        raise ValueError(f"expected {'two inputs' if gate is None else 'one input'}")
    return activated if gate is None else activated * gate


@rule("Swish", "SwiGLU")
def _swish(node: Source, x: Variable, gate: Variable | None = None) -> Any:
    alpha = node.get("alpha", 1.0)
    return _gated(node, ops.silu(x) if alpha == 1 else x * ops.sigmoid(x * alpha), gate)


@rule("Gelu", "GeGLU")
def _gelu(node: Source, x: Variable, gate: Variable | None = None) -> Any:
    return _gated(node, ops.gelu(x, one_of(node, "approximate", {"none": False, "tanh": True})), gate)


def _hardmax(x: Variable, axis: int) -> Any:
    return ops.one_hot(ops.argmax(x, axis), ops.size(x, axis), axis, x.dtype)


@rule("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: Source, x: Variable) -> Any:
    function: Any = {"Softmax": ops.softmax, "LogSoftmax": ops.log_softmax, "Hardmax": _hardmax}[node.op_type]
    axis = node.get("axis", -1 if node.opset >= 13 else 1)
    if node.opset >= 13 or axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        return function(x, axis)
    return ops.reshape(function(ops.flatten(x, axis), -1), ops.shape(x))  # older opsets take all axes from this one on


@rule("Gemm")
def _gemm(node: Source, a: Variable, b: Variable, c: Variable | None = None) -> Any:
    alpha, beta = node.get("alpha", 1.0), node.get("beta", 1.0)
    if node.get("transA", 0) and (node.opset < 29 or rank(a) > 1):
        a = ops.moveaxis(a, -1, -2)
    product = scaled(a @ (ops.transpose(b, (1, 0)) if node.get("transB", 0) else b), alpha)
    return product if c is None or beta == 0 else product + scaled(c, beta)


@rule("Dropout")
def _dropout(node: Source, x: Variable, ratio: Variable | None = None, training: Variable | None = None) -> Any:
    node.ignore("seed")
    stated = node.get("ratio", 0.5)  # before opset 12, a file could not ask for training
    if training is None or known_list(training) == [False]:
        is_fixed = dtypes.is_float(x.dtype) and (ratio is None or (ratio.kind, ratio.shape) == ("constant", ()))
        y = dropout_site(x, node.literal(stated, "float32") if ratio is None else ratio) if is_fixed else x
        return y, ops.ones_like(x, "bool" if node.opset >= 10 else x.dtype) if node.wants(1) else None
    rate = node.literal(0.5, "float64") if ratio is None else ratio
    if known_list(training) != [True] or rate.shape != ():
        rate = ops.reshape(ops.where(training, rate, 0), ())
    seed = node.seed()
    kept = ops.not_equal(ops.dropout(ops.ones_like(x), rate, seed=seed), 0) if node.wants(1) else None
    return ops.dropout(x, rate, seed=seed), kept
