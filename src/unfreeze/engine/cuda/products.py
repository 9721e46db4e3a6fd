"""Lowers matrix products: to cuBLAS where the operands are strided matrices, and to an implicit GEMM for windows."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unfreeze.core import dtypes, sizes
from unfreeze.core.sizes import Size
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Apply, Buffer, Const, Counter, Expr, Index, Load, flat_offset, guarded
from unfreeze.engine.compiler.ir.plans import Product
from unfreeze.engine.compiler.ir.values import Cost, Plan, Read, Shape, Value
from unfreeze.engine.compiler.rules import products
from unfreeze.engine.compiler.rules.products import read_through, swapped, views
from unfreeze.engine.compiler.rules.registry import Site
from unfreeze.engine.cuda.implicit_gemm import HEIGHT, WIDTH
from unfreeze.engine.cuda.launches import typical
from unfreeze.engine.device import Precision

BFLOAT16_BITS = np.dtype(np.uint16)
_BLOCKS_WANTED, _SHORTEST_PART = 512, 512


class Matrices(NamedTuple):
    """Row-major matrices, or their transposes, evenly spaced in one buffer. All distances count elements."""

    start: Size
    transposed: bool
    row_stride: Size
    batch_stride: Size


@dataclass
class Gemm(Plan):
    """The product of the two inputs, by cuBLAS."""

    kind = "product"

    count: Size
    rows: Size
    depth: Size
    columns: Size
    left: Matrices
    right: Matrices

    @property
    def operations(self) -> Size:
        return 2 * self.count * self.rows * self.depth * self.columns


def _has_windows(x: Value) -> bool:
    return any(item.view and item.view[0] == "windows" for item in views(x))


def _as_matrices(x: Value, batch: Shape) -> Matrices | None:
    """Where the elements of `x`, broadcast to `batch`, lie in the value that it shows, if they lie evenly."""
    chain = views(values.broadcast(x, (*batch, *x.shape[-2:])))
    counters = [Counter(f"m{axis}", extent) for axis, extent in enumerate(chain[0].shape)]
    probe = Buffer(x.dtype, chain[-1].shape)
    index = tuple(0 if counter.extent == 1 else counter.size() for counter in counters)
    load = read_through(chain, lambda value, at: Load(value.dtype, probe, flat_offset(at, value.shape)), index)
    if not isinstance(load, Load):
        return None
    strides: list[Size] = []
    for counter in counters:
        stride = sizes.coefficient_of(load.offset, counter)
        if stride is None or not sizes.atoms(stride).isdisjoint(counters) or not sizes.is_nonnegative(stride):
            return None
        strides.append(stride)
    *outer, down, across = strides
    steps = [(stride, extent) for stride, extent in zip(outer, batch, strict=True) if extent != 1]
    if any(stride != inner * extent for (stride, _), (inner, extent) in itertools.pairwise(steps)):
        return None
    start, (rows, columns) = sizes.substitute(load.offset, dict.fromkeys(counters, 0)), x.shape[-2:]
    for transposed, count, length, apart, step in (
        (False, rows, columns, down, across),
        (True, columns, rows, across, down),
    ):
        apart = length if count == 1 else apart
        if (step == 1 or length == 1) and sizes.is_nonnegative(apart - length):
            return Matrices(start, transposed, apart, steps[-1][0] if steps else 0)
    return None


def _narrowed(x: Value) -> Value:
    if x.constant is not None and x.buffer is not None:
        return values.constant(x.constant.astype(dtypes.as_dtype("bfloat16")).view(BFLOAT16_BITS))
    return Value(BFLOAT16_BITS, x.shape, (x,), lambda read, at: Apply(BFLOAT16_BITS, "to_bfloat16", (read(x, at),)))


def _stored(x: Value, narrow: bool) -> Value:
    """`x` in memory, and if `narrow` in bfloat16."""
    if not narrow:
        x.cost = Cost.STORED
        return x
    if "bfloat16" not in x.derived:
        x.derived["bfloat16"] = _narrowed(x)
    return x.derived["bfloat16"]


def _gathered(x: Value, batch: Shape, narrow: bool) -> tuple[Value, Matrices]:
    """A copy of `x`. A matrix and its transpose share one, in the order that reads neighbouring elements."""
    transposed = x.view is not None and x.view[0] == "transpose" and x.view[1][-2] > x.view[1][-1]
    x = swapped(x) if transposed else x
    x = values.broadcast(x, (*batch, *x.shape[-2:]))
    if _has_windows(x):  # several times its source, so it is made just before each use instead of being kept
        copy = _narrowed(x) if narrow else values.copy(x)
        copy.starts_group = True
    else:
        copy = _stored(x, True) if narrow else x.derived.setdefault("gathered", values.copy(x))
    return copy, Matrices(0, transposed, x.shape[-1], sizes.product(x.shape[-2:]))


def _operand(x: Value, batch: Shape, narrow: bool) -> tuple[Value, Matrices]:
    if (matrices := _as_matrices(x, batch)) is None:
        return _gathered(x, batch, narrow)
    return _stored(views(values.broadcast(x, (*batch, *x.shape[-2:])))[-1], narrow), matrices


def _by_cublas(x: Value, y: Value, batch: Shape, narrow: bool) -> Value:
    (left, in_left), (right, in_right) = (_operand(item, batch, narrow) for item in (x, y))
    (rows, depth), columns = x.shape[-2:], y.shape[-1]
    plan = Gemm(sizes.product(batch), rows, depth, columns, in_left, in_right)
    return Value(x.dtype, (*batch, rows, columns), (left, right), plan=plan)


def _parts(batch: Shape, rows: Size, depth: Size, columns: Size) -> int:
    """Into how many parts to cut the depth. A weight's gradient has few tiles, and sums over every pixel."""
    tiles = sizes.product((*batch, sizes.ceildiv(rows, HEIGHT), sizes.ceildiv(columns, WIDTH)))
    if not isinstance(tiles, int):
        return 1
    return max(min(_BLOCKS_WANTED // max(tiles, 1), typical(depth, {}) // _SHORTEST_PART), 1)


def _implicit(x: Value, y: Value, batch: Shape) -> Value:
    def chain(item: Value) -> Sequence[Value]:
        if not _has_windows(item) and _as_matrices(item, batch) is None:
            item = item.derived.setdefault("gathered", values.copy(item))
        return views(values.broadcast(item, (*batch, *item.shape[-2:])))

    left, right, (rows, depth), columns = chain(x), chain(y), x.shape[-2:], y.shape[-1]
    parts = _parts(batch, rows, depth, columns)
    share = sizes.ceildiv(depth, parts)

    def element(read: Read, at: Index, k: Size, place: Size, of_left: bool) -> Expr:
        k = k if parts == 1 else k + at[0] * share
        index = (*at[1:], place, k) if of_left else (*at[1:], k, place)
        return guarded(((k, depth),), read_through(left if of_left else right, read, index), Const(x.dtype, 0))

    plan = Product(
        batch=(parts, *batch),
        rows=rows,
        taps=1,
        depth=share,
        columns=columns,
        height=1,
        width=1,
        left=lambda read, at, row, k: [element(read, at, k, row, True)],
        right=lambda read, at, k, column: element(read, at, k, column, False),
        right_is_packed=False,
    )
    product = Value(x.dtype, (parts, *batch, rows, columns), (left[-1], right[-1]), plan=plan)
    return values.reshape(values.reduce("add", product, [0]), (*batch, rows, columns))


def matmul(site: Site, x: Value, y: Value, batch: Shape, precision: Precision) -> Value:
    """`x @ y` for operands of rank 2 or more, whose leading axes broadcast to `batch`."""
    if not dtypes.is_float(x.dtype):
        return products.matmul(x, y, batch, site.tiling)  # a reduction, which asks nothing of the tiling
    if len(y.shape) == 2 and len(x.shape) > 2:
        tall = values.reshape(x, (sizes.product(x.shape[:-1]), x.shape[-1]))
        return values.reshape(matmul(site, tall, y, (), precision), (*x.shape[:-1], y.shape[-1]))
    exact = precision == "float32" or x.dtype != dtypes.FLOAT32
    # Tensor cores are reached through cuBLAS only, and repay writing the windows out.
    if exact and any(_has_windows(item) and _as_matrices(item, batch) is None for item in (x, y)):
        return _implicit(x, y, batch)
    product = _by_cublas(x, y, batch, narrow=precision == "bfloat16" and not exact)
    assert isinstance(product.plan, Gemm)
    if not batch and product.plan.left.transposed:  # a weight's gradient, which may be wanted either way round
        product.transposed = lambda: matmul(site, swapped(y), swapped(x), (), precision)
    return product
