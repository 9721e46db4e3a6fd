"""Cuts a graph's nodes down to the part that is wanted. Names inside functions are left to the cut that follows."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from unfreeze.core.types import TensorType
from unfreeze.formats.cutting import Cut
from unfreeze.formats.tensorflow import schemas, signatures, tensors
from unfreeze.formats.tensorflow.library import ancestors, node_name


def cut_nodes(nodes: Mapping[str, Any], cut: Cut, outputs: Iterable[str]) -> Mapping[str, Any]:
    """`outputs` are the tensors to keep, and each cut input that is the first result of a node is a placeholder."""
    result, wanted = dict(nodes), [*outputs, *cut.inputs]
    for name in cut.inputs:
        if (node := nodes.get(name.removesuffix(":0"))) is not None:
            result[node.name] = _placeholder(node.name, cut.type_of(name, _declared(node)))
    return ancestors(result, wanted) if all(node_name(name) in nodes for name in wanted) else result


def _declared(node: Any) -> TensorType | None:
    if (dtype := signatures.first_dtype(node)) is None:
        return None
    shapes = node.attr["_output_shapes"].list.shape if "_output_shapes" in node.attr else ()
    return tensors.type_of(dtype, tensors.shape_of(shapes[0]) if shapes else None)


def _placeholder(name: str, type: TensorType) -> Any:
    node = schemas.Node(name=name, op="PlaceholderV2")
    node.attr["dtype"].type = tensors.number_of(type.dtype)
    node.attr["shape"].shape.unknown_rank = type.sizes is None
    for size in type.sizes or ():
        node.attr["shape"].shape.dim.add(size=size if isinstance(size, int) else -1)
    return node
