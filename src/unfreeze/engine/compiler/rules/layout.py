"""Keeps slices, joins and gathers in the memory order of their operands, such as a network's channels-last."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Expr, Index
from unfreeze.engine.compiler.ir.values import Read, Value


def _stored_as(x: Value, order: tuple[int, ...]) -> Value:
    """`x` as the transpose, by `order`, of a value that does the same work."""
    inverse, original = np.argsort(order).tolist(), x.element
    assert original is not None

    def element(read: Read, index: Index) -> Expr:
        return original(read, tuple(index[axis] for axis in order))

    view = x.view and ("reordered", (x.view, order))
    shape = tuple(x.shape[axis] for axis in inverse)
    return values.transpose(Value(x.dtype, shape, x.inputs, element, x.cost, x.access, view=view, range=x.range), order)


def in_operands_order(rule: Callable[..., Value]) -> Callable[..., Value]:
    """For a rule whose first operand is its data. Where most of that is one transpose, the result becomes one too."""

    @functools.wraps(rule)
    def lower(site: Any, data: Value | Sequence[Value], *others: Any, **attributes: Any) -> Value:
        result, parts = rule(site, data, *others, **attributes), [data] if isinstance(data, Value) else data
        orders = Counter(part.view[1] for part in parts if part.view and part.source("transpose"))
        for order, count in orders.items():
            if 2 * count > len(parts) and len(order) == len(result.shape) and order[-1] != len(order) - 1:
                return _stored_as(result, order)
        return result

    return lower
