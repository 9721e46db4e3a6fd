"""Backpropagation that trades time for memory: it keeps values only at a few cuts, and computes the rest again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence

from unfreeze.autodiff.reverse import backpropagate
from unfreeze.core import dtypes
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, graph_of, map_operands, producer, type_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.ops.control.lists import add_values
from unfreeze.ops.shapes.creation import barrier, identity

_HEAVY = Trait.CONTRACTS | Trait.CONVOLVES | Trait.ATTENDS


def _segments(nodes: Sequence[Node]) -> list[Sequence[Node]]:
    """About the root of the number of heavy ops, each ending where the fewest activations are alive."""
    last_read = {item: place for place, node in enumerate(nodes) for item in node.inputs}
    changes = [0] * (len(nodes) + 1)
    for place, node in enumerate(nodes):
        for output in node.outputs:
            if dtypes.is_float(output.dtype) and output in last_read:
                changes[place] += 1
                changes[last_read[output]] -= 1
    alive = list(itertools.accumulate(changes))
    heavy = [place for place, node in enumerate(nodes) if node.op.has(_HEAVY)] or list(range(len(nodes)))
    marks = heavy[:: math.isqrt(len(heavy)) + 1]
    cuts = [
        1 + min(range(start, stop), key=lambda place: (alive[place], -place))
        for start, stop in itertools.pairwise(marks)
    ]
    return [nodes[start:stop] for start, stop in itertools.pairwise([0, *cuts, len(nodes)])]


def backpropagate_recomputing(
    seeds: Sequence[tuple[Variable, Variable]], wrt: Collection[Variable]
) -> dict[Variable, Variable]:
    """The same result as `backpropagate`, for `wrt` of which none is computed from another."""
    nodes = nodes_between(wrt, [output for output, _ in seeds])
    active, totals = set(wrt), dict[Variable, Variable]()
    for node in nodes:
        if not active.isdisjoint(node.inputs):
            active.update(output for output in node.outputs if dtypes.carries_gradient(output.dtype))

    def accumulate(variable: Variable, part: Variable) -> None:
        totals[variable] = add_values(totals[variable], part) if variable in totals else part

    for output, cotangent in seeds:
        accumulate(output, cotangent)
    for number, segment in enumerate(reversed(_segments(nodes) if nodes else [])):
        sources = [item for item in leaves(segment, ()) if item in active]
        # The last segment is needed at once, so the compiler may merge it with the forward pass.
        twins = {
            item: barrier(item) if number and producer(item) and type_of(item).is_plain else identity(item)
            for item in sources
        }
        boundary = list(twins.values())
        for node in segment:
            if not twins.keys().isdisjoint(node.inputs):
                graph = graph_of(node.outputs[0])
                with graph.naming_nodes(node.name):
                    operands = map_operands(lambda item, twins=twins: twins.get(item, item), node.operands)  # type: ignore[misc]
                    twins.update(zip(node.outputs, graph.apply(node.op, operands, node.attributes), strict=True))
        reached = [
            (twins[item], totals[item]) for node in segment for item in node.outputs if item in totals and item in twins
        ]
        found = backpropagate(reached, boundary, boundary)
        for source in sources:
            if twins[source] in found:
                accumulate(source, found[twins[source]])
    return {variable: totals[variable] for variable in wrt if variable in totals}
