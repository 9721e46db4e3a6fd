"""The fused ops that ONNX Runtime's optimiser writes into transformer models."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.onnx.import_rules import Source
from unfreeze.formats.onnx.rules._reading import filled, fused, plus
from unfreeze.formats.onnx.rules.activations import scaled
from unfreeze.formats.onnx.rules.normalization import saved_statistics


@fused("Gelu", "BiasGelu", "FastGelu")
def _gelu(node: Source, x: Variable, bias: Variable | None = None) -> Any:
    return ops.gelu(plus(x, bias), node.op_type == "FastGelu")


@fused("QuickGelu")
def _quick_gelu(node: Source, x: Variable) -> Any:
    return x * ops.sigmoid(x * node.get("alpha", 1.702))


@fused("FusedMatMul", "TransposeMatMul")
def _fused_matmul(node: Source, a: Variable, b: Variable) -> Any:
    def arranged(x: Any, side: str) -> Any:
        x = ops.moveaxis(x, 0, -2) if node.get(f"transBatch{side}", 0) else x
        return ops.moveaxis(x, -1, -2) if node.get(f"trans{side}", 0) and rank(x) > 1 else x

    return scaled(arranged(a, "A") @ arranged(b, "B"), node.get("alpha", 1.0))


@fused("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_norm(node: Source, x: Variable, skip: Variable, scale: Variable, *biases: Variable) -> Any:
    centred, epsilon = node.op_type == "SkipLayerNormalization", node.get("epsilon", 1e-12)
    *shift, bias = filled(biases, 0, 1 + centred)
    total = plus(x + skip, bias)
    result = (ops.layer_norm if centred else ops.rms_norm)(total, scale, *shift, epsilon=epsilon)
    saved = saved_statistics(total, -1, epsilon, centred=centred) if node.wants(1) or node.wants(2) else (None, None)
    return result, *saved, total


@fused("EmbedLayerNormalization")
def embedded(node: Source, *inputs: Variable) -> Any:
    ids, segment_ids, words, places, segments, scale, bias, mask, positions = filled(inputs, 7, 9)
    node.ignore("mask_index_type")
    total = ops.take(words, ids) + ops.take(places, ops.iota(ops.size(ids, 1)) if positions is None else positions)
    if segment_ids is not None:
        total = total + ops.take(segments, segment_ids)
    lengths = ops.sum(ops.zeros_like(ids) if mask is None else ops.cast(ops.equal(mask, 1), ids.dtype), 1)
    return ops.layer_norm(total, scale, bias, epsilon=node.get("epsilon", 1e-12)), lengths, total
