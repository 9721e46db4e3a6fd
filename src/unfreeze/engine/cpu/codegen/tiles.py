"""The innermost loop of a matrix product: a block of sums in registers, fed by broadcasts and one packed panel."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from unfreeze.core import sizes
from unfreeze.core.dtypes import DType
from unfreeze.engine.compiler.ir.loops import Const, Counter, Expr, Guard, Load, Tile
from unfreeze.engine.cpu.codegen import words
from unfreeze.engine.cpu.codegen.blocking import DEPTH_BLOCK
from unfreeze.engine.cpu.codegen.builder import Builder, Register, constant, integer, memory_type, scalar_type
from unfreeze.engine.cpu.codegen.target import CACHE_LINE
from unfreeze.engine.cpu.codegen.vectors import Vector, is_multiple

if TYPE_CHECKING:
    from unfreeze.engine.cpu.codegen.emitter import Emitter

_STREAMS = 4
_MOST_UNROLLED, _MULTIPLY_ADDS_PER_PASS = 4, 48


def zeros(code: Builder) -> Register:
    """Memory that stands in for padding. It is as long as the longest run that a tile reads."""
    code.declarations[f"@zeros = internal constant [{DEPTH_BLOCK} x i64] zeroinitializer, align 64"] = None
    return Register("ptr", 1, "@zeros")


def _start(emitter: Emitter, tile: Tile, load: Load) -> tuple[Register, Register]:
    """Where `load` begins in this run, and how far it moves with each step of the depth."""
    step = sizes.coefficient_of(load.offset, tile.depth)
    assert step is not None, "the operands of a tile must be evenly spaced"
    return emitter.address(
        load.buffer, emitter.index(load.offset + step * (tile.depths[0] - tile.depth.size()))
    ), emitter.index(step)


def _row_start(emitter: Emitter, tile: Tile, row: object) -> tuple[Register, Register]:
    if isinstance(row, Const):  # all padding
        return zeros(emitter.code), integer(0)
    load = row.inside if isinstance(row, Guard) else row
    assert isinstance(load, Load)
    address, step = _start(emitter, tile, load)
    if isinstance(row, Guard):
        address = emitter.code.select(emitter.within(row.bounds, emitter.index), address, zeros(emitter.code))
    return address, step


def emit_tile(emitter: Emitter, tile: Tile) -> None:
    if not tile.lower_heights:
        _emit(emitter, tile, _unrolling(emitter, tile))
        return
    code, heights = emitter.code, sorted({*tile.lower_heights, len(tile.rows)})
    wanted = code.intrinsic("smin", emitter.index(tile.wanted_rows), integer(len(tile.rows)))
    for lower, height in itertools.pairwise([0, *heights]):
        fits = code.binary("icmp ult", code.binary("sub", wanted, integer(lower + 1)), integer(height - lower))
        with code.when(fits), emitter.scope():
            is_whole = height == len(tile.rows)
            _emit(emitter, replace(tile, rows=tile.rows[:height]), _unrolling(emitter, tile) if is_whole else 1)


def _unrolling(emitter: Emitter, tile: Tile) -> int:
    """Steps of the depth in each pass of the loop. A large tile hides the loop's own cost, and is slow to compile."""
    multiply_adds = len(tile.rows) * tile.width * tile.target.dtype.itemsize // (4 * emitter.native_lanes)
    return _MOST_UNROLLED if multiply_adds * _MOST_UNROLLED <= _MULTIPLY_ADDS_PER_PASS else 1


