"""Trains quantised weights through float masters, and writes those back as the file's integers and scales.

The file's own nodes stay. Each `dequantize` reads a `trained` marker in place of its levels, and so do the readers of a
scale that changes. Writing back stores the markers' values, and takes the markers out again.
"""

from __future__ import annotations

import re
from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes, editing
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.program import value_of
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, array_of, graph_of, is_stored, map_operands, producer
from unfreeze.ops.quantized.masters import as_in_file, master_levels, stretched_scale, trained
from unfreeze.ops.quantized.quantization import accumulator, dequantize, unpack_fields
from unfreeze.passes.matching import made_by, readers_of, source_of, way_back
from unfreeze.passes.quantized_weights import MOVES_LEVELS, QuantizedWeight, count_of, layers_of, quantized_weights
from unfreeze.passes.surgery import bypass, call_of

_MOST_BITS_FOR_TRAINED_SCALES = 4
"""With more, a file's range has room for tuning, and a new scale would only round every weight a second time."""
_PASSES_ON = Trait.KEEPS_VALUES | Trait.RESHAPES


def add_masters(graph: GraphData, chosen: Sequence[QuantizedWeight], *, fits_range: bool = False) -> list[Variable]:
    """The masters of `chosen` and the stretches of their scales, as constants. No value of the graph changes.

    With `fits_range`, scales follow the largest of their weights, as a layer that starts from nothing needs.
    """
    everything = quantized_weights(graph)
    with graph.undoing_on_error():
        builder = _Builder(graph, everything, fits_range)
        for weight in sorted(chosen, key=lambda weight: weight.is_bias):
            builder.add(next(known for known in everything if known.stored is weight.stored))
        builder.finish()
    return [item for weight in chosen for item in parameters_of(weight)]


def parameters_of(weight: QuantizedWeight) -> list[Variable]:
    """Its master, and the stretch of its scales if those are trained."""
    if (rounding := weight.rounding) is None:
        return []
    marker = made_by(rounding.inputs[1], trained, _PASSES_ON)
    stretching = marker and made_by(marker.inputs[1], stretched_scale, ops.cast)
    return [rounding.inputs[0], *([stretching.inputs[0]] if stretching and not weight.is_bias else [])]


def reach_of(weight: QuantizedWeight) -> float:
    """Its typical highest level."""
    return max(weight.limits[1] - weight.limits[0], 2) / 2


def stretch(scale: Variable, reach: float, name: str) -> Variable:
    """A stored scale, as it follows a new constant of zeros."""
    graph, wide = graph_of(scale), _wide(scale)
    amount = graph.add_stored(graph.fresh_name(name), "constant", np.zeros(array_of(scale).shape, wide.dtype))
    return _like(stretched_scale(amount, _frozen(wide), float(reach)), scale)


def _frozen(x: Variable) -> Variable:
    """A copy, as the stored scale itself is to be overwritten."""
    return graph_of(x).literal(value_of(x))


def _wide(x: Variable) -> Variable:
    return x if x.dtype.itemsize >= 4 else ops.cast(x, dtypes.FLOAT32)


def _like(x: Variable, model: Variable) -> Variable:
    return x if x.dtype == model.dtype else ops.cast(x, model.dtype)


