"""Colour spaces and adjustments. Channels run along the last axis unless another is named."""

from __future__ import annotations

from typing import Literal, TypeAlias

from unfreeze.core import assumptions
from unfreeze.core.op import composite
from unfreeze.core.schema import Axes, Float, Tensor
from unfreeze.core.types import normalize_axis
from unfreeze.core.variable import rank, sizes_of
from unfreeze.ops.elementwise.arithmetic import maximum, minimum
from unfreeze.ops.elementwise.logic import equal, where
from unfreeze.ops.elementwise.rounding import clip
from unfreeze.ops.indexing.indexing import stack, take
from unfreeze.ops.reductions import reductions

__all__ = ["adjust_contrast", "adjust_hue", "adjust_saturation", "convert_color"]

Space: TypeAlias = Literal["rgb", "hsv", "yiq", "yuv", "gray"]
Matrix: TypeAlias = list[tuple[float, ...]]

_LUMA = (0.299, 0.587, 0.114)
_FROM_RGB: dict[str, Matrix] = {
    "gray": [(0.2989, 0.587, 0.114)],
    "yiq": [_LUMA, (0.59590059, -0.27455667, -0.32134392), (0.2115, -0.52273617, 0.31119955)],
    "yuv": [_LUMA, (-0.14714119, -0.28886916, 0.43601035), (0.61497538, -0.51496512, -0.10001026)],
}
_TO_RGB: dict[str, Matrix] = {
    "gray": [(1.0,)] * 3,
    "yiq": [(1, 0.95598634, 0.6208248), (1, -0.27201283, -0.64720424), (1, -1.10674021, 1.70423049)],
    "yuv": [(1, 0, 1.13988303), (1, -0.394642334, -0.58062185), (1, 2.03206185, 0)],
}


def _channels(x: Tensor, axis: int, count: int = 3) -> list[Tensor]:
    extent = sizes_of(x)[normalize_axis(axis, rank(x))]
    assumptions.require_equal(extent, count, f"the number of channels and {count}")
    return [take(x, channel, axis) for channel in range(count)]


def _mixed(channels: list[Tensor], matrix: Matrix) -> list[Tensor]:
    return [sum(channel * share for channel, share in zip(channels, row, strict=True)) for row in matrix]


def _hue_chroma_value(red: Tensor, green: Tensor, blue: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    value = maximum(maximum(red, green), blue)
    chroma = value - minimum(minimum(red, green), blue)
    turn = where(
        equal(red, value), green - blue, where(equal(green, value), blue - red + 2 * chroma, red - green + 4 * chroma)
    )
    hue = turn / (6 * where(chroma > 0, chroma, 1))
    return where(hue < 0, hue + 1, hue), chroma, value


def _rgb(hue: Tensor, chroma: Tensor, value: Tensor) -> list[Tensor]:
    sectors = [(6 * hue + shift) % 6 for shift in (5, 3, 1)]
    return [value - chroma * clip(minimum(sector, 4 - sector), 0, 1) for sector in sectors]


def _saturation(chroma: Tensor, value: Tensor) -> Tensor:
    return where(value <= 0, 0, chroma / where(value <= 0, 1, value))


@composite()
def convert_color(x: Float, source: Space, target: Space, *, axis: int = -1) -> Tensor:
    """Converts between `"rgb"`, `"hsv"`, `"yiq"`, `"yuv"` and `"gray"` (one channel). Hue goes round from 0 to 1."""
    channels = _channels(x, axis, 1 if source == "gray" else 3)
    if source == target:
        return x
    if source == "hsv":
        hue, saturation, value = channels
        channels = _rgb(hue, saturation * value, value)
    elif source != "rgb":
        channels = _mixed(channels, _TO_RGB[source])
    if target == "hsv":
        hue, chroma, value = _hue_chroma_value(*channels)
        channels = [hue, _saturation(chroma, value), value]
    elif target != "rgb":
        channels = _mixed(channels, _FROM_RGB[target])
    return stack(channels, axis)


@composite()
def adjust_contrast(x: Float, factor: Float, *, axes: Axes = (-3, -2)) -> Tensor:
    """Multiplies each pixel's distance from the mean over `axes` by `factor`."""
    mean = reductions.mean(x, axes, keepdims=True)
    return (x - mean) * factor + mean


@composite()
def adjust_hue(x: Float, delta: Float, *, axis: int = -1) -> Tensor:
    """Turns the hue of RGB pixels by `delta`, of which 1 is a whole turn."""
    hue, chroma, value = _hue_chroma_value(*_channels(x, axis))
    return stack(_rgb(hue + delta, chroma, value), axis)


@composite()
def adjust_saturation(x: Float, factor: Float, *, axis: int = -1) -> Tensor:
    """Multiplies the saturation of RGB pixels by `factor`, and keeps it between 0 and 1."""
    hue, chroma, value = _hue_chroma_value(*_channels(x, axis))
    return stack(_rgb(hue, clip(_saturation(chroma, value) * factor, 0, 1) * value, value), axis)
