"""Ops that make tensors, read their shapes or change their dtype."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.dtypes import DType
from unfreeze.core.op import composite, no_gradient, primitive
from unfreeze.core.schema import Anything, Axes, DTypeLike, Indices, Like, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType, normalize_axes
from unfreeze.ops._rules import shape_from

__all__ = ["cast", "identity", "iota", "ones_like", "shape", "size", "stop_gradient", "zeros_like"]


def _cast_gradient(g: Tensor, out: Tensor, x: Tensor, dtype: DType) -> Tensor:
    return cast(g, x.dtype)


def _cast_sizes(x: Tensor, dtype: DType) -> Any:
    return np.full(x.shape, None) if dtype == dtypes.BOOL else x


@primitive(lambda x, dtype: TensorType(dtype, x.shape), _cast_gradient, on_sizes=_cast_sizes, traits=Trait.CONVERTS)
def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """`x` as another dtype. Floats become integers by truncation; those out of range saturate, and NaN gives 0."""
    if dtypes.kind(x.dtype) == "c" and dtypes.kind(dtype) not in "bc":
        x = x.real
    if not (dtypes.is_float(x.dtype) and dtypes.kind(dtype) in "iu"):
        return x.astype(dtype, copy=False)
    # NumPy leaves these cases to the processor.
    low, high = dtypes.integer_limits(dtype)
    wide = x.astype(np.float64)
    inside = np.where((wide > low) & (wide < high), wide, 0).astype(dtype)
    return np.where(wide <= low, dtype.type(low), np.where(wide >= high, dtype.type(high), inside))


@primitive(lambda x: x, lambda g, out, x: g, traits=Trait.FORWARDS)
def identity(x: Anything) -> Tensor:
    """`x` under a new name."""
    return x


@primitive(lambda x: x, no_gradient)
def stop_gradient(x: Anything) -> Tensor:
    """`x`, as a constant to autodiff."""
    return x


@primitive(lambda x: TensorType(dtypes.INT64, (x.ndim,), x.shape))
def shape(x: Like) -> Tensor:
    """The shape of `x` as an int64 vector."""
    return np.array(x.shape, np.int64)


def _size_type(x: TensorType, axis: Axes) -> TensorType:
    return TensorType(dtypes.INT64, (), (sizes.product(x.shape[a] for a in normalize_axes(axis, x.ndim)),))


@primitive(_size_type)
def size(x: Like, axis: Axes = None) -> Tensor:
    """The number of elements along `axis` (by default all axes), as an int64 scalar."""
    return np.int64(math.prod(x.shape[a] for a in normalize_axes(axis, x.ndim)))


def _fill_like_type(x: TensorType, value: TensorType) -> TensorType:
    assumptions.require_equal(value.ndim, 0, "the rank of value and that of a scalar")
    return value.with_shape(x.shape)


def _fill_like_gradient(g: Tensor, out: Tensor, x: Tensor, value: Tensor) -> Any:
    return None, g


@primitive(_fill_like_type, _fill_like_gradient, broadcasts=True)
def fill_like(x: Like, value: Tensor) -> Tensor:
    """The scalar `value`, repeated to the shape of `x`. The result has the dtype of `value`."""
    return np.full(x.shape, value, value.dtype)


def zero_of(dtype: DType) -> dtypes.Array:
    """The scalar that fills what is blank: zero, false or the empty string."""
    return np.array("", dtype) if dtype == dtypes.STRING else np.zeros((), dtype)


@composite(no_gradient)
def zeros_like(x: Like, dtype: DTypeLike | None = None) -> Tensor:
    """Zeros with the shape of `x`, and its dtype unless another is given. The values of `x` are never read."""
    return fill_like(x, zero_of(x.dtype if dtype is None else dtype))


@composite(no_gradient)
def ones_like(x: Like, dtype: DTypeLike | None = None) -> Tensor:
    """Ones with the shape of `x`, and its dtype unless another is given."""
    return fill_like(x, np.ones((), x.dtype if dtype is None else dtype))


def _iota_type(count: TensorType) -> TensorType:
    assumptions.require_equal(count.ndim, 0, "the rank of count and that of a scalar")
    return TensorType(dtypes.INT64, shape_from(count))


@primitive(_iota_type)
def iota(count: Indices) -> Tensor:
    """The int64 vector 0, 1, ..., `count - 1`."""
    return np.arange(count, dtype=np.int64)


@primitive(lambda x: x.with_shape(x.shape), lambda g, out, x: g)
def barrier(x: Tensor) -> Tensor:
    """`x`, as a value that the compiler neither merges with `x` nor computes any earlier."""
    return x
