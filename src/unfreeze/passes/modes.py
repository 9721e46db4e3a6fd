"""Batch norm and dropout in training mode. The graph only marks their places; a step's private copy turns them on."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import TrainingError
from unfreeze.core import dtypes, editing
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Feeds, checked_feeds
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.program import value_of
from unfreeze.core.training import TrainingConfig
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Node, Variable, is_stored, producer
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.ops.nn.normalization import moving_average
from unfreeze.ops.nn.tuning import DEFAULT_MOMENTUM, dropout_site, noise_site, running_statistic, statistics_in
from unfreeze.passes.matching import made_by, readers_of, source_of, way_back
from unfreeze.passes.surgery import call_of, remove_unread, substitute

TrainingMode: TypeAlias = bool | Literal["batch_norm", "dropout"]
_KINDS = ("batch_norm", "dropout")
_PASSES_ON = Trait.KEEPS_VALUES | Trait.RESHAPES
_MEAN, _VARIANCE = 3, 4
_FIRST_STREAM = 2**32
"""Past the random streams of any graph."""


def kinds_of(mode: Any) -> tuple[str, ...]:
    if isinstance(mode, bool | np.bool_):
        return _KINDS if mode else ()
    if not (isinstance(mode, str) and mode in _KINDS):
        raise TrainingError(f"expected training_mode to be True, False, 'batch_norm' or 'dropout', got {mode!r}")
    return (mode,)


def _marker(x: Variable) -> Node | None:
    return made_by(x, running_statistic, _PASSES_ON)


def prepare_graph(graph: GraphData, config: TrainingConfig) -> None:
    """Marks what the config's steps will turn on, and leaves it in inference mode. Doing so twice is harmless."""
    found = "batch_norm" in config.training_mode and _prepare_norms(graph, config.losses)
    found |= "dropout" in config.training_mode and _prepare_dropout(graph, config.losses)
    if config.training_mode and not found and not config.state:
        wanted = " or ".join(config.training_mode).replace("batch_norm", "batch norm with running statistics")
        message = f"training_mode changes nothing, as the loss depends on no {wanted}; exporters often take those out"
        warnings.warn(message, stacklevel=4)


def _prepare_dropout(graph: GraphData, losses: Sequence[Variable]) -> bool:
    nodes = nodes_between((), losses)
    active = [node for node in nodes if node.op in (ops.dropout, ops.alpha_dropout)]
    editing.rewire(
        graph, {node: call_of(dropout_site, *node.operands, alpha=node.op is ops.alpha_dropout) for node in active}
    )
    if not any(node.op in (dropout_site, noise_site) for node in nodes):
        return False
    if graph.run_counter is None:
        graph.run_counter = graph.add_placeholder(graph.fresh_name("run_counter"), TensorType(dtypes.INT64, ()))
    return True


def _prepare_norms(graph: GraphData, losses: Sequence[Variable]) -> bool:
    norms = [node for node in nodes_between((), losses) if node.op is ops.batch_norm]
    norms = [node for node in norms if _standing(graph, node.inputs[_MEAN]) != "fixed"]
    momenta: dict[Variable, float] = {}
    stuck: list[Node] = []
    for norm in norms:
        _use_running_statistics(graph, norm)
        operands = norm.inputs[_MEAN:]
        if all(map(_is_fixed, operands)) and not any(map(_marker, operands)):
            stated = (graph.momenta.get(item.name) for item in way_back(operands[0], _PASSES_ON))
            momentum = next((value for value in stated if value is not None), DEFAULT_MOMENTUM)
            if momentum >= 1:  # how some exporters say that the layer is in inference mode
                stuck.append(norm)
                momentum = DEFAULT_MOMENTUM
            for place in (_MEAN, _VARIANCE):
                momenta.setdefault(_own_statistic(graph, norm, place), momentum)
    if stuck:
        others = f" and {len(stuck) - 1} more" if stuck[1:] else ""
        message = (
            f"the file gives the {stuck[0]}{others} a momentum of 1, with which its statistics would never move; "
            f"using {DEFAULT_MOMENTUM}. To keep them fixed, leave batch_norm out of training_mode"
        )
        warnings.warn(message, stacklevel=5)
    with graph.undoing_on_error():
        substitute(graph, {item: running_statistic(item, momentum) for item, momentum in momenta.items()})
    statistics = statistics_in(nodes_between((), losses))
    for item in statistics:
        graph.set_kind(item, "parameter")  # as plans build constants in
    return bool(statistics)


def _standing(graph: GraphData, statistic: Variable) -> str | None:
    return graph.origin.standing(source_of(statistic, _PASSES_ON).name)


def _is_fixed(x: Variable) -> bool:
    source = source_of(x, _PASSES_ON)
    return is_stored(source) or all(item.kind == "constant" for item in leaves(nodes_between((), [x]), [x]))


