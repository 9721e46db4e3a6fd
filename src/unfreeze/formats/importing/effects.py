"""Assertions and assignments of foreign graphs as plain data flow, also through branches and loops.

An assertion becomes a token, a bool that fails to compute or is true, and what must wait for it reads the token.
An assignment is remembered along the edges that leave it, so a read sees the last one that it depends on.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core.body import BodyGraph, close, trace_body
from unfreeze.core.boxes import Box
from unfreeze.core.variable import Variable, type_of, wrapped_seed
from unfreeze.ops.control.flow_nodes import cond_node

Value: TypeAlias = Any
"""A variable, or an object that exists only while a file is read, such as a `Cell`."""

ABSENT: Value = object()
"""What a branch gives in place of a value that only the other branch has, and that is never read."""

_ITERATION_DISTANCE = 0xA0761D6478BD642F
_write_numbers = itertools.count()


@dataclass(eq=False)
class Cell:
    """A foreign variable that nodes may assign to. Every run starts from `initial`."""

    initial: Variable
    is_reference: bool
    """Whether it stands for its value wherever a tensor is expected."""


@dataclass(frozen=True)
class Effects:
    """What has happened by the time a node has run."""

    tokens: tuple[Variable, ...] = ()
    pending: tuple[Variable, ...] = ()
    """Those of `tokens` that the node's values do not read yet."""
    writes: Mapping[Cell, tuple[int, Variable]] = field(default_factory=dict)

    def read(self, cell: Cell) -> Variable:
        return self.writes[cell][1] if cell in self.writes else cell.initial

    def dereference(self, value: Value) -> Value:
        return self.read(value) if isinstance(value, Cell) and value.is_reference else value

    def writing(self, cells: Iterable[Cell], values: Iterable[Variable]) -> Effects:
        new = {cell: (next(_write_numbers), value) for cell, value in zip(cells, values, strict=True)}
        return replace(self, writes={**self.writes, **new})

    def having(self, token: Variable, pending: bool = True) -> Effects:
        return Effects((*self.tokens, token), (*self.pending, token) if pending else self.pending, self.writes)

    def inside(self) -> Effects:
        """What a branch, loop or function starts from. Its results are made to wait, so its nodes need not."""
        return Effects(writes=self.writes) if self.tokens else self

    def after(self, outside: Effects) -> Effects:
        """The reverse of `inside`: these effects, with the tokens from outside again."""
        return combined([outside, self])

    def written_since(self, before: Effects) -> list[Cell]:
        return [cell for cell, write in self.writes.items() if write is not before.writes.get(cell)]


NOTHING = Effects()


@dataclass(frozen=True)
class Outcome:
    values: Sequence[Value]
    effects: Effects = NOTHING


def combined(data: Iterable[Effects], control: Iterable[Effects] = ()) -> Effects:
    """The effects before a node that reads the values of `data`, and merely runs after `control`."""
    data, control = ([item for item in side if item is not NOTHING] for side in (data, control))
    if not control and len(set(map(id, data))) <= 1:
        return data[0] if data else NOTHING
    tokens = tuple(dict.fromkeys(token for item in (*data, *control) for token in item.tokens))
    read = {token for item in data for token in item.tokens if token not in item.pending}
    writes = sorted((write for item in (*data, *control) for write in item.writes.items()), key=lambda pair: pair[1][0])
    return Effects(tokens, tuple(token for token in tokens if token not in read), dict(writes))


def token_for(condition: Variable, message: str) -> Variable:
    # By way of a float, whose value types do not track, so that even a constant condition fails only when it is run.
    token: Variable = ops.cast(ops.check(np.float32(1), condition, message), "bool")
    return token


def _all_of(tokens: Iterable[Variable]) -> Variable:
    return functools.reduce(ops.logical_and, tokens)


