"""The way back from generated code to Python: for ops without a lowering, and so that Ctrl-C is noticed."""

from __future__ import annotations

import ctypes
import functools
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unfreeze.core import sizes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.variable import map_operands
from unfreeze.engine.cpu import blueprint as words
from unfreeze.engine.cpu.blueprint import HostStep
from unfreeze.engine.profile import timing

WORK_BETWEEN_POLLS = 2**30
"""In the units of `Kernel.work`: a twentieth of a second or so."""


@dataclass
class Turns:
    """What Python learns while a frame runs."""

    errors: list[BaseException] = field(default_factory=list)
    spans: list[tuple[int, float, float]] | None = None
    """While profiling: each step's number, start and end."""
    resumed: float = 0

    def patience(self) -> int:
        return WORK_BETWEEN_POLLS if self.spans is None else 0


def connect(frame: Any, steps: Mapping[int, HostStep], symbol_words: Mapping[sizes.Atom, int], turns: Turns) -> object:
    """Gives the frame its callback, and returns what must stay alive for that.

    The driver marks each call as failed beforehand, and only success clears the mark.
    """

    @functools.lru_cache(maxsize=2 * len(steps))
    def shapes_of(number: int, symbols: tuple[int, ...]) -> list[Any]:
        known = dict(zip(symbol_words, symbols, strict=True))
        return [[sizes.substitute(extent, known) for extent in shape] for _, shape in steps[number].tensors]

    # A generator, because a signal that is pending when a function starts would strike outside its `try`.
    def serve() -> Iterator[None]:
        while True:
            try:
                yield
                if turns.spans is not None:
                    turns.spans.append((frame[words.DETAIL], turns.resumed, time.perf_counter()))
                if (step := steps.get(frame[words.DETAIL])) is not None:
                    addresses = ctypes.cast(frame[words.ARGUMENTS], ctypes.POINTER(ctypes.c_int64))
                    symbols = tuple([frame[word] for word in symbol_words.values()])
                    _run_fallback(step, addresses, shapes_of(frame[words.DETAIL], symbols))
                frame[words.PATIENCE], frame[words.FAILED], turns.resumed = turns.patience(), 0, time.perf_counter()
            except GeneratorExit:
                return
            except BaseException as error:  # it cannot pass through generated code
                turns.errors.append(error)

    next(calls := serve())
    function = ctypes.CFUNCTYPE(None)(calls.__next__)
    frame[words.CALLBACK] = ctypes.cast(function, ctypes.c_void_p).value
    return function


def _run_fallback(step: HostStep, addresses: Any, shapes: list[Any]) -> None:
    def array(dtype: DType, address: int, shape: list[int]) -> Array:
        memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
        return np.frombuffer(memoryview(memory), dtype).reshape(shape)

    arrays = [array(dtype, addresses[at], shapes[at]) for at, (dtype, _) in enumerate(step.tensors)]
    with step.node.op.explaining_errors(step.node.operands, step.node), timing(step.node):
        results = step.op.evaluate(map_operands(arrays.__getitem__, step.operands), step.attributes)
    for place, result in zip(step.results, results, strict=True):
        arrays[place][...] = result
