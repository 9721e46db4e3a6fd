"""Lays a graph over a fresh reading of a file, to find what was edited: the values of constants, or nodes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.body import Body
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.program import value_of
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Node, Variable, array_of, flatten, is_stored, map_operands, producer, type_of
from unfreeze.formats.tflite.translation import Key, Reading
from unfreeze.passes.scores import permutation

_LAYERS = (ops.linear, ops.conv)
"""Their third operand is a bias, which may be left out."""


class Claim(NamedTuple):
    """The graph has `array` where one of the file's operators reads `stored`."""

    stored: Variable
    array: Array
    operator: Key | None
    reader: Node | None
    """The graph's node there."""

    @property
    def is_change(self) -> bool:
        return not are_same(self.array, array_of(self.stored))


def are_same(a: Any, b: Any) -> bool:
    if a is b or not (isinstance(a, np.ndarray) and isinstance(b, np.ndarray)):
        return a is b or bool(a == b)
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes()


class _Pair(NamedTuple):
    ours: Variable
    theirs: Variable
    operator: Key | None = None
    reader: Node | None = None


class Alignment:
    """Where the two differ only in constants, or in how a constant is worked out, `differing` is empty."""

    def __init__(self, graph: GraphData, outputs: Sequence[Variable], reading: Reading) -> None:
        self._graph, self._reading = graph, reading
        self.claims: list[Claim] = []
        self.new_biases: dict[Key, Claim] = {}
        self.differing: dict[Node | Variable, None] = {}
        self._twins = _input_twins(graph, reading.graph)
        self._types = graph.infer_again(graph.nodes, _narrowed(self._twins), {})
        self._varying: set[Variable] = set()
        for item in (graph, reading.graph):
            self._note_varying([*item.of_kind("placeholder"), *item.states], item.nodes)
        self._pending = [_Pair(*pair) for pair in _output_pairs(graph, outputs, reading.graph)]
        seen = set()
        while self._pending:
            pair = self._pending.pop()
            ours, theirs = self._plain(pair.ours), self._plain(pair.theirs)
            if (key := (ours, theirs, None if theirs in self._varying else pair.operator)) not in seen:
                seen.add(key)
                self._visit(pair._replace(ours=ours, theirs=theirs))

    def _note_varying(self, sources: Iterable[Variable], nodes: Iterable[Node]) -> None:
        self._varying.update(sources)
        for node in nodes:
            if not self._varying.isdisjoint(node.inputs):
                self._varying.update(node.outputs)

    def _type(self, x: Variable) -> TensorType:
        return self._types.get(x, type_of(x))

    def _plain(self, x: Variable) -> Variable:
        while (node := producer(x)) is not None:
            shape = self._type(x).static_shape
            is_idle = node.op is ops.broadcast_to and shape is not None
            if node.op is not ops.identity and not (is_idle and shape == self._type(node.inputs[0]).static_shape):
                break
            x = node.inputs[0]
        return x

    def _value(self, x: Variable) -> Array | None:
        if x not in self._varying:
            return array_of(x) if is_stored(x) else value_of(x)
        contents = self._type(x).contents
        is_known = contents is not None and all(isinstance(item, int) for item in contents)
        return self._type(x).contents_array() if is_known and producer(x) is not None else None

    def _visit(self, pair: _Pair) -> None:
        ours, theirs = pair.ours, pair.theirs
        if theirs.kind == "placeholder":
            fits = self._twins.get(theirs) is ours
        elif theirs in self._reading.graph.states:
            if fits := is_stored(ours) and ours in self._graph.states:
                self.claims.append(Claim(theirs, array_of(ours), pair.operator, pair.reader))
                self._pending.append(_Pair(self._graph.states[ours], self._reading.graph.states[theirs]))
        else:
            fits = self._follow(pair) or ((value := self._value(ours)) is not None and self._claim(pair, value))
        if not fits:
            self._give_up(pair)

    def _follow(self, pair: _Pair) -> bool:
        """Goes on to the operands, if the same call makes both."""
        node, model = producer(pair.ours), producer(pair.theirs)
        if node is None or model is None or node.outputs.index(pair.ours) != model.outputs.index(pair.theirs):
            return False
        op, operands, wanted = node.op, node.operands, model.operands
        if op is ops.matmul and model.op is ops.linear:
            op, operands = ops.linear, (*operands, None)
        if op is not model.op or node.attributes.keys() != model.attributes.keys():
            return False
        settings = [(value, model.attributes[name]) for name, value in node.attributes.items()]
        bodies = [(a.program, b.program) for a, b in settings if isinstance(a, Body) and isinstance(b, Body)]
        if not all(isinstance(a, Body) or are_same(a, b) for a, b in settings):
            return False
        if any((len(a.inputs), len(a.outputs)) != (len(b.inputs), len(b.outputs)) for a, b in bodies):
            return False
        if pair.theirs in self._varying or pair.operator is None:
            pair = pair._replace(operator=self._reading.operators.get(model), reader=node)
        if op in _LAYERS and (operands[2] is None) != (wanted[2] is None):
            if not self._match_bias(pair, operands[2], wanted[2], 1 if op is ops.conv else -1):
                return False
            operands, wanted = operands[:2], wanted[:2]
        if op.has(Trait.COMMUTATIVE) and (operands[0] in self._varying) != (wanted[0] in self._varying):
            operands = operands[::-1]
        found = _zipped(operands, wanted)
        if found is None:
            return False
        self._pending += [pair._replace(ours=ours, theirs=theirs) for ours, theirs in found]
        for body, other in bodies:
            self._twins.update(zip(other.inputs, body.inputs, strict=True))
            self._note_varying([*body.inputs, *other.inputs], [*body.nodes, *other.nodes])
            self._pending += map(_Pair, body.outputs, other.outputs)
        return True

    def _match_bias(self, pair: _Pair, ours: Variable | None, theirs: Variable | None, axis: int) -> bool:
        if theirs is not None:
            count = (pair.ours.shape or (None, None))[axis]
            return isinstance(count, int) and self._claim(pair._replace(theirs=theirs), np.zeros(count, theirs.dtype))
        if ours is None or pair.operator is None or (value := self._value(ours)) is None:
            return False
        if value.any():
            self.new_biases[pair.operator] = Claim(pair.theirs, value, pair.operator, pair.reader)
        return True

    def _claim(self, pair: _Pair, value: Array) -> bool:
        """Works out what the file would have to store for `theirs` to have this value."""
        x = pair.theirs
        while x not in self._varying and (node := producer(x)) is not None:
            if node.op is ops.transpose and value.ndim == len(order := permutation(node)):
                x, value = node.inputs[0], value.transpose(np.argsort(order))
            elif node.op is ops.identity or (node.op is ops.cast and _is_widening(node)):
                x, value = node.inputs[0], value.astype(node.inputs[0].dtype)
            elif node.op is ops.where and node.inputs[0] in self._reading.graph.literals:  # a sparse tensor
                x = node.inputs[1]
            else:
                break
        if x in self._varying or not is_stored(x):
            return are_same(self._value(x), value)
        self.claims.append(Claim(x, value, pair.operator, pair.reader))
        return bool(value.dtype == x.dtype)

    def _give_up(self, pair: _Pair) -> None:
        """Notes the nodes up to the next tensors that both have, and goes on from those."""
        known = {item.name: item for item in self._reading.results.values()}
        pending = [producer(pair.ours) or pair.reader or pair.ours]
        while pending:
            if (item := pending.pop()) in self.differing:
                continue
            self.differing[item] = None
            for operand in item.inputs if isinstance(item, Node) and producer(pair.ours) else ():
                if operand.name in known:
                    self._pending.append(_Pair(operand, known[operand.name]))
                elif operand in self._varying and (node := producer(operand)) is not None:
                    pending.append(node)


