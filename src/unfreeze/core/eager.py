"""The values of an eager graph's variables, for its placeholders' examples."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from unfreeze._util.errors import GraphError
from unfreeze.core import dtypes
from unfreeze.core.boxes import Box, unbox
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.op import Op, owned
from unfreeze.core.variable import Attributes, Operands, Variable, array_of, is_stored, map_operands, sizes_of, type_of
from unfreeze.core.walk import nodes_between


class EagerValues:
    """After a change to the graph or its weights, values are computed again when they are next needed."""

    def __init__(self, graph: GraphData) -> None:
        self.examples: dict[Variable, Array] = {}
        self._graph, self._revision = graph, graph.revision
        self._values: dict[Variable, Array] = {}

    def forget(self) -> None:
        self._revision, self._values = self._graph.revision, {}

    def remember(self, variables: Iterable[Variable], values: Iterable[Array]) -> None:
        self._values.update(zip(variables, values, strict=True))

    def compute(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Array, ...]:
        return op.evaluate(map_operands(self.value_of, operands), attributes)

    def snapshot(self, variable: Variable) -> Any:
        value = self.value_of(variable)
        value = owned(value, [value])
        if not isinstance(value, Box):
            value.flags.writeable = False
        return unbox(value)

    def value_of(self, variable: Variable) -> Array:
        if is_stored(variable):
            return array_of(variable)
        if variable.kind == "placeholder":
            return self.examples[variable] if variable in self.examples else self.stand_in(variable)
        if self._revision != self._graph.revision:
            self.forget()
        if variable not in self._values:
            for node in nodes_between(self._values, [variable]):
                with node.op.explaining_errors(node.operands, node):
                    self.remember(node.outputs, self.compute(node.op, node.operands, node.attributes))
        return self._values[variable]

    def stand_in(self, variable: Variable) -> Array:
        """Ones. An open size is that of an example's axis with the same name, or else 1."""
        if variable is self._graph.run_counter:
            return np.zeros((), dtypes.INT64)
        if type_of(variable).sizes is None or not type_of(variable).is_plain:
            raise GraphError(f"expected an example for {variable!r}, as ones cannot stand in for it")
        known = {
            size: actual
            for other, example in self.examples.items()
            for size, actual in zip(type_of(other).sizes or (), example.shape, strict=False)
        }
        shape = [size if isinstance(size, int) else known.get(size, 1) for size in sizes_of(variable)]
        return np.ones(shape, variable.dtype)
