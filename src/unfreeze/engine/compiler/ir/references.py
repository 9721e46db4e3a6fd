"""Names what a program holds, and the constants made from that, so that a blueprint need not hold them itself."""

from __future__ import annotations

import operator
import weakref
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from unfreeze.core import mapped
from unfreeze.core.body import Body
from unfreeze.core.dtypes import Array
from unfreeze.core.op import Op
from unfreeze.core.program import Program
from unfreeze.core.variable import Attributes, Operands, array_of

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


def _spelled(name: Name) -> Hashable:
    """Equal for names that mean the same in one program."""
    if isinstance(name, Recipe):
        return name.function, _spelled(name.arguments)
    if isinstance(name, np.ndarray | np.generic):
        return name.dtype, name.shape, name.tobytes()
    if type(name) in (tuple, list, dict):
        return tuple(map(_spelled, name.items() if isinstance(name, dict) else name))
    return name if isinstance(name, Part) else repr(name)


_shared: weakref.WeakKeyDictionary[Program, MutableMapping[Hashable, Array]] = weakref.WeakKeyDictionary()


class References:
    """A name means the same in every program that was built in the same way, in whatever process."""

    def __init__(self, program: Program) -> None:
        self._things: dict[Part | Recipe, Any] = {Part(number): part for number, part in enumerate(_parts(program))}
        self._names = {id(thing): name for name, thing in self._things.items()}
        self._derived: dict[int, tuple[weakref.ref[Array], Recipe]] = {}
        """By id. Weak, as most are only a stage on the way to a packed weight."""
        self.shared = _shared.setdefault(program, weakref.WeakValueDictionary())
        """What any plan of the program has made with `derive_once`, and still holds."""

    def name(self, thing: Any, keep: bool = True) -> Name:
        """With `keep`, a derived array stays, so that `find` does not make it again."""
        held, recipe = self._derived.get(id(thing), (None, None))
        if held is None or recipe is None or held() is not thing:
            return self._names.get(id(thing)) or _each(lambda item: self.name(item, keep), thing)
        if keep:
            self._things[recipe] = thing
        return recipe

    def find(self, name: Name) -> Any:
        return _found(name, ChainMap({}, self._things))

    def note(self, result: Array, recipe: Recipe) -> None:
        """A small array is its own name, and one that has a name keeps it."""
        if result.size > _LARGEST_LITERAL and self.name(result, keep=False) is result:
            self._derived[id(result)] = weakref.ref(result), recipe


def _made(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """A weight that is mapped from a file need not stay in memory beside what was made of it."""
    result = function(*arguments)
    for argument in arguments:
        if isinstance(argument, np.ndarray) and argument.size > _LARGEST_LITERAL:
            mapped.let_go(argument)
    return result


def _found(name: Name, things: MutableMapping[Part | Recipe, Any]) -> Any:
    if not isinstance(name, Part | Recipe):
        return _each(lambda item: _found(item, things), name)
    if isinstance(name, Recipe) and name not in things:
        things[name] = _made(name.function, _found(name.arguments, things))
    return things[name]


current: ContextVar[References] = ContextVar("references")
"""Those of the program that is being lowered."""


def derive(function: Callable[..., Any], *arguments: Any) -> Array:
    """Computes a constant from others, such that a blueprint can hold the recipe instead."""
    references = current.get()
    result: Array = function(*arguments)
    references.note(result, Recipe(function, references.name(arguments, keep=False)))
    return result


def derive_once(function: Callable[..., Any], *arguments: Any) -> Array:
    """`derive` for a packed weight, of which all the plans of a program share one."""
    references = current.get()
    recipe = Recipe(function, references.name(arguments, keep=False))
    if (result := references.shared.get(key := _spelled(recipe))) is None:
        result = references.shared[key] = _made(function, arguments)
    references.note(result, recipe)
    return result


def fold(op: Op, operands: Operands, attributes: Attributes) -> Sequence[Array]:
    """`derive` for the results of an op."""
    references, results = current.get(), op.evaluate(operands, attributes)
    call = Recipe(_evaluate, references.name((op, operands, dict(attributes)), keep=False))
    for number, result in enumerate(results):
        references.note(result, Recipe(operator.getitem, (call, number)))
    return results


def _evaluate(op: Op, operands: Operands, attributes: Attributes) -> Sequence[Array]:
    return op.evaluate(operands, attributes)
