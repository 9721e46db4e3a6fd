"""How the parts of a graph that belong to one process travel to another, or into a deep copy."""

from __future__ import annotations

import copyreg
import itertools
from collections.abc import Mapping
from typing import Any

from unfreeze.core import sizes


def _polynomial(terms: tuple[tuple[sizes.Monomial, int], ...]) -> sizes.Polynomial:
    return sizes.Polynomial({tuple(sorted(monomial)): coefficient for monomial, coefficient in terms})


# Hashes of strings differ between processes, and a nameless symbol must not meet a stranger with its number.
copyreg.pickle(sizes.Polynomial, lambda size: (_polynomial, (size.terms,)))
copyreg.pickle(sizes.Symbol, lambda atom: (sizes.Symbol, (atom.name,)))
copyreg.pickle(sizes.Call, lambda atom: (sizes.Call, (atom.function, *atom.args)))


def position(counter: itertools.count[int]) -> int:
    """What `counter` gives next, without moving it on."""
    return int(repr(counter).removeprefix("count(").removesuffix(")"))


class _SavedCounter:
    """Comes back as a counter, which Python 3.14 cannot pickle."""

    def __init__(self, counter: itertools.count[int]) -> None:
        self._start = position(counter)

    def __reduce__(self) -> tuple[Any, ...]:
        return itertools.count, (self._start,)


def with_plain_counters(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _SavedCounter(item) if isinstance(item, itertools.count) else item for key, item in state.items()}
