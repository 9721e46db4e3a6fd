"""Writes part of a graph as an ONNX model. What came from a file, and was not edited, goes back as it was."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from unfreeze import ops
from unfreeze._util.errors import ModelFileError, OpError, UnsupportedOpError
from unfreeze._version import __version__
from unfreeze.core import dtypes
from unfreeze.core.assumptions import DataDependentSizeError, UndecidedError
from unfreeze.core.boxes import Box
from unfreeze.core.graph import GraphData
from unfreeze.core.types import TensorType
from unfreeze.core.variable import (
    Node,
    Variable,
    flatten,
    is_unnamed,
    map_operands,
    producer,
    stored_value,
    trace_of,
    type_of,
)
from unfreeze.core.walk import nodes_between
from unfreeze.formats.importing.provenance import ImportedNode, if_unedited, sources_of
from unfreeze.formats.onnx import protos, tensors
from unfreeze.formats.onnx.export.quantized import least_opset, operands_to_write
from unfreeze.formats.onnx.export.target import (
    OLDEST_OPSET,
    InexpressibleError,
    OpsetError,
    Target,
    is_complex,
    needed_nodes,
    stored_array,
)
from unfreeze.formats.onnx.origin import OnnxOrigin
from unfreeze.formats.onnx.verbatim import Dialect
from unfreeze.ops.quantized.quantization import dequantize

DEFAULT_OPSET = 21
_OPTIONAL_INPUTS_IR, _FUNCTIONS_IR = 4, 8
_REASONS = {
    UndecidedError: "needs inputs of known rank, and numbers for some sizes; declare them with set_shape",
    DataDependentSizeError: "needs as a constant what is known only when it runs",
}


def write(
    graph: GraphData,
    outputs: Sequence[Variable],
    path: Path,
    opset: int | None = None,
    external_data: bool | None = None,
) -> None:
    refusal, original = f"cannot save {str(path)!r}", _Original(graph)
    newest = onnx.defs.onnx_opset_version()
    if opset is None:
        others = (*range(DEFAULT_OPSET, newest + 1), *reversed(range(OLDEST_OPSET, DEFAULT_OPSET)))
        opsets = list(dict.fromkeys([original.opset or DEFAULT_OPSET, *others]))
        added = [node for node in graph.nodes if node.op is dequantize and node.outputs[0] not in original.imported]
        opsets = list(dict.fromkeys([max([opsets[0], *map(least_opset, added)]), *opsets]))
    elif type(opset) is int and (OLDEST_OPSET <= opset <= newest or opset == original.opset):
        opsets = [opset]
    else:
        raise ModelFileError(f"{refusal}: expected an opset from {OLDEST_OPSET} to {newest}, got {opset!r}")

    attempts = []
    for version in opsets:
        writer = _Writer(graph, list(dict.fromkeys(outputs)), original, version)
        if not writer.problems:
            return writer.target.storage.save(writer.model(), path, external_data)
        attempts.append(writer.problems)
        if writer.is_hopeless and version >= DEFAULT_OPSET:
            break
    problems = min(attempts, key=len)
    listed = "".join(
        f"\n  {nodes[0]}{f' and {len(nodes) - 1} more' if nodes[1:] else ''}: {reason}"
        for (_, reason), nodes in sorted(problems.items())
    )
    raise UnsupportedOpError(
        f"{refusal}: expected ops that ONNX can express, but these are not:{listed}",
        tuple(sorted({name for name, _ in problems})),
    )


class _Original:
    """What is known of the file that a graph came from; nothing, if it came from none."""

    def __init__(self, graph: GraphData) -> None:
        origin = graph.origin if isinstance(graph.origin, OnnxOrigin) else OnnxOrigin()
        self.shell = onnx.ModelProto.FromString(origin.shell)
        self.opset = origin.opsets.get("")
        self.dialect = Dialect(self.shell)
        self.constant_nodes = origin.constant_nodes
        self.unedited: dict[Variable, ImportedNode] = {}
        self.names: dict[Variable, str] = {}
        self.read: set[Variable] = set()
        self.imported = {item for imported in origin.nodes for state in imported.nodes for item in state.node.outputs}
        for imported in origin.nodes:
            self.names |= {item: name for name, item in _values(imported, onnx.NodeProto.FromString(imported.proto))}
            self.read.update(sources_of(imported))
            if (current := if_unedited(imported, graph)) is not None:
                self.unedited |= {item: current for item in imported.outputs if item is not None}
        source = self.shell.graph
        self.inputs, self.outputs, self.inner = (
            {info.name: info for info in infos} for infos in (source.input, source.output, source.value_info)
        )

    def info(self, infos: dict[str, onnx.ValueInfoProto], variable: Variable) -> onnx.ValueInfoProto | None:
        """A copy, under the variable's present name."""
        if (info := infos.get(self.names.get(variable, variable.name))) is None:
            return None
        info = onnx.ValueInfoProto.FromString(info.SerializeToString())
        info.name = variable.name
        return info


