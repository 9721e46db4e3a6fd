"""Builds the loop nest of each group, and of the values that have a plan of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from unfreeze.core import dtypes, sizes
from unfreeze.core.sizes import Atom, Size
from unfreeze.engine.compiler.ir import loops
from unfreeze.engine.compiler.ir.groups import Group, Placement, Stage, counters_over
from unfreeze.engine.compiler.ir.loops import (
    Apply,
    Buffer,
    Const,
    Counter,
    Expr,
    Kernel,
    Let,
    Load,
    Loop,
    Position,
    Reduce,
    Require,
    Statement,
    Store,
    Temp,
    Transpose,
    flat_offset,
    guarded,
    unflatten,
)
from unfreeze.engine.compiler.ir.plans import IndexCheck, ScatterSet
from unfreeze.engine.compiler.ir.scalar_math import C_LIBRARY
from unfreeze.engine.compiler.ir.values import Read, Value, loaded_index

_DEAR = frozenset((*C_LIBRARY, "power"))
_CHUNK = 2048
_PACKED_ROWS = 16
_INTERLEAVED_VECTORS = 4
_MOST_INTERLEAVED_CHAINS = 6
"""Four copies of a longer loop take LLVM seconds."""


def grid(*extents: Size) -> tuple[Counter, loops.Index]:
    """A task counter that covers `extents`, and its position along each."""
    task = Counter("task", sizes.product(extents))
    kept = iter(unflatten(task.size(), [extent for extent in extents if extent != 1]))
    return task, tuple(0 if extent == 1 else next(kept) for extent in extents)


def block_end(start: Size, length: int, extent: Size) -> Size:
    return start + length if extent % length == 0 else sizes.minimum(start + length, extent)


def cost(expr: Expr) -> Size:
    if isinstance(expr, Reduce):
        return expr.terms * cost(expr.term)
    return sum(8 if isinstance(part, Apply) and part.function in _DEAR else 1 for part in loops.walk(expr))


def _is_polynomial(expr: Expr) -> bool:
    return isinstance(expr, Apply) and expr.function in ("exp", "expm1", "log", "log1p", "tanh", "erf")


def interleaved(loop: Loop, native_lanes: int) -> Loop:
    """`loop` over several vectors at once, if it computes a polynomial or a sum and all its indices step evenly."""
    parts = list(loops.walk(*(item.value for item in loop.body if isinstance(item, Let))))
    atoms = {atom for part in parts for size in loops.indices(part) for atom in sizes.atoms(size)}
    uneven = any(loop.counter in sizes.atoms(arg) for atom in atoms for arg in atom.args)
    chains = sum(isinstance(x, Reduce) or (_is_polynomial(x) and x.dtype == dtypes.FLOAT32) for x in parts)
    chains += sum(isinstance(x, Apply) and x.function == "to_level" for x in parts)
    is_window = any(isinstance(x, Apply) and x.function == "multiply_wide" for x in parts)  # which fills the registers
    if uneven or is_window or not 0 < chains <= _MOST_INTERLEAVED_CHAINS:
        return loop
    return replace(loop, at_once=max(_INTERLEAVED_VECTORS * native_lanes // loop.lanes, 1))


def pointwise_body(
    stages: Sequence[Stage],
    bind: Callable[[Stage], Mapping[Atom, Size]],
    placement: Placement,
    redirect: Callable[[Load], Expr] = lambda load: load,
) -> list[Statement]:
    """One element of each stage. Stores come last, so a parameter is read before it is overwritten."""
    temps: dict[Buffer, Temp] = {}
    lets: list[Statement] = []
    stores: list[Statement] = []
    for stage in stages:
        binding = bind(stage)
        value = loops.rewrite(stage.expr, binding, lambda load: temps.get(load.buffer) or redirect(load))
        temps[stage.buffer] = Temp(stage.buffer.dtype)
        lets.append(Let(temps[stage.buffer], value))
        if stage.buffer in placement.needed:
            stores.append(
                Store(placement.home(stage.buffer), sizes.substitute(stage.offset, binding), temps[stage.buffer])
            )
    return lets + stores


def lanes_for(group: Group, native_lanes: int) -> int:
    """Twice as many where the last results would otherwise fill only part of a vector."""
    last = group.stages[-1].buffer.dtype
    return 2 * native_lanes if last.itemsize <= 2 and last.kind in "iu" else native_lanes


def group_kernel(group: Group, placement: Placement, lanes: int) -> Kernel:
    lanes = lanes_for(group, lanes)
    if not group.is_one_loop():
        return _row_by_row(group, placement, lanes)
    if not group.stages[0].counters:
        return Kernel(Counter("task", 1), pointwise_body(group.stages, lambda stage: {}, placement), 1)
    return _one_loop(group.stages, placement, lanes)


def _indices(stages: Sequence[Stage]) -> list[Size]:
    return [size for expr in loops.walk(*(stage.expr for stage in stages)) for size in loops.indices(expr)]


def is_flat(stages: Sequence[Stage]) -> bool:
    """Whether no index cares where one row ends and the next begins."""
    counters = set(stages[0].counters)
    return all(
        counters.isdisjoint(sizes.atoms(size)) or counters.isdisjoint(sizes.atoms(size - stages[0].offset))
        for size in _indices(stages)
    )


def _run_in_row(stages: Sequence[Stage], lanes: int) -> int | None:
    """The length of the equal runs that make up a row, as in a tiling or merged heads, if vectors straddle them."""
    last = stages[0].counters[-1]
    divisions = {atom for size in _indices(stages) for atom in sizes.atoms(size) if isinstance(atom, sizes.Call)}
    runs = {atom.args[1] for atom in divisions if atom.function == "floordiv" and atom.args[0] == last.size()}
    run = runs.pop() if len(runs) == 1 else None
    return run if isinstance(run, int) and run >= lanes // 2 and run % lanes != 0 and last.extent % run == 0 else None


def _one_loop(stages: Sequence[Stage], placement: Placement, lanes: int) -> Kernel:
    counters, shape = stages[0].counters, stages[0].shape
    split, run = (0, None) if is_flat(stages) else (len(shape) - 1, _run_in_row(stages, lanes))
    inner = Counter("j", sizes.product(shape[split:]) if run is None else run)
    # A reduction down columns takes several vectors at once, to use whole cache lines and overlap its additions.
    terms = cost(stages[0].expr)
    is_long = stages[0].reduces and not (isinstance(terms, int) and terms < _CHUNK // 2)
    lanes, chunk = (4 * lanes, 4 * lanes) if is_long else (lanes, _CHUNK)
    runs = 1 if run is None else shape[-1] // run
    task, (*rows, which, block) = grid(*shape[:split], runs, sizes.ceildiv(inner.extent, chunk))
    along = unflatten(which * inner.extent + inner.size(), shape[split:])
    binding: dict[Atom, Size] = dict(zip(counters, (*rows, *along), strict=True))
    start = block * chunk
    stop = block_end(start, chunk, inner.extent)
    loop = Loop(inner, pointwise_body(stages, lambda stage: binding, placement), start, stop, lanes)
    work = sizes.minimum(inner.extent, chunk) * sum(cost(stage.expr) for stage in stages)
    return Kernel(task, [loop if is_long else interleaved(loop, lanes)], work, shape[:split])


def _passes(group: Group) -> list[list[Stage]]:
    """The members in order, with neighbours that one loop over the row can compute put together."""
    passes: list[list[Stage]] = []
    for stage in group.stages:
        last = passes[-1] if passes else []
        if (
            last
            and last[0].shape == stage.shape != group.rows
            and stage.reads_in_place({member.buffer for member in last})
        ):
            last.append(stage)
        else:
            passes.append([stage])
    return passes


def _row_by_row(group: Group, placement: Placement, lanes: int) -> Kernel:
    task, rows = grid(*group.rows)
    counters = group.stages[0].counters[: len(rows)]
    binding: dict[Atom, Size] = dict(zip(counters, rows, strict=True))
    row = flat_offset([counter.size() for counter in counters], group.rows)
    passes = _passes(group)
    scalars: dict[Buffer, Temp] = {}
    kept_rows: dict[Buffer, tuple[Buffer, Size]] = {}

    def redirect(load: Load) -> Expr:
        if load.buffer in kept_rows:
            buffer, shift = kept_rows[load.buffer]
            return Load(load.dtype, buffer, load.offset + shift)
        return scalars.get(load.buffer) or Load(load.dtype, placement.home(load.buffer), load.offset)

    body: list[Statement] = []
    for number, stages in enumerate(passes):
        statements = pointwise_body(stages, lambda stage: binding, placement, redirect)
        temps = [statement.temp for statement in statements if isinstance(statement, Let)]
        if stages[0].shape == group.rows:
            scalars[stages[0].buffer] = temps[0]
            body.extend(statements)
            continue
        inner = stages[0].counters[-1]
        for stage, temp in zip(stages, temps, strict=True):
            read_later = any(stage.buffer in other.reads for later in passes[number + 1 :] for other in later)
            if read_later and stage.buffer not in placement.needed:
                buffer, start = loops.scratch(stage.buffer.dtype, inner.extent)
                kept_rows[stage.buffer] = buffer, start - row * inner.extent
                statements.append(Store(buffer, start + inner.size(), temp))
        body.append(interleaved(Loop(inner, statements, lanes=lanes), lanes))
    work = sum(sizes.product(stage.shape[len(rows) :]) * cost(stage.expr) for stage in group.stages)
    return Kernel(task, body, work, group.rows)


def reads_along(expr: Expr, counter: Counter) -> bool:
    return any(isinstance(part, Load) and sizes.coefficient_of(part.offset, counter) == 1 for part in loops.walk(expr))


def stride_across(load: Expr, row: Counter, column: Counter) -> Size | None:
    """How far apart the columns lie, if it is a load that a `Transpose` can make."""
    if not (isinstance(load, Load) and load.dtype == load.buffer.dtype and load.dtype.itemsize == 4):
        return None
    stride = sizes.coefficient_of(load.offset, column)
    if stride is None or stride in (-1, 0, 1) or any(isinstance(atom, Counter) for atom in sizes.atoms(stride)):
        return None
    return stride if sizes.coefficient_of(load.offset, row) == 1 else None


def padded_element(element: Callable[[Size], Expr], panel: Size, lane: Counter, columns: Size) -> Expr:
    """A lane of a panel: `element(column)`, or zero past the last column. Only the last panel pays for the test."""
    column = panel * lane.extent + lane.size()
    whole = element(column)
    if columns % lane.extent == 0:
        return whole
    partial = guarded(((column, columns),), whole, Const(whole.dtype, 0))
    return guarded(((panel, columns // lane.extent),), whole, partial)


def panels_kernel(value: Value, target: Buffer, read: Read, lanes: int) -> Kernel:
    *batch, count, depth, width = value.shape
    k, lane = Counter("k", depth), Counter("j", width)
    (source,) = value.inputs
    probe = read(source, (*[0] * len(batch), k.size(), lane.size()))
    blocks = sizes.ceildiv(depth, _PACKED_ROWS)
    # Consecutive tasks should read consecutive memory.
    if reads_along(probe, k):
        task, (*at, panel, block) = grid(*batch, count, blocks)
    else:
        task, (*at, block, panel) = grid(*batch, blocks, count)
    index, top = (*at, panel, k.size(), lane.size()), block * _PACKED_ROWS
    bottom = block_end(top, _PACKED_ROWS, depth)
    element = padded_element(lambda column: read(source, (*at, k.size(), column)), panel, lane, source.shape[-1])
    row = Loop(lane, [Store(target, flat_offset(index, value.shape), element)], lanes=lanes)
    rows: Statement = Loop(k, [row], top, bottom)
    is_whole = depth % _PACKED_ROWS == 0 and width % lanes == 0 and source.shape[-1] % width == 0
    if is_whole and isinstance(width, int) and (stride := stride_across(element, k, lane)) is not None:
        corner = loops.rewrite(element, {k: top, lane: 0})
        assert isinstance(corner, Load)
        first = Load(target.dtype, target, flat_offset((*at, panel, top, 0), value.shape))
        rows = Transpose(corner, stride, first, width, _PACKED_ROWS, width)
    return Kernel(task, [rows], _PACKED_ROWS * width * (1 + cost(element)), tuple(batch))


def checked_position(plan: IndexCheck, given: Expr) -> tuple[Expr, Expr, Expr]:
    """An index as an int64, its position from the front, and whether that lies inside."""
    wide = Apply(dtypes.INT64, "cast", (given,))
    extent, zero = Position(dtypes.INT64, plan.extent), Const(dtypes.INT64, 0)
    position: Expr = wide
    if plan.from_end and given.dtype.kind == "i":
        negative = Apply(dtypes.BOOL, "greater", (zero, wide))
        position = Apply(dtypes.INT64, "where", (negative, Apply(dtypes.INT64, "add", (wide, extent)), wide))
    limits = Apply(dtypes.BOOL, "greater_equal", (position, zero)), Apply(dtypes.BOOL, "greater", (extent, position))
    return wide, position, Apply(dtypes.BOOL, "logical_and", limits)


def index_check_kernel(value: Value, plan: IndexCheck, target: Buffer, read: Read, lanes: int) -> Kernel:
    """One task, so that the index that is reported is the first bad one. With one lane, the code is much shorter."""
    counters, index = counters_over(value.shape)
    wide, position, good = checked_position(plan, read(value.inputs[0], index))
    offset, long = flat_offset(index, value.shape), dtypes.INT64
    body: list[Statement] = [Require(good, wide)] if lanes == 1 else []
    body.append(Store(target, offset, position))
    for counter in reversed(counters):
        body = [Loop(counter, body, lanes=lanes if counter is counters[-1] else 1)]
    if lanes > 1:
        place, nowhere, first_bad = Position(long, offset), Const(long, dtypes.highest(long)), Temp(long)
        if_first = Apply(long, "where", (Apply(dtypes.BOOL, "equal", (place, first_bad)), wide, Const(long, 0)))
        body += [
            Let(first_bad, Reduce(long, "minimum", counters, Apply(long, "where", (good, nowhere, place)))),
            Require(Apply(dtypes.BOOL, "equal", (first_bad, nowhere)), Reduce(long, "add", counters, if_first)),
        ]
    return Kernel(Counter("task", 1), body, 1)


def scatter_kernel(value: Value, axis: int, target: Buffer, read: Read, lanes: int, adds: bool = True) -> Kernel:
    """Adds the updates where the indices point, or puts the start value there. Indices go in order: they may repeat."""
    start, checked, updates = value.inputs
    task, before = grid(*value.shape[:axis])
    nested = [Counter(f"s{number}", extent) for number, extent in enumerate((*checked.shape, *value.shape[axis + 1 :]))]
    which, after = (
        tuple(counter.size() for counter in part)
        for part in (nested[: len(checked.shape)], nested[len(checked.shape) :])
    )
    place = (*before, loaded_index(read, checked, which), *after)
    offset = flat_offset(place, value.shape)
    terms = Load(value.dtype, target, offset), read(updates, (*before, *which, *after))
    if isinstance(value.plan, ScatterSet):
        total = terms[1]
    else:
        total = Apply(value.dtype, "add", terms) if adds else read(start, place)
    body: list[Statement] = [Store(target, offset, total)]
    for counter in reversed(nested):
        body = [Loop(counter, body, lanes=lanes if after and counter is nested[-1] else 1)]
    return Kernel(task, body, sizes.product(counter.extent for counter in nested) * cost(total))
