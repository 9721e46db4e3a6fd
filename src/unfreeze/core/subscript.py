"""NumPy's `x[...]` syntax, spelled with ops."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze.core.errors import OpError
from unfreeze.core.registry import OPS
from unfreeze.core.variable import Variable

END = np.iinfo(np.int64).max
"""A slice bound past any axis; `-END` lies before any."""


def _is_scalar(index: Any) -> bool:
    return index.shape == () if isinstance(index, Variable) else np.ndim(index) == 0


def subscript(x: Variable, key: Any) -> Variable:
    """Supports integers, slices, None, `...` and one integer array or variable."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    picks = [
        position
        for position, item in enumerate(items)
        if not (item is None or item is Ellipsis or isinstance(item, slice))
    ]
    arrays = [position for position in picks if not _is_scalar(items[position])]
    consumed = sum(item is not None and item is not Ellipsis for item in items)
    if len(ellipses) > 1:
        raise OpError(f"indexing {x!r}: expected at most one '...'")
    if x.shape is not None and consumed > len(x.shape):
        raise OpError(f"indexing {x!r}: expected at most {len(x.shape)} indices, got {consumed}")
    if len(arrays) > 1 or (arrays and picks != list(range(picks[0], picks[-1] + 1))):
        raise OpError(f"indexing {x!r}: expected at most one index array, with any integers next to it; use ops.take")

    # Items before the ellipsis count axes from the front, and those after it from the back. Working outwards
    # from the ellipsis keeps the axes that are still to come in place, whatever the rank.
    split = ellipses[0] if ellipses else len(items)
    result = x
    for side, from_back in ((items[:split], False), (items[:split:-1], True)):
        for position in reversed(range(len(side))):
            outside = sum(item is not None for item in side[:position])
            result = _apply(result, side[position], -1 - outside if from_back else outside)
    return result


def _apply(x: Variable, item: Any, axis: int) -> Variable:
    result: Variable
    if item is None:
        result = OPS["expand_dims"](x, axis)
    elif not isinstance(item, slice):
        result = OPS["take"](x, item, axis)
    elif item.start is None and item.stop is None and item.step is None:
        result = x
    else:
        step = 1 if item.step is None else item.step
        if not isinstance(step, int | np.integer):
            raise OpError(f"indexing {x!r}: expected an integer step, got {step!r}")
        first, last = (0, END) if step > 0 else (-1, -END)
        start, stop = first if item.start is None else item.start, last if item.stop is None else item.stop
        result = OPS["slice"](x, [start], [stop], axes=(axis,), steps=(step,))
    return result
