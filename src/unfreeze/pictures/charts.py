"""Charts as SVG: lines over steps or epochs that count from 1, and predictions against their labels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unfreeze.core.dtypes import Array
from unfreeze.pictures.markup import BLUE, GREY, text

_LEFT, _RIGHT, _TOP, _BOTTOM = 52, 16, 10, 38
_MOST_DOTS = 30
_WIDEST_LINEAR_RANGE = 200
_LARGEST = 1e100
"""Beyond this a value is drawn as a gap, like an infinite one, so that the axis can be computed."""


@dataclass
class Series:
    name: str
    values: Array
    colour: str
    is_faint: bool = False


def _round_ticks(low: float, high: float, count: int, least: float = 0) -> list[float]:
    """About `count` multiples of 1, 2 or 5 times a power of ten, which enclose the range."""
    rough = max((high - low) / count, least)
    step = next(step for factor in (1, 2, 5, 10) if (step := factor * 10.0 ** math.floor(math.log10(rough))) >= rough)
    return [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]


def _value_axis(values: Array) -> tuple[list[float], bool]:
    """The ticks, and whether they are logarithms."""
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 1.0)
    if low > 0 and high > _WIDEST_LINEAR_RANGE * low:
        return _round_ticks(math.log10(low), math.log10(high), 6, least=1), True
    if high - low <= 1e-5 * abs(high) + 1 / _LARGEST:
        low, high = (min(low, 0), max(high, 0)) if abs(high) > 1 / _LARGEST else (0, 1)
    return _round_ticks(low, high, 5), False


def _thinned(values: Array, buckets: int) -> Array:
    """The positions of the ends, and of the least and greatest value in each bucket, so that no spike is lost."""
    if len(values) <= 2 * buckets:
        return np.arange(len(values))
    edges = np.linspace(0, len(values), buckets + 1).astype(int)
    extremes = [
        start + pick(values[start:stop]) for start, stop in itertools.pairwise(edges) for pick in (np.argmin, np.argmax)
    ]
    return np.unique([0, *extremes, len(values) - 1])


def scatter(title: str, actual: Array, predicted: Array, side: int = 310) -> str:
    """Both axes have the same scale, so that right predictions lie on the diagonal."""
    actual, predicted = actual.astype(float), predicted.astype(float)
    shown = (np.abs(actual) < _LARGEST) & (np.abs(predicted) < _LARGEST)
    ticks, is_log = _value_axis(np.concatenate([actual[shown], predicted[shown]]))
    right, bottom = side - _RIGHT, side - _BOTTOM

    def place(levels: Array) -> tuple[Array, Array]:
        shares = (levels - ticks[0]) / (ticks[-1] - ticks[0])
        return _LEFT + (right - _LEFT) * shares, bottom - (bottom - _TOP) * shares

    parts = [
        f'<path class="grid" d="M{_LEFT} {y:.1f}H{right}M{x:.1f} {_TOP}V{bottom}"/>'
        f'<text x="{_LEFT - 6}" y="{y + 4:.1f}" text-anchor="end">{10**tick if is_log else tick:g}</text>'
        f'<text x="{x:.1f}" y="{bottom + 17}" text-anchor="middle">{10**tick if is_log else tick:g}</text>'
        for tick, x, y in zip(ticks, *place(np.array(ticks)), strict=True)
    ]
    parts.append(f'<path stroke="{GREY}" stroke-dasharray="4 4" d="M{_LEFT} {bottom}L{right} {_TOP}"/>')
    parts.append(f'<text x="{(_LEFT + right) / 2}" y="{side - 4}" text-anchor="middle">actual</text>')
    parts.append(f'<text transform="translate(10 {bottom / 2}) rotate(-90)" text-anchor="middle">predicted</text>')
    across, up = (place(np.log10(values[shown]) if is_log else values[shown]) for values in (actual, predicted))
    dots = "".join(f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5"/>' for x, y in zip(across[0], up[1], strict=True))
    return (
        f"<figure><figcaption><b>{text(title)}</b>{'<span>log scale</span>' * is_log}</figcaption>"
        f'<svg viewBox="0 0 {side} {side}" role="img" aria-label="{text(title)}">{"".join(parts)}'
        f'<g fill="{BLUE}" fill-opacity=".55">{dots}</g></svg></figure>'
    )


def chart(title: str, unit: str, series: Sequence[Series], width: int = 480, height: int = 260) -> str:
    """A figure with a caption and a legend. A value that is not finite leaves a gap."""
    lines = [np.where(np.abs(item.values) < _LARGEST, item.values, np.nan) for item in series]
    every = np.concatenate(lines)
    ticks, is_log = _value_axis(every[~np.isnan(every)])
    count, right, bottom = max(map(len, lines)), width - _RIGHT, height - _BOTTOM

    def x(place: float) -> float:
        return _LEFT + 8 + (right - _LEFT - 16) * ((place - 1) / (count - 1) if count > 1 else 0.5)

    def y(level: float) -> float:
        return bottom - (bottom - _TOP) * (level - ticks[0]) / (ticks[-1] - ticks[0])

    parts = [
        f'<path class="grid" d="M{_LEFT} {y(tick):.1f}H{right}"/><text x="{_LEFT - 8}" y="{y(tick) + 4:.1f}" '
        f'text-anchor="end">{10**tick if is_log else tick:g}</text>'
        for tick in ticks
    ]
    places = [round(place) for place in _round_ticks(1, count, width // 60, least=1) if 1 <= place <= count]
    parts += [f'<text x="{x(item):.1f}" y="{bottom + 17}" text-anchor="middle">{item:,}</text>' for item in places]
    parts.append(f'<text x="{(_LEFT + right) / 2}" y="{height - 4}" text-anchor="middle">{unit}</text>')
    for item, values in zip(series, lines, strict=True):
        levels, path, pen, dots = np.log10(values) if is_log else values, [], "M", []
        for index in _thinned(values, width):
            if math.isnan(levels[index]):
                pen = "M"
                continue
            across, down = f"{x(index + 1):.1f}", f"{y(levels[index]):.1f}"
            path.append(f"{pen}{across} {down}{'h0' if pen == 'M' else ''}")
            pen = "L"
            if count <= _MOST_DOTS and not item.is_faint:
                hint = f"{text(item.name)}, {unit} {index + 1}: {values[index]:.4g}"
                dot = f'cx="{across}" cy="{down}" r="3" fill="{item.colour}"'
                dots.append(f"<circle {dot}><title>{hint}</title></circle>")
        weight = 'stroke-width="1" opacity=".35"' if item.is_faint else 'stroke-width="2"'
        parts += [f'<path class="line" stroke="{item.colour}" {weight} d="{"".join(path)}"/>', *dots]
    legend = [
        f'<span><i style="background:{item.colour}{"59" * item.is_faint}"></i>{text(item.name)}</span>'
        for item in series
        if len(series) > 1
    ]
    if gaps := sum(np.isnan(values).sum() for item, values in zip(series, lines, strict=True) if not item.is_faint):
        legend.append(f"<span>{gaps:,} not finite</span>")
    return (
        f"<figure><figcaption><b>{text(title)}</b>{'<span>log scale</span>' * is_log}{''.join(legend)}</figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{text(title)}">{"".join(parts)}</svg></figure>'
    )
