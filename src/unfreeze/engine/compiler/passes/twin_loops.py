"""Finds that two scans run the same recurrence, as a loop and the first half of its gradient do, and joins them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from unfreeze.core.body import Body
from unfreeze.core.graph import GraphData
from unfreeze.core.op import Op
from unfreeze.core.variable import Attributes, Operands, Variable, array_of, is_stored, map_operands, type_of
from unfreeze.ops.control.flow_nodes import call_node, scan_parts, step_type

_LARGEST_LITERAL = 64


class _Merging(GraphData):
    """A graph in which equal calls are one node."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[Hashable, tuple[Variable, ...]] = {}

    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        if op is call_node:
            return tuple(attributes["body"].replay(self, operands[0]))
        if op.name == "identity":
            return operands
        key = op, map_operands(_identity, operands), repr(attributes)
        if key not in self._calls:
            self._calls[key] = super().apply(op, operands, attributes)
        return self._calls[key]


def _identity(x: Variable) -> Hashable:
    if not is_stored(x):
        return x
    array = array_of(x)
    return (array.dtype, array.shape, array.tobytes()) if array.size <= _LARGEST_LITERAL else id(array)


def joined_body(first: Operands, its: Attributes, second: Operands, others: Attributes) -> Body | None:
    """A body for the first scan's operands that gives its results, and then what the second one stacks."""
    (values,), (other_values,), carried = first, second, its["carried"]
    start, sequences, outer = scan_parts(values, carried, its["captured"])
    other_start, other_sequences, other_outer = scan_parts(other_values, others["carried"], others["captured"])
    if (tuple(start), tuple(sequences), its["reverse"]) != (
        tuple(other_start),
        tuple(other_sequences),
        others["reverse"],
    ):
        return None
    if not set(other_outer) <= set(outer):
        return None
    graph = _Merging()
    types = [replace(type_of(item), contents=None) for item in start]
    types += [*(step_type(type_of(item)) for item in sequences), *map(type_of, outer)]
    inputs = [graph.add_placeholder(graph.fresh_name("value"), type) for type in types]
    own = inputs[: len(inputs) - len(outer)]
    stand_ins = dict(zip(outer, inputs[len(own) :], strict=True))
    results = its["body"].replay(graph, [*own, *map(stand_ins.__getitem__, outer)])
    more = others["body"].replay(graph, [*own, *map(stand_ins.__getitem__, other_outer)])
    if not all(ours is theirs for ours, theirs in zip(results[:carried], more, strict=False)):
        return None
    return Body(inputs, list(map(graph.adopt, (*results, *more[carried:]))))
