"""The graph's data structure: named variables and the nodes between them, with types kept up to date."""

from __future__ import annotations

import difflib
import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from unfreeze.core import dtypes, sizes
from unfreeze.core.boxes import Box
from unfreeze.core.dtypes import Array
from unfreeze.core.errors import GraphError, UnknownVariableError
from unfreeze.core.op import Op, type_of
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Attributes, Kind, Node, Operands, Trace, Variable, map_operands, wrapped_seed
from unfreeze.core.walk import nodes_between

# Odd and far from any seed that a person would choose, so that streams do not run into each other.
_RUN_DISTANCE, _STREAM_DISTANCE = 0x9E3779B97F4A7C15, 0xD1B54A32D192ED03


class GraphData(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.variables: dict[str, Variable] = {}
        self.nodes: list[Node] = []
        """In an order in which they can run."""
        self.outputs: list[Variable] | None = None
        """None until they are declared."""
        self.revision = 0
        """Counts the changes that make plans stale. Adding nodes or writing to a parameter is not one."""
        self.literals: set[Variable] = set()
        """Constants that were written into the computation, as opposed to stored under a name."""
        self.baked: set[Variable] = set()
        """Variables whose value an importer copied into a node's attributes, so that it can no longer change."""
        self.relies_on_ranks = False
        """Whether some nodes were chosen for the present ranks, by an importer or by autodiff."""
        self.origin: dict[str, Any] = {}
        """What a format wants to remember about the file, under the format's name."""
        self.reserved_names: Collection[str] = ()
        self.run_counter: Variable | None = None
        """A placeholder that random ops read. Unless it is fed, it counts the runs."""
        self.runs = itertools.count()
        self._unseeded = itertools.count(1)
        self._node_name = ""
        self._counter = itertools.count(1)

    def find(self, key: str | Variable) -> Variable:
        if isinstance(key, Variable):
            if self.variables.get(key.name) is not key:
                raise GraphError(f"{key!r} belongs to another graph")
            return key
        if not isinstance(key, str):
            raise GraphError(f"expected a variable or its name, got {type(key).__name__}")
        if key not in self.variables:
            near = difflib.get_close_matches(key, self.variables, 3)
            hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
            raise UnknownVariableError(f"the graph has no variable named {key!r}{hint}")
        return self.variables[key]

    def _require_free(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise GraphError(f"expected a name that is a non-empty string, got {name!r}")
        if name in self.variables:
            raise GraphError(f"the name {name!r} is taken by {self.variables[name]!r}")

    def fresh_name(self, stem: str) -> str:
        name = stem
        while name in self.variables or name in self.reserved_names:
            name = f"{stem}_{next(self._counter)}"
        return name

    def _register(self, variable: Variable, name: str) -> Variable:
        self._require_free(name)
        variable._name = name
        self.variables[name] = variable
        return variable

    def add_placeholder(self, name: str, type: TensorType) -> Variable:
        return self._register(Variable(self, "placeholder", type), name)

    def add_stored(self, name: str, kind: Kind, array: Array) -> Variable:
        """Takes `array` over. A constant's array is never written to; a parameter's is updated in place."""
        type = TensorType.of(array) if kind == "constant" else TensorType(array.dtype, array.shape)
        return self._register(Variable(self, kind, type, array=array), name)

    def literal(self, array: Array) -> Variable:
        # It gets a name only once a node takes it, so a refused node leaves nothing behind.
        return super().literal(array if isinstance(array, Box) else np.array(array, order="C"))

    def adopt(self, variable: Variable) -> Variable:
        if not variable.name:
            self.literals.add(self._register(variable, self.fresh_name("literal")))
        return variable

    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        with op.explaining_errors(operands):
            types = op.infer(map_operands(type_of, operands), attributes)
        node = Node(op, map_operands(self.adopt, operands), attributes, self._node_name)
        node.outputs = tuple(
            self._register(Variable(self, "result", type, node=node), self.fresh_name(op.name)) for type in types
        )
        self.nodes.append(node)
        return node.outputs

    def random_seed(self, seed: int | None) -> Variable:
        if self.run_counter is None or self.variables.get(self.run_counter.name) is not self.run_counter:
            self.run_counter = self.add_placeholder(self.fresh_name("run_counter"), TensorType(dtypes.INT64, ()))
        start = next(self._unseeded) * _STREAM_DISTANCE if seed is None else seed
        return self.run_counter * wrapped_seed(_RUN_DISTANCE) + wrapped_seed(start)

    def captured_from(self, variable: Variable) -> Variable:
        """The outermost variable that `variable` stands for. Only the body of a branch or loop has stand-ins."""
        return variable

    def locate_size(self, name: str) -> tuple[Variable, int] | None:
        for variable in self.variables.values():
            for axis, size in enumerate(variable._type.sizes or ()):
                if sizes.public_size(size) == name:
                    return variable, axis
        return None

    @contextmanager
    def naming_nodes(self, name: str) -> Iterator[None]:
        """Gives every node that is added meanwhile this name, which patterns and error messages use."""
        previous, self._node_name = self._node_name, name
        try:
            yield
        finally:
            self._node_name = previous

    @contextmanager
    def keeping_only(self, wanted: list[Variable]) -> Iterator[None]:
        """Of the nodes added meanwhile, keeps those that `wanted` needs at the end, and none on an error."""
        node_count, variable_count = len(self.nodes), len(self.variables)
        try:
            yield
        except BaseException:
            wanted.clear()
            raise
        finally:
            needed = set(nodes_between((), wanted))
            self.nodes[node_count:] = [node for node in self.nodes[node_count:] if node in needed]
            used = {variable for node in self.nodes[node_count:] for variable in (*node.inputs, *node.outputs)}.union(
                wanted
            )
            for variable in list(itertools.islice(self.variables.values(), variable_count, None)):
                if variable not in used:
                    del self.variables[variable.name]
                    self.literals.discard(variable)

    def rename(self, variable: Variable, name: str) -> None:
        if name != variable.name:
            self._require_free(name)
            del self.variables[variable.name]
            self._register(variable, name)

    def set_kind(self, variable: Variable, kind: Kind) -> None:
        """Turns a float constant into a parameter, or back."""
        assert variable._array is not None
        if variable.kind != kind:
            # A copy, because snapshots of a constant share its memory, and trainers write to a parameter's.
            variable._kind, variable._array = kind, np.array(variable._array, order="C")
            self.literals.discard(variable)
            self.revision += 1

    def require_changeable(self, variable: Variable) -> None:
        if variable in self.baked:
            raise GraphError(
                f"{variable.name!r} cannot be changed or fed: its value became an attribute of a node on loading"
            )

    def assign(self, variable: Variable, data: Any) -> None:
        if variable._array is None:
            raise GraphError(f"{variable.name!r} is a {variable.kind}; only parameters and constants can be assigned")
        self.require_changeable(variable)
        try:
            array = dtypes.convert(data, variable.dtype)
        except ValueError as error:
            raise GraphError(f"assigning to {variable.name!r}: {error}") from None
        if array.shape != variable._array.shape:
            raise GraphError(
                f"assigning to {variable.name!r}: expected shape {variable._array.shape}, got {array.shape}"
            )
        if variable.kind == "parameter":
            variable._array[...] = array
        else:
            self.retype(variable, TensorType.of(array))
            variable._array = np.array(array, order="C")

    def retype(self, variable: Variable, type: TensorType) -> None:
        """Infers everything downstream again. If that fails, the graph stays as it was."""
        changed = {variable: type} if type != variable._type else {}
        for node in self.nodes if changed else ():
            if not changed.keys().isdisjoint(node.inputs):
                stand_ins = map_operands(
                    lambda item: Variable(self, item.kind, changed.get(item, item._type)), node.operands
                )
                with node.op.explaining_errors(stand_ins, node):
                    changed.update(
                        zip(node.outputs, node.op.infer(map_operands(type_of, stand_ins), node.attributes), strict=True)
                    )
        for item, new in changed.items() if self.relies_on_ranks else ():
            if item._type.sizes is not None and (new.sizes is None or new.ndim != item._type.ndim):
                raise GraphError(
                    f"expected {item!r} to keep its rank, which imported or gradient nodes rely on; got {new}"
                )
        for item, new in changed.items():
            item._type = new
        self.revision += 1

    def of_kind(self, kind: Kind) -> list[Variable]:
        return [variable for variable in self.variables.values() if variable.kind == kind]

    def unused(self, variables: Iterable[Variable]) -> list[Variable]:
        used = {variable for node in self.nodes for variable in node.inputs}
        return [variable for variable in variables if variable not in used]
