"""Reads a column of numbers in either convention, 1,234.5 or 1.234,5, and never guesses between them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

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


def _plain_numbers(cells: Sequence[Any]) -> list[float] | None:
    """The short way, for a column that leaves no doubt."""
    with suppress(TypeError, ValueError):
        text = "".join(cells)
        if _PLAIN_DIGITS.fullmatch(text) and ("." not in text or any(_readings(cell) == "." for cell in cells)):
            values = list(map(float, cells))
            return values if math.isfinite(sum(values)) else None
    return None


def parse(cells: Sequence[Any], marks_nearby: Callable[[], set[str]], separator: str) -> list[float] | None:
    """None for a column of words. Where the column leaves its decimal mark open, the rest of the table may tell."""
    if values := _plain_numbers(cells):
        return values
    readings = list(map(_readings, cells))
    if words := [place for place, reading in enumerate(readings) if not reading]:
        proper = sum(not (lacks_value(str(cells[place])) or is_decorated(str(cells[place]))) for place in words)
        numbers = len(cells) - len(words)
        # Codes such as 1, 2, 3 and "other" are words, each of which comes often.
        is_stray = proper < numbers and len({str(cells[place]) for place in words}) * 3 > proper
        if proper >= numbers or (proper and not is_stray and len(set(map(str, cells))) * 4 < len(cells)):
            return None
        raise CellError(words[0], f"expected a number as in the other rows, got {cells[words[0]]!r}")
    sure = {reading: place for place, reading in reversed(list(enumerate(readings))) if len(reading) == 1}
    if len(sure) > 1:
        first, second = sorted(sure.values())
        raise CellError(second, f"{cells[second]!r} has another decimal mark than {cells[first]!r} above it")
    mark = next(iter(sure), None) or _open_mark(cells, marks_nearby, separator)
    values = [_value(cell, mark) for cell in cells]
    for place, value in enumerate(values):
        if not math.isfinite(value):
            raise CellError(place, f"expected a finite number, got {cells[place]!r}")
    return values


def _open_mark(cells: Sequence[Any], marks_nearby: Callable[[], set[str]], separator: str) -> str:
    unclear = [place for place, cell in enumerate(cells) if isinstance(cell, str) and ("." in cell or "," in cell)]
    if not unclear:
        return "."
    if len(nearby := marks_nearby()) == 1:
        return next(iter(nearby))
    if separator != ";" and not nearby and not any("," in cells[place] for place in unclear):
        return "."
    cell = cells[unclear[0]]
    whole = re.sub("[.,]", "", cell)
    raise CellError(unclear[0], f"{cell!r} may be a fraction or {whole}; write {cell}0 for the first, or {whole}")
