"""Runs a model over any number of examples."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze.api.graph import Graph
from unfreeze.core.dtypes import Array
from unfreeze.finetune.examples import Examples, inputs_of


def fixed_batch_size(graph: Graph) -> int | None:
    return next((size for item in inputs_of(graph) for size in (item.shape or ())[:1] if isinstance(size, int)), None)


def run_examples(
    graph: Graph,
    examples: Examples,
    run: Callable[[dict[str, Array]], Mapping[str, Any]],
    batch_size: int,
    watch: Callable[[range], Iterable[int]] = iter,
) -> dict[str, Any]:
    """The results of `run`, with a row for each example. Rows of several lengths get zeros at the end.

    If the model's batch size is fixed, a short batch is filled up with its last example.
    """
    fixed = fixed_batch_size(graph)
    size = fixed or batch_size
    starts, parts = range(0, len(examples), size), dict[str, list[Array]]()
    for start in watch(starts):
        rows = np.arange(start, min(start + size, len(examples)))
        fed = np.pad(rows, (0, size - len(rows)), "edge") if fixed else rows
        results = run(examples.feeds(fed))
        if len(fed) == len(examples) == len(rows):
            return dict(results)
        for name, value in results.items():
            if not isinstance(value, np.ndarray) or value.shape[:1] != fed.shape:
                raise DataError(f"{name!r} has no row for each example, so batches cannot be joined; use one batch")
            parts.setdefault(name, []).append(value[: len(rows)])
    return {name: _joined(arrays) for name, arrays in parts.items()}


def _joined(arrays: Sequence[Array]) -> Array:
    largest = np.max([array.shape for array in arrays], axis=0)[1:]
    gaps = ([(0, 0), *((0, gap) for gap in largest - array.shape[1:])] for array in arrays)
    return np.concatenate([np.pad(array, gap) for array, gap in zip(arrays, gaps, strict=True)])
