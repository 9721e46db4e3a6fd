"""What `run`, `grad` and `explain` feed a model: arrays, or examples such as texts, images and the rows of a table."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from unfreeze._util.errors import DataError, FeedError
from unfreeze.analysis.samples import sample_feeds
from unfreeze.api.graph import Graph, Keys, data_of, find_all
from unfreeze.cli import arrays
from unfreeze.cli.options import Sizes
from unfreeze.cli.output import note
from unfreeze.core.feeds import checked_feeds, needed_feeds
from unfreeze.finetune.data import reading
from unfreeze.finetune.data.examples import Examples, inputs_of
from unfreeze.finetune.data.modality import Source
from unfreeze.finetune.data.texts import takes_strings
from unfreeze.finetune.description import Description
from unfreeze.finetune.tasks.task import Task, task_named
from unfreeze.formats.hub import beside, local_path


@dataclass
class Inputs:
    """The values of `options.data_options`."""

    inputs: tuple[str, ...]
    texts: tuple[str, ...]
    tokenizer: str | None
    ignore: tuple[str, ...]
    pixels: str | None
    random: bool
    sizes: Sizes
    seed: int
    has_header: bool | None = None

    def examples(self, graph: Graph, model: str) -> Examples | None:
        """None if the inputs are arrays."""
        files = [item for item in self.inputs if arrays.named_part(graph, item) is None]
        files = [item for item in files if not item.lower().endswith(arrays.ARRAY_FILES)]
        if len(self.inputs) == 1 and self.inputs[0].lower().endswith(".npz") and Description.of(graph):
            files = [item for item in self.inputs if arrays.named_part(graph, item) is None]
        if not files and not self.texts:
            return None
        if len(files) != len(self.inputs) or self.random or self.sizes:
            raise click.UsageError("expected either texts, a table or images, or else arrays and generated inputs")
        if missing := [item for item in files if not arrays.exists(item) and not item.startswith("hf://")]:
            raise DataError(f"there is no file {missing[0]!r}; give values as NAME=VALUES, and a text with --text")
        stored = Description.of(graph)
        tokenizer = tokenizer_file(graph, model, self.tokenizer, bool(self.texts))
        if not files:
            return (task_named(stored.task) if stored else Task).typed(graph, self.texts, tokenizer)
        if len(self.texts) > max(len(stored.text_columns) if stored else 2, 1):
            raise click.UsageError("with a table, --text names the column that holds the texts, or the two of a pair")
        source = Source(
            list(map(local_path, files)),
            texts=self.texts,
            tokenizer=tokenizer,
            ignore=self.ignore,
            pixels=self.pixels,
            has_header=self.has_header,
        )
        return reading.read_examples(graph, source, note)

    def feeds(self, graph: Graph, outputs: Keys) -> dict[str, Any]:
        given = arrays.read_feeds(graph, self.inputs)
        if self.random or self.sizes:
            feeds = sample_feeds(graph, self.sizes, given=given, outputs=outputs, seed=self.seed)
            arrays.note_generated(feeds, given)
            return feeds
        fed = checked_feeds(data_of(graph), given)
        try:
            needed_feeds(fed, find_all(graph, outputs))
        except FeedError as error:
            raise FeedError(f"{error}\nGive NAME=FILE.npy or NAME=VALUES, or generate them with --random.") from None
        return given


def tokenizer_file(graph: Graph, model: str, given: str | None, has_texts: bool) -> Path | None:
    """For a model that holds none, by default the one that was published with it."""
    stored = Description.of(graph)
    if given is None and has_texts and not (stored and stored.tokenizer) and not takes_strings(inputs_of(graph)):
        given = beside(model, "tokenizer.json", levels=Path(model).parent.name == "onnx")
        if given is not None:
            note(f"Tokenizer: {given}")
    return None if given is None else local_path(given)


def class_index(graph: Graph, target: str) -> int:
    """A label's name comes first, as labels may be numbers."""
    labels = (Description.of(graph) or Description()).labels
    if target in labels:
        return labels.index(target)
    if not target.isascii() or not target.isdecimal() or (labels and int(target) >= len(labels)):
        choices = f"one of the labels {labels}" if labels else "the index of a class"
        raise click.BadParameter(f"expected {choices}, got {target!r}", param_hint="--target")
    return int(target)
