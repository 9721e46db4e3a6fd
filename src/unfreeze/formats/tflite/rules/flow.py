"""Branches, loops, variables and tables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Variable
from unfreeze.formats.importing import effects
from unfreeze.formats.importing.conversions import as_scalar
from unfreeze.formats.importing.effects import Cell, Effects, Outcome, Value
from unfreeze.formats.tflite import tensors
from unfreeze.formats.tflite.source import Source, Takes, rule
from unfreeze.formats.tflite.translation import printable


def _ended(node: Source, outcome: Outcome) -> list[Value]:
    node.scope.effects = outcome.effects
    return list(outcome.values)


def _branch(node: Source, subgraph: int, inputs: Sequence[Value]) -> effects.Branch:
    return lambda before: node.scope.call(subgraph, inputs, before)


@rule("IF", takes=Takes.RAW)
def _if(node: Source, condition: Variable, *inputs: Value) -> Any:
    then, otherwise = (_branch(node, node[f"{side}_subgraph_index"], inputs) for side in ("then", "else"))
    return _ended(node, effects.branch(as_scalar(condition), then, otherwise, node.scope.effects))


@rule("STABLEHLO_CASE", takes=Takes.RAW)
def _case(node: Source, index: Variable, *inputs: Value) -> Any:
    """An index out of range takes the last branch."""
    subgraphs = node.require("branch_subgraph_indices")

    def from_place(place: int) -> effects.Branch:
        own = _branch(node, subgraphs[place], inputs)
        if place == len(subgraphs) - 1:
            return own
        return lambda before: effects.branch(ops.equal(as_scalar(index), place), own, from_place(place + 1), before)

    return _ended(node, from_place(0)(node.scope.effects))


@rule("WHILE", takes=Takes.RAW)
def _while(node: Source, *inputs: Value) -> Any:
    def goes_on(values: list[Value], before: Effects) -> Outcome:
        outcome = node.scope.call(node["cond_subgraph_index"], values, before)
        return Outcome(list(map(as_scalar, outcome.values)), outcome.effects)

    def advance(values: list[Value], before: Effects) -> Outcome:
        return node.scope.call(node["body_subgraph_index"], values, before)

    unchanged = node.scope.unchanged_by(node["body_subgraph_index"])
    return _ended(node, effects.loop(goes_on, advance, Outcome(inputs, node.scope.effects), unchanged))


@rule("STABLEHLO_COMPOSITE", takes=Takes.RAW)
def _composite(node: Source, *inputs: Value) -> Any:
    """An op that an accelerator may know by name, with a subgraph that says what it does."""
    node.ignore("name", "composite_attributes", "composite_attributes_format", "version")
    return _ended(node, node.scope.call(node["decomposition_subgraph_index"], inputs, node.scope.effects))


@rule("CALL_ONCE")
def _call_once(node: Source) -> Any:
    node.scope.initialize(node["init_subgraph_index"])
    return ()


@dataclass(eq=False)
class _Resource:
    """A variable. Its type shows only when it is first read or assigned."""

    name: str
    cell: Cell | None = None


@rule("VAR_HANDLE")
def _var_handle(node: Source) -> Any:
    key = "variable", node.get("container", ""), node.get("shared_name", "")
    return node.scope.resources.setdefault(key, _Resource(printable(key[2]) or "variable"))


def _cell(node: Source, handle: Value, like: int) -> Cell:
    """Unless the file sets it first, a variable starts as zeros, as on a microcontroller."""
    if isinstance(handle, Variable):  # old files number their variables
        number = int(handle.value.item())
        handle = node.scope.resources.setdefault(("variable", number), _Resource(f"variable_{number}"))
    if not isinstance(handle, _Resource):
        raise ValueError("expected the handle of a variable as the first input")
    if handle.cell is None:
        graph, zeros = node.scope.graph, tensors.filled(node.scope.tensor(like), 0)
        handle.cell = Cell(graph.add_stored(graph.fresh_name(f"{handle.name}.state"), "constant", zeros), False)
    return handle.cell


@rule("READ_VARIABLE", takes=Takes.RAW)
def _read_variable(node: Source, handle: Value) -> Any:
    return node.scope.effects.read(_cell(node, handle, node.outputs[0]))


@rule("ASSIGN_VARIABLE", takes=Takes.RAW)
def _assign_variable(node: Source, handle: Value, value: Variable) -> Any:
    node.scope.effects = node.scope.effects.writing([_cell(node, handle, node.inputs[1])], [value])
    return ()


@dataclass(eq=False)
class _Table:
    keys: Variable | None = None
    values: Variable | None = None


@rule("HASHTABLE")
def _hashtable(node: Source) -> Any:
    return node.scope.resources.setdefault(("table", node["table_id"]), _Table())


@rule("HASHTABLE_IMPORT", takes=Takes.RAW)
def _hashtable_import(node: Source, table: _Table, keys: Variable, values: Variable) -> Any:
    if table.keys is None:  # LiteRT fills a table only once
        table.keys, table.values = keys, values
    return ()


@rule("HASHTABLE_FIND", takes=Takes.RAW)
def _hashtable_find(node: Source, table: _Table, wanted: Variable, default: Variable) -> Any:
    if table.keys is None:
        raise ValueError("expected a table that the file fills before it is read")
    choices = ops.concatenate([ops.reshape(table.values, -1), ops.reshape(default, -1)[:1]])
    return ops.take(choices, ops.index_of(wanted, ops.reshape(table.keys, -1)))


@rule("HASHTABLE_SIZE", takes=Takes.RAW)
def _hashtable_size(node: Source, table: _Table) -> Any:
    return np.zeros(1, np.int64) if table.keys is None else ops.reshape(ops.size(table.keys), 1)
