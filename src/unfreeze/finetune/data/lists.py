"""Cells that hold a list: a real one, or one that was written out as text."""

from __future__ import annotations

import ast
from contextlib import suppress
from typing import Any


def as_list(cell: Any) -> list[Any] | None:
    """A list, also if JSON or Python printed it into the cell. None for any other cell."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            cell = ast.literal_eval(cell)
    return cell if isinstance(cell, list) else None


def items_of(cell: Any, separator: str | None = None) -> list[str]:
    """Without a `separator`, a text is split at its spaces."""
    items = as_list(cell)
    if items is None:
        items = [] if cell is None else str(cell).split(separator)
    return [str(item).strip() for item in items]
