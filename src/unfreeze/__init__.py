"""Opens a model file as a graph that you can run, differentiate, edit, fine-tune and save.

The names here, and those in `ops`, `init`, `losses`, `optim`, `schedules`, `metrics`, `callbacks`, `onnx` and `nd4j`,
are the public interface. All else may change.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from unfreeze import nd4j, ops
from unfreeze._version import __version__
from unfreeze.api import init
from unfreeze.api.custom_ops import op
from unfreeze.api.derivatives import hvp, jacobian, jvp
from unfreeze.api.differentiation import grad
from unfreeze.api.gradient_check import GradientMismatch, GradientReport, check_gradients
from unfreeze.api.graph import Graph, load
from unfreeze.api.patterns import Match
from unfreeze.core.errors import (
    EngineError,
    FeedError,
    GradientError,
    GraphError,
    IndexRangeError,
    ModelFileError,
    OpError,
    StandInWarning,
    TrainingError,
    UnfreezeError,
    UnknownVariableError,
    UnsupportedOpError,
    UntrainedParameterWarning,
)
from unfreeze.core.public_node import Node
from unfreeze.core.variable import Variable
from unfreeze.engine.profile import Profile, profile
from unfreeze.engine.summary import PlanSummary
from unfreeze.engine.threads import get_threads, set_threads
from unfreeze.train import callbacks, losses, metrics, optim, schedules
from unfreeze.train.evaluation import evaluate
from unfreeze.train.fitting import History
from unfreeze.train.trainer import Trainer

# So that `from unfreeze.optim import AdamW` works as well as `unfreeze.optim.AdamW`.
sys.modules[f"{__name__}.losses"], sys.modules[f"{__name__}.optim"] = losses, optim
sys.modules[f"{__name__}.init"], sys.modules[f"{__name__}.schedules"] = init, schedules
sys.modules[f"{__name__}.metrics"], sys.modules[f"{__name__}.callbacks"] = metrics, callbacks
del sys

if TYPE_CHECKING:
    from unfreeze import onnx as onnx
else:

    def __getattr__(name: str) -> object:
        if name == "onnx":  # on first use, as it imports the onnx package
            return importlib.import_module(f"{__name__}.onnx")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "EngineError",
    "FeedError",
    "GradientError",
    "GradientMismatch",
    "GradientReport",
    "Graph",
    "GraphError",
    "History",
    "IndexRangeError",
    "Match",
    "ModelFileError",
    "Node",
    "OpError",
    "PlanSummary",
    "Profile",
    "StandInWarning",
    "Trainer",
    "TrainingError",
    "UnfreezeError",
    "UnknownVariableError",
    "UnsupportedOpError",
    "UntrainedParameterWarning",
    "Variable",
    "__version__",
    "callbacks",
    "check_gradients",
    "evaluate",
    "get_threads",
    "grad",
    "hvp",
    "init",
    "jacobian",
    "jvp",
    "load",
    "losses",
    "metrics",
    "nd4j",
    "op",
    "ops",
    "optim",
    "profile",
    "schedules",
    "set_threads",
]
