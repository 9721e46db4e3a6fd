"""The parts of a report that show what a tuned model gets wrong."""

from __future__ import annotations

import base64
import colorsys
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unfreeze._util.images import pillow
from unfreeze.core.dtypes import Array
from unfreeze.pictures.charts import scatter
from unfreeze.pictures.markup import shortened, table, text

MOST_CASES = 12
_LARGEST_SIDE, _LONGEST_TEXT, _LONGEST_NAME = 192, 400, 32


class Case(NamedTuple):
    name: str
    notes: Mapping[str, str]
    text: str
    pictures: Mapping[str, Array]
    """Bytes of shape (height, width, channels), under their captions."""


def _picture(caption: str, pixels: Array) -> str:
    image = pillow().fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    image.save(file := io.BytesIO(), "PNG")
    source = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return f'<div><img alt="{text(caption)}" src="{source}"><small>{text(caption)}</small></div>'


def _card(case: Case) -> str:
    pictures = "".join(_picture(*entry) for entry in case.pictures.items())
    notes = "".join(
        f"<div><small>{text(key)}</small> <bdi>{text(note)}</bdi></div>" for key, note in case.notes.items()
    )
    name = f'<small title="{text(case.name)}"><bdi>{text(shortened(case.name, _LONGEST_NAME))}</bdi></small>'
    return f'<figure><div class="strip">{pictures}</div>{notes}{name}</figure>'


def worst(cases: Sequence[Case], key: str = "") -> str:
    if not cases:
        body = '<p class="note">The model gets all of these examples right.</p>'
    elif cases[0].pictures:
        style = "charts" if len(cases[0].pictures) > 1 else "charts gallery"
        body = f'{key}<div class="{style}">{"".join(map(_card, cases))}</div>'
    else:
        rows = [
            [case.name, *(shortened(x, _LONGEST_TEXT) for x in (case.text, *case.notes.values()))] for case in cases
        ]
        body = f'<div class="cases">{table(["example", "input", *cases[0].notes], rows)}</div>'
    return f"<h2>Worst examples</h2>{body}"


def scores(title: str, headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return f"<h2>{text(title)}</h2>{table(headings, rows, numbers_from=1)}"


def predicted_against_actual(names: Sequence[str], predicted: Array, actual: Array) -> str:
    figures = (scatter(name, actual[:, place], predicted[:, place]) for place, name in enumerate(names))
    return f'<h2>Predicted against actual</h2><div class="charts small">{"".join(figures)}</div>'


def palette(names: Sequence[str]) -> Array:
    """A colour for each class, and a last one for pixels without a label. A name such as #ff0000 is its own colour."""

    def colour(place: int, name: str) -> Sequence[float]:
        if re.fullmatch("#[0-9a-f]{6}", name):
            return list(bytes.fromhex(name[1:]))
        # Steps of the golden ratio keep any number of hues apart.
        return [255 * part for part in colorsys.hsv_to_rgb(place * 0.618 % 1, 0.7, 0.95 if place else 0)]

    return np.array([*(colour(*entry) for entry in enumerate(names)), [200] * 3], np.uint8)


def legend(names: Sequence[str]) -> str:
    colours = (bytes(colour).hex() for colour in palette(names).tolist())
    chips = (f'<span><b style="color:#{x}">■</b> {text(name)}</span>' for name, x in zip(names, colours, strict=False))
    return f'<div class="chips">{"".join(chips)}</div>'
