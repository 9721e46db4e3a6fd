"""Decides whether two results differ by more than rounding can explain.

No one tolerance can: `x - mean(x)` may lose every digit, and `floor` may jump. So where results are not within a few
units in the last place, the reference engine runs again with a rounding error planted in each operation (Monte Carlo
arithmetic). Each element may then be off by a few times as much as those runs moved it, and by no more. What is exact
in every implementation gets no error, so integers, comparisons of inputs and moved data have to match exactly.
"""

import itertools
from contextlib import contextmanager, suppress
from unittest import mock

import ml_dtypes
import numpy as np

import unfreeze as uf
from unfreeze.core import dtypes
from unfreeze.core.op import Composite, Primitive

ULPS = 4
"""A difference that needs no explanation."""
NOISE = ((2, 4), (1, 1, 1, 2, 2, 4, 8, 16), (1, 1, 2, 16) * 8)
"""The largest planted error of each run, in units in the last place. Each round runs only if doubt remains."""
MARGIN = 3

EXACT = {
    *("identity", "stop_gradient", "barrier", "fill_like", "where", "reshape", "expand_dims", "squeeze", "transpose"),
    *("broadcast_to", "check_shape", "check", "check_parameter", "slice", "unslice", "take", "concatenate", "windows"),
    *("pad_constant", "bitcast", "complex", "imag_of_complex", "negative", "abs", "sign", "floor", "round", "cast"),
    *("sole_item", "list_stack", "list_concatenate", "fmod", "maximum", "minimum", "max", "min"),
}
ANY_ZERO = {"maximum", "minimum", "max", "min", "sum", "sum_like", "matmul", "cumsum", "scatter_add", "overlap_add"}
"""The sign of a zero from these depends on the order of their operands, or on how a sum starts."""
ONE_ROUNDING = {"add", "subtract", "multiply", "divide", "sqrt"}
"""All other ops round along the way too, which amounts to an error in their operands."""


def _precision(dtype):
    return ml_dtypes.finfo(dtype)


def _widened(array):
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _is_inexact(array):
    return isinstance(array, np.ndarray) and dtypes.carries_gradient(array.dtype)


class Noise:
    """A `foreign` implementation is another program, of which docs/reference/onnx-export.md promises less."""

    ABSOLUTE = frozenset(["tanh", "erf", "erfc", "sin", "cos", "sigmoid", "gelu", "silu", "softplus", "elu", "lgamma"])
    """Runtimes approximate these to within an absolute error, not a relative one."""

    def __init__(self, random, ulps, foreign):
        self.random, self.ulps, self.foreign = random, ulps, foreign

    def shaken(self, array, name, result=True):
        if not _is_inexact(array):
            return array
        precision, wide = _precision(array.dtype), _widened(array)
        unit = float(precision.eps)
        if self.foreign and name not in ONE_ROUNDING | ANY_ZERO:
            unit = max(unit, 1e-8 if name == "fourier_transform" else 1e-14)
        scale = unit * (np.abs(wide) + (result and self.foreign and name in self.ABSOLUTE))
        scale = np.where(wide == 0, scale, np.maximum(scale, float(precision.smallest_subnormal)))
        steps = self.random.uniform(-self.ulps, self.ulps, array.shape)
        if array.dtype.kind == "c":
            steps = steps + 1j * self.random.uniform(-self.ulps, self.ulps, array.shape)
        return np.where(np.isfinite(wide) & (scale > 0), wide + steps * scale, wide).astype(array.dtype)

    def result(self, array, name):
        if name not in EXACT or (name == "abs" and self.foreign):
            array = self.shaken(array, name)
        if (name in ANY_ZERO or self.foreign) and _is_inexact(array):
            array = np.where((array == 0) & (self.random.random(array.shape) < 0.5), -array, array)
        return array

    def fuses(self, op, arrays):
        """Now and then, a product's terms cannot overflow, as those of a fused multiply-add do not."""
        return op.name in ("matmul", "conv") and arrays[0].dtype == np.float32 and self.random.random() < 0.3

    @contextmanager
    def planted(self):
        compute, evaluate = Primitive._compute, Composite.evaluate

        def noisy_compute(op, arrays, attributes, types):
            rounds_inside = op.name not in EXACT | ONE_ROUNDING and any(dtypes.carries_gradient(t.dtype) for t in types)
            if self.fuses(op, arrays):
                return (np.asarray(np.matmul(*map(_widened, arrays)), np.float32),)
            if rounds_inside:
                shaken = tuple(self.shaken(array, op.name, result=False) for array in arrays)
                with suppress(ValueError):  # such as a probability that is now above 1
                    return tuple(self.result(array, op.name) for array in compute(op, shaken, attributes, types))
            return tuple(self.result(array, op.name) for array in compute(op, arrays, attributes, types))

        def noisy_evaluate(op, arrays, attributes):
            if self.fuses(op, arrays):
                wide = tuple(None if array is None else _widened(array) for array in arrays)
                return tuple(array.astype(np.float32) for array in evaluate(op, wide, attributes))
            results = evaluate(op, arrays, attributes)
            return tuple(self.shaken(array, op.name) for array in results) if op.name in self.ABSOLUTE else results

        with (
            mock.patch.object(Primitive, "_compute", noisy_compute),
            mock.patch.object(Composite, "evaluate", noisy_evaluate),
        ):
            yield


