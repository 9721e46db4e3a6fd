"""Tensors that are made from sizes and a few numbers, or drawn at random."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, producer, rank
from unfreeze.formats.importing.constants import NotConstantError, constant_scalar
from unfreeze.formats.importing.conversions import as_dtype, as_scalar
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._operands import count, dtype_attribute
from unfreeze.ops._precision import widened

_EXACT_IN_FLOAT32 = 2**24


@rule("ConstantOfShape")
def _constant_of_shape(node: Source, shape: Variable) -> Any:
    return ops.broadcast_to(node.literal(node.get("value", np.zeros((), np.float32)).reshape(())), shape)


def _as_integer(node: Source, x: Variable) -> Any:
    """The integer that a float was cast from, or that a whole constant equals. Otherwise None."""
    if not dtypes.is_float(x.dtype):
        return count(x)
    maker = producer(x)
    if maker is not None and maker.op in (ops.cast, ops.identity) and not dtypes.is_narrow_float(x.dtype):
        return _as_integer(node, maker.inputs[0])
    try:
        value = float(constant_scalar(x))
    except NotConstantError:
        return None
    return node.literal(value, dtypes.INT64) if value.is_integer() and abs(value) <= _EXACT_IN_FLOAT32 else None


@rule("Range")
def _range(node: Source, start: Variable, limit: Variable, delta: Variable) -> Any:
    node.ignore("stash_type")  # the steps always have at least float32's precision
    bounds = (start, limit, delta)
    if dtypes.is_float(start.dtype):
        # Exporters count in floats up to a size. Counting in integers keeps the length symbolic.
        whole = [_as_integer(node, bound) for bound in bounds]
        if all(bound is not None for bound in whole):
            return ops.cast(ops.arange(*whole), start.dtype)
    return as_dtype(ops.arange(*(widened(as_scalar(bound)) for bound in bounds)), start.dtype)


@rule("EyeLike")
def _eye_like(node: Source, x: Variable) -> Any:
    if rank(x) != 2:
        raise ValueError(f"expected a matrix, got shape {x.shape}")
    return ops.eye(ops.size(x, 0), ops.size(x, 1), node.get("k", 0), dtype_attribute(node, "dtype", x.dtype))


@rule("OneHot")
def _one_hot(node: Source, indices: Variable, depth: Variable, values: Variable) -> Any:
    classes = _as_integer(node, depth)
    classes, places = count(depth) if classes is None else classes, as_dtype(indices, dtypes.INT64)
    if node.opset >= 11 and indices.dtype.kind != "u":
        places = ops.where(places < 0, places + classes, places)
    off, on = ops.unstack(values, count=2)
    return ops.where(ops.one_hot(places, classes, node.get("axis", -1), "bool"), on, off)


@rule("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def _random(node: Source, like: Variable | None = None) -> Any:
    shape = node.require("shape") if like is None else ops.shape(like)
    dtype = dtype_attribute(node, "dtype", dtypes.FLOAT32 if like is None else like.dtype)
    is_normal = node.op_type.startswith("RandomNormal")
    first, second = ("mean", "scale") if is_normal else ("low", "high")
    parameters = node.literal(node.get(first, 0.0), dtype), node.literal(node.get(second, 1.0), dtype)
    return (ops.random_normal if is_normal else ops.random_uniform)(shape, *parameters, node.seed())


@rule("Bernoulli")
def _bernoulli(node: Source, probability: Variable) -> Any:
    dtype = dtype_attribute(node, "dtype", probability.dtype)
    return ops.random_bernoulli(ops.shape(probability), probability, node.seed(), dtype)


@rule("Multinomial")
def _multinomial(node: Source, logits: Variable) -> Any:
    classes = ops.random_categorical(logits, [node.get("sample_size", 1)], node.seed())
    return as_dtype(classes, dtype_attribute(node, "dtype", dtypes.INT32))
