"""Mixtures of experts. Every expert sees every token, so that no size depends on the data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from unfreeze import ops
from unfreeze.core import assumptions
from unfreeze.core.variable import Variable, rank, sizes_of
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.import_rules import Source
from unfreeze.formats.onnx.rules._reading import filled, fused, one_of, refuse, require_defaults
from unfreeze.ops.quantized.quantization import dequantize, unpack_fields

_ACTIVATIONS: dict[str, Any] = {
    "relu": ops.relu,
    "gelu": lambda x: ops.gelu(x, True),
    "silu": ops.silu,
    "identity": lambda x: x,
    "swiglu": None,
}


def _linear(x: Any, weights: Any, bias: Variable | None) -> Any:
    """To (experts, tokens, outputs), with weights of shape (experts, outputs, inputs)."""
    product = x @ ops.moveaxis(weights, 2, 1)
    return product if bias is None else product + ops.expand_dims(bias, 1)


def _activated(node: Source, first: Any, third: Any) -> Any:
    limit, alpha, beta = node.get("swiglu_limit"), node.get("activation_alpha", 1.0), node.get("activation_beta", 0.0)
    fusion = one_of(node, "swiglu_fusion", {0: "apart", 1: "interleaved", 2: "halves"})
    if (activation := one_of(node, "activation_type", _ACTIVATIONS)) is not None:
        return activation(first) if third is None else activation(first) * third
    if third is not None:
        gate, up = first, third
    else:  # files from before the attribute `swiglu_fusion` interleave
        gate, up = ops.split(first, 2, -1) if fusion == "halves" else (first[..., ::2], first[..., 1::2])
    if limit is not None:
        gate, up = ops.minimum(gate, limit), ops.clip(up, -limit, limit)
    return gate * ops.sigmoid(gate * alpha) * (up + beta)


def _mixture(node: Source, x: Variable, scores: Variable, shares: Any, layers: Sequence[Any], normalize: Any) -> Any:
    """`scores` choose the experts, and `shares` weigh them. Each layer is its weights and its bias."""
    require_defaults(node, use_sparse_mixer=0, swiglu_limit_after_activation=0)
    tokens, (first, second, third) = ops.reshape(x, (-1, ops.size(x, -1))), layers
    hidden = _activated(node, _linear(tokens, *first), None if third[0] is None else _linear(tokens, *third))
    _, chosen = ops.top_k(scores, node.get("k", 1))
    shares = ops.take_along_axis(shares, chosen)
    if normalize:
        shares = ops.divide_no_nan(shares, ops.sum(shares, 1, keepdims=True))
    results = ops.take_along_axis(ops.moveaxis(_linear(hidden, *second), 0, 1), chosen[:, :, None], 1)
    return ops.reshape(ops.sum(results * as_dtype(shares, x.dtype)[:, :, None], 1), ops.shape(x))


@fused("MoE")
def _experts(node: Source, *inputs: Variable) -> Any:
    x, scores, *rest = filled(inputs, 5, 8)
    layers = [rest[start : start + 2] for start in (0, 2, 4)]
    return _mixture(node, x, scores, ops.softmax(scores), layers, node.get("normalize_routing_weights", 0))


@fused("QMoE")
def _quantized_experts(node: Source, *inputs: Variable) -> Any:
    x, scores, *rest = filled(inputs, 7, 21)
    zeros, shares = rest[9:12], rest[12]
    refuse(**{f"#{place}": item for place, item in enumerate(rest[13:], 15)})
    require_defaults(node, quant_type="int")
    node.ignore("accuracy_level")  # the least precision allowed
    if node.get("weights_prepacked", -1) == 1:
        raise NotImplementedError("weights that were rearranged for a GPU are not supported")
    layers = []
    for number in range(3):
        packed, scales, bias = rest[3 * number : 3 * number + 3]
        bits = node.get(f"fc{number + 1}_expert_weight_bits", node.get("expert_weight_bits", 4))
        layers.append((None if packed is None else _weights(node, packed, scales, zeros[number], bits, x), bias))
    normalize = node.get("normalize_routing_weights", 0)
    if shares is None:  # the kernel takes the softmax of the chosen scores alone
        shares, normalize = ops.softmax(scores), True
    return _mixture(node, x, scores, shares, layers, normalize)


def _weights(node: Source, packed: Variable, scales: Variable, zeros: Any, bits: int, like: Variable) -> Any:
    if bits not in (2, 4, 8):
        raise NotImplementedError(f"only weights of 2, 4 or 8 bits are supported, got {bits}")
    experts, outputs, width = map(assumptions.fixed, sizes_of(packed))
    rows, inputs, block = experts * outputs, width * 8 // bits, node.get("block_size", 0)
    blocks = assumptions.fixed(sizes_of(scales)[2]) if rank(scales) == 3 else 1
    if zeros is None:
        zeros = node.literal(2 ** (bits - 1), "uint8")
    elif rank(zeros) == 3:
        zeros = unpack_fields(zeros, bits, rows, blocks)
    else:
        zeros = ops.reshape(unpack_fields(zeros, bits, experts, outputs), (rows, 1))
    levels, scales = unpack_fields(packed, bits, rows, inputs), ops.reshape(scales, (rows, blocks))
    weights = dequantize(levels, scales, zeros, dtype=like.dtype, block_size=block if blocks > 1 else inputs)
    return ops.reshape(weights, (experts, outputs, inputs))
