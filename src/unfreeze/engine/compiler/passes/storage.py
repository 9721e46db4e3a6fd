"""Decides which lowered values get memory. All others are inlined into their consumers."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable

from unfreeze.engine.compiler.lowering import KernelCall
from unfreeze.engine.compiler.products import Product
from unfreeze.engine.compiler.values import Cost, Value

_DEEPEST_INLINING = 40
"""Bounds both the recursion that builds an expression and the time that compiling it takes."""


def reachable(roots: Iterable[Value]) -> list[Value]:
    """`roots` and all that they depend on, producers first."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        fresh = [value for value in pending.pop().inputs if value not in seen]
        seen.update(fresh)
        pending.extend(fresh)
    return sorted(seen, key=lambda value: value.serial)


def choose_stored(ordered: list[Value], roots: Collection[Value]) -> set[Value]:
    stored = set(roots)
    # A site is one place in one expression where a value would be computed. Two are enough to know of.
    sites: defaultdict[Value, set[int]] = defaultdict(set)
    repeated: set[Value] = set()
    depth: defaultdict[Value, int] = defaultdict(int)
    fresh = itertools.count()
    for value in reversed(ordered):
        if (
            value.cost is Cost.STORED
            or (value.inputs and depth[value] > _DEEPEST_INLINING)
            or (value.cost is not Cost.FREE and value in repeated)
            or (value.cost is Cost.COSTLY and len(sites[value]) > 1)
        ):
            stored.add(value)
        if isinstance(value.plan, Product | KernelCall):
            stored.update(value.inputs)
        inlined = value not in stored
        own = set(itertools.islice(sites[value], 2)) if inlined else {next(fresh)}
        for source in value.inputs:
            sites[source] |= own if value.access == "same" else {next(fresh) for _ in own}
            depth[source] = max(depth[source], 1 + (depth[value] if inlined else 0))
            if value.access == "repeated" or (inlined and value in repeated):
                repeated.add(source)
    return stored