def _values(imported: ImportedNode, node: onnx.NodeProto) -> Iterator[tuple[str, Variable]]:
    """What an imported node reads and makes, under the names that it knows."""
    pairs = zip((*node.input, *node.output), (*imported.inputs, *imported.outputs), strict=True)
    return ((name, item) for name, item in (*pairs, *imported.captured.items()) if item is not None)


class _Writer:
    """One attempt, at one opset."""

    def __init__(self, graph: GraphData, outputs: list[Variable], original: _Original, opset: int) -> None:
        self._graph, self._outputs, self._original = graph, outputs, original
        self.target = Target(opset, graph.variables)
        self.problems: dict[tuple[str, str], list[str]] = {}
        self.is_hopeless = False
        """Whether there is a problem that no other opset solves."""
        self._protos: dict[ImportedNode, onnx.NodeProto | None] = {}
        self._makers: dict[Variable, ImportedNode | Node | None] = {}
        self._names: dict[Variable, str] = {}
        self._as_imported: set[Variable] = set()
        """Values whose shapes are still what the file declared."""
        self._inputs: dict[Variable, onnx.ValueInfoProto] = {}
        self._initializers: list[onnx.TensorProto] = []

        steps = self._without_renames(self._plan())
        sources = [item for item, maker in self._makers.items() if maker is None]
        order = {item: place for place, item in enumerate(graph.variables.values())}
        for source in sorted(sources, key=lambda item: order.get(item, len(order))):
            self._attempt(source, self._add_source)
        for step in steps:
            self._attempt(step, self._add_imported if isinstance(step, ImportedNode) else self._add_node)
        for item in (*self._inputs, *outputs):
            if is_complex(item):
                self.is_hopeless = True
                reason = "runtimes take and give no complex numbers; use the real and imaginary parts"
                self.problems.setdefault(("complex", reason), []).append(repr(item.name))

    def _maker(self, variable: Variable) -> ImportedNode | Node | None:
        if (imported := self._original.unedited.get(variable)) is None:
            return producer(variable)
        if imported not in self._protos:
            node = onnx.NodeProto.FromString(imported.proto)
            # Nodes that we write keep complex numbers in another form.
            fits = self._original.dialect.fits(node, self.target.opset) and not any(
                is_complex(item) for _, item in _values(imported, node)
            )
            if protos.makes_maps(node):  # which only a caller can take, under the type that the file declared
                fits = fits and self._is_last_output(variable)
                if isinstance(classes := (variable.shape or (None,))[-1], int):
                    protos.fit_labels(node, classes)
            self._protos[imported] = node if fits else None
        return producer(variable) if self._protos[imported] is None else imported

    def _is_last_output(self, variable: Variable) -> bool:
        is_read = any(variable in node.inputs for node in nodes_between((), self._outputs))
        return not is_read and self._original.info(self._original.outputs, variable) is not None

    def _plan(self) -> list[ImportedNode | Node]:
        """What the outputs need, in an order in which it can run, and as far as possible in the graph's."""

        def needs(step: ImportedNode | Node) -> list[Variable]:
            return sources_of(step) if isinstance(step, ImportedNode) else flatten(operands_to_write(step))

        def serial(step: ImportedNode | Node) -> int:
            return (step.nodes[0].node if isinstance(step, ImportedNode) else step).serial

        found: dict[ImportedNode | Node, None] = {}
        pending = list(self._outputs)
        while pending:
            if (variable := pending.pop()) not in self._makers:
                self._makers[variable] = maker = self._maker(variable)
                if maker is not None and maker not in found:
                    found[maker] = None
                    pending += needs(maker)
        done: dict[ImportedNode | Node, None] = {}
        stack = [(step, False) for step in sorted(found, key=serial, reverse=True)]
        while stack:
            step, is_ready = stack.pop()
            if is_ready:
                done[step] = None
            elif step not in done:
                stack.append((step, True))
                stack += [(maker, False) for item in needs(step) if (maker := self._makers[item]) is not None]
        return list(done)

    def _without_renames(self, steps: list[ImportedNode | Node]) -> list[ImportedNode | Node]:
        """Where an identity only gives a nameless result the name of an output, the result takes that name itself."""
        kept: list[ImportedNode | Node] = []
        for step in steps:
            if isinstance(step, Node) and step.op is ops.identity and step.outputs[0] in self._outputs:
                x = step.inputs[0]
                if self._makers[x] is not None and is_unnamed(x) and x not in self._outputs and x not in self._names:
                    self._names[x] = step.outputs[0].name
                    continue
            kept.append(step)
        return kept

    def _attempt(self, step: Any, add: Callable[[Any], None]) -> None:
        try:
            add(step)
        except (InexpressibleError, OpError, UndecidedError, DataDependentSizeError) as error:
            self.is_hopeless |= not isinstance(error, OpsetError)
            name = step.op.name if isinstance(step, Node) else "constant"
            self.problems.setdefault((name, _REASONS.get(type(error), str(error))), []).append(repr(step))

    def _name(self, variable: Variable) -> str:
        if variable not in self._names and trace_of(variable) is not self._graph:
            self._names[variable] = self.target.fresh_name(variable.name)  # it was pruned; its name may be another's
        return self._names.get(variable, variable.name)

    def _add_source(self, variable: Variable) -> None:
        target, original, array, name = self.target, self._original, stored_value(variable), self._name(variable)
        if variable is self._graph.run_counter:
            target.write("", [name], lambda: [_random_counter(target)])
        elif array is None:
            self._inputs[variable] = self._declare_input(variable)
        elif isinstance(array, Box):
            target.write("", [name], lambda: [target.literal(array)])
        else:
            self._as_imported.add(variable)
            takes_any_dtype = target.opset >= 9 or variable in original.constant_nodes
            if variable in self._graph.literals and takes_any_dtype:
                # As a Constant node, it is not taken for a weight when the file is read again.
                node_name = original.constant_nodes.get(variable, "")
                target.add_constant(name, array, node_name and target.fresh_name(node_name, target.node_names))
                return
            self._initializers.append(target.storage.tensor(stored_array(array), name))
            # Before, every initializer had to be an input too. Now that would keep runtimes from folding it.
            if original.shell.ir_version >= _OPTIONAL_INPUTS_IR and (info := original.info(original.inputs, variable)):
                self._inputs[variable] = info if _describes(info, type_of(variable)) else _value_info(variable)

    def _declare_input(self, variable: Variable) -> onnx.ValueInfoProto:
        info = self._original.info(self._original.inputs, variable)
        if info is not None and tensors.type_proto(tensors.type_of(info.type)) == tensors.type_proto(type_of(variable)):
            self._as_imported.add(variable)
            return info
        return _value_info(variable, info)

    def _add_imported(self, imported: ImportedNode) -> None:
        node = self._protos[imported]
        assert node is not None
        known = self._original.names
        read = [(name, item) for name, item in _values(imported, node) if item not in imported.outputs]
        if keeps_shapes := all(item in self._as_imported and known.get(item) == name for name, item in read):
            self._as_imported.update(item for item in imported.outputs if item is not None)
        names = {name: self._name(item) for name, item in _values(imported, node)}
        self._original.dialect.write(self.target, node, names, keeps_shapes)

    def _add_node(self, node: Node) -> None:
        target = self.target
        operands = map_operands(
            lambda item: target.named(
                self._name(item), type_of(item), stored_value(item) if item.kind == "constant" else None
            ),
            operands_to_write(node),
        )
        names = [self._name(item) if self._makers.get(item) is node else None for item in node.outputs]
        target.write(node.name, names, lambda: target.apply(node.op, operands, node.attributes))

    def _declare_output(self, variable: Variable) -> onnx.ValueInfoProto:
        info = self._original.info(self._original.outputs, variable)
        if info is not None and variable in self._as_imported and _describes(info, type_of(variable)):
            return info
        maker = self._makers[variable]
        node = self._protos[maker] if isinstance(maker, ImportedNode) else None
        if info is not None and node is not None and protos.makes_maps(node):
            return info
        ours = _value_info(variable, info)
        dims, theirs = (item.type.tensor_type.shape.dim for item in (ours, info or ours))
        if variable.shape is None and not type_of(variable).containers:  # edits keep ranks
            dims.extend(onnx.TensorShapeProto.Dimension() for _ in list(theirs))
        if len(dims) == len(theirs):
            taken = {dim.dim_param for item in self._inputs.values() for dim in item.type.tensor_type.shape.dim}
            for dim, named in zip(dims, theirs, strict=True):  # a name that no input has promises nothing
                is_open = not dim.HasField("dim_value") and dim.dim_param not in taken - {""}
                if is_open and named.dim_param and named.dim_param not in taken:
                    dim.dim_param = named.dim_param
        return ours

    def _declared_inputs(self) -> Iterable[onnx.ValueInfoProto]:
        """Callers of the original file feed even the inputs that it never read."""
        original, inputs = self._original, dict(self._inputs)
        if original.outputs.keys() <= {original.names.get(item, item.name) for item in self._outputs}:
            for item in self._graph.of_kind("placeholder"):
                if item not in original.read and item not in inputs and item.name in original.inputs:
                    inputs[item] = self._declare_input(item)
        places = {name: place for place, name in enumerate(original.inputs)}
        order = sorted(inputs, key=lambda item: places.get(original.names.get(item, item.name), len(places)))
        return [inputs[item] for item in order]

    def model(self) -> onnx.ModelProto:
        target, original = self.target, self._original
        model = onnx.ModelProto.FromString(original.shell.SerializeToString())
        for field in ("opset_import", "functions"):
            model.ClearField(field)
        for field in ("input", "output", "value_info", "quantization_annotation"):
            model.graph.ClearField(field)
        if self._graph.metadata != protos.metadata_of(model):
            onnx.helper.set_model_props(model, self._graph.metadata)
        model.producer_name, model.producer_version = "unfreeze", __version__
        model.opset_import.extend(itertools.starmap(onnx.helper.make_opsetid, self._opsets().items()))
        for function in target.functions.values():
            model.functions.append(function)
            for entry in model.functions[-1].opset_import:
                if target.opset != original.opset and not protos.domain_of(entry):
                    entry.version = target.opset
        model.ir_version = self._ir_version()

        body = model.graph
        body.name = body.name or "graph"
        # Arithmetic on known sizes was done while writing, and may have left its operands without readers.
        nodes = needed_nodes(target.nodes, names := [item.name for item in self._outputs])
        body.node.extend(nodes)
        body.input.extend(self._declared_inputs())
        read = {name for node in nodes for name in (*node.input, *protos.captured_names(node))}
        read.update(names, (info.name for info in body.input))
        body.initializer.extend(tensor for tensor in self._initializers if tensor.name in read)
        body.output.extend(map(self._declare_output, self._outputs))
        for item, maker in self._makers.items():
            if maker is not None and item in self._as_imported and item.name in read and item.name not in names:
                info = original.info(original.inner, item)
                body.value_info.extend([info] if info is not None and _describes(info, type_of(item)) else [])
        return model

    def _opsets(self) -> dict[str, int]:
        return {"": 0, **self.target.domains} | {"": self.target.opset}

    def _ir_version(self) -> int:
        if self.target.opset == self._original.opset:
            return max(int(self._original.shell.ir_version), _OPTIONAL_INPUTS_IR)
        least: int = onnx.IR_VERSION
        with suppress(ValueError):
            least = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", self.target.opset)])
        return max(least, self._original.shell.ir_version, _FUNCTIONS_IR) if self.target.functions else int(least)


