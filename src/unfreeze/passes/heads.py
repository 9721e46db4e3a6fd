"""Finds a model's last dense layer, and puts a new one in its place."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from unfreeze import init, ops
from unfreeze._util.errors import GraphError, OpError
from unfreeze.core import editing
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, array_of, graph_of, is_stored, producer, sizes_of, trace_of, type_of
from unfreeze.core.walk import downstream, nodes_between
from unfreeze.passes import quantized_heads, scores
from unfreeze.passes.matching import is_a
from unfreeze.passes.surgery import call_of, data_dependent, remove_unread

_DENSE = (ops.matmul, ops.linear, ops.conv)
_POOLS = Trait.POOLS | Trait.REDUCES


@dataclass
class _Head:
    layer: Node
    tail: list[Node]
    """The way from the layer to `scores`, where an activation counts as its last node."""
    scores: Variable


def _find(output: Variable, data: set[Variable]) -> _Head | str:
    """The head, or else what stands where it should be."""
    x = output
    while (node := producer(x)) is not None and x.dtype.kind in "iu":
        if not is_a(node, (ops.argmax, Trait.KEEPS_VALUES | Trait.RESHAPES)):
            return f"comes from the {node}"
        x = node.inputs[0]
    end, tail = x, list[Node]()
    while (node := producer(x)) is not None and x in data:
        name, live = node.op.name, [item for item in node.inputs if item in data]
        if is_a(node, _DENSE) and len(live) == 1:
            return _Head(node, tail, end) if _is_dense(node, live[0]) else f"comes from the {node}, which is not dense"
        others = [item for item in node.inputs if item not in data]
        if activation := scores.activation_of(x):
            x = activation.logits
        elif (
            (node.op.has(scores.MOVES_VALUES | _POOLS) and node.inputs[0] in data)
            or (name == "add" and len(live) == 1)
            or (name in ("multiply", "divide") and len(live) == 1 and others[0].shape in ((), (1,)))
            or (name == "relu" and any(later.op.has(_POOLS) for later in tail))  # as in SqueezeNet
        ):
            x = live[0]
        else:
            return f"comes from the {node}"
        tail.insert(0, node)
    return "has no layer in front of it"


def head_input(output: Variable) -> Variable | None:
    """What the dense layer behind `output` reads, if there is one."""
    data = data_dependent(graph_of(output).nodes)
    found = _find(output, data)
    if isinstance(found, str) and (quantized := quantized_heads.find(graph_of(output), output)):
        return quantized.layer.inputs[0]
    return None if isinstance(found, str) else next(item for item in found.layer.inputs if item in data)


def _is_dense(node: Node, x: Variable) -> bool:
    shape = type_of(node.inputs[1 if node.inputs[0] is x else 0]).static_shape
    if shape is None or (node.op.name != "matmul" and node.inputs[0] is not x):
        return False
    return len(shape) == 2 if node.op.name != "conv" else node.attributes["groups"] == 1 and set(shape[2:]) == {1}


def _only_head(outputs: list[Variable], data: set[Variable]) -> _Head:
    found = {output: _find(output, data) for output in outputs}
    heads = {head.layer: (output, head) for output, head in reversed(found.items()) if isinstance(head, _Head)}
    if len(heads) > 1:
        names = [output.name for output, _ in reversed(heads.values())]
        raise GraphError(f"the outputs {names} each have a head; choose one with output=")
    if not heads:
        causes = "; ".join(f"{output.name!r} {cause}" for output, cause in list(found.items())[:4])
        raise GraphError(
            f"found no head to replace, as no output comes from a dense layer or 1x1 convolution: "
            f"{causes or 'the graph has no outputs'}. Name the scores with output=, or add a head with graph.parameter"
        )
    return next(iter(heads.values()))[1]


def _require_no_label_table(later: list[Node], width: int) -> None:
    """A table of the old classes would go on naming the new ones."""
    for node in later:
        table = node.inputs[0]
        if node.op.has(Trait.SELECTS) and is_stored(table) and table.shape == (width,):
            raise GraphError(
                f"the {node} looks the old classes up in {table.name!r}; "
                "keep only the scores with graph.prune(outputs), and then replace the head"
            )


def _require_whole_classes(graph: GraphData, later: list[Node], calls: Mapping[Node, Call], classes: int) -> None:
    """A reshape behind the scores, as in a detector, has the old number of classes built in."""
    relies, graph.relies_on_ranks = graph.relies_on_ranks, False
    try:
        types = graph.infer_again(graph.nodes, {}, calls)
    except OpError:
        return  # making the edit says why
    finally:
        graph.relies_on_ranks = relies
    for node in (node for node in later if node.op is ops.reshape and node not in calls and node.inputs[0] in types):
        old, new = type_of(node.inputs[0]).sizes or (), types[node.inputs[0]].sizes or ()
        result = types.get(node.outputs[0], type_of(node.outputs[0])).sizes
        has_changed = any(after == classes != before for before, after in zip(old, new, strict=False))
        is_flattened = result is not None and len(result) <= 2 and result[-1:] != sizes_of(node.outputs[0])[-1:]
        if has_changed and result is not None and classes not in result and not is_flattened:
            raise GraphError(
                f"the {node} groups the scores by their old number, and would mix the {classes} new ones up; "
                "keep only what leads to the head with graph.prune(outputs), and then replace it"
            )


def _axis_after(node: Node, axis: int) -> int | None:
    if node.op.has(Trait.REDUCES):
        rank, reduced = len(node.inputs[0].shape or ()), node.attributes["axis"]
        reduced = range(rank) if reduced is None else reduced if isinstance(reduced, tuple) else (reduced,)
        gone = [item - rank if item >= 0 else item for item in reduced]
        return None if axis in gone else axis + (not node.attributes["keepdims"]) * sum(item > axis for item in gone)
    return scores.axis_after(node, axis) if node.op.has(scores.MOVES_VALUES) else axis


def _resized(node: Node, axis: int, classes: int) -> Call:
    """A reshape that has `classes` on `axis`."""
    x, shape = node.inputs
    if is_stored(shape):
        sizes = array_of(shape).copy()
        sizes[axis] = classes
        return Call(node.op, (x, trace_of(x).literal(sizes)), node.attributes)
    entries = [shape[place] for place in range(len(node.outputs[0].shape or ()))]
    entries[axis] = trace_of(x).literal(np.array(classes, shape.dtype))
    return Call(node.op, (x, ops.stack(entries)), node.attributes)


def _drops_classes(node: Node, axis: int) -> bool:
    """Whether it turns a column of single scores into a vector."""
    before, after = node.inputs[0].shape or (), node.outputs[0].shape
    is_column = len(before) > -axis and all(size == 1 for size in before[1:])
    return is_column and node.op.has(Trait.RESHAPES | Trait.SELECTS) and after in (None, (), before[:1])


def _new_calls(head: _Head, data: set[Variable], classes: int, weight: Variable, bias: Variable) -> tuple[Any, int]:
    """What the layer and its tail compute from now on, and the axis of the classes at the end."""
    layer, calls, biased, restored = head.layer, {}, False, False
    is_conv, is_left = layer.op.name == "conv", layer.inputs[0] not in data
    x = layer.inputs[is_left]
    axis = 1 - len(weight.shape or ()) if is_conv else -2 if is_left and len(x.shape or ()) != 1 else -1

    def bias_along(axis: int) -> Variable:
        return bias if axis == -1 else ops.reshape(bias, (classes, *[1] * (-1 - axis)))

    for node in head.tail:
        if _drops_classes(node, axis) or (restored and node.op.has(Trait.RESHAPES)):
            rows = trace_of(x).literal(np.array([-1, classes]))
            calls[node], axis, restored = call_of(ops.reshape, node.inputs[0], rows, zero_copies=False), -1, True
            continue
        if (place := _axis_after(node, axis)) is None:
            raise GraphError(f"cannot replace the head at the {layer}: the {node} does not keep its classes apart")
        axis = place
        if node.op.name == "reshape":
            calls[node] = _resized(node, axis, classes)
        elif node.op.name == "add" and not (biased and any(item.shape == () for item in node.inputs)):
            live = next(item for item in node.inputs if item in data)
            calls[node] = call_of(ops.identity, live) if biased else Call(node.op, (live, bias_along(axis)), {})
            biased = True
    if is_left:
        product = weight @ x
        place = -1 if len(x.shape or ()) == 1 else -2
        calls[layer] = call_of(ops.identity, product) if biased else call_of(ops.add, product, bias_along(place))
    elif is_conv:
        calls[layer] = Call(layer.op, (x, weight, None if biased else bias), layer.attributes)
    else:
        calls[layer] = call_of(ops.matmul, x, weight) if biased else call_of(ops.linear, x, weight, bias)
    return calls, axis


def replace_head(
    graph: GraphData, outputs: list[Variable], classes: int, name: str, seed: int | None, quantized: bool | None
) -> Variable:
    """Returns the logits of the new head behind `outputs`."""
    data = data_dependent(graph.nodes)
    candidates = (quantized_heads.find(graph, item) for item in outputs if quantized is not False)
    found = {item.layer: item for item in candidates if item is not None}
    if len(found) == 1:
        (only,) = found.values()
        # Unless it is asked for, a layer that can take a head of floats gets one.
        is_asked_for = quantized or only.weight.master is not None or graph.origin.keeps_quantized
        if is_asked_for or all(isinstance(_find(item, data), str) for item in outputs):
            _require_no_label_table(downstream(graph.nodes, only.layer.outputs), only.weight.shape[only.class_axis])
            return quantized_heads.replace(graph, only, classes, name, seed)
    head = _only_head(outputs, data)
    is_left = head.layer.inputs[0] not in data
    old = head.layer.inputs[not is_left]
    shape, side = list(type_of(old).static_shape or ()), 0 if is_left or head.layer.op.name == "conv" else 1
    _require_no_label_table(later := downstream(graph.nodes, head.layer.outputs), shape[side])
    shape[side] = classes
    bound = 1 / math.sqrt(max(math.prod(shape) // classes, 1))
    values = init.distribution(shape, lambda rng, size: rng.uniform(-bound, bound, size), seed=seed, dtype=old.dtype)

    names = [graph.scoped(f"{name}.{part}") for part in ("weight", "bias")]
    with graph.undoing_on_error():
        arrays = values, np.zeros(classes, old.dtype)
        new = [graph.add_stored(graph.fresh_name(key), "parameter", a) for key, a in zip(names, arrays, strict=True)]
        calls, axis = _new_calls(head, data, classes, *new)
        _require_whole_classes(graph, later, calls, classes)
        former = [item for node in calls for item in node.inputs]
        # The tail's nodes suit any rank, but what reads the scores may not.
        is_last = set(later) <= set(nodes_between(head.layer.outputs, [head.scores]))
        relies, graph.relies_on_ranks = graph.relies_on_ranks, graph.relies_on_ranks and not is_last
        try:
            editing.rewire(graph, calls)
        finally:
            graph.relies_on_ranks = relies
    remove_unread(graph, former)
    for key, variable in zip(names, new, strict=True):
        if key not in graph.variables:  # the head that just went had the name
            graph.rename(variable, key)
    return _classes_last(scores.logits(head.scores), axis)


def _classes_last(x: Variable, axis: int) -> Variable:
    if axis == -1:
        return x
    behind = range(axis + 1, 0)
    is_flat = x.shape is not None and all(x.shape[place] == 1 for place in behind)
    result: Variable = ops.squeeze(x, tuple(behind)) if is_flat else ops.moveaxis(x, axis, -1)
    graph_of(result).cut_loose.add(result)
    return result
