"""Uniform bits as a pure function of a seed and a position, from integer arithmetic that both engines do alike.

The hash is Widynski's counter-based "Squares" generator. The seed picks where in its sequence a stream starts.
"""

from __future__ import annotations

from typing import Any

from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.dtypes import DType
from unfreeze.core.schema import Tensor
from unfreeze.core.variable import sizes_of
from unfreeze.ops.shapes.creation import cast, iota, size
from unfreeze.ops.shapes.shapes import broadcast_to, reshape

_KEY = 0x548C9DECBCE65297
_HALF = 2**32


def _squares(counter: Tensor) -> Tensor:
    """A uint64 whose upper half is uniform."""
    state = weyl = counter * _KEY
    following = weyl + _KEY
    for addend in (weyl, following, weyl):
        state = state * state + addend
        state = state * _HALF + state // _HALF
    return state * state + following


def words(shape: Any, seed: Tensor, lane: int) -> Tensor:
    """Uniform uint64 below 2**32. Each `lane` is a stream of its own."""
    assumptions.require_equal(sizes.product(sizes_of(seed)), 1, "the number of seeds and 1")
    seed = reshape(seed, ())
    start = _squares(_squares(cast(seed, "uint64")) + lane)
    like = broadcast_to(seed, shape)
    positions = reshape(cast(iota(size(like)), "uint64"), shape)
    return _squares(start + positions) // _HALF


def bits(shape: Any, seed: Tensor, count: int, lane: int = 0) -> Tensor:
    """Uniform uint64 below `2**count`. Fewer bits are the leading ones of more."""
    upper = words(shape, seed, 2 * lane)
    if count <= 32:
        return upper // 2 ** (32 - count)
    return (upper * _HALF + words(shape, seed, 2 * lane + 1)) // 2 ** (64 - count)


def unit(shape: Any, seed: Tensor, dtype: DType, lane: int = 0) -> Tensor:
    """Uniform on [0, 1), with as many bits as `dtype` holds."""
    count = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8}.get(dtype.name, 24)
    whole = cast(bits(shape, seed, count, lane), dtypes.INT64 if count > 31 else dtypes.INT32)
    return cast(cast(whole, working_dtype(dtype)) * 2.0**-count, dtype)


def open_unit(shape: Any, seed: Tensor, lane: int = 0) -> Tensor:
    """Uniform float64 that is never 0 or 1, for logarithms and quantiles."""
    return (cast(cast(bits(shape, seed, 52, lane), dtypes.INT64), dtypes.FLOAT64) + 0.5) * 2.0**-52


def working_dtype(dtype: DType) -> DType:
    return dtypes.FLOAT32 if dtypes.is_narrow_float(dtype) else dtype
