"""The gradients of branches and loops. A loop runs again to save its carried values, and then runs backwards."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GradientError
from unfreeze.autodiff import recurrences
from unfreeze.autodiff.reverse import PULLBACKS, backpropagate
from unfreeze.core import dtypes, sizes
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.body import Body
from unfreeze.core.boxes import Box
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.op import Composite, Op
from unfreeze.core.schema import Anything, Tensor
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Attributes, Node, Operands, Variable, flatten, map_operands, trace_of, type_of
from unfreeze.ops.control.flow_nodes import call_node, cond_node, scan_node, scan_parts, while_loop_node
from unfreeze.ops.control.lists import add_values, zeros_for


def backward_body(body: Body, types: Sequence[TensorType], of: Sequence[int], wrt: Sequence[int]) -> Body:
    graph = GraphData()
    values = [graph.add_placeholder(graph.fresh_name("value"), type) for type in types]
    arguments = values[: len(body.program.inputs)]
    results = body.replay(graph, arguments)
    seeds = [(graph.adopt(results[place]), g) for place, g in zip(of, values[len(arguments) :], strict=True)]
    sources = [arguments[place] for place in wrt]
    found = backpropagate(seeds, sources)
    return Body(values, [found[source] if source in found else zeros_for(source) for source in sources])


_KEPT_SHAPES = 16
_backward_bodies: WeakKeyDictionary[Body, dict[Hashable, Body]] = WeakKeyDictionary()
"""For the latest shapes. They hold the body's constants, and so must go when it does."""


def _type_of(value: Array | Box) -> TensorType:
    if not isinstance(value, Box):
        return TensorType(value.dtype, value.shape)
    rank = value.item_rank
    shape = None if rank is None else tuple(sizes.symbol() for _ in range(rank))
    return TensorType(value.dtype, shape, containers=value.containers)


def pull_back(values: Sequence[Anything], *, body: Body, of: Sequence[int], wrt: Sequence[int]) -> tuple[Tensor, ...]:
    """The gradients for the inputs `wrt` of a body. `values` are its inputs, then cotangents for outputs `of`."""
    return tuple(backward_body(body, [type_of(value) for value in values], of, wrt).replay(trace_of(values[0]), values))


def _ops_of(body: Body) -> list[Op]:
    return [node.op for node in body.program.nodes]


