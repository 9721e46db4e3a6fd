"""Translates the operators of a subgraph, and remembers which tensor of the file each variable is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from unfreeze import ops
from unfreeze._util import limits
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.program import value_of
from unfreeze.core.variable import Node, Variable, array_of, is_stored, open_body, type_of
from unfreeze.formats.importing.effects import NOTHING, Cell, Effects, Outcome, Value
from unfreeze.formats.importing.errors import blaming
from unfreeze.formats.tflite import tensors
from unfreeze.formats.tflite.container import SCHEMA, LiteFile, item_at
from unfreeze.formats.tflite.flat import Record
from unfreeze.formats.tflite.quantities import Quantity, Scaling
from unfreeze.formats.tflite.source import RULES, Entry, Source, Takes

Key: TypeAlias = tuple[int, int]
"""A subgraph, and a tensor or operator in it."""

_FACTORS_OF_BIAS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(["CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"], (2, 0, 1)),
    "TRANSPOSE_CONV": (3, 2, 1),
    "SVDF": (3, 4, 2),
}
"""The places among an op's inputs of its bias, and of the two tensors to whose product that is added."""
_DYNAMIC_RANGE_LAYERS = ("FULLY_CONNECTED", "CONV_2D", "EMBEDDING_LOOKUP", "SVDF", "RNN", "LSTM")
_FLOAT32, _UINT8, _INT8 = map(SCHEMA.choices["TensorType"].index, ("FLOAT32", "UINT8", "INT8"))
_SCALES_WIDE_INTEGERS = {"QUANTIZE", "DEQUANTIZE", "ADD", "SUB", "MUL"}
"""To other ops, an int32 is an index or a size even if the file gives it a scale."""


def entry_for(op_type: str) -> Entry:
    return RULES["Flex" if op_type.startswith("Flex") else op_type]


@dataclass(eq=False)
class Reading:
    """What all calls of subgraphs share."""

    file: LiteFile
    main: int
    names: dict[int, str]
    """What the main subgraph's tensors are called."""
    graph: GraphData = field(default_factory=GraphData)
    aliases: dict[str, str] = field(default_factory=dict)
    constants: dict[Key, Quantity] = field(default_factory=dict)
    scalings: dict[Key, Scaling | None] = field(default_factory=dict)
    implied: list[Scaling | None] = field(default_factory=list)
    """Those of biases that follow from their layer's other scales, and are not the file's."""
    results: dict[int, Variable] = field(default_factory=dict)
    """The main subgraph's tensors that are fed or computed."""
    stored: dict[Variable, Key] = field(default_factory=dict)
    operators: dict[Node, Key] = field(default_factory=dict)
    resources: dict[Any, Any] = field(default_factory=dict)
    """Variables, tables and the states of recurrent layers."""
    initialized: set[int] = field(default_factory=set)


