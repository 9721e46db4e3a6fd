"""Recurrent layers.

Sequences are (time, batch, features), and weights are (inputs, gates * units). The inputs of all steps are projected
in one product, so the loop holds only what depends on the state.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from unfreeze.core import assumptions
from unfreeze.core.errors import OpError
from unfreeze.core.op import composite
from unfreeze.core.schema import Float, Indices, Tensor
from unfreeze.core.sizes import Size
from unfreeze.core.variable import rank
from unfreeze.ops import _activations
from unfreeze.ops._activations import sigmoid
from unfreeze.ops._arithmetic import maximum, minimum
from unfreeze.ops._control_flow import scan
from unfreeze.ops._creation import cast, iota, shape, size, zeros_like
from unfreeze.ops._indexing import check_indices, concatenate, stack
from unfreeze.ops._layers import linear
from unfreeze.ops._logic import where
from unfreeze.ops._shapes import broadcast_to, expand_dims, reshape
from unfreeze.ops._transcendental import tanh

__all__ = ["gru", "gru_cell", "lstm", "lstm_cell", "rnn", "rnn_cell", "sru", "sru_cell"]

Direction: TypeAlias = Literal["forward", "reverse", "both"]
Activation: TypeAlias = str | Sequence[str | float]
"""A name, or a name followed by its parameters."""
Function: TypeAlias = Callable[[Tensor], Tensor]
Tensors: TypeAlias = tuple[Tensor, ...]

_NAMED = ("elu", "hard_sigmoid", "leaky_relu", "relu", "sigmoid", "softplus", "softsign", "thresholded_relu")
_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(_activations, name) for name in _NAMED},
    "tanh": tanh,
    "affine": lambda x, slope=1.0, offset=0.0: x * slope + offset,
    "scaled_tanh": lambda x, outer=1.0, inner=1.0: tanh(x * inner) * outer,
}


def _clipped(x: Tensor, limit: float | None) -> Tensor:
    if limit is not None and limit <= 0:
        raise OpError(f"expected a clipping limit above 0 or None, got {limit}")
    return x if limit is None else minimum(maximum(x, -limit), limit)


def _function(activation: Activation, clip: float | None = None) -> Function:
    name, *parameters = [activation] if isinstance(activation, str) else activation or [""]
    if name not in _ACTIVATIONS or len(parameters) > 2:
        raise OpError(f"expected one of {sorted(_ACTIVATIONS)}, alone or with its parameters, got {activation!r}")
    return lambda x: _ACTIVATIONS[str(name)](_clipped(x, clip), *parameters)


def _require_shapes(**operands: tuple[Tensor | None, Sequence[Size]]) -> None:
    for name, (operand, wanted) in operands.items():
        if operand is not None and (
            rank(operand) != len(wanted) or False in map(assumptions.are_equal, operand._type.shape, wanted)
        ):
            shown = assumptions.shown_shape
            raise OpError(f"expected {name} of shape {shown(wanted)}, got {shown(operand._type.shape)}")


def _extent(x: Tensor, ndim: int, axis: int, name: str) -> Size:
    assumptions.require_equal(rank(x), ndim, f"the rank of {name} and {ndim}")
    extent: Size = x._type.shape[axis]
    return extent


def _ranked(x: Tensor | None, ndim: int) -> Any:
    """Gives an operand of unknown rank the one it must have, as the loop's body needs it."""
    return x if x is None or x.shape is not None else reshape(x, reshape(shape(x), [ndim]))


def pieces(x: Tensor, count: int) -> list[Tensor]:
    """Equal parts of the last axis."""
    width = size(x, -1) // count
    return [x[..., width * part : width * (part + 1)] for part in range(count)]


def _zeros(x: Tensor, width: Tensor) -> Tensor:
    return zeros_like(broadcast_to(0, [size(x, 1), width]), x.dtype)


def live_steps(x: Tensor, lengths: Tensor) -> Tensor:
    """A (time, batch, 1) mask of the steps within each sequence. A length outside 0 to `time` is an error."""
    _require_shapes(lengths=(lengths, x._type.shape[1:2]))
    lengths = cast(check_indices(lengths, iota(size(x, 0) + 1)), "int64")
    return expand_dims(expand_dims(iota(size(x, 0)), 1) < lengths, 2)


def _unroll(
    step: Callable[..., tuple[Tensor, Tensors]], states: Tensors, inputs: Tensors, live: Tensor | None, reverse: bool
) -> Tensors:
    """The outputs and last states of `step(*inputs, *states)`. Outside `live`, states stand still and outputs are 0."""

    def advance(old: Tensors, now: Tensors) -> tuple[Tensors, Tensor]:
        output, new = step(*now[: len(inputs)], *old)
        new = tuple(reshape(after, [size(before, 0), size(before, 1)]) for after, before in zip(new, old, strict=True))
        if live is None:
            return new, output
        return tuple(where(now[-1], *pair) for pair in zip(new, old, strict=True)), where(now[-1], output, 0)

    states, outputs = scan(advance, states, inputs if live is None else (*inputs, live), reverse=reverse)
    return outputs, *states


