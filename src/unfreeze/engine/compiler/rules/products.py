"""Lowers matrix products, and with them convolutions, to register tiles over packed panels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.mapped import aligned_bytes
from unfreeze.core.sizes import Size
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Buffer, Const, Counter, Expr, Guard, Index, Load, flat_offset, rewrite
from unfreeze.engine.compiler.ir.plans import Panels, Product
from unfreeze.engine.compiler.ir.references import derive_once
from unfreeze.engine.compiler.ir.values import Read, Shape, Value
from unfreeze.engine.compiler.rules import rewrites
from unfreeze.engine.compiler.rules.registry import Site, Tiling

_FEW_ROWS = 512


class Right(NamedTuple):
    """How a product reads its right operand; see `Product`."""

    read: Callable[[Read, Index, Size, Size], Expr]
    sources: tuple[Value, ...]
    is_packed: bool = False
    widen: Callable[[Read, Index, Size, Size], Expr] | None = None
    run: int = 1


def lower_matmul(site: Site, x: Value, y: Value, multiply: Callable[[Value, Value, values.Shape], Value]) -> Value:
    """`multiply` gets operands of rank 2 or more, and the shape that their leading axes broadcast to."""
    batch = site.result.shape[: max(len(x.shape), len(y.shape), 2) - 2]
    x = values.reshape(x, (1, *x.shape)) if len(x.shape) == 1 else x
    y = values.reshape(y, (*y.shape, 1)) if len(y.shape) == 1 else y
    return values.reshape(multiply(x, y, batch), site.result.shape)


def panels(x: Value, width: int) -> Value:
    if ("panels", width) not in x.derived:
        *batch, depth, columns = x.shape
        shape = (*batch, sizes.ceildiv(columns, width), depth, width)
        packed = (
            Value(x.dtype, shape, (x,), access="moved", plan=Panels(width))
            if x.constant is None
            else values.leaf(Buffer(x.dtype, shape, "array", derive_once(_packed, x.constant, width)))
        )
        x.derived["panels", width] = packed
    return x.derived["panels", width]


def _packed(array: Array, width: int) -> Array:
    *batch, depth, columns = array.shape
    whole, rest = divmod(columns, width)
    shape = (*batch, whole + bool(rest), depth, width)
    packed = aligned_bytes(int(np.prod(shape)) * array.itemsize).view(array.dtype).reshape(shape)
    packed[..., :whole, :, :] = array[..., : whole * width].reshape(*batch, depth, whole, width).swapaxes(-2, -3)
    if rest:
        packed[..., whole, :, :rest], packed[..., whole, :, rest:] = array[..., whole * width :], 0
    return packed


def views(x: Value) -> list[Value]:
    """`x`, the views under it, and the value that they all show."""
    chain = [x]
    while chain[-1].view and len(chain) < 32:
        chain.append(chain[-1].inputs[0])
    return chain


def read_through(chain: Sequence[Value], read: Read, index: Index) -> Expr:
    def step(value: Value, position: Index) -> Expr:
        return read(value, position) if value is chain[-1] or value.element is None else value.element(step, position)

    return step(chain[0], index)


def _steps_evenly(chain: Sequence[Value], index: Index, counter: Counter, any_step: bool) -> bool:
    """Whether `counter` walks through adjacent elements, inside one run that is either all there or all zero."""
    probe = Buffer(chain[-1].dtype, chain[-1].shape)
    expr = read_through(
        chain, lambda value, position: Load(value.dtype, probe, flat_offset(position, value.shape)), index
    )
    if isinstance(expr, Guard):
        fixed = not any(counter in sizes.atoms(position) for position, _ in expr.bounds)
        if not (fixed and isinstance(expr.outside, Const) and expr.outside.value == 0):
            return False
        expr = expr.inside
        any_step = False
    step = sizes.coefficient_of(expr.offset, counter) if isinstance(expr, Load) else None
    return step == 1 or (any_step and step is not None)


def _row_counters(shape: Shape) -> list[Counter]:
    return [Counter(f"row{axis}", extent) for axis, extent in enumerate(shape[:-1])]


def _run_length(chain: Sequence[Value], shape: Shape, any_step: bool) -> Size | None:
    """The longest run of adjacent elements that every row of a matrix divides into.

    With `any_step`, for the small matrices of a batch, evenly spaced elements will do.
    """
    outer = tuple(counter.size() for counter in _row_counters(shape))
    tails = (sizes.product(value.shape[-count:]) for count in (2, 1) for value in chain if value.shape)
    for length in dict.fromkeys([shape[-1], *tails]):
        taps = 1 if length == shape[-1] else sizes.floordiv(shape[-1], length)
        if length != 0 and (length != 1 or taps == 1) and taps * length == shape[-1]:
            tap, depth = Counter("tap", taps).size() if taps != 1 else 0, Counter("depth", length)
            if _steps_evenly(chain, (*outer, tap * length + depth.size()), depth, any_step):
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
        total = rewrites.reduce("add", rewrites.elementwise("multiply", pairs, x.dtype, space), [len(space) - 2])
        return values.reshape(total, (*batch, rows, columns))

    tile = tiling.tile(x.dtype, rows, columns)
    # Panels that only one task will use are packed by that task, and never leave its cache.
    is_shared = _is_long(rows, inner, columns) if batch else not (isinstance(rows, int) and rows <= _FEW_ROWS)
    if y.constant is not None or is_shared or (len(y.shape) == 2 and views(y)[-1].is_invariant):
        right = packed_right(panels(y, tile[1]), batch)
    else:
        chain = _batched(y, batch, 2)
        right = Right(lambda read, at, k, column: read_through(chain, read, (*at, k, column)), (chain[-1],))
    result = product(x, right, batch, columns, tile, x.dtype)
    # The gradient of a right operand reads both of its own across, so its transpose costs no more.
    left_is_packed = result.inputs[0] is not views(x)[-1]
    if (left_is_packed and len(y.shape) == 2) or (batch and _is_read_across(x)):
        result.transposed = lambda: matmul(swapped(y), swapped(x), batch, tiling)
    return result


def _is_long(rows: Size, inner: Size, columns: Size) -> bool:
    """Whether these are the sizes of attention over many tokens, whose keys or values are small beside the scores."""
    wide = [extent for extent in (inner, columns) if not (isinstance(extent, int) and extent <= _FEW_ROWS)]
    if len(wide) != 1 or (isinstance(rows, int) and rows <= _FEW_ROWS):
        return False
    return all(assumptions.is_nonnegative(extent - _FEW_ROWS - 1) for extent in (rows, *wide))


def packed_right(packed: Value, batch: Shape) -> Right:
    chain = _batched(packed, batch, 3)
    return Right(lambda read, at, k, panel: read_through(chain, read, (*at, panel, k, 0)), (chain[-1],), True)


def product(x: Value, right: Right, batch: Shape, columns: Size, tile: tuple[int, int], dtype: DType) -> Value:
    """`dtype` is that of the sums. If `x` is narrower, each row of `right` has words of as many elements as fit."""
    (rows, inner), (height, width), word = x.shape[-2:], tile, dtype.itemsize // x.dtype.itemsize
    left = _batched(x, batch, 2)
    depth = _run_length(left, (*batch, rows, inner), any_step=len(x.shape) > 2 and word == 1)
    if depth is None and word == 1 and (image := _flattened_image(x)):
        left, depth = _batched(values.reshape(values.adjacent(image), x.shape), batch, 2), inner
    if word > 1 and (depth is None or depth % word != 0):
        left, depth = _batched(x.derived.setdefault("rows", values.copy(x)), batch, 2), inner
    in_place = depth is not None
    if depth is None:
        left, depth = _batched(panels(swapped(x), height), batch, 3), inner

    def read_left(read: Read, at: Index, tile: Size, k: Size) -> list[Expr]:
        if not in_place:
            return [read_through(left, read, (*at, tile, k, row)) for row in range(height)]
        # A tile that overhangs the matrix computes its last row again.
        last = rows - 1 if rows % height != 0 else None
        wanted = [tile * height + row for row in range(height)]
        # Each row is the very expression that `_run_length` approved. Made anew, it might simplify less.
        counters = _row_counters((*batch, rows, inner))
        tap, along = Counter("tap", taps), Counter("depth", depth)
        position = along.size() + (0 if taps == 1 else tap.size() * depth)
        element = read_through(left, read, (*(counter.size() for counter in counters), position))
        which, step = (0, k) if taps == 1 else (k // steps, k % steps)
        places = [(*at, row if last is None else sizes.minimum(row, last), which, step * word) for row in wanted]
        return [rewrite(element, dict(zip((*counters, tap, along), place, strict=True))) for place in places]

    taps, steps = 1 if depth == inner else inner // depth, depth // word
    how = right.read, right.is_packed, right.widen, right.run, word
    plan = Product(batch, rows, taps, steps, columns, height, width, read_left, *how)
    return Value(dtype, (*batch, rows, columns), (left[-1], *right.sources), plan=plan)


def _flattened_image(x: Value) -> Value | None:
    """The channels-last images that are the rows of `x`. Packing would gather a whole tile of them, even for one."""
    image = x.source("reshape")
    return image if image and image.source("transpose") and x.shape[:-1] == image.shape[:1] else None


def _is_read_across(x: Value) -> bool:
    return x.view is not None and x.view[0] == "transpose" and x.view[1][-2] == len(x.shape) - 1


def swapped(x: Value) -> Value:
    rank = len(x.shape)
    return values.transpose(x, (*range(rank - 2), rank - 1, rank - 2))


def _batched(x: Value, batch: Shape, own_axes: int) -> list[Value]:
    return views(values.broadcast(x, (*batch, *x.shape[-own_axes:])))
