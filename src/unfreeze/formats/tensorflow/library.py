"""The nodes of a graph or a function as data flow, and the functions that they can call."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from unfreeze._util import limits
from unfreeze.formats.importing.dataflow import Dataflow, FlowNode, Port, Role
from unfreeze.formats.tensorflow.signatures import output_index

ROLES: dict[str, Role] = {
    prefix + op: role
    for op, role in dict[str, Role](
        Identity="identity",
        Switch="switch",
        Merge="merge",
        Enter="enter",
        Exit="exit",
        NextIteration="next_iteration",
        LoopCond="loop_cond",
    ).items()
    for prefix in ("", "Ref")
} | {"_SwitchN": "switch"}


def node_name(reference: str) -> str:
    return reference.removeprefix("^").partition(":")[0]


def by_name(nodes: Iterable[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for node in nodes:
        if not node.name or node.name in named:
            raise ValueError(f"expected each node to have a name of its own, got {node.name!r} for a {node.op} node")
        named[node.name] = node
    return named


def ancestors(nodes: Mapping[str, Any], references: Iterable[str]) -> dict[str, Any]:
    """The nodes that `references` name or depend on, in the order of `nodes`."""
    pending, found = list(map(node_name, references)), set()
    while pending:
        if (name := pending.pop()) not in found and name in nodes:
            found.add(name)
            pending.extend(map(node_name, nodes[name].input))
    return {name: node for name, node in nodes.items() if name in found}


class NodeSet:
    def __init__(self, nodes: Mapping[str, Any], arguments: Sequence[str] = (), name: str = "") -> None:
        self.nodes, self.arguments, self.name = nodes, arguments, name

    def port(self, reference: str) -> Port:
        name, *rest = reference.split(":")
        if len(rest) > 2 or (len(rest) == 2 and not rest[1].isdecimal()):
            raise ValueError(f"expected the name of a tensor, such as 'y:0', got {reference!r}")
        index = int(rest.pop()) if rest and rest[-1].isdecimal() else 0
        if not rest or name not in self.nodes:
            return name, index
        return name, self._output_index(self.nodes[name], rest[0], index)

    def _output_index(self, node: Any, argument: str, index: int) -> int:
        return output_index(node, argument, index)

    def inputs(self, name: str) -> list[Port]:
        return [self.port(reference) for reference in self.nodes[name].input if not reference.startswith("^")]

    def _flow_node(self, node: Any) -> FlowNode:
        role = ROLES.get(node.op, "op")
        controls = [reference[1:] for reference in node.input if reference.startswith("^")]
        frame = node.attr["frame_name"].s.decode(errors="backslashreplace") if role == "enter" else ""
        cases = node.attr["num_outs"].i if node.op == "_SwitchN" else 0
        limits.require_depth(cases - 1)
        return FlowNode(node.name, role, self.inputs(node.name), controls, frame, cases)

    @cached_property
    def flow(self) -> Dataflow:
        arguments = [FlowNode(name, "op", ()) for name in self.arguments]
        return Dataflow([*arguments, *map(self._flow_node, self.nodes.values())])


class Function(NodeSet):
    def __init__(self, definition: Any, library: Mapping[str, Any]) -> None:
        self._library = library
        signature, nodes = definition.signature, by_name(definition.node_def)
        if missing := [item.name for item in signature.output_arg if item.name not in definition.ret]:
            raise ValueError(f"expected the function {signature.name!r} to return {missing}")
        self._returned = [definition.ret[item.name] for item in signature.output_arg]
        self.controls: list[str] = sorted(definition.control_ret.values())
        needed = ancestors(nodes, [*self._returned, *self.controls])
        super().__init__(needed, [item.name for item in signature.input_arg], signature.name)
        for name in map(node_name, [*self._returned, *self.controls]):
            if name not in nodes and name not in self.arguments:
                raise ValueError(f"expected a node named {name!r}, which the function {self.name!r} returns")

    def _output_index(self, node: Any, argument: str, index: int) -> int:
        """A node whose op is a function has that function's outputs."""
        if node.op not in self._library:
            return super()._output_index(node, argument, index)
        names = [item.name for item in self._library[node.op].signature.output_arg]
        if argument not in names:
            raise ValueError(f"expected {node.name!r} to have an output named {argument!r}")
        return names.index(argument) + index

    @cached_property
    def results(self) -> list[Port]:
        return list(map(self.port, self._returned))

    def unchanged(self) -> list[int]:
        """The places where the function gives its argument back."""
        pairs = zip(self.arguments, self.results, strict=False)
        return [place for place, (name, port) in enumerate(pairs) if self.flow.origin(port) == (name, 0)]


class Library:
    def __init__(self, library: Any) -> None:
        self._definitions = {function.signature.name: function for function in library.function}
        self._functions: dict[str, Function] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._definitions

    def __getitem__(self, name: str) -> Function:
        if name not in self:
            raise ValueError(f"expected the file to define the function {name!r}")
        if name not in self._functions:
            self._functions[name] = Function(self._definitions[name], self._definitions)
        return self._functions[name]

    def called_by(self, node: Any) -> Iterator[str]:
        if node.op in self:
            yield node.op
        for name, attribute in node.attr.items():
            if not name.startswith("_"):
                calls = [attribute.func] if attribute.HasField("func") else attribute.list.func
                yield from (call.name for call in calls)

    def require_bounded(self, nodes: Collection[Any]) -> None:
        def parts(function: str | None) -> tuple[int, list[str | None]]:
            own = nodes if function is None else self[function].nodes.values()
            return len(own), [name for node in own for name in self.called_by(node) if name in self]

        limits.require_expansion(None, parts)

    def all_nodes(self, nodes: Iterable[Any]) -> Iterator[Any]:
        """`nodes`, and those of the functions that they call."""
        pending = [nodes]
        seen: set[str] = set()
        while pending:
            for node in pending.pop():
                yield node
                for name in set(self.called_by(node)) - seen:
                    seen.add(name)
                    pending.append(self[name].nodes.values())
