"""Finds the ranges in which a file rounds its activations, and changes those that no runtime has a rule for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.program import value_of
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, array_of, is_stored, producer
from unfreeze.ops.quantized.masters import as_in_file
from unfreeze.ops.quantized.quantization import KEEPS_LEVELS, dequantize, quantize, straight_through
from unfreeze.passes.matching import is_a, made_by, readers_of, source_of
from unfreeze.passes.quantized_weights import QuantizedWeight, count_of, is_fixed, quantized_weights

_LAYS_OUT = Trait.ARRANGES | Trait.CONVERTS
_ARITHMETIC = (Trait.CONTRACTS | Trait.CONVOLVES, ops.linear, ops.add, ops.subtract, ops.multiply, ops.softmax)
_STEEPEST_STEP = 255
"""The most that an operand's scale may be, as a multiple of the result's. XNNPACK's sums take no more."""


@dataclass(eq=False)
class ActivationRange:
    """All that a file rounds with one scale. They go on sharing it, as many integer kernels only copy levels."""

    scale: float
    scales: list[Variable] = field(default_factory=list)
    quantizers: list[Node] = field(default_factory=list)
    decoders: list[Node] = field(default_factory=list)
    zeros: list[Variable] = field(default_factory=list)
    """Empty unless the zero point may move."""
    biases: list[QuantizedWeight] = field(default_factory=list)
    """Those that are added to a sum of its levels, and so have a multiple of its scale."""
    sources: set[ActivationRange] = field(default_factory=set, repr=False)
    """The ranges of the operands that its values are computed from."""
    targets: set[ActivationRange] = field(default_factory=set, repr=False)

    @property
    def limits(self) -> tuple[int, int]:
        return dtypes.integer_limits(self.quantizers[0].outputs[0].dtype)

    @property
    def zero(self) -> int:
        zero = self.quantizers[0].operands[2]
        return 0 if zero is None else int(array_of(zero).item())

    @property
    def ceiling(self) -> float:
        """The largest scale at which a runtime can still fold each clip into the quantiser behind it."""
        steps = [
            bound / (limit - self.zero)
            for node in self.quantizers
            for bound, limit in zip(_clip_in_front(node), self.limits, strict=True)
            if bound and limit != self.zero
        ]
        return max(min(steps, default=math.inf), self.scale)

    def covering(self, least: float, most: float) -> tuple[float, int]:
        """The finest scale, with its zero point, that reaches as far below and above 0, or as far as it may."""
        low, high = self.limits
        if self.zeros and most > least:
            return (scale := (most - least) / (high - low)), low + round(-least / scale)
        ends = (least, low - self.zero), (most, high - self.zero)
        return max(end / level for end, level in ends if level), self.zero


def _clip_in_front(quantizer: Node) -> Sequence[float]:
    """Its two bounds, with 0 for none."""
    node = made_by(quantizer.inputs[0], (ops.clip, ops.relu6), _LAYS_OUT)
    if node is None or node.op is ops.relu6:
        return 0, 0 if node is None else 6
    return [
        float(value_of(item).item()) if item is not None and is_fixed(item) and count_of(item) == 1 else 0
        for item in node.operands[1:]
    ]


def free_ranges(graph: GraphData, outputs: Sequence[Variable]) -> list[ActivationRange]:
    """Those that can change while the inputs and `outputs` keep their meaning, and a runtime its integer kernels."""
    owners = _ranges_by_scale(graph)
    _link(graph, owners)
    entangled, ends = _find_biases(graph, owners), {*outputs, *graph.states.values()}
    found = [
        item
        for item in dict.fromkeys(owners.values())
        if item.quantizers and item not in entangled
        if _is_measured(item) and _owns_scales(graph, item) and _is_closed(graph, item, ends)
    ]
    for item in found:
        item.zeros = _free_zeros(graph, item)
    return found


