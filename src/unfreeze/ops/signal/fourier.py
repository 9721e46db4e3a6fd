"""Discrete Fourier transforms along one axis, scaled as in NumPy."""

from __future__ import annotations

import numpy as np

from unfreeze.core import assumptions, dtypes
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Complex, Float, Inexact, Sizes, Tensor
from unfreeze.core.types import TensorType, normalize_axis
from unfreeze.core.variable import rank, type_of
from unfreeze.ops.elementwise.complex import real
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.indexing import indexing
from unfreeze.ops.shapes.creation import cast, iota, shape, size
from unfreeze.ops.shapes.shapes import broadcast_to, expand_dims, reshape

__all__ = ["fft", "ifft", "irfft", "rfft"]


def _transform_type(x: TensorType, axis: int, inverse: bool) -> TensorType:
    assumptions.require_at_least(x.shape[normalize_axis(axis, x.ndim)], 1, "the length of the transform")
    return x.with_shape(x.shape)


@primitive(_transform_type, lambda g, out, x, axis, inverse: fourier_transform(g, axis, inverse))
def fourier_transform(x: Complex, axis: int, inverse: bool) -> Tensor:
    """The transform or its inverse. Both have a symmetric matrix, and so are their own gradients."""
    import scipy.fft

    return (scipy.fft.ifft if inverse else scipy.fft.fft)(x, axis=axis)


def _length(n: Tensor) -> Tensor:
    entries = type_of(n).entries()
    assumptions.require_equal(len(entries), 1, "the number of lengths and 1")
    if entries[0] is not None:
        assumptions.require_at_least(entries[0], 1, "the length of the transform")
    return cast(reshape(n, ()), dtypes.INT64)


def _head(x: Tensor, length: Tensor, axis: int) -> Tensor:
    return indexing.slice(x, [0], [length], axes=(axis,))


def _resized(x: Tensor, n: Tensor | None, axis: int) -> Tensor:
    """`x` as complex numbers, cut or padded with zeros to the length `n`."""
    axis = normalize_axis(axis, rank(x))
    if dtypes.is_float(x.dtype):
        x = cast(x, "complex128" if x.dtype.itemsize == 8 else "complex64")
    if n is None:
        return x
    length = _length(n)
    like = broadcast_to(np.False_, (shape(x)[:axis], length, shape(x)[axis + 1 :]))
    return indexing.unslice(_head(x, length, axis), like, [0], [size(x, axis)], axes=(axis,))


@composite()
def fft(x: Inexact, n: Sizes | None = None, axis: int = -1) -> Tensor:
    """The Fourier transform of `x`, which is first cut or padded with zeros to the length `n`."""
    return fourier_transform(_resized(x, n, axis), axis, inverse=False)


@composite()
def ifft(x: Inexact, n: Sizes | None = None, axis: int = -1) -> Tensor:
    """The inverse of `fft`, which divides by the length."""
    return fourier_transform(_resized(x, n, axis), axis, inverse=True)


@composite()
def rfft(x: Float, n: Sizes | None = None, axis: int = -1) -> Tensor:
    """The first `n // 2 + 1` terms of the transform of a real signal, which the others mirror."""
    spectrum = fft(x, n, axis)
    return _head(spectrum, size(spectrum, axis) // 2 + 1, axis)


@composite()
def irfft(x: Inexact, n: Sizes | None = None, axis: int = -1) -> Tensor:
    """The real signal of length `n` whose `rfft` is `x`. By default, `n` is `2 * (size - 1)`."""
    axis = normalize_axis(axis, rank(x))
    length = 2 * (size(x, axis) - 1) if n is None else _length(n)
    half = _head(x, length // 2 + 1, axis)
    terms = iota(size(half, axis))
    copies = where(equal(terms, 0) | equal(2 * terms, length), 1, 2)  # each other term stands for its mirror too
    return real(ifft(half * expand_dims(cast(copies, x.dtype), range(1, rank(x) - axis)), [length], axis))
