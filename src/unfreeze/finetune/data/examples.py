"""Examples, as the rest of the library sees them: rows that become feeds."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from unfreeze import ops
from unfreeze.api.graph import Graph
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Variable, array_of, stored_value
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.finetune.data.spool import StoredRows
from unfreeze.finetune.explaining import Explainer, Explanation
from unfreeze.passes.matching import is_a
from unfreeze.passes.surgery import data_dependent

Say: TypeAlias = Callable[[str], None]

_VALUES_SHOWN = 8


def quiet(line: str) -> None:
    """A `Say` for those who do not want to hear."""


def inputs_of(graph: Graph) -> list[Variable]:
    """The placeholders that the outputs depend on."""
    needed = set(leaves(nodes_between((), graph.outputs), graph.outputs))
    return [item for item in graph.inputs if item in needed]


def fixed_batch_size(graph: Graph) -> int | None:
    return next((size for item in inputs_of(graph) for size in (item.shape or ())[:1] if isinstance(size, int)), None)


def stored_count(graph: Graph) -> int:
    """The numbers in its weights and other constants."""
    return sum(array_of(item).size for item in graph.variables if isinstance(stored_value(item), np.ndarray))


def widened(x: Variable) -> Any:
    return ops.cast(x, dtypes.FLOAT32) if x.dtype.itemsize < 4 else x


class Examples(ABC):
    """A modality's encoded data. The defaults suit plain arrays."""

    names: Sequence[str]
    """Where each comes from, as in "row 7" or the path of an image."""
    are_features = False
    """Whether they are raw numbers, which may need scaling and are cheap to try things on."""
    are_tokens = False
    """Whether the second axis is a length that differs from batch to batch."""
    can_vary = False
    """Whether training sees them changed at random, as by flips and crops."""
    _variation: tuple[int, ...] | None = None

    def __len__(self) -> int:
        return len(self.names)

    @abstractmethod
    def feeds(self, rows: Sequence[int] | Array) -> dict[str, Array]:
        """One batch, by the names of the model's inputs."""

    @contextmanager
    def varied(self, seed: tuple[int, ...] | None) -> Iterator[None]:
        """Meanwhile, all that is asked of an example has the same random changes, which follow from `seed`."""
        self._variation = seed
        try:
            yield
        finally:
            self._variation = None

    def preview(self, row: int) -> str | Array:
        """For the report: a text, or the bytes of a picture as (height, width, channels)."""
        return ""

    def pooled(self, graph: Graph, x: Variable, shape: tuple[int, ...]) -> tuple[Variable, int, str]:
        """For a new head: the mean of `x`, its width, and the words for it. `shape` is that for one example."""
        kept = 1 if self._has_channels_first(graph, x, shape) else len(shape)
        axes = tuple(axis for axis in range(1, len(shape) + 1) if axis != kept)
        over = f"the axes {axes}" if axes[1:] else f"axis {axes[0]}"
        return ops.mean(x, axis=axes), shape[kept - 1], f"the mean of {x.name!r} over {over}"

    def _has_channels_first(self, graph: Graph, x: Variable, shape: tuple[int, ...]) -> bool:
        """A convolution gives them first, and a format that has them last moves them after it."""
        data = data_dependent(nodes := nodes_between((), [x]))
        layouts = [node for node in nodes if is_a(node, (ops.conv, Trait.PERMUTES)) and node.outputs[0] in data]
        return bool(layouts) and layouts[-1].op is ops.conv

    def calibrate(self, loss: Callable[[], float] | None, informed: float, say: Say) -> None:  # noqa: B027
        """Settles what the encoding left open. Only a kept head has a `loss`; under `informed`, it knows the data."""

    def explain(self, explainer: Explainer, row: int, feeds: dict[str, Array]) -> Explanation:
        """`feeds` hold that one example."""
        return explainer.of_arrays(feeds)[0]


class Arrays(Examples):
    """An array without axes goes with every batch."""

    are_features = True

    def __init__(self, arrays: Mapping[str, Array | StoredRows], names: Sequence[str]) -> None:
        self.arrays, self.names = dict(arrays), names

    def feeds(self, rows: Sequence[int] | Array) -> dict[str, Array]:
        places = np.asarray(rows, int)
        return {name: array[places] if array.ndim else np.asarray(array) for name, array in self.arrays.items()}

    def preview(self, row: int) -> str:
        values = [value for array in self.feeds([row]).values() for value in array.flat[: _VALUES_SHOWN + 1].tolist()]
        shown = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in values[:_VALUES_SHOWN]]
        return ", ".join(shown) + ", ..." * (len(values) > _VALUES_SHOWN)
