"""First values for weights. Each function returns an array for `graph.parameter`.

`seed` is an int, a `numpy.random.Generator` to draw several weights from, or None for other values on each call.
The *fans* are a weight's numbers of inputs and outputs. They are read from a matrix as `(inputs, outputs)`, as in
`x @ w`, and from a convolution's kernel as `(outputs, inputs, *window)`; give `fans` for any other layout.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array

__all__ = [
    "constant", "distribution", "he_normal", "he_uniform", "identity", "lecun_normal", "lecun_uniform", "normal",
    "ones", "sigmoid_uniform", "truncated_normal", "uniform", "variance_scaling", "xavier_normal", "xavier_uniform",
    "zeros",
]  # fmt: skip

_Shape: TypeAlias = int | Sequence[int]
_Seed: TypeAlias = int | np.random.Generator | None
_Fans: TypeAlias = tuple[float, float] | None
_Mode: TypeAlias = Literal["fan_in", "fan_out", "fan_avg"]
_Law: TypeAlias = Literal["normal", "truncated_normal", "uniform"]

_TRUNCATED_STD = math.sqrt(1 - 4 * math.exp(-2) / (math.sqrt(2 * math.pi) * math.erf(math.sqrt(2))))
"""Of a standard normal distribution that is cut off at -2 and 2."""


def _shape(shape: _Shape) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(size, int | np.integer) and size >= 0 for size in sizes):
        raise OpError(f"expected a shape of ints that are not negative, got {shape!r}")
    return sizes


def _floats(values: Any, dtype: Any) -> Array:
    try:
        if not dtypes.is_float(wanted := dtypes.as_dtype(dtype)):
            raise ValueError(f"expected a float dtype, got {wanted}")
        return dtypes.convert(values, wanted)
    except ValueError as error:
        raise OpError(str(error)) from None


def constant(shape: _Shape, value: float, *, dtype: Any = "float32") -> Array:
    """`value` everywhere."""
    return _floats(np.full(_shape(shape), value), dtype)


def zeros(shape: _Shape, *, dtype: Any = "float32") -> Array:
    """0 everywhere."""
    return constant(shape, 0, dtype=dtype)


def ones(shape: _Shape, *, dtype: Any = "float32") -> Array:
    """1 everywhere."""
    return constant(shape, 1, dtype=dtype)


def identity(shape: _Shape, *, dtype: Any = "float32") -> Array:
    """A matrix with ones on its diagonal."""
    if len(sizes := _shape(shape)) != 2:
        raise OpError(f"expected the shape of a matrix, got {shape!r}")
    return _floats(np.eye(sizes[0], sizes[1]), dtype)


def distribution(
    shape: _Shape,
    draw: Callable[[np.random.Generator, tuple[int, ...]], Any],
    *,
    seed: _Seed = None,
    dtype: Any = "float32",
) -> Array:
    """Whatever `draw(generator, shape)` gives."""
    values = _floats(draw(np.random.default_rng(seed), _shape(shape)), dtype)
    if values.shape != _shape(shape):
        raise OpError(f"expected draw to give shape {_shape(shape)}, got {values.shape}")
    return values


def uniform(shape: _Shape, low: float, high: float, *, seed: _Seed = None, dtype: Any = "float32") -> Array:
    """Uniform between `low` and `high`."""
    return distribution(shape, lambda random, size: random.uniform(low, high, size), seed=seed, dtype=dtype)


def normal(shape: _Shape, mean: float = 0, std: float = 1, *, seed: _Seed = None, dtype: Any = "float32") -> Array:
    """Normally distributed."""
    return distribution(shape, lambda random, size: random.normal(mean, std, size), seed=seed, dtype=dtype)


def truncated_normal(
    shape: _Shape, mean: float = 0, std: float = 1, *, seed: _Seed = None, dtype: Any = "float32"
) -> Array:
    """Normally distributed, with values further than `2 * std` from the mean drawn again."""

    def draw(random: np.random.Generator, size: tuple[int, ...]) -> Array:
        values = np.asarray(random.standard_normal(size))
        while count := np.count_nonzero(outside := np.abs(values) > 2):
            values[outside] = random.standard_normal(count)
        return mean + std * values

    return distribution(shape, draw, seed=seed, dtype=dtype)


def variance_scaling(
    shape: _Shape,
    scale: float = 1,
    mode: _Mode = "fan_in",
    distribution: _Law = "truncated_normal",
    *,
    fans: _Fans = None,
    seed: _Seed = None,
    dtype: Any = "float32",
) -> Array:
    """Mean 0 and variance `scale / fan`, where `mode` picks the inputs, the outputs or their average as the fan."""
    sizes = _shape(shape)
    if fans is None:
        if len(sizes) < 2:
            raise OpError(f"expected a shape of at least two axes, or fans, got {shape!r}")
        window = math.prod(sizes[2:])
        fans = (sizes[0], sizes[1]) if len(sizes) == 2 else (sizes[1] * window, sizes[0] * window)
    modes = {"fan_in": fans[0], "fan_out": fans[1], "fan_avg": sum(fans) / 2}
    if mode not in modes:
        raise OpError(f"expected mode to be one of {list(modes)}, got {mode!r}")
    std = math.sqrt(scale / max(modes[mode], 1))
    if distribution == "uniform":
        return uniform(sizes, -math.sqrt(3) * std, math.sqrt(3) * std, seed=seed, dtype=dtype)
    if distribution == "normal":
        return normal(sizes, 0, std, seed=seed, dtype=dtype)
    if distribution == "truncated_normal":
        return truncated_normal(sizes, 0, std / _TRUNCATED_STD, seed=seed, dtype=dtype)
    raise OpError(f"expected distribution to be 'normal', 'truncated_normal' or 'uniform', got {distribution!r}")


class _Scheme(Protocol):
    def __call__(self, shape: _Shape, *, fans: _Fans = None, seed: _Seed = None, dtype: Any = "float32") -> Array: ...


def _scheme(name: str, scale: float, mode: _Mode, law: _Law) -> _Scheme:
    def scheme(shape: _Shape, *, fans: _Fans = None, seed: _Seed = None, dtype: Any = "float32") -> Array:
        return variance_scaling(shape, scale, mode, law, fans=fans, seed=seed, dtype=dtype)

    scheme.__name__ = scheme.__qualname__ = name
    scheme.__doc__ = f"A {law} distribution with mean 0 and variance `{scale} / {mode}`."
    return scheme


xavier_normal = _scheme("xavier_normal", 1, "fan_avg", "normal")
xavier_uniform = _scheme("xavier_uniform", 1, "fan_avg", "uniform")
he_normal = _scheme("he_normal", 2, "fan_in", "normal")
he_uniform = _scheme("he_uniform", 2, "fan_in", "uniform")
lecun_normal = _scheme("lecun_normal", 1, "fan_in", "normal")
lecun_uniform = _scheme("lecun_uniform", 1, "fan_in", "uniform")
sigmoid_uniform = _scheme("sigmoid_uniform", 16, "fan_avg", "uniform")
