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
from unfreeze.formats.saving import as_path, save
from unfreeze.formats.sniffing import reader_for

__all__ = ["load", "save"]


def load(path: str | os.PathLike[str]) -> GraphData:
    module, function = reader_for(as_path(path)).split(":")
    graph: GraphData = getattr(importlib.import_module(f"{__name__}.{module}"), function)(Path(path))
    return graph
