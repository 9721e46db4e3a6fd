"""ND4J's arrays as bytes: inside a `.fb` file, and alone as `Nd4j.write` stores them. Bad data raises ValueError."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Sequence

import numpy as np

from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array, DType
from unfreeze.formats.samediff.records import Buffer, FlatArray
from unfreeze.formats.samediff.table import DTYPE_NAMES, dtype_of

DTYPE_NUMBERS = {"object" if name == "string" else name: number for number, name in DTYPE_NAMES.items()}
"""By the name of the NumPy dtype."""
_EMPTY, _UNSIGNED = 8, 1 << 23
_FLAGS = {"bfloat16": 1 << 11, "float16": 1 << 12, "float32": 1 << 13, "float64": 1 << 14}
_FLAGS |= {f"int{8 << step}": 1 << (15 + step) for step in range(4)}
_FLAGS |= {f"uint{8 << step}": 1 << (15 + step) | _UNSIGNED for step in range(4)}
_FLAGS |= {"bool": 1 << 19, "object": 1 << 20}
_BY_FLAGS = {flags: name for name, flags in _FLAGS.items()}
_DTYPE_BITS = (1 << 21) - (1 << 11) | _UNSIGNED
_JAVA_NAMES = {"DOUBLE": "float64", "FLOAT": "float32", "HALF": "float16", "BFLOAT16": "bfloat16", "BOOL": "bool"}
_JAVA_NAMES |= {"LONG": "int64", "INT": "int32", "SHORT": "int16", "BYTE": "int8", "UBYTE": "uint8"}
_JAVA_NAMES |= {"UINT16": "uint16", "UINT32": "uint32", "UINT64": "uint64"}
_COUNT_FORMATS = {"MIXED_DATA_TYPES": ">q", "LONG_SHAPE": ">q", "DIRECT": ">i", "HEAP": ">i", "JAVACPP": ">i"}


def _shape_info(array: Array) -> list[int]:
    strides = [math.prod(array.shape[axis + 1 :]) for axis in range(array.ndim)]
    return [array.ndim, *array.shape, *strides, _FLAGS[array.dtype.name] | (0 if array.size else _EMPTY), 1, ord("c")]


def _layout(info: Sequence[int]) -> tuple[tuple[int, ...], bool]:
    """The shape, and whether the first axis varies fastest."""
    is_long_scalar = len(info) == 6 and info[0] == 0  # newer releases leave room for one size and one stride
    if is_long_scalar:
        info = [0, *info[-3:]]
    if not info or len(info) != 2 * info[0] + 4 or min(shape := tuple(info[1 : 1 + info[0]]), default=0) < 0:
        raise ValueError(f"expected the rank, sizes, strides, flags and order of an array, got {list(info[:20])}")
    return (0,) if info[-3] & _EMPTY and 0 not in shape else shape, info[-1] == ord("f")


def from_bytes(content: Buffer, dtype: DType, shape: Sequence[int], *, big_endian: bool, fortran: bool) -> Array:
    """A new array in native byte order and C order."""
    if dtype == dtypes.STRING:
        flat = _strings(content, math.prod(shape))
    elif len(content) != (size := math.prod(shape) * dtype.itemsize):
        raise ValueError(f"expected {size} bytes for a {dtype} array of shape {tuple(shape)}, got {len(content)}")
    else:
        words = np.frombuffer(content, f"{'>' if big_endian else '<'}u{dtype.itemsize}")
        flat = words != 0 if dtype == dtypes.BOOL else words.astype(f"u{dtype.itemsize}").view(dtype)
    return np.asarray(flat.reshape(shape, order="F" if fortran else "C"), order="C")


def _big_endian(array: Array) -> bytes:
    return array.ravel().view(f"u{array.itemsize}").astype(f">u{array.itemsize}").tobytes()


def _strings(content: Buffer, count: int) -> Array:
    if not count:
        return np.empty(0, object)
    is_oldest = any(content[:8])  # that layout is big-endian, and begins with the count
    start = 8 * (is_oldest + count + 1)
    offsets = np.frombuffer(content, ">i8" if is_oldest else "<i8", count + 1, 8 * is_oldest).tolist()
    if offsets != sorted(offsets) or offsets[0] or start + offsets[-1] > len(content):
        raise ValueError("expected the offsets of strings to rise from 0, and to stay within their array")
    return np.array(
        [dtypes.text_or_bytes(content[start + a : start + b]) for a, b in itertools.pairwise(offsets)], object
    )


def from_flat(flat: FlatArray) -> Array:
    if flat.is_external or flat.total_size > len(flat.buffer):
        raise ValueError("its data is in chunks or in another file, which is not supported")
    shape, fortran = _layout(flat.shape)
    flagged = _BY_FLAGS.get(flat.shape[-3] & _DTYPE_BITS)
    dtype = dtypes.as_dtype(flagged) if flagged and 0 in shape else dtype_of(flat.dtype)
    content = b"" if 0 in shape else flat.buffer
    return from_bytes(content, dtype, shape, big_endian=flat.byte_order == 1, fortran=fortran)


def to_flat(array: Array) -> FlatArray:
    if array.dtype == dtypes.STRING:
        texts = [item if isinstance(item, bytes) else item.encode() for item in array.flat]
        content = np.cumsum([0, *map(len, texts)]).astype("<i8").tobytes() + b"".join(texts) if texts else b""
    elif array.dtype.name in ("uint16", "bfloat16"):  # ND4J copies these as they are, whatever order is declared
        content = array.ravel().view("u2").astype("<u2").tobytes()
        return FlatArray(_shape_info(array), content, DTYPE_NUMBERS[array.dtype.name], byte_order=0)
    else:
        content = _big_endian(array)
    return FlatArray(_shape_info(array), content, DTYPE_NUMBERS[array.dtype.name], byte_order=1)


class Cursor:
    """Reads what Java's `DataOutput` wrote."""

    def __init__(self, content: Buffer) -> None:
        self.rest = memoryview(content)

    def take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.rest):
            raise ValueError(f"it is cut off or damaged: expected {size} more bytes, got {len(self.rest)}")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def number(self, format: str) -> int:
        return int(struct.unpack(format, self.take(struct.calcsize(format)))[0])

    def text(self) -> str:
        """Java writes a zero as two bytes, and each half of a surrogate pair on its own."""
        halves = bytes(self.take(self.number(">H"))).replace(b"\xc0\x80", b"\0").decode("utf-8", "surrogatepass")
        return halves.encode("utf-16", "surrogatepass").decode("utf-16")


