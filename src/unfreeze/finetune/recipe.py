"""Prepares a model for a file of examples, trains it and saves it, saying each choice on the way."""

from __future__ import annotations

import itertools
import math
import sys
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze import formats, optim, schedules, tuning
from unfreeze._util.errors import GraphError, TrainingError
from unfreeze._util.text import counted
from unfreeze.api.graph import Graph
from unfreeze.autodiff.reverse import reached_by_gradient
from unfreeze.callbacks import Callback, Checkpoint, EarlyStopping, History, Run
from unfreeze.finetune import batching, heads, scaling
from unfreeze.finetune.data.examples import Say, stored_count
from unfreeze.finetune.data.modality import Source
from unfreeze.finetune.description import TASK_KEY, Description
from unfreeze.finetune.tasks import TASKS
from unfreeze.finetune.tasks.task import Task, suited_task, task_named
from unfreeze.train.evaluation import evaluate
from unfreeze.train.trainer import Trainer

_RUN_KEY = "unfreeze.run"
"""In a checkpoint, what tells its run from others."""
_TINY, _SMALL, _LARGE = 10**4, 10**5, 10**6
"""Counts of weights. A large model is taken to be pretrained."""
_HEAD_RATE, _LORA_RATE = 1e-3, 5e-4
_TRIAL_STEPS, _SAMPLED_ROWS, _SAMPLED_NUMBERS = 100, 4096, 2**24
_CHECKPOINT_SECONDS = 300
_FINAL_SHARE = 0.1
"""Of a rate that falls."""


@dataclass(frozen=True)
class Settings:
    """What is None is chosen."""

    task: str | None = None
    epochs: int | None = None
    lr: float | None = None
    optimizer: str = "adamw"
    batch_size: int | None = None
    validation: float | None = None
    seed: int = 0
    train: Sequence[str] = ()
    lora: int | None = None
    scores: str | None = None
    device: str = "cpu"
    workers: int | None = None


def describe_scores(task: Task, scores: Mapping[str, float]) -> str:
    shown = {"loss": "loss {:.4g}", **task.shown}
    return ", ".join(form.format(scores[name]) for name, form in shown.items() if name in scores)


class _Log(Callback):
    def __init__(self, task: Task, epochs: int, say: Say) -> None:
        self._task, self._epochs, self._say = task, epochs, say

    def on_epoch(self, run: Run, scores: Mapping[str, float]) -> None:
        epoch = run.trainer.epochs
        if epoch in (1, self._epochs) or epoch % math.ceil(self._epochs / 20) == 0:
            held = f"; held out: {describe_scores(self._task, run.history.validation[-1])}" if run.validates else ""
            self._say(f"Epoch {epoch}/{self._epochs}: loss {scores['loss']:.4g}{held}")


class _OnCtrlC(Checkpoint):
    def on_end(self, run: Run) -> None:
        if isinstance(sys.exception(), KeyboardInterrupt):
            super().on_end(run)


