"""Writes the code of indices, with each part as far out of the loops as it can be."""

from __future__ import annotations

import functools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager

from unfreeze.core import sizes
from unfreeze.core.sizes import Atom, Call, Monomial, Polynomial, Size
from unfreeze.engine.compiler.ir.loops import THREAD, Buffer, Counter, LoadedIndex, is_steady
from unfreeze.engine.cpu.codegen import arithmetic
from unfreeze.engine.cpu.codegen.builder import Builder, Register, memory_type
from unfreeze.engine.cpu.codegen.vectors import Vector


@functools.lru_cache(maxsize=2**10)
def _factor_out_sizes(size: Size) -> tuple[Size, dict[Atom, Size]]:
    """`size` with a new atom in place of each steady factor, and what those atoms stand for."""
    if all(len(monomial) < 2 for monomial, _ in sizes.terms(size)):
        return size, {}
    factors: defaultdict[Monomial, dict[Monomial, int]] = defaultdict(dict)
    for monomial, coefficient in sizes.terms(size):
        moving = tuple(atom for atom in monomial if not is_steady(atom.size()))
        factors[moving][tuple(atom for atom in monomial if atom not in moving)] = coefficient
    terms, meanings = {}, dict[Atom, Size]()
    for moving, factor in factors.items():
        if () in factor and (not moving or len(factor) == 1):  # a plain number can become part of an address
            terms[moving] = factor.pop(())
        if factor:
            meanings[atom := Atom(f"({Polynomial(factor)})")] = Polynomial(factor)
            terms[atom, *moving] = 1
    return Polynomial(terms), meanings


class IndexEmitter:
    """The scopes of a kernel, and the scalar code of its addresses and indices."""

    def __init__(self) -> None:
        self.local: dict[Buffer, Register] = {}
        self.code = Builder()
        self.buffers: dict[Buffer, Register] = {}
        self.sizes: dict[Atom, Register] = {}
        self._known: ChainMap[Hashable, Register] = ChainMap({THREAD: Register("i64", 1, "%thread")})
        self.vector = Vector()
        self._starts = [self.code.gap()]
        """Where each open scope begins, innermost first."""

    @contextmanager
    def scope(self, vector: Vector | None = None, counter: tuple[Atom, Register] | None = None) -> Iterator[None]:
        """What is computed inside is forgotten at the end, as later code may run without it."""
        outer = self._known, self.vector
        self._known, self.vector = self._known.new_child(dict([counter] if counter else [])), vector or self.vector
        self._starts.insert(0, self.code.gap())
        yield
        self._known, self.vector = outer
        del self._starts[0]

    def bind(self, pairs: Iterable[tuple[Hashable, Register]]) -> None:
        """Gives counters or temporaries their values, until the scope ends."""
        self._known.update(pairs)

    def _remember(self, key: Hashable, compute: Callable[[], Register]) -> Register:
        if (found := self._known.get(key)) is None:
            found = self._known[key] = compute()
        return found

    def address(self, buffer: Buffer, offset: Register) -> Register:
        base = self.local.get(buffer) or self.buffers.setdefault(buffer, Register("ptr", 1, f"%p{len(self.buffers)}"))
        return self.code.address(memory_type(buffer.dtype), base, offset)

    def index(self, size: Size) -> Register:
        """The value of `size` in the first lane."""
        return self._remember(size, lambda: self._polynomial(size))

    def _polynomial(self, size: Size) -> Register:
        """Sizes multiply out to many terms. Those of one counter get one factor, which is computed only once."""
        factored, steady = _factor_out_sizes(size)

        def value(atom: Atom) -> Register:
            return self._once(atom, lambda: self._steady(steady[atom])) if atom in steady else self._atom(atom)

        return arithmetic.polynomial(self.code, factored, 1, value)

    def _steady(self, size: Size) -> Register:
        return arithmetic.polynomial(self.code, size, 1, self._atom)

    def _once(self, key: Hashable, compute: Callable[[], Register]) -> Register:
        """What no loop changes is computed as the kernel starts."""
        if key not in self._known:
            with self._further_out(len(self._starts) - 1):
                self._known[key] = compute()
        return self._known[key]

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
            args = [self._polynomial(arg) for arg in call.args]
            if call.function != "floordiv" or isinstance(call.args[1], int):
                return arithmetic.size_call(self.code, call, args)
            return self.code.opaque(arithmetic.size_call(self.code, call, args, self._reciprocal(call)))

        parts = sizes.atoms(call.size())
        if any(isinstance(part, LoadedIndex) for part in parts):
            return compute()
        counters = [part for part in parts if isinstance(part, Counter)]
        binding = (n for n, scope in enumerate(self._known.maps) if any(counter in scope for counter in counters))
        with self._further_out(next(binding, len(self._starts) - 1)):
            value = self._known[call] = compute()
        return value

    @contextmanager
    def _further_out(self, depth: int) -> Iterator[None]:
        """Code goes to the start of the scope that is `depth` levels up."""
        known, starts = self._known, self._starts
        self._known, self._starts = ChainMap(*known.maps[depth:]), starts[depth:]
        with self.code.filling(starts[depth]):
            yield
        self._known, self._starts = known, starts

    def _reciprocal(self, division: Call) -> Register | None:
        """For a division in a loop by a size that never changes."""
        dividend, divisor = division.args
        if is_steady(dividend) or not is_steady(divisor):
            return None
        return self._once((divisor, "reciprocal"), lambda: arithmetic.reciprocal(self.code, self._steady(divisor)))
