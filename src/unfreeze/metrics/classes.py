"""Metrics for classes and their probabilities."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np

from unfreeze._util.arguments import require_count
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Key
from unfreeze.metrics.metric import Metric, ratio, retrieval_scores


def _log_odds(logits: Array) -> Array:
    """Of each class under a softmax: its logit, less the logarithm of the others' summed exponentials."""
    nothing = np.full((len(logits), 1), -np.inf)
    before = np.logaddexp.accumulate(np.hstack([nothing, logits[:, :-1]]), axis=1)
    after = np.logaddexp.accumulate(np.hstack([nothing, logits[:, :0:-1]]), axis=1)[:, ::-1]
    return np.asarray(logits - np.logaddexp(before, after))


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
        return retrieval_scores(*self._totals())

    def result(self) -> dict[str, float]:
        hits, predicted, actual = self._totals()
        total = actual.sum()
        scores = {"accuracy": hits.sum() / total}
        if self.top is not None:
            scores[f"top_{self.top}_accuracy"] = self._top_hits / total
        if self.average == "micro":
            scores |= retrieval_scores(hits.sum(), total, total)
        else:
            weights = actual if self.average == "weighted" else predicted + actual > 0
            scores |= {name: np.average(each, weights=weights) for name, each in self.per_class().items()}
        spread = math.sqrt((total**2 - predicted @ predicted) * (total**2 - actual @ actual))
        scores["mcc"] = ratio(hits.sum() * total - predicted @ actual, spread)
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
        mcc = ratio(hits * rejected - false_alarms * missed, spread)
        return {"accuracy": (hits + rejected) / total, **retrieval_scores(hits, predicted, actual), "mcc": mcc}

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
