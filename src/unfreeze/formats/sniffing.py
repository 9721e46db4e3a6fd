"""Tells a model file's format from how it begins."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from unfreeze.core.errors import ModelFileError

SAVED_MODEL = "tensorflow.saved_model:read"
_HEAD_SIZE = 4096
_LENGTH = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_COMMENTS = rb"(?:\s|#[^\n]*\n)*"


def _starts(pattern: bytes) -> Callable[[Path, bytes], object]:
    return lambda path, head: re.match(pattern, head, re.DOTALL)


def _is_saved_model(path: Path, head: bytes) -> object:
    if path.is_dir():
        return any((path / name).is_file() for name in ("saved_model.pb", "saved_model.pbtxt"))
    binary = rb"\x08\x01\x12" + _LENGTH + rb"[\x0a\x12]"
    return re.match(binary + b"|" + _COMMENTS + rb"(saved_model_schema_version|meta_graphs)\b", head)


READERS: list[tuple[Callable[[Path, bytes], object], str]] = [
    (_is_saved_model, SAVED_MODEL),
    (_starts(_COMMENTS + rb"(node|library|versions)\s*:?\s*[{<\[]"), "tensorflow.reader:read_text"),
    (_starts(rb"[\x0a\x12]" + _LENGTH + rb"\x0a|\x22" + _LENGTH + rb"\x08"), "tensorflow.reader:read"),
]
"""A test of the path and its first bytes (none for a folder), and the `module:function` that reads what passes it."""
_LAST_RESORT = "onnx.reader:read"


def reader_for(path: Path) -> str:
    try:
        head = b""
        if not path.is_dir():
            with path.open("rb") as file:
                head = file.read(_HEAD_SIZE)
    except (OSError, ValueError) as error:
        raise ModelFileError(
            f"cannot read {str(path)!r}: {getattr(error, 'strerror', error)}; expected a model file"
        ) from error
    return next((reader for matches, reader in READERS if matches(path, head)), _LAST_RESORT)
