"""Layers that make one tensor of several. Keras 3 changed what they do with masks."""

from __future__ import annotations

import functools
import operator
import string
from typing import Any

from unfreeze import ops
from unfreeze.core.types import normalize_axis
from unfreeze.core.variable import rank
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.layers.normalization import unit_length
from unfreeze.formats.keras.rules import rule

_PAIRWISE: dict[str, Any] = {
    "Add": ops.add,
    "Subtract": ops.subtract,
    "Multiply": ops.multiply,
    "Average": ops.add,
    "Maximum": ops.maximum,
    "Minimum": ops.minimum,
}
_OLD_MODES = {"sum": "Add", "mul": "Multiply", "ave": "Average", "max": "Maximum"}


def _merged_mask(call: Call) -> Any:
    present = [mask for mask in call.masks if mask is not None]
    if call.major < 3:
        return functools.reduce(operator.and_, present) if present else None
    return functools.reduce(operator.or_, present) if len(present) == len(call.masks) else None


def _leaving_out_masked(kind: str, tensors: list[Any], masks: list[Any]) -> Any:
    """In Keras 3, a masked value takes no part in a product or an extreme."""
    masks = [None if mask is None else ops.expand_dims(mask, -1) for mask in masks]
    if kind == "Multiply":
        factors = (x if mask is None else ops.where(mask, x, 1) for x, mask in zip(tensors, masks, strict=True))
        product = functools.reduce(ops.multiply, factors)
        is_whole = any(mask is None for mask in masks)
        return product if is_whole else ops.where(functools.reduce(operator.or_, masks), product, 0)
    result, counts = tensors[0], masks[0]
    for x, mask in zip(tensors[1:], masks[1:], strict=True):
        x = x if mask is None else ops.where(mask, x, result)
        result = _PAIRWISE[kind](result if counts is None else ops.where(counts, result, x), x)
        counts = None if counts is None or mask is None else counts | mask
    return result


@rule(*_PAIRWISE)
def elementwise(call: Call, tensors: list[Any], kind: str = "") -> Any:
    kind, widest = kind or call.layer.kind, max(map(rank, tensors))
    tensors = [x if rank(x) == widest else ops.expand_dims(x, range(1, 1 + widest - rank(x))) for x in tensors]
    if len({x.dtype for x in tensors}) > 1:
        tensors = list(map(call.floats, tensors))
    if call.major == 3 and kind in ("Multiply", "Maximum", "Minimum") and any(m is not None for m in call.masks):
        y = _leaving_out_masked(kind, tensors, call.masks)
    else:
        y = functools.reduce(_PAIRWISE[kind], tensors)
    return call.with_mask(y / len(tensors) if kind == "Average" else y, _merged_mask(call))


@rule("Concatenate")
def concatenate(call: Call, tensors: Any) -> Any:
    tensors = tensors if isinstance(tensors, list) else [tensors]
    axis = call.get("axis", call.get("concat_axis", -1))
    y = ops.concatenate(list(map(call.floats, tensors)) if len({x.dtype for x in tensors}) > 1 else tensors, axis)
    if all(mask is None for mask in call.masks):
        return y
    masks = []
    for x, mask in zip(tensors, call.masks, strict=True):
        if mask is None:
            mask = ops.ones(ops.shape(x)[:-1], "bool")
        masks.append(ops.expand_dims(mask, -1) if rank(mask) < rank(x) else mask)
    return call.with_mask(y, (ops.any if call.major == 3 else ops.all)(ops.concatenate(masks, axis), -1))


def _dot(x: Any, y: Any, axes: Any, normalizes: bool) -> Any:
    left, right = axes if isinstance(axes, list) else (axes, axes)
    left, right = normalize_axis(left, rank(x)), normalize_axis(right, rank(y))
    if normalizes:
        x, y = unit_length(x, left), unit_length(y, right)
    first, second = (
        ["b", *letters[: rank(item) - 1]] for item, letters in ((x, "cdefgh"), (y, string.ascii_uppercase))
    )
    first[left] = second[right] = "z"
    kept = "".join([*first, *second[1:]]).replace("z", "")
    product = ops.einsum(f"{''.join(first)},{''.join(second)}->{kept}", x, y)
    return ops.expand_dims(product, 1) if rank(product) == 1 else product


@rule("Dot")
def dot(call: Call, tensors: list[Any]) -> Any:
    x, y = tensors
    return _dot(x, y, call.require("axes"), bool(call.get("normalize")))


@rule("Merge")
def merge(call: Call, tensors: list[Any]) -> Any:
    """Keras 1 had one layer for them all."""
    call.ignore("concat_axis", "dot_axes", "output_shape", "output_mask", "arguments")
    if (mode := call.require("mode")) == "concat":
        return concatenate(call, tensors)
    if mode in ("dot", "cos"):
        product = _dot(tensors[0], tensors[1], call.require("dot_axes"), mode == "cos")
        return ops.expand_dims(product, 1) if mode == "cos" else product
    if not isinstance(mode, str) or mode not in _OLD_MODES:
        raise NotImplementedError(
            f"its mode is Python code; give its meaning with @unfreeze.keras.register({call.layer.name!r})"
        )
    return elementwise(call, tensors, _OLD_MODES[mode])
