"""How far a call of `fit` has come. It is kept in the training config, so it goes wherever the graph does."""

from __future__ import annotations

import itertools
import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unfreeze._util.errors import TrainingError
from unfreeze.core import pickling
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.training import TrainingConfig
from unfreeze.core.variable import array_of, is_stored
from unfreeze.formats.native import layout

_LAYOUT = {"first_epoch": int, "order": dict, "batches": int, "loss_total": (float, int), "callbacks": dict}


@dataclass
class Progress:
    first_epoch: int
    order: dict[str, Any]
    """The settings that decide which examples a batch holds."""
    batches: int = 0
    """Of the epoch that is under way."""
    loss_total: float = 0.0
    checksum: int = 0
    """Of the latest batch."""
    stopped: bool = False
    callbacks: dict[str, dict[str, Any]] = field(default_factory=dict)

    def store(self, config: TrainingConfig) -> None:
        config.progress = json.dumps(vars(self))

    @classmethod
    def stored_in(cls, config: TrainingConfig) -> Progress | None:
        try:
            if not config.progress:
                return None
            progress = cls(**json.loads(config.progress))
            layout.require(vars(progress), _LAYOUT, "progress")
            layout.require(list(progress.callbacks.values()), [dict], "progress.callbacks")
            if min(progress.first_epoch, progress.batches) < 0:
                raise ValueError("expected counts that are not negative")
            return progress
        except (TypeError, ValueError) as error:
            raise TrainingError(f"the training config's record of progress is damaged: {error}") from None


def changing_arrays(graph: GraphData, config: TrainingConfig) -> dict[tuple[str, str], Array]:
    """All that a step may write to, by name and slot. A weight's own slot is ""."""
    arrays = {(item.name, ""): array_of(item) for item in graph.of_kind("parameter") if is_stored(item)}
    return arrays | {(item.name, slot): array for item, slots in config.state.items() for slot, array in slots.items()}


@dataclass
class Counters:
    steps: int
    epochs: int
    pending: int
    runs: int
    progress: str

    @classmethod
    def of(cls, graph: GraphData, config: TrainingConfig) -> Counters:
        return cls(config.steps, config.epochs, config.pending, pickling.position(graph.runs), config.progress)

    def put(self, graph: GraphData, config: TrainingConfig) -> None:
        config.steps, config.epochs, config.pending = self.steps, self.epochs, self.pending
        graph.runs, config.progress = itertools.count(self.runs), self.progress


def restore(graph: GraphData, config: TrainingConfig, saved: GraphData, source: str) -> None:
    """Takes over the weights, optimiser state and counters of another graph, all or nothing."""
    if saved.training is None:
        raise TrainingError(f"cannot resume from {source!r}: it has no training config")
    for setting in ("optimizer", "maximize", "clip_value", "clip_norm", "accumulate", "training_mode"):
        then, now = (json.dumps(getattr(item, setting), sort_keys=True) for item in (saved.training, config))
        if then != now:
            raise TrainingError(f"cannot resume from {source!r}: its {setting} is {then}, and this trainer's {now}")
    theirs, ours = changing_arrays(saved, saved.training), changing_arrays(graph, config)
    layouts = [{(key, array.shape, array.dtype) for key, array in side.items()} for side in (theirs, ours)]
    if different := sorted({name for (name, _), _, _ in layouts[0] ^ layouts[1]}):
        raise TrainingError(f"cannot resume from {source!r}: it differs from this graph in {different[:8]}")
    for key, array in ours.items():
        np.copyto(array, theirs[key])
    Counters.of(saved, saved.training).put(graph, config)
    graph.training = config
    graph.parameters_changed()
