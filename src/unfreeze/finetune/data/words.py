"""Sentences as lists of words, with a tag for each: in a table, or in a CoNLL file."""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph
from unfreeze.core.dtypes import Array
from unfreeze.finetune.data.examples import Examples, Say, quiet
from unfreeze.finetune.data.headers import folded
from unfreeze.finetune.data.lists import as_list, items_of
from unfreeze.finetune.data.modality import Labelled, LabelReader, Source
from unfreeze.finetune.data.table import Table, of_records
from unfreeze.finetune.data.table_files import explaining_failure, text_lines
from unfreeze.finetune.data.tables import table_of
from unfreeze.finetune.data.texts import Encoded, Texts, text_examples, training_texts
from unfreeze.finetune.description import Description

OPTIONS = ("texts", "tokenizer")
UNLABELLED = -100
_CONLL = {".conll", ".conllu", ".iob", ".iob2", ".bio"}
_WORD = re.compile(r"\w+|[^\w\s]")


class Words(Texts):
    """A word's tag belongs to its first token. Words beyond the limit are left out."""

    def _encode(self, encoder: Any, texts: Iterable[Any]) -> Iterator[Encoded]:
        self.side = "right"  # so that a word's place does not depend on its batch
        whole, bare = (list(encoder.encode("a", add_special_tokens=adds).ids) for adds in (True, False))
        start = next(place for place in range(len(whole) + 1) if whole[place : place + len(bare)] == bare)
        opening, closing = whole[:start], whole[start + len(bare) :]
        for words in texts:
            ids, starts = list(opening), list[int]()
            for place, word in enumerate(words):
                # Byte-level tokenizers know a word by the space before it.
                pieces = list(encoder.encode(" " * (place > 0) + word, add_special_tokens=False).ids) or [self.pad]
                if len(ids) >= self.limit - len(closing):
                    break
                starts.append(len(ids))
                ids += pieces
            yield Encoded(ids[: self.limit - len(closing)] + closing, (), list(words), starts)

    def preview(self, row: int) -> str:
        return " ".join(self.encoded(row).text)

    def token_labels(self, rows: Array, tags: Sequence[Sequence[int]]) -> Array:
        """`tags` has the index of each word's tag, for each of `rows`."""
        labels = []
        for row, own in zip(rows, tags, strict=True):
            sentence = self.encoded(row)
            labels.append(np.full(len(sentence.ids), UNLABELLED, np.int64))
            labels[-1][list(sentence.starts)] = own[: len(sentence.starts)]
        return self.padded(labels, UNLABELLED)[0]


def split_words(text: str) -> list[str]:
    """Punctuation counts as a word, as it does in tagged data."""
    return _WORD.findall(text)


def is_conll(path: Path) -> bool:
    return not _CONLL.isdisjoint(map(str.lower, path.suffixes))


def _looks_like_conll(source: Source) -> bool:
    """Under another name, it is known by having no header that the options could name."""
    if is_conll(source.path) or not {".txt", ".tsv", ".train", ".dev", ""}.issuperset(source.path.suffixes[:1]):
        return is_conll(source.path)
    with explaining_failure(source.path):
        first = folded(next(filter(str.strip, text_lines(source.path, quiet)()), ""))
    is_named = any(not name.isdecimal() and folded(name) in first for name in source.texts)
    return not (is_named or first.startswith(("{", "[{")) or source.has_header is not None)


def _sentences(lines: Iterable[str], columns: Sequence[int | None], tagged: bool) -> Iterator[tuple[int, Any]]:
    """`columns` are those of the words and the tags, from 1. By default: the first and the last, or CoNLL-U's."""
    for is_filled, block in itertools.groupby(enumerate(lines, 1), lambda entry: bool(entry[1].strip())):
        rows = [(line, text.strip().split("\t") if "\t" in text.strip() else text.split()) for line, text in block]
        rows = [(line, cells) for line, cells in rows if is_filled and cells[0] != "-DOCSTART-"]
        # A comment opens a sentence, and "#" as a word has as many cells as the other words.
        while rows and rows[0][1][0].startswith("#") and (len(rows[0][1]) != len(rows[-1][1]) or "=" in rows[0][1]):
            del rows[0]
        if not rows:
            continue
        width = len(rows[0][1])
        is_universal = width == 10 and rows[0][1][0][0].isdecimal()
        word, tag = columns[0] or (2 if is_universal else 1), columns[1] or (4 if is_universal else max(width, 2))
        for line, cells in rows:
            if len(cells) != width or len(cells) < (max(word, tag) if tagged else word):
                raise DataError(f"row {line} has {len(cells)} cells; expected a word and its tag, alike on each line")
        kept = [cells for _, cells in rows if not is_universal or cells[0].isdecimal()]
        record = {"words": [cells[word - 1] for cells in kept]}
        yield rows[0][0], record | ({"tags": [cells[tag - 1] for cells in kept]} if tagged else {})


def _conll_table(source: Source, say: Say) -> Table:
    columns = [int(names[0]) if names and names[0].isdecimal() else None for names in (source.texts, source.labels)]

    def read_one(path: Path) -> Table:
        with explaining_failure(path):
            table = of_records(repr(str(path)), _sentences(text_lines(path, say)(), columns, source.is_labelled))
            if not len(table):
                raise DataError("it has no sentences")
        return table

    table = read_one(source.path)
    return table.followed_by(read_one(source.validation_data), table.columns) if source.validation_data else table


def recognises(source: Source, stored: Description) -> bool:
    return stored.task == "tokens" and not source.is_labelled


def read(graph: Graph, source: Source, stored: Description, say: Say) -> Examples:
    if is_conll(source.path):
        table, column = _conll_table(source, say), "words"
    else:
        table = table_of(source, names := source.texts[:1] or stored.text_columns, say)
        column = table.require(names[0])
    sentences = (items_of(cell) if as_list(cell) else split_words(str(cell)) for cell in table.cells(column))
    return text_examples(graph, sentences, source.tokenizer, table.names, kind=Words)


def read_labelled(graph: Graph, source: Source, stored: Description, reader: LabelReader, say: Say) -> Labelled:
    """Each label is a tuple of tags."""
    if len(source.texts) > 1 or len(source.labels) > 1:
        raise DataError("tagging takes one column of words and one of tags; give --text and --label once each")
    if _looks_like_conll(source):
        table, text, label = _conll_table(source, say), "words", "tags"
    else:
        named = [*(source.texts or stored.text_columns), *(source.labels or stored.label_columns)]
        table = table_of(source, named, say)
        if len(named) != 2:
            columns = listed(dict.fromkeys(name.partition("[")[0] for name in table.columns))
            raise DataError(f"name the column of words with --text, and that of tags with --label; there are {columns}")
        text, label = map(table.require, named)
    labels = np.empty(len(table), object)
    for place, cells in enumerate(zip(table.cells(text), table.cells(label), strict=True)):
        words, tags = map(items_of, cells)
        if len(words) != len(tags) or not tags or not all(tags) or None in (as_list(cells[1]) or ()):
            cause = f"expected a tag for each of the {len(words)} words, got {listed(tags) or 'none'}"
            raise table.error(place, label, cause)
        labels[place] = tuple(map(sys.intern, tags))
    description = Description(label=label, text=text)
    examples = training_texts(
        graph, source, lambda: map(items_of, table.cells(text)), table.names, description, say, Words
    )
    return Labelled(examples, labels, description, table.held_out)
