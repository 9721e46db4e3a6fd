"""Turns texts into the token ids, mask and positions that a model takes."""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from unfreeze import ops, sequences
from unfreeze._util.errors import DataError, FeedError, MissingExtraError, OpError
from unfreeze._util.text import listed
from unfreeze._util.tokenizing import encoder_for
from unfreeze.api.graph import Graph
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.finetune.data.examples import Arrays, Examples, Say, inputs_of
from unfreeze.finetune.data.modality import Labelled, LabelReader, Source
from unfreeze.finetune.data.spool import Spool
from unfreeze.finetune.data.table import Table
from unfreeze.finetune.data.tables import distinct_columns, labelled_table, table_of, take_in_order
from unfreeze.finetune.description import Description
from unfreeze.finetune.explaining import Explainer, Explanation

OPTIONS = ("texts", "tokenizer", "pooling")
_MOST_TOKENS = 512
_ROLES = {"mask": "mask|attention", "types": "type|segment", "positions": "position"}
_PADS = ("[PAD]", "<pad>", "<PAD>", "<|pad|>")


def read_tokenizer(path: Path) -> str:
    """The content of a tokenizer.json, or of the one in a folder."""
    path = path / "tokenizer.json" if path.is_dir() else path
    try:
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or "model" not in content:
            raise ValueError
    except OSError as error:
        raise DataError(f"cannot read {str(path)!r}: {error.strerror}") from None
    except ValueError:
        raise DataError(f"cannot read {str(path)!r}: expected a tokenizer.json of the tokenizers library") from None
    return json.dumps(content, separators=(",", ":"))


def text_roles(inputs: Sequence[Variable]) -> dict[str, Variable]:
    """The inputs under "ids", and as far as the model has them, "mask", "types" and "positions"."""
    roles: dict[str, Variable] = {}
    for item in inputs:
        role = next((role for role, pattern in _ROLES.items() if re.search(pattern, item.name, re.IGNORECASE)), "ids")
        if roles.setdefault(role, item) is not item or (item.shape is not None and len(item.shape) != 2):
            break
    if len(roles) != len(inputs) or "ids" not in roles or len(roles["ids"].shape or "  ") != 2:
        raise DataError(
            "for texts, expected inputs of shape (batch, length): token ids, and perhaps a mask, token types and "
            f"positions, named so; the model has {listed(inputs)}"
        )
    return roles


def is_mask(item: Variable) -> bool:
    return bool(re.search(_ROLES["mask"], item.name, re.IGNORECASE))


def takes_strings(inputs: Sequence[Variable]) -> bool:
    return len(inputs) == 1 and inputs[0].dtype == dtypes.STRING


@contextmanager
def _blaming_tokenizer() -> Iterator[None]:
    try:
        yield
    except (MissingExtraError, DataError):
        raise
    except Exception as error:  # the library raises plain exceptions
        raise DataError(f"the tokenizer failed: {error}") from None


class Encoded(NamedTuple):
    ids: Sequence[int]
    types: Sequence[int]
    text: Any
    """What was encoded: a text, a pair of them, or a list of words."""
    starts: Sequence[int] = ()
    """For words, the place of each one's first token."""


