"""Lays a graph over the one that its file gives, to find the present value of each weight and what else has changed.

It goes by structure alone, so renaming, copying and a stay in a .ufz file do no harm.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.body import Body
from unfreeze.core.dtypes import Array
from unfreeze.core.program import value_of
from unfreeze.core.variable import Node, Variable, array_of, is_stored, map_operands, producer, rank
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.ops.nn.tuning import dropout_site, noise_site

_PASS_ON = (ops.identity, dropout_site, noise_site)


def behind_identities(x: Variable) -> Variable:
    while (node := producer(x)) is not None and node.op in _PASS_ON:
        x = node.inputs[0]
    return x


def is_fixed(x: Variable) -> bool:
    return all(map(is_stored, leaves(nodes_between((), [x]), [x])))


def _same_arrays(a: Any, b: Any) -> bool:
    return bool(a.dtype == b.dtype and np.array_equal(a, b, equal_nan=a.dtype.kind == "f"))


class Overlay:
    """In each pair, the first is of the file's graph, and the second is ours."""

    def __init__(self, weights: Container[Variable]) -> None:
        self._weights = weights
        self.values: dict[Variable, Array] = {}
        self.inputs: dict[Variable, Variable] = {}
        self.differences: dict[str, None] = {}

    def compare(self, pairs: Sequence[tuple[Variable, Variable]]) -> None:
        pending, seen = list(pairs), set()
        while pending:
            theirs, ours = map(behind_identities, pending.pop())
            if (theirs, ours) not in seen:
                seen.add((theirs, ours))
                pending += self._operands(theirs, ours)

    def _operands(self, theirs: Variable, ours: Variable) -> list[tuple[Variable, Variable]]:
        """The pairs to go on with."""
        old, new = producer(theirs), producer(ours)
        if old is None:
            if not self._same_source(theirs, ours):
                self._note(ours)
            return []
        if old.op is ops.transpose and old.inputs[0] in self._weights and is_stored(ours):  # a new head's kernel
            axes = np.mod(old.attributes["axes"], array_of(ours).ndim)
            if not self._take(old.inputs[0], array_of(ours).transpose(np.argsort(axes))):
                self._note(ours)
            return []
        if new is not None and old.op is new.op is ops.reshape and _has_one_meaning(theirs, ours):
            return [(old.inputs[0], new.inputs[0])]
        if new is not None and _same_call(old, new) and old.outputs.index(theirs) == new.outputs.index(ours):
            return list(zip(old.inputs, new.inputs, strict=True))
        self._note(ours)
        if new is not None and new.op is not old.op:  # look behind a node that was put in, for more of them
            return [(theirs, item) for item in new.inputs[:1] if (node := producer(item)) and node.name == old.name]
        return []

    def _same_source(self, theirs: Variable, ours: Variable) -> bool:
        if theirs.kind == "placeholder":
            is_free = ours not in self.inputs.values() and ours.kind == "placeholder" and ours.dtype == theirs.dtype
            return (self.inputs.setdefault(theirs, ours) if is_free else self.inputs.get(theirs)) is ours
        if not is_fixed(ours):
            return False
        value = array_of(ours) if is_stored(ours) else value_of(ours)
        return self._take(theirs, value) if theirs in self._weights else _same_arrays(array_of(theirs), value)

    def _take(self, weight: Variable, value: Array) -> bool:
        """A shared weight must still be one."""
        if (weight.dtype, weight.shape) != (value.dtype, value.shape):
            return False
        return (known := self.values.setdefault(weight, value)) is value or _same_arrays(known, value)

    def _note(self, ours: Variable) -> None:
        self.differences[str(node) if (node := producer(ours)) is not None else f"{ours.kind} {ours.name!r}"] = None


def _has_one_meaning(theirs: Variable, ours: Variable) -> bool:
    """Whether two reshapes agree however their sizes are spelled, as all but the first are known."""
    rest = (theirs.shape or ())[1:]
    return bool(rest) and rest == (ours.shape or ())[1:] and all(isinstance(size, int) for size in rest)


def _same_call(old: Node, new: Node) -> bool:
    layouts = [map_operands(lambda _: True, node.operands) for node in (old, new)]
    if old.op is not new.op or layouts[0] != layouts[1]:
        return False
    if old.op is ops.mean:  # its axes can be spelled in several ways
        return _reduced(old) == _reduced(new)
    return all(_same_attribute(value, new.attributes.get(key)) for key, value in old.attributes.items())


def _reduced(node: Node) -> tuple[set[int], bool]:
    count, axes = rank(node.inputs[0]), node.attributes["axis"]
    return set(range(count) if axes is None else np.mod(np.atleast_1d(axes), count)), node.attributes["keepdims"]


def _same_attribute(old: Any, new: Any) -> bool:
    if not (isinstance(old, Body) and isinstance(new, Body)):
        return bool(np.array_equal(old, new) if isinstance(old, np.ndarray) else old == new)
    theirs, ours, overlay = old.program, new.program, Overlay(())
    if (len(theirs.inputs), len(theirs.outputs)) != (len(ours.inputs), len(ours.outputs)):
        return False
    overlay.inputs = dict(zip(theirs.inputs, ours.inputs, strict=True))
    overlay.compare(list(zip(theirs.outputs, ours.outputs, strict=True)))
    return not overlay.differences
