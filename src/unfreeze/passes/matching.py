"""The matcher: finds how a variable was computed, by a pattern over ops and traits."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, array_of, graph_of, producer

Kind: TypeAlias = "Trait | Callable[..., Any] | tuple[Kind, ...]"
"""An op, traits of which an op must have one, or several of either."""
Bindings: TypeAlias = dict[Hashable, Any]
"""The variable for each `name` in a pattern, and the node for each `call`."""


def is_a(node: Node, kind: Kind) -> bool:
    if isinstance(kind, tuple):
        return any(is_a(node, item) for item in kind)
    return node.op.has(kind) if isinstance(kind, Trait) else node.op is kind


def way_back(x: Variable, through: Kind) -> list[Variable]:
    """`x`, and the first operands of the ops of kind `through` that lead to it."""
    way = [x]
    while (node := producer(way[-1])) is not None and is_a(node, through):
        way.append(node.inputs[0])
    return way


def source_of(x: Variable, through: Kind) -> Variable:
    return way_back(x, through)[-1]


def made_by(x: Variable, kind: Kind, through: Kind = ()) -> Node | None:
    """The node behind `x`, if it is of this kind."""
    node = producer(source_of(x, through))
    return node if node is not None and is_a(node, kind) else None


def readers_of(x: Variable, through: Kind = ()) -> Iterator[tuple[Node, Variable]]:
    """The nodes that read `x` at last, each with the variable in which it reaches them."""
    for node in graph_of(x).readers(x):
        if is_a(node, through):
            yield from readers_of(node.outputs[0], through)
        else:
            yield node, x


@dataclass(frozen=True, eq=False)
class Pattern:
    """Without a `kind`, any variable matches. A `name` or `call` that occurs twice stands for the same both times."""

    kind: Kind | None = None
    operands: Sequence[Pattern | Either] = ()
    """For the node's first inputs. Those of a commutative op match in either order."""
    name: Hashable = None
    call: Hashable = None
    where: Callable[[Variable], bool] | None = None
    through: Kind = ()
    """Ops that may stand between the variable and the one that matches."""

    def matches(self, x: Variable, bound: Bindings | None = None) -> Iterator[Bindings]:
        """Every way to extend `bound` so that the pattern stands for `x`."""
        x, bound = source_of(x, self.through), bound or {}
        if self.name in bound:
            if bound[self.name] is x:
                yield bound
            return
        node = None if self.kind is None else made_by(x, self.kind)
        if self.kind is not None and (node is None or bound.get(self.call, node) is not node):
            return
        if self.where is not None and not self.where(x):
            return
        bound = bound | {key: item for key, item in ((self.name, x), (self.call, node)) if key is not None}
        if node is None or not self.operands:
            yield bound
            return
        for inputs in (node.inputs, node.inputs[::-1]) if node.op.has(Trait.COMMUTATIVE) else (node.inputs,):
            yield from _all_match(self.operands, inputs, bound)


class Either:
    def __init__(self, *choices: Pattern | Either) -> None:
        self._choices = choices

    def matches(self, x: Variable, bound: Bindings | None = None) -> Iterator[Bindings]:
        for choice in self._choices:
            yield from choice.matches(x, bound)


def _all_match(patterns: Sequence[Pattern | Either], inputs: Sequence[Variable], bound: Bindings) -> Iterator[Bindings]:
    if not patterns:
        yield bound
    elif inputs:
        for extended in patterns[0].matches(inputs[0], bound):
            yield from _all_match(patterns[1:], inputs[1:], extended)


def match(pattern: Pattern | Either, x: Variable) -> Bindings | None:
    return next(pattern.matches(x), None)


ANY = Pattern()


def number(value: float) -> Pattern:
    """A constant whose only element is `value`."""

    def holds(x: Variable) -> bool:
        return x.kind == "constant" and array_of(x).size == 1 and bool(array_of(x).flat[0] == value)

    return Pattern(where=holds, through=Trait.KEEPS_VALUES)
