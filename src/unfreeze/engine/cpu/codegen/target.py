"""The processor that code is generated for."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm

from unfreeze.core.dtypes import DType
from unfreeze.core.sizes import Size

# Rows by vectors, best first. The sums, one row of the panel and one broadcast must fit in the registers together.
_TILES = {16: ((6, 2), (4, 3), (8, 1)), 32: ((8, 3), (6, 4), (8, 2), (8, 1))}


@dataclass(frozen=True)
class Target:
    vector_bytes: int
    registers: int

    @property
    def lanes(self) -> int:
        return self.vector_bytes // 4

    def tile(self, dtype: DType, rows: Size, columns: Size) -> tuple[int, int]:
        lanes = self.vector_bytes // dtype.itemsize

        def time(tile: tuple[int, int]) -> float:
            width = tile[1] * lanes
            # Unknown sizes are mostly sequence lengths, which suit a power of two.
            count = columns if isinstance(columns, int) else 2 * lanes
            return -(-count // width) * width * (1.5 if tile[1] == 1 else 1)

        height, vectors = min(_TILES[self.registers], key=time)
        return max(1, min(height, rows)) if isinstance(rows, int) else height, vectors * lanes


@functools.cache
def host() -> Target:
    features = llvm.get_host_cpu_features()
    if features.get("avx512f"):
        return Target(64, 32)
    if features.get("avx"):
        return Target(32, 16)
    return Target(16, 16 if llvm.get_process_triple().startswith("x86") else 32)
