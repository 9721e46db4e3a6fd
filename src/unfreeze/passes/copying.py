"""Builds the nodes of one graph again in another: to extract a part, to join two, or to change dtypes."""

from __future__ import annotations

import copy
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError, OpError
from unfreeze.core import assumptions, dtypes, mapped, pickling, sizes
from unfreeze.core.body import Body
from unfreeze.core.boxes import Box
from unfreeze.core.dtypes import DType
from unfreeze.core.eager import EagerValues
from unfreeze.core.graph import Derivation, GraphData
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Node, Variable, array_of, graph_of, is_stored, map_operands, producer, type_of
from unfreeze.core.walk import leaves, nodes_between

_PLAIN_ATTRIBUTES = (bool, int, float, complex, str, bytes, type(None), np.dtype, np.generic, np.ndarray, Body)


def _same(dtype: DType) -> DType:
    return dtype


class _Transplant:
    def __init__(
        self,
        source: GraphData,
        target: GraphData,
        prefix: str = "",
        dtype: Callable[[DType], DType] = _same,
    ) -> None:
        self.twins: dict[Variable, Variable] = {}
        self._source, self._target, self._prefix, self._dtype = source, target, prefix, dtype
        self._nodes: dict[Node, Node] = {}
        self._copied_sizes: dict[int, Any] = {}

    def _name(self, variable: Variable) -> str:
        """Only a name that nobody chose may change to avoid a clash."""
        name, stem = (
            self._prefix + variable.name,
            "literal" if producer(variable) is None else producer(variable).op.name,
        )
        if name not in self._target.variables:
            return name
        if variable not in self._source.literals and not re.fullmatch(rf"(.*/)?{stem}(_\d+)?", variable.name):
            raise GraphError(f"both graphs have a variable named {name!r}; give a scope for the names of the second")
        return self._target.fresh_name(name)

    def _converted(self, variable: Variable, array: Any) -> Any:
        dtype = self._dtype(variable.dtype)
        if isinstance(array, Box):
            items = [None if item is None else self._converted(variable, item) for item in array.items]
            return replace(array, dtype=dtype, items=tuple(items))
        try:
            return np.array(dtypes.convert(array, dtype), order="C")
        except ValueError as error:
            raise GraphError(f"cannot convert {variable.name!r}: {error}") from None

    def add_placeholder(self, variable: Variable) -> None:
        declared = type_of(variable)
        if variable.kind == "placeholder":
            shape = copy.deepcopy(declared.sizes, self._copied_sizes)  # which renews the nameless symbols
        else:  # a formula over other sizes is nothing that a feed can be held to
            shape = declared.sizes and tuple(map(_declarable, declared.sizes))
        type = TensorType(self._dtype(variable.dtype), shape, containers=declared.containers)
        self.twins[variable] = twin = self._target.add_placeholder(self._name(variable), type)
        if self._target.eager is not None and self._source.eager is not None:
            self._target.eager.examples[twin] = self._converted(variable, self._source.eager._value(variable))

    def add_leaves(self, variables: Iterable[Variable]) -> None:
        target = self._target
        for variable in variables:
            if variable in self.twins:
                continue
            if variable is self._source.run_counter:
                self._add_run_counter(variable)
            elif not is_stored(variable):
                self.add_placeholder(variable)
            else:
                mapped.require_unchanged([array_of(variable)])
                array = self._converted(variable, array_of(variable))
                if variable.kind == "parameter" and not dtypes.is_float(array.dtype):
                    raise GraphError(f"expected the parameter {variable.name!r} to stay a float, got {array.dtype}")
                self.twins[variable] = target.add_stored(self._name(variable), variable.kind, array)

    def _add_run_counter(self, counter: Variable) -> None:
        target = self._target
        if target.run_counter is None:
            target.run_counter = target.add_placeholder(target.fresh_name(counter.name), type_of(counter))
            target.unseeded = itertools.count(pickling.position(self._source.unseeded))
            self.twins[counter] = target.run_counter
        else:  # each graph numbers its random streams from the start, so sharing the counter would repeat them
            self.twins[counter] = target.random_seed(None)

    def add_nodes(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            operands = map_operands(self.twins.__getitem__, node.operands)
            attributes = {key: self._attribute(value) for key, value in node.attributes.items()}
            converts = any(self._dtype(item.dtype) != item.dtype for item in (*node.inputs, *node.outputs))
            if converts and (node.op.name == "bitcast" or not _is_plain(tuple(attributes.values()))):
                raise GraphError(f"cannot convert the dtypes of {node}; build it in the dtype that you want")
            try:
                with self._target.naming_nodes(node.name and self._prefix + node.name):
                    results = self._target.apply(node.op, operands, attributes)
            except OpError as error:
                raise GraphError(f"{node} does not take its new inputs: {error}") from None
            self._nodes[node] = self._target.nodes[-1]
            for variable, twin in zip(node.outputs, results, strict=True):
                if variable not in self.twins:
                    if twin.dtype != self._dtype(variable.dtype):  # the op decides its result's dtype by itself
                        twin = ops.cast(twin, self._dtype(variable.dtype))
                    self._target.rename(twin, self._name(variable))
                    self.twins[variable] = twin

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Body) and self._dtype is not _same:
            program = value.program
            inner = _Transplant(graph_of(program.outputs[0]), GraphData(), dtype=self._dtype)
            inner.add_all([*program.inputs, *program.stored], program.nodes)
            return Body(*([inner.twins[item] for item in side] for side in (program.inputs, program.outputs)))
        return self._dtype(value) if isinstance(value, np.dtype) else value

    def add_all(self, variables: Iterable[Variable], nodes: Sequence[Node]) -> None:
        source, target = self._source, self._target
        given, reserved = set(self.twins), target.reserved_names
        target.reserved_names = {self._prefix + name for name in source.variables}
        try:
            self.add_leaves(variables)
            self.add_nodes(nodes)
        finally:
            target.reserved_names = reserved
        for marks, copies in (
            (source.literals, target.literals),
            (source.baked, target.baked),
            (source.cut_loose, target.cut_loose),
        ):
            copies.update(_images(marks - given, self.twins))
        for item in list(source.derivations):
            if derived := _images(item.nodes, self._nodes):
                target.derivations.append(
                    Derivation(derived, _images(item.sources, self._nodes), _images(item.wrt, self.twins))
                )
        target.relies_on_ranks |= source.relies_on_ranks


