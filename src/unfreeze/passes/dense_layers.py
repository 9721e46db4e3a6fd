"""The dense layers that can take an adapter, float or quantised, under the names that they had in the model's code."""

from __future__ import annotations

import re
from dataclasses import dataclass

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.graph import GraphData
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, is_stored, producer, type_of
from unfreeze.ops.quantized.masters import as_in_file
from unfreeze.ops.quantized.quantization import (
    accumulator,
    dequantize,
    dynamic_quantize,
    straight_through,
    unpack_fields,
)
from unfreeze.passes.matching import is_a, made_by, source_of
from unfreeze.passes.quantized_weights import is_fixed

_PRODUCTS = (ops.matmul, ops.linear)
_LAYS_OUT = Trait.KEEPS_VALUES | Trait.PERMUTES | Trait.RESHAPES


@dataclass(frozen=True)
class QuantizedLayer:
    """`x` and `result` are the floats on either side of the file's nodes, so that those can stay as they are."""

    node: Node
    stored: Variable
    x: Variable
    result: Variable
    shape: tuple[int, ...]
    """Its inputs and outputs."""


def layer_name(node_name: str, weight: Variable) -> str:
    """Exporters name a node after its module and its op, and a module of a list repeats the list's name."""
    *modules, _ = node_name.strip("/").split("/")
    kept = [name for name, after in zip(modules, [*modules[1:], ""], strict=False) if not after.startswith(f"{name}.")]
    return ".".join(kept) or re.sub(r"([./](MatMul\.)?(weight|kernel))?(_quantized|_Q[248])?$", "", weight.name)


def quantized_layers(graph: GraphData) -> list[QuantizedLayer]:
    inner, found = graph.origin.inner_steps() or set(), []
    for node in (node for node in graph.nodes if is_a(node, _PRODUCTS)):
        decoding, shape = made_by(node.inputs[1], dequantize, _LAYS_OUT), type_of(node.inputs[1]).static_shape
        if decoding is None or shape is None or len(shape) != 2 or is_fixed(node.inputs[0]):
            continue
        stored = source_of(as_in_file(decoding.inputs[0]), (_LAYS_OUT, unpack_fields))
        x, result = _float_input(node.inputs[0], inner), _float_result(graph, node, decoding, inner)
        if is_stored(stored) and x is not None and result is not None:
            found.append(QuantizedLayer(node, stored, x, result, shape))
    return found


def _float_input(x: Variable, inner: set[Variable]) -> Variable | None:
    if (decoding := made_by(x, dequantize)) is not None and decoding.operands[1] is None:
        rounding = made_by(decoding.inputs[0], dynamic_quantize, straight_through)
        return None if rounding is None else _float_input(rounding.inputs[0], inner)
    while x in inner and (node := producer(x)) is not None and is_a(node, Trait.KEEPS_VALUES):
        x = node.inputs[0]
    return None if x in inner or not dtypes.is_float(x.dtype) else x


def _float_result(graph: GraphData, product: Node, decoding: Node, inner: set[Variable]) -> Variable | None:
    """Behind the scale of an integer product, and behind the bias that the file's node adds."""
    y, needs_scale = product.outputs[0], decoding.operands[1] is None
    while needs_scale or y in inner:
        readers = [node for node in graph.readers(y) if node.inputs[0] is y or node.op is not straight_through]
        steps = (Trait.KEEPS_VALUES, accumulator, straight_through, ops.multiply if needs_scale else ops.add)
        if (step := next((node for node in readers if is_a(node, steps)), None)) is None:
            return None
        y, needs_scale = step.outputs[0], needs_scale and step.op is not ops.multiply
    return y if dtypes.is_float(y.dtype) else None
