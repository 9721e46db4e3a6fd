"""Running sums and products along an axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze.core import dtypes
from unfreeze.core.op import primitive
from unfreeze.core.schema import Inexact, Number, Tensor
from unfreeze.core.types import TensorType, normalize_axis
from unfreeze.ops._rules import broadcast

__all__ = ["cumprod", "cumsum"]


def _scan_type(*operands: TensorType, axis: int, **direction: bool) -> TensorType:
    result = broadcast(*operands)
    normalize_axis(axis, result.ndim)
    return result


def _in_order(x: Tensor, axis: int, reverse: bool) -> Tensor:
    """A view whose first axis runs in the order of the scan."""
    return np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]


def _scan(accumulate: Callable[..., Any], start: int, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    result = np.full(x.shape, start, dtypes.accumulating(x.dtype))
    source, target = _in_order(x, axis, reverse), _in_order(result, axis, reverse)
    accumulate(source[:-1] if exclusive else source, 0, result.dtype, target[1:] if exclusive else target)
    return result


def _cumsum_gradient(g: Tensor, out: Tensor, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    return cumsum(g, axis, exclusive=exclusive, reverse=not reverse)


@primitive(_scan_type, _cumsum_gradient)
def cumsum(x: Number, axis: int = 0, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running sums along `axis`. `exclusive` leaves each element out of its own sum; `reverse` starts at the end."""
    return _scan(np.cumsum, 0, x, axis, exclusive, reverse)


def _cumprod_gradient(g: Tensor, out: Tensor, x: Tensor, axis: int, exclusive: bool, reverse: bool) -> Tensor:
    # Nothing is divided by x, so derivatives of every order are right at zeros.
    if exclusive:
        return out * linear_recurrence(x, g, axis, not reverse)
    return cumprod(x, axis, exclusive=True, reverse=reverse) * (g + linear_recurrence(x, g * x, axis, not reverse))


@primitive(_scan_type, _cumprod_gradient)
def cumprod(x: Number, axis: int = 0, *, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running products along `axis`, with the options of `cumsum`. The gradient is right at zeros too."""
    return _scan(np.cumprod, 1, x, axis, exclusive, reverse)


def _recurrence_gradient(g: Tensor, out: Tensor, factors: Tensor, terms: Tensor, axis: int, reverse: bool) -> Any:
    by_term = linear_recurrence(factors, g, axis, not reverse)
    return by_term * out, by_term


@primitive(_scan_type, _recurrence_gradient, broadcasts=True)
def linear_recurrence(factors: Inexact, terms: Inexact, axis: int, reverse: bool) -> Tensor:
    """The `h` with `h[0] = 0` and `h[i + 1] = factors[i] * h[i] + terms[i]` along `axis`."""
    factors, terms = np.broadcast_arrays(factors, terms)
    result = np.zeros(terms.shape, dtypes.accumulating(terms.dtype))
    state, gain = _in_order(result, axis, reverse)[1:], _in_order(factors, axis, reverse)[:-1].astype(result.dtype)
    state[...] = _in_order(terms, axis, reverse)[:-1]
    reach = 1
    while reach < len(state):  # each pass doubles the number of steps that every element has taken in
        state[reach:] += gain[reach:] * state[:-reach]
        gain[reach:] = gain[reach:] * gain[:-reach]
        reach *= 2
    return result
