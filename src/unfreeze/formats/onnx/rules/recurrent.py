"""Recurrent layers. ONNX keeps their gates in another order, and their weights transposed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unfreeze import ops
from unfreeze.core import assumptions
from unfreeze.core.variable import Variable, sizes_of, type_of
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._reading import one_of

_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "affine": ("affine", 1.0, 0.0),
    "elu": ("elu", 1.0),
    "hardsigmoid": ("hard_sigmoid", 0.2, 0.5),
    "leakyrelu": ("leaky_relu", 0.01),
    "scaledtanh": ("scaled_tanh", 1.0, 1.0),
    "thresholdedrelu": ("thresholded_relu", 1.0),
    **{name: (name,) for name in ("relu", "sigmoid", "softplus", "softsign", "tanh")},
}
"""Our name for each, and the defaults of the alpha and beta that it takes."""


class _Layer:
    """Converts the operands and results of one node. `gates` lists ONNX's places in our order."""

    def __init__(self, node: Source, recurrent: Variable, gates: Sequence[int], activations: Sequence[str]) -> None:
        direction = one_of(node, "direction", {"forward": "forward", "reverse": "reverse", "bidirectional": "both"})
        self._both, self._batch_first = direction == "both", one_of(node, "layout", {0: False, 1: True})
        self._gates, self._units = gates, ops.size(recurrent, 2)
        units = node.get("hidden_size")
        if recurrent.shape is not None:
            directions, _, width = sizes_of(recurrent)
            assumptions.require_equal(directions, 1 + self._both, "the first size of R and the number of directions")
            assumptions.require_equal(width, units or width, "the last size of R and hidden_size")
        chosen = node.get("activations") or activations
        self.options = {
            "direction": direction,
            "activations": _activations(node, chosen if self._both else chosen[: len(activations)]),
            "gate_clip": node.get("clip"),
        }

    def _by_direction(self, x: Any) -> Any:
        return x if self._both else ops.squeeze(x, 0)

    def gated(self, x: Variable | None, first: int = 0, gates: Sequence[int] | None = None) -> Any:
        """Weights, or the half of the biases that starts at the gate `first`."""
        if x is None:
            return None
        starts = [self._units * (first + gate) for gate in gates or self._gates]
        joined = ops.concatenate([ops.slice(x, [start], [start + self._units], (1,)) for start in starts], 1)
        return self._by_direction(ops.moveaxis(joined, 1, -1))

    def biases(self, bias: Variable | None) -> tuple[Any, Any]:
        if bias is not None and bias.shape is not None and (units := type_of(self._units).contents):
            wanted = 2 * len(self._gates) * units[0]
            assumptions.require_equal(sizes_of(bias)[-1], wanted, "the last size of B and that of two sets of biases")
        return self.gated(bias), self.gated(bias, len(self._gates))

    def bias(self, bias: Variable | None) -> Any:
        return None if bias is None else ops.add(*self.biases(bias))

    def swapped(self, x: Any) -> Any:
        return ops.transpose(x, (1, 0, 2)) if self._batch_first else x

    def state(self, x: Variable | None) -> Any:
        return None if x is None else self._by_direction(self.swapped(x))

    def results(self, outputs: Variable, *states: Variable) -> Any:
        apart = ops.reshape(outputs, (ops.size(outputs, 0), ops.size(outputs, 1), 1 + self._both, self._units))
        last = (self.swapped(state if self._both else ops.expand_dims(state, 0)) for state in states)
        return ops.transpose(apart, (1, 0, 2, 3) if self._batch_first else (0, 2, 1, 3)), *last


def _activations(node: Source, chosen: Sequence[str]) -> list[Any]:
    """Only the functions that take an alpha or a beta use one up."""
    given = [iter(node.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    if unknown := [name for name in chosen if name.lower() not in _ACTIVATIONS]:
        raise ValueError(f"expected activations that ONNX defines, got {unknown}")
    entries = (_ACTIVATIONS[name.lower()] for name in chosen)
    return [(name, *map(next, given, defaults)) for name, *defaults in entries]


@rule("RNN", "GRU")
def _rnn_or_gru(
    node: Source,
    x: Variable,
    weights: Variable,
    recurrent: Variable,
    bias: Variable | None = None,
    lengths: Variable | None = None,
    hidden: Variable | None = None,
) -> Any:
    simple = node.op_type == "RNN"
    layer = (
        _Layer(node, recurrent, (0,), ["Tanh"]) if simple else _Layer(node, recurrent, (1, 0, 2), ["Sigmoid", "Tanh"])
    )
    operands, state = (layer.swapped(x), layer.gated(weights), layer.gated(recurrent)), layer.state(hidden)
    if simple:
        return layer.results(*ops.rnn(*operands, layer.bias(bias), state, lengths, **layer.options))
    (ours, recalled), reset_after = layer.biases(bias), bool(node.get("linear_before_reset", 0))
    return layer.results(*ops.gru(*operands, ours, state, lengths, recalled, reset_after=reset_after, **layer.options))


def lstm_layer(node: Source, recurrent: Variable) -> _Layer:
    return _Layer(node, recurrent, (0, 2, 3, 1), ["Sigmoid", "Tanh", "Tanh"])


@rule("LSTM")
def _lstm(
    node: Source,
    x: Variable,
    weights: Variable,
    recurrent: Variable,
    bias: Variable | None = None,
    lengths: Variable | None = None,
    hidden: Variable | None = None,
    cell: Variable | None = None,
    peepholes: Variable | None = None,
) -> Any:
    layer = lstm_layer(node, recurrent)
    operands = layer.swapped(x), layer.gated(weights), layer.gated(recurrent), layer.bias(bias)
    extras = layer.state(hidden), layer.state(cell), lengths, layer.gated(peepholes, gates=(0, 2, 1))
    return layer.results(*ops.lstm(*operands, *extras, coupled=bool(node.get("input_forget", 0)), **layer.options))
