"""Optimisers, with PyTorch's formulas and defaults. Each holds settings only; its state belongs to the trainer."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple, TypeAlias

from unfreeze import ops
from unfreeze._util.configurable import Configurable
from unfreeze._util.errors import TrainingError
from unfreeze.core.variable import Variable
from unfreeze.schedules import Schedule, value_at

__all__ = [
    "SGD",
    "AMSGrad",
    "AdaBelief",
    "AdaDelta",
    "AdaGrad",
    "AdaMax",
    "Adam",
    "AdamW",
    "Nadam",
    "Optimizer",
    "RMSProp",
]

_Named: TypeAlias = Mapping[str, Variable]
_Move: TypeAlias = tuple[Variable, dict[str, Variable]]
_DecayMode: TypeAlias = Literal["coupled", "decoupled", "unscaled"]


@dataclass(frozen=True)
class Optimizer(Configurable, ABC):
    """The base of the optimisers here. It is not meant to be subclassed elsewhere.

    `l1 * sign(w)` and `l2 * w` are added to the gradient. So is `weight_decay * w` if `decay_mode` is "coupled";
    "decoupled" takes `lr * weight_decay * w` off the weight instead, and "unscaled" takes `weight_decay * w`.
    `variant="samediff"` or "keras" picks that formula where it differs from PyTorch's, but not its defaults.
    """

    lr: float | Schedule = 1e-3
    _: KW_ONLY
    l1: float | Schedule = 0.0
    l2: float | Schedule = 0.0
    weight_decay: float | Schedule = 0.0
    decay_mode: _DecayMode = "coupled"
    variant: Literal["pytorch", "samediff", "keras"] = "pytorch"

    def __post_init__(self) -> None:
        self._require_rates("lr", "l1", "l2", "weight_decay")
        self._require_choice("decay_mode", "coupled", "decoupled", "unscaled")
        self._require_choice("variant", "pytorch", "samediff", "keras")
        self._check()

    def _require_rates(self, *names: str) -> None:
        self._require_numbers(*(name for name in names if not isinstance(getattr(self, name), Schedule)))

    @abstractmethod
    def _check(self) -> None: ...

    @abstractmethod
    def _slots(self) -> dict[str, float]:
        """The tensors kept for each parameter, and what they are filled with at first."""

    def _factors(self, lr: float, step: int, epoch: int) -> dict[str, float]:
        """The numbers that `_move` needs."""
        return {"lr": lr}

    @abstractmethod
    def _move(self, gradient: Variable, state: _Named, scalars: _Named) -> _Move:
        """What to subtract from the weight, and the new state."""

    def _scalars(self, step: int, epoch: int) -> dict[str, float]:
        """The numbers for the update that follows `step` others. They are fed, so a change compiles nothing."""
        lr = value_at(self.lr, step, epoch)
        scalars = self._factors(lr, step, epoch)
        if self.l1:
            scalars["l1"] = value_at(self.l1, step, epoch)
        if self.l2:
            scalars["l2"] = value_at(self.l2, step, epoch)
        if self.weight_decay:
            decay = value_at(self.weight_decay, step, epoch)
            if self.decay_mode == "coupled":
                scalars["l2"] = scalars.get("l2", 0) + decay
            else:
                scalars["kept"] = 1 - (lr * decay if self.decay_mode == "decoupled" else decay)
        return scalars

    def _update(self, weight: Variable, gradient: Variable, state: _Named, scalars: _Named) -> _Move:
        """The new weight and the new state."""
        if "l1" in scalars:
            gradient = gradient + scalars["l1"] * ops.sign(weight)
        if "l2" in scalars:
            gradient = gradient + scalars["l2"] * weight
        move, new_state = self._move(gradient, state, scalars)
        return (scalars["kept"] * weight if "kept" in scalars else weight) - move, new_state


class Rule(NamedTuple):
    """What a step needs of an optimiser."""

    slots: Callable[[], dict[str, float]]
    scalars: Callable[[int, int], dict[str, float]]
    update: Callable[[Variable, Variable, _Named, _Named], _Move]


def rule_of(optimizer: Optimizer) -> Rule:
    return Rule(optimizer._slots, optimizer._scalars, optimizer._update)  # noqa: SLF001


def _root(square: Variable, eps: float, variant: str) -> Variable:
    root: Variable = ops.sqrt(square + float(eps)) if variant == "keras" else ops.sqrt(square) + float(eps)
    return root


def _average(old: Variable, new: Variable, decay: float) -> Variable:
    return float(decay) * old + (1 - float(decay)) * new


@dataclass(frozen=True)
class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    SameDiff's velocity sums moves and not gradients, which matters once the learning rate changes.
    """

    momentum: float | Schedule = 0.0
    _: KW_ONLY
    dampening: float = 0.0
    nesterov: bool = False

    def _check(self) -> None:
        self._require_rates("momentum")
        self._require_numbers("dampening")
        if self.nesterov and (not self.momentum or self.dampening):
            raise TrainingError("SGD: expected a momentum and no dampening with nesterov")

    def _slots(self) -> dict[str, float]:
        return {"velocity": 0} if self.momentum else {}

    def _factors(self, lr: float, step: int, epoch: int) -> dict[str, float]:
        if not self.momentum:
            return {"lr": lr}
        return {"lr": lr, "momentum": value_at(self.momentum, step, epoch), "share": 1 - self.dampening if step else 1}

    def _move(self, gradient: Variable, state: _Named, scalars: _Named) -> _Move:
        if not self.momentum:
            return scalars["lr"] * gradient, {}
        push = -scalars["lr"] * gradient if self.variant != "pytorch" else gradient
        velocity = scalars["momentum"] * state["velocity"] + scalars["share"] * push
        direction = push + scalars["momentum"] * velocity if self.nesterov else velocity
        return -direction if self.variant != "pytorch" else scalars["lr"] * direction, {"velocity": velocity}


