"""Products of vectors and matrices."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze.core import assumptions
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Number, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops.indexing.indexing import stack
from unfreeze.ops.shapes.shapes import expand_dims, flatten, moveaxis, squeeze

__all__ = ["cross", "matmul"]


def _matmul_type(x: TensorType, y: TensorType) -> TensorType:
    assumptions.require_at_least(min(x.ndim, y.ndim), 1, "the rank of each operand")
    assumptions.require_equal(x.shape[-1], y.shape[-min(2, y.ndim)], "the columns of x and the rows of y")
    batch = assumptions.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    return x.with_shape((*batch, *x.shape[-2:-1], *(y.shape[-1:] if y.ndim > 1 else ())))


def _matmul_gradient(g: Tensor, out: Tensor, x: Tensor, y: Tensor) -> Any:
    columns, g = (expand_dims(y, -1), expand_dims(g, -1)) if rank(y) == 1 else (y, g)
    rows, g = (expand_dims(x, 0), expand_dims(g, -2)) if rank(x) == 1 else (x, g)
    by_x = g @ moveaxis(columns, -1, -2)
    if rank(columns) == 2 and rank(rows) > 2:  # one product, not one for each batch and then their sum
        rows, g = flatten(rows, -1), flatten(g, -1)
    by_y = moveaxis(rows, -1, -2) @ g
    return by_x, squeeze(by_y, -1) if rank(y) == 1 else by_y


@primitive(_matmul_type, _matmul_gradient, broadcasts=True, traits=Trait.CONTRACTS | Trait.HOLDS_WEIGHTS)
def matmul(x: Number, y: Number) -> Tensor:
    """The matrix product `x @ y`. Leading axes broadcast, and a vector counts as one row or column."""
    if x.ndim > 2 and y.ndim == 2 and x.size:  # NumPy would call BLAS once for each batch
        return (x.reshape(-1, x.shape[-1]) @ y).reshape(*x.shape[:-1], y.shape[1])
    return np.matmul(x, y)


@composite(lambda g, out, x, y: (cross(y, g), cross(g, x)), broadcasts=True)
def cross(x: Number, y: Number) -> Tensor:
    """The cross product of 3-vectors along the last axis. The other axes broadcast."""
    for name, vectors in (("x", x), ("y", y)):
        assumptions.require_at_least(rank(vectors), 1, f"the rank of {name}")
        assumptions.require_equal(sizes_of(vectors)[-1], 3, f"the last size of {name} and 3")
    a, b = ([vectors[..., position] for position in range(3)] for vectors in (x, y))
    return stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis=-1)
