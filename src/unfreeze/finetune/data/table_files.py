"""Opens a table in CSV, TSV, JSON Lines, Parquet or .xlsx, with or without gzip. It is read piece by piece."""

from __future__ import annotations

import codecs
import gzip
import io
import itertools
import json
import re
import zlib
from array import array
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from unfreeze._util.errors import DataError
from unfreeze.finetune.data import numerals, records
from unfreeze.finetune.data.delimited import Lines, read_rows
from unfreeze.finetune.data.examples import Say, quiet
from unfreeze.finetune.data.headers import Row, folded, split_header
from unfreeze.finetune.data.spool import Column, Spool, chunks
from unfreeze.finetune.data.table import CELLS_AT_ONCE, Table, of_records

_INDEX = re.compile(r"|Unnamed: 0|__index_level_\d+__")
_TOTALS = re.compile(r"(grand |sub)?totals?|sum|summe|gesamt|average|mean")
_EXPECTED = "expected CSV, TSV, JSON Lines, Parquet or .xlsx"
_BLOCK = 2**18


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, DataError) as error:
        raise DataError(f"cannot read {str(path)!r}: {getattr(error, 'strerror', None) or error}") from None


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_packed else path.open("rb")


def _decoded(file: IO[bytes], encoding: str, errors: str = "strict") -> Iterator[str]:
    file.seek(0)
    return codecs.iterdecode(iter(lambda: file.read(_BLOCK), b""), encoding, errors)


def _encoding(file: IO[bytes], say: Say) -> str:
    encoding, line = json.detect_encoding(file.read(4)), 1  # by the byte-order mark or the zeros, and otherwise UTF-8
    try:
        for text in _decoded(file, encoding):
            if "\0" in text:
                raise DataError(f"it is not text; {_EXPECTED}")
            line += text.count("\n")
    except UnicodeDecodeError as error:
        has_utf8 = not all(text.isascii() for text in _decoded(file, "utf-8", "ignore"))
        is_western = not any("\ufffd" in text or "\0" in text for text in _decoded(file, "cp1252", "replace"))
        if encoding != "utf-8" or has_utf8 or not is_western:
            line += error.object[: error.start].count(b"\n")
            raise DataError(f"row {line} is not valid {encoding}; save the table as UTF-8") from None
        say("The table is not UTF-8, so it was read as Windows-1252.")
        return "cp1252"
    return encoding


def text_lines(path: Path, say: Say) -> Lines:
    with _open(path) as file:
        encoding = _encoding(file, say)

    def lines() -> Iterator[str]:
        with io.TextIOWrapper(_open(path), encoding) as text:
            for line in text:
                yield line.replace("\ufeff", "").removesuffix("\x1a")

    return lines


def read_table(
    path: Path,
    wanted: Collection[str] = (),
    say: Say = quiet,
    *,
    has_header: bool | None = None,
    whole: Collection[str] = (),
) -> Table:
    """The format is told from the content.

    `wanted` are names of columns, which help to find the header. Those in `whole` may hold a list in each cell.
    """
    with explaining_failure(path):
        table = _read(path, set(map(folded, wanted)), has_header, set(map(folded, whole)), say)
        if not len(table):
            raise DataError("it has no rows of data")
    for name in [name for name in table.columns if _INDEX.fullmatch(name) and name not in wanted]:
        say("Left out the column without a name, which holds the names or numbers of the rows.")
        del table.columns[name]
    return table


