"""The files that were published with a language model, and what they say of it."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from unfreeze._util.errors import ModelFileError
from unfreeze._util.text import listed
from unfreeze.formats.hub import beside, local_path

_NAMES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "genai_config.json",
]
_CONTEXT_KEYS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


class Companions:
    """Each is looked for beside the model and above it. A `tokenizer` that is given brings the files beside it."""

    def __init__(self, model: str, tokenizer: str | None = None) -> None:
        if tokenizer is not None and local_path(tokenizer).is_dir():
            tokenizer = str(Path(tokenizer) / "tokenizer.json")
        self._model, self._tokenizer = model, tokenizer
        self._paths: dict[str, Path | None] = {"tokenizer.json": local_path(tokenizer)} if tokenizer else {}

    def path(self, name: str) -> Path | None:
        if name not in self._paths:
            found = (self._tokenizer and beside(self._tokenizer, name, 0)) or beside(self._model, name, self._levels)
            self._paths[name] = local_path(found) if found else None
        return self._paths[name]

    @cached_property
    def _levels(self) -> int:
        """A folder with its own tokenizer is complete, and what lies above it may belong to another model."""
        return next((levels for levels in (0, 1) if beside(self._model, "tokenizer.json", levels)), 2)

    def text(self, name: str) -> str | None:
        try:
            return None if (path := self.path(name)) is None else path.read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            raise ModelFileError(f"cannot read {str(path)!r}: {getattr(error, 'strerror', None) or error}") from None

    def settings(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(self.text(name) or "{}")
        except ValueError as error:
            raise ModelFileError(f"cannot read {str(self.path(name))!r}: {error}") from None
        if not isinstance(content, dict):
            raise ModelFileError(f"cannot read {str(self.path(name))!r}: expected a JSON object")
        return content

    @cached_property
    def configs(self) -> list[dict[str, Any]]:
        """The most specific first."""
        genai = self.settings("genai_config.json").get("model", {})
        own = self.settings("config.json")
        return [self.settings("generation_config.json"), genai, genai.get("decoder", {}), own.get("text_config") or own]

    def number(self, *keys: str) -> int | None:
        return next((config[key] for config in self.configs for key in keys if isinstance(config.get(key), int)), None)

    @property
    def context(self) -> int | None:
        return self.number(*_CONTEXT_KEYS)

    def copy_beside(self, out: Path, say: Callable[[str], None]) -> None:
        """Leaves alone what is there already."""
        copied = []
        for name in _NAMES:
            if (source := self.path(name)) is None:
                continue
            if (target := out.with_name(name)).exists():
                if target.read_bytes() != source.read_bytes() or name == "genai_config.json":
                    say(f"Left {str(target)!r} as it is; check that it suits {out.name!r}.")
                continue
            if name == "genai_config.json":
                config = self.settings(name)
                config.get("model", {}).get("decoder", {})["filename"] = out.name
                target.write_text(json.dumps(config, indent=4))
            else:
                shutil.copyfile(source, target)
            copied.append(name)
        if copied:
            say(f"Put {listed(copied)} beside it.")
