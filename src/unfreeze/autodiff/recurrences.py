"""The gradient of a scan that multiplies its state by a matrix, as a recurrent layer does.

The products are kept from the way forward. The way back collects their cotangents, so that the matrix's gradient is one
large product after the loop, and not a thin one with a pass over the whole matrix in each step.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from unfreeze import ops
from unfreeze.autodiff.reverse import backpropagate
from unfreeze.core import dtypes
from unfreeze.core.body import Body
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Node, Variable, type_of
from unfreeze.ops.control.flow_nodes import call_node, scan_parts, step_type
from unfreeze.ops.indexing.gathering import merge_leading

_MOST_GATES = 8
"""A product that is wider than its state by more than this is too much to keep for every step."""


def _products(body: Body, matrix: Variable, states: Sequence[Variable]) -> list[Node]:
    """The nodes that read `matrix`, if each multiplies something like a state by it."""
    shape = type_of(matrix).static_shape
    if shape is None or len(shape) != 2 or shape[1] > _MOST_GATES * shape[0] or matrix in body.program.outputs:
        return []
    if matrix.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):  # a narrow one would round what is kept
        return []
    rows = {type_of(state).shape[0] for state in states if type_of(state).ndim == 2}
    readers = [
        node
        for node in body.program.nodes
        if any(item is matrix and role.use == "data" for role, item in node.op.schema.paired(node.operands))
    ]
    for node in readers:
        if node.op not in (ops.matmul, ops.linear) or [item is matrix for item in node.inputs[:2]] != [False, True]:
            return []
        if len(left := type_of(node.inputs[0]).sizes or ()) != 2 or left[0] not in rows:
            return []
    return readers


def pull_back(node: Node, cotangents: list[Variable | None], needed: Sequence[bool]) -> list[Variable | None] | None:
    """None for any other scan."""
    (values,), carried, reverse = node.operands, node.attributes["carried"], node.attributes["reverse"]
    if not all(type_of(item).is_plain and type_of(item).sizes is not None for item in (*values, *node.outputs)):
        return None
    start, sequences, outer = scan_parts(values, carried, node.attributes["captured"])
    first_outer = carried + len(sequences)

    # One step, in a graph of its own and with the types of this use.
    graph = GraphData()
    types = [replace(type_of(item), contents=None) for item in start]
    types += [*(step_type(type_of(item)) for item in sequences), *map(type_of, outer)]
    inputs = [graph.add_placeholder(graph.fresh_name("value"), type) for type in types]
    step = Body(inputs, list(map(graph.adopt, node.attributes["body"].replay(graph, inputs))))
    products = {
        product: place
        for place in range(first_outer, len(values))
        for product in _products(step, inputs[place], inputs[:carried])
    }
    summed = [place for place in range(first_outer, len(values)) if needed[place] and place not in products.values()]
    is_looked_up = {item.inputs[0] for item in step.program.nodes if item.op in (ops.take, ops.identity)}
    if not products or any(inputs[place] in is_looked_up for place in summed):
        return None
    kept, results = [product.outputs[0] for product in products], step.program.outputs
    trained = [product for product, place in products.items() if needed[place]]

    carries = [place for place in range(carried) if dtypes.carries_gradient(values[place].dtype)]
    rows = [place for place in range(carried, first_outer) if needed[place]]
    stacked = {place: g for place, g in enumerate(cotangents) if place >= carried and g is not None}
    seeds = [
        graph.add_placeholder(graph.fresh_name("cotangent"), replace(type_of(like), contents=None))
        for like in (*(inputs[place] for place in carries), *(results[place] for place in stacked))
    ]
    sources = [*(inputs[place] for place in (*carries, *summed, *rows)), *(item.outputs[0] for item in trained)]
    found = backpropagate(list(zip([results[place] for place in (*carries, *stacked)], seeds, strict=True)), sources)
    gradients = [found[source] if source in found else ops.zeros_like(source) for source in sources]
    forward = Body(inputs, [*results[:carried], *kept])
    # A product mostly multiplies the state itself, which the way forward has stacked already.
    states = inputs[:carried]
    derived = list(dict.fromkeys(product.inputs[0] for product in trained if product.inputs[0] not in set(states)))
    backward = Body([*inputs, *kept, *seeds], [*gradients, *derived])

    def go_forward(state: Any, row: Any) -> tuple[Any, Any]:
        given = call_node([*state, *row, *outer], body=forward)
        return given[:carried], (*state, *given[carried:])

    def go_back(state: Any, row: Any) -> tuple[Any, Any]:
        own, products_now, arriving = row[:first_outer], row[first_outer:][: len(kept)], row[first_outer + len(kept) :]
        parts = call_node([*own, *outer, *products_now, *state[: len(carries)], *arriving], body=backward)
        totals = map(ops.add, state[len(carries) :], parts[len(carries) :])
        return (*parts[: len(carries)], *totals), parts[len(state) :]

    history = ops.scan(go_forward, tuple(start), tuple(sequences), reverse=reverse)[1]
    last = [ops.zeros_like(values[place]) if cotangents[place] is None else cotangents[place] for place in carries]
    state, stacks = ops.scan(
        go_back,
        (*last, *(ops.zeros_like(values[place]) for place in summed)),
        (*history[:carried], *sequences, *history[carried:], *stacked.values()),
        reverse=not reverse,
    )
    by_place = dict(zip((*carries, *summed, *rows), (*state, *stacks), strict=False))
    lefts = dict(zip((*states, *derived), (*history[:carried], *stacks[len(rows) + len(trained) :]), strict=True))
    for product, g in zip(trained, stacks[len(rows) :], strict=False):
        part = ops.transpose(merge_leading(lefts[product.inputs[0]], 2)) @ merge_leading(g, 2)
        place = products[product]
        by_place[place] = by_place[place] + part if place in by_place else part
    return [by_place.get(place) for place in range(len(values))]
