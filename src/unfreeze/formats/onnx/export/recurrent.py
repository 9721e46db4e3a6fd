"""Recurrent layers as ONNX's fused ops. Their rarer options fall back on a loop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, sizes_of
from unfreeze.formats.onnx.export.networks import has_fast_kernels
from unfreeze.formats.onnx.export.target import (
    Target,
    rule,
)

_NAMES = {"sigmoid": "Sigmoid", "tanh": "Tanh", "relu": "Relu"}
_GATE_ORDERS = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}
"""Which of our gates comes at each place of ONNX's."""


def _layer(
    target: Target,
    op_type: str,
    x: Variable,
    weights: Sequence[Variable],
    biases: Sequence[Variable | None],
    states: Sequence[Variable | None],
    direction: str,
    activations: Sequence[Any],
    **attributes: Any,
) -> Any:
    if x.shape is None or weights[1].shape is None or not has_fast_kernels(x):
        return None
    units, order, sides = weights[1].shape[-2], _GATE_ORDERS[op_type], 1 + (direction == "both")
    if not isinstance(units, int) or 0 in (units, *x.shape) or not all(name in _NAMES for name in activations):
        return None
    columns = (np.array(order)[:, None] * units + np.arange(units)).ravel()

    def sided(item: Any) -> Any:
        return item if item is None or sides == 2 else ops.expand_dims(item, 0)

    zeros = target.variable(np.zeros((sides, len(columns)), x.dtype))
    bias = ops.concatenate([zeros if item is None else ops.take(sided(item), columns, 1) for item in biases], 1)
    matrices = [ops.transpose(ops.take(sided(item), columns, 2), (0, 2, 1)) for item in weights]
    steps, batch, _ = sizes_of(x)
    each = len(activations) if sides == 1 or len(activations) == {"LSTM": 3, "GRU": 2, "RNN": 1}[op_type] else 0
    outputs, *last = target.emit_many(
        op_type,
        [x, *matrices, bias, None, *map(sided, states)],
        [
            TensorType(x.dtype, (steps, sides, batch, units)),
            *[TensorType(x.dtype, (sides, batch, units))] * len(states),
        ],
        hidden_size=units,
        direction="bidirectional" if sides == 2 else direction,
        activations=[_NAMES[name] for name in activations] * (sides if each else 1),
        **attributes,
    )
    if sides == 1:
        return ops.squeeze(outputs, 1), *(ops.squeeze(state, 0) for state in last)
    return ops.reshape(ops.transpose(outputs, (0, 2, 1, 3)), [0, 0, 2 * units], zero_copies=True), *last


@rule("lstm")
def _lstm(target: Target, x: Variable, *operands: Any, direction: str, activations: Any, **rare: Any) -> Any:
    *weights, bias, hidden, cell, lengths, peepholes, projection = operands
    if any(rare.values()) or any(item is not None for item in (lengths, peepholes, projection)):
        return None
    return _layer(target, "LSTM", x, weights, [bias, None], [hidden, cell], direction, activations)


@rule("gru")
def _gru(target: Target, x: Variable, *operands: Any, reset_after: bool, gate_clip: Any, **options: Any) -> Any:
    *weights, bias, hidden, lengths, recurrent_bias = operands
    if gate_clip is not None or lengths is not None:
        return None
    biases = [bias, recurrent_bias]
    return _layer(target, "GRU", x, weights, biases, [hidden], linear_before_reset=int(reset_after), **options)


@rule("rnn")
def _rnn(target: Target, x: Variable, *operands: Any, gate_clip: Any, **options: Any) -> Any:
    *weights, bias, hidden, lengths = operands
    if gate_clip is not None or lengths is not None:
        return None
    return _layer(target, "RNN", x, weights, [bias, None], [hidden], **options)
