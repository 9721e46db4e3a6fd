"""Finds the moving statistics of batch normalisation where it is spelled out in arithmetic, as Keras does.

They are stored like weights, but training a variance by gradient descent can make it negative.
"""

from __future__ import annotations

from collections.abc import Iterator

from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Node, Variable, producer

_PASSES_VALUES_ON = {"identity", "cast", "reshape", "expand_dims", "squeeze", "negative"}


def _origin(variable: Variable) -> Variable:
    while producer(variable) is not None and producer(variable).op.name in _PASSES_VALUES_ON:
        variable = producer(variable).inputs[0]
    return variable


def _products(graph: GraphData, factor: Variable) -> Iterator[tuple[Node, Variable]]:
    """The multiplications by `factor`, each with its other operand."""
    for node in graph.readers(factor):
        if node.op.name == "multiply":
            yield node, node.inputs[node.inputs[0] is factor]
        elif node.op.name in _PASSES_VALUES_ON:
            yield from _products(graph, node.outputs[0])


def _is_subtracted(graph: GraphData, product: Node, other: Variable) -> bool:
    if producer(other) is not None and producer(other).op.name == "negative":
        return True
    readers = graph.readers(product.outputs[0])
    return any(node.op.name in ("subtract", "negative") and node.inputs[-1] is product.outputs[0] for node in readers)


def _means(graph: GraphData, scale: Variable, may_be_scaled: bool = True) -> Iterator[Variable]:
    """The result is `x * scale + (offset - mean * scale)`, and the scale may first be multiplied by a weight."""
    for product, other in _products(graph, scale):
        if _origin(other).kind == "constant":
            if _is_subtracted(graph, product, other):
                yield _origin(other)
            elif may_be_scaled:
                yield from _means(graph, product.outputs[0], may_be_scaled=False)


def mark_statistics(graph: GraphData) -> None:
    for node in graph.nodes:
        total = producer(_origin(node.inputs[0])) if node.op.name == "rsqrt" else None
        if total is not None and total.op.name == "add":
            variance, epsilon = map(_origin, total.inputs)
            if variance.kind == epsilon.kind == "constant" and epsilon.shape == ():
                graph.literals.update([variance, *_means(graph, node.outputs[0])])
