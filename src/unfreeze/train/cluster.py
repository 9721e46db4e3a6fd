"""Data-parallel steps on Ray. This process reads the data and runs the callbacks; gradients never pass through it."""

from __future__ import annotations

import collections
import importlib
import math
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

import numpy as np

from unfreeze._util.errors import MissingExtraError, TrainingError
from unfreeze._util.extras import import_extra
from unfreeze.api.graph import graph_around
from unfreeze.core.dtypes import Array
from unfreeze.passes.modes import step_feeds
from unfreeze.train.batches import Batch, examples_in
from unfreeze.train.progress import Counters, changing_arrays
from unfreeze.train.replica import Outcome, Replica, Task
from unfreeze.train.session import Session

_Result = TypeVar("_Result")
_ATTEMPTS = 4
_SECONDS_TO_START, _SECONDS_TO_REPLACE = 600, 60


class _MissingRayError(MissingExtraError, TrainingError):
    """Callers catch either."""


@contextmanager
def working(session: Session, workers: int) -> Iterator[Team]:
    ray = import_extra("ray", "ray", "training with workers", _MissingRayError)
    with ExitStack() as stack:
        if not ray.is_initialized():
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            ray.init(include_dashboard=False, logging_level="warning")
            stack.callback(ray.shutdown)
        team = Team(ray, session, workers)
        stack.callback(team.dismiss)
        team.start()
        yield team


class _Worker(Replica):
    def machine(self) -> str:
        return str(importlib.import_module("ray").get_runtime_context().get_node_id())


class _WorkerLostError(Exception):
    pass


