"""Reads Java's object serialisation as plain data. No class is looked up, and nothing is run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from unfreeze.formats.samediff.arrays import Cursor
from unfreeze.formats.samediff.records import Buffer

_NULL, _REFERENCE, _CLASS, _OBJECT, _STRING, _BLOCK, _END = 0x70, 0x71, 0x72, 0x73, 0x74, 0x77, 0x78
_FIRST_HANDLE, _WRITES_MORE = 0x7E0000, 1
_SIZES = {"B": 1, "Z": 1, "C": 2, "S": 2, "I": 4, "F": 4, "J": 8, "D": 8}


@dataclass(eq=False)
class JavaObject:
    fields: dict[str, Any] = field(default_factory=dict)
    """A primitive is given as the signed integer with its bits."""
    extras: list[Any] = field(default_factory=list)
    """The objects that its class wrote after the fields: for a map, each key and then its value."""


@dataclass(eq=False)
class _Class:
    flags: int = 0
    fields: list[tuple[str, str]] = field(default_factory=list)
    lineage: tuple[_Class, ...] = ()
    """From the topmost superclass down to this one."""


class _Stream(Cursor):
    def __init__(self, content: Buffer) -> None:
        super().__init__(content)
        self._handles: list[Any] = []

    def _remember(self, item: Any) -> Any:
        self._handles.append(item)
        return item

    def item(self) -> Any:
        tag = self.number("B")
        if tag == _NULL:
            return None
        if tag == _STRING:
            return self._remember(self.text())
        if tag == _REFERENCE and 0 <= (handle := self.number(">I") - _FIRST_HANDLE) < len(self._handles):
            return self._handles[handle]
        if tag == _CLASS:
            return self._class()
        if tag == _OBJECT and isinstance(described := self.item(), _Class):
            return self._object(described)
        raise ValueError(f"expected only objects and strings in the Java stream, got a bad item with the tag {tag:#x}")

    def _extras(self) -> list[Any]:
        items = []
        while self.rest[:1] != bytes([_END]):
            if self.rest[:1] == bytes([_BLOCK]):
                self.take(self.take(2)[1])
            else:
                items.append(self.item())
        self.take(1)
        return items

    def _class(self) -> _Class:
        self.text(), self.take(8)  # its name and version
        described: _Class = self._remember(_Class(self.number("B")))
        for _ in range(self.number(">H")):
            described.fields.append((code := chr(self.number("B")), self.text()))
            if code not in _SIZES:
                self.item()  # the name of the field's class
        self._extras()
        parent = self.item()
        described.lineage = (*(parent.lineage if isinstance(parent, _Class) else ()), described)
        return described

    def _object(self, described: _Class) -> JavaObject:
        result: JavaObject = self._remember(JavaObject())
        for level in described.lineage:
            for code, name in level.fields:
                is_primitive = code in _SIZES
                result.fields[name] = (
                    int.from_bytes(self.take(_SIZES[code]), signed=True) if is_primitive else self.item()
                )
            if level.flags & _WRITES_MORE:
                result.extras += self._extras()
        return result


def read_object(content: Buffer) -> Any:
    """A JavaObject, a string or None. Raises ValueError for anything else."""
    stream = _Stream(content)
    if bytes(stream.take(4)) != b"\xac\xed\x00\x05":
        raise ValueError("expected a serialised Java object")
    return stream.item()
