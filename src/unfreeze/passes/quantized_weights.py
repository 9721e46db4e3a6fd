"""Finds a graph's quantised weights: where their integers are stored, and which scales give them their meaning."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.body import Body
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.program import value_of
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, array_of, graph_of, is_stored, producer, type_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.ops.quantized.masters import as_in_file, master_levels, trained
from unfreeze.ops.quantized.quantization import dequantize, straight_through, unpack_fields
from unfreeze.passes.matching import is_a, made_by, readers_of, source_of, way_back

MOVES_LEVELS = Trait.ARRANGES | Trait.LOOKS_UP


@dataclass(eq=False)
class QuantizedWeight:
    stored: Variable
    levels: Variable
    """`stored`, unpacked if it holds several levels in a byte. A master has this shape."""
    readers: list[Node] = field(default_factory=list)
    """The `dequantize` nodes that its levels reach."""
    scale: Variable | None = None
    """With `zero`, `axis` and `block_size`, as `dequantize` would take them for `levels`. None where not known."""
    zero: Variable | None = None
    axis: int | None = None
    block_size: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return type_of(self.levels).static_shape or ()

    @property
    def bits(self) -> int:
        low, high = self._dtype_limits()
        return (high - low).bit_length()

    def _dtype_limits(self) -> tuple[int, int]:
        if (unpacking := made_by(self.levels, unpack_fields)) is not None:
            return 0, 2 ** unpacking.attributes["bits"] - 1
        return dtypes.integer_limits(self.stored.dtype)

    @property
    def limits(self) -> tuple[int, int]:
        """A file that leaves out the lowest level, or a whole bit, does so for kernels that would overflow."""
        (low, high), array = self._dtype_limits(), array_of(self.stored)
        if self.bits not in (8, 16) or low == 0 or array.min() == low:
            return low, high
        return (-64, 64) if self.bits == 8 and 63 <= max(int(array.max()), -int(array.min())) <= 64 else (-high, high)

    @property
    def is_bias(self) -> bool:
        return self.bits >= 32

    @property
    def rounding(self) -> Node | None:
        """The node that rounds its master, once it has one."""
        marker = made_by(self.readers[0].inputs[0], trained)
        return None if marker is None else made_by(marker.inputs[1], master_levels, MOVES_LEVELS)

    @property
    def master(self) -> Variable | None:
        return None if (node := self.rounding) is None else node.inputs[0]

    def real_values(self, scale: Variable | None = None) -> Array:
        """The floats that its levels stand for at present, by its own scales or by `scale`."""
        rounding = self.rounding
        operands = [self.levels, self.scale if scale is None else scale, self.zero]
        operands = operands if rounding is None else [rounding.outputs[0], *rounding.operands[1:]]
        arrays = [None if item is None else value_of(item) for item in operands]
        values: Array = dequantize(*arrays, dtype="float32", axis=self.axis, block_size=self.block_size)
        return values


def is_fixed(x: Variable) -> bool:
    """Whether `x` follows from stored tensors alone, of which none is a state."""
    return all(is_stored(item) and item not in graph_of(x).states for item in leaves(nodes_between((), [x]), [x]))


def quantized_weights(graph: GraphData) -> list[QuantizedWeight]:
    """Those whose levels are integers that only `dequantize` nodes read, so that new ones can be written back."""
    found: dict[Variable, QuantizedWeight] = {}
    for node in (node for node in graph.nodes if node.op is dequantize):
        levels = source_of(as_in_file(node.inputs[0]), MOVES_LEVELS)
        stored = source_of(levels, unpack_fields)
        if stored.kind == "constant" and dtypes.kind(stored.dtype) in "iu" and stored not in graph.baked:
            found.setdefault(stored, QuantizedWeight(stored, levels)).readers.append(node)
    weights = [weight for weight in found.values() if array_of(weight.stored).size and _is_only_dequantized(weight)]
    weights = [weight for weight in weights if weight.stored not in graph.states]
    for weight in weights:
        _find_scales(weight)
    return weights


def unwritable(graph: GraphData) -> dict[str, list[Node]]:
    """The nodes that decode weights in a form for which no new values can be written, by the cause."""
    known = {node for weight in quantized_weights(graph) for node in weight.readers}
    causes: dict[str, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        bodies = [item.program.nodes for item in node.attributes.values() if isinstance(item, Body)]
        if any(
            inner.op is dequantize and not made_by(inner.inputs[0], straight_through)
            for body in bodies
            for inner in body
        ):
            causes["they are decoded inside a branch or loop"].append(node)
        elif node.op.name == "decode_blocks":
            causes["they are in GGML's blocks"].append(node)
        elif node.op is dequantize and node not in known:
            source = source_of(node.inputs[0], (MOVES_LEVELS, unpack_fields))
            if is_fixed(source) and not made_by(source, straight_through) and count_of(source) > 1:
                is_float = dtypes.is_float(node.inputs[0].dtype)
                causes[
                    "their levels are floats or codes" if is_float else "other ops compute or read their integers"
                ].append(node)
    return causes


def count_of(x: Variable) -> float:
    """Its number of elements, which is infinite unless it is known."""
    return math.inf if (shape := type_of(x).static_shape) is None else math.prod(shape)


def _is_only_dequantized(weight: QuantizedWeight) -> bool:
    ends = readers_of(weight.stored, (MOVES_LEVELS, unpack_fields))
    for node, operand in ends:
        is_data = any(item is operand and role.use == "data" for role, item in node.op.schema.paired(node.operands))
        if is_data and not (node in weight.readers and node.inputs[0] is operand):
            return False
    ways = [way_back(as_in_file(node.inputs[0]), MOVES_LEVELS) for node in weight.readers]
    return all(way[-1] is weight.levels for way in ways)


def _find_scales(weight: QuantizedWeight) -> None:
    node = weight.readers[0]
    scale, zero = (None if item is None else as_in_file(item) for item in node.operands[1:])
    axis, block_size = node.attributes["axis"], node.attributes["block_size"]
    if scale is None:
        scale = _scale_after_product(node)
    if scale is None:
        return
    settings = [item for item in (scale, zero) if item is not None]
    is_moved = as_in_file(node.inputs[0]) is not weight.levels
    if is_moved and not all(is_fixed(item) and count_of(item) == 1 for item in settings):
        scale, zero = (None if item is None else source_of(item, MOVES_LEVELS) for item in (scale, zero))
        if (layout := _layout(weight.shape, [item for item in (scale, zero) if item is not None])) is None:
            return
        axis, block_size = layout
    if all(is_fixed(item) for item in (scale, zero) if item is not None):
        weight.scale, weight.zero, weight.axis, weight.block_size = scale, zero, axis, block_size


def _layout(shape: tuple[int, ...], settings: list[Variable]) -> tuple[int, int] | None:
    """The axis and block size by which scales that are moved along with their levels lie over all of them."""
    shapes = {type_of(item).static_shape for item in settings if count_of(item) > 1}
    if len(shapes) != 1 or (counts := shapes.pop()) is None:
        return None
    if len(counts) == 1 and shape.count(counts[0]) == 1:
        return shape.index(counts[0]), 0
    axes = [axis for axis, pair in enumerate(zip(shape, counts, strict=False)) if pair[0] != pair[1]]
    if len(counts) != len(shape) or len(axes) != 1 or shape[axes[0]] % counts[axes[0]]:
        return None
    return axes[0], shape[axes[0]] // counts[axes[0]]


def _scale_after_product(node: Node) -> Variable | None:
    """An integer product is scaled afterwards, by the product of its input's scale and that of its weight."""
    for product, _ in readers_of(node.outputs[0]):
        for scaling, total in readers_of(product.outputs[0], (straight_through, ops.cast)):
            if scaling.op is not ops.multiply:
                continue
            factor = scaling.inputs[scaling.inputs[0] is total]
            both = made_by(factor, ops.multiply)
            fixed = [item for item in (both.inputs if both else [factor]) if is_fixed(item)]
            if fixed and is_a(product, (ops.matmul, ops.conv)):
                scale = as_in_file(max(reversed(fixed), key=count_of))
                if count_of(scale) == 1 or (product.op is ops.matmul and len(scale.shape or ()) == 1):
                    return scale
    return None


def layers_of(weight: QuantizedWeight) -> list[Node]:
    """The nodes that apply it to data."""
    found = [
        node for reader in weight.readers for node, _ in readers_of(reader.outputs[0], Trait.ARRANGES | Trait.CONVERTS)
    ]
    lookups = [producer(item) for node in weight.readers for item in way_back(as_in_file(node.inputs[0]), MOVES_LEVELS)]
    return [*(node for node in lookups if node is not None and node.op.has(Trait.LOOKS_UP)), *found]
