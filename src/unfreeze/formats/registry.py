"""The formats, and which of them a path means."""

from __future__ import annotations

from pathlib import Path

from unfreeze._util.errors import ModelFileError
from unfreeze.formats import keras, lookalikes, native, onnx, samediff, tensorflow, tflite
from unfreeze.formats.files import head_of
from unfreeze.formats.format import Format

FORMATS: list[Format] = [
    native.FORMAT,
    tensorflow.SAVED_MODEL,
    tflite.FORMAT,
    keras.FORMAT,
    samediff.FORMAT,
    tensorflow.GRAPH_DEF,
    onnx.FORMAT,
]
"""They sniff in this order. ONNX has no mark of its own and takes whatever is left, so it stays last."""


def named(name: str) -> Format | None:
    return next((format for format in FORMATS if format.name == name), None)


def format_of(path: Path) -> Format:
    """By what the file or folder holds, whatever it is called."""
    refusal = f"cannot read {str(path)!r}"
    try:
        head = head_of(path)
    except (OSError, ValueError) as error:
        raise ModelFileError(f"{refusal}: {getattr(error, 'strerror', error)}; expected a model file") from error
    if description := lookalikes.describe(path, head):
        raise ModelFileError(f"{refusal}: it is {description}")
    return next(format for format in FORMATS if format.sniff(path, head))


def writers() -> dict[str, Format]:
    """By extension, in the order of the alphabet."""
    found = {extension: format for format in FORMATS for extension in format.extensions}
    return dict(sorted(found.items()))
