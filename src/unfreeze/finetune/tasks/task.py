"""What a task provides."""

from __future__ import annotations

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from unfreeze import metrics
from unfreeze._util.errors import ModelFileError
from unfreeze.api.graph import Graph
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.finetune.data.examples import Say
from unfreeze.finetune.data.modality import Labelled, Source
from unfreeze.finetune.data.reading import read_labelled
from unfreeze.finetune.data.table_files import Table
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
    require_plain_words,
)


class Objective(NamedTuple):
    loss: Variable
    name: str
    """Of the loss, as the user reads it."""
    metric: metrics.Metric
    labels: dict[Variable, Callable[[Array], Array]]
    """Each placeholder that the task added, and what it is fed for some rows of the data."""


@dataclass
class Task(ABC):
    """The class reads labels and interprets scores. An instance holds the targets of one set of examples."""

    values: Array
    """An entry for each example."""

    shown: ClassVar[Mapping[str, str]] = {}
    """How to print those of the metric's results that people want to see."""
    watched: ClassVar[str] = "loss"
    """The held-out result that chooses the epoch, provided that there are `fewest_to_judge` examples."""
    fewest_to_judge: ClassVar[int] = 1

    @classmethod
    def read(cls, graph: Graph, source: Source, say: Say) -> Labelled:
        """This class itself reads the data if no task is named, so its readers refuse what is in doubt."""
        return read_labelled(graph, source, cls, say)

    @classmethod
    def read_column(cls, table: Table, column: str, say: Say) -> Array:
        if (numbers := column_numbers(table, column)) is not None:
            return numbers
        require_plain_words(table, column)
        return column_words(table, column, say)

    @classmethod
    def read_array(cls, array: Array, where: str) -> Array:
        return array_labels(array, where, one_hot=True, rows=have_fractions(array))

    @classmethod
    def suits(cls, labels: Array) -> bool:
        """Whether these labels mean this task even without `--task`."""
        return False

    @classmethod
    @abstractmethod
    def of(cls, labels: Array, ending: Ending, stored: Description, is_named: bool) -> Self:
        """Makes targets of the labels, and says what the task is."""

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

    def report(self, metric: metrics.Metric) -> dict[str, Any]:
        """Its arguments to `pictures.report`."""
        return {}

    @classmethod
    @abstractmethod
    def predictions(
        cls, stored: Description, scores: Any, names: Sequence[str] | None, top: int | None
    ) -> list[Prediction]:
        """What `unfreeze run` prints for the first output. `names` are those of the examples."""


def task_named(name: str) -> type[Task]:
    if name not in list(TASKS):  # a file may hold anything, even what has no hash
        raise ModelFileError(f"the model was tuned for the task {name!r}, which this release lacks; upgrade unfreeze")
    task: type[Task] = pkgutil.resolve_name(TASKS[name])
    return task


def suited_task(labels: Array) -> str:
    return next(name for name in reversed(TASKS) if task_named(name).suits(labels))