@dataclass(frozen=True)
class Adam(Optimizer):
    """Running means of the gradient and its square. SameDiff adds `eps` before it corrects their bias."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def _check(self) -> None:
        self._require_numbers("eps")
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise self._refuse("betas to be a pair", self.betas)
        for beta in self.betas:
            self._require_number("beta", beta, below=1)
        object.__setattr__(self, "betas", tuple(map(float, self.betas)))

    def _slots(self) -> dict[str, float]:
        return {"mean": 0, "mean_square": 0}

    def _factors(self, lr: float, step: int, epoch: int) -> dict[str, float]:
        first, second = self.betas
        size, root = lr / (1 - first ** (step + 1)), math.sqrt(1 - second ** (step + 1))
        if self.variant != "pytorch":
            return {"step_size": size * root, "correction": 1}
        return {"step_size": size, "correction": 1 / root}

    def _means(self, gradient: Variable, state: _Named) -> dict[str, Variable]:
        return {
            "mean": _average(state["mean"], gradient, self.betas[0]),
            "mean_square": _average(state["mean_square"], gradient * gradient, self.betas[1]),
        }

    def _spread(self, mean_square: Variable, scalars: _Named) -> Variable:
        root: Variable = ops.sqrt(mean_square)
        return root * scalars["correction"] + float(self.eps)

    def _move(self, gradient: Variable, state: _Named, scalars: _Named) -> _Move:
        new = self._means(gradient, state)
        return scalars["step_size"] * new["mean"] / self._spread(new["mean_square"], scalars), new


@dataclass(frozen=True)
class AdamW(Adam):
    """Adam with decoupled weight decay."""

    _: KW_ONLY
    weight_decay: float | Schedule = 1e-2
    decay_mode: _DecayMode = "decoupled"


@dataclass(frozen=True)
class AMSGrad(Adam):
    """Adam that divides by the largest mean square so far: PyTorch's `Adam(amsgrad=True)`."""

    def _slots(self) -> dict[str, float]:
        return {"mean": 0, "mean_square": 0, "peak": 0}

    def _move(self, gradient: Variable, state: _Named, scalars: _Named) -> _Move:
        new = self._means(gradient, state)
        new["peak"] = ops.maximum(state["peak"], new["mean_square"])
        return scalars["step_size"] * new["mean"] / self._spread(new["peak"], scalars), new


@dataclass(frozen=True)
class AdaBelief(Adam):
    """Adam over the gradient's distance from its running mean (Zhuang et al., 2020). PyTorch does not have it."""

    eps: float = 1e-16

    def _means(self, gradient: Variable, state: _Named) -> dict[str, Variable]:
        mean = _average(state["mean"], gradient, self.betas[0])
        surprise = gradient - mean
        spread = _average(state["mean_square"], surprise * surprise, self.betas[1])
        return {"mean": mean, "mean_square": spread + float(self.eps)}


@dataclass(frozen=True)
class AdaMax(Adam):
    """Adam with the infinity norm. SameDiff ignores `eps`."""

    lr: float | Schedule = 2e-3

    def _slots(self) -> dict[str, float]:
        return {"mean": 0, "peak": 0}

    def _factors(self, lr: float, step: int, epoch: int) -> dict[str, float]:
        return {"step_size": lr / (1 - self.betas[0] ** (step + 1))}

    def _move(self, gradient: Variable, state: _Named, scalars: _Named) -> _Move:
        mean, faded = _average(state["mean"], gradient, self.betas[0]), self.betas[1] * state["peak"]
        if self.variant == "samediff":
            peak = ops.maximum(faded, abs(gradient)) + 1e-32
        else:
            peak = ops.maximum(faded, abs(gradient) + float(self.eps))
        return scalars["step_size"] * mean / peak, {"mean": mean, "peak": peak}


