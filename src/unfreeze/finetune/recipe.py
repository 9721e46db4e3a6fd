"""Prepares a model for a file of examples, trains it and saves it, saying each choice on the way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from unfreeze import tuning
from unfreeze._util.errors import DataError, GraphError, TrainingError
from unfreeze._util.text import counted
from unfreeze.api.graph import Graph
from unfreeze.autodiff.reverse import reached_by_gradient
from unfreeze.callbacks import Callback, EarlyStopping, History, Run
from unfreeze.core.dtypes import Array
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Variable
from unfreeze.core.walk import nodes_between
from unfreeze.finetune import batching, checkpoints, heads, pace, quantized, scaling, sparsity
from unfreeze.finetune.caching import Features
from unfreeze.finetune.data.examples import Say, stored_count
from unfreeze.finetune.data.modality import Labelled, Source
from unfreeze.finetune.description import TASK_KEY, Description
from unfreeze.finetune.outputs import Outputs
from unfreeze.finetune.settings import Settings
from unfreeze.finetune.tasks import TASKS
from unfreeze.finetune.tasks.task import Context, Review, Shown, Task, asked_task, suited_task, task_named
from unfreeze.train.evaluation import evaluate
from unfreeze.train.trainer import Trainer

_LARGE = 10**6
_TRIAL_STEPS, _SAMPLED_ROWS, _SAMPLED_NUMBERS = 100, 4096, 2**24
_REVIEWED_ROWS = 2000
_LAYERS = Trait.CONTRACTS | Trait.CONVOLVES | Trait.HOLDS_WEIGHTS | Trait.LOOKS_UP | Trait.RECURRENT


def shown_scores(task: Task, scores: Mapping[str, float]) -> dict[str, str]:
    """As people read them, under their titles."""
    shown = {"loss": Shown("loss", "{:.4g}"), **task.shown()}
    known = [name for name in shown if name in scores and (name == "loss" or not math.isnan(scores[name]))]
    return {shown[name].title: shown[name].form.format(scores[name]) for name in known}


def describe_scores(task: Task, scores: Mapping[str, float]) -> str:
    return ", ".join(f"{title} {score}" for title, score in shown_scores(task, scores).items())


class _Log(Callback):
    def __init__(self, task: Task, epochs: int, say: Say) -> None:
        self._task, self._epochs, self._say = task, epochs, say

    def on_epoch(self, run: Run, scores: Mapping[str, float]) -> None:
        epoch = run.trainer.epochs
        if epoch in (1, self._epochs) or epoch % math.ceil(self._epochs / 20) == 0:
            held = f"; held out: {describe_scores(self._task, run.history.validation[-1])}" if run.validates else ""
            self._say(f"Epoch {epoch}/{self._epochs}: loss {scores['loss']:.4g}{held}")


def _task_again(source: Source, stored: Description) -> str | None:
    """The task of a model that was tuned before, unless other columns are to be learnt now."""
    is_same = list(source.labels) in ([], stored.label_columns)
    return stored.task if is_same and stored.task != next(iter(TASKS)) else None


class Finetuning:
    """Making one reads the data and edits the graph."""

    def __init__(self, graph: Graph, source: Source, settings: Settings, say: Say) -> None:
        self.graph, self.settings, self._say = graph, settings, say
        self._features: Features | None = None
        stored = Description.of(graph) or Description()
        named = settings.task or asked_task(source) or _task_again(source, stored)
        reader = task_named(named) if named else Task
        scores = heads.find_scores(
            graph,
            settings.scores or (stored.output if stored.output and stored.output in graph else None),
            reader.prefers,
            settings.keep_quantized,
        )
        self._interface = graph.outputs
        self._outputs = Outputs(graph, scores, settings, say)
        if not (was_quantised := quantized.prepare(graph, settings, say)):
            heads.name_coefficients(graph)
        data = reader.read(graph, source, say)
        self.examples, self.description = data.examples, data.description
        self._file_batch = batching.FileBatch(graph)
        self._fixed = batching.free_batch(graph, self.examples, say, settings.keeps_structure)
        self._file_batch.note_repairs(graph)
        ending = self._ending()
        self.description.task = named or suited_task(data.labels)
        context = Context(ending, stored, named is not None, settings.classes, self._own_classes(ending))
        self.task = task_named(self.description.task).of(data, context)
        self._split(data)
        if settings.class_weights:
            self.task.weigh(settings.class_weights, self.training, say)

        own = list(graph.parameters.values())
        if settings.lora:
            self._add_adapters(settings.lora)
        self.head = self.task.fit_head(ending)
        self._choose_weights(bool(own))
        choices = self._scalings()
        self.objective = self.task.objective(graph, self.head)
        self._metrics = [self.objective.metric, *self.objective.more_metrics]
        reached = reached_by_gradient(self.objective.loss)
        if idle := [item for item in graph.parameters.values() if item not in reached]:
            graph.freeze(*idle)
        is_head_alone = set(graph.parameters.values()) <= set(heads.head_weights(graph, self.head))
        self._masked = sparsity.mask_zeros(graph, self.head.weights, say) if settings.keep_sparse else {}
        if not (settings.keep_sparse or was_quantised):
            sparsity.warn_if_pruned(graph, self.head.weights, say)
        self._start(list(itertools.product(*choices)), is_head_alone)

        self.task.describe(self.description, self.head)
        rows = batching.some_rows(self.examples, self._fixed or 3)
        self._outputs.check(self.head, self.description, self.examples.feeds(rows), say)
        self.description.store(graph)
        self._outputs.name_classes(self.head, self.description)
        self.trainer = self._trainer()
        self._summarize()

    def _scalings(self) -> list[list[scaling.Choice]]:
        if self.settings.keeps_structure:  # scaling adds nodes, which only a head that is added does already
            is_added = self.settings.keep_quantized and self.head.action == "added"
            return [self.task.scalings(self.graph, self.head)] if is_added else []
        choices = [self.task.scalings(self.graph, self.head)]
        if self.examples.are_features:
            choices.insert(0, scaling.scale_features(self.graph, self.head, self._sample()))
        return choices

    def _ending(self) -> heads.Ending:
        graph, count = self.graph, self._fixed or 1
        (sample,) = graph.run(self.examples.feeds(batching.some_rows(self.examples, count))).values()
        if sample.shape[:1] != (count,):
            raise GraphError(f"expected a row for each example in {graph.outputs[0]!r}; name such with --scores")
        return heads.Ending(graph, self.examples, sample.shape[1:], self._interface, self.settings, self._say)

    def _own_classes(self, ending: heads.Ending) -> Sequence[str]:
        """Names count only if the model has a score for each, or a single one for two."""
        counts = {*ending.shape[:1], *ending.shape[-1:], *([2] if ending.count == 1 else [])}
        return next(
            (names for names in (self._outputs.classes, self.settings.classes_beside) if len(names) in counts), ()
        )

    def _split(self, data: Labelled) -> None:
        settings, fixed, strata = self.settings, self._fixed, self.task.strata()
        if self.task.needs_whole_batch and (fixed or settings.workers):
            cause = "the model's batch is fixed" if fixed else "--workers shares it out"
            raise TrainingError(f"this task compares the examples of a batch with each other, but {cause}")
        if not data.held_out:
            self.training, self.held_out = batching.split(strata, settings.validation, settings.seed, fixed or 1)
        elif settings.validation is not None:
            raise DataError("the data has its own examples for validation, so leave out --validation")
        else:
            self.training, self.held_out = np.split(np.arange(len(strata)), [len(strata) - data.held_out])
        wanted = settings.batch_size or (32 if len(self.training) >= 1000 else 16)
        self.batch_size = fixed or wanted
        self._accumulate = max(min(wanted, len(self.training)) // self.batch_size, 1) if fixed else 1
        self._epoch_steps = math.ceil(len(self.training) / self.batch_size)
        if fixed and settings.workers:
            raise TrainingError("workers each take a part of the batch, so they need a model whose batch is dynamic")

    def _inputs(self, rows: Array) -> dict[Any, Array]:
        return (self._features or self.examples).feeds(self.task.examples_of(rows))

    def _batches(self, rows: Any, order: Any = None) -> batching.LabelledBatches:
        labels, fills = self.objective.labels, bool(self._fixed)
        return batching.LabelledBatches(self.examples, self._inputs, labels, rows, self.batch_size, fills, order)

    def _sampled_rows(self, most: int) -> Any:
        return np.random.default_rng(self.settings.seed).permutation(self.training)[:most]

    def _sample(self) -> Iterator[dict[str, Array]]:
        numbers = sum(array.size for array in self.examples.feeds([0]).values())
        rows = self._sampled_rows(max(_SAMPLED_NUMBERS // numbers, 1))
        size, fills = self._fixed or _SAMPLED_ROWS, bool(self._fixed)
        batches = batching.LabelledBatches(self.examples, self._inputs, {}, rows, size, fills)
        return (batches[place] for place in range(min(len(batches), _SAMPLED_ROWS)))

    def _choose_weights(self, file_says: bool) -> None:
        graph, patterns, is_quantized = self.graph, self.settings.train, self.settings.keep_quantized
        if self.settings.lora:
            pass  # all but the adapters is frozen already
        elif patterns:
            if is_quantized and "head" in patterns:
                graph.unfreeze(quantized=True)  # so that the head's masters are found
            chosen = heads.head_weights(graph, self.head) if "head" in patterns else []
            self._freeze_all()
            others = [pattern for pattern in patterns if pattern != "head" or not chosen]
            graph.unfreeze(*chosen, *others, quantized=is_quantized)
        elif file_says:
            self._say("The file says which weights are trainable; --train '*' trains them all.")
        else:
            constants = scaling.scaler_constants(graph)
            if kept := [item for item in graph.unfreeze(quantized=is_quantized) if item in constants]:
                graph.freeze(*kept)
        if self.head.weights:
            graph.unfreeze(*self.head.weights)

    def _freeze_all(self) -> None:
        if self.graph.parameters:
            self.graph.freeze(*self.graph.parameters.values())

    def _add_adapters(self, rank: int) -> None:
        if self.settings.keep_sparse:
            raise TrainingError("merging LoRA's updates fills the zeros in; leave out either --lora or --keep-sparse")
        self._freeze_all()
        tuning.add_lora(self.graph, *(self.settings.train or ["*"]), rank=rank, seed=self.settings.seed)
        self._say(quantized.lora_line(rank, self.settings))

    def _start(self, starts: list[tuple[scaling.Choice, ...]], is_head_alone: bool) -> None:
        """Settles the encoding, the pace and the scaling, and then computes any features that will not change."""
        graph, settings, count = self.graph, self.settings, stored_count(self.graph)
        self._informed = 0.5 * self.task.guessing_loss()
        probe = (lambda: self._measure(self._sampled_rows(32))["loss"]) if self.head.action == "kept" else None
        self.examples.calibrate(probe, self._informed, self._say)
        is_fitted, features = self._fits_already(starts[0]), None
        if is_head_alone and not (self.examples.can_vary or settings.workers) and self._has_frozen_layers():
            features = Features.of(graph, self.examples, self.head.logits, self.objective.loss, settings.device)
        situation = pace.Situation(
            weights=count,
            is_pretrained=count >= self.task.pretrained_from,
            is_fitted=is_fitted,
            has_new_head=bool(self.head.weights),
            is_head_alone=is_head_alone,
            head_steps=0 if features is None else 6000 if features.are_vectors else 600,
            epoch_steps=self._epoch_steps,
            accumulate=self._accumulate,
            boldness=self.task.boldness,
        )
        self.pace = pace.Pace(settings, situation)
        self._choose_scaling(starts[:1] if is_fitted else starts)
        if features is not None:
            self._say("Only the head is trained, so the rest of the model runs just once for each example.")
            features.compute(self.batch_size)
            self._features = features

    def _has_frozen_layers(self) -> bool:
        layers = [node for node in nodes_between((), [self.head.logits]) if node.op.has(_LAYERS)]
        return len(layers) > 1

    def _trainer(self) -> Trainer:
        own = self.pace.of_head(self.head.unit)
        groups = {tuple(item.name for item in self.head.weights): own} if own else None
        options: dict[str, Any] = {"accumulate": self._accumulate, "device": self.settings.device}
        return Trainer(self.objective.loss, self.pace.optimizer(), groups=groups, **options)

    def _measure(self, rows: Any) -> dict[str, float]:
        loss = self.objective.loss
        return evaluate(self.graph, self._batches(rows), self._metrics, loss=loss, device=self.settings.device)

    def _choose_scaling(self, starts: list[tuple[scaling.Choice, ...]]) -> None:
        """By a short trial of each, from which nothing is kept."""
        best = starts[0]
        if len(starts) > 1:
            is_cheap = self.examples.are_features and stored_count(self.graph) < 10 * _LARGE
            steps = min(_TRIAL_STEPS, self.pace.epochs * self._epoch_steps) if is_cheap else 0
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
        is_cheap = self.examples.are_features or stored_count(self.graph) < pace.SMALL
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
        rates = self.pace
        length = f"for {counted(rates.epochs, 'epoch')}"
        if rates.converges:
            length = f"until the loss settles, and at most {length},"
        changes = f" ({rates.head_lr:g} for the head)" if rates.head_lr != rates.lr else ""
        changes += f", falling to {pace.FINAL_SHARE * rates.lr:g}" if rates.falls else ""
        self._say(f"Loss: {self.objective.name}.")
        self._say(f"Examples: {len(self.training)} to train on, and {len(self.held_out)} held out.")
        self._say(f"Training {trained:,} weights {length} in batches of {self.batch_size * self._accumulate}.")
        self._say(f"Optimiser: {type(rates.optimizer()).__name__}, at a rate of {rates.lr:g}{changes}.")

    @property
    def judged_rows(self) -> Array:
        """Those that are held out, or else some of the others."""
        return self.held_out if len(self.held_out) else np.sort(self._sampled_rows(self.batch_size * 16))

    def measure(self) -> dict[str, float]:
        return self._measure(self.judged_rows)

    def review(self) -> list[str]:
        """The task's sections of the report, on the model as `measure` last saw it."""
        rows, metric = self.judged_rows[:_REVIEWED_ROWS], self.objective.metric
        batches, wanted = (
            self._batches(rows),
            [self.graph[key] for key in (metric.predictions, metric.labels) if key is not None],
        )

        def results() -> Iterator[tuple[Array, Array, Array]]:
            for place in range(len(batches)):
                own = rows[place * self.batch_size :][: self.batch_size]
                predictions, labels = self.graph.run(batches[place], wanted, device=self.settings.device).values()
                yield own, predictions[: len(own)], labels[: len(own)]

        return self.task.report(Review(self.examples, metric, results()))

    def save_so_far(self, path: Path) -> None:
        """Saves the model without its loss, and leaves the job as it is."""
        graph, outputs = self.graph, [self.head.output.name]
        if self.settings.keeps_structure:
            outputs = [item.name for item in self._outputs.so_far(self.head)]
            (graph := graph.copy()).prune([*outputs, *(item.name for item in self._own_inputs())])
            self._file_batch.restore(graph)
        graph.save(path, outputs)

    def _own_inputs(self) -> list[Variable]:
        return [item for item in self.graph.inputs if item not in self.objective.labels]

    def fit(self, checkpoint: Path | None, spare: Path) -> History:
        """Without a `checkpoint`, Ctrl-C writes one to `spare`."""
        first = self.examples.feeds(self.training[:16])
        parts = [self.training, self.task.values, np.array([self.batch_size, self.settings.seed]), *first.values()]
        checkpoints.mark_run(self.graph, parts, self.graph.metadata[TASK_KEY])
        epochs = self.pace.epochs
        callbacks: list[Callback] = [_Log(self.task, epochs, self._say)]
        if self.pace.converges:
            callbacks.append(pace.UntilConverged(self.task.guessing_loss()))
        watched = self.task.watched
        # A tie goes to the later epoch.
        best = EarlyStopping(f"val_{watched}", epochs, min_delta=-1e-9, mode="min" if watched == "loss" else "max")
        if len(self.held_out) >= self.task.fewest_to_judge:
            callbacks.append(best)
        callbacks.append(checkpoints.keeping(self.graph, checkpoint, spare, self._say, self._features is None))
        history = self.trainer.fit(
            self._batches(self.training, lambda: (self.settings.seed, self.trainer.epochs)),
            epochs,
            validation=self._batches(self.held_out) if len(self.held_out) else None,
            metrics=self._metrics if len(self.held_out) else (),
            callbacks=callbacks,
            resume=checkpoint or False,
            workers=self.settings.workers,
        )
        if self.trainer.epochs < epochs:
            self._say(f"The loss settled after {counted(self.trainer.epochs, 'epoch')}.")
        self.kept_epoch = best.best_epoch or self.trainer.epochs
        if self.kept_epoch != self.trainer.epochs:
            title = self.task.shown().get(watched, Shown(watched)).title
            self._say(f"Kept the weights of epoch {self.kept_epoch}, which had the best held-out {title}.")
        return history

    def finish(self) -> None:
        """Leaves the model alone in the graph, without its loss and optimiser."""
        own = self._own_inputs()
        sparsity.unmask(self.graph, self._masked)
        outputs = self._outputs.restore(self.head, self.description)
        heads.keep_only(self.graph, outputs[0], [*outputs[1:], *own])
        self.graph.outputs = outputs
        self.graph.metadata.pop(checkpoints.RUN_KEY, None)
        if self.settings.keeps_structure:
            self._file_batch.restore(self.graph)
        if self.settings.lora:
            with suppress(GraphError):  # the only adapter may have gone with the old head
                tuning.merge_lora(self.graph)
