"""Metrics for what is more than one label for each example: masks, tagged words and vectors to search among."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from unfreeze._util.arguments import as_array, require_count
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Key
from unfreeze.metrics.classes import Classification
from unfreeze.metrics.metric import Metric, retrieval_scores

_TAG = re.compile(r"([BIESLU])[-_](.+)")
_SCORES_AT_ONCE = 2**22


class IoU(Classification):
    """For masks: iou (the intersection over the union), dice and accuracy, over the pixels of all images together.

    Classes lie along the last axis. The means are over the classes that occur as a label or a prediction.
    """

    def __init__(self, predictions: Key | None = None, labels: Key | None = None, **common: Any) -> None:
        super().__init__(predictions, labels, top=None, average="macro", **common)

    def update(self, predictions: Any, labels: Any, mask: Any = None) -> None:
        scores, truth = as_array(predictions), as_array(labels)
        if scores.ndim < 3 or len(scores) != len(truth) or mask is not None:
            super().update(scores, truth, mask)
            return
        for image, wanted in zip(scores, truth, strict=True):  # a whole batch is large in float64
            super().update(image, wanted)

    def per_class(self) -> dict[str, Array]:
        """NaN for a class that does not occur."""
        hits, predicted, actual = self._totals()
        with np.errstate(invalid="ignore"):
            return {"iou": hits / (predicted + actual - hits), "dice": 2 * hits / (predicted + actual)}

    def result(self) -> dict[str, float]:
        hits, _, actual = self._totals()
        means = {name: float(np.nanmean(each)) for name, each in self.per_class().items()}
        return means | {"accuracy": float(hits.sum() / actual.sum())}


def _parts_of(tag: str) -> tuple[str, str]:
    if parts := _TAG.fullmatch(tag):
        return parts[1], parts[2]
    return (tag, "") if tag in ("B", "I", "O") else ("S", tag)


def entities_in(tags: Iterable[str]) -> list[tuple[str, int, int]]:
    """The kind, start and end of each entity. A tag without a prefix such as `B-` makes one of its word alone."""
    found: list[tuple[str, int, int]] = []
    open_kind = None
    for place, tag in enumerate(tags):
        prefix, kind = _parts_of(tag)
        if prefix in "IEL" and kind == open_kind:
            found[-1] = kind, found[-1][1], place + 1
        elif prefix != "O":
            found.append((kind, place, place + 1))
        open_kind = kind if prefix in "BI" else None
    return found


class Entities(Metric):
    """For tagged words: precision, recall and f1 of whole entities, as CoNLL scores them, and the accuracy of the tags.

    Predictions are `(batch, length, tags)` and labels `(batch, length)`. `tags` are names such as "B-PER" and "O", in
    the IOB, IOB2, IOBES or BILOU scheme. Tokens whose label is `ignore_index` are skipped.
    """

    def __init__(
        self,
        predictions: Key | None = None,
        labels: Key | None = None,
        *,
        tags: Sequence[str],
        ignore_index: int | None = -100,
        **common: Any,
    ) -> None:
        self.tags = list(tags)
        super().__init__(predictions, labels, ignore_index=ignore_index, **common)

    def reset(self) -> None:
        self._hits, self._predicted, self._actual = Counter[str](), Counter[str](), Counter[str]()
        self._words = self._right_words = 0

    def update(self, predictions: Any, labels: Any, mask: Any = None) -> None:
        scores, truth = as_array(predictions), as_array(labels)
        if truth.ndim != 2 or scores.shape != (*truth.shape, len(self.tags)):
            raise self._error(
                f"expected predictions of shape (batch, length, {len(self.tags)}) and labels of shape (batch, length), "
                f"got {scores.shape} and {truth.shape}"
            )
        for row in range(len(truth)):
            super().update(scores[row], truth[row], None if mask is None else as_array(mask)[row])

    def add(self, predictions: Array, labels: Array) -> None:
        """Takes the words of one sentence."""
        said, wanted = predictions.argmax(axis=1), self._classes(labels, len(self.tags))
        predicted, actual = (set(entities_in(self.tags[index] for index in row)) for row in (said, wanted))
        for counts, found in ((self._hits, predicted & actual), (self._predicted, predicted), (self._actual, actual)):
            counts.update(kind for kind, _, _ in found)
        self._words += len(wanted)
        self._right_words += int((said == wanted).sum())

    def per_kind(self) -> dict[str, dict[str, float]]:
        """The precision, recall, f1 and count of each kind of entity."""
        return {
            kind: _f1_scores(self._hits[kind], self._predicted[kind], self._actual[kind])
            | {"count": self._actual[kind]}
            for kind in sorted(self._actual | self._predicted)
        }

    def result(self) -> dict[str, float]:
        self._require_examples(self._words)
        scores = _f1_scores(self._hits.total(), self._predicted.total(), self._actual.total())
        return scores | {"accuracy": self._right_words / self._words}


def _f1_scores(hits: int, predicted: int, actual: int) -> dict[str, float]:
    scores = retrieval_scores(np.array(hits), np.array(predicted), np.array(actual))
    return {name: float(scores[name]) for name in ("precision", "recall", "f1")}


class Retrieval(Metric):
    """For embeddings: recall@k, the share of queries that have a match among their k nearest candidates, and mrr.

    Predictions are `(batch, texts, width)`: the vectors of a query, of its match, and of any wrong candidates. Labels
    are `(batch, texts)` integers that are equal for equal texts. Each query is compared, by the dot product, with the
    candidates of all batches.
    """

    def __init__(
        self, predictions: Key | None = None, labels: Key | None = None, *, k: Sequence[int] = (1, 5, 10), **common: Any
    ) -> None:
        for count in k:
            require_count("k", count)
        self.k = tuple(k)
        super().__init__(predictions, labels, **common)

    def reset(self) -> None:
        self._queries: dict[int, Array] = {}
        self._candidates: dict[int, Array] = {}
        self._matches: dict[int, set[int]] = {}

    def update(self, predictions: Any, labels: Any, mask: Any = None) -> None:
        vectors, ids = as_array(predictions).astype(np.float32), as_array(labels)
        if vectors.ndim != 3 or vectors.shape[:2] != ids.shape or ids.shape[1] < 2:
            raise self._error(
                "expected predictions of shape (batch, texts, width) and labels of shape (batch, texts), with at least "
                f"two texts, got {vectors.shape} and {ids.shape}"
            )
        if np.isnan(vectors).any():
            raise self._error("expected numbers, got NaN among the predictions")
        kept = slice(None) if mask is None else as_array(mask) != 0
        self.add(vectors[kept], ids[kept])

    def add(self, predictions: Array, labels: Array) -> None:
        for vectors, (query, *candidates) in zip(predictions, labels.tolist(), strict=True):
            self._queries[query] = vectors[0]
            self._candidates.update(zip(candidates, vectors[1:], strict=True))
            self._matches.setdefault(query, set()).add(candidates[0])

    def ranks(self) -> dict[int, tuple[int, int]]:
        """For each query: the rank of its best match, from 1, and its nearest candidate. A tie counts against it."""
        self._require_examples(self._queries)
        ids, candidates = list(self._candidates), np.stack(list(self._candidates.values()))
        places = {candidate: place for place, candidate in enumerate(ids)}
        queries, step, found = list(self._queries), max(_SCORES_AT_ONCE // len(ids), 1), {}
        for start in range(0, len(queries), step):
            some = queries[start : start + step]
            for query, scores in zip(
                some, np.stack([self._queries[item] for item in some]) @ candidates.T, strict=True
            ):
                if query in places and query not in self._matches[query]:
                    scores[places[query]] = -np.inf  # a text is no candidate for itself
                right = scores[[places[match] for match in self._matches[query]]]
                ahead = (scores >= right.max()).sum() - (right == right.max()).sum()
                found[query] = int(ahead) + 1, ids[scores.argmax()]
        return found

    def result(self) -> dict[str, float]:
        ranks = np.array([rank for rank, _ in self.ranks().values()])
        return {f"recall@{k}": float(np.mean(ranks <= k)) for k in self.k} | {"mrr": float(np.mean(1 / ranks))}
