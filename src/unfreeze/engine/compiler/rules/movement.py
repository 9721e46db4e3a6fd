"""Rules for the ops that make, move and pick elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.sizes import Size
from unfreeze.core.types import TensorType
from unfreeze.engine.compiler.ir import ranges, values
from unfreeze.engine.compiler.ir.loops import Apply, Bounds, Buffer, Const, Expr, Index, Position, guarded
from unfreeze.engine.compiler.ir.plans import IndexCheck
from unfreeze.engine.compiler.ir.values import Cost, Read, Value, loaded_index
from unfreeze.engine.compiler.rules.decoding import decoded, even_bytes
from unfreeze.engine.compiler.rules.elementwise import mapped
from unfreeze.engine.compiler.rules.layout import in_operands_order
from unfreeze.engine.compiler.rules.registry import Site, rule
from unfreeze.ops.indexing.indexing import Span, out_of_range, spans
from unfreeze.ops.shapes.shapes import permutation

_WIDEST_JOIN = 16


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
    result = Value(dtypes.INT64, shape, (), lambda read, index: Position(dtypes.INT64, index[axis]), Cost.FREE)
    result.range = ranges.Range(0, shape[axis] - 1)
    return result


def size_table(type: TensorType) -> Value:
    """A small tensor whose elements follow from the sizes of the inputs."""
    contents = type.contents
    assert contents is not None

    def element(read: Read, index: Index) -> Expr:
        expr: Expr = Const(dtypes.INT64, 0)
        for place, size in enumerate(contents):
            expr = guarded(((index[0] - place, 1),), Position(dtypes.INT64, size), expr)
        return Apply(type.dtype, "cast", (expr,))

    known = (
        ranges.of_result("cast", [ranges.Range(contents[0], contents[0])], type.dtype) if len(contents) == 1 else None
    )
    return values.reshape(Value(type.dtype, (len(contents),), (), element, Cost.FREE, range=known), type.shape)


@rule("reshape", "expand_dims", "squeeze", "check_shape", narrow=True)
def _reshape(site: Site, x: Value, *others: Value, **attributes: Any) -> Value:
    return values.reshape(x, site.result.shape)


@rule("transpose", narrow=True)
def _transpose(site: Site, x: Value, axes: Sequence[int] | None) -> Value:
    return values.transpose(x, permutation(axes, len(x.shape)))


@rule("slice", narrow=True)
@in_operands_order
def _slice(site: Site, x: Value, starts: Value, stops: Value, **where: Any) -> Value:
    taken = tuple(spans(*site.types, **where))
    if taken and taken[0].length == 1 and (entry := _entry_of_stack(x, taken[0].start)):
        return _sliced(entry, (taken[0]._replace(start=0), *taken[1:]))
    return _sliced(x, taken)


def _entry_of_stack(x: Value, position: Size) -> Value | None:
    """`x[position : position + 1]` as an input of its own, so that the layers which read one each share kernels."""
    if x.view and (source := x.source("slice")):
        first, *others = x.view[1]
        entry = _entry_of_stack(source, first.start + first.step * position)
        return entry and _sliced(entry, (first._replace(start=0, length=1), *others))
    if not (x.is_stack and x.buffer and len(x.shape) > 2 and isinstance(position, int)):
        return None
    row = Buffer(x.dtype, (1, *x.shape[1:]), "input", row_of=(x.buffer, position))
    return x.derived.setdefault(("entry", position), values.leaf(row))


def _sliced(x: Value, taken: tuple[Span, ...]) -> Value:
    def locate(index: Index) -> tuple[Index, Bounds]:
        return tuple(span.start + span.step * position for span, position in zip(taken, index, strict=True)), ()

    return values.view(x, [span.length for span in taken], ("slice", taken), locate)


def undo_stride(distance: Size, stride: int, count: Size) -> tuple[Size, Bounds]:
    """Which of `count` steps of `stride` covers `distance`, if one does."""
    steps = sizes.floordiv(distance, stride)
    return steps, ((steps, count), (distance - steps * stride, 1))


@rule("unslice")
@in_operands_order
def _unslice(site: Site, x: Value, like: Value, starts: Value, stops: Value, **where: Any) -> Value:
    taken = tuple(spans(*site.types[1:], **where))

    def locate(index: Index) -> tuple[Index, Bounds]:
        found = [
            undo_stride((position - span.start) * (1 if span.step > 0 else -1), abs(span.step), span.length)
            for span, position in zip(taken, index, strict=True)
        ]
        return tuple(steps for steps, _ in found), tuple(bound for _, bounds in found for bound in bounds)

    return values.view(x, like.shape, ("unslice", taken), locate)


@rule("concatenate", narrow=True)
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


def _from_front(site: Site, indices: Value, extent: Size, from_end: bool) -> Value:
    """As int64 positions, which are checked unless they are known to be in range."""
    known = indices.range or ranges.of_dtype(indices.dtype)
    if known and sizes.is_nonnegative(known.low) and assumptions.is_nonnegative(extent - 1 - known.high):
        if indices.dtype == dtypes.INT64:
            return indices
        return indices.derived.setdefault("wide", values.elementwise("cast", [indices], dtypes.INT64, indices.shape))
    plan, inside = IndexCheck(extent, from_end, site.node), ranges.Range(0, extent - 1)
    checked = Value(dtypes.INT64, indices.shape, (indices,), plan=plan, range=inside)
    return indices.derived.setdefault(("checked", extent, from_end), checked)


def checked_indices(site: Site, indices: Value, extent: Size, from_end: bool) -> Value:
    """The positions in memory, where a kernel can take an index from."""
    places = _from_front(site, indices, extent, from_end)
    return places if places.cost is Cost.STORED else places.derived.setdefault("copy", values.copy(places))


def _counts_up(x: Value) -> bool:
    """Whether it is 0, 1, 2 and so on."""
    if len(x.shape) != 1 or x.dtype != dtypes.INT64 or x.range != (0, x.size - 1):
        return False
    return not x.inputs if x.constant is None else np.array_equal(x.constant, np.arange(x.constant.size))


@rule("check_indices")
def _check_indices(site: Site, indices: Value, like: Value, axis: int) -> Value:
    return mapped("cast", site, _from_front(site, indices, like.shape[axis], from_end=False))


@rule("take", narrow=True)
@in_operands_order
def _take(site: Site, x: Value, indices: Value, axis: int) -> Value:
    axis %= len(x.shape)
    extent, known = x.shape[axis], site.types[1].contents
    if known is not None and not indices.shape:
        position = known[0] if assumptions.is_nonnegative(known[0]) else known[0] + extent
        if not (assumptions.is_nonnegative(position) and assumptions.is_nonnegative(extent - 1 - position)):
            raise out_of_range(assumptions.fixed(known[0]), assumptions.fixed(extent), from_end=True)
        if axis == 0 and (entry := _entry_of_stack(x, position)):
            return values.reshape(entry, site.result.shape)
        return values.view(
            x, site.result.shape, ("pick", (axis, position)), lambda i: ((*i[:axis], position, *i[axis:]), ())
        )
    if _counts_up(x):
        return _from_front(site, indices, extent, from_end=True)
    checked, end = checked_indices(site, indices, extent, from_end=True), axis + len(indices.shape)

    def element(read: Read, index: Index) -> Expr:
        return read(x, (*index[:axis], loaded_index(read, checked, index[axis:end]), *index[end:]))

    return Value(x.dtype, site.result.shape, (x, checked), element, Cost.COSTLY, "repeated", range=x.range)


@rule("pad_constant")
def _pad_constant(site: Site, x: Value, before: Value, after: Value, value: Value) -> Value:
    """Zeros around decoded bytes are their zero point, so that the next layer still finds bytes."""
    fill = values.uniform_value(value)
    if fill == 0 and not np.signbit(fill) and (found := even_bytes(x)):
        parts, _, zero = found
        levels = _padded(site, parts.levels, before, after, values.constant(np.array(zero)))
        return decoded(parts._replace(levels=levels), x.dtype)
    return _padded(site, x, before, after, value)


@in_operands_order
def _padded(site: Site, x: Value, before: Value, after: Value, value: Value) -> Value:
    firsts, lasts = site.types[1].entries(), site.types[2].entries()
    padded = [axis for axis in range(len(x.shape)) if (firsts[axis], lasts[axis]) != (0, 0)]
    if not padded:
        return x

    def locate(index: Index) -> tuple[Index, Bounds]:
        source = tuple(position - first for position, first in zip(index, firsts, strict=True))
        return source, tuple((source[axis], x.shape[axis]) for axis in padded)

    if (fill := values.uniform_value(value)) is not None:
        return values.view(x, site.result.shape, ("pad", (firsts, repr(fill))), locate, fill=fill)

    def element(read: Read, index: Index) -> Expr:
        source, bounds = locate(index)
        return guarded(bounds, read(x, source), read(value, ()))

    return Value(x.dtype, site.result.shape, (x, value), element, Cost.COSTLY, "repeated")