class _Builder:
    def __init__(self, graph: GraphData, everything: Sequence[QuantizedWeight], fits_range: bool) -> None:
        self._graph, self._everything, self._fits_range = graph, everything, fits_range
        self._first_new = len(graph.nodes)
        self._scales: dict[Variable, Variable] = {}
        """For a stored scale that changes, its marker."""
        self._levels: dict[Node, Variable] = {}
        """For a `dequantize`, the marker that it reads from now on."""
        self._roundings: list[Node] = []

    def add(self, weight: QuantizedWeight) -> None:
        if weight.master is not None or weight.readers[0] in self._levels:
            return
        layers = layers_of(weight)
        with self._graph.naming_nodes(layers[0].name if layers else ""):
            scale = weight.scale if weight.scale is not None else self._typical_scale(weight)
            layout: dict[str, Any] = {"axis": weight.axis, "block_size": weight.block_size}
            master = self._graph.add_stored(self._name(weight), "constant", weight.real_values(scale))
            bias = self._free_scale(weight, master)
            low, high = weight.limits
            levels = master_levels(master, scale, weight.zero, low=float(low), high=float(high), **layout)
            self._roundings.append(self._graph.nodes[-1])
            for reader in weight.readers:
                self._levels[reader] = trained(reader.inputs[0], _moved_like(levels, reader.inputs[0]))
        if bias is not None:
            self.add(bias)  # its integers must follow its new scale, even if it is not trained itself

    def _name(self, weight: QuantizedWeight) -> str:
        stem = re.sub("(_quantized|_Q[248])$", "", weight.stored.name)
        return self._graph.fresh_name(f"{stem}.master" if stem in self._graph.variables else stem)

    def _typical_scale(self, weight: QuantizedWeight) -> Variable:
        """Where the scales cannot be laid over the levels, the master is in units of one that suits most."""
        scale = weight.readers[0].operands[1]
        source = None if scale is None else source_of(scale, MOVES_LEVELS)
        known = np.abs(array_of(source)) if source is not None and is_stored(source) else 2.0**-weight.bits
        return self._graph.literal(np.asarray(np.median(known) or 1, np.float32))

    def _free_scale(self, weight: QuantizedWeight, master: Variable) -> QuantizedWeight | None:
        """Lets the scale change, if that helps and nothing else depends on it. Returns the bias that follows."""
        wanted = self._fits_range or weight.bits <= _MOST_BITS_FOR_TRAINED_SCALES
        if weight.is_bias or weight.scale is None or not wanted:
            return None
        stored, layers = source_of(weight.scale, _PASSES_ON), layers_of(weight)
        biases = [other for other in self._everything if other.is_bias and _is_bias_of(other, layers)]
        own_scales = [source_of(other.scale, _PASSES_ON) for other in biases if other.scale is not None]
        own_scales = [item for item in own_scales if is_stored(item)]
        if len(biases) > 1 or not all(self._serves_one_weight(item) for item in (stored, *own_scales)):
            return None
        new = (
            _fitted(weight, master, stored)
            if self._fits_range
            else stretch(stored, reach_of(weight), f"{master.name}.stretch")
        )
        self._scales[stored] = trained(stored, new)
        for item in own_scales:  # an int32 bias is added to the integer sum, and so has the product of the scales
            change = ops.reshape(_wide(new) / _frozen(ops.where(ops.equal(stored, 0), 1, _wide(stored))), (-1,))
            change = ops.reshape(change, array_of(item).shape) if count_of(change) == count_of(item) else change
            self._scales[item] = trained(item, _like(_frozen(_wide(item)) * change, item))
        return biases[0] if biases else None

    def _serves_one_weight(self, scale: Variable) -> bool:
        if scale.kind != "constant" or scale in self._graph.baked or not dtypes.is_float(scale.dtype):
            return False
        readers = {node for node, _ in readers_of(scale, _PASSES_ON) if node.op is not ops.multiply}
        owners = [weight for weight in self._everything if not readers.isdisjoint(weight.readers)]
        old = set(self._graph.nodes[: self._first_new])
        return len(owners) <= 1 and readers & old <= {node for weight in owners for node in weight.readers}

    def finish(self) -> None:
        old, calls = set(self._graph.nodes[: self._first_new]), {}
        readers = [node for scale in self._scales for node in self._graph.readers(scale)]
        for node in [*self._levels, *(node for node in readers if node in old or node in self._roundings)]:
            operands = map_operands(lambda item: self._scales.get(item, item), node.operands)
            if node in self._levels:
                operands = (self._levels[node], *operands[1:])
            calls[node] = Call(node.op, operands, node.attributes)
        added = set(self._graph.nodes[self._first_new :])
        editing.rewire(self._graph, calls)
        editing.remove_if_unread(self._graph, added)


def _is_bias_of(bias: QuantizedWeight, layers: Sequence[Node]) -> bool:
    for node in layers_of(bias):
        sums = [made_by(item, Trait.HOLDS_WEIGHTS, _PASSES_ON | Trait.PERMUTES) for item in node.inputs]
        if node in layers or (node.op is ops.add and any(item in layers for item in sums)):
            return True
    return False


