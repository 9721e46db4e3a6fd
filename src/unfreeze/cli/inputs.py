"""What `run`, `grad` and `explain` feed a model: arrays, or examples such as texts, images and the rows of a table."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from unfreeze._util.errors import DataError, FeedError, ModelFileError
from unfreeze.analysis.samples import sample_feeds
from unfreeze.api.graph import Graph, Keys, data_of, find_all
from unfreeze.cli import arrays
from unfreeze.cli.options import Sizes
from unfreeze.cli.output import note
from unfreeze.cli.sources import hub_parts, local_path
from unfreeze.core.feeds import checked_feeds, needed_feeds
from unfreeze.finetune.data import reading
from unfreeze.finetune.data.examples import Examples, inputs_of
from unfreeze.finetune.data.modality import Source
from unfreeze.finetune.data.texts import takes_strings, text_examples
from unfreeze.finetune.description import Description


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
        if not files:
            return text_examples(graph, self.texts, self.tokenizer_file(graph, model))
        if len(self.texts) > 1:
            raise click.UsageError("with a table, --text names the one column that holds the texts")
        paths, text = list(map(local_path, files)), next(iter(self.texts), None)
        tokenizer = self.tokenizer_file(graph, model)
        source = Source(paths, text=text, tokenizer=tokenizer, ignore=self.ignore, pixels=self.pixels)
        return reading.read_examples(graph, source, note)

    def tokenizer_file(self, graph: Graph, model: str) -> Path | None:
        """For a model that holds none, by default the one that was published with it."""
        stored = Description.of(graph)
        if self.tokenizer is None and self.texts and not (stored and stored.tokenizer):
            self.tokenizer = None if takes_strings(inputs_of(graph)) else _tokenizer_beside(model)
        return None if self.tokenizer is None else local_path(self.tokenizer)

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


def _tokenizer_beside(model: str) -> str | None:
    if model.startswith("hf://"):
        places = [hub_parts(model)[0]]
    else:
        folder = Path(model).parent
        places = [str(folder), *([str(folder.parent)] if folder.name == "onnx" else [])]
    for source in (f"{place}/tokenizer.json" for place in places):
        with suppress(ModelFileError):
            if local_path(source).is_file():
                note(f"Tokenizer: {source}")
                return source
    return None


def class_index(graph: Graph, target: str) -> int:
    """A label's name comes first, as labels may be numbers."""
    labels = (Description.of(graph) or Description()).labels
    if target in labels:
        return labels.index(target)
    if not target.isascii() or not target.isdecimal() or (labels and int(target) >= len(labels)):
        choices = f"one of the labels {labels}" if labels else "the index of a class"
        raise click.BadParameter(f"expected {choices}, got {target!r}", param_hint="--target")
    return int(target)
