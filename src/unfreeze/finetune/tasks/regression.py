"""One or several quantities for each example."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from unfreeze import metrics, ops
from unfreeze._util.errors import DataError
from unfreeze.api.graph import Graph, data_of
from unfreeze.core.dtypes import Array
from unfreeze.finetune.data.examples import Say, widened
from unfreeze.finetune.data.table_files import Table
from unfreeze.finetune.description import Description
from unfreeze.finetune.heads import Ending, Head, last_op
from unfreeze.finetune.running import Prediction, score_rows
from unfreeze.finetune.scaling import Choice, scale_targets
from unfreeze.finetune.tasks.labels import (
    array_labels,
    column_numbers,
    have_fractions,
    not_a_number,
)
from unfreeze.finetune.tasks.task import Objective, Task

_RANGES = {"relu": (0, math.inf), "softplus": (0, math.inf), "exp": (0, math.inf), "tanh": (-1, 1)}


class Regression(Task):
    """The values have a row for each example."""

    shown: ClassVar = {"rmse": "RMSE {:.4g}", "r2": "R2 {:.3f}"}

    @classmethod
    def read_column(cls, table: Table, column: str, say: Say) -> Array:
        if (numbers := column_numbers(table, column)) is None:
            raise not_a_number(table, column)
        return numbers

    @classmethod
    def read_array(cls, array: Array, where: str) -> Array:
        return array_labels(array, where, one_hot=False, rows=True)

    @classmethod
    def suits(cls, labels: Array) -> bool:
        return have_fractions(labels)

    @classmethod
    def of(cls, labels: Array, ending: Ending, stored: Description, is_named: bool) -> Self:
        if labels.dtype.kind == "U":
            raise DataError(f"expected numbers for a regression, got {str(labels.flat[0])!r}")
        ending.say("Task: regression" + ("." if is_named else ", as the labels have fractions."))
        return cls(labels.astype(np.float64).reshape(len(labels), -1))

    def fit_head(self, ending: Ending) -> Head:
        width, node = self.values.shape[1], last_op(ending.output)
        is_bounded = node and node.op.name in _RANGES and (ending.output.shape or ())[1:] in ((), (width,))
        if node and is_bounded and not self._lie_within(*_RANGES[node.op.name]):
            ending.end_at(node.inputs[0])
            ending.say(f"Took away the final {node.op.name}, as the labels lie outside its range.")
        ending.unpair()
        reaches = ending.activation is None or (ending.activation == "sigmoid" and self._lie_within(0, 1))
        return ending.keep(ending.output) if ending.count == width and reaches else ending.renew(width, None, "values")

    def _lie_within(self, least: float, most: float) -> bool:
        return bool(least <= self.values.min() and self.values.max() <= most)

    def scalings(self, graph: Graph, head: Head) -> list[Choice]:
        return scale_targets(graph, head, self.values)

    def objective(self, graph: Graph, head: Head) -> Objective:
        given, deviation = widened(head.logits), self.values.std(axis=0)
        labels = graph.placeholder(data_of(graph).fresh_name("labels"), given.dtype, (None, len(deviation)))
        errors = (given - labels) / np.where(deviation > 0, deviation, 1)
        name, metric = "mean squared error, relative to the labels' variance", metrics.Regression(given, labels)
        return Objective(ops.mean(errors * errors), name, metric, {labels: lambda rows: self.values[rows]})

    def describe(self, description: Description, head: Head) -> None:
        description.labels, description.scores = [], "values"

    @classmethod
    def predictions(
        cls, stored: Description, scores: Any, names: Sequence[str] | None, top: int | None
    ) -> list[Prediction]:
        rows, names = score_rows(scores, names)
        values = (row[0] if len(row) == 1 else row for row in rows.astype(float).tolist())
        return [{"example": name, "value": value} for name, value in zip(names, values, strict=True)]
