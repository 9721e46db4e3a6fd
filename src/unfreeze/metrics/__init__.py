"""Metrics that accumulate over batches, with scikit-learn's definitions.

For `fit` and `evaluate`, give each the variables (or names) that hold the predictions and the labels. On your own, call
`update` with arrays and then `result`. Classes lie along the last axis, and all other axes count as examples.
"""

from __future__ import annotations

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from unfreeze._util.arguments import as_array, require_count
from unfreeze._util.errors import TrainingError
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Key

__all__ = ["ROC", "Binary", "Calibration", "Classification", "Mean", "Metric", "Regression"]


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


def _ratio(above: Any, below: Any) -> Array:
    """0 where `below` is."""
    return np.asarray(np.divide(above, below, out=np.zeros(np.shape(above)), where=np.not_equal(below, 0)))


def _log_odds(logits: Array) -> Array:
    """Of each class under a softmax: its logit, less the logarithm of the others' summed exponentials."""
    nothing = np.full((len(logits), 1), -np.inf)
    before = np.logaddexp.accumulate(np.hstack([nothing, logits[:, :-1]]), axis=1)
    after = np.logaddexp.accumulate(np.hstack([nothing, logits[:, :0:-1]]), axis=1)[:, ::-1]
    return np.asarray(logits - np.logaddexp(before, after))


def _retrieval(hits: Array, predicted: Array, actual: Array) -> dict[str, Array]:
    precision, recall = _ratio(hits, predicted), _ratio(hits, actual)
    f1 = _ratio(2 * hits, predicted + actual)
    return {"precision": precision, "recall": recall, "f1": f1, "g_measure": np.sqrt(precision * recall)}


class Classification(Metric):
    """One class for each example: accuracy, precision, recall, f1, g_measure, mcc, and top_N_accuracy for `top=N`.

    Predictions are logits or probabilities, and labels are indices or one-hot. `confusion[actual, predicted]` counts
    examples. A "macro" average is over the classes that occur as a label or a prediction.
    """

    _has_one_class = True

    def __init__(
        self,
        predictions: Key | None = None,
        labels: Key | None = None,
        *,
        top: int | None = None,
        average: Literal["macro", "micro", "weighted"] = "macro",
        **common: Any,
    ) -> None:
        if top is not None:
            require_count("top", top)
        if average not in ("macro", "micro", "weighted"):
            raise self._error(f"expected average to be 'macro', 'micro' or 'weighted', got {average!r}")
        self.top, self.average = top, average
        super().__init__(predictions, labels, **common)

    def reset(self) -> None:
        self._classes_count, self._top_hits = 0, 0
        # Only the cells that occur are kept, as a vocabulary's square would not fit.
        self._cells, self._counts = np.zeros(0, np.int64), np.zeros(0, np.int64)

    def add(self, predictions: Array, labels: Array) -> None:
        count = self._same_columns(self._classes_count, predictions)
        if count < 2:
            raise self._error("expected a score for each of at least two classes; Binary takes a single one")
        actual, self._classes_count = self._classes(labels, count), count
        cells = np.concatenate([self._cells, actual * count + predictions.argmax(axis=1)])
        self._cells, places = np.unique(cells, return_inverse=True)
        self._counts = np.bincount(places, np.concatenate([self._counts, np.ones(len(actual))])).astype(np.int64)
        if self.top is not None:
            own = np.take_along_axis(predictions, actual[:, None], axis=1)
            ahead = (predictions > own) | ((predictions == own) & (np.arange(count) < actual[:, None]))
            self._top_hits += int((ahead.sum(axis=1) < self.top).sum())

    @property
    def confusion(self) -> Array:
        matrix = np.zeros((self._classes_count,) * 2, np.int64)
        matrix.flat[self._cells] = self._counts
        return matrix

    def _totals(self) -> tuple[Array, Array, Array]:
        self._require_examples(self._classes_count)
        count = self._classes_count
        actual, predicted = np.divmod(self._cells, count)
        hits = np.bincount(actual, self._counts * (actual == predicted), count)
        return hits, np.bincount(predicted, self._counts, count), np.bincount(actual, self._counts, count)

    def per_class(self) -> dict[str, Array]:
        return _retrieval(*self._totals())

    def result(self) -> dict[str, float]:
        hits, predicted, actual = self._totals()
        total = actual.sum()
        scores = {"accuracy": hits.sum() / total}
        if self.top is not None:
            scores[f"top_{self.top}_accuracy"] = self._top_hits / total
        if self.average == "micro":
            scores |= _retrieval(hits.sum(), total, total)
        else:
            weights = actual if self.average == "weighted" else predicted + actual > 0
            scores |= {name: np.average(each, weights=weights) for name, each in self.per_class().items()}
        spread = math.sqrt((total**2 - predicted @ predicted) * (total**2 - actual @ actual))
        scores["mcc"] = _ratio(hits.sum() * total - predicted @ actual, spread)
        return {name: float(score) for name, score in scores.items()}


