"""Reads a checkpoint bundle: an index in LevelDB's table format, and shards of raw tensors."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze._util import limits
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.formats.files import companion, open_file
from unfreeze.formats.tensorflow import schemas, tensors
from unfreeze.formats.tensorflow.tensors import varint

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_SIZE = 48
_CASTAGNOLI = 0x82F63B78
_CHUNK = 1 << 20


def _advance(tables: Array, words: Array) -> Array:
    parts = np.ascontiguousarray(words, "<u4").view(np.uint8).reshape(-1, 4)
    result: Array = np.bitwise_xor.reduce([table.take(parts[:, place]) for place, table in enumerate(tables)])
    return result


@functools.cache
def _tables(level: int) -> Array:
    """What `4 * 2**level` zero bytes make of each byte of a checksum."""
    words = (np.arange(256, dtype=np.uint32) << np.arange(0, 32, 8, dtype=np.uint32)[:, None]).ravel()
    if level:
        return _advance(_tables(level - 1), _advance(_tables(level - 1), words)).reshape(4, 256)
    for _ in range(32):
        words = (words >> 1) ^ (words & 1) * np.uint32(_CASTAGNOLI)
    return words.reshape(4, 256)


def crc32c(content: bytes) -> int:
    """The checksum is linear, so neighbouring words fold into one, level by level, without a loop over the data."""
    state, whole = 0xFFFFFFFF, len(content) - len(content) % 4
    for start in range(0, whole, _CHUNK):
        words = np.frombuffer(content, "<u4", min(_CHUNK, whole - start) // 4, start).copy()
        words[0] ^= state
        level = 0
        while words.size > 1:
            words = np.insert(words, 0, 0) if words.size % 2 else words
            words, level = _advance(_tables(level), words[::2]) ^ words[1::2], level + 1
        state = int(_advance(_tables(0), words)[0])
    for byte in content[whole:]:
        state = int(_tables(0)[3, (state ^ byte) & 0xFF]) ^ (state >> 8)
    return state ^ 0xFFFFFFFF


def masked_checksum(content: bytes) -> int:
    checksum = crc32c(content)
    return (((checksum >> 15) | (checksum << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _block(table: bytes, handle: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset, position = varint(handle, 0)
    end = offset + varint(handle, position)[0]
    limits.reserve(min(end - offset, len(table)) + 2**12, "reading the blocks of its checkpoint")
    if masked_checksum(table[offset : end + 1]).to_bytes(4, "little") != table[end + 1 : end + 5]:
        raise ValueError("expected the checkpoint's index to match its checksum; the file is damaged")
    if table[end]:
        raise NotImplementedError("a compressed checkpoint index is not supported")
    end -= 4 * (int.from_bytes(table[end - 4 : end], "little") + 1)  # offsets for seeking, and their count
    key, position = b"", offset
    while position < end:
        shared, position = varint(table, position)
        fresh, position = varint(table, position)
        size, position = varint(table, position)
        key, position = key[:shared] + table[position : position + fresh], position + fresh + size
        limits.reserve(len(key), "the keys of its checkpoint")
        yield key, table[position - size : position]


def _entries(table: bytes) -> dict[bytes, bytes]:
    if len(table) < _FOOTER_SIZE or not table.endswith(_MAGIC):
        raise ValueError("expected a checkpoint's index, found another format, or a damaged or cut-off file")
    footer = table[-_FOOTER_SIZE:]
    index = footer[varint(footer, varint(footer, 0)[1])[1] :]
    return {key: value for _, handle in _block(table, index) for key, value in _block(table, handle)}


class Checkpoint:
    def __init__(self, model: Path) -> None:
        """The variables of the SavedModel whose graph is in the file `model`."""
        self._model = model
        self._entries = _entries(self._read(".index", 0, None))
        header = schemas.BundleHeader.FromString(self._entries.get(b"", b""))
        if header.endianness:
            raise NotImplementedError("a big-endian checkpoint is not supported")
        self._shards: int = header.num_shards

    def _read(self, suffix: str, offset: int, size: int | None) -> bytes:
        path = companion(self._model, f"variables/variables{suffix}", "the variables")
        if offset < 0 or (size is not None and not 0 <= size <= path.stat().st_size - offset):
            raise ValueError(f"expected {size} bytes at offset {offset} of {str(path)!r}; the file is cut off")
        with open_file(path) as file:
            limits.reserve(size or 0, "reading the same data for many variables")
            file.seek(offset)
            return file.read(-1 if size is None else size)

    def tensor(self, key: str) -> Array:
        if not isinstance(key, str) or key.encode() not in self._entries:
            raise ValueError(f"expected {key!r} in the checkpoint")
        entry: Any = schemas.BundleEntry.FromString(self._entries[key.encode()])
        if entry.slices:
            raise NotImplementedError(f"{key!r} is a partitioned variable, and those are not supported")
        content = self._read(f".data-{entry.shard_id:05}-of-{self._shards:05}", entry.offset, entry.size)
        dtype, shape = tensors.dtype_of(entry.dtype), tensors.fixed_shape_of(entry.shape)
        if dtype == dtypes.STRING:
            return tensors.strings_from_bytes(content, shape, gap=4)
        if masked_checksum(content) != entry.crc32c:
            raise ValueError(f"expected the data of {key!r} to match its checksum; the checkpoint is damaged")
        return tensors.from_bytes(content, dtype, shape)