def _random_counter(target: Target) -> Variable:
    """A file has no count of its runs to seed its random ops with, so it draws one."""
    double = onnx.TensorProto.DOUBLE
    draw = target.emit("RandomUniform", type=TensorType(dtypes.FLOAT64, (1,)), shape=[1], dtype=double, high=2.0**53)
    counter: Variable = ops.take(ops.cast(draw, dtypes.INT64), np.int64(0))
    return counter


def _value_info(variable: Variable, former: onnx.ValueInfoProto | None = None) -> onnx.ValueInfoProto:
    info = onnx.ValueInfoProto(name=variable.name)
    if former is not None:
        info.CopyFrom(former)
    info.type.CopyFrom(tensors.type_proto(type_of(variable)))
    return info


def _describes(info: onnx.ValueInfoProto, type: TensorType) -> bool:
    """Whether nothing that we know contradicts a declaration."""
    try:
        declared = tensors.type_of(info.type)
    except ValueError:
        return False
    if (declared.dtype, declared.containers) != (type.dtype, type.containers):
        return False
    if declared.sizes is None or type.sizes is None:
        return True
    return declared.ndim == type.ndim and all(
        a == b or not (isinstance(a, int) and isinstance(b, int))
        for a, b in zip(declared.sizes, type.sizes, strict=True)
    )
