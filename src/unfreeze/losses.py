"""Losses. Like ops, they compute at once on arrays and add nodes on variables."""

from unfreeze.train.losses import *  # noqa: F403
from unfreeze.train.losses import __all__ as __all__
