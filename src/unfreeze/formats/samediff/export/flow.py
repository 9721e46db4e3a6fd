"""Branches and loops, as the switches, merges and frames that SameDiff shares with TensorFlow 1."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.body import Body
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, trace_of, type_of
from unfreeze.formats.samediff.export.target import Scope, Target, Wire, rule
from unfreeze.ops.control.flow_nodes import scan_parts


def _pass(target: Target, name: str, *wires: Wire, **fields: Any) -> Wire:
    return target.add(name, wires, [wires[0].dtype], **fields).outputs[0]


def _switch(target: Target, wire: Wire, predicate: Wire) -> list[Wire]:
    """What it gives if the predicate is false, and if it is true."""
    return target.add("switch", [wire, predicate], [wire.dtype] * 2).outputs


def _flag(target: Target, predicate: Variable) -> Wire:
    return target.admit(predicate if predicate.shape == () else ops.reshape(predicate, ()))


@rule("cond")
def _cond(
    target: Target, predicate: Variable, values: Sequence[Variable], then: Body, otherwise: Body, captured: int
) -> Any:
    types = target.results
    if (known := target.known(predicate)) is not None:
        return (then if known.item() else otherwise).replay(target, values)
    switch = functools.cache(functools.partial(_switch, target, predicate=_flag(target, predicate)))

    def side(body: Body, taken: bool) -> list[Wire]:
        with target.inside(Scope(target.scope, lambda wire: switch(wire)[taken])):
            return list(map(target.admit, body.replay(target, values)))

    pairs = zip(side(otherwise, False), side(then, True), strict=True)
    return [target.standing_for(_pass(target, "merge", *pair), type) for pair, type in zip(pairs, types, strict=True)]


@rule("while_loop")
def _while_loop(
    target: Target, values: Sequence[Variable], condition: Body, body: Body, captured: int, max_iterations: int | None
) -> Any:
    types, number = target.results, len(target.steps)
    frame_name, outer = f"{target.node_name}/frame_{number}", values[len(types) :]

    def enter(wire: Wire, is_constant: bool = True) -> Wire:
        properties = {"frameName": frame_name, "isConstant": is_constant}
        return _pass(target, "enter", wire, properties=properties, i_args=[number], s_args=[frame_name])

    starts, frame = [target.admit(value) for value in values[: len(types)]], Scope(target.scope, enter)
    with target.inside(frame):
        merged = [_pass(target, "merge", enter(start, is_constant=False)) for start in starts]
        (test,) = condition.replay(target, [*map(target.standing_for, merged, types), *outer])
        goes_on = _pass(target, "loop_cond", _flag(target, test))
    switch = functools.cache(functools.partial(_switch, target, predicate=goes_on))
    with target.inside(Scope(frame, lambda wire: switch(wire)[True])):
        results = body.replay(target, [*map(target.standing_for, merged, types), *outer])
        for merge, result in zip(merged, results, strict=True):
            assert merge.step is not None
            merge.step.inputs.append(_pass(target, "next_iteration", target.admit(result)))
    exits = [_pass(target, "exit", switch(wire)[False]) for wire in merged]
    return list(map(target.standing_for, exits, types))


@rule("scan")
def _scan(target: Target, values: Sequence[Variable], body: Body, carried: int, captured: int, reverse: bool) -> Any:
    """A loop that appends each step's outputs to a flat vector, and carries their shape along."""
    start, sequences, outer = scan_parts(values, carried, captured)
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
