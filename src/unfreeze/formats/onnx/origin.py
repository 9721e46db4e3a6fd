"""What the reader keeps of an ONNX file, so that the writer can give back what nobody edited."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Self

from unfreeze.core.origin import Origin
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.provenance import ImportedNode


@dataclass(frozen=True, eq=False)
class OnnxOrigin(Origin):
    format = "onnx"
    is_export = True

    opset: int = 0
    """Of the standard domain."""
    opsets: dict[str, int] = field(default_factory=dict)
    ir_version: int = 0
    name: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    shell: bytes = b""
    """The ModelProto without nodes and initializers: doc strings, functions, and the types and metadata of values.

    Its graph's inputs include the initializers that the file listed there."""
    nodes: list[ImportedNode] = field(default_factory=list)
    """Those at the top level, other than Constants. The weights of their sub-graphs have moved to the root graph."""
    constant_nodes: dict[Variable, str] = field(default_factory=dict)
    """The stored tensors that were Constant nodes, and the names of those nodes."""

    def for_copy(self) -> Self:
        return replace(self, nodes=[], constant_nodes={})

    def within(self, kept: Container[Variable]) -> Self:
        nodes = [node for node in self.nodes if any(item is not None and item in kept for item in node.outputs)]
        return replace(self, nodes=nodes)

    def inner_steps(self) -> set[Variable] | None:
        if not self.nodes:
            return None
        results = {item for imported in self.nodes for state in imported.nodes for item in state.node.outputs}
        return results.difference(*(imported.outputs for imported in self.nodes))
