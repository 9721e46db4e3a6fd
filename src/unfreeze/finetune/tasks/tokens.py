"""A tag for each word, as in finding names."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from unfreeze import metrics, ops
from unfreeze._util.errors import DataError, GraphError
from unfreeze._util.text import listed
from unfreeze.api.graph import Graph, data_of
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable
from unfreeze.finetune.data import words
from unfreeze.finetune.data.examples import Examples, Say, widened
from unfreeze.finetune.data.modality import Labelled, Source
from unfreeze.finetune.data.reading import require_options
from unfreeze.finetune.data.texts import text_examples
from unfreeze.finetune.description import Description
from unfreeze.finetune.heads import Ending, Head, dense_layer, rename_output
from unfreeze.finetune.running import Prediction
from unfreeze.finetune.tasks.classification import MEANINGS, chosen_classes, numbered_classes
from unfreeze.finetune.tasks.labels import (
    balancing,
    class_weights,
    in_order,
)
from unfreeze.finetune.tasks.task import Context, Objective, Review, Shown, Task
from unfreeze.metrics.structured import entities_in
from unfreeze.passes.heads import head_input
from unfreeze.passes.scores import logits as logits_of
from unfreeze.pictures import review as sections


@dataclass
class Tokens(Task):
    """Each value is an array of indices of `names`, one for each word."""

    names: list[str]
    sentences: words.Words
    weights: Array | None = None

    watched = "f1"
    fewest_to_judge = 30

    @classmethod
    def asked_by(cls, source: Source) -> bool:
        return words.is_conll(source.path)

    @classmethod
    def prefers(cls, output: Variable) -> bool:
        return len(output.shape or ()) == 3

    @classmethod
    def read(cls, graph: Graph, source: Source, say: Say) -> Labelled:
        require_options(source, words.OPTIONS)
        return words.read_labelled(graph, source, Description.of(graph) or Description(), cls, say)

    @classmethod
    def of(cls, data: Labelled, context: Context) -> Self:
        assert isinstance(data.examples, words.Words)
        present, say = in_order({tag for row in data.labels for tag in row}), context.ending.say
        usual = sorted(present, key=lambda tag: tag != "O")
        if all(tag.isdecimal() for tag in present) and not context.classes:
            usual = list(map(str, numbered_classes(list(map(int, present)), context.ending.shape[-1])))
            if max(map(int, present)) < len(own := context.stored.labels or context.own_classes):
                context = context._replace(classes=own)
            else:
                say("Warning: the tags are numbers, so each word counts as an entity. Name them with --classes.")
        spelled, names = chosen_classes(present, usual, context)
        if len(names) < 2:
            raise DataError(f"expected at least two tags, but every word has {present[0]!r}")
        say(f"Task: one of {len(names)} tags for each word, in this order: {listed(names)}.")
        places = {tag: names.index(theirs) for tag, theirs in zip(present, spelled, strict=True)}
        values = np.empty(len(data.labels), object)
        for row, tags in enumerate(data.labels):
            values[row] = tuple(places[tag] for tag in tags)
        return cls(values, names, data.examples)

    def weigh(self, wanted: str, rows: Array, say: Say) -> None:
        counts = np.bincount(np.concatenate(self.values[rows].tolist()), minlength=len(self.names))
        self.weights = class_weights(wanted, self.names, balancing(counts), say)

    def fit_head(self, ending: Ending) -> Head:
        graph, output, width = ending.graph, ending.output, len(self.names)
        length = self.sentences.feeds([0])[self.sentences.roles["ids"].name].shape[1]
        x = ending.last_with(3, lambda shape: shape[1] == length)
        if x is None:
            raise GraphError("found no features for each token; name a (batch, length, width) variable with --scores")
        inner = head_input(output) if x is output else None
        if inner is not None and ending.shape[-1] == width and ending.activation != "sigmoid":
            ending.say(f"Head: kept, as {output.name!r} has {width} scores for each token.")
            return Head("kept", output, logits_of(output), ending.activation)
        is_replaced = inner is not None and ending.shape[-1] != ending.shape_of(inner)[-1]
        x = inner if inner is not None and is_replaced else x
        count = ending.shape_of(x)[-1]
        logits, weights = dense_layer(graph, x, count, width)
        if not is_replaced:
            ending.say(f"Head: added, a dense layer from {count} to {width} on each token of {x.name!r}.")
            return Head("added", ending.add_output(logits, "logits"), logits, None, weights)
        ending.say(
            f"Head: replaced, as {output.name!r} had {ending.shape[-1]} scores for each token and needs {width}."
        )
        activation = ending.activation and "softmax"
        output = rename_output(graph, output, ops.softmax(logits) if activation else logits)
        return Head("replaced", output, logits, activation, weights)

    def objective(self, graph: Graph, head: Head) -> Objective:
        logits = widened(head.logits)
        labels = graph.placeholder(data_of(graph).fresh_name("labels"), dtypes.INT64, (None, None))
        weights = None if self.weights is None else data_of(graph).literal(self.weights.astype(logits.dtype))
        loss = ops.cross_entropy(logits, labels, None, weights, ignore_index=words.UNLABELLED)
        metric = metrics.Entities(logits, labels, tags=self.names, ignore_index=words.UNLABELLED)
        feeds = {labels: lambda rows: self.sentences.token_labels(rows, self.values[rows].tolist())}
        return Objective(loss, "cross-entropy on the first token of each word", metric, feeds)

    def guessing_loss(self) -> float:
        return math.log(len(self.names))

    def describe(self, description: Description, head: Head) -> None:
        description.labels, description.scores = self.names, MEANINGS.get(head.activation or "", "logits")

    def shown(self) -> Mapping[str, Shown]:
        return {"f1": Shown("F1 of entities"), "accuracy": Shown("accuracy", "{:.1%}")}

    def report(self, review: Review) -> list[str]:
        assert isinstance(review.metric, metrics.Entities)
        found = []
        for rows, logits, labels in review.batches:
            for row, said, wanted in zip(rows, logits.argmax(axis=-1), labels, strict=True):
                said, wanted = said[wanted >= 0], wanted[wanted >= 0]
                if mistakes := int((said != wanted).sum()):
                    own = self.sentences.encoded(row).text
                    sides = {"actual": wanted, "predicted": said}
                    notes = {key: _spelled_out(own, [self.names[k] for k in tags]) for key, tags in sides.items()}
                    found.append((mistakes, review.case(row, notes)))
        found.sort(key=lambda entry: -entry[0])
        scores = [
            [kind, *(f"{each[key]:.3f}" for key in ("precision", "recall", "f1")), f"{each['count']:,}"]
            for kind, each in review.metric.per_kind().items()
        ]
        kinds = sections.scores("Each kind of entity", ["kind", "precision", "recall", "F1", "entities"], scores)
        return [sections.worst([case for _, case in found[: sections.MOST_CASES]]), kinds]

    @classmethod
    def typed(cls, graph: Graph, texts: Sequence[str], tokenizer: Path | None) -> Examples:
        return text_examples(graph, map(words.split_words, texts), tokenizer, texts, kind=words.Words)

    @classmethod
    def predictions(
        cls, stored: Description, scores: Any, examples: Examples | None, top: int | None
    ) -> list[Prediction]:
        """The entities of each text. For plain arrays, the tag of each token."""
        found: list[Prediction] = []
        for row, best in enumerate(np.asarray(scores).argmax(axis=-1)):
            if not isinstance(examples, words.Words):
                found.append({"example": f"index {row}", "tags": [stored.labels[index] for index in best]})
                continue
            sentence = examples.encoded(row)
            entities = _spelled_out(sentence.text, [stored.labels[best[start]] for start in sentence.starts])
            if unread := len(sentence.text) - len(sentence.starts):
                entities += f" (the last {unread} words are beyond the model's limit)"
            found.append({"example": examples.names[row], "entities": entities})
        return found


def _spelled_out(sentence: Sequence[str], tags: Sequence[str]) -> str:
    found = (
        f"{' '.join(sentence[start:end])} [{kind}]" if kind else " ".join(sentence[start:end])
        for kind, start, end in entities_in(tags)
    )
    return ", ".join(found) or "none"
