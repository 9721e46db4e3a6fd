"""Rules for sliding windows, which convolutions and pools are made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Bounds, Const, Counter, Expr, Index, Reduce, guarded
from unfreeze.engine.compiler.ir.values import Read, Value
from unfreeze.engine.compiler.rules.movement import undo_stride
from unfreeze.engine.compiler.rules.registry import Site, rule
from unfreeze.ops.nn.windows import Sweep, fill_value, sweeps

_FEW_CHANNELS = 4


def _padded(x: Value, axes: Sequence[Sweep], fill: float) -> Value:
    """With the padding in memory, a whole row of a window is one run, however few the channels."""
    extents = [extent + axis.before + axis.after for extent, axis in zip(x.shape[1:-1], axes, strict=True)]
    # Pixels and channels are copied as one axis, since the channels alone would fill little of a vector.
    rows, channels = values.reshape(x, (*x.shape[:-2], x.shape[-2] * x.shape[-1])), x.shape[-1]
    firsts = [*(axis.before for axis in axes[:-1]), axes[-1].before * channels]

    def locate(index: Index) -> tuple[Index, Bounds]:
        spatial = [position - first for position, first in zip(index[1:], firsts, strict=True)]
        return (index[0], *spatial), tuple(zip(spatial, rows.shape[1:], strict=True))

    shape, name = (x.shape[0], *extents[:-1], extents[-1] * channels), ("margins", (tuple(axes), fill))
    framed = values.view(rows, shape, name, locate, fill=fill_value(fill, x.dtype))
    return values.reshape(framed.derived.setdefault("copy", values.copy(framed)), (x.shape[0], *extents, channels))


@rule("windows")
def _windows(site: Site, x: Value, fill: float, **geometry: Any) -> Value:
    x, axes = without_pad(x, sweeps(x.shape, **geometry), fill_value(fill, x.dtype))
    return windows(x, axes, fill, geometry["ceil_mode"])


def without_pad(x: Value, axes: Sequence[Sweep], fill: Any) -> tuple[Value, Sequence[Sweep]]:
    """Makes a pad of `fill` before a layer, as TensorFlow's models have, part of that layer's own padding."""
    view, order = x.view[1] if x.view and x.view[0] == "reordered" else (x.view, range(len(x.shape)))
    if not (view and view[0] == "pad" and view[1][1] == repr(fill)):
        return x, axes
    inverse = np.argsort(order).tolist()
    inner, firsts = values.transpose(x.inputs[0], inverse), [view[1][0][axis] for axis in inverse]
    widths = [(first, whole - own - first) for first, whole, own in zip(firsts, x.shape, inner.shape, strict=True)]
    if (widths[0], widths[-1]) != ((0, 0), (0, 0)) or not all(isinstance(n, int) and n >= 0 for w in widths for n in w):
        return x, axes
    return inner, [
        axis._replace(before=axis.before + first, after=axis.after + last)
        for axis, (first, last) in zip(axes, widths[1:-1], strict=True)
    ]


def windows(x: Value, axes: Sequence[Sweep], fill: float = 0.0, ceil_mode: bool = False) -> Value:
    shape = (x.shape[0], *(axis.places for axis in axes), *(axis.taps for axis in axes), x.shape[-1])

    def locate(index: Index) -> tuple[Index, Bounds]:
        places, taps = index[1 : 1 + len(axes)], index[1 + len(axes) : -1]
        spatial = [
            place * axis.stride + tap * axis.dilation - axis.before
            for axis, place, tap in zip(axes, places, taps, strict=True)
        ]
        padded = [axis.before != 0 or axis.after != 0 or ceil_mode for axis in axes]
        bounds = tuple(
            bound for bound, needed in zip(zip(spatial, x.shape[1:-1], strict=True), padded, strict=True) if needed
        )
        return (index[0], *spatial, index[-1]), bounds

    if all((axis.taps, axis.stride, axis.before, axis.after) == (1, 1, 0, 0) for axis in axes):
        return values.reshape(x, shape)
    x = values.adjacent(x)
    if (
        isinstance(x.shape[-1], int)
        and x.shape[-1] <= _FEW_CHANNELS
        and not ceil_mode
        and any(axis.before != 0 or axis.after != 0 for axis in axes)
    ):
        x = _padded(x, axes, fill)
        axes = tuple(axis._replace(before=0, after=0) for axis in axes)
    return values.view(x, shape, ("windows", (tuple(axes), fill)), locate, repeats=True, fill=fill_value(fill, x.dtype))


@rule("overlap_add")
def _overlap_add(site: Site, x: Value, like: Value, **geometry: Any) -> Value:
    axes = sweeps(like.shape, **geometry)
    if all((axis.taps, axis.stride, axis.before, axis.after) == (1, 1, 0, 0) for axis in axes):
        return values.reshape(x, like.shape)
    taps = tuple(Counter(f"r{number}", axis.taps) for number, axis in enumerate(axes))

    def element(read: Read, index: Index) -> Expr:
        found = [
            undo_stride(position + axis.before - tap.size() * axis.dilation, axis.stride, axis.places)
            for axis, position, tap in zip(axes, index[1:-1], taps, strict=True)
        ]
        term = read(x, (index[0], *(place for place, _ in found), *(tap.size() for tap in taps), index[-1]))
        return Reduce(
            x.dtype, "add", taps, guarded(tuple(b for _, bounds in found for b in bounds), term, Const(x.dtype, 0))
        )

    return Value(x.dtype, like.shape, (x,), element, access="moved")
