"""Finds the moving statistics of batch normalisation where it is spelled out in arithmetic, as Keras does.

They are stored like weights, but training a variance by gradient descent can make it negative.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from unfreeze import ops
from unfreeze.core.graph import GraphData
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable
from unfreeze.passes.matching import Pattern, is_a, made_by, readers_of, source_of

_PASSES_VALUES_ON = (Trait.KEEPS_VALUES | Trait.RESHAPES, ops.negative)
_CONSTANT = functools.partial(Pattern, where=lambda x: x.kind == "constant", through=_PASSES_VALUES_ON)
_SCALE = Pattern(
    ops.rsqrt, [Pattern(ops.add, [_CONSTANT(name="variance"), _CONSTANT(name="epsilon")], through=_PASSES_VALUES_ON)]
)


def _is_subtracted(product: Node, other: Variable) -> bool:
    return made_by(other, ops.negative) is not None or any(
        is_a(node, (ops.subtract, ops.negative)) and node.inputs[-1] is operand
        for node, operand in readers_of(product.outputs[0])
    )


def _means(scale: Variable, may_be_scaled: bool = True) -> Iterator[Variable]:
    """The result is `x * scale + (offset - mean * scale)`, and the scale may first be multiplied by a weight."""
    for product, factor in readers_of(scale, _PASSES_VALUES_ON):
        if product.op is not ops.multiply:
            continue
        other = product.inputs[product.inputs[0] is factor]
        if (source := source_of(other, _PASSES_VALUES_ON)).kind == "constant":
            if _is_subtracted(product, other):
                yield source
            elif may_be_scaled:
                yield from _means(product.outputs[0], may_be_scaled=False)


def mark_statistics(graph: GraphData) -> None:
    for node in graph.nodes:
        for found in _SCALE.matches(node.outputs[0]):
            if found["epsilon"].shape == ():
                graph.literals.update([found["variance"], *_means(node.outputs[0])])
