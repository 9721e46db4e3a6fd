"""The copier, which builds the nodes of one graph again in another, and the copies that are made with it."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError, OpError
from unfreeze.core import assumptions, dtypes, editing, mapped, pickling, sizes
from unfreeze.core.body import Body
from unfreeze.core.boxes import Box
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.eager import EagerValues
from unfreeze.core.graph import Derivation, GraphData
from unfreeze.core.types import TensorType
from unfreeze.core.variable import (
    Attributes,
    Node,
    Variable,
    array_of,
    graph_of,
    is_stored,
    is_unnamed,
    map_operands,
    producer,
    type_of,
)
from unfreeze.core.walk import leaves, nodes_between

_PLAIN_ATTRIBUTES = (bool, int, float, complex, str, bytes, type(None), np.dtype, np.generic, np.ndarray, Body)


def _same(dtype: DType) -> DType:
    return dtype


class Copier:
    """Types are inferred anew. Names get `prefix`, and every dtype goes through `dtype`."""

    def __init__(
        self, source: GraphData, target: GraphData, prefix: str = "", dtype: Callable[[DType], DType] = _same
    ) -> None:
        self.twins: dict[Variable, Variable] = {}
        """What stands for each variable in the target. One that is given a twin beforehand is not copied."""
        self.arrays: Mapping[Variable, Array] = {}
        """Values to copy in place of the stored ones."""
        self._source, self.target, self._prefix, self._dtype = source, target, prefix, dtype
        self._nodes: dict[Node, Node] = {}
        self._copied_sizes: dict[int, Any] = {}

    def _name(self, variable: Variable) -> str:
        """Only a name that nobody chose may change to avoid a clash."""
        name = self._prefix + variable.name
        if name not in self.target.variables:
            return name
        if variable not in self._source.literals and not is_unnamed(variable):
            raise GraphError(f"both graphs have a variable named {name!r}; give a scope for the names of the second")
        return self.target.fresh_name(name)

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
        self.twins[variable] = twin = self.target.add_placeholder(self._name(variable), type)
        if self.target.eager is not None and self._source.eager is not None:
            self.target.eager.examples[twin] = self._converted(variable, self._source.eager.value_of(variable))

    def _add_leaves(self, variables: Iterable[Variable]) -> None:
        target = self.target
        for variable in variables:
            if variable in self.twins:
                continue
            if variable is self._source.run_counter:
                self._add_run_counter(variable)
            elif not is_stored(variable):
                self.add_placeholder(variable)
            else:
                mapped.require_unchanged([array_of(variable)])
                array = self._converted(variable, self.arrays.get(variable, array_of(variable)))
                if variable.kind == "parameter" and not dtypes.is_float(array.dtype):
                    raise GraphError(f"expected the parameter {variable.name!r} to stay a float, got {array.dtype}")
                self.twins[variable] = target.add_stored(self._name(variable), variable.kind, array)

    def _add_run_counter(self, counter: Variable) -> None:
        target = self.target
        if target.run_counter is None:
            target.run_counter = target.add_placeholder(target.fresh_name(counter.name), type_of(counter))
            target.unseeded = itertools.count(pickling.position(self._source.unseeded))
            self.twins[counter] = target.run_counter
        else:  # each graph numbers its random streams from the start, so sharing the counter would repeat them
            self.twins[counter] = target.random_seed(None)

    def add_node(self, node: Node) -> None:
        """Raises OpError if the op does not take the twins of its operands."""
        attributes = node.attributes if self._dtype is _same else self._converted_attributes(node)
        with self.target.naming_nodes(node.name and self._prefix + node.name):
            results = self.target.apply(node.op, map_operands(self.twins.__getitem__, node.operands), attributes)
        self._nodes[node] = self.target.nodes[-1]
        for variable, twin in zip(node.outputs, results, strict=True):
            if variable not in self.twins:
                if twin.dtype != self._dtype(variable.dtype):  # the op decides its result's dtype by itself
                    twin = ops.cast(twin, self._dtype(variable.dtype))
                self.target.rename(twin, self._name(variable))
                self.twins[variable] = twin

    def _converted_attributes(self, node: Node) -> Attributes:
        attributes = {key: self._attribute(value) for key, value in node.attributes.items()}
        converts = any(self._dtype(item.dtype) != item.dtype for item in (*node.inputs, *node.outputs))
        if converts and (node.op is ops.bitcast or not _is_plain(tuple(attributes.values()))):
            raise GraphError(f"cannot convert the dtypes of {node}; build it in the dtype that you want")
        return attributes

    def _attribute(self, value: Any) -> Any:
        if isinstance(value, Body):
            program = value.program
            inner = type(self)(graph_of(program.outputs[0]), GraphData(), dtype=self._dtype)
            inner.add_all([*program.inputs, *program.stored], program.nodes)
            return Body(*([inner.twins[item] for item in side] for side in (program.inputs, program.outputs)))
        return self._dtype(value) if isinstance(value, np.dtype) else value

    def add_all(self, variables: Iterable[Variable], nodes: Sequence[Node]) -> None:
        """Copies inputs, stored arrays and nodes, together with what the source notes about them."""
        source, target = self._source, self.target
        given, reserved = set(self.twins), target.reserved_names
        target.reserved_names = {self._prefix + name for name in source.variables}
        try:
            self._add_leaves(variables)
            for node in nodes:
                try:
                    self.add_node(node)
                except OpError as error:
                    raise GraphError(f"{node} does not take its new inputs: {error}") from None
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
        following = {old: new for old, new in source.states.items() if old not in given and new in self.twins}
        target.states |= {self.twins[old]: self.twins[new] for old, new in following.items() if old in self.twins}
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
    target.metadata, target.momenta = dict(source.metadata), dict(source.momenta)
    target.origin = source.origin.for_copy()
    if source.eager is not None:
        target.eager = EagerValues(target)
    return target


def _sources(graph: GraphData) -> list[Variable]:
    return [variable for variable in graph.variables.values() if producer(variable) is None]


def copy_between(
    inputs: Mapping[Variable, TensorType], outputs: Sequence[Variable]
) -> tuple[GraphData, dict[Variable, Variable]]:
    """A private copy of what `outputs` depend on, with `inputs` as placeholders of the given types.

    The copy shares the arrays of parameters and constants. Returns it, and the twin of each variable.
    """
    target, nodes = GraphData(), nodes_between(inputs, outputs)
    needed = leaves(nodes, outputs)
    target.reserved_names = {item.name for item in (*inputs, *needed, *(out for node in nodes for out in node.outputs))}
    copier = Copier(graph_of(outputs[0]) if outputs else target, target)
    copier.twins = {variable: target.add_placeholder(variable.name, type) for variable, type in inputs.items()}
    for variable in needed:
        if variable not in inputs:
            copier.twins[variable] = target.add_stored(variable.name, variable.kind, array_of(variable))
    for node in nodes:
        copier.add_node(node)
    return target, copier.twins


def snapshot(graph: GraphData) -> GraphData:
    """The whole graph as it stands, with its origin and training config, sharing every array. It is not eager."""
    arrays = [array_of(item) for item in graph.variables.values() if is_stored(item)]
    if graph.training is not None:
        arrays += [array for slots in graph.training.state.values() for array in slots.values()]
    return copy.deepcopy(graph, {id(array): array for array in arrays} | {id(graph.eager): None})


def with_dtypes(source: GraphData, dtype: Callable[[DType], DType], arrays: Mapping[Variable, Array]) -> GraphData:
    """A whole copy, in which `arrays` are the values of some constants."""
    target = _empty_like(source)
    copier = Copier(source, target, dtype=dtype)
    copier.arrays = arrays
    copier.add_all(_sources(source), source.nodes)
    target.outputs = source.outputs and [copier.twins[variable] for variable in source.outputs]
    return target


def extract(source: GraphData, outputs: Sequence[Variable], inputs: Sequence[Variable]) -> GraphData:
    target = _empty_like(source)
    roots = editing.with_states(source, outputs) if not inputs else outputs
    copier, nodes = Copier(source, target), nodes_between(inputs, roots)
    for variable in dict.fromkeys(inputs):
        source.require_changeable(variable)
        copier.add_placeholder(variable)
    needed = set(leaves(nodes, roots))
    copier.add_all([variable for variable in _sources(source) if variable in needed], nodes)
    target.outputs = [copier.twins[variable] for variable in outputs]
    return target


def join(target: GraphData, source: GraphData, connections: Mapping[Variable, Variable], scope: str) -> list[Variable]:
    for placeholder, variable in connections.items():
        _require_stands_for(variable, placeholder)
    outputs = source.default_outputs()
    copier = Copier(source, target, target.scope + (scope and f"{scope}/"))
    copier.twins.update(connections)
    with target.undoing_on_error():
        copier.add_all(_sources(source), list(source.nodes))
    results = [copier.twins[variable] for variable in outputs]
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
