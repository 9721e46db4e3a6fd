"""Short reductions over a sliding window, as pools and depthwise convolutions are.

A task takes a run of pixels. It goes along them once for each vector of channels, whose weights so stay in registers.
Only the pixels at the ends of a row test whether their window hangs over it.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from unfreeze.core import sizes
from unfreeze.core.sizes import Atom, Size
from unfreeze.engine.compiler.ir import loops
from unfreeze.engine.compiler.ir.groups import Group, Placement, Stage
from unfreeze.engine.compiler.ir.loops import Counter, Guard, Kernel, Load, Loop, Reduce, Statement
from unfreeze.engine.compiler.passes import nests

_LARGEST_WINDOW = 64
_LONGEST_RUN = 16
"""Pixels. What their windows cover should stay in the first-level cache until the last channels are done."""


def sliding_kernel(group: Group, placement: Placement, lanes: int) -> Kernel | None:
    """None for any other group."""
    first = group.stages[0]
    if not (isinstance(window := first.expr, Reduce) and window.terms in range(1, _LARGEST_WINDOW + 1)):
        return None
    if len(first.counters) < 2 or not group.is_one_loop() or nests.is_flat(group.stages):
        return None
    *outer, pixel, channel = first.counters
    runs = sizes.ceildiv(pixel.extent, _LONGEST_RUN)
    length = sizes.ceildiv(pixel.extent, sizes.maximum(runs, 1))
    task, (*at, run) = nests.grid(*first.shape[:-2], runs)
    binding: dict[Atom, Size] = dict(zip(outer, at, strict=True))
    start, stop = run * length, sizes.minimum((run + 1) * length, pixel.extent)
    lanes, has_weights = nests.lanes_for(group, lanes), _has_weights(window, pixel)

    def along(stage: Stage, begin: Size, end: Size) -> Loop:
        body = nests.pointwise_body([stage, *group.stages[1:]], lambda stage: binding, placement)
        return Loop(pixel, body if has_weights else [Loop(channel, body, lanes=lanes)], begin, end)

    nest: list[Statement] = [along(first, start, stop)]
    if inside := _inside(window, pixel):
        low = sizes.minimum(functools.reduce(sizes.maximum, [low for low, _ in inside.values()], start), stop)
        high = sizes.maximum(functools.reduce(sizes.minimum, [high for _, high in inside.values()], stop), low)
        unguarded, side = replace(first, expr=loops.rewrite(window, {}, holding=tuple(inside))), Counter("side", 2)
        edge = along(first, start + side.size() * (high - start), low + side.size() * (stop - low))
        nest = [along(unguarded, low, high), Loop(side, [edge])]
    work = length * channel.extent * sum(nests.cost(stage.expr) for stage in group.stages)
    return Kernel(task, [Loop(channel, nest, lanes=lanes)] if has_weights else nest, work, first.shape[:-2])


def _has_weights(window: Reduce, pixel: Counter) -> bool:
    return any(isinstance(part, Load) and pixel not in sizes.atoms(part.offset) for part in loops.walk(window))


def _inside(window: Reduce, pixel: Counter) -> dict[tuple[Size, Size], tuple[Size, Size]]:
    """The bounds along the row, each with the start and stop of the pixels whose whole window passes it."""
    spans = {}
    for position, extent in (bound for part in loops.walk(window) if isinstance(part, Guard) for bound in part.bounds):
        stride, *steps = (sizes.coefficient_of(position, counter) for counter in (pixel, *window.counters))
        reaches = [
            step * (tap.extent - 1) for step, tap in zip(steps, window.counters, strict=True) if isinstance(step, int)
        ]
        origin = sizes.substitute(position, dict.fromkeys((pixel, *window.counters), 0))
        if isinstance(stride, int) and stride > 0 and len(reaches) == len(steps) and loops.is_steady(origin):
            least, most = (origin + sum(pick(reach, 0) for reach in reaches) for pick in (sizes.minimum, sizes.maximum))
            spans[position, extent] = sizes.ceildiv(-least, stride), sizes.ceildiv(extent - most, stride)
    return spans
