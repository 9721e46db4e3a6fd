"""The forms in which `fit` takes data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from unfreeze.api.feeds import Feeds
from unfreeze.core.errors import TrainingError


class ShuffledBatches:
    """Cuts arrays of examples into batches, in a new order for each pass. Scalars go into every batch."""

    def __init__(self, data: Feeds, batch_size: int, seed: int, epoch: int) -> None:
        self._arrays = {key: np.asanyarray(value) for key, value in data.items()}
        lengths = {getattr(key, "name", key): len(array) for key, array in self._arrays.items() if array.ndim}
        if len(set(lengths.values())) != 1:
            raise TrainingError(f"expected arrays with the same number of examples, got {lengths}")
        self._examples, self._batch_size = next(iter(lengths.values())), batch_size
        self._seed, self._epoch = seed, epoch

    def __len__(self) -> int:
        return -(-self._examples // self._batch_size)

    def __iter__(self) -> Iterator[Feeds]:
        # Each epoch has its own stream, so a resumed run sees what an unbroken one would.
        order = np.random.default_rng([self._seed, self._epoch]).permutation(self._examples)
        self._epoch += 1
        for start in range(0, self._examples, self._batch_size):
            rows = order[start : start + self._batch_size]
            yield {key: array[rows] if array.ndim else array for key, array in self._arrays.items()}


def as_batches(data: Any, epochs: int, batch_size: int | None, seed: int, first_epoch: int) -> Iterable[Feeds]:
    for name, count in (("epochs", epochs), ("batch_size", 1 if batch_size is None else batch_size)):
        if not isinstance(count, int | np.integer) or count < 1:
            raise TrainingError(f"expected {name} to be a positive integer, got {count!r}")
    if isinstance(data, Mapping):
        return ShuffledBatches(data, batch_size or 32, seed, first_epoch)
    if not isinstance(data, Iterable):
        raise TrainingError(f"expected a mapping of arrays or an iterable of feeds, got {type(data).__name__}")
    if batch_size is not None:
        raise TrainingError("expected no batch_size with data that is in batches already")
    if epochs > 1 and isinstance(data, Iterator):
        raise TrainingError(f"expected data that can be read {epochs} times, such as a list, got an iterator")
    return data
