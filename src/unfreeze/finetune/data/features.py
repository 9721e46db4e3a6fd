"""Gives a table's columns to a model's inputs, as features."""

from __future__ import annotations

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable, graph_of
from unfreeze.finetune.data import imputing, numerals
from unfreeze.finetune.data.examples import Arrays, Say, inputs_of
from unfreeze.finetune.data.headers import folded
from unfreeze.finetune.data.spool import Spool, StoredRows
from unfreeze.finetune.data.table import Table
from unfreeze.finetune.description import Feature
from unfreeze.passes.reals import Levels, levels_of

_NUMBERS_AT_ONCE = 2**18


def category(cell: Any) -> str:
    """What is the same in the spellings of one category or label."""
    name = folded(str(cell))
    return name.removesuffix(".") if name[-2:-1].isalpha() else name


def spellings(cells: Iterable[Any]) -> dict[str, str]:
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
    if table.numbers(column, gaps=True) is not None:
        return None
    cells = table.columns[column]
    names = list(spellings(cell for cell in cells if cell is not None).values())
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


def _codes(table: Table, column: str, categories: Sequence[str]) -> Array:
    places = {category(name): float(place) for place, name in enumerate(categories)}
    cells = table.columns[column]
    known = {cell: places.get(category(cell), -1) for cell in set(cells)} | {None: math.nan}
    values = np.fromiter(map(known.__getitem__, cells), float)
    for place in np.flatnonzero(values < 0)[:1]:
        raise table.error(place, column, f"expected one of {listed(categories)}, got {cells[place]!r}")
    return values


def _levels(variable: Variable) -> Levels | None:
    """ONNX states an input's scale in a node, so that a table holds the integers. Elsewhere it holds real numbers."""
    return None if graph_of(variable).origin.format == "onnx" else levels_of(variable)


def _values(table: Table, feature: Feature, variable: Variable) -> Array:
    """A number or the index of a category for each row, and NaN where it is missing."""
    column = table.require(feature.column)
    cells = table.columns[column]
    if feature.categories is not None:
        values = _codes(table, column, feature.categories)
    elif (numbers := table.numbers(column, gaps=True)) is None:
        raise table.error(0, column, f"expected a number, got {cells[0]!r}")
    else:
        values = numbers
    if not feature.one_hot and _levels(variable) is None:
        with np.errstate(all="ignore"):
            converted = values.astype(variable.dtype)
            lost = ~np.isfinite(converted) if dtypes.is_float(variable.dtype) else converted != values
        for place in np.flatnonzero(lost & ~np.isnan(values))[:1]:
            cause = f"{variable.name!r} is {variable.dtype}, which cannot hold {cells[place]!r}"
            raise table.error(place, column, cause)
    return values


def _block(values: Array, feature: Feature) -> Array:
    """A row for each value, and `feature.width` columns."""
    column = values[:, None]
    return np.where(np.isnan(column), np.nan, column == np.arange(feature.width)) if feature.one_hot else column


def _typical(values: Array, feature: Feature) -> Array:
    """The median or the most common category, as a block."""
    known = values[~np.isnan(values)]
    typical = np.bincount(known.astype(int)).argmax() if feature.categories else np.median(known)
    return _block(np.array([typical], float), feature)


