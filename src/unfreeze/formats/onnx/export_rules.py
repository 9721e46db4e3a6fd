"""How each of our ops is spelled in ONNX. A composite with no rule, or whose rule gives None, becomes its body."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import onnx

from unfreeze import ops
from unfreeze.core import dtypes, sizes
from unfreeze.core.types import normalize_axes
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.onnx import names
from unfreeze.ops._windows import Sweep, fill_value, per_axis, sweeps

if TYPE_CHECKING:
    from unfreeze.formats.onnx.writer import Target

Rule: TypeAlias = Callable[..., Any]
"""`(target, *operands, **attributes)` -> the result, from `target.emit` or from other ops."""
RULES: dict[str, Rule] = {}


def rule(*op_names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(op_names, function))
        return function

    return register


def _register_rename(ours: str, theirs: str) -> None:
    RULES[ours] = lambda target, *operands: target.emit(theirs, *operands)


_ONE_WAY = {
    "divide": "Div",
    "truncate_divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
    "shape": "Shape",
}
for _ours, _theirs in {**{ours: theirs for theirs, ours in names.RENAMES.items()}, **_ONE_WAY}.items():
    _register_rename(_ours, _theirs)


def _int64(x: Any) -> Any:
    return x if x.dtype == dtypes.INT64 else ops.cast(x, dtypes.INT64)


def _vector(x: Variable) -> Any:
    return _int64(ops.expand_dims(x, 0) if x.shape == () else x)


@rule("stop_gradient", "check_shape", "check_indices")
def _unchanged(target: Target, x: Variable, *others: Variable, **attributes: Any) -> Any:
    return x


@rule("cast")
def _cast(target: Target, x: Variable, dtype: dtypes.DType) -> Any:
    return target.emit("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))


@rule("where")
def _where(target: Target, condition: Variable, x: Variable, y: Variable) -> Any:
    if x.dtype == dtypes.BOOL:  # runtimes have no Where for bools
        return (condition & x) | (~condition & y)
    return target.emit("Where", condition, x, y)


@rule("fmod")
def _fmod(target: Target, x: Variable, y: Variable) -> Any:
    return target.emit("Mod", x, y, fmod=1)


@rule("mod")
def _mod(target: Target, x: Variable, y: Variable) -> Any:
    if not dtypes.is_float(x.dtype):
        return target.emit("Mod", x, y)
    remainder = ops.fmod(x, y)
    return ops.where(((remainder < 0) & (y > 0)) | ((remainder > 0) & (y < 0)), remainder + y, remainder)


@rule("floor_divide")
def _floor_divide(target: Target, x: Variable, y: Variable) -> Any:
    return ops.floor((x - x % y) / y + 0.5) if dtypes.is_float(x.dtype) else ops.truncate_divide(x - x % y, y)


@rule("size")
def _size(target: Target, x: Variable, axis: Any) -> Any:
    if axis is None:
        return target.emit("Size", x)
    picked = ops.take(ops.shape(x), np.array(axis, np.int64))
    return picked if isinstance(axis, int) else target.emit("ReduceProd", picked, keepdims=0) if axis else np.int64(1)


@rule("fill_like")
def _fill_like(target: Target, x: Variable, value: Variable) -> Any:
    return target.emit("Expand", value, ops.shape(x))


@rule("iota")
def _iota(target: Target, count: Variable) -> Any:
    return target.emit("Range", np.int64(0), _int64(count), np.int64(1))


@rule("reshape")
def _reshape(target: Target, x: Variable, shape: Variable, zero_copies: bool) -> Any:
    # Older opsets always let a 0 copy its axis. That makes a difference only for empty tensors.
    literal_zeros = not zero_copies and (target.opset >= 14 or 0 in (shape._type.contents or ()))
    return target.emit("Reshape", x, _vector(shape), allowzero=1 if literal_zeros else None)


@rule("flatten")
def _flatten(target: Target, x: Variable, axis: int) -> Any:
    return target.emit("Flatten", x, axis=axis)


def _with_axes(target: Target, op_type: str, x: Variable, axis: Any, **attributes: Any) -> Any:
    axes = None if axis is None else [axis] if isinstance(axis, int) else list(axis)
    if axes == []:
        return x
    if (
        axes and op_type in names.REDUCTIONS and x.shape is not None
    ):  # ONNX Runtime mistakes negative axes of empty tensors
        axes = list(normalize_axes(axes, rank(x)))
    if axes and names.takes_axes_as_input(op_type, target.opset):
        return target.emit(op_type, x, np.array(axes, np.int64), **attributes)
    return target.emit(op_type, x, axes=axes, **attributes)


@rule("expand_dims")
def _expand_dims(target: Target, x: Variable, axis: Any) -> Any:
    return _with_axes(target, "Unsqueeze", x, axis)


@rule("squeeze")
def _squeeze(target: Target, x: Variable, axis: Any) -> Any:
    return _with_axes(target, "Squeeze", x, axis)


def _register_reduction(op_type: str, ours: str) -> None:
    def export(target: Target, x: Variable, axis: Any, keepdims: bool) -> Any:
        return _with_axes(target, op_type, x, axis, keepdims=int(keepdims))

    RULES[ours] = export


for _theirs, _ours in names.REDUCTIONS.items():
    _register_reduction(_theirs, _ours)


@rule("argmax")
def _argmax(target: Target, x: Variable, axis: int | None, keepdims: bool) -> Any:
    if axis is not None:
        return target.emit("ArgMax", x, axis=axis, keepdims=int(keepdims))
    flat = ops.argmax(ops.reshape(x, (-1,)), 0)
    return ops.expand_dims(flat, range(rank(x))) if keepdims else flat


@rule("transpose")
def _transpose(target: Target, x: Variable, axes: Sequence[int] | None) -> Any:
    return x if axes == () else target.emit("Transpose", x, perm=axes and normalize_axes(axes, len(axes)))


@rule("broadcast_to")
def _broadcast_to(target: Target, x: Variable, shape: Variable) -> Any:
    return target.emit("Expand", x, _vector(shape))


@rule("sum_like")
def _sum_like(target: Target, x: Variable, like: Variable) -> Any:
    x = ops.sum(x, range(rank(x) - rank(like)))
    if x._type.shape == like._type.shape:
        return x
    target.require(13)
    ones = target.emit("NonZero", ops.equal(ops.shape(like), 1), shape=(1, sizes.symbol()), dtype=dtypes.INT64)
    return target.emit("ReduceSum", x, ops.squeeze(ones, 0), keepdims=1, noop_with_empty_axes=1)


@rule("concatenate")
def _concatenate(target: Target, tensors: Sequence[Variable], axis: int) -> Any:
    return target.emit("Concat", *tensors, axis=axis)


@rule("take")
def _take(target: Target, x: Variable, indices: Variable, axis: int) -> Any:
    return target.emit("Gather", x, indices if indices.dtype == dtypes.INT32 else _int64(indices), axis=axis)


@rule("scatter_add")
def _scatter_add(target: Target, x: Variable, indices: Variable, updates: Variable, axis: int) -> Any:
    axis %= rank(x)
    counts = ops.shape(x)
    updates = ops.reshape(updates, (counts[:axis], ops.size(indices), counts[axis + 1 :]))
    along_axis = ops.expand_dims(
        ops.reshape(_int64(indices), (ops.size(indices),)), [a for a in range(rank(x)) if a != axis]
    )
    # Not ScatterND, whose repeated indices race between ONNX Runtime's threads.
    return target.emit(
        "ScatterElements", x, ops.broadcast_to(along_axis, ops.shape(updates)), updates, axis=axis, reduction="add"
    )


@rule("slice")
def _slice(target: Target, x: Variable, starts: Variable, stops: Variable, axes: Any, steps: Any) -> Any:
    rest = [range(len(steps)) if axes is None and steps is not None else axes, steps]
    return target.emit(
        "Slice", x, _vector(starts), _vector(stops), *(np.array(item, np.int64) for item in rest if item is not None)
    )


@rule("unslice")
def _unslice(
    target: Target, x: Variable, like: Variable, starts: Variable, stops: Variable, axes: Any, steps: Any
) -> Any:
    places = ops.slice(ops.reshape(ops.iota(ops.size(like)), ops.shape(like)), starts, stops, axes, steps)
    return ops.reshape(
        ops.scatter_add(ops.broadcast_to(np.zeros((), x.dtype), [ops.size(like)]), places, x), ops.shape(like)
    )


def _register_softmax(ours: str, op_type: str) -> None:
    def export(target: Target, x: Variable, axis: Any) -> Any:
        is_last = axis == -1 or (x.shape is not None and axis == len(x.shape) - 1)
        return target.emit(op_type, x, axis=axis) if isinstance(axis, int) and (is_last or target.opset >= 13) else None

    RULES[ours] = export


_register_softmax("softmax", "Softmax")
_register_softmax("log_softmax", "LogSoftmax")


@rule("gelu")
def _gelu(target: Target, x: Variable, approximate: str) -> Any:
    return target.emit("Gelu", x) if approximate in ("none", False) and target.opset >= 20 else None


@rule("layer_norm")
def _layer_norm(target: Target, x: Variable, scale: Any, bias: Any, axis: int, epsilon: float) -> Any:
    operands = [item for item in (scale, bias) if item is not None]
    if target.opset < 17 or scale is None or x.shape is None or any(item.shape != x.shape[axis:] for item in operands):
        return None
    return target.emit("LayerNormalization", x, *operands, axis=axis, epsilon=epsilon)


@rule("batch_norm")
def _batch_norm(target: Target, x: Variable, *vectors: Variable, axis: int, epsilon: float) -> Any:
    return target.emit("BatchNormalization", x, *vectors, epsilon=epsilon) if axis == 1 else None


def _sliding(count: int, strides: Any, dilations: Any, padding: Any) -> dict[str, Any] | None:
    """None where runtimes would refuse the attributes, or read them differently."""
    spread = per_axis(dilations, count, "dilations")
    attributes = {"strides": per_axis(strides, count, "strides"), "dilations": spread if max(spread) > 1 else None}
    if isinstance(padding, str):
        return (
            None
            if max(spread) > 1
            else attributes | {"auto_pad": {ours: theirs for theirs, ours in names.PADDINGS.items()}[padding]}
        )
    pairs = [per_axis(pad, 2, "padding") for pad in per_axis(padding, count, "padding")]
    return attributes | {"pads": [pair[side] for side in (0, 1) for pair in pairs]}


@rule("conv")
def _conv(target: Target, x: Variable, weight: Variable, bias: Variable | None, groups: int, **geometry: Any) -> Any:
    attributes = _sliding(rank(weight) - 2, **geometry)
    return attributes and target.emit("Conv", x, weight, *([] if bias is None else [bias]), group=groups, **attributes)


@rule("max_pool", "avg_pool")
def _pool(
    target: Target,
    x: Variable,
    window: Any,
    strides: Any,
    ceil_mode: bool,
    count_padding: bool | None = None,
    **geometry: Any,
) -> Any:
    window = per_axis(window, rank(x) - 2 if isinstance(window, int) else len(window), "window")
    attributes = _sliding(len(window), window if strides is None else strides, **geometry)
    if attributes is None or any(
        pad >= taps for pad, taps in zip(attributes.get("pads", ()), window * 2, strict=False)
    ):
        return None
    if count_padding is None:
        return target.emit("MaxPool", x, kernel_shape=window, ceil_mode=int(ceil_mode), **attributes)
    return target.emit(
        "AveragePool",
        x,
        kernel_shape=window,
        ceil_mode=int(ceil_mode),
        count_include_pad=int(count_padding),
        **attributes,
    )


def _computed(size: sizes.Size, extent: Any) -> Any:
    """A size over one symbol, as ops on the variable that the symbol stands for."""

    def atom_value(atom: sizes.Atom) -> Any:
        if not isinstance(atom, sizes.Call):
            return extent
        function = {"floordiv": ops.floor_divide, "min": ops.minimum, "max": ops.maximum}[atom.function]
        return function(*(_computed(arg, extent) for arg in atom.args))

    total: Any = 0
    for monomial, coefficient in sizes.terms(size):
        term: Any = coefficient
        for atom in monomial:
            term = term * atom_value(atom)
        total = total + term
    return total


def _tap_places(image: Variable, geometry: dict[str, Any]) -> list[tuple[Any, Any]]:
    """For each spatial axis, a `(windows, taps)` matrix of valid positions, and one of whether each is truly inside."""
    result = []
    sweep: Sweep
    for axis, sweep in enumerate(sweeps([sizes.symbol() for _ in range(rank(image))], **geometry), 1):
        extent = ops.size(image, axis)
        starts = ops.iota(_computed(sweep.places, extent)) * sweep.stride - _computed(sweep.before, extent)
        places = ops.expand_dims(starts, 1) + np.arange(sweep.taps) * sweep.dilation
        inside = (places >= 0) & (places < extent)
        result.append((ops.where(inside, places, 0), inside))
    return result


def _interleaved(count: int) -> list[int]:
    """The axes of `(batch, *places, *taps, channels)` with each tap axis moved behind its place axis."""
    return [0, *(axis + side for axis in range(1, count + 1) for side in (0, count)), 2 * count + 1]


@rule("windows")
def _windows(target: Target, x: Variable, fill: float, **geometry: Any) -> Any:
    axes = _tap_places(x, geometry)
    for axis, (places, inside) in reversed(list(enumerate(axes, 1))):
        x = ops.take(x, places, axis)
        x = ops.where(ops.expand_dims(inside, range(2, rank(x) - axis)), x, fill_value(fill, x.dtype))
    return ops.transpose(x, np.argsort(_interleaved(len(axes))).tolist())


@rule("overlap_add")
def _overlap_add(target: Target, x: Variable, like: Variable, **geometry: Any) -> Any:
    axes = _tap_places(like, geometry)
    x = ops.transpose(x, _interleaved(len(axes)))
    for axis, (places, inside) in enumerate(axes, 1):
        x = ops.where(ops.expand_dims(inside, range(2, rank(x) - axis)), x, 0)
        zeros = ops.broadcast_to(np.zeros((), x.dtype), (ops.shape(like)[: axis + 1], ops.shape(x)[axis + 2 :]))
        x = ops.scatter_add(zeros, places, x, axis)
    return x
