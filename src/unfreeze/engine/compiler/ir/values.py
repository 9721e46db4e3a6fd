"""Lowered tensors. Each is a shape and a function from index to element, so inlining is fusion and views are free."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from unfreeze.core import assumptions, dtypes, sizes
from unfreeze.core.dtypes import Array, DType
from unfreeze.core.sizes import Size
from unfreeze.core.variable import Node
from unfreeze.engine.compiler.ir import ranges
from unfreeze.engine.compiler.ir.loops import (
    Apply,
    Bounds,
    Buffer,
    Const,
    Counter,
    Expr,
    Index,
    Load,
    LoadedIndex,
    Reduce,
    Reducer,
    flat_offset,
    guarded,
    unflatten,
)
from unfreeze.engine.compiler.ir.references import derive
from unfreeze.engine.compiler.ir.scalar_math import C_LIBRARY

Shape: TypeAlias = tuple[Size, ...]
Read: TypeAlias = Callable[["Value", Index], Expr]
Element: TypeAlias = Callable[[Read, Index], Expr]

_CHEAP_FUNCTIONS = {
    "add",
    "subtract",
    "multiply",
    "divide",
    "negative",
    "cast",
    "greater",
    "greater_equal",
    "equal",
    "logical_not",
}
_WITHOUT_FILL = ("reshape", "transpose", "broadcast", "slice", "pick")
_serials = itertools.count()
current_node: ContextVar[Node | None] = ContextVar("current_node", default=None)
"""The user's node that is being lowered, which profiles name."""


class Cost(enum.Enum):
    """When a value gets memory of its own."""

    FREE = enum.auto()
    """Only where a consumer needs an address."""
    CHEAP = enum.auto()
    """Also where one consumer would compute each element many times."""
    COSTLY = enum.auto()
    """Also where it has several consumers."""
    STORED = enum.auto()
    """Always."""


class Plan:
    """How to compute a value as a whole, in a step of its own. Back ends have a kernel for each kind."""

    kind: ClassVar[str]
    """What profiles call the step."""
    needs_addresses: ClassVar[bool] = False
    """Whether the inputs must be in memory, and cannot be inlined."""
    can_fail: ClassVar[bool] = False
    """If so, it runs before any parameter is updated."""

    @property
    def operations(self) -> Size:
        """The multiplications and additions of a product."""
        return 0


class Encoded(NamedTuple):
    """Stands for `(levels - zero) * scale`. All have one rank, and the settings broadcast to the levels."""

    levels: Value
    scale: Value | None = None
    zero: Value | None = None

    def map(self, function: Callable[[Value], Value]) -> Encoded:
        return Encoded(function(self.levels), self.scale and function(self.scale), self.zero and function(self.zero))

    def only_zero(self) -> Any:
        """The zero point if it is one known number, and otherwise None."""
        return self.levels.dtype.type(0) if self.zero is None else uniform_value(self.zero)

    def is_even_along(self, *axes: int) -> bool:
        return all(setting.shape[axis] == 1 for setting in (self.scale, self.zero) if setting for axis in axes)


@dataclass(eq=False)
class Value:
    dtype: DType
    shape: Shape
    inputs: tuple[Value, ...] = ()
    element: Element | None = None
    """None for a leaf, which has a `buffer`, and for a value with a `plan` of its own."""
    cost: Cost = Cost.STORED
    access: Literal["same", "moved", "repeated"] = "same"
    """Whether an element reads its inputs at its own index, at another, or where other elements read too."""
    reduces_rows: bool = False
    starts_group: bool = False
    is_stack: bool = False
    """Whether it is an input whose entries along the first axis may be given to kernels as buffers."""
    is_invariant: bool = False
    """Whether it is an input of a loop's body that is the same in each iteration."""
    buffer: Buffer | None = None
    constant: Array | None = None
    plan: Plan | None = None
    encoded: Encoded | None = None
    """Set if the value only decodes a narrow one."""
    view: tuple[str, Any] | None = None
    """What a view of one input does, for the rewrites that look through it."""
    transposed: Callable[[], Value] | None = None
    """Computes the value with its last two axes swapped, where that is as cheap as the value."""
    range: ranges.Range | None = None
    derived: dict[Hashable, Value] = field(default_factory=dict)
    serial: int = field(default_factory=lambda: next(_serials))
    origin: Node | None = field(default_factory=lambda: current_node.get())

    @property
    def size(self) -> Size:
        return sizes.product(self.shape)

    def source(self, view: str) -> Value | None:
        return self.inputs[0] if self.view and self.view[0] == view else None


