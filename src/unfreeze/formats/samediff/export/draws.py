"""Random draws and dropout."""

from __future__ import annotations

from typing import Any

from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.conversions import as_dtype, int64
from unfreeze.formats.samediff.export.target import Target, rule


def _register_draw(name: str, draw: Any) -> None:
    """A draw that moves on with each run is left to ND4J's generator. One with a seed of its own is spelled out."""

    @rule(name)
    def export(target: Target, *operands: Any, **attributes: Any) -> Any:
        *others, seed = operands
        return draw(target, *others, **attributes) if target.wire(seed).counts_runs else None


def _uniform(target: Target, shape: Variable, low: Variable, high: Variable, dtype: Any) -> Any:
    dtype = target.results[0].dtype
    levels = target.emit("randomuniform", int64(shape), minimum=0.0, maximum=1.0, dtype=dtype)
    return as_dtype(low, dtype) + levels * as_dtype(high - low, dtype)


def _normal(target: Target, shape: Variable, mean: Variable, stddev: Variable, dtype: Any) -> Any:
    dtype = target.results[0].dtype
    noise = target.emit("random_normal", int64(shape), mean=0.0, stddev=1.0, dtype=dtype)
    return as_dtype(mean, dtype) + noise * as_dtype(stddev, dtype)


def _bernoulli(target: Target, shape: Variable, probability: Variable, dtype: Any) -> Any:
    giving = TensorType(probability.dtype, target.results[0].sizes)
    levels = target.emit("randomuniform", int64(shape), minimum=0.0, maximum=1.0, dtype=giving.dtype, giving=giving)
    return as_dtype(levels < probability, target.results[0].dtype)


def _dropout(target: Target, x: Variable, rate: Variable, mask_shape: Variable | None) -> Any:
    """ND4J takes the probability of keeping an element."""
    if mask_shape is not None or (known := target.known(rate)) is None or known.ndim or not 0 <= known.item() < 1:
        return None
    return target.emit("dropout_inverted", x, keep=1 - known.item(), properties={"p": 1.0 - known.item()})


for _name, _draw in {"random_uniform": _uniform, "random_normal": _normal, "random_bernoulli": _bernoulli}.items():
    _register_draw(_name, _draw)
_register_draw("dropout", _dropout)
