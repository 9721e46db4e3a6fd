"""A trace in which each op becomes ND4J nodes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias, cast

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core.assumptions import DataDependentSizeError, UndecidedError
from unfreeze.core.boxes import Box
from unfreeze.core.dtypes import INT64, Array, DType, is_float
from unfreeze.core.op import Composite, Op, Primitive
from unfreeze.core.sizes import symbol
from unfreeze.core.types import TensorType
from unfreeze.core.variable import (
    Attributes,
    Operands,
    Trace,
    Variable,
    array_of,
    flatten,
    is_stored,
    map_operands,
    type_of,
)
from unfreeze.formats.samediff import arrays, catalogue, records, table
from unfreeze.formats.samediff.records import FlatNode, FlatProperty
from unfreeze.ops.control.lists import empty_list, list_put, relabel
from unfreeze.ops.shapes.creation import zero_of

Rule: TypeAlias = Callable[..., Any]
"""`(target, *operands, **attributes)` -> the results, from `target.emit` or from other ops."""
RULES: dict[str, Rule] = {}
LIST_RULES: dict[str, Rule] = {}
"""For ops that take or give tensor lists. A rule gives a list as its two parts; see `lists.py`."""
HIGHEST_ITEM_RANK = 8
_LARGEST_FOLDED = 1024


def rule(*op_names: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(op_names, function))
        return function

    return register


list_rule = functools.partial(rule, table=LIST_RULES)


@dataclass(eq=False)
class Wire:
    """A variable of the file."""

    dtype: DType
    kind: int = records.ARRAY
    name: str = ""
    """Empty unless it stands for a variable of the graph."""
    array: Array | None = None
    step: Step | None = None
    scope: Scope | None = None
    counts_runs: bool = False
    """Whether it follows from the graph's run counter, which ND4J does not have."""
    trains: bool = False
    """Whether floats lead here from a parameter. Such a wire is worth a longer spelling that has a gradient."""
    carried: Callable[[], Wire] | None = None
    """For a constant of a loop, gives the same value as a loop variable."""


@dataclass(eq=False)
class Step:
    """A node of the file, before its variables have names and ids."""

    node: FlatNode
    inputs: list[Wire]
    outputs: list[Wire] = field(default_factory=list)
    waits_for: list[Wire] = field(default_factory=list)


@dataclass(eq=False)
class Scope:
    """A branch or loop. What it reads from outside passes a gate, so that its nodes run only when it does."""

    outer: Scope | None
    gate: Callable[[Wire], Wire]
    admitted: dict[Wire, Wire] = field(default_factory=dict)

    def admit(self, wire: Wire) -> Wire:
        if wire.scope is self:
            return wire
        if wire not in self.admitted:
            self.admitted[wire] = self.gate(self.outer.admit(wire) if self.outer else wire)
            self.admitted[wire].scope = self
        return self.admitted[wire]


def _property(name: str, value: Any) -> FlatProperty:
    """Java sets the op's fields from these, so an int32 must not be written as an int64."""
    array = np.asarray(value)
    slot = {"b": "bools", "f": "doubles", "U": "strings"}.get(
        array.dtype.kind
    ) or f"{'int' if array.itemsize == 4 else 'long'}s"
    values: dict[str, Any] = {slot: array.ravel().tolist()}
    return FlatProperty(name, shape=array.shape, **values)


