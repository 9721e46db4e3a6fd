"""Finds the modality of some data, and lets it read them."""

from __future__ import annotations

from unfreeze._util.errors import DataError
from unfreeze.api.graph import Graph
from unfreeze.finetune.data import archives, images, tables, texts, words
from unfreeze.finetune.data.examples import Examples, Say, quiet
from unfreeze.finetune.data.modality import Labelled, LabelReader, Modality, Source
from unfreeze.finetune.description import Description

MODALITIES: list[Modality] = [images, archives, words, texts, tables]
"""The first that recognises the data reads it."""

RESTRICTED = {
    "texts": "--text is for tables",
    "tokenizer": "--tokenizer is for tables",
    "pooling": "--pooling is for a table of whole texts",
    "pixels": "--pixels is for a folder of images",
    "flip": "--flip is for a folder of images",
    "crop": "--crop is for a folder of images",
    "impute": "--impute is for a table or an .npz file of features",
}
"""The fields of a `Source` that suit only some data."""


def require_options(source: Source, allowed: tuple[str, ...]) -> None:
    for option, cause in RESTRICTED.items():
        if getattr(source, option) and option not in allowed:
            raise DataError(f"{cause}, and {str(source.path)!r} is not one")


def _modality(source: Source, stored: Description) -> Modality:
    return next(modality for modality in MODALITIES if modality.recognises(source, stored))


def read_examples(graph: Graph, source: Source, say: Say = quiet) -> Examples:
    stored = Description.of(graph) or Description()
    return _modality(source, stored).read(graph, source, stored, say)


def read_labelled(graph: Graph, source: Source, reader: LabelReader, say: Say) -> Labelled:
    stored = Description.of(graph) or Description()
    modality = _modality(source, stored)
    require_options(source, modality.OPTIONS)
    return modality.read_labelled(graph, source, stored, reader, say)
