"""Tells a model file's format from how it begins."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path

from unfreeze._util.errors import ModelFileError
from unfreeze.formats import lookalikes
from unfreeze.formats.files import open_file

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


def _is_native(path: Path, head: bytes) -> bool:
    """Also if it was cut off or packed anew."""
    if b"PK\x03\x04".startswith(head[:4]) and (head[30:38] == b"ufz.json" or path.suffix.lower() == ".ufz"):
        return not path.is_dir()
    return "ufz.json" in lookalikes.zip_members(path, head)


READERS: list[tuple[Callable[[Path, bytes], object], str]] = [
    (lookalikes.describe, "lookalikes:refuse"),
    (_is_native, "native.reader:read"),
    (_is_saved_model, SAVED_MODEL),
    (_starts(rb"[\x08-\x7f]\0\0\0(?![A-Z]{3}|\0{4}\{)"), "samediff.reader:read"),  # a FlatBuffer with no magic
    (_starts(rb"SDNB"), "samediff.containers:read_sdnb"),
    (_starts(rb"PK\x03\x04.{26}[^\0]*?\.sdnb"), "samediff.containers:read_sdz"),
    (_starts(_COMMENTS + rb"(node|library|versions)\s*:?\s*[{<\[]"), "tensorflow.reader:read_text"),
    (_starts(rb"[\x0a\x12]" + _LENGTH + rb"\x0a|\x22" + _LENGTH + rb"\x08"), "tensorflow.reader:read"),
]
"""A test of the path and its first bytes (none for a folder), and the `module:function` that reads what passes it."""
_LAST_RESORT = "onnx.reader:read"


def reader_for(path: Path) -> str:
    try:
        head = b""
        if not path.is_dir():
            with open_file(path) as file:
                head = file.read(_HEAD_SIZE)
    except (OSError, ValueError) as error:
        raise ModelFileError(
            f"cannot read {str(path)!r}: {getattr(error, 'strerror', error)}; expected a model file"
        ) from error
    return next((reader for matches, reader in READERS if matches(path, head)), _LAST_RESORT)