def _block(cursor: Cursor) -> tuple[memoryview, DType]:
    if not any(cursor.rest[2 : 2 + len(mode)] == mode.encode() for mode in _COUNT_FORMATS):
        raise ValueError("expected a block that begins with an allocation mode, as Nd4j.write and saveBinary store it")
    count, name = cursor.number(_COUNT_FORMATS.get(cursor.text(), ">q")), cursor.text()
    if name not in _JAVA_NAMES:
        raise ValueError(f"expected one of the dtypes {', '.join(_JAVA_NAMES)}, got {name!r}")
    dtype = dtypes.as_dtype(_JAVA_NAMES[name])
    return cursor.take(count * dtype.itemsize), dtype


def from_single(content: Buffer) -> Array:
    cursor = Cursor(content)
    (info, info_dtype), (elements, dtype) = _block(cursor), _block(cursor)
    shape, fortran = _layout(np.frombuffer(info, f">i{info_dtype.itemsize}").tolist())
    return from_bytes(elements, dtype, shape, big_endian=True, fortran=fortran)


def to_single(array: Array) -> bytes:
    names = {ours: theirs for theirs, ours in _JAVA_NAMES.items()}
    if array.dtype.name not in names:
        raise ValueError(f"expected one of the dtypes {', '.join(names)}, got {array.dtype}")

    def text(value: str) -> bytes:
        return struct.pack(">H", len(value)) + value.encode()

    return b"".join(
        part
        for block in (np.array(_shape_info(array), np.int64), array)
        for part in (
            text("MIXED_DATA_TYPES"),
            struct.pack(">q", block.size),
            text(names[block.dtype.name]),
            _big_endian(block),
        )
    )
