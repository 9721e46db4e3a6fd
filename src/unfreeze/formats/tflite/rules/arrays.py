"""Element-wise ops, conversions, shapes and look-ups."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.constants import constant_list
from unfreeze.formats.importing.conversions import as_dtype, int64
from unfreeze.formats.tflite.quantities import Quantity
from unfreeze.formats.tflite.source import Source, Takes, rule


def plain_rules(**functions: Callable[..., Any]) -> None:
    """Registers functions of the inputs, after which any fused activation applies."""

    def register(op_type: str, function: Callable[..., Any]) -> None:
        rule(op_type)(lambda node, *inputs: node.activation()(function(*inputs)))

    for op_type, function in functions.items():
        register(op_type, function)


plain_rules(ADD=ops.add, SUB=ops.subtract, MUL=ops.multiply, DIV=borrowed.divided)
plain_rules(MAXIMUM=ops.maximum, MINIMUM=ops.minimum, SQUARED_DIFFERENCE=lambda x, y: ops.square(x - y))
plain_rules(ABS=ops.abs, NEG=ops.negative, SQUARE=ops.square, SQRT=ops.sqrt, RSQRT=ops.rsqrt)
plain_rules(EXP=ops.exp, LOG=ops.log, SIN=ops.sin, COS=ops.cos, FLOOR=ops.floor, CEIL=ops.ceil, ROUND=ops.round)
plain_rules(LESS=ops.less, LESS_EQUAL=ops.less_equal, GREATER=ops.greater, GREATER_EQUAL=ops.greater_equal)
plain_rules(EQUAL=ops.equal, NOT_EQUAL=ops.not_equal)
plain_rules(LOGICAL_AND=ops.logical_and, LOGICAL_OR=ops.logical_or, LOGICAL_NOT=ops.logical_not)
plain_rules(RELU=ops.relu, RELU6=ops.relu6, ELU=ops.elu, PRELU=ops.prelu, HARD_SWISH=ops.hard_swish)
plain_rules(RELU_N1_TO_1=lambda x: ops.clip(x, -1, 1), RELU_0_TO_1=lambda x: ops.clip(x, 0, 1))
plain_rules(LOGISTIC=ops.sigmoid, TANH=ops.tanh, LOG_SOFTMAX=ops.log_softmax)
plain_rules(L2_NORMALIZATION=lambda x: x / ops.maximum(ops.norm(x, -1, keepdims=True), 1e-6))
plain_rules(EMBEDDING_LOOKUP=lambda rows, table: ops.take(table, rows), QUANTIZE=lambda x: x)


@rule("LEAKY_RELU")
def _leaky_relu(node: Source, x: Variable) -> Any:
    return ops.leaky_relu(x, float(node["alpha"]))


@rule("GELU")
def _gelu(node: Source, x: Variable) -> Any:
    return ops.gelu(x, bool(node["approximate"]))


@rule("SOFTMAX")
def _softmax(node: Source, x: Variable) -> Any:
    return ops.softmax(x if node["beta"] == 1 else x * node["beta"])


@rule("DEQUANTIZE", takes=Takes.QUANTITIES)
def _dequantize(node: Source, x: Quantity) -> Any:
    return x.wide


@rule("DENSIFY", takes=Takes.QUANTITIES)
def _densify(node: Source, x: Quantity) -> Any:
    return x


@rule("CAST", takes=Takes.RAW)
def _cast(node: Source, x: Variable) -> Any:
    return as_dtype(ops.real(x) if x.dtype.kind == "c" and node.dtype().kind != "c" else x, node.dtype())


@rule("SHAPE", takes=Takes.RAW)
def _shape(node: Source, x: Variable) -> Any:
    return ops.shape(x)


@rule("RESHAPE", takes=Takes.LEVELS)
def _reshape(node: Source, x: Variable, shape: Variable | None = None) -> Any:
    """Old files have the shape as an option, in which `[0]` means a scalar."""
    option = node.get("new_shape", [])
    if shape is None or (shape.shape is not None and len(shape.shape) != 1):
        shape = node.literal([] if option == [0] else option, "int32")
    return ops.reshape(x, shape)


@rule("CONCATENATION", takes=Takes.LEVELS)
def _concatenation(node: Source, *parts: Variable) -> Any:
    if node["fused_activation_function"]:
        raise NotImplementedError("a fused activation is not supported here, as in LiteRT")
    return ops.concatenate(parts, node["axis"])


@rule("PACK", takes=Takes.LEVELS)
def _pack(node: Source, *parts: Variable) -> Any:
    return ops.stack(parts, node["axis"])


@rule("GATHER", keeps_scale=True)
def _gather(node: Source, x: Variable, indices: Variable) -> Any:
    if batch_dims := node["batch_dims"]:
        return ops.gather(x, indices, node["axis"], batch_dims + rank(indices) * (batch_dims < 0))
    return ops.take(x, indices, node["axis"])


@rule("DYNAMIC_UPDATE_SLICE", keeps_scale=True)
def _dynamic_update_slice(node: Source, x: Variable, update: Variable, starts: Variable) -> Any:
    """A start is moved back as far as the update needs to fit."""
    room = ops.shape(x) - ops.shape(update)
    starts = ops.minimum(ops.maximum(int64(starts), 0), room)
    inside: Any = node.literal(True)
    for axis in range(rank(x)):
        places = ops.iota(ops.size(x, axis)) - starts[axis]
        fits = (places >= 0) & (places < ops.size(update, axis))
        inside = inside & ops.expand_dims(fits, range(1, rank(x) - axis))
        update = ops.take(update, ops.where(fits, places, 0), axis)
    return ops.where(inside, update, x)


def dilated(x: Any, steps: list[int], fill: Any) -> Any:
    """With `step - 1` elements of `fill` between neighbours."""
    for axis, step in enumerate(steps):
        if step != 1:
            places = ops.iota(ops.maximum((ops.size(x, axis) - 1) * step + 1, 0))
            is_kept = ops.expand_dims(ops.equal(places % step, 0), range(1, len(steps) - axis))
            x = ops.where(is_kept, ops.take(x, places // step, axis), fill)
    return x


@rule("DILATE")
def _dilate(node: Source, x: Variable, steps: Variable, fill: Variable) -> Any:
    return dilated(x, constant_list(steps), ops.reshape(fill, ()))


@rule("HASHTABLE_LOOKUP")
def _hashtable_lookup(node: Source, wanted: Variable, keys: Variable, rows: Variable) -> Any:
    places = ops.index_of(wanted, keys)
    is_found = ops.expand_dims(places >= 0, range(1, rank(rows)))
    return ops.where(is_found, ops.take(rows, places), ops.zeros_like(rows[:1])), places >= 0


@rule("EMBEDDING_LOOKUP_SPARSE")
def _sparse_lookup(node: Source, ids: Variable, at: Variable, shape: Variable, weights: Variable, table: Any) -> Any:
    """Combines the weighted rows whose coordinates `at` differ only in the last."""
    outer = shape[:-1]
    bags, count = ops.sum(at[:, :-1] * ops.cumprod(outer, exclusive=True, reverse=True), 1), ops.prod(outer)
    total = ops.segment_reduce(ops.flatten(ops.take(table, ids)) * weights[:, None], bags, count)
    if combiner := node["combiner"]:
        norm = ops.segment_reduce(weights if combiner == 1 else ops.square(weights), bags, count)
        total = ops.divide_no_nan(total, (norm if combiner == 1 else ops.sqrt(norm))[:, None])
    return ops.reshape(total, [int64(outer), ops.shape(table)[1:]])
