"""The trace in which ops become ONNX nodes, and the table of rules that it follows."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import onnx

from unfreeze import ops
from unfreeze.core import dtypes, sizes
from unfreeze.core.assumptions import DataDependentSizeError, UndecidedError
from unfreeze.core.boxes import Box
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.op import Composite, Op
from unfreeze.core.registry import OPS
from unfreeze.core.types import TensorType
from unfreeze.core.variable import (
    Attributes,
    Operands,
    Trace,
    Variable,
    array_of,
    flatten,
    labelled,
    map_operands,
    stored_value,
    type_of,
)
from unfreeze.formats.importing.conversions import as_dtype, int64
from unfreeze.formats.onnx import protos, tensors
from unfreeze.formats.onnx.export import runtime_dtypes
from unfreeze.formats.onnx.storage import Storage

OLDEST_OPSET = 11
"""Older ones are written only for imported nodes that nobody edited."""

Rule: TypeAlias = Callable[..., Any]
"""`(target, *operands, **attributes)` -> the results, from `target.emit` or other ops; None for a composite's body."""
RULES: dict[str, Rule] = {}
COMPLEX_RULES: dict[str, Rule] = {}
"""For nodes that take or give complex numbers, which a file holds as pairs along an extra last axis."""
LITERAL_RULES: dict[str, Rule] = {}
"""`(target, box)` for a constant list or optional."""


class InexpressibleError(Exception):
    """The argument says what ONNX lacks."""


class OpsetError(InexpressibleError):
    """Another opset may do."""


def rule(*op_names: str, table: dict[str, Rule] = RULES) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(op_names, function))
        return function

    return register


def vector(x: Variable) -> Any:
    return int64(ops.expand_dims(x, 0) if x.shape == () else x)


def known(x: Variable) -> Array | None:
    """The value, if it is settled while the file is written and is not a weight that may be swapped."""
    contents = type_of(x).contents
    if contents is not None and all(isinstance(item, int) for item in contents):
        return type_of(x).contents_array()
    return None if x.name and x.shape != () else stored_value(x)


def computed(size: sizes.Size, extents: Mapping[Any, Any]) -> Any:
    """A formula over sizes, as ops on the variables that its atoms stand for. Raises KeyError if one is missing."""
    functions: dict[str, Callable[[Any, Any], Any]] = {
        "floordiv": ops.floor_divide,
        "min": ops.minimum,
        "max": ops.maximum,
        "broadcast": lambda a, b: ops.where(ops.equal(a, 1), b, a),
    }

    def value(atom: sizes.Atom) -> Any:
        if atom in extents or not isinstance(atom, sizes.Call):
            return extents[atom]
        return functools.reduce(functions[atom.function], (computed(arg, extents) for arg in atom.args))

    return sum(math.prod(map(value, monomial), start=coefficient) for monomial, coefficient in sizes.terms(size))


def fresh_sizes(dtype: DType, ndim: int) -> TensorType:
    return TensorType(dtype, tuple(sizes.symbol() for _ in range(ndim)))


def is_complex(x: Variable | TensorType) -> bool:
    return dtypes.kind(x.dtype) == "c"


def stored_type(type: TensorType) -> TensorType:
    if not is_complex(type):
        return type
    shape = None if type.sizes is None else (*type.sizes, 2)
    return TensorType(np.dtype(f"f{type.dtype.itemsize // 2}"), shape, containers=type.containers)


def stored_array(array: Array) -> Array:
    return np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array


