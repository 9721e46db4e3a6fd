"""Blocks a matrix product for the caches.

A task owns a block of the result. For each strip of a few rows, which stay in the first-level cache, it streams a block
of packed panels from the second, and then runs the fused epilogue on the strip.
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
    Statement,
    Tile,
    flat_offset,
    unflatten,
)
from unfreeze.engine.compiler.nests import Placement, grid, pointwise_body
from unfreeze.engine.compiler.products import Product
from unfreeze.engine.compiler.values import Read

DEPTH_BLOCK = 512
_PANEL_BLOCK_BYTES = 192 * 1024
_ROW_BLOCK = 96
_TASKS_PER_THREAD = 4


def _even_block(total: Size, limit: Size) -> Size:
    """The block size, at most `limit`, that cuts `total` into the fewest and most equal blocks."""
    return maximum(ceildiv(total, maximum(ceildiv(total, limit), 1)), 1)


def _span(block: Size, length: Size, total: Size) -> tuple[Size, Size]:
    return block * length, minimum((block + 1) * length, total)


def product_kernel(group: Group, result: Buffer, read: Read, placement: Placement, lanes: int) -> Kernel:
    assert group.anchor is not None
    plan: Product = group.anchor.plan
    tiles, panels = ceildiv(plan.rows, plan.height), ceildiv(plan.columns, plan.width)

    depth_block = _even_block(plan.depth, DEPTH_BLOCK)
    typical_depth = depth_block if isinstance(depth_block, int) else DEPTH_BLOCK
    tap_block = _even_block(plan.taps, max(DEPTH_BLOCK // typical_depth, 1))
    typical_depth *= tap_block if isinstance(tap_block, int) else 1
    tile_block = _even_block(tiles, max(_ROW_BLOCK // plan.height, 1))
    row_blocks = ceildiv(tiles, tile_block)
    # With few rows, narrower blocks keep every thread busy.
    wanted_blocks = ceildiv(_TASKS_PER_THREAD * THREADS.size(), maximum(row_blocks * sizes.product(plan.batch), 1))
    widest = max(_PANEL_BLOCK_BYTES // (max(typical_depth, 128) * plan.width * result.dtype.itemsize), 1)
    panel_block = _even_block(panels, minimum(widest, maximum(panels // maximum(wanted_blocks, 1), 1)))

    # Rows vary fastest, so that a thread's next task finds the same panels in its cache.
    task, (*at, column_block, row_block) = grid(*plan.batch, ceildiv(panels, panel_block), row_blocks)
    tile, panel, row = Counter("tile", tiles), Counter("panel", panels), Counter("row", plan.rows)
    tap, depth, column = Counter("tap", plan.taps), Counter("depth", plan.depth), Counter("j", plan.columns)
    tap_blocks, depth_blocks = maximum(ceildiv(plan.taps, tap_block), 1), maximum(ceildiv(plan.depth, depth_block), 1)
    step = Counter("step", tap_blocks * depth_blocks)
    tap_step, depth_step = unflatten(0 if step.extent == 1 else step.size(), (tap_blocks, depth_blocks))
    first_tile, first_panel = row_block * tile_block, column_block * panel_block

    # Partial sums of the whole block are kept only if the depth takes several steps.
    stride = widest * plan.width
    kept_rows = plan.height * (1 if step.extent == 1 else tile_block)
    sums, sums_start = loops.scratch(result.dtype, kept_rows * stride)
    strip = (
        sums_start
        + (0 if step.extent == 1 else (tile.size() - first_tile) * plan.height * stride)
        - first_panel * plan.width
    )

    k = depth.size() + (0 if plan.taps == 1 else tap.size() * plan.depth)
    panel_start = plan.right(read, tuple(at), panel.size(), k)
    assert isinstance(panel_start, Load)
    multiply = Tile(
        rows=plan.left(read, tuple(at), tile.size(), k),
        panel=panel_start,
        width=plan.width,
        tap=tap,
        taps=_span(tap_step, tap_block, plan.taps),
        depth=depth,
        depths=_span(depth_step, depth_block, plan.depth),
        target=Load(result.dtype, sums, strip + panel.size() * plan.width),
        target_stride=stride,
        accumulate=0 if step.extent == 1 else step.size(),
    )

    offset = flat_offset((*at, row.size(), column.size()), (*plan.batch, plan.rows, plan.columns))
    total = Load(result.dtype, sums, strip + (row.size() - tile.size() * plan.height) * stride + column.size())
    flat = Counter("flat", group.anchor.size)

    def bind(stage: Stage) -> dict[Atom, Size]:
        return dict(zip(stage.counters, unflatten(offset, stage.shape), strict=True))

    epilogue = pointwise_body([Stage(result, (flat,), total), *group.stages], bind, placement)
    vector = 1 if plan.columns == 1 else min(lanes, plan.width)
    columns = Loop(column, epilogue, *_span(column_block, panel_block * plan.width, plan.columns), lanes=vector)
    first_row, end_row = _span(tile.size(), plan.height, plan.rows)
    on_last_step = 1 if step.extent == 1 else (step.size() + 1) // step.extent
    rows = Loop(row, [columns], first_row, first_row + (end_row - first_row) * on_last_step)

    strip_body: list[Statement] = [Loop(panel, [multiply], *_span(column_block, panel_block, panels)), rows]
    body: list[Statement] = [Loop(step, [Loop(tile, strip_body, *_span(row_block, tile_block, tiles))])]
    return Kernel(
        task, body, tile_block * panel_block * (plan.taps * plan.depth + 8) * (plan.height * plan.width // 4 + 1)
    )
