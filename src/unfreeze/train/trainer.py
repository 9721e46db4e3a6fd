"""Changes a graph's parameters to lower a loss."""

from __future__ import annotations

import os
import statistics
import threading
import warnings
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field
from typing import Self

from unfreeze.api.execution import Prepared, ProgramCache
from unfreeze.api.feeds import Feeds, checked_feeds
from unfreeze.api.graph import Graph
from unfreeze.autodiff.reverse import reached_by_gradient
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.errors import TrainingError, UntrainedParameterWarning
from unfreeze.core.graph import GraphData
from unfreeze.core.training import TrainingConfig
from unfreeze.core.variable import Variable
from unfreeze.engine.choice import Engine, require_engine
from unfreeze.engine.summary import PlanSummary
from unfreeze.train import setup
from unfreeze.train.batches import as_batches
from unfreeze.train.export import export_step
from unfreeze.train.optim import Optimizer
from unfreeze.train.step import prepare_step, step_numbers

_NAMES_SHOWN = 8


@dataclass
class History:
    """What `fit` saw. Each loss is from before its step's update."""

    step_losses: list[float] = field(default_factory=list)
    epoch_losses: list[float] = field(default_factory=list)
    """The mean over each epoch's steps."""


def _listed(variables: Iterable[Variable]) -> str:
    names = [repr(variable.name) for variable in variables]
    return ", ".join(names[:_NAMES_SHOWN]) + (
        f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    )


