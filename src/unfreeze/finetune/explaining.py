"""Attributes a prediction to what people know of an example: its pixels, its tokens or its columns."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze._util.atomic import replacing
from unfreeze._util.errors import DataError, GradientError
from unfreeze._util.images import upright
from unfreeze.api.graph import Graph
from unfreeze.attribution import landmarks
from unfreeze.attribution import methods as attribution
from unfreeze.core.dtypes import Array
from unfreeze.finetune.description import Description
from unfreeze.pictures.heat import highlight, overlay

_TOLERATED_SHORTFALL = 0.05
_LARGEST_SIDE = 1024


@dataclass
class Explanation:
    """Of one example."""

    name: str
    method: str
    wrt: str
    target: Any
    label: str | None
    score: float
    heat: Array
    values: Array
    baseline_score: float | None = None
    completeness_error: float | None = None
    tokens: list[str] | None = None
    columns: list[str] | None = None
    image: Array | Path | None = None

    @property
    def has_overlay(self) -> bool:
        return self.image is not None and self.heat.ndim == 2

    @property
    def is_incomplete(self) -> bool:
        change = abs(self.score - (self.baseline_score or 0))
        return abs(self.completeness_error or 0) > _TOLERATED_SHORTFALL * max(change, 1e-2 * abs(self.score), 1e-6)

    def summary(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key not in ("values", "image") and value is not None}

    def save(self, path: Path) -> None:
        if path.suffix.lower() == ".html":
            if (names := self.tokens or self.columns) is None:
                raise DataError(f"expected a text for an .html file; the heat has shape {self.heat.shape}")
            highlight(names, self.heat).save(path)
        elif not self.has_overlay:
            raise DataError(f"expected an image for a {path.suffix} file; the heat has shape {self.heat.shape}")
        else:
            picture = overlay(_shrunk(self.image) if isinstance(self.image, Path) else self.image, self.heat)
            with replacing(path) as file:
                picture.save(file, "PNG" if path.suffix.lower() == ".png" else "JPEG")


@dataclass
class Explainer:
    graph: Graph
    method: str | None
    target: Any = None
    of: str | None = None
    steps: int = 50
    baseline: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Other arguments of the functions in `attribution`."""

    def __post_init__(self) -> None:
        self._stored = Description.of(self.graph) or Description()
        described = self._stored.scores_of(self.graph)
        outputs = [described] if described is not None and self._stored.output else self.graph.outputs
        self.scores = landmarks.default_scores(outputs) if self.of is None else self.graph[self.of]
        is_described = self.scores is described or (self.of is None and [described] == list(outputs))
        self._labels = self._stored.labels if is_described else []
        # One score for two labels is that of the second, and its negative that of the first.
        is_single = len(self._labels) == 2 and all(size == 1 for size in (self.scores.shape or (0, 0))[1:])
        self._negated = -landmarks.before_squashing(self.scores) if is_single else None

    def _attribute(
        self, feeds: Mapping[str, Any], method: str, baseline: Any, **choice: Any
    ) -> attribution.Attribution:
        if method == "integrated-gradients":
            start = self.baseline or baseline
            return attribution.integrated_gradients(
                self.graph, feeds, baseline=start, steps=self.steps, **choice, **self.settings
            )
        function = attribution.saliency if method == "saliency" else attribution.grad_cam
        return function(self.graph, feeds, **choice, **self.settings)

    def explain(self, feeds: Mapping[str, Any], is_image: bool = False, baseline: Any = 0) -> list[Explanation]:
        if self.method is None and is_image:
            with suppress(GradientError):  # it has no layer with channels and places
                found = self._explain_by("grad-cam", feeds, baseline)
                if all(entry.heat.any() for entry in found):  # it may find nothing where no pooling follows
                    return found
        return self._explain_by(self.method or "integrated-gradients", feeds, baseline)

    def _explain_by(self, method: str, feeds: Mapping[str, Any], baseline: Any) -> list[Explanation]:
        if self._negated is None:
            found = self._attribute(feeds, method, baseline, of=self.scores, target=self.target)
            return [self._row(method, found, row, found.target[row].tolist()) for row in range(len(found.score))]
        predicted = self._stored.probabilities(self.graph.run(feeds, self.scores)[self.scores.name]).argmax(axis=1)
        targets = predicted.tolist() if self.target is None else [self.target] * len(predicted)
        sides = {k: self._attribute(feeds, method, baseline, of=(self._negated, self.scores)[k]) for k in set(targets)}
        return [self._row(method, sides[target], row, target) for row, target in enumerate(targets)]

    def _row(self, method: str, found: attribution.Attribution, row: int, target: Any) -> Explanation:
        label = self._labels[target] if self._labels else self._stored.label if self.of is None else None
        checks = [
            None if item is None else float(item[row]) for item in (found.baseline_score, found.completeness_error)
        ]
        heat, values = np.asarray(found.heat[row]), np.asarray(found.values[row])
        score, start, error = float(found.score[row]), *checks
        return Explanation(f"index {row}", method, found.wrt, target, label, score, heat, values, start, error)

    def of_arrays(self, feeds: Mapping[str, Any]) -> list[Explanation]:
        """One for each row."""
        arrays = [item for item in feeds.values() if isinstance(item, np.ndarray) and item.ndim == 4]
        images = next((item for item in arrays if {item.shape[1], item.shape[3]} & {1, 3}), None)
        found = self.explain(feeds, images is not None, self._typical(feeds) or 0)
        for row, entry in enumerate(found):
            entry.image = images[row] if images is not None and len(images) == len(found) else None
            self._name_columns(entry)
        return found

    def _typical(self, feeds: Mapping[str, Any]) -> dict[str, Array]:
        """Feeds of the mean example. Zeros may lie far from any that the model has seen."""
        means: dict[str, list[float]] = {}
        for feature in self._stored.features:
            means.setdefault(feature.input, []).extend(feature.mean or ())
        fed = {name: feeds[name] for name, mean in means.items() if mean and name in feeds}
        return {name: np.resize(np.array(means[name], x.dtype), x.shape) for name, x in fed.items()}

    def _name_columns(self, entry: Explanation) -> None:
        """The one-hot columns of a category count as one."""
        features = [feature for feature in self._stored.features if feature.input == entry.wrt]
        widths = [feature.width for feature in features]
        if features and sum(widths) == entry.heat.size:
            entry.columns = [feature.column for feature in features]
            entry.heat = np.add.reduceat(entry.heat.ravel(), np.cumsum([0, *widths[:-1]]))


def _shrunk(path: Path) -> Any:
    """In its own proportions, which the model's input may not have."""
    image = upright(path)
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE), reducing_gap=None)
    return image
