"""Reads a checkpoint bundle: an index in LevelDB's table format, and shards of raw tensors."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from unfreeze._util import limits
from unfreeze._util.wire import masked_crc32c, read_varint
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.formats.files import companion, open_file
from unfreeze.formats.tensorflow import schemas, tensors

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_SIZE = 48


def _block(table: bytes, handle: io.BytesIO) -> Iterator[tuple[bytes, bytes]]:
    offset = read_varint(handle)
    end = offset + read_varint(handle)
    limits.reserve(min(end - offset, len(table)) + 2**12, "reading the blocks of its checkpoint")
    if masked_crc32c(table[offset : end + 1]).to_bytes(4, "little") != table[end + 1 : end + 5]:
        raise ValueError("expected the checkpoint's index to match its checksum; the file is damaged")
    if table[end]:
        raise NotImplementedError("a compressed checkpoint index is not supported")
    end -= 4 * (int.from_bytes(table[end - 4 : end], "little") + 1)  # offsets for seeking, and their count
    key, stream = b"", io.BytesIO(table[offset : max(end, 0)])
    while stream.tell() < end - offset:
        shared, fresh, size = (read_varint(stream) for _ in range(3))
        if fresh + size > end - offset:
            raise ValueError("expected an entry within its block of the checkpoint's index; the file is damaged")
        key = key[:shared] + stream.read(fresh)
        limits.reserve(len(key), "the keys of its checkpoint")
        yield key, stream.read(size)


def _entries(table: bytes) -> dict[bytes, bytes]:
    if len(table) < _FOOTER_SIZE or not table.endswith(_MAGIC):
        raise ValueError("expected a checkpoint's index, found another format, or a damaged or cut-off file")
    footer = io.BytesIO(table[-_FOOTER_SIZE:])
    for _ in ("offset", "size"):  # of a block that checkpoints leave empty
        read_varint(footer)
    return {key: value for _, handle in _block(table, footer) for key, value in _block(table, io.BytesIO(handle))}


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
        if masked_crc32c(content) != entry.crc32c:
            raise ValueError(f"expected the data of {key!r} to match its checksum; the checkpoint is damaged")
        return tensors.from_bytes(content, dtype, shape)
