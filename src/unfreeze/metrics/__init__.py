"""Metrics that accumulate over batches, with scikit-learn's definitions.

For `fit` and `evaluate`, give each the variables (or names) that hold the predictions and the labels. On your own, call
`update` with arrays and then `result`. Classes lie along the last axis, and all other axes count as examples.
"""

from unfreeze.metrics.classes import ROC, Binary, Calibration, Classification
from unfreeze.metrics.metric import Mean, Metric
from unfreeze.metrics.quantities import Regression
from unfreeze.metrics.structured import Entities, IoU, Retrieval

__all__ = [
    "ROC",
    "Binary",
    "Calibration",
    "Classification",
    "Entities",
    "IoU",
    "Mean",
    "Metric",
    "Regression",
    "Retrieval",
]