class Binary(Metric):
    """A yes or no in each column: accuracy, precision, recall, f1, g_measure and mcc, as means over the columns.

    A probability above `threshold` is a yes. `confusion[column, actual, predicted]` counts examples.
    """

    def __init__(
        self,
        predictions: Key | None = None,
        labels: Key | None = None,
        *,
        threshold: float = 0.5,
        logits: bool = False,
        **common: Any,
    ) -> None:
        self.threshold, self.logits = threshold, logits
        super().__init__(predictions, labels, **common)

    def reset(self) -> None:
        self.confusion: Array = np.zeros((1, 2, 2), np.int64)

    def add(self, predictions: Array, labels: Array) -> None:
        columns = self._same_columns(len(self.confusion) if self.confusion.any() else 0, predictions)
        said = self._probabilities(predictions, self.logits, exclusive=False) > self.threshold
        cells = 4 * np.arange(columns) + 2 * self._indicators(labels, columns) + said
        self.confusion = self.confusion + np.bincount(cells.ravel(), minlength=4 * columns).reshape(-1, 2, 2)

    def per_class(self) -> dict[str, Array]:
        self._require_examples(self.confusion.any())
        rejected, false_alarms, missed, hits = self.confusion.reshape(-1, 4).T.astype(float)
        predicted, actual, total = hits + false_alarms, hits + missed, self.confusion[0].sum()
        spread = np.sqrt(predicted * actual * (total - predicted) * (total - actual))
        mcc = _ratio(hits * rejected - false_alarms * missed, spread)
        return {"accuracy": (hits + rejected) / total, **_retrieval(hits, predicted, actual), "mcc": mcc}

    def result(self) -> dict[str, float]:
        return {name: float(each.mean()) for name, each in self.per_class().items()}


class ROC(Metric):
    """auroc and auprc (average precision) of each column against the rest, as means over the columns that have both.

    It is exact, and so keeps every score. With `bins`, probabilities are rounded down to that many steps, in constant
    memory. `logits` applies a softmax where labels are indices, and else a sigmoid.
    """

    def __init__(
        self,
        predictions: Key | None = None,
        labels: Key | None = None,
        *,
        bins: int | None = None,
        logits: bool = False,
        **common: Any,
    ) -> None:
        if bins is not None:
            require_count("bins", bins)
        self.bins, self.logits = bins, logits
        super().__init__(predictions, labels, **common)

    def reset(self) -> None:
        self._columns = 0
        self._batches: list[tuple[Array, Array]] = []
        self._histogram: Array = np.zeros((), np.int64)

    def add(self, predictions: Array, labels: Array) -> None:
        self._columns = columns = self._same_columns(self._columns, predictions)
        truth, exclusive = self._indicators(labels, columns), labels.shape[1] < columns
        if self.bins is None:
            # Logits are ranked as log-odds, as the probabilities of a confident model all round to 1, and would tie.
            self._batches.append((_log_odds(predictions) if self.logits and exclusive else predictions, truth))
            return
        predictions = self._probabilities(predictions, self.logits, exclusive)
        steps = np.minimum((predictions * self.bins).astype(np.int64), self.bins - 1)
        cells = (2 * np.arange(columns) + truth) * self.bins + steps
        counts = np.bincount(cells.ravel(), minlength=2 * columns * self.bins)
        self._histogram = self._histogram + counts.reshape(columns, 2, self.bins)

    def curve(self, column: int = -1) -> dict[str, Array]:
        """For falling "thresholds": the "false_positive_rate", "recall" and "precision" of `score >= threshold`."""
        self._require_examples(self._columns)
        if self.bins is None:
            scores, truth = (np.concatenate([batch[side][:, column] for batch in self._batches]) for side in (0, 1))
            thresholds, places = np.unique(scores, return_inverse=True)
            negatives, positives = np.bincount(places, ~truth), np.bincount(places, truth)
            if self.logits:
                thresholds = self._probabilities(thresholds, logits=True, exclusive=False)
        else:
            thresholds, (negatives, positives) = np.arange(self.bins) / self.bins, self._histogram[column]
        false_alarms, hits = (np.concatenate([[0], np.cumsum(counts[::-1])]) for counts in (negatives, positives))
        with np.errstate(invalid="ignore"):
            return {
                "thresholds": np.concatenate([[np.inf], thresholds[::-1]]),
                "false_positive_rate": false_alarms / false_alarms[-1],
                "recall": hits / hits[-1],
                "precision": np.where(hits + false_alarms > 0, hits / (hits + false_alarms), 1),
            }

    def per_class(self) -> dict[str, Array]:
        """NaN for a column whose labels are all alike."""
        self._require_examples(self._columns)
        areas = [
            (
                np.trapezoid(curve["recall"], curve["false_positive_rate"]),
                np.diff(curve["recall"]) @ curve["precision"][1:],
            )
            for curve in map(self.curve, range(self._columns))
        ]
        auroc, auprc = np.array(areas).T
        return {"auroc": auroc, "auprc": np.where(np.isnan(auroc), np.nan, auprc)}

    def result(self) -> dict[str, float]:
        return {
            name: math.nan if np.isnan(each).all() else float(np.nanmean(each))
            for name, each in self.per_class().items()
        }