@dataclass(frozen=True)
class Nadam(Adam):
    """Adam with Nesterov momentum. SameDiff has no `momentum_decay`, and does not correct the mean square's bias."""

    lr: float | Schedule = 2e-3
    _: KW_ONLY
    momentum_decay: float = 4e-3

    def _check(self) -> None:
        super()._check()
        self._require_numbers("momentum_decay")

    def _momentum(self, step: int) -> float:
        return self.betas[0] * (1 - 0.5 * math.pow(0.96, (step + 1) * float(self.momentum_decay)))

    def _factors(self, lr: float, step: int, epoch: int) -> dict[str, float]:
        first, second = self.betas
        if self.variant == "samediff":
            size = lr / (1 - first ** (step + 1))
            return {"of_gradient": size * (1 - first), "of_mean": size * first, "correction": 1}
        product = 1.0
        for earlier in range(step + 1):
            product *= self._momentum(earlier)
            if 1 - product == 1:  # after some fifty steps
                break
        now, upcoming = self._momentum(step), self._momentum(step + 1)
        return {
            "of_gradient": lr * (1 - now) / (1 - product),
            "of_mean": lr * upcoming / (1 - product * upcoming),
            "correction": 1 / math.sqrt(1 - second ** (step + 1)),
        }

    def _move(self, gradient: Variable, state: _Named, scalars: _Named) -> _Move:
        new = self._means(gradient, state)
        direction = scalars["of_gradient"] * gradient + scalars["of_mean"] * new["mean"]
        return direction / self._spread(new["mean_square"], scalars), new


@dataclass(frozen=True)
class AdaGrad(Optimizer):
    """Divides by the root of the sum of all squared gradients. SameDiff starts that sum at `eps`."""

    lr: float | Schedule = 1e-2
    _: KW_ONLY
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def _check(self) -> None:
        self._require_numbers("lr_decay", "initial_accumulator_value", "eps")

    def _slots(self) -> dict[str, float]:
        return {"sum_square": self.initial_accumulator_value + (self.eps if self.variant == "samediff" else 0)}

    def _factors(self, lr: float, step: int, epoch: int) -> dict[str, float]:
        return {"lr": lr / (1 + step * float(self.lr_decay))}

    def _move(self, gradient: Variable, state: _Named, scalars: _Named) -> _Move:
        total = state["sum_square"] + gradient * gradient
        return scalars["lr"] * gradient / _root(total, self.eps, self.variant), {"sum_square": total}


@dataclass(frozen=True)
class RMSProp(Optimizer):
    """Divides by the root of a running mean square, or variance if `centered`. SameDiff starts that mean at `eps`."""

    lr: float | Schedule = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    _: KW_ONLY
    momentum: float = 0.0
    centered: bool = False

    def _check(self) -> None:
        self._require_numbers("alpha", below=1)
        self._require_numbers("eps", "momentum")

    def _slots(self) -> dict[str, float]:
        extras = {name: 0.0 for name, kept in (("mean", self.centered), ("velocity", self.momentum)) if kept}
        return {"mean_square": self.eps if self.variant == "samediff" else 0, **extras}

    def _move(self, gradient: Variable, state: _Named, scalars: _Named) -> _Move:
        spread = _average(state["mean_square"], gradient * gradient, self.alpha)
        new = {"mean_square": spread}
        if self.centered:
            new["mean"] = _average(state["mean"], gradient, self.alpha)
            spread = ops.maximum(spread - new["mean"] * new["mean"], 0)  # rounding can take it below 0
        direction = gradient / _root(spread, self.eps, self.variant)
        if self.momentum:
            direction = new["velocity"] = float(self.momentum) * state["velocity"] + direction
        return scalars["lr"] * direction, new


@dataclass(frozen=True)
class AdaDelta(Optimizer):
    """Scales the gradient by the ratio of recent moves to recent gradients."""

    lr: float | Schedule = 1.0
    rho: float = 0.9
    eps: float = 1e-6

    def _check(self) -> None:
        self._require_numbers("rho", below=1)
        self._require_numbers("eps")

    def _slots(self) -> dict[str, float]:
        return {"mean_square": 0, "move_square": 0}

    def _move(self, gradient: Variable, state: _Named, scalars: _Named) -> _Move:
        mean_square, eps = _average(state["mean_square"], gradient * gradient, self.rho), float(self.eps)
        move = gradient * ops.sqrt(state["move_square"] + eps) / ops.sqrt(mean_square + eps)
        move_square = _average(state["move_square"], move * move, self.rho)
        return scalars["lr"] * move, {"mean_square": mean_square, "move_square": move_square}
