"""The state of training one graph, which a trainer, its run and its workers share."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Iterable

from unfreeze import formats
from unfreeze._util.errors import TrainingError, UntrainedParameterWarning
from unfreeze._util.interrupts import uninterrupted
from unfreeze._util.text import listed
from unfreeze.api.execution import Prepared, ProgramCache
from unfreeze.api.graph import Graph, data_of, graph_around
from unfreeze.autodiff.reverse import reached_by_gradient
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Feeds
from unfreeze.core.graph import GraphData
from unfreeze.core.residency import on_host
from unfreeze.core.training import TrainingConfig
from unfreeze.core.variable import Variable, stored_value, trace_of
from unfreeze.engine.choice import Engine, checked_device, require_engine
from unfreeze.engine.device import Device, lent_to
from unfreeze.ops.nn.tuning import statistics_in
from unfreeze.passes import modes
from unfreeze.train import setup
from unfreeze.train.diagnosis import first_non_finite
from unfreeze.train.export import export_step
from unfreeze.train.step import Split, prepare_step, step_numbers

_NAMES_SHOWN = 8


def _listed(variables: Iterable[Variable]) -> str:
    return listed((variable.name for variable in variables), _NAMES_SHOWN)


def stored_config(graph: Graph) -> tuple[GraphData, TrainingConfig]:
    if not isinstance(graph, Graph):
        raise TrainingError(f"expected a graph, got {type(graph).__name__}")
    if (stored := data_of(graph).training or formats.training_of(data_of(graph))) is None:
        raise TrainingError("the graph has no training config; make a Trainer(loss, optimizer) instead")
    config = stored.within(set(graph.variables))
    if config is None or not config.losses or not all(dtypes.is_float(loss.dtype) for loss in config.losses):
        raise TrainingError("the training config has no float loss or no parameter left; make a new trainer")
    return data_of(graph), config


class Session:
    def __init__(
        self, graph: GraphData, config: TrainingConfig, engine: Engine, device: str | Device, scalar_only: bool = False
    ) -> None:
        require_engine(engine)
        self.device = checked_device(device, engine)
        self.graph, self.config, self.engine, self._scalar_only = graph, setup.checked(config), engine, scalar_only
        modes.prepare_graph(graph, self.config)
        self._parameters = {variable: stored_value(variable) for variable in self.graph.of_kind("parameter")}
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
        self.config.state = setup.own_state(self.config, self._groups)
        self._programs = ProgramCache(self.graph)
        self.runs = graph_around(graph)
        """Keeps the programs that evaluate it."""
        self.split: Split | None = None
        self._stepping = threading.Lock()
        graph.training = self.config

    def _reached(self) -> set[Variable]:
        return {variable for loss in self.config.losses for variable in reached_by_gradient(loss)}

    @property
    def untrained(self) -> list[Variable]:
        trained = {*self._trained, *statistics_in(self.graph.nodes)}
        return [variable for variable in self._parameters if variable not in trained]

    def require_same_parameters(self) -> None:
        if self._revision != self.graph.revision:
            if self._rewirings != self.graph.rewirings:
                raise TrainingError("the graph was rewired after this trainer was made; make a new one")
            if any(trace_of(item) is not self.graph for item in (*self.config.losses, *self._parameters)):
                raise TrainingError("the loss or a parameter was removed after this trainer was made; make a new one")
            now = {variable: stored_value(variable) for variable in self.graph.of_kind("parameter")}
            changed = [item for item in self._parameters if now.get(item) is not self._parameters[item]]
            reached = self._reached()
            if changed := changed + [item for item in now if item not in self._parameters and item in reached]:
                raise TrainingError(
                    f"{_listed(changed)} were frozen or unfrozen after this trainer was made; make a new one"
                )
            self._revision = self.graph.revision

    def prepare(self, feeds: Feeds) -> tuple[Prepared, list[Array]]:
        self.require_same_parameters()
        arrays = modes.step_feeds(self.graph, self.config, lent_to(self.device, feeds))
        prepared = self._programs.get(
            (),
            arrays,
            lambda: prepare_step(arrays, self.config, self._trained, self._groups, self._scalar_only, self.split),
        )
        return prepared, [*prepared.inputs(arrays), step_numbers(self.config, self._groups)]

    def step(self, feeds: Feeds) -> float:
        with self._stepping, uninterrupted():
            prepared, inputs = self.prepare(feeds)
            loss, updated, finite = prepared.runner(inputs, self.engine, self.device)
            if not updated:
                bad = [variable for variable, is_finite in zip(self._trained, finite, strict=True) if not is_finite]
                culprits = f" and the gradients of {_listed(bad)} are not finite" if bad else ""
                cause = (
                    first_non_finite(prepared.runner.program, list(map(on_host, inputs)))
                    or "only compiled code overflows"
                )
                raise TrainingError(
                    f"step {self.config.steps + 1} made no update: the loss is {float(loss)}{culprits}; {cause}"
                )
            self.count_batch()
            return float(loss)

    def count_batch(self) -> None:
        config = self.graph.training = self.config
        config.pending += 1
        if config.pending == config.accumulate:
            config.steps, config.pending = config.steps + 1, 0
        self.graph.parameters_changed()

    def export(
        self, path: str | os.PathLike[str], steps: int, steps_per_epoch: int | None, opset: int | None
    ) -> dict[str, Array]:
        with self._stepping:
            self.require_same_parameters()
            what = self.config, self._trained, self._groups, self._scalar_only
            return export_step(path, *what, steps, steps_per_epoch, opset)
