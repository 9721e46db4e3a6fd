"""Tells tables that follow from a formula, such as a Fourier basis, from learned ones, which always hold noise."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from unfreeze.core.dtypes import Array

_SHORTEST_WAVE, _SHORTEST_WINDOW = 16, 8
_TAPS = 7
"""A sinusoid under a Hann window is a sum of three, and so each value follows from the six before it."""
_SAMPLED_ROWS, _LONGEST_SAMPLE = 12, 1024
_LARGEST_BANK = 2**22


def formula_of(array: Array, is_kernel: bool) -> str | None:
    """What `array` is, if it was computed. `is_kernel` says that it is laid out as the filters of a convolution."""
    table = np.squeeze(array)
    noise = {8: 1e-6, 4: 1e-5}.get(array.dtype.itemsize, 3e-3)
    if table.ndim == 1 and _is_window(table.astype(np.float64), noise):
        return "a symmetric window or filter"
    if table.ndim == 1 and _is_progression(table.astype(np.float64)):
        return "a sorted progression"
    if is_kernel and _are_symmetric_filters(array):
        return "symmetric filters, as for blurring or finding edges"
    if table.ndim == 2 and (_is_filter_bank(table) or _is_filter_bank(table.T)):
        return "a bank of band filters, as for a mel spectrum"
    if table.ndim >= 2 and any(_are_waves(np.moveaxis(table, axis, -1), noise) for axis in range(table.ndim)):
        return "sinusoids, as in a Fourier basis or a table of positions"
    return None


def has_round_values(array: Array) -> bool:
    """Whether a person could have typed them: multiples of 1/64 or of 0.001."""
    values = array.ravel()[:: max(array.size // _LONGEST_SAMPLE, 1)].astype(np.float64)
    steps = (64, 1000) if array.dtype.itemsize >= 4 else (4,)
    return any(np.allclose(np.round(values * step), values * step, rtol=2e-7, atol=0) for step in steps)


def _is_window(values: Array, noise: float) -> bool:
    if len(values) < _SHORTEST_WINDOW or len(np.unique(values[: 4 * _LONGEST_SAMPLE])) < 4:
        return False
    limit = noise * np.abs(values).max()
    return any(np.abs(part - part[::-1]).max() <= limit for part in (values, values[1:], np.trim_zeros(values)))


def _is_progression(values: Array) -> bool:
    """Sorted and curved. Evenly spaced numbers are what people write as weights by hand."""
    steps = np.diff(values)
    if np.count_nonzero(steps) < _SHORTEST_WAVE - 1 or not (np.all(steps >= 0) or np.all(steps <= 0)):
        return False
    return bool(np.ptp(steps) > 0.1 * np.abs(steps).max())


def _are_symmetric_filters(kernel: Array) -> bool:
    if kernel.ndim < 3 or kernel.size < _SHORTEST_WINDOW or kernel[0, 0].size < 3:
        return False
    filters = kernel.reshape(-1, kernel[0, 0].size)[:_LONGEST_SAMPLE].astype(np.float64)
    is_mirrored = (filters == filters[:, ::-1]).all(1) | (filters == -filters[:, ::-1]).all(1)
    has_shape = (np.count_nonzero(filters, 1) > 1) & (np.ptp(filters, 1) > 0)
    return bool(is_mirrored.all() and has_shape.any())


def _is_filter_bank(rows: Array) -> bool:
    """Each row is positive on one stretch and zero elsewhere, and the stretches move along."""
    if len(rows) < 3 or rows.shape[1] < _SHORTEST_WINDOW or rows.size > _LARGEST_BANK or (rows[0] < 0).any():
        return False
    inside = (rows > 0)[(rows != 0).any(1)]
    if len(inside) < 3 or (rows < 0).any() or inside.mean() > 0.5:
        return False
    first, last = inside.argmax(1), inside.shape[1] - inside[:, ::-1].argmax(1)
    is_band = inside.sum(1) == last - first
    return bool(is_band.all() and (np.diff(first) >= 0).all() and (last - first).max() > 2 and first[-1] > first[0])


def _are_waves(rows: Array, noise: float) -> bool:
    if rows.shape[-1] < _SHORTEST_WAVE:
        return False
    count = rows.size // rows.shape[-1]
    waves, others = [], 0
    for place in np.unique(np.linspace(0, count - 1, _SAMPLED_ROWS).astype(int)):
        row = rows[np.unravel_index(place, rows.shape[:-1])].astype(np.float64)
        if _is_predictable(np.trim_zeros(row), noise):
            waves.append(row)
        elif np.abs(row).max() > noise and (others := others + 1) > _SAMPLED_ROWS // 4:
            return False
    # Ramps, and sinusoids of a single frequency, span a plane. They are how test weights get written.
    return len(waves) > max(others, 2) and int(np.linalg.matrix_rank(waves, rtol=1e-2)) > 2


def _is_predictable(row: Array, noise: float) -> bool:
    if len(row) < _SHORTEST_WAVE - 2 or not np.isfinite(row).all():
        return False
    start = max((len(row) - _LONGEST_SAMPLE) // 2, 0)
    spread = np.linalg.svd(sliding_window_view(row[start : start + _LONGEST_SAMPLE], _TAPS), compute_uv=False)
    return bool(spread[-1] <= noise * spread[0])
