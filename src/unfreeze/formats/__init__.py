"""Model files in and out. A format's quirks end here, and its libraries load only when it is used."""

from __future__ import annotations

import importlib
import os
from pathlib import Path

from unfreeze._util.errors import ModelFileError
from unfreeze.core.graph import GraphData
from unfreeze.formats.files import loading
from unfreeze.formats.saving import as_path, save
from unfreeze.formats.sniffing import SAVED_MODEL, reader_for

__all__ = ["load", "save"]

_ATTEMPTS = 8


def load(path: str | os.PathLike[str], signature: str | None = None) -> GraphData:
    """Starts again if the file changes meanwhile: a save may remove the data file of the model that it replaces."""
    path = as_path(path)
    for _ in range(_ATTEMPTS):
        before = _stamp(path)
        try:
            with loading(repr(str(path))):
                graph = _read(path, signature)
        except ModelFileError:
            if _stamp(path) == before:
                raise
        else:
            after = _stamp(path)
            if after == before or after[:1] != before[:1]:  # a file that was renamed away was read whole
                return graph
    raise ModelFileError(f"cannot read {str(path)!r}: it keeps changing while it is read")


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ()
    return () if path.is_dir() else (status.st_ino, status.st_size, status.st_mtime_ns)


def _read(path: Path, signature: str | None) -> GraphData:
    reader = reader_for(path)
    if signature is not None and reader != SAVED_MODEL:
        raise ModelFileError(f"cannot read {str(path)!r}: expected a SavedModel, as only those have signatures")
    module, function = reader.split(":")
    read = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    graph: GraphData = read(path) if signature is None else read(path, signature)
    return graph
