"""How ops become lowered values.

Without a rule, or where it gives None, a primitive runs by its NumPy kernel and a composite becomes its body.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import numpy as np

from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.sizes import Size
from unfreeze.core.types import TensorType, normalize_axes
from unfreeze.core.variable import Node
from unfreeze.engine.compiler import products, values
from unfreeze.engine.compiler.layout import in_operands_order
from unfreeze.engine.compiler.loops import (
    Apply,
    Bounds,
    Const,
    Counter,
    Expr,
    Index,
    Load,
    LoadedIndex,
    Position,
    Reduce,
    guarded,
)
from unfreeze.engine.compiler.values import Cost, Read, Value
from unfreeze.ops.indexing.indexing import out_of_range, spans
from unfreeze.ops.nn.windows import Sweep, fill_value, sweeps
from unfreeze.ops.shapes.shapes import permutation

_WIDEST_JOIN = 16
_FEW_CHANNELS = 4


@dataclass
class Site:
    """What a rule knows beside its operands."""

    result: TensorType
    types: tuple[Any, ...]
    node: Node
    """The user's node that is being lowered, for error messages."""
    tiling: products.Tiling


@dataclass
class IndexCheck:
    """A plan: the input as int64 positions from the front, or a failure."""

    extent: Size
    from_end: bool
    node: Node


Rule: TypeAlias = Callable[..., Value | None]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _map(function: str, site: Site, *operands: Value) -> Value:
    return values.elementwise(function, operands, site.result.dtype, site.result.shape)


def _scalar(number: Any, dtype: dtypes.DType) -> Value:
    return values.constant(np.array(number, dtype))


def _register_elementwise(name: str) -> None:
    RULES[name] = lambda site, *operands: _map(name, site, *operands)


for _name in (
    *("add", "subtract", "multiply", "divide", "floor_divide", "truncate_divide", "mod", "fmod", "maximum", "minimum"),
    *("negative", "abs", "sign", "floor", "sqrt", "exp", "log", "tanh", "erf"),
    *("equal", "greater", "greater_equal", "logical_or", "logical_not"),
):
    _register_elementwise(_name)


@rule("cast")
def _cast(site: Site, x: Value, dtype: dtypes.DType) -> Value:
    return x if x.dtype == dtype else _map("cast", site, x)


@rule("logical_and")
def _logical_and(site: Site, x: Value, y: Value) -> Value:
    for known, other in ((x, y), (y, x)):
        if (flag := values.uniform_value(known)) is not None:
            return values.broadcast(other if flag else known, site.result.shape)
    return _map("logical_and", site, x, y)


@rule("where")
def _where(site: Site, condition: Value, x: Value, y: Value) -> Value:
    flag = values.uniform_value(condition)
    return (
        _map("where", site, condition, x, y) if flag is None else values.broadcast(x if flag else y, site.result.shape)
    )


@rule("power")
def _power(site: Site, x: Value, y: Value) -> Value | None:
    exponent = values.uniform_value(y)
    if exponent in (1, 2, 3):
        result = values.broadcast(x, site.result.shape)
        for _ in range(int(exponent) - 1):
            result = _map("multiply", site, result, x)
        return result
    return _map("power", site, x, y) if dtypes.is_float(x.dtype) else None


@rule("fill_like")
def _fill_like(site: Site, like: Value, value: Value) -> Value:
    return values.broadcast(value, site.result.shape)


@rule("broadcast_to")
def _broadcast_to(site: Site, x: Value, shape: Value) -> Value:
    return values.broadcast(x, site.result.shape)


@rule("barrier")
def _barrier(site: Site, x: Value) -> Value:
    source = x.source("transpose")
    result = values.copy(source or x)
    result.starts_group = True
    return values.transpose(result, x.view[1]) if source and x.view else result


@rule("iota")
def _iota(site: Site, count: Value) -> Value:
    return positions(site.result.shape, 0)


def positions(shape: values.Shape, axis: int) -> Value:
    return Value(dtypes.INT64, shape, (), lambda read, index: Position(dtypes.INT64, index[axis]), Cost.FREE)


def size_table(type: TensorType) -> Value:
    """A small tensor whose elements follow from the sizes of the inputs."""
    contents = type.contents
    assert contents is not None

    def element(read: Read, index: Index) -> Expr:
        expr: Expr = Const(dtypes.INT64, 0)
        for place, size in enumerate(contents):
            expr = guarded(((index[0] - place, 1),), Position(dtypes.INT64, size), expr)
        return Apply(type.dtype, "cast", (expr,))

    return values.reshape(Value(type.dtype, (len(contents),), (), element, Cost.FREE), type.shape)


@rule("reshape", "expand_dims", "squeeze", "check_shape")
def _reshape(site: Site, x: Value, *others: Value, **attributes: Any) -> Value:
    return values.reshape(x, site.result.shape)


@rule("transpose")
def _transpose(site: Site, x: Value, axes: Sequence[int] | None) -> Value:
    return values.transpose(x, permutation(axes, len(x.shape)))


