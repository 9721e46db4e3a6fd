"""Tensor lists and the nodes of dataflow control. A list op gives a new list instead of changing the old one.

In a file, frames of Switch and merge become `cond` and `while_loop`. Called alone, a dead branch is an empty optional.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core.boxes import Box
from unfreeze.core.dtypes import FLOAT32, as_dtype
from unfreeze.core.variable import Variable, type_of
from unfreeze.formats.samediff.table import D, I, MaybeI, kernel


@kernel("enter", "exit", "loop_cond", "next_iteration", "clone_list")
def forward(x: Variable) -> Any:
    return ops.identity(x)


@kernel("Switch")
def switch(data: Variable, predicate: Variable) -> Any:
    live, dead = ops.make_optional(data), Box(data.dtype, ("optional",), ())
    return ops.cond(ops.cast(predicate, "bool"), lambda: (dead, live), lambda: (live, dead))


@kernel("merge")
def merge(*inputs: Variable | None) -> Any:
    candidates = [item for item in inputs if item is not None]
    if not candidates:
        raise OpError("expected at least one live input")
    first, *others = candidates
    if type_of(first).containers[:1] != ("optional",):
        return ops.identity(first)
    if not others:
        return ops.optional_value(first)
    return ops.cond(ops.optional_has_value(first), lambda: ops.optional_value(first), lambda: merge(*others))


@kernel("While")
def while_(condition: Callable[..., Any], body: Callable[..., Any], *values: Variable) -> Any:
    if not (callable(condition) and callable(body)):
        raise OpError("expected the condition and the body as functions, and then the carried values")
    return ops.while_loop(condition, body, values)


@kernel("create_list")
def create_list(size: Variable | None = None, *, height: I = 0, expandable: I = 1, dtype: D = None) -> Any:
    dtype = FLOAT32 if dtype is None else as_dtype(dtype)
    return Box(dtype, ("list",), (None,) * height) if size is None else ops.empty_list(np.zeros((), dtype), size)


def _index(operand: Variable | None, argument: int | None) -> Any:
    if operand is None and argument is None:
        raise OpError("expected an index, as an input or as an integer argument")
    return argument if operand is None else operand


@kernel("read_list")
def read_list(items: Variable, position: Variable | None = None, *, index: MaybeI = None) -> Any:
    return ops.list_get(items, _index(position, index))


@kernel("write_list")
def write_list(items: Variable, first: Variable, second: Variable | None = None, *, index: MaybeI = None) -> Any:
    position, item = (None, first) if second is None else (first, second)
    return ops.list_set(items, _index(position, index), item)


@kernel("size_list")
def size_list(items: Variable) -> Any:
    return ops.cast(ops.list_length(items), "int32")


@kernel("stack_list")
def stack_list(items: Variable) -> Any:
    return ops.list_stack(items)


@kernel("unstack_list")
def unstack_list(items: Variable, x: Variable) -> Any:
    return ops.list_put(items, ops.iota(ops.size(x, 0)), ops.list_unstack(x))


@kernel("gather_list")
def gather_list(items: Variable, indices: Variable) -> Any:
    return ops.list_stack(ops.list_take(items, indices))


@kernel("scatter_list")
def scatter_list(items: Variable, indices: Variable, x: Variable) -> Any:
    return ops.list_put(items, indices, ops.list_unstack(x))


@kernel("split_list")
def split_list(items: Variable, x: Variable, lengths: Variable) -> Any:
    return ops.list_put(items, ops.iota(ops.size(lengths)), ops.list_split(x, lengths))
