"""LoRA: a frozen matrix learns through the product of two thin ones."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError
from unfreeze.core import editing
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.feeds import Key
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.variable import Node, Variable, array_of, graph_of, is_stored, type_of
from unfreeze.ops.nn.tuning import low_rank_branch, low_rank_update
from unfreeze.passes.dense_layers import QuantizedLayer, layer_name, quantized_layers
from unfreeze.passes.matching import is_a
from unfreeze.passes.surgery import bypass, call_of, substitute
from unfreeze.passes.weights import WeightFinder, dotted, matching

_ADAPTERS = (low_rank_update, low_rank_branch)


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


@dataclass(frozen=True)
class Site:
    """Where an adapter can go: into a float matrix, or beside a quantised layer."""

    name: str
    weight: Variable
    shape: tuple[int, ...]
    """The layer's inputs and outputs."""
    paths: frozenset[str]
    layer: QuantizedLayer | None = None


class Adapter(NamedTuple):
    """Adds `scale * x @ first @ second` to a layer's result."""

    first: Array
    second: Array
    scale: float


def sites(graph: GraphData) -> list[Site]:
    finder = WeightFinder(graph)
    factors = {item for node in graph.nodes if is_a(node, _ADAPTERS) for item in node.inputs[-2:]}
    updated = {node.inputs[0]: node.outputs[0] for node in graph.nodes if node.op is low_rank_update}
    found = []
    for item in graph.variables.values():
        if not is_stored(item) or len(item.shape or ()) != 2 or item in factors or not finder.is_weight(item):
            continue
        uses = finder.uses(updated.get(item, item))
        products = [node for node, role in uses if is_a(node, (ops.matmul, ops.linear)) and role.name != "bias"]
        if products:
            name = layer_name(products[0].name, item)
            shape = (type_of(item).static_shape or ())[:: -1 if _has_inputs_last(updated.get(item, item)) else 1]
            found.append(Site(name, item, shape, frozenset({name, *finder.paths(item)})))
    for layer in quantized_layers(graph):
        name = layer_name(layer.node.name, layer.stored)
        paths = {name, *(dotted(path) for path in (layer.node.name, layer.stored.name) if path)}
        found.append(Site(name, layer.stored, layer.shape, frozenset(paths), layer))
    return found


def chosen_sites(graph: GraphData, patterns: Sequence[Key]) -> list[Site]:
    if not (candidates := sites(graph)):
        raise GraphError(
            "the graph has no matrix that a matmul reads, or only quantised ones between integers or inside a branch; "
            "for those, call dequantize first"
        )
    weights = matching(graph, patterns, {site.weight: set(site.paths) for site in candidates}, "matmul weights")
    if others := [item for item in weights if all(site.weight is not item for site in candidates)]:
        raise GraphError(f"expected a matrix that a matmul reads, got {others[0]!r}")
    return [site for item in weights for site in candidates if site.weight is item]


def adapter_at(site: Site) -> Node | None:
    graph = graph_of(site.weight)
    anchor = site.weight if site.layer is None else site.layer.result
    return next((node for node in graph.readers(anchor) if is_a(node, _ADAPTERS) and node.inputs[0] is anchor), None)


def _is_turned(site: Site, node: Node | None = None) -> bool:
    return site.layer is None and _has_inputs_last(site.weight if node is None else node.outputs[0])


def adapters(graph: GraphData) -> dict[Site, Adapter]:
    found = {}
    for site in sites(graph):
        if (node := adapter_at(site)) is not None:
            left, right = map(array_of, node.inputs[-2:])
            first, second = (right.T, left.T) if _is_turned(site, node) else (left, right)
            found[site] = Adapter(first, second, node.attributes["scale"])
    return found


def _has_inputs_last(weight: Variable) -> bool:
    """Whether it is stored as (outputs, inputs)."""
    use = next((use for use in uses_of(weight) if use.is_product), None)
    return use is not None and use.is_transposed == (use.operand is use.node.inputs[1])


def add_adapters(graph: GraphData, chosen: Sequence[Site], rank: int, scale: float, seed: int | None) -> list[Variable]:
    random, new = np.random.default_rng(seed), {}
    for site in chosen:
        inputs, outputs = site.shape
        first = random.uniform(-1, 1, (rank, inputs)).T if _is_turned(site) else random.uniform(-1, 1, (inputs, rank))
        new[site] = Adapter(first / math.sqrt(max(inputs, 1)), np.zeros((rank, outputs)), scale)
    return attach(graph, new)


def attach(graph: GraphData, new: Mapping[Site, Adapter]) -> list[Variable]:
    """Freezes the weights, and returns the adapters' parameters."""
    if taken := [site for site in new if adapter_at(site)]:
        remedy = "call merge_lora before adding another" if taken[0].layer is None else "load the model again"
        raise GraphError(f"{taken[0].weight.name!r} has an adapter already; {remedy}")
    adapted, parameters = {}, []
    with graph.undoing_on_error():
        for site, (first, second, scale) in new.items():
            weight, layer, is_turned = site.weight, site.layer, _is_turned(site)
            dtype = (weight if layer is None else layer.result).dtype
            pair = [
                graph.add_stored(graph.fresh_name(f"{weight.name}.lora_{key}"), "parameter", _owned(array, dtype))
                for key, array in (("A", first.T if is_turned else first), ("B", second.T if is_turned else second))
            ]
            if layer is None:
                adapted[weight] = low_rank_update(weight, pair[is_turned], pair[not is_turned], scale)
                graph.rename(adapted[weight], graph.fresh_name(f"{weight.name}.adapted"))
            else:
                with graph.naming_nodes(f"{layer.node.name}/lora"):
                    x = layer.x if layer.x.dtype == dtype else ops.cast(layer.x, dtype)
                    adapted[layer.result] = low_rank_branch(layer.result, x, pair[0], pair[1], scale)
            parameters += pair
        outputs = graph.default_outputs()
        substitute(graph, adapted)
    for old in (item for item in outputs if item in adapted and not is_stored(item)):
        name = old.name
        graph.rename(old, graph.fresh_name(f"{name}_frozen"))
        graph.rename(adapted[old], name)
        graph.outputs = [adapted[old] if item is old else item for item in graph.outputs or outputs]
    for site in new:
        graph.set_kind(site.weight, "constant")
    return parameters


def _owned(array: Array, dtype: DType) -> Array:
    return np.array(array, dtype, order="C")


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
