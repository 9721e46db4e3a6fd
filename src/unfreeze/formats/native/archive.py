"""The zip around a graph: its version, its checksums, and members that can be mapped into memory."""

from __future__ import annotations

import json
import os
import struct
import zipfile
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, BinaryIO

import numpy as np

from unfreeze._util import limits
from unfreeze._util.errors import ModelFileError
from unfreeze._version import __version__
from unfreeze.core import mapped
from unfreeze.core.dtypes import Array
from unfreeze.formats.files import unpacked
from unfreeze.formats.native import layout
from unfreeze.formats.native.tensors import ALIGNMENT

VERSION = 1
MANIFEST, GRAPH, WEIGHTS, OPTIMIZER = "ufz.json", "graph.json", "weights.safetensors", "optimizer.safetensors"

_LOCAL_HEADER = struct.Struct("<26xHH")
_PADDING = struct.Struct("<HHH")
_PADDING_ID, _ZIP64_FIELD_SIZE = 0xD935, 20
_PARSED_GROWTH = 8
"""Parsed JSON takes several times the memory of its text."""


def write_archive(file: BinaryIO, members: Mapping[str, Iterable[bytes | memoryview]]) -> None:
    manifest = {"format": "ufz", "version": VERSION, "writer": f"unfreeze {__version__}"}
    with zipfile.ZipFile(file, "w") as archive:
        for name, chunks in {MANIFEST: [json.dumps(manifest).encode()], **members}.items():
            info = zipfile.ZipInfo(name)  # with a fixed date, so that equal graphs give equal files
            info.external_attr = 0o644 << 16
            gap = -(file.tell() + _LOCAL_HEADER.size + len(name) + _PADDING.size + _ZIP64_FIELD_SIZE) % ALIGNMENT
            info.extra = _PADDING.pack(_PADDING_ID, 2 + gap, ALIGNMENT) + bytes(gap)
            with archive.open(info, "w", force_zip64=True) as member:
                for chunk in chunks:
                    member.write(chunk)


class Archive:
    """Its errors give the cause, and leave the file's name to the caller."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        try:
            self._zip = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError, ValueError):
            raise ModelFileError("it is cut off or damaged, as its zip directory is missing; copy it again") from None
        manifest = self.document(MANIFEST)
        layout.require(manifest, layout.MANIFEST, MANIFEST)
        self.writer = str(manifest.get("writer"))
        if manifest["format"] != "ufz" or manifest["version"] < 1:
            raise ModelFileError(f"expected {MANIFEST} to give the format 'ufz' and its version, got {manifest}")
        if manifest["version"] > VERSION:
            raise ModelFileError(
                f"it has version {manifest['version']} of the .ufz format, from {self.writer}, and this release "
                f"reads up to version {VERSION}; upgrade unfreeze"
            )

    def _checked(self, name: str, keep: bool) -> bytearray:
        """Reads a member through, which compares its checksum."""
        content = bytearray()
        try:
            for chunk in unpacked(self._zip, name):
                content += chunk if keep else b""
        except zipfile.BadZipFile as error:
            cause = "does not match its checksum" if "CRC" in str(error) else f"cannot be unpacked ({error})"
            raise ModelFileError(f"it is damaged, as {name} {cause}; copy it again") from None
        return content

    def _info(self, name: str) -> zipfile.ZipInfo:
        if name not in self._zip.namelist():
            raise ModelFileError(f"it is damaged or not a .ufz file, as it has no {name}")
        return self._zip.getinfo(name)

    def document(self, name: str) -> Any:
        limits.reserve(_PARSED_GROWTH * self._info(name).file_size, f"parsing {name}")
        try:
            document = json.loads(self._checked(name, keep=True))
        except ValueError as error:
            raise ModelFileError(f"it is damaged, as {name} is not JSON ({error})") from None
        if not isinstance(document, dict):
            raise ModelFileError(f"it is damaged, as {name} is not a JSON object")
        return document

    @cached_property
    def _whole(self) -> Array:
        return mapped.contents(self._file, writable=True)

    def content(self, name: str) -> Array:
        """A member's bytes. Writing to them never reaches the file."""
        info = self._info(name)
        # Windows cannot replace a file that is mapped, so a graph could not be saved over its own.
        if info.compress_type != zipfile.ZIP_STORED or os.name == "nt":
            return np.frombuffer(self._checked(name, keep=True), np.uint8)
        self._checked(name, keep=False)
        name_and_extra = _LOCAL_HEADER.unpack_from(self._whole.data, info.header_offset)
        start = info.header_offset + _LOCAL_HEADER.size + sum(name_and_extra)
        return self._whole[start : start + info.file_size]
