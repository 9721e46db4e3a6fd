"""A flatbuffer as a tree of records, and back. Every offset is checked, as nothing in the format vouches for one.

A schema is text. `table Name field:type=default ...` lists fields in the order of their slots, with `-` for a retired
one. A type is a NumPy dtype, `string`, a table or a choice, or a vector such as `[int32]`. `choice Name A B ...`
numbers names from 0. A field of such a type holds the table that the field before it names.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

import flatbuffers
import numpy as np

from unfreeze._util import limits

ALIGNMENT = 16
"""Of vectors of bytes, which runtimes read in place as tensors."""
_PACKERS = {
    name: struct.Struct(f"<{code}")
    for name, code in {
        **{"bool": "?", "int8": "b", "uint8": "B", "uint16": "H", "int32": "i", "uint32": "I"},
        **{"int64": "q", "uint64": "Q", "float32": "f"},
    }.items()
}


class Field(NamedTuple):
    slot: int
    type: str
    is_vector: bool
    default: Any


class Layout(NamedTuple):
    name: str
    slots: int
    fields: dict[str, Field]


class Record:
    """A table. A field that the file leaves out reads as its default, which for a vector is empty."""

    def __init__(self, layout: Layout, /, **present: Any) -> None:
        vars(self).update(layout=layout, present=present)

    def __getattr__(self, name: str) -> Any:
        if (value := self.present.get(name)) is not None:
            return value
        if name not in self.layout.fields:
            raise AttributeError(f"{self.layout.name} has no field {name!r}")
        return self.layout.fields[name].default

    def __setattr__(self, name: str, value: Any) -> None:
        self.present[name] = value

    def changed(self, **fields: Any) -> Record:
        return Record(self.layout, **self.present | fields)


class Schema:
    def __init__(self, text: str) -> None:
        self.choices: dict[str, list[str]] = {}
        self.tables: dict[str, Layout] = {}
        for kind, name, *items in map(str.split, text.strip().splitlines()):
            if kind == "choice":
                self.choices[name] = items
            else:
                fields = dict(_field(slot, item) for slot, item in enumerate(items) if item != "-")
                self.tables[name] = Layout(name, len(items), fields)

    def new(self, table: str, /, **fields: Any) -> Record:
        return Record(self.tables[table], **fields)


def _field(slot: int, text: str) -> tuple[str, Field]:
    name, type, *given = text.replace("=", ":").split(":")
    item = type.strip("[]")
    default: Any
    if item != type:
        default = np.zeros(0, item) if item in _PACKERS else ()
    elif item in _PACKERS:
        default = np.array(float(given[0]) if given else 0, item).item()
    else:
        default = "" if item == "string" else None
    return name, Field(slot, item, item != type, default)


class Decoder:
    def __init__(self, schema: Schema, content: memoryview) -> None:
        self._schema, self._content = schema, content
        self._allowance = limits.GROWTH * len(content)
        self.unknown: set[str] = set()
        """The tables that hold more than the schema knows."""

    def root(self, table: str) -> Record:
        """Raises ValueError unless all that it refers to lies within the content. Its vectors are views of that."""
        try:
            return self._table(self._schema.tables[table], self._target(0))
        except (struct.error, IndexError):
            raise ValueError("it refers to data outside itself, so it is cut off or damaged") from None

    def _spend(self, size: int) -> None:
        """Offsets may lead to one place many times, so a small file could stand for a vast tree."""
        self._allowance -= size
        if self._allowance < 0:  # each further byte may cost hundreds as objects
            limits.reserve(512 * size, "reading the same tables over and over")

    def _number(self, type: str, at: int) -> Any:
        if at < 0:
            raise IndexError
        return _PACKERS[type].unpack_from(self._content, at)[0]

    def _target(self, at: int) -> int:
        distance: int = self._number("uint32", at)
        return at + distance

    def _vector(self, at: int, item_size: int) -> tuple[int, int]:
        """Where its items start, and how many there are."""
        start = self._target(at)
        length = self._number("uint32", start)
        if start + 4 + length * item_size > len(self._content):
            raise IndexError
        self._spend(length * item_size)
        return start + 4, length

    def _table(self, layout: Layout, at: int) -> Record:
        self._spend(64)
        directory = at - self._number("int32", at)
        count = max(self._number("uint16", directory) // 2 - 2, 0)
        self._spend(count)
        offsets = struct.unpack_from(f"<{count}H", self._content, directory + 4)
        if any(offsets[layout.slots :]):
            self.unknown.add(layout.name)
        present: dict[str, Any] = {}
        for name, field in layout.fields.items():
            if field.slot >= count or not offsets[field.slot]:
                continue
            type = field.type
            if type in self._schema.choices:
                members, chosen = self._schema.choices[type], present.get(f"{name}_type", 0)
                if chosen >= len(members):
                    self.unknown.add(type)
                if not 0 < chosen < len(members):
                    continue
                type = members[chosen]
            present[name] = self._value(type, field.is_vector, at + offsets[field.slot])
        return Record(layout, **present)

    def _value(self, type: str, is_vector: bool, at: int) -> Any:
        if is_vector and type in _PACKERS:
            start, length = self._vector(at, _PACKERS[type].size)
            return np.frombuffer(self._content, type, length, start)
        if is_vector:
            start, length = self._vector(at, 4)
            return [self._value(type, False, item) for item in range(start, start + 4 * length, 4)]
        if type in _PACKERS:
            return self._number(type, at)
        if type == "string":
            start, length = self._vector(at, 1)
            return str(self._content[start : start + length], "utf-8", "surrogateescape")
        return self._table(self._schema.tables[type], self._target(at))


def encode(root: Record, identifier: bytes, expected_size: int = 0) -> bytearray:
    builder = flatbuffers.Builder(expected_size + 1024)
    builder.Finish(_encode_table(builder, root), identifier)
    return bytearray(builder.Output())


def _encode_table(builder: Any, record: Record) -> Any:
    fields = [(record.layout.fields[name], value) for name, value in record.present.items() if value is not None]
    numbers = [(field, value) for field, value in fields if field.type in _PACKERS and not field.is_vector]
    slots = {field.slot for field, _ in numbers}
    offsets = {field.slot: _encode(builder, field.type, value) for field, value in fields if field.slot not in slots}
    builder.StartObject(record.layout.slots)
    for slot, offset in offsets.items():
        builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
    for field, value in sorted(numbers, key=lambda pair: -_PACKERS[pair[0].type].size):
        getattr(builder, f"Prepend{field.type.title()}Slot")(field.slot, value, field.default)
    return builder.EndObject()


def _encode(builder: Any, type: str, value: Any) -> Any:
    if isinstance(value, Record):
        return _encode_table(builder, value)
    if isinstance(value, str):
        return builder.CreateString(value.encode("utf-8", "surrogateescape"))
    if type in _PACKERS:
        array = np.asarray(value, type)
        if type == "uint8" and array.size:
            builder.Prep(ALIGNMENT, array.size)
        return builder.CreateNumpyVector(array)
    items = [_encode(builder, type, item) for item in value]
    builder.StartVector(4, len(items), 4)
    for item in reversed(items):
        builder.PrependUOffsetTRelative(item)
    return builder.EndVector()
