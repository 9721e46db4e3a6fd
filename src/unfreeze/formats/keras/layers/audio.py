"""Spectrograms."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util import limits
from unfreeze.core.dtypes import Array
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.model import Layer
from unfreeze.formats.keras.penalties import EPSILON
from unfreeze.formats.keras.rules import Slot, rule

_WINDOWS = {"hann": 0.5, "hamming": 0.54}


def _mel_matrix(call: Call, bins: int) -> Array:
    """A triangle for each band, evenly spaced on the mel scale. No band takes the first bin."""

    def mels(hertz: Any) -> Any:
        return 1127 * np.log1p(hertz / 700)

    nyquist, bands = call.require("sampling_rate") / 2, call.require("num_mel_bins")
    limits.reserve(32 * bins * bands, "the mel bands")
    edges = np.linspace(mels(call.require("min_freq")), mels(call.get("max_freq") or nyquist), bands + 2)
    heights = mels(np.linspace(0, nyquist, bins))[:, None]
    rising, falling = (heights - edges[:-2]) / np.diff(edges)[:-1], (edges[2:] - heights) / np.diff(edges)[1:]
    matrix: Array = np.maximum(np.minimum(rising, falling), 0) * (heights > 0)
    return matrix


@rule("MelSpectrogram")
def mel_spectrogram(call: Call, x: Any) -> Any:
    length = call.require("fft_length")
    span, matrix = call.get("sequence_length") or length, _mel_matrix(call, length // 2 + 1)
    level, before = _WINDOWS[call.require("window")], (length - span) // 2
    window = np.pad(level - (1 - level) * np.cos(2 * np.pi * np.arange(span) / span), (before, length - span - before))
    signal = ops.pad(call.floats(x), length // 2, "reflect", axes=[-1])
    starts = ops.arange(0, ops.size(signal, -1) - length + 1, call.require("sequence_stride"))
    frames = ops.take(signal, ops.expand_dims(starts, 1) + ops.iota(length), -1) * window.astype(signal.dtype)
    y = ops.abs(ops.rfft(frames)) ** call.require("mag_exp") @ matrix.astype(signal.dtype)
    floor, reference, depth = (call.require(key) for key in ("min_power", "ref_power", "top_db"))
    if call.get("power_to_db"):
        y = ops.log(ops.maximum(y, floor) / max(abs(reference), floor)) * float(10 / np.log(10))
        y = ops.maximum(y, ops.max(y) - depth)
    return ops.swapaxes(y, -1, -2)


def _fourier_slots(layer: Layer, major: int) -> list[Slot]:
    return [
        Slot(f"{part}_kernel") for part, other in (("real", "imag"), ("imag", "real")) if layer.config["mode"] != other
    ]


@rule("STFTSpectrogram", slots=_fourier_slots)
def stft_spectrogram(call: Call, x: Any) -> Any:
    """Its weights are the windowed waves."""
    call.ignore("frame_length", "fft_length", "window", "periodic", "scaling")
    mode, signals = call.require("mode"), x if call.is_channels_first else ops.swapaxes(x, 1, 2)
    step = call.get("frame_step") or call.require("frame_length") // 2
    padding: Any = "same" if call.get("padding") == "same" else 0

    def transformed(name: str) -> Any:
        """As (batch, channels, frequencies, frames)."""
        if (kernel := call.weight(name)) is None:
            return None
        rows = ops.reshape(signals, [ops.size(signals, (0, 1)), 1, ops.size(signals, 2)])
        y = ops.conv(rows, ops.transpose(kernel), strides=step, padding=padding)
        return ops.reshape(y, [ops.shape(signals)[:2], ops.shape(y)[1:]])

    y = _combined(mode, transformed("real_kernel"), transformed("imag_kernel"))
    if call.get("expand_dims"):
        return ops.transpose(y, (0, 1, 3, 2) if call.is_channels_first else (0, 3, 2, 1))
    y = ops.reshape(y, [ops.size(y, 0), ops.size(y, (1, 2)), ops.size(y, 3)])
    return y if call.is_channels_first else ops.swapaxes(y, 1, 2)


def _combined(mode: str, real: Any, imaginary: Any) -> Any:
    if mode in ("real", "imag"):
        return imaginary if real is None else real
    if mode == "angle":
        return ops.atan2(imaginary, real)
    if mode == "stft":
        return ops.concatenate([real, imaginary], 2)
    power = real * real + imaginary * imaginary
    if mode == "psd":
        return power + ops.pad(power[:, :, 1:-1], 1, axes=[2])
    magnitude = ops.sqrt(ops.maximum(power, EPSILON))
    return magnitude if mode == "magnitude" else ops.log(magnitude)
