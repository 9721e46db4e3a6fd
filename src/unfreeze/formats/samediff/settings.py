"""ND4J takes most settings from an input if there is one, and else from its argument lists, in any dtype."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.constants import constant_list
from unfreeze.formats.importing.conversions import as_scalar
from unfreeze.formats.samediff.records import ALL_AXES

Choice = TypeVar("Choice")

seed_source: ContextVar[Callable[[int], Variable] | None] = ContextVar("seed_source", default=None)
"""While a file is read or an op is called on arrays, turns a kernel's seed argument into the seed of its draw."""

root_seed: ContextVar[int | None] = ContextVar("root_seed", default=None)
"""While an op is called on arrays, what `get_seed` gives."""


@contextmanager
def seeding(source: Callable[[int], Variable] | None, root: int | None = None) -> Iterator[None]:
    source_token, root_token = seed_source.set(source), root_seed.set(root)
    try:
        yield
    finally:
        seed_source.reset(source_token)
        root_seed.reset(root_token)


def as_indices(x: Variable) -> Any:
    return x if dtypes.kind(x.dtype) in "iu" else ops.cast(x, dtypes.INT64)


def as_sizes(x: Variable) -> Any:
    return as_indices(x if x.shape is not None and len(x.shape) == 1 else ops.reshape(x, [ops.size(x)]))


def axes_from(given: Variable | None, listed: Sequence[int]) -> list[int]:
    return list(listed) if given is None else [int(axis) for axis in constant_list(given)]


def reduced_axes(given: Variable | None, listed: Sequence[int]) -> tuple[int, ...] | None:
    """None means all of them."""
    axes = tuple(axes_from(given, listed))
    return None if axes in ((), (ALL_AXES,)) else axes


def number_from(given: Variable | None, listed: Any) -> int:
    """One setting that has to be a constant."""
    return int(listed) if given is None else axes_from(given, ())[0]


def count_from(given: Variable | None, listed: int | None, name: str) -> Any:
    """One integer that may be computed."""
    if given is None and listed is None:
        raise OpError(f"expected {name} as an input or among the i_args")
    return listed if given is None else as_scalar(as_indices(given))


def scalar_from(given: Variable | None, argument: float | None) -> Any:
    """A number that may come as an input or among the floats."""
    if given is not None:
        return ops.reshape(given, ())
    if argument is None:
        raise OpError("expected a scalar, as an input or in t_args")
    return np.float64(argument)


def numbered(choices: Sequence[Choice], number: int, what: str) -> Choice:
    """The choice that an argument stands for."""
    if number not in range(len(choices)):
        raise OpError(f"expected {what} from 0 to {len(choices) - 1}, got {number}")
    return choices[number]