class Target(Trace):
    """The name of a variable here is its name in the file. Literals have none, and are written where they are used."""

    def __init__(self, opset: int, taken: Iterable[str]) -> None:
        super().__init__()
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.storage = Storage()
        self.domains: dict[str, int] = {}
        self.functions: dict[tuple[str, str, str], onnx.FunctionProto] = {}
        self.taken = set(taken)
        self.inner_names: set[str] = set()
        """Those inside imported sub-graphs, which may repeat among themselves."""
        self.node_names = {""}
        self.results: tuple[TensorType, ...] = ()
        """The types that the op being written gives."""
        self._numbers = itertools.count(1)
        self._stem = self._node_name = ""
        self._literals: dict[Variable, str] = {}

    def require(self, opset: int) -> None:
        if self.opset < opset:
            raise OpsetError(f"needs opset {opset}")

    def named(self, name: str, type: TensorType, array: Array | None = None) -> Variable:
        return labelled(Variable(self, "result" if array is None else "constant", type, array=array), name)

    def retyped(self, x: Any, type: TensorType) -> Variable:
        return self.named(self.name_of(x), type)

    def fresh_name(self, stem: str, taken: set[str] | None = None) -> str:
        name, taken = stem, self.taken if taken is None else taken
        while name in taken or name in self.inner_names:
            name = f"{stem}_{next(self._numbers)}"
        taken.add(name)
        return name

    def variable(self, item: Any) -> Variable:
        return item if isinstance(item, Variable) else self.literal(np.asarray(item))

    def name_of(self, item: Any) -> str:
        if item is None:
            return ""
        item = self.variable(item)
        if not item.name and item not in self._literals:
            if isinstance(value := array_of(item), Box):
                self._literals[item] = self.name_of(LITERAL_RULES[value.containers[0]](self, value))
            else:
                self._literals[item] = self.fresh_name(f"{self._stem}/constant")
                self.add_constant(self._literals[item], value)
        return str(item.name or self._literals[item])

    def add_constant(self, name: str, array: Array, node_name: str = "") -> None:
        value = self.storage.tensor(stored_array(array), name)
        self.nodes.append(onnx.helper.make_node("Constant", [], [name], node_name or None, value=value))

    def emit(self, op_type: str, *inputs: Any, type: TensorType | None = None, **attributes: Any) -> Variable:
        """Adds a node. Its output has the type of the op being written, unless another is given."""
        return self.emit_many(op_type, inputs, [type or self.results[0]], **attributes)[0]

    def emit_many(
        self, op_type: str, inputs: Sequence[Any], types: Sequence[TensorType], /, **attributes: Any
    ) -> list[Variable]:
        """Where runtimes lack the op for the dtype of its data, it runs in another and is cast back."""
        attributes = {name: value for name, value in attributes.items() if value is not None}
        self.require(OLDEST_OPSET)
        if not onnx.defs.has(op_type, self.opset):
            raise OpsetError(f"needs {op_type}, which opset {self.opset} lacks")
        schema = onnx.defs.get_schema(op_type, self.opset)
        if missing := sorted(attributes.keys() - schema.attributes.keys()):
            raise OpsetError(f"needs {op_type} with {missing[0]}, which opset {self.opset} lacks")
        given = [None if item is None else self.variable(item) for item in inputs]
        while given and given[-1] is None:
            given.pop()
        parameters = [_parameter(schema.inputs, place) for place in range(len(given))]
        data = int(op_type == "Where")
        working: dict[str, DType | None] = {}
        if given and (item := given[data]) is not None and not type_of(item).containers and not is_complex(item):
            found = runtime_dtypes.working_dtype(op_type, self.opset, parameters[data], item.dtype)
            if found is not None and found != item.dtype:
                working[parameters[data]] = found

        names = []
        for item, parameter in zip(given, parameters, strict=True):
            if item is not None:
                item = as_dtype(item, working[parameter]) if parameter in working else item
                self._require_type(op_type, parameter, type_of(item))
            names.append(self.name_of(item))
        outputs = []
        for place, type in enumerate(types):
            if (dtype := working.get(parameter := _parameter(schema.outputs, place))) is not None:
                type = TensorType(dtype, type.sizes, containers=type.containers)
            self._require_type(op_type, parameter, type)
            outputs.append(self.named(self.fresh_name(f"{self._stem}/{op_type}"), type))
        self.nodes.append(onnx.helper.make_node(op_type, names, [item.name for item in outputs], **attributes))
        return [as_dtype(item, type.dtype) for item, type in zip(outputs, types, strict=True)]

    def _require_type(self, op_type: str, parameter: str, type: TensorType) -> None:
        type = stored_type(type)
        if type.containers not in ((), ("list",), ("optional",), ("optional", "list")):
            raise InexpressibleError("needs a list of lists")
        if not runtime_dtypes.allows(op_type, self.opset, parameter, type.dtype, type.containers):
            what = str(replace(type, sizes=None)).removesuffix(" of unknown rank")
            raise OpsetError(f"needs {op_type} for {what}, which opset {self.opset} lacks")

    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        types = op.infer(map_operands(type_of, operands), attributes)
        values = [known(self.named("", type)) for type in types]
        if all(value is not None for value in values):  # arithmetic on sizes that are all numbers
            return tuple(map(self.variable, values))
        table = COMPLEX_RULES if any(map(is_complex, (*types, *flatten(operands)))) else RULES
        outer, self.results = self.results, types
        try:
            results = self._spell(table.get(op.name) if OPS.get(op.name) is op else None, op, operands, attributes)
        finally:
            self.results = outer
        results = map(self.variable, results if isinstance(results, tuple | list) else [results])
        return tuple(
            self.named(item.name, _more_exact(type, type_of(item))) if item.name else item
            for item, type in zip(results, types, strict=True)
        )

    def _spell(self, rule: Rule | None, op: Op, operands: Operands, attributes: Attributes) -> Any:
        if not isinstance(op, Composite):
            if rule is None or (results := rule(self, *operands, **attributes)) is None:
                raise InexpressibleError(f"ONNX has nothing for {op.name}")
            return results
        try:
            results = None if rule is None else rule(self, *operands, **attributes)
        except OpsetError as error:
            try:
                return op.expand(operands, attributes)
            except (DataDependentSizeError, UndecidedError):
                raise error from None
        return op.expand(operands, attributes) if results is None else results

    def write(self, node_name: str, outputs: Sequence[str | None], compute: Callable[[], Sequence[Any]]) -> None:
        """Adds the nodes that `compute` needs for those of its results that have a name in `outputs`."""
        self._stem, self._literals = next(filter(None, outputs)), {}
        outer, self.nodes = self.nodes, []
        try:
            wanted = [(name, result) for name, result in zip(outputs, compute(), strict=True) if name]
            names = self._own([result for _, result in wanted])
            nodes = needed_nodes(self.nodes, names)
        finally:
            self.nodes = outer
        final = {name: wanted_name for name, (wanted_name, _) in zip(names, wanted, strict=True)}
        for node in protos.all_nodes(nodes):
            rename_values(node, final)
        for node in reversed(nodes):
            node.name = self.fresh_name(node_name or self._stem, self.node_names)
        self.nodes += nodes

    def _own(self, results: Sequence[Any]) -> list[str]:
        """A name for each result that a node of the present graph makes, and that no other result has."""
        names: list[str] = []
        given = list(map(self.name_of, results))
        made = {name for node in self.nodes for name in node.output}
        for name, result in zip(given, results, strict=True):
            if name in names or name not in made:
                name = self.emit("Identity", result, type=type_of(self.variable(result))).name
            names.append(name)
        return names

    def subgraph(
        self, function: Callable[..., Sequence[Any]], types: Sequence[TensorType] = ()
    ) -> tuple[onnx.GraphProto, list[TensorType]]:
        """The graph of `function(*arguments)`, which may read outer variables, and the types of its results."""
        arguments = [self.named(self.fresh_name(f"{self._stem}/argument"), type) for type in types]
        outer = self.nodes, self._literals
        self.nodes, self._literals = [], dict(self._literals)
        try:
            results = list(map(self.variable, function(*arguments)))
            names = self._own(results)
            nodes = needed_nodes(self.nodes, names)
        finally:
            self.nodes, self._literals = outer
        graph = onnx.helper.make_graph(
            nodes,
            self.fresh_name(f"{self._stem}/body"),
            [_inner_info(item.name, type_of(item)) for item in arguments],
            [_inner_info(name, type_of(item)) for name, item in zip(names, results, strict=True)],
        )
        return graph, [type_of(item) for item in results]

    def branch(
        self, predicate: Any, then: Callable[[], Any], otherwise: Callable[[], Any], type: TensorType
    ) -> Variable:
        graphs = [self.subgraph(lambda side=side: [side()])[0] for side in (then, otherwise)]
        return self.emit("If", predicate, type=type, then_branch=graphs[0], else_branch=graphs[1])

    def repeat(self, count: Any, step: Callable[..., Sequence[Any]], *start: Any) -> list[Variable]:
        """Applies `step(iteration, *values)` `count` times. Tensors keep their shapes."""
        types = [
            TensorType(
                item.dtype, None if type_of(item).containers else type_of(item).sizes, None, type_of(item).containers
            )
            for item in map(self.variable, start)
        ]
        body, _ = self.subgraph(lambda turn, goes_on, *values: [goes_on, *step(turn, *values)], [*LOOP_HEAD, *types])
        return self.emit_many("Loop", [count, np.True_, *start], types, body=body)

    def guarded(self, x: Variable, condition: Any) -> Variable:
        """`x`, or an error in the runtime unless all of `condition` holds. ONNX can only check indices."""
        holds = ops.all(self.variable(condition))
        if known(holds):
            return x
        return ops.take(ops.expand_dims(x, 0), self.retyped(int64(~holds), LOOP_HEAD[0]))


