"""What `fit` calls as it goes: early stopping, checkpoints and logs."""

from __future__ import annotations

import csv
import io
import math
import os
import re
import time
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from unfreeze._util import events
from unfreeze._util.arguments import require_count
from unfreeze._util.atomic import replacing
from unfreeze._util.errors import ModelFileError, TrainingError
from unfreeze._util.hooks import hook
from unfreeze._util.text import spreadsheet_text
from unfreeze.api.graph import Graph, data_of
from unfreeze.core.dtypes import Array
from unfreeze.core.training import TrainingConfig
from unfreeze.formats.files import loading, open_file, unpacked

if TYPE_CHECKING:
    from unfreeze.train.trainer import Trainer

__all__ = ["CSVLog", "Callback", "Checkpoint", "EarlyStopping", "TensorBoard"]

_LOWER_IS_BETTER = {"loss", "mse", "mae", "rmse", "rse", "ece", "brier", "log_loss"}
_HIGHER_IS_BETTER = {"accuracy", "precision", "recall", "f1", "g_measure", "mcc", "auroc", "auprc", "pearson", "r2"}


@dataclass
class History:
    """What one call of `fit` saw. Each loss is from before its step's update."""

    step_losses: list[float] = field(default_factory=list)
    epoch_losses: list[float] = field(default_factory=list)
    """The mean over each epoch's steps."""
    validation: list[dict[str, float]] = field(default_factory=list)
    """What `evaluate` gave after each epoch."""

    def _repr_html_(self) -> str:
        return str(hook("training_report")(self, title="History")._repr_html_())


@dataclass
class Attachment:
    """Arrays that are too large for `run.state`, and go into a file beside each checkpoint."""

    label: str
    arrays: list[Array]
    written: set[Path] = field(default_factory=set)


class _Loop(Protocol):
    """What lies behind a run, for the callbacks of this file."""

    config: TrainingConfig
    attachments: dict[str, Attachment]

    @property
    def graph(self) -> Graph: ...
    def stop(self) -> None: ...
    def state(self, callback: Callback) -> dict[str, Any]: ...
    def name_of(self, callback: Callback) -> str: ...
    def weights(self) -> list[Array]: ...
    def position(self) -> tuple[int, ...]: ...
    def record(self) -> None: ...


class Run:
    """One call of `fit`, as its callbacks see it."""

    def __init__(self, trainer: Trainer, loop: _Loop, validates: bool, resumed_from: Path | None) -> None:
        self.trainer, self.history, self.finished = trainer, History(), False
        self.validates, self.resumed_from, self._loop = validates, resumed_from, loop

    @property
    def graph(self) -> Graph:
        """With the latest weights, also where workers hold them."""
        return self._loop.graph

    def stop(self) -> None:
        """Ends the run after this step or epoch."""
        self._loop.stop()

    def state(self, callback: Callback) -> dict[str, Any]:
        """A dict of the callback's own, for what JSON can hold. It is in each checkpoint."""
        return self._loop.state(callback)


def _loop_of(run: Run) -> _Loop:
    return run._loop  # noqa: SLF001


class Callback:
    """Override any of these. `run` has the `trainer`, the `graph`, the `history`, and `stop()`."""

    def on_start(self, run: Run) -> None:
        """Before the first step, and after a checkpoint has been resumed."""

    def on_step(self, run: Run, loss: float) -> None:
        """After each batch."""

    def on_epoch(self, run: Run, scores: Mapping[str, float]) -> None:
        """`scores` has "loss", and the validation's results with "val_" in front."""

    def on_end(self, run: Run) -> None:
        """However the run ends. `run.finished` is false after an error or Ctrl-C."""


def _beside(checkpoint: Path, label: str) -> Path:
    return checkpoint.with_name(f"{checkpoint.name}.{label}.npz")


