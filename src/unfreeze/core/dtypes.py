"""Which dtypes exist, and when data may silently change from one to another."""

from __future__ import annotations

import functools
import importlib
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int32", "int64", "float32", "float64"))
STRING = np.dtype(object)
"""Strings are object arrays of `str`, or of `bytes` where they are not text."""
_COMMON = {BOOL, INT32, INT64, FLOAT32, FLOAT64}
_NUMBERS = (int, float, complex, np.number, np.bool_)


@functools.cache
def kind(dtype: DType) -> str:
    """NumPy's letter for bools, integers, floats and complex numbers, extended to ml_dtypes; "T" for strings."""
    if dtype.type.__module__.startswith("ml_dtypes"):
        return "f" if "float" in dtype.name else dtype.name[0]
    return "T" if dtype.kind in "OUST" else dtype.kind


def as_dtype(spec: Any) -> DType:
    """Raises ValueError for anything but a bool, integer, float, complex or string dtype."""
    if isinstance(spec, str) and spec.startswith(
        ("bfloat", "float8", "float6_", "float4", "int4", "uint4", "int2", "uint2")
    ):
        import ml_dtypes  # noqa: F401  # slow to import; it registers these names with NumPy
    try:
        dtype: DType | None = (
            None if spec is None else np.dtype(object if isinstance(spec, str) and spec == "string" else spec)
        )
    except TypeError:
        dtype = None
    if dtype is not None and kind(dtype) == "T":
        return STRING
    if dtype is None or kind(dtype) not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        raise ValueError(f"expected a bool, number or string dtype, got {spec if dtype is None else dtype.name!r}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def is_float(dtype: DType) -> bool:
    return kind(dtype) == "f"


@functools.cache
def is_narrow_float(dtype: DType) -> bool:
    """Kernels compute these in float32, and round their results."""
    return kind(dtype) == "f" and dtype.itemsize < 4


def carries_gradient(dtype: DType) -> bool:
    return kind(dtype) in "fc"


def accumulating(dtype: DType) -> DType:
    """The dtype in which kernels add up and multiply many numbers."""
    return np.dtype({"f": np.float64, "c": np.complex128}.get(dtype.kind, dtype))


def text_or_bytes(content: bytes | memoryview) -> str | bytes:
    try:
        return str(content, "utf-8")
    except UnicodeDecodeError:
        return bytes(content)


def _inferred(numbers: Array) -> Array:
    """Python's numbers, as in a table's column of objects, in the dtype that they would have in a list."""
    array = np.array(numbers.tolist())
    if array.dtype == object:
        raise ValueError(f"expected numbers of at most 64 bits, got {max(numbers.flat, key=abs)}")
    return array


def as_array(data: Any) -> Array:
    """Raises ValueError for ragged data, and for objects that are neither numbers nor strings."""
    if type(data) is np.ndarray and data.dtype in _COMMON:
        return data
    if "numpy.ma" in sys.modules and isinstance(data, np.ma.MaskedArray):  # it is slow to import
        raise ValueError("expected a plain array, got a masked one, whose mask would be ignored")
    try:
        foreign = hasattr(data, "__dlpack__") and not hasattr(data, "__array__")
        array: Array = np.from_dlpack(data) if foreign else np.asarray(data)
    except (TypeError, RuntimeError, BufferError) as error:  # such as a tensor on another device
        raise ValueError(f"cannot make an array of this {type(data).__name__}: {error}") from None
    if array.dtype == object and array.size and all(isinstance(item, _NUMBERS) for item in array.flat):
        array = _inferred(array)
    if array.dtype == object:
        for item in array.flat:
            if not isinstance(item, str | bytes):
                raise ValueError(f"expected numbers or strings, got {type(item).__name__} data")
    return array.astype(as_dtype(array.dtype), copy=False)


def convert(data: Any, dtype: DType) -> Array:
    """`data` as `dtype`. Floats may be rounded; any other change of value raises ValueError."""
    if dtype == FLOAT32 and type(data) in (int, float) and abs(data) < 2**53:  # most literals
        return np.array(data, dtype)
    array = as_array(data)
    if array.dtype == dtype:
        return array
    if array.size and STRING in (array.dtype, dtype):
        raise ValueError("expected strings, got numbers" if dtype == STRING else "expected numbers, got strings")
    if kind(array.dtype) == "c" and kind(dtype) != "c":
        raise ValueError(f"expected {dtype}, got complex numbers")
    if kind(dtype) in "iu" and array.dtype == FLOAT64 and np.any(np.abs(array) >= 2**53):
        array = _unrounded(data, array, dtype)
    if not np.can_cast(array.dtype, dtype, "unsafe"):  # between some of the narrowest dtypes
        array = array.astype(FLOAT64)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        changed = ~np.isfinite(converted) & np.isfinite(array) if carries_gradient(dtype) else converted != array
    if changed.any():
        raise ValueError(f"expected {dtype}, which cannot hold the value {array[changed].flat[0]}")
    return converted


def _unrounded(data: Any, array: Array, dtype: DType) -> Array:
    """NumPy makes floats of `[2**63 + 1, 1]`, which loses digits."""
    low, high = integer_limits(dtype)
    numbers = np.array(data if isinstance(data, list | tuple) or getattr(data, "dtype", 0) == STRING else array, object)
    for item in numbers.flat:
        if not (np.isfinite(float(item)) and item == int(item) and low <= int(item) <= high):
            raise ValueError(f"expected {dtype}, which cannot hold the value {item}")
    return np.array(list(map(int, numbers.flat)), dtype).reshape(array.shape)


def convert_feed(data: Any, dtype: DType) -> Array:
    """Like `convert`, but not even a float dtype may round an integer, which in data is often an id or a count."""
    if type(data) is np.ndarray and data.dtype == dtype != STRING:
        return data
    array = as_array(data)
    converted = convert(array if carries_gradient(dtype) else data, dtype)
    if kind(array.dtype) in "iu" and carries_gradient(dtype):
        rounded = converted.real.astype(FLOAT64)
        with np.errstate(all="ignore"):
            changed = (rounded.astype(array.dtype) != array) | (rounded >= float(integer_limits(array.dtype)[1] + 1))
        if changed.any():
            raise ValueError(f"expected {dtype}, which cannot hold the value {array[changed].flat[0]}; cast it first")
    return converted


def integer_limits(dtype: DType) -> tuple[int, int]:
    bits = int(dtype.name.rpartition("int")[2])
    return (0, 2**bits - 1) if kind(dtype) == "u" else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


@functools.cache
def _largest_float(dtype: DType) -> float:
    """Some of the narrowest floats have no infinity."""
    if np.isinf(np.array(np.inf).astype(dtype)):
        return np.inf
    return float(importlib.import_module("ml_dtypes").finfo(dtype).max)


def lowest(dtype: DType) -> Any:
    return -_largest_float(dtype) if is_float(dtype) else False if dtype == BOOL else integer_limits(dtype)[0]


def highest(dtype: DType) -> Any:
    return _largest_float(dtype) if is_float(dtype) else True if dtype == BOOL else integer_limits(dtype)[1]
