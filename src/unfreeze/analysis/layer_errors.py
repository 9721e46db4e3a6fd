"""How much of a quantised model's error each layer adds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unfreeze.api.graph import Graph, data_of
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.program import Program, value_of
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Variable
from unfreeze.core.walk import nodes_between
from unfreeze.ops.quantized.quantization import dequantize, dynamic_quantize, quantize, straight_through
from unfreeze.passes.matching import made_by
from unfreeze.passes.originals import Pair, originals
from unfreeze.passes.quantized_weights import is_fixed, layers_of, quantized_weights


@dataclass(frozen=True)
class LayerError:
    """What happens if this layer alone is quantised, in its weight and its input. Errors are relative, and squared."""

    layer: str
    """Its name in the float model."""
    weight: str
    output_error: float
    """Of the model's outputs."""
    own_error: float
    """Of the layer's result."""


def is_quantized(graph: GraphData) -> bool:
    return bool(quantized_weights(graph))


def layer_errors(
    floats: Graph, quantized: Graph, feeds: Mapping[Variable, Any], outputs: Sequence[Variable]
) -> list[LayerError]:
    """The worst first. `feeds` and `outputs` are the float model's."""
    outputs = [item for item in outputs if dtypes.is_float(item.dtype)]
    needed = set(nodes_between(feeds, outputs))
    pairs = [pair for pair in originals(data_of(quantized), data_of(floats)) if pair.layer.node in needed]
    if not pairs:
        return []
    exact, found = floats.run(feeds, outputs), []
    for pair in pairs:
        node = pair.layer.node
        known = floats.run(feeds, [*node.inputs, *node.outputs], "reference")
        rounded = _rounded_result(pair, [known[item.name] for item in node.inputs])
        results = floats.run({**feeds, node.outputs[0]: rounded}, outputs, "reference")
        error = float(np.mean([_relative(results[name], array) for name, array in exact.items()]))
        found.append(
            LayerError(pair.layer.name, pair.layer.weight.name, error, _relative(rounded, known[node.outputs[0].name]))
        )
    return sorted(found, key=lambda item: -item.output_error)


def _relative(got: Array, want: Array) -> float:
    got, want = (item[np.isfinite(want)].astype(np.float64) for item in (got, want))
    return float(np.square(got - want).sum() / max(np.square(want).sum(), 1e-300))


def _rounded_result(pair: Pair, inputs: list[Array]) -> Array:
    layer, place = pair.layer, int(not pair.layer.is_embedding)
    weight = pair.weight.real_values().transpose(pair.order).astype(layer.weight.dtype)
    (inputs[place],) = Program([layer.weight], [layer.node.inputs[place]]).evaluate([weight])
    if not layer.is_embedding:
        inputs[0] = _rounded_like(inputs[0], layers_of(pair.weight)[-1].inputs[0])
    operands = (*inputs, *[None] * (len(layer.node.operands) - len(inputs)))
    return layer.node.op.evaluate(operands, layer.node.attributes)[0]


def _rounded_like(x: Array, operand: Variable) -> Array:
    """`x` after the quantiser, if any, that the quantised layer's `operand` comes from."""
    decoding = made_by(operand, dequantize, Trait.ARRANGES)
    rounding = None if decoding is None else made_by(decoding.inputs[0], straight_through)
    if decoding is None or rounding is None:
        return x
    levels = rounding.inputs[0]
    if made_by(levels, dynamic_quantize, Trait.ARRANGES):
        return dequantize(*dynamic_quantize(x)[:3], dtype=x.dtype)  # type: ignore[no-any-return]
    if decoding.operands[1] is None or not all(
        is_fixed(item) and item.shape in ((), (1,)) for item in decoding.inputs[1:]
    ):
        return x
    settings = list(map(value_of, decoding.inputs[1:]))
    return dequantize(quantize(x, *settings, dtype=levels.dtype)[0], *settings, dtype=x.dtype)  # type: ignore[no-any-return]
