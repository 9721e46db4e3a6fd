"""The attention layers and rotary embeddings of ONNX Runtime's own domain."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing.conversions import as_dtype, as_scalar, int64
from unfreeze.formats.onnx.import_rules import Source
from unfreeze.formats.onnx.rules._reading import all_as, filled, fused, one_of, plus, refuse, require_defaults
from unfreeze.formats.onnx.rules.attention import (
    after,
    all_of,
    join_heads,
    raw_scores,
    rotated,
    split_heads,
    within_reach,
)

_MOST_FREQUENCIES = 2**16


def _positions(given: Variable, x: Variable) -> Any:
    """A single number is the position of the first token."""
    return given if rank(given) == 2 else ops.expand_dims(ops.reshape(given, ()) + ops.iota(ops.size(x, 2)), 0)


def _streams(node: Source) -> Variable:
    """For each frequency, which of a token's three positions turns it: that in time, in height or in width."""
    sections = node.require("mrope_section")
    if len(sections) != 3 or min(sections) < 0 or sum(sections) > _MOST_FREQUENCIES:
        raise ValueError(f"expected mrope_section to share the frequencies among three positions, got {sections}")
    if not one_of(node, "mrope_layout", {0: False, 1: True}):
        return node.literal(np.repeat([0, 1, 2], sections), "int64")
    streams = np.zeros(sum(sections), np.int64)
    for stream in (1, 2):
        streams[stream : 3 * sections[stream] : 3] = stream
    return node.literal(streams)


@fused("RotaryEmbedding", "MRotaryEmbedding")
def _rotary(node: Source, x: Variable, positions: Variable, cos: Variable, sin: Variable) -> Any:
    require_defaults(node, is_packed_batching=0, scale=1.0)
    count, width = node.get("num_heads", 0), node.get("rotary_embedding_dim", 0)
    heads = x if rank(x) == 4 else split_heads(x, count if width else ops.size(x, 2) // (2 * ops.size(cos, 1)))
    if width:
        cos, sin = cos[:, : width // 2], sin[:, : width // 2]
    interleaved = bool(node.get("interleaved", 0))
    if node.op_type == "RotaryEmbedding":
        result = rotated(heads, cos, sin, _positions(positions, heads), interleaved)
    else:
        rows = ops.moveaxis(ops.take(positions, _streams(node)), 0, -1)
        cos, sin = (ops.take_along_axis(table[None], rows, 1) for table in (cos, sin))
        result = rotated(heads, cos, sin, None, interleaved)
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
    """The result, and the scores if the node wants them as its fourth output.

    Padding lowers a score by a finite amount, so a query that sees only padding still gets an average.
    """
    penalty = node.get("mask_filter_value", -10000.0)
    q, k, v, bias = all_as(np.promote_types(query.dtype, np.float32), query, key, value, bias)
    if mask is not None:
        bias = plus(ops.cast(~_visible(mask, q, k), q.dtype) * penalty, bias)
    causal = within_reach(
        q, k, 0 if past is None else ops.size(past, 2), -1, 0 if node.get("unidirectional", 0) else -1
    )
    if causal and past is None:  # the last query sees every key, which is how a decoder reads a cache fed whole
        causal = [causal[0] | ops.equal(ops.iota(ops.size(q, 2))[:, None], ops.size(q, 2) - 1)]
    scale, scores = node.get("scale", 0.0) or None, None
    result = ops.attention(q, k, v, all_of(causal), bias, scale=scale)
    if node.wants(3):
        scores = as_dtype(plus(raw_scores(q, k, scale), bias), query.dtype)
        scores = ops.where(all_of(causal), scores, np.finfo(query.dtype).min) if causal else scores
    return join_heads(as_dtype(result, query.dtype)), scores


def thirds(x: Variable, first: Any, second: Any) -> list[Any]:
    return [x[..., :first], x[..., first : first + second], x[..., first + second :]]


@fused("Attention")
def projected_attention(node: Source, *inputs: Variable) -> Any:
    x, weights, bias, mask, past, score_bias, past_length = filled(inputs, 2, 7)
    refuse(past_sequence_length=past_length)
    require_defaults(node, do_rotary=0, past_present_share_buffer=0)
    node.ignore("rotary_embedding_dim")
    widths = node.get("qkv_hidden_sizes") or [ops.size(weights, 1) // 3] * 2
    parts = thirds(ops.linear(x, weights, bias), *widths[:2])
    query, key, value = (split_heads(part, node.require("num_heads")) for part in parts)
    past_key, past_value = (None, None) if past is None else (past[0], past[1])
    key, value = after(past_key, key), after(past_value, value)
    result, _ = _attend(node, query, key, value, mask, score_bias, past_key)
    return result, ops.stack([key, value]) if node.wants(1) else None


@fused("MultiHeadAttention")
def _multi_head_attention(node: Source, *inputs: Variable) -> Any:
    query, key, value, bias, mask, score_bias, past_key, past_value, past_length, beams = filled(inputs, 1, 10)
    heads = node.require("num_heads")

    def unpacked(x: Variable, count: int) -> list[Any]:
        return [ops.reshape(x[:, :, :, part], (0, 0, -1), zero_copies=True) for part in range(count)]

    if key is None:
        query, key, value = unpacked(query, 3)
    elif value is None:
        key, value = unpacked(key, 2)
    biases = [None] * 3 if bias is None else thirds(bias, ops.size(query, 2), ops.size(query, 2))
    query, key, value = (
        x if rank(x) == 4 else split_heads(plus(x, shift), heads)  # keys and values from a cache have their bias
        for x, shift in zip((query, key, value), biases, strict=True)
    )
    if past_length is None or past_key is None:
        key, value = after(past_key, key), after(past_value, value)
        result, scores = _attend(node, query, key, value, mask, score_bias, past_key)
        return result, key, value, scores
    kept = int64(as_scalar(past_length))  # the caches are buffers with room to spare
    pairs = (past_key, key), (past_value, value)
    past_key, past_value = (_of_beams(past[:, :, :kept], beams) for past, _ in pairs)
    result, scores = _attend(node, query, after(past_key, key), after(past_value, value), mask, score_bias, past_key)
    places = kept + ops.iota(ops.size(key, 2))
    return result, *(ops.scatter(past, places, new, 2) for past, new in pairs), scores


def _of_beams(cache: Variable, beams: Variable | None) -> Any:
    """In a beam search, `beams` tells for each past token in which of its example's rows it was cached."""
    if beams is None:
        return cache
    rows = int64(beams[:, :, : ops.size(cache, 2)]) + ops.iota(ops.size(beams, 0))[:, None, None] * ops.size(beams, 1)
    return ops.take_along_axis(cache, ops.reshape(rows, (ops.size(cache, 0), 1, ops.size(cache, 2), 1)), 0)


@fused("DecoderMaskedMultiHeadAttention")
def _decoder_attention(node: Source, *inputs: Variable) -> Any:
    query, key, value, mask, score_bias, past_key, past_value, past_length, _, beams, bias = filled(inputs, 1, 11)
    node.ignore("past_present_share_buffer", "output_qk")  # its inputs and outputs tell
    if key is None:
        query, key, value = thirds(query, *[ops.size(query, 2) // 3] * 2)
    if mask is not None and past_key is not None and past_length is not None:
        mask = mask[:, : int64(as_scalar(past_length)) + 1]
    return _multi_head_attention(
        node, query, key, value, bias, mask, score_bias, past_key, past_value, past_length, beams
    )
