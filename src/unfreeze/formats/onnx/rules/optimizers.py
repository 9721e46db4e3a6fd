"""The optimiser steps of the domain ai.onnx.preview.training.

Each takes a rate, a step count, and then all tensors, all gradients and all of each kind of state.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable
from unfreeze.formats.onnx.import_rules import Source, as_dtype, rule
from unfreeze.formats.onnx.rules._operands import choice, scalar

_training_rule = functools.partial(rule, domain="ai.onnx.preview.training")


def _each(
    step: Callable[..., tuple[Any, ...]], rate: Variable, count: Variable, tensors: Sequence[Variable], kinds: int
) -> Any:
    number, rest = divmod(len(tensors), kinds)
    if rest or not number:
        raise ValueError(f"expected {kinds} inputs for each tensor, got {len(tensors)} in all")
    results = [
        step(as_dtype(scalar(rate), x.dtype), ops.cast(scalar(count), x.dtype), *tensors[place::number])
        for place, x in enumerate(tensors[:number])
    ]
    return [result for kind in zip(*results, strict=True) for result in kind]


@_training_rule("Adagrad")
def _adagrad(node: Source, rate: Variable, count: Variable, *tensors: Variable) -> Any:
    def step(rate: Variable, count: Variable, x: Variable, gradient: Variable, squares: Variable) -> tuple[Any, ...]:
        gradient = gradient + node.get("norm_coefficient", 0.0) * x
        squares = squares + gradient * gradient
        rate = rate / (1 + count * node.get("decay_factor", 0.0))
        return x - rate * gradient / (ops.sqrt(squares) + node.get("epsilon", 1e-6)), squares

    return _each(step, rate, count, tensors, 3)


@_training_rule("Momentum")
def _momentum(node: Source, rate: Variable, count: Variable, *tensors: Variable) -> Any:
    alpha, looks_ahead = node.require("alpha"), choice(node, "mode", None, {"standard": False, "nesterov": True})

    def step(rate: Variable, count: Variable, x: Variable, gradient: Variable, velocity: Variable) -> tuple[Any, ...]:
        gradient = gradient + node.require("norm_coefficient") * x
        velocity = alpha * velocity + ops.where(count > 0, node.require("beta") * gradient, gradient)
        return x - rate * (gradient + alpha * velocity if looks_ahead else velocity), velocity

    return _each(step, rate, count, tensors, 3)


@_training_rule("Adam")
def _adam(node: Source, rate: Variable, count: Variable, *tensors: Variable) -> Any:
    alpha, beta = node.get("alpha", 0.9), node.get("beta", 0.999)

    def step(rate: Any, count: Any, x: Any, gradient: Any, mean: Any, squares: Any) -> tuple[Any, ...]:
        gradient = gradient + node.get("norm_coefficient", 0.0) * x
        mean, squares = alpha * mean + (1 - alpha) * gradient, beta * squares + (1 - beta) * gradient * gradient
        steps = ops.maximum(count, 1)
        rate = ops.where(count > 0, rate * (ops.sqrt(1 - beta**steps) / (1 - alpha**steps)), rate)
        x = x - rate * mean / (ops.sqrt(squares) + node.get("epsilon", 1e-6))
        return (1 - node.get("norm_coefficient_post", 0.0)) * x, mean, squares

    return _each(step, rate, count, tensors, 4)
