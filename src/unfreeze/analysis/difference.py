"""How far two values of a tensor are apart."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.variable import Variable, producer

_TOLERANCES = {"float64": 1e-9, "complex128": 1e-9, "float32": 1e-4, "complex64": 1e-4, "float16": 2e-2}
_COARSEST_TOLERANCE = 1e-1
_MASKED_OUT = -9e3
"""Models mask a score by adding -1e4 or less to it."""


@dataclass(frozen=True)
class Difference:
    """How one tensor compares. If its shapes differ, `differing` counts all, and the errors are infinite."""

    name: str
    other_name: str
    node: str | None
    shape: tuple[int, ...]
    other_shape: tuple[int, ...]
    differing: int
    """How many elements lie outside the tolerances."""
    max_error: float
    rtol: float
    atol: float
    index: tuple[int, ...] | None = None
    """Of the element that is furthest outside the tolerances."""
    values: tuple[Any, Any] | None = None
    """At `index`, in each model."""
    nans: int = 0
    """How many elements are NaN in both, which counts as agreeing."""
    stored_operands: tuple[str, ...] = ()
    """The weights and constants of its node that differ."""

    @property
    def agrees(self) -> bool:
        return not self.differing


def _default_tolerance(*types: DType) -> float:
    inexact = filter(dtypes.carries_gradient, types)
    return max((_TOLERANCES.get(dtype.name, _COARSEST_TOLERANCE) for dtype in inexact), default=0.0)


def _flattened(value: Any) -> tuple[Array, Any]:
    """The elements of a tensor, list or optional, and its layout."""
    if isinstance(value, np.ndarray):
        return value, value.shape
    parts = [_flattened(item) for item in value or ()]
    return np.concatenate([x.ravel() for x, _ in parts] or [np.empty(0)]), value and [layout for _, layout in parts]


def difference(ours: Variable, theirs: Variable, a: Any, b: Any, rtol: float | None, atol: float | None) -> Difference:
    (a, layout), (b, other_layout) = _flattened(a), _flattened(b)
    names = ours.name, theirs.name, None if producer(ours) is None else repr(producer(ours)), a.shape, b.shape
    if layout != other_layout or (a.dtype == dtypes.STRING) != (b.dtype == dtypes.STRING):
        return Difference(*names, max(a.size, b.size, 1), math.inf, 0.0, 0.0)
    shape, a, b, nans = a.shape, a.ravel(), b.ravel(), 0
    if dtypes.STRING in (a.dtype, b.dtype):
        rtol, atol, errors = 0.0, 0.0, np.where(a == b, 0, math.inf)
        excess = errors
    elif not _default_tolerance(a.dtype, b.dtype):  # integers are exact, beyond the precision of floats too
        rtol, atol, errors = 0.0, 0.0, np.maximum(np.abs(a.astype(float) - b.astype(float)), a != b)
        excess = errors
    else:
        rtol = _default_tolerance(a.dtype, b.dtype) if rtol is None else rtol
        x, y = (side.astype(complex if "c" in a.dtype.kind + b.dtype.kind else float) for side in (a, b))
        scale = np.where(np.isfinite(x), np.abs(x), 0)
        if atol is None:  # the median, as one huge value must not excuse all the others
            is_masked = (x == y) & (x.real < _MASKED_OUT)  # and these can be the majority
            usual = scale[(scale > 0) & ~is_masked]
            atol = rtol * float(np.median(usual)) if usual.size else 0.0
        both = np.isnan(x) & np.isnan(y)
        with np.errstate(all="ignore"):
            errors = np.where((x == y) | both, 0, np.nan_to_num(np.abs(x - y), nan=math.inf, posinf=math.inf))
        excess, nans = errors - (atol + rtol * scale), int(both.sum())
    result = Difference(*names, int((excess > 0).sum()), float(errors.max(initial=0)), rtol, atol, nans=nans)
    if result.agrees:
        return result
    worst = int(excess.argmax())
    index = tuple(map(int, np.unravel_index(worst, shape)))
    return replace(result, index=index, values=(a.item(worst), b.item(worst)))
