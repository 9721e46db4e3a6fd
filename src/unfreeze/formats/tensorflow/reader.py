"""Reads a GraphDef into a graph that keeps every name."""

from __future__ import annotations

import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format

from unfreeze import ops
from unfreeze.core import sizes
from unfreeze.core.errors import UnsupportedOpError
from unfreeze.core.graph import GraphData
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable
from unfreeze.formats.tensorflow import rules, schemas  # noqa: F401
from unfreeze.formats.tensorflow.source import RULES, Source


def read(path: Path) -> GraphData:
    return _read(schemas.Graph.FromString(path.read_bytes()))


def read_text(path: Path) -> GraphData:
    return _read(text_format.Parse(path.read_text(), schemas.Graph(), allow_unknown_field=True))


def _read(source: Any) -> GraphData:
    graph, nodes = GraphData(), {node.name: node for node in source.node}
    missing = Counter(node.op for node in source.node if node.op not in (*RULES, "Const", "Placeholder"))
    if missing:
        raise UnsupportedOpError(f"expected supported ops only, but these are not: {sorted(missing)}", tuple(missing))
    graph.reserved_names = set(nodes)
    values: dict[str, list[Variable]] = {}
    pending = list(reversed(nodes))
    while pending:
        node = nodes[pending[-1]]
        ports = [(*item.split(":"), "0")[:2] for item in node.input if not item.startswith("^")]
        if waiting := [name for name, _ in ports if name not in values]:
            pending.extend(waiting)
        elif pending.pop() not in values:
            with graph.naming_nodes(node.name):
                values[node.name] = _add(graph, node, [values[name][int(index)] for name, index in ports])
    graph.reserved_names, graph.relies_on_ranks = (), True
    return graph


def _add(graph: GraphData, node: Any, inputs: list[Variable]) -> list[Variable]:
    source = Source(node, graph.literal, lambda: graph.random_seed(zlib.crc32(node.name.encode())))
    if node.op == "Const":
        return [graph.add_stored(node.name, "constant", source.require("value"))]
    if node.op == "Placeholder":
        shape = source.get("shape")
        shape = shape and tuple(sizes.symbol() if size is None else size for size in shape)
        return [graph.add_placeholder(node.name, TensorType(source.dtype("dtype"), shape))]
    results = RULES[node.op](source, *inputs)
    if unread := source.unread():
        raise UnsupportedOpError(f"{node.op} node {node.name!r}: the attributes {unread} are not supported")
    return [
        ops.identity(item if isinstance(item, Variable) else graph.literal(np.asarray(item))).rename(
            f"{node.name}:{index}" if index else node.name
        )
        for index, item in enumerate(results if isinstance(results, tuple | list) else [results])
    ]
