"""A program compiled for a GPU, good for all sizes that pass its guards."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from unfreeze._util.errors import EngineError
from unfreeze.core import dtypes, sizes
from unfreeze.core.dtypes import Array
from unfreeze.core.program import Program
from unfreeze.core.sizes import Atom, Size
from unfreeze.core.variable import flatten, held_array, map_operands
from unfreeze.engine.compiler.ir.loops import STATUS, Buffer
from unfreeze.engine.compiler.ir.plans import Fallback, PrepareCall
from unfreeze.engine.cuda.blueprint import Blueprint, CublasCall, DeviceStep
from unfreeze.engine.cuda.emitter import FAILURE
from unfreeze.engine.cuda.footprint import aligned
from unfreeze.engine.cuda.gpu import GEMM_TYPES, Gpu, Operand
from unfreeze.engine.cuda.memory import DeviceArray, cupy_has, store_of
from unfreeze.engine.cuda.products import Matrices
from unfreeze.engine.device import Precision
from unfreeze.engine.profile import Event, recording, timing
from unfreeze.ops.indexing.indexing import out_of_range

Shapes: TypeAlias = tuple[tuple[int, ...], ...]
Command: TypeAlias = Callable[[], None]
T = TypeVar("T")

_STEP_SHIFT = 40
"""The status word holds the number of the step that failed, above the place of the element."""
NARROW_INDEX_LIMIT = 2**30
"""Below this, indices take 32 bits, which divide several times faster. It leaves room for overhanging tiles."""
_KEPT = 64
"""Shapes for each plan, and sets of addresses for each shape."""


def _recent(cache: dict[Any, T], key: Hashable, make: Callable[[], T]) -> T:
    cache[key] = found = cache.pop(key) if key in cache else make()
    if len(cache) > _KEPT:
        del cache[next(iter(cache))]
    return found


class _Sizes:
    """What follows from the shapes of one call's inputs."""

    def __init__(self, blueprint: Blueprint, shapes: Shapes) -> None:
        self._blueprint = blueprint
        self._symbols: dict[Atom, Size] = {atom: shapes[at][axis] for atom, (at, axis) in blueprint.symbols.items()}
        self._known: dict[Size, int] = {}
        self.fits = (
            tuple(map(self.shape, blueprint.inputs)) == shapes
            and all(self(size) == 0 for size in blueprint.assumptions.zero)
            and all(self(size) >= 0 for size in blueprint.assumptions.nonnegative)
        )
        self.offsets: dict[Buffer, int] = {}
        self.scripts: dict[Hashable, _Script] = {}
        if self.fits:
            self._lay_out()

    def __call__(self, size: Size) -> int:
        if size not in self._known:
            self._known[size] = int(sizes.substitute(size, self._symbols))  # type: ignore[arg-type]
        return self._known[size]

    def shape(self, buffer: Buffer) -> tuple[int, ...]:
        return tuple(map(self, buffer.shape))

    def _lay_out(self) -> None:
        """Inputs and outputs come last, as a call with device arrays needs no room for them."""
        blueprint = self._blueprint
        self.offsets, end = blueprint.packing.offsets(self)
        others = [STATUS, *blueprint.outputs, *blueprint.inputs]
        starts = list(itertools.accumulate((aligned(self(buffer.nbytes)) for buffer in others), initial=end))
        self.offsets.update(zip(others, starts, strict=False))
        self.temporary_bytes, self.total_bytes = starts[1], starts[-1]
        self.output_shapes = list(map(self.shape, blueprint.outputs))
        self.index_bits = 32 if all(abs(self(size)) < NARROW_INDEX_LIMIT for size in blueprint.indices) else 64


