"""Tables in CSV, TSV, JSON Lines and Parquet, as named columns whose cells know their row."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from unfreeze._util.errors import DataError
from unfreeze._util.extras import import_extra
from unfreeze._util.text import listed
from unfreeze.finetune.data import numerals
from unfreeze.finetune.data.delimited import Grid, folded, read_grid
from unfreeze.finetune.data.examples import Say, quiet

_INDEX = re.compile(r"|Unnamed: 0|__index_level_\d+__")
_FOREIGN = {b"PK\x03\x04": "a workbook or zip archive", b"\xd0\xcf\x11\xe0": "a workbook", b"\x1f\x8b": "compressed"}


@dataclass
class Table:
    source: str
    columns: dict[str, list[Any]]
    """A cell is text as it was written, or None, or in a typed file any value."""
    lines: Sequence[int]
    """The number of each row in its file."""
    separator: str = ""

    def error(self, place: int, column: str, cause: str) -> DataError:
        return DataError(f"{self.source}, row {self.lines[place]}, column {column!r}: {cause}")

    def find(self, name: str) -> str | None:
        """The column's name as the table spells it."""
        if name in self.columns:
            return name
        for plain in (folded, lambda text: re.sub(r"[\s_.-]", "", folded(text))):
            if len(found := [column for column in self.columns if plain(column) == plain(name)]) == 1:
                return found[0]
        return None

    def require(self, name: str) -> str:
        if (column := self.find(name)) is None:
            raise DataError(f"{self.source} has no column {name!r}; its columns are {listed(self.columns)}")
        return column

    def cells(self, column: str) -> list[Any]:
        """None of them is empty, and texts have no spaces around them."""
        cells = [cell.strip() if isinstance(cell, str) else cell for cell in self.columns[column]]
        if empty := [place for place, cell in enumerate(cells) if cell is None or cell == "" or cell != cell]:
            others = f" (and in {len(empty) - 1} more)" if empty[1:] else ""
            raise self.error(empty[0], column, f"the value is missing{others}; fill it in or delete the row")
        return cells

    def numbers(self, column: str) -> list[float] | None:
        """None if the column is one of words."""
        try:
            return numerals.parse(self.cells(column), lambda: self._decimal_marks, self.separator)
        except numerals.CellError as error:
            raise self.error(error.place, column, str(error)) from None

    @cached_property
    def _decimal_marks(self) -> set[str]:
        return {mark for cells in self.columns.values() for mark in numerals.decimal_marks(cells)}


def read_table(path: Path, wanted: Collection[str] = (), say: Say = quiet) -> Table:
    """The format is told from the content. `wanted` are names of columns, which help to find the header."""
    source = repr(str(path))
    try:
        content = path.read_bytes()
        if content.startswith(b"PAR1"):
            table = _parquet(source, content)
        elif re.match(r'\s*(\{\s*"|\[\s*\{)', text := _text(content, say)) or path.suffix.lower() == ".jsonl":
            table = _json_lines(source, text)
        else:
            table = _delimited(source, read_grid(text, wanted, say))
        if not table.lines:
            raise DataError("it has no rows of data")
    except OSError as error:
        raise DataError(f"cannot read {source}: {error.strerror or error}") from None
    except DataError as error:
        raise DataError(f"cannot read {source}: {error}") from None
    for name in [name for name in table.columns if _INDEX.fullmatch(name) and name not in wanted]:
        say("Left out the column without a name, which holds the names or numbers of the rows.")
        del table.columns[name]
    return table


def _text(content: bytes, say: Say) -> str:
    for start, kind in _FOREIGN.items():
        if content.startswith(start):
            raise DataError(f"it is {kind}; expected CSV, TSV, JSON Lines or Parquet")
    encoding = json.detect_encoding(content)  # by the byte-order mark or the zeros, and otherwise UTF-8
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        text = content.decode("cp1252", errors="replace")
        if encoding != "utf-8" or "\ufffd" in text or not content.decode(errors="ignore").isascii():
            line = error.object[: error.start].count(b"\n") + 1
            raise DataError(f"row {line} is not valid {encoding}; save the table as UTF-8") from None
        say("The table is not UTF-8, so it was read as Windows-1252.")
    if "\0" in text:
        raise DataError("it is not text; expected CSV, TSV, JSON Lines or Parquet")
    return text.replace("\ufeff", "").removesuffix("\x1a")


def _require_distinct(names: Iterable[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"more than one column is named {listed(repeated)}")


def _delimited(source: str, grid: Grid) -> Table:
    header = grid.header or [f"column {place + 1}" for place in range(len(grid.rows[0].cells))]
    names = [" ".join(name.split()) for name in header]
    width = max(place for place, name in enumerate(names) if name) + 1
    for line, cells in grid.rows:
        if len(cells) < width or any(map(str.strip, cells[width:])):
            hint = f"; a value that holds {grid.separator!r} needs quotes" if len(cells) > width else ""
            raise DataError(f"row {line} has {len(cells)} cells, but the header names {width}{hint}")
    columns = []
    for place, name in enumerate(names[:width]):
        cells = [row.cells[place] for row in grid.rows]
        filled = next((row for row in grid.rows if row.cells[place].strip()), None)
        if filled and not name and any(names[:place]):
            raise DataError(f"row {filled.line} has a value in column {place + 1}, which has no name in the header")
        if filled or name:
            columns.append((name, cells))
    _require_distinct(name for name, _ in columns)
    return Table(source, dict(columns), [row.line for row in grid.rows], grid.separator)


def _json_lines(source: str, text: str) -> Table:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(record := dict(pairs)) < len(pairs):
            _require_distinct(key for key, _ in pairs)
        return record

    text = text.replace("\r\n", "\n").replace("\r", "\n")
    decoder, gap = json.JSONDecoder(object_pairs_hook=unique), re.compile(r"[\s,]*")
    records, lines = [], list[int]()
    line, start, end = 1, 0, 0
    while (found := gap.match(text, end)) and found.end() < len(text):
        line, start = line + text.count("\n", start, found.end()), found.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise DataError(f"row {line} is not valid JSON: {error}") from None
        for record in value if isinstance(value, list) else [value]:
            if not isinstance(record, dict):
                raise DataError(f"row {line} is not an object with a key for each column")
            records.append(record)
            lines.append(len(records) if isinstance(value, list) else line)
    return _of_records(source, records, lines)


def _of_records(source: str, records: Sequence[dict[str, Any]], lines: Sequence[int]) -> Table:
    """Lists and objects inside a record are spread over columns such as `vector[0]` and `size.width`."""
    columns: dict[str, list[Any]] = {}

    def put(name: str, value: Any, place: int) -> None:
        if isinstance(value, dict):
            for key, item in value.items():
                put(f"{name}.{key}", item, place)
        elif isinstance(value, list):
            for index, item in enumerate(value):
                put(f"{name}[{index}]", item, place)
        else:
            if name not in columns:
                columns[name] = [None] * len(records)
            columns[name][place] = value

    for place, record in enumerate(records):
        for name, value in record.items():
            put(name.strip(), value, place)
    return Table(source, columns, lines)


def _parquet(source: str, content: bytes) -> Table:
    arrow, parquet = (import_extra(name, "parquet", "reading Parquet") for name in ("pyarrow", "pyarrow.parquet"))
    try:
        table = parquet.ParquetFile(arrow.BufferReader(content)).read(use_threads=False)
    except arrow.ArrowException as error:
        raise DataError(str(error)) from None
    _require_distinct(table.column_names)
    return _of_records(source, table.to_pylist(), range(1, table.num_rows + 1))
