"""A compiled program, good for all sizes that pass its guards."""

from __future__ import annotations

import ctypes
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze.core import sizes
from unfreeze.core.dtypes import Array
from unfreeze.core.program import Program
from unfreeze.core.variable import flatten, map_operands
from unfreeze.engine.compiler.loops import THREADS, Buffer
from unfreeze.engine.compiler.lowering import PrepareCall, lower
from unfreeze.engine.compiler.memory import plan_arena
from unfreeze.engine.compiler.products import aligned_empty
from unfreeze.engine.compiler.schedule import Fallback, Launch, Step, schedule
from unfreeze.engine.cpu import driver, jit, target
from unfreeze.engine.cpu.emitter import KernelCode, emit_kernel
from unfreeze.engine.cpu.pool import shared_pool
from unfreeze.engine.profile import Event, recording, timing
from unfreeze.ops._indexing import out_of_range

_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)
_Launch = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))


def _code_of(step: Step, lanes: int) -> KernelCode:
    if isinstance(step, Launch):
        return emit_kernel(step.kernel, lanes)
    return KernelCode(
        "", [*flatten(step.operands), *step.call.results] if isinstance(step, Fallback) else [step.gate], []
    )


class _Workspace:
    """The frame and arena of one call. Calls that run at the same time each have their own."""

    def __init__(self, template: Any, steps: dict[int, Fallback], symbol_words: dict[sizes.Atom, int]) -> None:
        self.frame = type(template).from_buffer_copy(template)
        self.arena = aligned_empty(0)
        self.errors: list[BaseException] = []
        frame, errors = self.frame, self.errors  # the callback must not hold the arena in a cycle

        def call_back(number: int, addresses: Any) -> None:
            try:
                _run_fallback(steps[number], addresses, {atom: frame[word] for atom, word in symbol_words.items()})
            except BaseException as error:  # it cannot pass through generated code
                errors.append(error)
                frame[driver.FAILED] = 1

        self._callback = _Callback(call_back)
        self.frame[driver.CALLBACK] = ctypes.cast(self._callback, ctypes.c_void_p).value


def _run_fallback(step: Fallback, addresses: Any, symbols: dict[sizes.Atom, int]) -> None:
    def array(buffer: Buffer, address: int) -> Array:
        shape: Any = [sizes.substitute(extent, symbols) for extent in buffer.shape]
        memory = (ctypes.c_char * (math.prod(shape) * buffer.dtype.itemsize)).from_address(address)
        return np.frombuffer(memoryview(memory), buffer.dtype).reshape(shape)

    call = step.call
    arrays = {
        buffer: array(buffer, addresses[at]) for at, buffer in enumerate([*flatten(step.operands), *call.results])
    }
    with call.node.op.explaining_errors(call.node.operands, call.node), timing(call.node):
        results = call.op.evaluate(map_operands(arrays.__getitem__, step.operands), call.attributes)
    for buffer, result in zip(call.results, results, strict=True):
        arrays[buffer][...] = result


class Plan:
    def __init__(self, program: Program, shapes: Sequence[tuple[int, ...]], prepare_call: PrepareCall) -> None:
        backend = target.host()
        lowered = lower(program, shapes, backend, prepare_call)
        work = schedule(lowered, backend)
        steps = [(step, _code_of(step, backend.lanes)) for step in work.steps]
        lowered.assumptions.examples = {**lowered.assumptions.examples, THREADS: 2}
        arena = plan_arena([kernel.buffers for _, kernel in steps], lowered.assumptions.example)

        layout = driver.FrameLayout()
        self._symbol_words = {atom: layout[atom] for atom in lowered.symbols}
        self._size_words = [(layout[atom], number, axis) for atom, (number, axis) in lowered.symbols.items()]
        self._threads_word = layout[THREADS]
        self._input_words = [layout[buffer] for buffer in lowered.inputs]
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
        self._launches = [(step.kind, step.nodes, step.operations) for step in work.steps if isinstance(step, Launch)]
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
        frame[driver.FAILED], frame[driver.POOL], frame[driver.LAUNCH] = 0, pool.address, pool.launch
        frame[self._threads_word] = pool.threads
        for word, number, axis in self._size_words:
            frame[word] = shapes[number][axis]
        return bool(self._measure(frame))

    def arena_bytes(self, shapes: Sequence[tuple[int, ...]]) -> int | None:
        """The temporary memory that these shapes need, or None if the plan does not fit them."""
        workspace = _Workspace(self._template, self.fallbacks, self._symbol_words)
        return int(workspace.frame[driver.ARENA_BYTES]) if self._measured(workspace, shapes) else None

    def __call__(self, inputs: Sequence[Array]) -> list[Array] | None:
        """The outputs, or None if the plan does not fit the inputs' shapes. Inputs must be contiguous and aligned."""
        workspace = self._workspace()
        try:
            if not self._measured(workspace, [array.shape for array in inputs]):
                return None
            frame = workspace.frame
            if frame[driver.ARENA_BYTES] > workspace.arena.size:
                workspace.arena = aligned_empty(0)  # so that the old and the new one never exist together
                workspace.arena = aligned_empty(frame[driver.ARENA_BYTES])
                frame[driver.ARENA] = workspace.arena.ctypes.data
            for word, array in zip(self._input_words, inputs, strict=True):
                frame[word] = array.ctypes.data
            outputs = []
            for word, dtype, size_words in self._outputs:
                outputs.append(np.empty([frame[size_word] for size_word in size_words], dtype))
                frame[word] = outputs[-1].ctypes.data
            step = self._run(frame) if (events := recording.get()) is None else self._run_timed(workspace, events)
            if step != driver.FINISHED:
                self._raise_failure(step, workspace)
            return outputs
        finally:
            self._idle.append(workspace)

    def _run_timed(self, workspace: _Workspace, events: list[Event]) -> int:
        """Puts a timer between the driver and the pool, so that a plan that is not profiled pays nothing."""
        frame, launches = workspace.frame, iter(self._launches)
        symbols = {atom: frame[word] for atom, word in self._symbol_words.items()}
        launch = _Launch(frame[driver.LAUNCH])
        spans: list[tuple[float, float]] = []

        def timed(*arguments: int) -> None:
            start = time.perf_counter()
            launch(*arguments)
            spans.append((start, time.perf_counter() - start))

        callback = _Launch(timed)
        frame[driver.LAUNCH] = ctypes.cast(callback, ctypes.c_void_p).value
        step: int = self._run(frame)
        for (start, seconds), (kind, nodes, operations) in zip(spans, launches, strict=False):
            count = sizes.substitute(operations, symbols)
            events.append(Event(kind, tuple(map(repr, nodes)), start, seconds, count if isinstance(count, int) else 0))
        return step

    def _raise_failure(self, step: int, workspace: _Workspace) -> None:
        if workspace.errors:
            raise workspace.errors.pop()
        check, frame = self._checks[step], workspace.frame
        extent = sizes.substitute(check.extent, {atom: frame[word] for atom, word in self._symbol_words.items()})
        assert isinstance(extent, int)
        with check.node.op.explaining_errors(check.node.operands, check.node):
            raise out_of_range(frame[driver.DETAIL], extent, check.from_end)
