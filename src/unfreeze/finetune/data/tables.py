"""Gives a table's columns to a model's inputs."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.finetune.data import numerals
from unfreeze.finetune.data.delimited import folded
from unfreeze.finetune.data.examples import Arrays, Examples, Say, inputs_of
from unfreeze.finetune.data.modality import Labelled, LabelReader, Source
from unfreeze.finetune.data.table_files import Table, read_table
from unfreeze.finetune.description import Description, Feature

OPTIONS = ()


def category(cell: Any) -> str:
    """What is the same in the spellings of one category or label."""
    name = folded(str(cell))
    return name.removesuffix(".") if name[-2:-1].isalpha() else name


def spellings(cells: Sequence[Any]) -> dict[str, str]:
    """From each category to its most common spelling, in alphabetical order."""
    counts = Counter(" ".join(str(cell).split()) for cell in cells)
    rarest_first = sorted(counts, key=lambda name: (counts[name], name))
    return dict(sorted({category(name): name for name in rarest_first}.items()))


def _width(variable: Variable) -> int | None:
    """The numbers in one example, unless that is open."""
    sizes = None if variable.shape is None else variable.shape[1:]
    known = [size for size in sizes or () if isinstance(size, int)]
    return math.prod(known) if sizes is not None and len(known) == len(sizes) else None


def _categories(table: Table, column: str) -> list[str] | None:
    if table.numbers(column) is not None:
        return None
    cells = table.cells(column)
    names = list(spellings(cells).values())
    if all(numerals.is_decorated(name) or numerals.lacks_value(name) for name in names):
        raise table.error(0, column, f"expected a plain number, without a unit or a date's marks, got {cells[0]!r}")
    if len(names) > max(len(cells) // 2, 4):
        raise table.error(
            0,
            column,
            f"expected numbers or a few categories, got {len(names)} different values such as {str(cells[0])[:40]!r}; "
            "leave the column out with --ignore, or name it with --text",
        )
    return names


def _shares(table: Table, columns: Sequence[str], inputs: Sequence[Variable]) -> tuple[list[Any], list[str]]:
    """Each input that is named as a column or a list is, with its columns; and the columns that are left."""
    named, left = [], list(columns)
    for item in inputs:
        stem = item.name.removesuffix(":0").removeprefix("serving_default_")
        own = [column for column in left if re.fullmatch(rf"{re.escape(stem)}(\[\d+\])+", column, re.IGNORECASE)]
        if not own and (column := table.find(stem)) in left and (len(inputs) > 1 or _width(item) == 1):
            own = [str(column)]
        if own:
            named.append((item, own))
            left = [column for column in left if column not in own]
    return named, left


def choose_features(table: Table, inputs: Sequence[Variable], ignored: Collection[str], say: Say) -> list[Feature]:
    """Inputs take the columns of their names, and the other inputs share the other columns in order."""
    if settings := [item.name for item in inputs if item.shape == ()]:
        raise DataError(f"a table cannot feed {listed(settings)}, a single value for a whole batch; use an .npz file")
    named, left = _shares(table, [column for column in table.columns if column not in ignored], inputs)
    features = [feature for item, own in named for feature in _spread(table, own, [item])]
    if others := [item for item in inputs if all(item is not taken for taken, _ in named)]:
        features += _spread(table, left, others)
        if len(others) > 1:
            say(f"No columns are named like the inputs {listed(item.name for item in others)}, so they go in order.")
    elif left:
        say(f"Left out {listed(left)}, for which the model has no input.")
    return features


def _spread(table: Table, columns: Sequence[str], inputs: Sequence[Variable]) -> list[Feature]:
    widths = list(map(_width, inputs))
    if len(inputs) > 1:
        widths = [width or 1 for width in widths]
    total = None if None in widths else sum(width or 0 for width in widths)
    as_text = all(item.dtype == dtypes.STRING for item in inputs)
    features = [Feature(column, "", None if as_text else _categories(table, column)) for column in columns]
    for fewest in (math.inf, 2, 3):  # of the categories that get a column each
        for feature in features:
            feature.one_hot = len(feature.categories or ()) >= fewest
        if features and total in (None, sum(feature.width for feature in features)):
            break
    else:
        if len(columns) > 1 and inputs[0].shape == (len(columns),):
            raise DataError(f"expected a batch axis in front of the features, but the model has {inputs[0]!r}")
        raise DataError(
            f"the model takes {total or 'some'} features in {listed(item.name for item in inputs)}, but {table.source} "
            f"has {len(columns)}: {listed(columns)}"
            + ("; leave some out with --ignore" * (len(columns) > (total or 0)))
        )
    waiting = features[::-1]
    for item, width in zip(inputs, widths, strict=True):
        room = width or len(features)
        while room > 0:
            waiting[-1].input = item.name
            room -= waiting.pop().width
        if room:
            raise DataError(f"the columns {listed(columns)} do not divide among the inputs; name them as the inputs")
    return features


def _block(table: Table, feature: Feature, variable: Variable) -> Array:
    """A row for each example, and `feature.width` columns."""
    column = table.require(feature.column)
    cells = table.cells(column)
    if variable.dtype == dtypes.STRING:
        return np.array([[str(cell)] for cell in cells], dtypes.STRING)
    if feature.categories is None:
        if (numbers := table.numbers(column)) is None:
            raise table.error(0, column, f"expected a number, got {cells[0]!r}")
        values = np.array(numbers)
    else:
        places = {category(name): place for place, name in enumerate(feature.categories)}
        values = np.array([places.get(category(cell), -1) for cell in cells])
        for place in np.flatnonzero(values < 0)[:1]:
            raise table.error(place, column, f"expected one of {listed(feature.categories)}, got {cells[place]!r}")
    block = values[:, None] == np.arange(feature.width) if feature.one_hot else values[:, None]
    with np.errstate(all="ignore"):
        converted: Array = block.astype(variable.dtype)
        lost = ~np.isfinite(converted) if dtypes.is_float(variable.dtype) else converted != block
    for place in np.flatnonzero(lost.any(axis=1))[:1]:
        raise table.error(place, column, f"{variable.name!r} is {variable.dtype}, which cannot hold {cells[place]!r}")
    return converted


def encode_features(table: Table, features: Sequence[Feature], inputs: Sequence[Variable]) -> Arrays:
    arrays = {}
    for item in inputs:
        if not (blocks := [_block(table, feature, item) for feature in features if feature.input == item.name]):
            raise DataError(f"the model records no column for its input {item.name!r}")
        rows = np.hstack(blocks)
        sizes = [-1] if item.shape is None else [size if isinstance(size, int) else -1 for size in item.shape[1:]]
        try:
            arrays[item.name] = rows.reshape(len(rows), *sizes)
        except ValueError:
            raise DataError(f"{rows.shape[1]} columns do not fill {item.name!r}, of shape {item.shape}") from None
    return Arrays(arrays, [f"row {line}" for line in table.lines])


def encode_for_training(table: Table, features: Sequence[Feature], inputs: Sequence[Variable], say: Say) -> Arrays:
    """Also notes the mean of each feature."""
    describe_features(features, say)
    examples = encode_features(table, features, inputs)
    for name, array in examples.arrays.items():
        if dtypes.is_float(array.dtype):
            means = iter(array.reshape(len(array), -1).mean(axis=0, dtype=float).tolist())
            for feature in (item for item in features if item.input == name):
                feature.mean = list(itertools.islice(means, feature.width))
    return examples


def describe_features(features: Sequence[Feature], say: Say) -> None:
    for name in dict.fromkeys(feature.input for feature in features):
        say(f"Input {name!r}: {listed(feature.column for feature in features if feature.input == name)}.")
    for feature in features:
        if feature.categories:
            code = "one-hot" if feature.one_hot else "fed as 0, 1 and so on"
            say(f"Column {feature.column!r} holds categories, {code}: {listed(feature.categories)}.")


def recognises(source: Source, stored: Description) -> bool:
    return True


def read(graph: Graph, source: Source, stored: Description, say: Say) -> Examples:
    wanted = [item.column for item in stored.features] or [item.name for item in graph.inputs]
    table = read_table(source.path, [*wanted, *source.ignore], say)
    features = stored.features
    if not features:
        features = choose_features(table, inputs_of(graph), list(map(table.require, source.ignore)), say)
        for feature in features:
            if feature.categories:  # codes that were made up now would mean nothing to the model
                cell = table.cells(feature.column)[0]
                raise table.error(0, feature.column, f"expected a number, got {cell!r}")
        describe_features(features, say)
    return encode_features(table, features, inputs_of(graph))


def labelled_table(
    source: Source, label: str | None, text: str | None, reader: LabelReader, say: Say
) -> tuple[Table, str, Array, list[str]]:
    """The table, its column of labels, the labels, and the columns that are left to learn from."""
    table = read_table(source.path, [name for name in (label, text) if name], say)
    if label is None:
        raise DataError(f"say with --label which column holds the labels; the columns are {listed(table.columns)}")
    label = table.require(label)
    ignored = [label, *map(table.require, source.ignore)]
    others = [column for column in table.columns if column not in ignored]
    return table, label, reader.read_column(table, label, say), others


def read_labelled(graph: Graph, source: Source, stored: Description, reader: LabelReader, say: Say) -> Labelled:
    table, label, labels, others = labelled_table(source, source.label or stored.label, None, reader, say)
    features, inputs = stored.features, inputs_of(graph)
    if not features or any(table.find(feature.column) not in others for feature in features):
        features = choose_features(table, inputs, table.columns.keys() - others, say)
    return Labelled(
        encode_for_training(table, features, inputs, say), labels, Description(label=label, features=features)
    )
