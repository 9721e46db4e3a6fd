"""Recurrent layers.

Sequences are (time, batch, features), and weights are (inputs, gates * units). The inputs of all steps are projected
in one product, so the loop holds only what depends on the state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from unfreeze._util.errors import OpError
from unfreeze.core.op import composite
from unfreeze.core.schema import Float, Indices, Tensor
from unfreeze.core.sizes import Size
from unfreeze.core.traits import Trait
from unfreeze.core.variable import sizes_of
from unfreeze.ops.elementwise.activations import sigmoid
from unfreeze.ops.elementwise.transcendental import tanh
from unfreeze.ops.nn.layers import linear
from unfreeze.ops.nn.unrolling import (
    Activation,
    Direction,
    Tensors,
    activation_function,
    checked_extent,
    clipped,
    pieces,
    ranked,
    require_shapes,
    run_layer,
    unroll,
    zero_state,
)
from unfreeze.ops.shapes.creation import size

__all__ = ["gru", "gru_cell", "lstm", "lstm_cell", "rnn", "rnn_cell", "sru", "sru_cell"]


class LstmStep(NamedTuple):
    input_gate: Tensor
    forget_gate: Tensor
    candidate: Tensor
    output_gate: Tensor
    cell: Tensor
    squashed_cell: Tensor
    hidden: Tensor


@dataclass(frozen=True)
class LstmUnit:
    """The equations of an LSTM, from the projected input and the last state on."""

    recurrent_weights: Tensor
    peepholes: Tensor | None = None
    projection: Tensor | None = None
    activations: Sequence[Activation] = ("sigmoid", "tanh", "tanh")
    coupled: bool = False
    gate_clip: float | None = None
    cell_clip: float | None = None
    projection_clip: float | None = None

    def __call__(self, projected: Tensor, hidden: Tensor, cell: Tensor) -> LstmStep:
        gate, propose = (activation_function(activation, self.gate_clip) for activation in self.activations[:2])
        admit, forget, candidate, emit = pieces(projected + hidden @ self.recurrent_weights, 4)
        if self.peepholes is not None:
            peepholes = pieces(self.peepholes, 3)
            admit, forget = admit + cell * peepholes[0], forget + cell * peepholes[1]
        admit, candidate = gate(admit), propose(candidate)
        forget = 1 - admit if self.coupled else gate(forget)
        cell = clipped(forget * cell + admit * candidate, self.cell_clip)
        emit = gate(emit if self.peepholes is None else emit + cell * peepholes[2])
        squashed = activation_function(self.activations[2])(cell)
        hidden = emit * squashed
        if self.projection is not None:
            hidden = clipped(hidden @ self.projection, self.projection_clip)
        return LstmStep(admit, forget, candidate, emit, cell, squashed, hidden)


def _check_weights(
    x: Tensor, input_weights: Tensor, recurrent_weights: Tensor, bias: Tensor, hidden: Tensor, columns: Size
) -> None:
    width = sizes_of(recurrent_weights)[0]
    require_shapes(
        input_weights=(input_weights, (sizes_of(x)[-1], columns)),
        recurrent_weights=(recurrent_weights, (width, columns)),
        bias=(bias, (columns,)),
        hidden=(hidden, (sizes_of(x)[-2], width)),
    )


def _check_lstm(x: Tensor, input_weights: Tensor, bias: Tensor, hidden: Tensor, cell: Tensor, unit: LstmUnit) -> None:
    width = checked_extent(unit.recurrent_weights, 2, 0, "recurrent_weights")
    units = width if unit.projection is None else checked_extent(unit.projection, 2, 0, "projection")
    _check_weights(x, input_weights, unit.recurrent_weights, bias, hidden, 4 * units)
    require_shapes(
        cell=(cell, (sizes_of(x)[-2], units)),
        peepholes=(unit.peepholes, (3 * units,)),
        projection=(unit.projection, (units, width)),
    )
    if len(unit.activations) != 3:
        raise OpError(f"expected 3 activations, got {len(unit.activations)}")


@composite(traits=Trait.RECURRENT | Trait.HOLDS_WEIGHTS)
def lstm(
    x: Float,
    input_weights: Float,
    recurrent_weights: Float,
    bias: Float | None = None,
    hidden: Float | None = None,
    cell: Float | None = None,
    lengths: Indices | None = None,
    peepholes: Float | None = None,
    projection: Float | None = None,
    *,
    direction: Direction = "forward",
    activations: Sequence[Activation] = ("sigmoid", "tanh", "tanh"),
    coupled: bool = False,
    gate_clip: float | None = None,
    cell_clip: float | None = None,
    projection_clip: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """A long short-term memory over (time, batch, features). Gives the outputs and the last hidden and cell states.

    The columns of the weights hold the input gate, forget gate, candidate and output gate; `peepholes` holds the
    three gates. States start at 0 unless given. Past its entry of `lengths`, a sequence keeps its state and outputs 0.
    For "both" directions, weights and states have a first axis of 2, and the outputs are joined along the last.

    `activations` are for the gates, the candidate and the output: each a name, or a tuple such as
    `("leaky_relu", 0.1)`. `coupled` makes the forget gate 1 less the input gate. `gate_clip` limits what enters
    the gates and the candidate, and `cell_clip` the cell. `projection` is a matrix applied to each output.
    """

    def run(x: Tensor, live: Tensor, reverse: bool, chosen: Sequence[Activation], *operands: Any) -> Tensors:
        input_weights, recurrent_weights, bias, hidden, cell, peepholes, projection = operands
        unit = LstmUnit(
            recurrent_weights, peepholes, projection, chosen, coupled, gate_clip, cell_clip, projection_clip
        )
        _check_lstm(x, input_weights, bias, hidden, cell, unit)
        hidden = zero_state(x, size(recurrent_weights, 0)) if hidden is None else hidden
        cell = zero_state(x, size(recurrent_weights, 1) // 4) if cell is None else cell

        def step(*tensors: Tensor) -> tuple[Tensor, Tensors]:
            result = unit(*tensors)
            return result.hidden, (result.hidden, result.cell)

        return unroll(step, (hidden, cell), (linear(x, input_weights, bias),), live, reverse)

    operands = input_weights, recurrent_weights, bias, hidden, cell, peepholes, projection
    outputs, hidden, cell = run_layer(run, x, lengths, operands, (2, 2, 1, 2, 2, 1, 2), direction, activations, 3)
    return outputs, hidden, cell


@composite()
def lstm_cell(
    x: Float,
    input_weights: Float,
    recurrent_weights: Float,
    bias: Float | None,
    hidden: Float,
    cell: Float,
    peepholes: Float | None = None,
    projection: Float | None = None,
    *,
    activations: Sequence[Activation] = ("sigmoid", "tanh", "tanh"),
    coupled: bool = False,
    gate_clip: float | None = None,
    cell_clip: float | None = None,
    projection_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """One step of `lstm` on (batch, features). Gives the new hidden and cell states."""
    matrices = x, input_weights, recurrent_weights, hidden, cell, projection
    x, input_weights, recurrent_weights, hidden, cell, projection = (ranked(item, 2) for item in matrices)
    bias, peepholes = ranked(bias, 1), ranked(peepholes, 1)
    unit = LstmUnit(
        recurrent_weights, peepholes, projection, activations, coupled, gate_clip, cell_clip, projection_clip
    )
    checked_extent(x, 2, 0, "x")
    _check_lstm(x, input_weights, bias, hidden, cell, unit)
    result = unit(linear(x, input_weights, bias), hidden, cell)
    return result.hidden, result.cell


class GruStep(NamedTuple):
    reset_gate: Tensor
    update_gate: Tensor
    candidate: Tensor
    hidden: Tensor


def gru_unit(
    recurrent_weights: Tensor,
    recurrent_bias: Tensor | None = None,
    reset_after: bool = True,
    activations: Sequence[Activation] = ("sigmoid", "tanh"),
    gate_clip: float | None = None,
) -> Callable[[Tensor, Tensor], GruStep]:
    """The equations of a GRU, as a function of the projected input and the last state."""
    if len(activations) != 2:
        raise OpError(f"expected 2 activations, got {len(activations)}")
    gate, propose = (activation_function(activation, gate_clip) for activation in activations)
    units = size(recurrent_weights, 0)
    if not reset_after:
        for_gates, for_candidate = recurrent_weights[:, : 2 * units], recurrent_weights[:, 2 * units :]

    def step(projected: Tensor, hidden: Tensor) -> GruStep:
        if reset_after:
            ours, recalled = pieces(projected, 3), pieces(linear(hidden, recurrent_weights, recurrent_bias), 3)
        else:
            ours = pieces(projected if recurrent_bias is None else projected + recurrent_bias, 3)
            recalled = pieces(hidden @ for_gates, 2)
        reset, update = gate(ours[0] + recalled[0]), gate(ours[1] + recalled[1])
        candidate = propose(ours[2] + (reset * recalled[2] if reset_after else (reset * hidden) @ for_candidate))
        return GruStep(reset, update, candidate, update * hidden + (1 - update) * candidate)

    return step


def _check_gru(x: Tensor, *operands: Any) -> None:
    input_weights, recurrent_weights, bias, hidden, recurrent_bias = operands
    columns = 3 * checked_extent(recurrent_weights, 2, 0, "recurrent_weights")
    _check_weights(x, input_weights, recurrent_weights, bias, hidden, columns)
    require_shapes(recurrent_bias=(recurrent_bias, (columns,)))


def _with_output(hidden: Tensor) -> tuple[Tensor, Tensors]:
    return hidden, (hidden,)


@composite(traits=Trait.RECURRENT | Trait.HOLDS_WEIGHTS)
def gru(
    x: Float,
    input_weights: Float,
    recurrent_weights: Float,
    bias: Float | None = None,
    hidden: Float | None = None,
    lengths: Indices | None = None,
    recurrent_bias: Float | None = None,
    *,
    direction: Direction = "forward",
    reset_after: bool = True,
    activations: Sequence[Activation] = ("sigmoid", "tanh"),
    gate_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """A gated recurrent unit over (time, batch, features). Gives the outputs and the last state; see also `lstm`.

    The columns of the weights hold the reset gate, update gate and candidate. With `reset_after`, as in PyTorch, the
    reset gate scales the recurrent product and `recurrent_bias`; otherwise it scales the state before the product.
    """

    def run(x: Tensor, live: Tensor, reverse: bool, chosen: Sequence[Activation], *operands: Any) -> Tensors:
        _check_gru(x, *operands)
        input_weights, recurrent_weights, bias, hidden, recurrent_bias = operands
        unit = gru_unit(recurrent_weights, recurrent_bias, reset_after, chosen, gate_clip)
        hidden = zero_state(x, size(recurrent_weights, 0)) if hidden is None else hidden
        projected = linear(x, input_weights, bias)
        return unroll(lambda *tensors: _with_output(unit(*tensors).hidden), (hidden,), (projected,), live, reverse)

    operands = input_weights, recurrent_weights, bias, hidden, recurrent_bias
    outputs, hidden = run_layer(run, x, lengths, operands, (2, 2, 1, 2, 1), direction, activations, 2)
    return outputs, hidden


@composite()
def gru_cell(
    x: Float,
    input_weights: Float,
    recurrent_weights: Float,
    bias: Float | None,
    hidden: Float,
    recurrent_bias: Float | None = None,
    *,
    reset_after: bool = True,
    activations: Sequence[Activation] = ("sigmoid", "tanh"),
    gate_clip: float | None = None,
) -> Tensor:
    """One step of `gru` on (batch, features). Gives the new state."""
    checked_extent(x, 2, 0, "x")
    _check_gru(x, input_weights, recurrent_weights, bias, hidden, recurrent_bias)
    unit = gru_unit(recurrent_weights, recurrent_bias, reset_after, activations, gate_clip)
    return unit(linear(x, input_weights, bias), hidden).hidden


@composite(traits=Trait.RECURRENT | Trait.HOLDS_WEIGHTS)
def rnn(
    x: Float,
    input_weights: Float,
    recurrent_weights: Float,
    bias: Float | None = None,
    hidden: Float | None = None,
    lengths: Indices | None = None,
    *,
    direction: Direction = "forward",
    activations: Sequence[Activation] = ("tanh",),
    gate_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """A simple recurrent layer over (time, batch, features). Gives the outputs and the last state; see also `lstm`."""

    def run(x: Tensor, live: Tensor, reverse: bool, chosen: Sequence[Activation], *operands: Any) -> Tensors:
        input_weights, recurrent_weights, bias, hidden = operands
        units = checked_extent(recurrent_weights, 2, 0, "recurrent_weights")
        _check_weights(x, input_weights, recurrent_weights, bias, hidden, units)
        hidden = zero_state(x, size(recurrent_weights, 0)) if hidden is None else hidden

        def step(projected: Tensor, hidden: Tensor) -> tuple[Tensor, Tensors]:
            return _with_output(activation_function(chosen[0], gate_clip)(projected + hidden @ recurrent_weights))

        return unroll(step, (hidden,), (linear(x, input_weights, bias),), live, reverse)

    operands = input_weights, recurrent_weights, bias, hidden
    outputs, hidden = run_layer(run, x, lengths, operands, (2, 2, 1, 2), direction, activations, 1)
    return outputs, hidden


@composite()
def rnn_cell(
    x: Float,
    input_weights: Float,
    recurrent_weights: Float,
    bias: Float | None,
    hidden: Float,
    *,
    activation: Activation = "tanh",
    gate_clip: float | None = None,
) -> Tensor:
    """One step of `rnn` on (batch, features): `activation(x @ input_weights + hidden @ recurrent_weights + bias)`."""
    checked_extent(x, 2, 0, "x")
    _check_weights(
        x, input_weights, recurrent_weights, bias, hidden, checked_extent(recurrent_weights, 2, 0, "recurrent_weights")
    )
    return activation_function(activation, gate_clip)(linear(x, input_weights, bias) + hidden @ recurrent_weights)


def sru_gates(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensors:
    """The candidate, forget gate and reset gate, none of which depends on the state."""
    candidate, *gates = pieces(x @ weights, 3)
    if bias is not None:
        gates = [gate + shift for gate, shift in zip(gates, pieces(bias, 2), strict=True)]
    return candidate, *map(sigmoid, gates)


def sru_memory(candidate: Tensor, forget: Tensor, cell: Tensor, live: Tensor | None, reverse: bool) -> Tensors:
    """The cell state at every step, and the last."""
    inputs = (1 - forget) * candidate, forget
    return unroll(lambda fresh, keep, cell: _with_output(keep * cell + fresh), (cell,), inputs, live, reverse)


def _check_sru(x: Tensor, weights: Tensor, bias: Tensor | None, cell: Tensor | None) -> None:
    batch, units = sizes_of(x)[-2:]
    require_shapes(weights=(weights, (units, 3 * units)), bias=(bias, (2 * units,)), cell=(cell, (batch, units)))


@composite(traits=Trait.RECURRENT | Trait.HOLDS_WEIGHTS)
def sru(
    x: Float,
    weights: Float,
    bias: Float | None = None,
    cell: Float | None = None,
    lengths: Indices | None = None,
    *,
    direction: Direction = "forward",
) -> tuple[Tensor, Tensor]:
    """A simple recurrent unit (Lei and Zhang, 2017) over (time, batch, features). Gives the outputs and last state.

    The columns of `weights` hold the candidate, forget gate and reset gate, and `bias` the two gates. See also `lstm`.
    """

    def run(x: Tensor, live: Tensor, reverse: bool, chosen: Sequence[Activation], *operands: Any) -> Tensors:
        _check_sru(x, *operands)
        weights, bias, cell = operands
        candidate, forget, reset = sru_gates(x, weights, bias)
        cells, last = sru_memory(candidate, forget, zero_state(x, size(x, 2)) if cell is None else cell, live, reverse)
        return reset * tanh(cells) + (1 - reset) * x, last

    outputs, cell = run_layer(run, x, lengths, (weights, bias, cell), (2, 1, 2), direction, (), 0)
    return outputs, cell


@composite()
def sru_cell(x: Float, weights: Float, bias: Float | None, cell: Float) -> tuple[Tensor, Tensor]:
    """One step of `sru` on (batch, features). Gives the output and the new state."""
    x, weights, bias, cell = map(ranked, (x, weights, bias, cell), (2, 2, 1, 2))
    checked_extent(x, 2, 0, "x")
    _check_sru(x, weights, bias, cell)
    candidate, forget, reset = sru_gates(x, weights, bias)
    cell = forget * cell + (1 - forget) * candidate
    return reset * tanh(cell) + (1 - reset) * x, cell
