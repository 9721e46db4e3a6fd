"""Factorisations of matrices. Leading axes are a batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze._util.errors import GradientError, OpError
from unfreeze.core import assumptions, sizes
from unfreeze.core.op import primitive
from unfreeze.core.schema import Float, Tensor
from unfreeze.core.types import TensorType
from unfreeze.core.variable import producer, sizes_of, type_of
from unfreeze.ops.elementwise.arithmetic import minimum
from unfreeze.ops.elementwise.complex import conj, imag, real
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.indexing.indexing import concatenate, unslice
from unfreeze.ops.linalg.diagonals import tril, triu
from unfreeze.ops.linalg.matrices import (
    expecting,
    in_double,
    matrix_sizes,
    on_diagonal,
    plus_diagonal,
    square_type,
    symmetric_part,
    transposed,
)
from unfreeze.ops.linalg.solvers import solve, triangular_solve
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes.creation import cast, iota, size, zeros_like

__all__ = ["cholesky", "eig", "eigh", "lu", "qr", "svd"]


def _is_unused(cotangent: Tensor) -> bool:
    """Whether autodiff filled it in. Its terms are then left out, as they can be 0 / 0 where the gradient exists."""
    return (node := producer(cotangent)) is not None and node.op is zeros_like


def _over_upper_transposed(x: Tensor, upper: Tensor) -> Tensor:
    """`x @ inv(upper).T`."""
    return transposed(triangular_solve(upper, transposed(x), lower=False))


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """`x[i, j] / (values[j] - values[i])`, and 0 on the diagonal."""
    diagonal = on_diagonal(x)
    return where(diagonal, 0, x) / where(diagonal, 1, values[..., None, :] - values[..., None])


def _require_no_extra_columns(name: str, basis: Tensor, a: Tensor) -> None:
    if not assumptions.are_equal(sizes_of(basis)[-1], sizes.minimum(*_sides(a))):
        raise GradientError(
            f"{name} has no gradient for the arbitrary vectors that complete a basis; pass full_matrices=False"
        )


def _sides(a: Tensor) -> Any:
    return matrix_sizes(type_of(a))[1:]


def _symmetric_array(a: Tensor) -> Tensor:
    half = in_double(a) / 2
    return half + half.swapaxes(-1, -2)


def _require_finite(a: Tensor) -> Tensor:
    if not np.isfinite(a).all():
        raise OpError("expected a finite matrix, got one with NaN or infinity")
    return in_double(a)


def _cholesky_gradient(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    upper = transposed(out)
    inner = tril(upper @ g)
    inner = where(on_diagonal(inner), inner / 2, inner)
    return symmetric_part(_over_upper_transposed(triangular_solve(upper, inner, lower=False), upper))


@primitive(square_type, _cholesky_gradient)
def cholesky(a: Float) -> Tensor:
    """The lower triangle `l` with `l @ l.T == (a + a.T) / 2`. It is an error unless that is positive definite."""
    with expecting("a positive definite matrix"):
        return np.linalg.cholesky(_symmetric_array(a))


def _lu_type(a: TensorType) -> tuple[TensorType, ...]:
    batch, rows, columns = matrix_sizes(a)
    inner = sizes.minimum(rows, columns)
    return tuple(a.with_shape((*batch, *sides)) for sides in ((rows, rows), (rows, inner), (inner, columns)))


def _lu_gradient(g: Any, out: Any, a: Tensor) -> Tensor:
    (_, by_lower, by_upper), (permutation, lower, upper) = g, out
    k = size(lower, -1)
    square_lower, square_upper = transposed(lower[..., :k, :]), upper[..., :k]
    # Of the blocks below and beside the leading square, at least one is empty.
    below = _over_upper_transposed(by_lower[..., k:, :], square_upper)
    beside = triangular_solve(square_lower, by_upper[..., k:], lower=False, unit_diagonal=True)
    by_lower = by_lower[..., :k, :] - beside @ transposed(upper[..., k:])
    by_upper = by_upper[..., :k] - transposed(lower[..., k:, :]) @ below
    inner = tril(square_lower @ by_lower, -1) + triu(by_upper @ transposed(square_upper))
    corner = _over_upper_transposed(
        triangular_solve(square_lower, inner, lower=False, unit_diagonal=True), square_upper
    )
    left = unslice(concatenate([corner, below], -2), a, [0], [k], axes=(-1,))
    return permutation @ (left + unslice(beside, a, [0, k], [k, size(a, -1)], axes=(-2, -1)))


@primitive(_lu_type, _lu_gradient)
def lu(a: Float) -> tuple[Tensor, Tensor, Tensor]:
    """A permutation matrix, a lower triangle with ones on its diagonal and an upper one, with `p @ l @ u == a`.

    There is no gradient where `u` has 0 on its diagonal.
    """
    import scipy.linalg

    if not a.size:
        permutation, lower, upper = (np.zeros(item.static_shape or ()) for item in _lu_type(TensorType.of(a)))
        return permutation + np.eye(a.shape[-2]), lower, upper
    permutation, lower, upper = scipy.linalg.lu(in_double(a), check_finite=False)
    return permutation, lower, upper


def _qr_type(a: TensorType, full_matrices: bool) -> tuple[TensorType, ...]:
    batch, rows, columns = matrix_sizes(a)
    inner = rows if full_matrices else sizes.minimum(rows, columns)
    return a.with_shape((*batch, rows, inner)), a.with_shape((*batch, inner, columns))


def _qr_gradient(g: Any, out: Any, a: Tensor, full_matrices: bool) -> Tensor:
    (by_q, by_r), (q, r) = g, out
    if full_matrices and not _is_unused(by_q):
        _require_no_extra_columns("qr", q, a)
    k = minimum(size(a, -2), size(a, -1))
    q, by_q, r, by_r = q[..., :k], by_q[..., :k], r[..., :k, :k], by_r[..., :k, :]
    by_q = by_q + a[..., k:] @ transposed(by_r[..., k:])  # the columns that only a wide matrix has
    inner = r @ transposed(by_r[..., :k]) - transposed(by_q) @ q
    mirrored = tril(inner) + transposed(tril(inner, -1))
    return concatenate([_over_upper_transposed(by_q + q @ mirrored, r), q @ by_r[..., k:]], -1)


@primitive(_qr_type, _qr_gradient)
def qr(a: Float, full_matrices: bool = False) -> tuple[Tensor, Tensor]:
    """Orthonormal columns and an upper triangle with `q @ r == a`. With `full_matrices`, `q` is square.

    There is no gradient where the leading columns of `a` are dependent, nor for the square `q` of a tall matrix.
    """
    q, r = np.linalg.qr(in_double(a), "complete" if full_matrices else "reduced")
    return q, r


def _svd_type(a: TensorType, full_matrices: bool) -> tuple[TensorType, ...]:
    batch, rows, columns = matrix_sizes(a)
    k = sizes.minimum(rows, columns)
    shapes = ((rows, rows if full_matrices else k), (k,), (columns if full_matrices else k, columns))
    return tuple(a.with_shape((*batch, *sides)) for sides in shapes)


def _through_singular_vectors(g: Tensor, vectors: Tensor, s: Tensor, others: Tensor) -> Tensor:
    overlap = transposed(vectors) @ g
    total = vectors @ (_over_gaps(overlap - transposed(overlap), s * s) * s[..., None, :])
    if not assumptions.are_equal(*_sides(vectors)):
        total = total + (g - vectors @ overlap) / s[..., None, :]
    return total @ transposed(others)


def _svd_gradient(g: Any, out: Any, a: Tensor, full_matrices: bool) -> Tensor:
    (by_u, by_s, by_vh), (whole_u, s, whole_vh) = g, out
    k = size(s, -1)
    u, v = whole_u[..., :k], transposed(whole_vh)[..., :k]
    total = (u * by_s[..., None, :]) @ transposed(v)
    if not _is_unused(by_u):
        _require_no_extra_columns("svd", whole_u, a)
        total = total + _through_singular_vectors(by_u, u, s, v)
    if not _is_unused(by_vh):
        _require_no_extra_columns("svd", transposed(whole_vh), a)
        total = total + transposed(_through_singular_vectors(transposed(by_vh), v, s, u))
    return total


@primitive(_svd_type, _svd_gradient)
def svd(a: Float, full_matrices: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """`u`, descending singular values `s` and `vh`, with `(u * s) @ vh == a`. `full_matrices` makes both bases square.

    The vectors have no gradient where singular values repeat or are 0 (it is NaN or huge), nor in a completed basis.
    """
    with expecting("a matrix whose decomposition converges"):
        u, s, vh = np.linalg.svd(_require_finite(a), full_matrices)
    return u, s, vh


def _eigh_type(a: TensorType) -> tuple[TensorType, ...]:
    vectors = square_type(a)
    return vectors.with_shape(vectors.shape[:-1]), vectors


def _eigh_gradient(g: Any, out: Any, a: Tensor) -> Tensor:
    (by_values, by_vectors), (values, vectors) = g, out
    inner = by_vectors if _is_unused(by_vectors) else _over_gaps(transposed(vectors) @ by_vectors, values)
    return symmetric_part(vectors @ plus_diagonal(inner, by_values) @ transposed(vectors))


@primitive(_eigh_type, _eigh_gradient)
def eigh(a: Float) -> tuple[Tensor, Tensor]:
    """The ascending eigenvalues of `(a + a.T) / 2`, and its eigenvectors as columns.

    The vectors have no gradient where eigenvalues repeat: it is NaN or huge.
    """
    with expecting("a matrix whose decomposition converges"):
        values, vectors = np.linalg.eigh(_symmetric_array(_require_finite(a)))
    return values, vectors


def _eig_type(a: TensorType) -> tuple[TensorType, ...]:
    return _eigh_type(TensorType(np.dtype("complex128" if a.dtype.itemsize == 8 else "complex64"), a.shape))


def _eig_gradient(g: Any, out: Any, a: Tensor) -> Tensor:
    (by_values, inner), (values, vectors) = g, out
    if not _is_unused(inner):
        # Changes of length and phase are undone by the way that vectors are normalised.
        along = reductions.sum(inner * vectors, -2, keepdims=True)
        largest = reductions.argmax(real(vectors), -2, keepdims=True)
        is_largest = equal(iota(size(a, -1))[:, None], largest)
        by_phase = where(is_largest, imag(along), 0) / where(is_largest, real(vectors), 1)
        inner = inner - cast(real(along), inner.dtype) * conj(vectors) - 1j * cast(by_phase, inner.dtype)
        inner = _over_gaps(transposed(vectors) @ inner, values)
    return cast(real(solve(transposed(vectors), plus_diagonal(inner, by_values) @ transposed(vectors))), a.dtype)


@primitive(_eig_type, _eig_gradient)
def eig(a: Float) -> tuple[Tensor, Tensor]:
    """Complex eigenvalues in no set order, and eigenvectors as unit columns whose largest element is positive.

    The vectors have no gradient where eigenvalues repeat, and nor have the values of a defective matrix.
    """
    with expecting("a matrix whose decomposition converges"):
        values, vectors = np.linalg.eig(_require_finite(a))
    if not a.size:
        return values, vectors
    largest = np.take_along_axis(vectors, np.abs(vectors).argmax(-2, keepdims=True), -2)
    return values, vectors * (np.abs(largest) / largest)
