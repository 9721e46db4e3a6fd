"""Reads a GraphDef into a graph that keeps every name."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from unfreeze._util.errors import OpError
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable, type_of
from unfreeze.formats.cutting import Cut
from unfreeze.formats.files import head_of, read_bytes
from unfreeze.formats.importing.dataflow import Walk
from unfreeze.formats.importing.errors import explaining, require_support
from unfreeze.formats.tensorflow import TEXT_GRAPH, TensorFlowOrigin, schemas, stateful, tensor_arrays, tensors  # noqa: F401  # these register rules
from unfreeze.formats.tensorflow.cutting import cut_nodes
from unfreeze.formats.tensorflow.library import ROLES, Library, NodeSet, by_name, node_name
from unfreeze.formats.tensorflow.source import RULES
from unfreeze.formats.tensorflow.statistics import mark_statistics
from unfreeze.formats.tensorflow.translation import STATEFUL_RULES, Model, Translation

_BOOKKEEPING = {
    *("Save", "SaveV2", "SaveSlices", "Restore", "RestoreV2", "RestoreSlice", "ShardedFilename", "MergeV2Checkpoints"),
    *("ScalarSummary", "HistogramSummary", "ImageSummary", "AudioSummaryV2", "TensorSummaryV2", "MergeSummary"),
}
"""They save, restore and log, and are left out with all that depends on them."""
_LEFT_BY_FREEZING = "unused_control_flow_input"


def read(path: Path, cut: Cut | None = None) -> GraphData:
    with explaining(repr(str(path))):
        return _read(graph_def(path), cut)


def graph_def(path: Path) -> Any:
    return parse(path, schemas.Graph, is_text=bool(re.match(TEXT_GRAPH, head_of(path))))


def parse(path: Path, message: Any, is_text: bool) -> Any:
    try:
        if is_text:
            return text_format.Parse(read_bytes(path).decode(), message(), allow_unknown_field=True)
        return message.FromString(read_bytes(path))
    except (DecodeError, text_format.ParseError, UnicodeDecodeError) as error:
        detail = f" ({str(error)[:200]})" if is_text else ""
        raise ValueError(f"expected a TensorFlow graph, found a damaged or cut-off file{detail}") from error


def supported_ops() -> set[str]:
    return {*RULES, *STATEFUL_RULES, *ROLES}


def _require_support(nodes: Iterable[Any], library: Library) -> None:
    known = supported_ops()
    missing = [node for node in library.all_nodes(nodes) if node.op not in known and node.op not in library]
    require_support([(node.op, node.name) for node in missing])


def start(
    source: Any, nodes: NodeSet, stored_value: Callable[[str], Array | None], renamed: Mapping[str, str] | None = None
) -> tuple[Translation, Walk]:
    """Translates every one of `nodes` that lies outside branches and loops."""
    model = Model(GraphData(), Library(source.library), source.versions.producer, stored_value, dict(renamed or {}))
    _require_support(nodes.nodes.values(), model.library)
    model.library.require_bounded(nodes.nodes.values())
    model.graph.reserved_names = {*nodes.nodes, *model.renamed.values()}
    model.graph.relies_on_ranks = True
    model.graph.origin = TensorFlowOrigin(model.producer)
    translation = Translation(model, nodes)
    walk = nodes.flow.start(translation)
    for name in filter(nodes.flow.is_outermost, nodes.nodes):
        walk.outcome(name)
    mark_statistics(model.graph)
    return translation, walk


def _read(source: Any, cut: Cut | None) -> GraphData:
    if not source.node:
        raise ValueError("expected a TensorFlow graph with nodes, found an empty one or another format")
    every = NodeSet(by_name(source.node))
    used = {node_name(reference) for node in every.nodes.values() for reference in node.input}
    kept = _without_bookkeeping(every.nodes, used)
    if cut is not None:
        kept = cut_nodes(kept, cut, cut.outputs or [name for name in kept if name not in used])
    nodes = NodeSet(kept)
    translation, walk = start(source, nodes, lambda name: _initial_value(every, name))
    graph, flow = translation.graph, nodes.flow
    graph.outputs = []
    for name, node in nodes.nodes.items():
        if name in used or flow.frames[name]:
            continue
        if flow.is_outermost(name) and ROLES.get(node.op) != "switch":
            if not node.op.startswith("Assign") and not (
                node.op.endswith("Exit") and _has_used_exit(nodes, name, used)
            ):
                graph.outputs += [value for value in walk.outcome(name).values if _is_result(value)]
        elif not name.endswith(("/switch_t", "/switch_f")):  # `tf.cond` leaves these behind
            _name_conditional(translation, walk, name)
    graph.reserved_names = ()
    return graph


def _is_result(value: object) -> bool:
    return isinstance(value, Variable) and value.kind == "result" and not type_of(value).containers


def _has_used_exit(nodes: NodeSet, exit: str, used: set[str]) -> bool:
    return not used.isdisjoint(nodes.flow.loops[nodes.flow.loop_left_by(exit)].exits)


def _name_conditional(translation: Translation, walk: Walk, name: str) -> None:
    """A tensor that no Merge takes out of its branch can still be asked for, in the runs that take the branch."""
    for index in range(translation.nodes.flow.nodes[name].sides):
        with suppress(OpError, ValueError), translation.graph.undoing_on_error():
            if isinstance(value := walk.if_live((name, index)), Variable):
                translation.name_tensor(value, f"{name}:{index}" if index else name)


def _without_bookkeeping(nodes: Mapping[str, Any], used: set[str]) -> Mapping[str, Any]:
    pending = [name for name, node in nodes.items() if node.op in _BOOKKEEPING]
    pending += [name for name in nodes if name.startswith(_LEFT_BY_FREEZING) and name not in used]
    readers, dropped = defaultdict(list), set()
    for name, node in nodes.items() if pending else ():
        for reference in node.input:
            readers[node_name(reference)].append(name)
    while pending:
        if (name := pending.pop()) not in dropped:
            dropped.add(name)
            pending.extend(readers[name])
    return {name: node for name, node in nodes.items() if name not in dropped}


def _initial_value(nodes: NodeSet, variable: str) -> Array | None:
    """What the variable's initializer assigns, if that is a constant. Random weights are not in the file."""

    def constant(name: str) -> Array | None:
        node = nodes.nodes[nodes.flow.origin((name, 0))[0]]
        if node.op == "Fill" and len(node.input) == 2:
            shape, value = (constant(source) for source, _ in nodes.inputs(node.name))
            if shape is None or value is None:
                return None
            if shape.ndim != 1 or shape.dtype.kind != "i" or value.ndim or (shape < 0).any():
                raise ValueError(f"expected {node.name!r} to have a vector of sizes and one value")
            return tensors.filled(tuple(shape.tolist()), value)
        return tensors.array_of(node.attr["value"].tensor) if node.op == "Const" else None

    initializer = nodes.nodes.get(f"{variable}/Assign")
    if initializer is None or initializer.op not in ("Assign", "AssignVariableOp"):
        return None
    (target, _), (value, _) = nodes.inputs(initializer.name)
    return constant(value) if target == variable else None