class Calibration(Metric):
    """Whether probabilities come true as often as they say: ece, brier and log_loss.

    ece is the expected calibration error of the likeliest class, over `bins` equal bins. A single column is the
    probability of class 1, and its ece is about that class.
    """

    _has_one_class = True

    def __init__(
        self,
        predictions: Key | None = None,
        labels: Key | None = None,
        *,
        bins: int = 10,
        logits: bool = False,
        **common: Any,
    ) -> None:
        require_count("bins", bins)
        self.bins, self.logits = bins, logits
        super().__init__(predictions, labels, **common)

    def reset(self) -> None:
        self._examples, self._brier, self._log_loss = 0, 0.0, 0.0
        self._tallies: Array = np.zeros(())

    def add(self, predictions: Array, labels: Array) -> None:
        columns = self._same_columns(self._tallies.shape[1] - 1 if self._examples else 0, predictions)
        chances = self._probabilities(predictions, self.logits, exclusive=True)
        actual = self._classes(labels, max(columns, 2))[:, None]
        truth = actual == (np.arange(columns) if columns > 1 else 1)
        of_actual = chances[truth] if columns > 1 else np.where(truth, chances, 1 - chances)
        self._examples += len(chances)
        self._brier += float(np.square(chances - truth).sum()) / (2 if columns == 2 else 1)
        self._log_loss -= float(np.log(np.maximum(of_actual, np.finfo(float).eps)).sum())
        likeliest = chances.argmax(axis=1)[:, None]
        chances, truth = (np.hstack([item, np.take_along_axis(item, likeliest, axis=1)]) for item in (chances, truth))
        cells = np.searchsorted(np.linspace(0, 1, self.bins + 1)[1:-1], chances) + self.bins * np.arange(columns + 1)
        sums = [
            np.bincount(cells.ravel(), weights, (columns + 1) * self.bins)
            for weights in (None, chances.ravel(), truth.ravel())
        ]
        self._tallies = self._tallies + np.reshape(sums, (3, columns + 1, self.bins))

    def curve(self, column: int | None = None) -> dict[str, Array]:
        """The reliability diagram of a class, or of the likeliest: "count", "predicted" and "observed" in each bin."""
        self._require_examples(self._examples)
        count, predicted, observed = self._tallies[:, -1] if column is None else self._tallies[:, :-1][:, column]
        with np.errstate(invalid="ignore"):
            return {"count": count.astype(np.int64), "predicted": predicted / count, "observed": observed / count}

    def result(self) -> dict[str, float]:
        self._require_examples(self._examples)
        gap = float(np.abs(self._tallies[1, -1] - self._tallies[2, -1]).sum())
        totals = {"ece": gap, "brier": self._brier, "log_loss": self._log_loss}
        return {name: total / self._examples for name, total in totals.items()}


class Regression(Metric):
    """mse, mae, rmse, rse (the squared error relative to the labels' variance), pearson and r2: means over columns."""

    def reset(self) -> None:
        self._examples = 0
        self._errors: Array = np.zeros(())
        self._origin: Array = np.zeros(())
        self._means: Array = np.zeros(())
        self._moments: Array = np.zeros(())

    def add(self, predictions: Array, labels: Array) -> None:
        if predictions.shape != labels.shape:
            raise self._error(f"expected {predictions.shape[1]} labels for each example, got {labels.shape[1]}")
        self._same_columns(self._errors.shape[1] if self._examples else 0, predictions)
        error, pair, count = predictions - labels, np.stack([predictions, labels]), len(labels)
        if not self._examples:
            self._origin = pair[:, :1].copy()
        pair -= self._origin  # so that a constant has a variance of exactly 0, which its rounded mean would not give
        self._errors = self._errors + np.stack([np.square(error).sum(axis=0), np.abs(error).sum(axis=0)])
        # Moments are merged about their means, as raw sums of squares cancel where the mean is large.
        means, total = pair.mean(axis=1), self._examples + count
        centred, shift = pair - means[:, None], means - self._means
        between = shift[:, None] * shift * (self._examples * count / total)
        self._moments = self._moments + np.einsum("anc,bnc->abc", centred, centred) + between
        self._means, self._examples = self._means + shift * (count / total), total

    def per_column(self) -> dict[str, Array]:
        """What is relative to a variance of 0 is NaN."""
        self._require_examples(self._examples)
        mse, mae = self._errors / self._examples
        of_predictions, of_labels = (np.where(item > 0, item, np.nan) for item in self._moments[[0, 1], [0, 1]])
        rse, pearson = self._errors[0] / of_labels, self._moments[0, 1] / np.sqrt(of_predictions * of_labels)
        return {"mse": mse, "mae": mae, "rmse": np.sqrt(mse), "rse": rse, "pearson": pearson, "r2": 1 - rse}

    def result(self) -> dict[str, float]:
        return {name: float(each.mean()) for name, each in self.per_column().items()}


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