def _layer(
    run: Callable[..., Tensors],
    x: Tensor,
    lengths: Tensor | None,
    operands: Sequence[Tensor | None],
    ranks: Sequence[int],
    direction: Direction,
    activations: Sequence[Activation],
    count: int,
) -> Tensors:
    """Calls `run(x, live, reverse, activations, *operands)` for each direction, and joins the results."""
    x, lengths = _ranked(x, 3), _ranked(lengths, 1)
    operands = [_ranked(item, ndim + (direction == "both")) for item, ndim in zip(operands, ranks, strict=True)]
    _extent(x, 3, 0, "x")
    if len(activations) not in ((count, 2 * count) if direction == "both" else (count,)):
        raise OpError(f"expected {count} activations, or as many for each direction, got {len(activations)}")
    live = None if lengths is None else live_steps(x, lengths)
    x = x if live is None else where(live, x, 0)  # NaN in the padding must not reach the gradients
    if direction != "both":
        return run(x, live, direction == "reverse", activations, *operands)
    for operand in operands:
        if operand is not None:
            assumptions.require_at_least(rank(operand), 2, "the rank of an operand that holds both directions")
            assumptions.require_equal(operand._type.shape[0], 2, "the first size of each weight and state and 2")
    forward, backward = (
        run(x, live, side == 1, chosen, *(None if operand is None else operand[side] for operand in operands))
        for side, chosen in enumerate((activations[:count], activations[-count:]))
    )
    outputs, *states = zip(forward, backward, strict=True)
    return concatenate(outputs, -1), *map(stack, states)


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
        gate, propose = (_function(activation, self.gate_clip) for activation in self.activations[:2])
        admit, forget, candidate, emit = pieces(projected + hidden @ self.recurrent_weights, 4)
        if self.peepholes is not None:
            peepholes = pieces(self.peepholes, 3)
            admit, forget = admit + cell * peepholes[0], forget + cell * peepholes[1]
        admit, candidate = gate(admit), propose(candidate)
        forget = 1 - admit if self.coupled else gate(forget)
        cell = _clipped(forget * cell + admit * candidate, self.cell_clip)
        emit = gate(emit if self.peepholes is None else emit + cell * peepholes[2])
        squashed = _function(self.activations[2])(cell)
        hidden = emit * squashed
        if self.projection is not None:
            hidden = _clipped(hidden @ self.projection, self.projection_clip)
        return LstmStep(admit, forget, candidate, emit, cell, squashed, hidden)


def _check_weights(
    x: Tensor, input_weights: Tensor, recurrent_weights: Tensor, bias: Tensor, hidden: Tensor, columns: Size
) -> None:
    width = recurrent_weights._type.shape[0]
    _require_shapes(
        input_weights=(input_weights, (x._type.shape[-1], columns)),
        recurrent_weights=(recurrent_weights, (width, columns)),
        bias=(bias, (columns,)),
        hidden=(hidden, (x._type.shape[-2], width)),
    )


def _check_lstm(x: Tensor, input_weights: Tensor, bias: Tensor, hidden: Tensor, cell: Tensor, unit: LstmUnit) -> None:
    width = _extent(unit.recurrent_weights, 2, 0, "recurrent_weights")
    units = width if unit.projection is None else _extent(unit.projection, 2, 0, "projection")
    _check_weights(x, input_weights, unit.recurrent_weights, bias, hidden, 4 * units)
    _require_shapes(
        cell=(cell, (x._type.shape[-2], units)),
        peepholes=(unit.peepholes, (3 * units,)),
        projection=(unit.projection, (units, width)),
    )
    if len(unit.activations) != 3:
        raise OpError(f"expected 3 activations, got {len(unit.activations)}")


