"""The ops of StableHLO that LiteRT has kernels for, which converters from JAX and PyTorch leave in a file."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing.constants import constant_list
from unfreeze.formats.importing.conversions import as_scalar, int64
from unfreeze.formats.tflite.rules.arrays import dilated, plain_rules
from unfreeze.formats.tflite.source import Source, rule

plain_rules(STABLEHLO_ADD=ops.add, STABLEHLO_MULTIPLY=ops.multiply, STABLEHLO_SHIFT_LEFT=ops.left_shift)
plain_rules(STABLEHLO_MAXIMUM=ops.maximum, STABLEHLO_MINIMUM=ops.minimum)
plain_rules(STABLEHLO_AND=lambda x, y: ops.logical_and(x, y) if x.dtype.kind == "b" else ops.bitwise_and(x, y))

_COMBINERS: dict[str, Any] = {
    **{"add": ops.add, "multiply": ops.multiply, "min": ops.minimum, "max": ops.maximum},
    **{"all": ops.logical_and, "any": ops.logical_or},
}
"""In the order in which REDUCE_WINDOW numbers them, from 1."""
_MODES = {"ADD": "add", "MULTIPLY": "multiply", "MUL": "multiply", "MINIMUM": "min", "MAXIMUM": "max"}
_MODES |= {"AND": "all", "LOGICAL_AND": "all", "OR": "any", "LOGICAL_OR": "any"}


def _mode(node: Source, option: str) -> Any:
    """What the subgraph that combines two elements does. One without ops gives the second."""
    names = [name.removeprefix("STABLEHLO_") for name in node.scope.ops_of(node[option])]
    if len(names) > 1 or not _MODES.keys() >= set(names):
        raise NotImplementedError(f"combining elements by {names} is not supported, as in LiteRT")
    return _MODES[names[0]] if names else "set"


def _padded(x: Any, fill: Variable, steps: list[int], widths: Any) -> Any:
    fill = as_scalar(fill)
    return ops.pad(dilated(x, steps, fill), np.reshape(widths, (-1, 2)), value=fill)


@rule("STABLEHLO_PAD")
def _pad(node: Source, x: Variable, fill: Variable) -> Any:
    widths = list(zip(node["edge_padding_low"], node["edge_padding_high"], strict=True))
    return _padded(x, fill, [gap + 1 for gap in node["interior_padding"]], widths)


def _reduced_windows(x: Any, start: Variable, mode: str, *geometry: Sequence[int]) -> Any:
    """These ways to combine can take one axis at a time."""
    for axis, (window, stride, gap) in enumerate(zip(*geometry, strict=True)):
        reach = ops.size(x, axis) - (window - 1) * gap
        taps = (ops.slice(x, [first], [first + reach], [axis], [stride]) for first in range(0, window * gap, gap))
        x = functools.reduce(_COMBINERS[mode], taps)
    return _COMBINERS[mode](x, as_scalar(start))


@rule("STABLEHLO_REDUCE_WINDOW")
def _reduce_window(node: Source, x: Variable, start: Variable) -> Any:
    ones = [1] * rank(x)
    x = _padded(x, start, node["base_dilations"] or ones, node["padding"] or [0] * 2 * rank(x))
    geometry = (node[f"window_{part}"] or ones for part in ("dimensions", "strides", "dilations"))
    return _reduced_windows(x, start, _mode(node, "body_subgraph_index"), *geometry)


@rule("REDUCE_WINDOW")
def _old_reduce_window(node: Source, x: Variable, start: Variable, *geometry: Variable) -> Any:
    mode = dict(enumerate(_COMBINERS, 1))[node["reduce_function"]]
    return _reduced_windows(x, start, mode, *map(constant_list, geometry))


def _coordinates(
    node: Source, starts: Variable, axes: list[int], window_axes: list[int], windows: list[Any], latest: Any = None
) -> Any:
    """The place in the operand of each element of each window, along a last axis.

    `starts` lists places on `axes`. `windows` has a size for each of the operand's axes, or None where the window has
    no such axis. `window_axes` says where those axes go among the others of `starts`.
    """
    vector_axis = node["index_vector_dim"]
    starts = int64(starts[..., None] if vector_axis == rank(starts) else ops.moveaxis(starts, vector_axis, -1))
    starts, targets, places = ops.expand_dims(starts, window_axes), iter(window_axes), []
    for axis, size in enumerate(windows):
        place = starts[..., axes.index(axis)] if axis in axes else ops.zeros_like(starts[..., 0])
        place = place if latest is None else ops.minimum(ops.maximum(place, 0), latest[axis])
        if size is not None:
            place = place + ops.expand_dims(ops.iota(size), range(1, rank(starts) - 1 - next(targets)))
        places.append(place)
    blank = ops.zeros_like(functools.reduce(ops.add, places))
    return ops.stack([place + blank for place in places], -1)


@rule("STABLEHLO_GATHER")
def _gather(node: Source, x: Variable, starts: Variable) -> Any:
    """A window that would overhang is moved back."""
    node.ignore("indices_are_sorted")
    sizes, collapsed = node["slice_sizes"], node["collapsed_slice_dims"]
    windows = [None if axis in collapsed else node.literal(size) for axis, size in enumerate(sizes)]
    latest = ops.shape(x) - np.array(sizes)
    return ops.gather_nd(x, _coordinates(node, starts, node["start_index_map"], node["offset_dims"], windows, latest))


@rule("STABLEHLO_SCATTER")
def _scatter(node: Source, x: Variable, starts: Variable, updates: Variable) -> Any:
    """An update that falls outside is dropped."""
    node.ignore("indices_are_sorted", "unique_indices")
    window_axes, inserted = node["update_window_dims"], node["inserted_window_dims"]
    sizes = (ops.size(updates, axis) for axis in window_axes)
    windows = [None if axis in inserted else next(sizes) for axis in range(rank(x))]
    places = _coordinates(node, starts, node["scatter_dims_to_operand_dims"], window_axes, windows)
    is_inside = ops.all((places >= 0) & (places < ops.shape(x)), -1)
    flat = ops.where(is_inside, ops.sum(places * ops.cumprod(ops.shape(x), exclusive=True, reverse=True), -1), -1)
    spare = ops.pad(ops.reshape(x, -1), (0, 1))
    mode = _mode(node, "update_computation_subgraph_index")
    return ops.reshape(ops.scatter(spare, flat, updates, mode=mode)[:-1], ops.shape(x))
