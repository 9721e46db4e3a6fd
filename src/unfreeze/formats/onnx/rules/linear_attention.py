"""Attention through a recurrent state of fixed size, in ONNX Runtime's own domain."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.import_rules import Source
from unfreeze.formats.onnx.rules._reading import all_as, filled, fused, one_of, refuse, require_defaults

_UPDATES = {"gated_delta": (True, True), "gated": (True, False), "delta": (False, True), "linear": (False, False)}
"""Whether the state decays, and whether an update corrects what the state already recalls."""


def _repeated(x: Any, heads: Any) -> Any:
    """Neighbouring heads share one of those of `x`, which is (batch, tokens, heads, ...)."""
    return ops.take(x, ops.iota(heads) // (heads // ops.size(x, 2)), 2)


def _recurrence(node: Source, query: Any, key: Any, value: Any, state: Any, decay: Any, rate: Any) -> Any:
    """The operands are (batch, tokens, heads, features), and the state is (batch, heads, key features, features)."""
    node.ignore("chunk_size")  # a hint about speed
    decays, corrects = one_of(node, "update_rule", _UPDATES)
    if (decays and decay is None) or (corrects and rate is None):
        raise ValueError("expected the decay and the rate that its update_rule uses")
    batch, heads, depth = ops.size(value, 0), ops.size(value, 2), ops.size(query, 3)
    state = ops.zeros((batch, heads, depth, ops.size(value, 3)), "float32") if state is None else state
    readers = ops.maximum(ops.size(query, 2), heads)
    query = _repeated(query, readers) * (node.get("scale", 0.0) or ops.rsqrt(ops.cast(depth, "float32")))
    rows = {
        "query": ops.reshape(query, (batch, ops.size(query, 1), heads, readers // heads, depth)),
        "key": _repeated(key, heads),
        "value": value,
    }
    rows |= {"kept": ops.exp(decay)} if decays else {}
    rows |= {"rate": rate} if corrects else {}

    def step(state: Any, parts: Any) -> Any:
        row = dict(zip(rows, parts, strict=True))
        state, news = state * row["kept"][..., None] if decays else state, row["value"]
        if corrects:
            news = row["rate"] * (news - ops.sum(state * row["key"][..., None], 2))
        state = state + row["key"][..., None] * news[:, :, None]
        return state, row["query"] @ state

    state, outputs = ops.scan(step, state, tuple(ops.moveaxis(item, 1, 0) for item in rows.values()))
    return ops.reshape(ops.moveaxis(outputs, 0, 1), (batch, ops.size(query, 1), readers, ops.size(value, 3))), state


def _by_head(x: Any, heads: Any) -> Any:
    return None if x is None else ops.reshape(x, (ops.size(x, 0), ops.size(x, 1), heads, ops.size(x, 2) // heads))


@fused("LinearAttention")
def _linear_attention(node: Source, *inputs: Variable) -> Any:
    require_defaults(node, state_window=0)
    query, key, value, state, decay, rate = all_as("float32", *filled(inputs, 3, 6))
    query, heads = _by_head(query, node.require("q_num_heads")), node.require("kv_num_heads")
    key, value = _by_head(key, ops.size(key, 2) // ops.size(query, 3)), _by_head(value, heads)
    rate = None if rate is None else ops.expand_dims(rate, 3)
    outputs, state = _recurrence(node, query, key, value, state, _by_head(decay, heads), rate)
    return all_as(inputs[0].dtype, ops.reshape(outputs, [ops.shape(outputs)[:2], ops.size(outputs, (2, 3))]), state)


@fused("LinearAttentionGate")
def _gates(node: Source, a: Variable, bias: Variable, scale: Variable, b: Variable | None = None) -> Any:
    decay = as_dtype(scale * ops.softplus(as_dtype(a, bias.dtype) + bias), a.dtype)
    return decay, None if b is None else ops.sigmoid(b)


@fused("GatedDeltaNet")
def _gated_delta_net(node: Source, *inputs: Variable) -> Any:
    query, key, value, bounds, decay, rate, state, log_scale, bias, captures, _ = filled(inputs, 1, 11)
    refuse(cu_seqlens=bounds, capture_count=captures)
    require_defaults(node, state_update_capacity=0)
    has_batch = rank(query) == (3 if key is None else 4)
    if state is None and (key is None or not has_batch):
        raise ValueError("expected an initial state, which tells the size of the batch and of the heads")

    def by_sequence(x: Any) -> Any:
        return x if x is None or has_batch else ops.reshape(x, [ops.size(state, 0), -1, ops.shape(x)[1:]])

    query, key, value, decay, rate = map(by_sequence, all_as("float32", query, key, value, decay, rate))
    if key is None:
        width = (ops.size(query, 2) - ops.size(state, (1, 2))) // 2
        value = _by_head(query[..., 2 * width :], ops.size(state, 1))
        query, key = (_by_head(query[..., at : at + width], width // ops.size(state, 3)) for at in (0, width))
    if node.get("qk_l2_norm", 0):
        query, key = (x * ops.rsqrt(ops.sum(x * x, 3, keepdims=True) + 1e-12) for x in (query, key))
    if one_of(node, "beta_activation", {"none": False, "sigmoid": True}) and rate is not None:
        rate = ops.sigmoid(rate)
    rate, state = None if rate is None else rate[..., None], None if state is None else ops.moveaxis(state, 3, 2)
    outputs, state = _recurrence(node, query, key, value, state, _log_decay(node, decay, log_scale, bias), rate)
    outputs = outputs if has_batch else ops.reshape(outputs, [-1, ops.shape(outputs)[2:]])
    return as_dtype(outputs, inputs[0].dtype), ops.moveaxis(state, 3, 2)


def _log_decay(node: Source, decay: Any, log_scale: Any, bias: Any) -> Any:
    curves = {"none": None, "softplus": "softplus", "qwen": "softplus", "sigmoid": "sigmoid", "kda": "sigmoid"}
    curve, lowest = one_of(node, "gate_activation", curves), node.get("gate_lower_bound", -5.0)
    if decay is None:
        return None
    decay = decay if rank(decay) == 4 else decay[..., None]
    if curve is None:
        return decay
    shifted, scale = decay + ops.reshape(bias, (ops.size(decay, 2), -1)), ops.exp(log_scale)[:, None]
    return -scale * ops.softplus(shifted) if curve == "softplus" else lowest * ops.sigmoid(scale * shifted)
