"""Decides which lowered values get memory. All others are inlined into their consumers."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection

from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Buffer
from unfreeze.engine.compiler.ir.values import Cost, Value
from unfreeze.engine.compiler.passes.pipeline import Compilation

_DEEPEST_INLINING = 40
"""Bounds both the recursion that builds an expression and the time that compiling it takes."""


def separate_results(work: Compilation) -> None:
    """Copies each output or new value that could not otherwise have a buffer to itself."""
    taken: set[Value] = set()

    def own(value: Value) -> Value:
        value = values.copy(value) if value.buffer is not None or value in taken else value
        taken.add(value)
        return value

    work.outputs = list(map(own, work.outputs))
    work.updates = {target: own(new if new.element else values.copy(new)) for target, new in work.updates.items()}


def choose_storage(work: Compilation) -> None:
    ordered = work.values()
    stored = _stored(ordered, [*work.results, *work.updates.values()], work.tiling.lanes)
    work.homes = {value: value.buffer or Buffer(value.dtype, value.shape) for value in ordered if value in stored}
    work.owners = {buffer: value for value, buffer in work.homes.items()}
    for value in work.outputs:
        work.homes[value].home = "output"


def _joins_short_rows(value: Value, lanes: int) -> bool:
    """Whether it is a reshape after which a vector may hold parts of two rows."""
    if (source := value.source("reshape")) is None:
        return False
    old, new = (next((extent for extent in reversed(x.shape) if extent != 1), 1) for x in (source, value))
    return new != 0 and old % new != 0 and old % lanes != 0


def _repeats_an_operand(value: Value) -> bool:
    return value.access == "same" and any(x.source("broadcast") and values.is_varying(x) for x in value.inputs)


def _stored(ordered: list[Value], roots: Collection[Value], lanes: int) -> set[Value]:
    stored = set(roots)
    # A site is one place in one expression where a value would be computed. Two are enough to know of.
    sites: defaultdict[Value, set[int]] = defaultdict(set)
    repeated: set[Value] = set()
    straddled: set[Value] = set()  # where a bias would be gathered, with a division in each lane
    depth: defaultdict[Value, int] = defaultdict(int)
    fresh = itertools.count()
    for value in reversed(ordered):
        if (
            value.cost is Cost.STORED
            or (value.inputs and depth[value] > _DEEPEST_INLINING)
            or (value.cost is not Cost.FREE and value in repeated)
            or (value.cost is Cost.COSTLY and len(sites[value]) > 1)
            or (value in straddled and _repeats_an_operand(value))
        ):
            stored.add(value)
        if value.plan is not None and value.plan.needs_addresses:
            stored.update(value.inputs)
        inlined = value not in stored
        own = set(itertools.islice(sites[value], 2)) if inlined else {next(fresh)}
        if _joins_short_rows(value, lanes) or (inlined and value.access == "same" and value in straddled):
            straddled.update(value.inputs)
        for source in value.inputs:
            sites[source] |= own if value.access == "same" else {next(fresh) for _ in own}
            depth[source] = max(depth[source], 1 + (depth[value] if inlined else 0))
            if value.access == "repeated" or (inlined and value in repeated):
                repeated.add(source)
    return stored
