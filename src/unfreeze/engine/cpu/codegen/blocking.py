"""How a matrix product is cut into blocks that suit the caches and the threads."""

from __future__ import annotations

from typing import NamedTuple

from unfreeze.core import sizes
from unfreeze.core.sizes import Size, ceildiv, maximum, minimum
from unfreeze.engine.compiler.ir.loops import THREADS
from unfreeze.engine.compiler.ir.plans import Product

DEPTH_BLOCK = 1024
_PANELS_SHARE_OF_CACHE = 3 / 8
_ROW_BLOCK = 144
_TASKS_PER_THREAD = 4


class Span(NamedTuple):
    start: Size
    stop: Size

    @property
    def length(self) -> Size:
        return self.stop - self.start


class Cut(NamedTuple):
    """`total` things, `block` at a time."""

    total: Size
    block: Size

    @staticmethod
    def even(total: Size, limit: Size) -> Cut:
        """The fewest and most equal blocks of at most `limit`."""
        fewest = maximum(ceildiv(total, limit), 1)
        return Cut(total, maximum(ceildiv(total, fewest), 1))

    @property
    def blocks(self) -> Size:
        return ceildiv(self.total, self.block)

    def span(self, number: Size) -> Span:
        return Span(number * self.block, minimum((number + 1) * self.block, self.total))


class Blocking(NamedTuple):
    """A task has one block of `tiles` and one of `panels`. Each of its steps has one of `taps` and one of `depth`."""

    tiles: Cut
    panels: Cut
    taps: Cut
    depth: Cut
    most_panels: int
    """In a block, whatever the sizes."""
    most_terms: int
    """That one step adds to each sum, whatever the sizes."""
    few_rows: Size
    """1 if the panels were packed beforehand and one block has all the tiles, and otherwise 0."""


def _bound(cut: Cut, limit: int) -> int:
    return cut.block if isinstance(cut.block, int) else limit


def run_of(plan: Product) -> int:
    """How many rows of the right operand a task packs at once."""
    return plan.run if plan.depth % plan.run == 0 else 1


def choose_blocking(plan: Product, itemsize: int, cache_bytes: int, task_rows: int | None = None) -> Blocking:
    """`task_rows` is a whole number of tiles, which every task but a matrix's last must then have."""
    # A task that packs its own panels takes less depth, to keep them in cache, and more rows, to spread the cost.
    depth_limit = DEPTH_BLOCK if plan.right_is_packed else DEPTH_BLOCK // 4
    row_limit = _ROW_BLOCK if plan.right_is_packed else 3 * _ROW_BLOCK

    run = run_of(plan)
    depth = Cut(plan.depth, Cut.even(plan.depth // run, depth_limit // run).block * run)
    tap_limit = max(depth_limit // _bound(depth, depth_limit), 1)
    taps = Cut.even(plan.taps, tap_limit)
    most_terms = _bound(depth, depth_limit) * _bound(taps, tap_limit)

    tile_limit = max(row_limit // plan.height, 1)
    tiles = Cut.even(ceildiv(plan.rows, plan.height), tile_limit)
    few_rows = minimum(maximum(tile_limit + 1 - tiles.total, 0), 1) if plan.right_is_packed else 0
    if task_rows is not None:
        tiles, few_rows = Cut(tiles.total, task_rows // plan.height), 0

    panel_bytes = max(most_terms, 256) * plan.width * itemsize
    most_panels = max(int(_PANELS_SHARE_OF_CACHE * cache_bytes) // panel_bytes, 1)
    if isinstance(panel_count := ceildiv(plan.columns, plan.width), int):  # each thread has room for `most_panels`
        most_panels = min(most_panels, max(panel_count, 1))
    # With few rows, narrower blocks keep every thread busy.
    row_tasks = maximum(tiles.blocks * sizes.product(plan.batch), 1)
    wanted_blocks = maximum(ceildiv(_TASKS_PER_THREAD * THREADS.size(), row_tasks), 1)
    panels = Cut.even(panel_count, minimum(most_panels, maximum(panel_count // wanted_blocks, 1)))
    return Blocking(tiles, panels, taps, depth, most_panels, most_terms, few_rows)
