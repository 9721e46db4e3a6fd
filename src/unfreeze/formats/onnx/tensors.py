"""ONNX's tensors and types, as arrays and ours."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from unfreeze._util import limits
from unfreeze.core import dtypes, mapped, sizes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.types import TensorType
from unfreeze.formats import files

_ANY_SIZE = re.compile(
    r"[\W_]*(\b0|(?<=-)\d+|none|null|nan|any|unk|unknown|undefined|dyn|dynamic|variable)?[\W_]*", re.I
)
"""What exporters write for a size that is not known. Two axes with such a name need not be equal."""


def dtype_of(code: int) -> DType:
    try:
        return dtypes.as_dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ValueError(f"expected an ONNX element type, got the number {code}") from None


def bits_of(dtype: DType) -> int:
    """The width of an element in a file, where several of the narrowest share a byte."""
    narrow = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4": 4, "float6": 6}
    return narrow.get(dtype.name.partition("_")[0], 8 * dtype.itemsize)


def type_of(type: onnx.TypeProto) -> TensorType:
    form = type.WhichOneof("value")
    if form in ("sequence_type", "optional_type"):
        item = type_of(getattr(type, form).elem_type)
        if form == "sequence_type":  # a named size may differ from item to item
            item = replace(item, sizes=item.sizes and tuple(_anonymous(size) for size in item.sizes))
        return replace(item, containers=("list" if form == "sequence_type" else "optional", *item.containers))
    if form not in ("tensor_type", "sparse_tensor_type"):
        raise ValueError(f"expected a tensor, a sequence or an optional, got {form or 'no type'}")
    tensor = getattr(type, form)
    return TensorType(
        dtype_of(tensor.elem_type), tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    )


def _anonymous(size: sizes.Size) -> sizes.Size:
    return size if isinstance(size, int) else sizes.symbol()


def _size(dim: onnx.TensorShapeProto.Dimension) -> sizes.Size:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return sizes.symbol(None if _ANY_SIZE.fullmatch(str(dim.dim_param)) else dim.dim_param)


def type_proto(type: TensorType) -> onnx.TypeProto:
    proto = onnx.helper.make_tensor_type_proto(
        onnx.helper.np_dtype_to_tensor_dtype(type.dtype),
        None if type.sizes is None else [sizes.public_size(size) for size in type.sizes],
    )
    for container in reversed(type.containers):
        wrap = onnx.helper.make_sequence_type_proto if container == "list" else onnx.helper.make_optional_type_proto
        proto = wrap(proto)
    return proto


def initializers(graph: onnx.GraphProto) -> Iterator[tuple[str, onnx.TensorProto | onnx.SparseTensorProto]]:
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    yield from ((tensor.values.name, tensor) for tensor in graph.sparse_initializer)


class DataFiles:
    """Reads the tensors of the model at `path`. Those in large external files are mapped into memory, not copied."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._maps: dict[Path, Array] = {}
        self._places: dict[str, Path] = {}

    def attribute(self, attribute: onnx.AttributeProto) -> Any:
        if attribute.ref_attr_name:
            raise ValueError(f"expected a value for the attribute {attribute.name!r}, got a reference")
        value = onnx.helper.get_attribute_value(attribute)
        return list(map(self._plain, value)) if isinstance(value, list) else self._plain(value)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, bytes):
            return dtypes.text_or_bytes(value)
        return self.array(value) if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto) else value

    def array(self, tensor: onnx.TensorProto | onnx.SparseTensorProto, raw: Array | None = None) -> Array:
        """`raw` stands for the tensor's `raw_data`."""
        shape = tuple(tensor.dims)
        if any(extent < 0 for extent in shape):
            raise ValueError(f"expected sizes that are not negative, got {list(shape)}")
        if isinstance(tensor, onnx.SparseTensorProto):
            return _dense(self.array(tensor.values), self.array(tensor.indices), shape)
        dtype = dtype_of(tensor.data_type)
        if dtype == dtypes.STRING:
            if len(tensor.string_data) != math.prod(shape):
                raise ValueError(
                    f"expected {math.prod(shape)} strings for shape {shape}, got {len(tensor.string_data)}"
                )
            return np.array([dtypes.text_or_bytes(item) for item in tensor.string_data], object).reshape(shape)
        nbytes = -(-math.prod(shape) * bits_of(dtype) // 8)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raw = self._external(tensor, nbytes)
        if raw is not None:
            if raw.size != nbytes:
                raise ValueError(f"expected {nbytes} bytes for {dtype} of shape {shape}, got {raw.size}")
            if bits_of(dtype) >= 8:
                stored = dtype if np.little_endian else dtype.newbyteorder("<")
                return np.require(raw.view(stored), dtype, ("C", "A")).reshape(shape)
            tensor = onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=raw.tobytes())
        try:
            return np.require(onnx.numpy_helper.to_array(tensor), dtype, ("C", "A"))
        except ValueError:
            raise ValueError(f"expected data for {dtype} of shape {shape}, got another amount") from None

    def _external(self, tensor: onnx.TensorProto, nbytes: int) -> Array:
        where = {entry.key: entry.value for entry in tensor.external_data}
        try:
            location, offset, length = (
                where.get("location", ""),
                int(where.get("offset", 0)),
                int(where.get("length", nbytes)),
            )
        except ValueError:
            raise ValueError(
                f"expected whole numbers for the offset and length of external data, got {where}"
            ) from None
        if self._path is None:
            raise ValueError(f"expected its data in the model, which has no folder, got a reference to {location!r}")
        if location not in self._places:
            self._places[location] = files.companion(self._path, location, "external data")
        if (path := self._places[location]) not in self._maps:
            with files.open_file(path) as file:
                self._maps[path] = mapped.contents(file, writable=False)
        content = self._maps[path]
        if length != nbytes or not 0 <= offset <= len(content) - nbytes:
            raise ValueError(f"expected {nbytes} bytes at offset {offset} of {location!r}")
        limits.reserve(nbytes, "reading the same external data for many tensors")
        return content[offset : offset + nbytes]


def _dense(values: Array, indices: Array, shape: tuple[int, ...]) -> Array:
    bounds = shape if indices.ndim == 2 else (math.prod(shape),)
    if values.ndim != 1 or indices.dtype.kind != "i" or indices.shape not in (values.shape, (values.size, len(shape))):
        raise ValueError(f"expected one index for each of the values {values.shape}, got {indices.shape}")
    if ((indices < 0) | (indices >= bounds)).any():
        raise ValueError(f"expected indices within the shape {shape}")
    limits.reserve(math.prod(shape) * values.itemsize, f"a sparse tensor of shape {shape}")
    dense = np.full(shape, "", object) if values.dtype == dtypes.STRING else np.zeros(shape, values.dtype)
    dense.reshape(bounds)[tuple(indices.reshape(values.size, len(bounds)).T)] = values
    return dense
