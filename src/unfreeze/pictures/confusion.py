"""A confusion matrix, and the scores of each class, as HTML tables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.text import columns
from unfreeze.core.dtypes import Array
from unfreeze.pictures.markup import BLUE, RED, shortened, table, text

_MOST_CLASSES = 24
_LONGEST_LABEL = 24
_LONGEST_LEVEL_LABEL = 5


def confusion_section(confusion: Any, labels: Iterable[object] | None) -> str:
    counts = _counts(getattr(confusion, "confusion", confusion))
    names = list(map(str, range(len(counts)) if labels is None else labels))
    if len(names) != len(counts) or isinstance(labels, str):
        raise DataError(f"expected a list of {len(counts)} labels, one for each class, got {len(names)}")
    if counts.ndim == 3:
        rejected, false_alarms, missed, hits = counts.reshape(-1, 4).T
        more = {"found": hits, "missed": missed, "false alarms": false_alarms, "rightly rejected": rejected}
        return f"<h2>Confusion for each label</h2>{_scores(names, hits, hits + false_alarms, hits + missed, more)}"
    scores = _scores(names, counts.diagonal(), counts.sum(axis=0), counts.sum(axis=1), {})
    return (
        f'<div class="pair"><section><h2>Confusion matrix</h2>{_matrix(counts, names)}</section>'
        f"<section><h2>Each class</h2>{scores}</section></div>"
    )


def _counts(data: Any) -> Array:
    try:
        counts = np.asarray(data, np.float64)
    except (TypeError, ValueError):
        counts = np.zeros(())
    is_shaped = counts.size and (counts.shape[1:] == (2, 2) or (counts.ndim == 2 and len(counts) == len(counts.T)))
    if not is_shaped or not (np.isfinite(counts) & (counts >= 0) & (counts == np.round(counts))).all():
        raise DataError(
            "expected the confusion as a square matrix of counts, or a classification metric that has seen examples"
        )
    return counts.astype(np.int64)


def _scores(names: list[str], hits: Array, predicted: Array, actual: Array, more: dict[str, Array]) -> str:
    def share(part: int, whole: int) -> str:
        return f"{part / whole:.3f}" if whole else "\N{EN DASH}"

    rows = [
        [name, share(hit, said), share(hit, true), share(2 * hit, said + true), *(f"{n:,}" for n in (true, *rest))]
        for name, hit, said, true, *rest in zip(names, hits, predicted, actual, *more.values(), strict=True)
    ]
    return table(["class", "precision", "recall", "F1", "examples", *more], rows, numbers_from=1)


def _matrix(counts: Array, names: list[str]) -> str:
    totals, hits = counts.sum(axis=1), counts.diagonal()
    note = f"{hits.sum():,} of {totals.sum():,} examples are right. Colour shows the share of each row."
    mistakes = totals + counts.sum(axis=0) - 2 * hits
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES])
    cells, across = counts[np.ix_(shown, shown)], [names[index] for index in shown]
    if len(shown) < len(counts):
        note += f" These are the {len(shown)} of {len(counts):,} classes with the most mistakes."
        cells, across = np.column_stack([cells, totals[shown] - cells.sum(axis=1)]), [*across, "all others"]

    def heading(name: str, scope: str) -> str:
        return f'<th scope="{scope}" title="{text(name)}"><bdi>{text(shortened(name, _LONGEST_LABEL))}</bdi></th>'

    def cell(row: int, column: int) -> str:
        if not (count := cells[row, column]):
            return '<td class="none">·</td>'
        share = count / totals[shown[row]]
        colour = f"{BLUE if row == column else RED}{round(28 + 150 * share):02x}"
        hint = text(f"{across[row]} taken for {across[column]}: {share:.1%}")
        return f'<td style="background:{colour}" title="{hint}">{count:,}</td>'

    side = f'<td class="axis side" rowspan="{len(shown)}"><span>actual</span></td>'
    body = "".join(
        f"<tr>{side * (row == 0)}{heading(across[row], 'row')}"
        f"{''.join(cell(row, column) for column in range(len(across)))}</tr>"
        for row in range(len(shown))
    )
    style = "matrix" + " upright" * (max(map(columns, across)) > _LONGEST_LEVEL_LABEL) + " dense" * (len(shown) > 10)
    return (
        f'<p class="note">{note}</p><div class="scroll"><table class="{style}"><tr>'
        f'<td class="axis" colspan="2" rowspan="2"></td><td class="axis" colspan="{len(across)}">predicted</td></tr>'
        f"<tr>{''.join(heading(name, 'col') for name in across)}</tr>{body}</table></div>"
    )
