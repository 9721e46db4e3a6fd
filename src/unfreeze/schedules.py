"""Numbers that change as training goes on: a learning rate, a momentum or a regulariser's coefficient.

In the formulas, `i` counts the updates made so far, or with `by="epoch"` the epochs. It starts at 0.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Literal

from unfreeze._util.configurable import Configurable

__all__ = [
    "Cosine",
    "Cycle",
    "Exponential",
    "Inverse",
    "Piecewise",
    "Polynomial",
    "Schedule",
    "Sigmoid",
    "Step",
    "Warmup",
]


@dataclass(frozen=True)
class Schedule(Configurable, ABC):
    """The base of the schedules here. It is not meant to be subclassed elsewhere."""

    _: KW_ONLY
    by: Literal["step", "epoch"] = "step"

    def __post_init__(self) -> None:
        self._require_choice("by", "step", "epoch")
        self._check()

    def __call__(self, step: int, epoch: int = 0) -> float:
        """The value after `step` updates and `epoch` epochs."""
        return self._at(step if self.by == "step" else epoch)

    @abstractmethod
    def _check(self) -> None: ...

    @abstractmethod
    def _at(self, i: int) -> float: ...


def value_at(setting: float | Schedule, step: int, epoch: int) -> float:
    return setting(step, epoch) if callable(setting) else float(setting)


@dataclass(frozen=True)
class Exponential(Schedule):
    """`start * gamma**i`."""

    start: float
    gamma: float

    def _check(self) -> None:
        self._require_numbers("start", "gamma")

    def _at(self, i: int) -> float:
        return float(self.start) * math.pow(self.gamma, i)


@dataclass(frozen=True)
class Inverse(Schedule):
    """`start / (1 + gamma * i)**power`."""

    start: float
    gamma: float
    power: float = 1.0

    def _check(self) -> None:
        self._require_numbers("start", "gamma", "power")

    def _at(self, i: int) -> float:
        return float(self.start) * math.pow(1 + float(self.gamma) * i, -self.power)


@dataclass(frozen=True)
class Step(Schedule):
    """`start * gamma**floor(i / every)`."""

    start: float
    gamma: float
    every: float

    def _check(self) -> None:
        self._require_numbers("start", "gamma", "every")
        if not self.every:
            raise self._refuse("every to be above 0", self.every)

    def _at(self, i: int) -> float:
        return float(self.start) * math.pow(self.gamma, math.floor(i / float(self.every)))


@dataclass(frozen=True)
class Sigmoid(Schedule):
    """`peak / (1 + exp(-gamma * (i - midpoint)))`. It falls if `gamma` is negative."""

    peak: float
    gamma: float
    midpoint: float

    def _check(self) -> None:
        self._require_numbers("peak", "midpoint")
        if not (isinstance(self.gamma, Real) and math.isfinite(self.gamma)):
            raise self._refuse("a finite gamma", self.gamma)

    def _at(self, i: int) -> float:
        x = float(self.gamma) * (i - float(self.midpoint))
        return float(self.peak) * math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))


@dataclass(frozen=True)
class Piecewise(Schedule):
    """Each value holds from its key on, as in `{0: 0.1, 1000: 0.01}`."""

    values: Mapping[int, float] | Sequence[tuple[int, float]]

    def _check(self) -> None:
        try:
            values = dict(self.values)
        except (TypeError, ValueError):
            raise self._refuse("values such as {0: 0.1, 1000: 0.01}", self.values) from None
        for key, value in values.items():
            self._require_count("each key", key, least=0)
            self._require_number("value", value)
        if 0 not in values:
            raise self._refuse("a value for 0", self.values)
        object.__setattr__(self, "values", tuple(sorted(values.items())))

    def _at(self, i: int) -> float:
        return next(float(value) for key, value in reversed(dict(self.values).items()) if key <= i)


@dataclass(frozen=True)
class Polynomial(Schedule):
    """`start * (1 - i / length)**power`, and 0 from `length` on. `rising` makes it `1 + i / length`, as in SameDiff."""

    start: float
    length: int
    power: float = 1.0
    _: KW_ONLY
    rising: bool = False

    def _check(self) -> None:
        self._require_numbers("start", "power")
        self._require_count("length", self.length)

    def _at(self, i: int) -> float:
        if i >= self.length:
            return 0.0
        return float(self.start) * math.pow(1 + (i if self.rising else -i) / self.length, self.power)


@dataclass(frozen=True)
class Cosine(Schedule):
    """Half a cosine wave from `start` down to `end`, where it stays from `length` on."""

    start: float
    length: int
    end: float = 0.0

    def _check(self) -> None:
        self._require_numbers("start", "end")
        self._require_count("length", self.length)

    def _at(self, i: int) -> float:
        share = (1 + math.cos(math.pi * min(i / self.length, 1))) / 2
        return float(self.start) * share + float(self.end) * (1 - share)


@dataclass(frozen=True)
class Cycle(Schedule):
    """Straight from `start` up to `peak` and back, and then down by a factor `gamma` for each of the last `annealing`.

    All that takes `length`, and repeats.
    """

    start: float
    peak: float
    length: int
    annealing: int = 0
    gamma: float = 0.1

    def _check(self) -> None:
        self._require_numbers("start", "peak", "gamma")
        self._require_count("annealing", self.annealing, least=0)
        self._require_count("length", self.length, least=self.annealing + 2)

    def _at(self, i: int) -> float:
        position, slope_length = i % self.length, (self.length - self.annealing) // 2
        if position >= 2 * slope_length:
            # An odd length leaves one position over, which stays at `start`.
            return float(self.start) * math.pow(self.gamma, max(position - (self.length - self.annealing), 0))
        share = 1 - abs(position - slope_length) / slope_length
        return float(self.peak) * share + float(self.start) * (1 - share)


@dataclass(frozen=True)
class Warmup(Schedule):
    """`base`, a number or a schedule, times `(i + 1) / length` until that reaches 1. SameDiff calls it a ramp."""

    base: float | Schedule
    length: int

    def _check(self) -> None:
        if not isinstance(self.base, Schedule):
            self._require_numbers("base")
        self._require_count("length", self.length)

    def __call__(self, step: int, epoch: int = 0) -> float:
        return super().__call__(step, epoch) * value_at(self.base, step, epoch)

    def _at(self, i: int) -> float:
        return min((i + 1) / int(self.length), 1.0)