def _fitted(weight: QuantizedWeight, master: Variable, stored: Variable) -> Variable:
    """The least scales with which no weight is cut off, whatever the zero points."""
    low, high = weight.limits
    zero = np.zeros(1) if weight.zero is None else value_of(weight.zero).astype(np.float64)
    size, count = abs(ops.stop_gradient(master)), int(count_of(stored))
    if weight.block_size and weight.axis is not None:
        extent, axis = weight.shape[weight.axis], weight.axis % len(weight.shape)
        size = ops.pad(size, [(0, -extent % weight.block_size)], axes=(axis,))
        largest = ops.max(
            ops.reshape(size, (*weight.shape[:axis], -1, weight.block_size, *weight.shape[axis + 1 :])), axis + 1
        )
    else:
        along = ops.moveaxis(size, -1 if weight.axis is None else weight.axis, 0) if count > 1 else size
        largest = ops.max(ops.reshape(along, (count, -1)), 1)
    room = max(min(high - zero.max(), zero.min() - low), 1)
    return _like(ops.reshape(ops.maximum(largest, 1e-4) / float(room), array_of(stored).shape), stored)


def _moved_like(levels: Variable, original: Variable) -> Variable:
    """`levels` after the transposes and look-ups that made `original` of the stored ones."""
    for step in reversed(way_back(original, MOVES_LEVELS)[:-1]):
        node = producer(step)
        assert node is not None
        levels = graph_of(levels).apply(node.op, (levels, *node.operands[1:]), node.attributes)[
            node.outputs.index(step)
        ]
    return levels


def markers(graph: GraphData) -> list[Node]:
    return [node for node in graph.nodes if node.op is trained and is_stored(_stored_behind(node))]


def _stored_behind(marker: Node) -> Variable:
    return source_of(marker.inputs[0], (MOVES_LEVELS, unpack_fields))


def write_back(graph: GraphData, only: Container[Variable] | None = None) -> None:
    """Stores what the masters have become, and removes them. No array is written to, as others may share it.

    `only` limits that to some stored tensors.
    """
    arrays, chosen = {}, [node for node in markers(graph) if only is None or _stored_behind(node) in only]
    for marker in chosen:
        original, value = marker.inputs
        if (rounding := made_by(value, master_levels, MOVES_LEVELS)) is None:
            arrays[original] = np.array(value_of(value), original.dtype)
        elif (stored := _stored_behind(marker)) not in arrays:
            unpacking = made_by(original, unpack_fields, MOVES_LEVELS)
            arrays[stored] = _as_stored(value_of(rounding.outputs[0]), array_of(stored), unpacking)
    bypass(graph, {marker.outputs[0]: marker.inputs[0] for marker in chosen})
    for stored, array in arrays.items():
        graph.assign(stored, array)


def _as_stored(levels: Array, former: Array, unpacking: Node | None) -> Array:
    if unpacking is None:
        limits = dtypes.integer_limits(former.dtype)  # float32 rounds the highest int32 up
        whole = np.clip(levels.astype(np.float64), *limits) if former.dtype.itemsize >= 4 else levels
        return whole.astype(np.int64 if former.dtype.itemsize > 2 else np.int32).astype(former.dtype)
    bits = unpacking.attributes["bits"]
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields = (former.reshape(len(levels), -1, 1) >> shifts & 2**bits - 1).reshape(len(levels), -1)
    fields[:, : levels.shape[1]] = levels  # the padding of the last block stays
    packed: Array = np.bitwise_or.reduce(fields.reshape(-1, len(shifts)) << shifts, 1)
    return packed.reshape(former.shape)


def multiply_in_float32(graph: GraphData) -> None:
    """Has a private graph sum the products of trained levels in float32, and not exactly, which takes twice as long."""
    calls = {}
    for product in (node for node in graph.nodes if node.op in (ops.matmul, ops.conv)):
        sides = [made_by(item, dequantize) for item in product.inputs[:2]]
        sums = [node for node in graph.readers(product.outputs[0]) if node.op is accumulator]
        if (
            not sums
            or not all(sides)
            or not any(side and as_in_file(side.inputs[0]) is not side.inputs[0] for side in sides)
        ):
            continue
        if all(len(graph.readers(item)) == 1 for item in product.inputs[:2]):
            for side in filter(None, sides):
                calls[side] = Call(side.op, side.operands, {**side.attributes, "dtype": dtypes.FLOAT32})
        for node, _ in readers_of(sums[0].outputs[0]):
            if node.op.name == "straight_through":
                calls[node] = call_of(ops.identity, node.inputs[1])
    editing.rewire(graph, calls)
