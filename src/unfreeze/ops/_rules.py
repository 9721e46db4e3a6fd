"""Type rules that several families share."""

from __future__ import annotations

from typing import Any

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.sizes import Size
from unfreeze.core.types import TensorType, within_rank


def same(x: TensorType, *others: Any, **attributes: Any) -> TensorType:
    return x.with_shape(x.shape)


def broadcast(*operands: TensorType, **attributes: Any) -> TensorType:
    return operands[-1].with_shape(assumptions.broadcast_shapes(*(operand.shape for operand in operands)))


def predicate(*operands: TensorType) -> TensorType:
    return TensorType(dtypes.BOOL, broadcast(*operands).shape)


def shape_from(vector: TensorType) -> tuple[Size, ...]:
    """The shape that a vector of sizes spells."""
    shape = within_rank([assumptions.unknown() if size is None else size for size in vector.entries()])
    for size in shape:
        assumptions.require_at_least(size, 0, "each size")
    return shape


def require_broadcasts_to(shape: tuple[Size, ...], target: tuple[Size, ...]) -> None:
    try:
        assumptions.require_at_least(len(target), len(shape), "the rank")
        for size, wanted in zip(reversed(shape), reversed(target), strict=False):
            assumptions.stretches(size, wanted)
    except OpError:
        shown = assumptions.shown_shape
        raise OpError(f"expected a shape that broadcasts to {shown(target)}, got {shown(shape)}") from None
