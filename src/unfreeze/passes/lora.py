"""LoRA: a frozen matrix learns through the product of two thin ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from unfreeze import init, ops
from unfreeze._util.errors import GraphError
from unfreeze.core import editing
from unfreeze.core.feeds import Key
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.variable import Node, Variable, array_of, graph_of, is_stored, type_of
from unfreeze.ops.nn.tuning import low_rank_update
from unfreeze.passes.surgery import bypass, call_of, substitute
from unfreeze.passes.weights import WeightFinder


class Use(NamedTuple):
    """A node that reads a matrix as `operand`, which is the matrix or its transpose, perhaps in another dtype."""

    node: Node
    operand: Variable
    is_transposed: bool

    @property
    def is_product(self) -> bool:
        return self.node.op in (ops.matmul, ops.linear) and self.operand in self.node.inputs[:2]

    @property
    def is_lookup(self) -> bool:
        if self.node.op not in (ops.take, ops.gather) or self.node.attributes.get("batch_dims"):
            return False
        return self.node.attributes["axis"] in (0, -2, None)


def _transposes(node: Node) -> bool | None:
    """Whether the node turns its matrix over, or None if it does more than pass it on."""
    if node.op is ops.transpose:
        return node.attributes["axes"] is None or bool(node.attributes["axes"][0] % 2)
    if node.op is ops.moveaxis:
        return bool((node.attributes["source"] - node.attributes["destination"]) % 2)
    before, after = node.inputs[0], node.outputs[0]
    is_same = node.op in (ops.identity, ops.reshape, ops.cast) and before.shape == after.shape
    return False if is_same and after.dtype.itemsize >= before.dtype.itemsize and after.dtype.kind in "fV" else None


def uses_of(matrix: Variable, is_transposed: bool = False) -> Iterator[Use]:
    for node in graph_of(matrix).readers(matrix):
        if (turns := _transposes(node)) is None:
            yield Use(node, matrix, is_transposed)
        else:
            yield from uses_of(node.outputs[0], is_transposed != turns)


def _chosen(graph: GraphData, patterns: Sequence[Key]) -> list[Variable]:
    finder, adapters = WeightFinder(graph), [node for node in graph.nodes if node.op is low_rank_update]
    factors = {item for node in adapters for item in node.inputs[1:]}
    candidates = [
        item
        for item in graph.variables.values()
        if is_stored(item) and len(item.shape or ()) == 2 and item not in factors and finder.is_weight(item)
        if any(node.op in (ops.matmul, ops.linear) and role.name != "bias" for node, role in finder.uses(item))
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


def add_adapters(
    graph: GraphData, patterns: Sequence[Key], rank: int, scale: float, seed: int | None
) -> list[Variable]:
    weights, random = _chosen(graph, patterns), np.random.default_rng(seed)
    adapted, parameters = {}, []
    with graph.undoing_on_error():
        for weight in weights:
            step = -1 if _has_inputs_last(weight) else 1
            inputs, outputs = (type_of(weight).static_shape or ())[::step]
            arrays = {
                "A": init.constant((inputs, rank)[::step], 0, dtype=weight.dtype),
                "B": init.constant((rank, outputs)[::step], 0, dtype=weight.dtype),
            }
            arrays["A"][...] = random.uniform(-1, 1, arrays["A"].shape) / math.sqrt(max(inputs, 1))
            pair = [graph.add_stored(f"{weight.name}.lora_{key}", "parameter", array) for key, array in arrays.items()]
            left, right = pair[::step]
            adapted[weight] = low_rank_update(weight, left, right, scale)
            graph.rename(adapted[weight], graph.fresh_name(f"{weight.name}.adapted"))
            parameters += pair
        substitute(graph, adapted)
    for weight in weights:
        graph.set_kind(weight, "constant")
    return parameters


def mergeable(graph: GraphData) -> list[Node]:
    return [node for node in graph.nodes if node.op is low_rank_update and all(map(is_stored, node.inputs))]


def merge_adapters(graph: GraphData) -> list[Variable]:
    """Adds each adapter to its weight, and returns those. No array is written to, as another graph may share it."""
    merged, successors = {}, {}
    with graph.undoing_on_error():
        for node in mergeable(graph):
            weight, (result,) = node.inputs[0], node.outputs
            array = np.ascontiguousarray(node.op.evaluate(tuple(map(array_of, node.inputs)), node.attributes)[0])
            if len(graph.readers(weight)) > 1:  # a later node reads the weight as it is
                weight = graph.add_stored(graph.fresh_name(f"{weight.name}.merged"), "constant", array)
            merged[weight], successors[result] = array, weight
        bypass(graph, successors)
    for weight, array in merged.items():
        graph.swap_array(weight, array)
    return list(merged)


def _factored(use: Use, adapter: Node) -> Call:
    node, scale = use.node, adapter.attributes["scale"]
    parts = [item if item.dtype == use.operand.dtype else ops.cast(item, use.operand.dtype) for item in adapter.inputs]
    weight, left, right = (ops.transpose(parts[place]) for place in (0, 2, 1)) if use.is_transposed else parts
    first, second = node.inputs[:2]
    if use.is_lookup:
        operands, change = (weight, second), (node.op(left, second, **node.attributes) * scale) @ right
    elif second is use.operand:
        operands, change = (first, weight), (first @ left * scale) @ right
    else:
        operands, change = (weight, second), left @ (right @ second * scale)
    return call_of(ops.add, node.op(*operands, *node.operands[2:], **node.attributes), change)


def factor_adapters(graph: GraphData) -> None:
    """Has a private graph apply each weight and its adapter in turn, so that their sum is never formed."""
    calls = {}
    for adapter in [node for node in graph.nodes if node.op is low_rank_update]:
        for use in list(uses_of(adapter.outputs[0])):
            if use.is_product or use.is_lookup:
                with graph.naming_nodes(use.node.name):
                    calls[use.node] = _factored(use, adapter)
    editing.rewire(graph, calls)
