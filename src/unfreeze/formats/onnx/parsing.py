"""Parses a model file without giving its weights to protobuf, which would copy them twice on the way to an array."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from unfreeze._util.errors import ModelFileError
from unfreeze._util.wire import read_varint
from unfreeze.core.dtypes import Array
from unfreeze.formats import spool
from unfreeze.formats.files import open_file
from unfreeze.formats.onnx import protos

_GRAPH, _NODE, _INITIALIZER, _ATTRIBUTE, _TENSOR = (number << 3 | 2 for number in (7, 1, 5, 5, 5))
"""The tags of these fields of a model, a graph, a node and an attribute."""
_RAW_DATA, _FLOATS, _DOUBLES = (number << 3 | 2 for number in (9, 4, 10))
_LISTED_AS_RAW = {_FLOATS: onnx.TensorProto.FLOAT, _DOUBLES: onnx.TensorProto.DOUBLE}
"""A packed list of these has the same bytes as `raw_data`."""
_LARGE_NODE = 2**14
RawData: TypeAlias = dict[int | str, Array]
"""The bytes of initializers by their place, and those of Constant nodes by the name of their output."""
_FIXED_WIDTHS = {1: 8, 5: 4}


def parse(path: Path) -> tuple[onnx.ModelProto, RawData]:
    """The model without the data of its initializers and large constants, and those bytes."""
    with spool.taking(path.stat().st_size if path.is_file() else 0) as take:
        return _parse(path, take)


def structure(path: Path) -> onnx.ModelProto:
    """`parse` without reading those bytes."""
    return _parse(path, lambda file, size: np.empty(0, np.uint8))[0]


def _parse(path: Path, take: spool.Take) -> tuple[onnx.ModelProto, RawData]:
    model = onnx.ModelProto()
    raw: RawData = {}
    size = 0
    try:
        with open_file(path) as file:
            size = os.fstat(file.fileno()).st_size
            for _, end in _fields(file, size, (_GRAPH,), model):
                model.graph.SetInParent()
                raw |= _read_graph(file, end, model.graph, take)
    except (DecodeError, EOFError, ValueError):
        model.Clear()
    except OSError as error:
        raise ModelFileError(f"cannot read {str(path)!r}: {error.strerror}; expected a model file") from error
    if model.HasField("graph") and model.opset_import:
        return model, raw
    found = "another format, or a damaged or cut-off file" if size else "an empty file"
    raise ModelFileError(f"cannot read {str(path)!r}: expected an ONNX model, found {found}")


def _read_graph(file: BinaryIO, end: int, graph: onnx.GraphProto, take: spool.Take) -> RawData:
    raw: RawData = {}
    for tag, stop in _fields(file, end, (_INITIALIZER, _NODE), graph):
        if tag == _INITIALIZER:
            if (content := _read_tensor(file, stop, graph.initializer.add(), take)) is not None:
                raw[len(graph.initializer) - 1] = content
        else:
            raw |= _read_node(file, stop, graph.node.add(), take)
    return raw


def _read_node(file: BinaryIO, end: int, node: onnx.NodeProto, take: spool.Take) -> RawData:
    start, contents = file.tell(), []
    if end - start >= _LARGE_NODE:
        for _, attribute_end in _fields(file, end, (_ATTRIBUTE,), node):
            attribute = node.attribute.add()
            for _, stop in _fields(file, attribute_end, (_TENSOR,), attribute):
                contents.append(_read_tensor(file, stop, attribute.t, take))
        if all(content is None for content in contents):
            return {}
        if protos.is_constant(node) and len(node.output) == len(contents) == 1 and contents[0] is not None:
            return {node.output[0]: contents[0]}
        file.seek(start)
    node.ParseFromString(file.read(end - start))
    return {}


def _read_tensor(file: BinaryIO, end: int, tensor: onnx.TensorProto, take: spool.Take) -> Array | None:
    """The tensor's data, if that is one run of plain bytes. Other data stays in the message."""
    start, tags = file.tell(), (_RAW_DATA, *_LISTED_AS_RAW)
    runs = [(tag, file.tell(), stop) for tag, stop in _fields(file, end, tags, tensor)]
    if not runs:
        return None
    tag, first, stop = runs[0]
    is_plain = tag == _RAW_DATA or (_LISTED_AS_RAW[tag] == tensor.data_type and not tensor.float_data)
    if runs[1:] or not is_plain:
        file.seek(start)
        tensor.ParseFromString(file.read(end - start))
        return None
    file.seek(first)
    return take(file, stop - first)


def _fields(file: BinaryIO, end: int, wanted: tuple[int, ...], message: Message) -> Iterator[tuple[int, int]]:
    """Stops at the content of each field with a `wanted` tag, and gives its tag and end. Merges the others."""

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
        if tag in wanted:
            merge(start, place)
            file.seek(content)
            yield tag, stop
            start = stop
        place = file.seek(stop)
    merge(start, end)
