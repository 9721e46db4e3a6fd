"""The loops of a matrix product.

A *tile* is a few rows of the left operand, and a *panel* a few columns of the right. Their product fits in registers
(`tiles.py`). A *strip* is one tile's sums with all the panels of a task. The kernel is:

    for each task, which owns a block of tiles and a block of panels (`blocking.py`):
        for each step along the depth:
            pack the panels, unless that was done beforehand
            for each sweep over the tiles:
                for each tile:
                    for each panel of the sweep: strip += tile @ panel
                    in the last step, run the fused epilogue on the strip, which also stores it

With many rows there is one sweep: a tile stays in the first-level cache while the panels stream past from the second.
With few rows, the panels come from memory and are the bottleneck, so each has its own sweep while the next is fetched.
"""

from __future__ import annotations

from collections.abc import Sequence

from unfreeze.core import sizes
from unfreeze.core.sizes import Atom, Size, ceildiv, maximum, minimum
from unfreeze.engine.compiler.ir import loops
from unfreeze.engine.compiler.ir.groups import Placement, Stage
from unfreeze.engine.compiler.ir.loops import (
    Buffer,
    Counter,
    Expr,
    Kernel,
    Let,
    Load,
    Loop,
    Prefetch,
    Statement,
    Store,
    Tile,
)
from unfreeze.engine.compiler.ir.plans import Product
from unfreeze.engine.compiler.ir.values import Read
from unfreeze.engine.compiler.passes import nests
from unfreeze.engine.cpu.codegen.blocking import Cut, Span, choose_blocking, run_of
from unfreeze.engine.cpu.codegen.target import CACHE_LINE, Target

_ROWS_AHEAD = 16
_MANY_TILES = 16
_SUMS_IN_FLIGHT = 8