class Trainer:
    """Trains every parameter of the loss's graph, in place.

    Those that get no gradient cause an `UntrainedParameterWarning`, are listed in `untrained`, and stay as they are.
    `groups` maps patterns to another optimiser, or to the settings that differ. An update is made from the mean
    gradient of `accumulate` batches, clipped by value and then by the norm over all parameters.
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
    ) -> None:
        if not (isinstance(loss, Variable) and dtypes.is_float(loss.dtype) and loss.shape in ((), None)):
            raise TrainingError(f"expected the loss to be a float variable of shape (), got {loss!r}")
        if not isinstance(optimizer, Optimizer):
            raise TrainingError(f"expected an optimiser such as unfreeze.optim.AdamW(), got {optimizer!r}")
        graph = loss._graph
        config = TrainingConfig(
            optimizer._settings(),
            [loss],
            groups=setup.resolve_groups(graph, optimizer, groups) if groups else [],
            maximize=maximize,
            clip_value=clip_value,
            clip_norm=clip_norm,
            accumulate=accumulate,
            mappings=graph.training.mappings if graph.training else {},
        )
        self._start(graph, config, engine, scalar_only=True)

    @classmethod
    def from_config(cls, graph: Graph, engine: Engine = "auto") -> Self:
        """Goes on from where the graph's latest trainer is, or from the training config of its .ufz or .fb file."""
        if not isinstance(graph, Graph):
            raise TrainingError(f"expected a graph, got {type(graph).__name__}")
        if graph._data.training is None:
            raise TrainingError("the graph has no training config; make a Trainer(loss, optimizer) instead")
        config = graph._data.training.within(set(graph.variables))
        if config is None or not config.losses or not all(dtypes.is_float(loss.dtype) for loss in config.losses):
            raise TrainingError("the training config has no float loss or no parameter left; make a new trainer")
        trainer = cls.__new__(cls)
        trainer._start(graph._data, config, engine, scalar_only=False)
        return trainer

    def _start(self, graph: GraphData, config: TrainingConfig, engine: Engine, scalar_only: bool) -> None:
        require_engine(engine)
        self._graph, self._config, self._engine, self._scalar_only = graph, setup.checked(config), engine, scalar_only
        self._parameters = {variable: variable._array for variable in self._graph.of_kind("parameter")}
        reached, loss_names = self._reached(), _listed(config.losses)
        self._trained = [variable for variable in self._parameters if variable in reached]
        if not self._trained:
            cause = (
                f"no gradient reaches {_listed(self._parameters)}"
                if self._parameters
                else "the graph has no parameters"
            )
            raise TrainingError(f"nothing to train for {loss_names}: {cause}; call graph.unfreeze() first")
        if narrow := [variable for variable in self._trained if variable.dtype.itemsize < 4]:
            raise TrainingError(
                f"expected float32 or float64 parameters, as updates vanish in float16: {_listed(narrow)}"
            )
        if self.untrained:
            message = f"{loss_names} gives no gradient to {_listed(self.untrained)}, which will not be trained"
            warnings.warn(message, UntrainedParameterWarning, stacklevel=3)
        self._revision, self._rewirings = graph.revision, graph.rewirings
        self._groups = setup.optimizers_of(config, self._trained)
        self._config.state = setup.own_state(self._config, self._groups)
        self._programs = ProgramCache(self._graph)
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
        trained = set(self._trained)
        return [variable for variable in self._parameters if variable not in trained]

    def _require_same_parameters(self) -> None:
        if self._revision != self._graph.revision:
            if self._rewirings != self._graph.rewirings:
                raise TrainingError("the graph was rewired after this trainer was made; make a new one")
            if any(item._trace is not self._graph for item in (*self._config.losses, *self._parameters)):
                raise TrainingError("the loss or a parameter was removed after this trainer was made; make a new one")
            now = {variable: variable._array for variable in self._graph.of_kind("parameter")}
            changed = [item for item in self._parameters if now.get(item) is not self._parameters[item]]
            reached = self._reached()
            if changed := changed + [item for item in now if item not in self._parameters and item in reached]:
                raise TrainingError(
                    f"{_listed(changed)} were frozen or unfrozen after this trainer was made; make a new one"
                )
            self._revision = self._graph.revision

    def _prepare(self, feeds: Feeds) -> tuple[Prepared, list[Array]]:
        self._require_same_parameters()
        arrays = checked_feeds(self._graph, feeds)
        prepared = self._programs.get(
            (), arrays, lambda: prepare_step(arrays, self._config, self._trained, self._groups, self._scalar_only)
        )
        return prepared, [*prepared.inputs(arrays), step_numbers(self._config, self._groups)]

    def step(self, feeds: Feeds) -> float:
        """Learns from one batch, and returns the loss from before. Raises instead if it or a gradient is not finite."""
        with self._stepping:
            prepared, inputs = self._prepare(feeds)
            loss, updated, finite = prepared.runner(inputs, self._engine)
            if not updated:
                bad = [variable for variable, is_finite in zip(self._trained, finite, strict=True) if not is_finite]
                culprits = f" and the gradients of {_listed(bad)} are not finite" if bad else ""
                raise TrainingError(f"step {self.steps + 1} made no update: the loss is {float(loss)}{culprits}")
            config = self._graph.training = self._config
            config.pending += 1
            if config.pending == config.accumulate:
                config.steps, config.pending = config.steps + 1, 0
            self._graph.parameters_changed()
            return float(loss)

    def explain(self, feeds: Feeds) -> PlanSummary:
        """Compiles a step without making it, and says how the compiled engine will run it."""
        prepared, inputs = self._prepare(feeds)
        return prepared.runner.compiled.summary(inputs)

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
        data: Feeds | Iterable[Feeds],
        epochs: int = 1,
        *,
        batch_size: int | None = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> History:
        """Steps through `data`, `epochs` times.

        `data` is an iterable of feeds, or one mapping of arrays with an example in each row, which is shuffled by
        `seed` and the count of epochs, and cut into batches of `batch_size` (32 by default). By default, a terminal
        shows a progress bar.
        """
        from tqdm.auto import tqdm

        batches, history = as_batches(data, epochs, batch_size, seed, self.epochs), History()
        total = epochs * len(batches) if isinstance(batches, Sized) else None
        with tqdm(total=total, unit="step", disable=None if progress is None else not progress) as bar:
            for epoch in range(1, epochs + 1):
                bar.set_description(f"epoch {epoch}/{epochs}", refresh=False)
                first = len(history.step_losses)
                for feeds in batches:
                    history.step_losses.append(self.step(feeds))
                    bar.set_postfix_str(f"loss {history.step_losses[-1]:.4g}", refresh=False)
                    bar.update()
                if len(history.step_losses) == first:
                    raise TrainingError(f"expected at least one batch in epoch {epoch}, got none")
                history.epoch_losses.append(statistics.fmean(history.step_losses[first:]))
                self.end_epoch()
        return history
