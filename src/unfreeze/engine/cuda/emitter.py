"""Turns the loop IR into CUDA C.

Buffers and sizes are numbered in the order in which they appear, so equal kernels give equal text and compile once.
Indices have the type `I`, and `U` without a sign, whose width is chosen when the text is compiled.
"""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from unfreeze.core import sizes
from unfreeze.core.sizes import Atom, Call, Size, Symbol
from unfreeze.engine.compiler.ir import loops, scalar_math
from unfreeze.engine.compiler.ir.loops import STATUS, Buffer, Counter, Expr, LoadedIndex, Statement
from unfreeze.engine.cuda import arithmetic
from unfreeze.engine.cuda.arithmetic import c_type, literal

FAILURE = Symbol("failure code")
"""What the running step adds to the detail of a failure, so that the status word tells which step it was."""


@dataclass
class AtomicAdd(loops.Store):
    """Adds to an element that other threads may be adding to."""


@dataclass
class Code:
    """`text` is a kernel named KERNEL. It takes the addresses of `buffers` and then `sizes`, in 8 bytes each."""

    text: str
    buffers: list[Buffer]
    sizes: list[Size]
    indices: set[Size]
    """The sizes and numbers that the index type must hold."""


def _is_fixed(size: Size) -> bool:
    """Whether the host can work it out before the launch."""
    return not any(isinstance(atom, Counter | LoadedIndex) for atom in sizes.atoms(size))


