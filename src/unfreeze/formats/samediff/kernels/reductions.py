"""Reductions, distances, scans, clipping by norm and merges."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.types import normalize_axes
from unfreeze.core.variable import Variable, rank, trace_of, type_of
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.samediff.kernels.elementwise import EPSILON, Function, matches
from unfreeze.formats.samediff.promotion import alike, as_float
from unfreeze.formats.samediff.settings import reduced_axes, scalar_from
from unfreeze.formats.samediff.table import B, D, I, Is, MaybeT, T, backward, dtype_of, kernel, pull_back


def _reduction(name: str, reduce: Function) -> Function:
    @kernel(name)
    def apply(x: Variable, axes: Variable | None = None, *, listed: Is = (), keep: B = False, keep_t: T = 0.0) -> Any:
        return reduce(x, reduced_axes(axes, listed), keep or bool(keep_t))

    return apply


def _backward(name: str, forward: Function, operands: int = 1) -> None:
    """Unlike other `_bp` ops, these take the axes after the cotangent."""

    @kernel(name, arguments_of=forward)
    def derived(*inputs: Variable, **arguments: Any) -> Any:
        if len(inputs) - operands not in (1, 2):
            raise OpError(f"expected {operands} operands, a gradient and perhaps axes, got {len(inputs)} inputs")
        cotangent, *axes = inputs[operands:]
        return pull_back(lambda *items: forward(*items, *axes, **arguments), inputs[:operands], [cotangent])


def _of(prepare: Function, reduce: Function) -> Function:
    return lambda x, *where: reduce(prepare(x), *where)


def _then(reduce: Function, finish: Function) -> Function:
    return lambda *arguments: finish(reduce(*arguments))


def _norm(order: float) -> Function:
    return _of(as_float, functools.partial(ops.norm, ord=order))


def _is_zero(x: Variable) -> Any:
    return ~ops.cast(x, dtypes.BOOL)


_WITH_BACKWARD: dict[str, Function] = {
    "reduce_sum": ops.sum,
    "reduce_prod": ops.prod,
    "reduce_max": ops.max,
    "reduce_min": ops.min,
    "reduce_mean": _of(as_float, ops.mean),
    "reduce_norm1": _norm(1),
    "reduce_norm2": _norm(2),
    "reduce_norm_max": _norm(math.inf),
    "reduce_sqnorm": _of(as_float, _of(ops.square, ops.sum)),
}
for _name, _reduce in _WITH_BACKWARD.items():
    _backward(f"{_name}_bp", _reduction(_name, _reduce))

_REDUCTIONS: dict[str, Function] = {
    "reduce_logsumexp": _of(as_float, ops.logsumexp),
    "reduce_normmax": _norm(math.inf),
    "amax": _of(abs, ops.max),
    "amin": _of(abs, ops.min),
    "asum": _of(abs, ops.sum),
    "amean": _of(as_float, _of(abs, ops.mean)),
    "entropy": ops.entropy,
    "logentropy": _then(ops.entropy, ops.log),
    "shannonentropy": _then(ops.entropy, lambda nats: nats / math.log(2)),
    "all": _of(lambda x: as_dtype(x, dtypes.BOOL), ops.all),
    "any": _of(lambda x: as_dtype(x, dtypes.BOOL), ops.any),
    "hasinf": _of(as_float, _of(ops.isinf, ops.any)),
    "hasnan": _of(as_float, _of(ops.isnan, ops.any)),
    "countNonZero": ops.count_nonzero,
    "countZero": _of(_is_zero, ops.count_nonzero),
    "moments": _of(as_float, ops.moments),
}
for _name, _reduce in _REDUCTIONS.items():
    _reduction(_name, _reduce)


def _spread(name: str, reduce: Function, corrected_by_default: bool) -> Function:
    @kernel(name)
    def apply(
        x: Variable,
        axes: Variable | None = None,
        *,
        listed: Is = (),
        keep: B = False,
        corrected: B = corrected_by_default,
        keep_t: T = 0.0,
        corrected_t: T = 0.0,
    ) -> Any:
        return reduce(
            as_float(x), reduced_axes(axes, listed), keep or bool(keep_t), ddof=int(corrected or bool(corrected_t))
        )

    return apply


_backward("reduce_variance_bp", _spread("reduce_variance", ops.var, False))
_backward("reduce_stdev_bp", _spread("reduce_stdev", ops.std, False))
_spread("var", ops.var, True)
_spread("std", ops.std, True)


def _distance(name: str, reduce: Function) -> Function:
    @kernel(name)
    def apply(x: Variable, y: Variable, axes: Variable | None = None, *, listed: Is = (), keep: B = False) -> Any:
        return reduce(*map(as_float, alike(x, y)), reduced_axes(axes, listed), keep)

    return apply


def _dot(x: Variable, y: Variable, *where: Any) -> Any:
    return ops.sum(x * y, *where)


def _reduce_dot(
    x: Variable, y: Variable, axes: Variable | None = None, *, listed: Is = (), keep: B = False, keep_t: T = 0.0
) -> Any:
    return _dot(*alike(x, y), reduced_axes(axes, listed), keep or bool(keep_t))


_backward("reduce_dot_bp", _reduce_dot, operands=2)
_distance("dot", _dot)
_distance("euclidean", lambda x, y, *where: ops.norm(x - y, *where))
_distance("manhattan", lambda x, y, *where: ops.sum(abs(x - y), *where))
_distance("cosinesimilarity", ops.cosine_similarity)
_distance("cosinedistance", _then(ops.cosine_similarity, lambda cosine: 1 - cosine))
_distance("hammingdistance", lambda x, y, *where: ops.mean(ops.cast(ops.not_equal(x, y), x.dtype), *where))
_distance(
    "jaccarddistance", lambda x, y, *where: 1 - ops.sum(ops.minimum(x, y), *where) / ops.sum(ops.maximum(x, y), *where)
)


@kernel("equals_with_eps")
def equals_with_eps(
    x: Variable,
    y: Variable,
    axes: Variable | None = None,
    *,
    listed: Is = (),
    keep: B = False,
    first: T = EPSILON,
    second: MaybeT = None,
    eps: MaybeT = None,
) -> Any:
    """The tolerance is the third float, after two that ND4J uses as scratch space, or else the only one."""
    a, b, tolerance = ops.cast(x, dtypes.FLOAT64), ops.cast(y, dtypes.FLOAT64), first if eps is None else eps
    close = ops.isclose(a, b, rtol=0, atol=tolerance) | (abs(a - b) < tolerance * ops.maximum(abs(a), abs(b)))
    return ops.cast(ops.all(close, reduced_axes(axes, listed), keep), as_float(x).dtype)


@kernel("norm")
def norm(x: Variable, axes: Variable | None = None, *, listed: Is = (), mode: T, p: MaybeT = None) -> Any:
    order = {0: 2, 1: 2, 2: 1, 3: 2, 4: math.inf}.get(int(mode), p)
    if order is None:
        raise OpError(f"expected the order of the norm after mode {mode} in t_args")
    return _norm(order)(x, reduced_axes(axes, listed))


def _gathered(x: Variable, axes: Sequence[int] | None) -> tuple[Any, list[int], list[int]]:
    """`x` with `axes` merged into one last axis, then the axes that were kept and those that were merged."""
    merged = sorted(normalize_axes(axes, rank(x)))
    kept = [axis for axis in range(rank(x)) if axis not in merged]
    sizes = [*(ops.size(x, axis) for axis in kept), ops.size(x, merged)]
    return ops.reshape(ops.transpose(x, kept + merged), sizes), kept, merged


def _position(find: Function, x: Variable, axes: Sequence[int] | None, keep: bool) -> Any:
    rows, _, merged = _gathered(x, axes)
    return ops.expand_dims(find(rows, -1), merged) if keep else find(rows, -1)


def _index_reduction(name: str, find: Function) -> None:
    @kernel(name)
    def apply(x: Variable, axes: Variable | None = None, *, listed: Is = (), keep: B = False, dtype: D = None) -> Any:
        found = _position(find, x, reduced_axes(axes, listed), keep)
        return found if dtype is None else ops.cast(found, dtype)


_index_reduction("argmax", ops.argmax)
_index_reduction("argmin", ops.argmin)
_index_reduction("argamax", _of(abs, ops.argmax))
_index_reduction("argamin", _of(abs, ops.argmin))


def _conditional(name: str, reduce: Function) -> None:
    @kernel(name)
    def apply(
        x: Variable, axes: Variable | None = None, *, listed: Is = (), keep: B = False, compare: T, eps: T, mode: T
    ) -> Any:
        return reduce(matches(x, compare, eps, mode), reduced_axes(axes, listed), keep)


_conditional("match_condition", ops.count_nonzero)
_conditional("first_index", functools.partial(_position, ops.first_index))
_conditional("last_index", functools.partial(_position, ops.last_index))


def _scan(name: str, scan: Function) -> None:
    @kernel(name)
    def apply(x: Variable, axes: Variable | None = None, *, exclusive: I = 0, reverse: I = 0, listed: Is = ()) -> Any:
        chosen, direction = reduced_axes(axes, listed), {"exclusive": bool(exclusive), "reverse": bool(reverse)}
        if chosen is not None and len(chosen) == 1:
            return scan(x, chosen[0], **direction)
        rows, kept, merged = _gathered(x, chosen)
        result = ops.reshape(scan(rows, -1, **direction), ops.shape(ops.transpose(x, kept + merged)))
        return ops.transpose(result, np.argsort(kept + merged).tolist())

    backward(f"{name}_bp", apply)


_scan("cumsum", ops.cumsum)
_scan("cumprod", ops.cumprod)


@kernel("sufficient_statistics")
def sufficient_statistics(
    x: Variable, axes: Variable, shift: Variable | None = None, *, keep: I = 0, reported_shift: MaybeT = None
) -> Any:
    """A shift that is an input is subtracted, as in TensorFlow. One among the floats ND4J only hands back."""
    chosen, shifts = reduced_axes(axes, ()), [] if shift is None else [as_dtype(shift, x.dtype)]
    centred = x - shifts[0] if shifts else x
    sums = [ops.sum(item, chosen, bool(keep)) for item in (centred, ops.square(centred))]
    if not shifts and reported_shift is not None:
        shifts = [trace_of(x).literal(np.array(reported_shift).astype(x.dtype))]
    return [ops.cast(ops.size(x, chosen), x.dtype), *sums, *map(ops.identity, shifts)]


@kernel("normalize_moments")
def normalize_moments(count: Variable, total: Variable, squares: Variable, *, shift: T = 0.0) -> Any:
    total = as_float(total)
    count = as_dtype(count, total.dtype)
    mean = total / count
    return mean + shift, as_dtype(squares, total.dtype) / count - ops.square(mean)


@kernel("zero_fraction")
def zero_fraction(x: Variable) -> Any:
    return ops.mean(ops.cast(_is_zero(x), as_float(x).dtype))


def _ordered(name: str, compare: Function) -> None:
    kernel(name)(lambda x: ops.all(compare(ops.reshape(x, -1)[:-1], ops.reshape(x, -1)[1:])))


_ordered("is_non_decreasing", ops.less_equal)
_ordered("is_strictly_increasing", ops.less)


@kernel("is_numeric_tensor")
def is_numeric_tensor(x: Variable) -> Any:
    return np.array(dtypes.kind(x.dtype) in "iufc")


def _clipping(name: str, per_element: bool) -> None:
    @kernel(name)
    def apply(x: Variable, limit: Variable | None = None, *, listed: Is = (), clip_norm: MaybeT = None) -> Any:
        axes, bound = reduced_axes(None, listed), as_dtype(scalar_from(limit, clip_norm), x.dtype)
        return ops.clip_by_norm(x, ops.cast(ops.size(x, axes), x.dtype) * bound if per_element else bound, axes)

    backward(f"{name}_bp", apply, outputs=1)


_clipping("clipbynorm", per_element=False)
_clipping("clipbyavgnorm", per_element=True)


@kernel("clip_by_global_norm")
def clip_by_global_norm(first: Variable, *others: Variable, clip_norm: T) -> Any:
    total = ops.norm(ops.stack([as_dtype(ops.norm(item), first.dtype) for item in (first, *others)]))
    factor = ops.where(total <= clip_norm, 1, ops.divide_no_nan(clip_norm, total))
    return [*(item * as_dtype(factor, item.dtype) for item in (first, *others)), total]


def _same_dtype(first: Variable, others: Sequence[Variable]) -> list[Any]:
    return [ops.identity(first), *(as_dtype(item, first.dtype) for item in others)]


@kernel("mergeadd")
def merge_add(first: Variable, *others: Variable) -> Any:
    return functools.reduce(ops.add, _same_dtype(first, others))


@kernel("mergeavg")
def merge_average(first: Variable, *others: Variable) -> Any:
    return merge_add(as_float(first), *others) / (1 + len(others))


@kernel("mergemax")
def merge_max(first: Variable, *others: Variable) -> Any:
    return ops.max(ops.stack(_same_dtype(first, others)), 0)


backward("mergeadd_bp", merge_add)
backward("mergeavg_bp", merge_average)
backward("mergemax_bp", merge_max)


@kernel("mergemaxindex")
def merge_max_index(first: Variable, *others: Variable, number: I = 9) -> Any:
    return ops.cast(ops.argmax(ops.stack(_same_dtype(first, others)), 0), dtype_of(number))


_HASH_BLOCK = 32


def _hash_rows(rows: Variable, width: int) -> Any:
    """Java's `31 * hash + item`, from 1, along each row."""
    powers = np.array([pow(31, power, 2**64) for power in range(width, -1, -1)], np.uint64).view(np.int64)
    return ops.sum(ops.reshape(rows, (-1, width)) * powers[1:], 1) + powers[0]


@kernel("hashcode")
def hashcode(x: Variable) -> Any:
    """Hashes blocks of 32 elements, then blocks of those hashes, until one is left."""
    if (shape := type_of(x).static_shape) is None:
        raise OpError(f"expected a tensor of fixed shape, got {type_of(x)}")
    count = math.prod(shape)
    assumptions.require_at_least(count, 1, "the number of elements")
    if dtypes.is_float(x.dtype):
        x = ops.bitcast(x, "int64") if x.dtype == dtypes.FLOAT64 else ops.bitcast(ops.cast(x, "float32"), "int32")
    level = ops.reshape(ops.cast(x, dtypes.INT64), -1)
    while True:
        blocks, rest = divmod(count, _HASH_BLOCK)
        parts = [_hash_rows(level[: count - rest], _HASH_BLOCK)] if blocks else []
        parts += [_hash_rows(level[count - rest :], rest)] if rest else []
        level, count = ops.concatenate(parts), blocks + bool(rest)
        if count == 1:
            return ops.reshape(level, ())
