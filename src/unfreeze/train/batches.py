"""The forms in which `fit` and `evaluate` take data, and how each becomes batches of feeds."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeAlias

import numpy as np

from unfreeze._util.arguments import as_array, require_count
from unfreeze._util.errors import TrainingError
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable, producer
from unfreeze.core.walk import leaves, nodes_between

Batch: TypeAlias = dict[Variable, Array]
Columns: TypeAlias = Mapping[Any, Any] | Sequence[Any]
"""From a column to the input that it feeds, or the input for each item of a tuple. None drops it."""

_DEFAULT_BATCH_SIZE = 32
_SHUFFLED_AT_ONCE = 1024
"""Examples of a stream."""


def examples_in(batch: Batch) -> int:
    return next((len(array) for array in batch.values() if array.ndim), 1)


class _Binder:
    """Picks from a dict or tuple what the `outputs` need."""

    def __init__(self, graph: GraphData, outputs: Sequence[Variable], columns: Columns | None) -> None:
        self._graph, self._outputs = graph, outputs
        needed = set(leaves(nodes_between((), outputs), outputs))
        self._inputs = [item for item in graph.of_kind("placeholder") if item in needed]
        self._per_example = [item for item in self._inputs if item.shape != ()]
        if isinstance(columns, str):
            raise TrainingError(f"expected columns as a mapping or a list of names, got {columns!r}")
        pairs = columns.items() if isinstance(columns, Mapping) else enumerate(columns or ())
        self._chosen = {column: None if key is None else graph.find(key) for column, key in pairs}
        self._plans: dict[tuple[Any, ...], dict[Any, Variable]] = {}

    def __call__(self, item: Any) -> dict[Variable, Any]:
        named: dict[Any, Any] = {}
        unnamed = itertools.count()
        for part in item if isinstance(item, tuple | list) else [item]:
            named.update(part if isinstance(part, Mapping) else {next(unnamed): part})
        if (keys := tuple(named)) not in self._plans:
            self._plans[keys] = self._plan(keys)
        return {variable: named[key] for key, variable in self._plans[keys].items()}

    def _plan(self, keys: Sequence[Any]) -> dict[Any, Variable]:
        plan = {key: chosen for key in keys if (chosen := self._chosen.get(key)) is not None}
        free = [key for key in keys if key not in self._chosen]
        plan |= {key: key for key in free if isinstance(key, Variable)}
        found = {key: self._graph.named(key) for key in free if isinstance(key, str)}
        plan |= {key: item for key, item in found.items() if item in self._inputs and item not in plan.values()}
        labels = self._graph.named("labels")
        if "label" in free and "label" not in plan and labels is not None and labels in self._missing(plan):
            plan["label"] = labels  # as Hugging Face's datasets and models spell them
        if self._missing(plan):  # only then may a column stand for something that the graph would compute
            plan |= {key: item for key, item in found.items() if item is not None and producer(item) is not None}
        missing, places = self._missing(plan), [key for key in free if isinstance(key, int)]
        if len(places) != len(missing):
            got = [getattr(key, "name", key) for key in keys]
            raise TrainingError(
                f"expected data for {[item.name for item in self._per_example]}, got the columns {got}; "
                "say which feeds which with columns="
            )
        return plan | dict(zip(places, missing, strict=True))

    def _missing(self, plan: Mapping[Any, Variable]) -> list[Variable]:
        fed = set(plan.values())
        needed = set(leaves(nodes_between(fed, self._outputs), self._outputs))
        return [item for item in self._per_example if item in needed and item not in fed]


class Batches:
    """Any epoch can be read from any batch on. Its order follows from `seed` and its number alone."""

    def __init__(
        self,
        graph: GraphData,
        outputs: Sequence[Variable],
        data: Any,
        *,
        batch_size: int | None,
        columns: Columns | None,
        shuffle: bool,
        seed: int = 0,
        passes: int = 1,
        lenient: bool = False,
    ) -> None:
        """If `lenient`, the batch size was meant for other data, and batches stay as they come."""
        if batch_size is not None:
            require_count("batch_size", batch_size)
        self._bind, self._data, self._shuffle, self._seed = _Binder(graph, outputs, columns), data, shuffle, seed
        self._size = int(batch_size or _DEFAULT_BATCH_SIZE)
        self._transposed = getattr(getattr(data, "collate_fn", None), "__name__", "") == "default_collate"
        self._indexed = hasattr(data, "__getitem__") and isinstance(data, Sized) and not hasattr(data, "set_epoch")
        self._table: Batch | None = None
        self._asked_for_size, self._lenient = batch_size is not None, lenient
        self._single: bool | None = None
        """Whether an item is one example. That of a stream is known once it has been read from."""
        if isinstance(data, Mapping) or (isinstance(data, tuple) and all(hasattr(item, "shape") for item in data)):
            self._table = self._arrays(self._bind(data))
            lengths = {variable.name: len(array) for variable, array in self._table.items() if array.ndim}
            if len(set(lengths.values())) != 1:
                raise TrainingError(f"expected arrays with the same number of examples, got {lengths}")
        elif isinstance(data, str | bytes) or not (self._indexed or isinstance(data, Iterable)):
            raise TrainingError(f"expected a mapping of arrays or an iterable of batches, got {type(data).__name__}")
        elif passes > 1 and isinstance(data, Iterator):
            raise TrainingError(f"expected data that can be read {passes} times, such as a list, got an iterator")
        elif self._indexed and len(data):
            self._single = self._is_example(data[0])
        elif hasattr(data, "collate_fn") and data.batch_sampler is not None and batch_size is None:
            self._single = False

    @property
    def count(self) -> int | None:
        """The batches in an epoch, if that is known."""
        try:
            items = len(self._data) if self._table is None else examples_in(self._table)
        except TypeError:
            return None
        if self._table is not None or self._single:
            return -(-items // self._size)
        return None if self._single is None else items

    def epoch(self, number: int, start: int = 0) -> Iterator[Batch]:
        random = np.random.default_rng([self._seed, number])
        if self._table is not None:
            for rows in self._rows(examples_in(self._table), random, start):
                yield {variable: array[rows] if array.ndim else array for variable, array in self._table.items()}
        elif self._indexed and self._single:
            at_once = getattr(self._data, "__getitems__", None)
            for rows in self._rows(len(self._data), random, start):
                yield self._stacked(at_once(rows.tolist()) if at_once else [self._data[row] for row in rows.tolist()])
        else:
            yield from self._streamed(number, random, start)

    def _rows(self, examples: int, random: np.random.Generator, start: int) -> Iterator[Array]:
        order = random.permutation(examples) if self._shuffle else np.arange(examples)
        return (order[first : first + self._size] for first in range(start * self._size, examples, self._size))

    def _streamed(self, number: int, random: np.random.Generator, start: int) -> Iterator[Batch]:
        data = self._data
        for part in (data, getattr(data, "sampler", None), getattr(data, "dataset", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(number)
        items = (data[place] for place in range(len(data))) if self._indexed else iter(data)
        if not (head := list(itertools.islice(items, 1))):
            return
        self._single = self._is_example(head[0])
        items = itertools.chain([head.pop()], items)
        if not self._single:
            yield from (self._arrays(self._bind(item)) for item in itertools.islice(items, start, None))
            return
        items = itertools.islice(_mixed(items, random) if self._shuffle else items, start * self._size, None)
        while examples := list(itertools.islice(items, self._size)):
            yield self._stacked(examples)

    def _is_example(self, item: Any) -> bool:
        """Told by the ranks that the graph declares, or else by whether a batch size was asked for."""
        arrays = self._arrays(self._bind(item))
        lacking = {len(variable.shape) - array.ndim for variable, array in arrays.items() if variable.shape}
        if lacking == {0} and self._asked_for_size and not self._lenient:
            raise TrainingError("expected no batch_size with data that is in batches already")
        return lacking == {1} or (0 not in lacking and self._asked_for_size)

    def _arrays(self, values: Mapping[Variable, Any]) -> Batch:
        arrays = {}
        for variable, value in values.items():
            try:
                arrays[variable] = as_array(value, self._transposed)
            except ValueError as error:
                raise TrainingError(f"expected examples of one shape for {variable.name!r}; pad them") from error
        return arrays

    def _stacked(self, examples: Sequence[Any]) -> Batch:
        rows = [self._arrays(self._bind(example)) for example in examples]
        batch = {}
        for variable in rows[0]:
            if len(shapes := {row[variable].shape for row in rows}) > 1:
                raise TrainingError(
                    f"expected examples of one shape for {variable.name!r}, got {sorted(shapes)}; pad them"
                )
            batch[variable] = rows[0][variable] if variable.shape == () else np.stack([row[variable] for row in rows])
        return batch


def _mixed(items: Iterator[Any], random: np.random.Generator) -> Iterator[Any]:
    """Each new item takes the place of a random one that waits."""
    waiting = list(itertools.islice(items, _SHUFFLED_AT_ONCE))
    for item in items:
        place = random.integers(len(waiting))
        yield waiting[place]
        waiting[place] = item
    yield from (waiting[place] for place in random.permutation(len(waiting)))
