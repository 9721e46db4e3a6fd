"""The reference engine: each node by its NumPy kernel, one after another."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unfreeze.core.dtypes import Array
from unfreeze.core.op import owned, remembering_types
from unfreeze.core.program import Program, evaluate_node
from unfreeze.core.variable import Node, array_of, is_stored
from unfreeze.engine.profile import timing


def evaluate(node: Node, arrays: tuple[object, ...]) -> tuple[Array, ...]:
    with timing(node):
        return evaluate_node(node, arrays)


class Interpreter:
    def __init__(self, program: Program) -> None:
        self._program = program

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        program = self._program
        foreign = [*(array_of(variable) for variable in program.stored if is_stored(variable)), *inputs]
        with remembering_types():
            values = dict(zip(program.roots, program.evaluate(inputs, evaluate), strict=True))

        results: list[Array] = []
        for variable in program.outputs:
            results.append(owned(values[variable], [*foreign, *results]))
        if program.gate is None or values[program.gate]:
            # A new value may be a view of a parameter that is about to be overwritten.
            updates = {target: owned(values[new], foreign) for target, new in program.updates.items()}
            for target, array in updates.items():
                np.copyto(array_of(target), array)
        return results
