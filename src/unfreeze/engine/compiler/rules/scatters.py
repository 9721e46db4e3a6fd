"""Lowers `scatter_add`. In a large table, as an embedding has, rows that no index names are never written or read."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unfreeze.core import dtypes
from unfreeze.engine.compiler import values
from unfreeze.engine.compiler.loops import Const, Expr, Index, guarded
from unfreeze.engine.compiler.rules import Site, checked_indices, loaded_index, rule
from unfreeze.engine.compiler.values import Cost, Read, Value

_LARGE_TABLE = 2**18
_SHORTEST_ROW = 16


@dataclass
class ScatterAdd:
    """A plan: the inputs are the start value, checked indices and the updates."""

    axis: int


class RowScatter(ScatterAdd):
    """Only the rows that the indices name need to get their start value, as no other is read."""


def _scattered(start: Value, checked: Value, updates: Value, plan: ScatterAdd) -> Value:
    return Value(start.dtype, start.shape, (start, checked, updates), access="moved", plan=plan)


def _filled(number: int, shape: values.Shape) -> Value:
    return values.broadcast(values.constant(np.array(number, dtypes.INT64)), shape)


@rule("scatter_add")
def _scatter_add(site: Site, x: Value, indices: Value, updates: Value, axis: int) -> Value:
    axis %= len(x.shape)
    rows, size, start = x.shape[axis], x.size, values.uniform_value(x)
    checked = checked_indices(site, indices, rows, from_end=True)
    is_table = isinstance(size, int) and isinstance(rows, int) and size >= max(_LARGE_TABLE, _SHORTEST_ROW * rows)
    if not is_table or axis != 0 or start is None:
        return _scattered(x, checked, updates, ScatterAdd(axis))

    total = _scattered(x, checked, updates, RowScatter(0))
    uses = _scattered(_filled(0, (rows,)), checked, _filled(1, checked.shape), ScatterAdd(0))

    def element(read: Read, index: Index) -> Expr:
        is_used = loaded_index(read, uses, index[:1]) - 1, checked.size
        return guarded((is_used,), read(total, index), Const(x.dtype, start))

    return Value(x.dtype, x.shape, (total, uses), element, Cost.FREE)
