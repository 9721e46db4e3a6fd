"""Reads a SameDiff graph, and keeps the names of all variables outside branches and loops."""

from __future__ import annotations

import itertools
import json
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util import limits
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes, sizes
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, graph_of, open_body, type_of
from unfreeze.formats.cutting import Cut
from unfreeze.formats.importing.constants import NotConstantError
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.importing.dataflow import Dataflow
from unfreeze.formats.importing.deferred import Recipe, deferred_node
from unfreeze.formats.importing.effects import Cell, Effects, Outcome, Value, token_for, varied_by_iteration
from unfreeze.formats.importing.errors import NodeError, blaming, explaining
from unfreeze.formats.samediff import SameDiffOrigin, arrays, calls, containers, records, training
from unfreeze.formats.samediff.cutting import cut_graph
from unfreeze.formats.samediff.links import LIST_WRITES, Links
from unfreeze.formats.samediff.records import FlatGraph, FlatNode, FlatVariable
from unfreeze.formats.samediff.settings import seeding
from unfreeze.formats.samediff.table import DTYPE_NAMES, dtype_of
from unfreeze.ops.control.lists import list_sizes


def read(path: Path, cut: Cut | None = None) -> GraphData:
    with explaining(f"{str(path)!r} as a SameDiff file"):
        return _build(*containers.unpack(path), cut)


def _build(flat: FlatGraph, values: Mapping[str, Array], cut: Cut | None) -> GraphData:
    limits.require_nodes(len(flat.nodes))
    if cut is not None and {*cut.inputs, *cut.outputs} <= {variable.name for variable in flat.variables}:
        flat, outputs = cut_graph(flat, cut, _own_metadata(flat)[0])
        cut = Cut(cut.inputs, tuple(outputs))
    links = Links(flat)
    try:
        return _Reader(flat, links, values, cut, keep_sizes=True).read()
    except NodeError as error:
        if isinstance(error, NotImplementedError):
            raise
        try:  # ND4J never checks the sizes that placeholders declare
            graph = _Reader(flat, links, values, cut, keep_sizes=False).read()
        except NodeError:
            raise error from None
        message = f"the sizes that the file declares for its placeholders do not fit, so they are left open: {error}"
        warnings.warn(message, stacklevel=6)
        return graph


def translate_deferred(payload: bytes, inputs: list[Variable]) -> list[Variable]:
    node = records.decode(FlatNode, payload)
    if (entry := calls.identify(node)) is None:
        raise OpError(f"the op {node.op_name!r} is not supported")
    return _as_declared(node.output_types, calls.call(entry, node, inputs), graph_of(inputs[0]))


def _as_declared(numbers: Sequence[int], results: Sequence[Any], graph: GraphData) -> list[Variable]:
    """ND4J has a kernel write into arrays of the dtypes that the graph declares."""
    if len(results) < len(numbers):
        raise OpError(f"expected at most {len(results)} outputs, got {len(numbers)}")
    return [
        as_dtype(_variable(result, graph), dtype_of(number) if number in DTYPE_NAMES else None)
        for number, result in zip(numbers, results, strict=False)
    ]


def _variable(item: Any, graph: GraphData) -> Variable:
    if isinstance(item, Variable):
        return item
    return (open_body.get() or graph).literal(np.asarray(item) if isinstance(item, np.generic) else item)


def _own_metadata(flat: FlatGraph) -> tuple[list[str] | None, dict[str, list[Any]], set[str], dict[str, str]]:
    """The outputs, the shapes of the placeholders, the literals and the graph's metadata, if we wrote the file."""
    if (text := dict(zip(flat.metadata_keys, flat.metadata_values, strict=False)).get(records.OWN_KEY)) is None:
        return None, {}, set(), {}
    try:
        own = json.loads(text)
        shapes = {name: list(shape) for name, shape in own["shapes"].items()}
        return list(own["outputs"]), shapes, set(own["literals"]), dict(own.get("metadata", {}))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError(f"its metadata under {records.OWN_KEY!r} is malformed") from None


