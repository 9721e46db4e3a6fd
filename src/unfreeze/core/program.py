"""What an engine runs, and how one is cut out of a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from unfreeze._util.building import lazy
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Node, Operands, Variable, array_of, is_stored, map_operands
from unfreeze.core.walk import leaves, nodes_between

Compute: TypeAlias = Callable[[Node, Operands], tuple[Array, ...]]


def evaluate_node(node: Node, arrays: Operands) -> tuple[Array, ...]:
    with node.op.explaining_errors(arrays, node):
        return node.op.evaluate(arrays, node.attributes)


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

    @lazy
    def _dead_after(self) -> dict[Node, list[Variable]]:
        last_reader = {variable: node for node in self.nodes for variable in (*node.outputs, *node.inputs)}
        for variable in self.roots:
            last_reader.pop(variable, None)
        dead: dict[Node, list[Variable]] = {}
        for variable, node in last_reader.items():
            dead.setdefault(node, []).append(variable)
        return dead

    def evaluate(self, inputs: Sequence[Array], compute: Compute = evaluate_node) -> list[Array]:
        """The values of `roots`, each node by its NumPy kernel. They may be views of inputs and stored arrays."""
        values = {variable: array_of(variable) for variable in self.stored if is_stored(variable)}
        values.update(zip(self.inputs, inputs, strict=True))
        for node in self.nodes:
            results = compute(node, map_operands(values.__getitem__, node.operands))
            for variable, array in zip(node.outputs, results, strict=True):
                values.setdefault(variable, array)  # a fed output of a node keeps its feed
            for variable in self._dead_after.get(node, ()):
                del values[variable]
        return [values[variable] for variable in self.roots]


def value_of(variable: Variable) -> Array:
    """Of a variable that follows from stored tensors alone."""
    return Program((), [variable]).evaluate([])[0]
