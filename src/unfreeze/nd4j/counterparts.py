"""Finds the TensorFlow and ONNX ops that correspond to an ND4J op, by asking the importers' own rules.

Each rule and kernel is applied to a few stock inputs. Two correspond if they build the same expression of our ops.
Many need attributes to build anything, so a name that differs only in spelling counts too, unless the two are seen to
build unrelated expressions.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from unfreeze.core.graph import GraphData
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, producer
from unfreeze.formats.onnx import import_rules
from unfreeze.formats.samediff import catalogue, table
from unfreeze.formats.tensorflow import reader, schemas, source

Builder: TypeAlias = Callable[[GraphData, list[Variable]], Any]

_FLOATS, _INTEGERS, _BOOLS = (TensorType(np.dtype(name), (3, 3)) for name in ("float32", "int32", "bool"))
_AXIS, _COUNT, _ROWS = np.array(1, np.int32), np.array(3, np.int32), np.arange(3, dtype=np.int32)
_STOCK_INPUTS: Sequence[Sequence[Any]] = (
    *([type] * count for type in (_FLOATS, _INTEGERS, _BOOLS) for count in (1, 2)),
    [_FLOATS] * 3,
    [_BOOLS, _FLOATS, _FLOATS],
    [_FLOATS, _AXIS],
    [_FLOATS, _ROWS],
    [_FLOATS, _ROWS, _COUNT],
    [_FLOATS, _ROWS, _FLOATS],
    [_FLOATS, _ROWS[:, None], _FLOATS],
    [TensorType(np.dtype("float32"), (2, 3, 3, 3)), _ROWS[1:]],
)
_PLUMBING = {"identity", "cast", "reshape", "expand_dims", "squeeze", "broadcast_to"}
_OPSET = 21
_WORDS = re.compile(r"\d[dD]|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")


def _spellings(name: str) -> set[str]:
    """Without case, separators, versions and ND4J's "2d" and "new", and in any order unless it names a direction."""
    words = [word.lower() for word in _WORDS.findall(re.sub(r"(_?[vV]\d|new)$", "", name))]
    unordered = sorted(words) if {"to", "2"}.isdisjoint(words) else words
    return {"".join(words), "".join(unordered), re.sub(r"(?<=pool)2d$", "", "".join(words))}


class _Expression:
    """What was built from the inputs, less the ops that only convert or rearrange."""

    def __init__(self, inputs: list[Variable], results: Any) -> None:
        self.ops: set[str] = set()
        self._keys: dict[Variable, Hashable] = {item: place for place, item in enumerate(inputs)}
        self.key = tuple(map(self._key, results if isinstance(results, list | tuple) else [results]))

    def _key(self, value: Any) -> Hashable:
        if not isinstance(value, Variable):
            return None
        if value not in self._keys and (node := producer(value)) is not None:
            if node.op.name in _PLUMBING:
                return self._key(node.inputs[0])
            self.ops.add(node.op.name)
            settings = tuple(repr(item) for name, item in node.attributes.items() if name != "keepdims")
            operands = tuple(map(self._key, node.inputs))
            self._keys[value] = hash((node.op.name, node.outputs.index(value), settings, operands))
        return self._keys.get(value)


class _Profile:
    def __init__(self, names: Sequence[str], build: Builder) -> None:
        self._spellings, self._build = set().union(*map(_spellings, names)), build
        self._expression = functools.cache(self._apply)

    def _apply(self, number: int) -> _Expression | None:
        graph = GraphData()
        inputs = [
            graph.literal(item) if isinstance(item, np.ndarray) else graph.add_placeholder(f"input_{place}", item)
            for place, item in enumerate(_STOCK_INPUTS[number])
        ]
        with suppress(Exception):  # most inputs do not fit most ops, which say so in many ways
            if (expression := _Expression(inputs, self._build(graph, inputs))).ops:
                return expression
        return None

    def _pairs(self, other: _Profile) -> Iterator[tuple[_Expression, _Expression]]:
        for number in range(len(_STOCK_INPUTS)):
            if (ours := self._expression(number)) and (theirs := other._expression(number)):
                yield ours, theirs

    def first_ops(self) -> set[str] | None:
        return next((found.ops for number in range(len(_STOCK_INPUTS)) if (found := self._expression(number))), None)

    def corresponds_to(self, other: _Profile) -> bool:
        if self._spellings & other._spellings:
            related = [bool(ours.ops & theirs.ops) for ours, theirs in self._pairs(other)]
            return any(related) or not related
        alike = (ours.key == theirs.key for ours, theirs in self._pairs(other))
        return next(alike, False) and all(alike)


def _build_tensorflow(op_type: str, graph: GraphData, inputs: list[Variable]) -> Any:
    node = source.Source(schemas.Node(op=op_type), graph.literal, lambda: graph.random_seed(0))
    return source.RULES[op_type](node, *inputs)


def _build_onnx(op_type: str, graph: GraphData, inputs: list[Variable]) -> Any:
    scope: Any = SimpleNamespace(trace=graph, opset=lambda domain: _OPSET, seed=graph.random_seed)
    return import_rules.RULES["", op_type](import_rules.Source(scope, "", op_type, {}, ["output"]), *inputs)


@functools.cache
def _foreign_profiles() -> list[dict[str, _Profile]]:
    import_rules.lookup("", "Identity")  # which fills the table
    onnx = [op_type for domain, op_type in import_rules.RULES if not domain]
    return [
        {name: _Profile([name], functools.partial(build, name)) for name in sorted(names)}
        for names, build in ((reader.supported_ops(), _build_tensorflow), (onnx, _build_onnx))
    ]


def ops_built_by(framework: str, name: str) -> set[str] | None:
    """Our ops that a "TensorFlow", "ONNX" or "ND4J" op becomes for stock inputs. None if it takes none of those."""
    if framework == "ND4J":
        entry = catalogue.find(name)
        kernel = entry and table.lookup(entry)
        profile = _Profile([name], lambda graph, inputs: kernel(inputs, {})) if kernel else None
    else:
        profile = _foreign_profiles()[framework == "ONNX"].get(name)
    return None if profile is None else profile.first_ops()


@functools.cache
def find(entry: catalogue.Entry, kernel: table.Kernel) -> tuple[tuple[str, ...], ...]:
    """The names in TensorFlow, and those in ONNX."""
    ours = _Profile([entry.name, *entry.aliases], lambda graph, inputs: kernel(inputs, {}))
    return tuple(
        tuple(name for name, theirs in profiles.items() if ours.corresponds_to(theirs))
        for profiles in _foreign_profiles()
    )
