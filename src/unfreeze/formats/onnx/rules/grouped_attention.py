"""The attention of decoders in ONNX Runtime's own domain, which keeps the cache itself."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import assumptions
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.conversions import as_dtype, as_scalar, int64
from unfreeze.formats.onnx.import_rules import Source
from unfreeze.formats.onnx.rules._reading import all_as, filled, fused, one_of, plus, refuse, unpacked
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
from unfreeze.formats.onnx.rules.microsoft_attention import thirds
from unfreeze.ops.quantized.quantization import dequantize, differentiable, quantize


def _heads(node: Source, query: Any, key: Any, value: Any) -> tuple[Any, Any, Any]:
    heads, shared = node.require("num_heads"), node.require("kv_num_heads")
    if key is None:
        width = ops.size(query, 2) // (heads + 2 * shared)
        query, key, value = thirds(query, heads * width, shared * width)
    return split_heads(query, heads), split_heads(key, shared), split_heads(value, shared)


def _for_each_sequence(numbers: Any, query: Variable) -> Any:
    return ops.reshape(int64(numbers), (ops.size(query, 0), 1, 1, 1))


def _turned(node: Source, query: Any, key: Any, tables: tuple[Any, Any], starts: Any, positions: Any = None) -> Any:
    interleaved = bool(node.get("rotary_interleaved", 0))
    if not node.get("do_rotary", 0):
        return query, key
    positions = starts[:, 0, 0] + ops.iota(ops.size(query, 2)) if positions is None else positions
    return tuple(rotated(x, *tables, positions, interleaved) for x in (query, key))


def _cached(past: Variable | None, new: Variable, starts: Variable, total: Variable) -> Any:
    """A cache in which each sequence's new entries follow its own past ones, and zeros follow those."""
    kept = 0 if past is None else ops.size(past, 2)
    slots, count = ops.iota(ops.maximum(total, kept))[:, None], ops.size(new, 2)
    sources = ops.where(slots < starts, slots, ops.minimum(slots - starts, count) + kept)
    return ops.gather(ops.pad(after(past, new), (0, 1), axes=(2,)), sources[:, 0, :, 0], 2, 1)


def _evicted(length: Any, capacity: Any, window: int) -> Any:
    """How many tokens of so long a sequence have left a windowed cache. A full one drops all that it can at once."""
    step = capacity - window + 1
    return (ops.maximum(length - capacity, 0) + step - 1) // step * step


class _CacheCoding:
    """How the keys or the values are stored: as they are, or as integers of 8 or 4 bits."""

    def __init__(self, node: Source, side: str, scale: Variable | None, past: Variable | None, new: Variable) -> None:
        modes = {"NONE": None, "PER_TENSOR": (), "PER_CHANNEL": (ops.size(new, 1), 1, ops.size(new, 3))}
        shape, self._bits = one_of(node, f"{side}_quant_type", modes), node.get("kv_cache_bit_width", 8)
        self._dtype, self._scale = new.dtype, None
        if shape is None:
            return
        if scale is None or self._bits not in (4, 8):
            raise ValueError(f"expected {side}_scale, and 4 or 8 bits, for a quantised cache")
        if past is not None and past.dtype.kind not in "iu":
            raise NotImplementedError(f"a cache of {past.dtype} is not supported")
        self._scale = as_dtype(ops.reshape(scale, shape), "float32")

    def _levels(self, x: Any) -> Any:
        dtype = "int8" if self._bits == 8 else "int4"
        return quantize(as_dtype(x, "float32"), self._scale, dtype=dtype, axis=None)[0]

    def rounded(self, x: Any) -> Any:
        if self._scale is None:
            return x
        return dequantize(differentiable(self._levels(x)), self._scale, dtype=self._dtype, axis=None)

    def decoded(self, stored: Any) -> Any:
        if stored is None or self._scale is None:
            return stored
        levels, zero = (stored, None) if self._bits == 8 else (unpacked(stored, 4), np.uint8(8))
        return dequantize(levels, self._scale, zero, dtype=self._dtype, axis=None)

    def encoded(self, x: Any) -> Any:
        if self._scale is None:
            return x
        if self._bits == 8:
            return self._levels(x)
        fields = ops.cast(ops.cast(self._levels(x), "int32") + 8, "uint8")
        return fields[..., ::2] + fields[..., 1::2] * 16


