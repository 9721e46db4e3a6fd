"""NumPy's `x[...]` syntax, spelled with ops."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core.registry import OPS
from unfreeze.core.variable import Variable, rank, trace_of

END = np.iinfo(np.int64).max
"""A slice bound past any axis; `-END` lies before any."""


def _is_scalar(index: Any) -> bool:
    return index.shape == () if isinstance(index, Variable) else np.ndim(index) == 0


def subscript(x: Variable, key: Any) -> Variable:
    """Supports integers, slices, None, `...`, and arrays or variables of integers or bools."""
    items = list(key) if isinstance(key, tuple) else [key]
    if any(map(_is_mask, items)):
        return _masked(x, items)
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
        return _jointly(x, items, picks)

    # Items before the ellipsis count axes from the front, and those after it from the back. Working outwards
    # from the ellipsis keeps the axes that are still to come in place, whatever the rank.
    split = ellipses[0] if ellipses else len(items)
    result = x
    for side, from_back in ((items[:split], False), (items[:split:-1], True)):
        for position in reversed(range(len(side))):
            outside = sum(item is not None for item in side[:position])
            result = _apply(result, side[position], -1 - outside if from_back else outside)
    return result


def _is_mask(item: Any) -> bool:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return False
    if isinstance(item, list | tuple):
        return bool(item) and all(map(_is_mask, item))
    return bool((item.dtype if isinstance(item, Variable) else np.asarray(item).dtype) == np.bool_)


def _masked(x: Variable, items: list[Any]) -> Variable:
    """Turns the first mask into one index array, over the axes that it covers."""
    at = next(position for position, item in enumerate(items) if _is_mask(item))
    mask = items[at] if isinstance(items[at], Variable) else trace_of(x).literal(np.asarray(items[at]))
    if len(items) == 1:
        result: Variable = OPS["boolean_mask"](x, mask)
        return result
    if not mask.shape:
        raise OpError(f"indexing {x!r}: expected a mask with at least one axis and a known rank")

    def width(item: Any) -> int:
        return (rank(item) if isinstance(item, Variable) else np.ndim(item)) if _is_mask(item) else item is not None

    from_back = any(item is Ellipsis for item in items[:at])
    start = -sum(map(width, items[at:])) if from_back else sum(map(width, items[:at]))
    covered = OPS["broadcast_to"](False, [OPS["size"](x, start + axis) for axis in range(rank(mask))])
    places = OPS["argwhere"](OPS["check_shape"](mask, covered))
    return subscript(x, (*items[:at], *(places[:, axis] for axis in range(rank(mask))), *items[at + 1 :]))


def _jointly(x: Variable, items: list[Any], picks: list[int]) -> Variable:
    """Slices first, and then takes by all the index arrays at once."""
    sliced = subscript(x, tuple(slice(None) if position in picks else item for position, item in enumerate(items)))
    axes = [at - len(items) if any(item is Ellipsis for item in items[:at]) else at for at in picks]
    adjacent = picks[-1] - picks[0] < len(picks)
    result: Variable = OPS["take_jointly"](sliced, [items[at] for at in picks], axes, adjacent)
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
