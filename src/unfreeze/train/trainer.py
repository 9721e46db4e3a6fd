"""Changes a graph's parameters to lower a loss."""

from __future__ import annotations

import statistics
import threading
import warnings
from collections.abc import Iterable, Sized
from dataclasses import dataclass, field

import numpy as np

from unfreeze.api.execution import Prepared, ProgramCache
from unfreeze.api.feeds import Feeds, checked_feeds
from unfreeze.autodiff.reverse import reached_by_gradient
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.errors import TrainingError, UntrainedParameterWarning
from unfreeze.core.variable import Variable
from unfreeze.engine.choice import Engine, require_engine
from unfreeze.engine.summary import PlanSummary
from unfreeze.train.batches import as_batches
from unfreeze.train.optim import Optimizer
from unfreeze.train.step import prepare_step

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
    """

    def __init__(self, loss: Variable, optimizer: Optimizer, engine: Engine = "auto") -> None:
        if not (isinstance(loss, Variable) and dtypes.is_float(loss.dtype) and loss.shape in ((), None)):
            raise TrainingError(f"expected the loss to be a float variable of shape (), got {loss!r}")
        if not isinstance(optimizer, Optimizer):
            raise TrainingError(f"expected an optimiser such as unfreeze.optim.AdamW(), got {optimizer!r}")
        require_engine(engine)
        self._loss, self._optimizer, self._engine, self._graph = loss, optimizer, engine, loss._graph
        self._parameters = {variable: variable._array for variable in self._graph.of_kind("parameter")}
        reached = reached_by_gradient(loss)
        self._trained = [variable for variable in self._parameters if variable in reached]
        if not self._trained:
            cause = (
                f"no gradient reaches {_listed(self._parameters)}"
                if self._parameters
                else "the graph has no parameters"
            )
            raise TrainingError(f"nothing to train for {loss.name!r}: {cause}; call graph.unfreeze() first")
        if narrow := [variable for variable in self._trained if variable.dtype.itemsize < 4]:
            raise TrainingError(
                f"expected float32 or float64 parameters, as updates vanish in float16: {_listed(narrow)}"
            )
        if self.untrained:
            message = f"{loss.name!r} gives no gradient to {_listed(self.untrained)}, which will not be trained"
            warnings.warn(message, UntrainedParameterWarning, stacklevel=2)
        self._revision, self._steps = self._graph.revision, 0
        self._rewirings = self._graph.rewirings
        self._state: dict[tuple[Variable, str], Array] = {}
        self._programs = ProgramCache(self._graph)
        self._stepping = threading.Lock()

    @property
    def untrained(self) -> list[Variable]:
        trained = set(self._trained)
        return [variable for variable in self._parameters if variable not in trained]

    def _require_same_parameters(self) -> None:
        if self._revision != self._graph.revision:
            if self._rewirings != self._graph.rewirings:
                raise TrainingError("the graph was rewired after this trainer was made; make a new one")
            if any(item._trace is not self._graph for item in (self._loss, *self._parameters)):
                raise TrainingError("the loss or a parameter was removed after this trainer was made; make a new one")
            now = {variable: variable._array for variable in self._graph.of_kind("parameter")}
            changed = [item for item in self._parameters if now.get(item) is not self._parameters[item]]
            reached = reached_by_gradient(self._loss)
            if changed := changed + [item for item in now if item not in self._parameters and item in reached]:
                raise TrainingError(
                    f"{_listed(changed)} were frozen or unfrozen after this trainer was made; make a new one"
                )
            self._revision = self._graph.revision

    def _prepare(self, feeds: Feeds) -> tuple[Prepared, list[Array]]:
        self._require_same_parameters()
        arrays = checked_feeds(self._graph, feeds)
        prepared = self._programs.get(
            (), arrays, lambda: prepare_step(arrays, self._loss, self._trained, self._optimizer, self._state)
        )
        scalars = np.array(list(self._optimizer._scalars(self._steps + 1).values()), np.float64)
        return prepared, [*prepared.inputs(arrays), scalars]

    def step(self, feeds: Feeds) -> float:
        """Makes one update, and returns the loss from before it. Raises instead if it or a gradient is not finite."""
        with self._stepping:
            prepared, inputs = self._prepare(feeds)
            loss, updated, finite = prepared.runner(inputs, self._engine)
            if not updated:
                bad = [variable for variable, is_finite in zip(self._trained, finite, strict=True) if not is_finite]
                culprits = f" and the gradients of {_listed(bad)} are not finite" if bad else ""
                raise TrainingError(f"step {self._steps + 1} made no update: the loss is {float(loss)}{culprits}")
            self._steps += 1
            self._graph.parameters_changed()
            return float(loss)

    def explain(self, feeds: Feeds) -> PlanSummary:
        """Compiles a step without making it, and says how the compiled engine will run it."""
        prepared, inputs = self._prepare(feeds)
        return prepared.runner.compiled.summary(inputs)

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
        `seed` and cut into batches of `batch_size` (32 by default). By default, a terminal shows a progress bar.
        """
        from tqdm.auto import tqdm

        batches, history = as_batches(data, epochs, batch_size, seed), History()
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
        return history
