"""Finds the separator and the header of a CSV or TSV file, as spreadsheets and people write them."""

from __future__ import annotations

import csv
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

from unfreeze._util.errors import DataError
from unfreeze.finetune.data.examples import Say

_SEPARATORS = "\t;,|"
_ROWS_SAMPLED = 100
_LARGEST_CELL = 2**31 - 1
_NUMBER = re.compile(r"[-+]?[\d.,]*\d[.,]?([eE][-+]?\d+)?")
_TOTALS = re.compile(r"(grand |sub)?totals?|sum|summe|gesamt|average|mean")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Grid(NamedTuple):
    header: list[str] | None
    rows: list[Row]
    separator: str


def folded(name: str) -> str:
    """What is the same in names that differ only in letter case, width, spaces and invisible marks."""
    visible = name if name.isascii() else "".join(item for item in name if unicodedata.category(item) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


def _rows(text: str, separator: str, quoted: bool = True, strict: bool = True) -> Iterator[Row]:
    """Those that are not empty."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)
    start = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(start, cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"row {start} has a quotation mark that is not closed or not doubled ({error})") from None


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def _holds(row: Row, wanted: Collection[str]) -> int:
    return sum(folded(cell) in wanted for cell in row.cells)


def _separator(text: str, wanted: Collection[str]) -> str:
    def fit(separator: str) -> tuple[bool, bool, float]:
        rows = list(itertools.islice(_rows(text, separator, strict=False), _ROWS_SAMPLED))
        width = _usual_width(rows)
        regular = sum(len(row.cells) == width for row in rows) / max(len(rows), 1)
        splits_header = any(len(row.cells) > 1 and _holds(row, wanted) for row in rows)
        return splits_header, width > 1, regular

    fits = {separator: fit(separator) for separator in _SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    first = next(_rows(text, best, strict=False), Row(0, []))
    alone = len(first.cells) == 1 and _holds(first, wanted) and not fits[best][0]
    # One column may hold any of them, in texts or as decimal marks.
    return best if any(fits[best][:2]) and not alone else "\x1f"


def _parsed(text: str, separator: str) -> list[Row]:
    if separator in "\t\x1f":  # such files often have no quoting at all, and then a text may start with a quote
        literal = list(_rows(text, separator, quoted=False))
        with suppress(DataError):
            rows = list(_rows(text, separator))
            width = _usual_width(rows)
            whole = [sum(len(row.cells) == width for row in some) for some in (rows, literal)]
            if whole[0] >= whole[1] or width == 1:
                return rows
        return literal
    return list(_rows(text, separator))


def _is_numbers(row: Row) -> bool:
    return all(_NUMBER.fullmatch(cell.strip()) for cell in row.cells if cell.strip())


def _header_place(rows: list[Row], wanted: Collection[str]) -> int | None:
    sample = rows[:_ROWS_SAMPLED]
    width = _usual_width([Row(row.line, [cell for cell in row.cells if cell.strip()]) for row in sample])
    full = [place for place, row in enumerate(sample) if row.filled >= max(width - 1, min(width, 2))] or [0]
    if named := [place for place, row in enumerate(sample) if _holds(row, wanted)]:
        return next((place for place in named if place in full), named[0])
    place = next((place for place in full if sample[place].filled >= width or not sample[place].cells[0]), full[0])
    if not _is_numbers(sample[place]):
        return place
    counts_columns = [cell.strip() for cell in sample[place].cells] == list(map(str, range(width)))  # as pandas does
    return place if counts_columns and width > 2 else None


def read_grid(text: str, wanted: Collection[str], say: Say) -> Grid:
    """`wanted` are names of columns, by which the header is known. A table of numbers needs none."""
    csv.field_size_limit(_LARGEST_CELL)
    wanted = set(map(folded, wanted))
    if declared := re.match(r'"?sep=([^\r\n"])"?[^\w\r\n]*(?=[\r\n])', text, re.IGNORECASE):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = _separator(text, wanted)
    if not (rows := _parsed(text, separator)):
        raise DataError("it is empty")
    if (place := _header_place(rows, wanted)) is None:
        start = next(index for index, row in enumerate(rows) if _is_numbers(row))
        header, above, body = None, rows[:start], rows[start:]
    else:
        header, above = rows[place].cells, rows[:place]
        names = [folded(cell) for cell in header]
        body = [row for row in rows[place + 1 :] if not _repeats(row, names)]
    if above:
        say(f"Skipped a title: everything above row {rows[len(above)].line}.")
    _refuse_totals(body)
    return Grid(header, body, separator)


def _repeats(row: Row, names: list[str]) -> bool:
    """Whether it is the header again, as where files were joined."""
    return len(row.cells) == len(names) > 1 and all(folded(a) == b for a, b in zip(row.cells, names, strict=True))


def _refuse_totals(rows: list[Row]) -> None:
    for last in rows[-1:]:
        for place, cell in enumerate(last.cells):
            others = (row.cells[place] for row in rows[:-1] if place < len(row.cells))
            if _TOTALS.fullmatch(folded(cell).rstrip(":")) and folded(cell) not in map(folded, others):
                raise DataError(f"row {last.line} says {cell!r}, so it looks like a summary of the others; delete it")