class Texts(Examples):
    """Each is a text or a pair of them. A batch is padded to its longest, unless the model has a fixed length."""

    are_tokens = True
    pooling = "mean"

    def __init__(
        self, texts: Iterable[Any], names: Sequence[str], inputs: Sequence[Variable], tokenizer: str, limit: int | None
    ) -> None:
        self.names, self.roles, self.tokenizer = names, text_roles(inputs), tokenizer
        length = (self.roles["ids"].shape or (None, None))[1]
        self._length = length if isinstance(length, int) else None
        self._encoded, self.lengths, self.largest_id = Spool(), array("i"), 0
        with _blaming_tokenizer():
            settings = json.loads(tokenizer)
            padding, cutting = settings.get("padding") or {}, settings.get("truncation") or {}
            self.limit: int = self._length or limit or cutting.get("max_length") or _MOST_TOKENS
            cutting = {"direction": "Right", "strategy": "LongestFirst"} | cutting
            settings |= {"padding": None, "truncation": cutting | {"max_length": self.limit, "stride": 0}}
            known = (item["id"] for item in settings.get("added_tokens") or () if item["content"] in _PADS)
            self.pad: int = padding.get("pad_id", next(known, 0))
            self.side: sequences.Side = "left" if padding.get("direction") == "Left" else "right"
            for encoded in self._encode(encoder_for(settings), texts):
                if not encoded.ids:
                    raise DataError(f"{names[len(self.lengths)]}: the text has no tokens")
                self._encoded.add(encoded)
                self.lengths.append(len(encoded.ids))
                self.largest_id = max(self.largest_id, *encoded.ids)

    def _encode(self, encoder: Any, texts: Iterable[Any]) -> Iterator[Encoded]:
        for text in texts:
            # Releases of the library differ in how `encode` takes a pair.
            found = encoder.encode(text) if isinstance(text, str) else encoder.encode_batch([text])[0]
            yield Encoded(list(found.ids), () if isinstance(text, str) else list(found.type_ids), text)

    def encoded(self, row: int) -> Encoded:
        found: Encoded = self._encoded[int(row)]
        return found

    def padded(self, rows: Sequence[Any], value: Any) -> tuple[Array, Array]:
        """Anything that has an entry for each token, in the form of a batch; and its mask."""
        return sequences.pad(rows, value, length=self._length, side=self.side)

    def feeds(self, rows: Sequence[int] | Array) -> dict[str, Array]:
        texts = [self.encoded(row) for row in rows]
        ids, mask = self.padded([text.ids for text in texts], self.pad)
        types, _ = self.padded([text.types or [0] * len(text.ids) for text in texts], 0)
        parts = {"ids": ids, "mask": mask, "types": types, "positions": np.maximum(mask.cumsum(axis=1) - 1, 0)}
        return {item.name: parts[role].astype(item.dtype) for role, item in self.roles.items()}

    def preview(self, row: int) -> str:
        text = self.encoded(row).text
        return text if isinstance(text, str) else " | ".join(text)

    def pooled(self, graph: Graph, x: Variable, shape: tuple[int, ...]) -> tuple[Variable, int, str]:
        if len(shape) != 2:
            return super().pooled(graph, x, shape)
        real = self.roles["mask"] if "mask" in self.roles else ops.not_equal(self.roles["ids"], self.pad)
        if self.pooling == "first":
            return sequences.first_pool(x, real), shape[1], f"the first token of {x.name!r}"
        return sequences.mean_pool(x, real), shape[1], f"the mean of {x.name!r} over the tokens that are not padding"

    def explain(self, explainer: Explainer, row: int, feeds: dict[str, Array]) -> Explanation:
        name, own, tokenizer = self.roles["ids"].name, self.encoded(row).ids, json.loads(self.tokenizer)
        ids, special = feeds[name], [item["id"] for item in tokenizer.get("added_tokens") or () if item.get("special")]
        kept = np.isin(ids, special) & (ids != _unknown_id(tokenizer))
        entry = explainer.explain(feeds, baseline={name: np.where(kept, ids, self.pad).astype(ids.dtype)})[0]
        if entry.heat.shape == ids.shape[1:]:
            span = slice(len(own)) if np.array_equal(ids[0, : len(own)], own) else slice(-len(own), None)
            reader = encoder_for(tokenizer)
            entry.tokens = [str(reader.id_to_token(int(index))) for index in own]
            entry.heat, entry.values = entry.heat[span], entry.values[span]
        return entry


def _unknown_id(tokenizer: dict[str, Any]) -> int:
    """It is listed as special, but stands for a word of the text."""
    model = tokenizer["model"]
    found = (item["id"] for item in tokenizer.get("added_tokens") or () if item["content"] == model.get("unk_token"))
    return int(next(found, -1 if model.get("unk_id") is None else model["unk_id"]))


def cells_of(table: Table, column: str) -> Iterator[str]:
    for place, cell in enumerate(table.cells(column)):
        if isinstance(cell, list):
            raise table.error(place, column, "expected a text, got a list; for tagged words, give --task tokens")
        yield str(cell)


def _table_texts(table: Table, columns: Sequence[str]) -> Iterator[Any]:
    if len(columns) > 2:
        raise DataError(f"a model reads one text or a pair, but --text names {listed(columns)}; join or drop some")
    cells = [cells_of(table, table.require(column)) for column in columns]
    return cells[0] if len(cells) == 1 else zip(*cells, strict=True)


