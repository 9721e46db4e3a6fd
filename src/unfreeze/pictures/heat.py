"""Draws the heat of an attribution over an image, or behind tokens."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from unfreeze._util.errors import DataError
from unfreeze._util.images import pillow, upright
from unfreeze._util.text import printable
from unfreeze.core.dtypes import Array
from unfreeze.pictures import markup

if TYPE_CHECKING:
    from PIL.Image import Image

_FOR = np.array([(214, 40, 40), (247, 127, 0), (255, 236, 110)])
_AGAINST = np.array([(40, 70, 200), (30, 144, 255), (170, 235, 255)])
_OUTLIERS = 0.005
"""The share of pixels that get full colour, so that a few spikes do not wash out the rest."""
_SMALLEST_SIDE = 224

# Backgrounds among a terminal's 256 colours, from faint to strong.
_ANSI_FOR, _ANSI_AGAINST = (230, 223, 216, 215, 208), (195, 153, 117, 111, 75)
_WORD_STARTS = ("Ġ", "▁", " ")


def _numbers(data: Any, what: str) -> Array:
    try:
        array = np.asarray(data, np.float64)
    except (TypeError, ValueError):
        raise DataError(f"expected {what} as an array of numbers, got {type(data).__name__}") from None
    if not array.size or not np.isfinite(array).all():
        raise DataError(f"expected {what} to hold finite numbers, got {'NaN or infinity' if array.size else 'none'}")
    return array


def _one_example(heat: Any, rank: int) -> Array:
    array = _numbers(getattr(heat, "heat", heat), "the heat")
    if array.ndim == rank + 1 and len(array) == 1:
        return array.reshape(array.shape[1:])
    if array.ndim != rank:
        raise DataError(f"expected the heat of one example, of rank {rank}, got shape {array.shape}; pick `heat[row]`")
    return array


def _as_image(source: Any) -> Image:
    if isinstance(source, str | os.PathLike):
        source = upright(source)
    if not isinstance(source, pillow().Image) or source.mode.startswith(("I", "F")):  # Pillow would clip those to bytes
        source = pillow().fromarray(_as_bytes(source))
    image: Image = source.convert("RGB")
    return image


def _as_bytes(source: Any) -> Array:
    pixels = _numbers(source, "the image")
    given = pixels.shape
    if pixels.ndim == 4 and len(pixels) == 1:
        pixels = pixels[0]
    if pixels.ndim == 3 and pixels.shape[-1] not in (1, 3, 4):
        pixels = np.moveaxis(pixels, 0, -1)
    if pixels.ndim != 2 and not (pixels.ndim == 3 and pixels.shape[-1] in (1, 3, 4)):
        raise DataError(f"expected one image, with 1, 3 or 4 channels first or last, got shape {given}")
    if np.asarray(source).dtype != np.uint8:  # normalised for a model, in a way that is not known here
        pixels = 255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    return np.round(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).astype(np.uint8)


def overlay(image: Any, heat: Any, *, opacity: float = 0.75) -> Image:
    """A Pillow image of `heat`, stretched over a grey copy of `image`: warm where it is positive, and else blue.

    `image` is a path, a Pillow image or an array with channels first or last. `heat` is a matrix, or the attribution
    of one example. A small image is enlarged.
    """
    if not 0 <= opacity <= 1:
        raise DataError(f"expected an opacity from 0 to 1, got {opacity!r}")
    base, values = _as_image(image), _one_example(heat, 2)
    zoom = math.ceil(_SMALLEST_SIDE / max(base.size))
    size = (base.width * zoom, base.height * zoom)
    strong = np.quantile(np.abs(values), 1 - _OUTLIERS, method="higher") or np.abs(values).max() or 1
    scaled = pillow().fromarray(np.clip(values / strong, -1, 1).astype(np.float32))
    smoothing = pillow().Resampling.NEAREST if scaled.size == base.size else pillow().Resampling.BICUBIC
    stretched = np.clip(np.asarray(scaled.resize(size, smoothing)), -1 if values.min() < 0 else 0, 1)
    strength = np.abs(stretched)
    warm, cold = (
        np.stack([np.interp(strength, (0.2, 0.6, 1), channel) for channel in ramp.T], axis=-1)
        for ramp in (_FOR, _AGAINST)
    )
    colours = np.where(stretched[..., None] < 0, cold, warm)
    grey = 0.75 * np.asarray(base.convert("L").resize(size, pillow().Resampling.NEAREST))[..., None]
    share = opacity * np.minimum(1.6 * strength, 1)[..., None]
    result: Image = pillow().fromarray(np.round(grey + share * (colours - grey)).astype(np.uint8))
    return result


@dataclass(frozen=True, repr=False)
class Highlights(markup.Page):
    """Tokens on colours: orange for the score, and blue against it."""

    ansi: str
    """For a terminal."""


def _spaced(tokens: Sequence[str]) -> list[tuple[str, str]]:
    """Each token without its tokenizer's marks, after the space that stood before it."""
    if any(token.startswith(_WORD_STARTS) for token in tokens):
        marked = [token.startswith(_WORD_STARTS) for token in tokens]
        return [(" ", token[1:] or token) if mark else ("", token) for token, mark in zip(tokens, marked, strict=True)]
    return [("", token[2:]) if token.startswith("##") and token.strip("#") else (" ", token) for token in tokens]


def highlight(tokens: Iterable[object], heat: Any) -> Highlights:
    """`tokens` coloured by `heat`, which has a number for each, or is the attribution of one example.

    Pieces of a word are joined, whether the tokenizer marks them with `##`, or marks spaces with `Ġ` or `▁`.
    """
    values = _one_example(heat, 1)
    words = [] if isinstance(tokens, str) else list(map(str, tokens))
    if len(words) != len(values):
        got = "one string" if isinstance(tokens, str) else len(words)
        raise DataError(f"expected a list of {len(values)} tokens, one for each number of the heat, got {got}")
    spans, cells = [], []
    for (space, word), value, share in zip(_spaced(words), values, values / (np.abs(values).max() or 1), strict=True):
        colour, codes = (markup.ORANGE, _ANSI_FOR) if share > 0 else (markup.BLUE, _ANSI_AGAINST)
        style = f"background:{colour}{round(190 * abs(share)):02x};padding:3px 1px;border-radius:3px"
        spans.append(f'{space}<bdi title="{value:+.3g}" style="{style}">{markup.text(word)}</bdi>')
        level = round(abs(share) * len(codes))
        shown = printable(word)
        cells.append(space + (f"\x1b[38;5;16;48;5;{codes[level - 1]}m{shown}\x1b[0m" if level else shown))
    html = f'<p dir="auto" style="font:16px/2 {markup.SANS};overflow-wrap:anywhere">{"".join(spans).lstrip()}</p>'
    return Highlights(html, "Highlighted tokens", "".join(cells).lstrip(" "))
