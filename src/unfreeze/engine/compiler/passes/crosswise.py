"""Loops that read a tensor across its rows, as a transpose makes them do.

A task takes a block of rows and columns. It first turns what it reads across into scratch, by whole vectors.
"""

from __future__ import annotations

from collections.abc import Callable

from unfreeze.core import sizes
from unfreeze.core.sizes import Atom, Size
from unfreeze.engine.compiler.ir import loops
from unfreeze.engine.compiler.ir.groups import Group, Placement
from unfreeze.engine.compiler.ir.loops import Expr, Kernel, Load, Loop, Statement, Transpose
from unfreeze.engine.compiler.passes import nests

_ROWS, _COLUMNS = 16, 128
"""Both are multiples of any vector. The rows make a whole cache line of the source."""
_SHORTEST_SIDE = 12
_MOST_TURNED = 4


def crosswise_kernel(group: Group, placement: Placement, lanes: int, example: Callable[[Size], int]) -> Kernel | None:
    """None for any other group."""
    first = group.stages[0]
    if len(first.counters) < 2 or first.reduces or not group.is_one_loop():
        return None
    *outer, column = first.counters
    loads = [load for stage in group.stages for load in _sure_loads(stage.expr)]
    across = ((row, [load for load in loads if nests.stride_across(load, row, column)]) for row in reversed(outer))
    row, turned = next((pair for pair in across if pair[1] and example(pair[0].extent) >= _SHORTEST_SIDE), (column, []))
    distinct = dict.fromkeys((load.buffer, load.offset) for load in turned)
    if not 0 < len(distinct) <= _MOST_TURNED or example(column.extent) < _SHORTEST_SIDE:
        return None

    others = [counter for counter in outer if counter != row]
    blocks = sizes.ceildiv(row.extent, _ROWS), sizes.ceildiv(column.extent, _COLUMNS)
    task, (*at, down, along) = nests.grid(*(counter.extent for counter in others), *blocks)
    binding: dict[Atom, Size] = dict(zip(others, at, strict=True))
    top, left = down * _ROWS, along * _COLUMNS
    bottom, right = nests.block_end(top, _ROWS, row.extent), nests.block_end(left, _COLUMNS, column.extent)
    body: list[Statement] = []
    copies: dict[tuple[loops.Buffer, Size], Load] = {}
    for buffer, offset in distinct:
        block, start = loops.scratch(buffer.dtype, _ROWS * _COLUMNS)
        corner = Load(buffer.dtype, buffer, sizes.substitute(offset, binding | {row: top, column: left}))
        stride = sizes.coefficient_of(offset, column)
        assert stride is not None
        body.append(Transpose(corner, stride, Load(buffer.dtype, block, start), _COLUMNS, bottom - top, right - left))
        copies[buffer, offset] = Load(buffer.dtype, block, start + (row.size() - top) * _COLUMNS + column.size() - left)

    def redirect(load: Load) -> Expr:
        return copies[load.buffer, load.offset] if load in turned else load

    element = nests.pointwise_body(group.stages, lambda stage: binding, placement, redirect)
    body.append(Loop(row, [nests.interleaved(Loop(column, element, left, right, lanes), lanes)], top, bottom))
    work = _ROWS * sizes.minimum(column.extent, _COLUMNS) * (2 + sum(nests.cost(stage.expr) for stage in group.stages))
    return Kernel(task, body, work, first.shape[: outer.index(row)])


def _sure_loads(root: Expr) -> list[Load]:
    """Those that no guard or reduction holds, and that are so in bounds for each element."""
    found, seen, pending = [], {root}, [root]
    while pending:
        if isinstance(expr := pending.pop(), Load):
            found.append(expr)
        elif isinstance(expr, loops.Apply):
            fresh = [arg for arg in dict.fromkeys(expr.args) if arg not in seen]
            seen.update(fresh)
            pending.extend(fresh)
    return found