def _use_running_statistics(graph: GraphData, norm: Node) -> None:
    """Puts a layer that was exported in training mode into inference mode."""
    averages = [
        node for item in norm.inputs[_MEAN:] for node in graph.readers(item) if node.op is moving_average
        if made_by(item, ops.batch_statistics)
    ]  # fmt: skip
    if len(averages) == 2:
        running = (node.inputs[0] for node in averages)
        editing.rewire(graph, {norm: Call(norm.op, (*norm.operands[:_MEAN], *running), norm.attributes)})


def _final_readers(x: Variable) -> Iterator[tuple[Node, int]]:
    for node, operand in readers_of(x, _PASSES_ON):
        if node.op is not moving_average:
            paired = enumerate(node.op.schema.paired(node.operands))
            yield from ((node, place) for place, (role, item) in paired if item is operand and role.use == "data")


def _own_statistic(graph: GraphData, norm: Node, place: int) -> Variable:
    """The stored tensor behind an operand. Exporters let equal tensors share one, in which case this makes a copy."""

    def is_same_layer(node: Node) -> bool:
        pairs = zip(node.inputs[1:], norm.inputs[1:], strict=True)
        return node.op is norm.op and all(ours is theirs for ours, theirs in pairs)

    operand = norm.inputs[place]
    source = source_of(operand, _PASSES_ON)
    is_free = is_stored(source) and source not in graph.baked
    if is_free and all(at == place and is_same_layer(node) for node, at in _final_readers(source)):
        return source
    own = graph.add_stored(
        graph.fresh_name(f"{operand.name}.running"), "constant", np.array(value_of(operand), order="C")
    )
    operands = (*norm.operands[1:place], own, *norm.operands[place + 1 :])
    calls = [node for node in graph.readers(operand) if is_same_layer(node)]
    editing.rewire(graph, {node: Call(node.op, (node.inputs[0], *operands), node.attributes) for node in calls})
    if producer(operand) is not None:
        remove_unread(graph, [operand])
    return own


def step_feeds(graph: GraphData, config: TrainingConfig, feeds: Feeds) -> dict[Variable, Array]:
    """Masks follow from the number of batches so far, so no run in between and no restart changes them."""
    arrays, counter = checked_feeds(graph, feeds), graph.run_counter
    if "dropout" in config.training_mode and counter is not None and {counter, counter.name}.isdisjoint(feeds or ()):
        arrays[counter] = np.array(config.steps * config.accumulate + config.pending, np.int64)
    return arrays


def turn_on_dropout(graph: GraphData, counter: Variable) -> None:
    graph.run_counter, graph.unseeded = counter, itertools.count(_FIRST_STREAM)
    calls = {}
    for node in [node for node in graph.nodes if node.op is dropout_site]:
        *operands, seed = node.operands
        op = ops.alpha_dropout if node.attributes["alpha"] else ops.dropout
        calls[node] = call_of(op, *operands, graph.random_seed(None) if seed is None else seed)
    for node in [node for node in graph.nodes if node.op is noise_site]:
        x, multiplies = node.inputs[0], node.attributes["multiplies"]
        noise = ops.random_normal(ops.shape(x), float(multiplies), node.attributes["stddev"], dtype=x.dtype)
        calls[node] = call_of(ops.multiply if multiplies else ops.add, x, noise)
    editing.rewire(graph, calls)


def turn_on_norms(graph: GraphData) -> dict[Variable, Variable]:
    """Returns the next value of each running statistic."""
    calls, following = {}, dict[Variable, Variable]()
    for norm in [node for node in graph.nodes if node.op is ops.batch_norm]:
        x, axis, running = norm.inputs[0], norm.attributes["axis"], norm.inputs[_MEAN:]
        markers = [marker for marker in map(_marker, running) if marker is not None]
        if len(markers) < 2:
            continue
        with graph.naming_nodes(norm.name):
            count = ops.cast(ops.size(x) // ops.maximum(ops.size(x, axis), 1), x.dtype)
            has_spread = count > 1  # a single value would be normalised to 0, whatever it is
            mean, variance = ops.batch_statistics(x, axis)
            used = [ops.where(has_spread, new, old) for new, old in zip((mean, variance), running, strict=True)]
            calls[norm] = Call(norm.op, (*norm.operands[:_MEAN], *used), norm.attributes)
            if _standing(graph, markers[1].inputs[0]) != "biased":
                variance = variance * (count / ops.maximum(count - 1, 1))
            for marker, seen in zip(markers, (mean, variance), strict=True):
                old = following.get(marker.inputs[0], marker.inputs[0])  # a layer that runs twice is updated twice
                seen = ops.reshape(ops.cast(seen, old.dtype), ops.shape(old))
                new = moving_average(old, seen, marker.attributes["momentum"])
                following[marker.inputs[0]] = ops.where(has_spread & ops.isfinite(new), new, old)
    editing.rewire(graph, calls)
    return following
