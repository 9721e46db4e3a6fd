"""Keras's losses, by its own formulas. Each gives a loss for every position, without the last axis."""

from __future__ import annotations

import math
from typing import Any

from unfreeze import ops
from unfreeze.core.variable import producer
from unfreeze.formats.keras.layers.normalization import unit_length
from unfreeze.formats.keras.matching import behind_identities
from unfreeze.formats.keras.penalties import EPSILON
from unfreeze.formats.keras.rules import Function


def _logits(y: Any, from_logits: bool) -> Any:
    """Like Keras, this reaches behind the softmax or sigmoid that made `y`. None if there is neither."""
    node = producer(behind_identities(y))
    if node is not None and node.op in (ops.softmax, ops.sigmoid):
        return node.inputs[0]
    return y if from_logits else None


def _log_shares(y: Any, from_logits: bool, axis: int) -> Any:
    if (logits := _logits(y, from_logits)) is not None:
        return ops.log_softmax(logits, axis)
    return ops.log(ops.clip(y / ops.sum(y, axis, keepdims=True), EPSILON, 1 - EPSILON))


def _smoothed(target: Any, amount: float, classes: Any) -> Any:
    return target * (1 - amount) + amount / classes if amount else target


def _categorical(target: Any, y: Any, from_logits: bool = False, label_smoothing: float = 0, axis: int = -1) -> Any:
    return -ops.sum(_smoothed(target, label_smoothing, y.shape[axis]) * _log_shares(y, from_logits, axis), axis)


def _sparse(target: Any, y: Any, from_logits: bool = False, ignore_class: int | None = None, axis: int = -1) -> Any:
    target = target if ignore_class is None else ops.where(ops.equal(target, ignore_class), 0, target)
    picked = ops.take_along_axis(_log_shares(y, from_logits, axis), ops.expand_dims(target, axis), axis)
    return -ops.squeeze(picked, axis)


def _each_binary(target: Any, y: Any, from_logits: bool) -> Any:
    if (logits := _logits(y, from_logits)) is not None:
        return ops.softplus(logits) - logits * target
    y = ops.clip(y, EPSILON, 1 - EPSILON)
    return -(target * ops.log(y) + (1 - target) * ops.log(1 - y))


def _binary(target: Any, y: Any, from_logits: bool = False, label_smoothing: float = 0, axis: int = -1) -> Any:
    return ops.mean(_each_binary(_smoothed(target, label_smoothing, 2), y, from_logits), axis)


def _binary_focal(
    target: Any,
    y: Any,
    apply_class_balancing: bool = False,
    alpha: float = 0.25,
    gamma: float = 2,
    from_logits: bool = False,
    label_smoothing: float = 0,
    axis: int = -1,
) -> Any:
    target, chance = _smoothed(target, label_smoothing, 2), ops.sigmoid(y) if from_logits else y
    losses = (1 - target * chance - (1 - target) * (1 - chance)) ** gamma * _each_binary(target, y, from_logits)
    return ops.mean(losses * (target * alpha + (1 - target) * (1 - alpha)) if apply_class_balancing else losses, axis)


def _margins(target: Any, y: Any) -> Any:
    is_binary = ops.all(ops.equal(target, 0) | ops.equal(target, 1))
    return ops.relu(1 - ops.where(is_binary, 2 * target - 1, target) * y)


def _huber(target: Any, y: Any, delta: float = 1) -> Any:
    gap = abs(y - target)
    return ops.mean(ops.where(gap <= delta, gap * gap / 2, delta * (gap - delta / 2)), -1)


def _divergence(target: Any, y: Any) -> Any:
    target = ops.clip(target, EPSILON, 1)
    return ops.sum(target * ops.log(target / ops.clip(y, EPSILON, 1)), -1)


def _log1p(x: Any) -> Any:
    return ops.log1p(ops.maximum(x, EPSILON))


SPARSE = "sparsecategoricalcrossentropy"
_BY_NAMES: dict[str, Function] = {
    "categoricalcrossentropy cce": _categorical,
    SPARSE: _sparse,
    "binarycrossentropy bce": _binary,
    "binaryfocalcrossentropy": _binary_focal,
    "meansquarederror mse": lambda t, y: ops.mean(ops.square(y - t), -1),
    "meanabsoluteerror mae": lambda t, y: ops.mean(abs(y - t), -1),
    "meanabsolutepercentageerror mape": lambda t, y: 100 * ops.mean(abs(y - t) / ops.maximum(abs(t), EPSILON), -1),
    "meansquaredlogarithmicerror msle": lambda t, y: ops.mean(ops.square(_log1p(y) - _log1p(t)), -1),
    "hinge": lambda t, y: ops.mean(_margins(t, y), -1),
    "squaredhinge": lambda t, y: ops.mean(ops.square(_margins(t, y)), -1),
    "categoricalhinge": lambda t, y: ops.relu(ops.max((1 - t) * y, -1) - ops.sum(t * y, -1) + 1),
    "huber huberloss": _huber,
    "logcosh": lambda t, y: ops.mean(y - t + ops.softplus(2 * (t - y)) - math.log(2), -1),
    "kldivergence kld kullbackleiblerdivergence": _divergence,
    "poisson": lambda t, y: ops.mean(y - t * ops.log(y + EPSILON), -1),
    "cosinesimilarity": lambda t, y, axis=-1: -ops.sum(unit_length(t, axis) * unit_length(y, axis), axis),
}
LOSSES = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
"""`(target, output, **settings)`, by the name of the class or function in lower case and without underscores."""
