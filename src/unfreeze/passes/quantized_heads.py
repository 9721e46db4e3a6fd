"""Gives a quantised last layer another number of classes, by resizing its stored tensors. The file's nodes stay."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError, OpError
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Node, Variable, array_of, is_stored, producer, type_of
from unfreeze.core.walk import downstream, leaves, nodes_between
from unfreeze.ops.quantized.masters import as_in_file, trained
from unfreeze.ops.quantized.quantization import accumulator, dequantize, quantize, straight_through, unpack_fields
from unfreeze.passes import masters, scores
from unfreeze.passes.matching import is_a, made_by, source_of, way_back
from unfreeze.passes.quantized_weights import QuantizedWeight, count_of, is_fixed, layers_of, quantized_weights
from unfreeze.passes.reals import real
from unfreeze.passes.surgery import data_dependent

_ACTIVATIONS = (ops.softmax, ops.log_softmax, ops.sigmoid)
_ROUNDINGS = (quantize, dequantize, straight_through, accumulator)
_BEHIND_A_HEAD = (*_ROUNDINGS, *_ACTIVATIONS, ops.argmax, scores.MOVES_VALUES | Trait.POOLS | Trait.REDUCES)
_LAYS_OUT = Trait.KEEPS_VALUES | Trait.PERMUTES
_REGROUPS = (Trait.KEEPS_VALUES | Trait.RESHAPES, unpack_fields, trained)
_LARGEST_LOGIT = 16.0


@dataclass
class QuantizedHead:
    layer: Node
    weight: QuantizedWeight
    tail: list[Node]
    """The way from the layer to the output."""

    @property
    def class_axis(self) -> int:
        """Of the weight's levels."""
        way = way_back(self.layer.inputs[1], _LAYS_OUT) + way_back(
            as_in_file(self.weight.readers[0].inputs[0]), _LAYS_OUT
        )
        axis = 0 if self.layer.op is ops.conv else 1
        for node in filter(None, map(producer, way)):
            axis = scores.permutation(node)[axis] if node.op.has(Trait.PERMUTES) else axis
        return axis

    @property
    def biases(self) -> list[Variable]:
        added = [item for node in self.tail if node.op is ops.add for item in node.inputs if is_fixed(item)]
        return [*self.layer.inputs[2:], *added]

    @property
    def scores(self) -> Variable:
        return next(
            (node.inputs[0] for node in self.tail if node.op is ops.argmax), [self.layer, *self.tail][-1].outputs[0]
        )


def find(graph: GraphData, output: Variable) -> QuantizedHead | None:
    """The dense layer or 1x1 convolution behind `output`, if its weight is quantised."""
    data, tail, x = data_dependent(graph.nodes), list[Node](), output
    while (node := producer(x)) is not None and x in data and node.op not in (ops.matmul, ops.linear, ops.conv):
        # The scale of a dynamically quantised input depends on the data too, but has no rows.
        live = [item for item in node.inputs if item in data and (node.op is not ops.multiply or item.shape == x.shape)]
        if not live or not (is_a(node, _BEHIND_A_HEAD) or (node.op in (ops.add, ops.multiply) and len(live) == 1)):
            return None
        tail.insert(0, node)
        x = live[0]
    if node is None or x not in data:
        return None
    reader = made_by(node.inputs[1], dequantize, _LAYS_OUT)
    weight = next((item for item in quantized_weights(graph) if item.readers == [reader]), None)
    if weight is None or weight.scale is None or layers_of(weight) != [node]:
        return None
    shape = type_of(node.inputs[1]).static_shape or ()
    is_dense = node.attributes["groups"] == 1 and set(shape[2:]) == {1} if node.op is ops.conv else len(shape) == 2
    return QuantizedHead(node, weight, tail) if is_dense else None


