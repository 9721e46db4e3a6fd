"""Has attention read the cache where it lies, so that the past is never joined to the new tokens."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from unfreeze import ops
from unfreeze.core.op import Composite
from unfreeze.core.sizes import Size
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, producer, rank, sizes_of, type_of
from unfreeze.language.decoder import Slot, Specialised
from unfreeze.ops.shapes.padding import pad_axes
from unfreeze.passes.matching import is_a, made_by, source_of
from unfreeze.passes.quantized_weights import count_of
from unfreeze.passes.scores import permutation
from unfreeze.passes.surgery import substitute

_REPEAT = -1
"""Stands where a number of the cache's axes would, for the query heads that share one of its heads."""


class Join(NamedTuple):
    past: Variable
    new: Variable
    axis: int


def new_entries(model: Specialised, slots: list[Slot], reads_past: bool) -> list[Variable]:
    """What the tokens add to each slot. Attention that is not recognised still joins them, which is only slower."""
    joins, simpler, entries = {}, {}, []
    for slot, past, present in zip(slots, model.pasts, model.presents, strict=True):
        if (node := _join_behind(present, past)) is None:
            start = ops.size(past, slot.axis)
            entries.append(present[(slice(None),) * slot.axis + (slice(start, None),)])
            continue
        joins[node.outputs[0]] = Join(past, new := node.inputs[1], slot.axis)
        entries.append(new)
        if (same := node.outputs[0] if reads_past else new) is not (read := source_of(present, ops.identity)):
            simpler[read] = same
    substitute(model.graph, simpler)
    if reads_past:
        for op in (ops.attention, ops.attention_weights):
            _expand(model, op)
        products = [node for node in model.graph.nodes if node.op is ops.matmul]
        results = {node.outputs[0]: _in_two_parts(node, joins) for node in products}
        substitute(model.graph, {old: new for old, new in results.items() if new is not None})
    return entries


def _join_behind(present: Variable, past: Variable) -> Node | None:
    """GroupQueryAttention then gathers each sequence's own entries, which without padding are all, in order."""
    gathering = made_by(present, ops.gather, ops.identity)
    if gathering and (padding := made_by(gathering.inputs[0], pad_axes)):
        present = padding.inputs[0]
    node = made_by(present, ops.concatenate, ops.identity)
    is_join = node and len(node.inputs) == 2 and (node.inputs[0] is past or _is_identity_of(node.inputs[0], past))
    return node if is_join else None


def _is_identity_of(x: Variable, source: Variable) -> bool:
    return (node := made_by(x, (ops.identity, ops.cast))) is not None and node.inputs[0] is source


def _expand(model: Specialised, op: Any) -> None:
    assert isinstance(op, Composite)
    nodes = [node for node in model.graph.nodes if node.op is op]
    substitute(model.graph, {node.outputs[0]: op.expand(node.operands, node.attributes)[0] for node in nodes})


def _way_from_join(x: Variable, joins: dict[Variable, Join]) -> tuple[Join, list[Node]] | None:
    way: list[Node] = []
    while x not in joins:
        if (node := producer(x)) is None or not (
            is_a(node, (Trait.ARRANGES | Trait.CONVERTS, ops.take)) or _scales(node)
        ):
            return None
        way.insert(0, node)
        x = node.inputs[0]
    return joins[x], way


def _scales(node: Node) -> bool:
    return node.op in (ops.multiply, ops.divide) and count_of(node.inputs[1]) == 1


Layout = list[list[tuple[int, Size]]]
"""For each axis of a tensor, the axes of the cache that it runs over, with their sizes. Sizes of 1 are left out."""


def _repeated(layout: Layout, axis: int, indices: Sequence[Any] | None) -> Layout | None:
    """If the `indices` take each head several times in a row."""
    count = math.prod(size for _, size in layout[axis])
    if not indices or not isinstance(count, int) or len(indices) < 2:
        return None
    times, result = len(indices) // count, list(layout)
    result[axis] = [*layout[axis], *[(_REPEAT, times)] * (times > 1)]
    return result if list(indices) == [head for head in range(count) for _ in range(times)] else None


def _layout_after(node: Node, layout: Layout) -> Layout | None:
    if type_of(node.outputs[0]).sizes is None:
        return None
    before, after = sizes_of(node.inputs[0]), sizes_of(node.outputs[0])
    if node.op.has(Trait.PERMUTES):
        return [layout[axis] for axis in permutation(node)]
    if node.op is ops.take:
        return _repeated(layout, node.attributes["axis"], type_of(node.inputs[1]).contents)
    if before == after and not node.op.has(Trait.REORDERS):
        return layout
    if node.op is ops.broadcast_to and len(before) == len(after):
        return [own if a == b else [(_REPEAT, b)] for own, a, b in zip(layout, before, after, strict=True)]
    if not node.op.has(Trait.RESHAPES):
        return None
    left, result = list(itertools.chain(*layout)), []
    for size in after:
        counts = (count for count in range(len(left) + 1) if math.prod(n for _, n in left[:count]) == size)
        if (count := next(counts, None)) is None:
            return None
        result.append(left[:count])
        del left[:count]
    return result


def _in_two_parts(product: Node, joins: dict[Variable, Join]) -> Variable | None:
    """The product with the cache as one with its past and one with its new entries, without repeating any head."""
    left, right = product.inputs
    if (found := _way_from_join(right, joins)) is None or type_of(left).sizes is None or rank(left) < 2:
        return None
    join, way = found
    whole = sizes_of(way[0].inputs[0] if way else right)
    layout: Layout | None = [[(axis, size)] * (size != 1) for axis, size in enumerate(whole)]
    for node in way:
        layout = layout and _layout_after(node, layout)
    if not layout or [len(own) for own in layout[-2:]] != [1, 1]:
        return None
    outer, inner = [axis for own in layout[:-2] for axis, _ in own], [own[0][0] for own in layout[-2:]]
    heads, lead = [axis for axis in outer if axis != _REPEAT], type_of(left).shape[:-2]
    is_plain = outer[: len(heads)] == heads and join.axis in inner and _REPEAT not in inner
    if not is_plain or not all(isinstance(size, int) for size in lead) or lead != sizes_of(product.outputs[0])[:-2]:
        return None
    if heads and lead != sizes_of(right)[:-2]:
        return None
    count = math.prod(whole[axis] for axis in heads)
    order = [*(axis for axis in range(len(whole)) if axis not in heads + inner), *heads, *inner]
    past, new = (ops.transpose(ops.cast(part, right.dtype), tuple(order)) for part in (join.past, join.new))
    past, new = (ops.reshape(part, [count, ops.size(part, -2), ops.size(part, -1)]) for part in (past, new))
    rows = ops.reshape(left, [count, math.prod(lead) // count * ops.size(left, -2), ops.size(left, -1)])
    if inner[1] == join.axis:
        result = ops.concatenate([rows @ past, rows @ new], -1)
    else:
        seen = ops.size(past, 1)
        result = rows[..., :seen] @ past + rows[..., seen:] @ new
    for node in filter(_scales, way):
        result = node.op(result, ops.cast(ops.reshape(node.inputs[1], ()), result.dtype))
    return ops.reshape(result, [*lead, ops.size(left, -2), ops.size(result, -1)])
