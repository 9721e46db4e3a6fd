"""Better spellings of element-wise work and of reductions. The first rewrite that gives a value wins.

They apply as a value is made, since its consumers' rules choose their layout by what they find.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.dtypes import DType
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Apply, Const, Counter, Expr, Index, Reduce, Reducer, guarded
from unfreeze.engine.compiler.ir.values import Read, Shape, Value

_TALL, _BLOCK_ROWS = 1024, 64


def elementwise(function: str, operands: Sequence[Value], dtype: DType, shape: Shape) -> Value:
    full = [x for x in operands if x.shape == shape and x.constant is None and not x.source("broadcast")]
    full = list(filter(values.is_varying, full))
    for rewrite in (_map_under_reshape, _map_under_groups, _map_under_transpose):
        if result := rewrite(function, operands, full, dtype, shape):
            return result
    return values.elementwise(function, operands, dtype, shape)


def reduce(function: Reducer, x: Value, axes: Sequence[int]) -> Value:
    axes = sorted(axis for axis in axes if x.shape[axis] != 1)
    under_views = _reduce_under_transpose, _reduce_under_reshape, _reduce_under_groups
    for rewrite in (*under_views, _reduce_rows_first, _sum_columns_in_blocks):
        if axes and (result := rewrite(function, x, axes)):
            return result
    return values.reduce(function, x, axes)


def _map_under_reshape(
    function: str, operands: Sequence[Value], full: list[Value], dtype: DType, shape: Shape
) -> Value | None:
    """Reaches the layout under a reshape. `full` has the operands that are neither constant nor repeated."""
    inner = full[0].source("reshape") if len(full) == 1 else None
    if not (inner and inner.source("transpose") and all(x.size == 1 for x in operands if x is not full[0])):
        return None
    others = [inner if x is full[0] else values.reshape(x, ()) for x in operands]
    return values.reshape(elementwise(function, others, dtype, inner.shape), shape)


def _ungrouped(x: Value) -> Value | None:
    """The channels-last image that `x` shows as `(batch, groups, ...)`, as a group norm does."""
    image = x.source("reshape")
    if not (image and image.view and image.source("transpose") and image.view[1][1] == len(image.shape) - 1):
        return None
    if len(x.shape) < 3 or x.shape[0] != image.shape[0]:
        return None
    channels, groups = image.shape[1], x.shape[1]
    return (
        image if isinstance(channels, int) and isinstance(groups, int) and groups and channels % groups == 0 else None
    )


def _map_under_groups(
    function: str, operands: Sequence[Value], full: list[Value], dtype: DType, shape: Shape
) -> Value | None:
    """What a group has for all its elements is spread over its channels, and the image stays as it is."""
    images = [image for x in full if (image := _ungrouped(x))]
    if not images or len(images) < len(full) or len({image.shape for image in images}) > 1:
        return None
    (_, channels, *pixels), others = images[0].shape, []
    for x in operands:
        batch, groups, *rest = (1,) * (len(shape) - len(x.shape)) + x.shape
        if x in full:
            others.append(images[full.index(x)])
        elif any(extent != 1 for extent in rest):
            return None
        elif x.size == 1:
            others.append(values.reshape(x, ()))
        else:
            spread = values.broadcast(values.reshape(x, (batch, groups, 1)), (batch, shape[1], channels // shape[1]))
            others.append(values.reshape(values.copy(spread), (batch, channels, *[1] * len(pixels))))
    return values.reshape(elementwise(function, others, dtype, images[0].shape), shape)


def _reduce_under_groups(function: Reducer, x: Value, axes: Sequence[int]) -> Value | None:
    """Each channel first, which goes along the image's memory, and then the channels of each group."""
    if (image := _ungrouped(x)) is None or axes[0] < 2 or any(axis > 1 for axis in values.kept_axes(x, axes)):
        return None
    by_channel = values.copy(values.reshape(reduce(function, image, range(2, len(image.shape))), image.shape[:2]))
    by_group = reduce(function, values.reshape(by_channel, (*x.shape[:2], image.shape[1] // x.shape[1])), [2])
    return values.reshape(by_group, (*x.shape[:2], *[1] * (len(x.shape) - 2)))


def _map_under_transpose(
    function: str, operands: Sequence[Value], full: list[Value], dtype: DType, shape: Shape
) -> Value | None:
    """Working in the operands' own layout keeps a convolutional network channels-last from end to end."""
    views = {x.view for x in full}
    only = views.pop() if len(views) == 1 else None
    if only is None or only[0] != "transpose":
        return None
    inverse = np.argsort(only[1]).tolist()
    padded = (values.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape) for x in operands)
    restored = [values.transpose(x, inverse) for x in padded]
    return values.transpose(elementwise(function, restored, dtype, tuple(shape[axis] for axis in inverse)), only[1])


def _reduce_under_transpose(function: Reducer, x: Value, axes: Sequence[int]) -> Value | None:
    if not ((source := x.source("transpose")) and x.view):
        return None
    order = x.view[1]
    return values.transpose(reduce(function, source, [order[axis] for axis in axes]), order)


def _reduce_under_reshape(function: Reducer, x: Value, axes: Sequence[int]) -> Value | None:
    source = x.source("reshape")
    if values.kept_axes(x, axes) or not (source and source.source("transpose")):
        return None
    return values.reshape(reduce(function, source, range(len(source.shape))), (1,) * len(x.shape))


def _reduce_rows_first(function: Reducer, x: Value, axes: Sequence[int]) -> Value | None:
    """Lets threads share the rows, where no rounding depends on the order."""
    if values.kept_axes(x, axes) or len(axes) == 1 or (function == "add" and x.dtype.kind == "f"):
        return None
    return reduce(function, reduce(function, x, axes[-1:]), axes[:-1])


def _sum_columns_in_blocks(function: Reducer, x: Value, axes: Sequence[int]) -> Value | None:
    is_column_sum = (function, x.dtype, axes) == ("add", dtypes.FLOAT32, [0]) and values.kept_axes(x, axes)
    if not is_column_sum or assumptions.example(x.shape[0]) < _TALL:
        return None
    return elementwise("cast", [reduce("add", _sums_of_blocks(x), [0])], x.dtype, (1, *x.shape[1:]))


def _sums_of_blocks(x: Value) -> Value:
    """The float64 sums of runs of rows. A run stays in cache while one column after another is summed."""
    rows = x.shape[0]
    blocks = sizes.ceildiv(rows, _BLOCK_ROWS)
    row = Counter("r0", sizes.ceildiv(rows, sizes.maximum(blocks, 1)))

    def element(read: Read, index: Index) -> Expr:
        position = index[0] * row.extent + row.size()
        term = guarded(((position, rows),), read(x, (position, *index[1:])), Const(x.dtype, 0))
        return Reduce(dtypes.FLOAT64, "add", (row,), Apply(dtypes.FLOAT64, "cast", (term,)))

    return Value(dtypes.FLOAT64, (blocks, *x.shape[1:]), (x,), element, access="moved")
