"""What `fit` calls as it goes: early stopping, checkpoints and logs."""

from unfreeze.train.callbacks import *  # noqa: F403
from unfreeze.train.callbacks import __all__ as __all__
