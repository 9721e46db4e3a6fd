"""Takes labels out of a table or an array, and orders and weighs classes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.core.dtypes import Array
from unfreeze.finetune.data import numerals
from unfreeze.finetune.data.examples import Say
from unfreeze.finetune.data.features import category, spellings
from unfreeze.finetune.data.lists import as_list, items_of
from unfreeze.finetune.data.table import Table

MANY_CLASSES = 20
_ANSWERS = {"no": 0.0, "n": 0.0, "yes": 1.0, "y": 1.0}


def column_numbers(table: Table, column: str) -> Array | None:
    """Numbers or booleans; None for words."""
    if (numbers := table.numbers(column)) is None:
        return None
    return numbers.astype(bool) if all(map(numerals.is_truth, table.cells(column))) else numbers


def column_words(table: Table, column: str, say: Say) -> Array:
    """With one spelling for each."""
    cells = table.cells(column)
    names = spellings(cells)
    respelled = {cell: names[category(cell)] for cell in set(map(str, cells))}
    if others := sorted(cell for cell, label in respelled.items() if cell != label):
        say(f"Read the labels {listed(others)} as {listed(respelled[name] for name in others)}.")
    dtype = f"U{max(map(len, names.values()))}"
    return np.fromiter((respelled[str(cell)] for cell in cells), dtype, len(cells))


def holds_lists(table: Table, column: str) -> bool:
    return as_list(next((cell for cell in table.columns[column] if cell is not None), None)) is not None


def several_numbers(table: Table, columns: Sequence[str]) -> Array:
    """A column for each. Yes and no count as 1 and 0."""
    found = []
    for column in columns:
        if (numbers := table.numbers(column)) is None:
            cells = table.cells(column)
            numbers = np.fromiter((_ANSWERS.get(category(cell), np.nan) for cell in cells), float)
            for place in np.flatnonzero(np.isnan(numbers))[:1]:
                raise table.error(
                    place,
                    column,
                    f"with several --label columns, expected a number or yes or no, got {cells[place]!r}; "
                    "to leave a column out, use --ignore",
                )
        found.append(numbers)
    return np.column_stack(found)


def listed_numbers(table: Table, column: str) -> Array | None:
    """For a column of lists: a row for each, if they are numbers and equally many."""
    with suppress(ValueError, TypeError):
        rows = np.array([as_list(cell) for cell in table.columns[column]])
        if rows.ndim == 2 and rows.dtype.kind in "biuf" and np.isfinite(rows).all():
            return rows
    return None


def label_sets(table: Table, column: str, say: Say) -> Array:
    """A tuple of labels for each row, which is empty for an empty cell."""
    cells, separator = table.columns[column], None
    if not holds_lists(table, column):
        separator = next((mark for mark in "|;," if any(mark in str(cell) for cell in cells)), None)
        say(f"The labels in {column!r} are split at {repr(separator) if separator else 'spaces'}.")
    names = spellings(item for cell in cells for item in items_of(cell, separator) if item)
    sets = np.empty(len(cells), object)
    for place, cell in enumerate(cells):
        sets[place] = tuple(names[category(item)] for item in items_of(cell, separator) if item)
    return sets


def arranged(present: Sequence[str], known: Sequence[str]) -> tuple[list[str], list[str]] | None:
    """If `known` has all the classes that are `present`: those as it spells them, and all of its own."""
    respelled = {category(name): name for name in known}
    theirs = [name if name in known else respelled.get(category(name)) for name in present]
    return None if None in theirs or len(set(theirs)) < len(present) else (list(map(str, theirs)), list(known))


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by their value, and words by the alphabet."""
    return sorted(names, key=lambda name: (0, int(name), "") if name.isdecimal() else (1, 0, category(name), name))


def class_weights(wanted: str, names: Sequence[str], balanced: Array, say: Say) -> Array:
    """From the value of --class-weights."""
    weights = balanced
    if wanted != "balanced":
        weights = np.ones(len(names))
        for entry in wanted.split(","):
            name, _, number = entry.rpartition("=")
            found = arranged([name.strip()], names)
            if not found or not re.fullmatch(r"\d+\.?\d*|\.\d+", number.strip()):
                raise DataError(
                    f"expected --class-weights to be 'balanced', or such as '{names[0]}=2', got {entry!r}; "
                    f"the classes are {listed(names)}"
                )
            weights[names.index(found[0][0])] = float(number)
    shown = [f"{name!r} {weight:.3g}" for name, weight in zip(names, weights, strict=True)]
    say(f"Class weights: {', '.join(shown[:12])}{', ...' * (len(shown) > 12)}.")
    return weights


def balancing(counts: Array) -> Array:
    """Weights with which each class that occurs counts the same."""
    return np.where(counts > 0, counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1), 1)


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
    raise DataError(
        f"{where}: expected one class for each example, got shape {array.shape}; "
        "give --task regression or --task multilabel"
    )


def have_fractions(labels: Array) -> bool:
    return labels.dtype.kind == "f" and bool((labels[np.isfinite(labels)] % 1).any())
