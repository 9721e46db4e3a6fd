"""What only training needs: it is noted on loading, and taken out for the formats that other programs read."""

from __future__ import annotations

from collections.abc import Sequence

from unfreeze.core import editing
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.training import TrainingConfig
from unfreeze.core.variable import Node, Variable, trace_of
from unfreeze.ops.nn.tuning import dropout_site, running_statistic
from unfreeze.passes.copying import snapshot
from unfreeze.passes.lora import merge_adapters, mergeable
from unfreeze.passes.masters import markers, write_back
from unfreeze.passes.surgery import bypass, remove_unread


def note_momentum(mean: Variable, momentum: float) -> None:
    """Keeps what a file says of a batch norm's running statistics, which only training mode needs."""
    if isinstance(graph := trace_of(mean), GraphData):
        graph.momenta[mean.name] = float(momentum)


def finished(graph: GraphData, outputs: Sequence[Variable] | None) -> tuple[GraphData, Sequence[Variable] | None]:
    """The graph and outputs to write: these, or their twins in a copy that shares all unchanged arrays."""
    if not (
        mergeable(graph)
        or markers(graph)
        or any(node.op is running_statistic or _is_seeded(node) for node in graph.nodes)
    ):
        return graph, outputs
    twin = snapshot(graph)
    twin.derivations = []
    if outputs is not None:
        twin.outputs = [twin.variables[item.name] for item in outputs]
    if markers(twin):
        write_back(twin)
        twin.training = twin.training and TrainingConfig({"type": "quantised weights"}, twin.training.losses)
    if merge_adapters(twin) and twin.training is not None:  # no format has such an optimiser, so a writer says so
        twin.training = TrainingConfig({"type": "LoRA adapters"}, twin.training.losses)
    statistics = {node.outputs[0]: node.inputs[0] for node in twin.nodes if node.op is running_statistic}
    for item in statistics.values():
        if item.kind == "parameter":
            twin.set_kind(item, "constant")
    bypass(twin, statistics)
    sites = list(filter(_is_seeded, twin.nodes))
    seeds = [node.operands[-1] for node in sites]
    editing.rewire(twin, {node: Call(node.op, (*node.operands[:-1], None), node.attributes) for node in sites})
    remove_unread(twin, seeds)
    if twin.run_counter is not None:
        editing.remove(twin, twin.unused([twin.run_counter]))
    return twin, None if outputs is None else twin.outputs


def _is_seeded(node: Node) -> bool:
    return node.op is dropout_site and node.operands[-1] is not None
