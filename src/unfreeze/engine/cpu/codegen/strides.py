"""Moves elements that lie a few places apart by whole vectors and shuffles, and not lane by lane."""

from __future__ import annotations

from collections.abc import Sequence

from unfreeze.engine.cpu.codegen.builder import Builder, Register, integer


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
