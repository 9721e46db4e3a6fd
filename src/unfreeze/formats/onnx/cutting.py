"""Cuts a parsed model down to the part that is wanted."""

from __future__ import annotations

from contextlib import suppress

import onnx

from unfreeze.formats.cutting import Cut
from unfreeze.formats.onnx import protos, tensors


def cut_graph(graph: onnx.GraphProto, cut: Cut) -> set[str]:
    """Gives the names that are still needed. The initializers stay, as their bytes are known by their places."""
    makers = {name: node for node in graph.node for name in node.output if name}
    if not protos.defined_names(graph) >= {*cut.inputs, *cut.outputs}:
        return protos.defined_names(graph)

    stored = {name for name, _ in tensors.initializers(graph)}

    def reads(name: str) -> list[str]:
        return [*makers[name].input, *protos.captured_names(makers[name])] if name in makers else []

    needed = cut.needed(cut.outputs or [info.name for info in graph.output], reads)
    infos = {info.name: info.SerializeToString() for info in (*graph.value_info, *graph.input, *graph.output)}

    def info_of(name: str) -> onnx.ValueInfoProto:
        return onnx.ValueInfoProto.FromString(infos[name]) if name in infos else onnx.ValueInfoProto(name=name)

    for place, node in reversed(list(enumerate(graph.node))):
        if not any(name in needed and name not in cut.inputs for name in filter(None, node.output)):
            del graph.node[place]
        else:  # another of its outputs is still needed
            node.output[:] = [f"{name}/replaced" if name in cut.inputs else name for name in node.output]
    for place, info in reversed(list(enumerate(graph.input))):
        if info.name in cut.inputs or (info.name not in needed and (cut.outputs or info.name in stored)):
            del graph.input[place]
    for name in cut.inputs:
        info, declared = info_of(name), None
        with suppress(ValueError):
            declared = tensors.type_of(info.type)
        if declared is None or cut.inputs[name] not in (None, declared.without_shape()):
            info.type.CopyFrom(tensors.type_proto(cut.type_of(name, declared)))
        graph.input.append(info)
    if cut.outputs:
        graph.ClearField("output")
        graph.output.extend(map(info_of, cut.outputs))
    return needed - cut.inputs.keys()
