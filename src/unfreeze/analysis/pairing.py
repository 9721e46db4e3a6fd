"""Finds the tensors of two graphs that stand for each other: by name, and where names do not tell, by structure."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from unfreeze._util.errors import GraphError
from unfreeze.core import dtypes
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Node, Variable, array_of, is_stored, producer, type_of


def _kind(variable: Variable) -> Hashable:
    shape = variable.shape and tuple(size if isinstance(size, int) else None for size in variable.shape[1:])
    return dtypes.kind(variable.dtype), shape


def pair_up(
    what: str, ours: Sequence[Variable], theirs: Sequence[Variable], given: Mapping[Variable, Variable]
) -> dict[Variable, Variable]:
    """Inputs or outputs: as `given`, by name, by a type that only one has, and by position if as many are left."""
    pairs = {item: given[item] for item in ours if item in given}

    def left() -> tuple[list[Variable], list[Variable]]:
        return [item for item in ours if item not in pairs], [item for item in theirs if item not in pairs.values()]

    for key in (lambda item: item.name.removesuffix(":0"), _kind):
        first, second = left()
        keys, other_keys = list(map(key, first)), list(map(key, second))
        for item, own in zip(first, keys, strict=True):
            if keys.count(own) == other_keys.count(own) == 1:
                pairs[item] = second[other_keys.index(own)]
    first, second = left()
    if len(first) == len(second):
        pairs.update(zip(first, second, strict=True))
    elif first and second and (what == "inputs" or not pairs):
        names, other_names = ([item.name for item in side] for side in (first, second))
        raise GraphError(f"cannot tell which of the {what} {names} and {other_names} go together; pair them by name")
    return {item: pairs[item] for item in ours if item in pairs}


def _has_made_up_name(variable: Variable) -> bool:
    """Such a name holds a count, and so may mean something else in another graph."""
    node = producer(variable)
    if node is None or variable.name.partition(":")[0] == node.name:
        return False
    return re.fullmatch(rf"(.*/)?{node.op.name}(_\d+)?", variable.name) is not None


def steps_within_nodes(graph: GraphData) -> set[Variable]:
    """The results that an importer added inside one node of a file, and that the file has no name for."""
    if (recorded := graph.origin.inner_steps()) is not None:
        return recorded
    return {
        item
        for node in graph.nodes
        for item in filter(_has_made_up_name, node.outputs)
        if node.name and any(reader.name == node.name for reader in graph.readers(item))
    }


def _distance(ours: Node, theirs: Node, pairs: Mapping[Variable, Variable]) -> tuple[bool, float] | None:
    """None unless they apply one op to tensors that are paired, and to stored ones of one shape."""
    if ours.op is not theirs.op or (len(ours.inputs), len(ours.outputs)) != (len(theirs.inputs), len(theirs.outputs)):
        return None
    gap = 0.0
    for x, y in zip(ours.inputs, theirs.inputs, strict=True):
        if not is_stored(x) or not is_stored(y):
            if pairs.get(x) is not y:
                return None
        elif x.shape != y.shape:
            return None
        elif dtypes.kind(x.dtype) in "biuf" and type_of(x).is_plain and type_of(y).is_plain:
            with np.errstate(all="ignore"):
                a, b = (array.flat[:256].astype(float) for array in (array_of(x), array_of(y)))
                gap += float(np.nansum(np.abs(a - b)))
    return repr(ours.attributes) != repr(theirs.attributes), gap


def inner_pairs(
    ours: Sequence[Node], theirs: Sequence[Node], inputs: Mapping[Variable, Variable]
) -> dict[Variable, Variable]:
    """The results of `ours` that have a counterpart among those of `theirs`, in running order."""
    named = {
        item.name.removesuffix(":0"): item for node in theirs for item in node.outputs if not _has_made_up_name(item)
    }
    by_name = {
        item: twin
        for node in ours
        for item in node.outputs
        if not _has_made_up_name(item) and (twin := named.get(item.name.removesuffix(":0"))) is not None
    }
    pairs, taken = {**inputs, **by_name}, set(by_name.values())
    readers: dict[Variable | None, list[Node]] = {}
    for node in theirs:
        readers.setdefault(next((item for item in node.inputs if not is_stored(item)), None), []).append(node)
    for node in ours:
        computed = next((item for item in node.inputs if not is_stored(item)), None)
        if not pairs.keys().isdisjoint(node.outputs) or (computed is not None and computed not in pairs):
            continue
        free = [
            x for x in readers.get(None if computed is None else pairs[computed], ()) if taken.isdisjoint(x.outputs)
        ]
        distances = {other: found for other in free if (found := _distance(node, other, pairs)) is not None}
        if distances:
            twin_node = min(distances, key=distances.__getitem__)
            pairs.update(zip(node.outputs, twin_node.outputs, strict=True))
            taken.update(twin_node.outputs)
    return {item: pairs[item] for node in ours for item in node.outputs if item in pairs}
