"""Rows too short to fill a vector, such as points in space. Each lane takes a row, and the row is unrolled."""

from __future__ import annotations

import functools
import itertools

from unfreeze.core import sizes
from unfreeze.core.sizes import Atom, Size
from unfreeze.engine.compiler.ir import loops
from unfreeze.engine.compiler.ir.groups import Group, Placement
from unfreeze.engine.compiler.ir.loops import (
    Apply,
    Buffer,
    Counter,
    Expr,
    Kernel,
    Let,
    Load,
    Loop,
    Reduce,
    Statement,
    StoreRow,
    Temp,
)
from unfreeze.engine.compiler.passes.nests import cost, grid, is_flat

_LONGEST_ROW = 6
_LARGEST_BODY = 1500
_ROWS_PER_TASK = 256


class _UnevenReadError(Exception):
    """A member reads another at a place that only the data can tell."""


def short_rows_kernel(group: Group, placement: Placement, lanes: int) -> Kernel | None:
    """None if the group is better served by vectors along its rows."""
    depth = len(group.rows)
    lengths = [sizes.product(stage.shape[depth:]) for stage in group.stages]
    reduced = [c.extent for stage in group.stages if isinstance(stage.expr, Reduce) for c in stage.expr.counters]
    if not depth or not all(isinstance(length, int) and 0 < length <= _LONGEST_ROW for length in (*lengths, *reduced)):
        return None
    work = sum(length * cost(stage.expr) for length, stage in zip(lengths, group.stages, strict=True))
    if not isinstance(work, int) or work > _LARGEST_BODY or (group.is_one_loop() and is_flat(group.stages)):
        return None
    task, (*outer, block) = grid(*group.rows[:-1], sizes.ceildiv(group.rows[-1], _ROWS_PER_TASK))
    row = Counter("j", group.rows[-1])
    try:
        body = _unrolled(group, placement, (*outer, row.size()))
    except _UnevenReadError:
        return None
    start = block * _ROWS_PER_TASK
    loop = Loop(row, body, start, sizes.minimum(start + _ROWS_PER_TASK, row.extent), lanes)
    return Kernel(task, [loop], sizes.minimum(row.extent, _ROWS_PER_TASK) * work)


def _unrolled(group: Group, placement: Placement, at: loops.Index) -> list[Statement]:
    row = loops.flat_offset(at, group.rows)
    elements: dict[Buffer, list[Temp]] = {}
    lets: list[Statement] = []
    stores: list[Statement] = []

    def evaluate(expr: Expr, binding: dict[Atom, Size]) -> Expr:
        def redirect(load: Load) -> Expr:
            if load.buffer not in elements:
                return load
            place = sizes.substitute(load.offset, binding) - row * len(elements[load.buffer])
            if not isinstance(place, int) or not 0 <= place < len(elements[load.buffer]):
                raise _UnevenReadError
            return elements[load.buffer][place]

        if not isinstance(expr, Reduce):
            return loops.rewrite(expr, binding, redirect)
        points = itertools.product(*(range(counter.extent) for counter in expr.counters))  # type: ignore[arg-type]
        terms = [evaluate(expr.term, binding | dict(zip(expr.counters, point, strict=True))) for point in points]
        return functools.reduce(lambda a, b: Apply(expr.dtype, expr.function, (a, b)), terms)

    for stage in group.stages:
        temps = []
        for point in itertools.product(*map(range, stage.shape[len(at) :])):  # type: ignore[arg-type]
            binding: dict[Atom, Size] = dict(zip(stage.counters, (*at, *point), strict=True))
            temps.append(Temp(stage.buffer.dtype))
            lets.append(Let(temps[-1], evaluate(stage.expr, binding)))
        if stage.buffer in placement.needed:
            stores.append(StoreRow(placement.home(stage.buffer), row * len(temps), temps))
        elements[stage.buffer] = temps
    return lets + stores
