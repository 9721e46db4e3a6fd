"""Finds the places where a graph computes what a Python function does, and computes them another way."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError, OpError
from unfreeze.core import dtypes, editing, public_node
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.op import Op
from unfreeze.core.types import TensorType
from unfreeze.core.variable import (
    Attributes,
    Node,
    Operands,
    Trace,
    Variable,
    array_of,
    flatten,
    is_stored,
    map_operands,
    producer,
    trace_of,
    type_of,
)
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.passes.matching import Pattern, match
from unfreeze.passes.surgery import call_of


@dataclass(frozen=True)
class Match:
    """One place where a graph computes a pattern."""

    inputs: dict[str, Variable]
    """What each of the pattern's arguments stands for."""
    output: Variable
    nodes: tuple[public_node.Node, ...]


class _Sketch(Trace):
    """Records ops without holding them to their types, as a pattern's arguments stand for tensors of any type."""

    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        node = Node(op, operands, attributes, "")
        try:
            types = op.infer(map_operands(type_of, operands), attributes)
        except OpError:
            if op.schema.returns_many:
                raise
            types = (TensorType(dtypes.FLOAT64, None),)
        node.outputs = tuple(Variable(self, "result", type, node=node) for type in types)
        return node.outputs


def _sketch(pattern: Callable[..., Variable]) -> tuple[dict[str, Variable], Variable]:
    parameters = inspect.signature(pattern).parameters.values()
    names = [item.name for item in parameters if item.default is item.empty and item.kind < item.VAR_POSITIONAL]
    failure: Exception | None = None
    # An argument that serves as a shape has to be an integer; all others stay floats, which hold any number.
    for choice in itertools.product((dtypes.FLOAT64, dtypes.INT64), repeat=len(names)):
        trace = _Sketch()
        arguments = [Variable(trace, "placeholder", TensorType(dtype, None)) for dtype in choice]
        try:
            root = pattern(*arguments)
        except UndecidedError:
            raise GraphError("expected a pattern that does not depend on the ranks of its arguments") from None
        except OpError as error:
            failure = failure or error
            continue
        if not isinstance(root, Variable) or trace_of(root) is not trace or (last := producer(root)) is None:
            raise GraphError(f"expected the pattern to return the result of an op on its arguments, got {root!r}")
        if len(last.outputs) > 1:
            raise GraphError(f"expected the pattern to end in an op with one result, got {last.op.name}")
        used = leaves(nodes_between((), [root]), [root])
        if unused := [name for name, item in zip(names, arguments, strict=True) if item not in used]:
            raise GraphError(f"expected the pattern to use all its arguments, but it ignores {unused[0]!r}")
        return dict(zip(names, arguments, strict=True)), root
    raise GraphError(f"the pattern cannot be traced: {failure}")


def _holds(variable: Variable, wanted: Any) -> bool:
    """Whether `variable` is a constant equal to `wanted`, once that is rounded to its dtype."""
    if variable.kind != "constant" or not is_stored(variable) or array_of(variable).shape != wanted.shape:
        return False
    try:
        return np.array_equal(array_of(variable), dtypes.convert(wanted, variable.dtype))
    except ValueError:
        return False


def _same_call(wanted: Variable, found: Variable) -> bool:
    a, b = producer(wanted), producer(found)
    assert a is not None
    assert b is not None
    if len(a.outputs) != len(b.outputs) or a.outputs.index(wanted) != b.outputs.index(found):
        return False
    return map_operands(type, a.operands) == map_operands(type, b.operands) and a.attributes == b.attributes


def _as_pattern(root: Variable) -> Pattern:
    """Each variable and node of the sketch is the name of what it stands for."""
    nodes = nodes_between((), [root])
    patterns = {
        item: Pattern(name=item, where=functools.partial(_holds, wanted=array_of(item)) if is_stored(item) else None)
        for item in leaves(nodes, [root])
    }
    for node in nodes:
        operands = [patterns[item] for item in node.inputs]
        for item in node.outputs:
            patterns[item] = Pattern(node.op, operands, item, node, functools.partial(_same_call, item))
    return patterns[root]


def _find(graph: GraphData, function: Callable[..., Variable]) -> Iterator[tuple[Match, list[Node]]]:
    arguments, root = _sketch(function)
    pattern = _as_pattern(root)
    for node in graph.nodes:
        if (bound := match(pattern, node.outputs[0])) is not None:
            nodes = sorted({item for item in bound.values() if isinstance(item, Node)}, key=lambda item: item.serial)
            inputs = {name: bound[item] for name, item in arguments.items()}
            yield Match(inputs, node.outputs[0], tuple(map(public_node.Node, nodes))), nodes


def find(graph: GraphData, pattern: Callable[..., Variable]) -> list[Match]:
    return [found for found, _ in _find(graph, pattern)]


def rewrite(
    graph: GraphData,
    pattern: Callable[..., Variable],
    replacement: Callable[..., Variable],
    where: Callable[[Match], bool] | None,
) -> int:
    chosen: dict[Node, Match] = {}
    taken: set[Node] = set()
    for found, (*inner, root) in list(_find(graph, pattern)):
        # Matches may share inner nodes, but none may look into a node that another one changes.
        if chosen.keys().isdisjoint(inner) and (where is None or where(found)):
            chosen[root] = found
            taken.update(inner)

    calls: dict[Node, Call] = {}
    needed: list[Variable] = []
    with graph.undoing_on_error():
        with graph.keeping_only(needed):
            for root, found in chosen.items():
                with graph.naming_nodes(root.name):
                    calls[root] = _last_call(graph, replacement, found)
                needed.extend(flatten(calls[root].operands))
        editing.rewire(graph, calls)
    graph.cut_loose.update(item for node in taken for item in node.outputs)
    editing.remove_if_unread(graph, taken)
    return len(chosen)


def _last_call(graph: GraphData, replacement: Callable[..., Variable], found: Match) -> Call:
    """Adds the replacement's nodes. The match's last node is to take over from the last of them."""
    count = len(graph.nodes)
    result = replacement(*found.inputs.values())
    if not isinstance(result, Variable):
        raise GraphError(f"expected the replacement to return a variable, got {type(result).__name__}")
    node = producer(graph.find(result))
    if node not in graph.nodes[count:] or node is None or len(node.outputs) > 1:
        return call_of(ops.identity, result)
    return Call(node.op, node.operands, node.attributes)
