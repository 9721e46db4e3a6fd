"""What the reader leaves in `graph.origin["onnx"]`, so that the writer can give back what nobody edited."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from unfreeze.core.dtypes import Array
from unfreeze.core.op import Op
from unfreeze.core.variable import Attributes, Node, Operands, Variable


class NodeState(NamedTuple):
    """One of our nodes as it was on import."""

    node: Node
    op: Op
    operands: Operands
    attributes: Attributes


@dataclass(frozen=True, eq=False)
class ImportedNode:
    """A top-level ONNX node other than a Constant, and what it became."""

    proto: bytes
    """The NodeProto. The weights of its sub-graphs have moved to the root graph, and are among `captured`."""
    inputs: tuple[Variable | None, ...]
    captured: dict[str, Variable]
    """The outer values that its sub-graphs read, under the names that they use."""
    outputs: tuple[Variable | None, ...]
    """Each is the result of one of `nodes`."""
    nodes: tuple[NodeState, ...]
    literals: dict[Variable, Array]
    """The constants that the translation made, and their arrays. Assigning to one replaces its array."""


class Origin(TypedDict):
    opset: int
    """Of the standard domain."""
    opsets: dict[str, int]
    ir_version: int
    name: str
    metadata: dict[str, str]
    shell: bytes
    """The ModelProto without nodes and initializers: doc strings, functions, and the types and metadata of values.

    Its graph's inputs include the initializers that the file listed there."""
    nodes: list[ImportedNode]
    constant_nodes: dict[Variable, str]
    """The stored tensors that were Constant nodes, and the names of those nodes."""
