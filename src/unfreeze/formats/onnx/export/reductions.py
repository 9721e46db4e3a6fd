"""Reductions, running totals, sorting and searching."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.registry import OPS
from unfreeze.core.types import TensorType, normalize_axes, normalize_axis
from unfreeze.core.variable import Variable, rank, sizes_of
from unfreeze.formats.importing.conversions import as_dtype, int64
from unfreeze.formats.onnx.export.target import RULES, Target, fresh_sizes, rule, vector
from unfreeze.formats.onnx.names import takes_axes_as_input


def with_axes(target: Target, op_type: str, x: Variable, axis: Any, **attributes: Any) -> Any:
    axes = None if axis is None else [axis] if isinstance(axis, int) else list(axis)
    if axes == []:
        return x
    if axes and op_type.startswith("Reduce") and x.shape is not None:
        axes = list(normalize_axes(axes, rank(x)))  # ONNX Runtime mistakes negative axes of empty tensors
    if axes and takes_axes_as_input(op_type, target.opset):
        return target.emit(op_type, x, np.array(axes, np.int64), **attributes)
    return target.emit(op_type, x, axes=axes, **attributes)


def _signed_order(x: Variable) -> Any:
    """Runtimes order no uint64. This int64 is ordered alike."""
    return ops.cast(x + 2**63, dtypes.INT64) if x.dtype == np.uint64 else x


def _reduce(op_type: str, target: Target, x: Variable, axis: Any, keepdims: bool) -> Any:
    if x.shape == ():
        return x
    if op_type == "ReduceMean" and 0 in (x.shape or ()):
        return None
    if op_type in ("ReduceMax", "ReduceMin") and not dtypes.is_float(x.dtype):
        extreme = ops.max if op_type == "ReduceMax" else ops.min
        if x.dtype == np.uint64:
            return ops.cast(extreme(_signed_order(x), axis, keepdims), x.dtype) + 2**63
        if x.dtype.itemsize < 4 or x.dtype == np.uint32:  # with no elements, the wider dtype's limit is too far out
            found = extreme(int64(x) if x.dtype == np.uint32 else ops.cast(x, dtypes.INT32), axis, keepdims)
            return ops.cast(ops.clip(found, int(dtypes.lowest(x.dtype)), int(dtypes.highest(x.dtype))), x.dtype)
    result = with_axes(target, op_type, x, axis, keepdims=int(keepdims))
    if op_type in ("ReduceMax", "ReduceMin") and dtypes.is_float(x.dtype):  # runtimes may skip a NaN
        return ops.where(ops.any(ops.isnan(x), axis, keepdims), np.nan, result)
    return result


RULES.update(
    {name: functools.partial(_reduce, f"Reduce{name.title()}") for name in ("sum", "mean", "max", "min", "prod")}
)


def _position(op_type: str, target: Target, x: Variable, axis: int | None, keepdims: bool) -> Any:
    if axis is None:
        flat = OPS[op_type.lower()](ops.reshape(x, (-1,)), 0)
        return ops.expand_dims(flat, range(rank(x))) if keepdims else flat
    axis = axis if x.shape is None else normalize_axis(axis, rank(x))
    place = target.emit(op_type, _signed_order(x), axis=axis, keepdims=int(keepdims))
    if not dtypes.is_float(x.dtype):
        return place
    is_nan = ops.cast(ops.isnan(x), "uint8")  # runtimes may skip a NaN
    return ops.where(ops.max(is_nan, axis, keepdims) > 0, ops.argmax(is_nan, axis, keepdims), place)


RULES.update(argmax=functools.partial(_position, "ArgMax"), argmin=functools.partial(_position, "ArgMin"))


@rule("sum_like")
def _sum_like(target: Target, x: Variable, like: Variable) -> Any:
    x = ops.sum(x, range(rank(x) - rank(like)))
    differing = [axis for axis, size in enumerate(sizes_of(like)) if size != sizes_of(x)[axis]]
    if all(isinstance(sizes_of(like)[axis], int) for axis in differing):
        return ops.sum(x, [axis for axis in differing if sizes_of(like)[axis] == 1], keepdims=True)
    target.require(13)
    axes = ops.argwhere(ops.equal(ops.shape(like), 1))[:, 0]
    return target.emit("ReduceSum", x, axes, keepdims=1, noop_with_empty_axes=1)


@rule("cumsum")
def _cumsum(target: Target, x: Variable, axis: int, exclusive: bool, reverse: bool) -> Any:
    return target.emit("CumSum", x, np.int64(axis), exclusive=int(exclusive), reverse=int(reverse))


def _running(step: Callable[..., Any], start: int, rows: Sequence[Any], axis: int, reverse: bool) -> Any:
    """The state before each row."""
    rows = tuple(ops.moveaxis(item, axis, 0) for item in rows)
    state = ops.broadcast_to(np.array(start, rows[0].dtype), ops.shape(rows[0])[1:])
    _, states = ops.scan(lambda state, row: (step(state, *row), state), state, rows, reverse=reverse)
    return ops.moveaxis(ops.reshape(states, ops.shape(rows[0])), 0, axis)


@rule("cumprod")
def _cumprod(target: Target, x: Variable, axis: int, exclusive: bool, reverse: bool) -> Any:
    before = _running(ops.multiply, 1, [x], axis, reverse)
    return before if exclusive else before * x


@rule("linear_recurrence")
def _linear_recurrence(target: Target, factors: Variable, terms: Variable, axis: int, reverse: bool) -> Any:
    shape = ops.shape(factors + terms)
    rows = [ops.broadcast_to(item, shape) for item in (factors, terms)]
    # The first factor meets the initial 0, which an infinite one would turn into NaN.
    places = ops.expand_dims(ops.iota(shape[axis]), [a for a in range(rank(rows[0])) if a != axis % rank(rows[0])])
    rows[0] = ops.where(ops.equal(places, shape[axis] - 1 if reverse else 0), 0, rows[0])
    return _running(lambda state, factor, term: factor * state + term, 0, rows, axis, reverse)


def _best_places(target: Target, x: Variable, count: Any, axis: int, largest: bool, type: TensorType) -> Variable:
    # NaN has no place in a runtime's order, and would scramble the rest.
    keys = ops.where(ops.isnan(x), np.inf, x) if dtypes.is_float(x.dtype) else _signed_order(x)
    types = [TensorType(keys.dtype, type.sizes), type]
    return target.emit_many("TopK", [keys, vector(count)], types, axis=axis, largest=int(largest))[1]


@rule("argsort")
def _argsort(target: Target, x: Variable, axis: int, descending: bool) -> Any:
    return _best_places(target, x, ops.size(x, axis), axis, descending, target.results[0])


@rule("top_k")
def _top_k(target: Target, x: Variable, k: Variable, axis: int, largest: bool) -> Any:
    places = _best_places(target, x, k, axis, largest, target.results[1])
    return target.emit("GatherElements", x, places, axis=axis), places


@rule("searchsorted")
def _searchsorted(target: Target, ordered: Variable, values: Variable, side: str) -> Any:
    length = ops.size(ordered, -1)

    def halve(_: Any, low: Any, high: Any) -> Any:
        middle = ops.truncate_divide(low + high, 2)
        place = ops.minimum(middle, length - 1)
        met = ops.take(ordered, place) if rank(ordered) == 1 else ops.take_along_axis(ordered, place)
        before = met < values if side == "left" else met <= values
        if dtypes.is_float(values.dtype):
            before = before | (ops.isnan(values) & (~ops.isnan(met) | (side == "right")))
        return ops.where(before & (low < high), middle + 1, low), ops.where(before, high, middle)

    halvings = ops.sum(int64(length >= 2 ** np.arange(62)))
    low = ops.zeros_like(values, dtypes.INT64)
    return target.repeat(halvings, halve, low, low + length)[0]


@rule("repeated_positions")
def _repeated_positions(target: Target, counts: Variable) -> Any:
    counts = int64(target.guarded(ops.reshape(counts, [ops.size(counts)]), counts >= 0))
    return ops.searchsorted(ops.cumsum(counts), ops.iota(ops.sum(counts)), "right")


@rule("true_places")
def _true_places(target: Target, mask: Variable) -> Any:
    if mask.shape == ():
        return ops.argwhere(ops.expand_dims(mask, 0))[:, :0]
    shape = target.results[0].sizes
    return ops.transpose(target.emit("NonZero", mask, type=TensorType(dtypes.INT64, shape and shape[::-1])))


@rule("equal_rows")
def _equal_rows(target: Target, x: Variable, sorted: bool) -> Any:
    keys = _signed_order(x)
    types = [fresh_sizes(keys.dtype, rank(x)), *target.results]
    return target.emit_many("Unique", [keys], types, axis=0 if rank(x) > 1 else None, sorted=int(sorted))[1:]


@rule("invert_permutation")
def _invert_permutation(target: Target, order: Variable) -> Any:
    inverse = ops.argsort(order)
    is_whole = ops.equal(int64(ops.take(order, inverse)), ops.iota(ops.size(order)))
    return as_dtype(target.guarded(inverse, is_whole), order.dtype)


@rule("index_of")
def _index_of(target: Target, x: Variable, keys: Variable) -> Any:
    """Equal elements share a group. This takes no comparison of each element with each key."""
    count = ops.size(keys)
    both = ops.concatenate([keys, ops.reshape(x, [ops.size(x)])])
    if dtypes.is_float(x.dtype):  # NaN has no place in a runtime's order
        both = ops.stack([ops.where(ops.isnan(both), 0, both), ops.cast(ops.isnan(both), x.dtype)], 1)
    _, groups, members = OPS["equal_rows"](both, True)
    last = OPS["combine_rows"](ops.zeros_like(members) - 1, groups[:count], ops.iota(count), "max")
    return ops.reshape(ops.take(last, groups[count:]), ops.shape(x))


@rule("ctc_greedy_decode")
def _ctc_greedy_decode(target: Target, logits: Variable, lengths: Any, blank: int, merge_repeated: bool) -> Any:
    frames, best = ops.iota(ops.size(logits, 1)), ops.argmax(logits, 2)
    live = frames < (ops.size(logits, 1) if lengths is None else ops.expand_dims(int64(lengths), 1))
    kept = live & ops.not_equal(best, blank % ops.size(logits, 2))
    if merge_repeated:
        kept = kept & (ops.equal(frames, 0) | ops.not_equal(best, ops.take(best, frames - 1, 1)))
    labels = ops.take_along_axis(ops.where(kept, best, -1), ops.argsort(int64(~kept), 1), 1)
    return labels, ops.sum(int64(kept), 1), ops.sum(ops.where(live, ops.max(ops.log_softmax(logits, 2), 2), 0), 1)
