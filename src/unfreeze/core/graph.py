"""The graph's data structure: named variables and the nodes between them, with types kept up to date."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from unfreeze._util import limits
from unfreeze._util.errors import GraphError, UnknownVariableError
from unfreeze.core import dtypes, mapped, pickling, residency, sizes
from unfreeze.core.boxes import Box
from unfreeze.core.dtypes import Array
from unfreeze.core.op import Op
from unfreeze.core.origin import Origin
from unfreeze.core.training import TrainingConfig
from unfreeze.core.types import TensorType
from unfreeze.core.variable import (
    Attributes,
    Kind,
    Node,
    Operands,
    Removed,
    Trace,
    Variable,
    flatten,
    map_operands,
    skip_serials,
    type_of,
    wrapped_seed,
)

if TYPE_CHECKING:
    from unfreeze.core.eager import EagerValues

# Odd and far from any seed that a person would choose, so that streams do not run into each other.
_RUN_DISTANCE, _STREAM_DISTANCE = 0x9E3779B97F4A7C15, 0xD1B54A32D192ED03


class Call(NamedTuple):
    """What a node computes."""

    op: Op
    operands: Operands
    attributes: Attributes


@dataclass
class Derivation:
    """Autodiff wrote `nodes` for `sources` as they were then, so they do not follow an edit downstream of `wrt`."""

    nodes: set[Node]
    sources: set[Node]
    wrt: set[Variable]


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
        self.rewirings = 0
        """Counts the edits that changed what a node computes."""
        self.derivations: list[Derivation] = []
        self.cut_loose: set[Variable] = set()
        """Results that an edit left without readers, which does not make outputs of them."""
        self.eager: EagerValues | None = None
        self.scope = ""
        """What new names start with."""
        self._readers: dict[Variable, list[Node]] | None = None
        self.literals: set[Variable] = set()
        """Constants that were written into the computation, as opposed to stored under a name."""
        self.baked: set[Variable] = set()
        """Variables whose value an importer copied into a node's attributes, so that it can no longer change."""
        self.relies_on_ranks = False
        """Whether some nodes were chosen for the present ranks, by an importer or by autodiff."""
        self.origin = Origin()
        self.states: dict[Variable, Variable] = {}
        """What a model keeps between calls: each feedable variable, and its next value."""
        self.momenta: dict[str, float] = {}
        """What the file says of a batch norm's running statistics, by the name of the mean. Training mode needs it."""
        self.metadata: dict[str, str] = {}
        self.training: TrainingConfig | None = None
        """That of the trainer which was made or used last, or else that of the file."""
        self.reserved_names: Collection[str] = ()
        self.run_counter: Variable | None = None
        """A placeholder that random ops read. Unless it is fed, it counts the runs."""
        self.runs = itertools.count()
        self.unseeded = itertools.count(1)
        """Numbers the streams of random ops that were given no seed."""
        self._node_name = ""
        self._counter = itertools.count(1)

    def __getstate__(self) -> dict[str, Any]:
        mapped.require_unchanged(variable._array for variable in self.variables.values())
        return pickling.with_plain_counters(vars(self)) | {"_readers": None, "scope": ""}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(vars(GraphData()) | state)
        skip_serials(self.serial)

    def graph_of(self, variable: Variable) -> GraphData:
        return self

    def find(self, key: str | Variable) -> Variable:
        if isinstance(key, Variable):
            if self.variables.get(key.name) is not key:
                cause = "was removed from its graph" if isinstance(key._trace, Removed) else "belongs to another graph"
                raise GraphError(f"{key!r} {cause}")
            return key
        if not isinstance(key, str):
            raise GraphError(f"expected a variable or its name, got {type(key).__name__}")
        if (variable := self.named(key)) is None:
            import difflib

            near = difflib.get_close_matches(key, self.variables, 3)
            hint = f"; did you mean {' or '.join(map(repr, near))}?" if near else ""
            raise UnknownVariableError(f"the graph has no variable named {key!r}{hint}")
        return variable

    def named(self, name: str) -> Variable | None:
        """As in TensorFlow, `y:0` is another way to spell `y`."""
        if name not in self.variables:
            name = self.origin.meant_by(name)
        return self.variables.get(name if name in self.variables else name.removesuffix(":0"))

    def _require_free(self, name: str) -> None:
        if not isinstance(name, str) or not name:
            raise GraphError(f"expected a name that is a non-empty string, got {name!r}")
        if name in self.variables:
            raise GraphError(f"the name {name!r} is taken by {self.variables[name]!r}")

    def scoped(self, name: str) -> str:
        return self.scope + name if isinstance(name, str) and name else name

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
        mapped.require_unchanged([array])
        type = TensorType.of(array) if kind == "constant" else TensorType(array.dtype, array.shape)
        return self._register(Variable(self, kind, type, array=array), name)

    def literal(self, array: Array) -> Variable:
        # It gets a name only once a node takes it, so a refused node leaves nothing behind.
        return super().literal(array if isinstance(array, Box) else np.array(array, order="C"))

    def adopt(self, variable: Variable) -> Variable:
        if not variable.name:
            self.literals.add(self._register(variable, self.fresh_name(self.scope + "literal")))
        return variable

    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        limits.count_built()
        with op.explaining_errors(operands):
            types = op.infer(map_operands(type_of, operands), attributes)
            values = () if self.eager is None else self.eager.compute(op, operands, attributes)
        name = self._node_name or (self.scope and self.scope + op.name)
        node = Node(op, map_operands(self.adopt, operands), attributes, name)
        node.outputs = tuple(
            self._register(Variable(self, "result", type, node=node), self.fresh_name(self.scope + op.name))
            for type in types
        )
        self.nodes.append(node)
        if self.eager is not None:
            self.eager.remember(node.outputs, values)
        if self._readers is not None:
            _index_readers(self._readers, [node])
        return node.outputs

    def readers(self, variable: Variable) -> Sequence[Node]:
        if self._readers is None:
            self._readers = _index_readers({}, self.nodes)
        return self._readers.get(variable, ())

    def redirect(self, old: Variable, new: Variable) -> None:
        """Has the readers of `old` read `new`, which is as good: of the same type, and computed before it."""
        readers = list(self.readers(old))
        assert self._readers is not None
        for node in readers:
            node.operands = map_operands(lambda item: new if item is old else item, node.operands)
            node.inputs = flatten(node.operands)
        self._readers[new] = sorted({*self._readers.get(new, ()), *readers}, key=lambda node: node.serial)
        self._readers.pop(old, None)
        self.revision += 1

    def restructure(self, nodes: list[Node]) -> None:
        """Ends an edit, after which the graph has `nodes`, in this running order."""
        for node, serial in zip(nodes, sorted(node.serial for node in nodes), strict=True):
            node.serial = serial
        self.nodes, self._readers = nodes, None
        self.revision += 1

    def random_seed(self, seed: int | None) -> Variable:
        if self.run_counter is None or self.variables.get(self.run_counter.name) is not self.run_counter:
            self.run_counter = self.add_placeholder(self.fresh_name("run_counter"), TensorType(dtypes.INT64, ()))
        start = next(self.unseeded) * _STREAM_DISTANCE if seed is None else seed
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
        with self.undoing_on_error():
            yield
        self._trim(node_count, variable_count, wanted)

    @contextmanager
    def undoing_on_error(self) -> Iterator[None]:
        """Takes out the nodes and variables that were added meanwhile, if there is an error."""
        node_count, variable_count = len(self.nodes), len(self.variables)
        try:
            yield
        except BaseException:
            self._trim(node_count, variable_count, ())
            raise

    def _trim(self, node_count: int, variable_count: int, wanted: Iterable[Variable]) -> None:
        used, kept = set(wanted), []
        for node in reversed(self.nodes[node_count:]):
            if not used.isdisjoint(node.outputs):
                used.update(node.inputs, node.outputs)
                kept.append(node)
        self.nodes[node_count:], self._readers = kept[::-1], None
        for variable in list(itertools.islice(reversed(self.variables.values()), len(self.variables) - variable_count)):
            if variable not in used:
                del self.variables[variable.name]
                if variable in self.literals:  # whoever made it may hand it to another node, which adopts it anew
                    self.literals.remove(variable)
                    variable._name = ""

    def rename(self, variable: Variable, name: str) -> None:
        if name != variable.name:
            self._require_free(name)
            del self.variables[variable.name]
            self._register(variable, name)

    def disown(self, variable: Variable) -> None:
        del self.variables[variable.name]
        variable._trace = Removed()

    def set_kind(self, variable: Variable, kind: Kind) -> None:
        """Turns a float constant into a parameter, or back."""
        assert variable._array is not None
        if variable.kind != kind:
            mapped.require_unchanged([variable._array])
            # A copy, because snapshots of a constant share its memory, and trainers write to a parameter's.
            variable._kind, variable._array = kind, np.array(variable._array, order="C")
            self.literals.discard(variable)
            self.revision += 1

    def swap_array(self, variable: Variable, array: Array) -> None:
        """Gives a stored variable an array of the same type, and leaves the old one alone, as others may share it."""
        variable._array = array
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
            mapped.require_unchanged([variable._array])
            variable._array[...] = array
            residency.to_host(variable._held)  # again, as another thread's run may have fetched the old value meanwhile
            self.parameters_changed()
        else:
            self.retype({variable: TensorType.of(array)})
            variable._array = np.array(array, order="C")

    def parameters_changed(self) -> None:
        if self.eager is not None:
            self.eager.forget()

    def retype(self, types: Mapping[Variable, TensorType]) -> None:
        """Infers everything downstream again. If that fails, the graph stays as it was."""
        if any(type != variable._type for variable, type in types.items()):
            self.set_types(self.infer_again(self.nodes, types, {}))
        self.revision += 1

    def set_types(self, types: Mapping[Variable, TensorType]) -> None:
        """Takes what `infer_again` gave."""
        for variable, type in types.items():
            variable._type = type

    def infer_again(
        self, nodes: Iterable[Node], types: Mapping[Variable, TensorType], calls: Mapping[Node, Call]
    ) -> dict[Variable, TensorType]:
        """The types that would change, if some variables had `types` and some of `nodes` made other `calls`."""
        changed = dict(types)
        for node in nodes:
            if node in calls or not changed.keys().isdisjoint(node.inputs):
                op, operands, attributes = calls.get(node) or (node.op, node.operands, node.attributes)
                stand_ins = map_operands(lambda item: self.stand_in(item, changed.get(item, item._type)), operands)
                with op.explaining_errors(stand_ins, None if node in calls else node):
                    inferred = op.infer(map_operands(type_of, stand_ins), attributes)
                if len(inferred) != len(node.outputs):
                    raise GraphError(f"expected {node} to keep its {len(node.outputs)} outputs, got {len(inferred)}")
                changed.update(
                    (item, new) for item, new in zip(node.outputs, inferred, strict=True) if new != item._type
                )
        for item, new in changed.items():
            if item in self.baked and item._type.contents not in (None, new.contents):
                raise GraphError(f"expected {item.name!r} to keep its value, which decided a node on loading")
        for item, new in changed.items() if self.relies_on_ranks else ():
            if item._type.sizes is not None and (new.sizes is None or new.ndim != item._type.ndim):
                raise GraphError(
                    f"expected {item!r} to keep its rank, which imported or gradient nodes rely on; got {new}"
                )
        return changed

    def stand_in(self, variable: Variable, type: TensorType) -> Variable:
        stand_in = Variable(self, variable.kind, type)
        stand_in._name = variable.name
        return stand_in

    def default_outputs(self) -> list[Variable]:
        if self.outputs is not None:
            return list(self.outputs)
        hidden = self.cut_loose | {new for old, new in self.states.items() if old.kind != "placeholder"}
        return [variable for variable in self.unused(self.of_kind("result")) if variable not in hidden]

    def of_kind(self, kind: Kind) -> list[Variable]:
        return [variable for variable in self.variables.values() if variable.kind == kind]

    def unused(self, variables: Iterable[Variable]) -> list[Variable]:
        used = {variable for node in self.nodes for variable in node.inputs}
        return [variable for variable in variables if variable not in used]


def _index_readers(index: dict[Variable, list[Node]], nodes: Iterable[Node]) -> dict[Variable, list[Node]]:
    for node in nodes:
        for variable in dict.fromkeys(node.inputs):
            index.setdefault(variable, []).append(node)
    return index
