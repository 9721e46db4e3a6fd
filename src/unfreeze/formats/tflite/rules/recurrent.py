"""Recurrent layers, which keep their states in variable tensors from one call to the next.

A quantised one is worked out in floats, and its states are rounded to their own levels after each step.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from unfreeze import ops
from unfreeze.core import assumptions
from unfreeze.core.variable import rank, sizes_of
from unfreeze.formats.tflite.quantities import Quantity
from unfreeze.formats.tflite.source import Source, Takes, rule

Inputs: TypeAlias = Sequence[Any]
"""Quantities, with None for those that are left out."""
_GATE_LIMIT = 8
"""LiteRT's integer LSTM sums its gates in int16, with 12 bits after the point."""
_ACTIVATION_NAMES = {1: "relu", 4: "tanh"}


def _real(item: Quantity | None) -> Any:
    return None if item is None or 0 in (item.raw.shape or ()) else item.wide


def _rounded(node: Source, x: Any, place: int) -> Any:
    """`x` as the state at this place of the inputs can hold it."""
    index = node.inputs[place]
    return x if (scaling := node.scope.scaling(index)) is None else Quantity(node.encoded(x, index), scaling).real


def _keep(node: Source, place: int, x: Any, like: Quantity) -> None:
    index = node.inputs[place]
    x = x if sizes_of(x) == sizes_of(like.raw) else ops.reshape(x, [-1, *sizes_of(like.raw)[1:]])
    node.scope.set_state(index, node.encoded(x, index))


def _rows(state: Quantity, width: Any) -> Any:
    return state.real if sizes_of(state.raw)[1:] == (width,) else ops.reshape(state.real, (-1, width))


def _swapped(x: Any, is_time_major: bool) -> Any:
    return x if x is None or is_time_major else ops.swapaxes(x, 0, 1)


def _over_time(step: Callable[..., Any], states: tuple[Any, ...], xs: Any, reverse: bool) -> Any:
    """The last states, and the first of them at each step."""
    if sizes_of(xs)[0] == 1:
        states = step(xs[0], *states)
        return states, states[0][None]

    def advance(states: Any, x: Any) -> Any:
        states = step(x, *states)
        return states, states[0]

    # One initial state serves every example of a batch that is widened for training.
    states = tuple(ops.broadcast_to(item, [ops.size(xs, 1), ops.size(item, 1)]) for item in states)
    return ops.scan(advance, states, xs, reverse=reverse)


def _joined(gates: Sequence[Any]) -> Any:
    """Those of the four gates, side by side. A coupled LSTM has no input gate, for which zeros stand in."""
    parts = [ops.zeros_like(gates[1]) if gates[0] is None else gates[0], *gates[1:]]
    joined = ops.concatenate(parts)
    return ops.transpose(joined) if rank(joined) == 2 else joined