def enforced(outcome: Outcome, keep_constants: bool) -> Outcome:
    """Makes the values wait for the pending tokens. A handle, list or kept constant leaves that to its readers."""
    effects = outcome.effects

    def can_wait(value: Value) -> bool:
        if not isinstance(value, Variable) or type_of(value).containers:
            return False
        return not (keep_constants and (value.kind == "constant" or type_of(value).contents is not None))

    if not effects.pending or not any(waiting := list(map(can_wait, outcome.values))):
        return outcome
    token = _all_of(effects.pending)
    values = [ops.check(value, token) if waits else value for value, waits in zip(outcome.values, waiting, strict=True)]
    return Outcome(values, replace(effects, pending=()) if all(waiting) else effects)


Branch: TypeAlias = Callable[[Effects], Outcome]


def _traced(function: Branch, effects: Effects) -> tuple[BodyGraph, Outcome] | OpError:
    """The only result of the graph, so far, is the conjunction of its tokens."""
    outcomes = []

    def run(graph: BodyGraph) -> list[Variable]:
        outcomes.append(function(effects))
        return [_all_of(outcomes[0].effects.tokens or [graph.literal(np.array(True))])]

    try:
        return trace_body(run, ()), outcomes[0]
    except OpError as error:
        return error


def branch(predicate: Variable, then: Branch, otherwise: Branch, before: Effects) -> Outcome:
    """`ops.cond` over values and effects. A branch that its inputs' shapes do not fit fails only if it is taken."""
    start = before.inside()
    first, second = _traced(then, start), _traced(otherwise, start)
    if isinstance(first, OpError):
        if isinstance(second, OpError):
            raise first
        return _only(otherwise, token_for(~predicate, str(first)), before)
    if isinstance(second, OpError):
        return _only(then, token_for(predicate, str(second)), before)

    graphs, outcomes = (first[0], second[0]), (first[1], second[1])
    sides = [list(map(outcome.effects.dereference, outcome.values)) for outcome in outcomes]
    varying = [place for place, (a, b) in enumerate(zip(*sides, strict=True)) if a is not b]
    cells = list(dict.fromkeys(cell for outcome in outcomes for cell in outcome.effects.written_since(start)))
    has_tokens = any(outcome.effects.tokens for outcome in outcomes)
    if not (varying or cells or has_tokens):
        return Outcome(sides[0], before)
    for graph, own, other, outcome in zip(graphs, sides, reversed(sides), outcomes, strict=True):
        results = [_blank(graph, other[place]) if own[place] is ABSENT else _tensor(own[place]) for place in varying]
        results += map(outcome.effects.read, cells)
        token = graph.results if has_tokens else []
        graph.results = [*(graph.adopt(graph.lift(result)) for result in results), *token]
    bodies, outer = close(*graphs)
    found = list(cond_node(predicate, outer, then=bodies[0], otherwise=bodies[1], captured=len(outer)))
    effects = before.having(found.pop()) if has_tokens else before
    chosen = dict(zip(varying, found, strict=False))
    return Outcome(
        [chosen.get(place, value) for place, value in enumerate(sides[0])],
        effects.writing(cells, found[len(varying) :]) if cells else effects,
    )


def _only(function: Branch, token: Variable, before: Effects) -> Outcome:
    outcome = function(before.inside())
    return Outcome(outcome.values, outcome.effects.after(before.having(token)))


def _blank(graph: BodyGraph, model: Value) -> Variable:
    type = type_of(_tensor(model))
    shape = [size if isinstance(size, int) else 0 for size in type.sizes or ()]
    blank: Any = Box(type.dtype, type.containers, ()) if type.containers else np.zeros(shape, type.dtype)
    return graph.literal(blank)


def _tensor(value: Value) -> Variable:
    if not isinstance(value, Variable):
        raise NotImplementedError("a handle that differs between branches or iterations is not supported")
    return value


@dataclass(eq=False)
class _Loop:
    """What a loop carries besides its own values. That shows only as its body is traced, which then starts again."""

    cells: list[Cell] = field(default_factory=list)
    counts: bool = False
    has_token: bool = False


