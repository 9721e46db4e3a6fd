"""Where the tensors of a model that is being saved go: into its file, or into a data file beside it."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import Message

from unfreeze._util.atomic import Save, saving
from unfreeze._util.errors import ModelFileError
from unfreeze._util.wire import varint
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.formats.onnx import protos, tensors

LARGEST_FILE = 2**31 - 2**20
"""Protocol buffers end at 2 GB."""
_SMALL = 1024
"""Bytes. Smaller tensors always stay in the model, where shape inference can read them."""
_TOWARDS_TENSORS = ("graph", "node", "initializer", "attribute", "t", "tensors", "g", "graphs")
_PAGE, _CACHE_LINE = 2**16, 64


def tensors_in(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.TensorProto]:
    for node in protos.all_nodes(nodes):
        for attribute in node.attribute:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        for graph in protos.subgraphs(node):
            yield from graph.initializer


def _content(array: Array) -> memoryview:
    if tensors.bits_of(array.dtype) < 8 or not np.little_endian:
        return memoryview(onnx.numpy_helper.from_array(array).raw_data)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


class Storage:
    """Hands out large tensors without their data, so that building a model copies no weights."""

    def __init__(self) -> None:
        self._arrays: list[Array] = []

    def tensor(self, array: Array, name: str) -> onnx.TensorProto:
        if array.nbytes < _SMALL or array.dtype == dtypes.STRING:
            return onnx.numpy_helper.from_array(array, name)
        tensor = onnx.TensorProto(name=name, dims=array.shape)
        tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor.external_data.add(key="pending", value=str(len(self._arrays)))
        self._arrays.append(array)
        return tensor

    def save(self, model: onnx.ModelProto, path: Path, external: bool | None) -> None:
        pending = []
        for tensor in (*model.graph.initializer, *tensors_in(model.graph.node)):
            if tensor.external_data:
                pending.append((tensor, _content(self._arrays[int(tensor.external_data[0].value)])))
        structure = model.ByteSize() + 256 * len(pending)
        fits = structure + sum(len(content) for _, content in pending) <= LARGEST_FILE
        if structure > LARGEST_FILE or (external is False and not fits):
            raise ModelFileError(
                f"cannot save {str(path)!r}: expected less than 2 GB, which is all that one ONNX file holds"
            )
        with saving(path) as save:
            save.retire_data_files()
            contents = {tensor.external_data[0].value: content for tensor, content in pending}
            if pending and (external or not fits):
                _write_data(pending, save)
            with save.file() as file:
                file.writelines(_pieces(model, contents))


def _pieces(message: Any, contents: dict[str, memoryview]) -> list[bytes | memoryview]:
    """The bytes of a message, with the pending tensors' data spliced in uncopied. It takes the message apart."""
    fields: list[tuple[int, list[bytes | memoryview]]] = []
    if isinstance(message, onnx.TensorProto):
        if message.external_data and message.external_data[0].key == "pending":
            fields.append((message.RAW_DATA_FIELD_NUMBER, [contents[message.external_data.pop().value]]))
    elif not isinstance(message, onnx.NodeProto) or any(tensor.external_data for tensor in tensors_in([message])):
        for field, value in message.ListFields():
            if field.name in _TOWARDS_TENSORS:
                children = [value] if isinstance(value, Message) else value
                fields += [(field.number, _pieces(child, contents)) for child in children]
                message.ClearField(field.name)
    pieces = [message.SerializeToString()]
    for number, parts in fields:
        pieces += [varint(number << 3 | 2) + varint(sum(map(len, parts))), *parts]
    return pieces


def _write_data(pending: list[tuple[onnx.TensorProto, memoryview]], save: Save) -> None:
    """Two files cannot be replaced at once. So the data gets a name of its own, and replacing the model switches."""
    digest, offsets, end = hashlib.sha256(), [], 0
    for _, content in pending:
        offsets.append(end + -end % (_PAGE if len(content) >= 16 * _PAGE else _CACHE_LINE))
        end = offsets[-1] + len(content)
        digest.update(end.to_bytes(8))
        digest.update(content)
    with save.data_file(digest.hexdigest()) as (name, file):
        for (tensor, content), offset in zip(pending, offsets, strict=True):
            file.write(bytes(offset - file.tell()))
            file.write(content)
            tensor.ClearField("external_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": name, "offset": offset, "length": len(content)}.items():
                tensor.external_data.add(key=key, value=str(value))
