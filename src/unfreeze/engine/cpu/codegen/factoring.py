"""Parts an index into what loops change and what only the sizes of the inputs do."""

from __future__ import annotations

import functools
from collections import defaultdict

from unfreeze.core import sizes
from unfreeze.core.sizes import Atom, Monomial, Polynomial, Size
from unfreeze.engine.compiler.ir.loops import Counter, LoadedIndex


def is_steady(size: Size) -> bool:
    return not any(isinstance(atom, Counter | LoadedIndex) for atom in sizes.atoms(size))


@functools.lru_cache(maxsize=2**10)
def factor_out_sizes(size: Size) -> tuple[Size, dict[Atom, Size]]:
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
