"""First values for weights. Each function returns an array for `graph.parameter`."""

from unfreeze.api.init import *  # noqa: F403
from unfreeze.api.init import __all__ as __all__
