"""Which pixels, tokens or other parts of a tensor a score comes from. None of these changes the graph."""

from unfreeze.api.attribution import *  # noqa: F403
from unfreeze.api.attribution import __all__ as __all__