class _Run:
    """Commands with no host work between them. They are launched one by one at first, and then as a CUDA graph."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.commands: list[tuple[DeviceStep | None, Command]] = []
        self._replay: Command | None = None
        self._has_run = False

    def _launch(self) -> None:
        for _, command in self.commands:
            command()

    def __call__(self) -> None:
        if self._replay is None and self._has_run and len(self.commands) > 1:
            self._replay = self._gpu.capture(self._launch)
        self._has_run = True  # which also loads lazy modules, as must happen outside a capture
        (self._replay or self._launch)()

    def profile(self, size: _Sizes, events: list[Event]) -> None:
        for step, command in self.commands:
            start, seconds = time.perf_counter(), self._gpu.seconds(command)
            if step is not None:
                events.append(Event(step.kind, tuple(map(repr, step.nodes)), start, seconds, size(step.operations)))


class _Script:
    """The steps with every address and size filled in."""

    def __init__(self, addresses: Mapping[Buffer, int], parts: list[_Run | Fallback]) -> None:
        self.addresses, self.parts = addresses, parts


class Plan:
    def __init__(
        self, gpu: Gpu, precision: Precision, program: Program, shapes: Sequence[tuple[int, ...]], prepare: PrepareCall
    ) -> None:
        self._gpu, self._precision, self._store = gpu, precision, store_of(gpu)
        self._blueprint = blueprint = Blueprint(program, shapes, precision)
        self._changing = {
            id(held_array(item)) for item in (*program.stored, *program.updates) if item.kind != "constant"
        }
        self._sizes: dict[Shapes, _Sizes] = {}
        self._functions: dict[int, dict[str, Any]] = {}
        calls = [step.call for step in blueprint.steps if isinstance(step, Fallback)]
        self._attributes = {call: prepare(call.op, call.constants, call.attributes) for call in calls}
        self.fallbacks = [call.node for call in calls]
        self.kernel_count = len(blueprint.steps) - len(self.fallbacks)
        with gpu.turn():
            self._arena = self._store.arena()
            self._compiled(self._measured(shapes).index_bits)

    def _compiled(self, index_bits: int) -> dict[str, Any]:
        if index_bits not in self._functions:
            texts = [kernel.code.text for kernel in self._blueprint.kernels]
            self._functions[index_bits] = dict(zip(texts, self._store.functions(texts, index_bits), strict=True))
        return self._functions[index_bits]

    @functools.cached_property
    def _stored(self) -> dict[Buffer, Any]:
        """The weights on the device. They go there with the first run."""
        return {
            buffer: (self._store.parameter if id(buffer.array) in self._changing else self._store.constant)(
                buffer.array
            )
            for buffer in (*self._blueprint.buffers, *self._blueprint.updated)
            if buffer.array is not None
        }

    @functools.cached_property
    def _parameters(self) -> list[Any]:
        return [held for buffer, held in self._stored.items() if id(buffer.array) in self._changing]

    def _measured(self, shapes: Sequence[tuple[int, ...]]) -> _Sizes:
        key = tuple(shapes)
        return _recent(self._sizes, key, lambda: _Sizes(self._blueprint, key))

    def arena_bytes(self, shapes: Sequence[tuple[int, ...]]) -> int | None:
        """The temporary memory that these shapes need, or None if the plan does not fit them."""
        with self._gpu.turn():
            size = self._measured(shapes)
        return size.temporary_bytes if size.fits else None

    def __call__(self, inputs: Sequence[Any]) -> list[Any] | None:
        """The outputs, or None if the plan does not fit. They stay on the device if an input is, except in training."""
        gpu, blueprint = self._gpu, self._blueprint
        with gpu.turn():
            size = self._measured([array.shape for array in inputs])
            if not size.fits:
                return None
            pairs = list(zip(blueprint.inputs, inputs, strict=True))
            lent = {buffer: array for buffer, array in pairs if isinstance(array, DeviceArray)}
            results = list(zip(blueprint.outputs, size.output_shapes, strict=True))
            if lent and not blueprint.updated:
                kept = [(buffer, shape) for buffer, shape in results if cupy_has(buffer.dtype)]
                lent |= {buffer: DeviceArray(gpu, gpu.empty(shape, buffer.dtype)) for buffer, shape in kept}
            for parameter in self._parameters:
                parameter.refresh()
            all_lent = len(lent) == len(pairs) + len(results)
            with self._arena.lent(size.temporary_bytes if all_lent else size.total_bytes) as base:
                outside = {buffer: array.address for buffer, array in lent.items()}
                script = _recent(size.scripts, (base, *outside.items()), lambda: self._script(size, base, outside))
                try:
                    for buffer, array in pairs:
                        if buffer not in lent:
                            gpu.upload(script.addresses[buffer], array)
                    self._perform(script, size)
                    return [lent.get(buffer) or self._fetched(buffer, script, size) for buffer, _ in results]
                finally:
                    gpu.synchronize()

    def _script(self, size: _Sizes, base: int, outside: Mapping[Buffer, int]) -> _Script:
        addresses = {buffer: base + offset for buffer, offset in size.offsets.items()}
        addresses |= {buffer: held.memory.ptr for buffer, held in self._stored.items()} | dict(outside)
        gpu, functions, run = self._gpu, self._compiled(size.index_bits), _Run(self._gpu)
        parts: list[_Run | Fallback] = [run]
        if self._blueprint.has_status:
            run.commands.append((None, functools.partial(gpu.fill, addresses[STATUS], 0xFF, 8)))
        for number, step in enumerate(self._blueprint.steps):
            if isinstance(step, Fallback):
                parts += [step, run := _Run(gpu)]
            elif isinstance(step.work, CublasCall):
                if size(step.work.result.nbytes):
                    run.commands.append((step, self._product(step.work, size, addresses)))
            else:
                code, (blocks, block) = step.work.code, step.work.layout(*map(size, step.work.extents))
                arguments = [addresses[buffer] for buffer in code.buffers]
                arguments += [number << _STEP_SHIFT if item == FAILURE.size() else size(item) for item in code.sizes]
                if blocks:
                    launch = functools.partial(gpu.launch, functions[code.text], blocks, block, arguments)
                    run.commands.append((step, launch))
        return _Script(addresses, parts)

    def _product(self, call: CublasCall, size: _Sizes, addresses: Mapping[Buffer, int]) -> Command:
        """cuBLAS is column-major, so it is asked for the transpose: the right operand's times the left's."""
        plan, result = call.plan, addresses[call.result]
        count, rows, depth, columns = map(size, (plan.count, plan.rows, plan.depth, plan.columns))
        if depth == 0:
            return functools.partial(self._gpu.fill, result, 0, size(call.result.nbytes))

        def operand(buffer: Buffer, matrices: Matrices) -> Operand:
            address = addresses[buffer] + size(matrices.start) * buffer.dtype.itemsize
            return Operand(address, matrices.transposed, size(matrices.row_stride), size(matrices.batch_stride))

        right, left = operand(call.right, plan.right), operand(call.left, plan.left)
        if (longest := max(count, rows, depth, columns, left.leading, right.leading)) >= 2**31:
            raise EngineError(f"expected each size of a product on a GPU to be below 2**31, got {longest}")
        types = GEMM_TYPES[self._precision if call.result.dtype == dtypes.FLOAT32 else "float64"]
        return functools.partial(self._gpu.gemm, types, count, columns, rows, depth, right, left, result)

    def _perform(self, script: _Script, size: _Sizes) -> None:
        events = recording.get()
        for part in script.parts:
            if isinstance(part, Fallback):
                self._raise_failure(script, size)
                self._on_host(part, script, size)
                continue
            if part is script.parts[-1]:  # it makes the updates. An op on the host may have read a parameter
                for buffer in self._blueprint.updated:
                    self._stored[buffer].will_change()
            part() if events is None else part.profile(size, events)
        self._raise_failure(script, size)

    def _fetched(self, buffer: Buffer, script: _Script, size: _Sizes) -> Array:
        array = np.empty(size.shape(buffer), buffer.dtype)
        self._gpu.download(array, script.addresses[buffer])
        return array

    def _on_host(self, step: Fallback, script: _Script, size: _Sizes) -> None:
        call = step.call
        with call.node.op.explaining_errors(call.node.operands, call.node), timing(call.node):
            arrays = {
                buffer: self._fetched(buffer, script, size)
                if buffer.array is None or id(buffer.array) in self._changing
                else buffer.array
                for buffer in flatten(step.operands)
            }
            with self._gpu.pause():
                results = call.op.evaluate(map_operands(arrays.__getitem__, step.operands), self._attributes[call])
            for buffer, result in zip(call.results, results, strict=True):
                array = np.broadcast_to(np.asarray(result, buffer.dtype), size.shape(buffer))
                self._gpu.send(script.addresses[buffer], array)

    def _raise_failure(self, script: _Script, size: _Sizes) -> None:
        if not self._blueprint.has_status:
            return
        word = np.empty((), np.int64)
        self._gpu.download(word, script.addresses[STATUS])
        number, place = divmod(int(word), 1 << _STEP_SHIFT)
        if number >= 0 and isinstance(step := self._blueprint.steps[number], DeviceStep) and step.check:
            check, indices = step.check
            self._gpu.download(word, script.addresses[indices] + place * word.itemsize)
            with check.node.op.explaining_errors(check.node.operands, check.node):
                raise out_of_range(int(word), size(check.extent), check.from_end)
