"""Blocks a matrix product for the caches.

A task owns a block of the result. With many rows, each strip of a few rows stays in the first-level cache while a
block of packed panels streams past from the second. With few rows, the panels come from memory and are the
bottleneck, so each one meets all strips in turn while the next is prefetched. The fused epilogue follows each strip.
"""

from __future__ import annotations

from unfreeze.core import sizes
from unfreeze.core.sizes import Atom, Size, ceildiv, maximum, minimum
from unfreeze.engine.compiler import loops
from unfreeze.engine.compiler.fusion import Group, Stage
from unfreeze.engine.compiler.loops import (
    THREADS,
    Buffer,
    Counter,
    Kernel,
    Load,
    Loop,
    Prefetch,
    Statement,
    Store,
    Tile,
    flat_offset,
    unflatten,
)
from unfreeze.engine.compiler.nests import Placement, grid, interleaved, pointwise_body, reads_along
from unfreeze.engine.compiler.products import Product, padded_element
from unfreeze.engine.compiler.values import Read

DEPTH_BLOCK = 1024
_PANEL_BLOCK_BYTES = 192 * 1024
_ROW_BLOCK = 144
_TASKS_PER_THREAD = 4
_CACHE_LINE = 64
_ROWS_AHEAD = 16


def _even_block(total: Size, limit: Size) -> Size:
    """The block size, at most `limit`, that cuts `total` into the fewest and most equal blocks."""
    return maximum(ceildiv(total, maximum(ceildiv(total, limit), 1)), 1)


def _span(block: Size, length: Size, total: Size) -> tuple[Size, Size]:
    return block * length, minimum((block + 1) * length, total)


