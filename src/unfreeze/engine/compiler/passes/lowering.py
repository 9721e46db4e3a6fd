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
from unfreeze.engine import progress
from unfreeze.engine.compiler.ir import references, values
from unfreeze.engine.compiler.ir.loops import Buffer
from unfreeze.engine.compiler.ir.plans import KernelCall, StageBreakError
from unfreeze.engine.compiler.ir.references import derive
from unfreeze.engine.compiler.ir.values import Value
from unfreeze.engine.compiler.passes.long_rows import LongRows
from unfreeze.engine.compiler.passes.pipeline import Compilation
from unfreeze.engine.compiler.passes.twin_loops import joined_body
from unfreeze.engine.compiler.rules.decoding import is_decodable
from unfreeze.engine.compiler.rules.movement import size_table
from unfreeze.engine.compiler.rules.registry import NARROW_RULES, Rule, Site, Tiling
from unfreeze.ops.control.flow_nodes import ControlFlow, cond_node, scan_node

_FOLDED_GROWTH = 4096
"""Folding may make a constant larger than its operands only up to this many elements."""
_FOLDED_INDICES = 2**16
"""The same for int64, in which exporters spell out the coordinates of a slice."""
_DECODERS = ("cast", "dequantize", "unpack_fields")
_VIEWS = ("reshape", "expand_dims", "squeeze", "check_shape", "transpose", "slice")


