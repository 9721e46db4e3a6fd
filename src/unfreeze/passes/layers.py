"""Finds the dense layers, convolutions and embeddings of a float graph, and how each lays out its weight."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes, editing
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.program import value_of
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, array_of, graph_of, is_stored, producer
from unfreeze.passes.matching import way_back
from unfreeze.passes.quantized_weights import is_fixed
from unfreeze.passes.scores import permutation
from unfreeze.passes.surgery import call_of, data_dependent, remove_unread
from unfreeze.passes.weights import WeightFinder


@dataclass(frozen=True, eq=False)
class Layer:
    node: Node
    weight: Variable
    order: tuple[int, ...]
    """The axes of `weight` that make it `(outputs, inputs, *window)`. An embedding's rows count as its outputs."""

    @property
    def is_embedding(self) -> bool:
        return self.node.op is ops.take

    @property
    def is_convolution(self) -> bool:
        return self.node.op is ops.conv

    @property
    def name(self) -> str:
        return self.node.name or self.node.outputs[0].name

    def as_matrices(self, array: Array) -> Array:
        """An array shaped like the weight, as `(groups, outputs, inputs)`."""
        arranged, groups = array.transpose(self.order), self.node.attributes.get("groups", 1)
        return arranged.reshape(groups, len(arranged) // groups, -1)

    def as_weight(self, matrices: Array) -> Array:
        shape = array_of(self.weight).transpose(self.order).shape
        return np.ascontiguousarray(matrices.reshape(shape).transpose(np.argsort(self.order)))


def float_layers(graph: GraphData) -> list[Layer]:
    """Those that apply a stored weight to data, in running order."""
    finder, data, found = WeightFinder(graph), data_dependent(graph.nodes), []
    for node in graph.nodes:
        if node.op not in (ops.matmul, ops.linear, ops.conv, ops.take) or node.attributes.get("axis", 0):
            continue
        operand = node.inputs[node.op is not ops.take]
        *way, weight = way_back(operand, Trait.KEEPS_VALUES | Trait.PERMUTES)
        if not is_stored(weight) or not (node.op is ops.take or node.inputs[0] in data) or not finder.is_weight(weight):
            continue
        order = list(range(array_of(weight).ndim))
        for step in filter(None, map(producer, reversed(way))):
            order = [order[axis] for axis in permutation(step)] if step.op.has(Trait.PERMUTES) else order
        if node.op is ops.conv or len(order) == 2:
            found.append(Layer(node, weight, tuple(order if node.op in (ops.conv, ops.take) else order[::-1])))
    return found


def fold_into_convolutions(graph: GraphData) -> None:
    """Moves the batch norms, scales and offsets that follow a convolution into its weight and bias."""
    calls: dict[Node, Call] = {}
    for layer in float_layers(graph):
        if not layer.is_convolution or len(graph.readers(layer.weight)) > 1 or layer.weight.dtype != dtypes.FLOAT32:
            continue
        node, kernel = layer.node, layer.as_matrices(array_of(layer.weight))
        folded, factor, offset = _affine_tail(node.outputs[0], kernel.shape[0] * kernel.shape[1])
        if not folded or (node.operands[2] is not None and not is_fixed(node.operands[2])):
            continue
        bias = offset if node.operands[2] is None else value_of(node.operands[2]) * factor + offset
        graph.assign(layer.weight, layer.as_weight(kernel * factor.reshape(*kernel.shape[:2], 1)).astype(np.float32))
        stored = graph.add_stored(graph.fresh_name(f"{layer.weight.name}.bias"), "constant", bias.astype(np.float32))
        calls[node] = Call(node.op, (*node.operands[:2], stored), node.attributes)
        calls |= {step: call_of(ops.identity, operand) for step, operand in folded.items()}
    former = [item for node in calls for item in node.inputs]
    editing.rewire(graph, calls)
    for node in calls:
        if node.op is ops.identity and node.outputs[0] not in graph.default_outputs():
            graph.redirect(node.outputs[0], node.inputs[0])
            former.append(node.outputs[0])
    remove_unread(graph, [item for item in dict.fromkeys(former) if item not in graph.default_outputs()])


def _affine_tail(x: Variable, channels: int) -> tuple[dict[Node, Variable], Array, Array]:
    """The nodes that only scale and shift each channel of `x`, each with its operand; and what they amount to."""
    graph, folded, axis = graph_of(x), {}, 1
    factor, offset = np.ones(channels), np.zeros(channels)
    while len(readers := graph.readers(x)) == 1 and x not in (graph.outputs or ()) and x.shape is not None:
        (node,), others = readers, [item for item in readers[0].inputs if item is not x]
        if node.op.has(Trait.PERMUTES):
            axis = permutation(node).index(axis)
        elif node.op is not ops.identity:
            is_affine = node.op in (ops.add, ops.subtract, ops.multiply) or (
                node.op in (ops.divide, ops.batch_norm) and node.inputs[0] is x
            )
            if not is_affine or len(others) != len(node.inputs) - 1 or not all(map(is_fixed, others)):
                break
            shape = [channels if place == axis else 1 for place in range(len(x.shape))]
            at = [_applied(node, x, np.full(shape, value, np.float64)) for value in (0, 1)]
            if at[0] is None or at[1] is None or list(at[0].shape) != shape:
                break
            slope = (at[1] - at[0]).ravel()
            folded[node], factor, offset = x, factor * slope, offset * slope + at[0].ravel()
        x = node.outputs[0]
    return folded, factor, offset


def _applied(node: Node, x: Variable, probe: Array) -> Array | None:
    operands = [probe if item is x else value_of(item).astype(np.float64) for item in node.inputs]
    if node.op is ops.batch_norm and probe.shape[node.attributes["axis"]] != probe.size:
        return None
    return node.op.evaluate(tuple(operands), node.attributes)[0]
