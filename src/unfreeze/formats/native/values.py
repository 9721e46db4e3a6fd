"""Attributes, types and arrays as JSON. An array is a tuple; an object has one key, which says what it holds."""

from __future__ import annotations

import base64
import dataclasses
import math
from collections.abc import Callable, Container, Mapping
from typing import Any

import numpy as np

from unfreeze._util.errors import ModelFileError
from unfreeze.core import dtypes, sizes
from unfreeze.core.body import Body
from unfreeze.core.boxes import Box
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.types import TensorType
from unfreeze.formats.importing.deferred import Recipe
from unfreeze.formats.native.tensors import RESERVED_KEY, Tensors

_RECORDS: dict[str, type] = {"type": TensorType, "box": Box, "recipe": Recipe}
"""The only classes that a file can ask for. A field that is added to one needs a default."""
_TAGS = {record: tag for tag, record in _RECORDS.items()}


def unique(stem: str, taken: Container[str]) -> str:
    name, count = stem, 1
    while name in taken:
        name, count = f"{stem}#{count}", count + 1
    return name


def dtype_name(dtype: DType) -> str:
    return "string" if dtype == dtypes.STRING else dtype.name


def fields_of(record: Any) -> dict[str, Any]:
    """Without those that have their default."""
    given = ((field, getattr(record, field.name)) for field in dataclasses.fields(record))
    return {
        field.name: value for field, value in given if type(value) is not type(field.default) or value != field.default
    }


class Encoder:
    """Arrays and bodies go into tables, so that what was one object comes back as one."""

    def __init__(self, describe_body: Callable[[Body], Any]) -> None:
        self.arrays: list[Any] = []
        self.bodies: list[Any] = []
        self.tensors: dict[str, Array] = {}
        self._describe_body = describe_body
        self._places: dict[int, tuple[int, object]] = {}  # holds each object, so that its id is not used again
        self._nameless: dict[sizes.Symbol, int] = {}

    def encode(self, value: Any, name: str = "") -> Any:
        """`name` is what to call an array in the weights."""
        if isinstance(value, np.generic):
            value = value.item()
        match value:
            case None | bool() | int() | str():
                return value
            case float():
                return value if math.isfinite(value) else {"float": str(value)}
            case complex():
                return {"complex": self.encode((value.real, value.imag))}
            case bytes():
                return {"bytes": base64.b64encode(value).decode()}
            case tuple() if type(value) is tuple:
                return [self.encode(item) for item in value]
            case np.dtype():
                return {"dtype": dtype_name(value)}
            case np.ndarray():
                return {"array": self._place(value, self.arrays, lambda: self._array(value, name))}
            case Body():
                return {"body": self._place(value, self.bodies, lambda: self._describe_body(value))}
            case sizes.Polynomial():
                return {"size": [[factor, *map(self._atom, atoms)] for atoms, factor in value.terms]}
        if type(value) not in _TAGS:
            raise ModelFileError(f"a .ufz file cannot hold a {type(value).__name__}")
        return {_TAGS[type(value)]: self.encode_each(fields_of(value))}

    def encode_each(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.encode(value) for name, value in values.items()}

    def _place(self, value: object, table: list[Any], describe: Callable[[], Any]) -> int:
        if id(value) not in self._places:
            table.append(describe())
            self._places[id(value)] = len(table) - 1, value
        return self._places[id(value)][0]

    def _array(self, array: Array, name: str) -> dict[str, Any]:
        entry = {"dtype": dtype_name(array.dtype), "shape": array.shape}
        if array.dtype == dtypes.STRING:
            return entry | {"strings": self.encode(tuple(array.flat))}
        taken = not name or name == RESERVED_KEY or name in self.tensors
        key = unique(f"{name}#{len(self.arrays)}", self.tensors) if taken else name
        self.tensors[key] = array
        return entry | {"tensor": key}

    def _atom(self, atom: sizes.Atom) -> Any:
        if isinstance(atom, sizes.Symbol):
            return self._nameless.setdefault(atom, len(self._nameless)) if atom.name is None else atom.name
        assert isinstance(atom, sizes.Call)
        return [atom.function, *map(self.encode, atom.args)]


def _at(table: list[Any], place: Any, name: str) -> Any:
    if type(place) is not int or not 0 <= place < len(table):
        raise ValueError(f"expected the place of one of its {len(table)} {name}, got {place!r:.60}")
    return table[place]


def _is_sound(record: Any) -> bool:
    """Nothing later checks a type or a list: engines rely on them."""
    if not isinstance(record, TensorType | Box):
        return True
    if not isinstance(record.dtype, np.dtype) or not isinstance(record.containers, tuple):
        return False
    if any(container not in ("list", "optional") for container in record.containers):
        return False
    if isinstance(record, Box):
        inner = record.dtype, record.containers[1:]
        return (
            bool(record.containers)
            and isinstance(record.items, tuple)
            and all(
                item is None
                or (isinstance(item, np.ndarray | Box) and (item.dtype, TensorType.of(item).containers) == inner)
                for item in record.items
            )
        )
    for entries in (record.sizes, record.contents):
        if entries is not None and not (
            type(entries) is tuple and all(type(x) in (int, sizes.Polynomial) for x in entries)
        ):
            return False
    if any(type(size) is int and size < 0 for size in record.sizes or ()):
        return False
    return record.contents is None or (
        record.can_have_contents and len(record.contents) == math.prod(record.static_shape or ())
    )


class Decoder:
    def __init__(self, arrays: list[Any], tensors: Tensors) -> None:
        self.bodies: list[Body] = []
        self._nameless: dict[int, sizes.Size] = {}
        self._arrays = [self._array(entry, tensors) for entry in arrays]

    def decode(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self.decode, value))
        if not isinstance(value, dict):
            return value
        if len(value) != 1:
            raise ValueError(f"expected a value to have one key, got {value!r:.80}")
        ((tag, content),) = value.items()
        match tag:
            case "float":
                return float(content)
            case "complex":
                return complex(*self.decode(content))
            case "bytes":
                return base64.b64decode(content, validate=True)
            case "dtype":
                return dtypes.as_dtype(str(content))
            case "array":
                return _at(self._arrays, content, "arrays")
            case "body":
                return _at(self.bodies, content, "earlier bodies")
            case "size":
                return sum(sizes.product([int(factor), *map(self._atom, atoms)]) for factor, *atoms in content)
        if tag not in _RECORDS:
            raise ValueError(f"unknown kind of value {tag!r}")
        if not _is_sound(record := _RECORDS[tag](**self.decode_each(content))):
            raise ValueError(f"expected a {tag} whose parts fit, got {content!r:.200}")
        return record

    def decode_each(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.decode(value) for name, value in values.items()}

    def _array(self, entry: Mapping[str, Any], tensors: Tensors) -> Array:
        dtype = dtypes.as_dtype(str(entry["dtype"]))
        if dtype == dtypes.STRING:
            return dtypes.as_array(np.array(self.decode(entry["strings"]), object)).reshape(entry["shape"])
        return tensors.view(entry["tensor"], dtype, entry["shape"])

    def _atom(self, atom: Any) -> sizes.Size:
        if isinstance(atom, str):
            return sizes.symbol(atom)
        if isinstance(atom, int):
            return self._nameless.setdefault(atom, sizes.symbol())
        arguments = self.decode(atom[1:])
        return sizes.Call(atom[0], *arguments).rebuild(arguments)
