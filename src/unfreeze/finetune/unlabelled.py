"""Batches of examples without labels, for a teacher to be imitated on and a model to be calibrated on."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph
from unfreeze.core.dtypes import Array
from unfreeze.finetune import batching
from unfreeze.finetune.data import reading, texts
from unfreeze.finetune.data.examples import Examples, Say, fixed_batch_size, inputs_of, quiet
from unfreeze.finetune.data.modality import Source
from unfreeze.finetune.data.table_files import explaining_failure, text_lines
from unfreeze.finetune.description import Description

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 512


class Batches(Sequence[dict[str, Array]]):
    def __init__(self, examples: Examples, rows: Array, size: int, is_fixed: bool) -> None:
        if isinstance(examples, texts.Texts):  # alike in length, so that little is padding
            rows = rows[np.argsort(np.asarray(examples.lengths)[rows], kind="stable")]
        self._examples, self.rows = examples, rows
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        parts = [np.resize(part, size) if is_fixed else part for part in parts]
        self._parts = [parts[place] for place in np.random.default_rng(0).permutation(len(parts))]

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, place: Any) -> Any:
        if isinstance(place, slice):
            return [self._examples.feeds(rows) for rows in self._parts[place]]
        return self._examples.feeds(self._parts[place])


class Unlabelled(NamedTuple):
    training: Batches
    held_out: Batches
    size: int


def has_lines(graph: Graph, path: Path) -> bool:
    """Whether it is a .txt file, for a model that reads text."""
    inputs = inputs_of(graph)
    takes_ids = any(item.dtype.kind == "i" and item.dtype.itemsize >= 4 for item in inputs)
    return path.name.lower().removesuffix(".gz").endswith(".txt") and (takes_ids or texts.takes_strings(inputs))


def _read(graph: Graph, source: Source, say: Say) -> Examples:
    if source.texts or not has_lines(graph, source.path):
        examples = reading.read_examples(graph, source, say)
        examples.calibrate(None, 0, say)
        return examples
    with explaining_failure(source.path):
        numbered = enumerate(text_lines(source.path, say)(), 1)
        lines = {f"line {number}": line.strip() for number, line in numbered if line.strip()}
    if not lines:
        raise DataError(f"{str(source.path)!r} has no text; expected an example on each line")
    return texts.training_texts(graph, source, lines.values, list(lines), Description(text="each line"), say)


def read(graph: Graph, source: Source, size: int | None, share: float | None, seed: int, say: Say) -> Unlabelled:
    """`share` of them are held out, unless the source has its own for that."""
    if source.labels:
        say(f"Left out {listed(source.labels)}, as no labels are needed.")
    if source.validation_data is not None and share is not None:
        raise DataError("the data has its own examples for validation, so leave out --validation")
    own = dataclasses.replace(source, is_labelled=False, ignore=(*source.ignore, *source.labels), validation_data=None)
    examples = others = _read(graph, own, say)
    if source.validation_data is None:
        usual = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / len(examples)) if len(examples) >= 10 else 0
        rows, held = batching.split(np.zeros(len(examples), int), usual if share is None else share, seed, 1)
    else:
        others = _read(graph, dataclasses.replace(own, paths=[source.validation_data]), quiet)
        rows, held = np.arange(len(examples)), np.arange(len(others))
    fixed = fixed_batch_size(graph)
    size = fixed or size or (32 if len(rows) >= 1000 else 16)
    say(f"Examples: {len(rows)} to learn from, and {len(held)} held out.")
    training = Batches(examples, np.random.default_rng(seed).permutation(rows), size, bool(fixed))
    return Unlabelled(training, Batches(others, held, size, bool(fixed)), size)
