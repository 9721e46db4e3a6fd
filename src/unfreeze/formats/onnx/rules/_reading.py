"""Ways to read a node that the rules of several network layers share."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.variable import Variable, type_of
from unfreeze.formats.importing.constants import NotConstantError, constant_list
from unfreeze.formats.importing.conversions import as_dtype, choice
from unfreeze.formats.onnx.import_rules import RULES, Source, rule

T = TypeVar("T")
MICROSOFT = "com.microsoft"
fused = functools.partial(rule, domain=MICROSOFT)


def standard(node: Source, op_type: str, *inputs: Any, opset: int = 21, **attributes: Any) -> Any:
    """What a standard op gives, as a step of `node`. An attribute that is None is left out."""
    given = {name: value for name, value in attributes.items() if value is not None}
    step = Source(node.scope, "", op_type, given, ["result"])
    step.opset = opset
    return step.apply(RULES["", op_type], inputs)


def refuse(**inputs: Any) -> None:
    if given := [name for name, item in inputs.items() if item is not None]:
        raise NotImplementedError(f"the inputs {given} are not supported")


def require_defaults(node: Source, **defaults: Any) -> None:
    for name, default in defaults.items():
        if node.get(name, default) != default:
            raise NotImplementedError(f"only {name} = {default!r} is supported")


def plus(x: Any, bias: Any) -> Any:
    return x if bias is None else x + bias


def one_of(node: Source, name: str, meanings: Mapping[Any, T]) -> T:
    """What the value of an attribute stands for. The first entry is the default."""
    return choice(node, name, meanings, next(iter(meanings)))


def known_list(operand: Variable) -> Any:
    """The operand as a flat list if it is a constant, or else None."""
    try:
        return constant_list(operand)
    except NotConstantError:
        return None


def widest(*operands: Variable | None) -> DType:
    """The float dtype to compute in, for operands that may differ."""
    found = {operand.dtype for operand in operands if operand is not None}
    return found.pop() if len(found) == 1 else dtypes.FLOAT64 if dtypes.FLOAT64 in found else dtypes.FLOAT32


def all_as(dtype: Any, *operands: Variable | None) -> list[Any]:
    return [None if operand is None else as_dtype(operand, dtype) for operand in operands]


def paired_pads(pads: Sequence[int] | None) -> Any:
    """ONNX lists all the beginnings, and then all the ends."""
    return list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True)) if pads else 0


def sliding(node: Source) -> dict[str, Any]:
    """The strides, dilations and padding of a convolution or pooling."""
    explicit = paired_pads(node.get("pads"))
    modes = {"NOTSET": explicit, "": explicit, "VALID": 0, "SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
    return {
        "strides": node.get("strides") or 1,
        "dilations": node.get("dilations") or 1,
        "padding": one_of(node, "auto_pad", modes),
    }


def pooling(node: Source) -> dict[str, Any]:
    return {"window": node.require("kernel_shape"), "ceil_mode": bool(node.get("ceil_mode", 0)), **sliding(node)}


def convolving(node: Source, weight: Variable) -> dict[str, Any]:
    """The attributes of a convolution with `weight`."""
    window = node.get("kernel_shape")
    if window and (static := type_of(weight).static_shape) and tuple(window) != static[2:]:
        raise ValueError(f"expected kernel_shape to match the weight's shape {static}, got {window}")
    return {"groups": node.get("group", 1), **sliding(node)}


def filled(inputs: Sequence[Any], least: int, most: int) -> list[Any]:
    """A long list of inputs, with None for those left out at the end."""
    if not least <= len(inputs) <= most:
        raise ValueError(f"expected from {least} to {most} inputs, got {len(inputs)}")
    return [*inputs, *[None] * (most - len(inputs))]


def unpacked(packed: Any, bits: int) -> Any:
    """The fields along the last axis of bytes whose shape need not be fixed. A byte holds its lowest field first."""
    if bits not in (2, 4, 8):
        raise NotImplementedError(f"only fields of 2, 4 or 8 bits are supported, got {bits}")
    fields = ops.bitwise_and(ops.right_shift(packed[..., None], np.arange(0, 8, bits, dtype=np.uint8)), 2**bits - 1)
    return ops.reshape(fields, [ops.shape(packed)[:-1], ops.size(packed, -1) * (8 // bits)])
