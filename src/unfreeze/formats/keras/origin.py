"""What the reader keeps of a Keras file: the file itself, and what it says about training each weight."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from unfreeze.core.dtypes import Array
from unfreeze.core.origin import Origin, Standing
from unfreeze.core.variable import Variable
from unfreeze.formats.keras import penalties


@dataclass(frozen=True, eq=False)
class KerasOrigin(Origin):
    """It goes by the names of variables, which copies of a graph keep."""

    format = "keras"

    file: Array = field(default_factory=lambda: np.zeros(0, np.uint8))
    """The bytes of an .h5 or .keras file."""
    backend: str = ""
    standings: dict[str, Standing] = field(default_factory=dict)
    constraints: dict[str, Any] = field(default_factory=dict)
    regularizers: dict[str, Any] = field(default_factory=dict)
    """Those of weights."""
    activities: list[tuple[str, Any]] = field(default_factory=list)
    """Results, with their regularisers."""
    masks: dict[str, str] = field(default_factory=dict)
    """Those of the outputs, by which a loss leaves positions out."""

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # it never changes, and the file is large

    def standing(self, name: str) -> Standing | None:
        return self.standings.get(name)

    def constrained(self, name: str, value: Variable) -> Variable:
        return penalties.constrained(value, self.constraints[name]) if name in self.constraints else value
