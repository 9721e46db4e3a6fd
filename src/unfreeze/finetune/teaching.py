"""Trains a model to give what a teacher gives."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from unfreeze._util.errors import TrainingError
from unfreeze.api.graph import Graph
from unfreeze.finetune import checkpoints, pace, quantized, unlabelled
from unfreeze.finetune.data.examples import Say
from unfreeze.finetune.data.modality import Source
from unfreeze.finetune.settings import Settings
from unfreeze.quantization import recipe
from unfreeze.quantization.distillation import Distillation

_FOR_LABELS = ("task", "classes", "class_weights", "scores", "lora", "keep_sparse")
_FOR_LABELLED_DATA = ("impute", "pooling", "flip", "crop")


class Teaching:
    """Making one reads the data, and refuses a teacher that does not match."""

    def __init__(self, graph: Graph, teacher: Graph, source: Source, settings: Settings, say: Say) -> None:
        given = [name for name in _FOR_LABELS if getattr(settings, name)]
        for name in given + [name for name in _FOR_LABELLED_DATA if getattr(source, name)]:
            raise TrainingError(f"--{name.replace('_', '-')} is for learning labels; leave out either it or --teacher")
        self.graph, self._settings, self._say = graph, settings, say
        quantized.prepare(graph, settings, say)
        self.data = unlabelled.read(graph, source, settings.batch_size, settings.validation, settings.seed, say)
        self._calibrates = settings.keep_quantized and not (settings.train or graph.parameters)
        """If so, `fit` unfreezes the weights, once it has measured the ranges."""
        if settings.train and graph.parameters:
            graph.freeze(*graph.parameters.values())
        if not (graph.parameters or self._calibrates):
            graph.unfreeze(*settings.train, quantized=settings.keep_quantized)
        self.distillation = Distillation(graph, teacher, self.data.training, self.data.held_out, settings.device)

    def fit(self, checkpoint: Path | None, spare: Path) -> None:
        settings, training = self._settings, self.data.training
        counts = np.array([self.data.size, settings.seed])
        checkpoints.mark_run(self.graph, [counts, training.rows, *training[0].values()], "teacher")
        keeping = checkpoints.keeping(self.graph, checkpoint, spare, self._say)
        recipe.begin(self.distillation, self._say, self._calibrates)
        if self._calibrates:  # only now, as a master remembers the scales that it started with
            self.graph.unfreeze(quantized=True)
        recipe.recover(
            self.distillation,
            self._say,
            settings.epochs,
            settings.lr,
            [keeping],
            seed=settings.seed,
            optimizer=None if settings.optimizer == "adamw" else pace.OPTIMIZERS[settings.optimizer],
            resume=checkpoint or False,
            workers=settings.workers,
        )

    def finish(self) -> None:
        self.distillation.finish()
        self.graph.metadata.pop(checkpoints.RUN_KEY, None)
