"""Finds the float layer that each quantised weight was made of. It goes by values, as quantisers change names."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.program import value_of
from unfreeze.core.variable import array_of
from unfreeze.ops.quantized.quantization import dequantize
from unfreeze.passes.layers import Layer, float_layers
from unfreeze.passes.quantized_weights import QuantizedWeight, quantized_weights

_SAMPLED = 4096
_OTHER_ORDERS: dict[int, list[tuple[int, ...]]] = {
    2: [(1, 0)],
    4: [(0, 3, 1, 2), (3, 0, 1, 2), (1, 2, 3, 0), (1, 2, 0, 3)],
}
"""By rank: how the formats' layouts of a weight differ."""


@dataclass
class Pair:
    weight: QuantizedWeight
    layer: Layer
    order: tuple[int, ...]
    """The axes of the levels that make them like the layer's weight."""

    def spread(self, setting: Array) -> Array:
        """Something that each scale has, for every weight, as the layer's matrices."""
        weight = self.weight
        ones = np.broadcast_to(np.float32(1), weight.shape)
        full = dequantize(
            ones, setting.astype(np.float32), dtype="float32", axis=weight.axis, block_size=weight.block_size
        )
        return self.layer.as_matrices(full.transpose(self.order))


def originals(quantized: GraphData, floats: GraphData) -> Iterator[Pair]:
    layers = list({layer.weight: layer for layer in reversed(float_layers(floats))}.values())
    for weight in quantized_weights(quantized):
        if weight.scale is None or weight.is_bias:
            continue
        ours, step = weight.real_values(), float(np.abs(value_of(weight.scale)).max())
        gaps = {
            (layer, order): _gap(ours.transpose(order), array_of(layer.weight))
            for layer in layers
            for order in [tuple(range(ours.ndim)), *_OTHER_ORDERS.get(ours.ndim, [])]
            if ours.transpose(order).shape == layer.weight.shape
        }
        limit = min(step, 0.5 * _gap(ours, np.zeros(min(ours.size, _SAMPLED))))
        if gaps and gaps[best := min(gaps, key=gaps.__getitem__)] < limit:
            yield Pair(weight, *best)


def _gap(a: Array, b: Array) -> float:
    return float(np.sqrt(np.mean(np.square(a.flat[:_SAMPLED] - b.flat[:_SAMPLED].astype(np.float64)))))
