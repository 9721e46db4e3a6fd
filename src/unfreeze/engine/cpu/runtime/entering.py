"""Points a frame at arrays and runs it, in one call. Python takes longer over an address than a small model runs.

The code reads the fields that CPython's and NumPy's C headers publish. It needs no GIL, as the caller holds the tuple.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from unfreeze.engine.cpu import blueprint as words
from unfreeze.engine.cpu.runtime import jit
from unfreeze.engine.cpu.runtime.callback import WORK_BETWEEN_POLLS

NOT_DENSE = -2
"""What it returns, without running anything, if an array is strided or misaligned."""
_CONTIGUOUS_AND_ALIGNED = 0x101

_ENTER = f"""
%array = type {{ [{object.__basicsize__} x i8], ptr, i32, ptr, ptr, ptr, ptr, i32 }}
define i64 @entry(ptr %run, ptr %frame, ptr %table, ptr %tuple) {{
start:
  %items = getelementptr i8, ptr %tuple, i64 {tuple.__basicsize__}
  br label %next
next:
  %row = phi ptr [%table, %start], [%row.next, %point]
  %word = load i64, ptr %row
  %more = icmp sge i64 %word, 0
  br i1 %more, label %point, label %go
point:
  %place.at = getelementptr i64, ptr %row, i64 1
  %place = load i64, ptr %place.at
  %item.at = getelementptr ptr, ptr %items, i64 %place
  %item = load ptr, ptr %item.at
  %data.at = getelementptr %array, ptr %item, i32 0, i32 1
  %flags.at = getelementptr %array, ptr %item, i32 0, i32 7
  %data = load ptr, ptr %data.at
  %flags = load i32, ptr %flags.at
  %word.at = getelementptr i64, ptr %frame, i64 %word
  store ptr %data, ptr %word.at
  %row.next = getelementptr i64, ptr %row, i64 2
  %layout = and i32 %flags, {_CONTIGUOUS_AND_ALIGNED}
  %is_dense = icmp eq i32 %layout, {_CONTIGUOUS_AND_ALIGNED}
  br i1 %is_dense, label %next, label %refuse
refuse:
  ret i64 {NOT_DENSE}
go:
  %failed.at = getelementptr i64, ptr %frame, i64 {words.FAILED}
  %iteration.at = getelementptr i64, ptr %frame, i64 {words.ITERATION}
  %patience.at = getelementptr i64, ptr %frame, i64 {words.PATIENCE}
  store i64 0, ptr %failed.at
  store i64 0, ptr %iteration.at
  store i64 {WORK_BETWEEN_POLLS}, ptr %patience.at
  %step = call i64 %run(ptr %frame)
  ret i64 %step
}}
"""


def entry() -> Callable[[int, int, bytes, int], int]:
    """It takes the addresses of a plan's `run` and of a frame, a `table`, and the id of a tuple of plain arrays."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(jit.address_of(_ENTER))


def table(pointer_words: list[int], places: list[int]) -> bytes:
    """Each word of the frame gets the address of the array at its place in the tuple."""
    rows = [number for row in zip(pointer_words, places, strict=True) for number in row]
    return bytes((ctypes.c_int64 * (len(rows) + 1))(*rows, -1))
