"""Picks the engine for a program."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, get_args

from unfreeze._util.building import building, lazy
from unfreeze._util.errors import CompilerFaultError, EngineError, OutOfMemoryError
from unfreeze.core import allowance, mapped, residency
from unfreeze.core.dtypes import Array
from unfreeze.core.program import Program
from unfreeze.core.variable import held_array
from unfreeze.engine.device import CPU, Device, gpu_number
from unfreeze.engine.reference import Interpreter
from unfreeze.passes.casts import with_float32_between_ops

if TYPE_CHECKING:
    from unfreeze.engine.compiled import CompiledProgram
    from unfreeze.engine.cpu.runtime.plan import DirectCall

Engine: TypeAlias = Literal["auto", "compiled", "reference"]
_ENGINES = get_args(Engine)

_MOST_STORED, _MOST_FED = 2**22, 2**20
"""Elements. With more, "auto" does not try NumPy, which might widen every weight or copy every window."""
_SECONDS_ON_NUMPY, _SECONDS_PER_NODE = 0.2, 0.0005
"""What "auto" spends on a program before it compiles. That is less than compiling takes, which later processes save."""
_LONGEST_RUN = 1.0
"""Seconds. A run that takes longer on NumPy, or makes a result of more bytes than below, starts again compiled."""
_LARGEST_RESULT = 2**26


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
        stored = sum(array.size for array in map(held_array, program.stored) if array is not None)
        at_once = program.updates or stored >= _MOST_STORED
        self._patience = 0 if at_once else _SECONDS_ON_NUMPY + _SECONDS_PER_NODE * len(program.nodes)
        """How long "auto" may still stay on NumPy."""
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
            self._patience = 0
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

    def direct_call(self, inputs: Sequence[Array], places: Sequence[int]) -> DirectCall | None:
        """Runs the machine code that `inputs` have just run in, on arrays like them at `places` in a list."""
        if self._patience > 0 or not self._compiles or "compiled" not in vars(self):
            return None
        call = self.compiled.direct_call(inputs, places)
        if call is None or not self._files:
            return call

        def checked(arrays: Sequence[Array]) -> list[Array]:
            self._require_unchanged_files()
            return call(arrays)

        return checked

    def _run(self, inputs: Sequence[Array], engine: Engine, device: Device) -> list[Array]:
        if device.name != "cpu":
            require_engine(engine)
            return self.compiled_for(device)(inputs)
        if residency.mirrors:  # machine code holds the addresses of the arrays, and asks nobody
            for variable in (*self.program.stored, *self.program.updates):
                residency.to_host(held_array(variable), may_write=variable in self.program.updates)
        if engine == "auto":
            if self._compiles and self._patience > 0 and (results := self._tried_on_numpy(inputs)) is not None:
                return results
            if self._compiles:
                try:
                    return self.compiled(inputs)
                except CompilerFaultError as error:
                    self._compiles = False
                    warnings.warn(f"{error}, as this program now does. It is slower", RuntimeWarning, stacklevel=2)
            engine = "reference"
        require_engine(engine)
        if engine == "reference":
            return self.interpreted(inputs)
        self._patience = 0  # the price is paid
        return self.compiled(inputs)

    def _tried_on_numpy(self, inputs: Sequence[Array]) -> list[Array] | None:
        """None if this run is too much for it, and then so are all later ones."""
        if sum(x.size for x in inputs) < _MOST_FED:
            token = allowance.current.set(
                allowed := allowance.Allowance(self._patience + _LONGEST_RUN, _LARGEST_RESULT)
            )
            try:
                with contextlib.suppress(allowance.OverdrawnError):
                    return self.interpreted(inputs)
            finally:
                allowance.current.reset(token)
                self._patience -= allowed.spent
        self._patience = 0
        return None
