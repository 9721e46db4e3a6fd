"""The fused ops that ONNX Runtime's optimiser writes into transformer models."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import assumptions
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._reading import MICROSOFT, all_as, filled, one_of
from unfreeze.formats.onnx.rules.activations import scaled
from unfreeze.formats.onnx.rules.attention import (
    after,
    all_of,
    for_each_head,
    join_heads,
    raw_scores,
    rotated,
    split_heads,
    within_reach,
)
from unfreeze.formats.onnx.rules.normalization import saved_statistics

fused = functools.partial(rule, domain=MICROSOFT)


def _plus(x: Any, bias: Variable | None) -> Any:
    return x if bias is None else x + bias


def _refuse(**inputs: Any) -> None:
    if given := [name for name, item in inputs.items() if item is not None]:
        raise NotImplementedError(f"the inputs {given} are not supported")


def _require_defaults(node: Source, **defaults: Any) -> None:
    for name, default in defaults.items():
        if node.get(name, default) != default:
            raise NotImplementedError(f"only {name} = {default!r} is supported")


@fused("Gelu", "BiasGelu", "FastGelu")
def _gelu(node: Source, x: Variable, bias: Variable | None = None) -> Any:
    return ops.gelu(_plus(x, bias), node.op_type == "FastGelu")


@fused("QuickGelu")
def _quick_gelu(node: Source, x: Variable) -> Any:
    return x * ops.sigmoid(x * node.get("alpha", 1.702))


@fused("FusedMatMul")
def _fused_matmul(node: Source, a: Variable, b: Variable) -> Any:
    def arranged(x: Any, side: str) -> Any:
        x = ops.moveaxis(x, 0, -2) if node.get(f"transBatch{side}", 0) else x
        return ops.moveaxis(x, -1, -2) if node.get(f"trans{side}", 0) and rank(x) > 1 else x

    return scaled(arranged(a, "A") @ arranged(b, "B"), node.get("alpha", 1.0))


@fused("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_norm(node: Source, x: Variable, skip: Variable, scale: Variable, *biases: Variable) -> Any:
    centred, epsilon = node.op_type == "SkipLayerNormalization", node.get("epsilon", 1e-12)
    *shift, bias = filled(biases, 0, 1 + centred)
    total = _plus(x + skip, bias)
    result = (ops.layer_norm if centred else ops.rms_norm)(total, scale, *shift, epsilon=epsilon)
    saved = saved_statistics(total, -1, epsilon, centred=centred) if node.wants(1) or node.wants(2) else (None, None)
    return result, *saved, total


@fused("EmbedLayerNormalization")
def _embed_and_norm(node: Source, *inputs: Variable) -> Any:
    ids, segment_ids, words, places, segments, scale, bias, mask, positions = filled(inputs, 7, 9)
    node.ignore("mask_index_type")
    total = ops.take(words, ids) + ops.take(places, ops.iota(ops.size(ids, 1)) if positions is None else positions)
    if segment_ids is not None:
        total = total + ops.take(segments, segment_ids)
    lengths = ops.sum(ops.zeros_like(ids) if mask is None else ops.cast(ops.equal(mask, 1), ids.dtype), 1)
    return ops.layer_norm(total, scale, bias, epsilon=node.get("epsilon", 1e-12)), lengths, total


def _positions(given: Variable, x: Variable) -> Any:
    """A single number is the position of the first token."""
    return given if rank(given) == 2 else ops.expand_dims(ops.reshape(given, ()) + ops.iota(ops.size(x, 2)), 0)


@fused("RotaryEmbedding")
def _rotary(node: Source, x: Variable, positions: Variable, cos: Variable, sin: Variable) -> Any:
    _require_defaults(node, is_packed_batching=0, scale=1.0)
    count, width = node.get("num_heads", 0), node.get("rotary_embedding_dim", 0)
    heads = x if rank(x) == 4 else split_heads(x, count if width else ops.size(x, 2) // (2 * ops.size(cos, 1)))
    if width:
        cos, sin = cos[:, : width // 2], sin[:, : width // 2]
    result = rotated(heads, cos, sin, _positions(positions, heads), bool(node.get("interleaved", 0)))
    return result if rank(x) == 4 else join_heads(result)


def _visible(mask: Variable, query: Variable, key: Variable) -> Any:
    """Which keys count, from a mask of ones and zeros, or from each sequence's end and perhaps its start."""
    if rank(mask) == 4:
        raise NotImplementedError("a mask of rank 4 is not supported")
    if rank(mask) > 1:
        return ops.expand_dims(mask > 0, (1, 2) if rank(mask) == 2 else 1)
    bounds = ops.cast(ops.reshape(mask, (-1, ops.size(query, 0), 1, 1, 1)), "int64")
    bounds = ops.check(bounds, ops.size(bounds, 0) <= 2, "expected a mask of ends, or of ends and starts")
    keys = ops.iota(ops.size(key, 2))
    return (keys < bounds[0]) & (keys >= ops.sum(bounds[1:], 0))


def _attend(node: Source, query: Any, key: Any, value: Any, mask: Any, bias: Any, past: Any) -> Any:
    """Padding lowers a score by a finite amount, so a query that sees only padding still gets an average."""
    penalty = node.get("mask_filter_value", -10000.0)
    q, k, v, bias = all_as(np.promote_types(query.dtype, np.float32), query, key, value, bias)
    if mask is not None:
        bias = _plus(ops.cast(~_visible(mask, q, k), q.dtype) * penalty, bias)
    causal = within_reach(
        q, k, 0 if past is None else ops.size(past, 2), -1, 0 if node.get("unidirectional", 0) else -1
    )
    if causal and past is None:  # the last query sees every key, which is how a decoder reads a cache fed whole
        causal = [causal[0] | ops.equal(ops.iota(ops.size(q, 2))[:, None], ops.size(q, 2) - 1)]
    result = ops.attention(q, k, v, all_of(causal), bias, scale=node.get("scale", 0.0) or None)
    return join_heads(as_dtype(result, query.dtype))