LOOP_HEAD = (TensorType(dtypes.INT64, ()), TensorType(dtypes.BOOL, ()))


def _parameter(formals: Sequence[Any], place: int) -> str:
    return str(formals[min(place, len(formals) - 1)].type_str)


def _more_exact(declared: TensorType, found: TensorType) -> TensorType:
    """A deferred node or a gradient may have a rank only once it is expanded."""
    return found if declared.sizes is None and found.sizes is not None and not declared.containers else declared


def _inner_info(name: str, type: TensorType) -> onnx.ValueInfoProto:
    type = stored_type(type)
    shape = None if type.containers else type.sizes
    shape = shape and tuple(size if isinstance(size, int) else sizes.symbol() for size in shape)
    return onnx.helper.make_value_info(name, tensors.type_proto(replace(type, sizes=shape)))


def needed_nodes(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> list[onnx.NodeProto]:
    read, kept = set(outputs), []
    for node in reversed(nodes):
        if not read.isdisjoint(node.output):
            read.update(node.input, protos.captured_names(node))
            kept.append(node)
    return kept[::-1]


def rename_values(node: onnx.NodeProto, names: Mapping[str, str]) -> None:
    node.input[:] = [names.get(name, name) for name in node.input]
    node.output[:] = [names.get(name, name) for name in node.output]
