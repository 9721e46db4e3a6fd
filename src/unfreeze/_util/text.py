"""Text for people: names from a file made safe to show, counts, lists and tables."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress

_JOINERS = "\u200c\u200d"
"""Invisible, but part of the spelling in some scripts."""


def printable(text: object) -> str:
    """One line, with escapes for whatever a terminal would obey or hide: control codes, line breaks, direction."""
    if (line := str(text)).isprintable():
        return line
    return "".join(
        item if item.isprintable() or item in _JOINERS or unicodedata.category(item) == "Zs" else ascii(item)[1:-1]
        for item in line
    )


def spreadsheet_text(text: str) -> str:
    """For a cell of a CSV file. What a spreadsheet would run as a formula gets an apostrophe in front.

    Some spreadsheets split at semicolons, so what follows one counts as a start too.
    """
    line = printable(text)
    with suppress(ValueError):
        if math.isfinite(float(line)):
            return line
    return re.sub(r"(^|;)(?=[\s\"]*[=+\-@])", r"\1'", line)


def columns(text: str) -> int:
    """How many cells of a terminal, or of a monospaced font, `text` takes."""
    if text.isascii():
        return len(text)
    visible = (item for item in text if unicodedata.category(item) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(item) in "WF" else 1 for item in visible)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Iterable[object], most: int = 12) -> str:
    shown = [repr(item) for item in items]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def table_lines(rows: Iterable[Sequence[object]], align: str = "") -> list[str]:
    """`align` has `<` or `>` for each of the first columns; the others are flush left."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(columns, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, width: int, side: str) -> str:
        gap = " " * (width - columns(cell))
        return gap + cell if side == ">" else cell + gap

    return ["  ".join(map(padded, row, widths, align.ljust(len(row)))).rstrip() for row in cells]