class _Nest:
    def __init__(self, group: Group, result: Buffer, read: Read, lanes: int) -> None:
        assert group.anchor is not None
        self.group, self.result, self.read, self.lanes = group, result, read, lanes
        plan: Product = group.anchor.plan
        self.plan = plan
        tiles, panels = ceildiv(plan.rows, plan.height), ceildiv(plan.columns, plan.width)
        self.tile, self.panel = Counter("tile", tiles), Counter("panel", panels)
        self.tap, self.depth = Counter("tap", plan.taps), Counter("depth", plan.depth)
        self.k = self.depth.size() + (0 if plan.taps == 1 else self.tap.size() * plan.depth)

        depth_limit = DEPTH_BLOCK if plan.right_is_packed else DEPTH_BLOCK // 4
        depth_block = _even_block(plan.depth, depth_limit)
        self.longest = depth_block if isinstance(depth_block, int) else depth_limit
        tap_block = _even_block(plan.taps, max(depth_limit // self.longest, 1))
        self.longest *= tap_block if isinstance(tap_block, int) else max(depth_limit // self.longest, 1)
        steps = maximum(ceildiv(plan.taps, tap_block), 1), maximum(ceildiv(plan.depth, depth_block), 1)
        self.step = Counter("step", steps[0] * steps[1])
        self.step_number = 0 if self.step.extent == 1 else self.step.size()
        tap_step, depth_step = unflatten(self.step_number, steps)
        self.taps, self.depths = _span(tap_step, tap_block, plan.taps), _span(depth_step, depth_block, plan.depth)

        # A task that packs its own panels takes more rows, to spread that cost.
        most_tiles = max(_ROW_BLOCK * (1 if plan.right_is_packed else 3) // plan.height, 1)
        self.tile_block = _even_block(tiles, most_tiles)
        row_blocks = ceildiv(tiles, self.tile_block)
        self.widest = max(_PANEL_BLOCK_BYTES // (max(self.longest, 256) * plan.width * result.dtype.itemsize), 1)
        # With few rows, narrower blocks keep every thread busy.
        wanted = ceildiv(_TASKS_PER_THREAD * THREADS.size(), maximum(row_blocks * sizes.product(plan.batch), 1))
        self.panel_block = _even_block(panels, minimum(self.widest, maximum(panels // maximum(wanted, 1), 1)))
        self.few_rows = minimum(maximum(most_tiles + 1 - tiles, 0), 1) if plan.right_is_packed else 0

        # Columns vary fastest, so that a thread keeps to the rows that it had in the kernel before.
        self.task, (*at, row_block, column_block) = grid(*plan.batch, row_blocks, ceildiv(panels, self.panel_block))
        self.at = tuple(at)
        self.tiles, self.panels = (
            _span(row_block, self.tile_block, tiles),
            _span(column_block, self.panel_block, panels),
        )

        # Partial sums of the whole block are kept only if the depth takes several steps.
        self.stride = self.widest * plan.width
        strip = plan.height * self.stride
        self.sums, start = loops.scratch(result.dtype, strip * (1 if self.step.extent == 1 else self.tile_block))
        above = 0 if self.step.extent == 1 else (self.tile.size() - self.tiles[0]) * strip
        self.strip = start + above - self.panels[0] * plan.width

    def offset(self, row: Size, column: Size) -> Size:
        return flat_offset((*self.at, row, column), (*self.plan.batch, self.plan.rows, self.plan.columns))

    def panel_source(self) -> tuple[list[Statement], Load]:
        """What packs this step's panels, if the task has to, and where row `k` of a panel then begins."""
        plan, panel = self.plan, self.panel.size()
        if plan.right_is_packed:
            start = plan.right(self.read, self.at, self.k, panel)
            assert isinstance(start, Load)
            return [], start
        packed, first = loops.scratch(self.result.dtype, self.widest * self.longest * plan.width)
        row = self.depth.size() - self.depths[0]
        if plan.taps != 1:
            row += (self.tap.size() - self.taps[0]) * (self.depths[1] - self.depths[0])
        offset = first + ((panel - self.panels[0]) * self.longest + row) * plan.width
        lane = Counter("j", plan.width)
        element = padded_element(
            lambda column: plan.right(self.read, self.at, self.k, column), panel, lane, plan.columns
        )
        body: list[Statement] = [Loop(lane, [Store(packed, offset + lane.size(), element)], lanes=self.lanes)]
        for load in loops.walk(element):  # rows this far apart are beyond the processor's own prefetcher
            if not isinstance(load, Load) or sizes.coefficient_of(load.offset, lane) != 1:
                continue
            if (step := sizes.coefficient_of(load.offset, self.depth)) is not None:
                body.insert(0, Prefetch(load.buffer, load.offset - lane.size() + _ROWS_AHEAD * step))
        nested = [(self.tap, self.taps), (self.depth, self.depths)]
        nested.insert(0 if reads_along(element, self.depth) else 2, (self.panel, self.panels))
        for counter, span in reversed(nested):
            body = [Loop(counter, body, *span)]
        return body, Load(packed.dtype, packed, offset)

    def multiply(self, panel_start: Load) -> Tile:
        plan = self.plan
        tile = Tile(
            rows=plan.left(self.read, self.at, self.tile.size(), self.k),
            panel=panel_start,
            width=plan.width,
            tap=self.tap,
            taps=self.taps,
            depth=self.depth,
            depths=self.depths,
            target=Load(self.result.dtype, self.sums, self.strip + self.panel.size() * plan.width),
            target_stride=self.stride,
            accumulate=self.step_number,
            wanted_rows=None if plan.rows % plan.height == 0 else plan.rows - self.tile.size() * plan.height,
        )
        if self.few_rows != 0:  # each strip fetches its share of the next panel
            tile.prefetch_step = plan.width * 4 // self.tile_block
            share = (self.tile.size() - self.tiles[0]) * (
                (self.depths[1] - self.depths[0]) * plan.width // self.tile_block
            )
            # A lone strip is better served by the processor's own prefetcher.
            ahead = self.few_rows * minimum(self.tile_block - 1, 1)
            tile.prefetch_start = ahead * (plan.taps * plan.depth * plan.width + share)
        return tile

    def epilogue(self, placement: Placement, panels: tuple[Size, Size]) -> tuple[list[Statement], Loop]:
        """What fetches the memory that one tile's epilogue will touch, and the epilogue of a strip."""
        plan, tile = self.plan, self.tile.size()
        row, column = Counter("row", plan.rows), Counter("j", plan.columns)
        offset = self.offset(row.size(), column.size())
        total = Load(
            self.result.dtype, self.sums, self.strip + (row.size() - tile * plan.height) * self.stride + column.size()
        )

        def bind(stage: Stage) -> dict[Atom, Size]:
            return dict(zip(stage.counters, unflatten(offset, stage.shape), strict=True))

        whole = Stage(self.result, (Counter("flat", sizes.product(self.result.shape)),), total)
        body = pointwise_body([whole, *self.group.stages], bind, placement)
        vector = 1 if plan.columns == 1 else min(2 * self.lanes, plan.width & -plan.width)
        columns = Loop(column, body, panels[0] * plan.width, minimum(panels[1] * plan.width, plan.columns), vector)
        first_row, end_row = _span(tile, plan.height, plan.rows)
        on_last_step = 1 if self.step.extent == 1 else (self.step.size() + 1) // self.step.extent
        end_row = first_row + (end_row - first_row) * on_last_step

        accesses = [
            *(s for s in body if isinstance(s, Store)),
            *loops.walk(*(s.value for s in body if isinstance(s, loops.Let))),
        ]
        streamed = dict.fromkeys(a.buffer for a in accesses if isinstance(a, Store | Load) and a.offset == offset)
        fetches: list[Statement] = [
            Prefetch(buffer, self.offset(row.size(), self.panel.size() * plan.width + line))
            for buffer in streamed
            for line in range(0, plan.width, _CACHE_LINE // buffer.dtype.itemsize)
        ]
        return [Loop(row, fetches, first_row, end_row)], Loop(
            row, [columns if vector == 1 else interleaved(columns, self.lanes)], first_row, end_row
        )


def product_kernel(group: Group, result: Buffer, read: Read, placement: Placement, lanes: int) -> Kernel:
    nest = _Nest(group, result, read, lanes)
    plan, (first, end) = nest.plan, nest.panels
    per_pass = nest.panel_block - nest.few_rows * (nest.panel_block - 1)
    passes = Counter("pass", 1 if nest.few_rows == 0 else ceildiv(end - first, per_pass))
    start = first if nest.few_rows == 0 else first + passes.size() * per_pass
    panels = start, end if nest.few_rows == 0 else minimum(start + per_pass, end)

    pack, panel_start = nest.panel_source()
    fetch, epilogue = nest.epilogue(placement, panels)
    strips = Loop(nest.tile, [Loop(nest.panel, [*fetch, nest.multiply(panel_start)], *panels), epilogue], *nest.tiles)
    work = nest.tile_block * nest.panel_block * (plan.taps * plan.depth + 8) * (plan.height * plan.width // 4 + 1)
    return Kernel(nest.task, [Loop(nest.step, [*pack, Loop(passes, [strips])])], work, plan.batch)
