"""Runs two models on the same inputs, and finds where they part."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from unfreeze._util.errors import FeedError, GraphError, OpError, UnfreezeError
from unfreeze.analysis import pairing
from unfreeze.analysis.difference import Difference, difference
from unfreeze.analysis.layer_errors import LayerError, is_quantized, layer_errors
from unfreeze.analysis.samples import Sizes, sample_feeds
from unfreeze.api.differentiation import as_list
from unfreeze.api.graph import Graph, Keys, data_of
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Feeds
from unfreeze.core.variable import Variable, array_of, graph_of, is_stored, producer, type_of
from unfreeze.core.walk import nodes_between
from unfreeze.engine.choice import Engine


@dataclass(frozen=True)
class Comparison:
    outputs: list[Difference]
    first: Difference | None
    """If an output differs, the first tensor in running order that does, of those that have a counterpart."""
    unpaired: list[str]
    """Outputs that only one model has."""
    inputs: dict[str, str]
    """The second model's name for each input of the first."""
    feeds: dict[str, Array]
    layers: list[LayerError] = field(default_factory=list)
    """If one model is the other quantised: its layers, by the error that each adds, the worst first."""

    @property
    def agrees(self) -> bool:
        return not self.unpaired and all(output.agrees for output in self.outputs)

    def __bool__(self) -> bool:
        return self.agrees


class _Side:
    def __init__(self, graph: Graph, feeds: Mapping[Variable, Any], label: str) -> None:
        self._graph, self.feeds, self._label = graph, dict(feeds), label
        if (counter := data_of(graph).run_counter) is not None:  # so that each run draws the same random numbers
            self.feeds.setdefault(counter, 0)

    def run(self, wanted: list[Variable], engine: Engine, device: str = "cpu") -> list[Any]:
        try:
            results = self._graph.run(self.feeds, wanted, engine, device=device)
        except UnfreezeError as error:
            error.args = (f"the {self._label} model: {error}",)
            raise
        return [results[item.name] for item in wanted]


def compare(
    first: Graph,
    second: Graph,
    feeds: Feeds | None = None,
    outputs: Keys | None = None,
    *,
    pairs: Mapping[str, str] | None = None,
    sizes: Sizes | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    seed: int = 0,
    engine: Engine = "auto",
    device: str = "cpu",
) -> Comparison:
    """Compares the outputs, and if they differ, the tensors before them. The result is true if all outputs agree.

    `feeds`, `outputs` and `sizes` use the first graph's names, and `pairs` maps those to the second's where name, type
    and position do not tell. `feeds` may hold inputs that only the second has; missing ones come from `sample_feeds`.
    Floats agree within `atol + rtol * abs(first)`. By default `rtol` suits the coarser dtype (1e-4 for float32),
    and `atol` is `rtol` times the tensor's median magnitude, masked scores apart. Other dtypes must be equal.
    """
    if not all(tolerance is None or 0 <= tolerance < math.inf for tolerance in (rtol, atol)):
        raise GraphError(f"expected finite tolerances that are not negative, got rtol={rtol} and atol={atol}")
    chosen = {first[name]: second[other] for name, other in (pairs or {}).items()}
    results, unpaired = _paired_outputs(first, second, outputs, chosen)
    inputs, fed, others = _feed_both(first, second, feeds or {}, results, chosen, sizes, seed)
    made_up = [item for item in fed if item not in {first[key] for key in feeds or () if key in first}]
    sides = _Side(first, fed, "first"), _Side(second, others, "second")

    def differences() -> list[Difference]:
        ours, theirs = sides[0].run(list(results), engine, device), sides[1].run(list(results.values()), engine, device)
        return [difference(*entry, rtol, atol) for entry in zip(results, results.values(), ours, theirs, strict=True)]

    try:
        found = differences()
    except OpError as error:
        advice = "\nThe inputs were generated; give sizes or data that the model takes." if made_up else ""
        raise type(error)(f"{error}{advice}") from None
    if made_up and all(entry.agrees for entry in found) and any(entry.nans for entry in found):
        # NaN proves nothing, and values from 0 to 1 suit roots and logarithms. Both models read the same arrays.
        for array in (fed[item] for item in made_up if dtypes.is_float(item.dtype) and type_of(item).is_plain):
            array[...] = np.abs(np.tanh(array))
        found = differences()
    differing = {item: entry for item, entry in zip(results, found, strict=True) if not entry.agrees}
    if 0 < sum(entry.nans for entry in found) == sum(math.prod(entry.shape) for entry in found) and not differing:
        raise FeedError("both models give nothing but NaN for these inputs, which proves nothing; give others")
    origin = _first_difference(sides, inputs, results, differing, rtol, atol) if differing else None
    used = {item.name: array for item, array in (others | fed).items() if item not in inputs.values() or item in fed}
    layers = []
    if differing and (is_first := is_quantized(data_of(first))) != is_quantized(data_of(second)):
        floats = (
            (second, first, sides[1].feeds, results.values()) if is_first else (first, second, sides[0].feeds, results)
        )
        layers = layer_errors(*floats[:3], list(floats[3]))
    return Comparison(found, origin, unpaired, {item.name: twin.name for item, twin in inputs.items()}, used, layers)


