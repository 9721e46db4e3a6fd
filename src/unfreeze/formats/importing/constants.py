"""Other frameworks pass as inputs some things that our ops take as attributes."""

from __future__ import annotations

from typing import Any

from unfreeze._util import limits
from unfreeze.core.dtypes import Array
from unfreeze.core.program import Program
from unfreeze.core.variable import Variable, graph_of, producer, type_of
from unfreeze.core.walk import nodes_between
from unfreeze.engine.reference import Interpreter


class NotConstantError(NotImplementedError):
    """An importer can catch this, and keep the node for later with `deferred.deferred_node`."""

    def __init__(self, operand: Variable) -> None:
        super().__init__(f"{operand.name!r} is computed from the inputs, and only a constant is supported here")
        self.operand = operand


def value_sources(operand: Variable) -> dict[Variable, None]:
    """`operand`, and the variables whose values it is computed from."""
    sources: dict[Variable, None] = {}
    pending = [operand]
    while pending:
        variable = pending.pop()
        variable = graph_of(variable).captured_from(variable)
        if variable not in sources:
            sources[variable] = None
            if (node := producer(variable)) is not None:
                pending.extend(item for role, item in node.op.schema.paired(node.operands) if role.use != "type")
    return sources


def constant_array(operand: Variable) -> Array:
    """The value of an operand that follows from constants and fixed shapes. What it rests on can no longer be changed.

    Raises NotConstantError if it depends on a feed or a parameter.
    """
    if (array := _evaluate(operand)) is None:
        raise NotConstantError(operand)
    if type_of(operand).containers:
        raise ValueError(f"expected {operand.name!r} to be a tensor, got {type_of(operand)}")
    for variable in value_sources(operand):
        graph_of(variable).baked.add(variable)
    return array


def _from_type(variable: Variable) -> Array | None:
    contents = type_of(variable).contents
    return (
        type_of(variable).contents_array() if contents is not None and all(type(x) is int for x in contents) else None
    )


def _evaluate(operand: Variable) -> Array | None:
    operand = graph_of(operand).captured_from(operand)
    if (array := _from_type(operand)) is not None:
        return array
    nodes = nodes_between((), [operand])
    known = {item: array for node in nodes for item in node.outputs if (array := _from_type(item)) is not None}
    for leaf in Program(list(known), [operand]).stored:
        if leaf.kind != "constant":
            if graph_of(leaf).captured_from(leaf) is leaf or (array := _evaluate(leaf)) is None:
                return None
            known[leaf] = array
    return Interpreter(Program(list(known), [operand]))(list(known.values()))[0]


def constant_list(operand: Variable | None) -> Any:
    """The same as a flat list, or None for an operand that was left out."""
    if operand is None:
        return None
    limits.require_nodes((array := constant_array(operand)).size, "items in one attribute")
    return array.ravel().tolist()


def constant_scalar(operand: Variable) -> Any:
    if (array := constant_array(operand)).size != 1:
        raise ValueError(f"expected {operand.name!r} to be one value, got shape {array.shape}")
    return array.item()
