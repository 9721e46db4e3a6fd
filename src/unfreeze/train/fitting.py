"""The loop behind `Trainer.fit`."""

from __future__ import annotations

import os
import warnings
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from unfreeze import formats
from unfreeze._util.errors import TrainingError
from unfreeze._util.interrupts import uninterrupted
from unfreeze._util.text import printable
from unfreeze.api.graph import Graph, data_of, graph_around
from unfreeze.callbacks import Attachment, Callback, Checkpoint, History, Run
from unfreeze.core.dtypes import Array
from unfreeze.train.batches import Batch, Batches
from unfreeze.train.evaluation import Evaluation
from unfreeze.train.progress import Progress, changing_arrays, restore
from unfreeze.train.session import Session


class Stepper(Protocol):
    def step(self, batch: Batch) -> float: ...

    def collect(self) -> None:
        """Brings the graph's weights and the optimiser's state up to date with the counters."""


class Local:
    def __init__(self, run: Run) -> None:
        self._trainer = run.trainer

    def step(self, batch: Batch) -> float:
        return self._trainer.step(batch)

    def collect(self) -> None:
        pass


class Fitting:
    """One call of `fit`."""

    def __init__(
        self,
        session: Session,
        batches: Batches,
        validation: Evaluation | None,
        callbacks: Callback | Iterable[Callback],
        order: dict[str, Any],
        resume: bool | str | os.PathLike[str],
    ) -> None:
        self._session, self.config = session, session.config
        self.resumed_from: Path | None = None
        self._batches, self._validation, self._graph = batches, validation, graph_around(session.graph)
        self._callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
        if strangers := [item for item in self._callbacks if not isinstance(item, Callback)]:
            raise TrainingError(f"expected instances of unfreeze.callbacks.Callback, got {strangers[0]!r}")
        # Checkpoints hear of a step or epoch last, to hold what the others made of it, and of the end first.
        self._callbacks.sort(key=lambda callback: isinstance(callback, Checkpoint))
        self.attachments: dict[str, Attachment] = {}
        self._progress = self._starting_point(order, resume)

    @property
    def graph(self) -> Graph:
        self._stepper.collect()
        return self._graph

    def stop(self) -> None:
        self._progress.stopped = True

    def state(self, callback: Callback) -> dict[str, Any]:
        return self._progress.callbacks.setdefault(self.name_of(callback), {})

    def name_of(self, callback: Callback) -> str:
        alike = [item for item in self._callbacks if type(item) is type(callback)]
        return f"{type(callback).__name__}{alike.index(callback) or ''}"

    def weights(self) -> list[Array]:
        arrays = changing_arrays(data_of(self.graph), self.config)
        return [arrays[key] for key in sorted(arrays) if key[1] in ("", "master")]

    def position(self) -> tuple[int, ...]:
        return self.config.steps, self.config.pending, self.config.epochs, self._progress.stopped

    def record(self) -> None:
        self._progress.store(self.config)

    def _starting_point(self, order: dict[str, Any], resume: bool | str | os.PathLike[str]) -> Progress:
        saved = None
        if not isinstance(resume, bool):
            if not (path := Path(resume)).exists():
                return Progress(self.config.epochs, order)
            saved, self.resumed_from = formats.load(path), path
        config = self.config if saved is None else saved.training
        progress = Progress.stored_in(config) if resume and config else None
        if progress is not None and progress.batches and progress.order != order:
            raise TrainingError(f"expected to resume the epoch with {progress.order} as it began, got {order}")
        if saved is not None:
            with uninterrupted():
                restore(self._session.graph, self.config, saved, str(resume))
        if progress is None:
            return Progress(self.config.epochs, order)
        progress.order = order
        return progress

    def fit(self, run: Run, epochs: int, workers: int | None, show: bool | None) -> History:
        from tqdm.auto import tqdm

        self._stepper: Stepper = Local(run)
        progress, per_epoch = self._progress, self._batches.count
        done = self.config.epochs - progress.first_epoch
        total, initial = (None, 0) if per_epoch is None else (epochs * per_epoch, done * per_epoch + progress.batches)
        with ExitStack() as stack:
            if workers is not None and done < epochs and not progress.stopped:
                from unfreeze.train.cluster import working

                self._stepper = stack.enter_context(working(self._session, workers))
            for callback in self._callbacks:
                callback.on_start(run)
                stack.callback(_end, run, callback)
            self.record()
            hidden = None if show is None else not show
            bar = stack.enter_context(tqdm(total=total, initial=initial, unit="step", disable=hidden))
            stack.callback(self._settle)
            for epoch in range(done + 1, epochs + 1):
                if progress.stopped:
                    break
                bar.set_description(f"epoch {epoch}/{epochs}", refresh=False)
                self._epoch(run, bar)
            run.finished = True
        return run.history

    def _settle(self) -> None:
        """Takes the latest weights, and the progress that belongs to them."""
        with uninterrupted():
            try:
                self._stepper.collect()
            finally:
                self._progress = Progress.stored_in(self.config) or self._progress

    def _epoch(self, run: Run, bar: Any) -> None:
        progress, history = self._progress, run.history
        validated = history.validation[-1].items() if history.validation else ()
        latest = "".join(f", val_{printable(name)} {score:.4g}" for name, score in list(validated)[:2])
        for batch in self._remaining():
            with uninterrupted():
                loss = self._stepper.step(batch)
                progress.batches, progress.loss_total = progress.batches + 1, progress.loss_total + loss
                history.step_losses.append(loss)
                self.record()
                for callback in self._callbacks:
                    callback.on_step(run, loss)
                if self._callbacks:
                    self.record()
            bar.set_postfix_str(f"loss {loss:.4g}{latest}", refresh=False)
            bar.update()
            if progress.stopped:
                return
        if not progress.batches:
            raise TrainingError(f"expected at least one batch in epoch {self.config.epochs + 1}, got none")
        self._stepper.collect()
        measured = self._validation() if self._validation else {}
        scores = {"loss": progress.loss_total / progress.batches} | {f"val_{key}": measured[key] for key in measured}
        with uninterrupted():
            history.epoch_losses.append(scores["loss"])
            history.validation += [measured] if measured else []
            progress.batches, progress.loss_total = 0, 0.0
            run.trainer.end_epoch()
            self.record()
            for callback in self._callbacks:
                callback.on_epoch(run, scores)
            self.record()

    def _remaining(self) -> Iterator[Batch]:
        """The batches of this epoch that have not been learnt from."""
        progress = self._progress
        batches, skipped = self._batches.epoch(self.config.epochs, max(progress.batches - 1, 0)), progress.batches
        if skipped and _checksum(next(batches, {})) != progress.checksum:
            warnings.warn(
                f"batch {skipped} differs from the one before the run stopped, so this epoch will repeat some examples "
                "and miss others; let fit shuffle, or give the data a set_epoch method that decides its order",
                RuntimeWarning,
                stacklevel=5,
            )
        for batch in batches:
            progress.checksum = _checksum(batch)
            yield batch


def _end(run: Run, callback: Callback) -> None:
    with uninterrupted():
        callback.on_end(run)


def _checksum(batch: Batch) -> int:
    """Of a sample that is spread over each array, so that it costs the same for any size."""
    checksum = 0
    for _, array in sorted(batch.items(), key=lambda entry: entry[0].name):
        if not array.dtype.hasobject:
            checksum = zlib.crc32(np.asarray(array).flat[:: array.size // 251 + 1].tobytes(), checksum)
    return checksum
