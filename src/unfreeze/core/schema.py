"""An op's signature is its schema: annotations say which arguments are tensors, and of what dtype.

Operands come first and attributes after them. The aliases below are `Any` to a type checker, because one
function serves arrays and variables alike; `ops/__init__.pyi` has the exact types for callers.
"""

from __future__ import annotations

import inspect
import operator
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from unfreeze._util.building import lazy
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Attributes, Operands

_KIND_NAMES = {"b": "bool", "i": "integer", "u": "integer", "f": "float", "c": "complex", "T": "string"}


@dataclass(frozen=True)
class Role:
    """What an op does with one operand."""

    kinds: str = "biufcT"
    shared: bool = True
    """All shared operands of an op have one dtype."""
    use: Literal["data", "sizes", "type"] = "data"
    """A `sizes` operand is a vector such as a shape; of a `type` operand only the dtype and shape are read."""
    learned: bool = True
    """False where a stored tensor in this place is not a weight."""
    form: Literal["tensor", "list", "optional", "any"] = "tensor"
    is_seed: bool = False
    name: str = ""
    many: bool = False
    optional: bool = False

    def check(self, type: TensorType) -> None:
        if self.form not in ("any", type.containers[0] if type.containers else "tensor"):
            raise OpError(f"expected {self.name} to be a {self.form}, got {type}")
        if dtypes.kind(type.dtype) not in self.kinds:
            allowed = " or ".join(dict.fromkeys(_KIND_NAMES[kind] for kind in self.kinds))
            raise OpError(f"expected {self.name} to be of {allowed} dtype, got {type.dtype}; use ops.cast")


Tensor: TypeAlias = Annotated[Any, Role()]
Number: TypeAlias = Annotated[Any, Role("iufc")]
Real: TypeAlias = Annotated[Any, Role("iuf")]
Ordered: TypeAlias = Annotated[Any, Role("biuf")]
Inexact: TypeAlias = Annotated[Any, Role("fc")]
Complex: TypeAlias = Annotated[Any, Role("c")]
Text: TypeAlias = Annotated[Any, Role("T")]
Integer: TypeAlias = Annotated[Any, Role("iu")]
Float: TypeAlias = Annotated[Any, Role("f")]
Exponent: TypeAlias = Annotated[Any, Role("iufc", learned=False)]
Statistic: TypeAlias = Annotated[Any, Role("f", learned=False)]
Mask: TypeAlias = Annotated[Any, Role("b", shared=False)]
Indices: TypeAlias = Annotated[Any, Role("iu", shared=False)]
Sizes: TypeAlias = Annotated[Any, Role("iu", shared=False, use="sizes")]
Like: TypeAlias = Annotated[Any, Role(shared=False, use="type", learned=False)]
Seed: TypeAlias = Annotated[Any, Role("iu", shared=False, is_seed=True)]
"""An integer variable is used as it is. An int or None starts a stream that moves on with each run of the graph."""
TensorList: TypeAlias = Annotated[Any, Role(form="list")]
Maybe: TypeAlias = Annotated[Any, Role(form="optional")]
Item: TypeAlias = Annotated[Any, Role(form="any")]
Template: TypeAlias = Annotated[Any, Role(shared=False, use="type", learned=False, form="any")]
"""A tensor or container of which only the shapes are read."""
Anything: TypeAlias = Annotated[Any, Role(shared=False, form="any")]

DTypeLike: TypeAlias = Annotated[Any, "dtype"]
Axes: TypeAlias = int | Sequence[int] | None


def _role(annotation: Any) -> Role | None:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return args[1] if isinstance(args[1], Role) else None
    if origin in (typing.Union, types.UnionType) and (role := _role(args[0])):
        return replace(role, optional=True)
    if origin is Sequence and (role := _role(args[0])):
        return replace(role, many=True)
    return None


def _converter(annotation: Any) -> Callable[[Any], Any]:
    """A function that turns a value into a hashable one of the annotated type, or raises TypeError or ValueError."""
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return dtypes.as_dtype
    if origin is Sequence:
        item = _converter(args[0])
        return lambda value: tuple(map(item, value))
    if origin in (typing.Union, types.UnionType):
        return _first_of([_converter(arg) for arg in args], type(None) in args)
    if origin is Literal:
        return lambda value: args[args.index(value)]
    if annotation is int:
        return operator.index
    accepted: Any = {bool: bool | np.bool_, float: int | float | np.integer | np.floating}.get(annotation, annotation)

    def exact(value: Any) -> Any:
        if not isinstance(value, accepted):
            raise TypeError
        return annotation(value) if annotation in (bool, float, str) else value

    return exact


def _is_plain(annotation: Any) -> bool:
    origin, args = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (Sequence, typing.Union, types.UnionType):
        return all(map(_is_plain, args))
    return origin in (Annotated, Literal) or annotation in (bool, int, float, str, type(None))


def _first_of(converters: list[Callable[[Any], Any]], takes_none: bool) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if value is None and takes_none:
            return None
        for converter in converters:
            try:
                return converter(value)
            except (TypeError, ValueError):
                continue
        raise TypeError

    return convert


class Schema:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._parameters = inspect.signature(function).parameters
        self.defaults = {name: p.default for name, p in self._parameters.items() if p.default is not p.empty}
        self._positional = [name for name, p in self._parameters.items() if p.kind is not p.KEYWORD_ONLY]
        hints = typing.get_type_hints(function, include_extras=True)
        self.returns_many = typing.get_origin(hints["return"]) is tuple
        self.roles: list[Role] = []
        self._converters: dict[str, Callable[[Any], Any]] = {}
        for name in self._parameters:
            if role := _role(hints[name]):
                assert not self._converters, f"{function.__name__}: operands must come before attributes"
                self.roles.append(replace(role, name=name))
            else:
                self._converters[name] = _converter(hints[name])
        self.has_plain_attributes = all(_is_plain(hints[name]) for name in self._converters)
        """Whether they are numbers, strings, dtypes and tuples of those."""

    @lazy
    def _names(self) -> set[str]:
        return set(self._parameters)

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Operands, Attributes]:
        """Splits the arguments of a call into raw operands and checked attributes."""
        if not (kwargs or self._converters) and len(args) == len(self._positional) == len(self.roles):
            return tuple(args), {}
        given = dict(zip(self._positional, args, strict=False))
        values = self.defaults | given | kwargs
        if len(args) > len(given) or values.keys() != self._names or not given.keys().isdisjoint(kwargs):
            got = ", ".join([f"{len(args)} by position", *kwargs])
            raise OpError(f"expected the arguments ({', '.join(self._parameters)}), got {got}")
        attributes = {}
        for name, convert in self._converters.items():
            try:
                attributes[name] = convert(values[name])
            except (TypeError, ValueError):
                expected = str(self._parameters[name].annotation).replace("Axes", "an int, a sequence of ints or None")
                raise OpError(
                    f"expected {name} to be {expected.replace('DTypeLike', 'a dtype')}, got {values[name]!r}"
                ) from None
        return tuple([values[role.name] for role in self.roles]), attributes

    def paired(self, operands: Operands) -> list[tuple[Role, Any]]:
        """Each item of `operands`, flat, with its role."""
        return [
            (role, item)
            for role, entry in zip(self.roles, operands, strict=True)
            if entry is not None
            for item in (entry if role.many else (entry,))
        ]