class Target(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.scope: Scope | None = None
        self.node_name = ""
        self.unsupported: list[str] = []
        self.results: Sequence[TensorType] = ()
        """The types of the op being written."""
        self._wires: dict[Variable, Wire] = {}
        self._constants: dict[object, Wire] = {}
        self._lists: dict[Variable, Sequence[Variable]] = {}

    def standing_for(self, wire: Wire, type: TensorType) -> Variable:
        variable = Variable(self, "result", type)
        self._wires[variable] = wire
        return variable

    def literal(self, array: Array) -> Variable:
        if not isinstance(array, Box) or len(array.containers) > 1:
            return super().literal(array)
        filled = {place: self.literal(item) for place, item in enumerate(array.items) if item is not None}
        items = empty_list(self.literal(zero_of(array.dtype)), len(array.items))
        items = list_put(items, list(filled), list(filled.values())) if filled else items
        return cast(Variable, relabel(items, array.containers[0]))

    def parts(self, *items: Variable) -> list[Variable]:
        """The tensors that the file has for these tensors and lists."""
        return [part for item in items for part in self._lists.get(item, [item])]

    def assembled(self, wires: Sequence[Wire], types: Sequence[TensorType]) -> list[Variable]:
        """Undoes `parts`."""
        left = iter(wires)
        parts = [[self.standing_for(next(left), part) for part in _part_types(type)] for type in types]
        return [self._retyped(own, type) if type.containers else own[0] for own, type in zip(parts, types, strict=True)]

    def wire(self, item: Any) -> Wire:
        """Of a variable or an array. Equal small constants are stored once."""
        if isinstance(item, Variable) and item in self._wires:
            return self._wires[item]
        array = array_of(item) if isinstance(item, Variable) else np.asarray(item)
        is_small = array.size <= _LARGEST_FOLDED and array.dtype != object
        key = (array.dtype, array.shape, array.tobytes()) if is_small else id(array)
        return self._constants.setdefault(key, Wire(array.dtype, records.CONSTANT, array=array))

    def known(self, item: Variable | None) -> Array | None:
        """The value of a constant."""
        wire = None if item is None else self.wire(item)
        return wire.array if wire and wire.kind == records.CONSTANT else None

    def trains(self, *items: Variable) -> bool:
        return any(self.wire(item).trains for item in self.parts(*items))

    def admit(self, item: Any) -> Wire:
        return self.scope.admit(self.wire(item)) if self.scope else self.wire(item)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    def add(
        self,
        name: str,
        inputs: Sequence[Wire],
        dtypes: Sequence[DType],
        properties: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Step:
        """Where a name has a legacy op, that is the one which SameDiff has a Java class for."""
        entry = catalogue.find(name, legacy=True)
        assert entry is not None, name
        listed = [_property(key, value) for key, value in (properties or {}).items()]
        node = FlatNode(name=self.node_name, op_type=entry.op_type, op_number=entry.number, properties=listed, **fields)
        node.op_name, node.device = name, -1
        step = Step(node, _in_each_iteration(name, inputs))
        step.outputs = [Wire(dtype, step=step, scope=self.scope) for dtype in dtypes]
        for output in step.outputs:
            output.counts_runs = any(wire.counts_runs for wire in inputs)
            output.trains = is_float(output.dtype) and any(wire.trains for wire in inputs)
        self.steps.append(step)
        return step

    def emit(
        self,
        name: str,
        /,
        *inputs: Any,
        giving: TensorType | Sequence[TensorType] | None = None,
        properties: Mapping[str, Any] | None = None,
        scalar: Array | None = None,
        **arguments: Any,
    ) -> Any:
        """Adds a node, whose arguments are named as its kernel names them. By default it gives the op's results."""
        entry = catalogue.find(name, legacy=True)
        assert entry is not None
        kernel = table.lookup(entry)
        assert kernel is not None
        assert arguments.keys() <= {slot.name for slot in kernel.slots}, name
        lists = kernel.positional(arguments)
        for letter in lists.keys() - {slot.letter for slot in kernel.slots if slot.name in arguments}:
            lists[letter] = []
        fields: dict[str, Any] = {f"{letter}_args": values for letter, values in lists.items()}
        fields["d_args"] = [arrays.DTYPE_NUMBERS[np.dtype(dtype).name] for dtype in lists["d"]]
        if entry.op_type in records.REDUCTIONS:
            fields |= {"i_args": [], "dimensions": lists["i"] or [records.ALL_AXES], "b_args": [lists["b"][0], True]}
        if scalar is not None:
            fields["scalar"] = arrays.to_flat(scalar)
        types = self.results if giving is None else [giving] if isinstance(giving, TensorType) else giving
        step = self.add(name, list(map(self.admit, inputs)), [type.dtype for type in types], properties, **fields)
        results = list(map(self.standing_for, step.outputs, types))
        return results[0] if len(results) == 1 else results

    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        types = op.infer(map_operands(type_of, operands), attributes)
        involved = (*types, *map(type_of, flatten(operands)))
        if (
            isinstance(op, Primitive)
            and all(map(_is_foldable, involved))
            and all(is_stored(item) for item in flatten(operands))
        ):
            with suppress(OpError):  # a failure belongs to the run that meets it
                return tuple(
                    self.literal(np.asarray(x)) for x in op.evaluate(map_operands(array_of, operands), attributes)
                )
        outer, self.results, cause = self.results, types, ""
        try:
            rules = LIST_RULES if any(type.containers for type in involved) else RULES
            if not all(map(_can_be_flattened, involved)):
                cause = f" (on lists of lists, or of tensors with over {HIGHEST_ITEM_RANK} axes)"
            elif foreign := {type.dtype.name for type in involved} - arrays.DTYPE_NUMBERS.keys():
                cause = f" (on {' and '.join(sorted(foreign))})"
            elif op.name in rules and (found := rules[op.name](self, *operands, **attributes)) is not None:
                results = found if type(found) in (list, tuple) else [found]
                return tuple(self._retyped(result, type) for result, type in zip(results, types, strict=True))
            elif isinstance(op, Composite):
                return op.expand(operands, attributes)
        except (UndecidedError, DataDependentSizeError):
            cause = " (with these shapes unknown; declare them with set_shape)"
        finally:
            self.results = outer
        self.unsupported.append(op.name + cause)
        return self.blanks(types)

    def blanks(self, types: Sequence[TensorType]) -> tuple[Variable, ...]:
        """Stand-ins for what cannot be written, so that the rest can still be checked."""
        wires = [Wire(part.dtype, scope=self.scope) for type in types for part in _part_types(type)]
        return tuple(self.assembled(wires, types))

    def _retyped(self, result: Any, type: TensorType) -> Variable:
        if type.containers:
            variable = Variable(self, "result", type)
            self._lists[variable] = self.parts(result) if isinstance(result, Variable) else result
            return variable
        if not isinstance(result, Variable):
            return self.literal(np.asarray(result))
        return result if is_stored(result) else self.standing_for(self.wire(result), type)


def _can_be_flattened(type: TensorType) -> bool:
    return not type.containers or (len(type.containers) == 1 and len(type.sizes or ()) <= HIGHEST_ITEM_RANK)


def _part_types(type: TensorType) -> list[TensorType]:
    if not type.containers:
        return [type]
    return [TensorType(type.dtype, (symbol(),)), TensorType(INT64, (symbol(), 2 + HIGHEST_ITEM_RANK))]


def _in_each_iteration(name: str, inputs: Sequence[Wire]) -> list[Wire]:
    """SameDiff runs a node that reads only a loop's constants once, and a switch cannot read one at all."""
    count = len(inputs) if name == "switch" else int(all(wire.carried for wire in inputs))
    return [wire.carried() if wire.carried and place < count else wire for place, wire in enumerate(inputs)]


def _is_foldable(type: TensorType) -> bool:
    return type.is_plain and type.static_shape is not None and math.prod(type.static_shape) <= _LARGEST_FOLDED
