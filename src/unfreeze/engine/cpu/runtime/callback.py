"""The way back from generated code to Python: for ops without a lowering, and so that Ctrl-C is noticed."""

from __future__ import annotations

import ctypes
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import numpy as np

from unfreeze.core import sizes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.op import Op
from unfreeze.core.variable import Attributes, map_operands
from unfreeze.engine.cpu import blueprint as words
from unfreeze.engine.cpu.blueprint import HostStep
from unfreeze.engine.profile import timing

WORK_BETWEEN_POLLS = 2**30
"""In the units of `Kernel.work`: a twentieth of a second or so."""


class AnyScript(Protocol):
    """See `scripts.py`, which is built on plans."""

    address: int
    follow: int

    def __call__(self, arguments: Any) -> bool: ...

    def report_to(self, errors: list[BaseException]) -> None: ...

    def release(self) -> None: ...


ScriptWriter: TypeAlias = Callable[[Op, Attributes, Sequence[Array], int], AnyScript | None]


@dataclass
class Turns:
    """What Python learns while a frame runs."""

    errors: list[BaseException] = field(default_factory=list)
    spans: list[tuple[int, float, float]] | None = None
    """While profiling: each step's number, start and end."""
    resumed: float = 0
    scripts: dict[int, AnyScript | None] = field(default_factory=dict)
    """By their word in the frame, for the sizes that it has now. None for a step that cannot have one."""

    def report_to(self, errors: list[BaseException]) -> None:
        """The plans of a script share the list of the frame that runs it, as no Python runs between them."""
        self.errors = errors
        for script in self.scripts.values():
            if script is not None:
                script.report_to(errors)

    def drop_scripts(self, frame: Any) -> None:
        while self.scripts:
            word, script = self.scripts.popitem()
            frame[word] = 0
            if script is not None:
                script.release()

    def patience(self) -> int:
        return WORK_BETWEEN_POLLS if self.spans is None else 0


def connect(
    frame: Any, steps: Mapping[int, HostStep], symbol_words: Mapping[sizes.Atom, int], turns: Turns, write: ScriptWriter
) -> object:
    """Gives the frame its callback, and returns what must stay alive for that.

    The driver marks each call as failed beforehand, and only success clears the mark.
    """

    @functools.lru_cache(maxsize=2 * len(steps))
    def shapes_of(number: int, symbols: tuple[int, ...]) -> list[Any]:
        known = dict(zip(symbol_words, symbols, strict=True))
        return [[sizes.substitute(extent, known) for extent in shape] for _, shape in steps[number].tensors]

    def by_script(step: HostStep, addresses: Any, arrays: list[Array]) -> bool:
        word = step.script_word
        if word in turns.scripts:
            if (script := turns.scripts[word]) is None or script(addresses):
                return script is not None
            frame[word] = 0  # it may lack the branch that is taken now
            del turns.scripts[word]
            script.release()
        turns.scripts[word] = script = write(step.op, step.attributes, arrays, step.results.start)
        if script is None:
            return False
        frame[word], frame[words.FOLLOW] = script.address, script.follow
        script.report_to(turns.errors)
        return script(addresses)

    def run_step(step: HostStep, addresses: Any, shapes: list[Any]) -> None:
        arrays = [_array_at(addresses[at], dtype, shapes[at]) for at, (dtype, _) in enumerate(step.tensors)]
        with step.node.op.explaining_errors(step.node.operands, step.node), timing(step.node):
            if turns.errors:  # from the script that has just failed
                raise turns.errors.pop()
            if not by_script(step, addresses, arrays):
                results = step.op.evaluate(map_operands(arrays.__getitem__, step.operands), step.attributes)
                for place, result in zip(step.results, results, strict=True):
                    arrays[place][...] = result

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
                    run_step(step, addresses, shapes_of(frame[words.DETAIL], symbols))
                frame[words.PATIENCE], frame[words.FAILED], turns.resumed = turns.patience(), 0, time.perf_counter()
            except GeneratorExit:
                return
            except BaseException as error:  # it cannot pass through generated code
                turns.errors.append(error)

    next(calls := serve())
    function = ctypes.CFUNCTYPE(None)(calls.__next__)
    frame[words.CALLBACK] = ctypes.cast(function, ctypes.c_void_p).value
    return function


def _array_at(address: int, dtype: DType, shape: list[int]) -> Array:
    memory = (ctypes.c_char * (math.prod(shape) * dtype.itemsize)).from_address(address)
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)
