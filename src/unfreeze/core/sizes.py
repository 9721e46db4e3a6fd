"""A small integer algebra for sizes and indices: polynomials over symbols, floor divisions, minima and maxima.

Expressions are kept in one canonical form, so `==` means "equal for all values of the symbols". It never claims a false
equality, but it can miss a true one.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, Union

from unfreeze._util import limits

Size: TypeAlias = Union[int, "Polynomial"]
Monomial: TypeAlias = tuple["Atom", ...]

_remembered = functools.lru_cache(maxsize=2**10)
"""A model repeats its layers, and so the compiler its questions. Few are kept, as they outlive their graph."""
_PROOF_DEPTH = 6
_LARGEST_MERGED = 2**40
"""Two divisions become one only if its divisor leaves room for arithmetic in 64 bits."""
_anonymous = itertools.count()


class Atom(str):
    """A factor of a polynomial. An atom is its own spelling, so it hashes and sorts at the speed of a string."""

    args: tuple[Size, ...] = ()
    nonnegative = True
    upper_bounds: tuple[Size, ...] = ()
    lower_bounds: tuple[Size, ...] = ()
    _size: Polynomial | None = None

    def rebuild(self, args: Sequence[Size]) -> Size:
        """The same function of other arguments."""
        raise NotImplementedError

    def size(self) -> Polynomial:
        if self._size is None:
            self._size = Polynomial({(self,): 1})
        return self._size


class Symbol(Atom):
    """A size that is not known yet. It is never negative."""

    name: str | None

    def __new__(cls, name: str | None) -> Symbol:
        spelling = f"?{next(_anonymous)}" if name is None else name if name.isidentifier() else repr(name)
        atom = super().__new__(cls, spelling)
        atom.name = name
        return atom


class Call(Atom):
    """`floordiv`, `min`, `max` or `broadcast` of sizes."""

    function: str

    def __new__(cls, function: str, *args: Size) -> Call:
        atom = super().__new__(cls, f"{function}({', '.join(map(str, args))})")
        limits.require_formula(len(atom) // 10)
        atom.function, atom.args = function, args
        if function == "floordiv":
            atom.nonnegative = is_nonnegative(args[0])
            atom.upper_bounds = args[:1] if atom.nonnegative else ()
        elif function == "min":
            atom.nonnegative, atom.upper_bounds = all(map(is_nonnegative, args)), args
        elif function == "max":
            atom.nonnegative, atom.lower_bounds = any(map(is_nonnegative, args)), args
        return atom

    def rebuild(self, args: Sequence[Size]) -> Size:
        if self.function == "broadcast":
            return broadcast_of(args)
        return {"floordiv": floordiv, "min": minimum, "max": maximum}[self.function](*args)


class Polynomial:
    """A sum of products of atoms with integer coefficients. A constant is always a plain `int` instead."""

    __slots__ = ("_hash", "known_atoms", "terms")

    def __init__(self, terms: Mapping[Monomial, int]) -> None:
        self.terms = tuple(sorted(terms.items()))
        self._hash = hash(self.terms)
        self.known_atoms: frozenset[Atom] | None = None

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Polynomial) and self.terms == other.terms)

    def __add__(self, other: Size) -> Size:
        return _add(self, other) if other != 0 else self

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other) if other != 1 else self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floordiv(other, self)

    def __mod__(self, other: Size) -> Size:
        # Spelled out, so that splitting an index and joining it again cancels.
        return self - other * floordiv(self, other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * floordiv(other, self)

    def __repr__(self) -> str:
        def spell(monomial: Monomial, coefficient: int) -> str:
            return "*".join(monomial if coefficient == 1 and monomial else (str(coefficient), *monomial))

        ordered = sorted(self.terms, key=lambda term: not term[0])
        return " + ".join(spell(*term) for term in ordered).replace("+ -1*", "- ").replace("+ -", "- ")


newest_symbol: Polynomial | None = None
"""Tells a caller whether a rule has made one."""


def symbol(name: str | None = None) -> Polynomial:
    global newest_symbol
    newest_symbol = made = Symbol(name).size()
    return made


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Polynomial):
        return size.terms
    return (((), int(size)),) if size else ()


def _collect(pairs: Iterable[tuple[Monomial, int]]) -> Size:
    summed: dict[Monomial, int] = {}
    for monomial, coefficient in pairs:
        summed[monomial] = summed.get(monomial, 0) + coefficient
    summed = {monomial: coefficient for monomial, coefficient in summed.items() if coefficient}
    return Polynomial(summed) if any(summed) else summed.get((), 0)


@_remembered
def _add(a: Size, b: Size) -> Size:
    return _collect((*terms(a), *terms(b)))


@_remembered
def _multiply(a: Size, b: Size) -> Size:
    if isinstance(a, Polynomial) and isinstance(b, Polynomial):
        lengths = [sum(len(monomial) + 1 for monomial, _ in size.terms) for size in (a, b)]
        limits.require_formula(lengths[0] * lengths[1])
    return _collect((tuple(sorted(m + n)), c * d) for m, c in terms(a) for n, d in terms(b))


def as_atom(size: Size) -> Atom | None:
    """The atom that `size` consists of, if it is nothing more than one."""
    match terms(size):
        case (((atom,), 1),):
            return atom
    return None


def atoms(size: Size) -> frozenset[Atom]:
    """Every atom in `size`, those inside other atoms too."""
    if not isinstance(size, Polynomial):
        return frozenset()
    if size.known_atoms is None:
        outer = {atom for monomial, _ in size.terms for atom in monomial}
        size.known_atoms = frozenset(outer).union(*(atoms(arg) for atom in outer for arg in atom.args))
    return size.known_atoms


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def substitute(size: Size, values: Mapping[Atom, Size]) -> Size:
    if not isinstance(size, Polynomial) or atoms(size).isdisjoint(values):
        return size

    def replace(atom: Atom) -> Size:
        if atom in values:
            return values[atom]
        args = tuple(substitute(arg, values) for arg in atom.args)
        return atom.size() if args == atom.args else atom.rebuild(args)

    return _collect(
        term for monomial, coefficient in size.terms for term in terms(product(map(replace, monomial)) * coefficient)
    )


@_remembered
def coefficient_of(size: Size, atom: Atom) -> Size | None:
    """`c` such that `size` is `c * atom + rest`, with neither depending on `atom`; None if there is no such form."""
    slope = _collect((_without(m, (atom,)), c) for m, c in terms(size) if atom in m)
    return None if atom in atoms(slope) or atom in atoms(size - slope * atom.size()) else slope


def _without(monomial: Monomial, factors: Monomial) -> Monomial:
    remaining = list(monomial)
    for factor in factors:
        remaining.remove(factor)
    return tuple(remaining)


@_remembered
def is_nonnegative(size: Size, depth: int = _PROOF_DEPTH) -> bool:
    """True only if that can be proved."""
    if not isinstance(size, Polynomial):
        return size >= 0
    if all(c > 0 and all(atom.nonnegative for atom in m) for m, c in size.terms):
        return True
    for monomial, coefficient in size.terms if depth else ():
        for atom in monomial:
            bounds = atom.upper_bounds if coefficient < 0 else atom.lower_bounds
            others = _without(monomial, (atom,))
            if bounds and all(other.nonnegative for other in others):
                scale = _collect([(others, coefficient)])
                return any(is_nonnegative(size + scale * (bound - atom.size()), depth - 1) for bound in bounds)
    return False


def is_within(index: Size, extent: Size) -> bool:
    """True only if `0 <= index < extent` can be proved."""
    return is_nonnegative(index) and is_nonnegative(extent - 1 - index)


def _long_division(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    def rank(term: tuple[Monomial, int]) -> tuple[int, Monomial]:
        return len(term[0]), term[0]

    lead, lead_coefficient = max(terms(divisor), key=rank)
    quotient: Size = 0
    for _ in range(8 * len(terms(dividend))):  # stopping early only leaves a larger remainder
        divisible = [
            (m, c)
            for m, c in terms(dividend)
            if c % lead_coefficient == 0 and all(m.count(a) >= lead.count(a) for a in lead)
        ]
        if not divisible:
            break
        monomial, coefficient = max(divisible, key=rank)
        step = _collect([(_without(monomial, lead), coefficient // lead_coefficient)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient, dividend


@_remembered
def floordiv(dividend: Size, divisor: Size) -> Size:
    """Floor division by a positive size. A divisor of 0 counts as 1: it arises only where nothing is indexed."""
    if divisor in (0, 1):
        return dividend
    if isinstance(dividend, int) and isinstance(divisor, int):
        return dividend // divisor
    quotient, rest = _long_division(dividend, divisor)
    if rest == 0 or is_within(rest, divisor):
        return quotient
    if isinstance(divisor, int):
        constant = dict(terms(rest)).get((), 0)
        quotient, rest, constant = (
            quotient + constant // divisor,
            rest - constant + constant % divisor,
            constant % divisor,
        )
        if isinstance(rest, int):
            return quotient
        common = math.gcd(divisor, *(c for m, c in rest.terms if m))
        if common > 1:
            return quotient + floordiv(_collect((m, c // common) for m, c in rest.terms), divisor // common)
        inner, offset = as_atom(rest - constant), constant
    else:
        if len(divisor.terms) > 1:  # inexact long division only makes the expression longer
            quotient, rest = 0, dividend
        inner, offset = as_atom(rest), 0
    if isinstance(inner, Call) and inner.function == "floordiv":
        numerator, first = inner.args
        if all(abs(coefficient) <= _LARGEST_MERGED for _, coefficient in terms(first * divisor)):
            return quotient + floordiv(numerator + offset * first, first * divisor)
    return quotient + Call("floordiv", rest, divisor).size()


def ceildiv(dividend: Size, divisor: Size) -> Size:
    return floordiv(dividend + divisor - 1, divisor)


def _extremum(function: str, keeps_first: Callable[[Size], bool], a: Size, b: Size) -> Size:
    if keeps_first(a - b):
        return a
    if keeps_first(b - a):
        return b
    return Call(function, *sorted((a, b), key=str)).size()


@_remembered
def minimum(a: Size, b: Size) -> Size:
    return _extremum("min", lambda difference: is_nonnegative(-difference), a, b)


@_remembered
def maximum(a: Size, b: Size) -> Size:
    return _extremum("max", is_nonnegative, a, b)


def broadcast_of(sizes: Iterable[Size]) -> Size:
    """The size that `sizes` broadcast to, given that they do."""
    members: set[Size] = set()
    for size in sizes:
        atom = as_atom(size)
        members.update(atom.args if isinstance(atom, Call) and atom.function == "broadcast" else (size,))
    members.discard(1)
    for size in members:
        if isinstance(size, int):
            return size
    for size in list(members):  # min(n, k) either equals n or is the 1 that stretches to it
        atom = as_atom(size)
        if isinstance(atom, Call) and atom.function == "min":
            limit, other = sorted(atom.args, key=lambda arg: not isinstance(arg, int))
            if isinstance(limit, int) and limit >= 1 and other in members:
                members.remove(size)
    if len(members) <= 1:
        return members.pop() if members else 1
    return Call("broadcast", *sorted(members, key=str)).size()


def public_size(size: Size) -> int | str | None:
    """A size as users see it: an int, a name or formula over names, or None."""
    if not isinstance(size, Polynomial):
        return size
    if isinstance(only := as_atom(size), Symbol):
        return only.name
    for atom in atoms(size):
        if (isinstance(atom, Symbol) and atom.name is None) or (
            isinstance(atom, Call) and atom.function == "broadcast"
        ):
            return None
    return str(size)
