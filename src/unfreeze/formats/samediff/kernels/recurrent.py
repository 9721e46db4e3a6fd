"""ND4J's many spellings of the LSTM, GRU, SRU and simple recurrent layer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing import borrowed
from unfreeze.formats.samediff.promotion import floats
from unfreeze.formats.samediff.settings import numbered
from unfreeze.formats.samediff.table import B, I, T, Ts, backward, kernel, pull_back
from unfreeze.ops.nn.recurrent import LstmUnit, sru_gates, sru_memory
from unfreeze.ops.nn.unrolling import Direction, pieces

_ACTIVATIONS: Sequence[tuple[tuple[Any, ...], int]] = (
    (("tanh",), 0),
    (("relu",), 0),
    (("sigmoid",), 0),
    (("affine",), 2),
    (("leaky_relu",), 1),
    (("thresholded_relu",), 1),
    (("scaled_tanh",), 2),
    (("hard_sigmoid", 0.2), 0),
    (("elu",), 1),
    (("softsign",), 0),
    (("softplus",), 0),
)
"""By ND4J's number, each with how many float arguments it takes."""
_LAYER_AXES = ((0, 1, 2), (1, 0, 2), (2, 0, 1), (0, 1, 2))
_BLOCK_AXES = ((0, 1, 2), (2, 0, 1), (1, 0, 2))
"""Where time, the batch and the features are, by data format."""


def _from_time_major(x: Any, axes: Sequence[int]) -> Any:
    return ops.transpose(x, [axes.index(axis) for axis in range(3)])


def _activations(numbers: Sequence[int], parameters: Sequence[float]) -> list[tuple[Any, ...]]:
    result = []
    for number in numbers:
        activation, count = numbered(_ACTIVATIONS, number, "an activation")
        if len(parameters) < count:
            raise OpError(f"expected {count} more t_args for {activation[0]}, got {len(parameters)}")
        result.append((*activation, *parameters[:count]))
        parameters = parameters[count:]
    return result


def _spread(inputs: Sequence[Variable], present: Sequence[bool]) -> list[Any]:
    """The inputs, with None in the place of each that the flags leave out."""
    if len(inputs) != sum(present):
        raise OpError(f"expected {sum(present)} inputs for these b_args, got {len(inputs)}")
    remaining = iter(inputs)
    return [next(remaining) if flag else None for flag in present]


def _lengths(lengths: Variable | None) -> Any:
    return None if lengths is None else ops.cast(lengths, "int64")


@kernel("lstmLayer")
def lstm_layer(
    *inputs: Variable,
    data_format: I,
    direction: I,
    gate_activation: I,
    cell_activation: I,
    output_activation: I,
    clip: T,
    parameters: Ts = (),
    has_bias: B,
    has_lengths: B,
    has_hidden: B,
    has_cell: B,
    has_peepholes: B,
    gives_sequence: B,
    gives_hidden: B,
    gives_cell: B,
) -> Any:
    """The directions are forward, backward, and both: summed, joined, or on an axis of their own."""
    x, w, r, bias, lengths, hidden, cell, peepholes = _spread(
        inputs, (True, True, True, has_bias, has_lengths, has_hidden, has_cell, has_peepholes)
    )
    x, w, r, bias, hidden, cell, peepholes = floats(x, w, r, bias, hidden, cell, peepholes)
    axes = numbered(_LAYER_AXES, data_format, "a data format")
    x = ops.transpose(x, axes)
    way: Any = numbered(("forward", "forward", "both", "both", "both"), direction, "a direction mode")
    # Going backward alone, ND4J takes a short sequence to fill the last steps; in both directions, the first.
    outputs, hidden, cell = ops.lstm(
        x[::-1] if direction == 1 else x,
        w,
        r,
        bias,
        hidden,
        cell,
        _lengths(lengths),
        peepholes,
        direction=way,
        activations=_activations((gate_activation, cell_activation, output_activation), parameters),
        cell_clip=clip or None,
    )
    if direction == 4:
        outputs = ops.stack(pieces(outputs, 2), 1)
    else:
        outputs = ops.add(*pieces(outputs, 2)) if direction == 2 else outputs[::-1] if direction == 1 else outputs
        outputs = _from_time_major(outputs, axes)
    return [item for item, wanted in ((outputs, gives_sequence), (hidden, gives_hidden), (cell, gives_cell)) if wanted]


@kernel("lstmLayer_bp", arguments_of=lstm_layer)
def lstm_layer_bp(*inputs: Variable, **arguments: Any) -> Any:
    count = len(inputs) - sum(arguments[flag] for flag in ("gives_sequence", "gives_hidden", "gives_cell"))
    return pull_back(functools.partial(lstm_layer, **arguments), inputs[:count], inputs[count:])


