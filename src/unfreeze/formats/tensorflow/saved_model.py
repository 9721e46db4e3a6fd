"""Reads one signature of a SavedModel, with its variables."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from unfreeze import ops
from unfreeze._util import limits
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable
from unfreeze.formats.cutting import Cut
from unfreeze.formats.importing.errors import explaining
from unfreeze.formats.tensorflow import reader, schemas, tensors
from unfreeze.formats.tensorflow.checkpoint import Checkpoint
from unfreeze.formats.tensorflow.cutting import cut_nodes
from unfreeze.formats.tensorflow.library import Library, NodeSet, ancestors, by_name, node_name

_DEFAULT_SIGNATURE = "serving_default"
_DEEPEST_RESTORE = 8


def read(path: Path, signature: str | None = None, cut: Cut | None = None) -> GraphData:
    with explaining(repr(str(path))):
        meta, file = meta_graph(path)
        return _read(meta, chosen_signature(meta.signature_def, signature), file, cut)


def meta_graph(path: Path) -> tuple[Any, Path]:
    """The graph for serving, and the file that holds it."""
    file = next(filter(Path.is_file, (path, path / "saved_model.pb", path / "saved_model.pbtxt")))
    meta_graphs = reader.parse(file, schemas.SavedModel, is_text=file.suffix == ".pbtxt").meta_graphs
    if not meta_graphs:
        raise ValueError("expected a SavedModel with a graph, found none")
    return next((item for item in meta_graphs if list(item.meta_info_def.tags) == ["serve"]), meta_graphs[0]), file


def signature_names(signatures: Mapping[str, Any]) -> list[str]:
    return sorted(name for name in signatures if not name.startswith("__saved_model_"))


def chosen_signature(signatures: Mapping[str, Any], wanted: str | None) -> Any:
    names = signature_names(signatures)
    if not names:
        raise ValueError("expected a SavedModel with a signature; save it again with `signatures=`")
    if wanted is None:
        wanted = names[0] if len(names) == 1 else _DEFAULT_SIGNATURE
    if wanted not in names:
        raise ValueError(f"expected `signature` to be one of {names}, got {wanted!r}")
    return signatures[wanted]


def _tensor_names(side: Mapping[str, Any]) -> dict[str, str]:
    if composite := sorted(key for key in side if not side[key].name):
        raise NotImplementedError(f"sparse and ragged tensors in a signature are not supported, got {composite}")
    return {key: side[key].name for key in sorted(side, key=lambda key: (len(key), key))}


def _read(meta: Any, signature: Any, file: Path, cut: Cut | None) -> GraphData:
    source, every = meta.graph_def, by_name(meta.graph_def.node)
    inputs, outputs = _tensor_names(signature.inputs), _tensor_names(signature.outputs)
    kept: Mapping[str, Any] = _cut_at(every, signature.inputs)
    if cut is not None:
        if cut.outputs and all(name in outputs or node_name(name) in every for name in cut.outputs):
            outputs = {name: outputs.get(name, name) for name in cut.outputs}
        kept = cut_nodes(kept, cut, [*inputs.values(), *outputs.values()])
    nodes = NodeSet(ancestors(kept, [*inputs.values(), *outputs.values()]))
    restoring = NodeSet(ancestors(every, [meta.saver_def.restore_op_name]))
    (library := Library(source.library)).require_bounded(restoring.nodes.values())
    keys = dict(_restored(restoring, library, {}, 0))
    checkpoint = functools.cache(lambda: Checkpoint(file))

    def stored_value(name: str) -> Array:
        if name not in keys:
            raise ValueError("expected a variable that the SavedModel restores from its checkpoint")
        return checkpoint().tensor(keys[name])

    for tensor in (*inputs.values(), *outputs.values()):
        if nodes.port(tensor)[0] not in nodes.nodes:
            raise ValueError(f"expected a tensor named {tensor!r}, which the signature lists")
    # A key of the signature takes its name away from any other tensor that has it.
    renamed = {key: f"{key}/tensor" for key in (*inputs, *outputs) if key in nodes.nodes}
    renamed |= {tensor.removesuffix(":0"): key for key, tensor in outputs.items() if tensor.removesuffix(":0") == key}
    renamed |= {tensor.removesuffix(":0"): key for key, tensor in inputs.items()}
    translation, walk = reader.start(source, nodes, stored_value, renamed)
    graph = translation.graph
    outcome = walk.gather(map(nodes.port, outputs.values()))
    graph.reserved_names = ()
    values = map(outcome.effects.dereference, outcome.values)
    graph.outputs = [_named(graph, value, key) for key, value in zip(outputs, values, strict=True)]
    if cells := translation.model.cells:  # the weights are its variables, so no constant is one
        graph.literals.update(item for item in graph.of_kind("constant") if item not in cells)
    if written := sorted(cell.initial.name for cell in outcome.effects.writes):
        stored = (cell for cell in outcome.effects.writes if cell.initial.kind == "constant")
        graph.states = {cell.initial: graph.adopt(outcome.effects.read(cell)) for cell in stored}
        message = (
            f"the model assigns to {written}, but each run starts from the values in its checkpoint; "
            "to carry them on, feed what graph.states names"
        )
        warnings.warn(message, stacklevel=6)
    return graph


def _named(graph: GraphData, value: Variable, key: str) -> Variable:
    if not isinstance(value, Variable):
        raise ValueError(f"expected the output {key!r} to be a tensor, got a handle")
    if value.name == key:
        return value
    copy: Variable = ops.identity(value)
    return copy.rename(graph.fresh_name(key))


def _cut_at(nodes: Mapping[str, Any], inputs: Mapping[str, Any]) -> dict[str, Any]:
    """TensorFlow 1 lets a signature take any tensor as an input, which then needs none of the nodes before it."""
    cut = dict(nodes)
    for info in inputs.values():
        name = info.name.removesuffix(":0")
        if ":" in name:
            raise NotImplementedError(f"only the first output of a node is supported as an input, got {name!r}")
        if name in cut and not cut[name].op.startswith("Placeholder"):
            cut[name] = schemas.Node(name=name, op="PlaceholderV2")
            cut[name].attr["dtype"].type = info.dtype
            cut[name].attr["shape"].shape.CopyFrom(info.tensor_shape)
    return cut


def _restored(nodes: NodeSet, library: Library, outer: Mapping[str, str], depth: int) -> Iterator[tuple[str, str]]:
    """Each variable that these nodes restore, with its key in the checkpoint. `outer` tells what the arguments are."""
    limits.count_pass()
    for name, node in nodes.nodes.items():
        inputs = [nodes.flow.origin(port) for port in nodes.inputs(name)]
        sources = [outer.get(source, source) for source, _ in inputs]
        if node.op in ("Assign", "AssignVariableOp") and len(inputs) == 2:
            restore, index = nodes.nodes.get(inputs[1][0]), inputs[1][1]
            if restore is not None and restore.op == "RestoreV2" and len(restore.input) > 1:
                if (listed := nodes.nodes.get(nodes.inputs(restore.name)[1][0])) is None:
                    raise ValueError(f"expected {restore.name!r} to take its keys from a constant")
                keys = tensors.array_of(listed.attr["value"].tensor).ravel()
                yield from ((sources[0], key) for key in keys[index : index + 1])
        elif node.op.endswith("PartitionedCall") and depth < _DEEPEST_RESTORE:
            function = library[node.attr["f"].func.name]
            yield from _restored(function, library, dict(zip(function.arguments, sources, strict=False)), depth + 1)
