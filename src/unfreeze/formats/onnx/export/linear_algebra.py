"""Products, and the solvers that a loop over columns can express. Those compute in float64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, rank, type_of
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.export.target import RULES, Target, rule


@rule("matmul")
def _matmul(target: Target, x: Variable, y: Variable) -> Any:
    return target.emit("MatMul", x, y)


@rule("einstein_sum")
def _einstein_sum(target: Target, operands: Sequence[Variable], equation: str) -> Any:
    """Runtimes differ on broadcasting and on capitals, and do not choose the order of several products."""
    left, arrow, _ = (equation := equation.replace(" ", "")).partition("->")
    if not arrow or len(operands) != 2 or "." in equation or not equation.islower():
        return None
    extents: dict[str, Any] = {}
    for labels, operand in zip(left.split(","), operands, strict=True):
        if len(set(labels)) < len(labels) or not labels:
            return None
        for label, size in zip(labels, type_of(operand).sizes or (), strict=False):
            if extents.setdefault(label, size) != size or size == 0:
                return None
    return target.emit("Einsum", *operands, equation=equation)


def _wide(x: Variable) -> Any:
    return as_dtype(x, dtypes.FLOAT64)


def _eliminate(target: Target, a: Any, b: Any = None) -> tuple[Any, Any, Any]:
    """Gauss-Jordan elimination with row exchanges. Gives the solution, and the determinant's sign and logarithm."""
    count, ones = ops.size(a, -1), ops.broadcast_to(np.float64(1), ops.shape(a)[:-2])
    if a.shape[-1] == 0:
        return b, ones, ones * 0
    rows = ops.expand_dims(ops.iota(count), 1)

    def step(column: Any, matrix: Any, sign: Any, logarithm: Any) -> Any:
        entries = ops.expand_dims(ops.take(matrix, column, -1), -1)
        best = ops.argmax(ops.where(rows >= column, ops.abs(entries), -1), -2, keepdims=True)
        chosen, here = ops.take_along_axis(matrix, best, -2), ops.expand_dims(ops.take(matrix, column, -2), -2)
        pivot = ops.expand_dims(ops.take(chosen, column, -1), -1)
        matrix = ops.where(ops.equal(rows, best), here, matrix)
        chosen = chosen / ops.where(ops.equal(pivot, 0), 1, pivot)
        cleared = matrix - ops.expand_dims(ops.take(matrix, column, -1), -1) * chosen
        turn = ops.squeeze(ops.where(ops.equal(best, column), ops.sign(pivot), -ops.sign(pivot)), (-2, -1))
        size = ops.log(ops.abs(ops.squeeze(pivot, (-2, -1))))
        return ops.where(ops.equal(rows, column), chosen, cleared), sign * turn, logarithm + size

    matrix, sign, logarithm = target.repeat(
        count, step, a if b is None else ops.concatenate([a, b], -1), ones, ones * 0
    )
    return matrix[..., count:], sign, logarithm


def _solved(target: Target, a: Any, b: Any) -> Any:
    dtype, is_vector = a.dtype, rank(b) == 1
    a, b = _wide(a), _wide(ops.expand_dims(b, 1) if is_vector else b)
    batch = ops.shape(ops.sum(a, (-2, -1)) + ops.sum(b, (-2, -1)))
    solution, sign, _ = _eliminate(target, *(ops.broadcast_to(item, (batch, ops.shape(item)[-2:])) for item in (a, b)))
    solution = as_dtype(target.guarded(solution, ops.not_equal(sign, 0)), dtype)
    return solution[..., 0] if is_vector else solution


def _identity_like(a: Variable) -> Any:
    places = ops.iota(ops.size(a, -1))
    return ops.cast(ops.equal(ops.expand_dims(places, 1), places), a.dtype)


RULES.update(solve=_solved)


@rule("inv")
def _inv(target: Target, a: Variable) -> Any:
    return _solved(target, a, _identity_like(a))


@rule("triangular_solve")
def _triangular_solve(target: Target, a: Variable, b: Variable, lower: bool, unit_diagonal: bool) -> Any:
    a = ops.tril(a) if lower else ops.triu(a)
    return _solved(target, ops.where(_identity_like(a) > 0, 1, a) if unit_diagonal else a, b)


@rule("slogdet")
def _slogdet(target: Target, a: Variable) -> Any:
    return [as_dtype(item, a.dtype) for item in _eliminate(target, _wide(a))[1:]]


@rule("det")
def _det(target: Target, a: Variable) -> Any:
    if a.dtype == dtypes.FLOAT32 and 0 not in (a.shape or ()):
        return target.emit("Det", a)
    _, sign, logarithm = _eliminate(target, _wide(a))
    return as_dtype(sign * ops.exp(logarithm), a.dtype)


@rule("cofactors")
def _cofactors(target: Target, a: Variable) -> Any:
    """Each is the determinant with one row replaced by a unit vector, which holds for singular matrices too."""
    unit = _identity_like(a)
    is_replaced = ops.expand_dims(unit, (1, 3)) > 0
    return ops.det(ops.where(is_replaced, ops.expand_dims(unit, 1), ops.expand_dims(a, (-4, -3))))


@rule("cholesky")
def _cholesky(target: Target, a: Variable) -> Any:
    if 0 in (a.shape or ()):
        return a
    places, symmetric = ops.iota(ops.size(a, -1)), (_wide(a) + ops.swapaxes(_wide(a), -1, -2)) * 0.5

    def step(column: Any, rest: Any, factor: Any) -> Any:
        entries = ops.take(rest, column, -1)
        pivot = ops.expand_dims(ops.take(entries, column, -1), -1)
        entries = ops.where(places >= column, entries / ops.sqrt(target.guarded(pivot, ~(pivot <= 0))), 0)
        upright = ops.expand_dims(entries, -1)
        return rest - upright * ops.expand_dims(entries, -2), ops.where(ops.equal(places, column), upright, factor)

    return as_dtype(target.repeat(ops.size(a, -1), step, symmetric, ops.zeros_like(symmetric))[1], a.dtype)
