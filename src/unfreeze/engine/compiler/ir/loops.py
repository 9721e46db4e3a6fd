"""The loop IR: scalar expressions over buffers, and the loops that store them. Indices use the size algebra."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from unfreeze.core import dtypes, sizes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.sizes import Atom, Size, Symbol

Index: TypeAlias = tuple[Size, ...]
Bounds: TypeAlias = tuple[tuple[Size, Size], ...]
"""Pairs `(index, extent)`, each of which demands `0 <= index < extent`."""
Reducer: TypeAlias = Literal["add", "maximum", "minimum"]

THREADS, THREAD = Symbol("threads"), Symbol("thread")
_buffer_numbers = itertools.count()


@dataclass(eq=False)
class Buffer:
    """Row-major memory. Scratch belongs to one step, and has a part for each thread."""

    dtype: DType
    shape: tuple[Size, ...]
    home: Literal["input", "output", "array", "arena", "status"] = "arena"
    array: Array | None = None
    number: int = field(default_factory=lambda: next(_buffer_numbers))
    row_of: tuple[Buffer, int] | None = None
    """Set if this is one entry along the first axis of an input, and so has no address of its own."""

    @property
    def nbytes(self) -> Size:
        return sizes.product(self.shape) * self.dtype.itemsize


STATUS = Buffer(dtypes.INT64, (2,), "status")
"""Whether a step has failed, and a number that says more."""


def scratch(dtype: DType, length: Size) -> tuple[Buffer, Size]:
    """A buffer with `length` elements for each thread, and where the running thread's begin."""
    line = 128 // dtype.itemsize  # threads must not share a cache line, or a prefetched pair of them
    stride = sizes.ceildiv(length, line) * line
    return Buffer(dtype, (THREADS.size(), stride)), THREAD.size() * stride


class Counter(Atom):
    """A loop variable. Knowing that it stays below its extent lets the algebra remove divisions."""

    extent: Size

    def __new__(cls, name: str, extent: Size) -> Counter:
        atom = super().__new__(cls, f"#{name}<{extent}>")
        atom.extent, atom.upper_bounds = extent, (extent - 1,)
        return atom


class LoadedIndex(Atom):
    """An index read from an int64 buffer whose elements are known to be in range."""

    buffer: Buffer

    def __new__(cls, buffer: Buffer, offset: Size) -> LoadedIndex:
        atom = super().__new__(cls, f"@{buffer.number:012}[{offset}]")
        atom.buffer, atom.args = buffer, (offset,)
        return atom

    def rebuild(self, args: Sequence[Size]) -> Size:
        return LoadedIndex(self.buffer, args[0]).size()


def is_steady(size: Size) -> bool:
    """Whether only the sizes of the inputs change it, and no loop."""
    return not any(isinstance(atom, Counter | LoadedIndex) for atom in sizes.atoms(size))


def smallest(size: Size) -> Size:
    """With 1 for each size of the inputs."""
    return sizes.substitute(size, {atom: 1 for atom in sizes.atoms(size) if isinstance(atom, sizes.Symbol)})


