"""Losses, and the optimisers and gradients of the training domain."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.autodiff.reverse import gradients
from unfreeze.core.variable import Variable, map_operands
from unfreeze.core.walk import nodes_between
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._reading import one_of
from unfreeze.ops.nn.losses import nll_loss

_TRAINING = "ai.onnx.preview.training"


@rule("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def _class_loss(node: Source, scores: Variable, labels: Variable, class_weights: Variable | None = None) -> Any:
    options = {"ignore_index": node.get("ignore_index"), "reduction": node.get("reduction", "mean")}
    function: Any = nll_loss if node.op_type == "NegativeLogLikelihoodLoss" else ops.cross_entropy
    loss = function(ops.moveaxis(scores, 1, -1), labels, class_weights=class_weights, **options)
    return loss, ops.log_softmax(scores, 1) if node.wants(1) else None


def _adagrad(node: Source, rate: Any, step: Any, x: Any, g: Any, squares: Any) -> tuple[Any, ...]:
    squares = squares + g * g
    rate = as_dtype(rate / (1 + step * node.get("decay_factor", 0.0)), x.dtype)
    return x - rate * g / (ops.sqrt(squares) + node.get("epsilon", 1e-6)), squares


def _momentum(node: Source, rate: Any, step: Any, x: Any, g: Any, velocity: Any) -> tuple[Any, ...]:
    alpha = node.require("alpha")
    velocity = velocity * alpha + ops.where(step > 0, g * node.require("beta"), g)
    nesterov = one_of(node, "mode", {"standard": False, "nesterov": True})
    return x - as_dtype(rate, x.dtype) * (g + velocity * alpha if nesterov else velocity), velocity


def _adam(node: Source, rate: Any, step: Any, x: Any, g: Any, mean: Any, squares: Any) -> tuple[Any, ...]:
    alpha, beta = node.get("alpha", float(np.float32(0.9))), node.get("beta", float(np.float32(0.999)))
    mean, squares = mean * alpha + g * (1 - alpha), squares * beta + g * g * (1 - beta)
    count = ops.maximum(step, 1)
    rate = ops.where(step > 0, rate * (ops.sqrt(1 - beta**count) / (1 - alpha**count)), rate)
    moved = x - as_dtype(rate, x.dtype) * mean / (ops.sqrt(squares) + node.get("epsilon", 1e-6))
    return moved * (1 - node.get("norm_coefficient_post", 0.0)), mean, squares


_OPTIMIZERS: dict[str, tuple[Any, int]] = {"Adagrad": (_adagrad, 3), "Momentum": (_momentum, 3), "Adam": (_adam, 4)}


@rule(*_OPTIMIZERS, domain=_TRAINING)
def _optimizer(node: Source, rate: Variable, step: Variable, *tensors: Variable) -> Any:
    """The inputs are all the weights, then all their gradients, and then each kind of state. So are the outputs."""
    update, kinds = _OPTIMIZERS[node.op_type]
    count, left_over = divmod(len(tensors), kinds)
    if left_over or not count:
        raise ValueError(f"expected {kinds} inputs for each weight, got {len(tensors)} in all")
    schedule, decay = (as_dtype(rate, "float64"), ops.cast(step, "float64")), node.get("norm_coefficient", 0.0)
    groups = (tensors[first::count] for first in range(count))
    updated = [update(node, *schedule, x, g + x * decay, *states) for x, g, *states in groups]
    return [item for kind in zip(*updated, strict=True) for item in kind]


@rule("Gradient", domain=_TRAINING)
def _gradient(node: Source, *values: Variable) -> Any:
    varied = node.require("xs")
    named, target = list(map(node.scope.value, [*varied, *node.get("zs", ())])), node.scope.value(node.require("y"))
    if len(values) != len(named):
        raise ValueError(f"expected an input for each of the {len(named)} names in xs and zs, got {len(values)}")
    # The nodes are made again at the given values, behind stand-ins that keep apart two inputs that are one variable.
    twins = {variable: ops.identity(value) for variable, value in zip(named, values, strict=True)}

    def twin(variable: Variable) -> Any:
        return twins.get(variable, variable)

    for step in nodes_between(named, [target]):
        if not twins.keys().isdisjoint(step.inputs):
            operands = map_operands(twin, step.operands)
            twins = (
                dict(zip(step.outputs, node.scope.trace.apply(step.op, operands, step.attributes), strict=True)) | twins
            )
    return gradients([twin(target)], [twins[variable] for variable in named[: len(varied)]], [None])