def loaded_index(read: Read, checked: Value, index: Index) -> Size:
    load = read(checked, index)
    assert isinstance(load, Load)
    return LoadedIndex(load.buffer, load.offset).size()


def has_arithmetic(dtype: DType) -> bool:
    return dtype.kind in "biu" or dtype in (dtypes.FLOAT32, dtypes.FLOAT64)


def leaf(buffer: Buffer) -> Value:
    return Value(buffer.dtype, buffer.shape, buffer=buffer)


def constant(array: Array) -> Value:
    known = ranges.of_array(array)
    if array.size == 1 and has_arithmetic(array.dtype):
        scalar = Const(array.dtype, array.flat[0])
        return Value(array.dtype, array.shape, (), lambda read, index: scalar, Cost.FREE, constant=array, range=known)
    return Value(
        array.dtype, array.shape, buffer=Buffer(array.dtype, array.shape, "array", array), constant=array, range=known
    )


def uniform_value(x: Value) -> Any:
    """The one number that fills `x`, or None."""
    while x.view and x.view[0] in ("broadcast", "reshape", "transpose"):
        x = x.inputs[0]
    return x.constant.flat[0] if x.constant is not None and x.constant.size == 1 else None


def view(
    x: Value,
    shape: Sequence[Size],
    name: tuple[str, Hashable],
    locate: Callable[[Index], tuple[Index, Bounds]],
    *,
    repeats: bool = False,
    fill: Any = 0,
) -> Value:
    """Element `i` is `x` at `locate(i)`, or `fill` where the bounds that come with that fail."""

    def element(read: Read, index: Index) -> Expr:
        source, bounds = locate(index)
        return guarded(bounds, read(x, source), Const(x.dtype, fill))

    key = (name, tuple(shape))
    if key not in x.derived:
        x.derived[key] = Value(
            x.dtype, tuple(shape), (x,), element, Cost.FREE, "repeated" if repeats else "moved", view=name
        )
        x.derived[key].range = x.range if name[0] in _WITHOUT_FILL else None
    return x.derived[key]


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    x, shape = x.source("reshape") or x, tuple(shape)
    if x.shape == shape:
        return x
    if x.constant is not None and all(isinstance(extent, int) for extent in shape):
        return constant(derive(np.reshape, x.constant, shape))
    runs = _matching_runs(x.shape, shape)

    def locate(index: Index) -> tuple[Index, Bounds]:
        source: list[Size] = [0] * len(x.shape)
        for old, new in runs:
            offset = flat_offset([index[axis] for axis in new], [shape[axis] for axis in new])
            for axis, position in zip(old, unflatten(offset, [x.shape[axis] for axis in old]), strict=True):
                source[axis] = position
        return tuple(source), ()

    return view(x, shape, ("reshape", None), locate)


