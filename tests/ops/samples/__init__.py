"""Examples of every op, each with a result that something other than unfreeze worked out.

Each module here adds the samples of one family. `test_ops.py` puts every sample through every generic test.
"""

import importlib
import pkgutil
import zlib
from dataclasses import dataclass

import numpy as np


@dataclass
class Sample:
    op: object
    args: tuple
    kwargs: dict
    expected: tuple
    smooth: bool
    tolerance: float | None

    @property
    def name(self):
        return self.op.__name__


SAMPLES = []
_random = np.random.default_rng(0)


def sample(op, expected, *args, smooth=True, tolerance=None, **kwargs):
    """Records that `op(*args, **kwargs)` gives `expected`: an array, a tuple of them, or a judge to call alike.

    Arguments that are arrays, alone or in a list, become placeholders. `smooth=False` marks a sample that sits on a
    kink or holds NaN, where finite differences say nothing. `tolerance` is for a judge that is less exact than usual.
    """
    if callable(expected):
        with np.errstate(all="ignore"):
            expected = expected(*args, **kwargs)
    results = tuple(map(np.asarray, expected if isinstance(expected, tuple) else (expected,)))
    SAMPLES.append(Sample(op, args, kwargs, results, smooth, tolerance))


def floats(*shape, low=None, high=None, dtype=np.float32):
    """Standard normal, or uniform between the limits."""
    return np.array(_random.standard_normal(shape) if low is None else _random.uniform(low, high, shape), dtype)


def integers(*shape, low=-9, high=10, dtype=np.int32):
    return np.array(_random.integers(low, high, shape), dtype)


def bools(*shape):
    return np.array(_random.random(shape) < 0.5)


def f32(values):
    return np.array(values, np.float32)


SPECIAL = f32([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-40, 100.0, -100.0, 1e30, -1e30, np.inf, -np.inf, np.nan])

for _module in pkgutil.iter_modules(__path__):
    _random = np.random.default_rng(zlib.crc32(_module.name.encode()))  # a family's data never depends on another's
    importlib.import_module(f"{__name__}.{_module.name}")
