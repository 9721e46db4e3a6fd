"""Groups of stored values, each of which one kernel computes.

A row group works through its members one row at a time, so a softmax or a layer norm reads memory once however it was
spelled. A product's group applies its other members to each strip of the result while that is still in cache.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from unfreeze.core import sizes
from unfreeze.engine.compiler.ir.loops import (
    Buffer,
    Counter,
    Expr,
    Guard,
    Index,
    Load,
    Reduce,
    buffers_read,
    flat_offset,
    indices,
    indices_read,
    walk,
)
from unfreeze.engine.compiler.ir.plans import Contraction
from unfreeze.engine.compiler.ir.values import Plan, Read, Shape, Value

_LARGEST_GROUP = 24
_SERIAL_ELEMENTS = 2**15


def reader(homes: Mapping[Value, Buffer]) -> Read:
    """Builds elements: a load for a value that has a home, and the inlined expression for any other."""
    done: dict[tuple[Value, Index], Expr] = {}

    def read(value: Value, index: Index) -> Expr:
        if (value, index) not in done:
            if value in homes:
                done[value, index] = Load(value.dtype, homes[value], flat_offset(index, value.shape))
            else:
                assert value.element is not None
                done[value, index] = value.element(read, index)
        return done[value, index]

    return read


def counters_over(shape: Shape) -> tuple[tuple[Counter, ...], Index]:
    """A counter for each axis longer than 1, named by position so that stages agree, and the index that they make."""
    counters: list[Counter] = []
    index: list[sizes.Size] = []
    for extent in shape:
        if extent != 1:
            counters.append(Counter(f"i{len(counters)}", extent))
        index.append(0 if extent == 1 else counters[-1].size())
    return tuple(counters), tuple(index)


@dataclass(eq=False)
class Stage:
    """`buffer[counters] = expr`."""

    buffer: Buffer
    counters: tuple[Counter, ...]
    expr: Expr
    reduces_rows: bool = False

    @staticmethod
    def of(value: Value, homes: Mapping[Value, Buffer]) -> Stage:
        assert value.element is not None
        counters, index = counters_over(value.shape)
        return Stage(homes[value], counters, value.element(reader(homes), index), value.reduces_rows)

    @cached_property
    def shape(self) -> Shape:
        return tuple(counter.extent for counter in self.counters)

    @cached_property
    def offset(self) -> sizes.Size:
        return flat_offset([counter.size() for counter in self.counters], self.shape)

    @cached_property
    def reads(self) -> set[Buffer]:
        return buffers_read(self.expr)

    @property
    def reduces(self) -> bool:
        return isinstance(self.expr, Reduce)

    def loads(self, buffers: Mapping[Buffer, object] | set[Buffer]) -> Iterator[Load]:
        return (expr for expr in walk(self.expr) if isinstance(expr, Load) and expr.buffer in buffers)

    def guards_around(self, buffers: set[Buffer]) -> list[Guard]:
        """Those that decide whether one of `buffers` is read."""
        guards = (expr for expr in walk(self.expr) if isinstance(expr, Guard))
        return [guard for guard in guards if not buffers.isdisjoint(buffers_read(guard))]

    def reads_in_place(self, buffers: set[Buffer]) -> bool:
        """Whether each element needs only the element at its own offset from `buffers`."""
        return all(load.offset == self.offset for load in self.loads(buffers)) and not self.guards_around(buffers)


@dataclass(eq=False)
class Group:
    """`anchor` is a value with a plan of its own, or None for a row group."""

    anchor: Value | None
    reads: set[Buffer]
    writes: set[Buffer]
    rows: Shape = ()
    stages: list[Stage] = field(default_factory=list)

    @staticmethod
    def starting_with(stage: Stage) -> Group:
        return Group(
            None, set(stage.reads), {stage.buffer}, stage.shape if stage.reduces_rows else stage.shape[:-1], [stage]
        )

    @property
    def plan(self) -> Plan | None:
        return None if self.anchor is None else self.anchor.plan

    @property
    def kind(self) -> str:
        return "loops" if self.plan is None else self.plan.kind

    def add(self, stage: Stage) -> None:
        self.stages.append(stage)
        self.reads |= stage.reads
        self.writes.add(stage.buffer)

    def accepts(self, stage: Stage) -> bool:
        if len(self.stages) >= _LARGEST_GROUP or not self.writes.isdisjoint(indices_read(stage.expr)):
            return False
        if self.anchor is None:
            return self._accepts_by_rows(stage)
        return (
            isinstance(self.anchor.plan, Contraction)
            and not stage.reduces
            and sizes.product(stage.shape) == self.anchor.size
            and self.anchor.plan.columns in (1, *stage.shape[-1:])
            and stage.reads_in_place(self.writes)
        )

    def _accepts_by_rows(self, stage: Stage) -> bool:
        per_row = stage.shape == self.rows and (stage.reduces_rows or not stage.reduces)
        if not per_row and (stage.reduces_rows or stage.shape[:-1] != self.rows or stage.reduces):
            return False
        if self.is_one_loop(stage):
            return True
        if not self.rows:  # a single row cannot be shared between threads
            lengths = [sizes.product(member.shape) for member in (*self.stages, stage)]
            if not all(isinstance(length, int) and length <= _SERIAL_ELEMENTS for length in lengths):
                return False
        if any(member.reduces and not member.reduces_rows for member in self.stages):
            return False
        # An offset that moves by one row with each row, and is in bounds in the first and the last, is in its own.
        counters = stage.counters[: len(self.rows)]
        row = flat_offset([counter.size() for counter in counters], self.rows)
        length = {member.buffer: sizes.product(member.shape[len(self.rows) :]) for member in self.stages}
        alike = [load.offset - row * length[load.buffer] for load in stage.loads(length)]
        alike += [size for guard in stage.guards_around(self.writes) for size in indices(guard)]
        return all(sizes.atoms(size).isdisjoint(counters) for size in alike)

    def is_one_loop(self, *more: Stage) -> bool:
        """Whether the members, and `more`, can all be computed element by element."""
        stages = (*self.stages, *more)
        same_loop = all(stage.shape == stages[0].shape and not stage.reduces_rows for stage in stages)
        return self.anchor is None and same_loop and all(stage.reads_in_place(self.writes) for stage in stages[1:])


@dataclass
class Placement:
    """Where a group's results go."""

    needed: Collection[Buffer]
    """Buffers that are read outside the group that writes them."""
    moved: Mapping[Buffer, Buffer]
    """Results that overwrite a parameter in place."""

    def home(self, buffer: Buffer) -> Buffer:
        return self.moved.get(buffer, buffer)
