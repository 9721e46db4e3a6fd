"""The reference engine: each node by its NumPy kernel, one after another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unfreeze.core.dtypes import Array
from unfreeze.core.op import owned
from unfreeze.core.program import Program
from unfreeze.core.variable import Node, Variable, array_of, is_stored, map_operands
from unfreeze.engine.profile import timing


def evaluate(node: Node, arrays: tuple[object, ...]) -> tuple[Array, ...]:
    with node.op.explaining_errors(arrays, node), timing(node):
        return node.op.evaluate(arrays, node.attributes)


class Interpreter:
    def __init__(self, program: Program) -> None:
        self._program = program
        last_reader = {variable: node for node in program.nodes for variable in (*node.outputs, *node.inputs)}
        for variable in program.roots:
            last_reader.pop(variable, None)
        self._dead_after: dict[Node, list[Variable]] = {}
        for variable, node in last_reader.items():
            self._dead_after.setdefault(node, []).append(variable)

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        program = self._program
        values = {variable: array_of(variable) for variable in program.stored if is_stored(variable)}
        values.update(zip(program.inputs, inputs, strict=True))
        foreign = list(values.values())
        for node in program.nodes:
            for variable, array in zip(
                node.outputs, evaluate(node, map_operands(values.__getitem__, node.operands)), strict=True
            ):
                values.setdefault(variable, array)  # a fed output of a node keeps its feed
            for variable in self._dead_after.get(node, ()):
                del values[variable]

        results: list[Array] = []
        for variable in program.outputs:
            results.append(owned(values[variable], [*foreign, *results]))
        if program.gate is None or values[program.gate]:
            # A new value may be a view of a parameter that is about to be overwritten.
            updates = {target: owned(values[new], foreign) for target, new in program.updates.items()}
            for target, array in updates.items():
                np.copyto(array_of(target), array)
        return results
