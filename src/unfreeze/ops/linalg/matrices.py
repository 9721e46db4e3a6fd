"""What the ops on stacks of matrices share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions
from unfreeze.core.schema import Tensor
from unfreeze.core.sizes import Size
from unfreeze.core.types import TensorType
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.shapes.creation import iota, size
from unfreeze.ops.shapes.shapes import moveaxis


def matrix_sizes(a: TensorType) -> tuple[tuple[Size, ...], Size, Size]:
    """The batch shape, the rows and the columns."""
    assumptions.require_at_least(a.ndim, 2, "the rank of a matrix")
    return a.shape[:-2], a.shape[-2], a.shape[-1]


def square_type(a: TensorType) -> TensorType:
    batch, rows, columns = matrix_sizes(a)
    order = assumptions.require_equal(rows, columns, "the rows and columns of a square matrix")
    return a.with_shape((*batch, order, order))


def transposed(a: Tensor) -> Tensor:
    return moveaxis(a, -1, -2)


def symmetric_part(a: Tensor) -> Tensor:
    return a / 2 + transposed(a) / 2


def on_diagonal(a: Tensor) -> Tensor:
    """A bool matrix that broadcasts against `a`."""
    return equal(iota(size(a, -2))[:, None], iota(size(a, -1)))


def plus_diagonal(a: Tensor, values: Tensor) -> Tensor:
    return a + where(on_diagonal(a), values[..., None], 0)


def in_double(array: Tensor) -> Tensor:
    """Kernels factorise in double precision, as NumPy does."""
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


@contextmanager
def expecting(what: str) -> Iterator[None]:
    try:
        yield
    except np.linalg.LinAlgError as error:
        raise OpError(f"expected {what}, got one that is not ({error})") from None
