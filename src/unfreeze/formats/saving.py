"""Chooses a writer by a file's extension."""

from __future__ import annotations

import importlib
import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unfreeze._util.errors import ModelFileError
from unfreeze.core import mapped
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable, stored_value
from unfreeze.passes.finishing import finished

WRITERS = {
    ".fb": "samediff.writer:write",
    ".onnx": "onnx.writer:write",
    ".ufz": "native.writer:write",
}
"""Each is `(graph, outputs, path, **options)`, in a module of `formats` that is imported when it is first used."""
_HOLD_WHOLE_GRAPHS = {".ufz", ".fb"}
"""Their writers get None for `outputs` if the user named none."""


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ModelFileError(f"expected the path of a model file, got {type(path).__name__}")
    return Path(path)


def save(graph: GraphData, outputs: Sequence[Variable] | None, path: str | os.PathLike[str], **options: Any) -> None:
    """An option that is None is left to the writer."""
    path = as_path(path)
    refusal, extension = f"cannot save {str(path)!r}", path.suffix.lower()
    if extension not in WRITERS:
        raise ModelFileError(f"{refusal}: expected the extension {' or '.join(WRITERS)}")
    if outputs is None and extension not in _HOLD_WHOLE_GRAPHS:
        outputs = graph.default_outputs()
    if outputs is not None and not outputs:
        raise ModelFileError(f"{refusal}: expected at least one output")
    for key, value in graph.metadata.items():
        if not (_is_text(key) and _is_text(value)):
            raise ModelFileError(f"{refusal}: expected metadata of Unicode strings, got {key!r}: {value!r:.60}")
    module, function = WRITERS[extension].split(":")
    writer = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    options = {name: value for name, value in options.items() if value is not None}
    if foreign := sorted(options.keys() - inspect.signature(writer).parameters.keys()):
        raise ModelFileError(f"{refusal}: {extension} files have no option {' or '.join(foreign)}")
    mapped.require_unchanged(stored_value(variable) for variable in graph.variables.values())
    if extension != ".ufz":
        graph, outputs = finished(graph, outputs)
    writer(graph, outputs, path, **options)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.encode(errors="replace").decode() == value