class Team:
    """Every worker holds the whole state, so one that is lost is replaced from any other, and no step is."""

    def __init__(self, ray: Any, session: Session, size: int) -> None:
        self._ray, self._session, self._size = ray, session, size
        self._graph, self._config = session.graph, session.config
        self._graph.training = self._config
        self._pickled = ray.put(ray.cloudpickle.dumps(graph_around(self._graph)))
        cpus = min(1, math.floor(100 * ray.cluster_resources().get("CPU", 0) / size) / 100)
        self._kind = ray.remote(num_cpus=cpus, scheduling_strategy="SPREAD")(_Worker)
        self._workers: list[Any] = []
        self._latest, self._ticket = Outcome(0, math.nan, True), 0
        self._collected: Counters | None = None
        """While the workers are ahead: the counters that go with this process's weights."""
        self._checked = False

    def start(self) -> None:
        self._hire(_SECONDS_TO_START)
        if len(self._workers) < self._size:
            raise TrainingError(f"expected {self._size} workers, but Ray started only {len(self._workers)}")

    def dismiss(self) -> None:
        while self._workers:
            self._ray.kill(self._workers.pop())

    def _get(self, references: Any) -> Any:
        """Raises a worker's error as itself."""
        errors = self._ray.exceptions
        try:
            return self._ray.get(references)
        except errors.RayError as error:
            for other in references if isinstance(references, list) else ():
                with suppress(errors.RayError):  # or Ray would log it as unhandled
                    self._ray.get(other)
            cause: BaseException = error
            while isinstance(cause, errors.RayTaskError):
                cause = cause.cause
            if isinstance(cause, errors.RayError):
                raise _WorkerLostError(str(cause)) from error
            raise cause from None

    def _hire(self, seconds: float) -> None:
        missing = self._size - len(self._workers)
        self._workers += [self._kind.remote(self._pickled, self._session.engine) for _ in range(missing)]
        machines = self._answers("machine", seconds)
        crowd = collections.Counter(machines)
        for worker, machine in zip(self._workers, machines, strict=True):
            worker.share_machine.remote(crowd[machine])

    def _answers(self, method: str, seconds: float | None = None) -> list[Any]:
        """Those who give none are let go."""
        asked = {getattr(worker, method).remote(): worker for worker in self._workers}
        ready, _ = self._ray.wait(list(asked), num_returns=len(asked), timeout=seconds) if asked else ([], [])
        answers = {}
        for reference in ready:
            with suppress(_WorkerLostError):
                answers[reference] = self._get(reference)
        for reference in asked.keys() - answers.keys():
            self._ray.kill(asked[reference])
        self._workers = [asked[reference] for reference in answers]
        return list(answers.values())

    def _recover(self) -> None:
        """Some workers may have made an update that others missed, so all go on from the one that is furthest."""
        if outcomes := self._answers("latest"):
            self._latest = max(outcomes, key=lambda outcome: outcome.ticket)
            state = self._workers[outcomes.index(self._latest)].state.remote()
        elif self._collected is None:
            state = self._ray.put(changing_arrays(self._graph, self._config))
        else:
            raise self._given_up("all workers were lost")
        self._hire(_SECONDS_TO_REPLACE)
        if not self._workers:
            raise self._given_up("all workers were lost")
        self._size = len(self._workers)
        self._get([worker.adopt.remote(state, self._latest) for worker in self._workers])

    def _given_up(self, reason: str) -> TrainingError:
        if self._collected is not None:
            self._collected.put(self._graph, self._config)
            self._collected = None
        return TrainingError(f"{reason}; the trainer is at step {self._config.steps}, and fit(resume=True) goes on")

    def _despite_losses(self, action: Callable[[], _Result]) -> _Result:
        for attempt in range(_ATTEMPTS):
            try:
                if attempt:
                    self._recover()
                return action()
            except _WorkerLostError as error:
                reason = str(error)
        raise self._given_up(f"workers were lost {_ATTEMPTS} times in one step ({reason})")

    def step(self, batch: Batch) -> float:
        before = Counters.of(self._graph, self._config)
        arrays, counter = step_feeds(self._graph, self._config, batch), self._graph.run_counter
        feeds = {item.name: array for item, array in arrays.items() if item in batch or item is counter}
        lengths = {name: len(array) for name, array in feeds.items() if array.ndim}
        if len(set(lengths.values())) != 1 or not examples_in(batch):
            raise TrainingError(f"with workers, expected the examples along the first axis of all feeds, got {lengths}")
        if not self._checked and examples_in(batch) > 1:
            self._despite_losses(lambda: self._check_independence(feeds))
            self._checked = True
        self._ticket += 1
        outcome = self._despite_losses(lambda: self._exchange(feeds, examples_in(batch)))
        if not outcome.updated:
            cause = next(filter(None, self._answers("diagnose")), "the sum over the workers overflows")
            raise TrainingError(f"step {self._config.steps + 1} made no update: the loss is {outcome.loss}; {cause}")
        self._collected = self._collected or before
        self._session.count_batch()
        return outcome.loss

    def _part(self, feeds: dict[str, Array], rows: slice, stream: int, streams: int) -> dict[str, Array]:
        part = {name: array[rows] if array.ndim else array for name, array in feeds.items()}
        if (counter := self._graph.run_counter) is not None:  # each worker draws random numbers of its own
            part[counter.name] = np.array(feeds[counter.name] * streams + stream)
        return part

    def _exchange(self, feeds: dict[str, Array], examples: int) -> Outcome:
        if self._latest.ticket == self._ticket:  # a worker was lost only after another had finished this step
            return self._latest
        workers, size, config = self._workers, len(self._workers), self._config
        counts = []
        for rank, worker in enumerate(workers):
            start, end = rank * examples // size, (rank + 1) * examples // size
            part = self._part(feeds, slice(start, max(end, start + 1)), rank, size)
            task = Task(self._ticket, part, (end - start) / examples, (config.steps, config.epochs, config.pending))
            counts.append(worker.count.remote(task))
        slices = [worker.learn.options(num_returns=size).remote(*counts) for worker in workers]
        columns = zip(*slices, strict=True) if size > 1 else [slices]
        sums = [worker.add.remote(*column) for worker, column in zip(workers, columns, strict=True)]
        outcome: Outcome = self._get([worker.update.remote(*sums) for worker in workers])[0]
        self._latest = outcome
        return outcome

    def _check_independence(self, feeds: dict[str, Array]) -> None:
        """Tries on two examples whether the loss can be split, unless random numbers hide the answer."""
        both, again = (self._part(feeds, slice(2), stream, 2) for stream in range(2))
        halves = [self._part(feeds, slice(row, row + 1), 0, 2) for row in range(2)]
        whole, repeated, split = self._get(
            [self._workers[0].loss_over.remote(*parts) for parts in ([both], [again], halves)]
        )
        if whole == repeated and not math.isclose(whole, split, rel_tol=1e-2, abs_tol=1e-6):
            warnings.warn(
                f"two examples have the loss {whole:.6g} together and {split:.6g} apart, so they affect each other, as "
                "under batch norm; each worker sees only its part of a batch, so results will depend on their number",
                RuntimeWarning,
                stacklevel=2,
            )

    def collect(self) -> None:
        if self._collected is not None:
            state = self._despite_losses(lambda: self._get(self._workers[0].state.remote()))
            for key, array in changing_arrays(self._graph, self._config).items():
                np.copyto(array, state[key])
            self._graph.parameters_changed()
            self._collected = None
