"""Turns texts into the token ids, mask and positions that a model takes."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import DataError, FeedError, MissingExtraError, OpError
from unfreeze._util.extras import import_extra
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.finetune.data.examples import Arrays, Examples, Say, inputs_of, widened
from unfreeze.finetune.data.modality import Labelled, LabelReader, Source
from unfreeze.finetune.data.table_files import Table, read_table
from unfreeze.finetune.data.tables import labelled_table
from unfreeze.finetune.description import Description
from unfreeze.finetune.explaining import Explainer, Explanation

OPTIONS = ("text", "tokenizer")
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


def encoder_for(settings: dict[str, Any]) -> Any:
    """`settings` is the content of a tokenizer.json."""
    encoder = import_extra("tokenizers", "text", "tokenizing texts").Tokenizer.from_str(json.dumps(settings))
    return encoder.compile() if hasattr(encoder, "compile") else encoder  # from tokenizers 1.0 on


class Texts(Examples):
    """A batch is padded to its longest text, unless the model has a fixed length."""

    are_tokens = True

    def __init__(
        self, texts: Sequence[str], names: Sequence[str], inputs: Sequence[Variable], tokenizer: str, limit: int | None
    ) -> None:
        self.names, self.roles, self.tokenizer = names, text_roles(inputs), tokenizer
        length = (self.roles["ids"].shape or (None, None))[1]
        self._length = length if isinstance(length, int) else None
        try:
            settings = json.loads(tokenizer)
            padding, cutting = settings.get("padding") or {}, settings.get("truncation") or {}
            self.limit: int = self._length or limit or cutting.get("max_length") or _MOST_TOKENS
            cutting = {"direction": "Right", "strategy": "LongestFirst"} | cutting
            settings |= {"padding": None, "truncation": cutting | {"max_length": self.limit, "stride": 0}}
            encoder = encoder_for(settings)
            known = (item["id"] for item in settings.get("added_tokens") or () if item["content"] in _PADS)
            self.pad: int = padding.get("pad_id", next(known, 0))
            self.tokens = [np.array(encoder.encode(text).ids, np.int32) for text in texts]
        except MissingExtraError:
            raise
        except Exception as error:  # the library raises plain exceptions
            raise DataError(f"the tokenizer failed: {error}") from None
        self._pads_left = padding.get("direction") == "Left"
        for name, tokens in zip(names, self.tokens, strict=True):
            if not len(tokens):
                raise DataError(f"{name}: the text has no tokens")

    def feeds(self, rows: Sequence[int] | Array) -> dict[str, Array]:
        texts = [self.tokens[row] for row in rows]
        length = self._length or max(map(len, texts))
        ids, mask = np.full((len(texts), length), self.pad), np.zeros((len(texts), length), bool)
        for row, tokens in enumerate(texts):
            span = slice(-len(tokens), None) if self._pads_left else slice(len(tokens))
            ids[row, span], mask[row, span] = tokens, True
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
        parts = {"ids": ids, "mask": mask, "types": np.zeros_like(ids), "positions": positions}
        return {item.name: parts[role].astype(item.dtype) for role, item in self.roles.items()}

    def pooled(self, graph: Graph, x: Variable, shape: tuple[int, ...]) -> tuple[Variable, int, str]:
        if len(shape) != 2:
            return super().pooled(graph, x, shape)
        roles, wide = self.roles, widened(x)
        real = ops.not_equal(roles["mask"], 0) if "mask" in roles else ops.not_equal(roles["ids"], self.pad)
        mask = ops.expand_dims(ops.cast(real, wide.dtype), -1)
        mean = ops.sum(wide * mask, axis=1) / ops.maximum(ops.sum(mask, axis=1), 1)
        return mean if mean.dtype == x.dtype else ops.cast(mean, x.dtype), shape[1], "the tokens that are not padding"

    def explain(self, explainer: Explainer, row: int, feeds: dict[str, Array]) -> Explanation:
        name, own, tokenizer = self.roles["ids"].name, self.tokens[row], json.loads(self.tokenizer)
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


def recognises(source: Source, stored: Description) -> bool:
    return bool(source.text or stored.text or source.tokenizer)


def read(graph: Graph, source: Source, stored: Description, say: Say) -> Examples:
    text = source.text or stored.text
    wanted = [text] if text else [item.column for item in stored.features] or [item.name for item in graph.inputs]
    table = read_table(source.path, [*wanted, *source.ignore], say)
    if text is None:
        if len(table.columns) != 1:
            raise DataError(f"{table.source} has several columns; say with --text which holds the texts")
        (text,) = table.columns
    return table_texts(graph, table, text, source.tokenizer)


def read_labelled(graph: Graph, source: Source, stored: Description, reader: LabelReader, say: Say) -> Labelled:
    text = source.text or stored.text
    table, label, labels, others = labelled_table(source, source.label or stored.label, text, reader, say)
    if text is None:
        if len(others) != 1:
            raise DataError(f"say with --text which column holds the texts; there are {listed(others)}")
        (text,) = others
    if (text := table.require(text)) == label:
        raise DataError(f"the column {label!r} cannot be both the text and the label")
    if left := [column for column in others if column != text]:
        say(f"Left out {listed(left)}, as the model reads the text alone.")
    examples, description = table_texts(graph, table, text, source.tokenizer), Description(label=label, text=text)
    if isinstance(examples, Texts):
        if (limit := _most_tokens(graph, examples)) < examples.limit:
            examples = table_texts(graph, table, text, source.tokenizer, limit)
            assert isinstance(examples, Texts)
        description.tokenizer, description.max_tokens = examples.tokenizer, examples.limit
        full = sum(len(tokens) == examples.limit for tokens in examples.tokens)
        inputs = listed(item.name for item in examples.roles.values())
        say(f"Texts: the column {text!r}, fed to {inputs}, and cut at {examples.limit} tokens, which {full} reach.")
    return Labelled(examples, labels, description)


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
