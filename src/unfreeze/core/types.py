"""What is known about a tensor without its data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze._util.text import printable
from unfreeze.core import assumptions, dtypes
from unfreeze.core.boxes import Box, Containers
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.sizes import Size

MAX_CONTENTS = 64
_MOST_ENTRIES, _HIGHEST_RANK = 2**16, 64


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    sizes: tuple[Size, ...] | None
    """None while even the rank is unknown."""
    contents: tuple[Size, ...] | None = None
    """The elements of a small integer or bool tensor, flat, where they follow from shapes and constants alone."""
    containers: Containers = ()
    """Not empty for a list or optional. The dtype and sizes are then those that all its tensors share."""
    vacant: bool = False
    """Whether this is a container known to hold nothing yet, so that the first tensor decides the sizes."""

    @staticmethod
    def of(array: Array | Box) -> TensorType:
        if isinstance(array, Box):
            return TensorType(array.dtype, None, containers=array.containers)
        tracked = array.dtype.kind in "biu" and array.size <= MAX_CONTENTS
        return TensorType(array.dtype, array.shape, tuple(map(int, array.flat)) if tracked else None)

    @property
    def shape(self) -> tuple[Size, ...]:
        if self.sizes is None:
            raise assumptions.UndecidedError
        return self.sizes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        for size in self.sizes or ():
            if not isinstance(size, int):
                return None
        return cast("tuple[int, ...] | None", self.sizes)

    @property
    def is_plain(self) -> bool:
        """Whether this is one block of numbers, which generated code can handle."""
        return not self.containers and self.dtype != dtypes.STRING

    @property
    def can_have_contents(self) -> bool:
        return (
            self.is_plain
            and self.dtype.kind in "biu"
            and self.static_shape is not None
            and math.prod(self.static_shape) <= MAX_CONTENTS
        )

    def with_shape(self, shape: Sequence[Size]) -> TensorType:
        return TensorType(self.dtype, within_rank(shape))

    def without_shape(self) -> TensorType:
        """Only the dtype and the containers."""
        return TensorType(self.dtype, None, containers=self.containers)

    def contents_array(self) -> Array:
        """The contents in their own dtype if they are all numbers, and as objects if some are symbolic."""
        assert self.contents is not None
        assert self.static_shape is not None
        concrete = all(isinstance(item, int) for item in self.contents)
        return np.array(self.contents, self.dtype if concrete else object).reshape(self.static_shape)

    def entries(self) -> tuple[Size | None, ...]:
        """The elements of a vector such as a shape, with None for those that only data can tell."""
        if self.ndim > 1:
            raise OpError(f"expected a vector of integers, got shape {assumptions.shown_shape(self.shape)}")
        if self.contents is not None:
            return self.contents
        if (count := assumptions.fixed(self.shape[0]) if self.shape else 1) > _MOST_ENTRIES:
            raise OpError(f"expected a short vector such as a shape, got {count} elements")
        return (None,) * count

    def __str__(self) -> str:
        shape = "of unknown rank" if self.sizes is None else printable(assumptions.shown_shape(self.sizes))
        wrapping = "".join(f"{container} of " for container in self.containers)
        return f"{wrapping}{'string' if self.dtype == dtypes.STRING else self.dtype} {shape}"


def within_rank(shape: Sequence[Size]) -> tuple[Size, ...]:
    if len(shape) > _HIGHEST_RANK:
        raise OpError(f"expected at most {_HIGHEST_RANK} axes, which is NumPy's limit, got {len(shape)}")
    return tuple(shape)


def join(a: TensorType, b: TensorType, what: str) -> TensorType:
    """The most exact type that describes both."""
    if (a.dtype, a.containers) != (b.dtype, b.containers):
        raise OpError(f"expected {what} to have one dtype, got {a} and {b}")
    if a == b or a.vacant or b.vacant:
        return b if a.vacant else a
    if a.sizes is None or b.sizes is None or a.ndim != b.ndim:
        return a.without_shape()
    shape = tuple(
        x if assumptions.are_equal(x, y) else assumptions.unknown() for x, y in zip(a.shape, b.shape, strict=True)
    )
    return TensorType(a.dtype, shape, containers=a.containers)


def normalize_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise OpError(f"expected an axis of a tensor of rank {ndim}, got axis {axis}")
    return axis % ndim


def normalize_axes(axes: Any, ndim: int) -> tuple[int, ...]:
    """An int, several ints or None (all axes) as non-negative axes, in the order given."""
    if axes is None:
        return tuple(range(ndim))
    if isinstance(axes, int):
        return (normalize_axis(axes, ndim),)
    result = tuple([normalize_axis(axis, ndim) for axis in axes])
    if len(set(result)) < len(result):
        raise OpError(f"expected each axis once, got {axes}")
    return result
