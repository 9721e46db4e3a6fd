"""Calls of ND4J ops by name, each with results that something other than unfreeze worked out.

Each module here adds the cases of one family, and `test_nd4j_catalogue.py` runs them.
"""

import importlib
import pkgutil
import zlib
from dataclasses import dataclass

import numpy as np

from tests.ops import samples


@dataclass
class Case:
    name: str
    inputs: list
    expected: object
    options: dict
    tolerance: float | None


CASES = []


def case(name, inputs, expected, *, tolerance=None, **options):
    """Records that `DynamicCustomOp(name, inputs, **options).execute()` gives `expected`.

    That is an array, a tuple of results, or a function that takes the list of results and asserts what must hold.
    """
    CASES.append(Case(name, inputs, expected, options, tolerance))


def finite_differences(function, inputs, cotangent):
    """The gradients that a `_bp` op must give, from a NumPy function of its forward inputs. Integers get zeros."""
    wide = [array.astype(np.float64) if array.dtype.kind == "f" else array for array in inputs]
    gradients = [np.zeros_like(array) for array in inputs]
    for array, gradient in zip(wide, gradients, strict=True):
        for index in np.ndindex(array.shape) if array.dtype.kind == "f" else ():
            start, ends = array[index], []
            for step in (1e-6, -1e-6):
                array[index] = start + step
                ends.append(np.vdot(function(*wide), cotangent))
            array[index], gradient[index] = start, (ends[0] - ends[1]) / 2e-6
    return tuple(gradients)


for _module in pkgutil.iter_modules(__path__):
    samples._random = np.random.default_rng(zlib.crc32(_module.name.encode()))
    importlib.import_module(f"{__name__}.{_module.name}")
