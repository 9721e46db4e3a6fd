"""Chooses the nodes of a graph that are worth a box."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

from unfreeze.core import dtypes
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, graph_of, is_stored, producer, type_of

REARRANGES = Trait.ARRANGES | Trait.CONVERTS


def _is_number(variable: Variable) -> bool:
    shape = type_of(variable).static_shape
    return shape is not None and math.prod(shape) == 1 and variable.kind != "parameter"


def minor_nodes(nodes: Sequence[Node], kept: Collection[Variable]) -> set[Node]:
    """Those that read no data, and only compute sizes or rearrange weights. A line in their reader's box will do."""
    minor: set[Node] = set()
    read = {item for node in nodes for item in node.inputs}
    counter = graph_of(nodes[0].outputs[0]).run_counter if nodes else None
    for node in nodes:
        values = [item for role, item in node.op.schema.paired(node.operands) if role.use != "type"]
        if (
            all(is_stored(item) or producer(item) in minor or item is counter for item in values)
            and not read.isdisjoint(node.outputs)
            and not any(item in kept for item in node.outputs)
            and (
                node.op.has(REARRANGES)
                or not any(dtypes.is_float(item.dtype) for item in node.outputs)
                or all(map(_is_number, (*values, *node.outputs)))
            )
        ):
            minor.add(node)
    return minor


def around(variable: Variable, radius: int, minor: Collection[Node], most: float = math.inf) -> set[Node]:
    """The nodes up to `radius` steps before and after, nearest first. Minor ones count only next to their like."""
    graph, found = graph_of(variable), set[Node]()
    before, after = [variable], [variable]

    def step(pairs: Iterable[tuple[Variable, Node | None]]) -> list[Node]:
        added = []
        for item, node in pairs:
            is_side = is_stored(item) or producer(item) in minor
            if node is not None and node not in found and len(found) < most and (is_side or node not in minor):
                found.add(node)
                added.append(node)
        return added

    for _ in range(min(radius, len(graph.nodes))):
        earlier = step((item, producer(item)) for item in before)
        before = [item for node in earlier for item in node.inputs if node in minor or producer(item) not in minor]
        later = step((item, node) for item in after for node in graph.readers(item))
        after = [item for node in later for item in node.outputs]
    return found
