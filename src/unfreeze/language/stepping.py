"""Runs a decoder over a prompt and then token by token, with a cache that grows in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes, sizes
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.program import Program
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable
from unfreeze.engine.choice import Runner
from unfreeze.language.attending import new_entries
from unfreeze.language.decoder import Decoder, Slot, Specialised, any_ids
from unfreeze.passes.lora import factor_adapters

_CHUNK = 512
"""Tokens of a prompt that are read at once, as attention's memory grows with their square."""
_LEAST_ROOM = 256


class Stepper:
    """The programs for one state of the graph. Slots of one shape share an array, so that a step passes few."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.revision = decoder, decoder.graph.revision
        groups: dict[Any, list[Slot]] = {}
        for slot in decoder.slots:
            groups.setdefault((slot.shape, slot.axis, slot.past.dtype), []).append(slot)
        self.groups = list(groups.values())
        self._runners: dict[str, Runner] = {}

    def runner(self, kind: str) -> Runner:
        """For the "first" tokens, for "one" more, or for "several" more."""
        if kind not in self._runners:
            self._runners[kind] = self._first() if kind == "first" else self._later(1 if kind == "one" else None)
        return self._runners[kind]

    def _first(self) -> Runner:
        model = self.decoder.without_past(any_ids(1, None))
        return self._finished(model, [model.ids], reads_past=False)

    def _later(self, length: int | None) -> Runner:
        graph, pasts = GraphData(), dict[Slot, Variable]()
        ids = graph.add_placeholder("ids", any_ids(1, length))
        seen = graph.add_placeholder("seen", TensorType(dtypes.BOOL, (sizes.symbol(),)))  # only its length counts
        inputs, room = [ids, seen], sizes.symbol()
        for group in self.groups:
            shape = [len(group), *(room if axis == group[0].axis else n for axis, n in enumerate(group[0].shape))]
            inputs.append(graph.add_placeholder(graph.fresh_name("cache"), TensorType(group[0].past.dtype, (*shape,))))
            filled = inputs[-1][_along(group[0], slice(ops.size(seen, 0)))]
            pasts |= {slot: filled[place] for place, slot in enumerate(group)}
        first = self.decoder.slots[0]
        count = ops.size(pasts[first], first.axis)
        model = self.decoder.specialised(ids, [pasts[slot] for slot in self.decoder.slots], count)
        return self._finished(model, inputs, reads_past=True)

    def _finished(self, model: Specialised, inputs: list[Variable], reads_past: bool) -> Runner:
        entries = dict(zip(self.decoder.slots, new_entries(model, self.decoder.slots, reads_past), strict=True))
        hidden = model.hidden()
        outputs = [model.head(hidden, hidden[:, -1][:, None])]
        outputs += [ops.stack([ops.cast(entries[slot], slot.past.dtype) for slot in group]) for group in self.groups]
        factor_adapters(model.graph)
        return Runner(Program(inputs, outputs))


def _along(slot: Slot, tokens: slice) -> tuple[slice, ...]:
    """An index into the array of its group."""
    return (*[slice(None)] * (slot.axis + 1), tokens)


class Context:
    """The tokens of one text so far, and what the model remembers of them."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._ids = stepper, list[int]()
        self._slots = [group[0] for group in stepper.groups]
        self._cache = [np.empty((len(group), *group[0].shape), group[0].past.dtype) for group in stepper.groups]
        self._room = 0

    def read(self, ids: Sequence[int]) -> Array:
        """The logits of the token after these."""
        if not self._slots:
            self._ids += ids
            return self._stepper.runner("first")([np.array([self._ids])], "auto")[0].ravel()
        # The branch with a cache of a merged export may take just one token.
        size = len(ids) if "branch" in self._stepper.decoder.roles else _CHUNK
        for start in range(0, len(ids), size):
            logits = self._step(ids[start : start + size])
        return logits

    def _step(self, ids: Sequence[int]) -> Array:
        seen, inputs = len(self._ids), [np.array([ids], np.int64)]
        self._make_room(seen + len(ids))
        if seen:
            inputs += [np.empty(seen, bool), *self._cache]
        runner = self._stepper.runner("first" if not seen else "one" if len(ids) == 1 else "several")
        logits, *entries = runner(inputs, "auto")
        for slot, array, new in zip(self._slots, self._cache, entries, strict=True):
            array[_along(slot, slice(seen, seen + len(ids)))] = new
        self._ids += ids
        return logits.ravel()

    def _make_room(self, count: int) -> None:
        if count < self._room:
            return
        self._room = max(2 * count, _LEAST_ROOM)
        for place, (slot, old) in enumerate(zip(self._slots, self._cache, strict=True)):
            shape = (len(old), *(self._room if axis == slot.axis else n for axis, n in enumerate(slot.shape)))
            self._cache[place] = np.empty(shape, old.dtype)
            filled = _along(slot, slice(len(self._ids)))
            self._cache[place][filled] = old[filled]
