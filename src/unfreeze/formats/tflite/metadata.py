"""What a file says besides its graph, as the entries of `graph.metadata`."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from unfreeze.formats.tflite import LABEL_FILE_KEY, MEAN_KEY, STD_KEY, flat
from unfreeze.formats.tflite.container import SCHEMA, LiteFile

_DESCRIPTION = "TFLITE_METADATA"
_AXIS_LABELS, _VALUE_LABELS, _CALIBRATION = 2, 3, 4
_SCHEMA = flat.Schema("""
    table Model - - - subgraphs:[Subgraph]
    table Subgraph - - inputs:[Tensor] outputs:[Tensor]
    table Tensor - - - - process_units:[Unit] - files:[File]
    table Unit options_type:uint8 options:Options
    choice Options NONE Normalization
    table Normalization mean:[float32] std:[float32]
    table File name:string - type:int8
""")


def _described(file: LiteFile) -> Any:
    """What TensorFlow Lite's metadata says of the first subgraph."""
    for entry in file.model.metadata:
        if entry.name == _DESCRIPTION and (data := file.buffer(entry.buffer))[4:8].tobytes() == b"M001":
            for subgraph in flat.Decoder(_SCHEMA, data.data).root("Model").subgraphs:
                return subgraph
    return _SCHEMA.new("Subgraph")


def _attached(file: LiteFile, *kinds: int) -> dict[str, int]:
    """The attached files of these kinds, and the place of the output that each is about."""
    return {
        item.name: place
        for place, tensor in enumerate(_described(file).outputs)
        for item in tensor.files
        if item.type in kinds and item.name in file.attachments
    }


def _label_files(file: LiteFile) -> list[str]:
    """Of the first output that has any, with one for each language."""
    found = _attached(file, _AXIS_LABELS, _VALUE_LABELS)
    return [name for name, place in found.items() if place == min(found.values())]


def entries(file: LiteFile) -> dict[str, str]:
    found = {}
    for entry in file.model.metadata:
        text = file.buffer(entry.buffer).tobytes().rstrip(b"\0").decode(errors="replace")
        if entry.name.isprintable() and not {"\0", "\ufffd"} & set(text):
            found[entry.name] = text
    for name in _label_files(file)[:1]:
        found[LABEL_FILE_KEY] = "\n".join(file.attachments[name].decode("utf-8-sig", "replace").splitlines())
    for tensor in _described(file).inputs[:1]:
        for options in (unit.options for unit in tensor.process_units if unit.options is not None):
            found |= {MEAN_KEY: json.dumps(options.mean.tolist()), STD_KEY: json.dumps(options.std.tolist())}
    return found


def update(file: LiteFile, wanted: Mapping[str, str], classes: Mapping[int, int]) -> None:
    """Stores `wanted`. `classes` has the new number of classes for the place of each output where that changed."""
    former, wanted = entries(file), dict(wanted)
    if calibrated := [name for name, place in _attached(file, _CALIBRATION).items() if place in classes]:
        raise ValueError(f"its attached {calibrated[0]!r} calibrates the old classes; remove that from its metadata")
    label_files = _label_files(file)
    for name, place in _attached(file, _AXIS_LABELS).items():
        if place not in classes:
            continue
        numbers = "\n".join(map(str, range(classes[place])))
        if name not in label_files:
            file.attachments[name] = f"{numbers}\n".encode()
        elif wanted.get(LABEL_FILE_KEY) in (None, former[LABEL_FILE_KEY]):
            wanted[LABEL_FILE_KEY] = numbers
            advice = f"to name them, set graph.metadata[{LABEL_FILE_KEY!r}] to one name on each line"
            warnings.warn(f"{name} now numbers the {classes[place]} new classes; {advice}", stacklevel=5)
        elif (count := len(wanted[LABEL_FILE_KEY].splitlines())) != classes[place]:
            raise ValueError(f"expected {classes[place]} lines in graph.metadata[{LABEL_FILE_KEY!r}], got {count}")
    for key in dict.fromkeys([*former, *wanted]):
        if (text := wanted.get(key)) == former.get(key):
            continue
        if key == LABEL_FILE_KEY and label_files and text is not None:
            file.attachments.update(dict.fromkeys(label_files, f"{text.rstrip()}\n".encode()))
        elif key in (MEAN_KEY, STD_KEY) and key in former and all(item.name != key for item in file.model.metadata):
            raise ValueError(f"expected graph.metadata[{key!r}] to stay {former[key]}, which apps rely on")
        else:
            _set_entry(file, key, text)


def _set_entry(file: LiteFile, name: str, text: str | None) -> None:
    others = [entry for entry in file.model.metadata if entry.name != name]
    if text is not None:
        others.append(SCHEMA.new("Metadata", name=name, buffer=file.add_buffer(np.frombuffer(text.encode(), np.uint8))))
    file.model.metadata = others
