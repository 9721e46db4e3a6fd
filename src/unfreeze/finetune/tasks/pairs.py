"""Embeddings: a vector for each text, which lies close to the vectors of the texts that it is paired with."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from unfreeze import losses, metrics, ops, sequences
from unfreeze._util.errors import DataError
from unfreeze.api.graph import Graph, data_of
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.finetune.data import texts
from unfreeze.finetune.data.examples import Examples, Say, widened
from unfreeze.finetune.data.modality import Labelled, Source
from unfreeze.finetune.data.reading import require_options
from unfreeze.finetune.data.spool import Names
from unfreeze.finetune.data.tables import distinct_columns, table_of
from unfreeze.finetune.description import Description
from unfreeze.finetune.heads import Ending, Head, rename_output
from unfreeze.finetune.running import Prediction, score_rows
from unfreeze.finetune.tasks.task import Context, Objective, Review, Shown, Task
from unfreeze.passes.heads import head_input
from unfreeze.pictures import review as sections

_NARROWEST_EMBEDDING = 4
"""A narrower output holds the scores of classes."""


@dataclass
class Pairs(Task):
    """The values have a row for each pair, with a number for each of its texts, which is equal for equal texts.

    The examples are the texts of the first column, then those of the second, and then any negatives.
    """

    needs_whole_batch = True

    @classmethod
    def asked_by(cls, source: Source) -> bool:
        return len(source.texts) > 1 and not source.labels

    @classmethod
    def prefers(cls, output: Variable) -> bool:
        return len(output.shape or ()) == 2 and "embed" in output.name.lower()

    @classmethod
    def read(cls, graph: Graph, source: Source, say: Say) -> Labelled:
        named = source.texts or (Description.of(graph) or Description()).details.get("pairs", ())
        if source.labels:
            raise DataError("pairs have no labels; leave out --label, or leave out --task to learn a score for a pair")
        if len(named) not in (2, 3):
            raise DataError(
                "for pairs, give --text for the queries, again for their matches, and perhaps for negatives"
            )
        require_options(source, texts.OPTIONS)
        table = table_of(replace(source, texts=named), named, say)
        columns, names = distinct_columns(table, named, "--text"), table.names

        def every_text() -> Iterator[str]:
            return (text for column in columns for text in texts.cells_of(table, column))

        digests = (hashlib.blake2b(text.encode(errors="replace"), digest_size=16).digest() for text in every_text())
        _, ids = np.unique(np.fromiter(digests, "S16"), return_inverse=True)
        description = Description(details={"pairs": columns})
        description.text_columns = columns
        repeated = Names(len(ids), lambda place: names[place % len(names)])
        examples = texts.training_texts(graph, source, every_text, repeated, description, say)
        description.more_texts = []  # the model reads one text at a time
        return Labelled(examples, ids.reshape(len(columns), -1).T, description, table.held_out)

    @classmethod
    def of(cls, data: Labelled, context: Context) -> Self:
        if len(np.unique(data.labels[:, 1:])) < 2:
            raise DataError("every pair has the same second text, so there is nothing to tell apart; add other pairs")
        if context.classes:
            raise DataError("pairs have no classes, so leave out --classes")
        query, match, *negatives = data.description.details["pairs"]
        wrong = "".join(f", and away from its {column!r}" for column in negatives)
        context.ending.say(f"Task: embeddings that put each {query!r} close to its {match!r}{wrong}.")
        return cls(data.labels)

    def examples_of(self, rows: Array) -> Array:
        return (rows[:, None] + len(self.values) * np.arange(self.values.shape[1])).ravel()

    def fit_head(self, ending: Ending) -> Head:
        x, shape, read = ending.output, ending.shape, repr(ending.output.name)
        if (ending.activation or shape[-1] < _NARROWEST_EMBEDDING) and (inner := head_input(x)) is not None:
            x, shape, read = inner, ending.shape_of(inner)[1:], repr(inner.name)
        if len(shape) > 1:
            x, _, read = ending.examples.pooled(ending.graph, x, shape)
        ending.say(f"Output: a vector of length 1, made from {read}.")
        vectors = sequences.unit_vectors(x)
        if x is ending.output:
            return Head("kept", rename_output(ending.graph, x, vectors), vectors, None)
        return Head("added", ending.add_output(vectors, "embedding"), vectors, None)

    def objective(self, graph: Graph, head: Head) -> Objective:
        count, width = self.values.shape[1], ops.size(head.logits, 1)
        vectors = ops.reshape(widened(head.logits), [-1, count, width])
        ids = graph.placeholder(data_of(graph).fresh_name("text_ids"), dtypes.INT64, (None, count))
        matches = graph.placeholder(data_of(graph).fresh_name("matches"), "bool", (None, None))
        loss = losses.contrastive_loss(vectors[:, 0], ops.reshape(vectors[:, 1:], [-1, width]), matches)
        base = int(self.values.max()) + 1
        known = np.unique(self.values[:, 0] * base + self.values[:, 1])

        def matches_among(rows: Array) -> Array:
            """A candidate that is a query's match in any row must not count as wrong for it."""
            asked = self.values[rows, :1] * base + self.values[rows, 1:].ravel()
            return np.asarray(known[np.searchsorted(known, asked).clip(max=len(known) - 1)] == asked)

        name = "contrastive, with the other texts of each batch as negatives"
        return Objective(
            loss, name, metrics.Retrieval(vectors, ids), {ids: self.values.__getitem__, matches: matches_among}
        )

    def describe(self, description: Description, head: Head) -> None:
        description.labels, description.scores = [], "values"

    def shown(self) -> Mapping[str, Shown]:
        return {name: Shown(name, "{:.1%}") for name in ("recall@1", "recall@5", "recall@10")}

    def report(self, review: Review) -> list[str]:
        assert isinstance(review.metric, metrics.Retrieval)
        ids, cases = self.values.T.ravel(), list[sections.Case]()
        for query, (rank, nearest) in sorted(review.metric.ranks().items(), key=lambda entry: -entry[1][0]):
            if rank > 1 and len(cases) < sections.MOST_CASES:
                row = int(np.argmax(ids == query))
                shown = {"match": row + len(self.values), "nearest": int(np.argmax(ids == nearest))}
                notes = {key: str(review.examples.preview(place)) for key, place in shown.items()}
                cases.append(review.case(row, notes | {"rank of the match": str(rank)}))
        return [sections.worst(cases)]

    @classmethod
    def predictions(
        cls, stored: Description, scores: Any, examples: Examples | None, top: int | None
    ) -> list[Prediction]:
        """Each text's vector, and the others that are closest to it."""
        rows, names = score_rows(scores, examples.names if examples else None)
        found = []
        for place, vector in enumerate(rows):
            cosines = rows @ vector
            others = [k for k in np.argsort(-cosines, kind="stable")[: (top or 1) + 1].tolist() if k != place]
            best = [{"closest": names[k], "similarity": float(cosines[k])} for k in others[: top or 1]]
            entry = {"example": names[place], **next(iter(best), {}), "vector": vector}
            found.append(entry | ({"top": best} if top and best else {}))
        return found
