"""Undoes what exporters do to shared weights: they merge tensors that happen to be equal, and copy tied ones."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from unfreeze import ops
from unfreeze.core.graph import GraphData
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Variable, array_of
from unfreeze.passes.matching import readers_of
from unfreeze.passes.surgery import take_over
from unfreeze.passes.weights import is_parameter_name, is_uniform

_PASSES_ON = Trait.KEEPS_VALUES | Trait.RESHAPES


def separate(graph: GraphData, weights: Sequence[Variable]) -> bool:
    """Gives each layer its own ones or zeros again, where the file still has its name. Says whether any got them."""
    twins = {}
    for weight in weights:
        if weight.kind != "constant" or not is_uniform(array_of(weight)) or len(graph.readers(weight)) < 2:
            continue
        for node in graph.readers(weight):
            if node.op is ops.identity and is_parameter_name(name := node.outputs[0].name):
                twins[node.outputs[0]] = graph.add_stored(graph.fresh_name(name), "constant", array_of(weight))
    take_over(graph, twins)
    return bool(twins)


def warn_of_merged(weights: Sequence[Variable]) -> None:
    merged = [
        weight.name
        for weight in weights
        if is_uniform(array_of(weight)) and len({node.name or node for node, _ in readers_of(weight, _PASSES_ON)}) > 1
    ]
    if merged:
        message = (
            f"several layers read {', '.join(map(repr, merged[:3]))}, whose values are all equal, "
            "and will train as one. "
            "Exporters merge equal tensors; if the layers had their own, give each one with node.set_input"
        )
        warnings.warn(message, stacklevel=4)


def tie(graph: GraphData, chosen: Sequence[Variable], weights: Sequence[Variable]) -> list[Variable]:
    """Makes an output matrix that is a copy of an embedding follow that again. Returns what is left of `chosen`."""
    twins = {}
    for table, matrix, is_transposed in _copies(weights):
        if table in chosen and matrix in chosen:
            twins[matrix] = ops.transpose(table) if is_transposed else ops.identity(table)
        elif table in chosen or matrix in chosen:
            message = (
                f"{matrix.name!r} is a copy of the embedding {table.name!r}, so the model had them tied. "
                "They will train apart; unfreeze both to keep them tied"
            )
            warnings.warn(message, stacklevel=4)
    take_over(graph, twins)
    return [weight for weight in chosen if weight not in twins]


def _copies(weights: Sequence[Variable]) -> Iterator[tuple[Variable, Variable, bool]]:
    matrices = [item for item in weights if item.kind == "constant" and array_of(item).ndim == 2]
    tables = [item for item in matrices if any(node.op.has(Trait.LOOKS_UP) for node, _ in readers_of(item, _PASSES_ON))]
    for matrix in (item for item in matrices if item not in tables and not is_uniform(array_of(item))):
        ours = array_of(matrix)
        for table, is_transposed in ((table, turned) for table in tables for turned in (True, False)):
            theirs = array_of(table).T if is_transposed else array_of(table)
            is_alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and np.array_equal(ours[0], theirs[0])
            if is_alike and np.array_equal(ours, theirs):
                yield table, matrix, is_transposed
                break
