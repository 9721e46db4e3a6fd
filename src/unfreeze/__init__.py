"""Opens a model file as a graph that you can run, differentiate, edit, fine-tune and save.

The names here, and those in `ops`, `init`, `losses`, `optim`, `schedules`, `metrics`, `callbacks`, `tuning`,
`quantization`, `language`, `analysis`, `attribution`, `pictures`, `sequences`, `onnx`, `keras`, `nd4j`
and `interop`, are the public interface. All else may change.
"""

import importlib
from typing import TYPE_CHECKING

from unfreeze._util import collector as _collector
from unfreeze._util import hooks as _hooks
from unfreeze._util.errors import (
    DataError,
    EngineError,
    FeedError,
    GradientError,
    GraphError,
    IndexRangeError,
    MissingExtraError,
    ModelFileError,
    OpError,
    OutOfMemoryError,
    StandInWarning,
    TrainingError,
    UnfreezeError,
    UnknownVariableError,
    UnsupportedOpError,
    UntrainedParameterWarning,
)
from unfreeze._version import __version__

_hooks.register(
    node_view="unfreeze.core.public_node:Node",
    subscript="unfreeze.ops.indexing.subscript:subscript",
    variable_html="unfreeze.pictures.notebook:variable_html",
    graph_html="unfreeze.pictures.notebook:graph_html",
    training_report="unfreeze.pictures.training_report:report",
)

if TYPE_CHECKING:
    from unfreeze import (
        analysis,
        attribution,
        callbacks,
        init,
        interop,
        keras,
        language,
        losses,
        metrics,
        nd4j,
        ops,
        optim,
        pictures,
        quantization,
        schedules,
        sequences,
        tuning,
    )
    from unfreeze import onnx as onnx
    from unfreeze.api.custom_ops import op
    from unfreeze.api.derivatives import hvp, jacobian, jvp
    from unfreeze.api.differentiation import grad
    from unfreeze.api.gradient_check import GradientMismatch, GradientReport, check_gradients
    from unfreeze.api.graph import Graph, load
    from unfreeze.callbacks import History
    from unfreeze.core.public_node import Node
    from unfreeze.core.variable import Variable
    from unfreeze.engine.device import Device
    from unfreeze.engine.profile import Profile, profile
    from unfreeze.engine.summary import PlanSummary
    from unfreeze.engine.threads import get_threads, set_threads
    from unfreeze.passes.patterns import Match
    from unfreeze.train.evaluation import evaluate
    from unfreeze.train.trainer import Trainer
else:
    # Each name loads on first use, so that importing the package costs next to nothing.
    _MODULES = (
        "analysis",
        "attribution",
        "callbacks",
        "init",
        "interop",
        "keras",
        "language",
        "losses",
        "metrics",
        "nd4j",
        "onnx",
        "ops",
        "optim",
        "pictures",
        "quantization",
        "schedules",
        "sequences",
        "tuning",
    )
    _HOMES = {
        "api.custom_ops": ("op",),
        "api.derivatives": ("hvp", "jacobian", "jvp"),
        "api.differentiation": ("grad",),
        "api.gradient_check": ("GradientMismatch", "GradientReport", "check_gradients"),
        "api.graph": ("Graph", "load"),
        "passes.patterns": ("Match",),
        "core.public_node": ("Node",),
        "core.variable": ("Variable",),
        "engine.device": ("Device",),
        "engine.profile": ("Profile", "profile"),
        "engine.summary": ("PlanSummary",),
        "engine.threads": ("get_threads", "set_threads"),
        "train.evaluation": ("evaluate",),
        "callbacks": ("History",),
        "train.trainer": ("Trainer",),
    }

    def __getattr__(name: str) -> object:
        if name in _MODULES:
            return importlib.import_module(f"{__name__}.{name}")
        for home, names in _HOMES.items():
            if name in names:
                with _collector.paused():
                    globals()[name] = getattr(importlib.import_module(f"{__name__}.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "onnx"]


__all__ = [
    "DataError",
    "Device",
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
    "MissingExtraError",
    "ModelFileError",
    "Node",
    "OpError",
    "OutOfMemoryError",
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
    "analysis",
    "attribution",
    "callbacks",
    "check_gradients",
    "evaluate",
    "get_threads",
    "grad",
    "hvp",
    "init",
    "interop",
    "jacobian",
    "jvp",
    "keras",
    "language",
    "load",
    "losses",
    "metrics",
    "nd4j",
    "op",
    "ops",
    "optim",
    "pictures",
    "profile",
    "quantization",
    "schedules",
    "sequences",
    "set_threads",
    "tuning",
]
