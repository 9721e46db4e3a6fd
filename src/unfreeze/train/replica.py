"""One worker of a data-parallel run. It holds a copy of the graph, and knows nothing of how its messages travel."""

from __future__ import annotations

import math
import pickle
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from unfreeze.api.execution import Prepared
from unfreeze.core.dtypes import Array
from unfreeze.core.program import Program
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, type_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.engine.choice import Engine, Runner
from unfreeze.engine.threads import get_threads, set_threads
from unfreeze.passes.shares import Shares
from unfreeze.train.diagnosis import first_non_finite
from unfreeze.train.progress import changing_arrays
from unfreeze.train.session import Session, stored_config

State: TypeAlias = dict[tuple[str, str], Array]


class Task(NamedTuple):
    """A worker's part of a batch. With a `portion` of 0 the feeds only tell it which program to run."""

    ticket: int
    feeds: dict[str, Array]
    portion: float
    counters: tuple[int, int, int]


class Outcome(NamedTuple):
    ticket: int
    loss: float
    updated: bool


class _Cuts:
    """Notes where `prepare_step` can be cut in two."""

    def share(self, loss: Variable, trained: Collection[Variable]) -> Variable:
        self.shares = Shares(loss, trained)
        return self.shares.loss

    def exchange(self, gradients: Mapping[Variable, Variable]) -> dict[Variable, Variable]:
        types = {item: TensorType(gradient.dtype, type_of(item).sizes) for item, gradient in gradients.items()}
        totals = {item: self.shares.placeholder(type) for item, type in types.items()}
        self.pairs = [(gradients[item], total) for item, total in totals.items()]
        return totals


class _Phases:
    """A step as three programs, between which the workers add up their results."""

    def __init__(self, step: Program, cuts: _Cuts) -> None:
        shares, loss = cuts.shares, step.outputs[0]
        *fed, numbers = step.inputs
        received = [loss, *(total for _, total in cuts.pairs)]
        # Running statistics follow from the batch and not from gradients, so the workers average their new values.
        self.statistics = {
            old: new
            for old, new in step.updates.items()
            if not set(fed).isdisjoint(leaves(nodes_between(received, [new]), [new]))
        }
        averaged = {old: shares.placeholder(type_of(old)) for old in self.statistics}
        received += averaged.values()
        self.layout = [(type_of(item).static_shape or (), item.dtype) for item in received]
        self.count_dtypes = [item.dtype for item in shares.counts]
        given = [*fed, numbers, shares.portion, *shares.counts.values()]
        self.count = Runner(Program(fed, list(shares.counts)))
        self.loss = Runner(Program(given, [loss]))
        self.learn = Runner(Program(given, [loss, *(local for local, _ in cuts.pairs), *self.statistics.values()]))
        self.update = Runner(Program([numbers, *received], step.outputs[1:2], {**step.updates, **averaged}, step.gate))

    def counted(self, inputs: Sequence[Array], engine: Engine) -> Array:
        return np.array(self.count(inputs[:-1], engine) if self.count_dtypes else [], np.float64)

    def given(self, inputs: Sequence[Array], portion: float, counts: Sequence[Array]) -> list[Array]:
        totals = zip(np.sum(counts, axis=0), self.count_dtypes, strict=True)
        return [*inputs, np.array(portion), *(np.array(total, dtype) for total, dtype in totals)]


class Replica:
    """A step is `count`, `learn`, `add` and `update`, each on the results of all workers from the one before.

    Each worker adds up one slice of everyone's gradients and hands the sum to all: reduce-scatter, then all-gather.
    So it sends and receives less than twice the gradients' size, however many workers there are.
    """

    def __init__(self, pickled_graph: bytes, engine: Engine) -> None:
        self._session, self._engine = Session(*stored_config(pickle.loads(pickled_graph)), engine, "cpu"), engine
        self._session.split = self._cuts = _Cuts()
        self._made: list[tuple[Prepared, _Phases]] = []
        self._latest, self._cores = Outcome(0, math.nan, True), get_threads()

    def share_machine(self, workers: int) -> None:
        set_threads(max(self._cores // workers, 1))

    def _prepare(self, feeds: Mapping[str, Array]) -> tuple[_Phases, list[Array]]:
        prepared, inputs = self._session.prepare(feeds)
        if (phases := next((made for known, made in self._made if known is prepared), None)) is None:
            self._made.append((prepared, phases := _Phases(prepared.runner.program, self._cuts)))
        return phases, inputs

    def count(self, task: Task) -> Array:
        config, self._task = self._session.config, task
        config.steps, config.epochs, config.pending = task.counters
        self._phases, self._inputs = self._prepare(task.feeds)
        if not task.portion:
            return np.zeros(len(self._phases.count_dtypes))
        return self._phases.counted(self._inputs, self._engine)

    def learn(self, *counts: Array) -> Any:
        """A slice for each worker."""
        phases, portion = self._phases, self._task.portion
        dtype = np.float64 if any(dtype.itemsize == 8 for _, dtype in phases.layout) else np.float32
        self._given = phases.given(self._inputs, portion, counts)
        if portion:
            results = phases.learn(self._given, self._engine)
            first = len(results) - len(phases.statistics)
            results[first:] = [np.multiply(array.astype(dtype), portion) for array in results[first:]]
            flat = np.concatenate([np.ravel(array).astype(dtype, copy=False) for array in results])
        else:
            flat = np.zeros(sum(math.prod(shape) for shape, _ in phases.layout), dtype)
        return tuple(np.array_split(flat, len(counts))) if len(counts) > 1 else flat

    def add(self, *slices: Array) -> Array:
        total = slices[0].copy()
        with np.errstate(all="ignore"):
            for addend in slices[1:]:
                total += addend
        return total

    def update(self, *sums: Array) -> Outcome:
        layout = self._phases.layout
        pieces = np.split(np.concatenate(sums), np.cumsum([math.prod(shape) for shape, _ in layout])[:-1])
        arrays = [
            piece.reshape(shape).astype(dtype, copy=False) for piece, (shape, dtype) in zip(pieces, layout, strict=True)
        ]
        (updated,) = self._phases.update([self._inputs[-1], *arrays], self._engine)
        self._latest = Outcome(self._task.ticket, float(arrays[0]), bool(updated))
        return self._latest

    def diagnose(self) -> str | None:
        return first_non_finite(self._phases.learn.program, self._given) if self._task.portion else None

    def loss_over(self, *parts: dict[str, Array]) -> float:
        """What workers with these equal parts of a batch would find."""
        prepared = [self._prepare(part) for part in parts]
        counts = [phases.counted(inputs, "reference") for phases, inputs in prepared]
        losses = [phases.loss(phases.given(inputs, 1 / len(parts), counts), "reference") for phases, inputs in prepared]
        return float(np.sum(losses, dtype=float))

    def latest(self) -> Outcome:
        return self._latest

    def state(self) -> State:
        return changing_arrays(self._session.graph, self._session.config)

    def adopt(self, state: State, latest: Outcome) -> None:
        for key, array in self.state().items():
            np.copyto(array, state[key])
        self._latest = latest