def distance(a, b):
    """Between elements: 0 where both are NaN, and infinite where they differ in kind or are not floats."""
    if not _is_inexact(a):
        return np.where(a == b, 0.0, np.inf)
    a, b = _widened(a), _widened(b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    if a.dtype.kind == "c":  # which part of a complex number overflows is not defined
        same |= ~np.isfinite(a) & ~np.isfinite(b)
    return np.where(same, 0.0, np.nan_to_num(np.abs(a - b), nan=np.inf, posinf=np.inf))


def _slack(want):
    if not _is_inexact(want):
        return np.zeros(want.shape)
    precision = _precision(want.dtype)
    size = np.nan_to_num(np.abs(_widened(want)), nan=0, posinf=0)
    return (ULPS if want.itemsize > 2 else 1) * (size * float(precision.eps) + float(precision.smallest_subnormal))


def judge(got, want, rerun, foreign=False):
    """Returns "close" or "within rounding", or raises AssertionError. `rerun()` computes `want` again."""
    with np.errstate(all="ignore"):
        for name in want:
            assert got[name].dtype == want[name].dtype, f"{name} is {got[name].dtype}, not {want[name].dtype}"
        misshapen = {name for name in want if got[name].shape != want[name].shape}
        errors = {name: distance(got[name], want[name]) for name in want if name not in misshapen}
        allowed = {name: _slack(want[name]) for name in errors}
        random = np.random.default_rng(0)
        for number, runs in enumerate(itertools.chain(NOISE, [()])):
            wrong = {name: mask for name in errors if (mask := errors[name] > allowed[name]).any()}
            if not wrong and not misshapen:
                return "within rounding" if number else "close"
            for ulps in runs:
                try:
                    with Noise(random, ulps, foreign).planted():
                        moved = rerun()
                except uf.OpError:  # the noise moved an index or a size
                    continue
                for name in want:
                    if moved[name].shape != want[name].shape:
                        misshapen.discard(name)
                        errors.pop(name, None)
                    elif name in errors:
                        allowed[name] = np.maximum(allowed[name], MARGIN * distance(moved[name], want[name]))
    for name in misshapen:
        raise AssertionError(f"{name} has shape {got[name].shape}, not {want[name].shape}")
    name, mask = next(iter(wrong.items()))
    at = tuple(map(int, np.argwhere(mask)[0]))
    raise AssertionError(
        f"{name}{list(at)} is {got[name][at]!r}, not {want[name][at]!r}; rounding explains {allowed[name][at]:.3g}. "
        f"{mask.sum()} of {mask.size} elements are wrong"
    )
