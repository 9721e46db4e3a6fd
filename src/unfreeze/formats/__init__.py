"""Model files in and out. A format's quirks end here, and its libraries load only when it is used."""

from __future__ import annotations

import importlib
import os
import secrets
from collections.abc import Sequence
from pathlib import Path

from unfreeze.core.errors import ModelFileError
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable
from unfreeze.formats.sniffing import reader_for


def _as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ModelFileError(f"expected the path of a model file, got {type(path).__name__}")
    return Path(path)


def load(path: str | os.PathLike[str]) -> GraphData:
    module, function = reader_for(_as_path(path)).split(":")
    graph: GraphData = getattr(importlib.import_module(f"{__name__}.{module}"), function)(Path(path))
    return graph


def save(graph: GraphData, outputs: Sequence[Variable], path: str | os.PathLike[str]) -> None:
    from unfreeze.formats.onnx.writer import serialize

    path = _as_path(path)
    if path.suffix.lower() != ".onnx":
        raise ModelFileError(f"cannot save {str(path)!r}: expected the extension .onnx")
    if not outputs:
        raise ModelFileError(f"cannot save {str(path)!r}: expected at least one output")
    _replace_file(path, serialize(graph, outputs, path))


def _replace_file(path: Path, content: bytes) -> None:
    """The file is either as it was or complete, whenever the process stops."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        try:
            with partial.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ModelFileError(f"cannot save {str(path)!r}: {error.strerror}") from error
