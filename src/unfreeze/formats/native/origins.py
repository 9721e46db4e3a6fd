"""What importers remember of a graph's first file, as JSON. It refers to variables by name, and to nodes by place."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Node, Variable, trace_of
from unfreeze.formats.native.values import Decoder, Encoder, fields_of
from unfreeze.formats.onnx.provenance import ImportedNode, NodeState, if_unedited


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


def encode_origin(
    origin: Mapping[str, Any], encoder: Encoder, names: Mapping[Variable, str], places: Mapping[Node, int]
) -> Any:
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

    return {name: encode(memory) for name, memory in origin.items()}


def decode_origin(
    origin: Mapping[str, Any], decoder: Decoder, variables: Mapping[str, Variable], nodes: Sequence[Node]
) -> dict[str, Any]:
    def decode(value: Any) -> Any:
        match value:
            case list():
                return tuple(map(decode, value))
            case {"variable": name}:
                return variables[name]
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

    return {name: decode(memory) for name, memory in origin.items()}
