"""Applies a weight and its low-rank adapter one after the other, so that their sum is never formed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from unfreeze import ops
from unfreeze.api import execution
from unfreeze.core import editing
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.program import Program
from unfreeze.core.variable import Node, Variable, graph_of
from unfreeze.core.walk import nodes_between
from unfreeze.engine.choice import Runner
from unfreeze.ops.nn.tuning import low_rank_update
from unfreeze.passes.surgery import call_of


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
    """Edits a private graph."""
    calls = {}
    for adapter in [node for node in graph.nodes if node.op is low_rank_update]:
        for use in list(uses_of(adapter.outputs[0])):
            if use.is_product or use.is_lookup:
                with graph.naming_nodes(use.node.name):
                    calls[use.node] = _factored(use, adapter)
    editing.rewire(graph, calls)


def prepare_values(feeds: Mapping[Variable, Array], outputs: Sequence[Variable]) -> execution.Prepared:
    if not any(node.op is low_rank_update for node in nodes_between(feeds, outputs)):
        return execution.prepare_values(feeds, outputs)
    fed, graph, twins = execution.cut_out(feeds, outputs)
    factor_adapters(graph)
    return execution.Prepared(fed, Runner(Program([twins[item] for item in fed], [twins[item] for item in outputs])))
