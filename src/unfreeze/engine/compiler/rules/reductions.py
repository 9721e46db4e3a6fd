"""Rules for reductions."""

from __future__ import annotations

import functools
from typing import Any, Literal

import numpy as np

from unfreeze.core import assumptions, dtypes
from unfreeze.core.types import normalize_axes
from unfreeze.engine.compiler.ir import values
from unfreeze.engine.compiler.ir.loops import Reducer
from unfreeze.engine.compiler.ir.plans import Running
from unfreeze.engine.compiler.ir.values import Value
from unfreeze.engine.compiler.rules import rewrites
from unfreeze.engine.compiler.rules.movement import positions
from unfreeze.engine.compiler.rules.registry import Site, rule


def _reduction(function: Reducer, site: Site, x: Value, axis: Any, keepdims: bool) -> Value:
    return values.reshape(rewrites.reduce(function, x, normalize_axes(axis, len(x.shape))), site.result.shape)


rule("sum")(functools.partial(_reduction, "add"))
rule("max")(functools.partial(_reduction, "maximum"))
rule("min")(functools.partial(_reduction, "minimum"))


def _running(function: Literal["add", "multiply"], site: Site, x: Value, axis: int, **order: bool) -> Value:
    plan = Running(function, axis % len(x.shape), **order)
    return Value(x.dtype, x.shape, (x,), access="moved", plan=plan)


rule("cumsum")(functools.partial(_running, "add"))
rule("cumprod")(functools.partial(_running, "multiply"))


@rule("sum_like")
def _sum_like(site: Site, x: Value, like: Value) -> Value:
    padded = (1,) * (len(x.shape) - len(like.shape)) + like.shape
    axes = [axis for axis, extent in enumerate(padded) if assumptions.stretches(extent, x.shape[axis])]
    return values.reshape(rewrites.reduce("add", x, axes), like.shape)


@rule("argmax")
def _argmax(site: Site, x: Value, axis: int | None, keepdims: bool) -> Value:
    x, axis = (values.reshape(x, (x.size,)), 0) if axis is None else (x, axis % len(x.shape))

    def over_x(function: str, *operands: Value, dtype: dtypes.DType = dtypes.BOOL) -> Value:
        return rewrites.elementwise(function, operands, dtype, x.shape)

    wins = over_x(
        "logical_or",
        over_x("equal", x, rewrites.reduce("maximum", x, [axis])),
        over_x("logical_not", over_x("equal", x, x)),
    )
    never = values.constant(np.array(dtypes.highest(dtypes.INT64), dtypes.INT64))
    candidates = over_x("where", wins, positions(x.shape, axis), never, dtype=dtypes.INT64)
    return values.reshape(rewrites.reduce("minimum", candidates, [axis]), site.result.shape)
