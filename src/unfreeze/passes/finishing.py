"""What only training needs: it is noted on loading, and taken out for the formats that other programs read."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np

from unfreeze.core import editing
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.training import TrainingConfig
from unfreeze.core.variable import Node, Variable, array_of, is_stored, producer, stored_value, trace_of
from unfreeze.ops.nn.tuning import dropout_site, low_rank_update, running_statistic
from unfreeze.ops.shapes.creation import identity
from unfreeze.passes.surgery import call_of, remove_unread, substitute


def note_momentum(mean: Variable, momentum: float) -> None:
    """Keeps what a file says of a batch norm's running statistics, which only training mode needs."""
    if isinstance(trace_of(mean), GraphData):
        trace_of(mean).origin.setdefault("momenta", {})[mean.name] = float(momentum)


def _adapters(graph: GraphData) -> list[Node]:
    nodes = (node for node in graph.nodes if node.op is low_rank_update)
    return [node for node in nodes if all(is_stored(item) for item in node.inputs)]


def _bypass(graph: GraphData, successors: dict[Variable, Variable]) -> None:
    named = {producer(item): item for item in graph.default_outputs() if item in successors and producer(item)}
    former = [*successors, *(item for node in named for item in node.inputs)]
    editing.rewire(graph, {node: call_of(identity, successors[item]) for node, item in named.items()})
    substitute(graph, {old: new for old, new in successors.items() if producer(old) not in named})
    remove_unread(graph, [item for item in former if producer(item) not in named])


def merge_adapters(graph: GraphData) -> list[Variable]:
    """Adds each adapter to its weight, and returns those. No array is written to, as another graph may share it."""
    merged, successors = {}, {}
    with graph.undoing_on_error():
        for node in _adapters(graph):
            weight, (result,) = node.inputs[0], node.outputs
            array = np.ascontiguousarray(node.op.evaluate(tuple(map(array_of, node.inputs)), node.attributes)[0])
            if len(graph.readers(weight)) > 1:  # a later node reads the weight as it is
                weight = graph.add_stored(graph.fresh_name(f"{weight.name}.merged"), "constant", array)
            merged[weight], successors[result] = array, weight
        _bypass(graph, successors)
    for weight, array in merged.items():
        weight._array = array
    return list(merged)


def finished(graph: GraphData, outputs: Sequence[Variable] | None) -> tuple[GraphData, Sequence[Variable] | None]:
    """The graph and outputs to write: these, or their twins in a copy that shares all unchanged arrays."""
    if not (_adapters(graph) or any(node.op is running_statistic or _is_seeded(node) for node in graph.nodes)):
        return graph, outputs
    shared: dict[int, object] = {id(stored_value(item)): stored_value(item) for item in graph.variables.values()}
    if graph.training is not None:
        shared |= {id(array): array for slots in graph.training.state.values() for array in slots.values()}
    twin = copy.deepcopy(graph, shared | {id(graph.eager): None})
    twin.derivations = []
    if outputs is not None:
        twin.outputs = [twin.variables[item.name] for item in outputs]
    if merge_adapters(twin) and twin.training is not None:  # no format has such an optimiser, so a writer says so
        twin.training = TrainingConfig({"type": "LoRA adapters"}, twin.training.losses)
    statistics = {node.outputs[0]: node.inputs[0] for node in twin.nodes if node.op is running_statistic}
    for item in statistics.values():
        if item.kind == "parameter":
            twin.set_kind(item, "constant")
    _bypass(twin, statistics)
    sites = list(filter(_is_seeded, twin.nodes))
    seeds = [node.operands[-1] for node in sites]
    editing.rewire(twin, {node: Call(node.op, (*node.operands[:-1], None), node.attributes) for node in sites})
    remove_unread(twin, seeds)
    if twin.run_counter is not None:
        editing.remove(twin, twin.unused([twin.run_counter]))
    return twin, None if outputs is None else twin.outputs


def _is_seeded(node: Node) -> bool:
    return node.op is dropout_site and node.operands[-1] is not None
