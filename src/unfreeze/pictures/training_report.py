"""The report of a training run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.text import counted
from unfreeze.core.dtypes import Array
from unfreeze.pictures.charts import Series, chart
from unfreeze.pictures.confusion import confusion_section
from unfreeze.pictures.markup import BLUE, GREEN, ORANGE, Page, styled, table, text

_FEWEST_SMOOTHED, _LONGEST_REACH = 40, 250
_SMALL = {"width": 310, "height": 180}


class Losses(Protocol):
    """A `History`, which is defined in a layer above this one."""

    step_losses: list[float]
    epoch_losses: list[float]
    validation: list[dict[str, float]]


def report(
    history: Losses,
    confusion: Any = None,
    *,
    labels: Iterable[object] | None = None,
    title: str = "Training report",
    details: Mapping[str, object] | None = None,
) -> Page:
    """The loss curves and validation scores in a `History`, as one HTML page.

    `confusion` is a matrix of counts `[actual, predicted]`, or a classification metric that holds one, and `labels`
    name its classes. `details`, such as the model's name and the settings, are listed at the top.
    """
    if not all(hasattr(history, name) for name in ("step_losses", "epoch_losses", "validation")):
        raise DataError(f"expected the History that Trainer.fit returns, got {type(history).__name__}")
    by_epoch = _by_epoch(history)
    parts = [
        _heading(history, title),
        _facts(details or {}),
        _tiles(by_epoch),
        _curves(history),
        "" if confusion is None else confusion_section(confusion, labels),
        _epoch_table(by_epoch),
    ]
    return Page(styled("".join(parts)), title)


def tuning_report(
    history: Losses,
    changes: Mapping[str, tuple[str, str]],
    note: str,
    details: Mapping[str, object],
    sections: Sequence[str],
) -> Page:
    """Leads with `changes`, the scores before training and of the saved model, which need not be the last epoch's."""
    title = "Fine-tuning report"
    tiles = "".join(
        f"<div><small>{text(name)}</small><b><span>{text(before)} →</span> {text(after)}</b></div>"
        for name, (before, after) in changes.items()
    )
    lead = f'<h1>{title}</h1><p class="note">{text(note)}</p><div class="tiles">{tiles}</div>'
    parts = [lead, _facts(details), *sections, _curves(history), _epoch_table(_by_epoch(history))]
    return Page(styled("".join(parts)), title)


def _heading(history: Losses, title: str) -> str:
    counts = f"{counted(len(history.epoch_losses), 'epoch')}, {counted(len(history.step_losses), 'step')}"
    return f'<h1><bdi>{text(title)}</bdi></h1><p class="note">{counts}</p>'


def _facts(details: Mapping[str, object]) -> str:
    facts = "".join(
        f"<div><dt>{text(key)}</dt><dd><bdi>{text(value)}</bdi></dd></div>" for key, value in details.items()
    )
    return facts and f"<dl>{facts}</dl>"


def _scores(history: Losses) -> dict[str, Array]:
    names = dict.fromkeys(name for row in history.validation for name in row)
    return {name: np.array([row.get(name, np.nan) for row in history.validation], float) for name in names}


def _by_epoch(history: Losses) -> dict[str, Array]:
    losses = {"training loss": np.array(history.epoch_losses, float)} if history.epoch_losses else {}
    return losses | {f"validation {name}": values for name, values in _scores(history).items()}


def _curves(history: Losses) -> str:
    steps, epochs, scores = (
        np.array(history.step_losses, float),
        np.array(history.epoch_losses, float),
        _scores(history),
    )
    return _losses(steps, epochs, scores.pop("loss", None)) + _validation(scores)


def _tiles(by_epoch: Mapping[str, Array]) -> str:
    def tile(name: str, values: Array) -> str:
        start = f"<small>from {values[0]:.4g}</small>" if len(values) > 1 else ""
        return f"<div><small>{text(name)}</small><b>{values[-1]:.4g}</b>{start}</div>"

    return f'<div class="tiles">{"".join(tile(*entry) for entry in list(by_epoch.items())[:4])}</div>'


def _running_mean(values: Array, reach: int) -> Array:
    """Centred, so that it does not lag, and over the finite values only."""
    finite, window = np.isfinite(values), np.ones(2 * reach + 1)
    sums, counts = (np.convolve(item, window, "same") for item in (np.where(finite, values, 0), finite))
    return np.where(finite, sums / np.maximum(counts, 1), values)


def _losses(steps: Array, epochs: Array, validated: Array | None) -> str:
    figures = []
    if reach := min(len(steps) // _FEWEST_SMOOTHED, _LONGEST_REACH):
        mean = Series(f"mean of {2 * reach + 1:,}", _running_mean(steps, reach), BLUE)
        figures.append(chart("By step", "step", [Series("each step", steps, BLUE, is_faint=True), mean]))
    elif steps.size:
        figures.append(chart("By step", "step", [Series("loss", steps, BLUE)]))
    if epochs.size:
        held_out = [] if validated is None else [Series("validation", validated, ORANGE)]
        figures.append(chart("By epoch", "epoch", [Series("training", epochs, BLUE), *held_out]))
    return f'<h2>Loss</h2><div class="charts">{"".join(figures)}</div>' if figures else ""


def _validation(scores: Mapping[str, Array]) -> str:
    figures = [chart(name, "epoch", [Series(name, values, GREEN)], **_SMALL) for name, values in scores.items()]
    has_curves = any(len(values) > 1 for values in scores.values())
    return f'<h2>Validation</h2><div class="charts small">{"".join(figures)}</div>' if has_curves else ""


def _epoch_table(by_epoch: Mapping[str, Array]) -> str:
    rows: list[Sequence[object]] = [
        [epoch + 1, *(f"{values[epoch]:.4g}" if epoch < len(values) else "" for values in by_epoch.values())]
        for epoch in range(max(map(len, by_epoch.values()), default=0))
    ]
    listed = table(["epoch", *by_epoch], rows, numbers_from=0)
    return f"<details><summary>The numbers of each epoch</summary>{listed}</details>" if rows else ""
