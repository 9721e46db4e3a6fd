"""What a `.ufz` file declares."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np

from unfreeze._util.errors import ModelFileError
from unfreeze.core.types import TensorType
from unfreeze.formats.files import open_file
from unfreeze.formats.format import Outline
from unfreeze.formats.native.archive import GRAPH, WEIGHTS, Archive
from unfreeze.formats.native.tensors import Tensors
from unfreeze.formats.native.values import Decoder


def outline(path: Path) -> Outline:
    with open_file(path) as file:
        archive = Archive(file)
        document = archive.document(GRAPH)
        ops = Counter(node["op"] for part in (document, *document["bodies"]) for node in part["nodes"])
        result = Outline("unfreeze", {"producer": archive.writer}, ops=ops)
        with suppress(ModelFileError, LookupError, TypeError, ValueError):  # a newer release may have written it
            result.outputs = dict.fromkeys(document["outputs"] or ())
            decoder = Decoder(document["arrays"], Tensors(archive.content(WEIGHTS)))
            for entry in document["variables"]:
                if entry["kind"] == "placeholder":
                    result.inputs[entry["name"]] = decoder.decode(entry["type"])
                elif entry["kind"] != "result" and isinstance(array := decoder.decode(entry["value"]), np.ndarray):
                    result.stored[entry["name"]] = TensorType(array.dtype, array.shape)
    return result
