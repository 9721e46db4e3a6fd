"""Keeps gradients finite where exporters have spelled an op out, and so lost the care of its own gradient rule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, array_of, producer

_LAYERS = Trait.CONTRACTS | Trait.CONVOLVES | Trait.ATTENDS | Trait.RECURRENT
_ALONG_ROWS = (ops.softmax, ops.log_softmax)
_LINEAR = (ops.add, ops.subtract, ops.negative)


def hides(node: Node, is_hidden: bool) -> bool:
    """Whether a `where` may hide elements of the node's operands, given whether one may hide those of its result."""
    return node.op is ops.where or (is_hidden and not node.op.has(_LAYERS))


def guarded(node: Node, cotangent: Variable, part: Variable, is_hidden: bool) -> Variable:
    """`part`, the gradient for an operand before any sum over broadcast axes, without the NaNs that mean 0."""
    if not dtypes.is_float(part.dtype) or not dtypes.is_float(cotangent.dtype):
        return part
    if _is_root_of_squares(node):  # a norm or a standard deviation, which has a kink at 0
        part = ops.where(ops.equal(node.inputs[0], 0), 0, part)
    is_local = (node.op.has(Trait.ELEMENTWISE) and node.op not in _LINEAR) or node.op in _ALONG_ROWS
    # An exponential that overflows is hidden too, by whatever flattens it again, as in 1 / (1 + exp(-x)).
    if (is_hidden and is_local and part is not cotangent) or node.op is ops.exp:
        # Only NaNs are replaced, since the derivative by a cotangent of 0 still counts in a second pass.
        part = ops.where(ops.equal(cotangent, 0) & ops.isnan(part), 0, part)
    return part


def _source(x: Variable) -> Node | None:
    while (node := producer(x)) is not None and node.op.has(Trait.ARRANGES | Trait.CONVERTS):
        x = node.inputs[0]
    return node


def _exponent(node: Node) -> float | None:
    """That of a power, if it is one stored number."""
    if node.op is not ops.power:
        return {"sqrt": 0.5, "square": 2.0}.get(node.op.name)
    x = node.inputs[1]
    while (source := producer(x)) is not None and source.op.has(Trait.KEEPS_VALUES):
        x = source.inputs[0]
    return float(np.real(array_of(x).flat[0])) if x.kind == "constant" and array_of(x).size == 1 else None


def _is_root_of_squares(node: Node) -> bool:
    return 0 < (_exponent(node) or 0) < 1 and _is_flat_at_zero(node.inputs[0])


def _is_flat_at_zero(x: Variable, depth: int = 8) -> bool:
    """Whether `x` is a sum of squares or higher powers, perhaps scaled."""
    if (node := _source(x)) is None or not depth:
        return False
    if (_exponent(node) or 0) > 1 or (node.op is ops.multiply and node.inputs[0] is node.inputs[1]):
        return True
    if node.op in (ops.sum, ops.mean, ops.divide):
        return _is_flat_at_zero(node.inputs[0], depth - 1)
    parts = (_is_flat_at_zero(item, depth - 1) for item in node.inputs)
    return all(parts) if node.op is ops.add else node.op is ops.multiply and any(parts)


def shortcut(node: Node, g: Any, may_skip: Callable[[Variable], bool]) -> list[tuple[Variable, Variable]] | None:
    """Gradients for what lies behind the node's operand, where the way through the operand would be inf * 0."""
    if node.op not in (ops.log, ops.atan) or not dtypes.is_float(g.dtype):
        return None
    if (inner := producer(node.inputs[0])) is None or not may_skip(node.inputs[0]):
        return None
    x, (out,) = inner.inputs[0], node.outputs
    if node.op is ops.atan:
        if inner.op is not ops.divide:
            return None
        y, x = inner.inputs  # atan2, whose value is right at x = 0
        length = ops.hypot(x, y)
        length = ops.where(ops.equal(length, 0), 1, length)
        return [(y, ops.sum_like(g / length * (x / length), y)), (x, ops.sum_like(-g / length * (y / length), x))]
    if inner.op is ops.sigmoid:
        return [(x, g * ops.sigmoid(-x))]
    if inner.op is ops.softmax:
        return [(x, g - ops.exp(out) * ops.sum(g, inner.attributes["axis"], keepdims=True))]
    return None
