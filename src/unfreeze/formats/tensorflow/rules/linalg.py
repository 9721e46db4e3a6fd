"""Products, diagonals, factorisations, solvers and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core.variable import Variable
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.constants import constant_list, constant_scalar
from unfreeze.formats.importing.conversions import as_dtype, choice
from unfreeze.formats.tensorflow.idioms import adjoint, plain_rules, require_ranks
from unfreeze.formats.tensorflow.source import Source, rule


@rule("MatMul", "SparseMatMul")
def _matmul(node: Source, a: Variable, b: Variable) -> Any:
    if node.op_type == "SparseMatMul":
        node.ignore("a_is_sparse", "b_is_sparse")
        a, b = as_dtype(a, "float32"), as_dtype(b, "float32")
    a = ops.transpose(a, (1, 0)) if node.get("transpose_a", False) else a
    return ops.matmul(a, ops.transpose(b, (1, 0)) if node.get("transpose_b", False) else b)


@rule("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def _batch_matmul(node: Source, x: Variable, y: Variable) -> Any:
    x, y = (as_dtype(item, node.dtype("Tout", x.dtype)) for item in (x, y))
    return ops.matmul(adjoint(x, node.get("adj_x", False)), adjoint(y, node.get("adj_y", False)))


@rule("Einsum")
def _einsum(node: Source, *operands: Variable) -> Any:
    return ops.einsum(node.require("equation"), *operands)


plain_rules(Cross=ops.cross, MatrixSquareRoot=ops.sqrtm, LogMatrixDeterminant=ops.slogdet)
plain_rules(Diag=borrowed.diagonal_tensor, DiagPart=borrowed.tensor_diagonal)
_OF_MATRICES: dict[str, Callable[..., Any]] = {
    "Diag": ops.diag_embed,
    "DiagPart": ops.diagonal,
    "SetDiag": ops.set_diagonal,
    "BandPart": ops.band_part,
    "Determinant": ops.det,
}
for _prefix in ("", "Batch"):
    plain_rules(**{f"{_prefix}Matrix{name}": op for name, op in _OF_MATRICES.items()})


def _band(k: Variable) -> tuple[int, int]:
    offsets = constant_list(k)
    if len(offsets) not in (1, 2) or offsets[0] > offsets[-1]:
        raise OpError(f"expected k to be one diagonal, or the lowest and the highest, got {offsets}")
    return offsets[0], offsets[-1]


def _packing(node: Source, x: Variable, low: int, high: int) -> Iterator[tuple[int, Any, Any]]:
    """Each diagonal of a band from the top, and the padding before and after it in its row of the packed band."""
    sides = {f"{above}_{below}": (above, below) for above in ("LEFT", "RIGHT") for below in ("LEFT", "RIGHT")}
    above, below = choice(node, "align", sides, "RIGHT_LEFT" if node.op_type.endswith("V3") else "LEFT_LEFT")

    def longest(low: int, high: int) -> Any:
        return ops.minimum(ops.size(x, -2) + min(high, 0), ops.size(x, -1) - max(low, 0))

    for offset in range(high, low - 1, -1):
        spare = longest(low, high) - longest(offset, offset)
        yield (offset, 0, spare) if (above if offset >= 0 else below) == "LEFT" else (offset, spare, 0)


@rule("MatrixDiagPartV2", "MatrixDiagPartV3")
def _matrix_diag_part(node: Source, x: Variable, k: Variable, padding: Variable) -> Any:
    node.ignore("align")
    low, high = _band(k)
    if low == high:
        return ops.diagonal(x, low)
    rows = _packing(node, x, low, high)
    return ops.stack(
        [ops.pad(ops.diagonal(x, at), tuple(widths), value=padding, axes=[-1]) for at, *widths in rows], -2
    )


@rule("MatrixSetDiagV2", "MatrixSetDiagV3")
def _matrix_set_diag(node: Source, x: Variable, packed: Variable, k: Variable) -> Any:
    node.ignore("align")
    low, high = _band(k)
    if low == high:
        return ops.set_diagonal(x, packed, low)
    for offset, before, after in list(_packing(node, x, low, high)):
        x = ops.set_diagonal(x, ops.pad(packed[..., high - offset, :], (-before, -after), axes=[-1]), offset)
    return x


@rule("MatrixDiagV2", "MatrixDiagV3")
def _matrix_diag(node: Source, packed: Variable, k: Variable, rows: Variable, columns: Variable, fill: Variable) -> Any:
    low, high = _band(k)
    require_ranks(packed)
    least = [ops.size(packed, -1) - min(high, 0), ops.size(packed, -1) + max(low, 0)]
    given = [constant_scalar(rows), constant_scalar(columns)]
    if given == [-1, -1]:
        least = [ops.size(packed, -1) + max(-min(high, 0), max(low, 0))] * 2
    sides = [default if side == -1 else side for side, default in zip(given, least, strict=True)]
    blank = ops.full([ops.shape(packed)[: -1 if low == high else -2], *sides], fill)
    return _matrix_set_diag(node, blank, packed, k)


def _from_lower_triangle(a: Variable) -> Any:
    return ops.tril(a) + adjoint(ops.tril(a, -1))


@rule("Cholesky", "BatchCholesky")
def _cholesky(node: Source, a: Variable) -> Any:
    return ops.cholesky(_from_lower_triangle(a))


@rule("SelfAdjointEigV2", "BatchSelfAdjointEigV2")
def _eigh(node: Source, a: Variable) -> Any:
    values, vectors = ops.eigh(_from_lower_triangle(a))
    return as_dtype(values, a.dtype), vectors if node.get("compute_v", True) else np.zeros(0, a.dtype)


@rule("Eig")
def _eig(node: Source, a: Variable) -> Any:
    values, vectors = (as_dtype(item, node.dtype("Tout")) for item in ops.eig(a))
    return values, vectors if node.get("compute_v", True) else np.zeros(0, values.dtype)


@rule("Svd", "BatchSvd")
def _svd(node: Source, a: Variable) -> Any:
    is_full, with_vectors = node.get("full_matrices", False), node.get("compute_uv", True)
    u, s, vh = ops.svd(a, is_full and with_vectors)
    return as_dtype(s, a.dtype), *((u, adjoint(vh)) if with_vectors else [np.zeros((), a.dtype)] * 2)


@rule("Qr")
def _qr(node: Source, a: Variable) -> Any:
    return ops.qr(a, node.get("full_matrices", False))


@rule("Lu")
def _lu(node: Source, a: Variable) -> Any:
    return borrowed.packed_lu(a, node.dtype("output_idx_type", "int32"))


@rule("MatrixInverse", "BatchMatrixInverse")
def _inverse(node: Source, a: Variable) -> Any:
    return ops.inv(adjoint(a, node.get("adjoint", False)))


@rule("MatrixSolve", "BatchMatrixSolve")
def _solve(node: Source, a: Variable, b: Variable) -> Any:
    return ops.solve(adjoint(a, node.get("adjoint", False)), b)


@rule("MatrixTriangularSolve", "BatchMatrixTriangularSolve")
def _triangular_solve(node: Source, a: Variable, b: Variable) -> Any:
    is_adjoint = node.get("adjoint", False)
    return ops.triangular_solve(adjoint(a, is_adjoint), b, node.get("lower", True) != is_adjoint)


@rule("MatrixSolveLs", "BatchMatrixSolveLs")
def _least_squares(node: Source, a: Variable, b: Variable, ridge: Variable) -> Any:
    """Only the fast method heeds `ridge`."""
    return ops.lstsq(a, b, constant_scalar(ridge) if node.get("fast", True) else 0.0)


@rule("TridiagonalMatMul")
def _tridiagonal_matmul(node: Source, above: Variable, main: Variable, below: Variable, x: Variable) -> Any:
    above, main, below = (ops.moveaxis(item, -1, -2) for item in (above, main, below))
    raised = ops.pad(above[..., :-1, :] * x[..., 1:, :], (0, 1), axes=[-2])
    return raised + main * x + ops.pad(below[..., 1:, :] * x[..., :-1, :], (1, 0), axes=[-2])


@rule("TridiagonalSolve")
def _tridiagonal_solve(node: Source, bands: Variable, b: Variable) -> Any:
    node.ignore("partial_pivoting", "perturb_singular")  # a singular matrix is an error
    beside = ops.diag_embed(bands[..., 0, :-1], 1) + ops.diag_embed(bands[..., 2, 1:], -1)
    return ops.solve(ops.diag_embed(bands[..., 1, :]) + beside, b)


def _fourier(name: str, along_last: Callable[..., Any], along_others: Callable[..., Any]) -> None:
    @rule(name, f"{name}2D", f"{name}3D", f"{name}ND")
    def transform(node: Source, x: Variable, lengths: Variable | None = None, listed: Variable | None = None) -> Any:
        axes = constant_list(listed) or range(-{"2D": 2, "3D": 3}.get(node.op_type[-2:], 1), 0)
        steps = [(along_others, place, axis) for place, axis in enumerate(axes[:-1])]
        steps.insert(len(steps) if name == "IRFFT" else 0, (along_last, len(steps), axes[-1]))
        for step, place, axis in steps:
            x = step(x, None if lengths is None else lengths[place], axis)
        return x


_fourier("FFT", ops.fft, ops.fft)
_fourier("IFFT", ops.ifft, ops.ifft)
_fourier("RFFT", ops.rfft, ops.fft)
_fourier("IRFFT", ops.irfft, ops.ifft)