def _read(path: Path, wanted: set[str], has_header: bool | None, whole: set[str], say: Say) -> Table:
    source = repr(str(path))
    with _open(path) as file:
        start = file.read(4)
        if start == b"PAR1":
            return of_records(source, records.spread(records.parquet_records(file), whole))
        if start == b"PK\x03\x04":
            rows = records.workbook_rows(file, wanted, say)
            return _of_rows(source, *split_header(rows, wanted, has_header, say), "", say)
        if start == b"\xd0\xcf\x11\xe0":
            raise DataError("it is a workbook in the old .xls format, or one with a password; save it as .xlsx or CSV")
    lines = text_lines(path, say)
    opening = "".join(itertools.islice(filter(str.strip, lines()), 3))
    if re.match(r'\s*(\{\s*"|\[\s*\{)', opening) or ".jsonl" in path.name.lower():
        return of_records(source, records.spread(records.json_records(lines()), whole))
    if not opening:
        raise DataError("it is empty")
    rows, separator = read_rows(lines, wanted)
    return _of_rows(source, *split_header(rows, wanted, has_header, say), separator, say)


def _of_rows(source: str, header: list[str] | None, rows: Iterator[Row], separator: str, say: Say) -> Table:
    """A workbook has no `separator`, and leaves out the empty cells at the end of a row."""
    if (first := next(rows, None)) is None:
        return Table(source, {}, [])
    names = [" ".join(name.split()) for name in header or (f"column {n + 1}" for n in range(len(first.cells)))]
    width = max((place + 1 for place, name in enumerate(names) if name), default=0)
    spool, lines = Spool(), array("q")
    columns = [Column(spool) for _ in range(width)]
    for chunk in chunks(itertools.chain([first], rows), max(CELLS_AT_ONCE // max(width, 16), 1)):
        for line, cells in chunk:
            if (separator and len(cells) < width) or any(map(str.strip, cells[width:])):
                hint = f"; a value that holds {separator!r} needs quotes" if separator and len(cells) > width else ""
                other = "the header names" if header else f"row {first.line} has"
                raise DataError(f"row {line} has {len(cells)} cells, but {other} {width}{hint}")
            cells += [""] * (width - len(cells))
            lines.append(line)
        for place, column in enumerate(columns):
            column.extend([row.cells[place].strip() or None for row in chunk])
    kept = []
    for place, (name, column) in enumerate(zip(names, columns, strict=False)):
        filled = next((line for line, cell in zip(lines, column, strict=True) if cell), None)
        if filled and not name and any(names[:place]):
            raise DataError(f"row {filled} has a value in column {place + 1}, which has no name in the header")
        if filled or (name and header):
            kept.append((name, column))
    records.require_distinct(name for name, _ in kept)
    table = Table(source, dict(kept), lines, separator, header is not None)
    _refuse_totals(table, say)
    return table


def _numbers_above(table: Table, column: str) -> Any:
    """Of all rows but the last. None unless they are numbers."""
    with suppress(numerals.CellError):
        cells = list(itertools.islice(table.columns[column], len(table) - 1))
        return numerals.parse(cells, set, table.separator, gaps=True)
    return None


def _sums_up(table: Table, column: str) -> bool:
    """Whether the last cell is the sum or the mean of the others, and not just one more of their values."""
    with suppress(DataError):
        if (numbers := table.numbers(column, gaps=True)) is not None:
            above, last = numbers[:-1][numbers[:-1] == numbers[:-1]], numbers[-1]
            totals = (above.sum(), above.mean()) if len(above) and last not in above else ()
            return any(abs(last - total) <= 0.01 * abs(total) for total in totals)
    return False


def _refuse_totals(table: Table, say: Say) -> None:
    """The word alone does not make a summary, as "mean" may well be a text or a class."""
    last = {name: cells[-1] for name, cells in table.columns.items()}
    for name, cell in last.items():
        if cell is None or not _TOTALS.fullmatch(folded(cell).rstrip(":")):
            continue
        if sum(folded(other) == folded(cell) for other in table.columns[name] if other) > 1:
            continue
        is_misplaced = len(table) > 1 and _numbers_above(table, name) is not None
        if None in last.values() or is_misplaced or any(_sums_up(table, other) for other in last if other != name):
            raise DataError(f"row {table.lines[-1]} says {cell!r}, so it looks like a summary of the others; delete it")
        say(f"Row {table.lines[-1]} says {cell!r}, but holds no totals of the others, so it is read as data.")
