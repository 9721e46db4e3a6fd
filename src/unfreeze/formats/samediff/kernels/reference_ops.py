"""The cross product, crelu and zeros."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable
from unfreeze.formats.samediff.table import D, backward, kernel


@kernel("cross")
def cross(a: Variable, b: Variable) -> Any:
    return ops.cross(a, b)


@kernel("crelu")
def crelu(x: Variable) -> Any:
    return ops.crelu(x)


backward("crelu_bp", crelu)


@kernel("zeros_as")
def zeros_as(x: Variable, *, dtype: D = None) -> Any:
    return ops.zeros_like(x, dtype)