def replace(graph: GraphData, head: QuantizedHead, classes: int, name: str, seed: int | None) -> Variable:
    """Returns the new logits. The parameters are the master of the weight, and the bias if the layer has one."""
    own = set(nodes_between((), [head.scores])) - set(nodes_between((), head.layer.inputs[:1]))
    arrays = _resized(head, classes) | ranges_spanning(head, -_LARGEST_LOGIT, _LARGEST_LOGIT)
    readers = own.union(downstream(graph.nodes, head.layer.outputs))
    if shared := [item for item in arrays if item in graph.baked or not readers.issuperset(graph.readers(item))]:
        raise GraphError(f"the quantised {head.layer} shares {shared[0].name!r} with others; call dequantize first")
    masters.write_back(graph, {item for item in leaves(own, []) if is_stored(item)})
    _store(graph, head, arrays, classes)

    sources = [source_of(item, (*_REGROUPS, dequantize)) for item in head.biases]
    weights = [item for item in quantized_weights(graph) if item.stored is head.weight.stored or item.stored in sources]
    master, *biases = masters.add_masters(graph, sorted(weights, key=lambda item: item.is_bias), fits_range=True)
    bound = 1 / math.sqrt(max(array_of(master).size // classes, 1))
    graph.assign(master, np.random.default_rng(seed).uniform(-bound, bound, array_of(master).shape))
    biases += [item for item in sources if dtypes.is_float(item.dtype)]
    for item, part in zip([master, *biases], ("weight", "bias"), strict=False):
        if (wanted := graph.scoped(f"{name}.{part}")) != item.name:
            graph.rename(item, graph.fresh_name(wanted))
        graph.set_kind(item, "parameter")
    return scores.logits(real(head.scores))


def _store(graph: GraphData, head: QuantizedHead, arrays: dict[Variable, Array], classes: int) -> None:
    unpackings = [node for item in arrays for node in graph.readers(item) if node.op is unpack_fields]
    calls = {node: Call(node.op, node.operands, {**node.attributes, "rows": classes}) for node in unpackings}
    try:
        types = graph.infer_again(graph.nodes, {item: TensorType.of(array) for item, array in arrays.items()}, calls)
    except OpError as error:
        raise GraphError(
            f"the quantised {head.layer} cannot take {classes} classes; call dequantize first: {error}"
        ) from None
    for node, call in calls.items():
        node.attributes = call.attributes
    for item, array in arrays.items():
        graph.swap_array(item, np.array(array, order="C"))
    graph.set_types(types)
    graph.rewirings += 1


def _resized(head: QuantizedHead, classes: int) -> dict[Variable, Array]:
    """New values for each stored tensor that has an entry for every class. The old classes' values go round."""
    weight, axis = head.weight, head.class_axis
    old, arrays = weight.shape[axis], dict[Variable, Array]()

    def resize(x: Variable, axis: int) -> Variable:
        way = way_back(x, _REGROUPS)
        array = array_of(stored := way[-1])
        if stored.shape == x.shape:
            arrays[stored] = np.take(array, np.arange(classes) % old, axis)
        else:  # packed or flat, with the classes outermost
            rows = array.reshape(old, -1)[np.arange(classes) % old]
            arrays[stored] = rows.reshape(-1, *array.shape[1:]) if array.ndim else rows.ravel()
        for node in filter(None, map(producer, way[:-1])):
            arrays.update(_regrouped(node, old, classes, last=False))
        return stored

    resize(weight.levels, axis)
    for setting in (item for item in (weight.scale, weight.zero) if item is not None and count_of(item) > 1):
        resize(setting, axis if weight.block_size else 0)
    if weight.zero is not None and weight.zero.kind == "constant" and weight.levels is weight.stored:
        low, high = dtypes.integer_limits(weight.zero.dtype)
        arrays[weight.zero] = np.full_like(arrays.get(weight.zero, array_of(weight.zero)), (low + high + 1) // 2)
    for bias in head.biases:
        decoding = made_by(bias, dequantize, _REGROUPS)
        values = bias if decoding is None else as_in_file(decoding.inputs[0])
        stored = resize(
            values,
            max(
                range(len(values.shape or ())), key=lambda place: ((values.shape or ())[place] == old, place), default=0
            ),
        )
        arrays[stored] = np.zeros_like(arrays[stored])
        for setting in map(as_in_file, decoding.inputs[1:] if decoding else ()):
            if is_stored(setting) and count_of(setting) > 1:
                resize(setting, 0)
    for node in head.tail:
        arrays |= _regrouped(node, old, classes, last=True)
    return arrays


def _regrouped(node: Node, old: int, classes: int, last: bool) -> dict[Variable, Array]:
    """The new target of a reshape that names the old number of classes, in its first or last such place."""
    if node.op is not ops.reshape:
        return {}
    target = source_of(node.inputs[1], (ops.cast, ops.multiply))  # by the size of a batch that was made dynamic
    if not is_stored(target) or old not in array_of(target):
        return {}
    sizes = array_of(target).copy()
    sizes[np.flatnonzero(sizes == old)[-1 if last else 0]] = classes
    return {target: sizes}


def ranges_spanning(head: QuantizedHead, least: float, most: float) -> dict[Variable, Array]:
    """New scales and zero points for its results, as those of the old head say nothing of the new one's."""
    arrays = {}
    for node in head.tail:
        if is_a(node, _ACTIVATIONS):
            break
        if node.op in (quantize, dequantize) and len(node.inputs) == 3 and all(map(is_stored, node.inputs[1:])):
            scale, zero = node.inputs[1:]
            if count_of(scale) == 1 and dtypes.kind(zero.dtype) in "iu":
                low, high = dtypes.integer_limits(zero.dtype)
                is_symmetric = array_of(zero).item() == (low + high + 1) // 2  # some kernels take nothing else
                first, last = (min(least, -most), max(most, -least)) if is_symmetric else (least, most)
                below = math.floor(first / (first - last) * (high - low) + 0.5)
                arrays[scale] = np.full_like(array_of(scale), (last - first) / (high - low))
                arrays[zero] = np.full_like(array_of(zero), low + below)
    return arrays
