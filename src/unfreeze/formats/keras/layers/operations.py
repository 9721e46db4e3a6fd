"""The operations of `keras.ops` and the functions of TensorFlow that a model applied to its tensors.

Each function here has the parameters of the original, as files store arguments by place and by name.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.keras.activations import ACTIVATIONS
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.layers.images import resized
from unfreeze.formats.keras.layers.normalization import unit_length
from unfreeze.formats.keras.rules import Function, rule


def define(names: str, function: Function, prefixes: tuple[str, ...] = ("ops.", "tf.")) -> None:
    """`names` are in snake case. An operation's class has the same name in camel case."""

    def apply(call: Call, *arguments: Any, **keywords: Any) -> Any:
        if call.layer.family == "operation":  # its settings are in its config
            keywords = {key: call.get(key) for key in call.attributes} | keywords
        call.ignore("function", "attr_name")
        parameters = inspect.signature(function).parameters
        keywords = {key: value for key, value in keywords.items() if key in parameters or value is not None}
        keywords.pop("name", None)
        try:
            inspect.signature(function).bind(*arguments, **keywords)
        except TypeError as error:
            raise NotImplementedError(f"it is called in a way that is not supported ({error})") from None
        results = function(*arguments, **keywords)
        return list(results) if isinstance(results, tuple) else results

    for name in names.split():
        camel = "".join(word.capitalize() for word in name.split("_"))
        rule(*(prefix + (camel if prefix == "ops." else name) for prefix in prefixes), casts=False)(apply)


keras_op = functools.partial(define, prefixes=("ops.",))
tf_function = functools.partial(define, prefixes=("tf.",))


def _floats(x: Any) -> Any:
    return x if not isinstance(x, Variable) or dtypes.is_float(x.dtype) else ops.cast(x, "float32")


def _alike(*items: Any) -> list[Any]:
    """In one dtype. A float outranks an integer of any size, and a constant's own size does not count."""
    kinds = [item.dtype for item in items if isinstance(item, Variable)]
    if not kinds:
        return list(items)
    floats = [dtype for dtype in kinds if dtypes.is_float(dtype)]
    if not floats and any(np.asarray(item).dtype.kind == "f" for item in items if not isinstance(item, Variable)):
        floats = [dtypes.FLOAT32]
    dtype = max(floats, key=lambda item: item.itemsize) if floats else np.result_type(*kinds)
    converted = [item if isinstance(item, Variable) else np.asarray(item).astype(dtype) for item in items]
    return [item if item.dtype == dtype else ops.cast(item, dtype) for item in converted]


def _unary(function: Function) -> Function:
    return lambda x: function(x)


def _of_floats(function: Function) -> Function:
    return lambda x: function(_floats(x))


def _binary(function: Function) -> Function:
    def apply(x1: Any = None, x2: Any = None, *, x: Any = None, y: Any = None) -> Any:
        return function(*_alike(x if x1 is None else x1, y if x2 is None else x2))

    return apply


def _reduction(function: Function) -> Function:
    return lambda x, axis=None, keepdims=False: function(x, axis, keepdims=bool(keepdims))


_UNARY = "ceil floor negative sign square isnan isinf isfinite logical_not stop_gradient identity"
_OF_FLOATS = "exp expm1 log log1p sqrt rsqrt reciprocal sin cos tan sinh cosh erf erfc lgamma"
_BINARY = (
    "add subtract multiply maximum minimum equal not_equal less less_equal greater greater_equal "
    "logical_and logical_or logical_xor divide_no_nan hypot"
)
for _names, _adapted in ((_UNARY, _unary), (_OF_FLOATS, _of_floats), (_BINARY, _binary)):
    for _name in _names.split():
        define(_name, _adapted(getattr(ops, _name)))
for _name in ("sin", "cos", "tan", "sinh", "cosh", "tanh"):
    define(f"arc{_name} a{_name}", _of_floats(getattr(ops, f"a{_name}")))
for _name in ("sum", "mean", "prod", "max", "min", "all", "any", "logsumexp", "std"):
    define(f"{_name} reduce_{_name}", _reduction(getattr(ops, _name)))
for _name in ACTIVATIONS.keys() - {"linear", "exponential", "leaky_relu", "softmax", "log_softmax", "hard_sigmoid"}:
    define(_name, ACTIVATIONS[_name])

