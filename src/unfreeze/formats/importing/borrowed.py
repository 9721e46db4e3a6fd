"""Ops that ND4J borrowed from TensorFlow, and whose meaning the two importers therefore share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, rank
from unfreeze.ops.nn.recurrent import LstmUnit, gru_unit
from unfreeze.ops.nn.unrolling import pieces

SegmentMode: TypeAlias = Literal["sum", "mean", "sqrt_n", "prod", "max", "min"]

CUBIC_TABLE = 1024
_PALETTE = [(1, 1, 0), (0, 0, 1), (1, 0, 0), (0, 1, 0), (0.5, 0, 0.5), (0.5, 0.5, 0), (0.5, 0, 0), (0, 0, 0.5)]
_PALETTE += [(0, 1, 1), (1, 0, 1)]


def divided(x: Any, y: Any) -> Any:
    """Division as in C."""
    return x / y if dtypes.carries_gradient(x.dtype) else ops.truncate_divide(x, y)


def floor_divided(x: Any, y: Any) -> Any:
    """The rounded quotient is floored, so 1 over 0.1 is 10 where NumPy gives 9."""
    return ops.floor(x / y) if dtypes.is_float(x.dtype) else ops.floor_divide(x, y)


def truncate_divided(x: Any, y: Any) -> Any:
    return ops.trunc(x / y) if dtypes.is_float(x.dtype) else divided(x, y)


def selected(condition: Variable, x: Variable, y: Variable) -> Any:
    """A `where` in which a vector chooses among rows."""
    return ops.where(ops.expand_dims(condition, range(1, rank(x))) if rank(condition) == 1 else condition, x, y)


def packed_bits(bits: Variable) -> Any:
    """Each eight bools of the last axis as a byte, the first in its highest bit."""
    leading = [ops.size(bits, axis) for axis in range(rank(bits) - 1)]
    groups = ops.reshape(ops.cast(bits, "uint8"), [*leading, ops.size(bits, -1) // 8, 8])
    return ops.sum(groups * (128 >> np.arange(8)), -1)


def diagonal_tensor(x: Variable) -> Any:
    """Of twice the rank, with `x` where both halves of the index agree."""
    return ops.reshape(ops.diag_embed(ops.reshape(x, -1)), [ops.shape(x), ops.shape(x)])


def tensor_diagonal(x: Variable) -> Any:
    """Undoes `diagonal_tensor`."""
    half, odd = divmod(rank(x), 2)
    if odd:
        raise OpError(f"expected an even rank, got {rank(x)}")
    return ops.reshape(ops.diagonal(ops.flatten(x, half)), ops.shape(x)[:half])


def updated(scatter: Callable[..., Any], x: Any, indices: Any, updates: Any, mode: str) -> Any:
    """A scatter that knows "subtract" and "divide" too."""
    if mode == "divide":
        return divided(x, scatter(ops.ones_like(x), indices, updates, mode="multiply"))
    return scatter(x, indices, -updates, mode="add") if mode == "subtract" else scatter(x, indices, updates, mode=mode)


def unsorted_segments(x: Variable, ids: Any, count: Any, mode: SegmentMode) -> Any:
    """The extreme of an empty segment is the last finite number, not infinity."""
    empty = None
    if mode in ("max", "min") and dtypes.is_float(x.dtype):
        largest = np.nextafter(np.array(np.inf, x.dtype), np.array(0, x.dtype))
        empty = -largest if mode == "max" else largest
    return ops.segment_reduce(x, ids, count, empty, mode)


def broadcast_shape(x: Any, y: Any) -> Any:
    return ops.shape(ops.zeros(x, "bool") | ops.zeros(y, "bool"))


def slice_by_size(x: Variable, starts: Any, counts: Any) -> Any:
    """For int64 vectors. A count of -1 takes the rest."""
    counts = ops.where(ops.equal(counts, -1), ops.shape(x) - starts, counts)
    return ops.reshape(ops.slice(x, starts, starts + counts), counts)  # which refuses a slice past the end


def padded_to_batch(x: Variable, blocks: Sequence[int], widths: Any) -> Any:
    return ops.space_to_batch(ops.pad(x, widths, axes=range(1, len(blocks) + 1)), blocks)


def cropped_to_space(x: Variable, blocks: Sequence[int], crops: Any) -> Any:
    return ops.pad(ops.batch_to_space(x, blocks), -crops, axes=range(1, len(blocks) + 1))


def packed_lu(a: Variable, index_dtype: Any) -> Any:
    """Both triangles in one matrix, and the row of `a` that each of its rows stands for."""
    permutation, lower, upper = ops.lu(a)
    return ops.tril(lower, -1) + upper, ops.cast(ops.argmax(permutation, -2), index_dtype)


def classic_resize(x: Variable, size: Any, method: str, align_corners: bool, half_pixel: bool) -> Any:
    """The resizing of TensorFlow 1, with channels last."""
    if align_corners and half_pixel:
        raise OpError("expected at most one of aligned corners and half-pixel centres")
    centred = "tf_half_pixel_for_nn" if method == "nearest" else "half_pixel"
    options: dict[str, Any] = {
        "method": method,
        "coordinates": "align_corners" if align_corners else centred if half_pixel else "asymmetric",
        "rounding": "round_prefer_ceil" if align_corners else "floor",
    }
    if method == "cubic":
        options.update(
            subpixels=CUBIC_TABLE, exclude_outside=half_pixel, cubic_coefficient=-0.5 if half_pixel else -0.75
        )
    return ops.resize(x, size, axes=(-3, -2), **options)


def outlined(x: Variable, boxes: Variable, colors: Variable | None) -> Any:
    """Draws boxes, without `colors` in those of a fixed palette."""
    if colors is None or 0 in (colors.shape or ()):
        palette = np.pad(np.array(_PALETTE), [(0, 0), (0, 1)], constant_values=1).astype(x.dtype)
        table = ops.where(ops.equal(ops.size(x, -1), 1), np.ones_like(palette), palette)  # white on grey images
    else:  # channels that a colour leaves out are 1
        opaque = ops.broadcast_to(np.ones((), x.dtype), (ops.size(colors, 0), 4))
        table = ops.concatenate([ops.cast(colors, x.dtype), opaque], 1)
    return ops.draw_bounding_boxes(x, boxes, table)


def patches(x: Variable, window: Sequence[int], **options: Any) -> Any:
    """Each window of an image with its channels last, flat, in the place of the channels."""
    count = len(window)
    columns = ops.im2col(ops.moveaxis(x, -1, 1), window, **options)
    columns = ops.transpose(columns, (0, *range(2 + count, 2 + 2 * count), *range(2, 2 + count), 1))
    return ops.reshape(columns, (ops.shape(columns)[: 1 + count], ops.size(columns, range(1 + count, 2 + 2 * count))))


def every_step(step: Callable[..., Any], projected: Variable, hidden: Variable, cell: Variable) -> Any:
    """All that each step works out, where `ops.lstm` keeps the outputs alone."""

    def advance(states: Any, now: Variable) -> Any:
        result = step(now, *states)
        return (result.hidden, result.cell), tuple(result)

    return ops.scan(advance, (hidden, cell), projected)[1]


def with_forget_bias(bias: Variable, forget_bias: float) -> Any:
    admit, forget, candidate, emit = pieces(bias, 4)
    return ops.concatenate([admit, forget + forget_bias, candidate, emit])


def block_lstm(
    x: Variable,
    cell: Variable,
    hidden: Variable,
    weights: Variable,
    peepholes: Sequence[Variable],
    bias: Variable,
    *,
    forget_bias: float,
    clip: float,
    candidate_first: bool = True,
) -> list[Any]:
    """One step, or all of a (time, batch, features) sequence. One matrix serves the input and the state."""
    if candidate_first:
        weights, bias = (ops.concatenate([pieces(item, 4)[at] for at in (0, 2, 1, 3)], -1) for item in (weights, bias))
    features = ops.size(x, -1)
    unit = LstmUnit(
        weights[features:], ops.concatenate(peepholes) if peepholes else None, cell_clip=clip if clip > 0 else None
    )
    projected = ops.linear(x, weights[:features], with_forget_bias(bias, forget_bias))
    results = unit(projected, hidden, cell) if rank(x) == 2 else every_step(unit, projected, hidden, cell)
    admit, forget, candidate, emit, cell, squashed, hidden = results
    return [admit, cell, forget, emit, candidate, squashed, hidden]


def block_gru(x: Variable, hidden: Variable, *learned: Variable) -> Any:
    """`learned` holds the weights of the gates and of the candidate, and then their biases."""
    weights, bias, features = ops.concatenate(learned[:2], 1), ops.concatenate(learned[2:]), ops.size(x, 1)
    return gru_unit(weights[features:], reset_after=False)(ops.linear(x, weights[:features], bias), hidden)
