"""Lowers scatters. In a large table, as an embedding has, rows that no index names are never written or read."""

from __future__ import annotations

import numpy as np

from unfreeze.core import dtypes
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Const, Expr, Index, guarded
from unfreeze.engine.compiler.ir.plans import RowScatter, ScatterAdd, ScatterSet
from unfreeze.engine.compiler.ir.values import Cost, Read, Value, loaded_index
from unfreeze.engine.compiler.rules.movement import checked_indices
from unfreeze.engine.compiler.rules.registry import Site, rule

_LARGE_TABLE = 2**18
_SHORTEST_ROW = 16


def _scattered(start: Value, checked: Value, updates: Value, plan: ScatterAdd) -> Value:
    return Value(start.dtype, start.shape, (start, checked, updates), access="moved", plan=plan)


def _filled(number: int, shape: values.Shape) -> Value:
    return values.broadcast(values.constant(np.array(number, dtypes.INT64)), shape)


@rule("combine_rows")
def _combine_rows(site: Site, x: Value, rows: Value, updates: Value, mode: str) -> Value | None:
    if mode != "set":
        return None
    return _scattered(x, checked_indices(site, rows, x.shape[0], from_end=False), updates, ScatterSet(0))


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
