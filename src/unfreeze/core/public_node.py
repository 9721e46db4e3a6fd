"""A node as users see it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from unfreeze._util.errors import GraphError, OpError
from unfreeze.core import dtypes, editing, variable
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.variable import Variable, graph_of, map_operands


@dataclass(frozen=True, repr=False)
class Node:
    """One application of an op in a graph. Get one from `graph.nodes`, `variable.node` or `variable.readers`."""

    _node: variable.Node

    @property
    def op(self) -> str:
        """The name of the op, as in `unfreeze.ops`."""
        return self._node.op.name

    @property
    def name(self) -> str:
        """The name from the file or the scope, which several nodes may share; or else that of the first output."""
        return self._node.name or self._node.outputs[0].name

    @property
    def inputs(self) -> tuple[Variable, ...]:
        """The tensor arguments in order, with lists spread out and without those that were left out."""
        return tuple(self._node.inputs)

    @property
    def outputs(self) -> tuple[Variable, ...]:
        return self._node.outputs

    @property
    def attributes(self) -> Mapping[str, Any]:
        """The other arguments, read-only. See `set_attributes`."""
        return MappingProxyType(dict(self._node.attributes))

    @property
    def _graph(self) -> GraphData:
        return graph_of(self._node.outputs[0])

    def set_attributes(self, **attributes: Any) -> None:
        """Changes attributes, and infers types downstream again. If they clash, nothing changes."""
        node = self._node
        if unknown := sorted(attributes.keys() - node.attributes.keys()):
            raise GraphError(f"{node} has no attribute {unknown[0]!r}; it has {', '.join(node.attributes) or 'none'}")
        operands = {role.name: entry for role, entry in zip(node.op.schema.roles, node.operands, strict=True)}
        try:
            _, checked = node.op.schema.bind((), {**operands, **node.attributes, **attributes})
        except OpError as error:
            raise GraphError(f"{node}: {error}") from None
        editing.rewire(self._graph, {node: Call(node.op, node.operands, checked)})

    def set_input(self, position: int, value: Any) -> None:
        """Reads `value` (a variable, its name or an array) in place of `inputs[position]`."""
        node, graph = self._node, self._graph
        inputs = list(node.inputs)
        if not isinstance(position, int) or not -len(inputs) <= position < len(inputs):
            raise GraphError(f"expected the position of one of the {len(inputs)} inputs of {node}, got {position!r}")
        if isinstance(value, Variable | str):
            inputs[position] = graph.find(value)
        else:
            try:
                inputs[position] = graph.literal(dtypes.convert(value, inputs[position].dtype))
            except ValueError as error:
                raise GraphError(f"input {position} of {node}: {error}") from None
        items = iter(inputs)
        editing.rewire(
            graph, {node: Call(node.op, map_operands(lambda _: next(items), node.operands), node.attributes)}
        )

    def __repr__(self) -> str:
        return f"<{self._node}>"