def _register_reduction(name: str, function: Literal["add", "maximum", "minimum"]) -> None:
    def lower(site: Site, x: Value, axis: Any, keepdims: bool) -> Value:
        return values.reshape(values.reduce(function, x, normalize_axes(axis, len(x.shape))), site.result.shape)

    RULES[name] = lower


_register_reduction("sum", "add")
_register_reduction("max", "maximum")
_register_reduction("min", "minimum")


@rule("sum_like")
def _sum_like(site: Site, x: Value, like: Value) -> Value:
    padded = (1,) * (len(x.shape) - len(like.shape)) + like.shape
    axes = [axis for axis, extent in enumerate(padded) if assumptions.stretches(extent, x.shape[axis])]
    return values.reshape(values.reduce("add", x, axes), like.shape)


@rule("argmax")
def _argmax(site: Site, x: Value, axis: int | None, keepdims: bool) -> Value:
    x, axis = (values.reshape(x, (x.size,)), 0) if axis is None else (x, axis % len(x.shape))

    def over_x(function: str, *operands: Value, dtype: dtypes.DType = dtypes.BOOL) -> Value:
        return values.elementwise(function, operands, dtype, x.shape)

    wins = over_x(
        "logical_or",
        over_x("equal", x, values.reduce("maximum", x, [axis])),
        over_x("logical_not", over_x("equal", x, x)),
    )
    never = _scalar(dtypes.highest(dtypes.INT64), dtypes.INT64)
    candidates = over_x("where", wins, positions(x.shape, axis), never, dtype=dtypes.INT64)
    return values.reshape(values.reduce("minimum", candidates, [axis]), site.result.shape)


@rule("matmul")
def _matmul(site: Site, x: Value, y: Value) -> Value:
    return lower_matmul(site, x, y, lambda left, right, batch: products.matmul(left, right, batch, site.tiling))


def lower_matmul(site: Site, x: Value, y: Value, multiply: Callable[[Value, Value, values.Shape], Value]) -> Value:
    """`multiply` gets operands of rank 2 or more, and the shape that their leading axes broadcast to."""
    batch = site.result.shape[: max(len(x.shape), len(y.shape), 2) - 2]
    x = values.reshape(x, (1, *x.shape)) if len(x.shape) == 1 else x
    y = values.reshape(y, (*y.shape, 1)) if len(y.shape) == 1 else y
    return values.reshape(multiply(x, y, batch), site.result.shape)


@rule("slice")
@in_operands_order
def _slice(site: Site, x: Value, starts: Value, stops: Value, **where: Any) -> Value:
    taken = tuple(spans(*site.types, **where))

    def locate(index: Index) -> tuple[Index, Bounds]:
        return tuple(span.start + span.step * position for span, position in zip(taken, index, strict=True)), ()

    return values.view(x, site.result.shape, ("slice", taken), locate)


def _undo_stride(distance: Size, stride: int, count: Size) -> tuple[Size, Bounds]:
    """Which of `count` steps of `stride` covers `distance`, if one does."""
    steps = sizes.floordiv(distance, stride)
    return steps, ((steps, count), (distance - steps * stride, 1))


@rule("unslice")
@in_operands_order
def _unslice(site: Site, x: Value, like: Value, starts: Value, stops: Value, **where: Any) -> Value:
    taken = tuple(spans(*site.types[1:], **where))

    def locate(index: Index) -> tuple[Index, Bounds]:
        found = [
            _undo_stride((position - span.start) * (1 if span.step > 0 else -1), abs(span.step), span.length)
            for span, position in zip(taken, index, strict=True)
        ]
        return tuple(steps for steps, _ in found), tuple(bound for _, bounds in found for bound in bounds)

    return values.view(x, like.shape, ("unslice", taken), locate)


@rule("concatenate")
@in_operands_order
def _concatenate(site: Site, tensors: Sequence[Value], axis: int) -> Value:
    axis %= site.result.ndim

    def join(parts: Sequence[Value], cost: Cost) -> Value:
        def element(read: Read, index: Index) -> Expr:
            expr: Expr = Const(site.result.dtype, 0)
            position = index[axis]
            for part in parts:
                expr = guarded(
                    ((position, part.shape[axis]),), read(part, (*index[:axis], position, *index[axis + 1 :])), expr
                )
                position -= part.shape[axis]
            return expr

        shape = (*site.result.shape[:axis], sum(part.shape[axis] for part in parts), *site.result.shape[axis + 1 :])
        return Value(site.result.dtype, shape, tuple(parts), element, cost, "moved")

    while len(tensors) > _WIDEST_JOIN:  # each element tests every part
        tensors = [join(tensors[at : at + _WIDEST_JOIN], Cost.STORED) for at in range(0, len(tensors), _WIDEST_JOIN)]
    return join(tensors, Cost.COSTLY)


