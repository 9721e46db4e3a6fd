"""One class for each example."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from unfreeze import metrics, ops
from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph, data_of
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.traits import Trait
from unfreeze.finetune.data.examples import Examples, Say, widened
from unfreeze.finetune.data.features import category
from unfreeze.finetune.data.modality import Labelled
from unfreeze.finetune.data.table import Table
from unfreeze.finetune.description import Description
from unfreeze.finetune.heads import Ending, Head, paired_sigmoid, rename_output
from unfreeze.finetune.running import Prediction, ranked, score_rows
from unfreeze.finetune.tasks.labels import (
    MANY_CLASSES,
    arranged,
    array_labels,
    balancing,
    class_weights,
    column_numbers,
    column_words,
    holds_lists,
)
from unfreeze.finetune.tasks.task import Context, Objective, Review, Shown, Task
from unfreeze.passes.matching import made_by
from unfreeze.passes.scores import logits as logits_of
from unfreeze.pictures import review as sections
from unfreeze.pictures.confusion import confusion_section

MEANINGS = {"softmax": "probabilities", "sigmoid": "probabilities", "log_softmax": "log_probabilities"}


def _number_name(number: float) -> str:
    return str(int(number)) if number % 1 == 0 else str(number)


def numbered_classes(present: list[float], head: int | None) -> list[float]:
    """Indices stay what they are where some have no example, if they start at 0 or fill the model's head."""
    count = int(present[-1]) + 1
    are_indices = present[0] >= 0 and all(number % 1 == 0 for number in present)
    if are_indices and (count == head or (present[0] == 0 and count <= 2 * len(present))):
        return list(range(count))
    return present


def chosen_classes(present: list[str], usual: list[str], context: Context) -> tuple[list[str], list[str]]:
    """The classes that are `present` as the result spells them, and all classes in the order of the scores.

    --classes decides, then the order that the model has already, and only then the `usual` one.
    """
    given, own, say = list(context.classes), list(context.own_classes), context.ending.say
    are_indices = all(name.isdecimal() for name in present)
    if given:
        if found := arranged(present, given):
            return found
        if are_indices and max(map(int, present)) < len(given):
            return [given[int(name)] for name in present], given
        strangers = [name for name in present if not arranged([name], given)] or present
        raise DataError(f"the data has the label {listed(strangers)}, which is not among --classes; add it there")
    if found := arranged(present, context.stored.labels):
        return found
    # A few of very many classes, such as two of ImageNet's, are better served by a head of their own.
    if (found := arranged(present, own)) and len(own) <= max(2 * len(present), MANY_CLASSES):
        say("The model names its classes, so they keep its order.")
        return found
    shared = {found[0][0]: name for name in present if (found := arranged([name], own))}
    if shared and len(own) == len(present) and not are_indices:
        others = iter(name for name in usual if name not in shared.values())
        say(f"The model names its classes, so {listed(shared)} keep their places.")
        return present, [shared[name] if name in shared else next(others) for name in own]
    return present, usual


def _joined_labels(names: Sequence[str]) -> list[str]:
    """Those that look like several of the others."""
    split = ((name, [part.strip() for part in re.split("[|;,]", name)]) for name in names)
    return [name for name, parts in split if parts[1:] and any(part in names for part in parts)]


