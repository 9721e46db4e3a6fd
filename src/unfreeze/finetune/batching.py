"""Lets a model take batches of the examples, and deals the examples out."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from unfreeze._util.errors import DataError, GraphError, OpError
from unfreeze.api.graph import Graph, data_of
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable, type_of
from unfreeze.finetune.data.examples import Examples, Say, inputs_of
from unfreeze.passes import dynamic_batch
from unfreeze.passes.surgery import bypass

_FEWEST_TO_SPLIT, _USUAL_SHARE = 50, 0.1


def some_rows(examples: Examples, count: int) -> Array:
    return np.linspace(0, len(examples) - 1, count).astype(int)


def _follows_rows(graph: Graph, examples: Examples) -> bool:
    """A batch may be declared open, and yet be 1 in a reshape."""
    (scores,) = graph.run(examples.feeds([0])).values()
    with suppress(OpError):
        (several,) = graph.run(examples.feeds([0, 0, 0])).values()
        return bool(several.shape[:1] == (3,) and several.size == 3 * scores.size)
    return False


def free_batch(graph: Graph, examples: Examples, say: Say, is_for_now: bool = False) -> int | None:
    """Returns the batch size if it has to stay fixed."""
    for name, array in examples.feeds([0]).items():
        if graph[name].shape is None and array.ndim:
            graph.set_shape(name, (None,) * array.ndim)
    inputs = [item for item in inputs_of(graph) if item.shape]
    fixed = {size for item in inputs if isinstance(size := (item.shape or ())[0], int)}
    if len(fixed) > 1:
        raise DataError(f"expected the examples along the first axis of every input, but the model has {inputs}")
    if not fixed and _follows_rows(graph, examples):
        return None
    size, declared = max(fixed, default=1), {item: type_of(item) for item in inputs}
    name = next(name for name in ("batch", "examples", "rows") if not data_of(graph).locate_size(name))
    try:
        dynamic_batch.narrow_to_one(data_of(graph), inputs, examples.feeds(some_rows(examples, size)))
        graph.make_batch_dynamic(inputs, name=name, examples=examples.feeds(some_rows(examples, 3)))
    except (GraphError, OpError) as error:
        data_of(graph).retype(declared)
        say(f"Warning: the batch stays fixed at {size}: {str(error).splitlines()[0]}")
        return size
    say(f"Batch: was fixed at {size}, and is {'dynamic while training' if is_for_now else 'now dynamic'}.")
    return None


class FileBatch:
    """Made before `free_batch`, it can fix the batch again. It goes by names, and so also serves a copy."""

    def __init__(self, graph: Graph) -> None:
        self._types = {item.name: type_of(item) for item in graph.inputs}
        self._operands = {node: node.inputs for node in data_of(graph).nodes}
        self._repaired: dict[str, str] = {}

    def note_repairs(self, graph: Graph) -> None:
        """Right after `free_batch`. At a batch of 1 they change nothing, and can be left out."""
        if all((declared.shape or (1,))[0] == 1 for declared in self._types.values()):
            pairs = (pair for node, old in self._operands.items() for pair in zip(node.inputs, old, strict=True))
            self._repaired = {new.name: old.name for new, old in pairs if new is not old}

    def restore(self, graph: Graph) -> None:
        pairs = [pair for pair in self._repaired.items() if all(name in graph for name in pair)]
        bypass(data_of(graph), {graph[new]: graph[old] for new, old in pairs})
        data_of(graph).retype({graph[name]: declared for name, declared in self._types.items() if name in graph})


def split(strata: Array, share: float | None, seed: int, multiple: int) -> tuple[Array, Array]:
    """The rows to train on and those held out. Each stratum gives its share, and keeps one to learn from."""
    total = len(strata)
    if share is None:
        share = _USUAL_SHARE if total >= _FEWEST_TO_SPLIT else 0
    order = np.random.default_rng(seed).permutation(total)
    classes = strata[order]
    counts, by_class = np.bincount(classes), np.argsort(classes, kind="stable")
    rank = np.empty(total)
    rank[by_class] = np.arange(total) - np.repeat(np.cumsum(counts) - counts, counts)
    turn = np.where(rank == counts[classes] - 1, np.inf, (rank + 0.5) / counts[classes])
    count = min(max(round(share * total), share > 0), int(np.isfinite(turn).sum())) // multiple * multiple
    held = order[np.argsort(turn, kind="stable")[:count]]
    return np.setdiff1d(order, held), np.sort(held)


@dataclass
class LabelledBatches:
    """The batches of some rows, each made when it is asked for. With `order`, they differ from epoch to epoch."""

    examples: Examples
    inputs: Callable[[Array], dict[Any, Array]]
    """Gives the feeds of the model for some rows."""
    labels: dict[Variable, Callable[[Array], Array]]
    rows: Array
    size: int
    fills: bool
    """Whether the last batch takes rows from the first, for a model whose batch is fixed."""
    order: Callable[[], tuple[int, int]] | None = None
    """Gives the seed and the present epoch."""
    _shuffled: tuple[tuple[int, int], Array] | None = None

    def __len__(self) -> int:
        return -(-len(self.rows) // self.size)

    def __getitem__(self, place: int) -> dict[Any, Array]:
        if place >= len(self):
            raise IndexError(place)
        rows = self.rows
        if self.order is not None:
            if self._shuffled is None or self._shuffled[0] != self.order():
                self._shuffled = self.order(), np.random.default_rng(self.order()).permutation(rows)
            rows = self._shuffled[1]
        end = (place + 1) * self.size
        rows = rows.take(np.arange(place * self.size, end if self.fills else min(end, len(rows))), mode="wrap")
        with self.examples.varied(self.order and self.order()):
            return self.feeds(rows)

    def feeds(self, rows: Array) -> dict[Any, Array]:
        return self.inputs(rows) | {item.name: of(rows) for item, of in self.labels.items()}