@dataclass
class _Lstm:
    """One direction. Gates are in the order input, forget, candidate, output."""

    node: Source
    input_weights: list[Any]
    recurrent_weights: list[Any]
    peepholes: list[Any]
    biases: list[Any]
    projection: Any
    projection_bias: Any
    norms: list[Any]

    @classmethod
    def of(cls, node: Source, weights: Inputs, norms: Inputs = ()) -> _Lstm:
        real = list(map(_real, weights))
        return cls(node, real[:4], real[4:8], real[8:11], real[11:15], real[15], real[16], list(map(_real, norms)))

    def run(self, x: Any, inputs: Inputs, place: int, reverse: bool = False, extra: Any = None) -> Any:
        """Over `(time, batch, features)`, from the states at `place` and after it. `extra` is added to the gates."""
        node, units = self.node, sizes_of(self.input_weights[1])[0]
        width = units if self.projection is None else sizes_of(self.projection)[0]
        hidden, cell = _rows(inputs[place], width), _rows(inputs[place + 1], units)
        if extra is None and self._is_plain(inputs[place]):
            outputs, hidden, cell = self._as_one_op(x, hidden, cell, reverse)
        else:
            projected = x @ _joined(self.input_weights)
            if inputs[place].scaling is not None and all(item is None for item in self.norms):
                bias = _joined(self.biases)  # the sum saturates before the state's share is added
                projected = ops.clip(projected + bias, -_GATE_LIMIT, _GATE_LIMIT) - bias
            step = self._step(place)
            (hidden, cell), outputs = _over_time(
                step, (hidden, cell), projected if extra is None else projected + extra, reverse
            )
        _keep(node, place, hidden, inputs[place])
        _keep(node, place + 1, cell, inputs[place + 1])
        return outputs

    def _is_plain(self, state: Quantity) -> bool:
        extras = [*self.peepholes, *self.norms, self.projection_bias]
        return (
            state.scaling is None
            and self.input_weights[0] is not None
            and all(item is None for item in extras)
            and self.node["fused_activation_function"] in _ACTIVATION_NAMES
            and not self.node["diagonal_recurrent_tensors"]
        )

    def _as_one_op(self, x: Any, hidden: Any, cell: Any, reverse: bool) -> Any:
        activation = _ACTIVATION_NAMES[self.node["fused_activation_function"]]
        return ops.lstm(
            x,
            _joined(self.input_weights),
            _joined(self.recurrent_weights),
            _joined(self.biases),
            hidden,
            cell,
            projection=None if self.projection is None else ops.transpose(self.projection),
            direction="reverse" if reverse else "forward",
            activations=("sigmoid", activation, activation),
            cell_clip=self.node["cell_clip"] or None,
            projection_clip=self.node["proj_clip"] or None,
        )

    def _step(self, place: int) -> Callable[..., Any]:
        node, recurrent = self.node, _joined(self.recurrent_weights)
        activation, is_diagonal = node.activation(allows_tanh=True), node["diagonal_recurrent_tensors"]
        cell_clip, projection_clip = node["cell_clip"], node["proj_clip"]

        def gate(number: int, x: Any, cell: Any, peephole: Any = None) -> Any:
            x = x if peephole is None else x + cell * peephole
            if self.norms and self.norms[number] is not None:
                x = ops.standardize(x, -1, 1e-8) * self.norms[number]
            return x + self.biases[number]

        def step(x: Any, hidden: Any, cell: Any) -> Any:
            recalled = ops.tile(hidden, (1, 4)) * recurrent if is_diagonal else hidden @ recurrent
            sums = ops.split(x + recalled, 4, -1)
            forget = ops.sigmoid(gate(1, sums[1], cell, self.peepholes[1]))
            is_coupled = self.input_weights[0] is None
            admit = 1 - forget if is_coupled else ops.sigmoid(gate(0, sums[0], cell, self.peepholes[0]))
            cell = forget * cell + admit * activation(gate(2, sums[2], cell))
            cell = _rounded(node, _clipped(cell, cell_clip), place + 1)
            hidden = ops.sigmoid(gate(3, sums[3], cell, self.peepholes[2])) * activation(cell)
            if self.projection is not None:
                hidden = ops.linear(hidden, ops.transpose(self.projection), self.projection_bias)
                hidden = _clipped(hidden, projection_clip)
            return _rounded(node, hidden, place), cell

        return step


def _clipped(x: Any, limit: float) -> Any:
    return ops.clip(x, -limit, limit) if limit > 0 else x


def _require_count(inputs: Inputs, *counts: int) -> None:
    if len(inputs) not in counts:
        raise ValueError(f"expected {' or '.join(map(str, counts))} inputs, got {len(inputs)}")


@rule("UNIDIRECTIONAL_SEQUENCE_LSTM", takes=Takes.QUANTITIES)
def _sequence_lstm(node: Source, *inputs: Any) -> Any:
    _require_count(inputs, 20, 24)
    x = _swapped(inputs[0].real, node["time_major"])
    return _swapped(_Lstm.of(node, inputs[1:18], inputs[20:]).run(x, inputs, 18), node["time_major"])


@rule("LSTM", takes=Takes.QUANTITIES)
def _lstm(node: Source, *inputs: Any) -> Any:
    if node["kernel_type"]:
        return _basic_lstm(node, *(item.real for item in inputs))
    _require_count(inputs, 20, 24)
    return _Lstm.of(node, inputs[1:18], inputs[20:]).run(inputs[0].real[None], inputs, 18)[0]


def _basic_lstm(node: Source, x: Any, hidden: Any, weights: Any, bias: Any, cell: Any) -> Any:
    """One matrix serves the input and the state. The last two results are its scratch space."""
    node.ignore("fused_activation_function")
    both = ops.concatenate([x, hidden], -1)
    sums = ops.linear(both, ops.transpose(weights), bias)
    admit, candidate, forget, emit = ops.split(sums, 4, -1)
    cell = ops.sigmoid(admit) * ops.tanh(candidate) + ops.sigmoid(forget) * cell
    hidden = ops.sigmoid(emit) * ops.tanh(cell)
    for place, state in ((1, hidden), (4, cell)):
        node.scope.set_state(node.inputs[place], node.encoded(state, node.inputs[place]))
    return hidden, cell, both, sums


