"""For those who hold ONNX messages in memory, have ops of their own, or want an `onnx.backend`.

The module itself is a backend, so `onnx.backend.test.BackendTest(unfreeze.onnx)` works.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import onnx
from onnx.backend import base

from unfreeze._util.errors import EngineError, FeedError, ModelFileError
from unfreeze.api.graph import Graph, graph_around
from unfreeze.core import dtypes
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable
from unfreeze.engine.choice import Engine
from unfreeze.formats.onnx import protos, reader, tensors
from unfreeze.formats.onnx.import_rules import USER_RULES, Source

__all__ = [
    "Backend",
    "BackendRep",
    "from_model",
    "is_compatible",
    "prepare",
    "register",
    "run_model",
    "run_node",
    "supports_device",
]

_Handler = TypeVar("_Handler", bound=Callable[..., Any])


def from_model(model: onnx.ModelProto) -> Graph:
    """What `unfreeze.load` gives for a file, for a model in memory. The model is left as it is."""
    if not isinstance(model, onnx.ModelProto):
        raise ModelFileError(f"expected an onnx.ModelProto, got {type(model).__name__}; unfreeze.load opens files")
    return graph_around(reader.read_model(model))


def register(op_type: str, *, domain: str = "") -> Callable[[_Handler], _Handler]:
    """A decorator that makes a function the meaning of an op in all files loaded from now on, even of a standard op.

    It is called with the node's inputs as variables, None for one that is left out, and with its attributes as
    keywords. It gives a variable or a tuple of them, made with `unfreeze.ops`, and so has a gradient.
    """
    if not isinstance(op_type, str):
        raise TypeError(f"expected the name of an op, as in @register('Swish', domain='my.ops'), got {op_type!r}")

    def decorate(handler: _Handler) -> _Handler:
        def apply(node: Source, *inputs: Variable | None) -> Any:
            attributes = {name: node.get(name) for name in node.attributes}
            try:
                inspect.signature(handler).bind(*inputs, **attributes)
            except TypeError as error:
                raise ValueError(f"expected inputs and attributes that its handler takes: {error}") from None
            return handler(*inputs, **attributes)

        USER_RULES["" if domain == "ai.onnx" else domain, op_type] = apply
        return handler

    return decorate


class BackendRep(base.BackendRep):
    """A model that is ready to run. `graph` is the ordinary graph behind it."""

    def __init__(self, graph: Graph, inputs: Sequence[str], engine: Engine = "auto") -> None:
        self.graph, self._inputs, self._engine = graph, inputs, engine
        self._outputs = [variable.name for variable in graph.outputs]
        self._results = base.namedtupledict("Outputs", self._outputs)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes a mapping, a list in the order of the model's inputs, or one array. Results go by place or name."""
        if not isinstance(inputs, Mapping):
            values = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(values) > len(self._inputs):
                raise FeedError(f"expected at most {len(self._inputs)} inputs, got {len(values)}")
            inputs = dict(zip(self._inputs, values, strict=False))
        results = self.graph.run({name: _plain(value) for name, value in inputs.items()}, engine=self._engine)
        return self._results(*(results[name] for name in self._outputs))


class Backend(base.Backend):
    """ONNX's standard interface to a runtime. Its methods take `engine` as a keyword."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        return cls.supports_device(device) and not reader.unsupported_nodes(model)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        if not cls.supports_device(device):
            raise EngineError(f"expected the device 'CPU', got {device!r}")
        graph = from_model(model)
        names = sorted((info.name for info in model.graph.input), key=lambda name: graph[name].kind != "placeholder")
        return BackendRep(graph, names, kwargs.get("engine", "auto"))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """Runs one node, by default in the newest opset of its domain; the keyword `opset_version` picks another."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise FeedError(f"expected {len(names)} inputs, got {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        feeds, domain = {name: _plain(value) for name, value in inputs.items()}, protos.domain_of(node)
        newest = onnx.defs.get_schema(node.op_type, domain).since_version if onnx.defs.has(node.op_type, domain) else 1
        opsets = {"": onnx.defs.onnx_opset_version(), domain: kwargs.pop("opset_version", newest)}
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [onnx.helper.make_value_info(name, tensors.type_proto(_type_of(value))) for name, value in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        imports = [onnx.helper.make_opsetid(*entry) for entry in opsets.items()]
        return cls.run_model(onnx.helper.make_model(graph, opset_imports=imports), feeds, device, **kwargs)


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return tensors.DataFiles(None).array(value) if isinstance(value, onnx.TensorProto) else value


def _type_of(value: Any) -> TensorType:
    if isinstance(value, list) and value and all(hasattr(item, "dtype") for item in value):
        return replace(_type_of(value[0]), sizes=None, containers=("list",))
    try:
        return TensorType.of(dtypes.as_array(value))
    except ValueError as error:
        raise FeedError(f"an input of the node: {error}") from None


is_compatible, prepare, supports_device = Backend.is_compatible, Backend.prepare, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
