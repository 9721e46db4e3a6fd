"""Finds where a table starts, and whether its first row names the columns or is data already."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from unfreeze.finetune.data import numerals
from unfreeze.finetune.data.examples import Say

ROWS_SAMPLED = 100
_NUMBER = re.compile(r"[-+\u2212]?(\d{1,3}([\s'\u2019]\d{3})+([.,]\d*)?|[\d.,]*\d[.,]?)([eE][-+]?\d+)?")
_NUMBERED_COLUMN = re.compile(r"column \d+")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)

    def cell(self, column: int) -> str:
        return self.cells[column].strip() if column < len(self.cells) else ""


def folded(name: str) -> str:
    """What is the same in names that differ only in letter case, width, spaces and invisible marks."""
    visible = name if name.isascii() else "".join(item for item in name if unicodedata.category(item) != "Cf")
    return " ".join(unicodedata.normalize("NFKC", visible).casefold().split())


def usual_width(widths: Iterable[int]) -> int:
    counts = Counter(widths)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def holds(row: Row, wanted: Collection[str]) -> bool:
    return any(folded(cell) in wanted for cell in row.cells)


def _is_word(cell: str) -> bool:
    return bool(cell) and not _NUMBER.fullmatch(cell) and not numerals.marks_a_gap(cell)


def _repeats(row: Row, names: list[str]) -> bool:
    """Whether it is the header again, as where files were joined."""
    return len(row.cells) == len(names) > 1 and all(folded(a) == b for a, b in zip(row.cells, names, strict=True))


class _Candidate:
    """The row that may be the header, compared with the rows below it."""

    def __init__(self, row: Row, below: list[Row]) -> None:
        names = [folded(cell) for cell in row.cells]
        others = [item for item in below if not _repeats(item, names)]
        columns = [[item.cell(place) for item in others if item.cell(place)] for place in range(len(row.cells))]
        cells = [cell.strip() for cell in row.cells]
        self.row, self.words = row, [cell for cell in cells if _is_word(cell)]
        self.numbers = [cell for cell in cells if _NUMBER.fullmatch(cell)]
        self.numeric = [place for place, column in enumerate(columns) if 2 * sum(map(_is_word, column)) < len(column)]
        self.recurring = [
            cell for cell, column in zip(cells, columns, strict=True) if _is_word(cell) and cell in column
        ]

    def has_words_above_numbers(self, row: Row) -> bool:
        return any(_is_word(row.cell(place)) for place in self.numeric)

    def counts_upwards(self) -> bool:
        """As years, wavelengths and pandas' numbers for columns do."""
        values = [float(cell) for cell in self.numbers if re.fullmatch(r"\d+(\.\d+)?", cell)]
        return len(values) == len(self.numbers) > 2 and all(a < b for a, b in itertools.pairwise(values))

    def is_header(self, wanted: Collection[str]) -> bool:
        if self.has_words_above_numbers(self.row):
            return True
        if not self.words:
            is_of_pandas = self.numbers == list(map(str, range(len(self.row.cells))))
            return self.counts_upwards() and (is_of_pandas or holds(self.row, wanted))
        is_named = any(folded(word) in wanted for word in self.words)
        if self.numeric:
            return not self.recurring and (is_named or self.counts_upwards())
        return is_named or not (self.recurring or any(map(_NUMBERED_COLUMN.fullmatch, wanted)))

    def is_in_doubt(self, wanted: Collection[str]) -> bool:
        """Whether a row that was taken for the header could be data too."""
        if self.has_words_above_numbers(self.row):
            return False
        return bool(self.numeric or self.recurring) or not holds(self.row, wanted)


def _first_row(sample: list[Row], wanted: Collection[str]) -> int:
    """The place of the row that holds a wanted name, or else of the first that is as wide as the others."""
    width = usual_width(row.filled for row in sample)
    full = [place for place, row in enumerate(sample) if row.filled >= max(width - 1, min(width, 2))] or [0]
    words = [name for name in wanted if not _NUMBER.fullmatch(name)]  # any row of data may hold a number
    if named := [place for place, row in enumerate(sample) if holds(row, wanted if place == full[0] else words)]:
        return next((place for place in named if place in full), named[0])
    return next((place for place in full if sample[place].filled >= width or not sample[place].cells[0]), full[0])


def split_header(
    rows: Iterator[Row], wanted: Collection[str], has_header: bool | None, say: Say
) -> tuple[list[str] | None, Iterator[Row]]:
    """The header, if there is one, and the rows of data. `wanted` are folded names of columns."""
    sample = list(itertools.islice(rows, ROWS_SAMPLED))
    if has_header is False or not sample:
        return None, itertools.chain(sample, rows)
    place = _first_row(sample, wanted)
    first = _Candidate(sample[place], sample[place + 1 :])
    # A wanted name may be a label in the midst of the data, which no title would look like.
    above = [row for row in sample[:place] if row.filled == first.row.filled]
    follows_data = first.numeric and above and not any(map(first.has_words_above_numbers, [*above, first.row]))
    if is_header := has_header or (first.is_header(wanted) and not follows_data):
        if not has_header and first.is_in_doubt(wanted):
            say(f"Row {first.row.line} is read as the names of the columns. If it is data, add --no-header.")
    else:
        alike = (len(row.cells) == len(first.row.cells) and not first.has_words_above_numbers(row) for row in sample)
        place = next(
            index for index, is_data in enumerate(alike) if is_data and 2 * sample[index].filled >= first.row.filled
        )
        say(f"Row {sample[place].line} is read as data, and the columns count from 1. If it names them, add --header.")
    if place:
        say(f"Skipped a title: everything above row {sample[place].line}.")
    if not is_header:
        return None, itertools.chain(sample[place:], rows)
    names = [folded(cell) for cell in first.row.cells]
    return first.row.cells, (row for row in itertools.chain(sample[place + 1 :], rows) if not _repeats(row, names))
