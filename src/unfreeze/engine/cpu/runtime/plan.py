"""A compiled program, good for all sizes that pass its guards."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from unfreeze._util.errors import EngineError
from unfreeze.core import sizes
from unfreeze.core.dtypes import Array
from unfreeze.core.mapped import aligned_bytes
from unfreeze.core.program import Program
from unfreeze.core.variable import Variable, flatten
from unfreeze.engine.compiler.loops import THREADS, Buffer
from unfreeze.engine.compiler.lowering import PrepareCall, lower
from unfreeze.engine.compiler.memory import plan_arena
from unfreeze.engine.compiler.schedule import Fallback, Launch, Step, schedule
from unfreeze.engine.compiler.signature import signature
from unfreeze.engine.cpu import driver, jit, target
from unfreeze.engine.cpu.callback import Turns, connect
from unfreeze.engine.cpu.emitter import KernelCode, emit_kernel
from unfreeze.engine.cpu.pool import Pool, shared_pool
from unfreeze.engine.profile import Event, recording
from unfreeze.engine.threads import get_threads
from unfreeze.ops.indexing.indexing import out_of_range

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_Repeat = ctypes.CFUNCTYPE(ctypes.c_int64, _Entry, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


class Cursor(NamedTuple):
    """A buffer that moves by `stride` bytes with each iteration of a loop, or back and forth if it `alternates`."""

    first: Array
    stride: int = 0
    alternates: bool = False


def _code_of(step: Step, lanes: int, written: dict[Hashable, tuple[KernelCode, list[Buffer]]]) -> KernelCode:
    if isinstance(step, Launch):
        key, buffers = signature(step.kernel)
        if (found := written.get(key)) is None:
            found = written[key] = emit_kernel(step.kernel, lanes), buffers
        code, own = found[0], dict(zip(found[1], buffers, strict=True))
        return KernelCode(code.text, [own.get(buffer, buffer) for buffer in code.buffers], code.sizes)
    return KernelCode(
        "", [*flatten(step.operands), *step.call.results] if isinstance(step, Fallback) else [step.gate], []
    )


def _hoist_packing(steps: Sequence[tuple[Step, KernelCode]], steady: set[Buffer]) -> list[Buffer]:
    """Marks the steps that pack what a loop never changes, and returns the panels, which must outlive an iteration."""
    panels = []
    for step, code in steps:
        changing = [buffer for buffer in code.buffers if buffer not in steady and buffer.home != "array"]
        if isinstance(step, Launch) and step.kind == "pack" and [buffer.home for buffer in changing] == ["arena"]:
            step.is_invariant = True
            panels += changing
    return panels


class _Workspace:
    """The frame and arena of one call. Calls that run at the same time each have their own."""

    def __init__(self, template: Any, steps: dict[int, Fallback], symbol_words: dict[sizes.Atom, int]) -> None:
        self.frame = type(template).from_buffer_copy(template)
        self.turns = Turns()
        self._callback = connect(self.frame, steps, symbol_words, self.turns)
        self.arena = aligned_bytes(0)
        self.shapes: Sequence[tuple[int, ...]] | None = None
        """What the frame was last measured for, with `pool`."""
        self.pool: Pool | None = None
        self.output_shapes: list[list[int]] = []


def _address(array: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]  # several times quicker
    except (TypeError, ValueError):  # read-only, empty, or of a dtype without a buffer format
        return int(array.ctypes.data)


class Plan:
    """`invariant` has the inputs that stay the same throughout `repeat`."""

    def __init__(
        self,
        program: Program,
        shapes: Sequence[tuple[int, ...]],
        prepare_call: PrepareCall,
        invariant: Collection[Variable] = (),
    ) -> None:
        backend = target.host()
        lowered = lower(program, shapes, backend, prepare_call)
        work = schedule(lowered, backend, get_threads())
        written: dict[Hashable, tuple[KernelCode, list[Buffer]]] = {}
        steps = [(step, _code_of(step, backend.lanes, written)) for step in work.steps]
        for parameter in lowered.updates:
            assert parameter.array is not None
            assert parameter.array.flags.carray, "a parameter must be writable, aligned and contiguous"
        lowered.assumptions.examples = {**lowered.assumptions.examples, THREADS: 2}
        steady = {buffer for item, buffer in zip(program.inputs, lowered.inputs, strict=True) if item in invariant}
        lasting = _hoist_packing(steps, steady) if steady else []
        arena = plan_arena([lasting, *(kernel.buffers for _, kernel in steps), lasting], lowered.assumptions.example)

        layout = driver.FrameLayout()
        self._symbol_words = {atom: layout[atom] for atom in lowered.symbols}
        self._size_words = [(layout[atom], number, axis) for atom, (number, axis) in lowered.symbols.items()]
        self._threads_word = layout[THREADS]
        self._pointer_words = [layout[buffer] for buffer in (*lowered.inputs, *work.outputs)]
        self._outputs = [
            (layout[buffer], buffer.dtype, [layout[buffer, axis] for axis in range(len(buffer.shape))])
            for buffer in work.outputs
        ]
        self._measure = _Entry(
            jit.address_of(driver.measure_code(layout, arena, lowered.assumptions, work.outputs), optimise=False)
        )
        self._run = _Entry(jit.address_of(driver.run_code(layout, arena, steps), optimise=False))

        self._template = (ctypes.c_int64 * len(layout))()
        self._arrays: list[Array] = []
        for key, word in layout.words.items():
            if isinstance(key, Buffer) and key.array is not None:
                self._arrays.append(np.require(key.array, requirements=("C", "A")))
                self._template[word] = self._arrays[-1].ctypes.data
            elif isinstance(key, tuple) and key[0] == "kernel":
                self._template[word] = jit.address_of(key[1])
        self.fallbacks = {number: step for number, (step, _) in enumerate(steps) if isinstance(step, Fallback)}
        self._launches = {
            number: (step.kind, step.nodes, step.operations)
            for number, step in enumerate(work.steps)
            if isinstance(step, Launch)
        }
        self.kernel_count = len(self._launches)
        self._checks = {
            number: step.check for number, step in enumerate(work.steps) if isinstance(step, Launch) and step.check
        }
        self._idle: list[_Workspace] = []

    def _workspace(self) -> _Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return _Workspace(self._template, self.fallbacks, self._symbol_words)

    def _measured(self, workspace: _Workspace, shapes: Sequence[tuple[int, ...]]) -> bool:
        frame, pool = workspace.frame, shared_pool()
        if shapes == workspace.shapes and pool is workspace.pool:
            return True
        workspace.shapes = None
        frame[driver.POOL], frame[driver.LAUNCH], frame[self._threads_word] = pool.address, pool.launch, pool.threads
        for word, number, axis in self._size_words:
            frame[word] = shapes[number][axis]
        verdict = self._measure(frame)
        if verdict == driver.TOO_LARGE:
            raise EngineError(
                f"expected tensors that fit in memory, but inputs of shapes {list(shapes)} make larger ones"
            )
        if verdict == driver.FITS:
            workspace.output_shapes = [[frame[word] for word in size_words] for _, _, size_words in self._outputs]
            workspace.shapes, workspace.pool = shapes, pool
        return bool(verdict == driver.FITS)

    def arena_bytes(self, shapes: Sequence[tuple[int, ...]]) -> int | None:
        """The temporary memory that these shapes need, or None if the plan does not fit them."""
        workspace = self._workspace()
        try:
            return int(workspace.frame[driver.ARENA_BYTES]) if self._measured(workspace, shapes) else None
        finally:
            self._idle.append(workspace)

    def __call__(self, inputs: Sequence[Array]) -> list[Array] | None:
        """The outputs, or None if the plan does not fit the inputs' shapes. Inputs must be contiguous and aligned."""
        workspace = self._workspace()
        try:
            if not self._measured(workspace, [array.shape for array in inputs]):
                return None
            frame, outputs = workspace.frame, self._allocate(workspace)
            for word, array in zip(self._pointer_words, (*inputs, *outputs), strict=True):
                frame[word] = _address(array)
            self._enter(workspace, self._run)
            return outputs
        finally:
            self._idle.append(workspace)

    def repeat(self, cursors: Sequence[Cursor], count: int) -> None:
        """Runs `count` times in one foreign call. There is a cursor for each input and then each output."""
        workspace = self._workspace()
        try:
            shapes = [cursor.first.shape for cursor in cursors]
            inputs = len(cursors) - len(self._outputs)
            fits = (
                self._measured(workspace, shapes[:inputs])
                and [array.shape for array in self._allocate(workspace)] == shapes[inputs:]
            )
            assert fits, "the caller must have seen this plan give these shapes"
            rows = zip(self._pointer_words, cursors, strict=True)
            moves = [(word, c.first.ctypes.data, c.stride, 1 if c.alternates else -1) for word, c in rows]
            table = np.array([*moves, (driver.ITERATION, 0, 1, -1)], np.int64)
            repeat = _Repeat(jit.address_of(driver.REPEAT))
            self._enter(workspace, lambda frame: repeat(self._run, frame, table.ctypes.data, len(table), count))
        finally:
            self._idle.append(workspace)

    def _enter(self, workspace: _Workspace, entry: Callable[[Any], int]) -> None:
        frame, turns, events = workspace.frame, workspace.turns, recording.get()
        turns.spans, turns.resumed = (None, 0) if events is None else ([], time.perf_counter())
        frame[driver.FAILED], frame[driver.ITERATION], frame[driver.PATIENCE] = 0, 0, turns.patience()
        step = entry(frame)
        if events is not None:
            self._record(workspace, events)
        if step != driver.FINISHED or turns.errors:
            self._raise_failure(step, workspace)

    def _allocate(self, workspace: _Workspace) -> list[Array]:
        """Grows the arena if need be, and returns new arrays for the outputs."""
        frame = workspace.frame
        try:
            if frame[driver.ARENA_BYTES] > workspace.arena.size:
                workspace.arena = aligned_bytes(0)  # so that the old and the new one never exist together
                arena = aligned_bytes(frame[driver.ARENA_BYTES])
                frame[driver.ARENA] = arena.ctypes.data
                workspace.arena = arena
            return [
                np.empty(shape, output[1]) for shape, output in zip(workspace.output_shapes, self._outputs, strict=True)
            ]
        except (MemoryError, ValueError) as error:
            raise EngineError(
                f"expected tensors that fit in memory, for inputs of shapes {workspace.shapes}: {error}"
            ) from None

    def _record(self, workspace: _Workspace, events: list[Event]) -> None:
        symbols = {atom: workspace.frame[word] for atom, word in self._symbol_words.items()}
        for number, start, end in workspace.turns.spans or ():
            if number in self._launches:
                kind, nodes, operations = self._launches[number]
                count = sizes.substitute(operations, symbols)
                events.append(
                    Event(kind, tuple(map(repr, nodes)), start, end - start, count if isinstance(count, int) else 0)
                )

    def _raise_failure(self, step: int, workspace: _Workspace) -> None:
        if workspace.turns.errors:
            raise workspace.turns.errors.pop()
        check, frame = self._checks[step], workspace.frame
        extent = sizes.substitute(check.extent, {atom: frame[word] for atom, word in self._symbol_words.items()})
        assert isinstance(extent, int)
        with check.node.op.explaining_errors(check.node.operands, check.node):
            raise out_of_range(frame[driver.DETAIL], extent, check.from_end)
