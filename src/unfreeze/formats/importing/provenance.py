"""What a file's node became, and whether it was edited since. A writer gives back the others as they were."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.op import Op
from unfreeze.core.variable import (
    Attributes,
    Node,
    Operands,
    Variable,
    array_of,
    flatten,
    is_stored,
    map_operands,
    producer,
    trace_of,
    type_of,
)
from unfreeze.ops.quantized.masters import as_in_file


class NodeState(NamedTuple):
    """One of our nodes as it was on import."""

    node: Node
    op: Op
    operands: Operands
    attributes: Attributes


@dataclass(frozen=True, eq=False)
class ImportedNode:
    """A node of a file, and what it became."""

    proto: bytes
    """The node, in whatever form its format's writer reads."""
    inputs: tuple[Variable | None, ...]
    captured: dict[str, Variable]
    """The outer values that its sub-graphs read, under the names that they use."""
    outputs: tuple[Variable | None, ...]
    """Each is the result of one of `nodes`."""
    nodes: tuple[NodeState, ...]
    literals: dict[Variable, Array]
    """The constants that the translation made, and their arrays. Assigning to one replaces its array."""


def sources_of(imported: ImportedNode) -> list[Variable]:
    return [item for item in (*imported.inputs, *imported.captured.values()) if item is not None]


def if_unedited(imported: ImportedNode, graph: GraphData) -> ImportedNode | None:
    """The node with the inputs that it has now, or None if it no longer computes from them what it did."""
    sources = set(sources_of(imported))
    now: dict[Variable, Variable] = {}
    for node, op, operands, attributes in imported.nodes:
        if node.op is not op or node.attributes is not attributes or _layout(node.operands) != _layout(operands):
            return None
        for old, new in zip(map(as_in_file, flatten(operands)), map(as_in_file, node.inputs), strict=True):
            if now.setdefault(old, new) is not new:
                return None
            if old is not new and not (old in sources and _may_stand_in(imported, old, new)):
                return None
    if any(array_of(item) is not array for item, array in imported.literals.items()):
        return None
    current = replace(
        imported,
        inputs=tuple(None if item is None else now.get(item, item) for item in imported.inputs),
        captured={name: now.get(item, item) for name, item in imported.captured.items()},
    )
    # A constant that became an attribute has no readers, and so may have been pruned.
    return current if all(trace_of(item) is graph or is_stored(item) for item in sources_of(current)) else None


def _layout(operands: Operands) -> Operands:
    return map_operands(lambda _: True, operands)


def _may_stand_in(imported: ImportedNode, old: Variable, new: Variable) -> bool:
    """The translation may have relied on all of the type, and one output must not come to depend on another."""
    source = producer(new)
    is_earlier = len(imported.outputs) == 1 or source is None or source.serial < imported.nodes[0].node.serial
    return is_earlier and type_of(old) == type_of(new)
