"""The loss of a decoder on chosen tokens. Logits exist for only a few of them at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.api.graph import graph_around
from unfreeze.autodiff import reverse
from unfreeze.core.dtypes import Array
from unfreeze.core.variable import Variable, array_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.language.attending import new_entries
from unfreeze.language.decoder import Decoder, any_ids

_ROWS_AT_ONCE, _LARGE = 128, 2**16


def _is_large_float(x: Variable) -> bool:
    return (
        x.dtype == np.float32
        and len(x.shape or ()) == 2
        and array_of(x).size >= _LARGE
        and min(array_of(x).shape) > 128
    )


class Objective:
    """`loss` is for training, and the mean over the chosen tokens. Its graph shares the decoder's parameters."""

    def __init__(self, decoder: Decoder) -> None:
        # As constants, frozen matrices would be packed once for each direction and program, at thrice their memory.
        frozen = {item for item in decoder.graph.of_kind("constant") if _is_large_float(item)}
        model = self._model = decoder.without_past(any_ids(None, None), frozen)
        self._frozen = {
            name: array_of(item) for item in frozen if (name := f"model/{item.name}") in model.graph.variables
        }
        new_entries(model, decoder.slots, reads_past=False)
        self.graph, self._hidden = graph_around(model.graph), model.hidden()
        shape = ("chunks", "rows")
        places, labels = (self.graph.placeholder(name, "int64", shape) for name in ("places", "labels"))
        counts = self.graph.placeholder("counts", "float32", shape)
        chosen = ops.take(ops.reshape(self._hidden, [-1, ops.size(self._hidden, -1)]), places, 0)
        _, (losses, self._guesses) = ops.scan(self._judging, None, (chosen, labels, counts))
        self._total = ops.sum(losses)
        head = leaves(nodes_between([self._hidden], [model.logits]), [model.logits])
        if any(item.kind == "parameter" for item in head):
            self.loss: Variable = self._total / ops.sum(counts)
            return
        # With a frozen head, each chunk's gradient is taken while its logits are at hand.
        _, (losses, slopes) = ops.scan(self._sloping, None, (ops.stop_gradient(chosen), labels, counts))
        linear = ops.sum(ops.cast(chosen, "float32") * ops.stop_gradient(ops.cast(slopes, "float32")))
        self.loss = (ops.stop_gradient(ops.sum(losses)) + (linear - ops.stop_gradient(linear))) / ops.sum(counts)

    def _chunk(self, rows: Variable, labels: Variable, counts: Variable) -> tuple[Variable, Variable]:
        logits = self._model.head(self._hidden, rows[None])[0]
        return ops.cross_entropy(logits, labels, counts, reduction="sum"), logits

    def _judging(self, _: None, chunk: Any) -> Any:
        loss, logits = self._chunk(*chunk)
        return None, (loss, ops.argmax(logits, -1))

    def _sloping(self, _: None, chunk: Any) -> Any:
        loss = self._chunk(*chunk)[0]
        return None, (loss, *reverse.gradients([loss], [chunk[0]], [None]))

    def feeds(self, texts: Sequence[tuple[Array, Array]]) -> dict[str, Array]:
        """Of ids, each with whether it is to be predicted. Padding at the end is seen by no token before it."""
        width = max(len(ids) for ids, _ in texts)
        ids, wanted = (
            np.stack([np.pad(text[part], (0, width - len(text[part]))) for text in texts]) for part in (0, 1)
        )
        places = np.flatnonzero(wanted[:, 1:])
        chunks = math.ceil(len(places) / _ROWS_AT_ONCE)
        gap = -len(places) % chunks
        columns = {"places": places, "labels": ids[:, 1:].ravel()[places].astype(np.int64)}
        columns["counts"] = np.ones(len(places), np.float32)
        chunked = {name: np.pad(array, (0, gap)).reshape(chunks, -1) for name, array in columns.items()}
        return {"ids": ids[:, :-1].astype(np.int64), **chunked, **self._frozen}

    def _judged(self, feeds: dict[str, Array], device: str) -> Any:
        return self.graph.run(feeds, [self._total, self._guesses], device=device).values()

    def mean_loss(self, batches: Sequence[dict[str, Array]], device: str) -> float:
        sums = [(float(next(iter(self._judged(feeds, device)))), feeds["counts"].sum()) for feeds in batches]
        return float(sum(total for total, _ in sums) / sum(count for _, count in sums))

    def continuation(self, ids: Sequence[int], count: int, stops: Sequence[int], device: str) -> list[int]:
        """Greedy. For a few tokens, this is quicker than compiling the programs that have a cache."""
        text = list(ids)
        while len(text) < len(ids) + count:
            feeds = self.feeds([(np.array([*text, 0]), np.arange(len(text) + 1) == len(text))])
            _, guesses = self._judged(feeds, device)
            if (token := int(guesses.item())) in stops:
                break
            text.append(token)
        return text[len(ids) :]
