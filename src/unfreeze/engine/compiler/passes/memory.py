"""Plans the arena: buffers whose lives do not overlap share a slot. Slot sizes stay symbolic, to fit all shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from unfreeze.core.sizes import Size
from unfreeze.engine.compiler.ir.loops import Buffer

_WORST_FIT = 4
"""A small buffer that lives long must not tie up a slot more than this many times its size."""


@dataclass
class Arena:
    slots: list[dict[Size, None]]
    """The byte counts of each slot's tenants. The slot is as large as the largest."""
    slot_of: dict[Buffer, int]


def plan_arena(steps: Sequence[Sequence[Buffer]], example: Callable[[Size], int]) -> Arena:
    """`steps` lists the buffers that each step touches. The typical sizes from `example` only guide the choice."""
    last_use = {buffer: number for number, buffers in enumerate(steps) for buffer in buffers}
    arena = Arena([], {})
    capacity: list[int] = []
    free: list[int] = []
    for number, buffers in enumerate(steps):
        temporary = [buffer for buffer in dict.fromkeys(buffers) if buffer.home == "arena"]
        for buffer in temporary:
            if buffer in arena.slot_of:
                continue
            nbytes = buffer.nbytes
            wanted = example(nbytes)
            # The slot that was freed last comes first, as it is the likeliest to be in cache.
            fitting = [
                slot
                for slot in reversed(free)
                if capacity[slot] <= _WORST_FIT * wanted <= _WORST_FIT**2 * capacity[slot]
            ]
            slot = min(
                fitting,
                key=lambda slot: (nbytes not in arena.slots[slot], abs(capacity[slot] - wanted)),
                default=len(capacity),
            )
            if fitting:
                free.remove(slot)
            else:
                capacity.append(0)
                arena.slots.append({})
            capacity[slot] = max(capacity[slot], wanted)
            arena.slots[slot][nbytes] = None
            arena.slot_of[buffer] = slot
        free.extend(arena.slot_of[buffer] for buffer in temporary if last_use[buffer] == number)
    return arena
