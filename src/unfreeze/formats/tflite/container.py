"""The parts of a `.tflite` file: a flatbuffer, perhaps buffers behind it, and perhaps a zip of attached files."""

from __future__ import annotations

import functools
import io
import zipfile
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

import numpy as np

from unfreeze._util import limits
from unfreeze.core.dtypes import Array
from unfreeze.formats.files import unpacked
from unfreeze.formats.tflite import flat
from unfreeze.formats.tflite.flat import Record

SCHEMA = flat.Schema(resources.files(__package__).joinpath("schema.txt").read_text())
_VERSION = 3
_BEHIND = {
    "Buffer": ("data", "offset", "size"),
    "Operator": ("custom_options", "large_custom_options_offset", "large_custom_options_size"),
}
"""The fields for bytes in the flatbuffer, and for the place and size of bytes behind it. No place is below 2."""


def item_at(items: Sequence[Any], index: int, what: str) -> Any:
    if not 0 <= index < len(items):
        raise ValueError(f"expected the number of one of its {len(items)} {what}, got {index}")
    return items[index]


class LiteFile:
    """Edit `model` and `attachments`, and `encoded` gives the new file."""

    def __init__(self, content: bytes | Array) -> None:
        self.content = np.frombuffer(content, np.uint8)
        decoder = flat.Decoder(SCHEMA, self.content.data)
        self.model = decoder.root("Model")
        self.unknown = decoder.unknown
        if self.model.version != _VERSION:
            raise ValueError(f"expected version {_VERSION} of TensorFlow Lite's schema, got {self.model.version}")
        if not self.model.subgraphs:
            raise ValueError("expected a model with a subgraph, found an empty one")
        limits.require_nodes(sum(len(item.operators) + len(item.tensors) for item in self.model.subgraphs))
        for record, (data, offset, size) in self._stored_behind():
            start, count = getattr(record, offset), getattr(record, size)
            if start + count > self.content.size:
                raise ValueError("a buffer lies beyond its end, so it is cut off")
            setattr(record, data, self.content[start : start + count])

    def _stored_behind(self) -> Iterator[tuple[Record, tuple[str, str, str]]]:
        for record in (*self.model.buffers, *(item for graph in self.model.subgraphs for item in graph.operators)):
            fields = _BEHIND[record.layout.name]
            if getattr(record, fields[1]) > 1:
                yield record, fields

    def subgraph(self, index: int) -> Any:
        return item_at(self.model.subgraphs, index, "subgraphs")

    def buffer(self, index: int) -> Array:
        data: Array = item_at(self.model.buffers, index, "buffers").data if index else np.zeros(0, np.uint8)
        return data

    def add_buffer(self, data: Array) -> int:
        self.model.buffers = [*(self.model.buffers or [SCHEMA.new("Buffer")]), SCHEMA.new("Buffer", data=data)]
        return len(self.model.buffers) - 1

    def op_name(self, operator: Record) -> str:
        code = item_at(self.model.operator_codes, operator.opcode_index, "kinds of op")
        names, number = SCHEMA.choices["BuiltinOperator"], max(code.builtin_code, code.deprecated_builtin_code)
        name = names[number] if 0 <= number < len(names) else f"builtin op {number}"
        return code.custom_code or name if name == "CUSTOM" else name

    @functools.cached_property
    def attachments(self) -> dict[str, bytes]:
        """Such as labels and vocabularies."""
        if b"PK\x05\x06" not in self.content[-(2**16) - 22 :].tobytes():
            return {}
        try:
            archive = zipfile.ZipFile(io.BytesIO(self.content.data))
        except (zipfile.BadZipFile, NotImplementedError):  # weights may look like the end of a zip
            return {}
        try:
            return {name: b"".join(unpacked(archive, name)) for name in archive.namelist()}
        except zipfile.BadZipFile as error:
            raise ValueError(f"an attached file is damaged: {error}") from None

    def encoded(self) -> bytes:
        behind = [(record, fields, getattr(record, fields[0])) for record, fields in self._stored_behind()]
        for record, (data, _, size), array in behind:
            record.present.update({data: None, size: array.size})
        expected_size = self.content.size - sum(array.size for *_, array in behind)
        content = flat.encode(self.model, b"TFL3", max(expected_size, 0))
        if behind:  # their places take the same room whatever they are, so the first encoding tells them
            end = len(content)
            for record, (_, offset, _), array in behind:
                end += -end % flat.ALIGNMENT
                setattr(record, offset, end)
                end += array.size
            content = flat.encode(self.model, b"TFL3", len(content))
            for record, (data, _, _), array in behind:
                content += bytes(-len(content) % flat.ALIGNMENT) + array.tobytes()
                setattr(record, data, array)
        stream = io.BytesIO(content)
        if self.attachments:
            stream.seek(0, io.SEEK_END)
            with zipfile.ZipFile(stream, "w") as archive:  # not compressed, as apps read them in place
                for name, attached in self.attachments.items():
                    archive.writestr(zipfile.ZipInfo(name), attached)
        return stream.getvalue()
