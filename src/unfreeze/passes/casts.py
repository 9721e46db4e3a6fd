"""Prepares the constants of a graph for a narrower float."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from unfreeze.core import dtypes
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable, stored_value
from unfreeze.passes.weights import WeightFinder

_STANDS_FOR_INFINITY = 1e9


def saturate_constants(graph: GraphData, dtype: Any) -> list[Variable]:
    """Moves masks, limits and epsilons that `dtype` cannot hold to the nearest that it can, and returns them.

    Weights and other large values stay as they are, so that converting them still fails.
    """
    finfo: Any = ml_dtypes.finfo  # some releases have no types
    limits, finder, changed = finfo(dtypes.as_dtype(dtype)), WeightFinder(graph), []
    largest, least = float(limits.max), float(limits.smallest_subnormal)
    for item in graph.of_kind("constant"):
        array = stored_value(item)
        if not isinstance(array, np.ndarray) or not dtypes.is_float(item.dtype) or item in graph.baked:
            continue
        if item.dtype.itemsize < limits.dtype.itemsize or finder.is_weight(item):
            continue
        size = np.abs(array.astype(np.float64))
        vast = np.isfinite(size) & (size > largest) & (size >= _STANDS_FOR_INFINITY)
        tiny = (size > 0) & (size < least) & (array.size == 1)
        if vast.any() or tiny.any():
            item.value = np.where(vast | tiny, np.sign(array) * np.clip(size, least, largest), array)
            changed.append(item)
    return changed
