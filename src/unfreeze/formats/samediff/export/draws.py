"""Random draws and dropout."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, type_of
from unfreeze.formats.importing.conversions import as_dtype, int64
from unfreeze.formats.samediff.arrays import DTYPE_NUMBERS
from unfreeze.formats.samediff.export.target import Target, rule


def _register_draw(name: str, draw: Any) -> None:
    """A draw that moves on with each run is left to ND4J's generator. One with a seed of its own is spelled out."""

    @rule(name)
    def export(target: Target, *operands: Any, **attributes: Any) -> Any:
        *others, seed = operands
        return draw(target, *others, **attributes) if target.wire(seed).counts_runs else None


def _levels(target: Target, shape: Any, giving: TensorType) -> Any:
    """Uniform from 0 to 1."""
    number = DTYPE_NUMBERS[giving.dtype.name]
    return target.emit("randomuniform", int64(shape), dtype_number=number, minimum=0.0, maximum=1.0, giving=giving)


def _uniform(target: Target, shape: Variable, low: Variable, high: Variable, dtype: Any) -> Any:
    dtype = target.results[0].dtype
    return as_dtype(low, dtype) + _levels(target, shape, target.results[0]) * as_dtype(high - low, dtype)


def _normal(target: Target, shape: Variable, mean: Variable, stddev: Variable, dtype: Any) -> Any:
    """By Box and Muller's method, as ND4J's `random_normal` gives the same numbers in each run."""
    dtype, sizes = target.results[0].dtype, target.results[0].sizes
    giving = TensorType(dtypes.FLOAT64, None if sizes is None else (2, *sizes))
    levels = _levels(target, ops.concatenate([np.array([2], np.int64), ops.reshape(int64(shape), [-1])]), giving)
    radius, angle = ops.sqrt(-2 * ops.log1p(-ops.take(levels, 0))), 2 * np.pi * ops.take(levels, 1)
    noise = as_dtype(radius * ops.cos(angle), dtype)
    return as_dtype(mean, dtype) + noise * as_dtype(stddev, dtype)


def _bernoulli(target: Target, shape: Variable, probability: Variable, dtype: Any) -> Any:
    giving = TensorType(probability.dtype, target.results[0].sizes)
    levels = _levels(target, shape, giving)
    return as_dtype(levels < probability, target.results[0].dtype)


def _dropout(target: Target, x: Variable, rate: Variable, mask_shape: Variable | None) -> Any:
    """ND4J's own dropouts do not run once they are loaded, and have no gradient."""
    shape = ops.shape(x) if mask_shape is None else int64(mask_shape)
    giving = TensorType(dtypes.FLOAT32, type_of(x).sizes if mask_shape is None else None)
    levels = _levels(target, shape, giving)
    is_kept = levels >= as_dtype(rate, dtypes.FLOAT32)
    return x * ops.where(is_kept, 1 / (1 - as_dtype(rate, x.dtype)), 0)


for _name, _draw in {"random_uniform": _uniform, "random_normal": _normal, "random_bernoulli": _bernoulli}.items():
    _register_draw(_name, _draw)
_register_draw("dropout", _dropout)
