"""Keeps the temporary memory small, as a GPU has little of it and arithmetic to spare."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from unfreeze.core.dtypes import Array
from unfreeze.core.sizes import Size
from unfreeze.engine.compiler.ir.loops import Buffer
from unfreeze.engine.compiler.ir.values import Cost, Value
from unfreeze.engine.compiler.passes.pipeline import Compilation

_ALIGNMENT, _NEGLIGIBLE_BYTES, _BEYOND_ANY_GPU = 256, 2**24, 2**46
_LONGEST_REPEAT = 48
"""The most scalar operations that are done again instead of being stored."""


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def prefer_recomputing(compilation: Compilation) -> None:
    """Lets each reader compute an element-wise value again, if that reads one tensor no larger than the value.

    So an activation function keeps only its argument for the backward pass, and a layer norm only its input.
    """
    sources: dict[Value, set[Value]] = {}
    work: dict[Value, set[Value]] = {}
    for value in compilation.values():
        sources[value], work[value] = {value}, set()
        if value.cost is Cost.STORED:
            continue
        if value.source("broadcast") or value.size == 1:
            sources[value] = set()
        elif value.access == "same" or value.view:
            read = set[Value]().union(*(sources[item] for item in value.inputs))
            done = {value}.union(*(work[item] for item in value.inputs))
            light = sum(item.dtype.itemsize for item in read) <= value.dtype.itemsize and len(done) <= _LONGEST_REPEAT
            if value.cost is Cost.COSTLY and light:
                value.cost = Cost.CHEAP
            if value.cost is not Cost.COSTLY:
                sources[value], work[value] = read, done


class Packing:
    """Stacks the temporary buffers, so that those which live at the same time do not overlap.

    Which lies on which is chosen for typical sizes. Other sizes move the buffers up or down, unless that wastes much.
    """

    def __init__(self, steps: Sequence[Sequence[Buffer]], typical: Callable[[Size], int]) -> None:
        """`steps` lists the buffers that each step touches."""
        lives: dict[Buffer, list[int]] = {}
        for number, buffers in enumerate(steps):
            for buffer in buffers:
                if buffer.home == "arena":
                    lives.setdefault(buffer, [number, number])[1] = number
        self._buffers, self._steps = list(lives), len(steps)
        self._first, self._last = np.array(list(lives.values()), np.int64).reshape(-1, 2).T
        self._stack = self._stacked(self._lengths(typical))

    def _lengths(self, size: Callable[[Size], int]) -> Array:
        return np.array([min(aligned(size(buffer.nbytes)), _BEYOND_ANY_GPU) for buffer in self._buffers], np.int64)

    def _stacked(self, lengths: Array) -> list[tuple[int, Array]]:
        """From the bottom up, each buffer and those under it. The largest go first, each in the lowest gap."""
        lengths, first, last = np.maximum(lengths, 1), self._first, self._last
        starts = np.full_like(lengths, -1)
        meets = [np.flatnonzero((first <= stop) & (last >= start)) for start, stop in zip(first, last, strict=True)]
        for number in np.argsort(-lengths, kind="stable"):
            placed = meets[number][starts[meets[number]] >= 0]
            placed = placed[np.argsort(starts[placed])]
            floors = np.concatenate([[0], np.maximum.accumulate(starts[placed] + lengths[placed])])
            starts[number] = floors[np.append(starts[placed] - floors[:-1] >= lengths[number], True).argmax()]
        return [(number, meets[number][starts[meets[number]] < starts[number]]) for number in np.argsort(starts)]

    @staticmethod
    def _ends(stack: list[tuple[int, Array]], lengths: Array) -> Array:
        ends = np.zeros_like(lengths)
        for number, below in stack:
            ends[number] = ends[below].max(initial=0) + lengths[number]
        return ends

    def offsets(self, size: Callable[[Size], int]) -> tuple[dict[Buffer, int], int]:
        """Where each buffer starts, and the total."""
        lengths, changes = self._lengths(size), np.zeros(self._steps + 1, np.int64)
        np.add.at(changes, self._first, lengths)
        np.add.at(changes, self._last + 1, -lengths)
        ends, least = self._ends(self._stack, lengths), changes.cumsum().max()
        if ends.max(initial=0) > least + max(least // 8, _NEGLIGIBLE_BYTES):
            ends = self._ends(self._stacked(lengths), lengths)
        return dict(zip(self._buffers, (ends - lengths).tolist(), strict=True)), int(ends.max(initial=0))