def _prefetcher(emitter: Emitter, tile: Tile, panel: Register, steps: int) -> Callable[[], None]:
    """Fetches this tile's share of `steps` rows of the next panel. That is half at most, as a lone tile does not."""
    if tile.prefetch_start is None:
        return lambda: None
    code, scalar, elements = emitter.code, memory_type(tile.panel.dtype), steps * tile.width
    cursor = code.variable(code.address(scalar, panel, emitter.index(tile.prefetch_start)))
    pace = emitter.index(elements // tile.prefetch_sharers)

    def prefetch() -> None:
        upcoming = code.load("ptr", 1, cursor)
        for offset in range(0, elements * tile.panel.dtype.itemsize // 2, CACHE_LINE):
            code.prefetch(code.address("i8", upcoming, integer(offset)))
        code.store(code.address(scalar, upcoming, pace), cursor)

    return prefetch


def _emit(emitter: Emitter, tile: Tile, unroll: int) -> None:
    code, scalar = emitter.code, scalar_type(tile.target.dtype)
    lanes = emitter.native_lanes * 4 // tile.target.dtype.itemsize
    left, add = tile.rows[0].dtype, "add" if scalar == "i32" else "fadd"
    columns = range(0, tile.width, lanes)
    # A single row waits on memory, which serves several streams faster than one. So each step of the unrolled loop
    # works on its own quarter of the depth, with its own sums.
    ways = _STREAMS if len(tile.rows) == 1 else 1
    sums, *spare = (
        [[code.variable(constant(scalar, 0, lanes)) for _ in columns] for _ in tile.rows] for _ in range(ways)
    )

    def address(
        dtype: DType, start: Register, step: Register, position: Register, ahead: int, extra: int = 0
    ) -> Register:
        """Of the element `extra` places into row `position + ahead` of an operand's depth."""
        moving = code.address(memory_type(dtype), start, code.binary("mul nsw", position, step))
        fixed = code.binary("add", code.binary("mul", step, integer(ahead)), integer(extra))
        return code.address(memory_type(dtype), moving, fixed)

    def widened(lane: Counter, element: Expr, position: Register, ahead: int, column: int) -> Register:
        depth = code.binary("add nuw", code.binary("add nuw", position, first_depth), integer(ahead))
        with emitter.scope(Vector(lane, lanes, lanes), (tile.depth, depth)):
            emitter.bind([(lane, integer(column))])
            return emitter.expr(element)

    def multiply_add(factor: Register, vector: Register, total: Register) -> Register:
        if scalar == "i32":
            return words.add_dot(code, emitter.target, left, total, factor, vector)
        return code.intrinsic("fmuladd", factor, vector, total)

    first_depth = emitter.index(tile.depths[0])
    with emitter.counting(tile.tap, *tile.taps):
        rows = [_row_start(emitter, tile, row) for row in tile.rows]
        panel, panel_step = _start(emitter, tile, tile.panel)

        def multiply(position: Register, ahead: int, way: int = 0) -> None:
            vectors = [
                widened(*tile.widened, position, ahead, column)
                if tile.widened
                else code.load(scalar, lanes, address(tile.panel.dtype, panel, panel_step, position, ahead, column))
                for column in columns
            ]
            for (start, step), cells in zip(rows, [sums, *spare][way], strict=True):
                factor = code.splat(code.load(scalar, 1, address(left, start, step, position, ahead)), lanes)
                for vector, cell in zip(vectors, cells, strict=True):
                    code.store(multiply_add(factor, vector, code.load(scalar, lanes, cell)), cell)

        length, at_once = emitter.index(tile.depths[1] - tile.depths[0]), ways if ways > 1 else unroll
        unrolled = code.binary("and", length, integer(-at_once))
        if ways > 1:
            part = code.binary("udiv", length, integer(ways))
            with code.loop(integer(0), part) as position:
                for way in range(ways):
                    multiply(code.binary("add", position, code.binary("mul", part, integer(way))), 0, way)
        else:
            prefetch = _prefetcher(emitter, tile, panel, unroll)
            with code.loop(integer(0), unrolled, unroll) as position:
                prefetch()
                for ahead in range(unroll):
                    multiply(position, ahead)
        if not is_multiple(tile.depths[1] - tile.depths[0], at_once):
            with code.loop(unrolled, length) as position:
                multiply(position, 0)

    for (cells,) in spare:
        for total, part in zip(sums[0], cells, strict=True):
            code.store(code.binary(add, code.load(scalar, lanes, total), code.load(scalar, lanes, part)), total)
    corner = emitter.address(tile.target.buffer, emitter.index(tile.target.offset))
    places = [
        (cell, code.address(scalar, corner, emitter.index(row * tile.target_stride + column)))
        for row, cells in enumerate(sums)
        for column, cell in zip(columns, cells, strict=True)
    ]
    if tile.accumulate != 0:
        with code.when(code.binary("icmp ne", emitter.index(tile.accumulate), integer(0))):
            for cell, place in places:
                code.store(code.binary(add, code.load(scalar, lanes, cell), code.load(scalar, lanes, place)), cell)
    for cell, place in places:
        code.store(code.load(scalar, lanes, cell), place)