def flat_offset(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    offset: Size = 0
    for position, extent in zip(index, shape, strict=True):
        offset = offset * extent + position
    return offset


def unflatten(offset: Size, shape: Sequence[Size]) -> Index:
    digits: list[Size] = []
    for extent in reversed(shape[1:]):
        quotient = sizes.floordiv(offset, extent)
        digits.append(offset - quotient * extent)
        offset = quotient
    return (offset, *reversed(digits)) if shape else ()


@dataclass(eq=False)
class Expr:
    """One element. Expressions compare by identity, so sharing a subexpression means computing it once."""

    dtype: DType


@dataclass(eq=False)
class Const(Expr):
    value: Any


@dataclass(eq=False)
class Position(Expr):
    """The value of an index, as an int64."""

    index: Size


@dataclass(eq=False)
class Load(Expr):
    """A dtype wider than the buffer's reads several of its elements as one word."""

    buffer: Buffer
    offset: Size


@dataclass(eq=False)
class Apply(Expr):
    function: str
    args: tuple[Expr, ...]


@dataclass(eq=False)
class Guard(Expr):
    """`inside` where all bounds hold, and `outside` elsewhere. `inside` reads no memory where they do not."""

    bounds: Bounds
    inside: Expr
    outside: Expr


@dataclass(eq=False)
class Reduce(Expr):
    function: Reducer
    counters: tuple[Counter, ...]
    term: Expr

    @property
    def terms(self) -> Size:
        return sizes.product(counter.extent for counter in self.counters)

    @property
    def neutral(self) -> Const:
        """The result of no terms."""
        extreme = dtypes.lowest if self.function == "maximum" else dtypes.highest
        return Const(self.dtype, 0 if self.function == "add" else extreme(self.dtype))


@dataclass(eq=False)
class Temp(Expr):
    """Stands for the value of the `Let` that sets it."""


def guarded(bounds: Bounds, inside: Expr, outside: Expr) -> Expr:
    open_bounds = tuple(bound for bound in bounds if not sizes.is_within(*bound))
    return Guard(inside.dtype, open_bounds, inside, outside) if open_bounds else inside


@dataclass
class Let:
    temp: Temp
    value: Expr


@dataclass
class Store:
    buffer: Buffer
    offset: Size
    value: Expr


@dataclass
class StoreRow:
    """Stores `values` side by side. In a vector loop, each lane has a row of its own."""

    buffer: Buffer
    offset: Size
    values: list[Temp]


@dataclass
class Require:
    """Unless `condition` holds, writes the failure and `detail` to the status word and leaves the kernel."""

    condition: Expr
    detail: Expr


@dataclass
class Loop:
    counter: Counter
    body: list[Statement]
    start: Size = 0
    stop: Size | None = None
    lanes: int = 1
    """How many iterations run at once. `start` must be a multiple of it."""
    at_once: int = 1
    """How many vectors to interleave where there are enough, to hide the latency of a long chain of operations."""


@dataclass
class Tile:
    """Multiplies a few rows by one packed panel, with the sums held in registers.

    Each of `rows` is a load, or a guard around one with zeros outside. Rows and `panel` depend on `tap` and `depth`.
    Integer sums take a word of the rows' elements in each step of the depth.
    """

    rows: list[Expr]
    panel: Load
    width: int
    tap: Counter
    taps: tuple[Size, Size]
    depth: Counter
    depths: tuple[Size, Size]
    target: Load
    target_stride: Size
    accumulate: Size
    """Adds to the target unless this is 0."""
    wanted_rows: Size
    """How many rows of the matrix are left, from the tile's first on."""
    lower_heights: Sequence[int]
    """Of the variants for a tile that overhangs the matrix."""
    prefetch_start: Size | None = None
    """How many elements past the panel to start prefetching."""
    prefetch_sharers: Size = 1
    """How many tiles share the fetching of the next panel."""
    widened: tuple[Counter, Expr] | None = None
    """If the panel is narrow: a counter across it, and the element that is multiplied there."""


@dataclass
class FieldDots:
    """The dot products of one row with a few columns of packed fields, stored side by side from `target`.

    `row` and `columns` are loads of the first elements. The scales and zero points depend on `block`.
    """

    row: Expr
    columns: list[Expr]
    scales: list[Expr]
    zeros: list[Expr]
    zero_is_whole: bool
    block: Counter
    block_size: int
    bits: int
    depth: int
    target: Load


@dataclass
class Transpose:
    """Sets `target[row * target_stride + column]` to `source[row + column * source_stride]`, counted from each load.

    It may write other elements too, up to whole vectors of rows and of columns.
    """

    source: Load
    source_stride: Size
    target: Load
    target_stride: int
    rows: Size
    columns: Size


@dataclass
class Prefetch:
    """A hint, which may point anywhere."""

    buffer: Buffer
    offset: Size


Statement: TypeAlias = Let | Store | StoreRow | Require | Loop | Tile | FieldDots | Transpose | Prefetch


@dataclass
class Kernel:
    """Runs `body` once for each value of `task`, in any order and on any thread."""

    task: Counter
    body: list[Statement]
    work: Size
    """Roughly the cost of one task, in scalar operations."""
    outer: tuple[Size, ...] = ()
    """Leading axes of all results, along which the tasks are numbered in row-major order."""
    local: Mapping[Buffer, tuple[Buffer, Size]] = field(default_factory=dict)
    """Buffers of which only the running task's part exists, in scratch, and what to add to their offsets."""


def children(expr: Expr) -> tuple[Expr, ...]:
    match expr:
        case Apply():
            return expr.args
        case Guard():
            return expr.inside, expr.outside
        case Reduce():
            return (expr.term,)
    return ()


def indices(expr: Expr) -> Sequence[Size]:
    match expr:
        case Load():
            return (expr.offset,)
        case Position():
            return (expr.index,)
        case Guard():
            return [size for bound in expr.bounds for size in bound]
    return ()


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each distinct subexpression once."""
    seen, pending = set(roots), list(dict.fromkeys(roots))
    while pending:
        yield (expr := pending.pop())
        fresh = [child for child in dict.fromkeys(children(expr)) if child not in seen]
        seen.update(fresh)
        pending.extend(fresh)


def indices_read(*roots: Expr) -> set[Buffer]:
    """The buffers whose elements serve as indices."""
    atoms = (atom for expr in walk(*roots) for size in indices(expr) for atom in sizes.atoms(size))
    return {atom.buffer for atom in atoms if isinstance(atom, LoadedIndex)}


def buffers_read(*roots: Expr) -> set[Buffer]:
    return {expr.buffer for expr in walk(*roots) if isinstance(expr, Load)} | indices_read(*roots)


def rewrite(
    root: Expr, values: Mapping[Atom, Size], redirect: Callable[[Load], Expr] = lambda load: load, holding: Bounds = ()
) -> Expr:
    """`root` with each load redirected, and then atoms replaced by their `values`. `holding` need no more testing."""
    done: dict[Expr, Expr] = {}

    def index(size: Size) -> Size:
        return sizes.substitute(size, values)

    def visit(expr: Expr) -> Expr:
        if expr not in done:
            match redirect(expr) if isinstance(expr, Load) else expr:
                case Load() as load:
                    done[expr] = replace(load, offset=index(load.offset))
                case Position() as position:
                    done[expr] = replace(position, index=index(position.index))
                case Apply() as call:
                    done[expr] = replace(call, args=tuple(map(visit, call.args)))
                case Guard() as guard:
                    bounds = tuple(
                        (index(position), index(extent))
                        for position, extent in guard.bounds
                        if (position, extent) not in holding
                    )
                    fails = any(isinstance(at, int) and isinstance(n, int) and not 0 <= at < n for at, n in bounds)
                    outside = visit(guard.outside)
                    done[expr] = outside if fails else guarded(bounds, visit(guard.inside), outside)
                case Reduce() as reduction:
                    done[expr] = replace(reduction, term=visit(reduction.term))
                case other:
                    done[expr] = other
        return done[expr]

    return visit(root)
