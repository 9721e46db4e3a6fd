"""Translates the nodes of a graph, or of one call of a function, and gives their tensors TensorFlow's names."""

from __future__ import annotations

import functools
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util import limits
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable, graph_of, open_body
from unfreeze.formats.importing.constants import NotConstantError
from unfreeze.formats.importing.deferred import Recipe, deferred_node
from unfreeze.formats.importing.effects import Cell, Effects, Outcome, Value, varied_by_iteration
from unfreeze.formats.importing.errors import blaming
from unfreeze.formats.importing.nodes import Rule
from unfreeze.formats.tensorflow import schemas, signatures
from unfreeze.formats.tensorflow.library import Function, Library, NodeSet
from unfreeze.formats.tensorflow.source import RULES, Source

_DEEPEST_RECURSION = 32
"""Constants may end a recursion before this."""
_DRAWS = re.compile(r"(?!Stateless).*(Random|Multinomial|TruncatedNormal|SampleDistorted)")

STATEFUL_RULES: dict[str, Rule] = {}
"""`(step, *inputs)`, for ops that work with handles, effects or functions. Their inputs need not be variables."""


def stateful(*op_types: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        STATEFUL_RULES.update(dict.fromkeys(op_types, function))
        return function

    return register


@dataclass
class Model:
    """What all calls in one file share."""

    graph: GraphData
    library: Library
    producer: int
    """The version of the GraphDef format."""
    stored_value: Callable[[str], Array | None]
    """The value of the variable that a node of this name holds, if the file has one."""
    renamed: dict[str, str] = field(default_factory=dict)
    """Tensors that go by another name than their node's."""
    sources: dict[tuple[str, str], Variable] = field(default_factory=dict)
    """The constants, placeholders and variables by function and node, made once and outside all branches and loops."""
    cells: dict[Variable, Cell] = field(default_factory=dict)
    named: set[Variable] = field(default_factory=set)


class Step(Source):
    """A node, with all that a stateful rule may use. The rule replaces `effects` with those after the node."""

    def __init__(self, node: Any, translation: Translation, effects: Effects) -> None:
        super().__init__(node, translation.current.literal, functools.partial(translation.seed, node))
        self.translation, self.effects = translation, effects

    def source(self, make: Callable[[GraphData, str], Variable]) -> Variable:
        """A variable of the outermost graph, made the first time that this node is met."""
        model, key = self.translation.model, (self.translation.nodes.name, self.name)
        if key not in model.sources:
            model.sources[key] = make(model.graph, self.translation.free_name(self.name))
        return model.sources[key]

    def call(self, function: str, inputs: Sequence[Value], effects: Effects, label: str = "") -> Outcome:
        scope = f"{self.translation.prefix}{self.name}/{label}{label and '/'}"
        return self.translation.call(self.translation.model.library[function], scope, inputs, effects)


@dataclass(frozen=True)
class Translation:
    model: Model
    nodes: NodeSet
    prefix: str = ""
    callers: tuple[Function, ...] = ()

    @property
    def graph(self) -> GraphData:
        return self.model.graph

    @property
    def current(self) -> GraphData:
        """The graph, or the body of the branch or loop that is being traced."""
        body = open_body.get()
        return body if isinstance(body, GraphData) else self.graph

    def free_name(self, tensor: str) -> str:
        name = self.model.renamed.get(self.prefix + tensor, self.prefix + tensor)
        taken = name in self.graph.variables or (self.prefix and name in self.graph.reserved_names)
        return self.graph.fresh_name(name) if taken else name

    def seed(self, node: Any) -> Variable:
        given = [node.attr[name].i if name in node.attr else 0 for name in ("seed", "seed2")]
        first, second = given if any(given) else (zlib.crc32(self.prefix.encode()), zlib.crc32(node.name.encode()))
        return varied_by_iteration(self.graph.random_seed((first << 32) + second))

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        op_type, full_name = self.nodes.nodes[name].op, self.prefix + name
        with blaming(f"{op_type} node {full_name!r}", op_type), self.current.naming_nodes(full_name):
            yield

    def translate(self, name: str, inputs: list[Value], effects: Effects) -> Outcome:
        node = self.nodes.nodes[name]
        step = Step(node, self, effects)
        if node.op in self.model.library:
            return step.call(node.op, inputs, effects)
        if node.op in STATEFUL_RULES:
            return Outcome(_applied(STATEFUL_RULES[node.op], step, inputs), step.effects)
        return Outcome(self.apply(node, list(map(effects.dereference, inputs))), effects)

    def apply(self, node: Any, inputs: list[Value]) -> list[Value]:
        """Applies a plain rule: now if it can be, and otherwise once the values or ranks that it needs are known."""
        if not all(isinstance(item, Variable) for item in inputs):
            raise NotImplementedError("only tensors are supported as inputs, not handles or formatted text")
        seed = [self.seed(node)] if _DRAWS.match(node.op) else []
        try:
            with self.graph.undoing_on_error():
                source = Source(node, self.current.literal, lambda: seed[0] if seed else self.seed(node))
                return _applied(RULES[node.op], source, inputs)
        except (NotConstantError, UndecidedError):
            recipe = schemas.Node(op=node.op, attr={key: node.attr[key] for key in node.attr if key[0] != "_"})
            types = signatures.output_types(node, inputs[0].dtype)
            payload = recipe.SerializeToString(deterministic=True)
            return list(deferred_node([*inputs, *seed], recipe=Recipe("tensorflow", payload, (), types)))

    def publish(self, name: str, outcome: Outcome) -> Outcome:
        if open_body.get() is not None:
            return outcome
        values = list(outcome.values)
        for index, value in enumerate(values):
            label = f"{name}:{index}" if index else name
            tensor = outcome.effects.dereference(value)
            if isinstance(tensor, Variable) and tensor is not self.model.sources.get((self.nodes.name, label)):
                named = self.name_tensor(tensor, label)
                values[index] = value if isinstance(value, Cell) else named
        return replace(outcome, values=values)

    def name_tensor(self, tensor: Variable, label: str) -> Variable:
        if tensor.kind != "result" or tensor in self.model.named:
            tensor = ops.identity(tensor)
        self.model.named.add(tensor)
        wanted = self.model.renamed.get(self.prefix + label, self.prefix + label)
        return tensor if tensor.name == wanted else tensor.rename(self.free_name(label))

    def call(self, function: Function, scope: str, inputs: Sequence[Value], effects: Effects) -> Outcome:
        """Writes the function's nodes out in place, with `scope` in front of their names."""
        if len(inputs) != len(function.arguments):
            raise ValueError(f"expected {len(function.arguments)} inputs for {function.name!r}, got {len(inputs)}")
        if function in self.callers and len(self.callers) >= _DEEPEST_RECURSION:
            raise NotImplementedError("functions that call themselves are not supported")
        limits.count_pass()
        given = {name: [value] for name, value in zip(function.arguments, inputs, strict=True)}
        walk = function.flow.start(
            Translation(self.model, function, scope, (*self.callers, function)), given, effects.inside()
        )
        outcome = walk.gather(function.results, function.controls)
        return Outcome(outcome.values, outcome.effects.after(effects))


def _applied(rule: Rule, source: Source, inputs: Sequence[Value]) -> list[Value]:
    results = source.apply(rule, inputs)
    return [
        source.literal(item) if isinstance(item, np.ndarray | np.generic) else item
        for item in (results if isinstance(results, tuple | list) else [results])
    ]


def translate_deferred(payload: bytes, inputs: list[Variable]) -> list[Variable]:
    node, graph = schemas.Node.FromString(payload), graph_of(inputs[0])
    if node.op not in RULES:
        raise NotImplementedError(f"the op {node.op} is not supported")
    operands = inputs[:-1] if _DRAWS.match(node.op) else inputs
    return _applied(RULES[node.op], Source(node, graph.literal, lambda: inputs[-1]), operands)
