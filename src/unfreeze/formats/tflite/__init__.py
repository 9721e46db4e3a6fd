"""TensorFlow Lite files, read and written back without TensorFlow or LiteRT."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from unfreeze.core.dtypes import Array
from unfreeze.core.origin import Origin
from unfreeze.core.variable import Variable
from unfreeze.formats.format import Format, lazy, starts

LABEL_FILE_KEY, MEAN_KEY, STD_KEY = "labels", "input_mean", "input_std"
"""In `graph.metadata`: the lines of the label file, and the lists by which the first input is `(x - mean) / std`."""


@dataclass(frozen=True, eq=False)
class LiteOrigin(Origin):
    """The writer reads `content` again to learn what was edited, so a copy of the graph can be written too."""

    format = "tflite"
    keeps_quantized = True

    content: Array = field(default_factory=lambda: np.zeros(0, np.uint8))
    """The whole file."""
    subgraph: int = 0
    aliases: dict[str, str] = field(default_factory=dict)
    """For a tensor that goes by its name in the signature, or by that of its twin, its own name leads to that."""
    inner: list[Variable] = field(default_factory=list)

    def for_copy(self) -> Self:
        return replace(self, inner=[])

    def within(self, kept: Container[Variable]) -> Self:
        return replace(self, inner=[item for item in self.inner if item in kept])

    def inner_steps(self) -> set[Variable] | None:
        return set(self.inner) or None

    def meant_by(self, name: str) -> str:
        return self.aliases.get(name, name)


FORMAT = Format(
    name="tflite",
    title="a TensorFlow Lite file",
    sniff=starts(b"....TFL3"),
    read=lazy(f"{__name__}.reader:read"),
    outline=lazy(f"{__name__}.outline:outline"),
    read_options=("signature",),
    cuts=True,
    write=lazy(f"{__name__}.writer:write"),
    extensions=(".tflite",),
    keeps_structure=True,
    origin=LiteOrigin.restored,
)
