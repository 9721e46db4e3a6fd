"""Metrics that accumulate over batches, with scikit-learn's definitions."""

from unfreeze.train.metrics import *  # noqa: F403
from unfreeze.train.metrics import __all__ as __all__
