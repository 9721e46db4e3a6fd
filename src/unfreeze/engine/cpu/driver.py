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
from unfreeze.engine.compiler.loops import STATUS, THREADS, Buffer
from unfreeze.engine.compiler.memory import Arena
from unfreeze.engine.compiler.schedule import Commit, Fallback, Launch, Step
from unfreeze.engine.cpu import arithmetic
from unfreeze.engine.cpu.builder import Builder, Register, constant, integer
from unfreeze.engine.cpu.emitter import KernelCode

FAILED, DETAIL, POOL, LAUNCH, CALLBACK, ARENA, ARENA_BYTES = range(7)
"""The first words of a frame. `FAILED` and `DETAIL` are the status."""
FINISHED = -1
"""What `run` returns unless a step failed, in which case it returns that step's number."""

_SMALLEST_SHARE = 16_384
"""Less work than this is not worth handing to another thread."""
_SHARES_PER_THREAD = 8


class FrameLayout:
    """Gives each size symbol, outside buffer, kernel and output size a word of the frame."""

    def __init__(self) -> None:
        self.words: dict[Hashable, int] = {}

    def __getitem__(self, key: Hashable) -> int:
        return self.words.setdefault(key, ARENA_BYTES + 1 + len(self.words))

    def __len__(self) -> int:
        return ARENA_BYTES + 1 + len(self.words)


class _Function:
    def __init__(self, layout: FrameLayout, arena: Arena) -> None:
        self.code, self._layout, self._arena = Builder(), layout, arena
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
        if buffer.home == "arena":
            return self.code.address("i8", self.read(ARENA, "ptr"), self.slot_starts[self._arena.slot_of[buffer]])
        return self.read(self._layout[buffer], "ptr")

    def text(self, result: int) -> str:
        return "\n".join(
            ("define i64 @entry(ptr %frame) {", self.code.text(), f"ret i64 {result}", "}", *self.code.declarations)
        )


def measure_code(layout: FrameLayout, arena: Arena, guards: Assumptions, outputs: Sequence[Buffer]) -> str:
    """Returns 1 if the plan fits the sizes in the frame, and 0 if not."""
    function = _Function(layout, arena)
    for test, values in (("icmp ne", guards.zero), ("icmp slt", guards.nonnegative)):
        for size in values:
            function.code.leave_if(function.code.binary(test, function.size(size), integer(0)), "i64 0")
    function.code.store(function.slot_starts[-1], function.word(ARENA_BYTES))
    for buffer in outputs:
        for axis, extent in enumerate(buffer.shape):
            function.code.store(function.size(extent), function.word(layout[buffer, axis]))
    return function.text(1)


def run_code(layout: FrameLayout, arena: Arena, steps: Sequence[tuple[Step, KernelCode]]) -> str:
    """Each step comes with its buffers and sizes; only a launch has text too."""
    function = _Function(layout, arena)
    code = function.code
    block = code.cell(f"[{max((len(kernel.buffers) + len(kernel.sizes) for _, kernel in steps), default=0)} x i64]")
    pool, launch = function.read(POOL, "ptr"), function.read(LAUNCH, "ptr")
    for number, (step, kernel) in enumerate(steps):
        if isinstance(step, Commit):
            closed = code.binary("icmp eq", code.load("i8", 1, function.pointer(step.gate)), constant("i8", 0))
            code.leave_if(closed, f"i64 {FINISHED}")
            continue
        arguments = [*map(function.pointer, kernel.buffers), *(function.size(atom.size()) for atom in kernel.sizes)]
        for position, argument in enumerate(arguments):
            code.store(argument, code.address("i64", block, integer(position)))
        if isinstance(step, Launch):
            count = step.kernel.task.extent
            least = function.size(sizes.ceildiv(_SMALLEST_SHARE, sizes.maximum(step.kernel.work, 1)))
            grain = code.intrinsic("smax", least, function.size(count // (_SHARES_PER_THREAD * THREADS.size())))
            address = function.read(layout["kernel", kernel.text], "ptr")
            code.do(f"call void {launch.name}({pool}, {address}, {block}, {function.size(count)}, {grain})")
        else:
            code.do(f"call void {function.read(CALLBACK, 'ptr').name}(i64 {number}, {block})")
        if isinstance(step, Fallback) or step.check is not None:
            code.leave_if(code.binary("icmp ne", function.read(FAILED), integer(0)), f"i64 {number}")
    return function.text(FINISHED)
