"""Opens a model file as a graph that you can run, differentiate, edit, fine-tune and save.

The names here, and those in `ops`, `losses`, `optim` and `nd4j`, are the public interface. All else may change.
"""

import sys

from unfreeze import nd4j, ops
from unfreeze._version import __version__
from unfreeze.api.differentiation import grad
from unfreeze.api.graph import Graph, load
from unfreeze.core.errors import (
    EngineError,
    FeedError,
    GradientError,
    GraphError,
    IndexRangeError,
    ModelFileError,
    OpError,
    TrainingError,
    UnfreezeError,
    UnknownVariableError,
    UnsupportedOpError,
    UntrainedParameterWarning,
)
from unfreeze.core.variable import Variable
from unfreeze.engine.summary import PlanSummary
from unfreeze.train import losses, optim
from unfreeze.train.trainer import History, Trainer

# So that `from unfreeze.optim import AdamW` works as well as `unfreeze.optim.AdamW`.
sys.modules[f"{__name__}.losses"], sys.modules[f"{__name__}.optim"] = losses, optim
del sys

__all__ = [
    "EngineError",
    "FeedError",
    "GradientError",
    "Graph",
    "GraphError",
    "History",
    "IndexRangeError",
    "ModelFileError",
    "OpError",
    "PlanSummary",
    "Trainer",
    "TrainingError",
    "UnfreezeError",
    "UnknownVariableError",
    "UnsupportedOpError",
    "UntrainedParameterWarning",
    "Variable",
    "__version__",
    "grad",
    "load",
    "losses",
    "nd4j",
    "ops",
    "optim",
]
