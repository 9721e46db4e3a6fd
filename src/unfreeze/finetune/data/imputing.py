"""Missing values are fed as NaN, and filled in by the model itself, so that every runtime treats them alike."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from unfreeze import ops
from unfreeze.api.graph import Graph, data_of
from unfreeze.core.dtypes import Array
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Variable
from unfreeze.core.walk import nodes_between
from unfreeze.finetune.data.examples import Examples, fixed_batch_size

REMEDY = "fill it in, delete the row, or tune the model with --impute"


def has_imputer(graph: Graph) -> bool:
    """Whether the model looks for NaN in its features, before any layer has mixed them."""
    raw = set(graph.inputs)
    for node in nodes_between((), graph.outputs):
        if not raw.isdisjoint(node.inputs) and not node.op.has(Trait.CONTRACTS | Trait.CONVOLVES | Trait.HOLDS_WEIGHTS):
            if node.op is ops.isnan:
                return True
            raw.update(node.outputs)
    return False


def add_imputer(graph: Graph, fills: Mapping[Variable, Array]) -> None:
    """`fills` holds a typical example of each input."""
    for item, fill in fills.items():
        stand_in = data_of(graph).literal(np.asarray(fill, item.dtype))
        graph.replace(item, ops.where(ops.isnan(item), stand_in, item))


def fills_in(graph: Graph, examples: Examples, row: int) -> bool:
    """A model may have an imputer for only some of its features."""
    results = graph.run(examples.feeds([row] * (fixed_batch_size(graph) or 1))).values()
    return not any(array.dtype.kind == "f" and np.isnan(array).any() for array in results)
