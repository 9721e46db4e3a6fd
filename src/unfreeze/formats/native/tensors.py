"""The safetensors layout, written without a copy of the arrays and read as views of a buffer."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from unfreeze._util import limits
from unfreeze.core.dtypes import Array, DType
from unfreeze.formats.native import layout

ALIGNMENT = 64
RESERVED_KEY = "__metadata__"
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


def _described(dtype: DType, shape: Sequence[int]) -> dict[str, object]:
    """Dtypes that not every safetensors reader has are bytes, along one more axis."""
    if dtype.name in _CODES:
        return {"dtype": _CODES[dtype.name], "shape": list(shape)}
    return {"dtype": "U8", "shape": [*shape, dtype.itemsize]}


def chunks(arrays: Mapping[str, Array]) -> Iterator[bytes | memoryview]:
    # The layout allows no gaps, so it is the order that aligns each tensor.
    order = sorted(arrays, key=lambda key: (arrays[key].nbytes % ALIGNMENT > 0, -arrays[key].itemsize))
    entries, start = {}, 0
    for key in order:
        array = arrays[key]
        entries[key] = _described(array.dtype, array.shape) | {"data_offsets": [start, start + array.nbytes]}
        start += array.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-(8 + len(header)) % ALIGNMENT)
    yield len(header).to_bytes(8, "little") + header
    for key in order:
        array = np.ascontiguousarray(arrays[key], _little_endian(arrays[key].dtype))
        yield array.reshape(-1).view(np.uint8).data


def _little_endian(dtype: DType) -> DType:
    return dtype if np.little_endian else dtype.newbyteorder("<")


class Tensors:
    def __init__(self, content: Array) -> None:
        length = int.from_bytes(content[:8].tobytes(), "little")
        try:
            self._entries = dict(json.loads(content[8 : 8 + length].tobytes()))
        except (TypeError, ValueError):
            raise ValueError("expected its tensors to begin with a safetensors header") from None
        self._data = content[8 + length :]

    def view(self, key: str, dtype: DType, shape: Sequence[int]) -> Array:
        layout.require(entry := self._entries[key], layout.TENSOR, f"the tensor {key!r}")
        start, end = (*entry["data_offsets"], -1, -1)[:2]
        limits.reserve(min(end - start, len(self._data)), "reading the same data for many tensors")
        fits = 0 <= start <= end <= len(self._data) and end - start == math.prod(shape) * dtype.itemsize
        if not fits or any(entry[field] != value for field, value in _described(dtype, shape).items()):
            raise ValueError(f"expected the tensor {key!r} to be {dtype} {tuple(shape)}, got {entry}")
        array = self._data[start:end].view(_little_endian(dtype)).reshape(shape)
        return np.require(array, dtype, "A")
