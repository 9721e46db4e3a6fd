"""Model files in and out. A format's quirks end here, and its libraries load only when it is used."""

from __future__ import annotations

import importlib
import os

from unfreeze.core.errors import ModelFileError
from unfreeze.core.graph import GraphData
from unfreeze.formats.saving import as_path, save
from unfreeze.formats.sniffing import SAVED_MODEL, reader_for

__all__ = ["load", "save"]


def load(path: str | os.PathLike[str], signature: str | None = None) -> GraphData:
    reader = reader_for(path := as_path(path))
    if signature is not None and reader != SAVED_MODEL:
        raise ModelFileError(f"cannot read {str(path)!r}: expected a SavedModel, as only those have signatures")
    module, function = reader.split(":")
    read = getattr(importlib.import_module(f"{__name__}.{module}"), function)
    graph: GraphData = read(path) if signature is None else read(path, signature)
    return graph