def _both_ways(node: Source, forward: Any, backward: Any) -> Any:
    results = [_swapped(item, node["time_major"]) for item in (forward, backward)]
    return ops.concatenate(results, -1) if node["merge_outputs"] else results


@rule("BIDIRECTIONAL_SEQUENCE_LSTM", takes=Takes.QUANTITIES)
def _bidirectional_lstm(node: Source, *inputs: Any) -> Any:
    """A second input has weights of its own, or else it is what the backward direction reads."""
    _require_count(inputs, 48)
    x, second = (_swapped(_real(inputs[place]), node["time_major"]) for place in (0, 39))
    weights = [list(map(_real, inputs[start : start + 4])) for start in (40, 44)]
    extras = [None if second is None or gates[1] is None else second @ _joined(gates) for gates in weights]
    behind = second if second is not None and extras[0] is None else x
    forward = _Lstm.of(node, inputs[1:18]).run(x, inputs, 35, False, extras[0])
    return _both_ways(node, forward, _Lstm.of(node, inputs[18:35]).run(behind, inputs, 37, True, extras[1]))


def _simple_layer(node: Source, x: Any, inputs: Inputs, first: int, reverse: bool = False, extra: Any = None) -> Any:
    """From `first` on, the inputs are the weights, the recurrent weights, the bias and the state."""
    weights, recurrent, bias, state = inputs[first : first + 4]
    activation, recurrent = node.activation(allows_tanh=True), ops.transpose(recurrent.wide)
    projected = ops.linear(x, ops.transpose(weights.wide), bias.wide)
    (hidden,), outputs = _over_time(
        lambda x, hidden: (activation(x + hidden @ recurrent),),
        (state.real,),
        projected if extra is None else projected + extra,
        reverse,
    )
    _keep(node, first + 3, hidden, state)
    return outputs


@rule("RNN", takes=Takes.QUANTITIES)
def _rnn(node: Source, *inputs: Any) -> Any:
    _require_count(inputs, 5)
    return _simple_layer(node, inputs[0].real[None], inputs, 1)[0]


@rule("UNIDIRECTIONAL_SEQUENCE_RNN", takes=Takes.QUANTITIES)
def _sequence_rnn(node: Source, *inputs: Any) -> Any:
    _require_count(inputs, 5)
    return _swapped(_simple_layer(node, _swapped(inputs[0].real, node["time_major"]), inputs, 1), node["time_major"])


@rule("BIDIRECTIONAL_SEQUENCE_RNN", takes=Takes.QUANTITIES)
def _bidirectional_rnn(node: Source, *inputs: Any) -> Any:
    _require_count(inputs, 12)
    x, second = (_swapped(_real(inputs[place]), node["time_major"]) for place in (0, 9))
    weights = map(_real, inputs[10:])
    extras = [None if second is None or item is None else second @ ops.transpose(item) for item in weights]
    behind = second if second is not None and extras[0] is None else x
    forward = _simple_layer(node, x, inputs, 1, False, extras[0])
    return _both_ways(node, forward, _simple_layer(node, behind, inputs, 5, True, extras[1]))


@rule("SVDF", takes=Takes.QUANTITIES)
def _svdf(node: Source, x: Quantity, by_feature: Quantity, by_time: Quantity, bias: Any, state: Quantity) -> Any:
    """Each filter keeps its latest results, and weighs them by age. `rank` filters add up to one output."""
    filters, memory = map(assumptions.fixed, sizes_of(by_time.raw))
    assumptions.require_at_least(node["rank"], 1, "the rank")
    latest = _rounded(node, ops.linear(x.real, ops.transpose(by_feature.wide)), 4)
    history = ops.concatenate([ops.reshape(state.real, (-1, filters, memory))[:, :, 1:], latest[:, :, None]], 2)
    _keep(node, 4, history, state)
    y = ops.sum(ops.reshape(history * by_time.wide, (-1, filters // node["rank"], node["rank"] * memory)), 2)
    y, activation = y if bias is None else y + bias.wide, node.activation(allows_tanh=True)
    return activation(y) if x.scaling is None else y  # the integer kernel relies on its output's range instead
