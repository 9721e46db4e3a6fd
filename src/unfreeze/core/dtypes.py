"""Which dtypes exist, and when data may silently change from one to another."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))


def as_dtype(spec: Any) -> DType:
    """Raises ValueError for anything but a bool, integer or float dtype."""
    try:
        dtype: DType | None = None if spec is None else np.dtype(spec)
    except TypeError:
        dtype = None
    if dtype is None or dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise ValueError(f"expected a bool, integer or float dtype, got {spec if dtype is None else dtype.name!r}")
    return dtype.newbyteorder("=") if not dtype.isnative else dtype


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f"


def as_array(data: Any) -> Array:
    """Raises ValueError for ragged or non-numeric data."""
    if isinstance(data, np.ma.MaskedArray):
        raise ValueError("expected a plain array, got a masked one, whose mask would be ignored")
    array = np.asarray(data)
    if array.dtype.kind not in "biuf":
        raise ValueError(f"expected numbers, got {array.dtype.name if array.ndim else type(data).__name__} data")
    return array.astype(as_dtype(array.dtype), copy=False)


def convert(data: Any, dtype: DType) -> Array:
    """`data` as `dtype`. Floats may be rounded; any other change of value raises ValueError."""
    array = as_array(data)
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    changed = np.isinf(converted) & np.isfinite(array) if is_float(dtype) else converted != array
    if changed.any():
        raise ValueError(f"expected {dtype}, which cannot hold the value {array[changed].flat[0]}")
    return converted


def lowest(dtype: DType) -> Any:
    return -np.inf if is_float(dtype) else False if dtype == BOOL else np.iinfo(dtype).min


def highest(dtype: DType) -> Any:
    return np.inf if is_float(dtype) else True if dtype == BOOL else np.iinfo(dtype).max