class _PullBack(Composite):
    """It is expanded only once ranks are known, which inside a loop may be as late as the run."""

    def _infer(self, types: Operands, attributes: Attributes) -> tuple[TensorType, ...]:
        sources = [types[0][place] for place in attributes["wrt"]]
        return tuple(t.without_shape() if t.containers else t for t in sources)

    def expand(self, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        """Raises UndecidedError where the types are still too vague, and the result would be this node once more."""
        (values,), body = operands, attributes["body"]
        try:
            backward = backward_body(body, [type_of(value) for value in values], attributes["of"], attributes["wrt"])
        except GradientError:
            if any(type_of(value).sizes is None for value in values):
                raise UndecidedError from None
            raise
        put_off = [node.attributes["body"] for node in backward.program.nodes if node.op is self]
        if any(_ops_of(inner) == _ops_of(body) for inner in put_off):
            raise UndecidedError
        return tuple(backward.replay(trace_of(values[0]), values))

    def evaluate(self, arrays: Operands, attributes: Attributes) -> tuple[Array, ...]:
        (values,), body, of, wrt = arrays, attributes["body"], attributes["of"], attributes["wrt"]
        key = (of, wrt, *((x.dtype, (x.containers, x.item_rank) if isinstance(x, Box) else x.shape) for x in values))
        known = _backward_bodies.get(body, {})
        if (backward := known.get(key)) is None:
            backward = backward_body(body, list(map(_type_of, values)), of, wrt)
            _backward_bodies[body] = dict([*list(known.items())[1 - _KEPT_SHAPES :], (key, backward)])
        return tuple(backward(values))


pull_back_node = _PullBack(pull_back, None, broadcasts=False)


def _places(flags: Sequence[object], start: int = 0) -> list[int]:
    return [place for place, flag in enumerate(flags, start) if flag is not None and flag is not False]


def _spread(count: int, places: Sequence[int], gradients: Sequence[Variable]) -> list[Variable | None]:
    by_place = dict(zip(places, gradients, strict=True))
    return [by_place.get(place) for place in range(count)]


def pull_back_when_run(node: Node, cotangents: list[Variable | None], needed: Sequence[bool]) -> list[Variable | None]:
    """For a node whose gradient needs a rank that only the data tells, such as that of a branch's result."""
    graph = GraphData()
    operands = map_operands(
        lambda item: graph.add_placeholder(graph.fresh_name("operand"), type_of(item)), node.operands
    )
    body = Body(flatten(operands), graph.apply(node.op, operands, node.attributes))
    of, wrt = _places(cotangents), _places(needed)
    values = [*node.inputs, *(cotangents[place] for place in of)]
    return _spread(len(node.inputs), wrt, pull_back_node(values, body=body, of=of, wrt=wrt))


def _cond_pullback(node: Node, cotangents: list[Variable | None], needed: Sequence[bool]) -> list[Variable | None]:
    predicate, values = node.operands
    of, wrt = _places(cotangents), _places(needed[1:])
    operands = [*values, *(cotangents[place] for place in of)]
    branches = [
        functools.partial(pull_back_node, operands, body=node.attributes[name], of=of, wrt=wrt)
        for name in ("then", "otherwise")
    ]
    return [None, *_spread(len(values), wrt, ops.cond(predicate, branches[0], branches[1]))]


def _lookups(body: Body, place: int) -> list[Node]:
    """The nodes that read an input of the body, if all of them only take a fixed number of its rows."""
    program, aliases, found = body.program, {body.program.inputs[place]}, []
    for node in program.nodes:
        if not any(item in aliases and role.use == "data" for role, item in node.op.schema.paired(node.operands)):
            continue
        if node.op is ops.identity:
            aliases.add(node.outputs[0])
        elif node.op is ops.take and node.attributes["axis"] >= 0 and type_of(node.inputs[1]).static_shape is not None:
            found.append(node)
        else:
            return []
    return found if aliases.isdisjoint(program.outputs) else []


class _Reversal:
    """What the backward passes of both loops share.

    They carry the cotangents of the float carries, and running totals for the outer variables. An outer variable of
    which each iteration only takes some rows has no total, which would cost its whole size every time. The gradients of
    those rows are collected instead, and added up after the loop.
    """

    def __init__(self, node: Node, cotangents: list[Variable | None], needed: Sequence[bool], carried: int) -> None:
        (self.values,), self.body = node.operands, node.attributes["body"]
        first_outer = len(self.values) - node.attributes["captured"]
        self.outer = self.values[first_outer:]
        self.carries = _places([dtypes.carries_gradient(value.dtype) for value in self.values[:carried]])
        wanted = _places(needed[first_outer:], first_outer)
        self.lookups = {lookup: place for place in wanted for lookup in _lookups(self.body, place)}
        self.summed = [place for place in wanted if place not in self.lookups.values()]
        self.rows = _places(needed[carried:first_outer], carried)
        self.stacked = _places(cotangents[carried:], carried)
        last = [
            zeros_for(node.outputs[place]) if cotangents[place] is None else cotangents[place] for place in self.carries
        ]
        self.start = (*last, *(zeros_for(self.values[place]) for place in self.summed))

    def step(
        self, state: Sequence[Any], arguments: Sequence[Any], row_cotangents: Sequence[Any] = ()
    ) -> tuple[Any, Any]:
        """The state before this iteration; and the gradients of its rows and look-ups, then the look-ups' indices."""
        count, body, values = len(self.carries), self.body, [*arguments, *self.outer]
        wrt, indices = self.carries + self.summed + self.rows, ()
        if self.lookups:
            program, taken = body.program, [node.outputs[0] for node in self.lookups]
            found = call_node(values, body=Body(program.inputs, [*taken, *(node.inputs[1] for node in self.lookups)]))
            wrt += range(len(values), len(values) + len(taken))
            body, values, indices = (
                Body([*program.inputs, *taken], program.outputs),
                [*values, *found[: len(taken)]],
                found[len(taken) :],
            )
        parts = pull_back_node(
            [*values, *state[:count], *row_cotangents], body=body, of=self.carries + self.stacked, wrt=wrt
        )
        return (*parts[:count], *map(add_values, state[count:], parts[count:])), (*parts[len(state) :], *indices)

    def gradients(self, state: Sequence[Any], stacks: Sequence[Any] = ()) -> list[Variable | None]:
        """`stacks` holds what else each step gave, along a first axis."""
        rows, collected = stacks[: len(self.rows)], stacks[len(self.rows) :]
        found = _spread(len(self.values), self.carries + self.summed + self.rows, [*state, *rows])
        for (node, place), parts, indices in zip(
            self.lookups.items(), collected, collected[len(self.lookups) :], strict=False
        ):
            total: Any = zeros_for(self.values[place]) if found[place] is None else found[place]
            axis = node.attributes["axis"]
            found[place] = ops.scatter_add(total, indices, ops.moveaxis(parts, 0, axis) if axis else parts, axis)
        return found


def _scan_pullback(node: Node, cotangents: list[Variable | None], needed: Sequence[bool]) -> list[Variable | None]:
    if (gradients := recurrences.pull_back(node, cotangents, needed)) is not None:
        return gradients
    carried, reverse = node.attributes["carried"], node.attributes["reverse"]
    loop = _Reversal(node, cotangents, needed, carried)
    start, sequences, outer = scan_parts(loop.values, carried, node.attributes["captured"])
    if any(type_of(value).containers for value in start):
        raise GradientError(f"{node} carries a list, and so has no gradient; use while_loop")

    def forward(carry: Any, row: Any) -> tuple[Any, Any]:
        return call_node([*carry, *row, *outer], body=loop.body)[:carried], carry

    history = ops.scan(forward, start, sequences, reverse=reverse)[1] if carried else ()
    count = carried + len(sequences)
    rows = (*history, *sequences, *(cotangents[place] for place in loop.stacked))
    return loop.gradients(
        *ops.scan(lambda state, row: loop.step(state, row[:count], row[count:]), loop.start, rows, reverse=not reverse)
    )


def _while_pullback(node: Node, cotangents: list[Variable | None], needed: Sequence[bool]) -> list[Variable | None]:
    carried = len(node.outputs)
    loop = _Reversal(node, cotangents, needed, carried)
    start = loop.values[:carried]

    def goes_on(*values: Any) -> Any:
        return call_node([*values[:carried], *loop.outer], body=node.attributes["condition"])[0]

    def forward(*values: Any) -> tuple[Any, ...]:
        saved = (
            ops.list_set(past, ops.list_length(past), now) for past, now in zip(values[carried:], values, strict=False)
        )
        return *call_node([*values[:carried], *loop.outer], body=loop.body), *saved

    limit = node.attributes["max_iterations"]
    history = ops.while_loop(goes_on, forward, (*start, *map(ops.empty_list, start)), max_iterations=limit)[carried:]

    def backward(remaining: Any, *values: Any) -> tuple[Any, ...]:
        state, collected = values[: len(loop.start)], values[len(loop.start) :]
        state, found = loop.step(state, [ops.list_get(past, remaining - 1) for past in history])
        return remaining - 1, *state, *map(ops.list_insert, collected, found)

    # Shaped like what one iteration collects, for a loop that has none.
    blanks = [_blank_rows(loop.values[place], node) for node, place in loop.lookups.items()]
    blanks += [_blank_indices(start[0], node) for node in loop.lookups]
    first = (ops.list_length(history[0]), *loop.start, *map(ops.empty_list, blanks))
    _, *last = ops.while_loop(lambda remaining, *_: remaining > 0, backward, first)
    return loop.gradients(last[: len(loop.start)], list(map(ops.list_stack, last[len(loop.start) :], blanks)))


def _blank_indices(anchor: Variable, lookup: Node) -> Variable:
    return trace_of(anchor).literal(np.zeros(type_of(lookup.inputs[1]).static_shape or (), lookup.inputs[1].dtype))


def _blank_rows(x: Variable, lookup: Node) -> Any:
    axis, shape = lookup.attributes["axis"], ops.shape(x)
    middle = np.array(type_of(lookup.inputs[1]).static_shape, np.int64)
    return ops.broadcast_to(np.zeros((), x.dtype), ops.concatenate([shape[:axis], middle, shape[axis + 1 :]]))


PULLBACKS[None] = pull_back_when_run
PULLBACKS.update({cond_node: _cond_pullback, scan_node: _scan_pullback, while_loop_node: _while_pullback})
