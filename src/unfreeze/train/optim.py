"""Optimisers, with PyTorch's formulas and defaults. Each holds settings only; its state belongs to the trainer."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

from unfreeze import ops
from unfreeze.core.errors import TrainingError
from unfreeze.core.variable import Variable

__all__ = ["SGD", "AdamW", "Optimizer"]


class Optimizer(ABC):
    """The base of the optimisers here. It is not meant to be subclassed elsewhere."""

    @abstractmethod
    def _slots(self) -> tuple[str, ...]:
        """The tensors kept for each parameter. They start as zeros."""

    @abstractmethod
    def _scalars(self, step: int) -> dict[str, float]:
        """The numbers for update `step`, from 1. They are fed, so they can change without a new compilation."""

    @abstractmethod
    def _update(
        self, weight: Variable, gradient: Variable, state: Mapping[str, Variable], scalars: Mapping[str, Variable]
    ) -> tuple[Variable, dict[str, Variable]]:
        """The new weight and the new state."""

    def _require(self, name: str, value: Any, below: float = math.inf) -> None:
        if not (isinstance(value, Real) and 0 <= float(value) < below):
            raise TrainingError(f"{type(self).__name__}: expected 0 <= {name} < {below}, got {value!r}")


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum. `weight_decay` is added to the gradient."""

    lr: float = 1e-3
    momentum: float = 0.0
    _: KW_ONLY
    dampening: float = 0.0
    weight_decay: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        for name in ("lr", "momentum", "dampening", "weight_decay"):
            self._require(name, getattr(self, name))
        if self.nesterov and (not self.momentum or self.dampening):
            raise TrainingError("SGD: expected a momentum and no dampening with nesterov")

    def _slots(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _scalars(self, step: int) -> dict[str, float]:
        share = 1 if step == 1 else 1 - self.dampening
        return {"lr": self.lr, "momentum": self.momentum, "share": share, "decay": self.weight_decay}

    def _update(
        self, weight: Variable, gradient: Variable, state: Mapping[str, Variable], scalars: Mapping[str, Variable]
    ) -> tuple[Variable, dict[str, Variable]]:
        direction = gradient + scalars["decay"] * weight if self.weight_decay else gradient
        if not self.momentum:
            return weight - scalars["lr"] * direction, {}
        velocity = scalars["momentum"] * state["velocity"] + scalars["share"] * direction
        direction = direction + scalars["momentum"] * velocity if self.nesterov else velocity
        return weight - scalars["lr"] * direction, {"velocity": velocity}


@dataclass(frozen=True)
class AdamW(Optimizer):
    """Adam with decoupled weight decay."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 1e-2

    def __post_init__(self) -> None:
        for name in ("lr", "eps", "weight_decay"):
            self._require(name, getattr(self, name))
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise TrainingError(f"AdamW: expected betas to be a pair, got {self.betas!r}")
        for beta in self.betas:
            self._require("beta", beta, below=1)

    def _slots(self) -> tuple[str, ...]:
        return "mean", "mean_square"

    def _scalars(self, step: int) -> dict[str, float]:
        first, second = self.betas
        return {
            "kept": 1 - self.lr * self.weight_decay,
            "step_size": self.lr / (1 - first**step),
            "correction": 1 / math.sqrt(1 - second**step),
        }

    def _update(
        self, weight: Variable, gradient: Variable, state: Mapping[str, Variable], scalars: Mapping[str, Variable]
    ) -> tuple[Variable, dict[str, Variable]]:
        first, second = self.betas
        mean = first * state["mean"] + (1 - first) * gradient
        mean_square = second * state["mean_square"] + (1 - second) * gradient * gradient
        move = scalars["step_size"] * mean / (ops.sqrt(mean_square) * scalars["correction"] + self.eps)
        return scalars["kept"] * weight - move, {"mean": mean, "mean_square": mean_square}
