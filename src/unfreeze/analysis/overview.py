"""What a model holds, and what can be done with it."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from unfreeze._util.errors import FeedError, GraphError, OpError, UnsupportedOpError
from unfreeze.analysis import costs, gradient_paths, pairing
from unfreeze.analysis.samples import Shapes, Sizes
from unfreeze.api.graph import CutInputs, Graph, data_of, load
from unfreeze.core import dtypes, sizes
from unfreeze.core.types import TensorType
from unfreeze.core.variable import is_stored, is_unnamed, type_of
from unfreeze.formats import Outline, outline
from unfreeze.passes.weights import WeightFinder


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str | None
    """Such as "float32" or "list of int64". None if a file that does not load leaves it open."""
    shape: tuple[int | str | None, ...] | None

    @property
    def size(self) -> int:
        """The number of values in a stored tensor."""
        return math.prod(extent for extent in self.shape or () if isinstance(extent, int))


@dataclass
class Overview:
    format: str
    details: dict[str, str]
    """Such as the opset and the producer."""
    inputs: list[TensorInfo]
    outputs: list[TensorInfo]
    ops: dict[str, int]
    """How often each occurs, under the names of the file's format."""
    weights: list[TensorInfo]
    """What `unfreeze()` would make trainable. Of a file that does not load, the stored floats other than scalars."""
    stored_values: dict[str, int]
    """Of weights and other constants, by dtype."""
    graph: Graph | None = None
    """None if the file does not load. The fields from `flops` on are then empty."""
    unsupported_ops: tuple[str, ...] = ()
    refusal: str | None = None
    """Why the file does not load."""
    flops: int | None = None
    """Of matrix products and convolutions, for `flops_shapes`. A multiplication and an addition count as two."""
    flops_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    flops_formula: str | None = None
    """In the model's named sizes, if it has any."""
    flops_caveat: str | None = None
    """Why the count is missing or incomplete."""
    gradient_stops: dict[str, list[str]] = field(default_factory=dict)
    """By op, the nodes between float inputs or weights and the outputs that give no gradient back."""
    without_gradient: list[str] = field(default_factory=list)
    """The float inputs and weights to which no output gives a gradient."""
    weight_reasons: dict[str, str] = field(default_factory=dict)
    """For each stored float tensor that has a name, why it is among `weights` or not."""


def _dtype_name(type: TensorType) -> str:
    wrapping = "".join(f"{container} of " for container in type.containers)
    return wrapping + ("string" if type.dtype == dtypes.STRING else type.dtype.name)


def tensor_info(name: str, type: TensorType | None) -> TensorInfo:
    if type is None:
        return TensorInfo(name, None, None)
    return TensorInfo(
        name, _dtype_name(type), None if type.sizes is None else tuple(map(sizes.public_size, type.sizes))
    )


def named_tensors(graph: Graph) -> list[tuple[TensorInfo, str]]:
    """The results that the file has names for, in running order, each with its op."""
    hidden = pairing.steps_within_nodes(data_of(graph))
    return [(tensor_info(x.name, type_of(x)), node.op) for node in graph.nodes for x in node.outputs if x not in hidden]


def _overview(source: Outline, weights: Mapping[str, TensorType]) -> Overview:
    values: Counter[str] = Counter()
    for type in source.stored.values():
        values[_dtype_name(type)] += math.prod(type.static_shape or ())
    inputs, outputs, learned = (
        [tensor_info(*pair) for pair in side.items()] for side in (source.inputs, source.outputs, weights)
    )
    details = {key: value for key, value in source.details.items() if value}
    ops = dict(sorted(source.ops.items(), key=lambda pair: (-pair[1], str(pair[0]))))
    return Overview(source.format, details, inputs, outputs, ops, learned, dict(values.most_common()))


def inspect(
    model: Graph | str | os.PathLike[str],
    sizes: Sizes | None = None,
    *,
    signature: str | None = None,
    inputs: CutInputs = (),
    outputs: str | Iterable[str] = (),
) -> Overview:
    """Describes a graph or a file, even one with unsupported ops. FLOPs are for `sizes`, as in `sample_feeds`.

    `signature`, `inputs` and `outputs` say what to read of a file, as in `load`.
    """
    if isinstance(model, Graph):
        return _of_graph(model, Outline("graph", ops=Counter(node.op for node in model.nodes)), sizes)
    try:
        graph = load(model, signature=signature, inputs=inputs, outputs=outputs)
    except UnsupportedOpError as error:
        source = outline(model, signature=signature)
        floats = {name: type for name, type in source.stored.items() if dtypes.is_float(type.dtype) and type.sizes}
        result = _overview(source, floats)
        result.unsupported_ops, result.refusal = tuple(filter(None, error.ops)), str(error)
        return result
    source = outline(model, signature=signature)
    if inputs or outputs:  # the file's counts are those of the whole
        source.ops = Counter(node.op for node in graph.nodes)
    return _of_graph(graph, source, sizes)


def _of_graph(graph: Graph, source: Outline, wanted: Sizes | None) -> Overview:
    source.inputs = {item.name: type_of(item) for item in graph.inputs}
    source.outputs = {item.name: type_of(item) for item in graph.outputs}
    source.stored = {item.name: type_of(item) for item in graph.variables if is_stored(item)}
    finder = WeightFinder(data_of(graph))
    verdicts = {
        item: finder.verdict(item) for item in graph.variables if is_stored(item) and dtypes.is_float(item.dtype)
    }
    weights = [item for item, verdict in verdicts.items() if verdict.is_weight]
    result = _overview(source, {item.name: type_of(item) for item in weights})
    result.graph = graph
    result.weight_reasons = {item.name: verdict.reason for item, verdict in verdicts.items() if not is_unnamed(item)}
    _add_flops(result, graph, wanted)
    paths = gradient_paths.follow([*(x for x in graph.inputs if dtypes.is_float(x.dtype)), *weights], graph.outputs)
    for node in paths.stops:
        result.gradient_stops.setdefault(node.op.name, []).append(node.name or node.outputs[0].name)
    result.without_gradient = [item.name for item in paths.unreached]
    return result


def _add_flops(result: Overview, graph: Graph, wanted: Sizes | None) -> None:
    declared = {item: type_of(item) for item in data_of(graph).of_kind("placeholder")}
    shapes = Shapes(graph, wanted, {})
    try:
        chosen = {item: shapes.of(item) for item in graph.inputs if not type_of(item).containers}
        fixed = {item: type_of(item).with_shape(shape) for item, shape in chosen.items()}
        count, is_whole = costs.flops(declared | fixed, graph.outputs)
    except (FeedError, OpError) as error:
        if wanted and isinstance(error, OpError):
            raise GraphError(f"the model does not take these sizes: {error}") from None
        cause = str(error).partition("\n")[0]
        result.flops_caveat = cause if isinstance(error, FeedError) else f"give sizes that the model takes ({cause})"
        return
    result.flops_shapes = {item.name: shape for item, shape in chosen.items()}
    result.flops = count if isinstance(count, int) else None
    if not is_whole or result.flops is None:
        result.flops_caveat = "data decides some sizes, branches or loops, so this is only a part"
    elif any(isinstance(size, str) for item in chosen for size in item.shape or ()):
        with suppress(OpError):
            formula, is_whole = costs.flops(declared, graph.outputs)
            if is_whole and isinstance(text := sizes.public_size(formula), str):
                result.flops_formula = text
