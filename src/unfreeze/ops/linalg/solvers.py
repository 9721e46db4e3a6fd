"""Linear systems, inverses, determinants and matrix roots. Leading axes are a batch."""

from __future__ import annotations

import math
import warnings
from typing import Any

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Float, Inexact, Tensor
from unfreeze.core.types import TensorType
from unfreeze.core.variable import rank, type_of
from unfreeze.ops.indexing.indexing import concatenate
from unfreeze.ops.linalg.diagonals import eye, tril, triu
from unfreeze.ops.linalg.matrices import expecting, in_double, matrix_sizes, square_type, transposed
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes.creation import shape, size
from unfreeze.ops.shapes.shapes import broadcast_to

__all__ = ["det", "inv", "lstsq", "pinv", "slogdet", "solve", "sqrtm", "triangular_solve"]


def _checked_inverse(a: Tensor) -> Tensor:
    with expecting("an invertible matrix"):
        inverse = np.linalg.inv(a)
    # Rounding hides most singular matrices from LAPACK. This sum says how far it can move the determinant,
    # relative to its size, and does not depend on the scales of rows or columns.
    sensitivity = np.abs(inverse.swapaxes(-1, -2) * a).sum((-2, -1))
    if np.any(sensitivity * np.finfo(np.float64).eps > 0.25):
        raise OpError("expected an invertible matrix, got one that is singular to working precision")
    return inverse


@primitive(square_type, lambda g, out, a: -(transposed(out) @ g @ transposed(out)))
def inv(a: Inexact) -> Tensor:
    """The inverse. A matrix that is singular to float64 precision is an error."""
    return _checked_inverse(in_double(a))


def _solution_type(a: TensorType, b: TensorType, **attributes: Any) -> TensorType:
    batch, order, _ = matrix_sizes(square_type(a))
    assumptions.require_at_least(b.ndim, 1, "the rank of b")
    order = assumptions.require_equal(order, b.shape[-min(2, b.ndim)], "the rows of a and of b")
    return a.with_shape((*assumptions.broadcast_shapes(batch, b.shape[:-2]), order, *b.shape[1:][-1:]))


