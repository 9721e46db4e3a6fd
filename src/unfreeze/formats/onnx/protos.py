"""Questions about ONNX's messages that need no translation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import onnx


def domain_of(item: onnx.NodeProto | onnx.FunctionProto | onnx.OperatorSetIdProto) -> str:
    return "" if item.domain == "ai.onnx" else str(item.domain)


def opsets_of(entries: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in sorted(entries, key=lambda entry: entry.version)}


def metadata_of(model: onnx.ModelProto) -> dict[str, str]:
    """Without the entries that are not UTF-8, which protobuf gives as bytes."""
    pairs = [(entry.key, entry.value) for entry in model.metadata_props]
    return {key: value for key, value in pairs if isinstance(key, str) and isinstance(value, str)}


def is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and not domain_of(node)


def makes_maps(node: onnx.NodeProto) -> bool:
    return qualified(node) == "ai.onnx.ml.ZipMap"


def fit_labels(zip_map: onnx.NodeProto, count: int) -> None:
    """A new head has another number of classes, which go by their indices."""
    for labels in zip_map.attribute:
        if labels.strings and len(labels.strings) != count:
            labels.strings[:] = [b"%d" % index for index in range(count)]
        elif labels.ints and len(labels.ints) != count:
            labels.ints[:] = range(count)


def qualified(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node) else str(node.op_type)


def name_of(node: onnx.NodeProto) -> str:
    return node.name or next(iter(node.output), "")


def label(node: onnx.NodeProto) -> str:
    return f"{qualified(node)} node {name_of(node)!r}"


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def reachable(
    nodes: Iterable[onnx.NodeProto], function_of: Callable[[onnx.NodeProto], onnx.FunctionProto | None]
) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of the sub-graphs and local functions that they use."""
    pending, called = [nodes], set()
    while pending:
        for node in all_nodes(pending.pop()):
            yield node
            if (function := function_of(node)) is not None and id(function) not in called:
                called.add(id(function))
                pending.append(function.node)


def local_functions(model: onnx.ModelProto) -> dict[tuple[str, str, str], onnx.FunctionProto]:
    return {(domain_of(item), item.name, item.overload): item for item in model.functions}


def defined_names(graph: onnx.GraphProto) -> set[str]:
    return {
        *(item.name for item in graph.input),
        *(item.name for item in graph.initializer),
        *(item.values.name for item in graph.sparse_initializer),
        *(name for node in graph.node for name in node.output),
    }


def captured_names(node: onnx.NodeProto) -> list[str]:
    """The outer values that the sub-graphs of `node` read."""
    found: dict[str, None] = {}
    for graph in subgraphs(node):
        own = defined_names(graph)
        read = [name for inner in graph.node for name in (*inner.input, *captured_names(inner))]
        found.update(
            {name: None for name in (*read, *(item.name for item in graph.output)) if name and name not in own}
        )
    return list(found)


def rename_reads(node: onnx.NodeProto, renames: Mapping[str, str]) -> None:
    """Makes `node` and its sub-graphs read outer values under other names."""
    node.input[:] = [renames.get(name, name) for name in node.input]
    for graph in subgraphs(node):
        own = defined_names(graph)
        visible = {old: new for old, new in renames.items() if old not in own}
        for inner in graph.node:
            rename_reads(inner, visible)
        for output in graph.output:
            output.name = visible.get(output.name, output.name)


def in_running_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The standard demands this order, but edited files often lack it, and runtimes accept them."""
    nodes = list(nodes)
    producers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    ordered: list[onnx.NodeProto] = []
    seen: set[int] = set()
    pending = [(number, False) for number in reversed(range(len(nodes)))]
    while pending:
        number, is_ready = pending.pop()
        node = nodes[number]
        if is_ready:
            ordered.append(node)
        elif number not in seen:
            seen.add(number)
            pending.append((number, True))
            pending.extend(
                (producers[name], False) for name in (*node.input, *captured_names(node)) if name in producers
            )
    return ordered
