"""One class for each example."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from unfreeze import metrics, ops
from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph, data_of
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.traits import Trait
from unfreeze.finetune.data.examples import Say, widened
from unfreeze.finetune.data.table_files import Table
from unfreeze.finetune.data.tables import category
from unfreeze.finetune.description import Description
from unfreeze.finetune.heads import Ending, Head, paired_sigmoid
from unfreeze.finetune.running import Prediction, ranked, score_rows
from unfreeze.finetune.tasks.labels import (
    MANY_CLASSES,
    array_labels,
    column_numbers,
    column_words,
)
from unfreeze.finetune.tasks.task import Objective, Task
from unfreeze.passes.matching import made_by
from unfreeze.passes.scores import logits as logits_of

_MEANINGS = {"softmax": "probabilities", "sigmoid": "probabilities", "log_softmax": "log_probabilities"}


def _number_name(number: float) -> str:
    return str(int(number)) if number % 1 == 0 else str(number)


def _numbered_classes(present: list[float], head: int | None) -> list[float]:
    """Indices stay what they are where some have no example, if they start at 0 or fill the model's head."""
    count = int(present[-1]) + 1
    are_indices = present[0] >= 0 and all(number % 1 == 0 for number in present)
    if are_indices and (count == head or (present[0] == 0 and count <= 2 * len(present))):
        return list(range(count))
    return present


@dataclass
class Classification(Task):
    """Each value is an index of `names`."""

    names: list[str]

    shown: ClassVar = {"accuracy": "accuracy {:.1%}"}
    watched = "accuracy"
    fewest_to_judge = 30  # among fewer, luck decides which epoch looks best

    @classmethod
    def read_column(cls, table: Table, column: str, say: Say) -> Array:
        with suppress(DataError):  # words among numbers are classes too
            if (numbers := column_numbers(table, column)) is not None:
                return numbers
        return column_words(table, column, say)

    @classmethod
    def read_array(cls, array: Array, where: str) -> Array:
        return array_labels(array, where, one_hot=True, rows=False)

    @classmethod
    def suits(cls, labels: Array) -> bool:
        return True

    @classmethod
    def of(cls, labels: Array, ending: Ending, stored: Description, is_named: bool) -> Self:
        kind, count, known, say = labels.dtype.kind, ending.count, stored.labels, ending.say
        distinct, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
        if kind in "bU":
            present = [str(item).lower() if kind == "b" else str(item) for item in distinct]
            names = sorted(present, key=lambda name: (category(name), name))
        else:
            present = list(map(_number_name, distinct.tolist()))
            names = list(map(_number_name, _numbered_classes(distinct.tolist(), count)))
        respelled = {category(name): name for name in known}
        theirs = [name if name in known else respelled.get(category(name)) for name in present]
        if None not in theirs and len(set(theirs)) == len(present):
            present, names = list(map(str, theirs)), list(known)
        elif len(present) < 2:
            raise DataError(f"expected at least two classes, but every label is {present[0]!r}")
        say(f"Task: classification into {len(names)} classes, in this order: {listed(names)}.")
        if unseen := sorted(set(names) - set(present), key=names.index):
            say(f"Warning: no example has the label {listed(unseen)}.")
        if kind in "iuf" and not is_named and len(present) > MANY_CLASSES and len(present) * 5 > len(labels):
            say("Warning: these are many classes for so few examples. If they are quantities, give --task regression.")
        elif rare := [name for name, seen in zip(present, counts, strict=True) if seen == 1]:
            say(f"Warning: only one example has the label {listed(rare)}.")
        index = {name: place for place, name in enumerate(names)}
        return cls(np.array([index[name] for name in present], np.int64)[places], names)

    def strata(self) -> Array:
        return self.values

    def fit_head(self, ending: Ending) -> Head:
        width = len(self.names)
        if width == 2 and (second := paired_sigmoid(ending.output)) is not None:
            ending.say(f"Head: kept, as {ending.output.name!r} holds the probabilities of two classes.")
            return Head("kept", ending.output, logits_of(second), "sigmoid")
        ending.unpair()
        count, activation = ending.count, ending.activation
        is_hidden = made_by(ending.output, (ops.relu, ops.tanh), through=Trait.FORWARDS)
        if (count == width and not is_hidden) or (count, width, activation) == (1, 2, "sigmoid"):
            return ending.keep(logits_of(ending.output))
        return ending.renew(width, "softmax" if activation == "sigmoid" else activation, "logits")

    def objective(self, graph: Graph, head: Head) -> Objective:
        logits = widened(head.logits)
        labels = graph.placeholder(data_of(graph).fresh_name("labels"), dtypes.INT64, (None,))
        if head.activation == "sigmoid":
            is_single = (logits.shape or ())[1:] == (1,)
            wanted = ops.equal(ops.expand_dims(labels, -1), np.arange(len(self.names))[is_single:])
            loss = ops.binary_cross_entropy_with_logits(logits, ops.cast(wanted, logits.dtype))
            name, logits = "binary cross-entropy", ops.concatenate([-logits, logits], axis=1) if is_single else logits
        else:
            name, loss = "cross-entropy", ops.cross_entropy(logits, labels)
        return Objective(loss, name, metrics.Classification(logits, labels), {labels: lambda rows: self.values[rows]})

    def guessing_loss(self) -> float:
        return math.log(len(self.names))

    def describe(self, description: Description, head: Head) -> None:
        description.labels, description.scores = self.names, _MEANINGS.get(head.activation or "", "logits")

    def report(self, metric: metrics.Metric) -> dict[str, Any]:
        return {"confusion": metric, "labels": self.names}

    @classmethod
    def predictions(
        cls, stored: Description, scores: Any, names: Sequence[str] | None, top: int | None
    ) -> list[Prediction]:
        rows, names = score_rows(scores, names)
        with np.errstate(all="ignore"):
            return ranked(stored.probabilities(rows), names, top, stored.labels) if names else []
