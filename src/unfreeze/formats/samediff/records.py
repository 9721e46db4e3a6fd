"""The tables of a `.fb` file. Fields are in slot order, and their annotations say how each is stored."""

from __future__ import annotations

import functools
import struct
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar

import flatbuffers
import numpy as np
from flatbuffers.table import Table

from unfreeze._util import limits

R = TypeVar("R")
Buffer: TypeAlias = bytes | memoryview
Byte: TypeAlias = Annotated[int, "b"]
Int: TypeAlias = Annotated[int, "i"]
Long: TypeAlias = Annotated[int, "q"]
Flag: TypeAlias = Annotated[bool, "?"]
Text: TypeAlias = Annotated[str, "text"]
Bytes: TypeAlias = Annotated[Sequence[int], "[b"]
Ints: TypeAlias = Annotated[Sequence[int], "[i"]
Longs: TypeAlias = Annotated[Sequence[int], "[q"]
Doubles: TypeAlias = Annotated[Sequence[float], "[d"]
Flags: TypeAlias = Annotated[Sequence[bool], "[?"]
Texts: TypeAlias = Annotated[Sequence[str], "texts"]
Skipped: TypeAlias = Annotated[None, "skipped"]

VARIABLE, CONSTANT, ARRAY, PLACEHOLDER = range(4)
SCALAR_OPS, REDUCTIONS, RANDOM, LOGIC = (10, 11), (5, 6, 7, 8, 9, 16, 17), 20, 119
ALL_AXES = 2**31 - 1
OWN_KEY = "unfreeze"
"""The metadata entry for what the format has no field for: the outputs, the names of sizes, and the literals."""


@dataclass(frozen=True)
class IntPair:
    first: Int = 0
    second: Int = 0


@dataclass
class FlatArray:
    shape: Longs = ()
    buffer: Annotated[Buffer, "blob"] = b""
    dtype: Byte = 0
    byte_order: Byte = 0
    chunks: Skipped = None
    total_size: Long = 0
    external_file: Skipped = None
    is_external: Flag = False


@dataclass(eq=False)
class FlatVariable:
    id: Annotated[IntPair | None, "table", IntPair] = None
    name: Text = ""
    dtype: Byte = 0
    shape: Annotated[Sequence[int] | None, "[q"] = None
    array: Annotated[FlatArray | None, "table", FlatArray] = None
    device: Int = 0
    kind: Byte = 0
    control_deps: Texts = ()
    control_dep_for_ops: Texts = ()


@dataclass
class FlatProperty:
    name: Text = ""
    ints: Ints = ()
    longs: Longs = ()
    doubles: Doubles = ()
    arrays: Annotated[Sequence[FlatArray], "tables", FlatArray] = ()
    bools: Flags = ()
    strings: Texts = ()
    shape: Ints = ()


@dataclass(eq=False)
class FlatNode:
    id: Int = 0
    name: Text = ""
    op_type: Byte = 0
    op_number: Long = 0
    properties: Annotated[Sequence[FlatProperty], "tables", FlatProperty] = ()
    old_inputs: Skipped = None
    inputs: Annotated[Sequence[IntPair], "tables", IntPair] = ()
    output_positions: Ints = ()
    t_args: Doubles = ()
    i_args: Longs = ()
    b_args: Flags = ()
    dimensions: Ints = ()
    device: Int = 0
    scope_id: Int = 0
    scope_name: Text = ""
    output_names: Texts = ()
    op_name: Text = ""
    output_types: Bytes = ()
    scalar: Annotated[FlatArray | None, "table", FlatArray] = None
    control_deps: Texts = ()
    variable_control_deps: Texts = ()
    control_dep_for: Texts = ()
    d_args: Bytes = ()
    s_args: Texts = ()

    def setting(self, name: str, default: Any = None) -> Any:
        """The number, text or list in a property."""
        for item in self.properties:
            if item.name == name and (values := item.ints or item.longs or item.doubles or item.bools or item.strings):
                return list(values) if item.shape else values[0]
        return default


@dataclass
class UpdaterState:
    parameter: Text = ""
    keys: Texts = ()
    values: Annotated[Sequence[FlatArray], "tables", FlatArray] = ()


@dataclass
class FlatConfiguration:
    id: Long = 0
    execution_mode: Byte = 0
    profiling_mode: Byte = 0
    output_mode: Byte = 0
    time_statistics: Flag = False


@dataclass
class FlatGraph:
    id: Long = 0
    variables: Annotated[Sequence[FlatVariable], "tables", FlatVariable] = ()
    nodes: Annotated[Sequence[FlatNode], "tables", FlatNode] = ()
    outputs: Skipped = None
    configuration: Annotated[FlatConfiguration | None, "table", FlatConfiguration] = None
    placeholders: Texts = ()
    losses: Texts = ()
    training_config: Text = ""
    updater_state: Annotated[Sequence[UpdaterState], "tables", UpdaterState] = ()
    metadata_keys: Texts = ()
    metadata_values: Texts = ()


