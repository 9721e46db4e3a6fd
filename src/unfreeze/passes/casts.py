"""Changes the dtypes of a whole graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError, OpError
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Node, Variable, array_of, is_stored, map_operands, producer, stored_value, type_of
from unfreeze.core.walk import nodes_between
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
    return with_dtypes(
        source, lambda dtype: floats if floats is not None and dtypes.is_float(dtype) else table.get(dtype, dtype)
    )


def saturate_constants(graph: GraphData, dtype: Any) -> list[Variable]:
    """Moves masks, limits and epsilons that `dtype` cannot hold to the nearest that it can, and returns them.

    Weights and other large values stay as they are, so that converting them still fails.
    """
    finfo: Any = ml_dtypes.finfo  # some releases have no types
    limits, finder, changed = finfo(dtypes.as_dtype(dtype)), WeightFinder(graph), []
    largest, least = float(limits.max), float(limits.smallest_subnormal)
    for item in graph.of_kind("constant"):
        array = stored_value(item)
        if not isinstance(array, np.ndarray) or not dtypes.is_float(item.dtype) or item in graph.baked:
            continue
        if item.dtype.itemsize < limits.dtype.itemsize or finder.is_weight(item):
            continue
        size = np.abs(array.astype(np.float64))
        vast = np.isfinite(size) & (size > largest) & (size >= _STANDS_FOR_INFINITY)
        tiny = (size > 0) & (size < least) & (array.size == 1)
        if vast.any() or tiny.any():
            item.value = np.where(vast | tiny, np.sign(array) * np.clip(size, least, largest), array)
            changed.append(item)
    return changed


def is_half(x: Variable) -> bool:
    return x.dtype.name in _HALVES


def working_dtype(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtype.name in _HALVES else dtype


def widened(x: Variable) -> Variable:
    return ops.cast(x, dtypes.FLOAT32) if is_half(x) else x


def in_float32(
    source: GraphData, outputs: Sequence[Variable], read: Callable[[Variable, Variable], Variable]
) -> tuple[GraphData, dict[Variable, Variable]]:
    """A private copy that computes in float32 what was float16 or bfloat16, and the twin of each variable.

    Inputs and stored arrays keep their dtypes. `read(variable, stored twin)` gives what a stored one counts as.
    """
    target = GraphData()
    target.reserved_names = set(source.variables)
    copier, inputs = Copier(source, target, dtype=working_dtype), {}
    for item in source.variables.values():
        if is_stored(item):
            copier.twins[item] = read(item, target.add_stored(item.name, item.kind, array_of(item)))
        elif producer(item) is None:
            inputs[item] = target.add_placeholder(item.name, type_of(item))
            copier.twins[item] = widened(inputs[item])
    for node in nodes_between((), outputs):
        try:
            copier.add_node(node)
        except (GraphError, OpError):
            _add_unconverted(target, node, copier.twins)
    return target, copier.twins | inputs


def _add_unconverted(graph: GraphData, node: Node, twins: dict[Variable, Variable]) -> None:
    """For an op whose meaning rests on its dtypes, such as a bitcast."""
    operands = map_operands(lambda x: ops.cast(twins[x], x.dtype) if is_half(x) else twins[x], node.operands)
    with graph.naming_nodes(node.name):
        twins.update(zip(node.outputs, map(widened, graph.apply(node.op, operands, node.attributes)), strict=True))