def _ranges_by_scale(graph: GraphData) -> dict[Variable, ActivationRange]:
    """Two equal scales are one range if values pass from one to the other without arithmetic."""
    owners: dict[Variable, ActivationRange] = {}
    behind: dict[Variable, set[Variable]] = {}
    """For a tensor, the scales with which its elements were last rounded."""
    for node in graph.nodes:
        scales = set().union(*(behind.get(item, ()) for item in node.inputs))
        if node.op in (quantize, dequantize):
            if (scale := node.operands[1]) is None or not _is_single(scale) or scale.dtype != dtypes.FLOAT32:
                continue
            own = owners.setdefault(scale, ActivationRange(float(array_of(scale).item())))
            if equal := {owners[item] for item in scales if owners[item].scale == own.scale} - {own}:
                owners |= {item: own for item, owner in owners.items() if owner in equal}
            scales = {scale}
        if not is_a(node, _ARITHMETIC):
            behind |= dict.fromkeys(node.outputs, scales)
    for scale, owner in owners.items():
        owner.scales.append(scale)
    for node in graph.nodes:
        if node.op in (quantize, dequantize) and (found := owners.get(node.operands[1])):
            (found.quantizers if node.op is quantize else found.decoders).append(node)
    return owners


def _link(graph: GraphData, owners: Mapping[Variable, ActivationRange]) -> None:
    sources: dict[Variable, set[ActivationRange]] = {}
    for node in graph.nodes:
        own = set().union(*(sources.get(item, ()) for item in node.inputs))
        if node.op in (quantize, dequantize) and (owner := owners.get(node.operands[1])):
            for source in own - {owner}:
                owner.sources.add(source)
                source.targets.add(owner)
            own = {owner}
        sources |= dict.fromkeys(node.outputs, own)


def _find_biases(graph: GraphData, owners: Mapping[Variable, ActivationRange]) -> set[ActivationRange]:
    """Gives each range its biases. Returns the ranges that one cannot follow, as it has other duties."""
    weights = quantized_weights(graph)
    products = [
        (owner, owner.scale * value_of(weight.scale).astype(np.float64).ravel())
        for weight in weights
        if not weight.is_bias and weight.scale is not None and not weight.block_size
        for owner in dict.fromkeys(map(owners.get, _scales_beside(weight)))
        if owner is not None
    ]
    entangled = set()
    for bias in (weight for weight in weights if weight.is_bias):
        scales = {as_in_file(node.operands[1]) for node in bias.readers if node.operands[1] is not None}
        followed = {item for scale in scales for item in _ranges_in(scale, owners, products)}
        if len(followed) > 1 or len(scales) > 1 or not _can_follow(graph, bias):
            entangled |= followed
        for item in followed:
            item.biases.append(bias)
    return entangled


def _scales_beside(weight: QuantizedWeight) -> Iterator[Variable]:
    """Of the tensors that it is applied to."""
    for reader in weight.readers:
        for layer, own in readers_of(reader.outputs[0], _LAYS_OUT | Trait.JOINS):
            decoders = (made_by(item, dequantize, _LAYS_OUT) for item in layer.inputs if item is not own)
            yield from (node.operands[1] for node in decoders if node is not None)


def _ranges_in(
    scale: Variable, owners: Mapping[Variable, ActivationRange], products: Iterable[tuple[ActivationRange, Array]]
) -> list[ActivationRange]:
    """A bias's scale is either computed as a product, or stored and known by its value."""
    if not is_stored(scale):
        node = made_by(scale, ops.multiply)
        return [owners[item] for item in node.inputs if item in owners and owners[item].quantizers] if node else []
    given = array_of(scale).ravel()
    return [
        owner
        for owner, product in products
        if product.size in (1, given.size) and np.allclose(given, product, rtol=1e-5, atol=0)
    ]


def _can_follow(graph: GraphData, bias: QuantizedWeight) -> bool:
    return (
        bias.scale is not None
        and bias.scale not in graph.baked
        and set(graph.readers(bias.scale)) <= set(bias.readers)
        and (bias.zero is None or not value_of(bias.zero).any())
    )


def _is_measured(item: ActivationRange) -> bool:
    """A power of two was set by rule, as behind a sigmoid. The range of an input is a part of the interface."""
    sources = [source_of(node.inputs[0], _LAYS_OUT) for node in item.quantizers]
    return (
        0 < item.scale < math.inf
        and math.frexp(item.scale)[0] != 0.5
        and all(source.kind != "placeholder" and not is_fixed(source) for source in sources)
        and all(dtypes.kind(node.outputs[0].dtype) in "iu" for node in item.quantizers)
        and all(_is_single(node.operands[2]) for node in (*item.quantizers, *item.decoders))
    )


