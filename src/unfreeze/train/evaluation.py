"""Measures a graph on data, without changing it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from unfreeze._util.errors import TrainingError
from unfreeze.api.graph import Graph, data_of
from unfreeze.core.feeds import Key
from unfreeze.core.variable import Variable
from unfreeze.engine.choice import Engine, checked_device
from unfreeze.engine.device import Device
from unfreeze.metrics import Metric
from unfreeze.train.batches import Batches, Columns, examples_in


class Evaluation:
    """Checks its arguments at once, and measures whenever it is called."""

    def __init__(
        self,
        graph: Graph,
        losses: Sequence[Variable],
        data: Any,
        metrics: Metric | Iterable[Metric],
        engine: Engine,
        device: str | Device = "cpu",
        **reading: Any,
    ) -> None:
        self._graph, self._losses, self._engine = graph, losses, engine
        self._device = checked_device(device, engine)
        self._metrics: list[tuple[Metric, list[Variable]]] = []
        for metric in [metrics] if isinstance(metrics, Metric | str) else metrics:
            if not isinstance(metric, Metric) or metric.predictions is None or metric.labels is None:
                raise TrainingError(
                    f"expected a metric such as unfreeze.metrics.Classification('logits', 'labels'), got {metric!r}"
                )
            keys = [metric.predictions, metric.labels, *([] if metric.mask is None else [metric.mask])]
            self._metrics.append((metric, [graph[key] for key in keys]))
        self._outputs = list(dict.fromkeys([*losses, *(item for _, read in self._metrics for item in read)]))
        if not self._outputs:
            raise TrainingError("expected a loss or a metric to evaluate")
        self._batches = Batches(data_of(graph), self._outputs, data, shuffle=False, **reading)

    def __call__(self) -> dict[str, float]:
        total, examples, counter = 0.0, 0, data_of(self._graph).run_counter
        for metric, _ in self._metrics:
            metric.reset()
        for number, batch in enumerate(self._batches.epoch(0)):
            # With a count of its own, validation leaves the random numbers of training as they were.
            feeds = batch if counter is None else {counter: np.array(number, np.int64)} | batch
            values = self._graph.run(feeds, self._outputs, self._engine, device=self._device)
            total += examples_in(batch) * sum(float(np.sum(values[loss.name], dtype=float)) for loss in self._losses)
            examples += examples_in(batch)
            for metric, read in self._metrics:
                metric.update(*(values[item.name] for item in read))
        if not examples:
            raise TrainingError("expected at least one example to evaluate, got none")
        scores = {"loss": total / examples} if self._losses else {}
        for metric, _ in self._metrics:
            for name, score in metric.result().items():
                if (key := f"{metric.name}/{name}" if metric.name else name) in scores:
                    raise TrainingError(f"two metrics give {key!r}; tell them apart with name=")
                scores[key] = score
        return scores


def evaluate(
    graph: Graph,
    data: Any,
    metrics: Metric | Iterable[Metric] = (),
    *,
    loss: Key | None = None,
    batch_size: int | None = None,
    columns: Columns | None = None,
    engine: Engine = "auto",
    device: str | Device = "cpu",
) -> dict[str, float]:
    """The results of the `metrics` over `data`, which is as for `Trainer.fit`.

    "loss" is the mean of `loss` over the batches, each weighted by its number of examples.
    """
    losses = [] if loss is None else [graph[loss]]
    return Evaluation(graph, losses, data, metrics, engine, device, batch_size=batch_size, columns=columns)()
