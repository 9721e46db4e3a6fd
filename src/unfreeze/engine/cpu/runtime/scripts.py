"""Loops and branches without Python. A *script* is a table of instructions that point plans at memory and run them.

One generated function follows any script. It gets the addresses of the node's operands and results as its *arguments*,
so a script serves every call with the same sizes.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from unfreeze.core.dtypes import Array
from unfreeze.engine.cpu import blueprint as words
from unfreeze.engine.cpu.runtime import jit
from unfreeze.engine.cpu.runtime.plan import Plan, Seat

_POINT, _RUN, _HOLD, _COPY, _SKIP_UNLESS, _AGAIN, _STOP = range(7)

FOLLOW = f"""
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
define i64 @entry(ptr %script, ptr %arguments) {{
  %line.cell = alloca i64
  %iteration.cell = alloca i64
  %held.cell = alloca ptr
  store i64 0, ptr %line.cell
  store i64 0, ptr %iteration.cell
  br label %fetch
fetch:
  %line = load i64, ptr %line.cell
  %line.next = add i64 %line, 1
  store i64 %line.next, ptr %line.cell
  %row.at = getelementptr [7 x i64], ptr %script, i64 %line
  %row = load [7 x i64], ptr %row.at
  %code = extractvalue [7 x i64] %row, 0
  %x = extractvalue [7 x i64] %row, 1
  %y = extractvalue [7 x i64] %row, 2
  %argument = extractvalue [7 x i64] %row, 3
  %offset = extractvalue [7 x i64] %row, 4
  %stride = extractvalue [7 x i64] %row, 5
  %mask = extractvalue [7 x i64] %row, 6
  %x.pointer = inttoptr i64 %x to ptr
  %y.pointer = inttoptr i64 %y to ptr
  %is_absolute = icmp slt i64 %argument, 0
  %which = select i1 %is_absolute, i64 0, i64 %argument
  %given.at = getelementptr i64, ptr %arguments, i64 %which
  %given = load i64, ptr %given.at
  %base = select i1 %is_absolute, i64 0, i64 %given
  %iteration = load i64, ptr %iteration.cell
  %steps = and i64 %iteration, %mask
  %distance = mul i64 %steps, %stride
  %first = add i64 %base, %offset
  %address = add i64 %first, %distance
  %place = inttoptr i64 %address to ptr
  switch i64 %code, label %stop [
    i64 {_POINT}, label %point  i64 {_RUN}, label %run  i64 {_HOLD}, label %hold  i64 {_COPY}, label %copy
    i64 {_SKIP_UNLESS}, label %test  i64 {_AGAIN}, label %again
  ]
point:
  store ptr %place, ptr %x.pointer
  br label %fetch
run:
  %step = call i64 %x.pointer(ptr %y.pointer)
  %finished = icmp eq i64 %step, {words.FINISHED}
  br i1 %finished, label %fetch, label %failed
failed:
  store i64 %step, ptr %place
  ret i64 0
hold:
  store ptr %place, ptr %held.cell
  br label %fetch
copy:
  %held = load ptr, ptr %held.cell
  call void @llvm.memcpy.p0.p0.i64(ptr %place, ptr %held, i64 %x, i1 false)
  br label %fetch
test:
  %flag = load i8, ptr %place
  %is_false = icmp eq i8 %flag, 0
  br i1 %is_false, label %jump, label %fetch
again:
  %iteration.next = add i64 %iteration, 1
  store i64 %iteration.next, ptr %iteration.cell
  %more = icmp slt i64 %iteration.next, %y
  br i1 %more, label %jump, label %fetch
jump:
  store i64 %x, ptr %line.cell
  br label %fetch
stop:
  ret i64 %x
}}
"""
"""Returns 1 if the node's results are written, and 0 if Python has to look into it."""
_Follow = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p)


class Cursor(NamedTuple):
    """A place `offset` bytes into an argument, which moves by `stride` bytes with each iteration."""

    argument: int = -1
    """Without one, `offset` is an address."""
    offset: int = 0
    stride: int = 0
    mask: int = -1
    """Of the iteration's number. With 1, the place moves back and forth."""


_NOWHERE = Cursor()


class Script:
    """It has a workspace of each plan that it runs, until `release`."""

    def __init__(self) -> None:
        self.follow = jit.address_of(FOLLOW)
        self._rows: list[list[int]] = []
        self._seats: list[Seat] = []
        self._memory: list[Array] = []
        self.address = 0
        """Of the table, once the script is finished."""

    @property
    def next_line(self) -> int:
        return len(self._rows)

    def _add(self, code: int, x: int = 0, y: int = 0, place: Cursor = _NOWHERE) -> None:
        self._rows.append([code, x, y, *place])

    def _allocated(self, nbytes: int) -> int:
        self._memory.append(np.zeros(nbytes // 8 + 1, np.int64))
        return int(self._memory[-1].ctypes.data)

    def flag(self) -> Cursor:
        return Cursor(offset=self._allocated(1))

    def pair(self, nbytes: int) -> tuple[Cursor, Cursor]:
        """Room for a carried value and its successor, which change places with each iteration."""
        stride = -(-nbytes // 64) * 64
        first = self._allocated(2 * stride)
        return Cursor(offset=first, stride=stride, mask=1), Cursor(offset=first + stride, stride=-stride, mask=1)

    def copy(self, source: Cursor, target: Cursor, nbytes: int) -> None:
        self._add(_HOLD, place=source)
        self._add(_COPY, nbytes, place=target)

    def run(self, plan: Plan, shapes: Sequence[tuple[int, ...]], cursors: Sequence[Cursor]) -> list[tuple[int, ...]]:
        """`shapes` are those of the inputs, and `cursors` has the outputs too. Returns the outputs' shapes."""
        self._seats.append(seat := plan.seat(shapes))
        for word, cursor in zip((*seat.pointer_words, words.ITERATION), (*cursors, Cursor(stride=1)), strict=True):
            self._add(_POINT, seat.frame_address + 8 * word, place=cursor)
        self._add(_RUN, seat.run_address, seat.frame_address, Cursor(offset=ctypes.addressof(seat.failed_step)))
        return seat.output_shapes

    def skip_unless(self, flag: Cursor) -> int:
        """Returns what to give to `resume` at the line to skip to."""
        self._add(_SKIP_UNLESS, place=flag)
        return self.next_line - 1

    def resume(self, skip: int) -> None:
        self._rows[skip][1] = self.next_line

    def again(self, line: int, count: int) -> None:
        """Ends an iteration, and goes back to `line` unless there have been `count`."""
        self._add(_AGAIN, line, count)

    def stop(self, is_done: bool) -> None:
        self._add(_STOP, int(is_done))

    def finish(self) -> Script:
        self.stop(is_done=True)
        self._memory.append(np.array(self._rows, np.int64))
        self.address = self._memory[-1].ctypes.data
        return self

    def report_to(self, errors: list[BaseException]) -> None:
        for seat in self._seats:
            seat.report_to(errors)

    def __call__(self, arguments: Any) -> bool:
        """Whether the results are written."""
        for seat in self._seats:
            seat.begin()
        is_done = _Follow(self.follow)(self.address, arguments)
        for seat in self._seats:
            seat.end()
        return bool(is_done)

    def release(self) -> None:
        while self._seats:
            self._seats.pop().release()
