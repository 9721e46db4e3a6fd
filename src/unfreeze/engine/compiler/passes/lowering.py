"""Replays a program for the sizes of some feeds: expands composites, folds, merges repeats and applies the rules."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from unfreeze.core import dtypes, sizes
from unfreeze.core.assumptions import Assumptions, DataDependentSizeError
from unfreeze.core.boxes import Box
from unfreeze.core.dtypes import Array
from unfreeze.core.op import Composite, Op
from unfreeze.core.program import Program
from unfreeze.core.sizes import Atom, Size, Symbol
from unfreeze.core.types import TensorType
from unfreeze.core.variable import (
    Attributes,
    Node,
    Operands,
    Trace,
    Variable,
    array_of,
    flatten,
    is_stored,
    map_operands,
    stored_value,
    type_of,
)
from unfreeze.engine.compiler.ir import references, values
from unfreeze.engine.compiler.ir.encodings import DECODERS, Encoding
from unfreeze.engine.compiler.ir.loops import Buffer
from unfreeze.engine.compiler.ir.plans import KernelCall
from unfreeze.engine.compiler.ir.references import derive
from unfreeze.engine.compiler.ir.values import Value
from unfreeze.engine.compiler.passes.pipeline import Compilation
from unfreeze.engine.compiler.rules.movement import size_table
from unfreeze.engine.compiler.rules.registry import Rule, Site, Tiling
from unfreeze.ops.control.flow_nodes import ControlFlow, cond_node

_FOLDED_GROWTH = 4096
"""Folding may make a constant larger than its operands only up to this many elements."""


class StageBreakError(Exception):
    """The size of a result of `node` depends on data, so a compiled stage has to end before it."""

    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self.node = node


class _Lowering(Trace):
    def __init__(self, tiling: Tiling, rules: Mapping[str, Rule]) -> None:
        super().__init__()
        self.node: Node
        self._tiling, self._rules = tiling, rules
        self._values: dict[Variable, Value] = {}
        self._seen: dict[Hashable, tuple[Variable, ...]] = {}

    def bind(self, type: TensorType, value: Value) -> Variable:
        variable = Variable(self, "result", type)
        self._values[variable] = value
        return variable

    def value(self, variable: Variable) -> Value:
        if variable not in self._values:
            array = stored_value(variable)
            self._values[variable] = size_table(type_of(variable)) if array is None else values.constant(array)
        return self._values[variable]

    def literal(self, array: Array) -> Variable:
        if isinstance(array, Box) or array.size > 64 or array.dtype == dtypes.STRING:
            return super().literal(array)
        return self._seen.setdefault((array.dtype, array.shape, array.tobytes()), (super().literal(array),))[0]

    def replay(self, node: Node, operands: Operands) -> tuple[Variable, ...]:
        self.node, token = node, values.current_node.set(node)
        try:
            with node.op.explaining_errors(operands, node):
                return self.apply(node.op, operands, node.attributes)
        except DataDependentSizeError:
            raise StageBreakError(node) from None
        finally:
            values.current_node.reset(token)

    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        if op.name in ("identity", "stop_gradient"):
            return operands
        if op is cond_node and (taken := type_of(operands[0]).contents) is not None and len(taken) == 1:
            return tuple(attributes["then" if taken[0] else "otherwise"].replay(self, operands[1]))
        key = (op, operands, self.node if op.name == "barrier" else repr(attributes))
        if key not in self._seen:
            if isinstance(op, Composite):
                shortcut = op.name in self._rules and self._by_rule(op, operands, attributes)
                self._seen[key] = shortcut or op.expand(operands, attributes)
            else:
                self._seen[key] = self._lower(op, operands, attributes)
        return self._seen[key]

    def _by_rule(
        self, op: Op, operands: Operands, attributes: Attributes, results: Sequence[TensorType] = ()
    ) -> tuple[Variable] | None:
        types = map_operands(type_of, operands)
        results = results or op.infer(types, attributes)
        dtypes_used = [item.dtype for item in (*flatten(types), *results)]
        if op.name not in self._rules or not all(map(values.has_arithmetic, dtypes_used)):
            return None
        value = self._rules[op.name](
            Site(results[0], types, self.node, self._tiling), *map_operands(self.value, operands), **attributes
        )
        return None if value is None else (self.bind(results[0], value),)

    def _lower(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        types = map_operands(type_of, operands)
        results = op.infer(types, attributes)
        if any(result.sizes is None or not result.is_plain for result in results):
            raise DataDependentSizeError
        if not all(item.is_plain for item in flatten(types)):
            raise DataDependentSizeError
        if all(result.contents is not None for result in results) and not isinstance(op, ControlFlow):
            return tuple(map(self._from_contents, results))
        if op.name == "cast" and (pair := (operands[0].dtype, results[0].dtype)) in DECODERS:
            return (self.bind(results[0], values.decoded(self.value(operands[0]), Encoding(*pair, DECODERS[pair]))),)
        if not isinstance(op, ControlFlow) and self._can_fold(op, operands, results):
            return tuple(map(self.literal, references.fold(op, map_operands(_array_or_zeros, operands), attributes)))
        if lowered := self._by_rule(op, operands, attributes, results):
            return lowered
        inputs = map_operands(self.value, operands)
        constants = list(map(stored_value, flatten(operands)))
        buffers = [Buffer(result.dtype, result.shape) for result in results]
        plan = KernelCall(op, inputs, attributes, constants, self.node, buffers)
        call = Value(dtypes.BOOL, (0,), tuple(flatten(inputs)), plan=plan)
        return tuple(
            self.bind(result, Value(buffer.dtype, buffer.shape, (call,), buffer=buffer))
            for result, buffer in zip(results, buffers, strict=True)
        )

    def _from_contents(self, type: TensorType) -> Variable:
        array = type.contents_array()
        return (
            self._seen.setdefault(type, (Variable(self, "result", type),))[0]
            if array.dtype == object
            else self.literal(array)
        )

    @staticmethod
    def _can_fold(op: Op, operands: Operands, results: Sequence[TensorType]) -> bool:
        budget = _FOLDED_GROWTH
        for role, operand in op.schema.paired(operands):
            if role.use == "type" and type_of(operand).static_shape is not None:
                continue
            if not is_stored(operand):
                return False
            budget += array_of(operand).size
        return all(result.static_shape is not None and math.prod(result.static_shape) <= budget for result in results)


def _array_or_zeros(x: Variable) -> Array:
    """Zeros stand in for an operand of which only the type counts."""
    return array_of(x) if is_stored(x) else derive(np.broadcast_to, x.dtype.type(0), type_of(x).static_shape or ())


def _input_buffers(
    program: Program, shapes: Sequence[tuple[int, ...]]
) -> tuple[list[Buffer], dict[Atom, tuple[int, int]]]:
    """A declared number stays a number. Every other size becomes a symbol, one for all placeholder axes of one name."""
    symbols: dict[Atom, tuple[int, int]] = {}
    by_name: dict[Hashable, Size] = {}
    buffers = []
    for number, (variable, shape) in enumerate(zip(program.inputs, shapes, strict=True)):
        extents = []
        for axis, declared in enumerate(type_of(variable).sizes or [None] * len(shape)):
            named = (
                declared is not None and variable.kind == "placeholder" and isinstance(sizes.public_size(declared), str)
            )
            key = (declared, shape[axis]) if named else (number, axis, None)
            if not isinstance(declared, int) and key not in by_name:
                symbols[atom := Symbol(f"n{len(symbols)}")] = number, axis
                by_name[key] = atom.size()
            extents.append(declared if isinstance(declared, int) else by_name[key])
        buffers.append(Buffer(variable.dtype, tuple(extents), "input"))
    return buffers, symbols


def lower(work: Compilation) -> None:
    """Raises StageBreakError at the first node whose sizes the shapes of the inputs do not determine."""
    program = work.program
    work.inputs, work.symbols = _input_buffers(program, work.shapes)
    work.assumptions = Assumptions({atom: work.shapes[at][axis] for atom, (at, axis) in work.symbols.items()})
    trace = _Lowering(work.tiling, work.rules)
    homes = dict(zip(program.inputs, work.inputs, strict=True))
    twins: dict[Variable, Variable] = {}
    for variable in (*program.stored, *program.updates):
        assert is_stored(variable)
        if variable.kind == "constant":
            twins[variable] = trace.literal(array_of(variable))
        else:
            homes[variable] = Buffer(variable.dtype, array_of(variable).shape, "array", array_of(variable))
    for variable, buffer in homes.items():
        twins[variable] = trace.bind(TensorType(buffer.dtype, buffer.shape), values.leaf(buffer))

    token = references.current.set(work.references)
    try:
        with work.assumptions.active():
            for node in program.nodes:
                results = trace.replay(node, map_operands(twins.__getitem__, node.operands))
                for variable, result in zip(node.outputs, results, strict=True):
                    twins.setdefault(variable, result)
        work.gate = None if program.gate is None else trace.value(twins[program.gate])
        work.updates = {homes[target]: trace.value(twins[new]) for target, new in program.updates.items()}
        work.outputs = [trace.value(twins[variable]) for variable in program.outputs]
    finally:
        references.current.reset(token)