def product_kernel(
    plan: Product,
    fused: Sequence[Stage],
    result: Buffer,
    read: Read,
    placement: Placement,
    target: Target,
    example_rows: int,
    task_rows: int | None = None,
) -> Kernel:
    nest = _Nest(plan, result, read, target, task_rows)
    packing, panel_row = nest.panel_source()
    sweep, panels = nest.sweeps()
    element = nest.epilogue_element(fused, placement)

    each_panel = Loop(
        nest.panel, [nest.prefetch_for_epilogue(element), nest.multiply(panel_row, example_rows)], *panels
    )
    each_tile = Loop(nest.tile, [each_panel, nest.epilogue(element, panels)], *nest.tiles)
    each_step = Loop(nest.step, [*packing, Loop(sweep, [each_tile])])

    pairs = nest.blocking.tiles.block * nest.blocking.panels.block
    work = pairs * (plan.taps * plan.depth + 8) * (plan.height * plan.width // 4 + 1)
    return Kernel(nest.task, [each_step], work, (*plan.batch, nest.blocking.tiles.blocks) if task_rows else plan.batch)


def _lower_heights(plan: Product, lanes: int, example_rows: int) -> tuple[int, ...]:
    """For the last tile, where computing a whole one would be felt."""
    rows, height = plan.rows, plan.height
    if rows % height == 0 or sizes.is_nonnegative(loops.smallest(rows) - _MANY_TILES * height):
        return ()
    if isinstance(rows, int):
        return (rows % height,)
    # One row, and enough to hide the latency of a multiply-add, or else what the first feeds leave over.
    left_over = example_rows % height if example_rows < _MANY_TILES * height else 0
    return 1, min(max(-(-_SUMS_IN_FLIGHT * lanes // plan.width), left_over), height)


class _Nest:
    """The counters of the loops, the spans that they cover in one task and step, and the parts of the body."""

    def __init__(self, plan: Product, result: Buffer, read: Read, target: Target, task_rows: int | None) -> None:
        self.plan, self.result, self.read, self.lanes = plan, result, read, target.lanes
        self.blocking = blocking = choose_blocking(plan, result.dtype.itemsize, target.cache_bytes, task_rows)

        # Columns vary fastest, so that a thread keeps to the rows that it had in the kernel before.
        self.task, place = nests.grid(*plan.batch, blocking.tiles.blocks, blocking.panels.blocks)
        self.matrix = place[:-2]
        self.tile, self.tiles = Counter("tile", blocking.tiles.total), blocking.tiles.span(place[-2])
        self.panel, self.panels = Counter("panel", blocking.panels.total), blocking.panels.span(place[-1])

        # Even without depth there is one step, which writes zeros.
        steps = maximum(blocking.taps.blocks, 1), maximum(blocking.depth.blocks, 1)
        self.step = Counter("step", sizes.product(steps))
        self.has_one_step = self.step.extent == 1
        self.step_number = 0 if self.has_one_step else self.step.size()
        tap_block, depth_block = loops.unflatten(self.step_number, steps)
        self.tap, self.taps = Counter("tap", plan.taps), blocking.taps.span(tap_block)
        self.depth, self.depths = Counter("depth", plan.depth), blocking.depth.span(depth_block)
        # A counter that only counts to 1 is left out, as no division could part it from the other again.
        self.k = (0 if plan.depth == 1 else self.depth.size()) + (0 if plan.taps == 1 else self.tap.size() * plan.depth)

        # With several steps, every tile keeps its strip. With one, they all use the same.
        self.strip_width = blocking.most_panels * plan.width
        strip = plan.height * self.strip_width
        self.sums, first = loops.scratch(result.dtype, strip * (1 if self.has_one_step else blocking.tiles.block))
        self.strip_start = first + (0 if self.has_one_step else (self.tile.size() - self.tiles.start) * strip)

        # The epilogue's counters, over the whole matrix.
        self.row, self.column = Counter("row", plan.rows), Counter("j", plan.columns)

    def _sum(self, row_in_tile: Size, column: Size) -> Load:
        column_in_strip = column - self.panels.start * self.plan.width
        return Load(self.result.dtype, self.sums, self.strip_start + row_in_tile * self.strip_width + column_in_strip)

    def _result_offset(self, column: Size) -> Size:
        plan = self.plan
        return loops.flat_offset((*self.matrix, self.row.size(), column), (*plan.batch, plan.rows, plan.columns))

    def sweeps(self) -> tuple[Counter, Span]:
        """The counter of the sweeps, and the panels of one."""
        few_rows, block = self.blocking.few_rows, self.blocking.panels.block
        if few_rows == 0:
            return Counter("pass", 1), self.panels
        at_once = block - few_rows * (block - 1)  # one or all, which may depend on the feeds
        sweep = Counter("pass", ceildiv(self.panels.length, at_once))
        start = self.panels.start + sweep.size() * at_once
        return sweep, Span(start, minimum(start + at_once, self.panels.stop))

    def panel_source(self) -> tuple[list[Statement], Load]:
        """What packs this step's panels, if the task has to, and where row `k` of a panel then begins."""
        plan, blocking, panel = self.plan, self.blocking, self.panel.size()

        def right(place: Size) -> Expr:
            return plan.right(self.read, self.matrix, self.k, place)

        if plan.right_is_packed:
            start = right(panel)
            assert isinstance(start, Load)
            return [], start

        packed, first = loops.scratch(self.result.dtype, blocking.most_panels * blocking.most_terms * plan.width)
        row = self.depth.size() - self.depths.start
        if plan.taps != 1:
            row += (self.tap.size() - self.taps.start) * self.depths.length
        offset = first + ((panel - self.panels.start) * blocking.most_terms + row) * plan.width

        lane = Counter("j", plan.width)
        element = nests.padded_element(right, panel, lane, plan.columns)
        # Rows that are unpacked from one word are copied together, so that it is read once.
        run = run_of(plan)
        runs = Counter("run", plan.depth // run)
        places: list[dict[Atom, Size]] = [{self.depth: runs.size() * run + place} for place in range(run)]
        stores: list[Statement] = [
            Store(packed, sizes.substitute(offset, place) + lane.size(), loops.rewrite(element, place))
            for place in places
        ]
        hints = [Prefetch(h.buffer, sizes.substitute(h.offset, places[0])) for h in self._prefetch_rows(element, lane)]
        body: list[Statement] = [*hints, Loop(lane, stores, lanes=self.lanes)]
        # The innermost loop follows the source's memory.
        depths = Span(self.depths.start // run, self.depths.stop // run)
        down, across = [(runs, depths), (self.tap, self.taps)], [(self.panel, self.panels)]
        for counter, span in down + across if plan.run > 1 or nests.reads_along(element, self.depth) else across + down:
            body = [Loop(counter, body, *span)]
        return body, Load(packed.dtype, packed, offset)

    def _prefetch_rows(self, element: Expr, lane: Counter) -> list[Prefetch]:
        """The rows that packing reads are too far apart for the processor's own prefetcher."""
        hints: list[Prefetch] = []
        for load in loops.walk(element):
            if not isinstance(load, Load) or sizes.coefficient_of(load.offset, lane) != 1:
                continue
            if (step := sizes.coefficient_of(load.offset, self.depth)) is not None:
                hints.insert(0, Prefetch(load.buffer, load.offset - lane.size() + _ROWS_AHEAD * step))
        return hints

    def multiply(self, panel_row: Load, example_rows: int) -> Tile:
        plan, few_rows, tile_count = self.plan, self.blocking.few_rows, self.blocking.tiles.block
        tile = Tile(
            rows=plan.left(self.read, self.matrix, self.tile.size(), self.k),
            panel=panel_row,
            width=plan.width,
            tap=self.tap,
            taps=self.taps,
            depth=self.depth,
            depths=self.depths,
            target=self._sum(0, self.panel.size() * plan.width),
            target_stride=self.strip_width,
            accumulate=self.step_number,
            wanted_rows=plan.rows - self.tile.size() * plan.height,
            lower_heights=_lower_heights(plan, self.lanes * 4 // self.result.dtype.itemsize, example_rows),
        )
        if plan.widen is not None:
            lane = Counter("j", plan.width)
            column = self.panel.size() * plan.width + lane.size()
            tile.widened = lane, plan.widen(self.read, self.matrix, self.k, column)
        if few_rows != 0:  # each tile fetches its share of the next panel
            next_panel = plan.taps * plan.depth * plan.width
            share = (self.tile.size() - self.tiles.start) * (self.depths.length * plan.width // tile_count)
            has_company = minimum(tile_count - 1, 1)  # a lone tile is better served by the processor's own prefetcher
            tile.prefetch_start = few_rows * has_company * (next_panel + share)
            tile.prefetch_sharers = tile_count
        return tile

    def epilogue_element(self, fused: Sequence[Stage], placement: Placement) -> list[Statement]:
        """Takes one finished sum through the fused stages, and stores what is needed."""
        offset = self._result_offset(self.column.size())
        total = self._sum(self.row.size() - self.tile.size() * self.plan.height, self.column.size())
        product = Stage(self.result, (Counter("flat", sizes.product(self.result.shape)),), total)

        def bind(stage: Stage) -> dict[Atom, Size]:
            return dict(zip(stage.counters, loops.unflatten(offset, stage.shape), strict=True))

        return nests.pointwise_body([product, *fused], bind, placement)

    def _finished_rows(self) -> Span:
        """The tile's rows in the last step, and none before it."""
        rows = Cut(self.plan.rows, self.plan.height).span(self.tile.size())
        is_last_step = 1 if self.has_one_step else (self.step.size() + 1) // self.step.extent
        return Span(rows.start, rows.start + rows.length * is_last_step)

    def epilogue(self, element: list[Statement], panels: Span) -> Loop:
        width, columns = self.plan.width, self.plan.columns
        lanes = 1 if columns == 1 else min(2 * self.lanes, width & -width)  # a power of two that divides the width
        along_row = Loop(self.column, element, panels.start * width, minimum(panels.stop * width, columns), lanes)
        body = along_row if lanes == 1 else nests.interleaved(along_row, self.lanes)
        return Loop(self.row, [body], *self._finished_rows())

    def prefetch_for_epilogue(self, element: list[Statement]) -> Loop:
        """Fetches what the epilogue will touch for one tile and panel, while they are being multiplied."""
        stores = [item for item in element if isinstance(item, Store)]
        parts = loops.walk(*(item.value for item in element if isinstance(item, Let)))
        accesses: list[Store | Load] = [*stores, *(part for part in parts if isinstance(part, Load))]
        offset = self._result_offset(self.column.size())
        hints: list[Statement] = [
            Prefetch(buffer, self._result_offset(self.panel.size() * self.plan.width + column))
            for buffer in dict.fromkeys(access.buffer for access in accesses if access.offset == offset)
            for column in range(0, self.plan.width, CACHE_LINE // buffer.dtype.itemsize)
        ]
        return Loop(self.row, hints, *self._finished_rows())
