"""Turns the loop IR into LLVM IR with explicit vectors.

Buffers and sizes are numbered in the order in which they appear, so equal kernels give equal text and compile once.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from unfreeze.core import dtypes, sizes
from unfreeze.core.sizes import Atom, Call, Size
from unfreeze.engine.compiler import scalar_math
from unfreeze.engine.compiler.loops import (
    STATUS,
    THREAD,
    Apply,
    Bounds,
    Buffer,
    Const,
    Counter,
    Expr,
    Guard,
    Kernel,
    Let,
    Load,
    LoadedIndex,
    Loop,
    Position,
    Prefetch,
    Reduce,
    Require,
    Statement,
    Store,
    Temp,
    Tile,
)
from unfreeze.engine.cpu import arithmetic, tiles
from unfreeze.engine.cpu.builder import Builder, Register, constant, integer, mangled, memory_type, scalar_type

_SHORT_REDUCTION = 64
_UNROLLED_REDUCTION = 9


@dataclass
class KernelCode:
    """`text` defines `void @entry(ptr arguments, i64 begin, i64 end, i64 thread)`. Each argument takes 8 bytes."""

    text: str
    buffers: list[Buffer]
    sizes: list[Atom]


@dataclass(frozen=True)
class _Vector:
    """The iterations of `counter` that the code being written covers at once."""

    counter: Counter | None = None
    lanes: int = 1
    alignment: int = 1
    """The first lane's counter is a multiple of this, unless it is 0."""
    mask: Register | None = None
    may_be_idle: bool = False
    """Whether the mask can be off in all lanes, so that even an address which all lanes share is unsafe."""


