"""What the passes share, and how a list of them runs.

With `UNFREEZE_PRINT_PASSES` set, each pass prints its name and time. Those that it names, or `all`, print the IR too.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias, TypeVar

from unfreeze.core.assumptions import Assumptions
from unfreeze.core.program import Program
from unfreeze.core.sizes import Atom
from unfreeze.core.variable import Node, Variable
from unfreeze.engine.compiler.ir import printing
from unfreeze.engine.compiler.ir.groups import Group, Placement
from unfreeze.engine.compiler.ir.loops import Buffer
from unfreeze.engine.compiler.ir.references import References
from unfreeze.engine.compiler.ir.values import Value
from unfreeze.engine.compiler.rules.registry import Rule, Tiling


def reachable(roots: Iterable[Value]) -> list[Value]:
    """`roots` and all that they depend on, producers first."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        fresh = [value for value in pending.pop().inputs if value not in seen]
        seen.update(fresh)
        pending.extend(fresh)
    return sorted(seen, key=lambda value: value.serial)


@dataclass(eq=False, repr=False)
class Compilation:
    """A program on its way to kernels. A back end adds the fields of its own passes in a subclass."""

    program: Program
    shapes: Sequence[tuple[int, ...]]
    references: References
    rules: Mapping[str, Rule]
    tiling: Tiling
    invariant: Collection[Variable] = field(default=(), kw_only=True)
    """If the program is the body of a loop, the inputs that are the same in each iteration."""
    points_into_inputs: ClassVar[bool] = False
    """Whether the back end understands `Buffer.row_of`."""
    has_quick_loops: ClassVar[bool] = False
    """Whether a `scan` runs without Python, so that a pass may make one."""

    # From `lower`:
    inputs: list[Buffer] = field(init=False)
    symbols: dict[Atom, tuple[int, int]] = field(init=False)
    """For each size that is an argument of the plan, the input and the axis that have it."""
    assumptions: Assumptions = field(init=False)
    outputs: list[Value] = field(init=False)
    gate: Value | None = field(init=False)
    updates: dict[Buffer, Value] = field(init=False)

    # From `choose_storage`:
    homes: dict[Value, Buffer] = field(init=False, default_factory=dict)
    owners: dict[Buffer, Value] = field(init=False)

    # From `fuse`:
    groups: list[Group] = field(init=False, default_factory=list)
    commit: int = field(init=False)
    """How many groups come before the gate."""

    # From `place_results`:
    placement: Placement = field(init=False)

    @property
    def results(self) -> list[Value]:
        return [*self.outputs, *([] if self.gate is None else [self.gate])]

    def values(self) -> list[Value]:
        """All that is needed, producers first."""
        return reachable([*self.results, *self.updates.values()])

    def nodes(self, group: Group) -> tuple[Node, ...]:
        """The user's nodes whose work is in `group`."""
        members = [self.owners[buffer] for buffer in group.writes if buffer in self.owners]
        seen = set(members)
        while members:
            members = [x for value in members for x in value.inputs if x not in self.homes and x not in seen]
            seen.update(members)
        return tuple(sorted({value.origin for value in seen if value.origin}, key=lambda node: node.serial))

    def lines(self) -> Iterator[str]:
        """The latest form of the IR."""
        if not self.groups:
            yield from printing.value_lines(self.values(), self.homes)
        for group in self.groups:
            yield from printing.group_lines(group)


C = TypeVar("C", bound=Compilation)
Pass: TypeAlias = Callable[[C], None]
"""A function that changes a compilation in place. Its name is the pass's name."""


def run_passes(passes: Sequence[Pass[C]], work: C) -> None:
    shown = os.environ.get("UNFREEZE_PRINT_PASSES", "").replace(",", " ").split()
    for run in passes:
        start = time.perf_counter()
        run(work)
        if shown:
            lines = work.lines() if run.__name__ in shown or "all" in shown else ()
            print(f"== {run.__name__} ({time.perf_counter() - start:.3f} s)", *lines, sep="\n", file=sys.stderr)
