"""Narrow floats overflow in sums, squares and counts long before the results made of those do."""

from __future__ import annotations

from unfreeze.core import dtypes
from unfreeze.core.schema import Tensor
from unfreeze.ops.shapes.creation import cast


def widened(x: Tensor) -> Tensor:
    """`x` in float32 if it is a narrower float, and else as it is."""
    return cast(x, dtypes.FLOAT32) if dtypes.is_narrow_float(x.dtype) else x


def restored(result: Tensor, like: Tensor) -> Tensor:
    """Undoes `widened`."""
    return result if result.dtype == like.dtype else cast(result, like.dtype)
