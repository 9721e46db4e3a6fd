"""From files or texts to examples for a model: as its description says, or else as its inputs suggest."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze.api.graph import Graph
from unfreeze.core import dtypes
from unfreeze.finetune import images
from unfreeze.finetune.archives import encode_arrays, read_arrays
from unfreeze.finetune.description import Description
from unfreeze.finetune.examples import Arrays, Examples, Say, inputs_of, quiet
from unfreeze.finetune.features import choose_features, describe_features, encode_features
from unfreeze.finetune.tables import Table, read_table
from unfreeze.finetune.texts import Texts, is_mask, read_tokenizer, takes_strings


def read_examples(
    graph: Graph,
    paths: Sequence[Path],
    *,
    text: str | None = None,
    tokenizer: Path | None = None,
    ignore: Collection[str] = (),
    pixels: str | None = None,
    say: Say = quiet,
) -> Examples:
    """`paths` are one table, one .npz file, or any images and folders of them. `pixels` is a key of `images.PIXELS`."""
    stored = Description.of(graph) or Description()
    if all(path.is_dir() or path.suffix.lower() in images.SUFFIXES for path in paths):
        if not (files := [file for path in paths for file in (images.image_files(path) if path.is_dir() else [path])]):
            raise DataError(f"there are no images in {', '.join(repr(str(path)) for path in paths)}")
        format = stored.image if stored.image and not pixels else images.choose_format(graph, files, pixels)
        return images.Images(graph, files, format)
    if len(paths) != 1:
        raise DataError("expected one table, one .npz file, or images, but got several files that are not all images")
    if paths[0].suffix.lower() == ".npz":
        arrays = {name: array for name, array in read_arrays(paths[0]).items() if name not in (stored.label, *ignore)}
        return encode_arrays(repr(str(paths[0])), arrays, inputs_of(graph), say)
    text = text or stored.text
    wanted = [text] if text else [item.column for item in stored.features] or [item.name for item in graph.inputs]
    table = read_table(paths[0], [*wanted, *ignore], say)
    if text is None and tokenizer is not None:
        if len(table.columns) != 1:
            raise DataError(f"{table.source} has several columns; say with --text which holds the texts")
        text = next(iter(table.columns))
    if text is not None:
        return table_texts(graph, table, text, tokenizer)
    features = stored.features
    if not features:
        features = choose_features(table, inputs_of(graph), list(map(table.require, ignore)), say)
        for feature in features:
            if feature.categories:  # codes that were made up now would mean nothing to the model
                cell = table.cells(feature.column)[0]
                raise table.error(0, feature.column, f"expected a number, got {cell!r}")
        describe_features(features, say)
    return encode_features(table, features, inputs_of(graph))


def table_texts(graph: Graph, table: Table, column: str, tokenizer: Path | None, limit: int | None = None) -> Examples:
    texts = list(map(str, table.cells(table.require(column))))
    return text_examples(graph, texts, tokenizer, [f"row {line}" for line in table.lines], limit)


def text_examples(
    graph: Graph,
    texts: Sequence[str],
    tokenizer: Path | None = None,
    names: Sequence[str] | None = None,
    limit: int | None = None,
) -> Examples:
    """Without a `tokenizer`, that in the model is used. `limit` is the most tokens of one text."""
    inputs, names = inputs_of(graph), names or [f"text {place + 1}" for place in range(len(texts))]
    if takes_strings(inputs):
        shape = (-1,) + (1,) * (len(inputs[0].shape or (None,)) - 1)
        return Arrays({inputs[0].name: np.array(texts, dtypes.STRING).reshape(shape)}, names)
    inputs += [item for item in graph.inputs if item not in inputs and is_mask(item)]  # a new head may need it
    stored = Description.of(graph) or Description()
    if (content := stored.tokenizer if tokenizer is None else read_tokenizer(tokenizer)) is None:
        raise DataError("the model holds no tokenizer; give its tokenizer.json with --tokenizer")
    return Texts(texts, names, inputs, content, limit or stored.max_tokens)
