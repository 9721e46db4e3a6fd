"""Fills, ranges, grids, masks and diagonals."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.conversions import as_dtype, as_scalar
from unfreeze.formats.samediff.settings import as_indices, as_sizes, count_from
from unfreeze.formats.samediff.table import (
    B,
    D,
    I,
    Is,
    MaybeI,
    MaybeT,
    T,
    Ts,
    backward,
    dtype_of,
    kernel,
)


@kernel("create")
def create(shape: Variable, *, order: I = 99, number: I = 5) -> Any:
    return ops.zeros(as_sizes(shape), dtype_of(number))


@kernel("fill")
def fill(
    shape: Variable, given: Variable | None = None, *, number: MaybeI = None, value: T = 0.0, dtype: D = None
) -> Any:
    if given is not None:
        return ops.full(as_sizes(shape), as_scalar(given), dtype)
    return ops.full(as_sizes(shape), value, dtype or dtype_of(number or 5))


@kernel("fill_as")
def fill_as(x: Variable, given: Variable | None = None, *, whole: I = 0, value: MaybeT = None) -> Any:
    listed = whole if value is None else value
    return ops.full(ops.shape(x), listed if given is None else as_scalar(given), x.dtype)


@kernel("zeros_as")
def zeros_as(x: Variable, *, dtype: D = None) -> Any:
    return ops.zeros_like(x, dtype)


@kernel("ones_as")
def ones_as(x: Variable, *, dtype: D = None) -> Any:
    return ops.ones_like(x, dtype)


@kernel("range")
def arange(*given: Variable, wholes: Is = (), fractions: Ts = (), dtype: D = None) -> Any:
    if given:
        common = np.result_type(*(item.dtype for item in given))
        return as_dtype(ops.arange(*(as_dtype(as_scalar(item), common) for item in given[:3])), dtype or given[0].dtype)
    if not wholes and not fractions:
        raise OpError("expected start, limit and delta as inputs, i_args or t_args")
    whole = dtypes.INT32 if all(abs(bound) < 2**31 for bound in wholes) else dtypes.INT64
    return ops.cast(ops.arange(*(wholes or fractions)[:3]), dtype or (whole if wholes else dtypes.FLOAT32))


@kernel("lin_space")
def lin_space(*given: Variable, count: MaybeI = None, bounds: Ts = (), is_end: B = True, dtype: D = None) -> Any:
    """The second number is the end, or without `is_end` the step."""
    if len(given or bounds) < 2:
        raise OpError("expected a start and an end or step, as inputs or t_args")
    start, second = [ops.cast(as_scalar(item), dtypes.FLOAT64) for item in given[:2]] or bounds[:2]
    length = count_from(given[2] if len(given) > 2 else None, count, "the number of elements")
    if is_end:
        values = ops.linspace(start, second, length)
    else:
        values = ops.cast(ops.iota(length), dtypes.FLOAT64) * second + start
    return ops.cast(values, given[0].dtype if given else dtype or dtypes.FLOAT32)


@kernel("linspace_random")
def linspace_random(shape: Variable, *, start: T, stop: T, step: T = 0.0, dtype: D = None) -> Any:
    count = ops.size(ops.zeros(as_sizes(shape), "bool"))
    values = ops.cast(ops.iota(count), dtypes.FLOAT64) * step + start if step else ops.linspace(start, stop, count)
    return ops.reshape(ops.cast(values, dtype or dtypes.FLOAT32), as_sizes(shape))


@kernel("meshgrid")
def meshgrid(first: Variable, *others: Variable, cartesian: I = 1) -> Any:
    return ops.meshgrid([as_dtype(x, first.dtype) for x in (first, *others)], "xy" if cartesian else "ij")


@kernel("onehot")
def onehot(
    indices: Variable,
    given: Variable | None = None,
    *levels: Variable,
    axis: I = -1,
    depth: MaybeI = None,
    on: T = 1.0,
    off: T = 0.0,
    dtype: D = None,
) -> Any:
    hot = ops.one_hot(as_indices(indices), count_from(given, None, "depth") if depth is None else depth, axis, "bool")
    values = [*map(as_scalar, levels[:2]), *(np.array(on), np.array(off))[len(levels) :]]
    return ops.where(hot, *(as_dtype(value, dtype or dtypes.FLOAT32) for value in values))


@kernel("sequence_mask")
def sequence_mask(lengths: Variable, given: Variable | None = None, *, settings: Is = (), dtype: D = None) -> Any:
    """ND4J widens the mask to the largest length, where TensorFlow cuts it off."""
    least, *numbers = (settings or (0,)) if given is None else (as_dtype(as_scalar(given), dtypes.INT64), *settings)
    lengths = as_dtype(lengths, dtypes.INT64)
    width = ops.maximum(ops.max(lengths), least)
    return ops.sequence_mask(lengths, width, dtype or (dtype_of(numbers[0]) if numbers else dtypes.BOOL))


@kernel("eye")
def eye(*given: Variable, listed: Is = (), number: T = 5.0) -> Any:
    sizes: list[Any] = [size for item in given for size in as_sizes(item)] or list(listed)
    if not given and sizes and -sizes[0] in (ord("c"), ord("f")):
        del sizes[0]
    if not sizes:
        raise OpError("expected the number of rows as an input or among the i_args")
    rows, columns, *batch = sizes * 2 if len(sizes) == 1 else sizes
    return ops.broadcast_to(ops.eye(rows, columns, dtype=dtype_of(int(number))), [*batch, rows, columns])


@kernel("tri")
def tri(*, rows: I, columns: MaybeI = None, offset: I = 0, dtype: D = None) -> Any:
    return ops.tri(rows, columns, offset, dtype or dtypes.FLOAT32)


@kernel("triu")
def triu(x: Variable, *, offset: I = 0) -> Any:
    return ops.triu(ops.broadcast_to(x, [ops.size(x)] * 2) if rank(x) == 1 else x, offset)


backward("triu_bp", triu)


@kernel("matrix_band_part")
def matrix_band_part(
    x: Variable,
    lower: Variable | None = None,
    upper: Variable | None = None,
    *,
    below: MaybeI = None,
    above: MaybeI = None,
) -> Any:
    return ops.band_part(x, count_from(lower, below, "minLower"), count_from(upper, above, "maxUpper"))


@kernel("diag")
def diag(x: Variable) -> Any:
    return borrowed.diagonal_tensor(x)


@kernel("diag_part")
def diag_part(x: Variable) -> Any:
    return borrowed.tensor_diagonal(x)


@kernel("matrix_diag")
def matrix_diag(x: Variable) -> Any:
    return ops.diag_embed(x)


@kernel("matrix_diag_part")
def matrix_diag_part(x: Variable) -> Any:
    return ops.diagonal(x)


@kernel("matrix_set_diag")
def matrix_set_diag(x: Variable, values: Variable) -> Any:
    return ops.set_diagonal(x, as_dtype(values, x.dtype))


@kernel("trace")
def trace(x: Variable) -> Any:
    return ops.sum(ops.diagonal(x), -1)