class Call:
    def __init__(self, reading: Reading, index: int, effects: Effects = NOTHING, callers: tuple[int, ...] = ()) -> None:
        self._reading, self._index, self._callers = reading, index, (*callers, index)
        self._subgraph = reading.file.subgraph(index)
        self._values: dict[int, Value] = {}
        self._signed: dict[int, Record] = {}
        self._named: set[Variable] = set()
        self.effects = effects

    @property
    def graph(self) -> GraphData:
        return self._reading.graph

    @property
    def current(self) -> GraphData:
        """The graph, or the body of the branch or loop that is being traced."""
        body = open_body.get()
        return body if isinstance(body, GraphData) else self.graph

    @property
    def resources(self) -> dict[Any, Any]:
        return self._reading.resources

    @property
    def _is_main(self) -> bool:
        return len(self._callers) == 1

    def tensor(self, index: int) -> Record:
        found: Record = self._signed.get(index) or item_at(self._subgraph.tensors, index, "tensors")
        return found

    def name_of(self, index: int) -> str:
        name = self.tensor(index).name
        return self._reading.names[index] if self._is_main else printable(name) or f"subgraph{self._index}/{index}"

    def _store(self, name: str, array: Array, is_reserved: bool = False) -> Variable:
        return self.graph.add_stored(name if is_reserved else self.graph.fresh_name(name), "constant", array)

    def scaling(self, index: int) -> Scaling | None:
        key = self._index, index
        if key not in self._reading.scalings:
            self._reading.scalings[key] = self._new_scaling(index)
        return self._reading.scalings[key]

    def _new_scaling(self, index: int, scale: Array | None = None) -> Scaling | None:
        tensor = self.tensor(index)
        given = tensor.quantization
        if "int" not in tensors.type_name(tensor.type) or (given is None and scale is None):
            return None
        if scale is None and given.details is not None:
            return self._blockwise(index, given.details)
        zero = given.zero_point if scale is None and given.zero_point.size else np.zeros(1, np.int64)
        scale = given.scale if scale is None else scale
        if not scale.any():
            return None
        shape, axis = (), 0
        if scale.size > 1:  # old converters give a bias the axis of its filters
            shape, axis = scale.shape, given.quantized_dimension if tensor.shape.size > 1 else 0
        if zero.size not in (1, scale.size):
            raise ValueError(f"expected a zero point for each of the {scale.size} scales of {tensor.name!r}")
        zero = np.resize(zero, shape)
        low, high = dtypes.integer_limits(dtype := tensors.dtype_of(tensor))
        zero = zero.astype(dtype if low <= zero.min() and zero.max() <= high else np.int32)
        name = self.name_of(index)
        return Scaling(
            self._store(f"{name}_scale", np.array(scale).reshape(shape)), self._store(f"{name}_zero_point", zero), axis
        )

    def _blockwise(self, index: int, details: Record) -> Scaling:
        tensor = self.tensor(index)
        if details.layout.name != "BlockwiseQuantization" or details.block_size < 1 or not tensor.shape.size:
            raise NotImplementedError(f"the {details.layout.name} of {tensor.name!r} is not supported")
        self._reading.scalings[self._index, index] = None  # in case it names itself
        blocks = (*tensors.shape_of(tensor)[:-1], -(-int(tensor.shape[-1]) // details.block_size))

        def setting(index: int) -> Variable:
            return self._constant(index, blocks).raw

        zero = setting(details.zero_points) if details.zero_points >= 0 else None
        return Scaling(setting(details.scales), zero, len(blocks) - 1, details.block_size)

    def _settle_signs(self, node: Source) -> None:
        """The first dynamic-range files call their int8 weights uint8."""
        if node.op_type.endswith(_DYNAMIC_RANGE_LAYERS) and self.tensor(node.outputs[0]).type == _FLOAT32:
            for index in node.inputs[1:]:
                if index >= 0 and self.tensor(index).type == _UINT8:
                    self._signed[index] = self.tensor(index).changed(type=_INT8)
                    if (given := self._signed[index].quantization) is not None:
                        self._signed[index].quantization = given.changed(zero_point=None)

    def _operands(self, node: Source) -> list[Value]:
        """LiteRT adds a bias to the integer sum, whatever scale the file gives it. Layers may share one of zeros."""
        values, places = list(map(self.value, node.inputs)), _FACTORS_OF_BIAS.get(node.op_type, ())
        found = [values[place] for place in places if place < len(values) and isinstance(values[place], Quantity)]
        if len(found) < 3 or "int" not in found[0].raw.dtype.name:
            return values
        given, first, second = (item.scaling for item in found)
        if first is None or second is None or first.scale.shape or second.block_size:
            return values
        product = array_of(first.scale) * array_of(second.scale)
        if (
            given is None
            or given.scale.shape != product.shape
            or not np.allclose(array_of(given.scale), product, 1e-5, 0)
        ):
            scaling = self._new_scaling(node.inputs[places[0]], product.ravel())
            values[places[0]] = replace(found[0], scaling=scaling)
            self._reading.implied.append(scaling)
        return values

    def _constant(self, index: int, shape: tuple[int, ...] | None = None) -> Quantity:
        key, tensor = (self._index, index), self.tensor(index)
        if key in self._reading.constants:
            return self._reading.constants[key]
        if tensor.external_buffer:
            raise NotImplementedError(f"{tensor.name!r} is stored in another file, which is not supported")
        data = self._reading.file.buffer(tensor.buffer)
        if not data.size and 0 not in tensor.shape and tensor.sparsity is None:
            raise ValueError(f"expected {self.name_of(index)!r} to be stored, fed or computed before it is read")
        array, pattern = tensors.decode(tensor, data), None
        if tensor.sparsity is not None:
            pattern = np.zeros(array.shape, bool)
            pattern.flat[tensors.stored_places(tensor)] = True
        stored = self._store(self.name_of(index), array if shape is None else array.reshape(shape), self._is_main)
        self._reading.stored[stored] = key
        self._reading.constants[key] = Quantity(stored, self.scaling(index), True, pattern)
        return self._reading.constants[key]

    def _state(self, index: int) -> Cell:
        key = self._index, index
        if key not in self.resources:
            scaling = self.scaling(index)
            is_shifted = scaling is not None and tensors.dtype_of(self.tensor(index)) == np.int8
            start = array_of(scaling.zero) if scaling and scaling.zero is not None and is_shifted else 0
            initial = self._store(self.name_of(index), tensors.filled(self.tensor(index), start), self._is_main)
            self.resources[key] = Cell(initial, is_reference=True)
        cell: Cell = self.resources[key]
        return cell

    def set_state(self, index: int, value: Variable) -> None:
        if self.tensor(index).is_variable:
            self.effects = self.effects.writing([self._state(index)], [value])

    def value(self, index: int) -> Value:
        """A quantity or a handle, or None for an input that is left out."""
        if index == -1:
            return None
        if index in self._values:
            return self._values[index]
        if self.tensor(index).is_variable:
            return Quantity(self.effects.read(self._state(index)), self.scaling(index))
        return self._constant(index)

    def raw(self, index: int) -> Value:
        value = self.value(index)
        return value.raw if isinstance(value, Quantity) else value

    def define(self, index: int, value: Value) -> None:
        if self._is_main and index in self._reading.results:
            return  # the graph is cut here, or this is an input
        if isinstance(value, Quantity):
            self._reading.aliases.setdefault(self.name_of(index), value.raw.name)
        elif isinstance(value, Variable):
            if self._is_main:
                value = self._reading.results[index] = self.named(value, self.name_of(index))
            value = Quantity(value, None if type_of(value).containers else self.scaling(index))
        self._values[index] = value

    def named(self, value: Variable, name: str) -> Variable:
        if value.name != name:
            is_taken = value.kind != "result" or value in self._named
            value = (ops.identity(value) if is_taken else value).rename(name)
        self._named.add(value)
        return value

    def run(self, chosen: Iterable[int]) -> None:
        for place in chosen:
            operator = self._subgraph.operators[place]
            op_type = self._reading.file.op_name(operator)
            name = self.name_of(int(operator.outputs[0])) if operator.outputs.size else f"operator {place}"
            graph = self.current
            first_new = len(graph.nodes)
            with blaming(f"{op_type} node {name!r}", op_type), graph.naming_nodes(name):
                self._apply(Source(op_type, name, operator, self), entry_for(op_type))
            for node in graph.nodes[first_new:]:
                self._reading.operators.setdefault(node, (self._index, place))

    def _apply(self, node: Source, entry: Entry) -> None:
        self._settle_signs(node)
        values = self._operands(node)
        is_alike = entry.keeps_scale and self._share_scaling(node, values)
        if entry.takes is not Takes.QUANTITIES:
            is_raw = entry.takes is Takes.RAW or (entry.takes is Takes.LEVELS and is_alike)
            values = [_unwrapped(value, is_raw, node.op_type) for value in values]
        results = node.apply(entry.rule, values)
        results = results if isinstance(results, tuple | list) else [results]
        if len(results) < len(node.outputs):
            raise ValueError(f"expected at most {len(results)} outputs, got {len(node.outputs)}")
        for index, result in zip(node.outputs, results, strict=False):
            if isinstance(result, np.ndarray | np.generic):
                result = node.literal(result)
            if isinstance(result, Variable) and tensors.type_name(self.tensor(index).type) != "variant":
                result = node.encoded(result, index)
            self.define(index, result)

    def _share_scaling(self, node: Source, values: Sequence[Value]) -> bool:
        """Has the outputs use the constants of the inputs' scale, if they all agree. Then the levels can be copied."""
        scaled = [item for item in values if isinstance(item, Quantity) and _is_scaled(item, node.op_type)]
        shared = scaled[0].scaling if scaled else None
        if shared is None or shared.scale.shape != ():
            return False
        if not all(shared.equals(item.scaling) for item in scaled):
            return False
        for index in node.outputs:
            key, given = (self._index, index), self.tensor(index).quantization
            if given is None or shared.zero is None or tensors.dtype_of(self.tensor(index)) != scaled[0].raw.dtype:
                return False
            found = given.scale.tolist(), given.zero_point.tolist()
            if found != ([array_of(shared.scale).item()], [array_of(shared.zero).item()]):
                return False
            self._reading.scalings.setdefault(key, shared)
        return not any(item.is_stored for item in scaled)

    def call(self, subgraph: int, inputs: Sequence[Value], effects: Effects) -> Outcome:
        if subgraph in self._callers:
            raise NotImplementedError("subgraphs that call themselves are not supported")
        limits.count_pass()
        limits.require_depth(len(self._callers))
        inner, record = Call(self._reading, subgraph, effects, self._callers), self._reading.file.subgraph(subgraph)
        if len(inputs) != record.inputs.size:
            raise ValueError(f"expected {record.inputs.size} inputs for subgraph {subgraph}, got {len(inputs)}")
        for index, value in zip(record.inputs.tolist(), inputs, strict=True):
            stored = self._reading.stored.get(value) if isinstance(value, Variable) else None
            known = self._reading.constants[stored] if stored is not None else None
            inner._values[index] = known if known is not None and known.raw is value else inner._given(index, value)
        inner.run(range(len(record.operators)))
        return Outcome([inner.raw(index) for index in record.outputs.tolist()], inner.effects)

    def _given(self, index: int, value: Value) -> Value:
        return Quantity(value, self.scaling(index)) if isinstance(value, Variable) else value

    def unchanged_by(self, subgraph: int) -> list[int]:
        """The places of the inputs that it gives back as they are."""
        record = self._reading.file.subgraph(subgraph)
        return [
            place for place, pair in enumerate(zip(record.inputs, record.outputs, strict=False)) if len({*pair}) == 1
        ]

    def ops_of(self, subgraph: int) -> list[str]:
        return list(map(self._reading.file.op_name, self._reading.file.subgraph(subgraph).operators))

    def initialize(self, subgraph: int) -> None:
        """Runs it now, so that what it assigns is what the variables start from."""
        if subgraph in self._reading.initialized:
            return
        self._reading.initialized.add(subgraph)
        for cell, (_, value) in self.call(subgraph, [], NOTHING).effects.writes.items():
            array = array_of(value) if is_stored(value) else value_of(value)
            name = cell.initial.name
            self.graph.rename(cell.initial, self.graph.fresh_name(f"{name}_unset"))
            cell.initial = self._store(name, array)
            if value in self._reading.stored:
                self._reading.stored[cell.initial] = self._reading.stored[value]


def printable(name: str) -> str:
    return name.encode("utf-8", "replace").decode()


def _is_scaled(item: Quantity, op_type: str) -> bool:
    return item.scaling is not None and (item.raw.dtype.itemsize < 4 or op_type in _SCALES_WIDE_INTEGERS)


def _unwrapped(value: Value, is_raw: bool, op_type: str) -> Value:
    if not isinstance(value, Quantity):
        return value
    return value.real if (_is_scaled(value, op_type) and not is_raw) or value.scaling is None else value.raw