class EarlyStopping(Callback):
    """Stops after `patience` epochs in a row that did not beat the best `monitor` by more than `min_delta`.

    With `restore_best`, the graph ends with the weights of the best epoch. `mode` is known for the built-in metrics.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        patience: int = 3,
        *,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
        restore_best: bool = True,
    ) -> None:
        require_count("patience", patience)
        score = re.sub(r"^val_|.*/|top_\d+_", "", monitor)
        mode = mode or ("min" if score in _LOWER_IS_BETTER else "max" if score in _HIGHER_IS_BETTER else None)
        if mode not in ("min", "max"):
            raise TrainingError(f"expected mode to be 'min' or 'max' for {monitor!r}, got {mode!r}")
        self.monitor, self.patience, self.min_delta = monitor, patience, min_delta
        self.mode, self.restore_best = mode, restore_best
        self.best: float | None = None
        self.best_epoch: int | None = None
        self._weights: list[Array] = []
        self._weights_epoch: int | None = None

    def on_start(self, run: Run) -> None:
        if self.monitor.startswith("val_") and not run.validates:
            raise TrainingError(f"expected validation data, as early stopping watches {self.monitor!r}")
        state = run.state(self)
        self.best, self.best_epoch = state.get("best"), state.get("epoch")
        if not self.restore_best or self.best_epoch is None:
            self._weights = []
        elif run.resumed_from is not None or self._weights_epoch != self.best_epoch:
            if run.resumed_from is None or not (file := _beside(run.resumed_from, self._label(run))).exists():
                raise TrainingError(
                    f"the weights of the best epoch, {self.best_epoch}, are not at hand: resume from the path of a "
                    "checkpoint that has its .npz file beside it, or pass restore_best=False"
                )
            self._weights, self._weights_epoch = _read_weights(file, _loop_of(run).weights()), self.best_epoch
        self._attach(run)

    def on_epoch(self, run: Run, scores: Mapping[str, float]) -> None:
        if self.monitor not in scores:
            raise TrainingError(f"expected early stopping to watch one of {list(scores)}, got {self.monitor!r}")
        score, state, sign = scores[self.monitor], run.state(self), 1 if self.mode == "max" else -1
        if not math.isnan(score) and (self.best is None or sign * (score - self.best) > self.min_delta):
            self.best, self.best_epoch = score, run.trainer.epochs
            state.update(best=score, epoch=self.best_epoch, waited=0)
            if self.restore_best:
                self._weights = [np.frombuffer(array.tobytes(), np.uint8) for array in _loop_of(run).weights()]
                self._weights_epoch = self.best_epoch
                self._attach(run)
        else:
            state["waited"] = state.get("waited", 0) + 1
            if state["waited"] >= self.patience:
                run.stop()

    def on_end(self, run: Run) -> None:
        if run.finished and self._weights:
            for array, best in zip(_loop_of(run).weights(), self._weights, strict=True):
                np.copyto(array, best.view(array.dtype).reshape(array.shape))
            data_of(run.graph).parameters_changed()

    def _label(self, run: Run) -> str:
        return f"best-{_loop_of(run).name_of(self)}-{self.best_epoch}"

    def _attach(self, run: Run) -> None:
        if self._weights:
            loop = _loop_of(run)
            loop.attachments[loop.name_of(self)] = Attachment(self._label(run), self._weights)


def _read_weights(path: Path, like: list[Array]) -> list[Array]:
    """The bytes of each weight, from what `np.savez` wrote. A header's word for a size is not taken."""
    with loading(repr(str(path))), open_file(path) as file:
        try:
            with zipfile.ZipFile(file) as archive:
                members = [b"".join(unpacked(archive, name)) for name in archive.namelist()]
        except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
            raise ModelFileError(f"cannot read {str(path)!r}: it is cut off or damaged ({error})") from None
    arrays = [np.frombuffer(item, np.uint8)[10 + int.from_bytes(item[8:10], "little") :] for item in members]
    if [array.size for array in arrays] != [array.nbytes for array in like]:
        raise ModelFileError(f"cannot read {str(path)!r}: it holds the weights of another model")
    return arrays


