"""Changes a graph's parameters to lower a loss."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from unfreeze._util.arguments import require_count
from unfreeze._util.configurable import settings_of
from unfreeze._util.errors import TrainingError
from unfreeze.api.graph import Graph
from unfreeze.callbacks import Callback, History, Run
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Feeds
from unfreeze.core.training import TrainingConfig
from unfreeze.core.variable import Variable, graph_of
from unfreeze.engine.choice import Engine
from unfreeze.engine.device import Device, gpu_number
from unfreeze.engine.summary import PlanSummary
from unfreeze.metrics import Metric
from unfreeze.optim import Optimizer
from unfreeze.passes import modes
from unfreeze.train import setup
from unfreeze.train.batches import Batches, Columns
from unfreeze.train.evaluation import Evaluation
from unfreeze.train.fitting import Fitting
from unfreeze.train.session import Session, stored_config


class Trainer:
    """Trains every parameter of the loss's graph, in place.

    Those that get no gradient cause an `UntrainedParameterWarning`, are listed in `untrained`, and stay as they are.
    `groups` maps patterns to another optimiser, or to the settings that differ. An update is made from the mean
    gradient of `accumulate` batches, clipped by value and then by the norm over all parameters. With `recompute`, most
    activations are computed again in the backward pass instead of being kept. `training_mode` makes steps use batch
    statistics ("batch_norm"), drop values ("dropout") or both (True), while all else stays in inference mode.
    """

    def __init__(
        self,
        loss: Variable,
        optimizer: Optimizer,
        engine: Engine = "auto",
        *,
        groups: setup.Groups | None = None,
        clip_value: float | None = None,
        clip_norm: float | None = None,
        accumulate: int = 1,
        maximize: bool = False,
        recompute: bool = False,
        training_mode: modes.TrainingMode = False,
        device: str | Device = "cpu",
    ) -> None:
        if not (isinstance(loss, Variable) and dtypes.is_float(loss.dtype) and loss.shape in ((), None)):
            raise TrainingError(f"expected the loss to be a float variable of shape (), got {loss!r}")
        if not isinstance(optimizer, Optimizer):
            raise TrainingError(f"expected an optimiser such as unfreeze.optim.AdamW(), got {optimizer!r}")
        graph = graph_of(loss)
        config = TrainingConfig(
            settings_of(optimizer),
            [loss],
            groups=setup.resolve_groups(graph, optimizer, groups) if groups else [],
            maximize=maximize,
            clip_value=clip_value,
            clip_norm=clip_norm,
            accumulate=accumulate,
            recompute=recompute,
            training_mode=modes.kinds_of(training_mode),
            mappings=dict(graph.training.mappings) if graph.training else {},
        )
        self._session = Session(graph, config, engine, device, scalar_only=True)

    @classmethod
    def from_config(cls, graph: Graph, engine: Engine = "auto", *, device: str | Device = "cpu") -> Self:
        """Goes on from where the graph's latest trainer is, or from the training config of its file."""
        trainer: Self = cls.__new__(cls)
        trainer._session = Session(*stored_config(graph), engine, device)
        return trainer

    @property
    def steps(self) -> int:
        """The updates made so far."""
        return self._session.config.steps

    @property
    def epochs(self) -> int:
        """The epochs finished so far, which schedules by epoch follow."""
        return self._session.config.epochs

    def end_epoch(self) -> None:
        """Counts an epoch. `fit` calls this; a loop of your own should too if a schedule goes by epoch."""
        self._session.config.epochs += 1

    @property
    def untrained(self) -> list[Variable]:
        return self._session.untrained

    def step(self, feeds: Feeds) -> float:
        """Learns from one batch, and returns the loss from before. Raises instead if it or a gradient is not finite."""
        return self._session.step(feeds)

    def explain(self, feeds: Feeds) -> PlanSummary:
        """Compiles a step without making it, and says how the compiled engine will run it."""
        prepared, inputs = self._session.prepare(feeds)
        return prepared.runner.compiled_for(self._session.device).summary(inputs)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        steps: int = 10_000,
        steps_per_epoch: int | None = None,
        opset: int | None = None,
    ) -> dict[str, Array]:
        """Writes the next `steps` calls of `step` as one plain ONNX model, and returns the state to start from.

        The model takes a batch and the state. It gives "loss", "updated", and each part of the state as "next/<name>".
        """
        return self._session.export(path, steps, steps_per_epoch, opset)

    def fit(
        self,
        data: Any,
        epochs: int = 1,
        *,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        columns: Columns | None = None,
        validation: Any = None,
        metrics: Metric | Iterable[Metric] = (),
        callbacks: Callback | Iterable[Callback] = (),
        resume: bool | str | os.PathLike[str] = False,
        workers: int | None = None,
        progress: bool | None = None,
    ) -> History:
        """Steps through `data`, `epochs` times, and after each measures the loss and `metrics` on `validation`.

        `data` is a dict or tuple of arrays, a dataset or iterable of examples, or an iterable of batches. Examples are
        shuffled by `seed` and the count of epochs, and put in batches of `batch_size` (32 by default). Columns feed the
        inputs of their names and tuples feed them in order, unless `columns` says otherwise.

        `resume` is the path of a checkpoint, which need not exist yet, or True for where this trainer's last run
        stopped. `epochs` then includes those that the run has done. `workers` splits each batch over that many
        processes of a Ray cluster. By default, a terminal shows a progress bar.
        """
        require_count("epochs", epochs)
        if workers is not None:
            require_count("workers", workers)
            if gpu_number(self._session.device) is not None:
                raise TrainingError("workers run on CPUs; leave out either workers or device")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise TrainingError(f"expected seed to be an integer that is not negative, got {seed!r}")
        self._session.require_same_parameters()
        reading: dict[str, Any] = {"batch_size": batch_size, "columns": columns, "passes": epochs}
        batches = Batches(self._session.graph, self._session.config.losses, data, shuffle=shuffle, seed=seed, **reading)
        if validation is None and metrics:
            raise TrainingError("expected validation data for the metrics to be measured on")
        evaluation = None if validation is None else self._evaluation(validation, metrics, lenient=True, **reading)
        order = {"batch_size": batch_size and int(batch_size), "shuffle": bool(shuffle), "seed": int(seed)}
        fitting = Fitting(self._session, batches, evaluation, callbacks, order, resume)
        return fitting.fit(Run(self, fitting, evaluation is not None, fitting.resumed_from), epochs, workers, progress)

    def evaluate(
        self,
        data: Any,
        metrics: Metric | Iterable[Metric] = (),
        *,
        batch_size: int | None = None,
        columns: Columns | None = None,
    ) -> dict[str, float]:
        """The "loss" and the results of the `metrics` over `data`, which is as for `fit`. Nothing is learnt."""
        return self._evaluation(data, metrics, batch_size=batch_size, columns=columns)()

    def _evaluation(self, data: Any, metrics: Metric | Iterable[Metric], **reading: Any) -> Evaluation:
        session = self._session
        return Evaluation(session.runs, session.config.losses, data, metrics, session.engine, session.device, **reading)
