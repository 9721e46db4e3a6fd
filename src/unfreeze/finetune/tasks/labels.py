"""Takes one label for each example out of a table or an array."""

from __future__ import annotations

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.core.dtypes import Array
from unfreeze.finetune.data import numerals
from unfreeze.finetune.data.examples import Say
from unfreeze.finetune.data.table_files import Table
from unfreeze.finetune.data.tables import category, spellings

MANY_CLASSES = 20


def column_numbers(table: Table, column: str) -> Array | None:
    """Numbers or booleans; None for words."""
    if (numbers := table.numbers(column)) is None:
        return None
    return np.array(numbers, bool if all(map(numerals.is_truth, table.cells(column))) else None)


def column_words(table: Table, column: str, say: Say) -> Array:
    """With one spelling for each."""
    cells = table.cells(column)
    names = spellings(cells)
    labels = [names[category(cell)] for cell in cells]
    if others := sorted({str(cell) for cell, label in zip(cells, labels, strict=True) if str(cell) != label}):
        say(f"Read the labels {listed(others)} as {listed(names[category(name)] for name in others)}.")
    return np.array(labels)


def not_a_number(table: Table, column: str) -> DataError:
    return table.error(0, column, f"expected a plain number, got {table.cells(column)[0]!r}")


def require_plain_words(table: Table, column: str) -> None:
    """Refuses those that are more likely amounts or gaps than classes."""
    cells = table.cells(column)
    if len(names := spellings(cells)) > MANY_CLASSES and all(map(numerals.is_decorated, names)):
        raise not_a_number(table, column)
    for place, cell in enumerate(cells):
        if numerals.marks_a_gap(str(cell)):
            cause = f"{cell!r} looks like a missing label; delete the row, or give --task classification"
            raise table.error(place, column, cause)


def array_labels(array: Array, where: str, *, one_hot: bool, rows: bool) -> Array:
    """With `one_hot`, such rows become indices. With `rows`, an example may have several numbers."""
    if array.dtype.kind not in "biufUS" or not array.ndim or not array.size:
        raise DataError(f"{where}: expected a label for each example, got {array.dtype} of shape {array.shape}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise DataError(f"{where}, index {np.argwhere(~np.isfinite(array))[0, 0]}: the label is missing or infinite")
    flat = array.reshape(len(array), -1)
    if flat.shape[1] == 1:
        return np.char.decode(flat[:, 0], errors="replace") if array.dtype.kind == "S" else flat[:, 0]
    if array.dtype.kind in "biuf":
        if one_hot and np.isin(flat, (0, 1)).all() and (flat.sum(axis=1) == 1).all():
            return np.asarray(flat.argmax(axis=1))
        if rows:
            return flat
    raise DataError(f"{where}: expected one class for each example, got shape {array.shape}; or give --task regression")


def have_fractions(labels: Array) -> bool:
    return labels.dtype.kind == "f" and bool((labels[np.isfinite(labels)] % 1).any())
