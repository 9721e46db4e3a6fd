"""Sorting. ND4J has only `top_k`, which confuses equal elements, so each key is given its position as a tie-break."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, sizes_of
from unfreeze.formats.importing.conversions import int64
from unfreeze.formats.samediff.export.target import Target, rule

_POSITIONS = 2**31


def _integer_keys(x: Variable) -> Any:
    """Signed integers that are in the same order. Both zeros are equal, and NaN is the largest."""
    if x.dtype == dtypes.as_dtype("uint64"):
        return ops.bitwise_xor(int64(x), np.int64(-(2**63)))
    if not dtypes.is_float(x.dtype):
        return int64(x)
    wide = x if x.dtype == dtypes.FLOAT64 else ops.cast(x, dtypes.FLOAT32)
    bits = ops.bitcast(wide, f"int{8 * wide.dtype.itemsize}")
    limits = np.iinfo(bits.dtype)
    return int64(ops.where(ops.isnan(wide), limits.max, ops.where(bits < 0, limits.min - bits, bits)))


def _stable_order(target: Target, keys: Variable, count: Any) -> Any:
    """The first `count` places along the last axis, for int64 keys of at most 32 bits."""
    places = ops.iota(ops.size(keys, -1))
    distinct = keys * _POSITIONS + places
    if not isinstance(count, int):  # `top_k` needs a constant, so all pairs are compared
        ranks = ops.sum(int64(ops.expand_dims(distinct, -2) < ops.expand_dims(distinct, -1)), -1)
        return ops.sum(int64(ops.equal(ops.expand_dims(ranks, -2), ops.expand_dims(places, 1))) * places, -1)
    giving = [TensorType(dtypes.INT64, (*sizes_of(keys)[:-1], count))] * 2
    properties = {"k": np.int32(count), "sorted": True}
    values, _ = target.emit("top_k", -1 - distinct, k=count, by_value=True, properties=properties, giving=giving)
    return ops.bitwise_and(-1 - values, _POSITIONS - 1)


def _order(target: Target, x: Variable, axis: int, descending: bool, count: Any) -> Any:
    keys = ops.moveaxis(_integer_keys(x), axis, -1)
    keys = -1 - keys if descending else keys
    if x.dtype.itemsize < 8:
        return ops.moveaxis(_stable_order(target, keys, count), -1, axis)
    by_low_half = _stable_order(target, ops.bitwise_and(keys, 2**32 - 1), sizes_of(x)[axis])
    high_half = ops.take_along_axis(ops.right_shift(keys, 32), by_low_half)
    return ops.moveaxis(ops.take_along_axis(by_low_half, _stable_order(target, high_half, count)), -1, axis)


@rule("argsort")
def _argsort(target: Target, x: Variable, axis: int, descending: bool) -> Any:
    return None if x.dtype == dtypes.STRING else _order(target, x, axis, descending, sizes_of(x)[axis])


@rule("top_k")
def _top_k(target: Target, x: Variable, k: Variable, axis: int, largest: bool) -> Any:
    if (count := target.known(k)) is None:
        places = ops.take(ops.argsort(x, axis, largest), ops.iota(ops.reshape(k, [])), axis)
    else:
        places = _order(target, x, axis, largest, int(count.item()))
    return ops.take_along_axis(x, places, axis), places
