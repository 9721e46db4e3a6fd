"""A loaded blueprint, good for all sizes that pass its guards."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unfreeze._util.errors import EngineError
from unfreeze.core import sizes
from unfreeze.core.dtypes import Array
from unfreeze.core.mapped import aligned_bytes
from unfreeze.core.traits import Trait
from unfreeze.engine.compiler.ir.plans import PrepareCall
from unfreeze.engine.compiler.ir.references import References
from unfreeze.engine.cpu import blueprint as words
from unfreeze.engine.cpu.blueprint import Blueprint, HostStep
from unfreeze.engine.cpu.runtime import entering, jit
from unfreeze.engine.cpu.runtime.callback import WORK_BETWEEN_POLLS, ScriptWriter, Turns, connect
from unfreeze.engine.cpu.runtime.pool import Pool, shared_pool
from unfreeze.engine.profile import Event, recording
from unfreeze.ops.indexing.indexing import out_of_range

DirectCall: TypeAlias = Callable[[Sequence[Array]], list[Array]]
_Entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)


class Seat(NamedTuple):
    """What a script needs to run a plan."""

    run_address: int
    frame_address: int
    pointer_words: list[int]
    output_shapes: list[tuple[int, ...]]
    failed_step: ctypes.c_int64
    """Where the script puts what the run returned, if it failed."""
    report_to: Callable[[list[BaseException]], None]
    begin: Callable[[], None]
    end: Callable[[], None]
    """Raises what went wrong since `begin`."""
    release: Callable[[], None]


class _Workspace:
    """The frame and arena of one call. Calls that run at the same time each have their own."""

    def __init__(
        self, template: Any, steps: dict[int, HostStep], symbol_words: dict[sizes.Atom, int], write: ScriptWriter
    ) -> None:
        self.frame = type(template).from_buffer_copy(template)
        self.address, self.turns = ctypes.addressof(self.frame), Turns()
        self._callback = connect(self.frame, steps, symbol_words, self.turns, write)
        self.arena = aligned_bytes(0)
        self.shapes: Sequence[tuple[int, ...]] | None = None
        """What the frame was last measured for, with `pool`."""
        self.pool: Pool | None = None
        self.output_shapes: list[tuple[int, ...]] = []
        self.is_allocated = False
        """Whether the arena is known to be large enough for `shapes`."""


def _address(array: Array) -> int:
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type]  # several times quicker
    except (TypeError, ValueError):  # read-only, empty, or of a dtype without a buffer format
        return int(array.ctypes.data)


def fits(blueprint: Blueprint, shapes: Sequence[tuple[int, ...]]) -> bool:
    """Whether inputs of these shapes pass its guards. That loads no kernel and packs no weight."""
    frame = (ctypes.c_int64 * blueprint.frame_length)()
    frame[blueprint.threads_word] = shared_pool().threads
    for word, number, axis in blueprint.size_words.values():
        frame[word] = shapes[number][axis]
    return bool(_Entry(jit.address_of(blueprint.measure, optimise=False))(frame) == words.FITS)


def _is_long_product(step: HostStep) -> bool:
    """Whether it is a loop that the compiler made of a product. NumPy does none of its work."""
    return bool(step.op.name == "scan" and step.node.op.has(Trait.CONTRACTS | Trait.ATTENDS))


def _no_script(*step: object) -> None:
    return None


class Plan:
    def __init__(
        self,
        blueprint: Blueprint,
        references: References,
        prepare_call: PrepareCall,
        write_script: ScriptWriter = _no_script,
    ) -> None:
        """Loads `blueprint` for the program that `references` belong to."""
        find, self._write_script = references.find, write_script
        for parameter in find(blueprint.updated):
            assert parameter.flags.carray, "a parameter must be writable, aligned and contiguous"
        self._size_words, self._threads_word = list(blueprint.size_words.values()), blueprint.threads_word
        self._symbol_words = {atom: place.word for atom, place in blueprint.size_words.items()}
        self._pointer_words, self._outputs = blueprint.pointer_words, blueprint.outputs
        drivers = [(blueprint.measure, False), (blueprint.run, False)]
        measure, run, *kernels = jit.addresses_of(
            [*drivers, *((text, True) for text in blueprint.kernel_words.values())]
        )
        self._measure, self._run, self._run_address = _Entry(measure), _Entry(run), run

        self._template = (ctypes.c_int64 * blueprint.frame_length)()
        self._arrays: list[Array] = []
        for word, name in blueprint.array_words.items():
            self._arrays.append(np.require(find(name), requirements=("C", "A")))
            self._template[word] = self._arrays[-1].ctypes.data
        for word, address in zip(blueprint.kernel_words, kernels, strict=True):
            self._template[word] = address

        self._launches = {number: step._replace(nodes=find(step.nodes)) for number, step in blueprint.kernels.items()}
        self._checks = {number: step._replace(node=find(step.node)) for number, step in blueprint.checks.items()}
        self._host_steps: dict[int, HostStep] = {}
        for number, step in blueprint.fallbacks.items():
            node, op, attributes, constants = find((step.node, step.op, step.attributes, step.constants))
            attributes = prepare_call(op, constants, attributes)
            self._host_steps[number] = step._replace(node=node, op=op, attributes=attributes, constants=[])
        self.fallbacks = [step.node for step in self._host_steps.values() if not _is_long_product(step)]
        self.kernel_count = len(self._launches)
        self._idle: list[_Workspace] = []

    def _workspace(self) -> _Workspace:
        try:
            return self._idle.pop()
        except IndexError:
            return _Workspace(self._template, self._host_steps, self._symbol_words, self._write_script)

    def _measured(self, workspace: _Workspace, shapes: Sequence[tuple[int, ...]]) -> bool:
        frame, pool = workspace.frame, shared_pool()
        if shapes == workspace.shapes and pool is workspace.pool:
            return True
        workspace.shapes, workspace.is_allocated = None, False
        workspace.turns.drop_scripts(frame)
        frame[words.POOL], frame[words.LAUNCH], frame[self._threads_word] = pool.address, pool.launch, pool.threads
        for word, number, axis in self._size_words:
            frame[word] = shapes[number][axis]
        verdict = self._measure(frame)
        if verdict == words.TOO_LARGE:
            raise EngineError(
                f"expected tensors that fit in memory, but inputs of shapes {list(shapes)} make larger ones"
            )
        if verdict == words.FITS:
            workspace.output_shapes = [tuple([frame[word] for word in item.shape_words]) for item in self._outputs]
            workspace.shapes, workspace.pool = shapes, pool
        return bool(verdict == words.FITS)

    def arena_bytes(self, shapes: Sequence[tuple[int, ...]]) -> int | None:
        """The temporary memory that these shapes need, or None if the plan does not fit them."""
        workspace = self._workspace()
        try:
            return int(workspace.frame[words.ARENA_BYTES]) if self._measured(workspace, shapes) else None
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
            self._enter(workspace)
            return outputs
        finally:
            self._idle.append(workspace)

    def direct_call(self, inputs: Sequence[Array], places: Sequence[int]) -> DirectCall:
        """`__call__` with the least work, for ndarrays like `inputs`, however strided, at `places` in a list."""
        shapes = [array.shape for array in inputs]
        # The outputs come first in the tuple.
        count, dtypes = len(self._outputs), [output.dtype for output in self._outputs]
        table = entering.table(self._pointer_words, [*(count + place for place in places), *range(count)])
        idle, enter, run, empty = self._idle, entering.entry(), self._run_address, np.empty

        def in_general(arrays: Sequence[Array]) -> list[Array]:
            outputs = self([np.require(arrays[place], requirements=("C", "A")) for place in places])
            assert outputs is not None
            return outputs

        def call(arrays: Sequence[Any]) -> list[Array]:
            workspace = self._workspace()
            try:
                is_ready = workspace.shapes == shapes and workspace.pool is shared_pool() and recording.get() is None
                if is_ready and workspace.is_allocated:
                    try:
                        outputs = [*map(empty, workspace.output_shapes, dtypes)]
                    except MemoryError:  # the general way says for what
                        return in_general(arrays)
                    held, workspace.turns.spans = (*outputs, *arrays), None
                    if (step := enter(run, workspace.address, table, id(held))) != entering.NOT_DENSE:
                        if step != words.FINISHED or workspace.turns.errors:
                            self._raise_failure(step, workspace)
                        return outputs
            finally:
                idle.append(workspace)
            return in_general(arrays)

        return call

    def seat(self, shapes: Sequence[tuple[int, ...]]) -> Seat:
        """A workspace for a script, ready for inputs of `shapes`, which must fit."""
        workspace = self._workspace()
        is_fit = self._measured(workspace, shapes)
        assert is_fit
        self._allocate(workspace)
        failed_step = ctypes.c_int64()

        def begin() -> None:
            failed_step.value = words.FINISHED
            self._begin(workspace)

        def release() -> None:
            workspace.turns.report_to([])
            self._idle.append(workspace)

        return Seat(
            self._run_address,
            workspace.address,
            self._pointer_words,
            workspace.output_shapes,
            failed_step,
            workspace.turns.report_to,
            begin,
            lambda: self._end(workspace, failed_step.value),
            release,
        )

    def _enter(self, workspace: _Workspace) -> None:
        self._begin(workspace)
        self._end(workspace, self._run(workspace.frame))

    def _begin(self, workspace: _Workspace) -> None:
        frame, turns = workspace.frame, workspace.turns
        turns.spans, turns.resumed = (None, 0) if recording.get() is None else ([], time.perf_counter())
        frame[words.FAILED], frame[words.ITERATION], frame[words.PATIENCE] = 0, 0, turns.patience()

    def _end(self, workspace: _Workspace, step: int) -> None:
        if (events := recording.get()) is not None:
            self._record(workspace, events)
            workspace.turns.spans = None  # a script may run this frame next, without `_begin`
            workspace.frame[words.PATIENCE] = WORK_BETWEEN_POLLS
        if step != words.FINISHED or workspace.turns.errors:
            self._raise_failure(step, workspace)

    def _allocate(self, workspace: _Workspace) -> list[Array]:
        """Grows the arena if need be, and returns new arrays for the outputs."""
        frame = workspace.frame
        try:
            if frame[words.ARENA_BYTES] > workspace.arena.size:
                workspace.arena = aligned_bytes(0)  # so that the old and the new one never exist together
                arena = aligned_bytes(frame[words.ARENA_BYTES])
                frame[words.ARENA] = arena.ctypes.data
                workspace.arena = arena
            workspace.is_allocated = True
            return [
                np.empty(shape, output.dtype)
                for shape, output in zip(workspace.output_shapes, self._outputs, strict=True)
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
            raise out_of_range(frame[words.DETAIL], extent, check.from_end)
