"""Finds the places where a graph computes what a Python function does, and computes them another way."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError, OpError
from unfreeze.core import dtypes, editing, public_node
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.op import Op
from unfreeze.core.registry import COMMUTATIVE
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

_Bindings: TypeAlias = dict[Variable, Variable]
"""For variables of the pattern, those of the graph."""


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
        if not isinstance(root, Variable) or trace_of(root) is not trace or producer(root) is None:
            raise GraphError(f"expected the pattern to return the result of an op on its arguments, got {root!r}")
        if len(producer(root).outputs) > 1:
            raise GraphError(f"expected the pattern to end in an op with one result, got {producer(root).op.name}")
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


def _unify(pairs: Sequence[tuple[Variable, Variable]], bound: _Bindings) -> Iterator[_Bindings]:
    """Every way to extend `bound` so that each variable of the pattern stands for its partner in the graph."""
    if not pairs:
        yield bound
        return
    (wanted, found), rest = pairs[0], pairs[1:]
    sketched, node = producer(wanted), producer(found)
    if wanted in bound:
        if bound[wanted] is found:
            yield from _unify(rest, bound)
    elif sketched is None:
        if not is_stored(wanted) or _holds(found, array_of(wanted)):
            yield from _unify(rest, bound | {wanted: found})
    elif (
        node is not None and _same_call(sketched, node) and sketched.outputs.index(wanted) == node.outputs.index(found)
    ):
        bound = bound | dict(zip(sketched.outputs, node.outputs, strict=True))
        for inputs in (node.inputs, node.inputs[::-1]) if node.op.name in COMMUTATIVE else (node.inputs,):
            yield from _unify([*zip(sketched.inputs, inputs, strict=True), *rest], bound)


def _same_call(a: Node, b: Node) -> bool:
    if a.op is not b.op or len(a.outputs) != len(b.outputs):
        return False
    return map_operands(type, a.operands) == map_operands(type, b.operands) and a.attributes == b.attributes


def find(graph: GraphData, pattern: Callable[..., Variable]) -> list[Match]:
    arguments, root = _sketch(pattern)
    matches = []
    for node in graph.nodes:
        if (bound := next(_unify([(root, node.outputs[0])], {}), None)) is not None:
            inner = {producer(found) for wanted, found in bound.items() if producer(wanted) and producer(found)}
            nodes = tuple(map(public_node.Node, sorted(inner, key=lambda item: item.serial)))
            matches.append(Match({name: bound[item] for name, item in arguments.items()}, node.outputs[0], nodes))
    return matches


def rewrite(
    graph: GraphData,
    pattern: Callable[..., Variable],
    replacement: Callable[..., Variable],
    where: Callable[[Match], bool] | None,
) -> int:
    chosen: list[Match] = []
    taken: set[Node] = set()
    roots: set[Node] = set()
    for match in find(graph, pattern):
        *inner, root = (item._node for item in match.nodes)
        # Matches may share inner nodes, but none may look into a node that another one changes.
        if roots.isdisjoint(inner) and (where is None or where(match)):
            chosen.append(match)
            taken.update(inner)
            roots.add(root)

    calls: dict[Node, Call] = {}
    needed: list[Variable] = []
    with graph.undoing_on_error():
        with graph.keeping_only(needed):
            for match in chosen:
                root = match.nodes[-1]._node
                with graph.naming_nodes(root.name):
                    calls[root] = _last_call(graph, replacement, match)
                needed.extend(flatten(calls[root].operands))
        editing.rewire(graph, calls)
    graph.cut_loose.update(item for node in taken for item in node.outputs)
    editing.remove_if_unread(graph, taken)
    return len(chosen)


def _last_call(graph: GraphData, replacement: Callable[..., Variable], match: Match) -> Call:
    """Adds the replacement's nodes. The match's last node is to take over from the last of them."""
    count = len(graph.nodes)
    result = replacement(*match.inputs.values())
    if not isinstance(result, Variable):
        raise GraphError(f"expected the replacement to return a variable, got {type(result).__name__}")
    node = producer(graph.find(result))
    if node not in graph.nodes[count:] or node is None or len(node.outputs) > 1:
        node = producer(ops.identity(result))
    return Call(node.op, node.operands, node.attributes)