def _matching_runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Cuts both shapes into runs of axes with equal products, so that no index is divided needlessly."""

    def tails(shape: Shape) -> dict[int, Size]:
        return {axis: sizes.product(shape[axis:]) for axis, extent in enumerate(shape) if extent != 1}

    old_tails, new_tails = tails(old), tails(new)
    shared = set(list(old_tails.values())[1:]) & set(list(new_tails.values())[1:]) - {0}

    def runs(tail_of: dict[int, Size]) -> list[list[int]]:
        result: list[list[int]] = [[]]
        for axis, tail in tail_of.items():
            if tail in shared:
                result.append([])
            result[-1].append(axis)
        return result

    return list(zip(runs(old_tails), runs(new_tails), strict=True))


def transpose(x: Value, order: Sequence[int]) -> Value:
    order = tuple(order)
    if (source := x.source("transpose")) and (earlier := x.view):
        x, order = source, tuple(earlier[1][axis] for axis in order)
    shape = [x.shape[axis] for axis in order]
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    if x.constant is not None:
        return constant(derive(np.transpose, x.constant, order))
    if x.transposed is not None and order[-1] == len(order) - 2:
        x.derived["transposed"] = x.derived.get("transposed") or x.transposed()
        x.derived["transposed"].transposed = lambda: x
        swapped = {len(order) - 2: len(order) - 1, len(order) - 1: len(order) - 2}
        return transpose(x.derived["transposed"], [swapped.get(axis, axis) for axis in order])
    inverse = np.argsort(order).tolist()
    return view(x, shape, ("transpose", order), lambda index: (tuple(index[axis] for axis in inverse), ()))


def broadcast(x: Value, shape: Sequence[Size]) -> Value:
    added = len(shape) - len(x.shape)
    stretched = [assumptions.stretches(extent, target) for extent, target in zip(x.shape, shape[added:], strict=True)]
    if not any(stretched) and all(extent == 1 for extent in shape[:added]):
        return x if not added else reshape(x, (*shape[:added], *x.shape))

    def locate(index: Index) -> tuple[Index, Bounds]:
        return tuple(0 if repeat else position for position, repeat in zip(index[added:], stretched, strict=True)), ()

    return view(x, shape, ("broadcast", None), locate, repeats=True)


def copy(x: Value) -> Value:
    return Value(x.dtype, x.shape, (x,), lambda read, index: read(x, index), range=x.range)


def adjacent(x: Value) -> Value:
    """`x` with its last axis side by side in memory, for a consumer that reads each element many times."""
    under = x
    while under.view and not under.source("transpose"):
        under = under.inputs[0]
    return x.derived.setdefault("adjacent", copy(x)) if under.view else x


def _is_strided(x: Value) -> bool:
    """Whether `x` shows a transpose that moves the last axis, perhaps with axes of size 1 added."""
    under = x.source("reshape") or x
    is_moved = under.view is not None and under.view[0] == "transpose" and under.view[1][-1] != len(under.shape) - 1
    return is_moved and x.shape[-1:] == under.shape[-1:] != (1,)


def is_varying(x: Value) -> bool:
    while x.view:
        x = x.inputs[0]
    return x.size != 1


def elementwise(function: str, operands: Sequence[Value], dtype: DType, shape: Shape) -> Value:
    inputs = tuple(
        broadcast(adjacent(x) if x.size != sizes.product(shape) and _is_strided(x) else x, shape) for x in operands
    )
    cheap = function in _CHEAP_FUNCTIONS and len({x for x in operands if is_varying(x)}) <= 1
    cost = Cost.CHEAP if cheap else Cost.COSTLY
    if sizes.product(shape) == 1:  # LLVM lifts its arithmetic out of a loop, but not a call
        cost = Cost.CHEAP if function in C_LIBRARY else Cost.FREE

    def element(read: Read, index: Index) -> Expr:
        return Apply(dtype, function, tuple(read(x, index) for x in inputs))

    known = ranges.of_result(function, [x.range or ranges.of_dtype(x.dtype) for x in inputs], dtype)
    return Value(dtype, shape, inputs, element, cost, range=known)


def kept_axes(x: Value, reduced: Sequence[int]) -> list[int]:
    return [axis for axis, extent in enumerate(x.shape) if extent != 1 and axis not in reduced]


def reduce(function: Reducer, x: Value, axes: Sequence[int]) -> Value:
    """The reduced axes stay, with size 1."""
    axes = sorted(axis for axis in axes if x.shape[axis] != 1)
    if not axes:
        return x
    kept = kept_axes(x, axes)
    counters = {axis: Counter(f"r{number}", x.shape[axis]) for number, axis in enumerate(axes)}

    def element(read: Read, index: Index) -> Expr:
        source_index = tuple(
            counters[axis].size() if axis in counters else position for axis, position in enumerate(index)
        )
        return Reduce(x.dtype, function, tuple(counters.values()), read(x, source_index))

    shape = tuple(1 if axis in counters else extent for axis, extent in enumerate(x.shape))
    return Value(x.dtype, shape, (x,), element, access="moved", reduces_rows=not kept or axes[-1] > kept[-1])
