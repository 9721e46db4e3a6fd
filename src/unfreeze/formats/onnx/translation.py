"""Turns ONNX nodes into ours, in the main graph, a sub-graph or a function."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from unfreeze._util import limits
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes, sizes
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.graph import GraphData
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, graph_of, open_body, type_of
from unfreeze.formats.files import MISFITS
from unfreeze.formats.importing.constants import NotConstantError
from unfreeze.formats.importing.deferred import Recipe, deferred_node
from unfreeze.formats.onnx import functions, legacy, protos, tensors
from unfreeze.formats.onnx.import_rules import USER_RULES, Source, lookup

SEED_INPUT = "<seed>"
"""The name of the last input of a deferred node that draws random numbers."""

_CONSTANT_DTYPES = {"float": "float32", "int": "int64", "string": "object"}
_DEEPEST_RECURSION = 64
"""Constants may end a recursion before this."""
_SEED_MIXER = 0x2545F4914F6CDD1D


@dataclass(frozen=True)
class Scope:
    """The values that a node can name, and the opsets and functions that give it its meaning."""

    graph: GraphData
    opsets: Mapping[str, int]
    functions: Mapping[tuple[str, str, str], onnx.FunctionProto]
    files: tensors.DataFiles
    seed: Callable[[int | None], Variable]
    values: MutableMapping[str, Variable | None]
    depth: int = 0
    channel_block: int = 0
    """For the ops of `rules/blocked_layout.py`."""

    @staticmethod
    def of(model: onnx.ModelProto, graph: GraphData, path: Path | None) -> Scope:
        local = protos.local_functions(model)
        return Scope(graph, protos.opsets_of(model.opset_import), local, tensors.DataFiles(path), graph.random_seed, {})

    @property
    def trace(self) -> GraphData:
        """Where new nodes go: the graph, or the body of a branch or loop in it."""
        body = open_body.get()
        return body if isinstance(body, GraphData) and body.serial > self.graph.serial else self.graph

    def opset(self, domain: str) -> int:
        return self.opsets.get(domain, 1 if domain else onnx.defs.onnx_opset_version())

    def value(self, name: str) -> Variable:
        if (variable := self.values.get(name)) is None:
            raise ValueError(
                f"expected {name!r} to be an input, an initializer or the output of a node that is not in a cycle"
            )
        return variable

    def inputs(self, node: onnx.NodeProto) -> list[Variable | None]:
        """None stands for an empty name, and for a function's input that its caller left out."""
        return [self.value(name) if name and self.values.get(name, True) is not None else None for name in node.input]

    def local_function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        key = protos.domain_of(node), node.op_type
        return None if key in USER_RULES else self.functions.get((*key, node.overload))

    def reachable(self, nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        return protos.reachable(nodes, self.local_function)

    def require_bounded(self, nodes: Iterable[onnx.NodeProto]) -> None:
        local = {id(function): function for function in self.functions.values()}

        def parts(key: int | None) -> tuple[int, list[int | None]]:
            own = list(protos.all_nodes(nodes if key is None else local[key].node))
            return len(own), [id(item) for item in map(self.local_function, own if local else ()) if item is not None]

        limits.require_expansion(None, parts)

    def draws(self, nodes: Iterable[onnx.NodeProto]) -> bool:
        schemas = (self.schema(node) for node in self.reachable(nodes))
        return any(schema is not None and "seed" in schema.attributes for schema in schemas)

    def schema(self, node: onnx.NodeProto) -> onnx.defs.OpSchema | None:
        return functions.schema_of(domain := protos.domain_of(node), node.op_type, self.opset(domain))

    def in_iteration(self, index: Variable) -> Scope:
        """A scope whose random numbers differ from those of other iterations."""
        return replace(self, seed=lambda seed: self.seed(seed) * _SEED_MIXER + index)

    def run(self, graph: onnx.GraphProto, arguments: Sequence[Variable] = ()) -> list[Variable]:
        """Translates a sub-graph into the current trace, and gives its outputs."""
        stored = {name: self.trace.literal(self.files.array(tensor)) for name, tensor in tensors.initializers(graph)}
        formal = [item.name for item in graph.input]
        if len(arguments) > len(formal) or not stored.keys() >= set(formal[len(arguments) :]):
            raise ValueError(
                f"expected the sub-graph {graph.name!r} to have {len(arguments)} inputs, got {len(formal)}"
            )
        limits.count_pass()
        inner = replace(self, values=ChainMap({**stored, **dict(zip(formal, arguments, strict=False))}, self.values))
        inner.add_all(graph.node)
        return [inner.value(item.name) for item in graph.output]

    def add_all(self, nodes: Sequence[onnx.NodeProto]) -> None:
        for node in protos.in_running_order(nodes):
            with _naming_in_errors(node), self.trace.naming_nodes(node.name) if node.name else nullcontext():
                self.values.update(item for item in zip(node.output, self.translate(node), strict=True) if item[0])

    def translate(self, node: onnx.NodeProto) -> list[Variable | None]:
        """One entry for each of the node's outputs. If it cannot be translated yet, that is put off until it runs."""
        try:
            with self.trace.undoing_on_error():
                return self.translate_now(node)
        except (NotConstantError, UndecidedError):
            if (results := self._defer(node)) is None:
                raise
            return results

    def translate_now(self, node: onnx.NodeProto) -> list[Variable | None]:
        if not any(node.output):
            raise ValueError("expected an output")
        inputs = self.inputs(node)
        function = self.local_function(node)
        results: Any = NotImplemented
        if protos.is_constant(node):
            results = self.trace.literal(self.constant(node))
        elif function is None:
            results = self._apply_rule(node, inputs)
        if results is NotImplemented:
            results = self._call(function, node, inputs)
        given = list(results) if isinstance(results, tuple | list) else [results]
        given = [*given, *[None] * len(node.output)][: len(node.output)]
        if missing := [name for name, item in zip(node.output, given, strict=True) if name and item is None]:
            raise NotImplementedError(f"the outputs {missing} are not supported")
        return [
            None if not name else item if isinstance(item, Variable) else self.trace.literal(dtypes.as_array(item))
            for name, item in zip(node.output, given, strict=True)
        ]

    def _apply_rule(self, node: onnx.NodeProto, inputs: list[Variable | None]) -> Any:
        domain = protos.domain_of(node)
        if (rule := lookup(domain, node.op_type)) is None:
            return NotImplemented
        attributes = {attribute.name: self.files.attribute(attribute) for attribute in node.attribute}
        source = Source(self, domain, node.op_type, attributes, node.output)
        if (domain, node.op_type) not in USER_RULES:
            self._require_inputs(node, inputs)
            if not domain and source.opset < legacy.FIRST_MODERN_OPSET:
                inputs = legacy.upgrade(source, inputs)
        try:
            return source.apply(rule, _without_empty_end(inputs))
        except OpError:
            raise
        except MISFITS:
            self._require_attribute_types(node)
            raise

    def _require_attribute_types(self, node: onnx.NodeProto) -> None:
        """Only to explain a failure: files with an int for a float, say, load well enough."""
        formals = schema.attributes if (schema := self.schema(node)) is not None else {}
        for attribute in node.attribute:
            if attribute.name in formals and (wanted := formals[attribute.name].type.value) != attribute.type:  # type: ignore[attr-defined]
                expected, got = map(onnx.AttributeProto.AttributeType.Name, (wanted, attribute.type))
                raise ValueError(f"expected the attribute {attribute.name!r} to be {expected}, got {got}") from None

    def _require_inputs(self, node: onnx.NodeProto, inputs: Sequence[Variable | None]) -> None:
        if None in inputs and (schema := self.schema(node)) is not None and schema.inputs:
            for place, item in enumerate(inputs):
                formal = schema.inputs[min(place, len(schema.inputs) - 1)]
                if item is None and formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
                    raise ValueError(f"expected a value for the input {formal.name!r}, got an empty name")

    def _call(
        self, function: onnx.FunctionProto | None, node: onnx.NodeProto, inputs: Sequence[Variable | None]
    ) -> list[Variable | None]:
        """Inlines a local function, or else ONNX's own."""
        # A graph that is passed as an attribute reads the caller's values, whose names the function may use too.
        renames = {name: f"<caller>{name}" for name in protos.captured_names(node)}
        if renames:
            node = onnx.NodeProto.FromString(node.SerializeToString())
            protos.rename_reads(node, renames)
        if function is None:
            function = functions.standard_body(node, self.opset(protos.domain_of(node)), inputs)
        if len(inputs) > len(function.input):
            raise ValueError(f"expected at most {len(function.input)} inputs, got {len(inputs)}")
        if self.depth >= _DEEPEST_RECURSION and self._calls_itself(function):
            raise ValueError("expected functions that do not call themselves")
        inner = replace(
            self,
            opsets={**self.opsets, **protos.opsets_of(function.opset_import)},
            values={**dict.fromkeys(function.input), **dict(zip(function.input, inputs, strict=False))},
            depth=self.depth + 1,
        )
        limits.require_depth(inner.depth)
        limits.count_pass()
        inner.values.update({new: self.value(old) for old, new in renames.items()})
        inner.add_all(functions.nodes_for_call(function, node))
        return [inner.values.get(name) for name in function.output]

    def _calls_itself(self, function: onnx.FunctionProto) -> bool:
        return any(self.local_function(node) is function for node in self.reachable(function.node))

    def constant(self, node: onnx.NodeProto) -> dtypes.Array:
        if len(node.attribute) != 1:
            raise ValueError(f"expected one attribute, got {[attribute.name for attribute in node.attribute]}")
        value = self.files.attribute(node.attribute[0])
        if isinstance(value, np.ndarray):
            return value
        if (dtype := _CONSTANT_DTYPES.get(node.attribute[0].name.removeprefix("value_").removesuffix("s"))) is None:
            raise NotImplementedError(f"the attribute {node.attribute[0].name!r} is not supported")
        return np.array(value, dtype)

    def _defer(self, node: onnx.NodeProto) -> list[Variable | None] | None:
        """None if ONNX cannot tell the dtypes of the results."""
        names = dict.fromkeys([*node.input, *protos.captured_names(node)])
        operands = {name: variable for name in names if name and (variable := self.values.get(name)) is not None}
        model = self._model_of(node, operands)
        if (types := _result_types(model, operands)) is None:
            return None
        values = list(operands.values())
        self._bake_settings(node)
        if self.draws([node]):
            model.graph.input.add(name=SEED_INPUT)
            seeds = {item.name: self.files.attribute(item) for item in node.attribute if item.name == "seed"}
            values.append(Source(self, "", node.op_type, seeds, ()).seed())
        results = iter(deferred_node(values, recipe=Recipe("onnx", model.SerializeToString(), (), types)))
        return [next(results) if name else None for name in node.output]

    def _bake_settings(self, node: onnx.NodeProto) -> None:
        """Keeps floats such as the scales of a Resize from being taken for weights, as translating it would have."""
        formals = schema.inputs if (schema := self.schema(node)) is not None else []
        for formal, operand in zip(formals, self.inputs(node), strict=False):
            is_setting = formal.differentiation_category == onnx.defs.OpSchema.DifferentiationCategory.NonDifferentiable
            if is_setting and operand is not None and operand.kind == "constant" and dtypes.is_float(operand.dtype):
                graph_of(operand).baked.add(operand)

    def _model_of(self, node: onnx.NodeProto, operands: Mapping[str, Variable]) -> onnx.ModelProto:
        model = onnx.ModelProto(ir_version=onnx.IR_VERSION)
        model.opset_import.extend(onnx.helper.make_opsetid(*entry) for entry in self.opsets.items())
        called = {id(function): function for function in map(self.local_function, self.reachable([node])) if function}
        model.functions.extend(called.values())
        model.graph.node.append(node)
        model.graph.node[0].input[:] = [name if name in operands else "" for name in node.input]
        model.graph.node[0].domain = protos.domain_of(node)
        model.graph.input.extend(onnx.ValueInfoProto(name=name) for name in operands)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in node.output if name)
        return model


