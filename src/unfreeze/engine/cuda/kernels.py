"""Makes kernels of the groups that the compiler fused, and of index checks and scatters.

A task is one element or one row. Tasks that reduce get a team of threads each.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from unfreeze.core import sizes
from unfreeze.core.dtypes import BOOL, INT64
from unfreeze.core.sizes import Atom, Size
from unfreeze.engine.compiler.ir import loops
from unfreeze.engine.compiler.ir.groups import Group, Placement, Stage, counters_over
from unfreeze.engine.compiler.ir.loops import (
    Apply,
    Buffer,
    Const,
    Counter,
    Expr,
    Index,
    Let,
    Load,
    Loop,
    Position,
    Reduce,
    Require,
    Statement,
    Store,
    Temp,
    flat_offset,
    unflatten,
)
from unfreeze.engine.compiler.ir.plans import IndexCheck, ScatterAdd
from unfreeze.engine.compiler.ir.values import Read, Value, loaded_index
from unfreeze.engine.compiler.passes.nests import checked_position, grid, pointwise_body
from unfreeze.engine.cuda import launches
from unfreeze.engine.cuda.emitter import AtomicAdd, Emitter
from unfreeze.engine.cuda.launches import DeviceKernel, typical

_SHORT_REDUCTION = 32
"""Up to this many terms down a column are not worth a team."""


def _thread_for_each(task: Counter, body: Sequence[Statement], gated: bool = False) -> DeviceKernel:
    emitter = Emitter()
    emitter.needs_success = gated
    position = emitter.define(task, "I", f"(I)blockIdx.x * {launches.BLOCK} + (I)threadIdx.x")
    emitter.line(f"if ({position} >= {emitter.index(task.extent)}) return;")
    emitter.statements(body)
    return DeviceKernel(emitter.finish(launches.BLOCK), launches.by_threads, (task.extent,))


def _team_for_each(task: Counter, body: Sequence[Statement], length: Size, rows: bool, gated: bool) -> DeviceKernel:
    """Teams past the last task repeat it and store nothing, because every thread must reach every barrier."""
    within, between = "xy" if rows else "yx"
    emitter = Emitter(within)
    emitter.needs_success = gated
    emitter.line(f"const I team = (I)blockIdx.x * (I)blockDim.{between} + (I)threadIdx.{between};")
    emitter.line(f"const bool live = team < {emitter.index(task.extent)};")
    emitter.define(task, "I", f"live ? team : {emitter.index(task.extent - 1)}")
    for statement in body:
        if isinstance(statement, Let):
            emitter.statements([statement])
        else:
            with emitter.block("if (live)" if isinstance(statement, Loop) else f"if (live && threadIdx.{within} == 0)"):
                emitter.statements([statement])
    layout = launches.by_rows if rows else launches.by_columns
    return DeviceKernel(emitter.finish(launches.LARGEST_BLOCK), layout, (task.extent, length))


def _term_at(reduction: Reduce, position: Size) -> Expr:
    index = unflatten(position, [counter.extent for counter in reduction.counters])
    return loops.rewrite(reduction.term, dict(zip(reduction.counters, index, strict=True)))


def _with_one_counter(stage: Stage) -> Stage:
    if not isinstance(stage.expr, Reduce) or len(stage.expr.counters) == 1:
        return stage
    counter = Counter("r", stage.expr.terms)
    return replace(stage, expr=replace(stage.expr, counters=(counter,), term=_term_at(stage.expr, counter.size())))


def group_kernels(group: Group, placement: Placement, examples: Mapping[Atom, int], gated: bool) -> list[DeviceKernel]:
    first, *others = group.stages
    if isinstance(first.expr, Reduce):
        results, terms = max(typical(sizes.product(first.shape), examples), 1), typical(first.expr.terms, examples)
        parts = min(terms // 4096, 512 // results) if first.reduces_rows else min(terms // 128, 2**15 // results)
        if parts >= 4:
            partial, total = _in_parts(first, parts)
            return [
                _group_kernel(Group.starting_with(partial), Placement({partial.buffer}, {}), gated),
                _group_kernel(replace(group, stages=[total, *others]), placement, gated),
            ]
    return [_group_kernel(group, placement, gated)]


def _in_parts(stage: Stage, parts: int) -> tuple[Stage, Stage]:
    """A long reduction with few results, as two, so that it fills the GPU without atomics."""
    reduction = stage.expr
    assert isinstance(reduction, Reduce)
    terms = reduction.terms

    def joined(results: Index, part: Size) -> Index:
        return (*results, part) if stage.reduces_rows else (part, *results)

    buffer = Buffer(reduction.dtype, joined(stage.shape, parts))
    counters, index = counters_over(buffer.shape)
    results, part = (index[:-1], index[-1]) if stage.reduces_rows else (index[1:], index[0])
    step = Counter("step", sizes.ceildiv(terms, parts))
    position = part * step.extent + step.size()
    # Through a counter of its own, the algebra still knows that the position lies inside.
    inside = Counter("inside", terms)
    values: dict[Atom, Size] = dict(zip((*stage.counters, inside), (*results, position), strict=True))
    term = loops.rewrite(_term_at(reduction, inside.size()), values)
    term = loops.guarded(((position, terms),), term, reduction.neutral)
    partial = Stage(buffer, counters, replace(reduction, counters=(step,), term=term), stage.reduces_rows)
    which = Counter("part", parts)
    offset = flat_offset(joined(tuple(counter.size() for counter in stage.counters), which.size()), buffer.shape)
    return partial, replace(stage, expr=replace(reduction, counters=(which,), term=Load(buffer.dtype, buffer, offset)))


def _group_kernel(group: Group, placement: Placement, gated: bool) -> DeviceKernel:
    if not group.is_one_loop():
        return _row_by_row(group, placement, gated)
    first = group.stages[0]
    task, index = grid(*first.shape)
    binding: dict[Atom, Size] = dict(zip(first.counters, index, strict=True))
    terms = first.expr.terms if isinstance(first.expr, Reduce) else 0
    if isinstance(terms, int) and terms <= _SHORT_REDUCTION:
        return _thread_for_each(task, pointwise_body(group.stages, lambda stage: binding, placement), gated)
    body = pointwise_body(list(map(_with_one_counter, group.stages)), lambda stage: binding, placement)
    return _team_for_each(task, body, terms, rows=False, gated=gated)


def _row_by_row(group: Group, placement: Placement, gated: bool) -> DeviceKernel:
    """A row that only this group reads is computed again where it is read, which costs less than memory would."""
    task, index = grid(*group.rows)
    counters = group.stages[0].counters[: len(index)]
    binding: dict[Atom, Size] = dict(zip(counters, index, strict=True))
    row = flat_offset([counter.size() for counter in counters], group.rows)
    scalars: dict[Buffer, Temp] = {}
    rows: dict[Buffer, Stage] = {}

    def resolved(expr: Expr, own_column: Size | None) -> Expr:
        @functools.cache
        def element(buffer: Buffer, offset: Size) -> Expr:
            if buffer not in rows:
                return scalars.get(buffer) or Load(buffer.dtype, buffer, offset)
            inner = rows[buffer].counters[-1]
            column = offset - row * inner.extent
            if column == own_column and buffer in placement.needed:  # this very thread stored it
                return Load(buffer.dtype, placement.home(buffer), offset)
            again = loops.rewrite(rows[buffer].expr, {inner: column})
            return element(again.buffer, again.offset) if isinstance(again, Load) else again

        return loops.rewrite(expr, binding, lambda load: element(load.buffer, load.offset))

    body: list[Statement] = []
    last: list[Statement] = []
    length: Size = 1
    for stage in map(_with_one_counter, group.stages):
        home, offset = placement.home(stage.buffer), sizes.substitute(stage.offset, binding)
        if stage.shape == group.rows:
            along = stage.expr.counters[0] if isinstance(stage.expr, Reduce) else None
            body.append(Let(temp := Temp(home.dtype), resolved(stage.expr, along.size() if along else None)))
            scalars[stage.buffer] = temp
            last += [Store(home, offset, temp)] if stage.buffer in placement.needed else []
        else:
            along = stage.counters[-1]
            if stage.buffer in placement.needed:
                if not (body and isinstance(loop := body[-1], Loop) and loop.counter == along):
                    body.append(loop := Loop(along, []))
                loop.body.append(Store(home, offset, resolved(stage.expr, along.size())))
            rows[stage.buffer] = stage
        length = sizes.maximum(length, along.extent if along else 1)
    return _team_for_each(task, body + last, length, rows=True, gated=gated)


def fill_kernel(target: Buffer, element: Callable[[Index], Expr], gated: bool) -> DeviceKernel:
    task, index = grid(*target.shape)
    return _thread_for_each(task, [Store(target, task.size(), element(index))], gated)


def gate_kernel(gate: Buffer) -> DeviceKernel:
    return _thread_for_each(Counter("task", 1), [Require(Load(BOOL, gate, 0), Const(INT64, 0))])


def index_check_kernel(value: Value, target: Buffer, read: Read) -> DeviceKernel:
    """The status word gets the place of the first bad index, and `target` keeps that index as it was given."""
    task, index = grid(*value.shape)
    assert isinstance(value.plan, IndexCheck)
    wide, position, good = checked_position(value.plan, read(value.inputs[0], index))
    store = Store(target, task.size(), Apply(INT64, "where", (good, position, wide)))
    return _thread_for_each(task, [store, Require(good, Position(INT64, task.size()))])


def scatter_add_kernel(value: Value, target: Buffer, read: Read) -> DeviceKernel:
    """Adds to `target`, which already holds the start value."""
    _, checked, updates = value.inputs
    assert isinstance(value.plan, ScatterAdd)
    axis, end = value.plan.axis, value.plan.axis + len(checked.shape)
    task, index = grid(*value.shape[:axis], *checked.shape, *value.shape[axis + 1 :])
    offset = flat_offset((*index[:axis], loaded_index(read, checked, index[axis:end]), *index[end:]), value.shape)
    return _thread_for_each(task, [AtomicAdd(target, offset, read(updates, index))])
