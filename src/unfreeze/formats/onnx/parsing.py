"""Parses a model file without giving its weights to protobuf, which would copy them twice on the way to an array."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from unfreeze._util.errors import ModelFileError
from unfreeze._util.wire import read_varint
from unfreeze.core.dtypes import Array
from unfreeze.formats.files import open_file

_GRAPH, _INITIALIZER, _RAW_DATA = (number << 3 | 2 for number in (7, 5, 9))
"""The tags of these fields of a model, a graph and a tensor."""
_FIXED_WIDTHS = {1: 8, 5: 4}


def parse(path: Path) -> tuple[onnx.ModelProto, dict[int, Array]]:
    """The model without the `raw_data` of its initializers, and those bytes by the place of their initializer."""
    model = onnx.ModelProto()
    raw: dict[int, Array] = {}
    size = 0
    try:
        with open_file(path) as file:
            size = os.fstat(file.fileno()).st_size
            for end in _fields(file, size, _GRAPH, model):
                model.graph.SetInParent()
                raw |= _read_graph(file, end, model.graph)
    except (DecodeError, ValueError):
        model.Clear()
    except OSError as error:
        raise ModelFileError(f"cannot read {str(path)!r}: {error.strerror}; expected a model file") from error
    if model.HasField("graph") and model.opset_import:
        return model, raw
    found = "another format, or a damaged or cut-off file" if size else "an empty file"
    raise ModelFileError(f"cannot read {str(path)!r}: expected an ONNX model, found {found}")


def _read_graph(file: BinaryIO, end: int, graph: onnx.GraphProto) -> dict[int, Array]:
    raw = {}
    for tensor_end in _fields(file, end, _INITIALIZER, graph):
        for data_end in _fields(file, tensor_end, _RAW_DATA, graph.initializer.add()):
            raw[len(graph.initializer) - 1] = content = np.empty(data_end - file.tell(), np.uint8)
            if file.readinto(content) != content.size:  # type: ignore[attr-defined]
                raise DecodeError
    return raw


def _fields(
    file: BinaryIO, end: int, wanted: int, message: onnx.ModelProto | onnx.GraphProto | onnx.TensorProto
) -> Iterator[int]:
    """Stops at the content of each field with the tag `wanted`, and gives its end. Merges the others into `message`."""

    def merge(start: int, stop: int) -> None:
        file.seek(start)
        message.MergeFromString(file.read(stop - start))

    start = place = file.tell()
    while place < end:
        tag = read_varint(file)
        if tag == 0 or tag & 7 not in (0, 2, *_FIXED_WIDTHS):
            raise DecodeError
        number = _FIXED_WIDTHS.get(tag & 7) or read_varint(file)
        content = file.tell()
        if (stop := content + (number if tag & 7 else 0)) > end:
            raise DecodeError
        if tag == wanted:
            merge(start, place)
            file.seek(content)
            yield stop
            start = stop
        place = file.seek(stop)
    merge(start, end)
