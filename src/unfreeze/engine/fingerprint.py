"""A hash of all that the compiler can see of a program, which is the same in every process."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze.core import mapped, sizes
from unfreeze.core.body import Body
from unfreeze.core.dtypes import Array
from unfreeze.core.op import Op
from unfreeze.core.program import Program
from unfreeze.core.registry import OPS
from unfreeze.core.variable import Variable, array_of, map_operands, type_of

_PLAIN = (type(None), bool, int, float, complex, str, bytes, type(...), slice, range)
_NAMELESS = re.compile(r"\?\d+")


class _OpaqueError(Exception):
    """A user's op or function may do something else tomorrow under the same name."""


@functools.cache
def of_the_compiler() -> str:
    """Changes with any edit or upgrade of this package. The version alone would not, in a checkout."""
    root = Path(__file__).parent.parent
    files = sorted(os.path.join(folder, name) for folder, _, names in os.walk(root) for name in names)
    stamps = [(path, (status := os.stat(path)).st_size, status.st_mtime_ns) for path in files if path.endswith(".py")]
    return hashlib.sha256(repr((stamps, sys.version, np.__version__)).encode()).hexdigest()


def of_program(program: Program) -> str | None:
    """None if it has a part that cannot be told by its contents. Names and the values of parameters do not count."""
    try:
        return hashlib.sha256(repr(_Describer().program(program)).encode()).hexdigest()
    except _OpaqueError:
        return None


class _Describer:
    def __init__(self) -> None:
        self._symbols: dict[str, str] = {}
        self._met: dict[int, tuple[int, Any]] = {}
        """By id. A blueprint has one name for an array or body that is there twice, so it matters which are."""

    def program(self, program: Program) -> Any:
        numbers: dict[Variable, int] = {}

        def number(variable: Variable) -> int:
            return numbers.setdefault(variable, len(numbers))

        inputs = [(number(item), item.kind, self._value(type_of(item))) for item in program.inputs]
        stored = [(number(item), self._stored(item)) for item in (*program.stored, *program.updates)]
        nodes = [
            (
                self._value((node.op, node.attributes)),
                map_operands(number, node.operands),
                list(map(number, node.outputs)),
            )
            for node in program.nodes
        ]
        return inputs, stored, nodes, list(map(number, program.roots)), len(program.outputs), len(program.updates)

    def _stored(self, variable: Variable) -> Any:
        array = array_of(variable)
        if variable.kind == "constant":
            return self._value(array)
        return self._earlier(array), repr(array.dtype), array.shape

    def _earlier(self, thing: Any) -> int | None:
        """The place where this very object was met before, if it was."""
        if id(thing) in self._met:
            return self._met[id(thing)][0]
        self._met[id(thing)] = len(self._met), thing
        return None

    def _value(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if isinstance(value, tuple | list):
            return type(value).__name__, *map(self._value, value)
        if isinstance(value, Mapping):
            return {key: self._value(item) for key, item in value.items()}
        if isinstance(value, Op) and OPS.get(value.name) is value:
            return value
        if isinstance(value, np.dtype):
            return value
        if isinstance(value, np.generic):
            return value.dtype, value.tobytes()
        if isinstance(value, sizes.Polynomial):
            return "size", _NAMELESS.sub(self._renumbered, str(value))
        if isinstance(value, np.ndarray | Body):
            if (place := self._earlier(value)) is not None:
                return "again", place
            return self.program(value.program) if isinstance(value, Body) else _contents(value)
        if dataclasses.is_dataclass(value) and type(value).__module__.startswith("unfreeze."):
            fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
            return type(value).__qualname__, self._value(fields)
        raise _OpaqueError

    def _renumbered(self, symbol: re.Match[str]) -> str:
        return self._symbols.setdefault(symbol[0], f"?{len(self._symbols)}")


def _contents(array: Array) -> Any:
    if array.dtype.hasobject:
        raise _OpaqueError
    once = array[tuple(slice(1) if stride == 0 else slice(None) for stride in array.strides)]
    digest = hashlib.sha256(np.ravel(once, order="K").view(np.uint8).data).hexdigest()
    mapped.let_go(array)
    return repr(array.dtype), array.shape, array.strides, digest