class _Reader:
    def __init__(
        self, flat: FlatGraph, links: Links, values: Mapping[str, Array], cut: Cut | None, keep_sizes: bool
    ) -> None:
        self.graph = GraphData()
        self._flat, self._links, self._values, self._keep_sizes = flat, links, values, keep_sizes
        self._outputs, self._shapes, self._literals, self.graph.metadata = _own_metadata(flat)
        self._cut = cut or Cut()
        self._outputs = list(self._cut.outputs) or self._outputs

    def read(self) -> GraphData:
        graph, links = self.graph, self._links
        graph.reserved_names = links.variables.keys()
        for variable in links.sources.values():
            with blaming(f"the variable {variable.name!r}"):
                self._declare(variable)
        flow = Dataflow(links.flow_nodes())
        _require_decided(flow)
        walk = flow.start(self)
        for key in filter(flow.is_outermost, flow.nodes):
            walk.outcome(key)
        if self._outputs is None:
            self._outputs = [name for name in links.final_results() if name in graph.variables]
        graph.outputs = [graph.find(name) for name in self._outputs]
        graph.cut_loose = {item for item in graph.unused(graph.of_kind("result")) if item.name not in links.variables}
        graph.reserved_names, graph.relies_on_ranks = (), True
        unchecked = {item.name: item.shape for item in graph.of_kind("placeholder") if item.name not in self._shapes}
        graph.origin = SameDiffOrigin(list(self._flat.losses), unchecked)
        if self._flat.training_config:
            flat = self._flat
            graph.training = training.read(graph, flat.training_config, flat.losses, flat.updater_state)
        return graph

    def _declare(self, variable: FlatVariable) -> None:
        name = variable.name
        array = self._values.get(name) if variable.array is None else arrays.from_flat(variable.array)
        if variable.kind == records.PLACEHOLDER:
            declared = TensorType(dtype_of(variable.dtype), self._shape(variable, array))
            self.graph.add_placeholder(name, self._cut.inputs.get(name) or declared)
        elif array is None:
            raise ValueError("the file holds no value for it")
        else:
            trainable = variable.kind == records.VARIABLE and dtypes.is_float(array.dtype)
            stored = self.graph.add_stored(name, "parameter" if trainable else "constant", array)
            if name in self._literals and not trainable:
                self.graph.literals.add(stored)

    def _shape(self, variable: FlatVariable, example: Array | None) -> tuple[sizes.Size, ...] | None:
        """An empty shape may mean a scalar or any rank, so it leaves the rank open."""
        shape = self._shapes.get(variable.name, variable.shape or (None if example is None else [-1] * example.ndim))
        if shape is None:
            return None
        return tuple(
            size
            if isinstance(size, int) and size >= 0 and self._keep_sizes
            else sizes.symbol(size if isinstance(size, str) else None)
            for size in shape
        )

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        node = self._links.nodes.get(name)
        op_name, label = (node.op_name, f"{node.op_name} node {node.name!r}") if node else ("", repr(name))
        with blaming(label, op_name), self.graph.naming_nodes(node.name if node else name):
            yield

    def publish(self, name: str, outcome: Outcome) -> Outcome:
        values = list(outcome.values)
        for place, (output, value) in enumerate(zip(self._links.outputs.get(name, ()), values, strict=False)):
            if isinstance(value, Variable):
                if value.kind != "result" or value.name in self._links.variables:
                    values[place] = value = ops.identity(value)
                self.graph.rename(value, output.name)
        return Outcome(values, outcome.effects)

    def translate(self, name: str, inputs: list[Value], effects: Effects) -> Outcome:
        if name in self._links.sources:
            return Outcome([self.graph.variables[name]], effects)
        node, op = self._links.nodes[name], self._links.entries[name].name
        if op in ("Assert", "noop"):
            if op == "Assert":
                effects = effects.having(
                    token_for(as_dtype(inputs[0], dtypes.BOOL), f"the assertion {node.name!r} failed")
                )
            return Outcome([_variable(np.array(True), self.graph) for _ in self._links.outputs[name]], effects)
        if op == "identity" and len(inputs) == 1:
            return Outcome(inputs, effects)
        if op.endswith("_list"):
            return self._list_op(name, inputs, effects)
        if any(isinstance(value, Cell) for value in inputs):
            raise NotImplementedError("a tensor array as the input of an op on tensors is not supported")
        inputs = [*(_variable(array, self.graph) for array in calls.leading_constants(node)), *inputs]
        declared = [output.dtype for output in self._links.outputs[name]]
        stream = zlib.crc32(name.encode())
        try:
            with seeding(lambda seed: varied_by_iteration(self.graph.random_seed(seed or stream))):
                results = calls.call(self._links.entries[name], node, inputs)
        except (NotConstantError, UndecidedError):
            node.output_types = declared
            types = tuple(TensorType(dtype_of(number), None) for number in declared)
            results = deferred_node(inputs, recipe=Recipe("samediff", bytes(records.encode(node)), (), types))
        return Outcome(_as_declared(declared, results, self.graph), effects)

    def _list_op(self, name: str, inputs: list[Value], effects: Effects) -> Outcome:
        """ND4J changes a tensor array in place. Here its handle and its flow values are all one cell."""
        node, entry, count = self._links.nodes[name], self._links.entries[name], len(self._links.outputs[name])
        if entry.name == "create_list":
            size = ops.reshape(inputs[0], ()) if inputs else _variable(np.array(0), self.graph)
            items = ops.empty_list(np.zeros((), self._links.item_dtype(name)), size)
            return Outcome([Cell(items, is_reference=False)] * count, effects)
        cell, operands = inputs[0], [value for value in inputs if not isinstance(value, Cell)]
        if not isinstance(cell, Cell):
            raise OpError("expected a tensor array as the first input")
        items = effects.read(cell)
        if entry.name == "clone_list":
            return Outcome([Cell(items, is_reference=False)] * count, effects)
        if entry.name in LIST_WRITES:
            place = min(LIST_WRITES[entry.name], len(operands)) - 1
            operands[place] = as_dtype(operands[place], items.dtype)
            return Outcome([cell] * count, effects.writing([cell], calls.call(entry, node, [items, *operands])))
        if "concat" in node.op_name.lower():
            results = [ops.list_concatenate(items), list_sizes(items)]
        elif entry.name == "gather_list" and type_of(operands[0]).contents == (-1,):  # how SameDiff spells "all"
            results = [ops.list_stack(items)]
        else:
            results = calls.call(entry, node, [items, *operands])
        return Outcome(results[:count], effects)


def _require_decided(flow: Dataflow) -> None:
    for name in flow.siblings:
        for a, b in itertools.permutations(flow.nodes[name].inputs, 2):
            if a != b and flow.conditions_at(a) <= flow.conditions_at(b):
                raise ValueError(
                    f"the file does not say whether {name!r} takes {a[0]!r} or {b[0]!r}, as both can be live at once; "
                    "old releases of SameDiff saved branches without their control dependencies"
                )
