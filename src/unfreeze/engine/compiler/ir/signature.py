"""Tells which kernels differ only in their buffers, as a network's layers do, so that code is written once for all."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from unfreeze.core import sizes
from unfreeze.engine.compiler.ir.loops import Buffer, Const, Expr, Kernel, LoadedIndex


def signature(kernel: Kernel) -> tuple[Hashable, list[Buffer]]:
    """All of `kernel` but the identity of its buffers, and those in the order in which it names them."""
    buffers: dict[Buffer, int] = {}
    exprs: dict[Expr, int] = {}

    def describe(part: Any) -> Hashable:
        if isinstance(part, sizes.Polynomial):
            # An index that is read from memory names its buffer, so such a kernel equals no other.
            return object() if any(isinstance(atom, LoadedIndex) for atom in sizes.atoms(part)) else part
        if part is None or isinstance(part, int | str | np.dtype):
            return part
        if isinstance(part, list | tuple):
            return tuple(map(describe, part))
        if isinstance(part, Buffer):
            return buffers.setdefault(part, len(buffers)), part.dtype
        if isinstance(part, Mapping):
            return describe(list(part.items()))
        if isinstance(part, Const):
            return part.dtype, np.array(part.value).tobytes(), type(part.value).__name__
        if isinstance(part, Expr):
            if part in exprs:
                return exprs[part]
            exprs[part] = len(exprs)
        return type(part), *map(describe, vars(part).values())

    return describe(kernel), list(buffers)