class Checkpoint(Callback):
    """Saves the whole run to a .ufz file, from which `fit(resume=path)` goes on. The file is always complete.

    It is written every so many `epochs`, `steps` or `seconds`, and when the run ends, also by Ctrl-C or an error.
    With `keep=n`, the n - 1 checkpoints before the latest stay too, as `name.step-120.ufz`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        epochs: int | None = 1,
        steps: int | None = None,
        seconds: float | None = None,
        keep: int = 1,
    ) -> None:
        self.path, self.epochs, self.steps, self.seconds, self.keep = Path(path), epochs, steps, seconds, keep
        if self.path.suffix.lower() != ".ufz":
            raise TrainingError(f"expected a checkpoint's name to end in .ufz, got {str(path)!r}")
        for name, count in (("epochs", epochs), ("steps", steps), ("keep", keep)):
            if count is not None:
                require_count(name, count)
        self._saved: object = None
        self._saved_step: int | None = None
        self._saved_at = 0.0

    def on_start(self, run: Run) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._saved, self._saved_at = _loop_of(run).position(), time.monotonic()
        self._saved_step = run.trainer.steps if run.resumed_from == self.path else None

    def on_step(self, run: Run, loss: float) -> None:
        by_steps = self.steps and not _loop_of(run).config.pending and run.trainer.steps % self.steps == 0
        if by_steps or (self.seconds is not None and time.monotonic() - self._saved_at >= self.seconds):
            self._save(run)

    def on_epoch(self, run: Run, scores: Mapping[str, float]) -> None:
        if self.epochs and run.trainer.epochs % self.epochs == 0:
            self._save(run)

    def on_end(self, run: Run) -> None:
        if self._saved != _loop_of(run).position():
            self._save(run)

    def _save(self, run: Run) -> None:
        graph, path = run.graph, self.path
        _loop_of(run).record()
        companions = [self._save_beside(item) for item in _loop_of(run).attachments.values()]
        if self.keep > 1 and self._saved_step not in (None, run.trainer.steps) and path.exists():
            self._keep(path.with_suffix(f".step-{self._saved_step}.ufz"))
        graph.save(path)
        self._saved, self._saved_step, self._saved_at = _loop_of(run).position(), run.trainer.steps, time.monotonic()
        for file in self._siblings(rf"{re.escape(path.name)}\.best-\w+-\d+\.npz"):
            if file not in companions:
                file.unlink()

    def _save_beside(self, attachment: Attachment) -> Path:
        if (path := _beside(self.path, attachment.label)) not in attachment.written:
            with replacing(path) as file:
                np.savez(file, *attachment.arrays)
            attachment.written.add(path)
        return path

    def _keep(self, older: Path) -> None:
        older.unlink(missing_ok=True)
        try:
            os.link(self.path, older)
        except OSError:  # a file system without hard links
            with self.path.open("rb") as source, replacing(older) as copy:
                copy.writelines(iter(lambda: source.read(1 << 20), b""))
        kept = self._siblings(rf"{re.escape(self.path.stem)}\.step-\d+\.ufz")
        kept.sort(key=lambda file: (file.stat().st_mtime_ns, len(file.name), file.name))
        for file in kept[: 1 - self.keep]:
            file.unlink()

    def _siblings(self, pattern: str) -> list[Path]:
        return [file for file in self.path.parent.iterdir() if re.fullmatch(pattern, file.name)]


class CSVLog(Callback):
    """A row for each epoch: its number, the steps so far, and the scores. A resumed run goes on in the same file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._rows: list[dict[str, Any]] = []

    def on_start(self, run: Run) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._rows = []
        if run.trainer.epochs and self.path.exists():
            with self.path.open(newline="", encoding="utf-8") as file:
                rows = [row for row in csv.DictReader(file) if (row.get("epoch") or "").isdecimal()]
            self._rows = [row for row in rows if int(row["epoch"]) <= run.trainer.epochs]

    def on_epoch(self, run: Run, scores: Mapping[str, float]) -> None:
        counters = {"epoch": run.trainer.epochs, "step": run.trainer.steps}
        self._rows.append(counters | {spreadsheet_text(name): float(score) for name, score in scores.items()})
        table = io.StringIO()
        writer = csv.DictWriter(table, list(dict.fromkeys(name for row in self._rows for name in row)))
        writer.writeheader()
        writer.writerows(self._rows)
        with replacing(self.path) as file:
            file.write(table.getvalue().encode())


class TensorBoard(Callback):
    """Writes "step_loss" every so many `steps`, and each epoch's scores, for `tensorboard --logdir folder`."""

    def __init__(self, folder: str | os.PathLike[str], *, steps: int = 1) -> None:
        require_count("steps", steps)
        self.folder, self.steps = Path(folder), steps

    def on_start(self, run: Run) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        seconds, rest = divmod(time.time_ns(), 10**9)
        self._file = (self.folder / f"events.out.tfevents.{seconds}.{rest:09}.unfreeze").open("xb", buffering=0)
        self._file.write(events.opening(run.trainer.steps + 1))

    def on_step(self, run: Run, loss: float) -> None:
        if not _loop_of(run).config.pending and run.trainer.steps % self.steps == 0:
            self._file.write(events.scalars(run.trainer.steps, {"step_loss": loss}))

    def on_epoch(self, run: Run, scores: Mapping[str, float]) -> None:
        self._file.write(events.scalars(run.trainer.steps, scores))

    def on_end(self, run: Run) -> None:
        self._file.close()
