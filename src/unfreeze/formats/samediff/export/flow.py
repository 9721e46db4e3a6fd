"""Branches and loops, as the switches, merges and frames that SameDiff shares with TensorFlow 1."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.body import Body
from unfreeze.core.dtypes import is_float
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, sizes_of, trace_of, type_of
from unfreeze.formats.samediff.export.target import Scope, Target, Wire, list_rule, rule
from unfreeze.ops.control.flow_nodes import scan_parts

_LONGEST_UNROLLED = 256


def _pass(target: Target, name: str, *wires: Wire, **fields: Any) -> Wire:
    return target.add(name, wires, [wires[0].dtype], **fields).outputs[0]


def _switch(target: Target, wire: Wire, predicate: Wire) -> list[Wire]:
    """What it gives if the predicate is false, and if it is true."""
    return target.add("switch", [wire, predicate], [wire.dtype] * 2).outputs


def _flag(target: Target, predicate: Variable) -> Wire:
    return target.admit(predicate if predicate.shape == () else ops.reshape(predicate, ()))


@rule("cond")
@list_rule("cond")
def _cond(
    target: Target, predicate: Variable, values: Sequence[Variable], then: Body, otherwise: Body, captured: int
) -> Any:
    types = target.results
    if (known := target.known(predicate)) is not None:
        return (then if known.item() else otherwise).replay(target, values)
    switch = functools.cache(functools.partial(_switch, target, predicate=_flag(target, predicate)))

    def side(body: Body, taken: bool) -> list[Wire]:
        with target.inside(Scope(target.scope, lambda wire: switch(wire)[taken])):
            return list(map(target.admit, target.parts(*body.replay(target, values))))

    pairs = zip(side(otherwise, False), side(then, True), strict=True)
    return target.assembled([_pass(target, "merge", *pair) for pair in pairs], types)


def _close_loop(target: Target, merge: Wire, result: Wire) -> None:
    assert merge.step is not None
    merge.step.inputs.append(_pass(target, "next_iteration", result))


@rule("while_loop")
@list_rule("while_loop")
def _while_loop(
    target: Target, values: Sequence[Variable], condition: Body, body: Body, captured: int, max_iterations: int | None
) -> Any:
    types, number = target.results, len(target.steps)
    frame_name, outer = f"{target.node_name}/frame_{number}", values[len(types) :]

    def enter(wire: Wire, is_constant: bool) -> Wire:
        properties = {"frameName": frame_name, "isConstant": is_constant}
        return _pass(target, "enter", wire, properties=properties, i_args=[number], s_args=[frame_name])

    def start(wire: Wire) -> Wire:
        with target.inside(frame):
            return _pass(target, "merge", enter(wire, is_constant=False))

    def unchanging(wire: Wire) -> Wire:
        if wire not in copies:
            copies[wire] = start(wire)
        return copies[wire]

    def into_frame(wire: Wire) -> Wire:
        constant = enter(wire, is_constant=True)
        constant.carried, originals[constant] = functools.partial(unchanging, wire), wire
        return constant

    def into_body(wire: Wire) -> Wire:
        if wire not in originals:
            return switch(wire)[True]
        constant = enter(originals[wire], is_constant=True)
        constant.carried = lambda: inside.admit(unchanging(originals[wire]))
        return constant

    copies, originals = dict[Wire, Wire](), dict[Wire, Wire]()
    frame = Scope(target.scope, into_frame)
    inside = Scope(frame, into_body)
    merged = [start(target.admit(value)) for value in target.parts(*values[: len(types)])]
    with target.inside(frame):
        (test,) = condition.replay(target, [*target.assembled(merged, types), *outer])
        goes_on = _pass(target, "loop_cond", _flag(target, test))
    switch = functools.cache(functools.partial(_switch, target, predicate=goes_on))
    with target.inside(inside):
        results = body.replay(target, [*target.assembled(merged, types), *outer])
        for merge, result in zip(merged, target.parts(*results), strict=True):
            _close_loop(target, merge, target.admit(result))
        for merge in copies.values():
            _close_loop(target, merge, inside.admit(merge))
    exits = [_pass(target, "exit", switch(wire)[False]) for wire in merged]
    for wire in exits:
        wire.trains = is_float(wire.dtype) and target.trains(*values)
    return target.assembled(exits, types)


def _unrolled(
    target: Target,
    body: Body,
    state: Sequence[Variable],
    sequences: Sequence[Variable],
    outer: Sequence[Variable],
    order: range,
) -> list[Any]:
    """SameDiff cannot train through a loop, but can through its steps written out."""
    rows = {}
    for step in order:
        results = body.replay(target, [*state, *(ops.take(sequence, step) for sequence in sequences), *outer])
        state, rows[step] = results[: len(state)], results[len(state) :]
    return [*state, *map(ops.stack, zip(*(rows[step] for step in sorted(rows)), strict=True))]


@rule("scan")
@list_rule("scan")
def _scan(target: Target, values: Sequence[Variable], body: Body, carried: int, captured: int, reverse: bool) -> Any:
    """A loop that appends each step's outputs to a flat vector, and carries their shape along."""
    start, sequences, outer = scan_parts(values, carried, captured)
    steps = sizes_of(sequences[0])[0]
    if target.trains(*values) and isinstance(steps, int) and 0 < steps <= _LONGEST_UNROLLED:
        return _unrolled(target, body, start, sequences, outer, range(steps)[:: -1 if reverse else 1])
    length, stacked = ops.size(sequences[0], 0), target.results[carried:]

    def step(count: Variable, *state: Variable) -> list[Any]:
        rows = [ops.take(sequence, length - 1 - count if reverse else count) for sequence in sequences]
        inner = trace_of(count)
        results = body.replay(inner, [inner.lift(item) for item in (*state[:carried], *rows, *outer)])
        joined = [
            ops.concatenate([flat, ops.reshape(y, [ops.size(y)])][:: -1 if reverse else 1])
            for flat, y in zip(state[carried:], results[carried:], strict=False)
        ]
        return [count + 1, *results[:carried], *joined, *map(ops.shape, results[carried:])]

    empty = [np.zeros(0, type.dtype) for type in stacked]
    unknown = [np.zeros(type.ndim - 1, np.int64) for type in stacked]
    # Without any step, the operands have to tell the sizes, or else a step on zeros.
    sources = {size: (item, axis) for item in values for axis, size in enumerate(type_of(item).sizes or ())}

    def shapes_on_zeros() -> list[Any]:
        rows = [ops.zeros(ops.shape(sequence)[1:], sequence.dtype) for sequence in sequences]
        inner = trace_of(rows[0])
        return list(map(ops.shape, body.replay(inner, [inner.lift(x) for x in (*start, *rows, *outer)])[carried:]))

    if any(not isinstance(size, int) and size not in sources for type in stacked for size in type.shape[1:]):
        unknown = ops.cond(ops.equal(length, 0), shapes_on_zeros, lambda: unknown)
    _, *last = ops.while_loop(lambda count, *state: count < length, step, (np.int64(0), *start, *empty, *unknown))

    def restored(flat: Variable, shape: Variable, type: TensorType) -> Any:
        sizes = [
            size if isinstance(size, int) else ops.size(*sources[size]) if size in sources else shape[axis]
            for axis, size in enumerate(type.shape[1:])
        ]
        return ops.reshape(flat, [length, *sizes])

    return [*last[:carried], *map(restored, last[carried:], last[carried + len(stacked) :], stacked)]
