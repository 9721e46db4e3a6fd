"""What a tuned model records about its task, in the graph's metadata."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from unfreeze._util.errors import ModelFileError
from unfreeze.api.graph import Graph
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable

TASK_KEY, LABELS_KEY, TOKENIZER_KEY = "unfreeze.task", "unfreeze.labels", "unfreeze.tokenizer"
_VERSION = 1
_LATER_FIELDS = ("details", "more_labels", "more_texts", "output")
"""Left out while they are empty, so that the first release reads every file that it could have written."""


@dataclass
class Feature:
    """A column of a table. Those of one input lie side by side, in order."""

    column: str
    input: str
    categories: list[str] | None = None
    """Each is fed as its index, or with `one_hot` as a 1 at its index."""
    one_hot: bool = False
    mean: list[float] | None = None
    """Of each place that it takes, over the examples that were learnt from. Explanations start there."""

    @property
    def width(self) -> int:
        return len(self.categories or ()) if self.one_hot else 1


@dataclass
class ImageFormat:
    """An image is stretched to the size, and each channel becomes `(value from 0 to 1 - mean) / std`."""

    input: str
    height: int
    width: int
    channels: int
    layout: str
    """The axes after the batch: "chw", "hwc", "hw" or "flat"."""
    mean: list[float]
    std: list[float]


@dataclass
class Description:
    task: str = "classification"
    """A key of `tasks.TASKS`."""
    label: str | None = None
    """The column that was learnt."""
    labels: list[str] = field(default_factory=list)
    scores: str = "logits"
    """What the output holds: "logits", "probabilities", "log_probabilities" or "values".

    A single column of probabilities is that of the second of two labels."""
    features: list[Feature] = field(default_factory=list)
    text: str | None = None
    """The column of texts."""
    max_tokens: int | None = None
    tokenizer: str | None = field(default=None, repr=False)
    """The content of a tokenizer.json."""
    image: ImageFormat | None = None
    details: dict[str, Any] = field(default_factory=dict)
    """Whatever else a task or modality records, as JSON under its name."""
    more_labels: list[str] = field(default_factory=list)
    """The columns that were learnt besides `label`."""
    more_texts: list[str] = field(default_factory=list)
    """The columns of texts besides `text`."""
    output: str | None = None
    """The output that holds the scores, if the model has several."""

    @property
    def label_columns(self) -> list[str]:
        return [] if self.label is None else [self.label, *self.more_labels]

    @label_columns.setter
    def label_columns(self, columns: Sequence[str]) -> None:
        self.label, self.more_labels = next(iter(columns), None), list(columns[1:])

    @property
    def text_columns(self) -> list[str]:
        return [] if self.text is None else [self.text, *self.more_texts]

    @text_columns.setter
    def text_columns(self, columns: Sequence[str]) -> None:
        self.text, self.more_texts = next(iter(columns), None), list(columns[1:])

    def scores_of(self, graph: Graph) -> Variable | None:
        """The output that this describes."""
        return next((item for item in graph.outputs if self.output in (None, item.name)), None)

    def store(self, graph: Graph) -> None:
        entries = {"version": _VERSION} | asdict(self)
        labels, tokenizer = entries.pop("labels"), entries.pop("tokenizer")
        for key in _LATER_FIELDS:
            if not entries[key]:
                del entries[key]
        for key in (LABELS_KEY, TOKENIZER_KEY):
            graph.metadata.pop(key, None)
        graph.metadata[TASK_KEY] = json.dumps(entries, ensure_ascii=False)
        if labels:
            graph.metadata[LABELS_KEY] = json.dumps(labels, ensure_ascii=False)
        if tokenizer:
            graph.metadata[TOKENIZER_KEY] = str(tokenizer)

    @classmethod
    def of(cls, graph: Graph) -> Description | None:
        if TASK_KEY not in graph.metadata:
            return None
        try:
            entries = json.loads(graph.metadata[TASK_KEY])
            if entries.pop("version") != _VERSION:
                raise ValueError("a newer release wrote it; upgrade unfreeze")
            entries["features"] = [Feature(**entry) for entry in entries["features"]]
            entries["image"] = entries["image"] and ImageFormat(**entries["image"])
            labels = list(map(str, json.loads(graph.metadata.get(LABELS_KEY, "[]"))))
            return cls(**entries, labels=labels, tokenizer=graph.metadata.get(TOKENIZER_KEY))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelFileError(f"cannot read the model's metadata under {TASK_KEY!r}: {error}") from None

    def probabilities(self, scores: Array) -> Array:
        """A row for each example, and a column for each label."""
        rows = np.asarray(scores, np.float64).reshape(len(scores), -1)
        if self.scores != "probabilities":
            rows = np.hstack([np.zeros_like(rows), rows]) if rows.shape[1] == 1 else rows
            rows = np.exp(rows - rows.max(axis=1, keepdims=True))
        elif rows.shape[1] == 1:
            rows = np.hstack([1 - rows, rows])
        if rows.shape[1] != len(self.labels):
            raise ModelFileError(
                f"the model gives {rows.shape[1]} scores, but its metadata has {len(self.labels)} labels"
            )
        return np.asarray(rows / rows.sum(axis=1, keepdims=True))
