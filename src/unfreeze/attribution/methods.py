"""Says which parts of a tensor a model's score comes from."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from unfreeze._util.errors import GradientError
from unfreeze.api.graph import Graph, data_of
from unfreeze.attribution import landmarks
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Feeds, Key, checked_feeds, needed_feeds
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, is_stored, type_of
from unfreeze.engine.choice import Engine
from unfreeze.engine.device import Device
from unfreeze.passes.copying import copy_between


@dataclass(frozen=True, eq=False, repr=False)
class Attribution:
    """Each array has one row for each example."""

    of: str
    """The name of the scores that were explained."""
    wrt: str
    """The name of the tensor that they were attributed to."""
    target: Array
    """The class that was explained; where scores have several axes, an index for each."""
    score: Array
    values: Array
    """One number for each element of `wrt`; from Grad-CAM, for each place."""
    heat: Array
    """One number for each place, such as a pixel or a token, for `unfreeze.pictures` to draw."""
    baseline_score: Array | None = None
    completeness_error: Array | None = None
    """Of integrated gradients: the sum of `values`, less `score - baseline_score`, which it should equal."""

    def __repr__(self) -> str:
        error = self.completeness_error
        checked = "" if error is None else f", completeness error {np.abs(error).max():.2g}"
        return f"<Attribution of {self.of!r} to {self.wrt!r}: heat of shape {self.heat.shape}{checked}>"


def saliency(
    graph: Graph,
    feeds: Feeds,
    *,
    of: Key | None = None,
    wrt: Key | None = None,
    target: Any = None,
    logits: bool = True,
    engine: Engine = "auto",
    device: str | Device = "cpu",
) -> Attribution:
    """The gradient of each example's score. Its `heat` is the gradient's length over the channels.

    `of` is by default the model's output, or with `logits` what its final softmax or sigmoid reads. `wrt` is by default
    the input, and token ids stand for their embeddings. `target` is a class, or one for each example; by default
    the predicted one.
    """
    case = _Case(graph, feeds, of, wrt, target, logits, engine, device)
    values = case.gradient(case.value)
    channels = case.channel_axis()
    return case.result(values, np.abs(values) if channels is None else np.linalg.norm(values, axis=channels))


def integrated_gradients(
    graph: Graph,
    feeds: Feeds,
    *,
    of: Key | None = None,
    wrt: Key | None = None,
    target: Any = None,
    baseline: Any = 0,
    steps: int = 50,
    logits: bool = True,
    engine: Engine = "auto",
    device: str | Device = "cpu",
) -> Attribution:
    """Shares the score's change from a `baseline` out among the elements of `wrt`. `heat` sums over the channels.

    `baseline` broadcasts to `wrt`, or is a mapping of feeds to compute it from, such as `{"input_ids": padding}`.
    The gradient is taken at `steps` Gauss-Legendre points on the line from there. The rest is as in `saliency`.
    """
    from scipy.special import roots_legendre

    if isinstance(steps, bool) or not isinstance(steps, int | np.integer) or steps < 1:
        raise GradientError(f"expected steps to be a positive integer, got {steps!r}")
    case = _Case(graph, feeds, of, wrt, target, logits, engine, device)
    start = case.baseline(baseline)
    change = case.value.astype(np.float64) - start
    values, ends = np.zeros(()), case.score - (baseline_score := case.score_at(start))
    for point, weight in zip(*roots_legendre(int(steps)), strict=True):
        values = values + weight / 2 * case.gradient(start + (point + 1) / 2 * change)
    values = values * case.by_example(change)
    error = values.reshape(len(values), -1).sum(axis=1) - ends
    channels = case.channel_axis()
    heat = values if channels is None else values.sum(axis=channels)
    return case.result(values, heat, baseline_score=baseline_score, completeness_error=error)


def grad_cam(
    graph: Graph,
    feeds: Feeds,
    *,
    of: Key | None = None,
    wrt: Key | None = None,
    target: Any = None,
    channel_axis: int | None = None,
    logits: bool = True,
    engine: Engine = "auto",
    device: str | Device = "cpu",
) -> Attribution:
    """The positive part of the sum of a layer's channels, each weighted by its mean gradient.

    `wrt` is by default the last feature map before pooling, or the tokens that a transformer's last attention reads.
    Its `channel_axis` is told from the graph unless it is given. The rest is as in `saliency`.
    """
    case = _Case(graph, feeds, of, wrt, target, logits, engine, device, is_layer=True)
    channels = case.channel_axis(channel_axis)
    if channels is None or case.by_example(case.value).ndim < 3:
        raise GradientError(f"Grad-CAM expected a layer with a batch, channels and places, got {case.tensor!r}")
    features, slopes = (
        np.moveaxis(item, channels, -1) for item in (case.by_example(case.value), case.gradient(case.value))
    )
    if channels == 2 and (grid := landmarks.patch_grid(case.shaped, case.twin)):
        features, slopes = (item[:, -math.prod(grid) :].reshape(len(item), *grid, -1) for item in (features, slopes))
    weights = slopes.mean(axis=tuple(range(1, slopes.ndim - 1)), keepdims=True)
    values = np.maximum((weights * features).sum(axis=-1), 0)
    return case.result(values, values)


class _Case:
    """One score for each example, as a function of one tensor."""

    def __init__(
        self,
        graph: Graph,
        feeds: Feeds,
        of: Key | None,
        wrt: Key | None,
        target: Any,
        logits: bool,
        engine: Engine,
        device: str | Device,
        is_layer: bool = False,
    ) -> None:
        if not isinstance(graph, Graph):
            raise GradientError(f"expected a graph to explain, got {type(graph).__name__}")
        self._graph, self._engine, self._device = graph, engine, device
        scores = landmarks.default_scores(graph.outputs) if of is None else graph[of]
        self._scores = landmarks.before_squashing(scores) if logits else scores
        if not dtypes.is_float(self._scores.dtype) or not type_of(self._scores).is_plain:
            raise GradientError(f"expected float scores to explain, got {self._scores!r}")
        self._feeds = _pinned(graph, feeds)

        # Landmarks are looked for in a private copy, which has the sizes of these feeds and only what the scores need.
        fed = {item: self._feeds[item] for item in needed_feeds(self._feeds, [self._scores])}
        types = {
            item: TensorType(item.dtype, x.shape) if type_of(item).is_plain else type_of(item)
            for item, x in fed.items()
        }
        self.shaped, twins = copy_between(types, [self._scores])
        if wrt is None:
            self.twin = (landmarks.default_layer if is_layer else landmarks.default_source)(self.shaped)
        elif graph[wrt] in twins:
            self.twin = landmarks.differentiable_stand_in(twins[graph[wrt]])
        else:
            raise GradientError(f"the scores {self._scores.name!r} do not depend on {graph[wrt]!r}")
        self.tensor = graph[self.twin.name]

        self.value, found = self._run(self._feeds, self.tensor, self._scores)
        if not found.size or not self.value.size:
            raise GradientError(f"expected at least one example, got scores of shape {found.shape}")
        self._shape = found.shape
        rows = _as_rows(found, [array.shape[0] for item, array in fed.items() if type_of(item).is_plain and array.ndim])
        self._count = len(rows)
        self.target, self._picked = _choose(rows, target)
        self.score = self._pick(found)
        self._batch_axis = self._find_batch_axis()

    def _run(self, feeds: Feeds, *outputs: Variable) -> list[Array]:
        results = self._graph.run(feeds, outputs, self._engine, device=self._device)
        return [results[item.name] for item in outputs]

    def _pick(self, scores: Array) -> Array:
        return scores.reshape(self._count, -1)[np.arange(self._count), self._picked].astype(np.float64)

    def _with(self, value: Array) -> Feeds:
        return {**self._feeds, self.tensor: value.astype(self.tensor.dtype)}

    def score_at(self, value: Array) -> Array:
        return self._pick(*self._run(self._with(value), self._scores))

    def _backward(self, value: Array, examples: Any) -> Array:
        seed = np.zeros(self._shape, self._scores.dtype)
        seed.reshape(self._count, -1)[examples, self._picked[examples]] = 1
        found = self._graph.gradients(
            self._with(value), self._scores, self.tensor, [seed], self._engine, device=self._device
        )
        return found[self.tensor.name].astype(np.float64)

    def _find_batch_axis(self) -> int | None:
        """The axis along which each example has its own part of the tensor. None if they share it, as a weight."""
        axes = [axis for axis, size in enumerate(self.value.shape) if size == self._count]
        if is_stored(self.tensor) or not axes:
            return None
        declared = [(type_of(item).sizes or (0,))[0] for item in (self.tensor, self._scores)]
        if self._count == 1 or (declared[0] == declared[1] and not isinstance(declared[0], int)):
            return axes[0]
        first = self._backward(self.value, 0)  # a size may equal the batch's by chance
        return next((axis for axis in axes if not np.nan_to_num(np.delete(first, 0, axis)).any()), None)

    def by_example(self, array: Array) -> Array:
        return array[None] if self._batch_axis is None else np.moveaxis(array, self._batch_axis, 0)

    def gradient(self, value: Array) -> Array:
        """With the examples first."""
        if self._batch_axis is None:
            return np.stack([self._backward(value, example) for example in range(self._count)])
        return self.by_example(self._backward(value, np.arange(self._count)))

    def channel_axis(self, given: int | None = None) -> int | None:
        """In arrays that have the examples first."""
        rank = self.value.ndim
        if given is not None and not (isinstance(given, int) and -rank <= given < rank):
            raise GradientError(f"expected channel_axis to be an axis of {self.tensor!r}, got {given!r}")
        axis = landmarks.channel_axis(self.twin) if given is None else given % rank
        if axis is None or axis == self._batch_axis or is_stored(self.tensor):
            return None
        return axis + (self._batch_axis is None or axis < self._batch_axis)

    def baseline(self, given: Any) -> Array:
        if isinstance(given, Mapping):
            others = {self._graph[key]: array for key, array in given.items()}
            (given,) = self._run(self._feeds | others, self.tensor)
        try:
            start = np.broadcast_to(np.asarray(given, np.float64), self.value.shape)
        except (TypeError, ValueError):
            start = None
        if start is None or not np.isfinite(start).all():
            raise GradientError(
                f"expected a finite baseline that broadcasts to {self.value.shape}, the shape of {self.tensor.name!r}, "
                "or a mapping of feeds to compute one from"
            )
        return start

    def result(self, values: Array, heat: Array, **checks: Array) -> Attribution:
        dtype = np.float64 if self.tensor.dtype == np.float64 else np.float32
        values, heat = values.astype(dtype), heat.astype(dtype)
        return Attribution(self._scores.name, self.tensor.name, self.target, self.score, values, heat, **checks)


def _pinned(graph: Graph, feeds: Feeds) -> dict[Variable, Array]:
    """Every run of an explanation draws the same random numbers, and none counts as a run of the graph."""
    counter = data_of(graph).run_counter
    if counter is not None and isinstance(feeds, Mapping) and counter not in feeds and counter.name not in feeds:
        feeds = {**feeds, counter: 0}
    return checked_feeds(data_of(graph), feeds)


def _as_rows(scores: Array, leading_sizes: list[int]) -> Array:
    """The scores with the examples first. A model for one example may have left that axis out."""
    is_batched = scores.ndim > 1 or (scores.ndim == 1 and len(scores) in leading_sizes)
    rows = scores if is_batched else scores[None]
    return rows[:, None] if rows.ndim == 1 else rows


def _choose(rows: Array, target: Any) -> tuple[Array, Array]:
    """The targets as the caller will see them, and as positions among each example's flattened scores."""
    count, *classes = rows.shape
    if isinstance(target, tuple) and len(target) == len(classes) > 1:
        indices = list(_indices(target, classes, count))
        return np.stack(indices, axis=1), np.ravel_multi_index(indices, classes)
    if sum(size > 1 for size in classes) > 1:
        raise GradientError(
            f"expected one row of scores for each example, got shape {rows.shape}; name other scores with `of`, "
            f"or give `target` as a tuple of {len(classes)} indices"
        )
    flat = rows.reshape(count, -1)
    (picked,) = [flat.argmax(axis=1)] if target is None else _indices([target], [flat.shape[1]], count)
    return picked, picked


def _indices(targets: Any, sizes: list[int], count: int) -> Iterator[Array]:
    for target, size in zip(targets, sizes, strict=True):
        try:
            index = np.asarray(target)
        except ValueError:
            index = np.asarray(None)
        if index.dtype.kind not in "iu" or index.shape not in ((), (count,)):
            raise GradientError(f"expected an integer target, or one for each of the {count} examples, got {target!r}")
        if index.min() < -size or index.max() >= size:
            raise GradientError(f"expected targets among the {size} classes, got {target!r}")
        yield np.broadcast_to(index.astype(np.int64) % size, (count,)).copy()