class Emitter:
    def __init__(self, lanes: int) -> None:
        self.local: dict[Buffer, Register] = {}
        self.code = Builder()
        self.native_lanes = lanes
        self.buffers: dict[Buffer, Register] = {}
        self.sizes: dict[Atom, Register] = {}
        self._known: ChainMap[Hashable, Register] = ChainMap({THREAD: Register("i64", 1, "%thread")})
        self._vector = _Vector()
        self._starts = [self.code.gap()]
        """Where each open scope begins, innermost first."""

    @contextmanager
    def scope(self, vector: _Vector | None = None, counter: tuple[Atom, Register] | None = None) -> Iterator[None]:
        """What is computed inside is forgotten at the end, as later code may run without it."""
        outer = self._known, self._vector
        self._known, self._vector = self._known.new_child(dict([counter] if counter else [])), vector or self._vector
        self._starts.insert(0, self.code.gap())
        yield
        self._known, self._vector = outer
        del self._starts[0]

    def _remember(self, key: Hashable, compute: Callable[[], Register]) -> Register:
        if (found := self._known.get(key)) is None:
            found = self._known[key] = compute()
        return found

    def address(self, buffer: Buffer, offset: Register) -> Register:
        base = self.local.get(buffer) or self.buffers.setdefault(buffer, Register("ptr", 1, f"%p{len(self.buffers)}"))
        return self.code.address(memory_type(buffer.dtype), base, offset)

    def index(self, size: Size) -> Register:
        """The value of `size` in the first lane."""
        return self._remember(size, lambda: arithmetic.polynomial(self.code, size, 1, self._atom))

    def _atom(self, atom: Atom) -> Register:
        def compute() -> Register:
            if isinstance(atom, Call):
                return self._hoisted(atom)
            if isinstance(atom, LoadedIndex):
                return self.code.load("i64", 1, self.address(atom.buffer, self.index(atom.args[0])))
            assert not isinstance(atom, Counter), f"{atom} is used outside its loop"
            return self.sizes.setdefault(atom, Register("i64", 1, f"%n{len(self.sizes)}"))

        return self._remember(atom, compute)

    def _hoisted(self, call: Call) -> Register:
        """Computes `call` at the start of the outermost scope that can. LLVM would leave a division in its loop."""

        def compute() -> Register:
            # Not by `index`, which may remember a value from further down the scope.
            args = [arithmetic.polynomial(self.code, arg, 1, self._atom) for arg in call.args]
            value = arithmetic.size_call(self.code, call, args)
            return (
                self.code.opaque(value) if call.function == "floordiv" and not isinstance(call.args[1], int) else value
            )

        parts = sizes.atoms(call.size())
        if any(isinstance(part, LoadedIndex) for part in parts):
            return compute()
        counters, known, starts = [part for part in parts if isinstance(part, Counter)], self._known, self._starts
        depth = next((n for n, scope in enumerate(known.maps) if any(c in scope for c in counters)), len(starts) - 1)
        self._known, self._starts = ChainMap(*known.maps[depth:]), starts[depth:]
        with self.code.filling(starts[depth]):
            value = self._known[call] = compute()
        self._known, self._starts = known, starts
        return value

    def _varies(self, atom: Atom) -> bool:
        vector = self._vector
        if atom == vector.counter or (isinstance(atom, LoadedIndex) and vector.may_be_idle):
            return True
        if not vector.may_be_idle and vector.counter not in sizes.atoms(atom.size()):
            return False
        if isinstance(atom, Call) and atom.function == "floordiv" and vector.counter is not None:
            rest, divisor = atom.args[0] - vector.counter.size(), atom.args[1]
            coefficients = [c for size in (rest, divisor) for _, c in sizes.terms(size)]
            aligned = vector.alignment and all(c % vector.alignment == 0 for c in coefficients)
            if aligned and self._stride(rest) == 0 and self._stride(divisor) == 0 and divisor != 0:
                return False  # no multiple of the divisor falls inside the vector
        return any(self._stride(arg) != 0 for arg in atom.args)

    def _stride(self, size: Size) -> Size | None:
        """How much `size` grows from lane to lane, or None if not evenly."""
        vector = self._vector
        if vector.lanes == 1 or not (vector.may_be_idle or vector.counter in sizes.atoms(size)):
            return 0
        stride: Size = 0
        for monomial, coefficient in sizes.terms(size):
            varying = [atom for atom in monomial if self._varies(atom)]
            if varying == [self._vector.counter]:
                stride += coefficient * sizes.product(atom.size() for atom in monomial if atom not in varying)
            elif varying:
                return None
        return stride

    def _lane_numbers(self) -> Register:
        lanes = self._vector.lanes
        return Register("i64", lanes, f"<{', '.join(f'i64 {lane}' for lane in range(lanes))}>")

    def _indices(self, size: Size) -> Register:
        """The value of `size` in every lane."""
        code, lanes = self.code, self._vector.lanes

        def atom_value(atom: Atom) -> Register:
            if not self._varies(atom):
                return code.splat(self._atom(atom), lanes)
            if isinstance(atom, Call):
                return arithmetic.size_call(code, atom, [self._indices(arg) for arg in atom.args])
            if isinstance(atom, LoadedIndex):
                return self._load(atom.buffer, atom.args[0])
            return code.binary("add", code.splat(self._atom(atom), lanes), self._lane_numbers())

        if self._stride(size) == 0:
            return code.splat(self.index(size), lanes)
        return self._remember((size, "lanes"), lambda: arithmetic.polynomial(code, size, lanes, atom_value))

    def _load(self, buffer: Buffer, offset: Size) -> Register:
        code, (lanes, mask), scalar = self.code, (self._vector.lanes, self._vector.mask), memory_type(buffer.dtype)
        stride, zeros = self._stride(offset), constant(scalar, 0, lanes)
        if stride == 0 and not self._vector.may_be_idle:
            return code.splat(code.load(scalar, 1, self.address(buffer, self.index(offset))), lanes)
        if stride == 1:
            address = self.address(buffer, self.index(offset))
            if mask is None:
                return code.load(scalar, lanes, address)
            return code.call(
                f"llvm.masked.load.{mangled(zeros)}.p0", scalar, lanes, address, constant("i32", 1), mask, zeros
            )
        if stride is not None and mask is None:
            first, step = self.address(buffer, self.index(offset)), self.index(stride)
            addresses = [code.address(scalar, first, code.binary("mul", step, integer(lane))) for lane in range(lanes)]
        else:
            every = self.address(buffer, self._indices(offset))
            if mask is not None:  # idle lanes read a harmless place, which is quicker than a branch for each
                every = code.select(mask, every, code.splat(tiles.zeros(code), lanes))
            addresses = [code.lane(every, lane) for lane in range(lanes)]
        return code.gather_lanes([code.load(scalar, 1, address) for address in addresses])

    def _store(self, statement: Store) -> None:
        value, mask = self.expr(statement.value), self._vector.mask
        value = self.code.convert("zext", value, "i8") if value.scalar == "i1" else value
        address = self.address(statement.buffer, self.index(statement.offset))
        if value.lanes > 1 and (stride := self._stride(statement.offset)) != 1:
            assert stride is not None, "the lanes of a store must be evenly spaced"
            for lane in range(value.lanes):
                place = self.code.address(value.scalar, address, self.index(stride * lane))
                with nullcontext() if mask is None else self.code.when(self.code.lane(mask, lane)):
                    self.code.store(self.code.lane(value, lane), place)
        elif mask is None:
            self.code.store(value, address)
        else:
            self.code.call(
                f"llvm.masked.store.{mangled(value)}.p0", "void", 1, value, address, constant("i32", 1), mask
            )

    def expr(self, expr: Expr) -> Register:
        lanes = self._vector.lanes
        if isinstance(expr, Temp):
            return self.code.splat(self._known[expr], lanes)
        return self._remember((expr, lanes), lambda: self._compute(expr))

    def _compute(self, expr: Expr) -> Register:
        match expr:
            case Const():
                return constant(scalar_type(expr.dtype), expr.value, self._vector.lanes)
            case Position():
                return self._indices(expr.index)
            case Load():
                value = self._load(expr.buffer, expr.offset)
                return (
                    self.code.binary("icmp ne", value, constant("i8", 0, value.lanes))
                    if expr.dtype.kind == "b"
                    else value
                )
            case Apply():
                return self._apply(expr, [self.expr(arg) for arg in expr.args])
            case Guard():
                return self._guard(expr)
        assert isinstance(expr, Reduce)
        return self._reduce(expr)

    def _apply(self, call: Apply, args: Sequence[Register]) -> Register:
        if (simpler := scalar_math.expand(call)) is None:
            return arithmetic.apply(self.code, call.function, args, call.args[0].dtype, call.dtype)
        return self.expr(simpler)

    def within(self, bounds: Bounds, evaluate: Callable[[Size], Register]) -> Register:
        tests = [self.code.binary("icmp ult", evaluate(position), evaluate(extent)) for position, extent in bounds]
        for test in tests[1:]:
            tests[0] = self.code.binary("and", tests[0], test)
        return tests[0]

    def _holds_for_all_or_none(self, position: Size, extent: Size) -> bool:
        """Whether the lanes agree on a bound: it does not vary, or its ends fall between vectors."""
        vector, stride = self._vector, self._stride(position)
        if stride != 1 or vector.counter is None or not vector.alignment:
            return stride == 0
        return all(self._is_multiple(size, vector.alignment) for size in (position - vector.counter.size(), extent))

    def _guard(self, guard: Guard) -> Register:
        code = self.code
        if all(self._holds_for_all_or_none(*bound) for bound in guard.bounds):
            zero, holds = (
                constant(scalar_type(guard.dtype), 0, self._vector.lanes),
                self.within(guard.bounds, self.index),
            )
            result = code.variable(zero)
            for condition, branch in (
                (holds, guard.inside),
                (code.binary("xor", holds, constant("i1", 1)), guard.outside),
            ):
                with code.when(condition), self.scope():
                    code.store(self.expr(branch), result)
            return code.load(zero.scalar, zero.lanes, result)
        outside = self.expr(guard.outside)
        inside = self.within(guard.bounds, self._indices)
        mask = inside if self._vector.mask is None else code.binary("and", inside, self._vector.mask)
        with self.scope(replace(self._vector, mask=mask, may_be_idle=True)):
            return code.select(inside, self.expr(guard.inside), outside)

    def _reduce(self, reduction: Reduce) -> Register:
        code, function, last = self.code, reduction.function, reduction.counters[-1]
        terms = sizes.product(counter.extent for counter in reduction.counters)
        is_short = isinstance(terms, int) and 0 < terms <= _SHORT_REDUCTION
        widens = function == "add" and dtypes.is_float(reduction.dtype) and not is_short
        dtype = dtypes.FLOAT64 if widens else reduction.dtype
        scalar = scalar_type(dtype)
        neutral = 0 if function == "add" else (dtypes.lowest if function == "maximum" else dtypes.highest)(dtype)
        along_row = self._vector.lanes == 1 and not (isinstance(last.extent, int) and last.extent < self.native_lanes)
        lanes = 2 * self.native_lanes if along_row else self._vector.lanes  # two vectors overlap their additions
        total = code.variable(constant(scalar, neutral, lanes))

        def combine(x: Register, y: Register) -> Register:
            temps = Temp(dtype), Temp(dtype)
            with self.scope(_Vector(lanes=x.lanes)):
                self._known.update(zip(temps, (x, y), strict=True))
                return self.expr(Apply(dtype, function, temps))

        def accumulate() -> None:
            term = arithmetic.cast(code, self.expr(reduction.term), reduction.dtype, dtype)
            if along_row and self._vector.mask is not None:
                term = code.select(self._vector.mask, term, constant(scalar, neutral, lanes))
            code.store(combine(code.load(scalar, lanes, total), term), total)

        def nest(counters: Sequence[Counter]) -> None:
            extents: list[Any] = [counter.extent for counter in counters]  # numbers, if it is short
            if is_short and not along_row and math.prod(extents) <= _UNROLLED_REDUCTION:
                for point in itertools.product(*map(range, extents)):
                    with self.scope():  # the window's index arithmetic folds away
                        self._known.update(zip(counters, map(integer, point), strict=True))
                        accumulate()
            elif len(counters) > 1:
                self._loop(counters[0], 0, extents[0], 1, lambda: nest(counters[1:]))
            else:
                self._loop(last, 0, last.extent, lanes if along_row else 1, accumulate, narrow_tail=False)

        nest(reduction.counters)
        result = code.load(scalar, lanes, total)
        while along_row and result.lanes > 1:
            result = combine(*(self._lanes_of(result, start, result.lanes // 2) for start in (0, result.lanes // 2)))
        return arithmetic.cast(code, result, dtype, reduction.dtype)

    def _lanes_of(self, x: Register, start: int, count: int) -> Register:
        if count == 1:
            return self.code.lane(x, start)
        picks = ", ".join(f"i32 {lane}" for lane in range(start, start + count))
        return self.code.value(x.scalar, count, f"shufflevector {x}, {x.type} poison, <{count} x i32> <{picks}>")

    def _loop(
        self, counter: Counter, start: Size, stop: Size, lanes: int, body: Callable[[], None], narrow_tail: bool = True
    ) -> None:
        code, length = self.code, stop - start
        first, end = self.index(start), self.index(stop)
        if lanes == 1:
            with code.loop(first, end) as position, self.scope(counter=(counter, position)):
                body()
            return
        if isinstance(length, int):
            rest: int | None = length % lanes
        else:
            rest = 0 if all(self._is_multiple(size, lanes) for size in (start, stop)) else None
        whole = end if rest == 0 else code.binary("and", end, integer(-lanes))
        if not isinstance(length, int) or length >= lanes:
            with (
                code.loop(first, whole, lanes) as position,
                self.scope(_Vector(counter, lanes, lanes), (counter, position)),
            ):
                body()
        if rest and narrow_tail:
            with self.scope(_Vector(counter, rest, lanes), (counter, whole)):
                body()
        elif rest != 0:
            remaining = code.binary("sub", end, whole)
            with code.when(code.binary("icmp sgt", remaining, integer(0))):
                numbers = Register("i32", lanes, f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>")
                mask = code.binary("icmp slt", numbers, code.splat(code.convert("trunc", remaining, "i32"), lanes))
                with self.scope(_Vector(counter, lanes, lanes, mask), (counter, whole)):
                    body()

    def _wide_loop(self, loop: Loop, stop: Size, body: Callable[[], None]) -> Size:
        """Runs the iterations that make whole groups of `at_once` vectors, and returns where the others start."""
        lanes = loop.lanes * loop.at_once
        end = loop.start + sizes.maximum(stop - loop.start, 0) // lanes * lanes
        if end != loop.start:
            with (
                self.code.loop(self.index(loop.start), self.index(end), lanes) as position,
                self.scope(_Vector(loop.counter, lanes, 0), (loop.counter, position)),
            ):
                body()
        return end

    @classmethod
    def _is_multiple(cls, size: Size, factor: int) -> bool:
        def extremum_of_multiples(atom: Atom) -> bool:
            return (
                isinstance(atom, Call)
                and atom.function != "floordiv"
                and all(cls._is_multiple(a, factor) for a in atom.args)
            )

        return all(c % factor == 0 or any(map(extremum_of_multiples, monomial)) for monomial, c in sizes.terms(size))

    def statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Let():
                    self._known[statement.temp] = self.expr(statement.value)
                case Store():
                    self._store(statement)
                case Loop():
                    stop = statement.counter.extent if statement.stop is None else statement.stop
                    inner = functools.partial(self.statements, statement.body)
                    start = statement.start
                    if statement.at_once > 1:
                        start = self._wide_loop(statement, stop, inner)
                    self._loop(statement.counter, start, stop, statement.lanes, inner)
                case Require():
                    failed = self.code.binary("xor", self.expr(statement.condition), constant("i1", 1))
                    with self.code.when(failed), self.scope():
                        self.statements([Store(STATUS, 0, Const(dtypes.INT64, 1)), Store(STATUS, 1, statement.detail)])
                    self.code.leave_if(failed, "void")
                case Prefetch():
                    self.code.prefetch(self.address(statement.buffer, self.index(statement.offset)))
                case Tile():
                    tiles.emit_tile(self, statement)


def emit_kernel(kernel: Kernel, lanes: int) -> KernelCode:
    emitter = Emitter(lanes)
    code = emitter.code
    with (
        code.loop(Register("i64", 1, "%begin"), Register("i64", 1, "%end")) as task,
        emitter.scope(counter=(kernel.task, task)),
    ):
        for buffer, (home, shift) in kernel.local.items():
            emitter.local[buffer] = emitter.address(home, emitter.index(shift))
        emitter.statements(kernel.body)
    arguments = [*emitter.buffers.values(), *emitter.sizes.values()]
    # The memory plan never lets a buffer that a kernel writes overlap another of its buffers.
    parameters = "".join(f"{item.type} {'noalias ' if item.scalar == 'ptr' else ''}{item.name}, " for item in arguments)
    unpack = "".join(
        f"{item.name}.at = getelementptr i64, ptr %arguments, i64 {number}\n"
        f"{item.name} = load {item.type}, ptr {item.name}.at\n"
        for number, item in enumerate(arguments)
    )
    ranges = "i64 %begin, i64 %end, i64 %thread"
    text = f"""
define internal void @body({parameters}{ranges}) alwaysinline #0 {{
{code.text()}
ret void
}}
define void @entry(ptr %arguments, {ranges}) #0 {{
{unpack}call void @body({"".join(f"{item}, " for item in arguments)}{ranges})
ret void
}}
attributes #0 = {{ nounwind "min-legal-vector-width"="512" "no-builtins" }}
"""
    return KernelCode(text + "\n".join(code.declarations), list(emitter.buffers), list(emitter.sizes))
