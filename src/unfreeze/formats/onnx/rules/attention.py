"""Attention and rotary position embeddings."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import assumptions, dtypes
from unfreeze.core.variable import Variable, rank, sizes_of
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._reading import all_as, one_of
from unfreeze.formats.onnx.tensors import dtype_of


def split_heads(x: Any, heads: Any) -> Any:
    """From (batch, positions, heads * features) to (batch, heads, positions, features)."""
    if isinstance(heads, int) and heads < 1:
        raise ValueError(f"expected at least 1 head, got {heads}")
    return ops.moveaxis(ops.reshape(x, (ops.size(x, 0), ops.size(x, 1), heads, ops.size(x, 2) // heads)), 2, 1)


def join_heads(x: Any) -> Any:
    return ops.reshape(ops.moveaxis(x, 1, 2), (ops.size(x, 0), ops.size(x, 2), ops.size(x, (1, 3))))


def after(past: Variable | None, new: Any) -> Any:
    return new if past is None else ops.concatenate([past, new], 2)


def for_each_head(shared: Any, query: Any) -> Any:
    heads = ops.size(query, 1)
    return ops.take(shared, ops.iota(heads) // (heads // ops.size(shared, 1)), 1)


def raw_scores(query: Any, key: Any, scale: float | None) -> Any:
    factor = ops.cast(ops.rsqrt(ops.cast(ops.size(query, 3), "float64")), query.dtype) if scale is None else scale
    return (query * factor) @ ops.moveaxis(for_each_head(key, query), 3, 2)


def within_reach(query: Any, key: Any, offset: Any, left: int, right: int) -> list[Any]:
    """Masks of the keys at most `left` before and `right` after each query, which is at `offset`. -1 is no limit."""
    if max(left, right) < 0:
        return []
    ahead = ops.iota(ops.size(key, 2)) - (ops.iota(ops.size(query, 2))[:, None] + offset)
    return [ahead * side <= limit for side, limit in ((-1, left), (1, right)) if limit >= 0]


def all_of(masks: Sequence[Any]) -> Any:
    return functools.reduce(ops.logical_and, masks) if masks else None


@rule("Attention")
def _attention(
    node: Source,
    query: Variable,
    key: Variable,
    value: Variable,
    given_mask: Variable | None = None,
    past_key: Variable | None = None,
    past_value: Variable | None = None,
    lengths: Variable | None = None,
) -> Any:
    node.ignore("q_num_heads", "kv_num_heads")
    if packed := rank(query) == 3:
        query = split_heads(query, node.require("q_num_heads"))
        key, value = (split_heads(item, node.require("kv_num_heads")) for item in (key, value))
    if (past_key is None) != (past_value is None):
        raise ValueError("expected past_key and past_value together")
    key, value = after(past_key, key), after(past_value, value)
    precision = dtype_of(node.get("softmax_precision", 1))
    dtype = dtypes.FLOAT64 if dtypes.FLOAT64 in (precision, query.dtype, value.dtype) else dtypes.FLOAT32
    q, k, v = all_as(dtype, query, key, value)

    masks, bias, offset = [], None, 0 if past_key is None else ops.size(past_key, 2)
    if lengths is not None:
        lengths = ops.expand_dims(lengths, (1, 2, 3))
        masks.append(ops.iota(ops.size(k, 2)) < lengths)
        offset = lengths - ops.size(q, 2) if past_key is None else offset
    right = node.get("right_window_size", -1)
    masks += within_reach(q, k, offset, node.get("left_window_size", -1), 0 if node.get("is_causal", 0) else right)
    if given_mask is not None and given_mask.dtype == dtypes.BOOL:
        masks.append(_for_all_keys(node, given_mask, k, False))
    elif given_mask is not None:
        bias = _for_all_keys(node, as_dtype(given_mask, dtype), k, -np.inf)

    mask, scale, softcap = all_of(masks), node.get("scale"), node.get("softcap", 0.0) or None
    result = as_dtype(ops.attention(q, k, v, mask, bias, scale=scale, softcap=softcap), query.dtype)
    stage, scores = one_of(node, "qk_matmul_output_mode", {stage: stage for stage in range(4)}), None
    if node.wants(3) and stage == 3:
        scores = ops.attention_weights(q, k, mask, bias, scale=scale, softcap=softcap)
    elif node.wants(3):
        scores = raw_scores(q, k, scale)
        scores = ops.tanh(scores / softcap) * softcap if softcap and stage >= 1 else scores
        scores = scores + bias if bias is not None and stage == 2 else scores
        scores = ops.where(mask, scores, -np.inf) if mask is not None and stage == 2 else scores
    return join_heads(result) if packed else result, key, value, *all_as(query.dtype, scores)


def _for_all_keys(node: Source, mask: Variable, key: Variable, hidden: Any) -> Any:
    """From opset 24 on, the keys past the end of a short mask are hidden."""
    if node.opset < 24 or not rank(mask) or sizes_of(mask)[-1] == sizes_of(key)[2]:
        return mask
    return ops.pad(mask, (0, ops.size(key, 2) - ops.size(mask, -1)), value=hidden, axes=(-1,))


def rotated(x: Any, cos: Any, sin: Any, positions: Any, interleaved: bool) -> Any:
    """Rotates (batch, heads, positions, features) by the tables' rows at (batch, positions), or by whole tables."""
    tables = (table if positions is None else ops.take(table, positions) for table in (cos, sin))
    return ops.rotary_embedding(x, *(ops.expand_dims(table, -3) for table in tables), interleaved=interleaved)


@rule("RotaryEmbedding")
def _rotary(node: Source, x: Variable, cos: Variable, sin: Variable, positions: Variable | None = None) -> Any:
    node.ignore("num_heads")
    heads = x if rank(x) == 4 else split_heads(x, node.require("num_heads"))
    width = node.get("rotary_embedding_dim", 0) or sizes_of(heads)[3]
    assumptions.require_equal(sizes_of(cos)[-1], width // 2, "the last size of cos_cache and half the rotated features")
    result = rotated(heads, cos, sin, positions, bool(node.get("interleaved", 0)))
    return result if rank(x) == 4 else join_heads(result)


@rule("FlexAttention", domain="ai.onnx.preview")
def _flex_attention(node: Source, query: Variable, key: Variable, value: Variable) -> Any:
    """ONNX's own body for it loses the initializers of the two sub-graphs."""

    def modified(name: str, x: Variable) -> Any:
        graph = node.get(name)
        return x if graph is None else node.scope.run(graph, [x])[0]

    precision = dtype_of(node.get("softmax_precision", 11 if query.dtype == dtypes.FLOAT64 else 1))
    q, k, v = all_as(dtypes.FLOAT64 if dtypes.FLOAT64 in (precision, query.dtype) else "float32", query, key, value)
    scores = modified("score_mod", as_dtype(raw_scores(q, k, node.get("scale")), precision))
    weights = as_dtype(modified("prob_mod", ops.softmax(scores)), v.dtype)
    return as_dtype(weights @ for_each_head(v, q), query.dtype)
