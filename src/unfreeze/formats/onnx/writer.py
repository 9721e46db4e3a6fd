"""Writes part of a graph as an ONNX model that keeps its names and dynamic axes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from unfreeze._version import __version__
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.dtypes import DType
from unfreeze.core.errors import ModelFileError, UnsupportedOpError
from unfreeze.core.graph import GraphData
from unfreeze.core.op import Composite, Op, type_of
from unfreeze.core.sizes import Size
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Attributes, Node, Operands, Trace, Variable, map_operands
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.formats.onnx.export_rules import RULES
from unfreeze.formats.saving import replacing

DEFAULT_OPSET, DEFAULT_IR_VERSION = 21, 10
_OLDEST_WRITTEN_OPSET = 11
_LARGEST_FILE = 2**31 - 2**24
_INLINE_ELEMENTS = 1024
"""Larger initializers are left out while types are checked."""


class _OpsetTooOldError(Exception):
    pass


class Target(Trace):
    """A trace in which each op becomes ONNX nodes. The name of a variable here is its name in the file."""

    def __init__(self, opset: int, taken: set[str]) -> None:
        super().__init__()
        self.opset = opset
        self.nodes: list[onnx.NodeProto] = []
        self.unsupported: dict[str, Node] = {}
        self._taken, self._node_names = taken, {""}
        self._numbers = itertools.count(1)
        self._result: TensorType
        self._node: Node

    def require(self, opset: int) -> None:
        if self.opset < opset:
            raise _OpsetTooOldError

    def named(self, name: str, type: TensorType) -> Variable:
        variable = Variable(self, "result", type)
        variable._name = name
        return variable

    def _unique(self, stem: str, taken: set[str]) -> str:
        name = stem
        while name in taken:
            name = f"{stem}_{next(self._numbers)}"
        taken.add(name)
        return name

    def _name_of(self, item: Any) -> str:
        if not isinstance(item, Variable):
            item = self.literal(np.asarray(item))
        if not item.name:
            item._name = self._unique(f"{self._node.outputs[0].name}/constant", self._taken)
            self.add_constant(item)
        return str(item.name)

    def add_constant(self, variable: Variable) -> None:
        assert variable._array is not None
        self.nodes.append(
            onnx.helper.make_node("Constant", [], [variable.name], value=onnx.numpy_helper.from_array(variable._array))
        )

    def emit(
        self,
        op_type: str,
        *inputs: Any,
        shape: tuple[Size, ...] | None = None,
        dtype: DType | None = None,
        **attributes: Any,
    ) -> Variable:
        """Adds a node. Its output has the type of the op being written, unless another is given."""
        attributes = {name: value for name, value in attributes.items() if value is not None}
        if (
            not onnx.defs.has(op_type, self.opset)
            or attributes.keys() - onnx.defs.get_schema(op_type, self.opset).attributes.keys()
        ):
            raise _OpsetTooOldError
        names = list(map(self._name_of, inputs))
        output = self._unique(f"{self._node.outputs[0].name}/{op_type}", self._taken)
        node_name = self._unique(self._node.name or self._node.outputs[0].name, self._node_names)
        self.nodes.append(onnx.helper.make_node(op_type, names, [output], node_name, **attributes))
        return self.named(output, self._result if dtype is None else TensorType(dtype, shape))

    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        types = op.infer(map_operands(type_of, operands), attributes)
        outer = getattr(self, "_result", types[0])
        self._result = types[0]
        try:
            result = RULES[op.name](self, *operands, **attributes) if op.name in RULES else None
        finally:
            self._result = outer
        if result is not None:
            return (self.named(self._name_of(result), types[0]),)
        if isinstance(op, Composite):
            return op.expand(operands, attributes)
        self.unsupported.setdefault(op.name, self._node)
        return tuple(self.named("?", type) for type in types)

    def write(self, node: Node) -> None:
        self._node, first = node, len(self.nodes)
        results = self.apply(
            node.op, map_operands(lambda item: self.named(item.name, item._type), node.operands), node.attributes
        )
        for variable, result in zip(node.outputs, results, strict=True):
            if len(self.nodes) == first or self.nodes[-1].output[0] != self._name_of(result):
                self._result = variable._type
                self.emit("Identity", result)
            self.nodes[-1].output[0] = variable.name


def _value_info(variable: Variable) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(
        variable.name, onnx.helper.np_dtype_to_tensor_dtype(variable.dtype), variable.shape
    )


def _build(graph: GraphData, outputs: Sequence[Variable], opset: int, ir_version: int, refusal: str) -> onnx.ModelProto:
    nodes = nodes_between((), outputs)
    needed = set(leaves(nodes, outputs))
    sources = [variable for variable in graph.variables.values() if variable in needed]
    target = Target(opset, set(graph.variables))
    for variable in sources:
        if variable in graph.literals:  # as a Constant node, it is not taken for a weight when the file is read again
            target.add_constant(variable)
    for node in nodes:
        try:
            target.write(node)
        except UndecidedError:
            raise ModelFileError(f"{refusal}: {node} needs inputs of known rank; declare them with set_shape") from None
    if target.unsupported:
        listed = "".join(f"\n  {name} in {node}" for name, node in sorted(target.unsupported.items()))
        raise UnsupportedOpError(
            f"{refusal}: expected ops that ONNX can express, but these are not:{listed}",
            tuple(sorted(target.unsupported)),
        )

    stored = {
        variable: variable._array
        for variable in sources
        if variable._array is not None and variable not in graph.literals
    }
    if sum(array.nbytes for array in stored.values()) > _LARGEST_FILE:
        raise ModelFileError(f"{refusal}: expected less than 2 GB of weights, which is all that one ONNX file holds")
    origin = graph.origin.get("onnx", {})
    inputs = [_value_info(variable) for variable in sources if variable.kind == "placeholder"]
    body = onnx.helper.make_graph(
        target.nodes, origin.get("name") or "graph", inputs, list(map(_value_info, dict.fromkeys(outputs)))
    )
    model = onnx.helper.make_model(
        body,
        opset_imports=[onnx.helper.make_opsetid("", opset)],
        ir_version=ir_version,
        producer_name="unfreeze",
        producer_version=__version__,
    )
    onnx.helper.set_model_props(model, origin.get("metadata", {}))
    _check_types(model, stored)
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(array, variable.name) for variable, array in stored.items()
    )
    return model


def _check_types(model: onnx.ModelProto, stored: dict[Variable, Any]) -> None:
    """Lets ONNX say whether each op takes these dtypes in this opset, without copying the weights."""
    skeleton = onnx.ModelProto()
    skeleton.CopyFrom(model)
    for variable, array in stored.items():
        if array.size <= _INLINE_ELEMENTS:
            skeleton.graph.initializer.append(onnx.numpy_helper.from_array(array, variable.name))
        else:
            skeleton.graph.input.append(_value_info(variable))
    onnx.shape_inference.infer_shapes(skeleton, check_type=True, strict_mode=True)


def serialize(graph: GraphData, outputs: Sequence[Variable], path: Path) -> bytes:
    refusal, origin = f"cannot save {str(path)!r}", graph.origin.get("onnx", {})
    opset, ir_version = origin.get("opset", DEFAULT_OPSET), origin.get("ir_version", DEFAULT_IR_VERSION)
    if _OLDEST_WRITTEN_OPSET <= opset < DEFAULT_OPSET:
        with suppress(_OpsetTooOldError, onnx.shape_inference.InferenceError):
            return bytes(_build(graph, outputs, opset, max(ir_version, 4), refusal).SerializeToString())
    try:
        model = _build(graph, outputs, max(opset, DEFAULT_OPSET), max(ir_version, DEFAULT_IR_VERSION), refusal)
    except onnx.shape_inference.InferenceError as error:
        raise ModelFileError(f"{refusal}: ONNX does not accept the graph: {error}") from None
    return bytes(model.SerializeToString())


def write(graph: GraphData, outputs: Sequence[Variable], path: Path) -> None:
    content = serialize(graph, outputs, path)
    with replacing(path) as file:
        file.write(content)
