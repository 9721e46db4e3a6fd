"""Chooses the output to learn from, and keeps, replaces or adds its head."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unfreeze import ops, tuning
from unfreeze._util.errors import GraphError, OpError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph, data_of
from unfreeze.core import dtypes
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Node, Variable, is_stored, producer, type_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.finetune.data.examples import Examples, Say, fixed_batch_size
from unfreeze.finetune.settings import Settings
from unfreeze.passes import heads, scores
from unfreeze.passes.matching import Pattern, is_a, made_by, match, source_of
from unfreeze.passes.reals import levels_of, real
from unfreeze.passes.surgery import data_dependent
from unfreeze.passes.weights import WeightFinder

_MOST_TRIED = 16
_P = Pattern(name="p")
_REST = Pattern(ops.subtract, [Pattern(), _P], through=Trait.FORWARDS)
_PAIR = Pattern(ops.concatenate, [_REST, _P], call="join", through=Trait.FORWARDS)


@dataclass
class Head:
    action: str
    """Whether it was "kept", "replaced" or "added"."""
    output: Variable
    logits: Variable
    """With a row for each example. For a regression, the values."""
    activation: str | None
    weights: list[Variable] = field(default_factory=list)
    """The new ones."""
    unit: float = 1.0
    """How many times as large as usual they are."""


def _activation(output: Variable) -> str | None:
    return found[0].kind if (found := scores.final_activation(output)) else None


def last_op(output: Variable) -> Node | None:
    return producer(source_of(output, Trait.FORWARDS))


def paired_sigmoid(output: Variable) -> Variable | None:
    """The `p` of the columns `1 - p` and `p`, in which scikit-learn gives two classes."""
    found = match(_PAIR, output) if (output.shape or ())[1:] == (2,) else None
    return found["p"] if found and len(found["join"].inputs) == 2 and _activation(found["p"]) == "sigmoid" else None


def _floats_behind(output: Variable, data: set[Variable], stays_quantized: bool) -> Variable | None:
    """The output, or the scores that it picks a class from. A loss has none."""
    if stays_quantized and levels_of(output):
        return real(output)
    x: Variable | None = output
    while x is not None and not (dtypes.is_float(x.dtype) and not type_of(x).containers):
        operands = node.inputs if (node := producer(x)) else []
        x = next((item for item in operands if item in data), None)
    return x if x is not None and x in data and producer(x) is not None and x.shape != () else None


def _last_layer(graph: Graph, data: set[Variable]) -> list[Variable]:
    """For a graph that ends in its loss, as those of SameDiff do: its last dense layer, with bias and activation."""
    found: list[Variable] = []
    for node in data_of(graph).nodes:
        read = [item for item in node.inputs if item in data]
        follows = read == found and is_a(node, (Trait.FORWARDS, ops.add, ops.softmax, ops.sigmoid, ops.log_softmax))
        if len(read) == 1 and (follows or is_a(node, (ops.matmul, ops.linear))):
            found = [node.outputs[0]]
    return found


def find_scores(graph: Graph, name: str | None, prefers: Callable[[Variable], bool], stays_quantized: bool) -> Variable:
    """The variable to learn from: the one that is named, or the likeliest among the outputs."""
    data, former = data_dependent(data_of(graph).nodes), graph.outputs
    behind = [_floats_behind(output, data, stays_quantized) for output in ([graph[name]] if name else former)]
    found = [item for item in behind if item is not None]
    if not (found := found or ([] if name else _last_layer(graph, data))):
        raise GraphError(f"found no scores or features in {listed(former)}; name a float variable with --scores")

    def doubts(item: Variable) -> tuple[bool, bool, bool]:
        inner = item if (behind := _normalised(item)) is None else behind
        is_bare = _activation(inner) is None and paired_sigmoid(inner) is None
        return not prefers(item), is_bare, heads.head_input(inner) is None

    return min(found, key=doubts)


def _normalised(output: Variable) -> Variable | None:
    """The probabilities that scikit-learn's converter divides by their sum once more."""
    division = made_by(output, ops.divide, Trait.KEEPS_VALUES)
    if division is None or _activation(x := division.inputs[0]) not in ("softmax", "sigmoid"):
        return None
    between = nodes_between([x], [division.inputs[1]])
    return x if any(node.op is ops.norm and node.attributes["ord"] == 1 for node in between) else None


def keep_only(graph: Graph, output: Variable, inputs: list[Variable]) -> None:
    """The `inputs` stay even if nothing reads them, as programs that feed them would otherwise fail."""
    data = data_of(graph)
    data.training = None
    graph.prune([output, *inputs])
    graph.outputs = [output]
    # A writer leaves out an input whose readers it knows to be gone.
    data.origin = data.origin.within(set(data.variables.values()))


def name_coefficients(graph: Graph) -> None:
    """A linear model of scikit-learn has them as attributes of its node, which do not count as weights."""
    (output,), finder = graph.outputs, WeightFinder(data_of(graph))
    if (inner := _normalised(output)) is not None:
        output = inner
    if any(map(finder.is_weight, graph.variables)) or (layer := heads.head_input(output)) is None:
        return
    for item in leaves(nodes_between([layer], [output]), [output]):
        if is_stored(item) and item.shape and dtypes.is_float(item.dtype):
            name = data_of(graph).fresh_name("coefficients" if len(item.shape) > 1 else "intercepts")
            graph.replace(item, graph.constant(name, item.value))


def head_weights(graph: Graph, head: Head) -> list[Variable]:
    if head.weights or (layer := heads.head_input(head.output)) is None:
        return head.weights
    stored = leaves(nodes_between([layer], [head.output]), [head.output])
    finder = WeightFinder(data_of(graph))
    return [item for item in stored if item.kind == "parameter" or finder.is_weight(item)]


