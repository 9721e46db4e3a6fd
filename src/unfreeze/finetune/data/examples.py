"""Examples, as the rest of the library sees them: rows that become feeds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from unfreeze.api.graph import Graph
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable, array_of, stored_value
from unfreeze.core.walk import leaves, nodes_between

Say: TypeAlias = Callable[[str], None]


def quiet(line: str) -> None:
    """A `Say` for those who do not want to hear."""


def inputs_of(graph: Graph) -> list[Variable]:
    """The placeholders that the outputs depend on."""
    needed = set(leaves(nodes_between((), graph.outputs), graph.outputs))
    return [item for item in graph.inputs if item in needed]


def stored_count(graph: Graph) -> int:
    """The numbers in its weights and other constants."""
    return sum(array_of(item).size for item in graph.variables if isinstance(stored_value(item), np.ndarray))


class Examples(ABC):
    names: Sequence[str]
    """Where each comes from, as in "row 7" or the path of an image."""

    def __len__(self) -> int:
        return len(self.names)

    @abstractmethod
    def feeds(self, rows: Sequence[int] | Array) -> dict[str, Array]:
        """One batch, by the names of the model's inputs."""

    def batches(self, size: int) -> Iterator[dict[str, Array]]:
        return (self.feeds(range(first, min(first + size, len(self)))) for first in range(0, len(self), size))


class Arrays(Examples):
    """An array without axes goes with every batch."""

    def __init__(self, arrays: Mapping[str, Array], names: Sequence[str]) -> None:
        self.arrays, self.names = dict(arrays), names

    def feeds(self, rows: Sequence[int] | Array) -> dict[str, Array]:
        return {name: array[np.asarray(rows, int)] if array.ndim else array for name, array in self.arrays.items()}
