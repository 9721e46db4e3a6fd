"""ONNX's tensors and types, as arrays and ours."""

from __future__ import annotations

import math
from pathlib import Path, PurePosixPath

import numpy as np
import onnx

from unfreeze.core import dtypes, sizes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.types import TensorType


def dtype_of(code: int) -> DType:
    try:
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ValueError(f"expected an ONNX element type, got the number {code}") from None
    if dtype.type.__module__ != "numpy":
        raise ValueError(f"expected bool, an integer, float16, float32 or float64, got {dtype.name}")
    return dtypes.as_dtype(dtype)


def type_of(info: onnx.ValueInfoProto) -> TensorType:
    if not info.type.HasField("tensor_type"):
        raise ValueError(f"expected a tensor, got a {info.type.WhichOneof('value')}")
    tensor = info.type.tensor_type

    def size(dim: onnx.TensorShapeProto.Dimension) -> sizes.Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return sizes.symbol(None if dim.dim_param in ("", "?", "None", "-1") else dim.dim_param)

    return TensorType(
        dtype_of(tensor.elem_type), tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None
    )


def array_of(tensor: onnx.TensorProto, directory: Path) -> Array:
    dtype = dtype_of(tensor.data_type)
    if any(extent < 0 for extent in tensor.dims):
        raise ValueError(f"expected sizes that are not negative, got {list(tensor.dims)}")
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return np.require(onnx.numpy_helper.to_array(tensor), dtype, ("C", "A"))
    # Read here because onnx refuses symbolic links, and a model hub's cache consists of them.
    where = {entry.key: entry.value for entry in tensor.external_data}
    location, count = where.get("location", ""), math.prod(tensor.dims)
    parts = PurePosixPath(location.replace("\\", "/"))
    if not location or parts.is_absolute() or Path(location).drive or ".." in parts.parts:
        raise ValueError(f"expected external data inside the model's folder, got {location!r}")
    path, offset, nbytes = directory / parts, int(where.get("offset", 0)), count * dtype.itemsize
    if not path.is_file():
        raise ValueError(f"expected its data in {str(path)!r}, which is not there")
    if int(where.get("length", nbytes)) != nbytes or not 0 <= offset <= path.stat().st_size - nbytes:
        raise ValueError(f"expected {nbytes} bytes at offset {offset} of {str(path)!r}")
    return (
        np.fromfile(path, dtype.newbyteorder("<"), count, offset=offset)
        .astype(dtype, copy=False)
        .reshape(tuple(tensor.dims))
    )
