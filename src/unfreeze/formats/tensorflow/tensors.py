"""TensorFlow's dtypes, shapes and tensors as ours."""

from __future__ import annotations

import io
import math
from typing import Any, TypeAlias

import numpy as np

from unfreeze._util import limits
from unfreeze._util.wire import read_varint
from unfreeze.core import dtypes, sizes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.types import TensorType
from unfreeze.formats.tensorflow.schemas import DATA_TYPES, REFERENCE_OFFSET

Shape: TypeAlias = tuple[int | None, ...] | None
"""None stands for an unknown size or rank."""

_RENAMED = {"float": "float32", "double": "float64", "half": "float16"}
_FIELDS = {
    "float32": "float_val",
    "float64": "double_val",
    "int64": "int64_val",
    "uint32": "uint32_val",
    "uint64": "uint64_val",
    "bool": "bool_val",
}


def type_name(number: int) -> str:
    """Such as "float32" or "resource". A reference goes by the type that it refers to."""
    if not 0 < number % REFERENCE_OFFSET < len(DATA_TYPES):
        raise ValueError(f"expected one of TensorFlow's dtypes, got the number {number}")
    name = DATA_TYPES[number % REFERENCE_OFFSET].lower()
    return _RENAMED.get(name, name)


def dtype_named(name: str) -> DType:
    """A quantised integer is a plain one, as other tensors hold its range."""
    if name in ("resource", "variant"):
        raise NotImplementedError(f"tensors of dtype {name} are not supported here")
    return dtypes.as_dtype(name.removeprefix("q"))


def number_of(dtype: DType) -> int:
    name = "string" if dtype == dtypes.STRING else dtype.name
    return [type_name(number) for number in range(1, len(DATA_TYPES))].index(name) + 1


def dtype_of(number: int) -> DType:
    return dtype_named(type_name(number))


def shape_of(shape: Any) -> Shape:
    return None if shape.unknown_rank else tuple(None if dim.size < 0 else dim.size for dim in shape.dim)


def type_of(dtype: DType, shape: Shape) -> TensorType:
    return TensorType(
        dtype, None if shape is None else tuple(sizes.symbol() if size is None else size for size in shape)
    )


def fixed_shape_of(shape: Any) -> tuple[int, ...]:
    if shape.unknown_rank or any(dim.size < 0 for dim in shape.dim):
        raise ValueError(f"expected a stored tensor to have a known shape, got {shape_of(shape)}")
    return tuple(dim.size for dim in shape.dim)


def from_bytes(content: Any, dtype: DType, shape: tuple[int, ...]) -> Array:
    """A view of `content`, which holds every element, little-endian."""
    if len(content) != math.prod(shape) * dtype.itemsize:
        raise ValueError(
            f"expected {math.prod(shape) * dtype.itemsize} bytes for {dtype} of shape {shape}, got {len(content)}"
        )
    return np.frombuffer(content, dtype).reshape(shape)


def strings_from_bytes(content: bytes, shape: tuple[int, ...], gap: int = 0) -> Array:
    """`content` holds all the lengths, then `gap` other bytes, then all the characters."""
    stream = io.BytesIO(content)
    lengths = [read_varint(stream) for _ in range(math.prod(shape))]
    position = stream.tell() + gap
    if position + sum(lengths) != len(content):
        raise ValueError(f"expected {position + sum(lengths)} bytes of strings, got {len(content)}")
    strings = []
    for length in lengths:
        strings.append(dtypes.text_or_bytes(content[position : position + length]))
        position += length
    return np.array(strings, object).reshape(shape)


def _listed_values(tensor: Any, dtype: DType) -> Array:
    if dtype == dtypes.STRING:
        return np.array([dtypes.text_or_bytes(item) for item in tensor.string_val], object)
    if dtype.kind == "c":
        parts = tensor.scomplex_val if dtype.itemsize == 8 else tensor.dcomplex_val
        return np.fromiter(parts, f"f{dtype.itemsize // 2}").view(dtype)
    if dtypes.is_narrow_float(dtype):  # these are listed as bit patterns
        bits = np.fromiter(tensor.half_val, np.int32).astype(np.uint16) if dtype.itemsize == 2 else tensor.float8_val
        return np.frombuffer(bits, dtype)
    values = getattr(tensor, _FIELDS.get(dtype.name, "int_val"))
    return np.fromiter(values, dtype if dtype.name in _FIELDS else np.int32, len(values)).astype(dtype, copy=False)


def array_of(tensor: Any) -> Array:
    dtype, shape = dtype_of(tensor.dtype), fixed_shape_of(tensor.tensor_shape)
    if content := tensor.tensor_content:
        return strings_from_bytes(content, shape) if dtype == dtypes.STRING else from_bytes(content, dtype, shape)
    values, count = _listed_values(tensor, dtype), math.prod(shape)
    if values.size >= count:
        return values[:count].reshape(shape)
    # The last listed value stands for all that follow it, and no value at all means zeros.
    array = filled(shape, np.array(values[-1] if values.size else "" if dtype == dtypes.STRING else 0, dtype))
    array.reshape(-1)[: values.size] = values
    return array


def filled(shape: tuple[int, ...], value: Array) -> Array:
    limits.reserve(math.prod(shape) * value.itemsize, f"repeating one value to the shape {shape}")
    # Zeros take no memory until they are written to.
    return (
        np.full(shape, value) if value.dtype == dtypes.STRING or any(value.tobytes()) else np.zeros(shape, value.dtype)
    )
