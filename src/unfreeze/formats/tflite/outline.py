"""What a TensorFlow Lite file declares."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from pathlib import Path

from unfreeze.core.types import TensorType
from unfreeze.formats.files import read_bytes
from unfreeze.formats.format import Outline
from unfreeze.formats.importing.errors import explaining
from unfreeze.formats.tflite import reader, tensors
from unfreeze.formats.tflite.container import LiteFile
from unfreeze.formats.tflite.translation import printable


def outline(path: Path, signature: str | None = None) -> Outline:
    with explaining(repr(str(path))):
        file = LiteFile(read_bytes(path))
        main = reader.chosen_subgraph(file, signature)
        subgraph, (names, _) = file.subgraph(main), reader.names_of(file, main)
        types: dict[int, TensorType] = {}
        for index, tensor in enumerate(subgraph.tensors):
            with suppress(NotImplementedError):
                types[index] = tensors.declared_type(tensor, marks_ranks=False)
        details = {
            "producer": file.model.description,
            "signatures": ", ".join(item.signature_key for item in file.model.signature_defs),
            "attached files": ", ".join(file.attachments),
        }
        return Outline(
            "TensorFlow Lite",
            {key: printable(text) for key, text in details.items() if text},
            {names[index]: types.get(index) for index in subgraph.inputs.tolist()},
            {names[index]: types.get(index) for index in subgraph.outputs.tolist()},
            {names[index]: type for index, type in types.items() if file.buffer(subgraph.tensors[index].buffer).size},
            Counter(printable(file.op_name(item)) for _, item in reader.reachable(file, subgraph.operators, main)),
        )
