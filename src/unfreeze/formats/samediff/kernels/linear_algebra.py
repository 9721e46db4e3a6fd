"""Matrix products, factorisations and solvers."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.samediff.table import B, I, Is, T, backward, dtype_of, kernel


def _transposed(x: Any, wanted: int = True) -> Any:
    return ops.moveaxis(x, -1, -2) if wanted and rank(x) > 1 else x


def _promoted(x: Variable, y: Variable) -> tuple[Any, Any]:
    dtype = max(x.dtype, y.dtype, key=lambda item: (dtypes.is_float(item), item.itemsize))
    return as_dtype(x, dtype), as_dtype(y, dtype)


@kernel("matmul")
def matmul(
    x: Variable,
    y: Variable,
    *,
    transpose_x: I = 0,
    transpose_y: I = 0,
    transpose_z: I = 0,
    alpha: T = 1.0,
    beta: T = 0.0,
) -> Any:
    """`beta` scales what the result's memory held before, which is zeros."""
    x, y = _promoted(x, y)
    product = _transposed(x, transpose_x) @ _transposed(y, transpose_y)
    product = _transposed(product, transpose_z) if transpose_z else product
    return product if alpha == 1 else product * alpha


backward("matmul_bp", matmul)


@kernel("batched_gemm")
def batched_gemm(
    alpha: Variable, beta: Variable, *matrices: Variable, transpose_a: I = 0, transpose_b: I = 0, sizes: Is = ()
) -> Any:
    """All left matrices come first. Their shapes make `sizes` redundant, and `beta` scales zeros."""
    count, odd = divmod(len(matrices), 2)
    if odd or not count:
        raise OpError(f"expected alpha, beta and pairs of matrices, got {len(matrices)} matrices")
    scales = ops.broadcast_to(ops.reshape(alpha, [-1]), [count])
    products = [
        matmul(a, b, transpose_x=transpose_a in (1, 112), transpose_y=transpose_b in (1, 112))
        for a, b in zip(matrices[:count], matrices[count:], strict=True)
    ]
    return [product * as_dtype(scales[number], product.dtype) for number, product in enumerate(products)]


@kernel("tensormmul")
def tensormmul(a: Variable, b: Variable, *, axes: Is) -> Any:
    """`axes` holds two lists, each after its length."""
    count = axes[0] if axes else 0
    if len(axes) != 2 * count + 2 or axes[count + 1] != count:
        raise OpError(f"expected i_args to be a count, axes of a, the same count and axes of b, got {list(axes)}")
    return ops.tensordot(*_promoted(a, b), (axes[1 : count + 1], axes[count + 2 :]))


backward("tensormmul_bp", tensormmul)


@kernel("cross")
def cross(a: Variable, b: Variable) -> Any:
    return ops.cross(a, b)


@kernel("cholesky")
def cholesky(a: Variable) -> Any:
    return ops.cholesky(a)


@kernel("matrix_determinant")
def matrix_determinant(a: Variable) -> Any:
    return ops.det(a)


@kernel("log_matrix_determinant")
def log_matrix_determinant(a: Variable) -> Any:
    return ops.slogdet(a)[1]


@kernel("logdet")
def logdet(a: Variable) -> Any:
    """For positive definite matrices only."""
    return 2 * ops.sum(ops.log(ops.diagonal(ops.cholesky(a))), -1)


@kernel("matrix_inverse")
def matrix_inverse(a: Variable) -> Any:
    return ops.inv(a)


@kernel("sqrtm")
def sqrtm(a: Variable) -> Any:
    return ops.sqrtm(a)


@kernel("solve")
def solve(a: Variable, b: Variable, *, adjoint: B = False) -> Any:
    return ops.solve(_transposed(a, adjoint), as_dtype(b, a.dtype))


@kernel("triangular_solve")
def triangular_solve(a: Variable, b: Variable, *, lower: B = True, adjoint: B = False) -> Any:
    return ops.triangular_solve(_transposed(a, adjoint), as_dtype(b, a.dtype), lower != adjoint)


@kernel("lstsq", "solve_ls")
def lstsq(a: Variable, b: Variable, *, ridge: T = 0.0, fast: B = True) -> Any:
    """As in TensorFlow, only the fast method heeds `ridge`."""
    return ops.lstsq(a, as_dtype(b, a.dtype), ridge if fast else 0.0)


@kernel("lu")
def lu(a: Variable, *, index_dtype: I = 9) -> Any:
    return borrowed.packed_lu(a, dtype_of(index_dtype))


@kernel("qr")
def qr(a: Variable, *, full_matrices: B = False) -> Any:
    return ops.qr(a, full_matrices)


@kernel("svd")
def svd(a: Variable, *, full_matrices: I = 0, with_vectors: I = 0, algorithm_threshold: I = 16) -> Any:
    u, s, vh = ops.svd(a, bool(full_matrices and with_vectors))
    return (s, u, _transposed(vh)) if with_vectors else s


@kernel("eig")
def eig(a: Variable) -> Any:
    """Real and imaginary parts lie along a new last axis."""
    return [as_dtype(ops.stack([ops.real(part), ops.imag(part)], -1), a.dtype) for part in ops.eig(a)]