def _as_rows(x: Variable, width: int) -> Any:
    return x if (x.shape or ())[1:] == (width,) else ops.reshape(x, (-1, width))


def rename_output(graph: Graph, old: Variable, new: Variable) -> Variable:
    """Makes `new` the output, under the name of `old`."""
    if new is not old:
        name = old.name
        old.rename(data_of(graph).fresh_name(f"{name}_inner"))
        new.rename(name)
    graph.outputs = [new]
    return new


class Ending:
    """How the model ends, and how a task makes a head of that.

    `shape` is that of an example's output, and `interface` holds the outputs that the file had.
    """

    def __init__(
        self,
        graph: Graph,
        examples: Examples,
        shape: tuple[int, ...],
        interface: Sequence[Variable],
        settings: Settings,
        say: Say,
    ) -> None:
        self.graph, self.examples, self.shape, self.seed, self.say = graph, examples, shape, settings.seed, say
        self.interface, self.settings = interface, settings
        per_token = examples.are_tokens and len(shape) > 1 and (self.output.shape or (0, 0))[1] != 1
        self.count = math.prod(shape) if sum(size != 1 for size in shape) < 2 and not per_token else None
        """Of the scores; None unless an example gets a single row of them."""

    @property
    def output(self) -> Variable:
        return self.graph.outputs[0]

    @property
    def activation(self) -> str | None:
        return _activation(self.output)

    def end_at(self, x: Variable) -> None:
        """Drops what follows `x`, and keeps the output's name."""
        rename_output(self.graph, self.output, ops.identity(x))

    def unnormalise(self) -> bool:
        """Leaves out a last division of probabilities by their sum, and says if there was one."""
        if (inner := _normalised(self.output)) is not None:
            self.end_at(inner)
        return inner is not None

    def shape_of(self, x: Variable) -> tuple[int, ...]:
        """For the first example, with the batch in front."""
        rows = [0] * (fixed_batch_size(self.graph) or 1)
        return self.graph.run(self.examples.feeds(rows), [x])[x.name].shape

    def last_with(self, rank: int, suits: Callable[[tuple[int, ...]], bool]) -> Variable | None:
        """The last features of this rank on the way to the output, whose shape `suits`."""
        nodes = nodes_between((), [self.output])
        data = data_dependent(nodes)
        found = [x for node in nodes for x in node.outputs if x in data and dtypes.is_float(x.dtype)]
        found = [x for x in found if len(x.shape or ()) == rank][-_MOST_TRIED:]
        return next((x for x in reversed(found) if suits(self.shape_of(x))), None)

    def add_output(self, x: Variable, name: str) -> Variable:
        self.graph.outputs = [x.rename(data_of(self.graph).fresh_name(name))]
        return x

    def unpair(self) -> None:
        """Leaves the `p` of the columns `1 - p` and `p`."""
        if (second := paired_sigmoid(self.output)) is not None:
            self.end_at(second)
            self.count = 1

    def keep(self, logits: Variable) -> Head:
        assert self.count is not None
        self.say(f"Head: kept, as {self.output.name!r} has a width of {self.count}, which fits the labels.")
        return Head("kept", self.output, _as_rows(logits, self.count), self.activation)

    def renew(self, width: int, wanted: str | None, name: str) -> Head:
        """Replaces the last dense layer, to end in the activation that is `wanted`. Or adds one, which gives `name`."""
        graph, output, count, shape, activation = self.graph, self.output, self.count, self.shape, self.activation
        layer = heads.head_input(output)
        if count and layer is not None and (head := self.replaced(width, wanted)):
            dropped = f" without a {activation}" if activation and not wanted else ""
            self.say(f"Head: replaced, as {head.output.name!r} had a width of {count} and needs {width}{dropped}.")
            return head
        features = scores.logits(output)
        inner = (layer.shape or (None,))[-1] if layer is not None else None
        if layer is not None and isinstance(inner, int) and len(shape) == 2 and (activation or shape[-1] >= 4 * inner):
            features, shape = layer, (shape[0], inner)  # scores for each token, as of a language model
        read = repr(features.name)
        if count is None:
            features, count, read = self.examples.pooled(graph, features, shape)
        self.say(f"Head: added, a dense layer from {count} to {width} on {read}.")
        logits, weights = dense_layer(graph, _as_rows(features, count), count, width)
        return Head("added", self.add_output(logits, name), logits, None, weights)

    def replaced(self, width: int, wanted: str | None) -> Head | None:
        """None if the model has no last dense layer to replace."""
        graph, output, activation = self.graph, self.output, self.activation
        before = set(graph.parameters.values())
        try:
            logits = tuning.replace_head(graph, width, seed=self.seed, quantized=self.settings.keep_quantized or None)
            logits = _as_rows(logits, width)
        except (GraphError, OpError):
            return None
        if self.settings.keeps_structure and (activation, wanted) == ("sigmoid", "softmax"):
            wanted = activation  # it ranks classes just as well
        if wanted != activation:
            output = rename_output(graph, output, getattr(ops, wanted or "identity")(logits))
        new = [item for item in graph.parameters.values() if item not in before]
        return Head("replaced", output, logits, wanted, new)


def dense_layer(graph: Graph, x: Variable, count: int, width: int) -> tuple[Variable, list[Variable]]:
    """It starts at zero, so that its first errors do not disturb what the layers below have learnt."""
    shapes = {"head.weight": (count, width), "head.bias": (width,)}
    weight, bias = (graph.parameter(data_of(graph).fresh_name(key), np.zeros(shapes[key], x.dtype)) for key in shapes)
    return ops.linear(x, weight, bias), [weight, bias]
