"""A graph's origin and momenta as JSON. It refers to variables by name, and to nodes by place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Node, Variable, trace_of
from unfreeze.formats import registry
from unfreeze.formats.importing.provenance import ImportedNode, NodeState, if_unedited
from unfreeze.formats.native.values import Decoder, Encoder, fields_of


class _OutdatedError(Exception):
    """The memory is of something that was edited or is not being saved, so its list or dict goes without it."""


def _current(convert: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    converted = []
    for item in items:
        with suppress(_OutdatedError):
            converted.append(convert(item))
    return converted


def _with_present_inputs(imported: ImportedNode) -> ImportedNode:
    """A node that merely reads other variables by now, as with a LoRA adapter, is still the file's."""
    if all(state.operands == state.node.operands for state in imported.nodes):
        return imported
    graph = trace_of(imported.nodes[-1].node.outputs[0])
    if not isinstance(graph, GraphData) or (current := if_unedited(imported, graph)) is None:
        raise _OutdatedError
    return replace(current, nodes=tuple(state._replace(operands=state.node.operands) for state in current.nodes))


def encode_origin(graph: GraphData, encoder: Encoder, names: Mapping[Variable, str], places: Mapping[Node, int]) -> Any:
    def encode(value: Any, whole: bool = False) -> Any:
        def each(items: Iterable[Any]) -> list[Any]:
            return [encode(item, whole) for item in items] if whole else _current(encode, items)

        match value:
            case Variable() if value in names:
                return {"variable": names[value]}
            case Node() if value in places:
                return {"node": places[value]}
            case Variable() | Node():
                raise _OutdatedError
            case NodeState():
                node = value.node
                if node not in places or value != (node, node.op, node.operands, node.attributes):
                    raise _OutdatedError
                return {"unedited": places[node]}
            case ImportedNode():
                fields = fields_of(_with_present_inputs(value))
                return {"onnx_node": {name: encode(item, whole=True) for name, item in fields.items()}}
            case Mapping():
                return {"dict": each(value.items())}
            case list():
                return {"list": each(value)}
            case tuple() if type(value) is tuple:
                return [encode(item, whole) for item in value]
        return encoder.encode(value)

    stored = {graph.origin.format: vars(graph.origin), "momenta": graph.momenta}
    return {name: encode(fields) for name, fields in stored.items() if fields}


def restore_origin(graph: GraphData, encoded: Mapping[str, Any], decoder: Decoder, nodes: Sequence[Node]) -> None:
    def decode(value: Any) -> Any:
        match value:
            case list():
                return tuple(map(decode, value))
            case {"variable": name}:
                return graph.variables[name]
            case {"node": place}:
                return nodes[place]
            case {"unedited": place}:
                node = nodes[place]
                return NodeState(node, node.op, node.operands, node.attributes)
            case {"onnx_node": fields}:
                return ImportedNode(**{name: decode(item) for name, item in fields.items()})
            case {"dict": pairs}:
                return dict(map(decode, pairs))
            case {"list": items}:
                return list(map(decode, items))
        return decoder.decode(value)

    stored = {name: dict(decode(fields)) for name, fields in encoded.items()}
    graph.momenta = stored.pop("momenta", {})
    for name, fields in stored.items():
        if (format := registry.named(name)) is not None and format.origin is not None:
            graph.origin = format.origin(fields)
        graph.metadata = fields.get("metadata", {})  # the first files held it nowhere else
