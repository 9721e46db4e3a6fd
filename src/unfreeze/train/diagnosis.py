"""Finds where the infinity or NaN that stopped a step came from."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.program import Program
from unfreeze.core.variable import Node, Variable, array_of, is_stored, map_operands, producer
from unfreeze.core.walk import nodes_between
from unfreeze.engine.reference import evaluate


class _Health(IntEnum):
    FINITE = 0
    INFINITE = 1
    NAN = 2

    @classmethod
    def of(cls, array: object) -> _Health:
        if not (isinstance(array, np.ndarray | np.generic) and dtypes.is_float(array.dtype)):
            return cls.FINITE
        return cls.FINITE if np.isfinite(array).all() else cls.NAN if np.isnan(array).any() else cls.INFINITE

    def __str__(self) -> str:
        return ("nothing", "an infinity", "NaN")[self]


def first_non_finite(program: Program, inputs: Sequence[Array]) -> str | None:
    """Runs the program again, node by node and without its updates. Its first output is the loss.

    The trail is followed backwards, so that infinities which do no harm, such as a mask's, are not blamed.
    """
    if empty := [item.name for item, array in zip(program.inputs, inputs, strict=True) if array.shape[:1] == (0,)]:
        return f"the batch is empty: the feed for {empty[0]!r} has no rows"
    health, loss = _survey(program, inputs), program.outputs[0]
    forward = set(nodes_between(program.inputs, [loss]))
    variable = next((item for item in program.roots if health[item]), None)
    if variable is None:
        return None

    def described(node: Node) -> str:
        return f"the {node!r}" + ("" if node in forward else " of the backward pass")

    consequence = ""
    while (node := producer(variable)) is not None and variable not in program.inputs:
        worst = max(node.inputs, key=health.__getitem__, default=None)
        if worst is None or not health[worst]:
            operands = ", ".join(repr(item.name) for item in node.inputs)
            return f"{described(node)} first produced {health[variable]}, from the finite {operands}{consequence}"
        if health[worst] < health[variable]:
            consequence = f", which {described(node)} turned into NaN"
        variable = worst
    role = "feed for" if variable in program.inputs else variable.kind
    return f"the {role} {variable.name!r} holds {health[variable]}{consequence}"


def _survey(program: Program, inputs: Sequence[Array]) -> dict[Variable, _Health]:
    values = {variable: array_of(variable) for variable in program.stored if is_stored(variable)}
    values.update(zip(program.inputs, inputs, strict=True))
    health = {variable: _Health.of(array) for variable, array in values.items()}
    last_reader = {variable: node for node in program.nodes for variable in node.inputs}
    for node in program.nodes:
        results = evaluate(node, map_operands(values.__getitem__, node.operands))
        for variable, array in zip(node.outputs, results, strict=True):
            health[variable] = _Health.of(values.setdefault(variable, array))
        for variable in set(node.inputs):
            if last_reader[variable] is node:
                del values[variable]
    return health