class Emitter:
    """With an `axis`, the threads along it form a team, which shares out loops and reductions."""

    def __init__(self, axis: str | None = None) -> None:
        self._axis = axis
        self._lines: list[str] = []
        self._depth, self._numbers = 1, itertools.count()
        self._buffers: dict[Buffer, str] = {}
        self._written: set[Buffer] = set()
        self._sizes: dict[Size, str] = {}
        self._indices: set[Size] = set()
        self._known: ChainMap[Hashable, str] = ChainMap()
        self.needs_success = False
        """Whether the kernel must not run after a failure."""

    def line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, head: str, *counters: tuple[Counter, str]) -> Iterator[None]:
        """What is computed inside is forgotten at the end."""
        self.line(f"{head} {{")
        outer, self._known = self._known, self._known.new_child(dict(counters))
        self._depth += 1
        yield
        self._known, self._depth = outer, self._depth - 1
        self.line("}")

    def define(self, key: Hashable, type: str, text: str) -> str:
        self._known[key] = name = f"v{next(self._numbers)}"
        self.line(f"const {type} {name} = {text};")
        return name

    def _once(self, key: Hashable, type: str, text: Callable[[], str]) -> str:
        return self._known.get(key) or self.define(key, type, text())

    def _pointer(self, buffer: Buffer, writes: bool = False) -> str:
        if writes:
            self._written.add(buffer)
        return self._buffers.setdefault(buffer, f"p{len(self._buffers)}")

    def _argument(self, size: Size) -> str:
        return self._sizes.setdefault(size, f"n{len(self._sizes)}")

    def index(self, size: Size) -> str:
        if isinstance(size, int):
            self._indices.add(size)
            return f"(I){size}" if abs(size) < 2**63 else f"(I){size % 2**64}ull"
        if (atom := sizes.as_atom(size)) is not None:
            return self._atom(atom)

        def term(monomial: sizes.Monomial, coefficient: int) -> str:
            factors = [
                *map(self._atom, monomial),
                *([] if coefficient == 1 and monomial else [self.index(coefficient)]),
            ]
            return " * ".join(factors)

        return self._once(size, "I", lambda: " + ".join(itertools.starmap(term, size.terms)))

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Counter):
            return self._known[atom]
        if isinstance(atom, LoadedIndex):
            self.needs_success = True
            return self._once(atom, "I", lambda: f"(I){self._pointer(atom.buffer)}[{self.index(atom.args[0])}]")
        if _is_fixed(atom.size()):
            self._indices.add(atom.size())
            return f"(I){self._argument(atom.size())}"
        assert isinstance(atom, Call)
        return self._once(atom, "I", lambda: self._call(atom))

    def _call(self, call: Call) -> str:
        first, second = map(self.index, call.args)
        if call.function != "floordiv":
            return f"{ {'min': 'least', 'max': 'greatest'}[call.function] }({first}, {second})"
        divisor = second if isinstance(call.args[1], int) else f"greatest({second}, (I)1)"
        return f"(I)((U){first} / (U){divisor})" if call.nonnegative else f"floor_quotient({first}, {divisor})"

    def within(self, bounds: loops.Bounds) -> str:
        return " && ".join(f"(U){self.index(position)} < (U){self.index(extent)}" for position, extent in bounds)

    def expr(self, expr: Expr) -> str:
        if isinstance(expr, loops.Const):
            return literal(expr.dtype, expr.value)
        return self._once(expr, c_type(expr.dtype), lambda: self._compute(expr))

    def _compute(self, expr: Expr) -> str:
        match expr:
            case loops.Position():
                return self._argument(expr.index) if _is_fixed(expr.index) else self.index(expr.index)
            case loops.Load():
                return f"{self._pointer(expr.buffer)}[{self.index(expr.offset)}]"
            case loops.Apply():
                args, source = list(map(self.expr, expr.args)), expr.args[0].dtype
                if expr.function not in arithmetic.LIBRARY and (simpler := scalar_math.expand(expr)) is not None:
                    return self.expr(simpler)
                return f"({c_type(expr.dtype)})({arithmetic.apply(expr.function, args, source, expr.dtype)})"
            case loops.Guard():
                self.line(f"{c_type(expr.dtype)} {(result := f'v{next(self._numbers)}')};")
                for head, branch in ((f"if ({self.within(expr.bounds)})", expr.inside), ("else", expr.outside)):
                    with self.block(head):
                        self.line(f"{result} = {self.expr(branch)};")
                return result
        assert isinstance(expr, loops.Reduce), f"no CUDA C for {type(expr).__name__}"
        return self._reduce(expr)

    def _reduce(self, reduction: loops.Reduce) -> str:
        total, op, (*outer, last) = f"v{next(self._numbers)}", reduction.function.title(), reduction.counters
        self.line(f"{c_type(reduction.dtype)} {total} = {self.expr(reduction.neutral)};")
        shared = self._axis is not None and self._depth == 1  # further in, the team's threads may have parted
        with ExitStack() as nest:
            for counter in outer:
                nest.enter_context(self._loop(counter, shared=False))
            with self._loop(last, shared):
                self.line(f"{total} = {op}::of({total}, {self.expr(reduction.term)});")
        return f"across_{self._axis}<{op}>({total})" if shared else total

    @contextmanager
    def _loop(self, counter: Counter, shared: bool) -> Iterator[None]:
        name, stop = f"v{next(self._numbers)}", self.index(counter.extent)
        start, step = (f"threadIdx.{self._axis}", f"(I)blockDim.{self._axis}") if shared else ("0", "1")
        with self.block(f"for (I {name} = {start}; {name} < {stop}; {name} += {step})", (counter, name)):
            yield

    def statements(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case loops.Let():
                    self._known[statement.temp] = self.expr(statement.value)
                case loops.Store():
                    value, pointer = self.expr(statement.value), self._pointer(statement.buffer, writes=True)
                    place = f"{pointer}[{self.index(statement.offset)}]"
                    self.line(
                        f"atomic_add(&{place}, {value});" if isinstance(statement, AtomicAdd) else f"{place} = {value};"
                    )
                case loops.Loop():
                    with self._loop(statement.counter, shared=True):
                        self.statements(statement.body)
                case loops.Require():
                    with self.block(f"if (!{self.expr(statement.condition)})"):
                        code = f"(u64){self._argument(FAILURE.size())} + (u64){self.expr(statement.detail)}"
                        self.line(f"atomicMin((u64*){self._pointer(STATUS, writes=True)}, {code});")
                case _:
                    raise AssertionError(f"no CUDA C for {type(statement).__name__}")

    def finish(self, threads: int) -> Code:
        """`threads` is the most that a block will have."""
        if self.needs_success:
            self._lines.insert(0, f"  if ((u64)*{self._pointer(STATUS)} != RUNNING) return;")
        # The memory plan never lets a buffer that a kernel writes overlap another of its buffers.
        parameters = [
            f"{'' if buffer in self._written else 'const '}{arithmetic.memory_type(buffer.dtype)}* __restrict__ {name}"
            for buffer, name in self._buffers.items()
        ]
        parameters += [f"i64 {name}" for name in self._sizes.values()]
        head = f'extern "C" __global__ void __launch_bounds__({threads}) KERNEL({", ".join(parameters)}) {{'
        return Code("\n".join([head, *self._lines, "}"]), list(self._buffers), list(self._sizes), self._indices)
