"""What a task provides."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from unfreeze import metrics
from unfreeze._util.errors import DataError, ModelFileError
from unfreeze.api.graph import Graph
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.finetune.data.examples import Examples, Say
from unfreeze.finetune.data.modality import Labelled, Source
from unfreeze.finetune.data.reading import read_labelled
from unfreeze.finetune.data.table import Table
from unfreeze.finetune.data.texts import text_examples
from unfreeze.finetune.description import Description
from unfreeze.finetune.heads import Ending, Head
from unfreeze.finetune.running import Prediction
from unfreeze.finetune.scaling import Choice
from unfreeze.finetune.tasks import TASKS
from unfreeze.finetune.tasks.labels import (
    array_labels,
    column_numbers,
    column_words,
    have_fractions,
    holds_lists,
    label_sets,
    listed_numbers,
    require_plain_words,
    several_numbers,
)
from unfreeze.pictures.review import Case


class Objective(NamedTuple):
    loss: Variable
    name: str
    """Of the loss, as the user reads it."""
    metric: metrics.Metric
    labels: dict[Variable, Callable[[Array], Array]]
    """Each placeholder that the task added, and what it is fed for some rows of the data."""
    more_metrics: Sequence[metrics.Metric] = ()


class Shown(NamedTuple):
    """How to print a score."""

    title: str
    form: str = "{:.3f}"


class Context(NamedTuple):
    """What a task may go by, besides the data."""

    ending: Ending
    stored: Description
    """What the model records, if it was tuned before."""
    is_named: bool
    """Whether the user or the file named the task, so that it is no guess."""
    classes: Sequence[str] = ()
    """Those of --classes."""
    own_classes: Sequence[str] = ()
    """Those that the model's file names, in the order of its scores."""


class Review(NamedTuple):
    """How the saved model does on some of the examples."""

    examples: Examples
    metric: metrics.Metric
    batches: Iterator[tuple[Array, Array, Array]]
    """Some rows, with the metric's predictions and labels for them."""

    def case(self, row: int, notes: Mapping[str, str]) -> Case:
        shown = self.examples.preview(int(row))
        text, pictures = (shown, {}) if isinstance(shown, str) else ("", {"": shown})
        return Case(self.examples.names[row], notes, text, pictures)

    def joined(self) -> tuple[Array, ...]:
        return tuple(map(np.concatenate, zip(*self.batches, strict=True)))


