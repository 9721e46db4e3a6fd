"""Tells classes from quantities, and gives each class its index."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.core.dtypes import Array
from unfreeze.finetune import numerals
from unfreeze.finetune.examples import Say
from unfreeze.finetune.features import category, spellings
from unfreeze.finetune.tables import Table

_MANY_CLASSES = 20


@dataclass
class Targets:
    values: Array
    """The index of each example's class, or for a regression a row of numbers for each example."""
    names: list[str]
    """Of the classes. A regression has none."""

    @property
    def width(self) -> int:
        return len(self.names) or int(self.values.shape[1])


def column_labels(table: Table, column: str, task: str | None, say: Say) -> Array:
    """Numbers, booleans or words, with one spelling for each word."""
    cells = table.cells(column)
    if all(map(numerals.is_truth, cells)):
        return np.array(table.numbers(column), bool)
    try:
        numbers = table.numbers(column)
    except DataError:
        if task != "classification":
            raise
        numbers = None
    if numbers is not None:
        return np.array(numbers)
    names = spellings(cells)
    are_amounts = all(map(numerals.is_decorated, names)) and len(names) > _MANY_CLASSES
    if task == "regression" or (task is None and are_amounts):
        raise table.error(0, column, f"expected a plain number, got {cells[0]!r}")
    for place, cell in enumerate(cells if task is None else ()):
        if numerals.marks_a_gap(str(cell)):
            cause = f"{cell!r} looks like a missing label; delete the row, or give --task classification"
            raise table.error(place, column, cause)
    labels = [names[category(cell)] for cell in cells]
    if others := sorted({str(cell) for cell, label in zip(cells, labels, strict=True) if str(cell) != label}):
        say(f"Read the labels {listed(others)} as {listed(names[category(name)] for name in others)}.")
    return np.array(labels)


def array_labels(array: Array, where: str, task: str | None) -> Array:
    """One for each example, or a row of quantities. One-hot rows become indices."""
    if array.dtype.kind not in "biufUS" or not array.ndim or not array.size:
        raise DataError(f"{where}: expected a label for each example, got {array.dtype} of shape {array.shape}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise DataError(f"{where}, index {np.argwhere(~np.isfinite(array))[0, 0]}: the label is missing or infinite")
    rows = array.reshape(len(array), -1)
    if rows.shape[1] == 1:
        return np.char.decode(rows[:, 0], errors="replace") if array.dtype.kind == "S" else rows[:, 0]
    if array.dtype.kind in "biuf":
        if task != "regression" and np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all():
            return np.asarray(rows.argmax(axis=1))
        if task == "regression" or (task is None and array.dtype.kind == "f" and (rows % 1).any()):
            return rows
    raise DataError(f"{where}: expected one class for each example, got shape {array.shape}; or give --task regression")


def _number_name(number: float) -> str:
    return str(int(number)) if number % 1 == 0 else str(number)


def _numbered_classes(present: list[float], head: int | None) -> list[float]:
    """Indices stay what they are where some have no example, if they start at 0 or fill the model's head."""
    count = int(present[-1]) + 1
    are_indices = present[0] >= 0 and all(number % 1 == 0 for number in present)
    if are_indices and (count == head or (present[0] == 0 and count <= 2 * len(present))):
        return list(range(count))
    return present


def targets_of(labels: Array, task: str | None, head: int | None, known: Sequence[str], say: Say) -> Targets:
    """`head` is the number of scores that the model gives, and `known` are the names that it has for them."""
    kind = labels.dtype.kind
    if task == "regression" or (task is None and kind == "f" and (labels % 1).any()):
        if kind == "U":
            raise DataError(f"expected numbers for a regression, got {str(labels.flat[0])!r}")
        say("Task: regression" + (", as the labels have fractions." if task is None else "."))
        return Targets(labels.astype(np.float64).reshape(len(labels), -1), [])
    distinct, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
    if kind in "bU":
        present = [str(item).lower() if kind == "b" else str(item) for item in distinct]
        names = sorted(present, key=lambda name: (category(name), name))
    else:
        present = list(map(_number_name, distinct.tolist()))
        names = list(map(_number_name, _numbered_classes(distinct.tolist(), head)))
    respelled = {category(name): name for name in known}
    theirs = [name if name in known else respelled.get(category(name)) for name in present]
    if None not in theirs and len(set(theirs)) == len(present):
        present, names = list(map(str, theirs)), list(known)
    elif len(present) < 2:
        raise DataError(f"expected at least two classes, but every label is {present[0]!r}")
    say(f"Task: classification into {len(names)} classes, in this order: {listed(names)}.")
    if unseen := sorted(set(names) - set(present), key=names.index):
        say(f"Warning: no example has the label {listed(unseen)}.")
    if kind in "iuf" and task is None and len(present) > _MANY_CLASSES and len(present) * 5 > len(labels):
        say("Warning: these are many classes for so few examples. If they are quantities, give --task regression.")
    elif rare := [name for name, count in zip(present, counts, strict=True) if count == 1]:
        say(f"Warning: only one example has the label {listed(rare)}.")
    index = {name: place for place, name in enumerate(names)}
    return Targets(np.array([index[name] for name in present], np.int64)[places], names)
