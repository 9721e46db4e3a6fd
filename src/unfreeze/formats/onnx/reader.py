"""Reads an ONNX file into a graph that keeps every name."""

from __future__ import annotations

import itertools
from dataclasses import replace
from pathlib import Path

import onnx

from unfreeze import ops
from unfreeze._util import limits
from unfreeze.core import dtypes
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable, array_of, graph_of, is_stored, wrapped_seed
from unfreeze.formats.cutting import Cut
from unfreeze.formats.files import loading
from unfreeze.formats.importing.errors import blaming, explaining, require_support
from unfreeze.formats.importing.provenance import ImportedNode, NodeState
from unfreeze.formats.onnx import channel_blocks, functions, hoisting, parsing, protos, tensors
from unfreeze.formats.onnx.caches import cache_pairs
from unfreeze.formats.onnx.cutting import cut_graph
from unfreeze.formats.onnx.import_rules import lookup
from unfreeze.formats.onnx.origin import OnnxOrigin
from unfreeze.formats.onnx.translation import SEED_INPUT, Scope

_STREAM_DISTANCE = 0xA0761D6478BD642F


def read(path: Path, cut: Cut | None = None) -> GraphData:
    with explaining(repr(str(path))):
        model, raw = parsing.parse(path)
        return _Reader(model, path).read(raw, cut)


def read_model(model: onnx.ModelProto) -> GraphData:
    own = onnx.ModelProto()
    own.CopyFrom(model)
    with loading("the model"), explaining("the model"):
        limits.note_file(None, own.ByteSize() if own.graph.sparse_initializer else 0)
        return _Reader(own, None).read({})


def unsupported_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    scope = Scope.of(model, GraphData(), None)
    limits.require_nodes(len(nodes := list(scope.reachable(model.graph.node))))
    return [
        node
        for node in nodes
        if not protos.is_constant(node)
        and lookup(protos.domain_of(node), node.op_type) is None
        and scope.local_function(node) is None
        and not functions.has_body(scope.schema(node))
    ]


def translate_deferred(payload: bytes, operands: list[Variable]) -> list[Variable]:
    """Translates a model of one node, which could not be translated when its file was read."""
    model = onnx.ModelProto.FromString(payload)
    scope = Scope.of(model, graph_of(operands[0]), None)
    scope.require_bounded(model.graph.node)
    scope.values.update(zip((info.name for info in model.graph.input), operands, strict=True))
    if SEED_INPUT in scope.values:
        streams = itertools.count()
        scope = replace(scope, seed=lambda seed: operands[-1] + wrapped_seed(next(streams) * _STREAM_DISTANCE))
    return [result for result in scope.translate_now(model.graph.node[0]) if result is not None]