class Finetuning:
    """Making one reads the data and edits the graph."""

    def __init__(self, graph: Graph, source: Source, settings: Settings, say: Say) -> None:
        self.graph, self.settings, self._say = graph, settings, say
        stored = Description.of(graph) or Description()
        named = settings.task
        if named is None and stored.task != next(iter(TASKS)) and source.label in (None, stored.label):
            named = stored.task
        heads.keep_scores(graph, settings.scores, say)
        heads.name_coefficients(graph)
        with suppress(GraphError):  # which says that there is nothing quantised
            if restored := graph.dequantize():
                say(f"Gave the quantised model {len(restored)} float weights, which it is saved with.")
        self.examples, labels, self.description = (task_named(named) if named else Task).read(graph, source, say)
        self._fixed = batching.free_batch(graph, self.examples, say)
        (sample,) = graph.run(self.examples.feeds(batching.some_rows(self.examples, self._fixed or 1))).values()
        if sample.shape[:1] != (self._fixed or 1,):
            raise GraphError(f"expected a row for each example in {graph.outputs[0]!r}; name such with --scores")
        ending = heads.Ending(graph, self.examples, sample.shape[1:], settings.seed, say)
        self.description.task = named or suited_task(labels)
        self.task = task_named(self.description.task).of(labels, ending, stored, is_named=named is not None)
        self._split()

        own = list(graph.parameters.values())
        if settings.lora:
            self._add_adapters(settings.lora)
        self.head = self.task.fit_head(ending)
        self._choose_weights(bool(own))
        choices = [self.task.scalings(graph, self.head)]
        if self.examples.are_features:
            choices.insert(0, scaling.scale_features(graph, self.head, self._sample()))
        self.loss, self.loss_name, self.metric, self._labels = self.task.objective(graph, self.head)
        reached = reached_by_gradient(self.loss)
        if idle := [item for item in graph.parameters.values() if item not in reached]:
            graph.freeze(*idle)
        self._informed = 0.5 * self.task.guessing_loss()
        probe = (lambda: self._measure(self._sampled_rows(32))["loss"]) if self.head.action == "kept" else None
        self.examples.calibrate(probe, self._informed, say)
        starts = list(itertools.product(*choices))
        is_fitted = self._fits_already(starts[0])
        self._choose_rates(is_fitted)
        self._choose_scaling(starts[:1] if is_fitted else starts)

        self.task.describe(self.description, self.head)
        self.description.store(graph)
        self.trainer = self._trainer()
        self._summarize()

    def _split(self) -> None:
        settings, fixed = self.settings, self._fixed
        self.training, self.held_out = batching.split(
            self.task.strata(), settings.validation, settings.seed, fixed or 1
        )
        wanted = settings.batch_size or (32 if len(self.training) >= 1000 else 16)
        self.batch_size = fixed or wanted
        self._accumulate = max(min(wanted, len(self.training)) // self.batch_size, 1) if fixed else 1
        if fixed and settings.workers:
            raise TrainingError("workers each take a part of the batch, so they need a model whose batch is dynamic")

    def _batches(self, rows: Any, order: Any = None) -> batching.LabelledBatches:
        return batching.LabelledBatches(self.examples, self._labels, rows, self.batch_size, bool(self._fixed), order)

    def _sampled_rows(self, most: int) -> Any:
        return np.random.default_rng(self.settings.seed).permutation(self.training)[:most]

    def _sample(self) -> list[Any]:
        numbers = sum(array.size for array in self.examples.feeds([0]).values())
        rows = self._sampled_rows(max(_SAMPLED_NUMBERS // numbers, 1))
        batches = batching.LabelledBatches(self.examples, {}, rows, self._fixed or _SAMPLED_ROWS, bool(self._fixed))
        return [batches[place] for place in range(min(len(batches), _SAMPLED_ROWS))]

    def _choose_weights(self, file_says: bool) -> None:
        graph, patterns = self.graph, self.settings.train
        if self.settings.lora:
            pass  # all but the adapters is frozen already
        elif patterns:
            self._freeze_all()
            chosen = heads.head_weights(graph, self.head) if "head" in patterns else []
            graph.unfreeze(*chosen, *(pattern for pattern in patterns if pattern != "head" or not chosen))
        elif file_says:
            self._say("The file says which weights are trainable; --train '*' trains them all.")
        else:
            constants = scaling.scaler_constants(graph)
            if kept := [item for item in graph.unfreeze() if item in constants]:
                graph.freeze(*kept)
        if self.head.weights:
            graph.unfreeze(*self.head.weights)

    def _freeze_all(self) -> None:
        if self.graph.parameters:
            self.graph.freeze(*self.graph.parameters.values())

    def _add_adapters(self, rank: int) -> None:
        self._freeze_all()
        tuning.add_lora(self.graph, *(self.settings.train or ["*"]), rank=rank, seed=self.settings.seed)
        self._say(f"LoRA: adapters of rank {rank}, which are merged into their matrices on saving.")

    def _choose_rates(self, is_fitted: bool) -> None:
        settings, new, count = self.settings, self.head.weights, stored_count(self.graph)
        only_head = set(self.graph.parameters.values()) <= set(new)
        if count < _SMALL and not is_fitted:
            usual = 1e-2 if count < _TINY else 3e-3
        else:
            usual = 1e-3 if count < _LARGE or only_head else 5e-5
        if settings.lora:
            usual = max(usual, _LORA_RATE)
        factor = 10 if settings.optimizer == "sgd" else 1
        self.lr = factor * usual if settings.lr is None else settings.lr
        self.head_lr = max(self.lr, factor * _HEAD_RATE) if settings.lr is None and new else self.lr
        steps, fewest, most = (1500, 5, 200) if count < _LARGE else (60, 3, 10)
        self._epoch_steps = math.ceil(len(self.training) / self.batch_size)
        usual_epochs = min(max(math.ceil(steps * self._accumulate / self._epoch_steps), fewest), most)
        self.epochs = settings.epochs or usual_epochs
        # The fall does not follow --epochs, so that a finished run can be extended.
        falls = settings.lr is None and count < _LARGE
        self._fall_steps = math.ceil(usual_epochs * self._epoch_steps / self._accumulate) if falls else 0

    def _rate(self, start: float) -> float | schedules.Schedule:
        return schedules.Cosine(start, self._fall_steps, _FINAL_SHARE * start) if self._fall_steps else start

    def _trainer(self) -> Trainer:
        kinds: dict[str, Any] = {"adamw": optim.AdamW, "adam": optim.Adam, "rmsprop": optim.RMSProp}
        kind, rate = self.settings.optimizer, self._rate(self.lr)
        self._optimizer = optim.SGD(rate, momentum=0.9) if kind == "sgd" else kinds[kind](rate)
        groups = {tuple(item.name for item in self.head.weights): {"lr": self._rate(self.head_lr)}}
        options: dict[str, Any] = {"accumulate": self._accumulate, "device": self.settings.device}
        return Trainer(self.loss, self._optimizer, groups=groups if self.head_lr != self.lr else None, **options)

    def _measure(self, rows: Any) -> dict[str, float]:
        return evaluate(self.graph, self._batches(rows), self.metric, loss=self.loss, device=self.settings.device)

    def _choose_scaling(self, starts: list[tuple[scaling.Choice, ...]]) -> None:
        """By a short trial of each, from which nothing is kept."""
        best = starts[0]
        if len(starts) > 1:
            is_cheap = self.examples.are_features and stored_count(self.graph) < 10 * _LARGE
            steps = min(_TRIAL_STEPS, self.epochs * self._epoch_steps) if is_cheap else 0
            weights = scaling.Choice("", {item: np.array(item.value) for item in self.graph.parameters.values()})
            losses = [self._trial([*start], steps, weights) for start in starts]
            best = starts[int(np.argmin(np.nan_to_num(losses, nan=np.inf)))]
        for choice in best:
            choice.take()
            if choice.summary:
                self._say(choice.summary)

    def _fits_already(self, start: Sequence[scaling.Choice]) -> bool:
        """Then no trial may talk it out of what it knows, which a few examples would not teach it again."""
        for choice in start:
            choice.take()
        is_cheap = self.examples.are_features or stored_count(self.graph) < _SMALL
        if self.head.action != "kept" or not is_cheap:
            return False
        return self._measure(self._sampled_rows(256))["loss"] < self._informed

    def _trial(self, start: list[scaling.Choice], steps: int, weights: scaling.Choice) -> float:
        for choice in start:
            choice.take()
        try:
            trainer, batches = self._trainer(), self._batches(self._sampled_rows(len(self.training)))
            rows = self._sampled_rows(self.batch_size * 16)
            # A start that is good already stays the better one, even if so short a trial unsettles it.
            first = self._measure(rows)["loss"]
            for step in range(steps):
                trainer.step(batches[step % len(batches)])
            return min(first, self._measure(rows)["loss"])
        except TrainingError:
            return math.inf
        finally:
            weights.take()

    def _summarize(self) -> None:
        trained = sum(item.value.size for item in self.graph.parameters.values())
        head = f" ({self.head_lr:g} for the head)" if self.head_lr != self.lr else ""
        head += f", falling to {_FINAL_SHARE * self.lr:g}" if self._fall_steps else ""
        self._say(f"Loss: {self.loss_name}.")
        self._say(f"Examples: {len(self.training)} to train on, and {len(self.held_out)} held out.")
        self._say(
            f"Training {trained:,} weights for {counted(self.epochs, 'epoch')} in batches of "
            f"{self.batch_size * self._accumulate}, by {type(self._optimizer).__name__} at a rate of {self.lr:g}{head}."
        )

    def measure(self) -> dict[str, float]:
        """On the examples that are held out, or else on some of the others."""
        return self._measure(self.held_out if len(self.held_out) else self._sampled_rows(self.batch_size * 16))

    def require_savable(self, path: Path) -> None:
        """Tries it beside `path`, as the format may lack one of the model's ops, or the disk the room."""
        with tempfile.TemporaryDirectory(prefix=".unfreeze-", dir=path.parent) as folder:
            self.graph.save(Path(folder) / path.name, [self.head.output])

    def fit(self, checkpoint: Path | None, spare: Path) -> History:
        """Without a `checkpoint`, Ctrl-C writes one to `spare`."""
        first = self.examples.feeds(self.training[:16])
        parts = [self.training, self.task.values, np.array([self.batch_size, self.settings.seed]), *first.values()]
        checksum = zlib.crc32(repr([part.tolist() for part in parts if part.size < _LARGE]).encode())
        self.graph.metadata[_RUN_KEY] = str(zlib.crc32(self.graph.metadata[TASK_KEY].encode(), checksum))
        callbacks: list[Callback] = [_Log(self.task, self.epochs, self._say)]
        watched = self.task.watched
        best = EarlyStopping(f"val_{watched}", self.epochs, min_delta=-1e-9)  # a tie goes to the later epoch
        if len(self.held_out) >= self.task.fewest_to_judge:
            callbacks.append(best)
        if checkpoint is None:
            callbacks.append(_OnCtrlC(spare, epochs=None))
        else:
            callbacks.append(Checkpoint(checkpoint, seconds=_CHECKPOINT_SECONDS))
            if checkpoint.exists():
                saved = formats.load(checkpoint)
                if saved.metadata.get(_RUN_KEY) != self.graph.metadata[_RUN_KEY] or saved.training is None:
                    raise TrainingError(
                        f"{str(checkpoint)!r} is not a checkpoint of this data, split, batch size and seed; "
                        "delete it or name another file to start anew"
                    )
                self._say(f"Going on from step {saved.training.steps} of {str(checkpoint)!r}.")
        history = self.trainer.fit(
            self._batches(self.training, lambda: (self.settings.seed, self.trainer.epochs)),
            self.epochs,
            validation=self._batches(self.held_out) if len(self.held_out) else None,
            metrics=self.metric if len(self.held_out) else (),
            callbacks=callbacks,
            resume=checkpoint or False,
            workers=self.settings.workers,
        )
        self.kept_epoch = best.best_epoch or self.trainer.epochs
        if self.kept_epoch != self.trainer.epochs:
            self._say(f"Kept the weights of epoch {self.kept_epoch}, which had the best held-out {watched}.")
        return history

    def finish(self) -> None:
        """Leaves the model alone in the graph, without its loss and optimiser."""
        own = [item for item in self.graph.inputs if item not in self._labels]
        heads.keep_only(self.graph, self.head.output, own)
        self.graph.metadata.pop(_RUN_KEY, None)
        if self.settings.lora:
            with suppress(GraphError):  # the only adapter may have gone with the old head
                tuning.merge_lora(self.graph)
