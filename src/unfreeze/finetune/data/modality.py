"""Reads examples together with their labels, and notes how they were encoded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from unfreeze._util.errors import DataError, FeedError, OpError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.finetune import images
from unfreeze.finetune.archives import encode_arrays, read_arrays
from unfreeze.finetune.description import Description, Feature
from unfreeze.finetune.examples import Examples, Say, inputs_of
from unfreeze.finetune.features import choose_features, describe_features, encode_features, note_means
from unfreeze.finetune.labels import array_labels, column_labels
from unfreeze.finetune.reading import table_texts
from unfreeze.finetune.tables import Table, read_table
from unfreeze.finetune.texts import Texts, read_tokenizer


@dataclass(frozen=True)
class Source:
    """The data, and what the user said about it."""

    path: Path
    label: str | None = None
    task: str | None = None
    text: str | None = None
    tokenizer: Path | None = None
    ignore: Sequence[str] = ()
    pixels: str | None = None


@dataclass
class Labelled:
    examples: Examples
    labels: Array
    description: Description


def read_labelled(graph: Graph, source: Source, say: Say) -> Labelled:
    stored = Description.of(graph) or Description()
    is_table = not source.path.is_dir() and source.path.suffix.lower() != ".npz"
    if not is_table and (source.text or source.tokenizer):
        raise DataError(f"--text and --tokenizer are for tables, and {str(source.path)!r} is not one")
    if source.path.is_dir():
        return _folders(graph, source, stored, say)
    if source.pixels:
        raise DataError(f"--pixels is for a folder of images, and {str(source.path)!r} is not one")
    return (_table if is_table else _archive)(graph, source, stored, say)


def _folders(graph: Graph, source: Source, stored: Description, say: Say) -> Labelled:
    folders = sorted(path for path in source.path.iterdir() if path.is_dir() and images.is_visible(path))
    found = {path.name: images.image_files(path) for path in folders if path.name not in source.ignore}
    if len(classes := {name: files for name, files in found.items() if files}) < (1 if stored.labels else 2):
        raise DataError(f"expected a folder of images for each class in {str(source.path)!r}, found {len(classes)}")
    if {"train"} < {name.lower() for name in classes} <= {"train", "test", "val", "valid", "validation"}:
        raise DataError(f"the folders {listed(classes)} are not classes; give the one to train on as --data")
    files = [file for some in classes.values() for file in some]
    taken = set(files)
    others = (path for folder in (source.path, *folders) for path in sorted(folder.iterdir()) if path.is_file())
    if left := [path.name for path in others if images.is_visible(path) and path not in taken]:
        say(f"Left out {listed(left)}: not images, or not in the folder of a class.")
    if empty := sorted(found.keys() - classes.keys()):
        say(f"Left out the folders without images: {listed(empty)}.")
    format = stored.image if stored.image and not source.pixels else images.choose_format(graph, files, source.pixels)
    examples = images.Images(graph, files, format)
    for row in range(len(examples)):  # a damaged file should stop the run now, and not in the middle
        examples.image(row)
    labels = np.repeat(list(classes), list(map(len, classes.values())))
    if all(name.isdecimal() and name.isascii() and name == str(int(name)) for name in classes):
        labels = labels.astype(np.int64)
    return Labelled(examples, labels, Description(image=format))


def _archive(graph: Graph, source: Source, stored: Description, say: Say) -> Labelled:
    arrays, where, label = read_arrays(source.path), repr(str(source.path)), source.label or stored.label
    if label is None or label not in arrays:
        raise DataError(f"say with --label which array of {where} holds the labels; it has {listed(arrays)}")
    if unknown := [name for name in source.ignore if name not in arrays]:
        raise DataError(f"{where} has no array {listed(unknown)}; it has {listed(arrays)}")
    labels = array_labels(arrays.pop(label), f"{where}, {label!r}", source.task)
    arrays = {name: array for name, array in arrays.items() if name not in source.ignore}
    inputs = inputs_of(graph)
    stored.label = label
    if len(arrays) > len(inputs) and all(array.shape == labels.shape[:1] for array in arrays.values()):
        table = Table(where, {name: array.tolist() for name, array in arrays.items()}, range(len(labels)))
        stored.features = choose_features(table, inputs, (), say)
        return Labelled(_rows(table, stored.features, inputs, say), labels, stored)
    examples = encode_arrays(where, arrays, inputs, say)
    if len(examples) != len(labels):
        raise DataError(f"{where} has {len(examples)} examples, but {len(labels)} labels")
    return Labelled(examples, labels, stored)


def _table(graph: Graph, source: Source, stored: Description, say: Say) -> Labelled:
    label, text = source.label or stored.label, source.text or stored.text
    table = read_table(source.path, [name for name in (label, text) if name], say)
    if label is None:
        raise DataError(f"say with --label which column holds the labels; the columns are {listed(table.columns)}")
    label = table.require(label)
    ignored = [label, *map(table.require, source.ignore)]
    others = [column for column in table.columns if column not in ignored]
    labels, description = column_labels(table, label, source.task, say), Description(label=label)
    if text is None and source.tokenizer is not None:
        if len(others) != 1:
            raise DataError(f"say with --text which column holds the texts; there are {listed(others)}")
        text = others[0]
    if text is not None:
        if (text := table.require(text)) == label:
            raise DataError(f"the column {label!r} cannot be both the text and the label")
        if left := [column for column in others if column != text]:
            say(f"Left out {listed(left)}, as the model reads the text alone.")
        description.text, examples = text, _texts(graph, table, text, source.tokenizer, say)
        if isinstance(examples, Texts):
            description.tokenizer = read_tokenizer(source.tokenizer) if source.tokenizer else stored.tokenizer
            description.max_tokens = examples.limit
        return Labelled(examples, labels, description)
    inputs = inputs_of(graph)
    if stored.features and all(table.find(feature.column) in others for feature in stored.features):
        description.features = stored.features
    else:
        description.features = choose_features(table, inputs, ignored, say)
    return Labelled(_rows(table, description.features, inputs, say), labels, description)


def _rows(table: Table, features: Sequence[Feature], inputs: Sequence[Variable], say: Say) -> Examples:
    describe_features(features, say)
    note_means(features, examples := encode_features(table, features, inputs))
    return examples


def _texts(graph: Graph, table: Table, column: str, tokenizer: Path | None, say: Say) -> Examples:
    examples = table_texts(graph, table, column, tokenizer)
    if not isinstance(examples, Texts):
        return examples
    if (limit := _most_tokens(graph, examples)) < examples.limit:
        examples = table_texts(graph, table, column, tokenizer, limit)
        assert isinstance(examples, Texts)
    full = sum(len(tokens) == examples.limit for tokens in examples.tokens)
    inputs = listed(item.name for item in examples.roles.values())
    say(f"Texts: the column {column!r}, fed to {inputs}, and cut at {examples.limit} tokens, which {full} reach.")
    return examples


def _most_tokens(graph: Graph, texts: Texts) -> int:
    """Tries what the model takes, as a table of positions or of words may be shorter than the tokenizer thinks."""
    ids = texts.roles["ids"]
    rows, length = (size if isinstance(size, int) else None for size in ids.shape or (None, None))

    def runs(token: int, count: int) -> bool:
        shape = (rows or 1, length or count)
        parts = {"ids": token, "mask": 1, "types": 0, "positions": np.arange(shape[1])}
        try:
            graph.run({item: np.full(shape, parts[role]).astype(item.dtype) for role, item in texts.roles.items()})
        except (FeedError, OpError):
            return False
        return True

    if not (shortest := next((count for count in (min(map(len, texts.tokens)), 8, 2) if runs(0, count)), 0)):
        return texts.limit  # something else is wrong, which the first batch will tell
    if not runs(top := max(int(tokens.max()) for tokens in texts.tokens), shortest):
        raise DataError(f"the tokenizer gives the id {top}, which the model does not know; is it the model's own?")
    good, bad = shortest, texts.limit
    if runs(0, bad):
        return bad
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if runs(0, middle) else (good, middle)
    return good
