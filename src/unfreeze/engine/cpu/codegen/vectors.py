"""What is known of an index across the lanes of a vector."""

from __future__ import annotations

from dataclasses import dataclass

from unfreeze.core import sizes
from unfreeze.core.sizes import Atom, Call, Size
from unfreeze.engine.compiler.ir.loops import Counter, LoadedIndex
from unfreeze.engine.cpu.codegen.builder import Register


@dataclass(frozen=True)
class Vector:
    """The iterations of `counter` that the code being written covers at once."""

    counter: Counter | None = None
    lanes: int = 1
    alignment: int = 1
    """The first lane's counter is a multiple of this, unless it is 0."""
    mask: Register | None = None
    may_be_idle: bool = False
    """Whether the mask can be off in all lanes, so that even an address which all lanes share is unsafe."""

    def varies(self, atom: Atom) -> bool:
        if atom == self.counter or (isinstance(atom, LoadedIndex) and self.may_be_idle):
            return True
        if not self.may_be_idle and self.counter not in sizes.atoms(atom.size()):
            return False
        if isinstance(atom, Call) and atom.function == "floordiv" and self.counter is not None:
            rest, divisor = atom.args[0] - self.counter.size(), atom.args[1]
            coefficients = [c for size in (rest, divisor) for _, c in sizes.terms(size)]
            aligned = self.alignment and all(c % self.alignment == 0 for c in coefficients)
            if aligned and self.stride(rest) == 0 and self.stride(divisor) == 0 and divisor != 0:
                return False  # no multiple of the divisor falls inside the vector
        return any(self.stride(arg) != 0 for arg in atom.args)

    def stride(self, size: Size) -> Size | None:
        """How much `size` grows from lane to lane, or None if not evenly."""
        if self.lanes == 1 or not (self.may_be_idle or self.counter in sizes.atoms(size)):
            return 0
        stride: Size = 0
        for monomial, coefficient in sizes.terms(size):
            varying = [atom for atom in monomial if self.varies(atom)]
            if varying == [self.counter]:
                stride += coefficient * sizes.product(atom.size() for atom in monomial if atom not in varying)
            elif varying:
                return None
        return stride

    def holds_for_all_or_none(self, position: Size, extent: Size) -> bool:
        """Whether the lanes agree on a bound: it does not vary, or its ends fall between vectors."""
        stride = self.stride(position)
        if stride != 1 or self.counter is None or not self.alignment:
            return stride == 0
        return all(is_multiple(size, self.alignment) for size in (position - self.counter.size(), extent))


def is_multiple(size: Size, factor: int) -> bool:
    def extremum_of_multiples(atom: Atom) -> bool:
        return isinstance(atom, Call) and atom.function != "floordiv" and all(is_multiple(a, factor) for a in atom.args)

    return all(c % factor == 0 or any(map(extremum_of_multiples, monomial)) for monomial, c in sizes.terms(size))