@dataclass
class Task(ABC):
    """The class reads labels and interprets scores. An instance holds the targets of one set of examples."""

    values: Array
    """An entry for each example."""

    watched = "loss"
    """The held-out result that chooses the epoch, provided that there are `fewest_to_judge` examples."""
    fewest_to_judge: ClassVar[int] = 1
    pretrained_from: ClassVar[int] = 10**6
    """A model with this many weights is taken to be pretrained, and is trained gently."""
    boldness: ClassVar[float] = 1
    """A factor on those gentle rates."""
    needs_whole_batch: ClassVar[bool] = False
    """Whether the loss compares the examples of a batch, which can then be neither fixed in size nor shared out."""

    @classmethod
    def asked_by(cls, source: Source) -> bool:
        """Whether the form of the data means this task even without `--task`."""
        return False

    @classmethod
    def prefers(cls, output: Variable) -> bool:
        """Whether to start from this one, of a model's several outputs."""
        return False

    @classmethod
    def read(cls, graph: Graph, source: Source, say: Say) -> Labelled:
        """This class itself reads the data if no task is named, so its readers refuse what is in doubt."""
        return read_labelled(graph, source, cls, say)

    @classmethod
    def read_columns(cls, table: Table, columns: Sequence[str], say: Say) -> Array:
        return several_numbers(table, columns) if columns[1:] else cls.read_column(table, columns[0], say)

    @classmethod
    def read_column(cls, table: Table, column: str, say: Say) -> Array:
        if holds_lists(table, column):
            rows = listed_numbers(table, column)
            if rows is not None and (have_fractions(rows) or np.isin(rows, (0, 1)).all()):
                return cls.read_array(rows, f"{table.source}, column {column!r}")
            return label_sets(table, column, say)
        if (numbers := column_numbers(table, column)) is not None:
            return numbers
        require_plain_words(table, column)
        return column_words(table, column, say)

    @classmethod
    def read_array(cls, array: Array, where: str) -> Array:
        return array_labels(
            array, where, one_hot=True, rows=have_fractions(array) or bool(np.isin(array, (0, 1)).all())
        )

    @classmethod
    def suits(cls, labels: Array) -> bool:
        """Whether these labels mean this task even without `--task`."""
        return False

    @classmethod
    @abstractmethod
    def of(cls, data: Labelled, context: Context) -> Self:
        """Makes targets of the labels, and says what the task is."""

    def examples_of(self, rows: Array) -> Array:
        """The examples that the model is fed for some entries of `values`."""
        return rows

    def weigh(self, wanted: str, rows: Array, say: Say) -> None:
        """Takes the value of --class-weights. `rows` are those that are trained on."""
        raise DataError("this task has no classes, so leave out --class-weights")

    def strata(self) -> Array:
        """A group for each example. Each gives its share of those that are held out."""
        return np.zeros(len(self.values), int)

    @abstractmethod
    def fit_head(self, ending: Ending) -> Head: ...

    def scalings(self, graph: Graph, head: Head) -> list[Choice]:
        """The starts to try. The first leaves the model as it was."""
        return [Choice("")]

    @abstractmethod
    def objective(self, graph: Graph, head: Head) -> Objective:
        """Adds the loss to the graph."""

    def guessing_loss(self) -> float:
        """Of a model that knows nothing."""
        return 1.0

    @abstractmethod
    def describe(self, description: Description, head: Head) -> None:
        """Records what `predictions` will need."""

    def shown(self) -> Mapping[str, Shown]:
        """Those of the metrics' results that people want to see."""
        return {}

    def remark(self, metric: metrics.Metric, say: Say) -> None:
        """Says what is odd about how the model does before training."""
        return

    def report(self, review: Review) -> list[str]:
        """Its sections of the report, as HTML."""
        return []

    @classmethod
    def typed(cls, graph: Graph, texts: Sequence[str], tokenizer: Path | None) -> Examples:
        """The examples in the texts that were given to `unfreeze run`."""
        if not (Description.of(graph) or Description()).more_texts:
            return text_examples(graph, texts, tokenizer, texts)
        if len(texts) < 2:
            raise DataError("the model reads pairs of texts; give a first --text, and one or more to pair it with")
        return text_examples(graph, [(texts[0], text) for text in texts[1:]], tokenizer, texts[1:])

    @classmethod
    @abstractmethod
    def predictions(
        cls, stored: Description, scores: Any, examples: Examples | None, top: int | None
    ) -> list[Prediction]:
        """What `unfreeze run` prints for the scores. There are no `examples` if it was given plain arrays."""

    @classmethod
    def pictures(cls, stored: Description, scores: Any, examples: Examples | None) -> Iterator[Any]:
        """What `unfreeze run` saves as .png: an image for each example."""
        raise DataError("only a model that was tuned for segmentation gives masks to save as .png; use .csv or .npz")


def task_named(name: str) -> type[Task]:
    if name not in list(TASKS):  # a file may hold anything, even what has no hash
        raise ModelFileError(f"the model was tuned for the task {name!r}, which this release lacks; upgrade unfreeze")
    task: type[Task] = pkgutil.resolve_name(TASKS[name])
    return task


def asked_task(source: Source) -> str | None:
    return next((name for name in reversed(TASKS) if task_named(name).asked_by(source)), None)


def suited_task(labels: Array) -> str:
    return next(name for name in reversed(TASKS) if task_named(name).suits(labels))
