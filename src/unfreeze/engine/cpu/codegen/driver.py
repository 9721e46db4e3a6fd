"""Generates the two functions that run a plan, so that no Python runs between kernels and no size can go stale.

Both take a frame of 8-byte words. `measure` checks the guards, and writes the sizes of the arena and of the outputs.
`run` computes every offset again and launches the steps.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

from unfreeze.core import sizes
from unfreeze.core.assumptions import Assumptions
from unfreeze.core.sizes import Atom, Call, Size
from unfreeze.engine.compiler.ir.loops import STATUS, Buffer
from unfreeze.engine.compiler.passes.memory import Arena
from unfreeze.engine.cpu.blueprint import (
    ARENA,
    ARENA_BYTES,
    ARGUMENTS,
    CALLBACK,
    DETAIL,
    FAILED,
    FINISHED,
    FITS,
    FOLLOW,
    ITERATION,
    LAUNCH,
    MISFITS,
    PATIENCE,
    POOL,
    TOO_LARGE,
)
from unfreeze.engine.cpu.codegen import arithmetic
from unfreeze.engine.cpu.codegen.builder import Builder, Register, constant, integer
from unfreeze.engine.cpu.codegen.emitter import KernelCode
from unfreeze.engine.cpu.codegen.steps import Commit, Launch, Step

_SMALLEST_SHARE = 65_536
"""Less work than this is not worth handing to another thread."""
_COST_OF_A_LAUNCH = 512
_LARGEST_SIZE = 2**56


class FrameLayout:
    """Gives each size symbol, outside buffer, kernel and output size a word of the frame."""

    def __init__(self) -> None:
        self.words: dict[Hashable, int] = {}

    def __getitem__(self, key: Hashable) -> int:
        return self.words.setdefault(key, ARENA_BYTES + 1 + len(self.words))

    def __len__(self) -> int:
        return ARENA_BYTES + 1 + len(self.words)


class _CheckedBuilder(Builder):
    """Notes whether any sum or product overflows."""

    overflowed = constant("i1", 0)

    def binary(self, opcode: str, x: Register, y: Register) -> Register:
        if opcode not in ("add", "mul"):
            return super().binary(opcode, x, y)
        pair = self.call(f"llvm.s{opcode}.with.overflow.i64", "{i64, i1}", 1, x, y)
        self.overflowed = super().binary("or", self.overflowed, self.value("i1", 1, f"extractvalue {pair}, 1"))
        return self.value("i64", 1, f"extractvalue {pair}, 0")


class _Function:
    def __init__(self, code: Builder, layout: FrameLayout, arena: Arena) -> None:
        self.code, self._layout, self._arena = code, layout, arena
        self._sizes: dict[Size | Atom, Register] = {}
        self.slot_starts = [integer(0)]
        for tenants in arena.slots:
            nbytes = functools.reduce(functools.partial(self.code.intrinsic, "smax"), map(self.size, tenants))
            padded = self.code.binary("and", self.code.binary("add", nbytes, integer(127)), integer(-64))
            self.slot_starts.append(self.code.binary("add", self.slot_starts[-1], padded))

    def word(self, number: int) -> Register:
        return self.code.address("i64", Register("ptr", 1, "%frame"), integer(number))

    def read(self, number: int, scalar: str = "i64") -> Register:
        return self.code.load(scalar, 1, self.word(number))

    def size(self, size: Size) -> Register:
        if size not in self._sizes:
            self._sizes[size] = arithmetic.polynomial(self.code, size, 1, self._atom)
        return self._sizes[size]

    def _atom(self, atom: Atom) -> Register:
        if atom not in self._sizes:
            if isinstance(atom, Call):
                self._sizes[atom] = arithmetic.size_call(self.code, atom, list(map(self.size, atom.args)))
            else:
                self._sizes[atom] = self.read(self._layout[atom])
        return self._sizes[atom]

    def pointer(self, buffer: Buffer) -> Register:
        if buffer is STATUS:
            return self.word(FAILED)
        if buffer.row_of is not None:
            whole, row = buffer.row_of
            return self.code.address("i8", self.pointer(whole), self.size(row * buffer.nbytes))
        if buffer.home == "arena":
            return self.code.address("i8", self.read(ARENA, "ptr"), self.slot_starts[self._arena.slot_of[buffer]])
        return self.read(self._layout[buffer], "ptr")

    def text(self, result: int) -> str:
        return "\n".join(
            ("define i64 @entry(ptr %frame) {", self.code.text(), f"ret i64 {result}", "}", *self.code.declarations)
        )


def measure_code(layout: FrameLayout, arena: Arena, guards: Assumptions, outputs: Sequence[Buffer]) -> str:
    extents = [extent for buffer in outputs for extent in buffer.shape]
    every_size = [*extents, *(nbytes for tenants in arena.slots for nbytes in tenants)]
    code = _CheckedBuilder()
    if any(abs(coefficient) > _LARGEST_SIZE for size in every_size for _, coefficient in sizes.terms(size)):
        code.overflowed = constant("i1", 1)
    function = _Function(code, layout, arena)
    for test, values in (("icmp ne", guards.zero), ("icmp slt", guards.nonnegative)):
        for size in values:
            function.code.leave_if(function.code.binary(test, function.size(size), integer(0)), f"i64 {MISFITS}")
    function.code.store(function.slot_starts[-1], function.word(ARENA_BYTES))
    for buffer in outputs:
        for axis, extent in enumerate(buffer.shape):
            function.code.store(function.size(extent), function.word(layout[buffer, axis]))
    code.leave_if(code.overflowed, f"i64 {TOO_LARGE}")
    return function.text(FITS)


def run_code(layout: FrameLayout, arena: Arena, steps: Sequence[tuple[Step, KernelCode]]) -> str:
    """Each step comes with its buffers and sizes; only a launch has text too."""
    code = Builder()
    function = _Function(code, layout, arena)
    block = code.cell(f"[{max((len(kernel.buffers) + len(kernel.sizes) for _, kernel in steps), default=0)} x i64]")
    pool, launch = function.read(POOL, "ptr"), function.read(LAUNCH, "ptr")
    code.store(block, function.word(ARGUMENTS))
    committed = False
    for number, (step, kernel) in enumerate(steps):
        if isinstance(step, Commit):
            closed = code.binary("icmp eq", code.load("i8", 1, function.pointer(step.gate)), constant("i8", 0))
            code.leave_if(closed, f"i64 {FINISHED}")
            committed = True
            continue
        arguments = [*map(function.pointer, kernel.buffers), *(function.size(atom.size()) for atom in kernel.sizes)]
        for position, argument in enumerate(arguments):
            code.store(argument, code.address("i64", block, integer(position)))
        if isinstance(step, Launch):
            count = function.size(step.kernel.task.extent)
            if step.is_invariant:
                count = code.select(code.binary("icmp eq", function.read(ITERATION), integer(0)), count, integer(0))
            grain = function.size(sizes.ceildiv(_SMALLEST_SHARE, sizes.maximum(step.kernel.work, 1)))
            address = function.read(layout["kernel", kernel.text], "ptr")
            code.do(f"call void {launch.name}({pool}, {address}, {block}, {count}, {grain})")
            work = function.size(step.kernel.work * step.kernel.task.extent + _COST_OF_A_LAUNCH)
        else:
            script = function.read(layout["script", number], "ptr")
            work = code.value("i64", 1, f"call i64 @try_script(ptr %frame, {script}, {block})")
        failed = code.value("i1", 1, f"call i1 @after_step(ptr %frame, i64 {number}, {work})")
        if not committed:  # updates are never interrupted
            code.leave_if(failed, f"i64 {number}")
    return function.text(FINISHED) + _TRY_SCRIPT + _AFTER_STEP


# Returns no work if a script did the step, and otherwise enough for Python to get a turn. A profile leaves no patience.
_TRY_SCRIPT = f"""
define internal i64 @try_script(ptr %frame, ptr %script, ptr %arguments) {{
  %patience.at = getelementptr i64, ptr %frame, i64 {PATIENCE}
  %follow.at = getelementptr i64, ptr %frame, i64 {FOLLOW}
  %patience = load i64, ptr %patience.at
  %patient = icmp sgt i64 %patience, 0
  %exists = icmp ne ptr %script, null
  %tries = and i1 %patient, %exists
  br i1 %tries, label %follow, label %python
follow:
  %function = load ptr, ptr %follow.at
  %outcome = call i64 %function(ptr %script, ptr %arguments)
  %succeeded = icmp ne i64 %outcome, 0
  br i1 %succeeded, label %done, label %python
done:
  ret i64 0
python:
  ret i64 {2**62}
}}
"""

# Python gets a turn when the patience in the frame runs out: to run a fallback, to time a step or to notice Ctrl-C.
_AFTER_STEP = f"""
define internal i1 @after_step(ptr %frame, i64 %number, i64 %work) {{
  %failed.at = getelementptr i64, ptr %frame, i64 {FAILED}
  %detail.at = getelementptr i64, ptr %frame, i64 {DETAIL}
  %patience.at = getelementptr i64, ptr %frame, i64 {PATIENCE}
  %callback.at = getelementptr i64, ptr %frame, i64 {CALLBACK}
  %before = load i64, ptr %patience.at
  %patience = sub i64 %before, %work
  store i64 %patience, ptr %patience.at
  %status = load i64, ptr %failed.at
  %sound = icmp eq i64 %status, 0
  %due = icmp slt i64 %patience, 0
  %calls = and i1 %sound, %due
  br i1 %calls, label %python, label %done
python:
  store i64 1, ptr %failed.at
  store i64 %number, ptr %detail.at
  %callback = load ptr, ptr %callback.at
  call void %callback()
  br label %done
done:
  %outcome = load i64, ptr %failed.at
  %failed = icmp ne i64 %outcome, 0
  ret i1 %failed
}}
"""
