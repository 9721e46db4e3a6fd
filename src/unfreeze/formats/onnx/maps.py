"""Outputs that are a list of maps from labels to scores, as scikit-learn's files have. In a graph they are matrices."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx

from unfreeze import ops
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable, producer
from unfreeze.formats.importing.provenance import ImportedNode, NodeState
from unfreeze.formats.onnx import protos
from unfreeze.formats.onnx.origin import OnnxOrigin


def zipped(graph: GraphData, output: Variable) -> tuple[Variable, list[str | int]] | None:
    """If the file gives `output` as maps: the scores that they are made from, and their keys."""
    for imported in graph.origin.nodes if isinstance(graph.origin, OnnxOrigin) else ():
        if output in imported.outputs and protos.makes_maps(node := onnx.NodeProto.FromString(imported.proto)):
            keys: list[Any] = [key for item in node.attribute for key in (*item.ints, *map(bytes.decode, item.strings))]
            return imported.nodes[0].node.inputs[0], keys
    return None


def zip_map(graph: GraphData, scores: Variable, keys: Sequence[str | int], name: str) -> Variable:
    """A variable that is saved as maps, in place of the file's output `name`, which was such too."""
    origin, output = graph.origin, ops.identity(scores).rename(name)
    node, are_numbers = producer(output), isinstance(keys[0], int)
    assert isinstance(origin, OnnxOrigin)
    assert node is not None
    proto = onnx.helper.make_node("ZipMap", [scores.name], [name], domain="ai.onnx.ml")
    proto.attribute.append(
        onnx.helper.make_attribute("classlabels_int64s" if are_numbers else "classlabels_strings", keys)
    )
    shell = onnx.ModelProto.FromString(origin.shell)
    for info in shell.graph.output:
        if info.name == name:
            key_type = onnx.TensorProto.INT64 if are_numbers else onnx.TensorProto.STRING
            info.type.sequence_type.elem_type.map_type.key_type = key_type
    state = NodeState(node, node.op, node.operands, node.attributes)
    imported = ImportedNode(proto.SerializeToString(), (scores,), {}, (output,), (state,), {})
    graph.origin = replace(origin, shell=shell.SerializeToString(), nodes=[*origin.nodes, imported])
    result: Variable = output
    return result