def _is_single(zero: Variable | None) -> bool:
    return zero is None or (is_stored(zero) and array_of(zero).size == 1)


def _owns_scales(graph: GraphData, item: ActivationRange) -> bool:
    own = {*item.quantizers, *item.decoders}
    products = {producer(bias.scale) for bias in item.biases if bias.scale is not None}
    return all(
        scale not in graph.baked
        and scale not in graph.literals
        and scale not in graph.states
        and all(node in products or (node in own and node.inputs[0] is not scale) for node in graph.readers(scale))
        for scale in item.scales
    )


def _is_closed(graph: GraphData, item: ActivationRange, ends: set[Variable]) -> bool:
    """Whether its decoders read all the levels of its quantisers, and no others."""
    levels, pending, decoders = set(), [node.outputs[0] for node in item.quantizers], set()
    while pending:
        if (x := pending.pop()) in levels:
            continue
        levels.add(x)
        for node in graph.readers(x):
            roles = [role for role, operand in node.op.schema.paired(node.operands) if operand is x]
            if node in item.decoders and node.inputs[0] is x:
                decoders.add(node)
            elif is_a(node, (KEEPS_LEVELS, straight_through)):
                pending += node.outputs
            elif any(role.use == "data" for role in roles):
                return False
    movers = [node for node in filter(None, map(producer, levels)) if node.op.has(KEEPS_LEVELS)]
    mixed = [x for node in movers for role, x in node.op.schema.paired(node.operands) if role.shared]
    return levels.issuperset(mixed) and levels.isdisjoint(ends) and decoders == set(item.decoders)


def _free_zeros(graph: GraphData, item: ActivationRange) -> list[Variable]:
    """The lowest level may stand for a ReLU, and the middle one for a symmetric scheme."""
    nodes, (low, high) = [*item.quantizers, *item.decoders], item.limits
    if item.zero in (low, (low + high + 1) // 2) or any(any(_clip_in_front(node)) for node in item.quantizers):
        return []
    zeros = list(dict.fromkeys(node.operands[2] for node in nodes))
    are_own = all(
        zero is not None
        and (zero.dtype, int(array_of(zero).item())) == (zeros[0].dtype, item.zero)
        and zero not in graph.baked
        and zero not in graph.literals
        and set(graph.readers(zero)) <= set(nodes)
        for zero in zeros
    )
    return zeros if are_own else []


def within_reach(wanted: Mapping[ActivationRange, float]) -> dict[ActivationRange, float]:
    """Those of the new scales that an integer kernel can still convert into one another.

    A sum of scores and a mask would be best off with a scale that is 37 orders of magnitude below the mask's.
    """
    scales = {item: min(scale, item.ceiling) for item, scale in wanted.items() if scale > 0}
    steps = {(source, item) for item in scales for source in item.sources}
    steps |= {(item, target) for item in scales for target in item.targets}

    def is_too_steep(a: ActivationRange, b: ActivationRange) -> bool:
        before, after = scales.get(a, a.scale), scales.get(b, b.scale)
        return before > _STEEPEST_STEP * after and before * b.scale > a.scale * after

    while ends := {item for step in steps if is_too_steep(*step) for item in step} & scales.keys():
        scales = {item: scale for item, scale in scales.items() if item not in ends}
    return scales


def rescaled(item: ActivationRange, scale: float, zero: int) -> dict[Variable, Array]:
    """What its stored tensors must hold for another scale and zero point. Its biases keep their real values."""
    factor = float(np.float32(scale)) / item.scale
    arrays = {stored: np.full_like(array_of(stored), scale) for stored in item.scales}
    arrays |= {stored: np.full_like(array_of(stored), zero) for stored in item.zeros}
    for bias in item.biases:
        levels = np.rint(array_of(bias.stored) / factor)
        arrays[bias.stored] = np.clip(levels, *dtypes.integer_limits(bias.stored.dtype)).astype(bias.stored.dtype)
        if bias.scale is not None and is_stored(bias.scale):
            arrays[bias.scale] = (array_of(bias.scale).astype(np.float64) * factor).astype(bias.scale.dtype)
    return arrays
