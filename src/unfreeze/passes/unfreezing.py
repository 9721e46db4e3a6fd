"""Chooses what `unfreeze` and `freeze` act on, and prepares it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from unfreeze._util.errors import GraphError
from unfreeze.core.feeds import Key
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import Variable
from unfreeze.passes import masters, sharing
from unfreeze.passes.quantized_weights import QuantizedWeight, layers_of, quantized_weights, unwritable
from unfreeze.passes.weights import WeightFinder, dotted, matching


class _Choice:
    def __init__(self, graph: GraphData, patterns: Sequence[Key], quantized: Sequence[QuantizedWeight]) -> None:
        finder = WeightFinder(graph)
        self.weights = list(filter(finder.is_weight, graph.variables.values()))
        paths = {item: finder.paths(item) for item in self.weights}
        for weight in quantized:
            nodes = (*weight.readers, *layers_of(weight))
            names = (
                weight.stored.name,
                *(node.outputs[0].name for node in weight.readers),
                *(node.name for node in nodes),
            )
            paths[weight.stored] = {dotted(name) for name in names if name}
        matched = matching(graph, patterns, paths, "weights")
        self.quantized = [weight for weight in quantized if weight.stored in matched or weight.master in matched]
        integers = {weight.stored for weight in quantized}
        self.floats = [item for item in matched if item not in integers]

    def with_masters(self) -> list[Variable]:
        return list(
            dict.fromkeys(
                [*self.floats, *(item for weight in self.quantized for item in masters.parameters_of(weight))]
            )
        )


def _mastered(graph: GraphData) -> list[QuantizedWeight]:
    return (
        [weight for weight in quantized_weights(graph) if weight.master is not None] if masters.markers(graph) else []
    )


def to_freeze(graph: GraphData, patterns: Sequence[Key]) -> list[Variable]:
    return _Choice(graph, patterns, _mastered(graph)).with_masters()


def to_unfreeze(graph: GraphData, patterns: Sequence[Key], with_quantized: bool) -> list[Variable]:
    quantized = quantized_weights(graph) if with_quantized else _mastered(graph)
    try:
        choice = _Choice(graph, patterns, quantized)
    except GraphError as error:
        raise GraphError(f"{error}{_advice(graph, with_quantized)}") from None
    if with_quantized and not patterns and (advice := _advice(graph, True)):
        warnings.warn(f"some weights stay frozen{advice}", stacklevel=3)
    if not patterns:
        choice.floats = _without_frozen(graph, choice.floats)
    if graph.origin.is_export:
        if sharing.separate(graph, choice.floats):
            choice = _Choice(graph, patterns, quantized)
        sharing.warn_of_merged([item for item in choice.floats if item.kind == "constant"])
        choice.floats = sharing.tie(graph, choice.floats, choice.weights)
    if new := [weight for weight in choice.quantized if weight.master is None]:
        masters.add_masters(graph, new)
    return choice.with_masters()


def _without_frozen(graph: GraphData, weights: list[Variable]) -> list[Variable]:
    kept = [item for item in weights if item.kind == "parameter" or graph.origin.standing(item.name) != "frozen"]
    if weights and not kept:
        raise GraphError("the file freezes every layer; name those to train, or all with unfreeze('*')")
    return kept


def _advice(graph: GraphData, with_quantized: bool) -> str:
    if not with_quantized and quantized_weights(graph):
        return "; its quantised weights are trained with unfreeze(quantized=True), or as floats after dequantize()"
    causes = [
        f"those of the {nodes[0]} cannot be written back, as {cause}" for cause, nodes in unwritable(graph).items()
    ]
    return f"; {'; '.join(causes)}. To train them as floats, call dequantize()" if causes else ""
