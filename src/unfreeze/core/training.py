"""How a graph is being trained, as plain data that file formats read and write."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any

from unfreeze._util.configurable import Settings
from unfreeze.core import residency
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable

MASTER = "master"
"""The slot that holds a float16 or bfloat16 parameter in float32. Its other slots are float32 too."""


@dataclass
class TrainingConfig:
    """A trainer writes to its config as it goes, so the counters and the state are always current."""

    optimizer: Settings
    losses: list[Variable]
    """What is minimised is the sum of all their elements."""
    groups: list[tuple[list[Variable], Settings]] = field(default_factory=list)
    """Parameters that have another optimiser."""
    maximize: bool = False
    clip_value: float | None = None
    clip_norm: float | None = None
    accumulate: int = 1
    steps: int = 0
    """Updates made so far."""
    epochs: int = 0
    pending: int = 0
    """Batches whose gradients wait in the slot "accumulated" for the next update."""
    state: dict[Variable, dict[str, Array]] = field(default_factory=dict)
    """Each parameter's slots, which its optimiser names. They have its shape. Empty means a fresh start."""
    mappings: dict[str, list[str]] = field(default_factory=dict)
    """The names of the placeholders that take "features", "labels", "feature_masks" and "label_masks"."""
    recompute: bool = False
    progress: str = ""
    """How far the latest call of `fit` has come, as JSON. Empty before any."""
    training_mode: tuple[str, ...] = ()
    """Which of "batch_norm" and "dropout" a step turns on."""
    clips_each: bool = False
    """Whether `clip_norm` limits each parameter's gradient by itself, as Keras's `clipnorm` does."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"state": self.state}

    def within(self, variables: Container[Variable]) -> TrainingConfig | None:
        """What applies to a part of the graph, which is nothing without the losses or any trained parameter."""
        if not all(loss in variables for loss in self.losses):
            return None
        groups = [([item for item in members if item in variables], settings) for members, settings in self.groups]
        state = {item: slots for item, slots in self.state.items() if item in variables and item.kind == "parameter"}
        if self.state and not state:  # it would pass for a fresh start, with the counters of a late one
            return None
        return replace(self, groups=[group for group in groups if group[0]], state=state)


def _current_state(config: TrainingConfig) -> Any:
    state = vars(config)["state"]
    for slots in state.values() if residency.mirrors else ():
        for array in slots.values():
            residency.to_host(array)
    return state


# Set only now, as the dataclass would take a property for the field's default.
TrainingConfig.state = property(_current_state, lambda config, state: vars(config).update(state=state))  # type: ignore[assignment]
