"""Attention, with and without heads."""

from __future__ import annotations

import functools
import operator
from typing import Any

from unfreeze import ops
from unfreeze.core.types import normalize_axis
from unfreeze.core.variable import rank
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.layers.core import masked_softmax
from unfreeze.formats.keras.model import Layer
from unfreeze.formats.keras.rules import Slot, rule


def _distances(query: Any, key: Any, axis: int) -> Any:
    """How far each key lies before each query."""
    return ops.expand_dims(ops.iota(ops.size(query, axis)), 1) - ops.iota(ops.size(key, axis))


def _all_of(masks: list[Any]) -> Any:
    present = [ops.cast(mask, "bool") for mask in masks if mask is not None]
    return functools.reduce(operator.and_, present) if present else None


def _expanded(mask: Any, axis: int) -> Any:
    return None if mask is None else ops.expand_dims(mask, axis)


def _plain_slots(layer: Layer, major: int) -> list[Slot]:
    scales = layer.config.get("use_scale", layer.kind == "AdditiveAttention")
    return [Slot("scale")] * bool(scales) + [Slot("concat_score_weight")] * (layer.config.get("score_mode") == "concat")


@rule("Attention", "AdditiveAttention", slots=_plain_slots, passes_mask=True)
def attention(
    call: Call, tensors: list[Any], return_attention_scores: bool = False, use_causal_mask: bool = False
) -> Any:
    call.ignore("use_scale")
    query, value, key = tensors[0], tensors[1], tensors[-1]
    scale, is_concat = call.weight("scale"), call.get("score_mode") == "concat"

    def scaled(x: Any) -> Any:
        return x if scale is None else x * scale

    if call.layer.kind == "Attention" and not is_concat:
        scores = scaled(query @ ops.swapaxes(key, -1, -2))
    else:
        pairs = ops.expand_dims(query, -2) + ops.expand_dims(key, -3)
        scores = ops.sum(ops.tanh(scaled(pairs)) if is_concat else scaled(ops.tanh(pairs)), -1)
        scores = scores * call.weight("concat_score_weight") if is_concat else scores
    causal = _distances(query, key, -2) >= 0 if call.get("causal") or use_causal_mask else None
    shares = masked_softmax(call, scores, _all_of([_expanded(call.masks[1], -2), causal]))
    shares = call.dropout(shares, call.get("dropout", 0))
    y = shares @ value
    y = y if call.mask is None else ops.where(ops.expand_dims(call.mask, -1), y, 0)
    return [y, shares] if return_attention_scores else y


def _head_slots(layer: Layer, major: int) -> list[Slot]:
    parts = ["query", "key", *["gate"] * bool(layer.config.get("use_gate")), "value", "attention_output"]
    names = ("kernel", "bias") if layer.config.get("use_bias", True) else ("kernel",)
    return [Slot(f"{part}/{name}", folder=f"{part.rpartition('_')[2]}_dense") for part in parts for name in names]


def _projected(call: Call, x: Any, part: str, axes: int = 1) -> Any:
    y, bias = ops.tensordot(x, call.weight(f"{part}/kernel"), axes), call.weight(f"{part}/bias")
    return y if bias is None else y + bias


class _Heads:
    """Between `(batch, ..., heads, features)` and `(batch, ..., heads, positions, features)`.

    The axes that attention runs over become that one axis of positions.
    """

    def __init__(self, call: Call, count: int) -> None:
        axes = call.get("attention_axes") or list(range(1, count - 1))
        self.axes = [normalize_axis(axis, count) for axis in (axes if isinstance(axes, list) else [axes])]
        self._others = [axis for axis in range(count) if axis not in self.axes][:-1]
        self._order = [*self._others, count - 1, *self.axes, count]

    def split(self, x: Any) -> Any:
        moved = ops.transpose(x, self._order)
        if len(self.axes) == 1:
            return moved
        return ops.reshape(moved, [*self.front(x), ops.size(x, self.axes), ops.size(x, -1)])

    def front(self, x: Any) -> list[Any]:
        return [ops.size(x, axis) for axis in (*self._others, -2)]

    def places(self, x: Any) -> list[Any]:
        return [ops.size(x, axis) for axis in self.axes]

    def joined(self, y: Any, query: Any) -> Any:
        if len(self.axes) > 1:
            y = ops.reshape(y, [*self.front(query), *self.places(query), ops.size(y, -1)])
        return ops.transpose(y, [self._order.index(axis) for axis in range(len(self._order))])


@rule("MultiHeadAttention", "GroupedQueryAttention", "GroupQueryAttention", slots=_head_slots, passes_mask=True)
def multi_head_attention(
    call: Call,
    query: Any,
    value: Any,
    key: Any = None,
    *,
    attention_mask: Any = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
    query_mask: Any = None,
    value_mask: Any = None,
    key_mask: Any = None,
) -> Any:
    call.ignore("num_heads", "key_dim", "value_dim", "head_dim", "num_query_heads", "num_key_value_heads", "use_bias")
    call.ignore("output_shape", "query_shape", "key_shape", "value_shape", "softmax_robust_masking", "flash_attention")
    key = value if key is None else key
    masks = [attention_mask]
    if call.version >= (2, 10):  # before that, the inputs' masks had no effect
        for x, given, axis in ((query, query_mask, -1), (value, value_mask, -2), (key, key_mask, -2)):
            masks.append(_expanded(call.mask_of(x) if given is None else given, axis))
    if call.version >= (3, 7) and call.layer.kind == "MultiHeadAttention":  # later readers find the masks gone
        for x in (query, value, key):
            call.translation.masks.pop(x, None)
    if use_causal_mask:
        masks.append(ops.expand_dims(_distances(query, value, 1) >= 0, 0))
    if window := call.get("sliding_window"):
        masks.append(ops.expand_dims(abs(_distances(query, value, 1)) < window, 0))
    mask, rate, heads = _all_of(masks), call.get("dropout", 0), _Heads(call, rank(query))

    q, k, v = (_projected(call, x, part) for x, part in ((query, "query"), (key, "key"), (value, "value")))
    if (sharers := q.shape[-2] // k.shape[-2]) > 1:
        k, v = ops.repeat(k, sharers, -2), ops.repeat(v, sharers, -2)
    if mask is None and not rate and not return_attention_scores:
        y = heads.joined(ops.attention(heads.split(q), heads.split(k), heads.split(v)), q)
    else:
        scores = (heads.split(q) * q.shape[-1] ** -0.5) @ ops.swapaxes(heads.split(k), -1, -2)
        whole = [*heads.front(q), *heads.places(q), *heads.places(k)]
        while mask is not None and rank(mask) < len(whole):
            mask = ops.expand_dims(mask, -2 * len(heads.axes) - 1)
        if mask is not None and len(heads.axes) > 1:
            mask = ops.reshape(ops.broadcast_to(mask, whole), ops.shape(scores))
        # Keras 3 has a fused kernel for the plainest case, which leaves the zeroing out.
        shares = masked_softmax(call, scores, mask, zeroes=bool(rate or return_attention_scores or rank(q) != 4))
        y = heads.joined(call.dropout(shares, rate) @ heads.split(v), q)
    if call.get("use_gate"):
        y = y * ops.sigmoid(_projected(call, query, "gate"))
    y = _projected(call, y, "attention_output", 2)
    return [y, ops.reshape(shares, whole)] if return_attention_scores else y
