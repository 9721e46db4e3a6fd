"""Writes the scripts that run `scan`, `while_loop` and `cond` in generated code.

Each function gets arrays like the node's operands and then its results, in the order of the script's arguments. It
gives None where the node has to run from Python: a body is not one stage, or its results have other shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from unfreeze._util import limits
from unfreeze.core.body import Body
from unfreeze.core.dtypes import Array
from unfreeze.core.op import Op
from unfreeze.core.variable import Attributes
from unfreeze.engine.cpu.runtime.plan import Plan
from unfreeze.engine.cpu.runtime.scripts import Cursor, Script
from unfreeze.ops.control.flow_nodes import cond_node, scan_node, while_loop_node

_ENDLESS = 2**62


class PlannedBody(Protocol):
    def only_plan(self, arrays: Sequence[Array]) -> tuple[Plan, list[int]] | None:
        """The plan that is the whole body, and the places in `arrays` of its inputs."""


class _UnfitError(Exception):
    pass


def _run(
    script: Script, body: PlannedBody, inputs: Sequence[tuple[Array, Cursor]], outputs: Sequence[tuple[Any, Cursor]]
) -> None:
    """`outputs` pairs each cursor with the shape that is wanted there, or None for one element."""
    if (found := body.only_plan([array for array, _ in inputs])) is None:
        raise _UnfitError
    plan, places = found
    cursors = [*(inputs[place][1] for place in places), *(cursor for _, cursor in outputs)]
    shapes = script.run(plan, [inputs[place][0].shape for place in places], cursors)
    for shape, (wanted, _) in zip(shapes, outputs, strict=True):
        if shape != ((1,) * len(shape) if wanted is None else wanted):
            raise _UnfitError


def _in_place(arrays: Sequence[Array], places: range) -> list[tuple[Array, Cursor]]:
    return [(arrays[place], Cursor(place)) for place in places]


class _Carries:
    """The first `count` arguments, on their way to those from `results` on."""

    def __init__(self, script: Script, arrays: Sequence[Array], count: int, results: int) -> None:
        self._script, self._results = script, results
        self.old: list[tuple[Array, Cursor]] = []
        self.new: list[tuple[Any, Cursor]] = []
        for place, array in enumerate(arrays[:count]):
            if arrays[results + place].shape != array.shape:
                raise _UnfitError
            old, new = script.pair(array.nbytes)
            script.copy(Cursor(place), old, array.nbytes)
            self.old.append((array, old))
            self.new.append((array.shape, new))

    def give(self) -> None:
        for place, (array, cursor) in enumerate(self.old, self._results):
            self._script.copy(cursor, Cursor(place), array.nbytes)


def _scan(
    script: Script, arrays: Sequence[Array], operands: int, body: Any, carried: int, captured: int, reverse: bool
) -> None:
    lengths = {arrays[place].shape[:1] for place in range(carried, operands - captured)}
    length = sum(lengths.pop())
    if lengths or not 0 < length <= _ceiling():
        raise _UnfitError

    def rows(place: int) -> tuple[Array, Cursor]:
        stride = arrays[place].strides[0]
        cursor = Cursor(place, (length - 1) * stride, -stride) if reverse else Cursor(place, 0, stride)
        return arrays[place][0, ...], cursor

    carries = _Carries(script, arrays, carried, operands)
    steps, outer = (
        map(rows, range(carried, operands - captured)),
        _in_place(arrays, range(operands - captured, operands)),
    )
    stacks = [(row.shape, cursor) for row, cursor in map(rows, range(operands + carried, len(arrays)))]
    start = script.next_line
    _run(script, body, [*carries.old, *steps, *outer], [*carries.new, *stacks])
    script.again(start, length)
    carries.give()


def _ceiling(own: int | None = None) -> int:
    return min(count for count in (own, limits.setting(limits.ITERATIONS), _ENDLESS) if count is not None)


def _while_loop(
    script: Script,
    arrays: Sequence[Array],
    operands: int,
    condition: Any,
    body: Any,
    captured: int,
    max_iterations: int | None,
) -> None:
    if (ceiling := _ceiling(max_iterations)) < 1:
        raise _UnfitError
    carries, flag = _Carries(script, arrays, operands - captured, operands), script.flag()
    inputs, start = [*carries.old, *_in_place(arrays, range(operands - captured, operands))], script.next_line
    _run(script, condition, inputs, [(None, flag)])
    leave = script.skip_unless(flag)
    _run(script, body, inputs, carries.new)
    script.again(start, ceiling)
    script.stop(is_done=False)  # Python says what is wrong
    script.resume(leave)
    carries.give()


def _cond(script: Script, arrays: Sequence[Array], operands: int, then: Any, otherwise: Any, captured: int) -> None:
    """A branch is compiled when it is first taken, as the predicate may be there to keep these shapes away from it."""
    if arrays[0].size != 1:
        raise _UnfitError
    inputs = _in_place(arrays, range(1, operands))
    outputs = [(array.shape, cursor) for array, cursor in _in_place(arrays, range(operands, len(arrays)))]

    def branch(body: Any, is_taken: bool) -> None:
        if is_ready := is_taken or body.has_plan([array for array, _ in inputs]):
            _run(script, body, inputs, outputs)
        script.stop(is_done=is_ready)

    skip = script.skip_unless(Cursor(0))
    branch(then, bool(arrays[0].item()))
    script.resume(skip)
    branch(otherwise, not arrays[0].item())


_WRITERS: dict[Op, Callable[..., None]] = {scan_node: _scan, while_loop_node: _while_loop, cond_node: _cond}


def script_for(op: Op, attributes: Attributes, arrays: Sequence[Array], operands: int) -> Script | None:
    """`operands` says how many of `arrays` are not results."""
    if op not in _WRITERS or any(isinstance(value, Body) for value in attributes.values()):  # not compiled
        return None
    script = Script()
    try:
        _WRITERS[op](script, arrays, operands, **attributes)
    except _UnfitError:
        script.release()
        return None
    return script.finish()