def _images(items: Iterable[Any], mapping: Mapping[Any, Any]) -> set[Any]:
    return {mapping[item] for item in items if item in mapping}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, _PLAIN_ATTRIBUTES)


def _declarable(size: sizes.Size) -> sizes.Size:
    atom = sizes.as_atom(size)
    return size if isinstance(size, int) else sizes.symbol(atom.name if isinstance(atom, sizes.Symbol) else None)


def _empty_like(source: GraphData) -> GraphData:
    target = GraphData()
    target.metadata = dict(source.metadata)
    # What an ONNX origin says about single nodes holds for the source's own nodes only.
    target.origin = {name: copy.copy(origin) for name, origin in source.origin.items()}
    target.origin.get("onnx", {}).update(nodes=[], constant_nodes={})
    if source.eager is not None:
        target.eager = EagerValues(target)
    return target


def _sources(graph: GraphData) -> list[Variable]:
    return [variable for variable in graph.variables.values() if producer(variable) is None]


def extract(source: GraphData, outputs: Sequence[Variable], inputs: Sequence[Variable]) -> GraphData:
    target = _empty_like(source)
    transplant, nodes = _Transplant(source, target), nodes_between(inputs, outputs)
    for variable in dict.fromkeys(inputs):
        source.require_changeable(variable)
        transplant.add_placeholder(variable)
    needed = set(leaves(nodes, outputs))
    transplant.add_all([variable for variable in _sources(source) if variable in needed], nodes)
    target.outputs = [transplant.twins[variable] for variable in outputs]
    return target


def convert(source: GraphData, wanted: Any) -> GraphData:
    floats: DType | None = None
    try:
        if isinstance(wanted, Mapping):
            table = {dtypes.as_dtype(old): dtypes.as_dtype(new) for old, new in wanted.items()}
        elif dtypes.is_float(new := dtypes.as_dtype(wanted)):
            table, floats = {}, new
        else:
            raise ValueError(f"expected a float dtype, or a mapping from old dtypes to new ones, got {new}")
    except ValueError as error:
        raise GraphError(f"astype: {error}") from None
    if source.run_counter is not None and dtypes.INT64 in table:
        raise GraphError("cannot convert int64 in a graph with random ops, whose seeds need all 64 bits")
    target = _empty_like(source)

    def converted(dtype: DType) -> DType:
        return floats if floats is not None and dtypes.is_float(dtype) else table.get(dtype, dtype)

    transplant = _Transplant(source, target, dtype=converted)
    transplant.add_all(_sources(source), source.nodes)
    target.outputs = source.outputs and [transplant.twins[variable] for variable in source.outputs]
    return target


def join(target: GraphData, source: GraphData, connections: Mapping[Variable, Variable], scope: str) -> list[Variable]:
    for placeholder, variable in connections.items():
        _require_stands_for(variable, placeholder)
    outputs = source.default_outputs()
    transplant = _Transplant(source, target, target.scope + (scope and f"{scope}/"))
    transplant.twins.update(connections)
    with target.undoing_on_error():
        transplant.add_all(_sources(source), list(source.nodes))
    results = [transplant.twins[variable] for variable in outputs]
    if target.outputs is not None:
        target.outputs = [item for item in target.outputs if item not in connections.values()] + results
    return results


def _require_stands_for(variable: Variable, placeholder: Variable) -> None:
    if placeholder.kind != "placeholder":
        raise GraphError(f"expected to connect a placeholder of the other graph, got {placeholder!r}")
    graph_of(placeholder).require_changeable(placeholder)
    have, want = type_of(variable), type_of(placeholder)
    fits = (have.dtype, have.containers) == (want.dtype, want.containers)
    if fits and want.sizes is not None:
        fits = have.sizes is not None and have.ndim == want.ndim
        fits = fits and all(
            assumptions.are_equal(a, b) is not False for a, b in zip(have.shape, want.shape, strict=True)
        )
    if not fits:
        raise GraphError(f"expected {want} for the input {placeholder.name!r}, got {variable!r}")
