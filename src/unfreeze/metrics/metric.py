"""What all metrics share."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze._util.arguments import as_array
from unfreeze._util.errors import TrainingError
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Key


class Metric(ABC):
    """Subclass it with `reset`, `add` and `result`.

    Examples whose `mask` is 0, or whose label is `ignore_index`, do not count. `name` goes in front of each result.
    """

    _has_one_class = False
    """Whether a row of labels is one-hot, and not a label for each column."""

    def __init__(
        self,
        predictions: Key | None = None,
        labels: Key | None = None,
        *,
        mask: Key | None = None,
        ignore_index: int | None = None,
        name: str = "",
    ) -> None:
        self.predictions, self.labels, self.mask = predictions, labels, mask
        self.ignore_index, self.name = ignore_index, name
        self.reset()

    @abstractmethod
    def reset(self) -> None:
        """Forgets all batches."""

    @abstractmethod
    def add(self, predictions: Array, labels: Array) -> None:
        """Takes float64 matrices with a row for each example. `labels` has one column, or as many as `predictions`."""

    @abstractmethod
    def result(self) -> dict[str, float]:
        """The scores over all batches so far."""

    def update(self, predictions: Any, labels: Any, mask: Any = None) -> None:
        """Adds a batch."""
        scores, truth = (np.atleast_1d(as_array(item).astype(np.float64)) for item in (predictions, labels))
        shapes = f"{scores.shape} and {truth.shape}"
        kept = None if mask is None else as_array(mask) != 0
        if scores.ndim == 1 or (kept is not None and kept.shape == scores.shape):
            scores = scores[..., None]
        if truth.shape == scores.shape[:-1]:
            truth = truth[..., None]
        if truth.shape not in (scores.shape, (*scores.shape[:-1], 1)):
            raise self._error(f"expected predictions and labels for the same examples, got the shapes {shapes}")
        if kept is None:
            kept = np.ones(scores.shape[:-1], bool)
        elif kept.shape != scores.shape[:-1]:
            raise self._error(f"expected a mask of shape {scores.shape[:-1]}, got {kept.shape}")
        if self.ignore_index is not None:
            kept = kept & ~self._ignored(truth, kept)
        if self._has_one_class and truth.shape[-1] > 1:
            kept = kept & ~self._without_one_class(truth, kept)
        scores, truth = scores[kept], truth[kept]
        if np.isnan(scores).any() or np.isnan(truth).any():
            raise self._error("expected numbers, got NaN among the predictions or labels")
        if len(scores):
            self.add(scores, truth)

    def _without_one_class(self, labels: Array, kept: Array) -> Array:
        unclear = np.isin(labels, (0, 1)).all(axis=-1) & (labels.sum(axis=-1) != 1)
        if (ones := labels[kept & unclear].sum(axis=-1)).size:
            advice = "Binary takes several labels for an example" if ones[0] else "leave padding out with mask="
            message = f"{type(self).__name__}: a row of one-hot labels has {ones[0]:g} ones, and is left out; {advice}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return np.asarray(unclear)

    def _ignored(self, labels: Array, kept: Array) -> Array:
        if self._has_one_class and labels.shape[-1] > 1 and self.ignore_index in range(labels.shape[-1]):
            return np.asarray(labels.argmax(axis=-1) == self.ignore_index)
        marked = labels == self.ignore_index
        if (kept & marked.any(axis=-1) & ~marked.all(axis=-1)).any():
            warnings.warn(
                f"{type(self).__name__}: an example is left out whole if any of its labels is ignore_index; to leave "
                "out single labels, give a mask shaped like them",
                RuntimeWarning,
                stacklevel=3,
            )
        return np.asarray(marked.any(axis=-1))

    def _error(self, message: str) -> TrainingError:
        return TrainingError(f"{type(self).__name__}: {message}")

    def _require_examples(self, any_seen: object) -> None:
        if not any_seen:
            raise self._error("expected at least one example, got none")

    def _same_columns(self, before: int, predictions: Array) -> int:
        """The number of columns. Totals for another number would broadcast against this batch's."""
        columns: int = predictions.shape[1]
        if before not in (0, columns):
            raise self._error(f"expected {before} classes or columns as before, got {columns}")
        return columns

    def _classes(self, labels: Array, count: int) -> Array:
        if labels.shape[1] > 1:
            return np.asarray(labels.argmax(axis=1))
        if (bad := labels[(labels < 0) | (labels >= count) | (labels != np.floor(labels))]).size:
            raise self._error(f"expected labels from 0 to {count - 1}, got {bad[0]:g}")
        return labels[:, 0].astype(np.int64)

    def _indicators(self, labels: Array, columns: int) -> Array:
        """Whether each example belongs to each column."""
        if labels.shape[1] < columns:
            return np.asarray(self._classes(labels, columns)[:, None] == np.arange(columns))
        return self._classes(labels.reshape(-1, 1), 2).reshape(labels.shape).astype(bool)

    def _probabilities(self, scores: Array, logits: bool, exclusive: bool) -> Array:
        if logits:
            from scipy.special import expit, softmax

            return np.asarray(softmax(scores, axis=1) if exclusive and scores.shape[1] > 1 else expit(scores))
        if scores.min() < 0 or scores.max() > 1 + 1e-3:
            raise self._error(f"expected probabilities, got {scores.min():g} to {scores.max():g}; pass logits=True")
        return scores


def ratio(above: Any, below: Any) -> Array:
    """0 where `below` is."""
    return np.asarray(np.divide(above, below, out=np.zeros(np.shape(above)), where=np.not_equal(below, 0)))


def retrieval_scores(hits: Array, predicted: Array, actual: Array) -> dict[str, Array]:
    precision, recall = ratio(hits, predicted), ratio(hits, actual)
    f1 = ratio(2 * hits, predicted + actual)
    return {"precision": precision, "recall": recall, "f1": f1, "g_measure": np.sqrt(precision * recall)}


class Mean(Metric):
    """The mean of `function(predictions, labels)`, which gives a number for each row, under the function's name."""

    def __init__(
        self,
        function: Callable[[Array, Array], Any],
        predictions: Key | None = None,
        labels: Key | None = None,
        **common: Any,
    ) -> None:
        self.function = function
        super().__init__(predictions, labels, **common)

    def reset(self) -> None:
        self._total, self._examples = 0.0, 0

    def add(self, predictions: Array, labels: Array) -> None:
        values = np.asarray(self.function(predictions, labels), float)
        if values.size != len(labels):
            raise self._error(f"expected a number for each of {len(labels)} examples, got the shape {values.shape}")
        self._total, self._examples = self._total + float(values.sum()), self._examples + len(labels)

    def result(self) -> dict[str, float]:
        self._require_examples(self._examples)
        return {getattr(self.function, "__name__", "mean"): self._total / self._examples}
