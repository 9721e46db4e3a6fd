"""The types and arrays of a file's tensors, in each of the forms that they are stored in."""

from __future__ import annotations

import itertools
import math

import numpy as np

from unfreeze._util import limits
from unfreeze.core import dtypes, sizes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.types import TensorType
from unfreeze.formats.tflite.container import SCHEMA, item_at
from unfreeze.formats.tflite.flat import Record

_PACKED_BITS = {"int4": 4, "uint4": 4, "int2": 2}


def type_name(number: int) -> str:
    return str(item_at(SCHEMA.choices["TensorType"], number, "types of tensor")).lower()


def dtype_of(tensor: Record) -> DType:
    name = type_name(tensor.type)
    if name in ("resource", "variant"):
        raise NotImplementedError(f"expected {tensor.name!r} to hold numbers or text, but it is a {name}")
    return dtypes.STRING if name == "string" else dtypes.as_dtype(name)


def shape_of(tensor: Record) -> tuple[int, ...]:
    shape = tuple(tensor.shape.tolist())
    if min(shape, default=0) < 0:
        raise ValueError(f"expected {tensor.name!r} to have no negative size, got {shape}")
    return shape


def declared_type(tensor: Record, marks_ranks: bool) -> TensorType:
    """An empty shape is a scalar's, unless the file marks the tensors that have a rank and this is none of them."""
    shape = (tensor.shape_signature if tensor.shape_signature.size else tensor.shape).tolist()
    if marks_ranks and not shape and not tensor.has_rank:
        return TensorType(dtype_of(tensor), None)
    return TensorType(dtype_of(tensor), tuple(sizes.symbol() if size < 0 else size for size in shape))


def filled(tensor: Record, value: object) -> Array:
    shape, dtype = shape_of(tensor), dtype_of(tensor)
    limits.reserve(math.prod(shape) * dtype.itemsize, f"the tensor {tensor.name!r}")
    return np.full(shape, value, dtype)


def decode(tensor: Record, data: Array) -> Array:
    """A sparse tensor comes out dense."""
    shape = shape_of(tensor)
    if tensor.sparsity is None:
        return _elements(tensor, data, math.prod(shape)).reshape(shape)
    dense, places = filled(tensor, 0), stored_places(tensor)
    dense.flat[places] = _elements(tensor, data, places.size)
    return dense


def _elements(tensor: Record, data: Array, count: int) -> Array:
    dtype = dtype_of(tensor)
    if dtype == dtypes.STRING:
        return _strings(tensor, data, count)
    bits = _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize)
    if data.size < (size := (count * bits + 7) // 8):
        raise ValueError(f"expected {size:,} bytes for {tensor.name!r}, got {data.size:,}")
    if bits >= 8:
        return data[:size] != 0 if dtype.kind == "b" else np.require(data[:size].view(dtype), requirements="A")
    highest = data[:size, None] << np.arange(8 - bits, -1, -bits, dtype=np.uint8)  # a byte's first is its lowest
    fields = highest.view(np.uint8 if dtype.name[0] == "u" else np.int8) >> (8 - bits)
    return fields.ravel()[:count].astype(dtype)


def _strings(tensor: Record, data: Array, count: int) -> Array:
    """Their number comes first, then where each starts and where the last ends."""
    if not count:
        return np.zeros(0, dtypes.STRING)
    header = data[: 4 * (count + 2)].view(np.int32).tolist() if data.size >= 4 * (count + 2) else [-1]
    if header[0] != count or header[1:] != sorted(header[1:]) or header[1] < 0 or header[-1] > data.size:
        raise ValueError(f"expected {count:,} strings in {tensor.name!r}, but they are damaged")
    texts = [dtypes.text_or_bytes(data[start:stop].tobytes()) for start, stop in itertools.pairwise(header[1:])]
    return np.array(texts, dtypes.STRING)


def encode(tensor: Record, array: Array) -> Array:
    """The bytes from which `decode` makes `array`."""
    elements = array.ravel() if tensor.sparsity is None else array.ravel()[stored_places(tensor)]
    if array.dtype == dtypes.STRING:
        texts = [item.encode() if isinstance(item, str) else item for item in elements]
        header = [len(texts), *np.cumsum([4 * (len(texts) + 2), *map(len, texts)])]
        return np.frombuffer(np.array(header, np.int32).tobytes() + b"".join(texts), np.uint8)
    if (bits := _PACKED_BITS.get(array.dtype.name)) is None:
        return np.ascontiguousarray(elements).view(np.uint8)
    fields = np.pad(elements.astype(np.int8).view(np.uint8) & 2**bits - 1, (0, -elements.size % (8 // bits)))
    packed: Array = np.bitwise_or.reduce(fields.reshape(-1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8), 1)
    return packed


def stored_places(tensor: Record) -> Array:
    """For each stored element of a sparse tensor, its place in the dense one, read flat.

    Some axes are cut into blocks, which adds axes. These are walked in some order, and each is dense or lists the
    indices that it has.
    """
    shape, order = shape_of(tensor), tensor.sparsity.traversal_order.tolist()
    levels, blocked = tensor.sparsity.dim_metadata, tensor.sparsity.block_map.tolist()
    damage = ValueError(f"expected {tensor.name!r} to be a sparse tensor of shape {shape}, but it is damaged")
    if sorted(order) != list(range(len(shape) + len(blocked))) or len(levels) != len(order):
        raise damage
    extents, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for inner, axis in enumerate(blocked, len(shape)):
        block = levels[order.index(inner)].dense_size
        if not 0 <= axis < len(shape) or block < 1 or extents[axis] % block:
            raise damage
        extents, strides = [*extents, block], [*strides, strides[axis]]
        extents[axis] //= block
        strides[axis] *= block
    places = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        if not level.format:
            limits.reserve(8 * places.size * extents[axis], f"the sparse tensor {tensor.name!r}")
            places = (places[:, None] + np.arange(extents[axis]) * strides[axis]).ravel()
            continue
        if level.array_segments is None or level.array_indices is None:
            raise damage
        bounds, indices = (item.values.astype(np.int64) for item in (level.array_segments, level.array_indices))
        counts = np.diff(bounds)
        if bounds.size != places.size + 1 or (counts < 0).any() or counts.sum() != indices.size:
            raise damage
        if ((indices < 0) | (indices >= extents[axis])).any():
            raise damage
        places = np.repeat(places, counts) + indices * strides[axis]
    return places
