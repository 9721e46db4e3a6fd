"""Dense and attention layers."""

from __future__ import annotations

import math

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions
from unfreeze.core.op import composite
from unfreeze.core.schema import Float, Mask, Number, Statistic, Tensor
from unfreeze.core.traits import Trait
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops._rules import require_broadcasts_to
from unfreeze.ops.elementwise.activations import softmax
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.elementwise.transcendental import rsqrt, tanh
from unfreeze.ops.indexing.indexing import concatenate, stack, take
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes.coordinates import extents
from unfreeze.ops.shapes.creation import cast, iota, shape, size
from unfreeze.ops.shapes.shapes import expand_dims, moveaxis, reshape

__all__ = ["attention", "attention_weights", "linear", "multi_head_attention", "rotary_embedding"]


@composite(traits=Trait.CONTRACTS | Trait.HOLDS_WEIGHTS)
def linear(x: Number, weights: Number, bias: Number | None = None) -> Tensor:
    """`x @ weights + bias`, with weights of shape (inputs, outputs)."""
    assumptions.require_equal(rank(weights), 2, "the rank of weights and 2")
    product = x @ weights
    if bias is None:
        return product
    require_broadcasts_to(sizes_of(bias), sizes_of(product))
    return product + bias


def _for_each_head(shared: Tensor, like: Tensor) -> Tensor:
    """Repeats each head of keys or values for the query heads that share it."""
    if min(rank(shared), rank(like)) < 4:
        return shared
    groups, heads = sizes_of(shared)[-3], sizes_of(like)[-3]
    if assumptions.are_equal(groups, heads) or assumptions.are_equal(groups, 1):
        return shared
    assumptions.require_at_least(groups, 1, "the number of key and value heads")
    assumptions.require_equal(heads % groups, 0, "the query heads left over by the key and value heads and 0")
    return take(shared, iota(size(like, -3)) // (size(like, -3) // size(shared, -3)), -3)


@composite(traits=Trait.ATTENDS)
def attention_weights(
    query: Float,
    key: Float,
    mask: Mask | None = None,
    bias: Float | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """The (..., queries, keys) probabilities with which `attention` averages the values."""
    assumptions.require_at_least(min(rank(query), rank(key)), 2, "the rank of query and key")
    factor = cast(rsqrt(cast(size(query, -1), "float64")), query.dtype) if scale is None else scale
    scores = (query * factor) @ moveaxis(_for_each_head(key, query), -1, -2)  # scaled first, lest float16 overflow
    if softcap:
        scores = tanh(scores / softcap) * softcap
    if bias is not None:
        require_broadcasts_to(sizes_of(bias), sizes_of(scores))
        scores = scores + bias
    if causal:
        scores = where(expand_dims(iota(size(query, -2)), 1) >= iota(size(key, -2)), scores, -math.inf)
    if mask is not None:
        require_broadcasts_to(sizes_of(mask), sizes_of(scores))
        scores = where(mask, scores, -math.inf)
    if mask is None and bias is None:
        return softmax(scores)
    blind = equal(reductions.max(scores, -1, keepdims=True), -math.inf)
    return where(blind, 0, softmax(where(blind, 0, scores)))


@composite(traits=Trait.ATTENDS)
def attention(
    query: Float,
    key: Float,
    value: Float,
    mask: Mask | None = None,
    bias: Float | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Scaled dot-product attention over tensors of shape (..., positions, features).

    From rank 4 on, the third axis from the end holds heads, and neighbouring query heads may share one of `key` and
    `value`. The scores are scaled (by default by `1 / sqrt(features)`), squashed by tanh to within `softcap`, and
    then `bias` is added. A query sees the keys where `mask` is true and, if `causal`, none at a later position than
    its own, both counted from the front. A query that sees no key gives zeros.
    """
    assumptions.require_at_least(rank(value), 2, "the rank of value")
    weights = attention_weights(query, key, mask, bias, causal=causal, scale=scale, softcap=softcap)
    return weights @ _for_each_head(value, weights)


@composite(traits=Trait.ATTENDS)
def multi_head_attention(
    query: Float,
    key: Float,
    value: Float,
    mask: Mask | None = None,
    bias: Float | None = None,
    *,
    heads: int,
    key_heads: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """`attention` over (batch, positions, heads * features), the layout that `linear` gives and takes.

    `key` and `value` hold `key_heads` heads, by default `heads`. `mask` and `bias` broadcast to
    (batch, heads, queries, keys).
    """

    def split(x: Tensor, count: int) -> Tensor:
        assumptions.require_equal(rank(x), 3, "the rank of query, key and value and 3")
        if count < 1:
            raise OpError(f"expected at least 1 head, got {count}")
        assumptions.require_equal(sizes_of(x)[-1] % count, 0, f"the features left over by {count} heads and 0")
        return moveaxis(reshape(x, [*extents(x)[:-1], count, size(x, -1) // count]), 2, 1)

    shared = heads if key_heads is None else key_heads
    operands = split(query, heads), split(key, shared), split(value, shared)
    result = moveaxis(attention(*operands, mask, bias, causal=causal, scale=scale, softcap=softcap), 1, 2)
    return reshape(result, [*extents(result)[:-2], size(result, (2, 3))])


@composite()
def rotary_embedding(x: Float, cos: Statistic, sin: Statistic, *, interleaved: bool = False) -> Tensor:
    """Rotates pairs of features (the last axis) by angles whose cosines and sines broadcast to (..., pairs).

    Feature `i` is paired with `i + pairs`, or if `interleaved` with its neighbour. Features past the pairs are kept.
    """
    assumptions.require_at_least(min(rank(x), rank(cos)), 1, "the rank of x and cos")
    assumptions.require_at_least(sizes_of(x)[-1], 2 * sizes_of(cos)[-1], "the number of features")
    for table in (cos, sin):
        require_broadcasts_to(sizes_of(table), (*sizes_of(x)[:-1], sizes_of(cos)[-1]))
    pairs = size(cos, -1)
    turned = x[..., : 2 * pairs]
    a, b = (turned[..., ::2], turned[..., 1::2]) if interleaved else (turned[..., :pairs], turned[..., pairs:])
    rotated = stack([a * cos - b * sin, a * sin + b * cos], -1 if interleaved else -2)
    return concatenate([reshape(rotated, shape(turned)), x[..., 2 * pairs :]], -1)