def _solution_gradient(solve_transposed: Any, g: Tensor, out: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if rank(b) == 1:
        g, out = g[..., None], out[..., None]
    by_b = solve_transposed(g)
    return -(by_b @ transposed(out)), by_b[..., 0] if rank(b) == 1 else by_b


def _solve_gradient(g: Tensor, out: Tensor, a: Tensor, b: Tensor) -> Any:
    return _solution_gradient(lambda right: solve(transposed(a), right), g, out, b)


@primitive(_solution_type, _solve_gradient, broadcasts=True)
def solve(a: Inexact, b: Inexact) -> Tensor:
    """The `x` with `a @ x == b`, where `b` is one vector or a batch of matrices. A singular `a` is an error."""
    a = in_double(a)
    _checked_inverse(a)
    solution = np.linalg.solve(a, in_double(b[:, None] if b.ndim == 1 else b))
    return solution[..., 0] if b.ndim == 1 else solution


def _triangular_gradient(g: Tensor, out: Tensor, a: Tensor, b: Tensor, lower: bool, unit_diagonal: bool) -> Any:
    by_a, by_b = _solution_gradient(
        lambda right: triangular_solve(transposed(a), right, not lower, unit_diagonal), g, out, b
    )
    return tril(by_a, -int(unit_diagonal)) if lower else triu(by_a, int(unit_diagonal)), by_b


def _substitute(a: Tensor, x: Tensor, unit_diagonal: bool) -> None:
    """Forward substitution in place, by halves so that most of the work is in matrix products."""
    if half := a.shape[-1] // 2:
        _substitute(a[..., :half, :half], x[..., :half, :], unit_diagonal)
        x[..., half:, :] -= a[..., half:, :half] @ x[..., :half, :]
        _substitute(a[..., half:, half:], x[..., half:, :], unit_diagonal)
    elif a.size and not unit_diagonal:
        x /= a


@primitive(_solution_type, _triangular_gradient, broadcasts=True)
def triangular_solve(a: Inexact, b: Inexact, lower: bool = True, unit_diagonal: bool = False) -> Tensor:
    """`solve` that reads only one triangle of `a`, and with `unit_diagonal` takes its diagonal to be ones."""
    if not unit_diagonal and not np.diagonal(a, 0, -2, -1).all():
        raise OpError("expected an invertible matrix, got a singular one with 0 on its diagonal")
    columns = b[:, None] if b.ndim == 1 else b
    batch = np.broadcast_shapes(a.shape[:-2], columns.shape[:-2])
    order = slice(None, None, 1 if lower else -1)
    x = in_double(np.broadcast_to(columns, (*batch, *columns.shape[-2:]))[..., order, :])
    _substitute(in_double(a[..., order, order]), x, unit_diagonal)
    return x[..., order, 0] if b.ndim == 1 else x[..., order, :]


def _pinv_type(a: TensorType) -> TensorType:
    batch, rows, columns = matrix_sizes(a)
    return a.with_shape((*batch, columns, rows))


def _pinv_gradient(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    back = transposed(out)
    left, right = transposed(g) @ (out @ back), back @ (out @ transposed(g))
    return left - a @ (out @ left) + right - (right @ out) @ a - back @ (g @ back)


@primitive(_pinv_type, _pinv_gradient)
def pinv(a: Float) -> Tensor:
    """The pseudo-inverse. Singular values below `max(rows, columns) * eps` of the largest count as 0.

    The gradient holds for changes that keep the rank.
    """
    with expecting("a finite matrix"):
        return np.linalg.pinv(in_double(a), max(a.shape[-2:]) * np.finfo(a.dtype).eps)


@composite()
def lstsq(a: Float, b: Float, ridge: float = 0.0) -> Tensor:
    """The shortest `x` that minimises `|a @ x - b|**2 + ridge * |x|**2`. `b` is one vector or a batch of matrices."""
    matrix_sizes(type_of(a))
    if not ridge >= 0:
        raise OpError(f"expected a ridge that is not negative, got {ridge}")
    if not ridge:
        return pinv(a) @ b
    penalty = eye(size(a, -1), dtype=a.dtype) * math.sqrt(ridge)
    stacked = concatenate([a, broadcast_to(penalty, (shape(a)[:-2], shape(penalty)))], -2)
    return pinv(stacked)[..., : size(a, -2)] @ b


def _cofactors_gradient(g: Tensor, out: Tensor, a: Tensor) -> Tensor:
    inverse = transposed(inv(a))
    return reductions.sum(g * out, (-2, -1), keepdims=True) * inverse - out @ transposed(g) @ inverse


@primitive(square_type, _cofactors_gradient)
def cofactors(a: Float) -> Tensor:
    """The gradient of the determinant, which singular matrices have too."""
    finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, s, vh = np.linalg.svd(in_double(np.where(finite, a, 0)))
    others = np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)
    sign = np.sign(np.linalg.det(u @ vh))[..., None, None]
    return np.where(finite, sign * (u * others[..., None, :]) @ vh, np.nan)


def _determinant_type(a: TensorType) -> TensorType:
    return a.with_shape(square_type(a).shape[:-2])


@primitive(_determinant_type, lambda g, out, a: g[..., None, None] * cofactors(a))
def det(a: Float) -> Tensor:
    """The determinant. At a singular matrix it has a gradient, but asking for a second one is an error."""
    return np.linalg.det(in_double(a))


@primitive(lambda a: (_determinant_type(a),) * 2, lambda g, out, a: g[1][..., None, None] * transposed(inv(a)))
def slogdet(a: Float) -> tuple[Tensor, Tensor]:
    """The determinant's sign and the logarithm of its size: 0 and -inf, without a gradient, for a singular matrix."""
    sign, logarithm = np.linalg.slogdet(in_double(a))
    return sign, logarithm


def _anticommutator_gradient(g: Tensor, out: Tensor, a: Tensor, b: Tensor) -> Any:
    by_b = solve_anticommutator(transposed(a), g)
    return -(by_b @ transposed(out) + transposed(out) @ by_b), by_b


@primitive(_solution_type, _anticommutator_gradient)
def solve_anticommutator(a: Float, b: Float) -> Tensor:
    """The `x` with `a @ x + x @ a == b`, for operands of one shape."""
    import scipy.linalg

    a, x = in_double(a), np.full(b.shape, np.nan)
    for index in np.ndindex(a.shape[:-2]):
        if a.size and np.isfinite(a[index]).all() and np.isfinite(b[index]).all():
            _checked_inverse(a[index])
            x[index] = scipy.linalg.solve_sylvester(a[index], a[index], in_double(b[index]))
    return x


@primitive(square_type, lambda g, out, a: solve_anticommutator(transposed(out), g))
def sqrtm(a: Float) -> Tensor:
    """The principal square root. It is an error if that is not real; a singular matrix has no gradient."""
    import scipy.linalg

    roots, slack = np.full(a.shape, np.nan), max(8 * float(np.finfo(a.dtype).eps), 1e-10) * a.shape[-1]
    for index in np.ndindex(a.shape[:-2]):
        if a.size and np.isfinite(matrix := in_double(a[index])).all():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # about singular matrices, whose roots are checked below
                root = roots[index] = scipy.linalg.sqrtm(matrix).real
            if not np.abs(root @ root - matrix).max() <= slack * np.abs(matrix).max():
                raise OpError(
                    "expected a matrix with a real square root, got one with a negative or defective eigenvalue"
                )
    return roots
