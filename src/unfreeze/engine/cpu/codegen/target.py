"""The processor that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import llvmlite.binding as llvm
import numpy as np

from unfreeze.core.dtypes import DType
from unfreeze.core.sizes import Size

# Rows by vectors, best first. The sums, one row of the panel and one broadcast must fit in the registers together.
_TILES = {16: ((6, 2), (4, 3), (8, 1)), 32: ((8, 3), (6, 4), (8, 2), (8, 1))}
CACHE_LINE = 64
_USUAL_CACHE, _LARGEST_CACHE = 2**19, 2**21


@dataclass(frozen=True)
class Target:
    vector_bytes: int
    registers: int
    family: Literal["x86", "arm"] | None = None
    """Whose integer instructions to use by name. Without one, the code is portable."""
    converts_float16: bool = False
    byte_dot: DType | None = None
    cache_bytes: int = _USUAL_CACHE
    """Of one core's second-level cache."""

    @property
    def lanes(self) -> int:
        return self.vector_bytes // 4

    @property
    def has_saturating_dot(self) -> bool:
        return self.family == "x86" and self.vector_bytes >= 32

    def tile(self, dtype: DType, rows: Size, columns: Size, spare: int = 0) -> tuple[int, int]:
        lanes = self.vector_bytes // dtype.itemsize

        def time(tile: tuple[int, int]) -> float:
            width = tile[1] * lanes
            # Unknown sizes are mostly sequence lengths, which suit a power of two.
            count = columns if isinstance(columns, int) else 2 * lanes
            return -(-count // width) * width * (1.5 if tile[1] == 1 else 1)

        height, vectors = min(_TILES[self.registers], key=time)
        height = min(height, (self.registers - spare - 1) // vectors - 1)
        return max(1, min(height, rows)) if isinstance(rows, int) else height, vectors * lanes


def _cache_bytes() -> int:
    """Only Linux is asked. A very large cache is one that several cores share."""
    try:
        kilobytes = int(Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().rstrip("K\n"))
    except (OSError, ValueError):
        return _USUAL_CACHE
    return min(1024 * kilobytes, _LARGEST_CACHE)


@functools.cache
def host() -> Target:
    return replace(_instruction_set(), cache_bytes=_cache_bytes())


def _instruction_set() -> Target:
    features = llvm.get_host_cpu_features()
    triple = llvm.get_process_triple()
    if triple.startswith(("aarch64", "arm64")):
        return Target(16, 32, "arm", True, np.dtype("int8") if features.get("dotprod") else None)
    if not triple.startswith("x86"):
        return Target(16, 32)
    if features.get("avx512f"):
        vectors, has_integers, has_vnni = (64, 32), features.get("avx512bw"), features.get("avx512vnni")
    elif features.get("avx"):
        vectors, has_integers, has_vnni = (32, 16), features.get("avx2"), features.get("avxvnni")
    else:
        vectors, has_integers, has_vnni = (16, 16), True, False
    byte_dot = np.dtype("uint8") if has_integers and has_vnni else None
    return Target(*vectors, "x86" if has_integers else None, bool(features.get("f16c")), byte_dot)