@kernel("lstmLayerCell")
def lstm_layer_cell(
    *inputs: Variable,
    gate_activation: I,
    cell_activation: I,
    output_activation: I,
    clip: T,
    parameters: Ts = (),
    has_bias: B,
    has_peepholes: B,
) -> Any:
    x, w, r, bias, hidden, cell, peepholes = floats(
        *_spread(inputs, (True, True, True, has_bias, True, True, has_peepholes))
    )
    activations = _activations((gate_activation, cell_activation, output_activation), parameters)
    if is_single := rank(x) == 1:
        x, hidden, cell = x[None], hidden[None], cell[None]
    states = ops.lstm_cell(x, w, r, bias, hidden, cell, peepholes, activations=activations, cell_clip=clip or None)
    return [state[0] for state in states] if is_single else states


backward("lstmLayerCellBp", lstm_layer_cell)


def _block(
    inputs: Sequence[Variable], peephole: int, forget_bias: float, clip: float, axes: Sequence[int] | None
) -> Any:
    """TensorFlow's block LSTM: one matrix for the input and the state, with the candidate before the forget gate."""
    x, cell, hidden, weights, *peepholes, bias = floats(*_spread(inputs, [True] * 8))
    x = x if axes is None else ops.transpose(x, axes)
    results = borrowed.block_lstm(
        x, cell, hidden, weights, peepholes if peephole else [], bias, forget_bias=forget_bias, clip=clip
    )
    return results if axes is None else [_from_time_major(item, axes) for item in results]


@kernel("lstmBlockCell")
def lstm_block_cell(*inputs: Variable, peephole: I, forget_bias: T, clip: T) -> Any:
    return _block(inputs, peephole, forget_bias, clip, None)


@kernel("lstmBlock")
def lstm_block(longest: Variable, *inputs: Variable, peephole: I, data_format: I, forget_bias: T, clip: T) -> Any:
    """Like ND4J, runs every step, whatever `longest` says."""
    return _block(inputs, peephole, forget_bias, clip, numbered(_BLOCK_AXES, data_format, "a data format"))


@kernel("lstm")
def projected_lstm(*inputs: Variable, peephole: I, projects: I, clip: T, projection_clip: T, forget_bias: T) -> Any:
    x, hidden, cell, w, r, peepholes, projection, bias = floats(*_spread(inputs, [True] * 8))
    unit = LstmUnit(
        r,
        peepholes if peephole else None,
        projection if projects else None,
        cell_clip=abs(clip) or None,
        projection_clip=abs(projection_clip) or None,
    )
    *_, cells, _, outputs = borrowed.every_step(
        unit, ops.linear(x, w, borrowed.with_forget_bias(bias, forget_bias)), hidden, cell
    )
    return outputs, cells


@kernel("lstmCell")
def projected_lstm_cell(
    *inputs: Variable, peephole: I, projects: I, clip: T, projection_clip: T, forget_bias: T
) -> Any:
    x, hidden, cell, w, r, peepholes, projection, bias = floats(*_spread(inputs, [True] * 8))
    operands = x, w, r, borrowed.with_forget_bias(bias, forget_bias), hidden, cell
    extras = peepholes if peephole else None, projection if projects else None
    return ops.lstm_cell(*operands, *extras, cell_clip=abs(clip) or None, projection_clip=abs(projection_clip) or None)


@kernel("gru")
def gru(x: Variable, hidden: Variable, w: Variable, r: Variable, bias: Variable) -> Any:
    """ND4J's layer resets after the product, although its comments say otherwise and its cell resets before."""
    return ops.gru(*floats(x, w, r, bias, hidden), reset_after=True)[0]


backward("gru_bp", gru)


@kernel("gruCell")
def gru_cell(
    x: Variable,
    hidden: Variable,
    for_gates: Variable,
    for_candidate: Variable,
    gate_bias: Variable,
    candidate_bias: Variable,
) -> Any:
    return borrowed.block_gru(*floats(x, hidden, for_gates, for_candidate, gate_bias, candidate_bias))


@kernel("gruCell_bp")
def gru_cell_bp(*inputs: Variable) -> Any:
    return pull_back(gru_cell, _spread(inputs, [True] * 10)[:6], inputs[6:])


@kernel("sruCell")
def sru_cell(x: Variable, cell: Variable, weights: Variable, bias: Variable) -> Any:
    return ops.sru_cell(*floats(x, weights, bias, cell))