def _is_widening(cast: Node) -> bool:
    """Of float16 weights, or of an int32 shape."""
    before, after = cast.inputs[0].dtype, cast.outputs[0].dtype
    return dtypes.kind(before) == dtypes.kind(after) and before.itemsize < after.itemsize


def _zipped(ours: Any, theirs: Any) -> list[tuple[Variable, Variable]] | None:
    """The operands side by side, if they are laid out alike."""
    layouts = [map_operands(lambda _: True, side) for side in (ours, theirs)]
    return list(zip(flatten(ours), flatten(theirs), strict=True)) if layouts[0] == layouts[1] else None


def _input_twins(graph: GraphData, read: GraphData) -> dict[Variable, Variable]:
    """For each input of the file, the graph's: by name, or else by place."""
    ours, theirs = graph.of_kind("placeholder"), read.of_kind("placeholder")
    names = {item.name for item in theirs}
    renamed = (item for item in ours if item.name not in names)
    found = {
        item: graph.variables[item.name] if item.name in graph.variables else next(renamed, None) for item in theirs
    }
    return {item: twin for item, twin in found.items() if twin is not None and twin.kind == "placeholder"}


def _narrowed(twins: dict[Variable, Variable]) -> dict[Variable, TensorType]:
    """The file's inputs keep their shapes, so a batch that was widened for training is taken to be as it was."""
    types = {}
    for theirs, ours in twins.items():
        wanted, found = type_of(theirs).sizes, type_of(ours).sizes
        if wanted is None or found is None:
            continue
        pairs = list(zip(wanted, found, strict=False))
        clashes = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
        if clashes or len(wanted) != len(found) or ours.dtype != theirs.dtype:
            raise ValueError(f"expected the input {ours.name!r} to stay {type_of(theirs)}, got {type_of(ours)}")
        if (shape := tuple(a if isinstance(a, int) else b for a, b in pairs)) != found:
            types[ours] = type_of(ours).with_shape(shape)
    return types


def _output_pairs(graph: GraphData, outputs: Sequence[Variable], read: GraphData) -> list[tuple[Variable, Variable]]:
    theirs = read.default_outputs()
    names = [item.name for item in theirs]
    if {item.name for item in outputs} == set(names):
        outputs = [graph.variables[name] for name in names]
    if len(outputs) != len(theirs):
        raise ValueError(f"expected the file's outputs {names}, got {[item.name for item in outputs]}")
    return list(zip(outputs, theirs, strict=True))
