"""Keeps the memory of long attention linear in its length, forward and backward, however it was spelled.

*Scores* are the result of a shallow product of batches, and whatever element-wise work, sums along rows and transposes
make of that. Where a product reads scores that are large both ways, it becomes a `scan` over blocks of queries, whose
body computes just those rows again from the narrow operands. Nothing then reads the whole, so it is never stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from unfreeze.core import assumptions, dtypes
from unfreeze.core.op import Op
from unfreeze.core.sizes import Size
from unfreeze.core.traits import Trait
from unfreeze.core.types import normalize_axes
from unfreeze.core.variable import Attributes, Operands, Variable, flatten, type_of
from unfreeze.ops.control.control_flow import scan
from unfreeze.ops.elementwise.arithmetic import minimum
from unfreeze.ops.elementwise.logic import where
from unfreeze.ops.indexing.indexing import take
from unfreeze.ops.shapes.creation import iota, size, zeros_like
from unfreeze.ops.shapes.shapes import moveaxis, permutation, reshape

LONG = 4096
"""Queries and keys. Storing the scores is quicker than computing them again for each gradient, while they fit."""
BLOCK = 128
_DEEPEST_PRODUCT, _LONGEST_CHAIN = 128, 100
_BY_ELEMENT = ("cast", "where", "fill_like", "sum_like", "logical_or", "logical_not")


class _Call(NamedTuple):
    op: Op
    operands: Operands
    attributes: Attributes


class _Rows(NamedTuple):
    """A block of `variable` along `axis`, which counts from the end. Without an axis, all of it."""

    variable: Variable
    axis: int | None


def _shape(x: Variable) -> tuple[Size, ...]:
    return type_of(x).shape


def _may_be_long(extents: Sequence[Size]) -> bool:
    return len(extents) == 2 and all(not isinstance(extent, int) or extent >= LONG for extent in extents)


def _is_by_element(op: Op) -> bool:
    """Whether each of its operands lines up with its result, from the last axis on."""
    return op.has(Trait.ELEMENTWISE | Trait.COMPARES) or op.name in _BY_ELEMENT


def _sources(call: _Call, result: Variable, axis: int) -> list[_Rows] | None:
    """What `call` must read to give a block of its result, or None if it cannot."""
    op, shape, inputs = call.op, _shape(result), flatten(call.operands)
    if _is_by_element(op):
        extents = [_shape(x)[axis] if len(_shape(x)) >= -axis else 1 for x in inputs]
        if shape[axis] == 1 or not all(n == 1 or assumptions.are_equal(n, shape[axis]) for n in extents):
            return None
        return [_Rows(x, None if extent == 1 else axis) for x, extent in zip(inputs, extents, strict=True)]
    if op.name == "matmul" and axis >= -2 and min(len(_shape(x)) for x in inputs) >= 2:
        return [_Rows(x, axis if axis == own else None) for x, own in zip(inputs, (-2, -1), strict=True)]
    if op.name == "transpose":
        return [_Rows(inputs[0], permutation(call.attributes["axes"], len(shape))[axis] - len(shape))]
    if op.name in ("sum", "max", "min") and call.attributes["keepdims"]:
        is_kept = axis + len(shape) not in normalize_axes(call.attributes["axis"], len(shape))
        return [_Rows(inputs[0], axis)] if is_kept else None
    return None


class LongRows:
    """Watches the calls of one lowering."""

    def __init__(self) -> None:
        self._calls: dict[Variable, _Call] = {}
        self._scores: set[Variable] = set()

    def note(self, op: Op, operands: Operands, attributes: Attributes, result: Variable) -> None:
        inputs, shape = flatten(operands), type_of(result).sizes
        if not shape or result in self._calls or result in inputs or result.kind != "result":
            return
        self._calls[result] = _Call(op, operands, attributes)
        if op.name == "matmul":
            depth, is_batched = _shape(inputs[0])[-1], min(len(_shape(x)) for x in inputs) > 2
            if is_batched and isinstance(depth, int) and depth <= _DEEPEST_PRODUCT and _may_be_long(shape[-2:]):
                self._scores.add(result)
        elif not self._scores.isdisjoint(inputs) and (_is_by_element(op) or op.has(Trait.PERMUTES | Trait.REDUCES)):
            self._scores.add(result)

    def product(self, op: Op, x: Variable, y: Variable) -> Variable | None:
        """`x @ y` block by block, if one of them holds long scores."""
        if (x in self._scores) == (y in self._scores) or min(len(_shape(x)), len(_shape(y))) < 2:
            return None
        scores = x if x in self._scores else y
        if x.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64) or not _may_be_long(_shape(scores)[-2:]):
            return None
        for axis in (-2, -1):
            steps: dict[_Rows, list[_Rows] | None] = {}
            if self._trace(_Rows(scores, axis), steps) and any(
                sources and self._calls[rows.variable].op.name == "exp" for rows, sources in steps.items()
            ):
                if not all(assumptions.is_nonnegative(extent - LONG) for extent in _shape(scores)[-2:]):
                    return None
                return self._in_blocks(op, x, y, _Rows(scores, axis), steps)
        return None

    def _trace(self, rows: _Rows, steps: dict[_Rows, list[_Rows] | None], depth: int = 0) -> bool:
        """Adds how to get `rows`, sources first, with None for what is read. False if that takes all the scores."""
        variable, axis = rows
        if rows in steps:
            return True
        sources, is_scores = None, variable in self._scores
        # A mask is as large as the scores, so it is better made by blocks too.
        if axis is not None and variable in self._calls and (is_scores or _may_be_long(_shape(variable)[-2:])):
            sources = _sources(self._calls[variable], variable, axis) if depth < _LONGEST_CHAIN else None
        if sources is None and is_scores:
            return False
        if not all(self._trace(source, steps, depth + 1) for source in sources or ()):
            return False
        steps[rows] = sources
        return True

    def _block(self, steps: dict[_Rows, list[_Rows] | None], places: Variable) -> Variable:
        made: dict[_Rows, Variable] = {}
        for rows, sources in steps.items():
            if sources is None:
                made[rows] = rows.variable if rows.axis is None else take(rows.variable, places, rows.axis)
            else:
                op, _, attributes = self._calls[rows.variable]
                made[rows] = op(*(made[source] for source in sources), **attributes)
        return made[rows]

    def _in_blocks(
        self, op: Op, x: Variable, y: Variable, scores: _Rows, steps: dict[_Rows, list[_Rows] | None]
    ) -> Variable:
        is_left, count = scores.variable is x, size(scores.variable, scores.axis)
        blocks = (count + BLOCK - 1) // BLOCK
        numbers = reshape(iota(blocks * BLOCK), [blocks, BLOCK])
        places = minimum(numbers, count - 1)  # the last block is filled up with its last row

        def multiplied(block: Variable, other: Variable) -> Any:
            return op(block, other) if is_left else op(other, block)

        narrow = y if is_left else x
        if scores.axis == (-2 if is_left else -1):  # each block gives its own part of the result
            _, stack = scan(lambda _, rows: (_, multiplied(self._block(steps, rows), narrow)), count, places)
            sides = [size(stack, axis) for axis in range(1, len(_shape(stack)))]
            sides[scores.axis] = blocks * BLOCK
            joined = reshape(moveaxis(stack, 0, scores.axis - 1), sides)
            result: Variable = joined[..., :count, :] if is_left else joined[..., :count]
            return result

        def add_block(total: Variable, row: tuple[Variable, Variable]) -> tuple[Variable, tuple[()]]:
            rows, is_real = row
            part = where(is_real[:, None] if is_left else is_real, take(narrow, rows, -2 if is_left else -1), 0)
            return total + multiplied(self._block(steps, rows), part), ()

        self._scores.remove(scores.variable)  # the plain product only lends its shape
        start = zeros_like(op(x, y))
        self._scores.add(scores.variable)
        total: Variable = scan(add_block, start, (places, numbers < count))[0]
        return total
