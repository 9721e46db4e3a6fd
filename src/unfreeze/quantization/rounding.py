"""Chooses a layer's levels and scales so that its outputs, and not each weight, stay near those of the float layer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import scipy.linalg

from unfreeze import ops
from unfreeze.api.graph import graph_around
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Feeds
from unfreeze.core.graph import GraphData
from unfreeze.core.program import value_of
from unfreeze.core.variable import Variable, array_of
from unfreeze.passes import masters
from unfreeze.passes.copying import snapshot
from unfreeze.passes.layers import Layer
from unfreeze.passes.originals import Pair, originals

_SHRINKINGS = np.linspace(0.6, 1.1, 11, dtype=np.float32)
_DAMPING = 0.01
_COLUMNS_AT_ONCE = 64
_MOST_MOMENTS = 2**27
"""Numbers, for the layers that one pass over the data serves."""


def round_again(student: GraphData, teacher: GraphData, batches: Sequence[Feeds]) -> int:
    """Sets the trainable masters that were rounded from one of the teacher's weights. Returns how many there are."""
    teacher = snapshot(teacher)
    pairs = [pair for pair in originals(student, teacher) if pair.weight.master in student.of_kind("parameter")]
    for group in _groups(pairs):
        moments = _input_moments(teacher, [pair.layer for pair in group], batches)
        for pair in group:
            _round(student, pair, moments.get(pair.layer))
    return len(pairs)


def _groups(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    group, total = list[Pair](), 0
    for pair in pairs:
        count, _, inputs = pair.layer.as_matrices(array_of(pair.layer.weight)).shape
        if group and total + count * inputs**2 > _MOST_MOMENTS:
            yield group
            group, total = [], 0
        group.append(pair)
        total += count * inputs**2
    yield from [group] if group else []


def _input_moments(teacher: GraphData, layers: Sequence[Layer], batches: Sequence[Feeds]) -> dict[Layer, Array]:
    """The sum of `x @ x.T` over all that each layer multiplies, for each of its groups."""
    of_input: dict[object, Variable] = {}
    products = {
        layer: of_input.setdefault(layer if layer.is_convolution else layer.node.inputs[0], _outer_products(layer))
        for layer in layers
        if not layer.is_embedding
    }
    totals: dict[str, Array] = {}
    runs = graph_around(teacher)
    for feeds in batches if products else ():
        for name, array in runs.run(feeds, list(of_input.values())).items():
            totals[name] = totals[name] + array if name in totals else array
    return {layer: totals[product.name] for layer, product in products.items()}


def _outer_products(layer: Layer) -> Variable:
    x, settings = ops.cast(layer.node.inputs[0], "float32"), layer.node.attributes
    groups, _, inputs = layer.as_matrices(array_of(layer.weight)).shape
    if layer.is_convolution:
        window = array_of(layer.weight).transpose(layer.order).shape[2:]
        patches = ops.im2col(x, window, **{key: settings[key] for key in ("strides", "padding", "dilations")})
        columns = ops.reshape(patches, (ops.size(x, 0), groups, inputs, -1))
        return ops.sum(columns @ ops.swapaxes(columns, -1, -2), 0)
    rows = ops.reshape(x, (1, -1, inputs))
    return ops.swapaxes(rows, -1, -2) @ rows


def _round(graph: GraphData, pair: Pair, moments: Array | None) -> None:
    weight, layer = pair.weight, pair.layer
    assert weight.scale is not None
    master, *stretch = masters.parameters_of(weight)
    wanted, scale = layer.as_matrices(array_of(layer.weight).astype(np.float32)), value_of(weight.scale)
    zero = np.zeros((), np.float32) if weight.zero is None else pair.spread(value_of(weight.zero))
    low, high = (limit - zero for limit in weight.limits)
    if stretch:
        importance = np.ones((), np.float32) if moments is None else np.diagonal(moments, 0, 1, 2)[:, None]
        factors = _best_factors(pair, wanted, scale, (low, high), importance)
        graph.assign(
            stretch[0], (np.log(factors) * np.abs(scale) * masters.reach_of(weight)).reshape(array_of(stretch[0]).shape)
        )
        scale = scale * factors
    steps = pair.spread(np.where(scale == 0, 1, scale))
    targets = wanted if moments is None else _compensated(wanted, steps, (low, high), moments)
    # In the middle of its level, a master needs a steady push to leave it, and noise does not undo this work.
    targets = np.clip(np.rint(targets / steps), low, high) * steps
    graph.assign(master, layer.as_weight(targets).transpose(np.argsort(pair.order)))


def _best_factors(pair: Pair, wanted: Array, scale: Array, limits: tuple[Array, Array], importance: Array) -> Array:
    """For each scale, the factor that leaves the least squared error, weighed by the size of the inputs."""
    steps = pair.spread(np.where(scale == 0, 1, scale))
    owners = pair.spread(np.arange(scale.size).reshape(scale.shape)).astype(np.int32).ravel()
    ratios, weights = wanted / steps, np.square(steps) * importance
    errors = [
        np.bincount(
            owners,
            (np.square(np.clip(np.rint(ratios / factor), *limits) * factor - ratios) * weights).ravel(),
            scale.size,
        )
        for factor in _SHRINKINGS
    ]
    factors: Array = _SHRINKINGS[np.argmin(errors, 0)].reshape(scale.shape)
    return factors


def _compensated(wanted: Array, steps: Array, limits: tuple[Array, Array], moments: Array) -> Array:
    """GPTQ: rounds one input's weights at a time, and lets the remaining weights make up for the error.

    It gives each weight as it was just before it was rounded, which rounds to the same level.
    """
    order = np.argsort(-np.diagonal(moments, 0, 1, 2).mean(0), kind="stable")  # the largest inputs first
    pending, steps, low, high = (
        np.ascontiguousarray(np.broadcast_to(item, wanted.shape).swapaxes(1, 2)[:, order])
        for item in (wanted, steps, *limits)
    )
    spreading = np.stack([_error_spreading(matrix[np.ix_(order, order)]) for matrix in moments])
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        stop = min(start + _COLUMNS_AT_ONCE, len(order))
        errors = np.empty_like(pending[:, start:stop])
        for place in range(start, stop):
            done = slice(start, place)
            pending[:, place] -= (spreading[:, None, done, place] @ errors[:, : place - start])[:, 0]
            levels = np.clip(np.rint(pending[:, place] / steps[:, place]), low[:, place], high[:, place])
            errors[:, place - start] = pending[:, place] - levels * steps[:, place]
        pending[:, stop:] -= spreading[:, start:stop, stop:].swapaxes(1, 2) @ errors
    return pending[:, np.argsort(order)].swapaxes(1, 2)


def _error_spreading(moments: Array) -> Array:
    """Row `i` says how much of the error in input `i` each later input takes over."""
    count, size = len(moments), float(np.trace(moments)) / len(moments)
    if not 0 < size < np.inf:
        return np.eye(count, dtype=np.float32)
    damped = moments.astype(np.float64) / size + _DAMPING * np.eye(count)
    # The upper Cholesky factor of the inverse, without forming the inverse.
    upper = scipy.linalg.cholesky(damped[::-1, ::-1], lower=True)[::-1, ::-1]
    factor = scipy.linalg.solve_triangular(upper, np.eye(count))
    spreading: Array = (factor / np.diagonal(factor)[:, None]).astype(np.float32)
    return spreading
