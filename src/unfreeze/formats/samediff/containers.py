"""`.sdnb` files, which keep large arrays after the graph and may come in shards, and `.sdz`, which is a zip of them."""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from unfreeze._util import limits
from unfreeze.core.dtypes import Array
from unfreeze.formats.files import companion, head_of, open_file, read_bytes, unpacked
from unfreeze.formats.samediff import arrays, java_stream
from unfreeze.formats.samediff.records import ARRAY, PLACEHOLDER, Buffer, FlatArray, FlatGraph, FlatVariable, decode
from unfreeze.formats.samediff.table import dtype_of

_SHARD = re.compile(r"(.*)\.shard\d+-of-(\d+)\.sdnb")


def unpack(path: Path) -> tuple[FlatGraph, dict[str, Array]]:
    """The graph of any SameDiff file, and the values of those variables that have no array of their own."""
    head = head_of(path)
    if head.startswith(b"SDNB"):
        return _unpack_sdnb(path)
    if head.startswith(b"PK"):
        return _unpack_sdz(path)
    return decode(FlatGraph, read_bytes(path)), {}


def _unpack_sdnb(path: Path) -> tuple[FlatGraph, dict[str, Array]]:
    present = {item.name for item in path.parent.iterdir()} if _SHARD.fullmatch(path.name) else {path.name}
    return _assemble(
        read_bytes(companion(path, name, "its shards") if name != path.name else path)
        for name in _shards(path.name, present.__contains__)
    )


def _unpack_sdz(path: Path) -> tuple[FlatGraph, dict[str, Array]]:
    try:
        with open_file(path) as file, zipfile.ZipFile(file) as archive:
            names = sorted(name for name in archive.namelist() if name.endswith(".sdnb"))
            shards = _shards(names[0], names.__contains__) if names else []
            if not names or sorted(shards) != names:
                raise ValueError(f"expected one model as .sdnb files in the zip, got {archive.namelist()}")
            return _assemble(b"".join(unpacked(archive, name)) for name in shards)
    except (zipfile.BadZipFile, NotImplementedError) as error:
        raise ValueError(f"the zip is cut off or damaged: {error}") from None


def _shards(name: str, exists: Callable[[str], bool]) -> list[str]:
    """The names of all parts of the model that `name` belongs to, in order."""
    if not (match := _SHARD.fullmatch(name)):
        return [name]
    names = []
    for number in range(max(int(match[2]), 1)):
        names.append(f"{match[1]}.shard{number}-of-{match[2]}.sdnb")
        if not exists(names[-1]):
            raise ValueError(f"the shard {names[-1]!r} is missing")
    return names


def _assemble(shards: Iterable[bytes]) -> tuple[FlatGraph, dict[str, Array]]:
    """The first shard has the graph, and any may have values and updater state."""
    values: dict[str, Array] = {}
    graphs = [_read_shard(shard, values) for shard in shards]
    return replace(graphs[0], updater_state=[item for graph in graphs for item in graph.updater_state]), values


def _part(content: bytes, start: int, length: int, what: str) -> memoryview:
    if not 0 <= start <= start + length <= len(content):
        raise ValueError(f"it is cut off or damaged: {what} would end at byte {start + length} of {len(content)}")
    return memoryview(content)[start : start + length]


def _read_shard(content: bytes, values: dict[str, Array]) -> FlatGraph:
    header = arrays.Cursor(content)
    if bytes(header.take(4)) != b"SDNB" or header.number(">i") != 1:
        raise ValueError(f"expected the header of version 1 of the SDNB format, got {content[:8]!r}")
    manifest_start, manifest_length, graph_start = (header.number(">q") for _ in range(3))
    places = _manifest(_part(content, manifest_start, manifest_length, "the manifest"))
    graph = decode(FlatGraph, _part(content, graph_start, manifest_start - graph_start, "the graph"))
    for variable in graph.variables:
        flat, variable.array = variable.array, None
        try:
            if variable.name in places:
                limits.reserve(min(places[variable.name][1], len(content)), "copying its arrays")
                values[variable.name] = _plain(variable, flat, _part(content, *places[variable.name], "its data"))
            elif flat is not None and variable.kind not in (ARRAY, PLACEHOLDER) and (flat.buffer or 0 in flat.shape):
                values[variable.name] = _inline(variable, flat)
        except ValueError as error:
            raise ValueError(f"the variable {variable.name!r}: {error}") from None
    return graph


def _plain(variable: FlatVariable, flat: FlatArray | None, content: Buffer) -> Array:
    """Here `shape` is the shape itself, and `byte_order` tells the order of the axes."""
    shape, fortran = (flat and flat.shape) or variable.shape or (), flat is not None and flat.byte_order == 1
    return arrays.from_bytes(content, dtype_of(variable.dtype), shape, big_endian=False, fortran=fortran)


def _inline(variable: FlatVariable, flat: FlatArray) -> Array:
    """Some revisions store small arrays as `.fb` files do."""
    has_info = len(flat.shape) >= 4 and len(flat.shape) == 2 * flat.shape[0] + 4 and flat.shape[-1] in (99, 102)
    if has_info and math.prod(flat.shape) * dtype_of(variable.dtype).itemsize != len(flat.buffer):
        return arrays.from_flat(flat)
    return _plain(variable, flat, flat.buffer)


def _manifest(content: Buffer) -> dict[str, tuple[int, int]]:
    """A Java map from each name to a pair of longs: the offset and the length."""
    if not content:
        return {}
    try:
        items = java_stream.read_object(content).extras
        return {
            name: (int(pair.fields["key"].fields["value"]), int(pair.fields["value"].fields["value"]))
            for name, pair in zip(items[::2], items[1::2], strict=True)
        }
    except (AttributeError, KeyError, TypeError):
        raise ValueError("expected the manifest to map names to offsets and lengths") from None
