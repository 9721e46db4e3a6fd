"""Ops that stop a run when the data is not as it should be."""

from __future__ import annotations

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core.op import composite, primitive
from unfreeze.core.schema import Float, Mask, Tensor
from unfreeze.ops._rules import same
from unfreeze.ops.elementwise.logic import isfinite

__all__ = ["check", "check_numerics"]


@primitive(same, lambda g, out, x, condition, message: g)
def check(x: Tensor, condition: Mask, message: str = "") -> Tensor:
    """`x` as it is, or an `OpError` unless all of `condition` holds. Only runs that need the result check it."""
    if not condition.all():
        place = f"; it fails at index {tuple(np.argwhere(~condition)[0].tolist())}" if condition.ndim else ""
        raise OpError(f"{message or 'expected the condition to hold'}{place}")
    return x


@composite()
def check_numerics(x: Float, message: str = "") -> Tensor:
    """`x` as it is, or an `OpError` if it holds a NaN or an infinity."""
    return check(x, isfinite(x), f"{message}{message and ': '}expected finite numbers")
