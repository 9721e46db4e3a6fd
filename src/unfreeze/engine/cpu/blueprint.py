"""What a program becomes on a CPU, as plain data: LLVM text, and what belongs in each word of the frame that it takes.

A blueprint has no address, and only names the program's nodes and weights. So it can be pickled, and loaded for an
equal program in another process. It depends on the program and its constants, the ranks of the inputs, the target and
the number of threads.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from unfreeze.core import pickling  # noqa: F401  # teaches pickle the sizes
from unfreeze.core.dtypes import DType
from unfreeze.core.sizes import Atom, Size
from unfreeze.core.variable import Operands
from unfreeze.engine.compiler.ir.references import Name

FAILED, DETAIL, POOL, LAUNCH, CALLBACK, ARGUMENTS, PATIENCE, ITERATION, FOLLOW, ARENA, ARENA_BYTES = range(11)
"""The first words of a frame. `FAILED` and `DETAIL` are the status."""
MISFITS, FITS, TOO_LARGE = range(3)
"""What `measure` returns."""
FINISHED = -1
"""What `run` returns unless a step failed, in which case it returns that step's number."""


class SizeWord(NamedTuple):
    """The `word` for a size, and the input and axis that have it."""

    word: int
    input: int
    axis: int


class Output(NamedTuple):
    dtype: DType
    shape_words: list[int]


class KernelStep(NamedTuple):
    """What a profile says of a kernel."""

    kind: str
    nodes: list[Name]
    operations: Size


class CheckStep(NamedTuple):
    """What it means if a kernel that checks indices fails."""

    node: Name
    extent: Size
    from_end: bool


class HostStep(NamedTuple):
    """An op that runs by its NumPy kernel. `operands` and `results` are places in `tensors`."""

    node: Name
    op: Name
    attributes: Name
    constants: list[Name]
    tensors: list[tuple[DType, tuple[Size, ...]]]
    operands: Operands
    results: range
    script_word: int
    """Has the address of the script that runs a loop or branch without Python, once there is one."""


@dataclass(frozen=True)
class Blueprint:
    measure: str
    """The function that checks the guards, and writes the sizes of the arena and of the outputs."""
    run: str
    """The function that launches the steps."""

    frame_length: int
    kernel_words: dict[int, str]
    array_words: dict[int, Name]
    size_words: dict[Atom, SizeWord]
    threads_word: int
    pointer_words: list[int]
    """For each input, and then each output."""
    outputs: list[Output]
    updated: list[Name]
    """The arrays that a run overwrites."""

    # By the number of the step:
    kernels: dict[int, KernelStep]
    checks: dict[int, CheckStep]
    fallbacks: dict[int, HostStep]
