"""Lowers matrix products, and with them convolutions, to register tiles over packed panels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from unfreeze.core import dtypes, sizes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.sizes import Size
from unfreeze.engine.compiler import values
from unfreeze.engine.compiler.loops import Buffer, Const, Counter, Expr, Guard, Index, Load, flat_offset, guarded
from unfreeze.engine.compiler.values import Read, Shape, Value


class Tiling(Protocol):
    def tile(self, dtype: DType, rows: Size, columns: Size) -> tuple[int, int]:
        """The rows and columns of the result that one register tile should hold."""


@dataclass
class Panels:
    """A plan: `(..., depth, columns)` is stored as `(..., panel, depth, width)`, padded with zeros."""

    width: int


@dataclass
class Product:
    """A plan: `(*batch, rows, taps * depth)` times `(*batch, taps * depth, columns)`.

    A row of the left operand is contiguous within one tap only, which lets a convolution read its input in place.
    """

    batch: Shape
    rows: Size
    taps: Size
    depth: Size
    columns: Size
    height: int
    width: int
    left: Callable[[Read, Index, Size, Size], list[Expr]]
    """`(read, batch index, tile, k)` -> element `k` of each row of that tile."""
    right: Callable[[Read, Index, Size, Size], Expr]
    """`(read, batch index, panel, k)` -> the first element of row `k` of that panel."""


def aligned_empty(nbytes: int) -> Array:
    """Bytes that start on a cache line."""
    raw = np.empty(nbytes + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + nbytes]


def panels(x: Value, width: int) -> Value:
    if ("panels", width) not in x.derived:
        *batch, depth, columns = x.shape
        shape = (*batch, sizes.ceildiv(columns, width), depth, width)
        packed = (
            Value(x.dtype, shape, (x,), access="moved", plan=Panels(width))
            if x.constant is None
            else _packed(x.constant, width)
        )
        x.derived["panels", width] = packed
    return x.derived["panels", width]


def _packed(array: Array, width: int) -> Value:
    *batch, depth, columns = array.shape
    whole, rest = divmod(columns, width)
    shape = (*batch, whole + bool(rest), depth, width)
    packed = aligned_empty(int(np.prod(shape)) * array.itemsize).view(array.dtype).reshape(shape)
    packed[..., :whole, :, :] = array[..., : whole * width].reshape(*batch, depth, whole, width).swapaxes(-2, -3)
    if rest:
        packed[..., whole, :, :rest], packed[..., whole, :, rest:] = array[..., whole * width :], 0
    return values.leaf(Buffer(array.dtype, shape, "array", packed))


def _views(x: Value) -> list[Value]:
    """`x`, the views under it, and the value that they all show."""
    chain = [x]
    while chain[-1].view and len(chain) < 32:
        chain.append(chain[-1].inputs[0])
    return chain


def _read_through(chain: Sequence[Value], read: Read, index: Index) -> Expr:
    def step(value: Value, position: Index) -> Expr:
        return read(value, position) if value is chain[-1] or value.element is None else value.element(step, position)

    return step(chain[0], index)


def _steps_by_one(chain: Sequence[Value], index: Index, counter: Counter) -> bool:
    """Whether `counter` walks through adjacent elements, inside one run that is either all there or all zero."""
    probe = Buffer(chain[-1].dtype, chain[-1].shape)
    expr = _read_through(
        chain, lambda value, position: Load(value.dtype, probe, flat_offset(position, value.shape)), index
    )
    if isinstance(expr, Guard):
        fixed = not any(counter in sizes.atoms(position) for position, _ in expr.bounds)
        if not (fixed and isinstance(expr.outside, Const) and expr.outside.value == 0):
            return False
        expr = expr.inside
    return isinstance(expr, Load) and sizes.coefficient_of(expr.offset, counter) == 1


def _run_length(chain: Sequence[Value], shape: Shape) -> Size | None:
    """The longest run of adjacent elements that every row of a matrix divides into."""
    outer = tuple(Counter(f"i{axis}", extent).size() for axis, extent in enumerate(shape[:-1]))
    for length in dict.fromkeys([shape[-1], *(value.shape[-1] for value in chain if value.shape)]):
        taps = 1 if length == shape[-1] else sizes.floordiv(shape[-1], length)
        if length != 0 and (length != 1 or taps == 1) and taps * length == shape[-1]:
            tap, depth = Counter("tap", taps).size() if taps != 1 else 0, Counter("depth", length)
            if _steps_by_one(chain, (*outer, tap * length + depth.size()), depth):
                return length
    return None


def matmul(x: Value, y: Value, batch: Shape, tiling: Tiling) -> Value:
    """`x @ y` for operands of rank 2 or more, whose leading axes broadcast to `batch`."""
    if len(y.shape) == 2 and len(x.shape) > 2:
        tall = values.reshape(x, (sizes.product(x.shape[:-1]), x.shape[-1]))
        return values.reshape(matmul(tall, y, (), tiling), (*x.shape[:-1], y.shape[-1]))
    (rows, inner), columns = x.shape[-2:], y.shape[-1]
    if not dtypes.is_float(x.dtype):
        space = (*batch, rows, inner, columns)
        pairs = [values.reshape(x, (*x.shape, 1)), values.reshape(y, (*y.shape[:-2], 1, *y.shape[-2:]))]
        total = values.reduce("add", values.elementwise("multiply", pairs, x.dtype, space), [len(space) - 2])
        return values.reshape(total, (*batch, rows, columns))

    height, width = tiling.tile(x.dtype, rows, columns)
    right = _batched(panels(y, width), batch)
    left = _views(values.broadcast(x, (*batch, rows, inner)))
    depth = _run_length(left, (*batch, rows, inner))
    in_place = depth is not None
    if depth is None:
        swapped = values.transpose(x, (*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2))
        left, depth = _batched(panels(swapped, height), batch), inner

    def read_left(read: Read, at: Index, tile: Size, k: Size) -> list[Expr]:
        if not in_place:
            return [_read_through(left, read, (*at, tile, k, row)) for row in range(height)]
        # A tile that overhangs the matrix computes its last row again.
        last = rows - 1 if rows % height != 0 else None
        wanted = [tile * height + row for row in range(height)]
        return [
            _read_through(left, read, (*at, row if last is None else sizes.minimum(row, last), k)) for row in wanted
        ]

    def read_right(read: Read, at: Index, panel: Size, k: Size) -> Expr:
        return _read_through(right, read, (*at, panel, k, 0))

    plan = Product(
        batch, rows, 1 if depth == inner else inner // depth, depth, columns, height, width, read_left, read_right
    )
    return Value(x.dtype, (*batch, rows, columns), (left[-1], right[-1]), plan=plan)


def _batched(packed: Value, batch: Shape) -> list[Value]:
    return _views(values.broadcast(packed, (*batch, *packed.shape[-3:])))


def panel_element(value: Value, read: Read, index: Index) -> Expr:
    (source,), (*batch, panel, k, lane) = value.inputs, index
    column, columns = panel * value.shape[-1] + lane, source.shape[-1]
    bounds = () if columns % value.shape[-1] == 0 else ((column, columns),)
    return guarded(bounds, read(source, (*batch, k, column)), Const(value.dtype, 0))
