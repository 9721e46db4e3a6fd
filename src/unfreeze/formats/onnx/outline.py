"""What an ONNX file declares."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from pathlib import Path

import onnx

from unfreeze.core import sizes
from unfreeze.core.graph import GraphData
from unfreeze.core.types import TensorType
from unfreeze.formats.format import Outline
from unfreeze.formats.onnx import parsing, protos, tensors
from unfreeze.formats.onnx.translation import Scope


def _declared(info: onnx.ValueInfoProto) -> TensorType | None:
    with suppress(ValueError):
        return tensors.type_of(info.type)
    return None


def outline(path: Path) -> Outline:
    model = parsing.structure(path)
    nodes = list(Scope.of(model, GraphData(), None).reachable(model.graph.node))
    graphs = [model.graph, *(graph for node in nodes for graph in protos.subgraphs(node))]
    held = {name: tensor for graph in graphs for name, tensor in tensors.initializers(graph)}
    for node in filter(protos.is_constant, nodes):
        held |= {name: item.t for name in node.output for item in node.attribute if item.HasField("t")}
    stored = {}
    for name, tensor in held.items():
        values = tensor.values if isinstance(tensor, onnx.SparseTensorProto) else tensor
        with suppress(ValueError):
            shape: tuple[sizes.Size, ...] = tuple(tensor.dims)
            stored[name] = TensorType(tensors.dtype_of(values.data_type), shape)
    opsets = protos.opsets_of(model.opset_import)
    return Outline(
        "ONNX",
        {
            "opset": ", ".join(f"{domain} {opsets[domain]}".strip() for domain in sorted(opsets)),
            "producer": f"{model.producer_name} {model.producer_version}".strip(),
        },
        {info.name: _declared(info) for info in model.graph.input if info.name not in held},
        {info.name: _declared(info) for info in model.graph.output},
        stored,
        Counter(map(protos.qualified, nodes)),
    )
