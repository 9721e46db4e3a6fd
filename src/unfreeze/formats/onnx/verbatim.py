"""Gives back the nodes of an imported file that nobody edited, as they were."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import onnx

from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Operands, Variable, flatten, map_operands
from unfreeze.formats.onnx import functions, protos
from unfreeze.formats.onnx.export.target import Target, rename_values
from unfreeze.formats.onnx.provenance import ImportedNode
from unfreeze.formats.onnx.storage import tensors_in


def sources_of(imported: ImportedNode) -> list[Variable]:
    return [item for item in (*imported.inputs, *imported.captured.values()) if item is not None]


def if_unedited(imported: ImportedNode, graph: GraphData) -> ImportedNode | None:
    """The node with the inputs that it has now, or None if it no longer computes from them what it did."""
    sources = set(sources_of(imported))
    now: dict[Variable, Variable] = {}
    for node, op, operands, attributes in imported.nodes:
        if node.op is not op or node.attributes is not attributes or _layout(node.operands) != _layout(operands):
            return None
        for old, new in zip(flatten(operands), node.inputs, strict=True):
            if now.setdefault(old, new) is not new:
                return None
            if old is not new and not (old in sources and _may_stand_in(imported, old, new)):
                return None
    if any(item._array is not array for item, array in imported.literals.items()):
        return None
    current = replace(
        imported,
        inputs=tuple(None if item is None else now.get(item, item) for item in imported.inputs),
        captured={name: now.get(item, item) for name, item in imported.captured.items()},
    )
    # A constant that became an attribute has no readers, and so may have been pruned.
    return current if all(item._trace is graph or item._array is not None for item in sources_of(current)) else None


def _layout(operands: Operands) -> Operands:
    return map_operands(lambda _: True, operands)


def _may_stand_in(imported: ImportedNode, old: Variable, new: Variable) -> bool:
    """The translation may have relied on all of the type, and one output must not come to depend on another."""
    is_earlier = len(imported.outputs) == 1 or new._node is None or new._node.serial < imported.nodes[0].node.serial
    return is_earlier and old._type == new._type


class Dialect:
    """The opsets and local functions that give a model's nodes their meaning."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._opsets = protos.opsets_of(model.opset_import)
        self._functions = {(protos.domain_of(item), item.name, item.overload): item for item in model.functions}

    def _reached(self, node: onnx.NodeProto) -> Iterator[tuple[onnx.NodeProto, onnx.FunctionProto | None]]:
        pending: list[Iterable[onnx.NodeProto]] = [[node]]
        seen = set()
        while pending:
            for inner in protos.all_nodes(pending.pop()):
                function = self._functions.get(key := (protos.domain_of(inner), inner.op_type, inner.overload))
                if function is not None and key not in seen:
                    seen.add(key)
                    pending.append(function.node)
                yield inner, function

    def fits(self, node: onnx.NodeProto, opset: int) -> bool:
        """Whether the node means the same in a model of this opset, and needs no other file."""
        own = self._opsets.get("", opset)
        for inner, function in self._reached(node):
            if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors_in([inner])):
                return False
            if own != opset and function is None and not protos.domain_of(inner):
                before, after = (functions.schema_of("", inner.op_type, version) for version in (own, opset))
                if (before and before.since_version) != (after and after.since_version):
                    return False
        return True

    def write(self, target: Target, node: onnx.NodeProto, names: Mapping[str, str], keeps_shapes: bool) -> None:
        """Takes `node` over. `names` has the present name of each value that it reads or makes."""
        for inner, function in self._reached(node):
            if (domain := protos.domain_of(inner)) in self._opsets:
                target.domains[domain] = self._opsets[domain]
            if function is not None:
                target.functions[domain, inner.op_type, inner.overload] = function
                target.domains = protos.opsets_of(function.opset_import) | self._opsets | target.domains
        _rename(target, node, names, keeps_shapes)
        if node.name:
            node.name = target.fresh_name(node.name, target.node_names)
        target.nodes.append(node)


def _rename(target: Target, node: onnx.NodeProto, names: Mapping[str, str], keeps_shapes: bool) -> None:
    rename_values(node, names)
    for graph in protos.subgraphs(node):
        own = sorted(protos.defined_names(graph) - {""})
        inner = {**names, **{name: target.fresh_name(name) if name in target.taken else name for name in own}}
        target.inner_names.update(own)
        infos: Sequence[onnx.ValueInfoProto] = (*graph.input, *graph.output, *graph.value_info)
        named: list[Any] = [*infos, *graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
        for item in named:
            item.name = inner.get(item.name, item.name)
        for info in () if keeps_shapes else infos:
            if info.type.tensor_type.shape.dim:
                info.type.tensor_type.ClearField("shape")
        for child in graph.node:
            _rename(target, child, inner, keeps_shapes)