@composite()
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
        hidden = _zeros(x, size(recurrent_weights, 0)) if hidden is None else hidden
        cell = _zeros(x, size(recurrent_weights, 1) // 4) if cell is None else cell

        def step(*tensors: Tensor) -> tuple[Tensor, Tensors]:
            result = unit(*tensors)
            return result.hidden, (result.hidden, result.cell)

        return _unroll(step, (hidden, cell), (linear(x, input_weights, bias),), live, reverse)

    operands = input_weights, recurrent_weights, bias, hidden, cell, peepholes, projection
    outputs, hidden, cell = _layer(run, x, lengths, operands, (2, 2, 1, 2, 2, 1, 2), direction, activations, 3)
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
    x, input_weights, recurrent_weights, hidden, cell, projection = (_ranked(item, 2) for item in matrices)
    bias, peepholes = _ranked(bias, 1), _ranked(peepholes, 1)
    unit = LstmUnit(
        recurrent_weights, peepholes, projection, activations, coupled, gate_clip, cell_clip, projection_clip
    )
    _extent(x, 2, 0, "x")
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
    gate, propose = (_function(activation, gate_clip) for activation in activations)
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
    columns = 3 * _extent(recurrent_weights, 2, 0, "recurrent_weights")
    _check_weights(x, input_weights, recurrent_weights, bias, hidden, columns)
    _require_shapes(recurrent_bias=(recurrent_bias, (columns,)))


def _with_output(hidden: Tensor) -> tuple[Tensor, Tensors]:
    return hidden, (hidden,)


@composite()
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
        hidden = _zeros(x, size(recurrent_weights, 0)) if hidden is None else hidden
        projected = linear(x, input_weights, bias)
        return _unroll(lambda *tensors: _with_output(unit(*tensors).hidden), (hidden,), (projected,), live, reverse)

    operands = input_weights, recurrent_weights, bias, hidden, recurrent_bias
    outputs, hidden = _layer(run, x, lengths, operands, (2, 2, 1, 2, 1), direction, activations, 2)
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
    _extent(x, 2, 0, "x")
    _check_gru(x, input_weights, recurrent_weights, bias, hidden, recurrent_bias)
    unit = gru_unit(recurrent_weights, recurrent_bias, reset_after, activations, gate_clip)
    return unit(linear(x, input_weights, bias), hidden).hidden


@composite()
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
        units = _extent(recurrent_weights, 2, 0, "recurrent_weights")
        _check_weights(x, input_weights, recurrent_weights, bias, hidden, units)
        hidden = _zeros(x, size(recurrent_weights, 0)) if hidden is None else hidden

        def step(projected: Tensor, hidden: Tensor) -> tuple[Tensor, Tensors]:
            return _with_output(_function(chosen[0], gate_clip)(projected + hidden @ recurrent_weights))

        return _unroll(step, (hidden,), (linear(x, input_weights, bias),), live, reverse)

    operands = input_weights, recurrent_weights, bias, hidden
    outputs, hidden = _layer(run, x, lengths, operands, (2, 2, 1, 2), direction, activations, 1)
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
    _extent(x, 2, 0, "x")
    _check_weights(
        x, input_weights, recurrent_weights, bias, hidden, _extent(recurrent_weights, 2, 0, "recurrent_weights")
    )
    return _function(activation, gate_clip)(linear(x, input_weights, bias) + hidden @ recurrent_weights)


def sru_gates(x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensors:
    """The candidate, forget gate and reset gate, none of which depends on the state."""
    candidate, *gates = pieces(x @ weights, 3)
    if bias is not None:
        gates = [gate + shift for gate, shift in zip(gates, pieces(bias, 2), strict=True)]
    return candidate, *map(sigmoid, gates)


def sru_memory(candidate: Tensor, forget: Tensor, cell: Tensor, live: Tensor | None, reverse: bool) -> Tensors:
    """The cell state at every step, and the last."""
    inputs = (1 - forget) * candidate, forget
    return _unroll(lambda fresh, keep, cell: _with_output(keep * cell + fresh), (cell,), inputs, live, reverse)


def _check_sru(x: Tensor, weights: Tensor, bias: Tensor | None, cell: Tensor | None) -> None:
    batch, units = x._type.shape[-2:]
    _require_shapes(weights=(weights, (units, 3 * units)), bias=(bias, (2 * units,)), cell=(cell, (batch, units)))


@composite()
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
        cells, last = sru_memory(candidate, forget, _zeros(x, size(x, 2)) if cell is None else cell, live, reverse)
        return reset * tanh(cells) + (1 - reset) * x, last

    outputs, cell = _layer(run, x, lengths, (weights, bias, cell), (2, 1, 2), direction, (), 0)
    return outputs, cell


@composite()
def sru_cell(x: Float, weights: Float, bias: Float | None, cell: Float) -> tuple[Tensor, Tensor]:
    """One step of `sru` on (batch, features). Gives the output and the new state."""
    x, weights, bias, cell = map(_ranked, (x, weights, bias, cell), (2, 2, 1, 2))
    _extent(x, 2, 0, "x")
    _check_sru(x, weights, bias, cell)
    candidate, forget, reset = sru_gates(x, weights, bias)
    cell = forget * cell + (1 - forget) * candidate
    return reset * tanh(cell) + (1 - reset) * x, cell
