"""Chooses the output to learn from, keeps, replaces or adds its head, and picks the loss."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unfreeze import ops, tuning
from unfreeze._util.errors import GraphError, OpError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph, data_of
from unfreeze.core import dtypes
from unfreeze.core.variable import Node, Variable, is_stored, producer, type_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.finetune.examples import Examples, Say, inputs_of
from unfreeze.finetune.images import Images
from unfreeze.finetune.labels import Targets
from unfreeze.finetune.texts import Texts
from unfreeze.passes import heads, scores
from unfreeze.passes.surgery import data_dependent
from unfreeze.passes.weights import WeightFinder

_MEANINGS = {"softmax": "probabilities", "sigmoid": "probabilities", "log_softmax": "log_probabilities"}
_RANGES = {"relu": (0, math.inf), "softplus": (0, math.inf), "exp": (0, math.inf), "tanh": (-1, 1)}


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

    @property
    def meaning(self) -> str:
        return _MEANINGS.get(self.activation or "", "logits")


def widened(x: Variable) -> Any:
    return ops.cast(x, dtypes.FLOAT32) if x.dtype.itemsize < 4 else x


def _cast(x: Any, dtype: Any) -> Any:
    return x if x.dtype == dtype else ops.cast(x, dtype)


def _activation(output: Variable) -> str | None:
    return found[0].kind if (found := scores.final_activation(output)) else None


def _last_op(output: Variable) -> Node | None:
    while (node := producer(output)) is not None and node.op.name == "identity":
        output = node.inputs[0]
    return producer(output)


def _paired_sigmoid(output: Variable) -> Variable | None:
    """The `p` of the columns `1 - p` and `p`, in which scikit-learn gives two classes."""
    if (node := _last_op(output)) is None or node.op.name != "concatenate" or len(node.inputs) != 2:
        return None
    rest, p = _last_op(node.inputs[0]), node.inputs[1]
    is_rest = rest is not None and rest.op.name == "subtract" and rest.inputs[1] is p
    return p if is_rest and _activation(p) == "sigmoid" and (output.shape or ())[1:] == (2,) else None


def _floats_behind(output: Variable, data: set[Variable]) -> Variable | None:
    """The output, or the scores that it picks a class from. A loss has none."""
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
        follows = read == found and node.op.name in ("add", "identity", "softmax", "sigmoid", "log_softmax")
        if len(read) == 1 and (follows or node.op.name in ("matmul", "linear")):
            found = [node.outputs[0]]
    return found


def keep_scores(graph: Graph, name: str | None, say: Say) -> None:
    """Leaves one output, as training would outdate the others."""
    data, former = data_dependent(data_of(graph).nodes), graph.outputs
    behind = [_floats_behind(output, data) for output in ([graph[name]] if name else former)]
    found = [item for item in behind if item is not None]
    if not (found := found or ([] if name else _last_layer(graph, data))):
        raise GraphError(f"found no scores or features in {listed(former)}; name a float variable with --scores")

    def doubts(item: Variable) -> tuple[bool, bool]:
        return _activation(item) is None and _paired_sigmoid(item) is None, heads.head_input(item) is None

    output = min(found, key=doubts)
    if dropped := [item.name for item in former if item is not output]:
        say(f"Output: {output.name!r}. Left out {listed(dropped)}.")
    keep_only(graph, output, graph.inputs)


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
    return list(filter(WeightFinder(data_of(graph)).is_weight, stored))


def score_count(output: Variable, shape: tuple[int, ...], examples: Examples) -> int | None:
    """None unless an example, for which the output has `shape`, gets a single row of numbers."""
    per_token = isinstance(examples, Texts) and len(shape) > 1 and (output.shape or (0, 0))[1] != 1
    return math.prod(shape) if sum(size != 1 for size in shape) < 2 and not per_token else None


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


def _without_bounds(graph: Graph, targets: Targets, say: Say) -> None:
    """Takes away a final activation that cannot give the targets of a regression."""
    (output,) = graph.outputs
    if (node := _last_op(output)) and node.op.name in _RANGES and (output.shape or ())[1:] in ((), (targets.width,)):
        least, most = _RANGES[node.op.name]
        if targets.values.min() < least or targets.values.max() > most:
            rename_output(graph, output, ops.identity(node.inputs[0]))
            say(f"Took away the final {node.op.name}, as the labels lie outside its range.")


def fit_head(graph: Graph, shape: tuple[int, ...], examples: Examples, targets: Targets, seed: int, say: Say) -> Head:
    """`shape` is that of the output for one example."""
    if not targets.names:
        _without_bounds(graph, targets, say)
    (output,), width = graph.outputs, targets.width
    count = score_count(output, shape, examples)
    if (second := _paired_sigmoid(output)) is not None:
        if len(targets.names) == 2:
            say(f"Head: kept, as {output.name!r} holds the probabilities of two classes.")
            return Head("kept", output, scores.logits(second), "sigmoid")
        output, count = rename_output(graph, output, ops.identity(second)), 1
    activation, layer = _activation(output), heads.head_input(output)
    if targets.names:
        is_hidden = (node := _last_op(output)) is not None and node.op.name in ("relu", "tanh")
        fits = (count == width and not is_hidden) or (count, width, activation) == (1, 2, "sigmoid")
    else:
        are_shares = targets.values.min() >= 0 and targets.values.max() <= 1
        fits = count == width and (activation is None or (activation == "sigmoid" and are_shares))
    if count and fits:
        say(f"Head: kept, as {output.name!r} has a width of {count}, which fits the labels.")
        return Head("kept", output, _as_rows(scores.logits(output) if targets.names else output, count), activation)
    if count and layer is not None and (head := _replaced(graph, activation, targets, seed)):
        dropped = f" without a {activation}" if activation and not targets.names else ""
        say(f"Head: replaced, as {head.output.name!r} had a width of {count} and needs {width}{dropped}.")
        return head
    features = scores.logits(output)
    inner = (layer.shape or (None,))[-1] if layer is not None else None
    if layer is not None and isinstance(inner, int) and len(shape) == 2 and (activation or shape[-1] >= 4 * inner):
        features, shape = layer, (shape[0], inner)  # scores for each token, as of a language model
    if count is None:
        name, (features, count, how) = features.name, _pooled(graph, features, shape, examples)
        say(f"Head: added, a dense layer from {count} to {width} on the mean of {name!r} over {how}.")
    else:
        say(f"Head: added, a dense layer from {count} to {width} on {features.name!r}.")
    logits, weights = _dense(graph, _as_rows(features, count), count, width)
    graph.outputs = [logits.rename(data_of(graph).fresh_name("logits" if targets.names else "values"))]
    return Head("added", logits, logits, None, weights)


def _dense(graph: Graph, x: Variable, count: int, width: int) -> tuple[Variable, list[Variable]]:
    """It starts at zero, so that its first errors do not disturb what the layers below have learnt."""
    shapes = {"head.weight": (count, width), "head.bias": (width,)}
    weight, bias = (graph.parameter(data_of(graph).fresh_name(key), np.zeros(shapes[key], x.dtype)) for key in shapes)
    return ops.linear(x, weight, bias), [weight, bias]


def _replaced(graph: Graph, activation: str | None, targets: Targets, seed: int) -> Head | None:
    (output,), width, before = graph.outputs, targets.width, set(graph.variables)
    wanted = {"sigmoid": "softmax"}.get(activation or "", activation) if targets.names else None
    try:
        logits = _as_rows(tuning.replace_head(graph, width, seed=seed), width)
    except (GraphError, OpError):
        return None
    if wanted != activation:
        output = rename_output(graph, output, getattr(ops, wanted or "identity")(logits))
    return Head("replaced", output, logits, wanted, [item for item in graph.parameters.values() if item not in before])


def _pooled(graph: Graph, x: Variable, shape: tuple[int, ...], examples: Examples) -> tuple[Variable, int, str]:
    if isinstance(examples, Texts) and len(shape) == 2:
        roles, wide = examples.roles, widened(x)
        real = ops.not_equal(roles["mask"], 0) if "mask" in roles else ops.not_equal(roles["ids"], examples.pad)
        mask = ops.expand_dims(ops.cast(real, wide.dtype), -1)
        mean = ops.sum(wide * mask, axis=1) / ops.maximum(ops.sum(mask, axis=1), 1)
        return _cast(mean, x.dtype), shape[1], "the tokens that are not padding"
    if isinstance(examples, Images):
        channels_first = examples.format.layout == "chw" and len(shape) > 2
    else:
        given = inputs_of(graph)[0].shape or ()
        convolves = any(node.op.name == "conv" for node in nodes_between((), [x]))
        channels_first = convolves and not (len(given) > 3 and given[-1] in (1, 3, 4))
    kept = 1 if channels_first else len(shape)
    axes = tuple(axis for axis in range(1, len(shape) + 1) if axis != kept)
    return ops.mean(x, axis=axes), shape[kept - 1], f"the axes {axes}" if axes[1:] else f"axis {axes[0]}"


def add_loss(graph: Graph, head: Head, targets: Targets) -> tuple[Variable, Variable, Variable, str]:
    """The loss, the placeholder of the labels, the predictions for a metric, and the loss's name."""
    logits, name = widened(head.logits), data_of(graph).fresh_name("labels")
    if not targets.names:
        labels = graph.placeholder(name, logits.dtype, (None, targets.width))
        deviation = targets.values.std(axis=0)
        errors = (logits - labels) / np.where(deviation > 0, deviation, 1)
        return ops.mean(errors * errors), labels, logits, "mean squared error, relative to the labels' variance"
    labels = graph.placeholder(name, dtypes.INT64, (None,))
    if head.activation != "sigmoid":
        return ops.cross_entropy(logits, labels), labels, logits, "cross-entropy"
    is_single = (logits.shape or ())[1:] == (1,)
    wanted = ops.equal(ops.expand_dims(labels, -1), np.arange(targets.width)[is_single:])
    loss = ops.binary_cross_entropy_with_logits(logits, ops.cast(wanted, logits.dtype))
    return loss, labels, ops.concatenate([-logits, logits], axis=1) if is_single else logits, "binary cross-entropy"
