"""Turns a quantised model back into a float one."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from unfreeze._util.errors import GraphError
from unfreeze.core import editing
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.program import Program
from unfreeze.core.registry import OPS
from unfreeze.core.variable import Node, Variable, producer
from unfreeze.core.walk import nodes_between
from unfreeze.engine.reference import Interpreter
from unfreeze.ops.quantized.quantization import REARRANGING, dequantize


def dequantize_graph(graph: GraphData) -> list[Variable]:
    kept, outputs = _ends(graph), graph.outputs
    with graph.undoing_on_error():
        rewriter = _Rewriter(graph)
        calls = {node: call for node in list(graph.nodes) if (call := rewriter.float_form(node)) is not None}
        if not calls:
            raise GraphError("expected a graph with quantised weights or activations, found none")
        editing.rewire(graph, calls)
    editing.prune(graph, kept)
    graph.outputs = outputs
    return [weight for weight in rewriter.weights.values() if graph.variables.get(weight.name) is weight]


def _ends(graph: GraphData) -> list[Variable]:
    """The inputs, the outputs, and whatever else nothing reads."""
    unread = [
        variable
        for variable in graph.variables.values()
        if not any(map(graph.readers, producer(variable).outputs if producer(variable) else [variable]))
    ]
    return [*graph.of_kind("placeholder"), *graph.default_outputs(), *unread]


def _maker(x: Variable | None, *names: str) -> Any:
    """The node that makes `x`, casts apart, if its op is one of these."""
    node = None if x is None else producer(x)
    if node is not None and node.op.name == "cast":
        return _maker(node.inputs[0], *names)
    return node if node is not None and node.op.name in names else None


def _is_fixed(x: Variable) -> bool:
    """Whether `x` follows from stored tensors alone, and not by quantising a float weight."""
    nodes = nodes_between((), [x])
    sources = [x, *(item for node in nodes for item in node.inputs)]
    return all(item.kind != "placeholder" for item in sources) and all(node.op.name != "quantize" for node in nodes)


def _value(x: Variable) -> Array:
    return Interpreter(Program((), [x]))([])[0]


class _Rewriter:
    def __init__(self, graph: GraphData) -> None:
        self._graph = graph
        self.weights: dict[Hashable, Variable] = {}

    def float_form(self, node: Node) -> Call | None:
        match node.op.name:
            case "straight_through":
                return Call(OPS["identity"], (node.inputs[1],), {})
            case "multiply":
                return self._rescaled_product(*node.inputs) or self._rescaled_product(*node.inputs[::-1])
            case "dequantize" if node.operands[1] is not None:
                return self._stored(node) or self._looked_up(node)
            case "decode_blocks":
                return self._stored(node)
        return None

    def _weight(self, node: Node, levels: Variable, compute: Callable[[], Array], *key: Hashable) -> Variable:
        """Nodes that read the same levels in the same way share one weight."""
        key = (levels, *node.operands[1:], *node.attributes.values(), *key)
        if key not in self.weights:
            while producer(levels) is not None:
                levels = producer(levels).inputs[0]
            stem = levels.name.removesuffix("_quantized")
            name = self._graph.fresh_name(f"{stem}_dequantized" if stem in self._graph.variables else stem)
            self.weights[key] = self._graph.add_stored(name, "constant", np.array(compute(), order="C"))
        return self.weights[key]

    def _stored(self, node: Node) -> Call | None:
        (result,) = node.outputs
        if not _is_fixed(result):
            return None
        return Call(OPS["identity"], (self._weight(node, node.inputs[0], lambda: _value(result)),), {})

    def _looked_up(self, node: Node) -> Call | None:
        """Rows are taken from a quantised table, and dequantised afterwards."""
        levels, *settings = node.operands
        lookup = producer(levels)
        if lookup is None or lookup.op.name not in REARRANGING or lookup.op.schema.returns_many:
            return None
        table = lookup.inputs[0]
        if not all(map(_is_fixed, (table, *node.inputs[1:]))) or any(_value(x).size > 1 for x in node.inputs[1:]):
            return None

        def compute() -> Any:
            arrays = [None if item is None else _value(item).reshape(()) for item in settings]
            return dequantize(_value(table), *arrays, dtype=node.attributes["dtype"])

        return Call(lookup.op, (self._weight(node, table, compute), *lookup.operands[1:]), lookup.attributes)

    def _rescaled_product(self, total: Variable, factor: Variable) -> Call | None:
        """A product of dynamically quantised activations and stored levels, times the scales of both."""
        widening, scales = _maker(total, "straight_through"), _maker(factor, "multiply")
        if widening is None or scales is None or (product := _maker(widening.inputs[1], "matmul", "conv")) is None:
            return None
        left, right = (_maker(item, "dequantize") for item in product.inputs[:2])
        rounded = left and _maker(left.inputs[0], "straight_through")
        quantizer = rounded and _maker(rounded.inputs[0], "dynamic_quantize")
        if not quantizer or not right or left.operands[1:] != (None, quantizer.outputs[2]):
            return None
        others = [item for item in scales.inputs if item is not quantizer.outputs[1]]
        if len(others) != 1 or not _is_fixed(others[0]) or not _is_fixed(right.outputs[0]):
            return None
        x, scale = quantizer.inputs[0], _value(others[0])
        if x.dtype != total.dtype or scale.ndim > 1 or (product.op.name == "conv" and scale.size > 1):
            return None
        weight = self._weight(right, right.inputs[0], lambda: _value(right.outputs[0]).astype(x.dtype) * scale, *others)
        return Call(product.op, (x, weight, *product.operands[2:]), product.attributes)
