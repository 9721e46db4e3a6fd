"""Finds the modality of some data, and lets it read them."""

from __future__ import annotations

from unfreeze._util.errors import DataError
from unfreeze.api.graph import Graph
from unfreeze.finetune.data import archives, images, tables, texts
from unfreeze.finetune.data.examples import Examples, Say, quiet
from unfreeze.finetune.data.modality import Labelled, LabelReader, Modality, Source
from unfreeze.finetune.description import Description

MODALITIES: list[Modality] = [images, archives, texts, tables]
"""The first that recognises the data reads it."""

_MISPLACED = dict.fromkeys(("text", "tokenizer"), "--text and --tokenizer are for tables")
_MISPLACED["pixels"] = "--pixels is for a folder of images"


def _modality(source: Source, stored: Description) -> Modality:
    return next(modality for modality in MODALITIES if modality.recognises(source, stored))


def read_examples(graph: Graph, source: Source, say: Say = quiet) -> Examples:
    stored = Description.of(graph) or Description()
    return _modality(source, stored).read(graph, source, stored, say)


def read_labelled(graph: Graph, source: Source, reader: LabelReader, say: Say) -> Labelled:
    stored = Description.of(graph) or Description()
    modality = _modality(source, stored)
    for option, cause in _MISPLACED.items():
        if getattr(source, option) and option not in modality.OPTIONS:
            raise DataError(f"{cause}, and {str(source.path)!r} is not one")
    return modality.read_labelled(graph, source, stored, reader, say)
