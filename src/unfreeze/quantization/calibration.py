"""Finds the range that each activation is best rounded in: the one that moves the model's scores least."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import DataError, GradientError
from unfreeze.api.graph import Graph, graph_around
from unfreeze.core import editing
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Feeds
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.variable import Node, Variable, producer
from unfreeze.passes.activation_ranges import ActivationRange, rescaled, within_reach
from unfreeze.passes.copying import snapshot
from unfreeze.passes.dequantization import dequantize_graph

BATCHES = 16
_KEPT, _EXTREMES = 2**13, 2**7
"""Of each batch: so many values at random, and so many of the lowest and of the highest."""
_SHARES = np.geomspace(1, 0.1, 24)


class Sample(NamedTuple):
    values: Array
    weights: Array
    """What a squared error in each costs."""

    @classmethod
    def joining(cls, parts: Sequence[Sample]) -> Sample:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def best_range(self, steps: int) -> tuple[float, float]:
        """It includes 0, and cuts off outliers where they cost less than coarser steps would."""
        least, most = float(self.values.min(initial=0)), float(self.values.max(initial=0))
        high = min(most * _SHARES, key=lambda limit: self._error(least, limit, steps))
        return float(min(least * _SHARES, key=lambda limit: self._error(limit, high, steps))), float(high)

    def best_setting(self, item: ActivationRange) -> tuple[float, int]:
        """The scale and the zero point, which stays unless it is free to move."""
        low, high = (limit - item.zero for limit in item.limits)
        if item.zeros:
            return item.covering(*self.best_range(high - low))
        widest, zero = item.covering(self.values.min(initial=0), self.values.max(initial=0))
        return float(min(widest * _SHARES, key=lambda step: self._error(low * step, high * step, high - low))), zero

    def _error(self, low: float, high: float, steps: int) -> float:
        inside = (self.values > low) & (self.values < high) & (self.values != 0)
        clipping = np.square(self.values - np.clip(self.values, low, high)) @ self.weights
        return float(clipping + ((high - low) / steps) ** 2 / 12 * (inside @ self.weights))


def samples(
    graph: GraphData, activations: Sequence[Variable], scores: Sequence[Variable], batches: Sequence[Feeds]
) -> dict[Variable, Sample]:
    parts: dict[Variable, list[Sample]] = {item: [] for item in activations}
    runs, random = graph_around(graph), np.random.default_rng(0)
    for feeds in batches if activations else ():
        results = runs.run(feeds, [*activations, *scores])
        for item in activations:
            if not np.isfinite(results[item.name]).all():
                raise DataError(
                    f"{item.name!r} is not finite for this data; leave its layer in float, or mend the data"
                )
        finite = {item: results[item.name] for item in scores if np.isfinite(results[item.name]).all()}
        slopes = _slopes(runs, feeds, finite, activations, random) if finite else {}
        for item, own in parts.items():
            own.append(_sample(*_weighed(results[item.name].ravel(), slopes.get(item.name)), random))
    return {item: Sample.joining(own) for item, own in parts.items()}


def _slopes(
    graph: Graph, feeds: Feeds, scores: Mapping[Variable, Array], wrt: Sequence[Variable], random: np.random.Generator
) -> Mapping[str, Array]:
    """Gradients of the scores under random signs. On average, their squares say how far each element moves those."""
    signs = [
        (random.choice([-1, 1], array.shape) / (float(array.std()) * math.sqrt(array.size) or 1)).astype(array.dtype)
        for array in scores.values()
    ]
    try:
        return graph.gradients(feeds, list(scores), wrt, signs)
    except GradientError:
        return {}


def _weighed(values: Array, slopes: Array | None) -> Sample:
    """Without usable slopes, all count the same."""
    squares = np.square(slopes.ravel(), dtype=np.float64) if slopes is not None else np.zeros(0)
    if not 0 < squares.sum() < np.inf:
        return Sample(values, np.ones(values.size))
    # What a mask or a ReLU hides has no slope. It may be cut off, but only where the values that count end.
    felt = values[squares > 0]
    clipped = np.clip(values, felt.min(), felt.max())
    return Sample(clipped, np.where(clipped == values, squares, squares.mean()))


def _sample(values: Array, weights: Array, random: np.random.Generator) -> Sample:
    """The extremes decide the range, so they are all kept."""
    if values.size <= _KEPT + 2 * _EXTREMES:
        return Sample(values.astype(np.float64), weights)
    order = np.argpartition(values, (_EXTREMES, values.size - _EXTREMES - 1))
    bulk = order[_EXTREMES:-_EXTREMES]
    kept = np.concatenate([order[:_EXTREMES], order[-_EXTREMES:], bulk[random.integers(bulk.size, size=_KEPT)]])
    counts = np.repeat([1, bulk.size / _KEPT], [2 * _EXTREMES, _KEPT])
    return Sample(values[kept].astype(np.float64), weights[kept] * counts)


def measured_again(
    graph: GraphData, ranges: Sequence[ActivationRange], scores: Sequence[Variable], batches: Sequence[Feeds]
) -> dict[Variable, Array]:
    """New values for the stored tensors of the ranges, which suit the activations as they are without any rounding."""
    twin = snapshot(graph)
    ends = [twin.variables[item.name] for item in scores]
    probes = _probes(twin, [node for item in ranges for node in item.quantizers])
    twin.outputs, twin.training = [*ends, *probes.values()], None
    dequantize_graph(twin, keeps_limits=False)
    found = samples(twin, list(probes.values()), ends, batches)
    wanted = {
        item: Sample.joining([found[probes[node]] for node in item.quantizers]).best_setting(item) for item in ranges
    }
    arrays: dict[Variable, Array] = {}
    for item, scale in within_reach({item: scale for item, (scale, _) in wanted.items()}).items():
        arrays |= rescaled(item, scale, wanted[item][1])
    return arrays


def _probes(twin: GraphData, quantizers: Sequence[Node]) -> dict[Node, Variable]:
    """For each quantiser of the original, what it reads in the twin, as a variable of its own."""
    probes, calls = {}, {}
    for original in quantizers:
        node = producer(twin.variables[original.outputs[0].name])
        assert node is not None
        probes[original] = ops.identity(node.inputs[0])
        calls[node] = Call(node.op, (probes[original], *node.operands[1:]), node.attributes)
    editing.rewire(twin, calls)
    return probes