class _Lowering(Trace):
    def __init__(self, tiling: Tiling, rules: Mapping[str, Rule], long_rows: LongRows | None) -> None:
        super().__init__()
        self.node: Node
        self._tiling, self._rules, self._long_rows = tiling, rules, long_rows
        self._values: dict[Variable, Value] = {}
        self._seen: dict[Hashable, tuple[Variable, ...]] = {}
        self._unfolded: dict[Variable, tuple[Op, Operands, Attributes]] = {}
        """Constants that stay narrow, with the calls that would fold them."""
        self._scans: dict[Variable, list[tuple[Operands, Value, KernelCall, tuple[Variable, ...]]]] = {}
        """By their first operand."""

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

    def known_vector(self, type: TensorType) -> Variable:
        return self._from_contents(type)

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
        if op.name == "cast" and operands[0].dtype == attributes["dtype"]:
            return operands
        if op is cond_node and (taken := type_of(operands[0]).contents) is not None and len(taken) == 1:
            return tuple(attributes["then" if taken[0] else "otherwise"].replay(self, operands[1]))
        key = (op, operands, self.node if op.name == "barrier" else repr(attributes))
        if key not in self._seen:
            self._seen[key] = (self._expand if isinstance(op, Composite) else self._lower)(op, operands, attributes)
        return self._seen[key]

    def _expand(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        """A rule gives the first result. Any others come from the body."""
        assert isinstance(op, Composite)
        shortcut = (op.name in self._rules and self._by_rule(op, operands, attributes)) or ()
        if shortcut and not op.schema.returns_many:
            return shortcut
        return (*shortcut, *op.expand(operands, attributes)[len(shortcut) :])

    def _is_constant(self, operands: Operands) -> bool:
        return all(x in self._unfolded or is_stored(x) for x in flatten(operands))

    def _stays_narrow(self, op: Op, operands: Operands, result: TensorType) -> bool:
        """Whether to leave the widening of a weight to the kernels that read it, on a back end that has such."""
        if op.name != "cast" or "dequantize" not in self._rules or result.dtype != dtypes.FLOAT32:
            return False
        (x,) = operands
        is_weight = is_stored(x) and result.ndim > 1 and array_of(x).size > _FOLDED_GROWTH
        return is_weight and x.dtype.itemsize <= 2 and is_decodable(x.dtype)

    def _folded(self, x: Variable) -> Variable:
        if x not in self._unfolded:
            return x
        op, operands, attributes = self._unfolded[x]
        arrays = map_operands(lambda operand: array_of(self._folded(operand)), operands)
        return self.literal(references.fold(op, arrays, attributes)[0])

    def _by_rule(
        self, op: Op, operands: Operands, attributes: Attributes, results: Sequence[TensorType] = ()
    ) -> tuple[Variable] | None:
        types = map_operands(type_of, operands)
        results = results or op.infer(types, attributes)
        dtypes_used = [item.dtype for item in (*flatten(types), *results)]
        is_served = is_decodable if op.name in NARROW_RULES else values.has_arithmetic
        if op.name not in self._rules or not all(map(is_served, dtypes_used)):
            return None
        value = self._rules[op.name](
            Site(results[0], types, self.node, self._tiling), *map_operands(self.value, operands), **attributes
        )
        if value is None:
            return None
        result = self.bind(results[0], value)
        if op.name in (*_DECODERS, *_VIEWS) and self._is_constant(operands):
            self._unfolded[result] = op, operands, attributes
        return (result,)

    def _lower(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        types = map_operands(type_of, operands)
        results = op.infer(types, attributes)
        if any(result.sizes is None or not result.is_plain for result in results):
            raise DataDependentSizeError
        if not all(item.is_plain for item in flatten(types)):
            raise DataDependentSizeError
        if all(result.contents is not None for result in results) and not isinstance(op, ControlFlow):
            return tuple(map(self._from_contents, results))
        # Arithmetic on weights alone is done once, and a loop's body or a NumPy kernel needs floats.
        if op.name not in self._rules or (op.name not in _VIEWS and self._is_arithmetic_on_weights(op, operands)):
            operands = self._with_folded_values(op, operands)
        can_fold = not isinstance(op, ControlFlow) and self._can_fold(op, operands, results)
        if can_fold and not self._stays_narrow(op, operands, results[0]):
            return tuple(map(self.literal, references.fold(op, map_operands(_array_or_zeros, operands), attributes)))
        if op.name == "matmul" and self._long_rows and (blocked := self._long_rows.product(op, *operands)) is not None:
            return (blocked,)
        if lowered := self._by_rule(op, operands, attributes, results):
            if self._long_rows:
                self._long_rows.note(op, operands, attributes, lowered[0])
            return lowered
        if op is scan_node and (shared := self._from_earlier_scan(operands, attributes, results)):
            return shared
        inputs, constants = map_operands(self.value, operands), list(map(stored_value, flatten(operands)))
        plan = KernelCall(op, inputs, attributes, constants, self.node, [])
        call = Value(dtypes.BOOL, (0,), tuple(flatten(inputs)), plan=plan)
        outputs = self._results_of(call, plan, results)
        if op is scan_node:
            self._scans.setdefault(operands[0][0], []).append((operands, call, plan, outputs))
        return outputs

    def _results_of(self, call: Value, plan: KernelCall, types: Sequence[TensorType]) -> tuple[Variable, ...]:
        buffers = [Buffer(type.dtype, type.shape) for type in types]
        plan.results += buffers
        return tuple(
            self.bind(type, Value(buffer.dtype, buffer.shape, (call,), buffer=buffer))
            for type, buffer in zip(types, buffers, strict=True)
        )

    def _from_earlier_scan(
        self, operands: Operands, attributes: Attributes, results: Sequence[TensorType]
    ) -> tuple[Variable, ...] | None:
        """Lets a scan of the same recurrence stack this one's results too."""
        carried = attributes["carried"]
        for earlier, call, plan, outputs in self._scans.get(operands[0][0], ()):
            if (body := joined_body(earlier, plan.attributes, operands, attributes)) is not None:
                plan.attributes = {**plan.attributes, "body": body}
                return *outputs[:carried], *self._results_of(call, plan, results[carried:])
        return None

    def _is_arithmetic_on_weights(self, op: Op, operands: Operands) -> bool:
        read = tuple(x for role, x in op.schema.paired(operands) if role.use != "type")
        return self._is_constant(read)

    def _with_folded_values(self, op: Op, operands: Operands) -> Operands:
        read = {x for role, x in op.schema.paired(operands) if role.use != "type"}
        return map_operands(lambda x: self._folded(x) if x in read else x, operands)

    def _from_contents(self, type: TensorType) -> Variable:
        array = type.contents_array()
        return (
            self._seen.setdefault(type, (Variable(self, "result", type),))[0]
            if array.dtype == object
            else self.literal(array)
        )

    @staticmethod
    def _can_fold(op: Op, operands: Operands, results: Sequence[TensorType]) -> bool:
        budget = _FOLDED_INDICES if all(result.dtype == dtypes.INT64 for result in results) else _FOLDED_GROWTH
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
    trace = _Lowering(work.tiling, work.rules, LongRows() if work.has_quick_loops else None)
    homes = dict(zip(program.inputs, work.inputs, strict=True))
    twins: dict[Variable, Variable] = {}
    for variable in (*program.stored, *program.updates):
        assert is_stored(variable)
        if variable.kind == "constant":
            twins[variable] = trace.literal(array_of(variable))
        else:
            homes[variable] = Buffer(variable.dtype, array_of(variable).shape, "array", array_of(variable))
    for variable, buffer in homes.items():
        leaf = values.leaf(buffer)
        leaf.is_invariant = variable in work.invariant
        leaf.is_stack = work.points_into_inputs and buffer.home == "input" and not leaf.is_invariant
        twins[variable] = trace.bind(TensorType(buffer.dtype, buffer.shape), leaf)

    token = references.current.set(work.references)
    try:
        with work.assumptions.active():
            for number, node in enumerate(program.nodes):
                progress.report("node", number, len(program.nodes))
                results = trace.replay(node, map_operands(twins.__getitem__, node.operands))
                for variable, result in zip(node.outputs, results, strict=True):
                    twins.setdefault(variable, result)
        work.gate = None if program.gate is None else trace.value(twins[program.gate])
        work.updates = {homes[target]: trace.value(twins[new]) for target, new in program.updates.items()}
        work.outputs = [trace.value(twins[variable]) for variable in program.outputs]
    finally:
        references.current.reset(token)