def _thirds(x: Variable, first: Any, second: Any) -> list[Any]:
    return [x[..., :first], x[..., first : first + second], x[..., first + second :]]


@fused("Attention")
def _attention(node: Source, *inputs: Variable) -> Any:
    x, weights, bias, mask, past, score_bias, past_length = filled(inputs, 2, 7)
    _refuse(past_sequence_length=past_length)
    _require_defaults(node, do_rotary=0, past_present_share_buffer=0)
    node.ignore("rotary_embedding_dim")
    widths = node.get("qkv_hidden_sizes") or [ops.size(weights, 1) // 3] * 2
    parts = _thirds(ops.linear(x, weights, bias), *widths[:2])
    query, key, value = (split_heads(part, node.require("num_heads")) for part in parts)
    past_key, past_value = (None, None) if past is None else (past[0], past[1])
    key, value = after(past_key, key), after(past_value, value)
    result = _attend(node, query, key, value, mask, score_bias, past_key)
    return result, ops.stack([key, value]) if node.wants(1) else None


@fused("MultiHeadAttention")
def _multi_head_attention(node: Source, *inputs: Variable) -> Any:
    query, key, value, bias, mask, score_bias, past_key, past_value, past_length, beams = filled(inputs, 1, 10)
    _refuse(past_sequence_length=past_length, cache_indirection=beams)
    heads = node.require("num_heads")

    def unpacked(x: Variable, count: int) -> list[Any]:
        return [ops.reshape(x[:, :, :, part], (0, 0, -1), zero_copies=True) for part in range(count)]

    if key is None:
        query, key, value = unpacked(query, 3)
    elif value is None:
        key, value = unpacked(key, 2)
    biases = [None] * 3 if bias is None else _thirds(bias, ops.size(query, 2), ops.size(query, 2))
    query, key, value = (
        x if rank(x) == 4 else split_heads(_plus(x, shift), heads)  # keys and values from a cache have their bias
        for x, shift in zip((query, key, value), biases, strict=True)
    )
    key, value = after(past_key, key), after(past_value, value)
    return _attend(node, query, key, value, mask, score_bias, past_key), key, value


def _cached(past: Variable | None, new: Variable, starts: Variable, total: Variable) -> Any:
    """A cache in which each sequence's new entries follow its own past ones, and zeros follow those."""
    kept = 0 if past is None else ops.size(past, 2)
    slots, count = ops.iota(ops.maximum(total, kept))[:, None], ops.size(new, 2)
    sources = ops.where(slots < starts, slots, ops.minimum(slots - starts, count) + kept)
    return ops.gather(ops.pad(after(past, new), (0, 1), axes=(2,)), sources[:, 0, :, 0], 2, 1)


@fused("GroupQueryAttention")
def _group_query_attention(node: Source, *inputs: Variable) -> Any:
    query, key, value, past_key, past_value, last, total, cos, sin, positions, bias, sinks, *rest = filled(
        inputs, 7, 17
    )
    _refuse(**dict(zip(("k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"), rest, strict=True)))
    _require_defaults(node, sliding_window_cache=0, qk_output=0, k_quant_type="NONE", v_quant_type="NONE")
    node.ignore("kv_cache_bit_width", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
    heads, shared = node.require("num_heads"), node.require("kv_num_heads")
    if key is None:
        width = ops.size(query, 2) // (heads + 2 * shared)
        query, key, value = _thirds(query, heads * width, shared * width)
    query, key, value = split_heads(query, heads), split_heads(key, shared), split_heads(value, shared)
    lengths = ops.reshape(ops.cast(last, "int64") + 1, (ops.size(query, 0), 1, 1, 1))
    starts = ops.maximum(lengths - ops.size(query, 2), 0)  # a prompt may be padded at its end
    interleaved = bool(node.get("rotary_interleaved", 0))
    if node.get("do_rotary", 0):
        positions = starts[:, 0, 0] + ops.iota(ops.size(query, 2)) if positions is None else positions
        query, key = (rotated(x, cos, sin, positions, interleaved) for x in (query, key))
    total = ops.reshape(ops.cast(total, "int64"), ())
    key, value = _cached(past_key, key, starts, total), _cached(past_value, value, starts, total)

    q, k, v, bias, sinks = all_as(np.promote_types(query.dtype, np.float32), query, key, value, bias, sinks)
    k, v, window = k[:, :, :total], v[:, :, :total], node.get("local_window_size", -1)
    assumptions.require_at_least(abs(window), 1, "the size of the local window")
    masks = within_reach(q, k, starts, window - 1, one_of(node, "causal", {1: 0, 0: -1}))
    mask = all_of([*masks, ops.iota(ops.size(k, 2)) < lengths])
    scale, softcap = node.get("scale", 0.0) or None, node.get("softcap", 0.0) or None
    if node.get("smooth_softmax", 0) != 1 and sinks is None:
        result = ops.attention(q, k, v, mask, bias, scale=scale, softcap=softcap)
    else:  # one more score takes its share of the softmax, and has no value
        scores = raw_scores(q, k, scale)
        scores = ops.where(mask, _plus(ops.tanh(scores / softcap) * softcap if softcap else scores, bias), -np.inf)
        extra = _plus(ops.zeros_like(scores[..., :1]), None if sinks is None else sinks[:, None, None])
        result = ops.softmax(ops.concatenate([scores, extra], -1))[..., :-1] @ for_each_head(v, q)
    return join_heads(as_dtype(result, query.dtype)), key, value
