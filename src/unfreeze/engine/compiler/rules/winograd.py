"""3x3 convolutions by Winograd's F(2x2, 3x3), which needs 16 multiplications for four outputs instead of 36.

Larger tiles would save more, but lose digits and let a NaN reach outputs whose window does not hold it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.sizes import Size
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Apply, Const, Expr, Index, guarded
from unfreeze.engine.compiler.ir.references import derive
from unfreeze.engine.compiler.ir.values import Cost, Read, Value
from unfreeze.engine.compiler.rules import products, rewrites
from unfreeze.engine.compiler.rules.registry import Site, Tiling
from unfreeze.ops.nn.windows import Sweep, sweeps

_FEWEST_CHANNELS = 32
"""With fewer, the transforms cost more than they save."""
_LARGEST_TRAINED_KERNEL = 256 * 256
"""A weight that changes is transformed in every call, which for a large one costs more than it saves."""
_CACHED_BYTES, _MULTIPLICATIONS_PER_LANE = 2**23, 3
_ALONG_ONE_AXIS = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]])
WEIGHT_TRANSFORM = np.kron(_ALONG_ONE_AXIS, _ALONG_ONE_AXIS).astype(np.float32)
_F32 = dtypes.FLOAT32


def conv(site: Site, x: Value, weight: Value, bias: Value | None, groups: int, **geometry: Any) -> Value | None:
    filters, channels, *window = weight.shape
    if not (isinstance(filters, int) and isinstance(channels, int) and (window, groups, x.dtype) == ([3, 3], 1, _F32)):
        return None
    if min(filters, channels) < _FEWEST_CHANNELS or (
        weight.constant is None and filters * channels > _LARGEST_TRAINED_KERNEL
    ):
        return None
    image = values.transpose(x, (0, 2, 3, 1))
    axes = sweeps(image.shape, (3, 3), ceil_mode=False, **geometry)
    if any((axis.stride, axis.dilation) != (1, 1) for axis in axes):
        return None
    if _is_outweighed(axes, channels, filters, site.tiling):
        return None

    tiles = transformed_input(values.adjacent(image), axes)
    rows = values.reshape(tiles, (16, sizes.product(tiles.shape[2:5]), channels))
    mixed = products.matmul(rows, _transformed_weight(weight, site.tiling), (16,), site.tiling)
    result = transformed_output(values.reshape(mixed, (*tiles.shape[:5], filters)), axes)
    if bias is not None:
        result = rewrites.elementwise("add", (result, bias), _F32, result.shape)
    return values.transpose(result, (0, 3, 1, 2))


def _is_outweighed(axes: Sequence[Sweep], channels: int, filters: int, tiling: Tiling) -> bool:
    """Whether the transforms cost more than they save: always with few channels for the vectors, else out of the cache.

    The transformed tensors are four times as large as the image, which only much arithmetic repays.
    The batch does not count, so that an image has the same result in any batch.
    """
    multiplications_per_lane = channels * filters / (channels + filters) / tiling.lanes
    if not 1 < multiplications_per_lane < _MULTIPLICATIONS_PER_LANE:
        return multiplications_per_lane <= 1
    nbytes = 4 * _F32.itemsize * (channels + filters) * sizes.product(axis.places for axis in axes)
    return not assumptions.is_nonnegative(_CACHED_BYTES - nbytes)


def _transformed_weight(weight: Value, tiling: Tiling) -> Value:
    filters, channels = weight.shape[:2]
    by_tap = values.reshape(values.transpose(weight, (2, 3, 1, 0)), (9, channels * filters))
    if by_tap.constant is not None:
        transformed = values.constant(derive(np.einsum, "ab,bc->ac", WEIGHT_TRANSFORM, by_tap.constant))
    else:
        transformed = products.matmul(values.constant(WEIGHT_TRANSFORM), by_tap, (), tiling)
    return values.reshape(transformed, (16, channels, filters))


def _plus_or_minus(first: Expr, second: Expr, adds_at_zero: Size) -> Expr:
    dtype = first.dtype
    sign = guarded(((adds_at_zero, 1),), Const(dtype, 1), Const(dtype, -1))
    if dtype != _F32:
        return Apply(dtype, "add", (first, Apply(dtype, "multiply", (sign, second))))
    return Apply(_F32, "multiply_add", (sign, second, first))


def transformed_input(image: Value, axes: Sequence[Sweep]) -> Value:
    """`(4, 4, batch, tile rows, tile columns, channels)`. Along each axis: d0 - d2, d1 + d2, d2 - d1 and d1 - d3."""

    def along(which: Size, tap: Callable[[Size], Expr]) -> Expr:
        return _plus_or_minus(tap(sizes.minimum(which, 4 - which)), tap(2 - which // 2 + 2 * (which // 3)), which - 1)

    def element(read: Read, index: Index) -> Expr:
        a, b, example, row, column, channel = index

        def pixel(down: Size, across: Size) -> Expr:
            y, x = 2 * row + down - axes[0].before, 2 * column + across - axes[1].before
            return guarded(
                ((y, image.shape[1]), (x, image.shape[2])), read(image, (example, y, x, channel)), Const(image.dtype, 0)
            )

        return along(a, lambda down: along(b, lambda across: pixel(down, across)))

    shape = (4, 4, image.shape[0], *(sizes.ceildiv(axis.places, 2) for axis in axes), image.shape[3])
    return Value(image.dtype, shape, (image,), element, Cost.STORED, "repeated")


def transformed_output(mixed: Value, axes: Sequence[Sweep]) -> Value:
    """`(batch, rows, columns, filters)`. Along each axis: m0 + m1 + m2, and m1 - m2 - m3."""

    def along(position: Size, term: Callable[[Size], Expr]) -> Expr:
        odd = position % 2
        return _plus_or_minus(term(odd), Apply(mixed.dtype, "add", (term(odd + 1), term(odd + 2))), odd)

    def element(read: Read, index: Index) -> Expr:
        example, y, x, channel = index
        return along(y, lambda a: along(x, lambda b: read(mixed, (a, b, example, y // 2, x // 2, channel))))

    shape = (mixed.shape[2], *(axis.places for axis in axes), mixed.shape[5])
    return Value(mixed.dtype, shape, (mixed,), element, Cost.COSTLY, "repeated")
