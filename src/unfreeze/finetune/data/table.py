"""A table, as named columns whose cells know their row."""

from __future__ import annotations

import re
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.core.dtypes import Array
from unfreeze.finetune.data import numerals
from unfreeze.finetune.data.headers import folded
from unfreeze.finetune.data.spool import Column, Names, Spool, chunks

CELLS_AT_ONCE = 2**16


@dataclass
class Table:
    source: str
    columns: dict[str, Sequence[Any]]
    """A cell is text without spaces around it, or None if it is empty, or in a typed file any value."""
    lines: Sequence[int]
    """The number of each row in its file."""
    separator: str = ""
    has_header: bool = True
    held_out: int = 0
    """How many rows at the end come from `held_out_source`."""
    held_out_source: str = ""

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def names(self) -> Sequence[str]:
        lines = self.lines  # and not the table, whose cells can then be freed
        return Names(len(lines), lambda place: f"row {lines[place]}")

    def error(self, place: int, column: str, cause: str) -> DataError:
        source = self.source if place < len(self) - self.held_out else self.held_out_source
        named = f"column {column!r}" if self.has_header else column
        return DataError(f"{source}, row {self.lines[place]}, {named}: {cause}")

    def find(self, name: str) -> str | None:
        """The column's name as the table spells it. Without a header, its number will do."""
        if not self.has_header and name.isdecimal():
            name = f"column {int(name)}"
        if name in self.columns:
            return name
        for plain in (folded, lambda text: re.sub(r"[\s_.-]", "", folded(text))):
            if len(found := [column for column in self.columns if plain(column) == plain(name)]) == 1:
                return found[0]
        return None

    def require(self, name: str) -> str:
        if (column := self.find(name)) is not None:
            return column
        if not self.has_header:
            raise DataError(
                f"{self.source} has no header, and so no column {name!r}; give a number from 1 to {len(self.columns)}"
            )
        hint = ". If its first row is data, add --no-header" * name.isdecimal()
        raise DataError(f"{self.source} has no column {name!r}; its columns are {listed(self.columns)}{hint}")

    def cells(self, column: str, remedy: str = "fill it in or delete the row") -> Sequence[Any]:
        """None of them is empty."""
        cells = self.columns[column]
        if None in iter(cells):
            empty = [place for place, cell in enumerate(cells) if cell is None]
            others = f" (and in {len(empty) - 1} more)" if empty[1:] else ""
            raise self.error(empty[0], column, f"the value is missing{others}; {remedy}")
        return cells

    def numbers(self, column: str, gaps: bool = False) -> Array | None:
        """None if the column is one of words. With `gaps`, a missing value is NaN."""
        cells = self.columns[column] if gaps else self.cells(column)
        try:
            return numerals.parse(cells, lambda: self._decimal_marks, self.separator, gaps)
        except numerals.CellError as error:
            raise self.error(error.place, column, str(error)) from None

    @cached_property
    def _decimal_marks(self) -> set[str]:
        return {mark for cells in self.columns.values() for mark in numerals.decimal_marks(cells)}

    def followed_by(self, held_out: Table, names: Iterable[str]) -> Table:
        """One table of these columns, so that both parts get the same categories and spellings."""
        spool, columns = Spool(), dict[str, Sequence[Any]]()
        for name in names:
            columns[name] = joined = Column(spool)
            for cells in (self.columns[name], held_out.columns[held_out.require(name)]):
                for chunk in chunks(cells, CELLS_AT_ONCE):
                    joined.extend(chunk)
        lines = array("q", self.lines) + array("q", held_out.lines)
        return Table(self.source, columns, lines, self.separator, self.has_header, len(held_out), held_out.source)


def tidied(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell.strip() or None
    return None if cell != cell else cell


def of_records(source: str, records: Iterable[tuple[int, Mapping[str, Any]]]) -> Table:
    """From the number and the cells of each row. A row may lack some columns."""
    spool, columns, lines = Spool(), dict[str, Column](), array("q")
    waiting: list[Mapping[str, Any]] = []

    def store() -> None:
        for name in dict.fromkeys(name for record in waiting for name in record):
            if name not in columns:
                columns[name] = Column(spool)
                columns[name].extend([None] * (len(lines) - len(waiting)))
        for name, column in columns.items():
            column.extend([tidied(record.get(name)) for record in waiting])
        waiting.clear()

    for line, record in records:
        lines.append(line)
        waiting.append(record)
        if len(waiting) * max(len(record), 16) >= CELLS_AT_ONCE:
            store()
    store()
    return Table(source, dict(columns), lines)
