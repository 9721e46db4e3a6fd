"""The floats that integer tensors stand for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from unfreeze._util.errors import GraphError
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Node, Variable, array_of, is_stored, producer
from unfreeze.ops.quantized.masters import trained
from unfreeze.ops.quantized.quantization import (
    KEEPS_LEVELS,
    dequantize,
    differentiable,
    dynamic_quantize,
    quantize,
    straight_through,
    unpack_fields,
)
from unfreeze.passes.matching import readers_of, source_of


def real(variable: Variable) -> Variable:
    """The float that a quantised tensor stands for, with its gradient. A float gives itself."""
    if not isinstance(variable, Variable):
        raise GraphError(f"expected a variable, such as graph.outputs[0], got {variable!r}")
    if dtypes.is_float(variable.dtype) and variable.dtype.itemsize > 1:
        return variable
    for node, operand in readers_of(variable, (straight_through, trained, unpack_fields)):
        if node.op is dequantize and node.inputs[0] is operand and node.operands[1] is not None:
            return node.outputs[0]
    if (found := _quantizer(variable)) is None:
        raise GraphError(f"expected a quantised tensor, but no node gives {variable!r} a scale")
    node, is_in_place = found
    scale, zero = node.outputs[1:3] if node.op is dynamic_quantize else node.operands[1:]
    layout = {key: node.attributes[key] for key in ("axis", "block_size") if key in node.attributes}
    if not is_in_place and any(size != 1 for size in scale.shape or ()):
        raise GraphError(f"the elements of {variable!r} were moved away from their scales; take a tensor before that")
    result: Variable = dequantize(differentiable(variable), scale, zero, dtype=dtypes.FLOAT32, **layout)
    return result


def _quantizer(x: Variable) -> tuple[Node, bool] | None:
    """The node that made these levels or reads them later, and whether no op moves them in between."""
    source = source_of(x, KEEPS_LEVELS)
    if (node := producer(source)) is not None and node.op in (quantize, dynamic_quantize) and node.outputs[0] is source:
        return node, source is x
    for reader, operand in readers_of(source, (KEEPS_LEVELS, straight_through)):
        if reader.op is dequantize and reader.inputs[0] is operand and reader.operands[1] is not None:
            return reader, False
    return None


class Levels(NamedTuple):
    """How a quantised input or output stands for real numbers."""

    scale: float
    zero: float
    dtype: dtypes.DType

    @property
    def span(self) -> tuple[float, float]:
        low, high = dtypes.integer_limits(self.dtype)
        return (low - self.zero) * self.scale, (high - self.zero) * self.scale

    def of(self, reals: Array) -> Array:
        levels: Array = np.clip(np.rint(reals / self.scale) + self.zero, *dtypes.integer_limits(self.dtype))
        return levels.astype(self.dtype)

    def reals(self, levels: Array) -> Array:
        return (levels.astype(np.float32) - self.zero) * self.scale


def levels_of(x: Variable) -> Levels | None:
    """None unless `x` is quantised, with a single stored scale."""
    if x.dtype.kind not in "iu" or x.dtype.itemsize > 2 or (found := _quantizer(x)) is None:
        return None
    settings = found[0].operands[1:]
    if found[0].op is dynamic_quantize or not all(is_stored(item) for item in settings if item is not None):
        return None
    scale, zero = (np.zeros(1) if item is None else array_of(item) for item in settings)
    return Levels(float(scale.item()), float(zero.item()), x.dtype) if scale.size == zero.size == 1 else None
