"""When only the head trains, what the frozen layers make of each example is computed once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from unfreeze.api.graph import Graph
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.finetune.data.examples import Examples, fixed_batch_size
from unfreeze.finetune.data.spool import Spool
from unfreeze.finetune.data.texts import Texts
from unfreeze.passes.surgery import data_dependent

_MOST_BYTES = 2**32


def _frozen_features(graph: Graph, logits: Variable) -> list[Variable]:
    """What the trained layers read from the frozen ones."""
    nodes = nodes_between((), [logits])
    data, learnt, found = data_dependent(nodes), set(graph.parameters.values()), dict[Variable, None]()
    for node in nodes:
        if not learnt.isdisjoint(node.inputs):
            found |= dict.fromkeys(item for item in node.inputs if item in data and item not in learnt)
            learnt.update(node.outputs)
    return [item for item in found if dtypes.is_float(item.dtype) and item.kind != "placeholder"]


class Features:
    """Stands in for the feeds of the examples. The values lie in a temporary file."""

    def __init__(self, graph: Graph, examples: Examples, variable: Variable, loss: Variable, device: str) -> None:
        self._graph, self._examples, self._variable, self._device = graph, examples, variable, device
        self._spool = Spool()
        shape = self._computed(np.arange(1)).shape
        self._texts = examples if isinstance(examples, Texts) and len(shape) == 3 else None
        self.are_vectors = sum(size > 1 for size in shape[1:]) < 2 and self._texts is None
        self.nbytes = len(examples) * int(np.prod(shape[1:])) * variable.dtype.itemsize
        # A head may read the size of the input, to enlarge its scores to.
        read = {item.name for item in leaves(nodes_between([variable], [loss]), [loss])}
        self._needs_inputs = not read.isdisjoint(examples.feeds([0]))

    @classmethod
    def of(cls, graph: Graph, examples: Examples, logits: Variable, loss: Variable, device: str) -> Features | None:
        """None unless the head reads a single tensor, with a row for each example, and all of it can be kept."""
        if len(found := _frozen_features(graph, logits)) != 1:
            return None
        rows = [0] * (fixed_batch_size(graph) or 3)
        feeds = examples.feeds(rows)
        shape = graph.run(feeds, found, device=device)[found[0].name].shape
        is_ragged = isinstance(examples, Texts) and len(shape) > 2
        if shape[:1] != (len(rows),) or (is_ragged and shape[:-1] != next(iter(feeds.values())).shape):
            return None
        features = cls(graph, examples, found[0], loss, device)
        return features if features.nbytes <= _MOST_BYTES else None

    def _computed(self, rows: Array) -> Array:
        fed = np.resize(rows, fixed_batch_size(self._graph) or len(rows))
        results = self._graph.run(self._examples.feeds(fed), [self._variable], device=self._device)
        return results[self._variable.name][: len(rows)]

    def compute(self, batch_size: int) -> None:
        starts, texts = range(0, len(self._examples), batch_size), self._texts
        for start in tqdm(starts, "Computing features", leave=False, disable=None, delay=1):
            rows = np.arange(start, min(start + batch_size, len(self._examples)))
            for row, values in zip(rows, self._computed(rows), strict=True):
                if texts is not None:  # without the padding, which depends on the batch
                    values = values[: texts.lengths[row]] if texts.side == "right" else values[-texts.lengths[row] :]
                self._spool.add(values)

    def feeds(self, rows: Sequence[int] | Array) -> dict[Any, Array]:
        values = [self._spool[row] for row in rows]
        batch = np.stack(values) if self._texts is None else self._texts.padded(values, 0)[0]
        inputs: dict[Any, Array] = self._examples.feeds(rows) if self._needs_inputs else {}
        return inputs | {self._variable: batch}
