"""Puts quantisers into a float graph, in the places where runtimes look for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes, editing
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.program import value_of
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, array_of, graph_of, is_stored, map_operands, producer
from unfreeze.ops.quantized.quantization import dequantize, differentiable, quantize, straight_through
from unfreeze.passes.layers import Layer
from unfreeze.passes.matching import is_a, made_by, source_of
from unfreeze.passes.surgery import remove_unread, take_over

_KEEPS_LEVELS = (Trait.FORWARDS | Trait.RESHAPES | Trait.PERMUTES, ops.max_pool)
_FOLDS_INTO_LIMITS = (ops.relu, ops.clip, ops.relu6)


def quantize_weights(graph: GraphData, layers: Sequence[Layer], dtype: DType, block_size: int, highest: int) -> None:
    """Rounds each weight to the nearest of the levels up to `highest`, with a scale for each output.

    With a `block_size`, each output of a matrix has a scale for so many of its inputs.
    """
    successors = {}
    for layer in {layer.weight: layer for layer in reversed(layers)}.values():
        array, name = array_of(layer.weight), layer.weight.name
        is_blocked = bool(block_size) and not layer.is_convolution
        axis, size = layer.order[is_blocked], block_size * is_blocked
        scale = _block_scales(array, axis, size, highest) if is_blocked else _channel_scales(array, axis, highest)
        zero = None if is_blocked else np.zeros(scale.shape, dtype)
        levels = quantize(array, scale, zero, dtype=dtype, axis=axis, block_size=size)[0]
        parts = {"quantized": levels, "scale": scale, "zero_point": zero}
        stored = [
            None if part is None else graph.add_stored(graph.fresh_name(f"{name}_{key}"), "constant", part)
            for key, part in parts.items()
        ]
        successors[layer.weight] = dequantize(*stored, dtype=array.dtype, axis=axis, block_size=size)
    take_over(graph, successors)


def _channel_scales(array: Array, axis: int, highest: int) -> Array:
    largest = np.abs(np.moveaxis(array, axis, 0)).reshape(array.shape[axis], -1).max(1)
    scales: Array = np.where(largest > 0, largest / highest, 1).astype(np.float32)
    return scales


def _block_scales(array: Array, axis: int, size: int, highest: int) -> Array:
    """The largest weight of a block gets the lowest level, which has no counterpart. So a scale may be negative."""
    rows = np.moveaxis(array, axis, -1)
    blocks = np.pad(rows, [(0, 0), (0, -rows.shape[1] % size)]).reshape(len(rows), -1, size)
    extreme = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)[..., 0]
    return np.ascontiguousarray(np.moveaxis(np.where(extreme != 0, extreme / -(highest + 1), 1), -1, axis), np.float32)


def activation_sites(graph: GraphData, layers: Sequence[Layer]) -> dict[Variable, list[Node]]:
    """The activations to quantise, in running order, each with the nodes that are to read it quantised.

    A matrix product needs only its input in bytes. A convolution runs on integers only if its result is in bytes too,
    and a sum of two such results then stays in bytes.
    """
    outputs, sites = set(graph.default_outputs()), dict[Variable, list[Node]]()
    by_node = {layer.node: layer for layer in layers if not layer.is_embedding}

    def add_result(x: Variable) -> None:
        x = _after_activation(x, outputs)
        if x not in outputs:
            sites[x] = [node for node in graph.readers(x) if _reads_data(node, x)]

    for node in graph.nodes:
        x = node.inputs[0] if node.inputs else None
        if x is not None and node in by_node:
            if node not in sites.setdefault(x, []):
                sites[x].append(node)
            if by_node[node].is_convolution:
                add_result(node.outputs[0])
        elif node.op is ops.add and all(node in sites.get(item, ()) for item in node.inputs):
            add_result(node.outputs[0])
        elif (
            x is not None and is_a(node, _KEEPS_LEVELS) and node in sites.get(x, ()) and node.outputs[0] not in outputs
        ):
            result = node.outputs[0]
            sites.setdefault(result, [reader for reader in graph.readers(result) if _reads_data(reader, result)])
    return {x: readers for x, readers in sites.items() if readers and x.dtype == dtypes.FLOAT32}


def _reads_data(node: Node, x: Variable) -> bool:
    return any(item is x and role.use == "data" for role, item in node.op.schema.paired(node.operands))


def _after_activation(x: Variable, outputs: set[Variable]) -> Variable:
    """A runtime folds a ReLU or clip into the limits of the quantiser behind it."""
    end = x
    while len(readers := graph_of(x).readers(end)) == 1 and end not in outputs and readers[0].inputs[0] is end:
        if is_a(readers[0], _FOLDS_INTO_LIMITS):
            return readers[0].outputs[0]
        if not readers[0].op.has(Trait.FORWARDS | Trait.PERMUTES):
            break
        end = readers[0].outputs[0]
    return x


def range_owner(x: Variable, sites: Mapping[Variable, Sequence[Node]]) -> Variable:
    """The activation whose scale `x` shares, as it only holds elements of that."""
    while (node := producer(x)) is not None and is_a(node, _KEEPS_LEVELS) and node in sites.get(node.inputs[0], ()):
        x = node.inputs[0]
    return x


def quantize_activations(
    graph: GraphData,
    sites: Mapping[Variable, Sequence[Node]],
    ranges: Mapping[Variable, tuple[float, float]],
    dtype: DType,
) -> None:
    """`ranges` has an entry for each `range_owner`."""
    settings, (lowest, highest) = {}, dtypes.integer_limits(dtype)
    for x, (low, high) in ranges.items():
        step = (high - low) / (highest - lowest) or 1.0
        parts = {"scale": np.array(step, np.float32), "zero_point": np.array(lowest + round(-low / step), dtype)}
        settings[x] = [
            graph.add_stored(graph.fresh_name(f"{x.name}_{key}"), "constant", part) for key, part in parts.items()
        ]
    changes: dict[Node, dict[Variable, Variable]] = {}
    for x, readers in sites.items():
        scale, zero = settings[range_owner(x, sites)]
        levels = quantize(x, scale, zero, dtype=dtype, axis=None)[0]
        rounded = dequantize(differentiable(levels), scale, zero, dtype=x.dtype, axis=None)
        for item, suffix in ((levels, "quantized"), (rounded, "dequantized")):
            graph.rename(item, graph.fresh_name(f"{x.name}_{suffix}"))
        for node in readers:
            changes.setdefault(node, {})[x] = rounded
    editing.rewire(graph, {node: _reading(node, successors) for node, successors in changes.items()})


def _reading(node: Node, successors: Mapping[Variable, Variable]) -> Call:
    return Call(node.op, map_operands(lambda item: successors.get(item, item), node.operands), node.attributes)


def quantize_biases(graph: GraphData) -> None:
    """Gives the layers that run on integers their biases in int32, with the product of the other two scales."""
    calls, former = {}, []
    for node in graph.nodes:
        layer = node if node.op in (ops.conv, ops.linear) and len(node.inputs) == 3 else None
        if node.op is ops.add and (product := made_by(node.inputs[0], ops.matmul)) and product.name == node.name != "":
            layer = product  # one node of the file, such as a Gemm
        if layer is None or not is_stored(bias := node.inputs[-1]) or len(graph.readers(bias)) > 1:
            continue
        x, weight = (producer(source_of(item, Trait.FORWARDS | Trait.PERMUTES)) for item in layer.inputs[:2])
        if not (x and weight and x.op is weight.op is dequantize and made_by(x.inputs[0], straight_through)):
            continue
        scale = value_of(x.inputs[1]) * value_of(weight.inputs[1])
        if (
            weight.attributes["block_size"]
            or scale.shape != bias.shape
            or np.abs(array_of(bias) / scale).max() >= 2**30
        ):
            continue
        parts = {"quantized": np.rint(array_of(bias) / scale).astype(np.int32), "scale": scale}
        levels, step = (
            graph.add_stored(graph.fresh_name(f"{bias.name}_{key}"), "constant", part) for key, part in parts.items()
        )
        calls[node] = _reading(node, {bias: dequantize(levels, step, dtype=bias.dtype, axis=0)})
        former.append(bias)
    editing.rewire(graph, calls)
    remove_unread(graph, former)
