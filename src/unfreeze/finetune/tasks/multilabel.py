"""Any number of labels for each example."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from unfreeze import metrics, ops
from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph, data_of
from unfreeze.core.dtypes import Array
from unfreeze.core.traits import Trait
from unfreeze.finetune.data.examples import Examples, Say, widened
from unfreeze.finetune.data.modality import Labelled
from unfreeze.finetune.data.table import Table
from unfreeze.finetune.description import Description
from unfreeze.finetune.heads import Ending, Head, rename_output
from unfreeze.finetune.running import Prediction, ranked, score_rows
from unfreeze.finetune.tasks.classification import chosen_classes
from unfreeze.finetune.tasks.labels import (
    class_weights,
    holds_lists,
    in_order,
    label_sets,
    listed_numbers,
    several_numbers,
)
from unfreeze.finetune.tasks.task import Context, Objective, Review, Shown, Task
from unfreeze.passes.matching import made_by
from unfreeze.passes.scores import logits as logits_of
from unfreeze.pictures import review as sections
from unfreeze.pictures.confusion import confusion_section


@dataclass
class Multilabel(Task):
    """The values have a row for each example, and a yes or no for each of `names`."""

    names: list[str]
    weights: Array | None = None

    @classmethod
    def read_columns(cls, table: Table, columns: Sequence[str], say: Say) -> Array:
        if not columns[1:]:
            return cls.read_column(table, columns[0], say)
        rows = several_numbers(table, columns)
        for place, column in np.argwhere(~np.isin(rows, (0, 1)))[:1].tolist():
            raise table.error(place, columns[column], f"expected 0 or 1, got {rows[place, column]:g}")
        return rows

    @classmethod
    def read_column(cls, table: Table, column: str, say: Say) -> Array:
        rows = listed_numbers(table, column) if holds_lists(table, column) else None
        return rows if rows is not None and cls.suits(rows) and rows.shape[1] > 1 else label_sets(table, column, say)

    @classmethod
    def read_array(cls, array: Array, where: str) -> Array:
        if array.ndim != 2 or array.dtype.kind not in "biuf":
            raise DataError(f"{where}: for several labels, expected a row of 0s and 1s for each example, or a table")
        for row in np.flatnonzero(~np.isin(array, (0, 1)).all(axis=1))[:1]:
            raise DataError(f"{where}, index {row}: expected only 0 and 1, got {listed(array[row].tolist())}")
        return array

    @classmethod
    def suits(cls, labels: Array) -> bool:
        return labels.dtype == object or (labels.ndim == 2 and bool(np.isin(labels, (0, 1)).all()))

    @classmethod
    def of(cls, data: Labelled, context: Context) -> Self:
        labels, say = data.labels, context.ending.say
        if labels.dtype == object:
            present = in_order({name for row in labels for name in row})
        elif len(present := data.description.label_columns) != labels.shape[1]:
            present = list(map(str, range(labels.shape[1])))
        if not present:
            raise DataError(f"no example has a label in {listed(data.description.label_columns)}")
        spelled, names = chosen_classes(present, present, context)
        places = {name: names.index(theirs) for name, theirs in zip(present, spelled, strict=True)}
        values = np.zeros((len(labels), len(names)), bool)
        if labels.dtype == object:
            for row, own in zip(values, labels, strict=True):
                row[[places[name] for name in own]] = True
        else:
            values[:, list(places.values())] = labels
        say(f"Task: any of {len(names)} labels for each example, in this order: {listed(names)}.")
        if unseen := [name for name, column in zip(names, values.T, strict=True) if not column.any()]:
            say(f"Warning: no example has the label {listed(unseen)}.")
        return cls(values, names)

    def strata(self) -> Array:
        """By each example's rarest label."""
        rarest_first = self.values[:, np.argsort(self.values.sum(axis=0), kind="stable")]
        return np.where(rarest_first.any(axis=1), rarest_first.argmax(axis=1) + 1, 0)

    def weigh(self, wanted: str, rows: Array, say: Say) -> None:
        yes = self.values[rows].sum(axis=0)
        self.weights = class_weights(wanted, self.names, np.maximum(len(rows) - yes, 1) / np.maximum(yes, 1), say)

    def fit_head(self, ending: Ending) -> Head:
        ending.unnormalise()
        ending.unpair()
        is_hidden = made_by(ending.output, (ops.relu, ops.tanh), through=Trait.FORWARDS)
        if ending.count == len(self.names) and not is_hidden:
            head = ending.keep(logits_of(ending.output))
        else:
            head = ending.renew(len(self.names), "sigmoid", "probabilities")
        if head.activation != "sigmoid":
            ending.say("The output now ends in a sigmoid, which gives a probability for each label.")
            head.output, head.activation = rename_output(ending.graph, head.output, ops.sigmoid(head.logits)), "sigmoid"
        return head

    def objective(self, graph: Graph, head: Head) -> Objective:
        logits = widened(head.logits)
        labels = graph.placeholder(data_of(graph).fresh_name("labels"), logits.dtype, (None, len(self.names)))
        weights = None if self.weights is None else data_of(graph).literal(self.weights.astype(logits.dtype))
        loss = ops.binary_cross_entropy_with_logits(logits, labels, None, weights)
        feeds = {labels: lambda rows: self.values[rows].astype(logits.dtype)}
        return Objective(loss, "binary cross-entropy", metrics.Binary(logits, labels, logits=True), feeds)

    def guessing_loss(self) -> float:
        shares = self.values.mean(axis=0).clip(1e-6, 1 - 1e-6)
        return float(-np.mean(shares * np.log(shares) + (1 - shares) * np.log(1 - shares)))

    def describe(self, description: Description, head: Head) -> None:
        description.labels, description.scores = self.names, "probabilities"

    def shown(self) -> Mapping[str, Shown]:
        return {"f1": Shown("F1"), "accuracy": Shown("accuracy", "{:.1%}")}

    def report(self, review: Review) -> list[str]:
        rows, logits, labels = review.joined()
        wrong, names, cases = (logits > 0) != labels, np.array(self.names), []
        for place in np.argsort(-(np.abs(logits) * wrong).sum(axis=1), kind="stable")[: sections.MOST_CASES]:
            if wrong[place].any():
                sides = {"actual": labels[place] > 0, "predicted": logits[place] > 0}
                cases.append(review.case(rows[place], {key: ", ".join(names[x]) or "none" for key, x in sides.items()}))
        return [sections.worst(cases), confusion_section(review.metric, self.names)]

    @classmethod
    def predictions(
        cls, stored: Description, scores: Any, examples: Examples | None, top: int | None
    ) -> list[Prediction]:
        """The labels above one half, or the `top` ones."""
        rows, names = score_rows(scores, examples.names if examples else None)
        if top:
            return ranked(rows, names, top, stored.labels)
        found = []
        for entry in ranked(rows, names, len(stored.labels), stored.labels):
            likely = [item for item in entry["top"] if item["probability"] > 0.5]
            labels, chances = ([item[key] for item in likely] for key in ("label", "probability"))
            found.append({"example": entry["example"], "labels": labels, "probabilities": chances})
        return found
