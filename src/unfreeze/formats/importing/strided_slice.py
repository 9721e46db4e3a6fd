"""TensorFlow's strided slice, which ND4J copies: Python's indexing, spelled as three vectors and five bit masks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core.variable import Variable


def strided_slice(
    x: Variable,
    begin: Variable | Sequence[int],
    end: Variable | Sequence[int],
    strides: Sequence[int],
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Variable:
    """`begin` and `end` may be computed. Bit `i` of a mask is about entry `i` of the vectors."""
    for bounds in (begin, end):
        length = (bounds.shape or (None,))[0] if isinstance(bounds, Variable) else len(bounds)
        if isinstance(length, int) and length != len(strides):
            raise OpError(f"expected begin, end and strides of one length, got {length} and {len(strides)}")
    key: list[Any] = []
    for entry, stride in enumerate(strides):
        bit = 1 << entry
        if ellipsis_mask & bit:
            key.append(...)
        elif new_axis_mask & bit:
            key.append(None)
        elif shrink_axis_mask & bit:
            key.append(begin[entry])
        else:
            start, stop = None if begin_mask & bit else begin[entry], None if end_mask & bit else end[entry]
            key.append(slice(start, stop, None if stride == 1 else stride))
    result: Variable = x[tuple(key)]
    return ops.identity(x) if result is x else result