define("abs absolute fabs", _unary(ops.abs))
define("log2", lambda x: ops.log(_floats(x)) / math.log(2))
define("log10", lambda x: ops.log(_floats(x)) / math.log(10))
define("round", lambda x, decimals=0: ops.round(x * 10**decimals) / 10**decimals if decimals else ops.round(x))
define("divide true_divide truediv realdiv", _binary(lambda x, y: _floats(x) / _floats(y)))
define("floor_divide floordiv floor_div", _binary(ops.floor_divide))
define("mod floormod", _binary(ops.mod))
define("power pow", _binary(ops.power))
define("arctan2 atan2", _binary(ops.atan2))
define("var reduce_variance", _reduction(ops.var))
define("softmax", lambda x, axis=-1: ops.softmax(x, -1 if axis is None else axis))
define("log_softmax", lambda x, axis=-1: ops.log_softmax(x, -1 if axis is None else axis))
define("leaky_relu", lambda x, alpha=0.2, negative_slope=None: ops.leaky_relu(x, negative_slope or alpha))
define("cast", lambda x, dtype: ops.cast(x, dtype))
define("convert_to_tensor", lambda x, dtype=None, sparse=None, ragged=None: ops.cast(x, dtype or x.dtype))
define("zeros_like", lambda x, dtype=None: ops.zeros_like(x, dtype))
define("ones_like", lambda x, dtype=None: ops.ones_like(x, dtype))
define("where", lambda condition, x1=None, x2=None, x=None, y=None: _where(condition, x1, x2, x, y))
define("expand_dims", lambda x, axis: ops.expand_dims(x, axis))
define("squeeze", lambda x, axis=None: ops.squeeze(x, axis))
define("reshape", lambda x, shape=None, newshape=None: ops.reshape(x, _sizes(newshape if shape is None else shape)))
define("transpose", lambda x, perm=None, axes=None, conjugate=False: ops.transpose(x, perm or axes))
define("broadcast_to", lambda x, shape: ops.broadcast_to(x, _sizes(shape)))
define("tile", lambda x, multiples=None, repeats=None: ops.tile(x, _sizes(repeats if multiples is None else multiples)))
define("repeat", lambda x, repeats, axis=None: ops.repeat(x, repeats, axis))
define("roll", lambda x, shift, axis=None: ops.roll(x, shift, axis))
define("flip reverse", lambda x, axis=None: ops.flip(x, axis))
define("concatenate concat", lambda x, axis=0: ops.concatenate(_alike(*x), axis))
define("stack", lambda x, axis=0: ops.stack(_alike(*x), axis))
define("unstack", lambda x, num=None, axis=0: ops.unstack(x, axis, num))
define("tensordot", lambda a, b, axes=2: _binary(functools.partial(ops.tensordot, axes=axes))(a, b))
define("get_item getitem", lambda x, key=None, slice_spec=None: _item(x, slice_spec if key is None else key))
define(
    "depth_to_space", lambda x, block_size, data_format="NHWC": _blocks(ops.depth_to_space, x, block_size, data_format)
)
define(
    "space_to_depth", lambda x, block_size, data_format="NHWC": _blocks(ops.space_to_depth, x, block_size, data_format)
)


def _where(condition: Any, *choices: Any) -> Any:
    return ops.where(ops.cast(condition, "bool"), *_alike(*(item for item in choices if item is not None)))


def _sizes(shape: Any) -> Any:
    if not isinstance(shape, list):
        return shape
    return [ops.cast(size, "int64") if isinstance(size, Variable) else -1 if size is None else size for size in shape]


def _item(x: Any, key: Any) -> Any:
    return x[tuple(key) if isinstance(key, list) else key]


def _blocks(function: Function, x: Any, size: int, layout: str) -> Any:
    return function(x, size, channels_last=layout in ("NHWC", "channels_last"))


def _flat_unless(x: Any, axis: int | None) -> tuple[Any, int]:
    return (ops.reshape(x, [-1]), 0) if axis is None else (x, axis)


def _split_at(x: Any, indices_or_sections: Any, axis: int = 0) -> Any:
    if isinstance(indices_or_sections, int):
        return ops.split(x, indices_or_sections, axis)
    bounds = [0, *indices_or_sections, ops.size(x, axis)]
    return [ops.slice(x, [start], [stop], [axis]) for start, stop in itertools.pairwise(bounds)]


def _normalize(x: Any, axis: Any = -1, order: int = 2, epsilon: float | None = None) -> Any:
    return x / ops.maximum(ops.norm(x, axis, keepdims=True, ord=order), 1e-7 if epsilon is None else epsilon)


def _keras_resize(
    images: Any, size: Any, interpolation: str = "bilinear", antialias: bool = False, **others: Any
) -> Any:
    if others.get("crop_to_aspect_ratio") or others.get("pad_to_aspect_ratio"):
        raise NotImplementedError("keeping the aspect ratio is not supported here; use the layer Resizing")
    if others.get("data_format") == "channels_first":
        return ops.moveaxis(resized(ops.moveaxis(images, -3, -1), size, interpolation, antialias), -1, -3)
    return resized(images, size, interpolation, antialias)


def _keras_einsum(*operands: Any, subscripts: str) -> Any:
    return ops.einsum(subscripts, *_alike(*operands))


def _keras_pad(x: Any, constant_values: Any = None, *, pad_width: Any, mode: Any = "constant") -> Any:
    return ops.pad(x, pad_width, mode, constant_values)


def _keras_one_hot(x: Any, num_classes: int, axis: int = -1, dtype: Any = None, sparse: bool = False) -> Any:
    return ops.one_hot(ops.cast(x, "int64"), num_classes, axis, dtype or "float32")


