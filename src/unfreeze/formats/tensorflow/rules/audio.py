"""The features that keyword spotters compute from sound."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util import limits
from unfreeze.core.variable import Variable
from unfreeze.formats.tensorflow.source import Source, rule


@rule("AudioSpectrogram")
def _spectrogram(node: Source, samples: Variable) -> Any:
    """From (samples, channels) to (channels, frames, frequencies)."""
    size, stride = node.require("window_size"), node.require("stride")
    if size < 2 or stride < 1:
        raise ValueError(f"expected a window of at least 2 and a stride of at least 1, got {size} and {stride}")
    limits.reserve(16 * size, "the window of a spectrogram")
    starts = ops.iota(ops.maximum((ops.size(samples, 0) - size) // stride + 1, 0)) * stride
    frames = ops.take(ops.transpose(samples, (1, 0)), starts[:, None] + np.arange(size), 1)
    spectrum = ops.abs(ops.rfft(frames * np.hanning(size + 1)[:-1].astype(np.float32), 1 << (size - 1).bit_length()))
    return ops.square(spectrum) if node.get("magnitude_squared", False) else spectrum


def _mel(hertz: Any) -> Any:
    return 1127 * ops.log1p(hertz / 700)


@rule("Mfcc")
def _mfcc(node: Source, power: Variable, rate: Variable) -> Any:
    low, high = node.get("lower_frequency_limit", 20.0), node.get("upper_frequency_limit", 4000.0)
    bands, count = node.get("filterbank_channel_count", 40), node.get("dct_coefficient_count", 13)
    if not 0 <= low < high or not 1 <= count <= bands:
        raise ValueError(f"expected rising limits and at most {bands} coefficients, got {low}, {high} and {count}")
    limits.reserve(8 * bands * count, "the cosine transform of an Mfcc")
    step = ops.cast(rate, "float64") / 2 / ops.cast(ops.size(power, 2) - 1, "float64")
    bins = ops.cast(ops.iota(ops.size(power, 2)), "float64")[:, None]
    first, last = 1127 * np.log1p(np.array([low, high]) / 700)
    edges = np.linspace(first, last, bands + 2)
    triangles = ops.maximum(1 - ops.abs(_mel(bins * step) - edges[1:-1]) / (edges[1] - edges[0]), 0)
    is_used = (bins >= ops.floor(1.5 + low / step)) & (bins <= ops.floor(high / step))
    is_silent = power <= 0  # where the root has no finite slope
    magnitudes = ops.where(is_silent, 0, ops.sqrt(ops.where(is_silent, 1, power)))
    energies = magnitudes @ ops.cast(ops.where(is_used, triangles, 0), power.dtype)
    cosines = np.sqrt(2 / bands) * np.cos(np.pi / bands * np.outer(np.arange(bands) + 0.5, np.arange(count)))
    return ops.log(ops.maximum(energies, 1e-12)) @ node.literal(cosines, power.dtype)
