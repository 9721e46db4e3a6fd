"""Model files in and out. A format's quirks end here, and its libraries load only when it is used."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unfreeze._util.errors import ModelFileError, UnsupportedOpError
from unfreeze.core import mapped
from unfreeze.core.graph import GraphData
from unfreeze.core.training import TrainingConfig
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, stored_value, type_of
from unfreeze.formats.cutting import Cut, finish
from unfreeze.formats.files import as_path, loading
from unfreeze.formats.format import Outline
from unfreeze.formats.registry import FORMATS, format_of, named, writers
from unfreeze.passes import copying
from unfreeze.passes.finishing import finished

__all__ = ["Cut", "Outline", "as_path", "format_of", "load", "outline", "save", "training_of", "writers"]

_ATTEMPTS = 8


def load(path: str | os.PathLike[str], cut: Cut | None = None, **options: Any) -> GraphData:
    if cut is None:
        return _read(path, options)
    inputs = {name: type or _inferred_type(path, name, options) for name, type in cut.inputs.items()}
    return finish(_read(path, options, Cut(inputs, cut.outputs)), cut)


def _inferred_type(path: str | os.PathLike[str], name: str, options: dict[str, Any]) -> TensorType | None:
    """What the part of the file before a tensor says of it, if that part can be read."""
    front = Cut(outputs=(name,))
    try:
        graph = _read(path, options, front)
    except UnsupportedOpError:
        return None
    found = graph.find(name)
    return type_of(copying.extract(graph, [found], [found]).find(name))


def _read(path: str | os.PathLike[str], options: dict[str, Any], cut: Cut | None = None) -> GraphData:
    """Starts again if the file changes meanwhile: a save may remove the data file of the model that it replaces."""
    path, options = as_path(path), _given(options)
    for _ in range(_ATTEMPTS):
        before = _stamp(path)
        try:
            with loading(repr(str(path))):
                format = format_of(path)
                if foreign := sorted(options.keys() - format.read_options):
                    raise _misplaced(foreign[0], path)
                graph = format.read(path, **options, **({"cut": cut} if cut and format.cuts else {}))
        except ModelFileError:
            if _stamp(path) == before:
                raise
        else:
            after = _stamp(path)
            if after == before or after[:1] != before[:1]:  # a file that was renamed away was read whole
                return graph
    raise ModelFileError(f"cannot read {str(path)!r}: it keeps changing while it is read")


def outline(path: str | os.PathLike[str], **options: Any) -> Outline:
    """For a file that `load` has read with these options, or has refused for its ops only."""
    path = as_path(path)
    with loading(repr(str(path))):
        return format_of(path).outline(path, **_given(options))


def save(graph: GraphData, outputs: Sequence[Variable] | None, path: str | os.PathLike[str], **options: Any) -> None:
    path, options = as_path(path), _given(options)
    refusal, extension = f"cannot save {str(path)!r}", path.suffix.lower()
    format = writers().get(extension)
    if format is None or format.write is None:
        raise ModelFileError(f"{refusal}: expected the extension {' or '.join(writers())}")
    if outputs is None and not format.holds_whole_graphs:
        outputs = graph.default_outputs()
    if outputs is not None and not outputs:
        raise ModelFileError(f"{refusal}: expected at least one output")
    for key, value in graph.metadata.items():
        if not (_is_text(key) and _is_text(value)):
            raise ModelFileError(f"{refusal}: expected metadata of Unicode strings, got {key!r}: {value!r:.60}")
    if foreign := sorted(options.keys() - format.write_options):
        raise ModelFileError(f"{refusal}: {extension} files have no option {' or '.join(foreign)}")
    mapped.require_unchanged(stored_value(variable) for variable in graph.variables.values())
    if not format.holds_training_mode:
        graph, outputs = finished(graph, outputs)
    format.write(graph, outputs, path, **options)


def training_of(graph: GraphData) -> TrainingConfig | None:
    """The training config of a file whose loss is not part of its graph. This adds the loss."""
    format = named(graph.origin.format)
    return None if format is None or format.training is None else format.training(graph)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """An option that is None is left to the format."""
    return {name: value for name, value in options.items() if value is not None}


def _misplaced(option: str, path: Path) -> ModelFileError:
    takers = " or ".join(format.title for format in FORMATS if option in format.read_options)
    return ModelFileError(f"cannot read {str(path)!r}: expected {takers}, as only those have the option {option}")


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ()
    return () if path.is_dir() else (status.st_ino, status.st_size, status.st_mtime_ns)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.encode(errors="replace").decode() == value
