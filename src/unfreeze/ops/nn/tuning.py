"""Ops that mark a place in a graph for the trainer and for saving. Each also computes what inference needs there."""

from __future__ import annotations

from collections.abc import Iterable

from unfreeze.core import assumptions
from unfreeze.core.op import composite, no_gradient
from unfreeze.core.schema import Float, Indices, Sizes, Statistic, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, rank, sizes_of
from unfreeze.ops._precision import restored, widened
from unfreeze.ops.draws.random import Setting
from unfreeze.ops.shapes.creation import identity

__all__: list[str] = []

DEFAULT_MOMENTUM = 0.9
"""The share of a running statistic that a step keeps, in ONNX and PyTorch alike."""


@composite()
def low_rank_update(weight: Float, left: Float, right: Float, scale: float = 1.0) -> Tensor:
    """`weight + scale * left @ right`: a matrix with a LoRA adapter."""
    for matrix in (weight, left, right):
        assumptions.require_equal(rank(matrix), 2, "the rank of each operand and 2")
    assumptions.require_equal(sizes_of(left)[0], sizes_of(weight)[0], "the rows of left and weight")
    assumptions.require_equal(sizes_of(right)[1], sizes_of(weight)[1], "the columns of right and weight")
    return restored(widened(weight) + (widened(left) * scale) @ widened(right), weight)


@composite()
def low_rank_branch(result: Float, x: Float, left: Float, right: Float, scale: float = 1.0) -> Tensor:
    """`result + scale * x @ left @ right`: a LoRA adapter beside the layer that made `result` of `x`."""
    return result + (x @ left * scale) @ right


@composite(no_gradient)
def running_statistic(x: Statistic, momentum: float = DEFAULT_MOMENTUM) -> Tensor:
    """`x`, the stored mean or variance of a batch norm. It follows the batches, and not a gradient."""
    return identity(x)


@composite(lambda g, *others, **attributes: g, traits=Trait.FORWARDS)
def dropout_site(
    x: Float, rate: Setting, mask_shape: Sizes | None = None, seed: Indices | None = None, *, alpha: bool = False
) -> Tensor:
    """`x`. A step in training mode puts `dropout` or `alpha_dropout` in its place."""
    return identity(x)


@composite(lambda g, *others, **attributes: g, traits=Trait.FORWARDS)
def noise_site(x: Float, *, stddev: float, multiplies: bool = False) -> Tensor:
    """`x`. A step with dropout on adds normal noise to it, or multiplies it by 1 plus that noise."""
    return identity(x)


def statistics_in(nodes: Iterable[Node]) -> list[Variable]:
    return [node.inputs[0] for node in nodes if node.op is running_statistic]
