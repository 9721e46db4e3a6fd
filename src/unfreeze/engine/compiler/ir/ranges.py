"""The least and greatest element of an integer tensor, where they can be told. An index within them needs no check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from unfreeze.core import dtypes, sizes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.sizes import Size

_MOST_FACTORS = 16
"""In a bound. A chain of products would otherwise grow it without end."""


class Range(NamedTuple):
    low: Size
    high: Size


def of_array(array: Array) -> Range | None:
    """Narrower integers are mostly weights, which are not worth reading through."""
    is_wide = array.dtype.kind in "iu" and array.dtype.itemsize >= 4
    return Range(int(array.min()), int(array.max())) if is_wide and array.size else None


def of_dtype(dtype: DType) -> Range | None:
    if dtype.kind == "b":
        return Range(0, 1)
    return Range(*dtypes.integer_limits(dtype)) if dtype.kind in "iu" and dtype.itemsize <= 2 else None


def of_result(function: str, operands: Sequence[Range | None], dtype: DType) -> Range | None:
    """None too if the result might wrap round in `dtype`."""
    known = [item for item in operands if item is not None]
    if dtype.kind not in "iu" or len(known) < len(operands) or (result := _exact(function, known)) is None:
        return None
    if isinstance(result.low, int) and isinstance(result.high, int):
        lowest, highest = dtypes.integer_limits(dtype)
        return result if lowest <= result.low and result.high <= highest else None
    # Sums and products that wrap round in int64 on the way are right again once they are in range.
    parts = [term for bound in result for term in sizes.terms(bound)]
    is_short = sum(len(monomial) + abs(number).bit_length() // 4 for monomial, number in parts) <= _MOST_FACTORS
    return result if dtype == dtypes.INT64 and is_short else None


def _exact(function: str, operands: list[Range]) -> Range | None:
    are_numbers = all(isinstance(bound, int) for item in operands for bound in item)
    match function, operands:
        case "cast", [x]:
            return x
        case "add", [x, y]:
            return Range(x.low + y.low, x.high + y.high)
        case "subtract", [x, y]:
            return Range(x.low - y.high, x.high - y.low)
        case "multiply", [x, y] if sizes.is_nonnegative(x.low) and sizes.is_nonnegative(y.low):
            return Range(x.low * y.low, x.high * y.high)
        case "maximum" | "minimum", [x, y] if are_numbers:
            pick = sizes.maximum if function == "maximum" else sizes.minimum
            return Range(pick(x.low, y.low), pick(x.high, y.high))
        case "where", [_, x, y] if are_numbers:
            return Range(sizes.minimum(x.low, y.low), sizes.maximum(x.high, y.high))
    return None
