"""Changes the dtypes of a whole graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError, OpError
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.graph import GraphData
from unfreeze.core.program import Program
from unfreeze.core.traits import Trait
from unfreeze.core.variable import (
    Node,
    Variable,
    array_of,
    graph_of,
    is_stored,
    map_operands,
    type_of,
)
from unfreeze.core.walk import nodes_between
from unfreeze.ops.quantized.narrowing import narrow_cast
from unfreeze.ops.quantized.quantization import quantize
from unfreeze.passes.copying import Copier, with_dtypes
from unfreeze.passes.weights import WeightFinder

_STANDS_FOR_INFINITY = 1e9
_HALVES = ("float16", "bfloat16")


def convert(source: GraphData, wanted: Any) -> GraphData:
    floats: DType | None = None
    try:
        if isinstance(wanted, Mapping):
            table = {dtypes.as_dtype(old): dtypes.as_dtype(new) for old, new in wanted.items()}
        elif dtypes.is_float(new := dtypes.as_dtype(wanted)):
            table, floats = {}, new
        else:
            raise ValueError(f"expected a float dtype, or a mapping from old dtypes to new ones, got {new}")
    except ValueError as error:
        raise GraphError(f"astype: {error}") from None
    if source.run_counter is not None and dtypes.INT64 in table:
        raise GraphError("cannot convert int64 in a graph with random ops, whose seeds need all 64 bits")

    def converted(dtype: DType) -> DType:
        return floats if floats is not None and dtypes.is_float(dtype) else table.get(dtype, dtype)

    return with_dtypes(source, converted, saturated(source, converted))


def saturated(graph: GraphData, converted: Callable[[DType], DType]) -> dict[Variable, Array]:
    """For masks, limits and epsilons that their new dtype cannot hold: the nearest values that it can.

    Weights and other large values are left out, so that converting them still fails.
    """
    finfo: Any = ml_dtypes.finfo  # some releases have no types
    finder, changed = functools.cache(lambda: WeightFinder(graph)), {}
    for item in graph.of_kind("constant"):
        array, dtype = array_of(item), converted(item.dtype)
        is_narrowed = (
            dtypes.is_float(item.dtype)
            and dtypes.is_float(dtype)
            and dtype != item.dtype
            and dtype.itemsize <= item.dtype.itemsize
        )
        if not is_narrowed or not isinstance(array, np.ndarray) or item in graph.baked:
            continue
        largest, least = float(finfo(dtype).max), float(finfo(dtype).smallest_subnormal)
        size = np.abs(array.astype(np.float64))
        vast = np.isfinite(size) & (size > largest) & (size >= _STANDS_FOR_INFINITY)
        tiny = (size > 0) & (size < least) & (array.size == 1)
        if (vast.any() or tiny.any()) and not finder().is_weight(item):
            changed[item] = np.where(vast | tiny, np.sign(array) * np.clip(size, least, largest), array)
    return changed


def is_half(x: Variable) -> bool:
    return x.dtype.itemsize == 2 and x.dtype.name in _HALVES


def working_dtype(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtype.name in _HALVES else dtype


def widened(x: Variable) -> Variable:
    return _as_dtype(x, working_dtype(x.dtype))


def _as_dtype(x: Variable, dtype: DType) -> Variable:
    return x if x.dtype == dtype else ops.cast(x, dtype)


class _Widening(Copier):
    """Computes in float32 what was float16 or bfloat16."""

    def add_node(self, node: Node) -> None:
        if not self._rests_on_dtypes(node):
            with suppress(GraphError, OpError):
                return super().add_node(node)
        operands = map_operands(lambda x: _as_dtype(self.twins[x], x.dtype), node.operands)
        with self.target.naming_nodes(node.name):
            results = self.target.apply(node.op, operands, node.attributes)
        self.twins.update(
            {old: widened(new) for old, new in zip(node.outputs, results, strict=True) if old not in self.twins}
        )

    def _rests_on_dtypes(self, node: Node) -> bool:
        return False


class _WideningBetweenOps(_Widening):
    """Rounds where the graph says so itself: in casts, in quantisers, and in random draws, whose range counts."""

    def _rests_on_dtypes(self, node: Node) -> bool:
        is_draw = any(role.is_seed for role in node.op.schema.roles)
        rounds = (
            node.op.has(Trait.CONVERTS) and is_half(node.outputs[0]) and node.inputs[0].dtype != node.outputs[0].dtype
        )
        return is_draw or rounds or node.op in (quantize, narrow_cast)


def in_float32(
    source: GraphData, outputs: Sequence[Variable], read: Callable[[Variable, Variable], Variable]
) -> tuple[GraphData, dict[Variable, Variable]]:
    """A private copy for training, which never rounds to float16 or bfloat16, and the twin of each variable.

    Inputs and stored arrays keep their dtypes. `read(variable, stored twin)` gives what a stored one counts as.
    """
    inputs = [item for item in source.variables.values() if item.kind == "placeholder"]
    stored = list(filter(is_stored, source.variables.values()))
    copier, ends = _widened_copy(_Widening, inputs, stored, nodes_between((), outputs), read)
    return copier.target, copier.twins | {item: ends[item] for item in inputs}


def with_float32_between_ops(program: Program) -> Program:
    """Float16 and bfloat16 are only how inputs, weights and results are stored. Squares and sums would overflow."""
    halves = [item for node in program.nodes for item in (*node.inputs, *node.outputs) if is_half(item)]
    if not any(item.kind == "result" for item in halves) or any(type_of(item).containers for item in halves):
        return program
    stored = list(dict.fromkeys([*program.stored, *program.updates]))
    copier, ends = _widened_copy(_WideningBetweenOps, program.inputs, stored, program.nodes, lambda _, x: widened(x))

    def result(x: Variable) -> Variable:
        return ends[x] if x in ends else _as_dtype(copier.twins[x], x.dtype)

    return Program(
        [ends[item] for item in program.inputs],
        list(map(result, program.outputs)),
        {ends[old]: result(new) for old, new in program.updates.items()},
        None if program.gate is None else result(program.gate),
    )


def _widened_copy(
    kind: type[_Widening],
    inputs: Sequence[Variable],
    stored: Sequence[Variable],
    nodes: Sequence[Node],
    read: Callable[[Variable, Variable], Variable],
) -> tuple[_Widening, dict[Variable, Variable]]:
    """The copier, and the twins of the inputs and stored variables in their own dtypes."""
    target = GraphData()
    target.reserved_names = {item.name for item in (*inputs, *stored, *(x for node in nodes for x in node.outputs))}
    ends = {item: target.add_placeholder(item.name, type_of(item)) for item in inputs}
    ends |= {item: target.add_stored(item.name, item.kind, array_of(item)) for item in stored}
    copier = kind(graph_of(nodes[0].outputs[0]) if nodes else target, target, dtype=working_dtype)
    copier.twins = {item: widened(ends[item]) for item in inputs} | {item: read(item, ends[item]) for item in stored}
    for node in nodes:
        copier.add_node(node)
    return copier, ends
