"""What an engine runs, and how one is cut out of a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from unfreeze._util.building import lazy
from unfreeze.core.graph import GraphData
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Node, Variable, map_operands
from unfreeze.core.walk import leaves, nodes_between


@dataclass(frozen=True, eq=False)
class Program:
    """Computes `outputs` from `inputs`, and then overwrites parameters with their `updates`: all of them or none."""

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]
    updates: Mapping[Variable, Variable] = field(default_factory=dict)
    gate: Variable | None = None
    """A bool scalar. Where it is false, no update is made."""

    @property
    def roots(self) -> list[Variable]:
        return [*self.outputs, *([] if self.gate is None else [self.gate]), *self.updates.values()]

    @lazy
    def nodes(self) -> list[Node]:
        return nodes_between(self.inputs, self.roots)

    @lazy
    def stored(self) -> list[Variable]:
        """The parameters and constants that are read."""
        given = set(self.inputs)
        return [variable for variable in leaves(self.nodes, self.roots) if variable not in given]


def copy_between(
    inputs: Mapping[Variable, TensorType], outputs: Sequence[Variable]
) -> tuple[GraphData, dict[Variable, Variable]]:
    """A private copy of what `outputs` depend on, with `inputs` as placeholders of the given types.

    The copy shares the arrays of parameters and constants. Returns it, and the twin of each variable.
    """
    graph = GraphData()
    nodes = nodes_between(inputs, outputs)
    needed = leaves(nodes, outputs)
    graph.reserved_names = {
        variable.name for variable in (*inputs, *needed, *(out for node in nodes for out in node.outputs))
    }
    twins = {variable: graph.add_placeholder(variable.name, type) for variable, type in inputs.items()}
    for variable in needed:
        if variable not in twins:
            assert variable._array is not None, f"{variable!r} is neither an input nor stored"
            twins[variable] = graph.add_stored(variable.name, variable.kind, variable._array)
    for node in nodes:
        with graph.naming_nodes(node.name):
            results = graph.apply(node.op, map_operands(twins.__getitem__, node.operands), node.attributes)
        for variable, twin in zip(node.outputs, results, strict=True):
            if variable not in twins:
                twins[variable] = twin.rename(variable.name)
    return graph, twins