def _feed_both(
    first: Graph,
    second: Graph,
    feeds: Feeds,
    results: Mapping[Variable, Variable],
    chosen: Mapping[Variable, Variable],
    sizes: Sizes | None,
    seed: int,
) -> tuple[dict[Variable, Variable], dict[Variable, Any], dict[Variable, Any]]:
    """Which inputs go together, and the feeds of each graph."""
    own = {second[key]: data for key, data in feeds.items() if key not in first and key in second}
    given = {first[key]: data for key, data in feeds.items() if key in first or key not in second}
    inputs = pairing.pair_up("inputs", first.inputs, [item for item in second.inputs if item not in own], chosen)
    for item in given.keys() - inputs.keys():  # inner tensors can be fed too
        if item in chosen or item.name in second:
            inputs[item] = chosen[item] if item in chosen else second[item.name]
    sizes = _common_sizes(inputs, list(given), sizes)
    ours = sample_feeds(first, sizes, given=given, outputs=list(results), batch=2, seed=seed)
    fed = {first[name]: array for name, array in ours.items()}
    passed_on = own | {inputs[item]: array for item, array in fed.items() if item in inputs}
    try:
        theirs = sample_feeds(second, given=passed_on, outputs=list(results.values()), batch=2, seed=seed)
    except FeedError as error:
        raise FeedError(f"the second model: {error}") from None
    return inputs, fed, {second[name]: array for name, array in theirs.items()}


def _paired_outputs(
    first: Graph, second: Graph, keys: Keys | None, chosen: Mapping[Variable, Variable]
) -> tuple[dict[Variable, Variable], list[str]]:
    wanted = [first[key] for key in ([] if keys is None else as_list(keys))]
    known = {**{item: second[item.name] for item in wanted if item.name in second}, **chosen}
    is_known = wanted and all(item in known for item in wanted)
    pairs = known if is_known else pairing.pair_up("outputs", first.outputs, second.outputs, known) | known
    if wanted:
        return {item: pairs[item] if item in pairs else second[item.name] for item in wanted}, []
    pairs = {item: pairs[item] for item in first.outputs if item in pairs}
    if not pairs:
        raise GraphError("expected models with outputs to compare")
    paired = {*pairs, *pairs.values()}
    return pairs, [item.name for item in (*first.outputs, *second.outputs) if item not in paired]


def _common_sizes(inputs: Mapping[Variable, Variable], given: list[Variable], sizes: Sizes | None) -> Sizes:
    """Adds what only the second model fixes."""
    found: dict[str, Any] = {}
    for ours, theirs in inputs.items():
        if ours in given or theirs.shape is None:
            continue
        if type_of(theirs).static_shape is not None and type_of(ours).static_shape is None:
            found[ours.name] = theirs.shape
        else:
            pairs = zip(ours.shape or (), theirs.shape, strict=False)
            found |= {name: size for name, size in pairs if isinstance(name, str) and isinstance(size, int)}
    return {**found, **(sizes or {})}


def _first_difference(
    sides: tuple[_Side, _Side],
    inputs: Mapping[Variable, Variable],
    results: Mapping[Variable, Variable],
    differing: Mapping[Variable, Difference],
    rtol: float | None,
    atol: float | None,
) -> Difference:
    ours = nodes_between(sides[0].feeds, differing)
    theirs = nodes_between(sides[1].feeds, [results[item] for item in differing])
    pairs = pairing.inner_pairs(ours, theirs, inputs) | {item: results[item] for item in differing}
    hidden = pairing.steps_within_nodes(graph_of(next(iter(differing)))).difference(differing)
    pending = [item for node in ours for item in node.outputs if item in pairs and item not in hidden]
    count = 32
    while pending:  # a few at a time, as all the tensors of a large model may not fit in memory
        chunk, pending, count = pending[:count], pending[count:], min(2 * count, 256)
        twins = [pairs[item] for item in chunk]
        for entry in zip(chunk, twins, sides[0].run(chunk, "reference"), sides[1].run(twins, "reference"), strict=True):
            found = differing.get(entry[0]) or difference(*entry, rtol, atol)
            # Converters keep the names of tensors whose axes they reorder.
            is_reordered = found.shape != found.other_shape and sorted(found.shape) == sorted(found.other_shape)
            if entry[0] in differing or not (found.agrees or is_reordered):
                return replace(found, stored_operands=_stored_that_differ(entry[0], entry[1], hidden))
    return next(iter(differing.values()))


def _stored_that_differ(ours: Variable, theirs: Variable, hidden: set[Variable]) -> tuple[str, ...]:
    twins = {item.name: item for item in graph_of(theirs).variables.values()}
    our_node, their_node = producer(ours), producer(theirs)
    if our_node and their_node and our_node.op is their_node.op:
        twins |= {x.name: y for x, y in zip(our_node.inputs, their_node.inputs, strict=False) if x.shape == y.shape}
    found, pending = [], list(our_node.inputs if our_node else ())
    for item in pending:
        if item in hidden and (node := producer(item)) is not None:
            pending.extend(operand for operand in node.inputs if operand not in pending)
        elif is_stored(item) and type_of(item).is_plain and item.name in twins:
            twin = twins[item.name]
            if is_stored(twin) and not difference(item, twin, array_of(item), array_of(twin), None, None).agrees:
                found.append(item.name)
    return tuple(dict.fromkeys(found))
