"""Reads an ONNX file into a graph that keeps every name."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.errors import ModelFileError, UnsupportedOpError
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable
from unfreeze.formats.onnx import tensors
from unfreeze.formats.onnx.import_rules import OLDEST_OPSET, RULES, Source

_STANDARD_DOMAINS = ("", "ai.onnx")
_CONSTANT_DTYPES = {"value_float": "float32", "value_floats": "float32", "value_int": "int64", "value_ints": "int64"}


def read(path: Path) -> GraphData:
    return _Reader(path, _parse(path)).read()


def _parse(path: Path) -> onnx.ModelProto:
    try:
        content = path.read_bytes()
    except (OSError, ValueError) as error:
        raise ModelFileError(
            f"cannot read {str(path)!r}: {getattr(error, 'strerror', error)}; expected a model file"
        ) from error
    try:
        model = onnx.ModelProto.FromString(content)
        if model.HasField("graph") and model.opset_import:
            return model
    except DecodeError:
        pass
    found = (
        "a Git LFS pointer"
        if content.startswith(b"version https://git-lfs")
        else "another format, or a damaged or cut-off file"
    )
    raise ModelFileError(
        f"cannot read {str(path)!r}: expected an ONNX model, found {found if content else 'an empty file'}"
    )


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for body in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else [])):
                yield from _all_nodes(body)


def _qualified(node: onnx.NodeProto) -> str:
    return str(node.op_type) if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def _label(node: onnx.NodeProto) -> str:
    return f"{_qualified(node)} node {node.name or next(iter(node.output), '')!r}"


def _in_running_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The standard demands this order, but edited files often lack it, and runtimes accept them."""
    producers = {name: number for number, node in enumerate(nodes) for name in node.output if name}
    ordered: list[onnx.NodeProto] = []
    seen: set[int] = set()
    pending = [(number, False) for number in reversed(range(len(nodes)))]
    while pending:
        number, is_ready = pending.pop()
        if is_ready:
            ordered.append(nodes[number])
        elif number not in seen:
            seen.add(number)
            pending.append((number, True))
            pending.extend((producers[name], False) for name in nodes[number].input if name in producers)
    return ordered


class _Reader:
    def __init__(self, path: Path, model: onnx.ModelProto) -> None:
        self._path, self._model, self._graph = path, model, GraphData()
        self._opset = max(
            (entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS), default=OLDEST_OPSET
        )
        self._named: dict[str, Variable] = {}
        self._weights_are_initializers = False

    @contextmanager
    def _blaming(self, what: str, op: str = "") -> Iterator[None]:
        where = f"cannot read {str(self._path)!r}: {what}"
        try:
            yield
        except NotImplementedError as error:
            raise UnsupportedOpError(f"{where}: {error}", (op,)) from None
        except UndecidedError:
            raise UnsupportedOpError(f"{where}: expected an input whose rank the file declares", (op,)) from None
        except (ValueError, TypeError, OSError) as error:
            raise ModelFileError(f"{where}: {error}") from error

    def read(self) -> GraphData:
        source, graph = self._model.graph, self._graph
        self._require_support()
        graph.reserved_names = {name for node in source.node for name in node.output}
        for tensor in source.initializer:
            with self._blaming(f"initializer {tensor.name!r}"):
                self._named[tensor.name] = graph.add_stored(
                    tensor.name, "constant", tensors.array_of(tensor, self._path.parent)
                )
        self._weights_are_initializers = any(dtypes.is_float(variable.dtype) for variable in self._named.values())
        stored = set(self._named)
        for info in source.input:
            if (
                info.name not in stored
            ):  # an initializer that is listed as an input too is a default, and stays feedable
                with self._blaming(f"input {info.name!r}"):
                    self._named[info.name] = graph.add_placeholder(info.name, tensors.type_of(info))
        for node in _in_running_order(source.node):
            with self._blaming(_label(node), _qualified(node)), graph.naming_nodes(node.name):
                self._add(node)
        with self._blaming("the outputs"):
            graph.outputs = [self._variable(info.name) for info in source.output]
        graph.reserved_names, graph.relies_on_ranks = (), True
        metadata = {entry.key: entry.value for entry in self._model.metadata_props}
        graph.origin["onnx"] = {
            "opset": self._opset,
            "ir_version": self._model.ir_version,
            "name": source.name,
            "metadata": metadata,
        }
        return graph

    def _require_support(self) -> None:
        missing = [node for node in _all_nodes(self._model.graph) if _qualified(node) not in (*RULES, "Constant")]
        if missing:
            counts, first = Counter(map(_qualified, missing)), {_qualified(node): node for node in reversed(missing)}
            lines = [
                f"\n  {_label(first[op])}" + (f" and {count - 1} more" if count > 1 else "")
                for op, count in sorted(counts.items())
            ]
            message = (
                f"cannot read {str(self._path)!r}: expected supported ops only, but these are not:{''.join(lines)}"
            )
            raise UnsupportedOpError(message, tuple(sorted(counts)))
        with self._blaming("the opset"):
            if not OLDEST_OPSET <= self._opset <= onnx.defs.onnx_opset_version():
                raise ValueError(
                    f"expected a version from {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}, got {self._opset}"
                )
        with self._blaming("the initializers"):
            if self._model.graph.sparse_initializer:
                raise ValueError("expected dense tensors, got sparse ones")

    def _variable(self, name: str) -> Variable:
        if name not in self._named:
            raise ValueError(
                f"expected {name!r} to be an input, an initializer or the output of a node that is not in a cycle"
            )
        return self._named[name]

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return tensors.array_of(value, self._path.parent)
        return value.decode() if isinstance(value, bytes) else value

    def _add(self, node: onnx.NodeProto) -> None:
        source = Source(
            node.op_type, self._opset, {attribute.name: self._attribute(attribute) for attribute in node.attribute}
        )
        if not node.output or not node.output[0]:
            raise ValueError("expected an output")
        if any(node.output[1:]):
            raise NotImplementedError(f"only the first output is supported, and the node has {list(node.output)}")
        name = node.output[0]
        if node.op_type == "Constant":
            result = self._constant(name, source)
        else:
            inputs = [self._variable(item) if item else None for item in node.input]
            rule = RULES[node.op_type]
            try:
                inspect.signature(rule).bind(source, *inputs)
            except TypeError:
                raise ValueError(f"expected another number of inputs than {len(inputs)}") from None
            result = rule(source, *inputs)
            result = (ops.identity(result) if self._named.get(result.name) is result else result).rename(name)
        if source.unread:
            raise NotImplementedError(f"the attributes {sorted(source.unread)} are not supported")
        self._named[name] = result

    def _constant(self, name: str, source: Source) -> Variable:
        form = next((form for form in _CONSTANT_DTYPES if form in source.unread), None)
        if form is None and not isinstance(source.unread.get("value"), np.ndarray):
            raise NotImplementedError(f"only dense numbers are supported, got the attributes {sorted(source.unread)}")
        array = source.get("value") if form is None else np.array(source.get(form), _CONSTANT_DTYPES[form])
        variable = self._graph.add_stored(name, "constant", array)
        if self._weights_are_initializers or array.size <= 1:  # some exporters write their weights as Constant nodes
            self._graph.literals.add(variable)
        return variable
