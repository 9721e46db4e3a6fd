"""Walks over a graph, without recursion."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from unfreeze.core.variable import Node, Variable, producer


def nodes_between(inputs: Iterable[Variable], outputs: Iterable[Variable]) -> list[Node]:
    """The nodes that `outputs` depend on when `inputs` are given, in running order."""
    seen, found = set(inputs), set()
    pending = list(outputs)
    while pending:
        variable = pending.pop()
        if variable not in seen:
            seen.add(variable)
            if (node := producer(variable)) is not None and node not in found:
                found.add(node)
                pending.extend(node.inputs)
    return sorted(found, key=lambda node: node.serial)


def leaves(nodes: Collection[Node], outputs: Iterable[Variable]) -> list[Variable]:
    """The variables that `nodes` and `outputs` need, and that none of `nodes` computes."""
    computed = {variable for node in nodes for variable in node.outputs}
    needed = dict.fromkeys([*(variable for node in nodes for variable in node.inputs), *outputs])
    return [variable for variable in needed if variable not in computed]


def downstream(nodes: Iterable[Node], starts: Iterable[Variable]) -> list[Node]:
    """Those of `nodes`, which are in running order, that depend on `starts`."""
    reached, found = set(starts), []
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            found.append(node)
    return found
