"""A compiled program whose stages run on a GPU."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze._util.errors import EngineError
from unfreeze.core.program import Program
from unfreeze.core.residency import on_host
from unfreeze.engine.compiled import CompiledProgram
from unfreeze.engine.cuda.gpu import gpu_at
from unfreeze.engine.cuda.memory import DeviceArray, cupy_has
from unfreeze.engine.cuda.plan import Plan
from unfreeze.engine.device import Precision

_FIRST_WITH_TENSOR_FORMATS = 80


class GpuProgram(CompiledProgram):
    """Gives CuPy arrays if any input is on the device, unless it is a training step."""

    def __init__(self, program: Program, number: int, precision: Precision) -> None:
        self._gpu = gpu_at(number)
        if precision != "float32" and int(self._gpu.architecture) < _FIRST_WITH_TENSOR_FORMATS:
            raise EngineError(
                f"precision {precision!r} needs a GPU of compute capability 8.0 or more, and this one is "
                f"sm_{self._gpu.architecture}; use 'float32'"
            )
        super().__init__(program, functools.partial(Plan, self._gpu, precision))

    def __call__(self, inputs: Sequence[Any], own: bool = True) -> list[Any]:
        results = super().__call__(inputs, own)
        if self._program.updates or not any(isinstance(array, DeviceArray) for array in inputs):
            return list(map(on_host, results))
        return list(map(self._on_device, results))

    def _on_device(self, value: Any) -> Any:
        """Lists, strings and the dtypes that CuPy lacks stay on the host."""
        if isinstance(value, DeviceArray):
            return value.array
        if not (isinstance(value, np.ndarray) and cupy_has(value.dtype)):
            return value
        with self._gpu.turn():
            array = self._gpu.empty(value.shape, value.dtype)
            self._gpu.send(array.data.ptr, value)
        return array
