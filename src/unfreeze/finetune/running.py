"""Runs a model over any number of examples, and ranks its scores."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze.api.graph import Graph, data_of
from unfreeze.core.dtypes import Array
from unfreeze.finetune.data.examples import Examples, fixed_batch_size
from unfreeze.finetune.explaining import Explainer, Explanation
from unfreeze.formats import tflite

Prediction: TypeAlias = dict[str, Any]
"""The "example", and the other columns of its row. Under "top" may be several sets of those."""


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


def explain_example(explainer: Explainer, examples: Examples, row: int) -> Explanation:
    entry = examples.explain(explainer, row, examples.feeds([row] * (fixed_batch_size(explainer.graph) or 1)))
    entry.name = examples.names[row]
    return entry


def score_rows(scores: Any, names: Sequence[str] | None, is_batch: bool = True) -> tuple[Array, Sequence[str]]:
    """A row and a name for each example. Unless `is_batch`, a vector belongs to a single one."""
    if not isinstance(scores, np.ndarray) or scores.dtype == object or sum(n > 1 for n in scores.shape[1:]) > 1:
        raise DataError("expected a row of scores for each example as the first output; name another with --output")
    if not scores.size:
        return np.zeros((0, 0)), []
    names = names or [f"index {row}" for row in range(len(scores) if scores.ndim > 1 or is_batch else 1)]
    return scores.reshape(len(names), -1), names


def file_labels(graph: Graph) -> list[str]:
    """The lines of a TensorFlow Lite model's label file."""
    is_lite = data_of(graph).origin.format == tflite.FORMAT.name
    return graph.metadata.get(tflite.LABEL_FILE_KEY, "").splitlines() if is_lite else []


def ranked(
    rows: Array, names: Sequence[str], top: int | None, labels: Sequence[str] | None = None, classes: Sequence[Any] = ()
) -> list[Prediction]:
    """The best classes of each example. With `labels`, the rows are their probabilities; `classes` only names them."""
    label, figure = ("class", "score") if labels is None else ("label", "probability")
    classes = labels or (classes if len(classes) == rows.shape[1] else range(rows.shape[1]))
    found = []
    for name, values in zip(names, rows.astype(float), strict=True):
        if np.isnan(values).any():
            raise DataError(f"the model's scores for {name} are not numbers, so it has no best class")
        best = [{label: classes[k], figure: values[k]} for k in np.argsort(-values, kind="stable")[: top or 1]]
        found.append({"example": name} | best[0] | ({"top": best} if top else {}))
    return found
