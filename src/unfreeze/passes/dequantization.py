"""Turns a quantised model back into a float one."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError
from unfreeze.core import dtypes, editing
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.program import value_of
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, is_unnamed, map_operands, producer
from unfreeze.core.walk import nodes_between
from unfreeze.ops.quantized.quantization import dequantize, dynamic_quantize, quantize, straight_through
from unfreeze.passes.matching import ANY, Kind, Pattern, is_a, made_by, match
from unfreeze.passes.surgery import call_of

_QUANTIZERS_SUFFIX = re.compile(
    r"(_(De)?[qQ]uantizeLinear(_Input|_Output)?|(_output)?_quantized|_dequantized(_\d+)?|_Q[248]"
    r"|_?quant_scaled_output|_quant(_output_scale_mul)?)+$"
)
_MAY_HIDE_AN_ACTIVATION = (Trait.HOLDS_WEIGHTS | Trait.CONTRACTS, ops.add, ops.subtract, ops.multiply)
_ACTIVATION_LIMITS = ((0, 6), (-1, 1), (0, 1))


def dequantize_graph(graph: GraphData, keeps_limits: bool) -> list[Variable]:
    kept, outputs = _ends(graph), graph.outputs
    with graph.undoing_on_error():
        rewriter = _Rewriter(graph, keeps_limits)
        calls = {node: call for node in list(graph.nodes) if (call := rewriter.float_form(node)) is not None}
        if not calls:
            raise GraphError("expected a graph with quantised weights or activations, found none")
        editing.rewire(graph, calls)
    graph.outputs = [item for item in kept if item.kind == "result"]
    for node in [node for node, call in calls.items() if call.op is ops.identity]:
        if node.outputs[0] not in graph.outputs and node.outputs[0] not in graph.states.values():
            graph.redirect(node.outputs[0], node.inputs[0])
    editing.prune(graph, kept)
    graph.outputs = outputs
    weights = [weight for weight in rewriter.weights.values() if graph.variables.get(weight.name) is weight]
    _restore_names(graph, weights, {x: result for (x, _, _), result in rewriter.limited.items() if result is not x})
    return weights


def _restore_names(graph: GraphData, weights: Sequence[Variable], activations: Mapping[Variable, Variable]) -> None:
    """Drops what quantisers add to names. They would make the same names again, and clash."""
    interface = {*graph.of_kind("placeholder"), *graph.default_outputs()}
    for before, after in activations.items():
        if (
            before not in interface
            and graph.variables.get(after.name) is after
            and not (is_unnamed(before) or _QUANTIZERS_SUFFIX.search(before.name))
        ):
            name = before.name  # the quantiser gave the activation's name to the layer in front
            graph.rename(before, graph.fresh_name(f"{name}_linear"))
            graph.rename(after, name)
    for item in [*weights, *graph.of_kind("result")]:
        if item not in interface and (name := _QUANTIZERS_SUFFIX.sub("", item.name)) != item.name:
            node = producer(item)
            is_free = name and name not in graph.variables
            graph.rename(item, name if is_free else graph.fresh_name(node.op.name) if node else item.name)
    for node in graph.nodes:
        node.name = _QUANTIZERS_SUFFIX.sub("", node.name)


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


def _are_equal(a: Variable | None, b: Variable | None) -> bool:
    if a is b or not all(item is None or _is_fixed(item) for item in (a, b)):
        return a is b
    first, second = (np.zeros(1) if item is None else value_of(item).astype(np.float64).ravel() for item in (a, b))
    return np.array_equal(first, second)


class _Rewriter:
    def __init__(self, graph: GraphData, keeps_limits: bool) -> None:
        self._graph = graph
        self.weights: dict[Hashable, Variable] = {}
        self.limited: dict[tuple[Variable, float, float], Variable] = {}
        """For an activation and the limits of its quantiser, what stands in the quantiser's place."""
        self._keeps_limits = keeps_limits
        self._inner = graph.origin.inner_steps() or set()

    def float_form(self, node: Node) -> Call | None:
        match node.op.name:
            case "straight_through":
                return call_of(ops.identity, node.inputs[1])
            case "multiply":
                return self._rescaled_product(node.outputs[0])
            case "dequantize" if node.operands[1] is not None:
                return self._stored(node) or self._looked_up(node) or self._unrounded(node)
            case "decode_blocks":
                return self._stored(node)
            case "transpose" if node.inputs[0] in self._inner and made_by(node.inputs[0], dequantize):
                return self._stored(node)  # a layer of the file keeps its weight transposed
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

    def _unrounded(self, node: Node) -> Call | None:
        """An activation that was quantised, perhaps moved, and is now dequantised."""
        rounding = made_by(node.inputs[0], straight_through)
        real = None if rounding is None else self._real(rounding.inputs[1], node)
        if real is None:
            return None
        return (
            call_of(ops.identity, real)
            if real.dtype == node.outputs[0].dtype
            else call_of(ops.cast, real, dtype=node.outputs[0].dtype)
        )

    def _real(self, twin: Variable, reader: Node) -> Variable | None:
        """What `twin` stands for, if it was made with the scale and zero point by which `reader` reads it."""
        if _is_fixed(twin):  # such as the value of a padding
            return dequantize(twin, *reader.operands[1:], **reader.attributes)  # type: ignore[no-any-return]
        if (node := producer(twin)) is None or node.op is ops.cast:
            return None
        if node.op is dynamic_quantize:
            return node.inputs[0] if reader.operands[1:] == node.outputs[1:3] else None
        if node.op is quantize:
            is_same = all(map(_are_equal, node.operands[1:], reader.operands[1:]))
            return self._limited(node) if is_same else None
        reals = {item: self._real(item, reader) for role, item in node.op.schema.paired(node.operands) if role.shared}
        if None in reals.values() or node.op is ops.relu:
            return None
        with self._graph.naming_nodes(node.name):
            operands = map_operands(lambda item: reals.get(item, item), node.operands)
            return self._graph.apply(node.op, operands, node.attributes)[node.outputs.index(twin)]

    def _limited(self, quantizer: Node) -> Variable | None:
        """Its operand, within the limits that it has."""
        x, settings, dtype = quantizer.inputs[0], quantizer.operands[1:], quantizer.outputs[0].dtype
        earlier = made_by(x, dequantize, (Trait.ARRANGES, ops.max_pool))
        if earlier and earlier.operands[1] is not None and all(map(_are_equal, earlier.operands[1:], settings)):
            rounding = made_by(earlier.inputs[0], straight_through)
            if (rounding or earlier).inputs[0].dtype == dtype:
                return x
        if dtypes.is_float(dtype) or not all(
            item is None or (_is_fixed(item) and value_of(item).size == 1) for item in settings
        ):
            return None
        step, shift = (0.0 if item is None else float(value_of(item).item()) for item in settings)
        low, high = sorted((limit - shift) * step for limit in dtypes.integer_limits(dtype))
        if (x, low, high) not in self.limited:
            self.limited[x, low, high] = (
                self._clip(x, low, high) if self._keeps_limits else self._activation(x, low, high, step)
            )
        return self.limited[x, low, high]

    def _clip(self, x: Variable, low: float, high: float) -> Variable:
        stem, graph = _QUANTIZERS_SUFFIX.sub("", x.name), self._graph
        bounds = {"low": np.array(low, x.dtype), "high": np.array(high, x.dtype)}
        return ops.clip(
            x,
            *(graph.add_stored(graph.fresh_name(f"{stem}_{key}"), "constant", bound) for key, bound in bounds.items()),
        )

    def _activation(self, x: Variable, low: float, high: float, step: float) -> Variable:
        """The ReLU or clip that a quantiser has folded into these limits, if any."""
        if not made_by(x, _MAY_HIDE_AN_ACTIVATION, Trait.KEEPS_VALUES):
            return x
        for bounds in _ACTIVATION_LIMITS:
            if math.isclose(high - low, bounds[1] - bounds[0], rel_tol=1e-5) and abs(low - bounds[0]) <= step:
                return self._clip(x, *bounds)
        return ops.relu(x) if low == 0 else x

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