class _CarriesMoreError(Exception):
    def __init__(self, loop: _Loop) -> None:
        self.loop = loop


_open_loops: ContextVar[tuple[tuple[_Loop, Variable | None], ...]] = ContextVar("open_loops", default=())


def varied_by_iteration(seed: Variable) -> Variable:
    """A seed that differs in each iteration of the loops being traced."""
    for loop, iteration in _open_loops.get():
        if iteration is None:
            loop.counts = True
            raise _CarriesMoreError(loop)
        seed = (seed + iteration) * wrapped_seed(_ITERATION_DISTANCE)
    return seed


Step: TypeAlias = Callable[[list[Value], Effects], Outcome]


def loop(condition: Step, body: Step, start: Outcome, unchanged: Collection[int]) -> Outcome:
    """`ops.while_loop` over values and effects. The values at the places `unchanged` are not carried, so that
    constants stay constants in the body."""
    extras = _Loop()
    while True:
        try:
            return _loop(condition, body, start, unchanged, extras)
        except _CarriesMoreError as request:
            if request.loop is not extras:
                raise


def _loop(condition: Step, body: Step, start: Outcome, unchanged: Collection[int], extras: _Loop) -> Outcome:
    first = [
        value if place in unchanged else start.effects.dereference(value) for place, value in enumerate(start.values)
    ]
    carried = [place for place, value in enumerate(first) if place not in unchanged and isinstance(value, Variable)]
    if not carried:
        carried = [place for place, value in enumerate(first) if isinstance(value, Variable)][:1]
    cells, count = list(extras.cells), len(carried)

    def unpacked(state: Sequence[Variable], effects: Effects) -> tuple[list[Value], Effects]:
        current = dict(zip(carried, state, strict=False))
        values = [current.get(place, value) for place, value in enumerate(first)]
        return values, effects.writing(cells, state[count : count + len(cells)]) if cells else effects

    def run(step: Step, state: Sequence[Variable]) -> tuple[Outcome, list[Cell]]:
        values, effects = unpacked(state, start.effects.inside())
        token = _open_loops.set((*_open_loops.get(), (extras, state[-1] if extras.counts else None)))
        try:
            outcome = step(values, effects)
        finally:
            _open_loops.reset(token)
        return outcome, outcome.effects.written_since(effects)

    def goes_on(*state: Variable) -> Any:
        outcome, written = run(condition, state)
        if written:
            raise NotImplementedError("an assignment in the condition of a loop is not supported")
        if not outcome.values:
            raise ValueError("expected the condition of the loop to give a value")
        return enforced(outcome, keep_constants=False).values[0]

    def advance(*state: Variable) -> list[Variable]:
        outcome, written = run(body, state)
        tokens, new_cells = outcome.effects.tokens, [cell for cell in written if cell not in cells]
        if new_cells or (tokens and not extras.has_token):
            extras.cells += new_cells
            extras.has_token |= bool(tokens)
            raise _CarriesMoreError(extras)
        if len(outcome.values) != len(first):
            raise ValueError(f"expected the body of the loop to give {len(first)} values, got {len(outcome.values)}")
        for before, after in zip(first, outcome.values, strict=True):
            if not isinstance(before, Variable) and after is not before:
                _tensor(before)
        return [
            *(_tensor(outcome.effects.dereference(outcome.values[place])) for place in carried),
            *map(outcome.effects.read, cells),
            *([_all_of([state[count + len(cells)], *tokens])] if extras.has_token else []),
            *([state[-1] + 1] if extras.counts else []),
        ]

    state = [*(first[place] for place in carried), *map(start.effects.read, cells)]
    state += [np.array(True)] * extras.has_token + [np.int64(0)] * extras.counts
    last = ops.while_loop(goes_on, advance, tuple(state))
    values, effects = unpacked(last, start.effects)
    return Outcome(values, effects.having(last[count + len(cells)]) if extras.has_token else effects)