def _without_empty_end(inputs: Iterable[Variable | None]) -> list[Variable | None]:
    kept = list(inputs)
    while kept and kept[-1] is None:
        kept.pop()
    return kept


@contextmanager
def _naming_in_errors(node: onnx.NodeProto) -> Iterator[None]:
    try:
        yield
    except NotConstantError:
        raise
    except (NotImplementedError, ValueError) as error:
        kind = next(kind for kind in (NotImplementedError, OpError, ValueError) if isinstance(error, kind))
        raise kind(f"{protos.label(node)}: {error}") from None


def _result_types(model: onnx.ModelProto, operands: Mapping[str, Variable]) -> tuple[TensorType, ...] | None:
    """The dtypes and containers of the results of a model of one node, by ONNX's inference."""
    typed = onnx.ModelProto.FromString(model.SerializeToString())
    for info, variable in zip(typed.graph.input, operands.values(), strict=True):
        info.type.CopyFrom(tensors.type_proto(replace(type_of(variable), sizes=None)))
    try:
        found = [tensors.type_of(info.type) for info in onnx.shape_inference.infer_shapes(typed).graph.output]
    except (ValueError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return _probed_types(model, operands)
    return tuple(replace(type, sizes=None) for type in found)


def _probed_types(model: onnx.ModelProto, operands: Mapping[str, Variable]) -> tuple[TensorType, ...] | None:
    """For an op that ONNX does not know: the types that it gives for the first rank of unknown operands that fits."""
    for rank in range(7):
        scope = Scope.of(model, GraphData(), None)
        for name, variable in operands.items():
            type = type_of(variable)
            if type.sizes is None and not type.containers:
                type = type.with_shape([sizes.symbol() for _ in range(rank)])
            scope.values[name] = scope.graph.add_placeholder(name, type)
        with suppress(NotImplementedError, UndecidedError, ValueError):
            results = scope.translate_now(model.graph.node[0])
            return tuple(type_of(x).without_shape() for x in results if x is not None)
    return None
