"""Turns texts into the token ids, mask and positions that a model takes."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze._util.errors import DataError, MissingExtraError
from unfreeze._util.extras import import_extra
from unfreeze._util.text import listed
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.finetune.examples import Examples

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

    def __init__(
        self, texts: Sequence[str], names: Sequence[str], inputs: Sequence[Variable], tokenizer: str, limit: int | None
    ) -> None:
        self.names, self.roles = names, text_roles(inputs)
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