@kernel("sru")
def sru(x: Variable, weights: Variable, bias: Variable, cell: Variable, mask: Variable | None = None) -> Any:
    """Sequences are (batch, features, time). Gives the outputs and states of all steps."""
    x, weights, bias, cell, mask = floats(ops.moveaxis(x, 2, 0), weights, bias, cell, mask)
    x = x if mask is None else x * mask
    candidate, forget, reset = sru_gates(x, ops.transpose(weights), ops.reshape(bias, [-1]))
    cells, _ = sru_memory(candidate, forget, cell, None, False)
    return [ops.moveaxis(item, 0, 2) for item in (reset * ops.tanh(cells) + (1 - reset) * x, cells)]


@kernel("sru_bi")
def sru_both_ways(x: Variable, weights: Variable, bias: Variable, cell: Variable, mask: Variable | None = None) -> Any:
    """The second half of the features runs backward, and each feature's three columns of weights are neighbours."""
    x, weights, bias, cell, mask = floats(x, weights, bias, cell, mask)
    x = x if mask is None else x * mask
    candidate, forget, reset = sru_gates(x, ops.concatenate([weights[:, part::3] for part in range(3)], 1), bias)
    halves = zip(pieces(candidate, 2), pieces(forget, 2), pieces(cell, 2), (False, True), strict=True)
    cells = ops.concatenate([sru_memory(z, f, c, None, reverse)[0] for z, f, c, reverse in halves], -1)
    return reset * (ops.tanh(cells) if mask is None else ops.tanh(cells) * mask) + (1 - reset) * x, cells


def _sru_backward(name: str, forward: Callable[..., Any], last: Callable[[Variable], Any]) -> None:
    @kernel(name)
    def derived(
        x: Variable,
        weights: Variable,
        bias: Variable,
        cell: Variable,
        cells: Variable,
        by_last: Variable,
        by_outputs: Variable,
        mask: Variable | None = None,
    ) -> Any:
        def results(*operands: Variable) -> Any:
            outputs, cells = forward(*operands, mask)
            return outputs, last(cells)

        return pull_back(results, [x, weights, bias, cell], [by_outputs, by_last])


_sru_backward("sru_bp", sru, lambda cells: cells[..., -1])
_sru_backward(
    "sru_bi_bp", sru_both_ways, lambda cells: ops.concatenate([pieces(cells[-1], 2)[0], pieces(cells[0], 2)[1]], -1)
)


def _simple(
    x: Variable, weights: Sequence[Variable], hidden: Any, lengths: Any, time_major: int, direction: Direction
) -> Any:
    """The bias holds two halves, which are added."""
    x, w, r, bias, hidden = floats(x if time_major else ops.moveaxis(x, 1, 0), *weights, hidden)
    lengths = None if lengths is None else ops.minimum(_lengths(lengths), ops.size(x, 0))
    outputs, last = ops.rnn(x, w, r, ops.add(*pieces(bias, 2)), hidden, lengths, direction=direction)
    return outputs if time_major else ops.moveaxis(outputs, 0, 1), last


@kernel("dynamic_rnn")
def dynamic_rnn(x: Variable, w: Variable, r: Variable, bias: Variable, *optional: Variable, time_major: I = 0) -> Any:
    present = [rank(optional[0]) == 2, rank(optional[0]) != 2] if len(optional) == 1 else [bool(optional)] * 2
    hidden, lengths = _spread(optional, present)
    return _simple(x, (w, r, bias), hidden, lengths, time_major, "forward")


@kernel("static_rnn")
def static_rnn(x: Variable, w: Variable, r: Variable, bias: Variable, *optional: Variable) -> Any:
    return dynamic_rnn(x, w, r, bias, *optional, time_major=1)


@kernel("dynamic_bidirectional_rnn")
def dynamic_bidirectional_rnn(x: Variable, *inputs: Variable, time_major: I = 0) -> Any:
    *weights, first, second, lengths = _spread(inputs, [True] * 6 + [len(inputs) > 7] * 2 + [len(inputs) in (7, 9)])
    ahead = _simple(x, weights[:3], first, lengths, time_major, "forward")
    back = _simple(x, weights[3:], second, lengths, time_major, "reverse")
    return ahead[0], back[0], ahead[1], back[1]


@kernel("static_bidirectional_rnn")
def static_bidirectional_rnn(x: Variable, *inputs: Variable) -> Any:
    ahead, back, *states = dynamic_bidirectional_rnn(x, *inputs, time_major=1)
    return ops.concatenate([ahead, back], -1), *states