@fused("GroupQueryAttention")
def _group_query_attention(node: Source, *inputs: Variable) -> Any:
    query, key, value, past_key, past_value, last, total, cos, sin, positions, bias, sinks, *rest = filled(
        inputs, 7, 17
    )
    key_scale, value_scale, query_norm, key_norm, counts = rest
    query, key, value = _heads(node, query, key, value)
    query, key = _normalized(node, "q", query, query_norm), _normalized(node, "k", key, key_norm)
    lengths, total = _for_each_sequence(last, query) + 1, int64(as_scalar(total))
    new = ops.size(query, 2) if counts is None else _for_each_sequence(counts, query)
    starts = ops.maximum(lengths - new, 0)  # a prompt may be padded at its end
    query, key = _turned(node, query, key, (cos, sin), starts, positions)
    window = node.get("local_window_size", -1)
    assumptions.require_at_least(abs(window), 1, "the size of the local window")

    if is_windowed := node.get("sliding_window_cache", 0):  # places then count from the oldest token that is kept
        refuse(attention_bias=bias)
        if past_key is None or window < 0:
            raise ValueError("expected past keys and a local_window_size for a windowed cache")
        capacity = ops.size(past_key, 2)
        capacity = ops.check(capacity, capacity >= window, "expected a cache with room for the local window")
        gone, going = _evicted(starts, capacity, window), _evicted(lengths, capacity, window)
        starts, lengths, total = starts - gone, lengths - gone, capacity + ops.size(query, 2)
    caches, presents = [], []
    for side, scale, past, added in (("k", key_scale, past_key, key), ("v", value_scale, past_value, value)):
        coding = _CacheCoding(node, side, scale, past, added)
        caches.append(cache := _cached(coding.decoded(past), coding.rounded(added), starts, total))
        if is_windowed:
            rows = ops.minimum((going - gone)[:, 0, 0] + ops.iota(capacity), total - 1)
            cache = ops.gather(cache, rows, 2, 1)
        presents.append(coding.encoded(cache))

    key, value = (cache[:, :, :total] for cache in caches)
    masks = within_reach(query, key, starts, window - 1, one_of(node, "causal", {1: 0, 0: -1}))
    mask = all_of([*masks, ops.iota(ops.size(key, 2)) < lengths])
    result, scores = _attend(
        node, *all_as(np.promote_types(query.dtype, np.float32), query, key, value, bias, sinks), mask=mask
    )
    return join_heads(as_dtype(result, query.dtype)), *presents, *all_as(query.dtype, scores)


def _normalized(node: Source, side: str, x: Any, weight: Variable | None) -> Any:
    epsilon = node.get(f"{side}_norm_epsilon", node.get("qk_norm_epsilon", 1e-6))
    return x if weight is None else ops.rms_norm(x, weight, epsilon=epsilon)


def _attend(node: Source, *operands: Any, mask: Any) -> tuple[Any, Any]:
    """The result, and the scores before or after the softmax if the node wants them."""
    q, k, v, bias, sinks = operands
    scale, softcap = node.get("scale", 0.0) or None, node.get("softcap", 0.0) or None
    shown = one_of(node, "qk_output", {0: None, 1: "scores", 2: "weights"})
    has_sink = node.get("smooth_softmax", 0) == 1 or sinks is not None
    if not has_sink and shown is None:
        return ops.attention(q, k, v, mask, bias, scale=scale, softcap=softcap), None
    scores = raw_scores(q, k, scale)
    scores = plus(ops.tanh(scores / softcap) * softcap if softcap else scores, bias)
    visible = ops.where(mask, scores, -np.inf)
    if has_sink:  # one more score takes its share of the softmax, and has no value
        extra = plus(ops.zeros_like(visible[..., :1]), None if sinks is None else sinks[:, None, None])
        weights = ops.softmax(ops.concatenate([visible, extra], -1))[..., :-1]
    else:
        weights = ops.softmax(visible)
    return weights @ for_each_head(v, q), ops.where(mask, scores, 0) if shown == "scores" else weights


@fused("SparseAttention")
def _sparse_attention(node: Source, *inputs: Variable) -> Any:
    query, key, value, past_key, past_value, row_starts, columns, total, lengths, cos, sin = filled(inputs, 9, 11)
    query, key, value = _heads(node, query, key, value)
    lengths, total = _for_each_sequence(lengths, query), int64(as_scalar(total))
    starts = ops.maximum(lengths - ops.size(query, 2), 0)
    query, key = _turned(node, query, key, (cos, sin), starts)
    key, value = _cached(past_key, key, starts, total), _cached(past_value, value, starts, total)
    k, v, block = key[:, :, :total], value[:, :, :total], node.require("sparse_block_size")
    layouts = _dense_layouts(int64(row_starts), int64(columns))
    layouts = ops.take(layouts, ops.iota(ops.size(query, 1)) % ops.size(layouts, 0))
    rows = ops.take(layouts, (starts[:, 0, 0] + ops.iota(ops.size(query, 2))) // block, 1)
    allowed = ops.moveaxis(ops.take(rows, ops.iota(total) // block, 3), 0, 1)
    mask = all_of([allowed, *within_reach(query, k, starts, -1, 0), ops.iota(total) < lengths])
    return join_heads(ops.attention(query, k, v, mask, scale=node.get("scale", 0.0) or None)), key, value


def _dense_layouts(row_starts: Any, columns: Any) -> Any:
    """Compressed sparse rows, as masks of shape (layouts, blocks, blocks)."""
    entries = ops.iota(ops.size(columns, 1))
    is_in_row = (entries >= row_starts[:, :-1, None]) & (entries < row_starts[:, 1:, None])
    is_in_column = ops.equal(columns[:, :, None], ops.iota(ops.size(row_starts, 1) - 1))
    return ops.cast(is_in_row, "float32") @ ops.cast(is_in_column, "float32") > 0