def text_examples(
    graph: Graph,
    texts: Iterable[Any],
    tokenizer: Path | None = None,
    names: Sequence[str] | None = None,
    limit: int | None = None,
    kind: type[Texts] = Texts,
) -> Examples:
    """Without a `tokenizer`, that in the model is used. `limit` is the most tokens of one text."""
    inputs = inputs_of(graph)
    if names is None:
        texts = list(texts)
        names = [f"text {place + 1}" for place in range(len(texts))]
    if takes_strings(inputs):
        texts = list(texts)
        if not all(isinstance(text, str) for text in texts):
            raise DataError(f"the model takes one whole text in {inputs[0].name!r}, so it cannot read pairs or words")
        shape = (-1,) + (1,) * (len(inputs[0].shape or (None,)) - 1)
        return Arrays({inputs[0].name: np.array(texts, dtypes.STRING).reshape(shape)}, names)
    inputs += [item for item in graph.inputs if item not in inputs and is_mask(item)]  # a new head may need it
    stored = Description.of(graph) or Description()
    if (content := stored.tokenizer if tokenizer is None else read_tokenizer(tokenizer)) is None:
        raise DataError("the model holds no tokenizer; give its tokenizer.json with --tokenizer")
    return kind(texts, names, inputs, content, limit or stored.max_tokens)


def training_texts(
    graph: Graph,
    source: Source,
    texts: Callable[[], Iterable[Any]],
    names: Sequence[str],
    description: Description,
    say: Say,
    kind: type[Texts] = Texts,
) -> Examples:
    """Cuts them to what the model can take, and records that and the tokenizer."""
    examples = text_examples(graph, texts(), source.tokenizer, names, None, kind)
    if isinstance(examples, Texts):
        if (limit := _most_tokens(graph, examples)) < examples.limit:
            examples = text_examples(graph, texts(), source.tokenizer, names, limit, kind)
            assert isinstance(examples, Texts)
        examples.pooling = source.pooling or "mean"
        description.tokenizer, description.max_tokens = examples.tokenizer, examples.limit
        say(f"Texts: {listed(description.text_columns)}, fed to {listed(x.name for x in examples.roles.values())}.")
        if cut := examples.lengths.count(examples.limit):
            say(
                f"{cut:,} of the {len(examples):,} texts reach the limit of {examples.limit} tokens, and are cut there."
            )
    return examples


def recognises(source: Source, stored: Description) -> bool:
    return bool(source.texts or stored.text or source.tokenizer)


def read(graph: Graph, source: Source, stored: Description, say: Say) -> Examples:
    columns = source.texts or stored.text_columns
    if len(columns) < len(stored.text_columns):
        raise DataError("the model reads pairs of texts; give --text twice, once for each column")
    table = table_of(source, columns, say, () if columns else [item.name for item in graph.inputs])
    if not columns and len(table.columns) != 1:
        raise DataError(f"{table.source} has several columns; say with --text which holds the texts")
    if not source.texts:
        take_in_order(table, columns)
    return text_examples(graph, _table_texts(table, columns or list(table.columns)), source.tokenizer, table.names)


def read_labelled(graph: Graph, source: Source, stored: Description, reader: LabelReader, say: Say) -> Labelled:
    named = source.texts or stored.text_columns
    table, learnt, labels, others = labelled_table(source, source.labels or stored.label_columns, named, reader, say)
    if not named and len(others) != 1:
        raise DataError(f"say with --text which column holds the texts; there are {listed(others)}")
    columns = distinct_columns(table, named or others, "--text")
    if both := [column for column in columns if column in learnt]:
        raise DataError(f"the column {both[0]!r} cannot be both the text and the label")
    if left := [column for column in others if column not in columns]:
        say(f"Left out {listed(left)}, as the model reads the text alone.")
    description = Description()
    description.label_columns, description.text_columns = learnt, columns
    examples = training_texts(graph, source, lambda: _table_texts(table, columns), table.names, description, say)
    return Labelled(examples, labels, description, table.held_out)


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

    if not (shortest := next((count for count in (min(texts.lengths), 8, 2) if runs(0, count)), 0)):
        return texts.limit  # something else is wrong, which the first batch will tell
    if not runs(top := texts.largest_id, shortest):
        raise DataError(f"the tokenizer gives the id {top}, which the model does not know; is it the model's own?")
    good, bad = shortest, texts.limit
    if runs(0, bad):
        return bad
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if runs(0, middle) else (good, middle)
    return good
