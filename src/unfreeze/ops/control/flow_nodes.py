"""The nodes behind `cond`, `while_loop`, `scan` and `call`. Their gradients are in `autodiff/control_flow.py`.

The last `captured` of a node's `values` are the outer variables that its bodies use, the same in every iteration.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from unfreeze._util import limits
from unfreeze._util.errors import OpError
from unfreeze.core import assumptions, dtypes
from unfreeze.core.body import Body
from unfreeze.core.dtypes import Array
from unfreeze.core.op import Op, TypeRule, composite
from unfreeze.core.schema import Anything, Mask, Tensor
from unfreeze.core.sizes import Size
from unfreeze.core.types import TensorType, join
from unfreeze.core.variable import Attributes, Operands, trace_of, type_of


class ControlFlow(Op):
    """An op whose kernel calls bodies. An engine may replace those with callables of its own."""

    def __init__(self, kernel: Callable[..., Any], types: TypeRule) -> None:
        super().__init__(_named_plainly(kernel), None, broadcasts=False)
        self._types = types

    def _infer(self, types: Operands, attributes: Attributes) -> tuple[TensorType, ...]:
        return tuple(self._types(*types, **attributes))

    def evaluate(self, arrays: Operands, attributes: Attributes) -> tuple[Array, ...]:
        return tuple(self.function(*arrays, **attributes))


def _named_plainly(function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__name__.removesuffix("_node")
    return function


def _control_flow(types: TypeRule) -> Callable[[Callable[..., Any]], ControlFlow]:
    return lambda kernel: ControlFlow(kernel, types)


def _require_flag(type: TensorType, what: str) -> None:
    if type.dtype != dtypes.BOOL or type.containers or math.prod(type.static_shape or ()) != 1:
        raise OpError(f"expected {what} to be one bool, got {type}")


def _flag(array: Array, what: str) -> bool:
    if array.size != 1:
        raise OpError(f"expected {what} to be one bool, got shape {array.shape}")
    return bool(array.item())


def _require_count(got: Sequence[object], wanted: int, what: str) -> None:
    if len(got) != wanted:
        raise OpError(f"expected {what} to give {wanted} values, got {len(got)}")


def _require_captured(values: Sequence[object], captured: int) -> None:
    if not 0 <= captured <= len(values):
        raise OpError(f"expected at most {len(values)} captured values, got {captured}")


def _require_below(ceiling: int | None, iterations: int) -> None:
    if ceiling is not None and iterations > ceiling:
        raise OpError(f"expected the loop to end within {ceiling} iterations, as {limits.ITERATIONS} demands")


def _cond_types(
    predicate: TensorType, values: Sequence[TensorType], then: Body, otherwise: Body, captured: int
) -> list[TensorType]:
    _require_flag(predicate, "the predicate")
    if (counts := {len(body.program.inputs) for body in (then, otherwise)}) != {len(values)}:
        raise OpError(f"expected both branches to take {len(values)} values, got {sorted(counts)}")
    _require_captured(values, captured)
    declared = [[type_of(output) for output in body.program.outputs] for body in (then, otherwise)]
    _require_count(declared[1], len(declared[0]), "the second branch, like the first,")
    for a, b in zip(*declared, strict=True):
        join(a.without_shape(), b.without_shape(), "the results of both branches")
    if predicate.contents is not None:
        return (then if predicate.contents[0] else otherwise).infer(values)
    try:
        first = then.infer(values)
    except OpError:  # the predicate may be there to keep these shapes away from this branch
        return otherwise.infer(values)
    try:
        second = otherwise.infer(values)
    except OpError:
        return first
    return [join(a, b, "the results of both branches") for a, b in zip(first, second, strict=True)]


@_control_flow(_cond_types)
def cond_node(
    predicate: Mask, values: Sequence[Anything], *, then: Body, otherwise: Body, captured: int
) -> tuple[Tensor, ...]:
    """Runs one of two bodies."""
    return tuple((then if _flag(predicate, "the predicate") else otherwise)(values))


def settle(start: Sequence[TensorType], step: Callable[[list[TensorType]], Sequence[TensorType]]) -> list[TensorType]:
    """Types that hold in every iteration: what `step` changes becomes unknown, until it changes nothing more."""
    types = [replace(type, contents=None) for type in start]
    free: set[Size] = set()

    def widened(before: TensorType, after: TensorType) -> TensorType:
        if before.sizes is not None and after.sizes is not None and before.ndim == after.ndim and not before.vacant:
            after = replace(
                after, sizes=tuple(a if a in free else b for a, b in zip(before.shape, after.shape, strict=True))
            )
        result = replace(
            join(before, replace(after, contents=None), "a carried value before and after the body"), contents=None
        )
        if not before.vacant:
            free.update(set(result.sizes or ()) - set(before.sizes or ()))
        return result

    while True:
        _require_count(results := step(types), len(types), "the body")
        if (settled := list(map(widened, types, results))) == types:
            return types
        types = settled


def _while_types(
    values: Sequence[TensorType], condition: Body, body: Body, captured: int, max_iterations: int | None
) -> list[TensorType]:
    _require_captured(values, captured)
    outer = values[len(values) - captured :]
    carries = settle(values[: len(values) - captured], lambda types: body.infer([*types, *outer]))
    _require_count(tested := condition.infer([*carries, *outer]), 1, "the condition")
    _require_flag(tested[0], "the condition")
    return carries


@_control_flow(_while_types)
def while_loop_node(
    values: Sequence[Anything], *, condition: Body, body: Body, captured: int, max_iterations: int | None
) -> tuple[Tensor, ...]:
    """Applies a body to the carried values for as long as a condition holds."""
    carries, outer = values[: len(values) - captured], values[len(values) - captured :]
    ceiling = limits.setting(limits.ITERATIONS)
    for iteration in itertools.count():
        if not _flag(condition([*carries, *outer])[0], "the condition"):
            break
        if iteration == max_iterations:
            raise OpError(f"expected the loop to end within {max_iterations} iterations")
        _require_below(ceiling, iteration + 1)
        carries = body([*carries, *outer])
    return tuple(carries)


def scan_parts(
    values: Sequence[Any], carried: int, captured: int
) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
    """The carried values, the sequences and the outer variables."""
    return values[:carried], values[carried : len(values) - captured], values[len(values) - captured :]


def step_type(sequence: TensorType) -> TensorType:
    if sequence.containers or sequence.sizes == ():
        raise OpError(f"expected each sequence to be a tensor with at least one axis, got {sequence}")
    return TensorType(sequence.dtype, sequence.sizes and sequence.sizes[1:])


def _scan_types(
    values: Sequence[TensorType], body: Body, carried: int, captured: int, reverse: bool
) -> list[TensorType]:
    if min(carried, captured) < 0 or carried + captured >= len(values):
        raise OpError(f"expected a sequence among {len(values)} values, {carried} carried and {captured} captured")
    start, sequences, outer = scan_parts(values, carried, captured)
    steps = list(map(step_type, sequences))
    lengths = [sequence.shape[0] for sequence in sequences if sequence.sizes is not None] or [assumptions.unknown()]
    for length in lengths[1:]:
        assumptions.require_equal(lengths[0], length, "the lengths of the sequences")
    # A list may change as it is carried. A tensor keeps its shape, so that its history can be stacked.
    carries = [type.without_shape() if type.containers else replace(type, contents=None) for type in start]
    results = body.infer([*carries, *steps, *outer])
    _require_count(results[:carried], carried, "the body")
    for before, after in zip(carries, results, strict=False):
        _require_unchanged(before, after)
    if any(result.containers for result in results[carried:]):
        raise OpError("expected tensors as the outputs of a step, got a list")
    return [
        *carries,
        *(TensorType(y.dtype, None if y.sizes is None else (lengths[0], *y.sizes)) for y in results[carried:]),
    ]


def _require_unchanged(before: TensorType, after: TensorType) -> None:
    differs = (before.dtype, before.containers) != (after.dtype, after.containers)
    if not differs and before.sizes is not None and after.sizes is not None:
        differs = before.ndim != after.ndim or any(
            assumptions.are_equal(a, b) is False for a, b in zip(before.shape, after.shape, strict=True)
        )
    if differs:
        raise OpError(f"expected a carried value to stay {before}, got {after}")


@_control_flow(_scan_types)
def scan_node(
    values: Sequence[Anything], *, body: Body, carried: int, captured: int, reverse: bool
) -> tuple[Tensor, ...]:
    """Applies a body to the carried values and to each row of the sequences, and stacks what else it gives."""
    carries, sequences, outer = scan_parts(values, carried, captured)
    lengths = {len(sequence) if sequence.ndim else -1 for sequence in sequences}
    if len(lengths) > 1 or min(lengths) <= 0:
        types = _scan_types([TensorType.of(value) for value in values], body, carried, captured, reverse)
        shapes = ([size if isinstance(size, int) else 0 for size in type.sizes or (0,)] for type in types[carried:])
        return (*carries, *(np.empty(shape, type.dtype) for shape, type in zip(shapes, types[carried:], strict=True)))
    _require_below(limits.setting(limits.ITERATIONS), length := lengths.pop())
    stacks: list[Array] = []
    rows = range(length)[:: -1 if reverse else 1]
    for row in rows:
        results = body([*carries, *(sequence[row, ...] for sequence in sequences), *outer])
        stacks = stacks or [np.empty((length, *y.shape), y.dtype) for y in results[carried:]]
        for wanted, result in zip(
            [*(carry.shape for carry in carries), *(stack.shape[1:] for stack in stacks)], results, strict=True
        ):
            if result.shape != wanted:
                raise OpError(f"expected each step to give shape {wanted}, got {result.shape}")
        carries = results[:carried]
        for stack, y in zip(stacks, results[carried:], strict=True):
            stack[row, ...] = y
        if row == rows[0] and length > 1:  # the first step has shown that the shapes fit
            rest = slice(-2, None, -1) if reverse else slice(1, None)
            last = body.sweep(carries, [x[rest] for x in sequences], outer, [stack[rest] for stack in stacks])
            if last is not None:
                return (*last, *stacks)
    return (*carries, *stacks)


@composite()
@_named_plainly
def call_node(values: Sequence[Anything], *, body: Body) -> tuple[Tensor, ...]:
    """Runs a body as one node."""
    return tuple(body.replay(trace_of(values[0]), values))
