"""ND4J lets the dtypes of an op's inputs differ, where our ops want them equal."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.conversions import as_dtype


def as_float(x: Variable) -> Any:
    return x if dtypes.is_float(x.dtype) else ops.cast(x, dtypes.FLOAT32)


def floats(first: Variable, *others: Variable | None) -> list[Any]:
    """All in the dtype of the first, or in float32 if that is no float."""
    first = as_float(first)
    return [first, *(None if x is None else as_dtype(x, first.dtype) for x in others)]


def alike(x: Variable, y: Variable) -> tuple[Any, Any]:
    """A float wins over an integer and a number over a bool; otherwise the first wins."""
    dtype = max(x.dtype, y.dtype, key=lambda item: (dtypes.is_float(item), item != dtypes.BOOL))
    return as_dtype(x, dtype), as_dtype(y, dtype)