keras_op("matmul", _binary(ops.matmul))
keras_op("dot", _binary(lambda x, y: ops.tensordot(x, y, ([-1], [max(rank(y) - 2, 0)]))))
keras_op("amax", _reduction(ops.max))
keras_op("amin", _reduction(ops.min))
keras_op("argmax", lambda x, axis=None, keepdims=False: ops.cast(ops.argmax(x, axis, keepdims), "int32"))
keras_op("argmin", lambda x, axis=None, keepdims=False: ops.cast(ops.argmin(x, axis, keepdims), "int32"))
keras_op("hard_sigmoid", _unary(ops.hard_sigmoid))
keras_op("clip", lambda x, x_min, x_max: ops.clip(x, x_min, x_max))
keras_op("cumsum", lambda x, axis=None: ops.cumsum(*_flat_unless(x, axis)))
keras_op("cumprod", lambda x, axis=None: ops.cumprod(*_flat_unless(x, axis)))
keras_op("sort", lambda x, axis=-1: ops.sort(*_flat_unless(x, axis)))
keras_op("take", lambda x, indices, axis=None: ops.take(_flat_unless(x, axis)[0], indices, axis or 0))
keras_op("take_along_axis", lambda x, indices, axis: ops.take_along_axis(x, indices, axis))
keras_op("swapaxes", lambda x, axis1, axis2: ops.swapaxes(x, axis1, axis2))
keras_op("moveaxis", lambda x, source, destination: ops.moveaxis(x, source, destination))
keras_op("ravel", lambda x: ops.reshape(x, [-1]))
keras_op("tril", lambda x, k=0: ops.tril(x, k))
keras_op("triu", lambda x, k=0: ops.triu(x, k))
keras_op("norm", lambda x, ord=None, axis=None, keepdims=False: ops.norm(x, axis, keepdims, ord=ord or 2))
keras_op("moments", lambda x, axes, keepdims=False, synchronized=False: ops.moments(x, axes, keepdims))
keras_op("split", _split_at)
keras_op("normalize", _normalize)
keras_op("resize", _keras_resize)
keras_op("einsum", _keras_einsum)
keras_op("pad", _keras_pad)
keras_op("one_hot", _keras_one_hot)


def _tf_matmul(a: Any, b: Any, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    a, b = _alike(a, b)
    return (ops.swapaxes(a, -1, -2) if transpose_a else a) @ (ops.swapaxes(b, -1, -2) if transpose_b else b)


def _tf_pad(x: Any, paddings: Any, mode: Any = "CONSTANT", constant_values: Any = 0) -> Any:
    return ops.pad(x, paddings, mode.lower(), constant_values if mode.lower() == "constant" else None)


def _tf_norm(x: Any, ord: Any = "euclidean", axis: Any = None, keepdims: bool | None = None) -> Any:
    return ops.norm(x, axis, bool(keepdims), ord=2 if ord == "euclidean" else ord)


def _tf_resize(images: Any, size: Any, method: str = "bilinear", antialias: bool = False) -> Any:
    return resized(images if method == "nearest" else _floats(images), _sizes(size), method, antialias)


tf_function("matmul", _tf_matmul)
tf_function("pad", _tf_pad)
tf_function("norm", _tf_norm)
tf_function("resize", _tf_resize)
tf_function("add_n", lambda inputs: functools.reduce(ops.add, inputs))
tf_function("bias_add", lambda x, bias: ops.add(*_alike(x, bias)))
tf_function("eq", lambda x, other: ops.equal(*_alike(x, other)))
tf_function("ne", lambda x, other: ops.not_equal(*_alike(x, other)))
tf_function("is_nan", _unary(ops.isnan))
tf_function("squared_difference", _binary(lambda x, y: ops.square(x - y)))
tf_function("argmax", lambda x, axis=None, output_type="int64": ops.cast(ops.argmax(x, axis or 0), output_type))
tf_function("argmin", lambda x, axis=None, output_type="int64": ops.cast(ops.argmin(x, axis or 0), output_type))
tf_function("clip_by_value", lambda x, clip_value_min, clip_value_max: ops.clip(x, clip_value_min, clip_value_max))
tf_function(
    "cumsum",
    lambda x, axis=0, exclusive=False, reverse=False: ops.cumsum(x, axis, exclusive=exclusive, reverse=reverse),
)
tf_function("einsum", lambda equation, *inputs: ops.einsum(equation, *inputs))
tf_function("gather", lambda x, indices, axis=None, batch_dims=0: ops.gather(x, indices, axis, batch_dims))
tf_function("l2_normalize", lambda x, axis=None, epsilon=1e-12: unit_length(x, axis, epsilon))
tf_function("one_hot", lambda x, depth, axis=None, dtype=None: ops.one_hot(x, depth, axis or -1, dtype or "float32"))
tf_function("shape", lambda x, out_type=None: ops.cast(ops.shape(x), out_type or "int32"))
tf_function("split", lambda x, num_or_size_splits, axis=0, num=None: ops.split(x, num_or_size_splits, axis))
tf_function("range", lambda start, limit=None, delta=1: ops.arange(start, limit, delta))
tf_function("zeros", lambda shape, dtype="float32": ops.zeros(_sizes(shape), dtype))
tf_function("ones", lambda shape, dtype="float32": ops.ones(_sizes(shape), dtype))
