"""Reads a column of numbers in either convention, 1,234.5 or 1.234,5, and never guesses between them."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np

from unfreeze.core.dtypes import Array
from unfreeze.finetune.data.spool import chunks

_CELLS_AT_ONCE = 8192
_GAPS = " \u00a0\u202f\u2009'\u2019"
_PLAIN_DIGITS = re.compile(r"[-+.eE0-9]*")
_TRUTHS = {"false": 0.0, "true": 1.0}
_NO_VALUE = re.compile(r"[-+]?(nan|inf|infinity)|n/?a|n\.a\.|null|none|nil|\\n|<na>|[-\u2013\u2014?.]+|#.*", re.I)
_DECORATED = re.compile(r"[^\w]*\d[\d\W]*|[-+]?[\d.,]+ \w{1,4}|[A-Z]{3} [-+]?[\d.,]+|\d{4}-\d\d-\d\d.*")
"""Amounts, percentages, dates and the like, which are neither numbers nor the names of categories."""


def _convention(decimal: str, thousands: str) -> re.Pattern[str]:
    groups = rf"[1-9]\d{{0,2}}([{thousands}{_GAPS}]\d{{3}})+|[1-9]\d?([{thousands}]\d\d)+[{thousands}]\d{{3}}"
    return re.compile(rf"[-+\u2212]?(?=[{decimal}]?\d)({groups}|\d*)([{decimal}]\d*)?([eE][-+]?\d+)?", re.ASCII)


_CONVENTIONS = {".": _convention(".", ","), ",": _convention(",", ".")}
_PLAIN = {
    mark: str.maketrans({mark: ".", "\u2212": "-", other: None} | dict.fromkeys(_GAPS)) for mark, other in (".,", ",.")
}


class CellError(ValueError):
    def __init__(self, place: int, cause: str) -> None:
        super().__init__(cause)
        self.place = place


def _readings(cell: Any) -> str:
    """The decimal marks with which the cell is a number."""
    if not isinstance(cell, str):
        return ".," if isinstance(cell, int | float | Decimal) else ""
    if cell.lower() in _TRUTHS:
        return ".,"
    return "".join(mark for mark, pattern in _CONVENTIONS.items() if pattern.fullmatch(cell))


def _value(cell: Any, mark: str) -> float:
    if isinstance(cell, str):
        return _TRUTHS[cell.lower()] if cell.lower() in _TRUTHS else float(cell.translate(_PLAIN[mark]))
    return float(Decimal(cell))  # an integer that is too large becomes infinite


def is_truth(cell: Any) -> bool:
    return isinstance(cell, bool) or (isinstance(cell, str) and cell.lower() in _TRUTHS)


def lacks_value(cell: str) -> bool:
    return bool(_NO_VALUE.fullmatch(cell))


def marks_a_gap(cell: str) -> bool:
    """Stricter than `lacks_value`, as "none" or "-" may well be the name of a class."""
    return cell in ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "\\N", "?")


def is_decorated(cell: str) -> bool:
    return bool(_DECORATED.fullmatch(cell))


def decimal_marks(cells: Sequence[Any]) -> set[str]:
    """Those that a column of numbers is sure to use."""
    readings = {_readings(cell.strip()) for cell in cells if isinstance(cell, str) and cell.strip()}
    return set() if "" in readings else readings - {".,"}


def is_gap(cell: Any) -> bool:
    """Among numbers, where no word is a class."""
    return cell is None or (isinstance(cell, str) and lacks_value(cell) and "inf" not in cell.lower())


def _plain_numbers(cells: Sequence[Any]) -> Array | None:
    """The short way, for a column that leaves no doubt."""
    values, has_point, is_sure = np.empty(len(cells)), False, False
    with suppress(TypeError, ValueError):
        for number, chunk in enumerate(chunks(cells, _CELLS_AT_ONCE)):
            if not _PLAIN_DIGITS.fullmatch(text := "".join(chunk)):
                return None
            if "." in text and not is_sure:
                has_point, is_sure = True, any(_readings(cell) == "." for cell in chunk)
            values[number * _CELLS_AT_ONCE :][: len(chunk)] = list(map(float, chunk))
        return values if has_point == is_sure and np.isfinite(values).all() else None
    return None


def parse(
    cells: Sequence[Any], marks_nearby: Callable[[], set[str]], separator: str, gaps: bool = False
) -> Array | None:
    """None for a column of words. Where the column leaves its decimal mark open, the rest of the table may tell.

    With `gaps`, a missing value becomes NaN.
    """
    if (values := _plain_numbers(cells)) is not None:
        return values
    numbers, words, firsts = 0, Counter[str](), dict[str, int]()
    for place, cell in enumerate(cells):
        if not (gaps and is_gap(cell)):
            firsts.setdefault(reading := _readings(cell), place)
            if reading:
                numbers += 1
            else:
                words[str(cell)] += 1
    if words:
        if _are_categories(cells, words, numbers):
            return None
        cell = cells[firsts[""]]
        raise CellError(firsts[""], f"expected a number as in the other rows, got {cell!r}")
    if "." in firsts and "," in firsts:
        first, second = sorted((firsts["."], firsts[","]))
        raise CellError(second, f"{cells[second]!r} has another decimal mark than {cells[first]!r} above it")
    mark = next((mark for mark in ".," if mark in firsts), None) or _open_mark(cells, marks_nearby, separator)
    values = np.fromiter((math.nan if gaps and is_gap(cell) else _value(cell, mark) for cell in cells), float)
    for place in np.flatnonzero(np.isinf(values))[:1].tolist():
        raise CellError(place, f"expected a finite number, got {cells[place]!r}")
    return values


def _are_categories(cells: Sequence[Any], words: Counter[str], numbers: int) -> bool:
    proper = sum(count for word, count in words.items() if not (lacks_value(word) or is_decorated(word)))
    # Codes such as 1, 2, 3 and "other" are words, each of which comes often.
    are_strays = len(words) * 3 > proper
    return proper >= numbers or (not are_strays and len(set(map(str, cells))) * 4 < len(cells))


def _open_mark(cells: Sequence[Any], marks_nearby: Callable[[], set[str]], separator: str) -> str:
    def marked(marks: str) -> Iterator[int]:
        texts = ((place, cell) for place, cell in enumerate(cells) if isinstance(cell, str) and not is_gap(cell))
        return (place for place, cell in texts if any(mark in cell for mark in marks))

    if (first := next(marked(".,"), None)) is None:
        return "."
    if len(nearby := marks_nearby()) == 1:
        return next(iter(nearby))
    if separator != ";" and not nearby and next(marked(","), None) is None:
        return "."
    cell = cells[first]
    whole = re.sub("[.,]", "", cell)
    raise CellError(first, f"{cell!r} may be a fraction or {whole}; write {cell}0 for the first, or {whole}")