_SCALARS = {"b": "Int8", "i": "Int32", "q": "Int64", "?": "Bool"}


@functools.cache
def _layout(record: type) -> list[tuple[int, str, str, Any]]:
    """The slot, name and storage of each field, and the class of the tables that it holds."""
    hints = typing.get_type_hints(record, include_extras=True).items()
    return [(slot, name, hint.__metadata__[0], hint.__metadata__[-1]) for slot, (name, hint) in enumerate(hints)]


class _Allowance:
    """Offsets may lead to one place many times, so a small file could stand for a vast tree."""

    def __init__(self, file_size: int) -> None:
        self._left = limits.GROWTH * file_size

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:  # each further byte may cost hundreds as objects
            limits.reserve(512 * size, "reading the same tables over and over")


def decode(record: type[R], content: Buffer) -> R:
    """Raises ValueError unless all that the root refers to lies within `content`. Blobs are views of it."""
    try:
        return _decode(record, Table(memoryview(content), 0), 0, _Allowance(len(content)))
    except (struct.error, TypeError, IndexError):
        raise ValueError("it refers to data outside itself, so it is cut off, damaged or of another format") from None


def _vector(table: Table, at: int, item_size: int, allowance: _Allowance) -> tuple[int, int]:
    """The start and length of the vector that the offset at `at` leads to."""
    start = table.Indirect(at) + 4
    (length,) = struct.unpack_from("<I", table.Bytes, start - 4)
    if start + length * item_size > len(table.Bytes):
        raise IndexError
    allowance.spend(length * item_size)
    return start, length


def _blob(table: Table, at: int, allowance: _Allowance) -> Any:
    start, length = _vector(table, at, 1, allowance)
    return table.Bytes[start : start + length]


def _decode(record: type[R], parent: Table, at: int, allowance: _Allowance) -> R:
    allowance.spend(64)
    table = Table(parent.Bytes, parent.Indirect(at))
    if struct.unpack_from("<i", table.Bytes, table.Pos)[0] > table.Pos:
        raise IndexError
    fields: dict[str, Any] = {}
    for slot, name, storage, inner in _layout(record):  # type: ignore[arg-type]
        if storage == "skipped" or not (offset := table.Offset(4 + 2 * slot)):
            continue
        at = table.Pos + offset
        if storage in _SCALARS:
            (fields[name],) = struct.unpack_from(f"<{storage}", table.Bytes, at)
        elif storage == "blob":
            fields[name] = _blob(table, at, allowance)
        elif storage == "text":
            fields[name] = str(_blob(table, at, allowance), "utf-8")
        elif storage == "table":
            fields[name] = _decode(inner, table, at, allowance)
        elif storage.startswith("["):
            start, length = _vector(table, at, struct.calcsize(storage[1]), allowance)
            fields[name] = struct.unpack_from(f"<{length}{storage[1]}", table.Bytes, start)
        else:
            start, length = _vector(table, at, 4, allowance)
            fields[name] = [
                str(_blob(table, item, allowance), "utf-8")
                if storage == "texts"
                else _decode(inner, table, item, allowance)
                for item in range(start, start + 4 * length, 4)
            ]
    return record(**fields)


def encode(record: Any, expected_size: int = 0) -> memoryview:
    builder = flatbuffers.Builder(expected_size + 1024)
    builder.Finish(_encode(builder, record))
    return memoryview(builder.Bytes)[builder.Head() :]


def _encode_field(builder: Any, storage: str, value: Any) -> Any:
    if storage == "blob":
        return builder.CreateByteVector(bytes(value))
    if storage == "text":
        return builder.CreateString(value)
    if storage == "table":
        return _encode(builder, value)
    if storage.startswith("["):
        return builder.CreateNumpyVector(np.array(value, storage[1]))
    items = [_encode_field(builder, storage[:-1], item) for item in value]
    builder.StartVector(4, len(items), 4)
    for item in reversed(items):
        builder.PrependUOffsetTRelative(item)
    return builder.EndVector()


def _encode(builder: Any, record: Any) -> Any:
    layout, offsets = _layout(type(record)), {}  # type: ignore[arg-type]
    for slot, name, storage, _ in layout:
        value = getattr(record, name)
        if storage not in _SCALARS and value is not None and (value or value != getattr(type(record), name)):
            offsets[slot] = _encode_field(builder, storage, value)
    builder.StartObject(len(layout))
    for slot, name, storage, _ in layout:
        if storage in _SCALARS:
            getattr(builder, f"Prepend{_SCALARS[storage]}Slot")(slot, getattr(record, name), 0)
        elif slot in offsets:
            builder.PrependUOffsetTRelativeSlot(slot, offsets[slot], 0)
    return builder.EndObject()
