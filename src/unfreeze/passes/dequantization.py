"""Turns a quantised model back into a float one."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError
from unfreeze.core import editing
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.program import value_of
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, producer
from unfreeze.core.walk import nodes_between
from unfreeze.ops.quantized.quantization import dequantize, dynamic_quantize, straight_through
from unfreeze.passes.matching import ANY, Kind, Pattern, is_a, match
from unfreeze.passes.surgery import call_of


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
    groups = [[item] for item in graph.variables.values() if producer(item) is None]
    groups += [list(node.outputs) for node in graph.nodes]
    unread = [item for group in groups if not any(map(graph.readers, group)) for item in group]
    return [*graph.of_kind("placeholder"), *graph.default_outputs(), *unread]


def _op(kind: Kind, *operands: Pattern, call: str | None = None) -> Pattern:
    return Pattern(kind, operands, call=call, through=ops.cast)


_QUANTIZED_INPUT = _op(dequantize, _op(straight_through, _op(dynamic_quantize, call="quantizer")), call="left")
_PRODUCT = _op((ops.matmul, ops.conv), _QUANTIZED_INPUT, _op(dequantize, call="right"), call="product")
_RESCALED_PRODUCT = Pattern(ops.multiply, [_op(straight_through, ANY, _PRODUCT), _op(ops.multiply, call="scales")])
"""A product of dynamically quantised activations and stored levels, times the scales of both."""


def _is_fixed(x: Variable) -> bool:
    """Whether `x` follows from stored tensors alone, and not by quantising a float weight."""
    nodes = nodes_between((), [x])
    sources = [x, *(item for node in nodes for item in node.inputs)]
    return all(item.kind != "placeholder" for item in sources) and all(node.op.name != "quantize" for node in nodes)


class _Rewriter:
    def __init__(self, graph: GraphData) -> None:
        self._graph = graph
        self.weights: dict[Hashable, Variable] = {}

    def float_form(self, node: Node) -> Call | None:
        match node.op.name:
            case "straight_through":
                return call_of(ops.identity, node.inputs[1])
            case "multiply":
                return self._rescaled_product(node.outputs[0])
            case "dequantize" if node.operands[1] is not None:
                return self._stored(node) or self._looked_up(node)
            case "decode_blocks":
                return self._stored(node)
        return None

    def _weight(self, node: Node, levels: Variable, compute: Callable[[], Array], *key: Hashable) -> Variable:
        """Nodes that read the same levels in the same way share one weight."""
        key = (levels, *node.operands[1:], *node.attributes.values(), *key)
        if key not in self.weights:
            while (source := producer(levels)) is not None:
                levels = source.inputs[0]
            stem = levels.name.removesuffix("_quantized")
            name = self._graph.fresh_name(f"{stem}_dequantized" if stem in self._graph.variables else stem)
            self.weights[key] = self._graph.add_stored(name, "constant", np.array(compute(), order="C"))
        return self.weights[key]

    def _stored(self, node: Node) -> Call | None:
        (result,) = node.outputs
        if not _is_fixed(result):
            return None
        return call_of(ops.identity, self._weight(node, node.inputs[0], lambda: value_of(result)))

    def _looked_up(self, node: Node) -> Call | None:
        """Rows are taken from a quantised table, and dequantised afterwards."""
        levels, *settings = node.operands
        lookup = producer(levels)
        if (
            lookup is None
            or not is_a(lookup, (Trait.ARRANGES | Trait.LOOKS_UP, ops.max_pool))
            or lookup.op.schema.returns_many
        ):
            return None
        table = lookup.inputs[0]
        if not all(map(_is_fixed, (table, *node.inputs[1:]))) or any(value_of(x).size > 1 for x in node.inputs[1:]):
            return None

        def compute() -> Any:
            arrays = [None if item is None else value_of(item).reshape(()) for item in settings]
            return dequantize(value_of(table), *arrays, dtype=node.attributes["dtype"])

        return Call(lookup.op, (self._weight(node, table, compute), *lookup.operands[1:]), lookup.attributes)

    def _rescaled_product(self, total: Variable) -> Call | None:
        if (found := match(_RESCALED_PRODUCT, total)) is None:
            return None
        quantizer, left, right, product, scales = map(
            found.__getitem__, ("quantizer", "left", "right", "product", "scales")
        )
        if left.operands[1:] != (None, quantizer.outputs[2]):
            return None
        others = [item for item in scales.inputs if item is not quantizer.outputs[1]]
        if len(others) != 1 or not _is_fixed(others[0]) or not _is_fixed(right.outputs[0]):
            return None
        x, scale = quantizer.inputs[0], value_of(others[0])
        if x.dtype != total.dtype or scale.ndim > 1 or (product.op.name == "conv" and scale.size > 1):
            return None
        weight = self._weight(
            right, right.inputs[0], lambda: value_of(right.outputs[0]).astype(x.dtype) * scale, *others
        )
        return Call(product.op, (x, weight, *product.operands[2:]), product.attributes)
