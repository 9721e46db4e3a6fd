"""Small steps that passes share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from unfreeze import ops
from unfreeze.core import editing
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Node, Variable, is_stored, map_operands, producer, trace_of
from unfreeze.core.walk import nodes_between


def call_of(op: Any, *operands: Variable | None, **attributes: Any) -> Call:
    """Takes every operand and attribute of `op`, and fills in no defaults."""
    return Call(op, operands, attributes)


def data_dependent(nodes: Iterable[Node]) -> set[Variable]:
    """The variables that depend on the values of placeholders, and not just on their shapes."""
    found: set[Variable] = set()
    for node in nodes:
        found.update(item for item in node.inputs if item.kind == "placeholder")
        if any(role.use == "data" and item in found for role, item in node.op.schema.paired(node.operands)):
            found.update(node.outputs)
    return found


def substitute(graph: GraphData, successors: Mapping[Variable, Variable]) -> None:
    """Makes the readers of each key use its successor, except for the node that computes the successor."""
    makers = {producer(new) for new in successors.values()}
    readers = {node: None for old in successors for node in graph.readers(old) if node not in makers}
    calls = {
        node: Call(node.op, map_operands(lambda item: successors.get(item, item), node.operands), node.attributes)
        for node in readers
    }
    editing.rewire(graph, calls)


def store(graph: GraphData, arrays: Mapping[Variable, Array]) -> None:
    """Gives many constants new values, and infers the types only once."""
    graph.retype({item: TensorType.of(array) for item, array in arrays.items()})
    for item, array in arrays.items():
        graph.swap_array(item, array)


def remove_unread(graph: GraphData, variables: Iterable[Variable]) -> None:
    """Removes those of `variables` that an edit left without readers, and the nodes and weights that only they need."""
    loose = graph.unused(variables)
    nodes = nodes_between((), loose)
    stored = {item for item in (*loose, *(item for node in nodes for item in node.inputs)) if is_stored(item)}
    editing.remove_if_unread(graph, set(nodes))
    kept = graph.outputs or ()
    editing.remove(graph, [item for item in graph.unused(stored) if trace_of(item) is graph and item not in kept])


def bypass(graph: GraphData, successors: Mapping[Variable, Variable]) -> None:
    """Takes each key out, in favour of its successor. One that is an output stays, under its name, as an identity."""
    outputs = [item for item in graph.default_outputs() if item in successors]
    named = {node: item for item in outputs if (node := producer(item))}
    former = [*successors, *(item for node in named for item in node.inputs)]
    editing.rewire(graph, {node: call_of(ops.identity, successors[item]) for node, item in named.items()})
    substitute(graph, {old: new for old, new in successors.items() if producer(old) not in named})
    remove_unread(graph, [item for item in former if producer(item) not in named])


def take_over(graph: GraphData, successors: Mapping[Variable, Variable]) -> None:
    """Each successor gets the readers and the name of its variable, which goes."""
    substitute(graph, successors)
    if graph.outputs is not None:
        graph.outputs = [successors.get(item, item) for item in graph.outputs]
    editing.remove(graph, successors)
    for old, new in successors.items():
        graph.rename(new, old.name)
