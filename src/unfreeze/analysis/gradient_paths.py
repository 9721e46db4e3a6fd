"""Follows gradients through a graph without data, by asking each node's own rule."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from unfreeze import ops
from unfreeze._util.errors import GradientError, OpError
from unfreeze.autodiff import control_flow, reverse  # noqa: F401  # the first registers rules
from unfreeze.core import dtypes
from unfreeze.core.assumptions import DataDependentSizeError, UndecidedError
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Node, Variable, graph_of, map_operands, type_of
from unfreeze.core.walk import nodes_between


@dataclass
class GradientPaths:
    stops: list[Node]
    """They read what depends on the sources, and give no gradient back: their result is flat, or no float."""
    unreached: list[Variable]
    """The sources whose gradient is zero for all data."""


def _passed_to(node: Node, asked: Sequence[bool]) -> list[bool]:
    """Whether each input gets a gradient, if `asked` for one."""
    graph = GraphData()

    def stand_in(item: Variable) -> Variable:
        return graph.add_placeholder(graph.fresh_name("input"), type_of(item))

    operands = map_operands(stand_in, node.operands)
    inputs = graph.of_kind("placeholder")
    try:
        results = graph.apply(node.op, operands, node.attributes)
        seeds = [(result, ops.identity(result)) for result in results if dtypes.carries_gradient(result.dtype)]
        wanted = [item for item, is_asked in zip(inputs, asked, strict=True) if is_asked]
        found = reverse.backpropagate(seeds, wanted, inputs)
    except (GradientError, OpError, UndecidedError, DataDependentSizeError) as error:
        # A rule that needs ranks or values gets them with the first feeds.
        return [is_asked and "has no gradient" not in str(error) for is_asked in asked]
    return [item in found for item in inputs]


def _only_selects(node: Node, outputs: Sequence[Variable]) -> bool:
    """A condition has no gradient, but that of what it selects flows on."""
    return all(
        item.dtype == dtypes.BOOL
        and item not in outputs
        and all(x.op.name == "where" for x in graph_of(item).readers(item))
        for item in node.outputs
    )


def follow(sources: Collection[Variable], outputs: Sequence[Variable]) -> GradientPaths:
    active, stops = set(sources), []
    passes: dict[Node, list[bool]] = {}
    answers: dict[Hashable, list[bool]] = {}
    nodes = nodes_between((), outputs)
    matters = set(outputs)  # as opposed to what only gives a shape
    for node in reversed(nodes):
        if not matters.isdisjoint(node.outputs):
            matters.update(item for role, item in node.op.schema.paired(node.operands) if role.use == "data")
    for node in nodes:
        asked = tuple(role.use == "data" and item in active for role, item in node.op.schema.paired(node.operands))
        if any(asked) and not matters.isdisjoint(node.outputs):
            question = (node.op, repr(node.attributes), asked, tuple(item.dtype for item in node.inputs))
            if question not in answers:
                answers[question] = _passed_to(node, asked)
            passes[node] = answers[question]
            if any(passes[node]):
                active.update(item for item in node.outputs if dtypes.carries_gradient(item.dtype))
            elif not _only_selects(node, outputs):
                stops.append(node)
    reached = active.intersection(outputs)
    for node in reversed(passes):
        if not reached.isdisjoint(node.outputs):
            reached.update(item for item, is_passed in zip(node.inputs, passes[node], strict=True) if is_passed)
    return GradientPaths(stops, [item for item in sources if item not in reached])
