"""Names what a program holds, and the constants made from that, so that a blueprint need not hold them itself."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from unfreeze.core.body import Body
from unfreeze.core.dtypes import Array
from unfreeze.core.op import Op
from unfreeze.core.program import Program
from unfreeze.core.variable import Attributes, Operands, array_of

T = TypeVar("T")
Name: TypeAlias = Any
"""A `Part`, a `Recipe`, plain data, or a tuple, list or dict of names."""

_LARGEST_LITERAL = 64


@dataclass(frozen=True)
class Part:
    """A node, op, body or stored array, by its place in a walk through the program."""

    number: int


@dataclass(frozen=True, eq=False)
class Recipe:
    """What a module's function makes of named arguments, such as a folded or packed weight."""

    function: Callable[..., Any]
    arguments: Name


def _parts(program: Program) -> Iterator[Any]:
    yield from map(array_of, (*program.stored, *program.updates))
    for node in program.nodes:
        yield from (node, node.op)
        for attribute in node.attributes.values():
            if callable(attribute):
                yield attribute
            if isinstance(attribute, Body):
                yield from _parts(attribute.program)


def _each(function: Callable[[Any], Any], thing: Any) -> Any:
    if type(thing) is dict:
        return {key: function(item) for key, item in thing.items()}
    return type(thing)(map(function, thing)) if type(thing) in (tuple, list) else thing


class References:
    """A name means the same in every program that was built in the same way, in whatever process."""

    def __init__(self, program: Program) -> None:
        self._things: dict[Part | Recipe, Any] = {Part(number): part for number, part in enumerate(_parts(program))}
        self._names = {id(thing): name for name, thing in self._things.items()}

    def name(self, thing: Any) -> Name:
        return self._names.get(id(thing)) or _each(self.name, thing)

    def find(self, name: Name) -> Any:
        if isinstance(name, Recipe) and name not in self._things:
            self._things[name] = name.function(*self.find(name.arguments))
        return self._things[name] if isinstance(name, Part | Recipe) else _each(self.find, name)

    def note(self, thing: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        recipe = Recipe(function, self.name(arguments))
        self._things[recipe] = thing
        self._names.setdefault(id(thing), recipe)


current: ContextVar[References] = ContextVar("references")
"""Those of the program that is being lowered."""


def derive(function: Callable[..., T], *arguments: Any) -> T:
    """Computes a constant from others. A blueprint then holds the recipe, unless the result is as small."""
    result = function(*arguments)
    if not isinstance(result, np.ndarray) or result.size > _LARGEST_LITERAL:
        current.get().note(result, function, arguments)
    return result


def evaluated(op: Op, operands: Operands, attributes: Attributes) -> tuple[Array, ...]:
    return tuple(op.evaluate(operands, attributes))