def checked_indices(site: Site, indices: Value, extent: Size, from_end: bool) -> Value:
    key = ("checked", extent, from_end)
    if key not in indices.derived:
        indices.derived[key] = Value(
            dtypes.INT64, indices.shape, (indices,), plan=IndexCheck(extent, from_end, site.node)
        )
    return indices.derived[key]


@rule("check_indices")
def _check_indices(site: Site, indices: Value, like: Value, axis: int) -> Value:
    return _map("cast", site, checked_indices(site, indices, like.shape[axis], from_end=False))


def loaded_index(read: Read, checked: Value, index: Index) -> Size:
    load = read(checked, index)
    assert isinstance(load, Load)
    return LoadedIndex(load.buffer, load.offset).size()


@rule("take")
@in_operands_order
def _take(site: Site, x: Value, indices: Value, axis: int) -> Value:
    axis %= len(x.shape)
    extent, known = x.shape[axis], site.types[1].contents
    if known is not None and not indices.shape:
        position = known[0] if assumptions.is_nonnegative(known[0]) else known[0] + extent
        if not (assumptions.is_nonnegative(position) and assumptions.is_nonnegative(extent - 1 - position)):
            raise out_of_range(assumptions.fixed(known[0]), assumptions.fixed(extent), from_end=True)
        return values.view(
            x, site.result.shape, ("pick", (axis, position)), lambda i: ((*i[:axis], position, *i[axis:]), ())
        )
    checked, end = checked_indices(site, indices, extent, from_end=True), axis + len(indices.shape)

    def element(read: Read, index: Index) -> Expr:
        return read(x, (*index[:axis], loaded_index(read, checked, index[axis:end]), *index[end:]))

    return Value(x.dtype, site.result.shape, (x, checked), element, Cost.COSTLY, "repeated")


def _padded(x: Value, axes: Sequence[Sweep], fill: float) -> Value:
    """With the padding in memory, a whole row of a window is one run, however few the channels."""

    def locate(index: Index) -> tuple[Index, Bounds]:
        spatial = [position - axis.before for position, axis in zip(index[1:-1], axes, strict=True)]
        return (index[0], *spatial, index[-1]), tuple(zip(spatial, x.shape[1:-1], strict=True))

    extents = [extent + axis.before + axis.after for extent, axis in zip(x.shape[1:-1], axes, strict=True)]
    name = ("margins", (tuple(axes), fill))
    framed = values.view(x, (x.shape[0], *extents, x.shape[-1]), name, locate, fill=fill_value(fill, x.dtype))
    return framed.derived.setdefault("copy", values.copy(framed))


@rule("windows")
def _windows(site: Site, x: Value, fill: float, **geometry: Any) -> Value:
    axes = tuple(sweeps(x.shape, **geometry))

    def locate(index: Index) -> tuple[Index, Bounds]:
        places, taps = index[1 : 1 + len(axes)], index[1 + len(axes) : -1]
        spatial = [
            place * axis.stride + tap * axis.dilation - axis.before
            for axis, place, tap in zip(axes, places, taps, strict=True)
        ]
        padded = [axis.before != 0 or axis.after != 0 or geometry["ceil_mode"] for axis in axes]
        bounds = tuple(
            bound for bound, needed in zip(zip(spatial, x.shape[1:-1], strict=True), padded, strict=True) if needed
        )
        return (index[0], *spatial, index[-1]), bounds

    if all((axis.taps, axis.stride, axis.before, axis.after) == (1, 1, 0, 0) for axis in axes):
        return values.reshape(x, site.result.shape)
    x = values.adjacent(x)
    if (
        isinstance(x.shape[-1], int)
        and x.shape[-1] <= _FEW_CHANNELS
        and not geometry["ceil_mode"]
        and any(axis.before != 0 or axis.after != 0 for axis in axes)
    ):
        x = _padded(x, axes, fill)
        axes = tuple(axis._replace(before=0, after=0) for axis in axes)
    return values.view(
        x, site.result.shape, ("windows", (axes, fill)), locate, repeats=True, fill=fill_value(fill, x.dtype)
    )


@rule("overlap_add")
def _overlap_add(site: Site, x: Value, like: Value, **geometry: Any) -> Value:
    axes = sweeps(like.shape, **geometry)
    if all((axis.taps, axis.stride, axis.before, axis.after) == (1, 1, 0, 0) for axis in axes):
        return values.reshape(x, like.shape)
    taps = tuple(Counter(f"r{number}", axis.taps) for number, axis in enumerate(axes))

    def element(read: Read, index: Index) -> Expr:
        found = [
            _undo_stride(position + axis.before - tap.size() * axis.dilation, axis.stride, axis.places)
            for axis, position, tap in zip(axes, index[1:-1], taps, strict=True)
        ]
        term = read(x, (index[0], *(place for place, _ in found), *(tap.size() for tap in taps), index[-1]))
        return Reduce(
            x.dtype, "add", taps, guarded(tuple(b for _, bounds in found for b in bounds), term, Const(x.dtype, 0))
        )

    return Value(x.dtype, like.shape, (x,), element, access="moved")
