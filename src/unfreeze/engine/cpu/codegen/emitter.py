"""Turns the loop IR into LLVM IR with explicit vectors.

Buffers and sizes are numbered in the order in which they appear, so equal kernels give equal text and compile once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

from unfreeze.core import dtypes, sizes
from unfreeze.core.dtypes import DType
from unfreeze.core.sizes import Atom, Call, Size
from unfreeze.engine.compiler.ir import scalar_math
from unfreeze.engine.compiler.ir.loops import (
    STATUS,
    Apply,
    Bounds,
    Buffer,
    Const,
    Counter,
    Expr,
    FieldDots,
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
    StoreRow,
    Temp,
    Tile,
    Transpose,
)
from unfreeze.engine.cpu.codegen import arithmetic, field_dots, reductions, strides, tiles, words
from unfreeze.engine.cpu.codegen.builder import Register, constant, integer, mangled, memory_type, scalar_type
from unfreeze.engine.cpu.codegen.indices import IndexEmitter
from unfreeze.engine.cpu.codegen.target import Target
from unfreeze.engine.cpu.codegen.vectors import Vector, is_multiple


@dataclass
class KernelCode:
    """`text` defines `void @entry(ptr arguments, i64 begin, i64 end, i64 thread)`. Each argument takes 8 bytes."""

    text: str
    buffers: list[Buffer]
    sizes: list[Atom]


class Emitter(IndexEmitter):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target, self.native_lanes = target, target.lanes

    def applied(self, function: Callable[..., Expr], dtype: DType, *args: Register) -> Register:
        """What `function` makes of values that are already in registers."""
        temps = [Temp(dtype) for _ in args]
        if (result := function(*temps)) is temps[0]:
            return args[0]
        with self.scope(Vector(lanes=args[0].lanes)):
            self.bind(zip(temps, args, strict=True))
            return self.expr(result)

    def _lane_numbers(self) -> Register:
        lanes = self.vector.lanes
        return Register("i64", lanes, f"<{', '.join(f'i64 {lane}' for lane in range(lanes))}>")

    def _indices(self, size: Size) -> Register:
        """The value of `size` in every lane."""
        code, lanes = self.code, self.vector.lanes

        def atom_value(atom: Atom) -> Register:
            if not self.vector.varies(atom):
                return code.splat(self._atom(atom), lanes)
            if isinstance(atom, Call):
                return arithmetic.size_call(code, atom, [self._indices(arg) for arg in atom.args])
            if isinstance(atom, LoadedIndex):
                return self._load(atom.buffer, atom.args[0], atom.buffer.dtype)
            return code.binary("add", code.splat(self._atom(atom), lanes), self._lane_numbers())

        if self.vector.stride(size) == 0:
            return code.splat(self.index(size), lanes)
        return self._remember((size, "lanes"), lambda: arithmetic.polynomial(code, size, lanes, atom_value))

    def _load(self, buffer: Buffer, offset: Size, dtype: DType) -> Register:
        code, (lanes, mask), scalar = self.code, (self.vector.lanes, self.vector.mask), memory_type(dtype)
        stride = self.vector.stride(offset)
        if stride == 0 and not self.vector.may_be_idle:
            return code.splat(code.load(scalar, 1, self.address(buffer, self.index(offset))), lanes)
        if stride == dtype.itemsize // buffer.dtype.itemsize:
            return code.load(scalar, lanes, self.address(buffer, self.index(offset)), mask)
        if mask is None and dtype == buffer.dtype and isinstance(stride, int) and 1 < stride <= lanes // 2:
            return strides.load_spaced(code, scalar, lanes, self.address(buffer, self.index(offset)), stride)
        if stride is not None and mask is None:
            first, step = self.address(buffer, self.index(offset)), self.index(stride)
            unit = memory_type(buffer.dtype)
            addresses = [code.address(unit, first, code.binary("mul", step, integer(lane))) for lane in range(lanes)]
        else:
            every = self.address(buffer, self._indices(offset))
            if mask is not None:  # idle lanes read a harmless place, which is quicker than a branch for each
                every = code.select(mask, every, code.splat(tiles.zeros(code), lanes))
            addresses = [code.lane(every, lane) for lane in range(lanes)]
        return code.gather_lanes([code.load(scalar, 1, address) for address in addresses])

    def _in_memory(self, expr: Expr) -> Register:
        value = self.expr(expr)
        return self.code.convert("zext", value, "i8") if value.scalar == "i1" else value

    def _store_rows(self, statement: StoreRow) -> None:
        buffer, offset, items = statement.buffer, statement.offset, statement.values
        if self.vector.mask is None and self.vector.stride(offset) == len(items):
            columns = [self._in_memory(item) for item in items]
            strides.store_interleaved(self.code, columns, self.address(buffer, self.index(offset)))
        else:
            self.statements([Store(buffer, offset + place, item) for place, item in enumerate(items)])

    def _store(self, statement: Store) -> None:
        value, mask = self._in_memory(statement.value), self.vector.mask
        address = self.address(statement.buffer, self.index(statement.offset))
        if value.lanes > 1 and (stride := self.vector.stride(statement.offset)) != 1:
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
        lanes = self.vector.lanes
        if isinstance(expr, Temp):
            return self.code.splat(self._known[expr], lanes)
        return self._remember((expr, lanes), lambda: self._compute(expr))

    def _compute(self, expr: Expr) -> Register:
        match expr:
            case Const():
                return constant(scalar_type(expr.dtype), expr.value, self.vector.lanes)
            case Position():
                return self._indices(expr.index)
            case Load():
                value = self._load(expr.buffer, expr.offset, expr.dtype)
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
        return reductions.emit_reduction(self, expr)

    def _apply(self, call: Apply, args: Sequence[Register]) -> Register:
        if call.function == "cast" and self.target.converts_float16 and "float16" in (call.dtype, call.args[0].dtype):
            return arithmetic.float16_cast(self.code, args[0])
        if call.function == "multiply_wide":
            return words.sum_of_products(self.code, self.target, [(args[0], args[1])])
        if (simpler := scalar_math.expand(call)) is None:
            return arithmetic.apply(self.code, call.function, args, call.args[0].dtype, call.dtype)
        if call.function in ("sin", "cos"):
            return arithmetic.for_any_angle(self.code, call.function, args[0], self.expr(simpler))
        return self.expr(simpler)

    def within(self, bounds: Bounds, evaluate: Callable[[Size], Register]) -> Register:
        tests = [self.code.binary("icmp ult", evaluate(position), evaluate(extent)) for position, extent in bounds]
        for test in tests[1:]:
            tests[0] = self.code.binary("and", tests[0], test)
        return tests[0]

    def _is_padded_run(self, guard: Guard) -> bool:
        """Whether it is a whole vector of int16 or else zeros, which a choice of address gives without a branch."""
        load, fill = guard.inside, guard.outside
        if not (isinstance(load, Load) and isinstance(fill, Const) and load.dtype == "int16" and fill.value == 0):
            return False
        is_direct = not any(isinstance(atom, LoadedIndex) for atom in sizes.atoms(load.offset))
        return is_direct and self.vector.mask is None and self.vector.stride(load.offset) == 1

    def _guard(self, guard: Guard) -> Register:
        code = self.code
        if all(self.vector.holds_for_all_or_none(*bound) for bound in guard.bounds):
            zero, holds = (
                constant(scalar_type(guard.dtype), 0, self.vector.lanes),
                self.within(guard.bounds, self.index),
            )
            if self._is_padded_run(guard):
                load = guard.inside
                assert isinstance(load, Load)
                place = code.select(holds, self.address(load.buffer, self.index(load.offset)), tiles.zeros(code))
                return code.load(zero.scalar, zero.lanes, place)
            result = code.variable(zero)
            for condition, branch in (
                (holds, guard.inside),
                (code.binary("xor", holds, constant("i1", 1)), guard.outside),
            ):
                with code.when(condition), self.scope():
                    code.store(self.expr(branch), result)
            return code.load(zero.scalar, zero.lanes, result)
        outside = self.expr(guard.outside)
        result = code.variable(outside)
        # A load whose lanes are all off is slow, and in a join most are.
        with code.when(self._may_hold(guard.bounds)), self.scope():
            inside = self.within(guard.bounds, self._indices)
            mask = inside if self.vector.mask is None else code.binary("and", inside, self.vector.mask)
            with self.scope(replace(self.vector, mask=mask, may_be_idle=True)):
                code.store(code.select(inside, self.expr(guard.inside), outside), result)
        return code.load(outside.scalar, outside.lanes, result)

    def _may_hold(self, bounds: Bounds) -> Register:
        """False only if they fail in every lane."""
        reach: dict[Size | None, int] = {0: 0, 1: self.vector.lanes - 1}
        strided = [(at, extent, self.vector.stride(at)) for at, extent in bounds]
        widened = tuple((at + reach[step], extent + reach[step]) for at, extent, step in strided if step in reach)
        return self.within(widened, self.index) if widened else constant("i1", 1)

    @contextmanager
    def counting(self, counter: Counter, start: Size, stop: Size) -> Iterator[None]:
        """A scalar loop. LLVM is slow to find out that one runs only once."""
        first = self.index(start)
        with (
            nullcontext(first) if stop - start == 1 else self.code.loop(first, self.index(stop)) as position,
            self.scope(counter=(counter, position)),
        ):
            yield

    def loop(
        self, counter: Counter, start: Size, stop: Size, lanes: int, body: Callable[[], None], narrow_tail: bool = True
    ) -> None:
        code, length = self.code, stop - start
        if lanes == 1:
            with self.counting(counter, start, stop):
                body()
            return
        first, end = self.index(start), self.index(stop)
        if isinstance(length, int):
            rest: int | None = length % lanes
        else:
            rest = 0 if all(is_multiple(size, lanes) for size in (start, stop)) else None
        whole = end if rest == 0 else code.binary("and", end, integer(-lanes))
        if not isinstance(length, int) or length >= lanes:
            with (
                code.loop(first, whole, lanes) as position,
                self.scope(Vector(counter, lanes, lanes), (counter, position)),
            ):
                body()
        if rest and narrow_tail:
            with self.scope(Vector(counter, rest, lanes), (counter, whole)):
                body()
        elif rest != 0:
            remaining = code.binary("sub", end, whole)
            with code.when(code.binary("icmp sgt", remaining, integer(0))):
                mask = code.first_lanes(remaining, lanes)
                with self.scope(Vector(counter, lanes, lanes, mask), (counter, whole)):
                    body()

    def _wide_loop(self, loop: Loop, stop: Size, body: Callable[[], None]) -> Size:
        """Runs the iterations that make whole groups of `at_once` vectors, and returns where the others start."""
        lanes = loop.lanes * loop.at_once
        end = loop.start + sizes.maximum(stop - loop.start, 0) // lanes * lanes
        if end != loop.start:
            with (
                self.code.loop(self.index(loop.start), self.index(end), lanes) as position,
                self.scope(Vector(loop.counter, lanes, 0), (loop.counter, position)),
            ):
                body()
        return end

    def statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Let():
                    self._known[statement.temp] = self.expr(statement.value)
                case Store():
                    self._store(statement)
                case StoreRow():
                    self._store_rows(statement)
                case Loop():
                    stop = statement.counter.extent if statement.stop is None else statement.stop
                    inner = functools.partial(self.statements, statement.body)
                    start = statement.start
                    if statement.at_once > 1:
                        start = self._wide_loop(statement, stop, inner)
                    self.loop(statement.counter, start, stop, statement.lanes, inner)
                case Require():
                    failed = self.code.binary("xor", self.expr(statement.condition), constant("i1", 1))
                    with self.code.when(failed), self.scope():
                        self.statements([Store(STATUS, 0, Const(dtypes.INT64, 1)), Store(STATUS, 1, statement.detail)])
                    self.code.leave_if(failed, "void")
                case Prefetch():
                    self.code.prefetch(self.address(statement.buffer, self.index(statement.offset)))
                case FieldDots():
                    field_dots.emit_field_dots(self, statement)
                case Transpose():
                    strides.emit_transpose(self, statement)
                case Tile():
                    tiles.emit_tile(self, statement)


def emit_kernel(kernel: Kernel, target: Target) -> KernelCode:
    emitter = Emitter(target)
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
