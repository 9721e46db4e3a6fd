"""Moves elements that do not lie side by side by whole vectors and shuffles, and not lane by lane."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from unfreeze.engine.compiler.ir.loops import Transpose
from unfreeze.engine.cpu.codegen.builder import Builder, Register, integer, memory_type
from unfreeze.engine.cpu.codegen.vectors import is_multiple

if TYPE_CHECKING:
    from unfreeze.engine.cpu.codegen.emitter import Emitter


def load_spaced(code: Builder, scalar: str, lanes: int, first: Register, stride: int) -> Register:
    """Reads nothing before the first lane's element or after the last one's."""
    span = stride * (lanes - 1) + 1
    result = Register(scalar, lanes, "poison")
    for start in (*range(0, span - lanes, lanes), span - lanes):
        part = code.load(scalar, lanes, code.address(scalar, first, integer(start)))
        places = [lane * stride - start for lane in range(lanes)]
        picks = [lanes + place if 0 <= place < lanes else lane for lane, place in enumerate(places)]
        result = code.shuffle(result, picks, part)
    return result


def store_interleaved(code: Builder, columns: Sequence[Register], first: Register) -> None:
    """The first lane of each column, then the second of each, and so on."""
    scalar, lanes, _ = columns[0]
    for start in range(0, len(columns) * lanes, lanes):
        part, sources = Register(scalar, lanes, "poison"), [divmod(start + n, len(columns)) for n in range(lanes)]
        for number, column in enumerate(columns):
            picks = [lanes + row if which == number else lane for lane, (row, which) in enumerate(sources)]
            part = code.shuffle(part, picks, column)
        code.store(part, code.address(scalar, first, integer(start)))


def emit_transpose(emitter: Emitter, move: Transpose) -> None:
    code, lanes, scalar = emitter.code, emitter.native_lanes, memory_type(move.source.dtype)
    source, target = (emitter.address(load.buffer, emitter.index(load.offset)) for load in (move.source, move.target))
    rows, columns, stride = map(emitter.index, (move.rows, move.columns, move.source_stride))
    last = code.binary("sub", columns, integer(1))
    with code.loop(integer(0), columns, lanes) as left, code.loop(integer(0), rows, lanes) as top:
        mask = None if is_multiple(move.rows, lanes) else code.first_lanes(code.binary("sub", rows, top), lanes)
        vectors = []
        for step in range(lanes):
            column = code.binary("add", left, integer(step))
            column = column if is_multiple(move.columns, lanes) else code.intrinsic("smin", column, last)
            address = code.address(scalar, source, code.binary("add", top, code.binary("mul", column, stride)))
            vectors.append(code.load(scalar, lanes, address, mask))
        corner = code.address(
            scalar, target, code.binary("add", left, code.binary("mul", top, integer(move.target_stride)))
        )
        for step, vector in enumerate(_transposed(code, vectors)):
            code.store(vector, code.address(scalar, corner, integer(step * move.target_stride)))


def _transposed(code: Builder, vectors: list[Register]) -> list[Register]:
    """Each round swaps the corners of all squares of one size."""
    count, side = len(vectors), len(vectors) // 2
    while side:
        upper = [lane + count - side if lane & side else lane for lane in range(count)]
        for first in (number for number in range(count) if not number & side):
            x, y = vectors[first], vectors[first + side]
            vectors[first], vectors[first + side] = (
                code.shuffle(x, [n + shift for n in upper], y) for shift in (0, side)
            )
        side //= 2
    return vectors
