"""Puts new weights, and a new head, into the Keras file that a graph was read from."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze._util.atomic import replacing
from unfreeze._util.errors import ModelFileError
from unfreeze._util.text import listed
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable, array_of
from unfreeze.formats.keras import CONFIG, METADATA, WEIGHTS, added_head, hdf5, heads, reader
from unfreeze.formats.keras.calls import Translation
from unfreeze.formats.keras.matching import Overlay
from unfreeze.formats.keras.origin import KerasOrigin
from unfreeze.formats.keras.source import (
    LAYER_GROUPS,
    OPTIMIZER_FOLDER,
    OPTIMIZER_GROUP,
    OUR_METADATA,
    Source,
    parse,
    unzipped,
    zipped,
)

_ELSEWHERE = "save it as .onnx or .ufz instead"


def write(graph: GraphData, outputs: Sequence[Variable], path: Path) -> None:
    try:
        content = _written(graph, outputs, "keras" if path.suffix.lower() == ".keras" else "h5")
    except (ValueError, NotImplementedError) as error:
        raise ModelFileError(f"cannot save {str(path)!r}: {error}") from None
    with replacing(path) as file:
        file.write(content)


def _written(graph: GraphData, outputs: Sequence[Variable], packing: str) -> bytes:
    if not isinstance(origin := graph.origin, KerasOrigin):
        raise ValueError(f"only a graph that was read from a Keras file can be written as one; {_ELSEWHERE}")
    source = parse(content := origin.file.tobytes())
    if source.packing != packing:
        raise ValueError(f"the model was read as .{source.packing} and is written back as such; use that extension")
    source.backend = origin.backend
    translation = reader.translate(source)
    if len(outputs) != len(theirs := translation.graph.default_outputs()):
        raise ValueError(f"expected the file's {len(theirs)} outputs, got {len(outputs)}; {_ELSEWHERE}")
    by_name = {output.name: output for output in outputs}
    if all(output.name in by_name for output in theirs):
        outputs = [by_name[output.name] for output in theirs]
    added = added_head.find(translation, outputs[0]) if len(outputs) == 1 else None
    has_new_head = heads.adapt(translation, outputs if added is None else [added.features]) or added is not None
    if added is not None:
        added_head.append(source, added)
    if has_new_head:
        translation = reader.translate(source)
    changes = _changes(translation, outputs)
    if has_new_head:
        changes = source.arrays | changes
    return (_as_h5 if packing == "h5" else _as_archive)(content, source, changes, has_new_head, graph.metadata)


def _changes(translation: Translation, outputs: Sequence[Variable]) -> dict[str, Array]:
    """The weights that differ from the file's, by their paths in it."""
    weights = {variable: weight for weight, variable in translation.variables.items()}
    overlay = Overlay(weights)
    overlay.compare(list(zip(translation.graph.default_outputs(), outputs, strict=True)))
    if overlay.differences:
        lines = "".join(f"\n  {line}" for line in list(overlay.differences)[:12])
        raise ValueError(
            f"a Keras file takes only new weights and a new head, but the graph differs from its file at:{lines}\n"
            f"Undo those edits, or {_ELSEWHERE}"
        )
    if crossed := [
        a.name for a, b in overlay.inputs.items() if a.name != b.name and b.name in translation.graph.variables
    ]:
        raise ValueError(f"other tensors have taken the place of the inputs {listed(crossed)}; {_ELSEWHERE}")
    changed = {item: value for item, value in overlay.values.items() if not np.array_equal(array_of(item), value)}
    return {path: value for item, value in changed.items() for path in weights[item].paths}


def _set_text(attributes: Any, key: str, text: str) -> None:
    """Keras before 2.4 expects bytes, as it wrote them. h5py gives both kinds as text."""
    is_unicode = key in attributes and attributes.get_id(key).get_type().get_cset() == hdf5.library().h5t.CSET_UTF8
    attributes[key] = text if is_unicode else text.encode()


def _as_h5(content: bytes, source: Source, changes: dict[str, Array], is_new: bool, metadata: dict[str, str]) -> bytes:
    with hdf5.opened(edited := io.BytesIO(content), "r+") as file:
        for path, array in changes.items():
            hdf5.store(file, path, array)
        if metadata != source.metadata:
            _set_text(file.attrs, OUR_METADATA, json.dumps(metadata))
        if is_new:
            _set_text(file.attrs, "model_config", json.dumps(source.document))
            _relist(file, source)
            file.pop(OPTIMIZER_GROUP, None)  # its state is for the old head
            with hdf5.opened(edited := io.BytesIO(), "w") as compact:
                hdf5.copy_into(file, compact)
    return edited.getvalue()


def _relist(file: Any, source: Source) -> None:
    if list(source.groups) != hdf5.names(file[LAYER_GROUPS], "layer_names"):
        file[LAYER_GROUPS].attrs["layer_names"] = np.array([name.encode() for name in source.groups])
        file.attrs.pop("training_config", None)  # its loss is for the old output
    for name, paths in source.groups.items():
        group = file.require_group(folder := f"{LAYER_GROUPS}/{name}")
        if not paths or len(paths) != len(hdf5.names(group, "weight_names")):
            group.attrs["weight_names"] = np.array([path.removeprefix(f"{folder}/").encode() for path in paths])


def _as_archive(
    content: bytes, source: Source, changes: dict[str, Array], is_new: bool, metadata: dict[str, str]
) -> bytes:
    members = unzipped(content)
    with hdf5.opened(edited := io.BytesIO(members[WEIGHTS]), "r+") as file:
        for path, array in changes.items():
            hdf5.store(file, path, array)
        if is_new:
            source.document.pop("compile_config", None)  # Keras would look for the optimiser's state
            members[CONFIG] = json.dumps(source.document).encode()
            file.pop(OPTIMIZER_FOLDER, None)
            with hdf5.opened(edited := io.BytesIO(), "w") as compact:
                hdf5.copy_into(file, compact)
    members[WEIGHTS] = edited.getvalue()
    if metadata != source.metadata:
        members[METADATA] = json.dumps(json.loads(members.get(METADATA, "{}")) | {OUR_METADATA: metadata}).encode()
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return zipped(members, archive.getinfo(WEIGHTS).compress_type)
