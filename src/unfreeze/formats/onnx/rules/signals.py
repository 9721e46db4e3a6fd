"""Fourier transforms, windows and mel filters. ONNX holds a complex number in a last axis of size 2."""

from __future__ import annotations

import math
from typing import Any

from unfreeze import ops
from unfreeze.core import assumptions, dtypes
from unfreeze.core.types import normalize_axis
from unfreeze.core.variable import Variable, rank, sizes_of
from unfreeze.formats.importing.constants import constant_scalar
from unfreeze.formats.importing.conversions import as_dtype, as_scalar
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._operands import count, dtype_attribute


def _numbers(x: Variable) -> Any:
    """Real or complex, without the last axis. Like other sums, a transform is added up in double precision."""
    assumptions.require_at_least(rank(x), 2, "the rank of a signal")
    if (parts := assumptions.fixed(sizes_of(x)[-1])) not in (1, 2):
        raise ValueError(f"expected a last axis of size 1 (real) or 2 (complex), got shape {x.shape}")
    x = as_dtype(x, dtypes.FLOAT64)
    return x[..., 0] if parts == 1 else ops.complex(x[..., 0], x[..., 1])


def _pairs(spectrum: Variable, like: Variable) -> Any:
    return as_dtype(ops.stack([ops.real(spectrum), ops.imag(spectrum)], -1), like.dtype)


def _forward(signal: Variable, length: Any, axis: int, onesided: bool) -> Any:
    if onesided and not dtypes.is_float(signal.dtype):
        raise ValueError("expected a real signal for a one-sided transform, got a complex one")
    return (ops.rfft if onesided else ops.fft)(signal, length, axis)


@rule("DFT")
def _dft(node: Source, x: Variable, length: Variable | None = None, axis: Variable | None = None) -> Any:
    given = node.get("axis", 1) if node.opset < 20 else -2 if axis is None else constant_scalar(axis)
    if (along := normalize_axis(given, rank(x))) == rank(x) - 1:
        raise ValueError(f"expected an axis other than the last, which holds the parts of a number, got {given}")
    signal, onesided, n = _numbers(x), bool(node.get("onesided", 0)), None if length is None else [count(length)]
    if not node.get("inverse", 0):
        return _pairs(_forward(signal, n, along, onesided), x)
    if onesided:
        return as_dtype(ops.expand_dims(ops.irfft(signal, n, along), -1), x.dtype)
    return _pairs(ops.ifft(signal, n, along), x)


@rule("STFT")
def _stft(node: Source, x: Variable, step: Variable, window: Any = None, length: Any = None) -> Any:
    signal = (
        as_dtype(x, dtypes.FLOAT64) if rank(x) == 2 else _numbers(x)
    )  # PyTorch leaves the last axis of a real signal out
    samples, hop = ops.size(signal, 1), count(step)
    width = count(length) if length is not None else samples if window is None else ops.size(window)
    starts = ops.iota((samples - width) // hop + 1) * hop
    frames = ops.take(signal, ops.expand_dims(starts, 1) + ops.iota(width), 1)
    if window is not None:
        frames = frames * as_dtype(ops.reshape(window, [width]), frames.dtype)
    return _pairs(_forward(frames, None, -1, bool(node.get("onesided", 1))), x)


@rule("HannWindow", "HammingWindow", "BlackmanWindow")
def _window(node: Source, size: Variable) -> Any:
    if node.op_type != "HammingWindow":
        weights = (0.5, -0.5) if node.op_type == "HannWindow" else (0.42, -0.5, 0.08)
    else:
        weights = (25 / 46, -21 / 46) if node.opset < 29 else (node.get("alpha", 0.54), -node.get("beta", 0.46))
    period = ops.cast(count(size) - int(not node.get("periodic", 1)), dtypes.FLOAT64)
    angles = ops.cast(ops.iota(count(size)), dtypes.FLOAT64) * (math.tau / period)
    window = sum(weight * ops.cos(order * angles) for order, weight in enumerate(weights))
    return ops.cast(window, dtype_attribute(node, "output_datatype", dtypes.FLOAT32))


@rule("MelWeightMatrix")
def _mel_weights(node: Source, bands: Variable, length: Variable, rate: Variable, low: Variable, high: Variable) -> Any:
    """Triangles whose corners are evenly spaced in mels, and then rounded down to bins of the transform."""

    def real(x: Variable) -> Any:
        return ops.cast(x, dtypes.FLOAT64)

    lowest, highest = (ops.log1p(real(as_scalar(edge)) / 700) for edge in (low, high))
    points = count(bands) + 2
    hertz = 700 * ops.expm1(lowest + real(ops.iota(points)) * ((highest - lowest) / real(points)))
    corners = ops.floor(real(count(length) + 1) * hertz / real(as_scalar(rate)))
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = ops.expand_dims(real(ops.iota(count(length) // 2 + 1)), 1)
    slopes = ops.where(
        bins < peak, ops.divide_no_nan(bins - left, peak - left), ops.divide_no_nan(right - bins, right - peak)
    )
    weights = ops.where(ops.equal(bins, peak), 1, ops.maximum(slopes, 0))
    return ops.cast(weights, dtype_attribute(node, "output_datatype", dtypes.FLOAT32))
