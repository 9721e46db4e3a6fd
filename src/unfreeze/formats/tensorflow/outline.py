"""What a GraphDef, or one signature of a SavedModel, declares."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from unfreeze.core.types import TensorType
from unfreeze.formats.format import Outline
from unfreeze.formats.tensorflow import saved_model, tensors
from unfreeze.formats.tensorflow.library import Library, ancestors, by_name, node_name
from unfreeze.formats.tensorflow.reader import graph_def

_VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
_NO_RESULT = ("Const", "NoOp", "Assert", "Placeholder", "Save", "Restore", "Assign", "Var")


def _type(dtype: int, shape: Any) -> TensorType | None:
    with suppress(ValueError, NotImplementedError):
        return tensors.type_of(tensors.dtype_of(dtype), None if shape is None else tensors.shape_of(shape))
    return None


def _declared(node: Any) -> TensorType | None:
    if node.op == "Const":
        return _type(node.attr["value"].tensor.dtype, node.attr["value"].tensor.tensor_shape)
    return _type(node.attr["dtype"].type, node.attr["shape"].shape if "shape" in node.attr else None)


def _of_nodes(format: str, source: Any, nodes: Iterable[Any]) -> Outline:
    every = list(Library(source.library).all_nodes(nodes))
    held = {node.name: _declared(node) for node in every if node.op in ("Const", *_VARIABLES)}
    return Outline(
        format,
        {"producer": f"graph version {source.versions.producer}" if source.versions.producer else ""},
        stored={name: type for name, type in held.items() if type is not None and type.static_shape is not None},
        ops=Counter(node.op for node in every),
    )


def of_graph_def(path: Path) -> Outline:
    source = graph_def(path)
    result = _of_nodes("TensorFlow GraphDef", source, source.node)
    used = {node_name(reference) for node in source.node for reference in node.input}
    result.inputs = {node.name: _declared(node) for node in source.node if node.op.startswith("Placeholder")}
    result.outputs = {n.name: None for n in source.node if n.name not in used and not n.op.startswith(_NO_RESULT)}
    return result


def of_saved_model(path: Path, signature: str | None = None) -> Outline:
    meta, _ = saved_model.meta_graph(path)
    chosen = saved_model.chosen_signature(meta.signature_def, signature)
    nodes = ancestors(by_name(meta.graph_def.node), [info.name for info in chosen.outputs.values()])
    result = _of_nodes("TensorFlow SavedModel", meta.graph_def, nodes.values())
    result.details["signatures"] = ", ".join(saved_model.signature_names(meta.signature_def))
    result.inputs, result.outputs = (
        {key: _type(side[key].dtype, side[key].tensor_shape) for key in sorted(side)}
        for side in (chosen.inputs, chosen.outputs)
    )
    return result
