"""Splits a CSV or TSV file into rows, as spreadsheets and people write them."""

from __future__ import annotations

import csv
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Literal, TypeAlias

from unfreeze._util.errors import DataError
from unfreeze.finetune.data.headers import ROWS_SAMPLED, Row, holds, usual_width

Lines: TypeAlias = Callable[[], Iterator[str]]
"""Each call goes through the file anew."""

_SEPARATORS = "\t;,|"
_NO_SEPARATOR = "\x1f"
_LARGEST_CELL = 2**31 - 1
_DECLARATION = re.compile(r'"?sep=([^\n"])"?[^\w\n]*\n', re.IGNORECASE)


def _rows(lines: Iterable[str], separator: str, quoted: bool = True, strict: bool = True) -> Iterator[Row]:
    """Those that are not empty."""
    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True, strict=strict)
    start = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(start, cells)
            start = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"row {start} has a quotation mark that is not closed or not doubled ({error})") from None


def _separator(lines: list[str], wanted: Collection[str]) -> str:
    def fit(separator: str) -> tuple[bool, bool, float]:
        rows = list(itertools.islice(_rows(lines, separator, strict=False), ROWS_SAMPLED))
        width = usual_width(len(row.cells) for row in rows)
        regular = sum(len(row.cells) == width for row in rows) / max(len(rows), 1)
        splits_header = any(len(row.cells) > 1 and holds(row, wanted) for row in rows)
        return splits_header, width > 1, regular

    fits = {separator: fit(separator) for separator in _SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    first = next(_rows(lines, best, strict=False), Row(0, []))
    alone = len(first.cells) == 1 and holds(first, wanted) and not fits[best][0]
    # One column may hold any of them, in texts or as decimal marks.
    return best if any(fits[best][:2]) and not alone else _NO_SEPARATOR


def _is_quoted(lines: Lines, separator: str) -> bool:
    """Files of tabs often have no quoting at all, and then a text may start with a quote."""
    if separator not in ("\t", _NO_SEPARATOR):
        return True
    try:
        widths = Counter(len(row.cells) for row in _rows(lines(), separator))
    except DataError:
        return False
    width = usual_width(widths.elements())
    return width == 1 or widths[width] >= sum(len(row.cells) == width for row in _rows(lines(), separator, False))


def read_rows(lines: Lines, wanted: Collection[str]) -> tuple[Iterator[Row], str]:
    """The rows and their separator. `wanted` are folded names of columns."""
    csv.field_size_limit(_LARGEST_CELL)
    declared = _DECLARATION.fullmatch(next(lines(), ""))

    def body() -> Iterator[str]:
        return itertools.chain(["\n"], itertools.islice(lines(), 1, None)) if declared else lines()

    # A number is no sign of the header: a comma would cut it out of any row of decimals.
    names = [name for name in wanted if not name.isdecimal()]
    separator = declared[1] if declared else _separator(list(itertools.islice(lines(), 4 * ROWS_SAMPLED)), names)
    return _rows(body(), separator, _is_quoted(body, separator)), separator
