"""LoRA: a frozen matrix learns through the product of two thin ones."""

from __future__ import annotations

import math
from numbers import Integral, Real

import numpy as np

from unfreeze import init
from unfreeze._util.errors import GraphError
from unfreeze.api.differentiation import as_list
from unfreeze.api.graph import Graph, data_of
from unfreeze.core.feeds import Key
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable, is_stored, type_of
from unfreeze.ops.nn.tuning import low_rank_update
from unfreeze.passes.factoring import uses_of
from unfreeze.passes.finishing import merge_adapters
from unfreeze.passes.surgery import substitute
from unfreeze.passes.weights import WeightFinder


def _chosen(graph: GraphData, patterns: list[Key]) -> list[Variable]:
    finder, adapters = WeightFinder(graph), [node for node in graph.nodes if node.op is low_rank_update]
    factors = {item for node in adapters for item in node.inputs[1:]}
    candidates = [
        item
        for item in graph.variables.values()
        if is_stored(item) and len(item.shape or ()) == 2 and item not in factors and finder.is_weight(item)
        if any(node.op.name in ("matmul", "linear") and role.name != "bias" for node, role in finder._uses(item))
    ]
    if not candidates:
        raise GraphError("the graph has no float matrix that a matmul reads; if it is quantised, call dequantize first")
    weights = finder.matching(patterns, candidates, "matmul weights")
    if others := [item for item in weights if item not in candidates]:
        raise GraphError(f"expected a matrix that a matmul reads, got {others[0]!r}")
    if taken := [node.inputs[0].name for node in adapters if node.inputs[0] in weights]:
        raise GraphError(f"{taken[0]!r} has an adapter already; call merge_lora before adding another")
    return weights


def _has_inputs_last(weight: Variable) -> bool:
    """Whether it is stored as (outputs, inputs)."""
    use = next((use for use in uses_of(weight) if use.is_product), None)
    return use is not None and use.is_transposed == (use.operand is use.node.inputs[1])


def add_lora(
    graph: Graph, *patterns: Key, rank: int = 8, alpha: float | None = None, seed: int | None = 0
) -> list[Variable]:
    """Freezes the matmul weights that match, gives each a trainable adapter, and returns the new parameters.

    Patterns are those of `Graph.unfreeze`. A weight `W` then acts as `W + alpha / rank * BA` wherever it is read, with
    the parameters `<W>.lora_A` and `<W>.lora_B`. `B` starts at zero, and `alpha` is by default `rank`. Saving adds the
    adapters to the weights in the file, except in a .ufz file, which keeps them apart.
    """
    inner = data_of(graph)
    if not isinstance(rank, Integral) or isinstance(rank, bool) or rank < 1:
        raise GraphError(f"expected rank to be a positive integer, got {rank!r}")
    if alpha is not None and not (isinstance(alpha, Real) and 0 < float(alpha) < math.inf):
        raise GraphError(f"expected alpha to be a positive number or None, got {alpha!r}")
    if not (seed is None or (isinstance(seed, Integral) and seed >= 0)):
        raise GraphError(f"expected seed to be an integer that is not negative, or None, got {seed!r}")
    if not (flat := [pattern for entry in patterns for pattern in as_list(entry)]):
        raise GraphError("expected at least one pattern, such as '*.attention.*', or '*' for every matmul weight")
    weights, rank, random = _chosen(inner, flat), int(rank), np.random.default_rng(seed)
    adapted, parameters = {}, []
    with inner.undoing_on_error():
        for weight in weights:
            step = -1 if _has_inputs_last(weight) else 1
            inputs, outputs = (type_of(weight).static_shape or ())[::step]
            arrays = {
                "A": init.constant((inputs, rank)[::step], 0, dtype=weight.dtype),
                "B": init.constant((rank, outputs)[::step], 0, dtype=weight.dtype),
            }
            arrays["A"][...] = random.uniform(-1, 1, arrays["A"].shape) / math.sqrt(max(inputs, 1))
            pair = [inner.add_stored(f"{weight.name}.lora_{key}", "parameter", array) for key, array in arrays.items()]
            adapted[weight] = low_rank_update(weight, *pair[::step], float(rank if alpha is None else alpha) / rank)
            inner.rename(adapted[weight], inner.fresh_name(f"{weight.name}.adapted"))
            parameters += pair
        substitute(inner, adapted)
    for weight in weights:
        inner.set_kind(weight, "constant")
    return parameters


def merge_lora(graph: Graph) -> list[Variable]:
    """Adds every adapter to its weight and removes it, which saving does by itself. Returns the weights."""
    if not (weights := merge_adapters(data_of(graph))):
        raise GraphError("the graph has no adapter to merge")
    return weights