class _Reader:
    """Takes `model` over, and empties it."""

    def __init__(self, model: onnx.ModelProto, path: Path | None) -> None:
        self._model, self._graph = model, GraphData()
        self._scope = Scope.of(model, self._graph, path)
        self._imported: list[ImportedNode] = []
        self._constant_nodes: dict[Variable, str] = {}
        self._weights_are_initializers = False

    def read(self, raw: parsing.RawData, cut: Cut | None = None) -> GraphData:
        """`raw` holds the bytes that were kept out of the model."""
        source, graph = self._model.graph, self._graph
        with blaming("the names of its ops"):
            if cut is None and source.output and unsupported_nodes(self._model):  # perhaps no output needs them
                cut = Cut()
            needed = None if cut is None else cut_graph(source, cut)
        scope = self._scope = replace(self._scope, channel_block=channel_blocks.block_of(source))
        if scope.functions:
            scope.require_bounded(source.node)
        self._require_support()
        graph.reserved_names = {name for node in source.node for name in node.output}
        for place, (name, tensor) in enumerate(tensors.initializers(source)):
            if needed is not None and name not in needed:
                continue
            with blaming(f"initializer {name!r}"):
                array = scope.files.array(tensor, raw.pop(place, None))
                scope.values[name] = stored = graph.add_stored(name, "constant", array)
            self._weights_are_initializers |= dtypes.is_float(stored.dtype)
        with blaming("the tensors of a sub-graph"):
            hoisted = list(hoisting.hoist(source, scope.files))
        self._weights_are_initializers |= any(x.node_name is None and dtypes.is_float(x.array.dtype) for x in hoisted)
        for name, array, node_name in hoisted:
            scope.values[name] = stored = graph.add_stored(name, "constant", array)
            if node_name is not None:
                self._note_constant(stored, node_name)
        defaults = set(scope.values)  # an initializer that is listed as an input too stays feedable
        for info in source.input:
            if info.name not in defaults:
                with blaming(f"input {info.name!r}"):
                    scope.values[info.name] = graph.add_placeholder(info.name, tensors.type_of(info.type))
        for node in protos.in_running_order(source.node):
            with blaming(protos.label(node), protos.qualified(node)), graph.naming_nodes(node.name):
                if protos.is_constant(node):
                    self._add_constant(node, raw)
                else:
                    self._add(node)
        with blaming("the outputs"):
            graph.outputs = [scope.value(info.name) for info in source.output]
        graph.states |= cache_pairs(graph)
        graph.reserved_names, graph.relies_on_ranks = (), True
        graph.origin, graph.metadata = self._origin(), protos.metadata_of(self._model)
        return graph

    def _origin(self) -> OnnxOrigin:
        model = self._model
        for field in ("node", "initializer", "sparse_initializer"):
            model.graph.ClearField(field)
        model.ClearField("training_info")
        return OnnxOrigin(
            opset=self._scope.opset(""),
            opsets=dict(self._scope.opsets),
            ir_version=model.ir_version,
            name=model.graph.name,
            metadata={entry.key: entry.value for entry in model.metadata_props},
            shell=model.SerializeToString(),
            nodes=self._imported,
            constant_nodes=self._constant_nodes,
        )

    def _require_support(self) -> None:
        with blaming("the names of its ops"):
            missing = unsupported_nodes(self._model)
        require_support([(protos.qualified(node), protos.name_of(node)) for node in missing])
        with blaming("the opset"):
            opset, newest = self._scope.opset(""), onnx.defs.onnx_opset_version()
            if not 1 <= opset <= newest:
                raise ValueError(f"expected a version from 1 to {newest}, got {opset}")

    def _add_constant(self, node: onnx.NodeProto, raw: parsing.RawData) -> None:
        if len(node.output) != 1:
            raise ValueError(f"expected one output, got {len(node.output)}")
        name = node.output[0]
        array = (
            self._scope.files.array(node.attribute[0].t, raw.pop(name)) if name in raw else self._scope.constant(node)
        )
        self._scope.values[name] = stored = self._graph.add_stored(name, "constant", array)
        self._note_constant(stored, node.name)

    def _note_constant(self, variable: Variable, node_name: str) -> None:
        self._constant_nodes[variable] = node_name
        # Some exporters write their weights as Constant nodes.
        if self._weights_are_initializers or variable.value.size <= 1:
            self._graph.literals.add(variable)

    def _add(self, node: onnx.NodeProto) -> None:
        graph, scope = self._graph, self._scope
        first, inputs = len(graph.nodes), tuple(scope.inputs(node))
        outputs = scope.translate(node)
        captured = {name: scope.value(name) for name in protos.captured_names(node)}
        unnamed = {variable for added in graph.nodes[first:] for variable in added.outputs}
        for place, (name, result) in enumerate(zip(node.output, outputs, strict=True)):
            if result is not None:
                outputs[place] = scope.values[name] = (result if result in unnamed else ops.identity(result)).rename(
                    name
                )
                unnamed.discard(result)
        nodes, given = graph.nodes[first:], {*inputs, *captured.values()}
        self._imported.append(
            ImportedNode(
                node.SerializeToString(),
                inputs,
                captured,
                tuple(outputs),
                tuple(NodeState(added, added.op, added.operands, added.attributes) for added in nodes),
                {x: array_of(x) for added in nodes for x in added.inputs if is_stored(x) and x not in given},
            )
        )