@dataclass
class Classification(Task):
    """Each value is an index of `names`."""

    names: list[str]
    reports_auroc: bool = False
    weights: Array | None = None
    is_order_open: bool = False
    """Whether a kept head may have learnt the classes in another order."""

    watched = "accuracy"
    fewest_to_judge = 30  # among fewer, luck decides which epoch looks best

    @classmethod
    def read_column(cls, table: Table, column: str, say: Say) -> Array:
        if holds_lists(table, column) and isinstance(table.columns[column][0], list):
            raise table.error(0, column, "expected one class, got a list; give --task multilabel")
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
    def of(cls, data: Labelled, context: Context) -> Self:
        labels, count, say = data.labels, context.ending.count, context.ending.say
        if labels.ndim > 1:
            raise DataError("a classification learns one column; give --label once, or --task multilabel")
        kind = labels.dtype.kind
        distinct, places, counts = np.unique(labels, return_inverse=True, return_counts=True)
        if kind in "bU":
            present = [str(item).lower() if kind == "b" else str(item) for item in distinct]
            names = sorted(present, key=lambda name: (category(name), name))
        else:
            present = list(map(_number_name, distinct.tolist()))
            names = list(map(_number_name, numbered_classes(distinct.tolist(), count)))
        present, chosen = chosen_classes(present, names, context)
        is_open, names = chosen is names and kind == "U", chosen
        if len(names) < 2:
            raise DataError(f"expected at least two classes, but every label is {present[0]!r}")
        if data.held_out and not (context.stored.labels or context.classes):
            for row in np.flatnonzero(~np.isin(places, places[: -data.held_out]))[:1].tolist():
                raise DataError(
                    f"{data.examples.names[row]} of the validation data has the label {present[places[row]]!r}, "
                    "which no training example has; correct it, or name all classes with --classes"
                )
        say(f"Task: classification into {len(names)} classes, in this order: {listed(names)}.")
        if unseen := sorted(set(names) - set(present), key=names.index):
            say(f"Warning: no example has the label {listed(unseen)}.")
        if kind in "iuf" and not context.is_named and len(present) > MANY_CLASSES and len(present) * 5 > len(labels):
            say("Warning: these are many classes for so few examples. If they are quantities, give --task regression.")
        elif rare := [name for name, seen in zip(present, counts, strict=True) if seen == 1]:
            say(f"Warning: only one example has the label {listed(rare)}.")
        if joined := _joined_labels(names):
            say(f"Warning: {joined[0]!r} is read as one class. If it is several, give --task multilabel.")
        index = {name: place for place, name in enumerate(names)}
        values = np.array([index[name] for name in present], np.int64)[places]
        return cls(values, names, len(names) == 2 or bool(data.description.more_texts), is_order_open=is_open)

    def weigh(self, wanted: str, rows: Array, say: Say) -> None:
        counts = np.bincount(self.values[rows], minlength=len(self.names))
        self.weights, self.watched = class_weights(wanted, self.names, balancing(counts), say), "recall"

    def strata(self) -> Array:
        return self.values

    def fit_head(self, ending: Ending) -> Head:
        was_normalised = ending.unnormalise()
        head = self._fitted_head(ending)
        if was_normalised and head.activation == "sigmoid":  # as scikit-learn's one-against-the-rest models end
            shares = head.output / ops.sum(head.output, -1, keepdims=True)
            head.output = rename_output(ending.graph, head.output, shares)
        self.is_order_open &= head.action == "kept"
        return head

    def _fitted_head(self, ending: Ending) -> Head:
        width = len(self.names)
        if width == 2 and (second := paired_sigmoid(ending.output)) is not None:
            ending.say(f"Head: kept, as {ending.output.name!r} holds the probabilities of two classes.")
            return Head("kept", ending.output, logits_of(second), "sigmoid")
        ending.unpair()
        count, activation = ending.count, ending.activation
        is_hidden = made_by(ending.output, (ops.relu, ops.tanh), through=Trait.FORWARDS)
        is_single = (count, width) == (1, 2) and activation in (None, "sigmoid")
        if (count == width or is_single) and not is_hidden:
            return ending.keep(logits_of(ending.output))
        return ending.renew(width, "softmax" if activation == "sigmoid" else activation, "logits")

    def objective(self, graph: Graph, head: Head) -> Objective:
        logits = widened(head.logits)
        labels = graph.placeholder(data_of(graph).fresh_name("labels"), dtypes.INT64, (None,))
        weights = None if self.weights is None else data_of(graph).literal(self.weights.astype(logits.dtype))
        is_single = (logits.shape or ())[1:] == (1,)
        if head.activation == "sigmoid" or is_single:
            column = ops.expand_dims(labels, -1)
            wanted = ops.cast(ops.equal(column, np.arange(len(self.names))[is_single:]), logits.dtype)
            loss = ops.binary_cross_entropy_with_logits(
                logits, wanted, None if weights is None else ops.take(weights, column)
            )
            name, logits = "binary cross-entropy", ops.concatenate([-logits, logits], axis=1) if is_single else logits
        else:
            name, loss = "cross-entropy", ops.cross_entropy(logits, labels, None, weights)
        ranking = [metrics.ROC(logits, labels, logits=True)] if self.reports_auroc else []
        return Objective(loss, name, metrics.Classification(logits, labels), {labels: self.values.__getitem__}, ranking)

    def guessing_loss(self) -> float:
        return math.log(len(self.names))

    def describe(self, description: Description, head: Head) -> None:
        description.labels, description.scores = self.names, MEANINGS.get(head.activation or "", "logits")

    def shown(self) -> Mapping[str, Shown]:
        balanced = {} if self.weights is None else {"recall": Shown("balanced accuracy", "{:.1%}")}
        return {"accuracy": Shown("accuracy", "{:.1%}"), **balanced, "auroc": Shown("AUROC")}

    def remark(self, metric: Any, say: Say) -> None:
        if not self.is_order_open:
            return
        counts = metric.confusion
        places = counts.argmax(axis=1)
        share = counts.max(axis=1).sum() / counts.sum()
        if len(set(places)) == len(places) and share >= 0.8 and share > counts.trace() / counts.sum() + 0.3:
            order = ",".join(self.names[index] for index in np.argsort(places))
            say(f"Warning: in another order of the classes, the model is {share:.0%} right already.")
            say(f"If it was trained on them, keep what it knows with --classes {order!r}.")

    def report(self, review: Review) -> list[str]:
        rows, logits, labels = review.joined()
        chances = np.exp(logits - logits.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        cases: list[sections.Case] = []
        for place in np.argsort(chances[np.arange(len(rows)), labels], kind="stable"):
            if (said := chances[place].argmax()) != labels[place] and len(cases) < sections.MOST_CASES:
                notes = {"actual": self.names[labels[place]]}
                notes["predicted"] = f"{self.names[said]} ({chances[place, said]:.0%})"
                cases.append(review.case(rows[place], notes))
        return [sections.worst(cases), confusion_section(review.metric, self.names)]

    @classmethod
    def predictions(
        cls, stored: Description, scores: Any, examples: Examples | None, top: int | None
    ) -> list[Prediction]:
        rows, names = score_rows(scores, examples.names if examples else None)
        with np.errstate(all="ignore"):
            return ranked(stored.probabilities(rows), names, top, stored.labels) if names else []