class _Encoder:
    """Goes through one column at a time, and then through some rows at a time, so that it never holds the table."""

    def __init__(self, table: Table, may_have_gaps: bool) -> None:
        self._table, self._may_have_gaps = table, may_have_gaps
        self.gaps: dict[str, tuple[int, int]] = {}
        """For each column with missing values: the place of the first, and their number."""
        self.typical: dict[Variable, Array] = {}
        self.means: dict[str, Array] = {}

    def gap_error(self, column: str, remedy: str) -> DataError:
        place, count = self.gaps[column]
        cell, others = self._table.columns[column][place], f" (and in {count - 1} more)" * (count > 1)
        cause = "the value is missing" if cell is None else f"expected a number, got {cell!r}, a missing value"
        return self._table.error(place, column, f"{cause}{others}; {remedy}")

    def _checked_values(self, feature: Feature, variable: Variable) -> Array:
        table = self._table
        values, column = _values(table, feature, variable), table.require(feature.column)
        if len(gaps := np.flatnonzero(np.isnan(values))):
            self.gaps[column] = int(gaps[0]), len(gaps)
            if not dtypes.is_float(variable.dtype):
                raise self.gap_error(column, f"fill it in, as {variable.name!r} is {variable.dtype} and has no NaN")
            if not self._may_have_gaps:
                raise self.gap_error(column, imputing.REMEDY)
        return values

    def encode(self, features: Sequence[Feature], variable: Variable) -> Array | StoredRows:
        table, width = self._table, sum(feature.width for feature in features)
        sizes = [-1] if variable.shape is None else [n if isinstance(n, int) else -1 for n in variable.shape[1:]]
        try:
            shape = np.empty(width).reshape(sizes).shape
        except ValueError:
            raise DataError(f"{width} columns do not fill {variable.name!r}, of shape {variable.shape}") from None
        if variable.dtype == dtypes.STRING:
            columns = [list(map(str, table.cells(table.require(feature.column)))) for feature in features]
            return np.array(columns, dtypes.STRING).T.reshape(len(table), *shape)
        step, spool, typical = max(_NUMBERS_AT_ONCE // width, 1), Spool(), []
        starts = range(0, len(table), step)
        for feature in features:
            values = self._checked_values(feature, variable)
            learnt = values[: len(table) - table.held_out]
            if self._may_have_gaps and not np.isnan(learnt).all():
                typical.append(_typical(learnt, feature))
            for start in starts:
                spool.add(values[start : start + step])
        if len(typical) == len(features):
            self.typical[variable] = np.hstack(typical).reshape(shape)
        rows, totals, counts = StoredRows(variable.dtype, shape), np.zeros((1, width)), np.zeros(width)
        levels = _levels(variable)
        for part in range(len(starts)):
            blocks = [_block(spool[place * len(starts) + part], feature) for place, feature in enumerate(features)]
            block = np.hstack(blocks)
            rows.extend(block := levels.of(block) if levels else block.astype(variable.dtype))
            totals = np.nansum(np.vstack([totals, wide := block.astype(float)]), axis=0, keepdims=True)
            counts += (~np.isnan(wide)).sum(axis=0)
        self.means[variable.name] = totals[0] / np.maximum(counts, 1)
        return rows


def _encoded(graph: Graph, table: Table, features: Sequence[Feature], impute: bool) -> tuple[Arrays, _Encoder]:
    encoder, arrays = _Encoder(table, impute or imputing.has_imputer(graph)), {}
    for item in inputs_of(graph):
        if not (own := [feature for feature in features if feature.input == item.name]):
            raise DataError(f"the model records no column for its input {item.name!r}")
        arrays[item.name] = encoder.encode(own, item)
    examples = Arrays(arrays, table.names)
    if impute:
        for column in [column for column, (_, count) in encoder.gaps.items() if count == len(table)]:
            raise table.error(0, column, "the column is empty, so nothing shows how to fill it in")
        imputing.add_imputer(graph, {x: fill for x, fill in encoder.typical.items() if dtypes.is_float(x.dtype)})
    for column, (place, _) in encoder.gaps.items():
        if not imputing.fills_in(graph, examples, place):
            raise encoder.gap_error(column, f"the model's imputer does not cover this row; {imputing.REMEDY}")
    return examples, encoder


def encode_features(graph: Graph, table: Table, features: Sequence[Feature]) -> Arrays:
    return _encoded(graph, table, features, impute=False)[0]


def encode_for_training(graph: Graph, table: Table, features: Sequence[Feature], impute: bool, say: Say) -> Arrays:
    """Also notes the mean of each feature. With `impute`, the model gets an imputer."""
    describe_features(features, say)
    examples, encoder = _encoded(graph, table, features, impute)
    if impute:
        say("Added an imputer: the model replaces NaN by the column's median, or by its most common category.")
    if encoder.gaps:
        count = sum(count for _, count in encoder.gaps.values())
        say(f"Missing values: {count:,} in {listed(encoder.gaps)}. They are fed as NaN, which the model fills in.")
    for name, mean in encoder.means.items():
        if dtypes.is_float(graph[name].dtype):
            means = iter(mean.tolist())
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
