"""Recurrent layers: cells that run over time, with masks, dropout and states that last between calls."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util import limits
from unfreeze.core.variable import rank
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.layers.cells import CELLS, Cell, cell_slots
from unfreeze.formats.keras.model import flattened
from unfreeze.formats.keras.rules import rule

_SINGLE_STEPS = [kind for kind in CELLS if kind.endswith("Cell")]


def _cells(call: Call) -> list[Cell]:
    if call.layer.kind in ("RNN", "StackedRNNCells"):
        return [cell for key in call.layer.parts for cell in _cells(call.part(key))]
    if call.layer.kind not in CELLS or call.layer.family == "custom":
        raise NotImplementedError(f"its cell {call.layer.kind} is not built in; register the whole layer")
    return [CELLS[call.layer.kind](call)]


def heeded_mask(call: Call, states: list[Any]) -> Any:
    """Keras 3 hands a layer its input's mask only if that is its one tensor. The result has the mask all the same."""
    return None if call.major == 3 and states and not call.is_mask_stated else call.mask


@rule("RNN")
@rule(*(kind for kind in CELLS if kind not in _SINGLE_STEPS), slots=cell_slots)
def recurrent(call: Call, inputs: Any, initial_state: Any = None, constants: None = None) -> Any:
    x, *given = flattened(inputs)
    given = given or [state for state in flattened(initial_state) if state is not None]
    x, mask, cells = call.floats(x), call.mask, _cells(call)
    if given and len(given) != sum(cell.state_count for cell in cells):
        raise ValueError(f"expected {sum(cell.state_count for cell in cells)} initial states, got {len(given)}")
    is_time_major, is_backwards = call.get("time_major"), call.get("go_backwards")

    def in_order(sequence: Any) -> Any:
        sequence = sequence if is_time_major else ops.swapaxes(sequence, 0, 1)
        return ops.flip(sequence, 0) if is_backwards else sequence

    heeded = heeded_mask(call, given)
    x, live = in_order(x), None if heeded is None else in_order(ops.cast(heeded, "bool"))
    last: list[Any] = []
    zeroes = bool(call.get("zero_output_for_mask"))
    for cell in cells:
        states, given = given[: cell.state_count], given[cell.state_count :]
        x, *states = _unrolled(cell, x, live, states, zeroes, len(last) if call.get("stateful") else None)
        last += states
    if call.get("return_sequences"):
        y = call.with_mask(x if is_time_major else ops.swapaxes(x, 0, 1), mask)
    else:
        y = states[0] if live is None else x[-1]
    return [y, *last] if call.get("return_state") else y


def _unrolled(cell: Cell, x: Any, live: Any, states: list[Any], zeroes: bool, first_kept: int | None) -> list[Any]:
    """The outputs and the last states. A stateful layer numbers the states that it keeps from `first_kept`."""
    call = cell.call
    x = call.dropout(x, call.get("dropout", 0), [1, *(ops.size(x, axis) for axis in range(1, rank(x)))])
    projected, rate = cell.projected(x), call.get("recurrent_dropout", 0)
    blank = ops.zeros(cell.state_shape(projected), x.dtype)
    kept = [] if first_kept is None else [_kept_state(call, blank, first_kept + n) for n in range(cell.state_count)]
    states = states or kept
    results = cell.whole(x, states) if live is None and not rate else None
    if results is None:
        spared = call.dropout(ops.ones_like(blank), rate) if rate else None
        results = _scanned(cell, projected, live, states or [blank] * cell.state_count, spared, zeroes)
    for old, new in zip(kept, results[1:], strict=False):
        call.translation.graph.states[old] = call.translation.publish(new, f"{old.name}/next")
    return list(results)


def _kept_state(call: Call, blank: Any, place: int) -> Any:
    if not all(isinstance(size, int) for size in blank.shape):
        raise ValueError(f"expected a fixed batch size for a stateful layer, got states of the shape {blank.shape}")
    limits.reserve(math.prod(blank.shape) * blank.dtype.itemsize, "the state of a layer")
    graph = call.translation.graph
    name = graph.fresh_name(f"{call.layer.path}/state_{place}")
    return graph.add_stored(name, "constant", np.zeros(blank.shape, blank.dtype))


def _scanned(cell: Cell, projected: Any, live: Any, states: list[Any], spared: Any, zeroes: bool) -> list[Any]:
    """At a masked step the states stand still, and the output is the one before, or 0 if `zeroes`."""

    def advance(old: Any, now: Any) -> tuple[Any, Any]:
        new = cell.step(now[0], old[0] if spared is None else old[0] * spared, list(old))
        new = [ops.reshape(after, ops.shape(before)) for after, before in zip(new, old, strict=True)]
        if live is not None:
            new = [ops.where(now[1], after, before) for after, before in zip(new, old, strict=True)]
        return tuple(new), new[0]

    if live is not None:
        live = ops.expand_dims(live, range(rank(live), rank(projected)))
    last, outputs = ops.scan(advance, tuple(states), (projected,) if live is None else (projected, live))
    if live is not None:  # before the first step that counts, there is no output to repeat
        outputs = ops.where(live if zeroes else ops.cumsum(ops.cast(live, "int32")) > 0, outputs, 0)
    return [outputs, *last]


@rule("StackedRNNCells")
@rule(*_SINGLE_STEPS, slots=cell_slots)
def single_step(call: Call, x: Any, states: Any) -> Any:
    given, last = flattened(states), []
    for cell in _cells(call):
        own, given = given[: cell.state_count], given[cell.state_count :]
        projected = cell.projected(cell.call.dropout(x, cell.call.get("dropout", 0)))
        last += cell.step(projected, cell.call.dropout(own[0], cell.call.get("recurrent_dropout", 0)), own)
        x = last[-cell.state_count]
    return [x, *last]
