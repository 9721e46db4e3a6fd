"""Ops on the bits of integers."""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.op import composite, no_gradient, primitive
from unfreeze.core.schema import DTypeLike, Integer, Role, Tensor
from unfreeze.core.types import TensorType
from unfreeze.ops._rules import broadcast, same
from unfreeze.ops.shapes.creation import cast

__all__ = [
    "bitcast", "bitwise_and", "bitwise_count", "bitwise_not", "bitwise_or", "bitwise_xor", "left_shift", "right_shift",
    "rotate_left", "rotate_right",
]  # fmt: skip

Bits: TypeAlias = Annotated[Any, Role("biu")]


@primitive(broadcast)
def bitwise_and(x: Bits, y: Bits) -> Tensor:
    """`x & y`."""
    return np.bitwise_and(x, y)


@primitive(broadcast)
def bitwise_or(x: Bits, y: Bits) -> Tensor:
    """`x | y`."""
    return np.bitwise_or(x, y)


@primitive(broadcast)
def bitwise_xor(x: Bits, y: Bits) -> Tensor:
    """`x ^ y`."""
    return np.bitwise_xor(x, y)


@composite()
def bitwise_not(x: Bits) -> Tensor:
    """`~x`."""
    return bitwise_xor(x, -1 if dtypes.kind(x.dtype) == "i" else dtypes.highest(x.dtype))


@primitive(broadcast)
def left_shift(x: Integer, count: Integer) -> Tensor:
    """`x << count`. A count that is negative, or not below the number of bits, gives 0."""
    return np.left_shift(x, count)


@primitive(broadcast)
def right_shift(x: Integer, count: Integer) -> Tensor:
    """`x >> count`, which keeps the sign. A count that is negative or too large shifts every bit out."""
    return np.right_shift(x, count)


@composite()
def rotate_left(x: Integer, count: Integer) -> Tensor:
    """Shifts left, and brings the bits that drop out back in on the right. A negative count goes the other way."""
    width, unsigned = x.dtype.itemsize * 8, f"u{x.dtype.itemsize}"
    bits, steps = cast(x, unsigned), cast(count, unsigned) & (width - 1)
    return cast((bits << steps) | (bits >> (width - steps)), x.dtype)


@composite()
def rotate_right(x: Integer, count: Integer) -> Tensor:
    """The inverse of `rotate_left`."""
    return rotate_left(x, -count)


@primitive(same)
def bitwise_count(x: Integer) -> Tensor:
    """The number of set bits, in the dtype of `x`. Negative numbers are read in two's complement."""
    return np.bitwise_count(x.view(f"u{x.itemsize}"))


def _bitcast_type(x: TensorType, dtype: DType) -> TensorType:
    for side in (x.dtype, dtype):  # not left to the role, under which narrow floats would arrive as float32
        if dtypes.kind(side) not in "iufc":
            raise OpError(f"expected number dtypes, got {side}")
    if dtype.itemsize < x.dtype.itemsize:
        return TensorType(dtype, (*x.shape, x.dtype.itemsize // dtype.itemsize))
    if dtype.itemsize == x.dtype.itemsize:
        return TensorType(dtype, x.shape)
    assumptions.require_at_least(x.ndim, 1, "the rank")
    assumptions.require_equal(x.shape[-1], dtype.itemsize // x.dtype.itemsize, "the last size and the ratio of widths")
    return TensorType(dtype, x.shape[:-1])


@primitive(_bitcast_type, no_gradient)
def bitcast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """The same bytes as another dtype. A narrower one adds a last axis, and a wider one uses the last axis up."""
    return np.ascontiguousarray(x).reshape(-1).view(dtype).reshape(_bitcast_type(TensorType.of(x), dtype).static_shape)
