"""Numbers that change as training goes on: a learning rate, a momentum or a regulariser's coefficient."""

from unfreeze.train.schedules import *  # noqa: F403
from unfreeze.train.schedules import __all__ as __all__
