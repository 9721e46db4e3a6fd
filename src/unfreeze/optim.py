"""Optimisers, with PyTorch's formulas and defaults. Each holds settings only; its state belongs to the trainer."""

from unfreeze.train.optim import *  # noqa: F403
from unfreeze.train.optim import __all__ as __all__
