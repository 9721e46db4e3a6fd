"""Draws the part of a graph that is asked for."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Iterable

from unfreeze._util.errors import GraphError
from unfreeze.api.graph import Graph, Keys, data_of, find_all
from unfreeze.core.feeds import Key
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Node, producer
from unfreeze.core.walk import downstream, nodes_between
from unfreeze.passes.weights import dotted
from unfreeze.pictures import diagram, parts
from unfreeze.pictures.diagram import Diagram


def graph(
    graph: Graph,
    *patterns: str,
    around: Key | None = None,
    radius: int = 3,
    inputs: Keys | None = None,
    outputs: Keys | None = None,
    details: bool = False,
) -> Diagram:
    """The graph as SVG, or the part of it that meets all that is given.

    That is the nodes whose path matches one of the `patterns`; those up to `radius` steps `around` a variable; and
    those after `inputs` and before `outputs`. With `details`, nodes that only compute sizes or rearrange weights get
    boxes too.
    """
    if not isinstance(graph, Graph):
        raise GraphError(f"expected a graph to draw, got {type(graph).__name__}")
    if not isinstance(radius, int) or radius < 0:
        raise GraphError(f"expected a radius that is an int and not negative, got {radius!r}")
    data, focus = data_of(graph), None if around is None else graph[around]
    starts, ends = (None if keys is None else find_all(graph, keys) for keys in (inputs, outputs))
    minor = set() if details else parts.minor_nodes(data.nodes, {*graph.outputs, *(ends or ())})
    choices = [set().union(*(_matching(data, pattern, minor) for pattern in patterns))] if patterns else []
    if starts is not None:
        choices.append(set(downstream(data.nodes, starts)))
    if ends is not None:
        choices.append(set(nodes_between(starts or (), ends)))
    if focus is not None:
        choices.append(parts.around(focus, radius, minor))
        minor -= choices[-1]
    chosen = set.intersection(*choices) if choices else None
    if chosen is not None and not chosen and focus is None:
        raise GraphError("expected a part of the graph to draw, but no node meets all of patterns, inputs and outputs")
    if chosen and chosen <= minor:
        minor -= chosen
    return diagram.draw(data, chosen, minor, focus, details)


def _matching(graph: GraphData, pattern: str, minor: set[Node]) -> set[Node]:
    if not isinstance(pattern, str):
        raise GraphError(f"expected a pattern such as 'encoder.*', got {pattern!r}; for a variable, use around=")
    glob = dotted(pattern)

    def is_match(names: Iterable[str]) -> bool:
        return any(name == pattern or fnmatch.fnmatchcase(dotted(name), glob) for name in names)

    found = {node for node in graph.nodes if is_match([node.name, *(item.name for item in node.outputs)])}
    if found:
        return found
    # Some exporters keep paths only in the names of weights. Then the part is all that lies between their readers.
    weights = [item for item in graph.variables.values() if producer(item) is None and is_match([item.name])]
    moved = downstream(filter(minor.__contains__, graph.nodes), weights)
    weights += [item for node in moved if node.op.has(parts.REARRANGES) for item in node.outputs]
    if readers := [node for item in weights for node in graph.readers(item)]:
        before = nodes_between((), [item for node in readers for item in node.outputs])
        return set(downstream(before, weights))
    paths = [dotted(node.name or node.outputs[0].name) for node in graph.nodes]
    examples = difflib.get_close_matches(glob, paths[:: len(paths) // 500 + 1], 3, cutoff=0)
    raise GraphError(f"{pattern!r} matches no node; their paths include {', '.join(map(repr, examples)) or 'none'}")
