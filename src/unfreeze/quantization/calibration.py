"""Finds the range that each activation is best rounded in."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze.api.graph import graph_around
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Feeds
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable

_KEPT, _EXTREMES = 2**13, 2**7
"""Of each batch: so many values at random, and so many of the lowest and of the highest."""
_SHARES = np.geomspace(1, 0.1, 24)
_LEVELS = 255


def ranges(
    graph: GraphData, activations: Sequence[Variable], batches: Sequence[Feeds]
) -> dict[Variable, tuple[float, float]]:
    """Each includes 0, and leaves the least squared error. So it cuts off outliers where they are rare enough."""
    samples: dict[Variable, list[tuple[Array, Array]]] = {item: [] for item in activations}
    runs, random = graph_around(graph), np.random.default_rng(0)
    for feeds in batches if activations else ():
        results = runs.run(feeds, activations)
        for item, parts in samples.items():
            if not np.isfinite(values := results[item.name].ravel()).all():
                raise DataError(
                    f"{item.name!r} is not finite for this data; leave its layer in float, or mend the data"
                )
            parts.append(_sample(values, random))
    return {item: _best_range(*map(np.concatenate, zip(*parts, strict=True))) for item, parts in samples.items()}


def _sample(values: Array, random: np.random.Generator) -> tuple[Array, Array]:
    """Some values, and how many each stands for. The extremes decide the range, so they are all kept."""
    if values.size <= _KEPT + 2 * _EXTREMES:
        return values, np.ones(values.size)
    parted = np.partition(values, (_EXTREMES, values.size - _EXTREMES - 1))
    bulk = parted[_EXTREMES:-_EXTREMES]
    kept = np.concatenate([parted[:_EXTREMES], parted[-_EXTREMES:], bulk[random.integers(bulk.size, size=_KEPT)]])
    return kept, np.repeat([1, bulk.size / _KEPT], [2 * _EXTREMES, _KEPT])


def _best_range(values: Array, counts: Array) -> tuple[float, float]:
    def error(low: float, high: float) -> float:
        inside = (values > low) & (values < high) & (values != 0)
        clipping = np.square(values - np.clip(values, low, high)) @ counts
        return float(clipping + ((high - low) / _LEVELS) ** 2 / 12 * (inside @ counts))

    least, most = float(values.min(initial=0)), float(values.max(initial=0))
    high = min(most * _SHARES, key=lambda limit: error(least, limit))
    return float(min(least * _SHARES, key=lambda limit: error(limit, high))), float(high)
