"""Standardises features and targets inside the graph.

A model may have been trained on raw values or on standardised ones, and its file does not say which. So the same nodes
can be given two sets of values: one that standardises, and one with which the model computes just what it did before.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from unfreeze import ops
from unfreeze.api.graph import Graph, data_of
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.public_node import Node as PublicNode
from unfreeze.core.variable import Node, Variable, producer
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.finetune.data.examples import widened
from unfreeze.finetune.heads import Head, rename_output
from unfreeze.passes.matching import is_a
from unfreeze.passes.surgery import data_dependent

_DENSE = (ops.matmul, ops.linear)
_LAYERS = (*_DENSE, ops.conv, ops.lstm, ops.gru, ops.rnn)
"""Those that take their features as the first operand, along an axis that is known."""
_PIXEL_COLUMNS = 64


@dataclass
class Choice:
    """The values of some stored variables, under a sentence that says what they do."""

    summary: str
    values: dict[Variable, Array] = field(default_factory=dict)

    def take(self) -> None:
        for variable, array in self.values.items():
            variable.value = np.asarray(array, variable.dtype)


def _literal(graph: Graph, array: Array, dtype: dtypes.DType) -> Variable:
    """Unlike a named constant, it is not taken for a weight when the model is tuned again."""
    return data_of(graph).literal(np.asarray(array, dtype))


def first_layers(graph: Graph) -> dict[Variable, list[Node]]:
    """What the first layers read, after any preparation that the model has for its features."""
    nodes = nodes_between((), graph.outputs)
    data, learnt, found = data_dependent(nodes), set[Variable](), dict[Variable, list[Node]]()
    for node in nodes:
        looks_up = is_a(node, (ops.take, ops.gather)) and node.inputs[0] not in data and node.outputs[0] in data
        if is_a(node, _LAYERS) and (x := node.inputs[0]) in data and x not in learnt and dtypes.is_float(x.dtype):
            found.setdefault(x, []).append(node)
        if (is_a(node, _LAYERS) and node.outputs[0] in data) or looks_up or not learnt.isdisjoint(node.inputs):
            learnt.update(node.outputs)
    return found


def scaler_constants(graph: Graph) -> set[Variable]:
    """Those by which the model shifts and scales its features itself. They only look like weights."""
    nodes = nodes_between((), list(first_layers(graph)))
    return {item for node in nodes if is_a(node, (ops.subtract, ops.divide, ops.multiply)) for item in node.inputs}


def _is_standard(mean: Array, deviation: Array) -> bool:
    return bool(np.all((abs(mean) <= 1) & (deviation >= 0.2) & (deviation <= 3)))


class _Moments:
    """Of each column, over batches of rows."""

    def __init__(self) -> None:
        self._parts: list[Array] = []

    def add(self, values: Array) -> None:
        with np.errstate(all="ignore"):
            counts, are_flags = np.full(values.shape[1], len(values)), np.isin(values, (0, 1)).all(axis=0)
            self._parts.append(
                np.stack([counts, values.mean(0), values.var(0), values.min(0), values.max(0), are_flags])
            )

    def scaling(self) -> tuple[Array, Array] | None:
        """The mean and deviation of each column, or of all if they share a range as pixels do. None if all is well."""
        parts = np.stack(self._parts, axis=1)
        if not np.isfinite(parts).all():
            return None
        floors, peaks = parts[3].min(axis=0), parts[4].max(axis=0)
        spans = peaks - floors.min()
        if peaks.size >= _PIXEL_COLUMNS and np.median(floors) == floors.min() and np.median(spans) >= 0.8 * spans.max():
            parts = parts.reshape(len(parts), -1, 1)
        counts, means, variances, _, _, flags = parts
        mean, is_flag = np.average(means, 0, counts), flags.all(axis=0)
        deviation = np.sqrt(np.average(variances + (means - mean) ** 2, 0, counts))
        mean = np.where(is_flag, 0, mean)
        deviation = np.where(is_flag, 1, np.where(deviation > 1e-7 * abs(mean), deviation, np.maximum(abs(mean), 1)))
        return None if _is_standard(mean, deviation) else (mean, deviation)


def _feature_axis(layer: Node) -> int:
    """A convolution has its features on the second axis, and all other layers on the last."""
    return 1 if layer.op is ops.conv else -1


def _matrix(graph: Graph, layer: Node) -> tuple[Variable, bool] | None:
    """The parameter that only this dense layer multiplies with, and whether it is stored transposed."""
    if not is_a(layer, _DENSE) or len(layer.inputs[1].shape or ()) != 2:
        return None
    weight, flipped = layer.inputs[1], False
    while len(data_of(graph).readers(weight)) == 1:
        if (node := producer(weight)) is None:
            return (weight, flipped) if weight.kind == "parameter" and weight.dtype.itemsize >= 4 else None
        if node.op is not ops.transpose or node.attributes["axes"] not in (None, (1, 0)):
            break
        weight, flipped = node.inputs[0], not flipped
    return None


def scale_features(graph: Graph, head: Head, sample: Iterable[dict[str, Array]]) -> list[Choice]:
    layers = first_layers(graph)
    moments, ranks = {x: _Moments() for x in layers}, dict[Variable, int]()
    for feeds in sample if layers else ():
        for x, values in zip(layers, graph.run(feeds, list(layers)).values(), strict=True):
            values, ranks[x] = np.moveaxis(values, _feature_axis(layers[x][0]), -1), values.ndim
            moments[x].add(values.reshape(-1, values.shape[-1]).astype(np.float64))
    as_before = Choice("The model does best with the features as it had them, so it starts as it was.")
    standard = Choice("Features are standardised inside the model, which takes them raw.")
    for x, readers in layers.items():
        axis, rank = _feature_axis(readers[0]), ranks[x]
        if (found := moments[x].scaling()) is None:
            continue
        if axis == 1:
            found = found[0].reshape(-1, *[1] * (rank - 2)), found[1].reshape(-1, *[1] * (rank - 2))
        # A small step in a weight that meets the raw values would be a large one in the standardised ones.
        if earlier := [item for item in leaves(nodes_between((), [x]), [x]) if item.kind == "parameter"]:
            graph.freeze(*earlier)
        wide = widened(x)
        mean, deviation = (_literal(graph, array, wide.dtype) for array in found)
        scaled = (wide - mean) / deviation
        scaled = scaled if wide is x else ops.cast(scaled, x.dtype)
        standard.values |= {mean: found[0], deviation: found[1]}
        matrices = [_matrix(graph, layer) for layer in readers]
        for layer in readers:
            PublicNode(layer).set_input(0, scaled)
        if None in matrices or any(matrix and matrix[0] in head.weights for matrix in matrices):
            as_before.values |= {mean: np.zeros_like(found[0]), deviation: np.ones_like(found[1])}
            continue
        # x @ w = scaled @ (deviation * w) + mean @ w, so the weights can be trained at a sound scale and lose nothing.
        as_before.values |= {mean: found[0], deviation: found[1]}
        for layer, (weight, flipped) in zip(readers, filter(None, matrices), strict=True):
            stored = np.array(weight.value, np.float64)
            matrix = stored.T if flipped else stored
            shift = np.broadcast_to(mean.value, len(matrix)) @ matrix
            offset, stretched = _literal(graph, shift, x.dtype), deviation.value[:, None] * matrix
            _shift(graph, head, layer.outputs[0], offset)
            standard.values |= {weight: stored, offset: np.zeros_like(shift)}
            as_before.values |= {weight: stretched.T if flipped else stretched, offset: shift}
    return [as_before, standard] if standard.values else [Choice("Features need no scaling.")]


def _shift(graph: Graph, head: Head, result: Variable, offset: Variable) -> None:
    graph.replace(result, shifted := result + offset)
    if result is head.logits:
        head.logits = shifted
    if result is head.output:
        head.output = rename_output(graph, result, shifted)


def scale_targets(graph: Graph, head: Head, values: Array) -> list[Choice]:
    mean, deviation = values.mean(axis=0), values.std(axis=0)
    deviation = np.where(deviation > 0, deviation, 1)
    if head.activation or _is_standard(mean, deviation):
        return [Choice("")]
    wide, sizes = widened(head.output), (head.output.shape or ())[1:]
    shape = [1 if size == 1 else -1 for size in sizes] if sum(size != 1 for size in sizes) == 1 else [-1]
    factor, offset = (_literal(graph, array.reshape(shape), wide.dtype) for array in (deviation, mean))
    head.output = rename_output(graph, head.output, wide * factor + offset)
    head.logits = ops.reshape(head.output, (-1, values.shape[1]))
    standard = Choice("The target is scaled inside the model, which gives it in its own unit.")
    standard.values = {factor: factor.value, offset: offset.value}
    as_before = Choice("", {factor: np.ones_like(factor.value), offset: np.zeros_like(offset.value)})
    # A model that ends in a relu could not get below the mean.
    stretched = Choice(standard.summary, as_before.values | {factor: np.hypot(factor.value, offset.value)})
    return [as_before, standard, stretched] if head.action == "kept" else [standard]
