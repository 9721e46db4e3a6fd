"""Moves the weights of sub-graphs to the main graph, where they have names and can be trained."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import onnx

from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.types import MAX_CONTENTS
from unfreeze.formats.onnx import protos, tensors


class Hoisted(NamedTuple):
    name: str
    array: Array
    node_name: str | None
    """Of the Constant node that it was, or None for an initializer."""


def hoist(root: onnx.GraphProto, files: tensors.DataFiles) -> Iterator[Hoisted]:
    """Takes the tensors out of `root`'s sub-graphs, which then read them from outside.

    Each keeps its name unless another graph has that name too.
    """
    graphs = [graph for node in protos.all_nodes(root.node) for graph in protos.subgraphs(node)]
    uses = Counter(name for graph in (root, *graphs) for name in protos.defined_names(graph)) if graphs else Counter()
    for graph in graphs:
        renames = {}
        for item in _take_tensors(graph, files):
            numbered = (f"{item.name}_{number}" for number in itertools.count(1))
            name = item.name if uses[item.name] == 1 else next(name for name in numbered if name not in uses)
            uses[name], renames[item.name] = 1, name
            yield item._replace(name=name)
        for node in graph.node if renames else ():
            protos.rename_reads(node, renames)
        for output in graph.output:  # a sub-graph must compute its outputs itself
            if output.name in renames:
                source, output.name = renames[output.name], f"{renames[output.name]}/output"
                graph.node.append(onnx.helper.make_node("Identity", [source], [output.name]))


def _take_tensors(graph: onnx.GraphProto, files: tensors.DataFiles) -> list[Hoisted]:
    formal = {item.name for item in graph.input}
    taken = [Hoisted(name, files.array(item), None) for name, item in tensors.initializers(graph) if name not in formal]
    for place in reversed(range(len(graph.initializer))):
        if graph.initializer[place].name not in formal:
            del graph.initializer[place]
    graph.ClearField("sparse_initializer")
    places = [place for place, node in enumerate(graph.node) if _is_large_constant(node)]
    for node in (graph.node[place] for place in places):
        taken.append(Hoisted(node.output[0], files.array(node.attribute[0].t), node.name))
    for place in reversed(places):
        del graph.node[place]
    return taken


def _is_large_constant(node: onnx.NodeProto) -> bool:
    if not protos.is_constant(node) or len(node.output) != 1 or [item.name for item in node.attribute] != ["value"]:
        return False
    tensor = node.attribute[0].t
    largest = 1 if dtypes.is_float(tensors.dtype_of(tensor.data_type)) else MAX_CONTENTS
    return math.prod(tensor.dims) > largest or tensor.data_location == onnx.TensorProto.EXTERNAL
