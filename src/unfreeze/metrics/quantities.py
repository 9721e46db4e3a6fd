"""Metrics for quantities."""

from __future__ import annotations

import numpy as np

from unfreeze.core.dtypes import Array
from unfreeze.metrics.metric import Metric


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
