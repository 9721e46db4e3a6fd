"""Changes a graph's parameters to lower a loss."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from unfreeze._util.arguments import require_count
from unfreeze._util.errors import TrainingError, UntrainedParameterWarning
from unfreeze._util.interrupts import uninterrupted
from unfreeze._util.text import listed
from unfreeze.api.execution import Prepared, ProgramCache
from unfreeze.api.graph import Graph, data_of, graph_around
from unfreeze.autodiff.reverse import reached_by_gradient
from unfreeze.callbacks import Callback
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Feeds
from unfreeze.core.graph import GraphData
from unfreeze.core.residency import on_host
from unfreeze.core.training import TrainingConfig
from unfreeze.core.variable import Variable, graph_of, stored_value, trace_of
from unfreeze.engine.choice import Engine, checked_device, require_engine
from unfreeze.engine.device import Device, gpu_number, lent_to
from unfreeze.engine.summary import PlanSummary
from unfreeze.metrics import Metric
from unfreeze.ops.nn.tuning import statistics_in
from unfreeze.optim import Optimizer
from unfreeze.passes import modes
from unfreeze.train import setup
from unfreeze.train.batches import Batches, Columns
from unfreeze.train.diagnosis import first_non_finite
from unfreeze.train.evaluation import Evaluation
from unfreeze.train.export import export_step
from unfreeze.train.fitting import History, Run
from unfreeze.train.step import Split, prepare_step, step_numbers

_NAMES_SHOWN = 8


def _listed(variables: Iterable[Variable]) -> str:
    return listed((variable.name for variable in variables), _NAMES_SHOWN)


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
            optimizer._settings(),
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
        self._start(graph, config, engine, device, scalar_only=True)

    @classmethod
    def from_config(cls, graph: Graph, engine: Engine = "auto", *, device: str | Device = "cpu") -> Self:
        """Goes on from where the graph's latest trainer is, or from the training config of its .ufz or .fb file."""
        if not isinstance(graph, Graph):
            raise TrainingError(f"expected a graph, got {type(graph).__name__}")
        if (stored := data_of(graph).training) is None:
            raise TrainingError("the graph has no training config; make a Trainer(loss, optimizer) instead")
        config = stored.within(set(graph.variables))
        if config is None or not config.losses or not all(dtypes.is_float(loss.dtype) for loss in config.losses):
            raise TrainingError("the training config has no float loss or no parameter left; make a new trainer")
        trainer = cls.__new__(cls)
        trainer._start(data_of(graph), config, engine, device, scalar_only=False)
        return trainer

    def _start(
        self, graph: GraphData, config: TrainingConfig, engine: Engine, device: str | Device, scalar_only: bool
    ) -> None:
        require_engine(engine)
        self._device = checked_device(device, engine)
        self._graph, self._config, self._engine, self._scalar_only = graph, setup.checked(config), engine, scalar_only
        modes.prepare_graph(graph, self._config)
        self._parameters = {variable: stored_value(variable) for variable in self._graph.of_kind("parameter")}
        reached, loss_names = self._reached(), _listed(config.losses)
        self._trained = [variable for variable in self._parameters if variable in reached]
        if not self._trained:
            cause = (
                f"no gradient reaches {_listed(self._parameters)}"
                if self._parameters
                else "the graph has no parameters"
            )
            raise TrainingError(f"nothing to train for {loss_names}: {cause}; call graph.unfreeze() first")
        if narrow := [variable for variable in self._trained if variable.dtype.itemsize < 2]:
            raise TrainingError(f"expected parameters of 16 bits or more; use graph.astype for {_listed(narrow)}")
        if self.untrained:
            message = f"{loss_names} gives no gradient to {_listed(self.untrained)}, which will not be trained"
            warnings.warn(message, UntrainedParameterWarning, stacklevel=3)
        self._revision, self._rewirings = graph.revision, graph.rewirings
        self._groups = setup.optimizers_of(config, self._trained)
        self._config.state = setup.own_state(self._config, self._groups)
        self._programs = ProgramCache(self._graph)
        self._runs = graph_around(graph)
        self._split: Split | None = None
        self._stepping = threading.Lock()
        graph.training = self._config

    def _reached(self) -> set[Variable]:
        return {variable for loss in self._config.losses for variable in reached_by_gradient(loss)}

    @property
    def steps(self) -> int:
        """The updates made so far."""
        return self._config.steps

    @property
    def epochs(self) -> int:
        """The epochs finished so far, which schedules by epoch follow."""
        return self._config.epochs

    def end_epoch(self) -> None:
        """Counts an epoch. `fit` calls this; a loop of your own should too if a schedule goes by epoch."""
        self._config.epochs += 1

    @property
    def untrained(self) -> list[Variable]:
        trained = {*self._trained, *statistics_in(self._graph.nodes)}
        return [variable for variable in self._parameters if variable not in trained]

    def _require_same_parameters(self) -> None:
        if self._revision != self._graph.revision:
            if self._rewirings != self._graph.rewirings:
                raise TrainingError("the graph was rewired after this trainer was made; make a new one")
            if any(trace_of(item) is not self._graph for item in (*self._config.losses, *self._parameters)):
                raise TrainingError("the loss or a parameter was removed after this trainer was made; make a new one")
            now = {variable: stored_value(variable) for variable in self._graph.of_kind("parameter")}
            changed = [item for item in self._parameters if now.get(item) is not self._parameters[item]]
            reached = self._reached()
            if changed := changed + [item for item in now if item not in self._parameters and item in reached]:
                raise TrainingError(
                    f"{_listed(changed)} were frozen or unfrozen after this trainer was made; make a new one"
                )
            self._revision = self._graph.revision

    def _prepare(self, feeds: Feeds) -> tuple[Prepared, list[Array]]:
        self._require_same_parameters()
        arrays = modes.step_feeds(self._graph, self._config, lent_to(self._device, feeds))
        prepared = self._programs.get(
            (),
            arrays,
            lambda: prepare_step(arrays, self._config, self._trained, self._groups, self._scalar_only, self._split),
        )
        return prepared, [*prepared.inputs(arrays), step_numbers(self._config, self._groups)]

    def step(self, feeds: Feeds) -> float:
        """Learns from one batch, and returns the loss from before. Raises instead if it or a gradient is not finite."""
        with self._stepping, uninterrupted():
            prepared, inputs = self._prepare(feeds)
            loss, updated, finite = prepared.runner(inputs, self._engine, self._device)
            if not updated:
                bad = [variable for variable, is_finite in zip(self._trained, finite, strict=True) if not is_finite]
                culprits = f" and the gradients of {_listed(bad)} are not finite" if bad else ""
                cause = (
                    first_non_finite(prepared.runner.program, list(map(on_host, inputs)))
                    or "only compiled code overflows"
                )
                raise TrainingError(
                    f"step {self.steps + 1} made no update: the loss is {float(loss)}{culprits}; {cause}"
                )
            self._count_batch()
            return float(loss)

    def _count_batch(self) -> None:
        config = self._graph.training = self._config
        config.pending += 1
        if config.pending == config.accumulate:
            config.steps, config.pending = config.steps + 1, 0
        self._graph.parameters_changed()

    def explain(self, feeds: Feeds) -> PlanSummary:
        """Compiles a step without making it, and says how the compiled engine will run it."""
        prepared, inputs = self._prepare(feeds)
        return prepared.runner.compiled_for(self._device).summary(inputs)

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
        with self._stepping:
            self._require_same_parameters()
            what = self._config, self._trained, self._groups, self._scalar_only
            return export_step(path, *what, steps, steps_per_epoch, opset)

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
            if gpu_number(self._device) is not None:
                raise TrainingError("workers run on CPUs; leave out either workers or device")
        if not isinstance(seed, int | np.integer) or seed < 0:
            raise TrainingError(f"expected seed to be an integer that is not negative, got {seed!r}")
        self._require_same_parameters()
        reading: dict[str, Any] = {"batch_size": batch_size, "columns": columns, "passes": epochs}
        batches = Batches(self._graph, self._config.losses, data, shuffle=shuffle, seed=seed, **reading)
        if validation is None and metrics:
            raise TrainingError("expected validation data for the metrics to be measured on")
        evaluation = None if validation is None else self._evaluation(validation, metrics, lenient=True, **reading)
        order = {"batch_size": batch_size and int(batch_size), "shuffle": bool(shuffle), "seed": int(seed)}
        return Run(self, batches, evaluation, callbacks, order, resume)._fit(epochs, workers, progress)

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
        return Evaluation(self._runs, self._config.losses, data, metrics, self._engine, self._device, **reading)
