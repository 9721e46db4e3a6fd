"""Picks the engine for a program."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

from unfreeze._util.building import building, lazy
from unfreeze._util.errors import CompilerFaultError, EngineError, OutOfMemoryError
from unfreeze.core import mapped, residency
from unfreeze.core.dtypes import Array
from unfreeze.core.program import Program
from unfreeze.core.variable import held_array
from unfreeze.engine.device import CPU, Device, gpu_number
from unfreeze.engine.reference import Interpreter
from unfreeze.passes.casts import with_float32_between_ops

if TYPE_CHECKING:
    from unfreeze.engine.compiled import CompiledProgram

Engine: TypeAlias = Literal["auto", "compiled", "reference"]
_ENGINES = get_args(Engine)

_WORTH_COMPILING = 2**16
"""Elements, stored and fed. The choice never depends on timing, so equal calls give equal bits."""


def require_engine(engine: str) -> None:
    if engine not in _ENGINES:
        raise EngineError(f"expected engine to be 'auto', 'compiled' or 'reference', got {engine!r}")


def checked_device(device: str | Device, engine: str = "auto") -> Device:
    """Raises unless the device is there, and the engine can use it."""
    device = CPU if device == "cpu" else device if isinstance(device, Device) else Device(device)
    if (number := gpu_number(device)) is not None:
        if engine == "reference":
            raise EngineError(f"the reference engine runs on the CPU only, not on {device.name!r}")
        from unfreeze.engine.cuda.gpu import gpu_at

        gpu_at(number)
    return device


class Runner:
    """A program, with what each engine has prepared for it so far."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._stored_elements = sum(array.size for array in map(held_array, program.stored) if array is not None)
        self._compiles = True
        self._on_gpus: dict[Device, CompiledProgram] = {}
        self._files = mapped.files_behind(held_array(variable) for variable in program.stored)

    @lazy
    def _runnable(self) -> Program:
        return with_float32_between_ops(self.program)

    @lazy
    def interpreted(self) -> Callable[[Sequence[Array]], list[Array]]:
        return Interpreter(self._runnable)

    @lazy
    def compiled(self) -> CompiledProgram:
        with building:
            from unfreeze.engine.compiled import CompiledProgram  # loads LLVM, which takes a while

            return CompiledProgram(self._runnable)

    def _require_unchanged_files(self) -> None:
        for file in self._files:
            file.require_unchanged()

    def compiled_for(self, device: Device) -> CompiledProgram:
        self._require_unchanged_files()
        if (number := gpu_number(device)) is None:
            return self.compiled
        if device not in self._on_gpus:
            with building:
                from unfreeze.engine.on_gpu import GpuProgram

                self._on_gpus.setdefault(device, GpuProgram(self._runnable, number, device.precision))
        return self._on_gpus[device]

    def __call__(self, inputs: Sequence[Array], engine: Engine, device: Device = CPU) -> list[Array]:
        self._require_unchanged_files()
        try:
            return self._run(inputs, engine, device)
        except OutOfMemoryError:
            raise
        except MemoryError as error:
            raise OutOfMemoryError(
                f"there is not enough memory for this run{f': {error}' if str(error) else ''}"
            ) from None

    def _run(self, inputs: Sequence[Array], engine: Engine, device: Device) -> list[Array]:
        if device.name != "cpu":
            require_engine(engine)
            return self.compiled_for(device)(inputs)
        if residency.mirrors:  # machine code holds the addresses of the arrays, and asks nobody
            for variable in (*self.program.stored, *self.program.updates):
                residency.to_host(held_array(variable), may_write=variable in self.program.updates)
        if engine == "auto":
            pays = self.program.updates or self._stored_elements + sum(x.size for x in inputs) >= _WORTH_COMPILING
            if pays and self._compiles:
                try:
                    return self.compiled(inputs)
                except CompilerFaultError as error:
                    self._compiles = False
                    warnings.warn(f"{error}, as this program now does. It is slower", RuntimeWarning, stacklevel=2)
            engine = "reference"
        require_engine(engine)
        return self.compiled(inputs) if engine == "compiled" else self.interpreted(inputs)
