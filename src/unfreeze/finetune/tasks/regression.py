"""One or several quantities for each example."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from unfreeze import metrics, ops
from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph, data_of
from unfreeze.core.dtypes import Array
from unfreeze.finetune.data.examples import Examples, Say, widened
from unfreeze.finetune.data.modality import Labelled
from unfreeze.finetune.data.table import Table
from unfreeze.finetune.description import Description
from unfreeze.finetune.heads import Ending, Head, last_op
from unfreeze.finetune.running import Prediction, score_rows
from unfreeze.finetune.scaling import Choice, scale_targets
from unfreeze.finetune.tasks import units
from unfreeze.finetune.tasks.labels import (
    array_labels,
    column_numbers,
    have_fractions,
    holds_lists,
    listed_numbers,
    not_a_number,
)
from unfreeze.finetune.tasks.task import Context, Objective, Review, Shown, Task
from unfreeze.pictures import review as sections

_MOST_SHOWN = 12
_RANGES = {"relu": (0, math.inf), "softplus": (0, math.inf), "exp": (0, math.inf), "tanh": (-1, 1)}


class _EachColumn(metrics.Regression):
    """Also gives r2 for each of several columns, under its name."""

    def __init__(self, predictions: Any, labels: Any, columns: Sequence[str]) -> None:
        super().__init__(predictions, labels)
        self._columns = columns

    def result(self) -> dict[str, float]:
        each = zip(self._columns, self.per_column()["r2"].tolist(), strict=True)
        return super().result() | {f"r2 of {name}": r2 for name, r2 in each if self._columns[1:]}


@dataclass
class Regression(Task):
    """The values have a row for each example."""

    columns: list[str]

    @classmethod
    def read_column(cls, table: Table, column: str, say: Say) -> Array:
        if holds_lists(table, column):
            if (rows := listed_numbers(table, column)) is None:
                raise DataError(f"{table.source}, column {column!r}: expected equally long lists of numbers")
            return rows
        if (numbers := column_numbers(table, column)) is None:
            raise not_a_number(table, column)
        return numbers

    @classmethod
    def read_array(cls, array: Array, where: str) -> Array:
        return array_labels(array, where, one_hot=False, rows=True)

    @classmethod
    def suits(cls, labels: Array) -> bool:
        return have_fractions(labels) or labels.ndim > 1

    @classmethod
    def of(cls, data: Labelled, context: Context) -> Self:
        if data.labels.dtype.kind == "U":
            raise DataError(f"expected numbers for a regression, got {str(data.labels.flat[0])!r}")
        if context.classes:
            raise DataError("a regression has no classes; leave out --classes, or give --task classification")
        values, columns = data.labels.astype(np.float64).reshape(len(data.labels), -1), data.description.label_columns
        if len(columns) != values.shape[1]:
            columns = [f"{data.description.label}[{place}]" for place in range(values.shape[1])]
        if columns[1:]:
            context.ending.say(f"Task: regression of {len(columns)} targets, in this order: {listed(columns)}.")
        else:
            context.ending.say("Task: regression" + ("." if context.is_named else ", as the labels have fractions."))
        return cls(values, columns)

    def fit_head(self, ending: Ending) -> Head:
        width, node = self.values.shape[1], last_op(ending.output)
        is_bounded = node and node.op.name in _RANGES and (ending.output.shape or ())[1:] in ((), (width,))
        if node and is_bounded and not self._lie_within(*_RANGES[node.op.name]):
            ending.end_at(node.inputs[0])
            ending.say(f"Took away the final {node.op.name}, as the labels lie outside its range.")
        ending.unpair()
        reaches = ending.activation is None or (ending.activation == "sigmoid" and self._lie_within(0, 1))
        fits = ending.count == width and reaches
        if ending.settings.keeps_structure:
            return self._head_without_scaling(ending, fits)
        return ending.keep(ending.output) if fits else ending.renew(width, None, "values")

    def _head_without_scaling(self, ending: Ending, fits: bool) -> Head:
        width = self.values.shape[1]
        is_far = fits and not ending.activation and units.is_in_another_unit(ending, self.values)
        if head := ending.replaced(width, None) if is_far else None:
            ending.say("Head: replaced, as the model's values are far from the labels.")
        elif fits:
            units.make_room(ending, self.values)
            return ending.keep(ending.output)
        else:
            head = ending.renew(width, None, "values")
        if head.action == "replaced":
            units.start_at(ending, head, self.values)
        return head

    def _lie_within(self, least: float, most: float) -> bool:
        return bool(least <= self.values.min() and self.values.max() <= most)

    def scalings(self, graph: Graph, head: Head) -> list[Choice]:
        return scale_targets(graph, head, self.values)

    def objective(self, graph: Graph, head: Head) -> Objective:
        given, deviation = widened(head.logits), self.values.std(axis=0)
        labels = graph.placeholder(data_of(graph).fresh_name("labels"), given.dtype, (None, len(deviation)))
        errors = (given - labels) / np.where(deviation > 0, deviation, 1)
        name, metric = "mean squared error, relative to the labels' variance", _EachColumn(given, labels, self.columns)
        return Objective(ops.mean(errors * errors), name, metric, {labels: lambda rows: self.values[rows]})

    def describe(self, description: Description, head: Head) -> None:
        description.labels, description.scores = [], "values"

    def shown(self) -> Mapping[str, Shown]:
        if 1 < len(self.columns) <= _MOST_SHOWN:
            return {f"r2 of {name}": Shown(f"R2 of {name}") for name in self.columns}
        return {"rmse": Shown("RMSE", "{:.4g}"), "r2": Shown("R2")}

    def report(self, review: Review) -> list[str]:
        rows, given, wanted = review.joined()
        errors = np.abs(given - wanted) / np.where((spread := self.values.std(axis=0)) > 0, spread, 1)
        cases: list[sections.Case] = []
        for place in np.argsort(-errors.max(axis=1), kind="stable")[: sections.MOST_CASES]:
            column = errors[place].argmax()
            notes = {"target": self.columns[column]} if self.columns[1:] else {}
            notes |= {"actual": f"{wanted[place, column]:.5g}", "predicted": f"{given[place, column]:.5g}"}
            cases.append(review.case(rows[place], notes))
        return [sections.predicted_against_actual(self.columns[:_MOST_SHOWN], given, wanted), sections.worst(cases)]

    @classmethod
    def predictions(
        cls, stored: Description, scores: Any, examples: Examples | None, top: int | None
    ) -> list[Prediction]:
        rows, names = score_rows(scores, examples.names if examples else None)
        values = rows.astype(float).tolist()
        if stored.more_labels:
            titles = [f"{name} (predicted)" if name in ("example", "top") else name for name in stored.label_columns]
            entries = [dict(zip(titles, row, strict=True)) for row in values]
        else:
            entries = [{"value": row[0] if len(row) == 1 else row} for row in values]
        return [{"example": name} | entry for name, entry in zip(names, entries, strict=True)]
