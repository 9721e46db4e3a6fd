"""How quickly and for how long to train, where the user does not say."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from unfreeze import optim, schedules
from unfreeze.callbacks import Callback, Run
from unfreeze.finetune.settings import Settings

TINY, SMALL = 10**4, 10**5
"""Counts of weights."""
FINAL_SHARE = 0.1
"""Of a rate that falls."""
OPTIMIZERS: dict[str, Callable[[Any], optim.Optimizer]] = {
    "adamw": optim.AdamW,
    "adam": optim.Adam,
    "rmsprop": optim.RMSProp,
    "sgd": lambda rate: optim.SGD(rate, momentum=0.9),
}
_HEAD_RATE, _LONE_HEAD_RATE, _LORA_RATE = 1e-3, 5e-3, 5e-4
_LEAST_GAIN, _PATIENT_STEPS, _PATIENT_EPOCHS = 0.01, 100, 5


class Situation(NamedTuple):
    weights: int
    is_pretrained: bool
    is_fitted: bool
    """Whether the model knows the data already."""
    has_new_head: bool
    is_head_alone: bool
    head_steps: int
    """What a head on cached features can afford. 0 without a cache."""
    epoch_steps: int
    accumulate: int
    boldness: float
    """The task's factor on the gentle rates of a pretrained model."""


class Pace:
    def __init__(self, settings: Settings, case: Situation) -> None:
        self._kind = settings.optimizer
        if case.head_steps and not case.is_fitted:
            usual = 1e-2 if case.weights < TINY else _LONE_HEAD_RATE
        elif case.weights < SMALL and not case.is_fitted:
            usual = 1e-2 if case.weights < TINY else 3e-3
        else:
            usual = 5e-5 if case.is_pretrained and not case.is_head_alone else 1e-3
        if settings.lora:
            usual = max(usual, _LORA_RATE)
        factor = 10.0 if settings.optimizer == "sgd" else 1.0
        if case.is_pretrained and not (case.is_head_alone or settings.lora):
            factor *= case.boldness
        self.lr = factor * usual if settings.lr is None else settings.lr
        self.head_lr = max(self.lr, factor * _HEAD_RATE) if settings.lr is None and case.has_new_head else self.lr
        steps, fewest, most = (60, 3, 10) if case.is_pretrained else (1500, 5, 200)
        if case.head_steps:
            steps, fewest, most = case.head_steps, 20, 500
        usual_epochs = min(max(math.ceil(steps * case.accumulate / case.epoch_steps), fewest), most)
        self.epochs = settings.epochs or usual_epochs
        self.converges = bool(case.head_steps) and settings.epochs is None
        """Whether the run ends as soon as the loss has settled."""
        # The fall does not follow --epochs, so that a finished run can be extended.
        self.falls = settings.lr is None and (bool(case.head_steps) or not case.is_pretrained)
        self._fall_steps = math.ceil(usual_epochs * case.epoch_steps / case.accumulate)

    def rate(self, start: float) -> float | schedules.Schedule:
        return schedules.Cosine(start, self._fall_steps, FINAL_SHARE * start) if self.falls else start

    def of_head(self, unit: float) -> dict[str, Any]:
        """What is different for the weights of a new head, which are `unit` times as large as usual."""
        if unit == 1:
            return {} if self.head_lr == self.lr else {"lr": self.rate(self.head_lr)}
        own = {"lr": self.rate(self.head_lr * unit ** (2 if self._kind == "sgd" else 1))}
        return own | {"weight_decay": 0.0} if self._kind == "adamw" else own

    def optimizer(self) -> optim.Optimizer:
        return OPTIMIZERS[self._kind](self.rate(self.lr))


class UntilConverged(Callback):
    """Stops once the training loss has gained next to nothing for some epochs and steps."""

    def __init__(self, guessing_loss: float) -> None:
        self._negligible = 1e-3 * guessing_loss

    def on_epoch(self, run: Run, scores: Mapping[str, float]) -> None:
        state, trainer, loss = run.state(self), run.trainer, scores["loss"]
        if "loss" not in state or state["loss"] - loss > max(_LEAST_GAIN * loss, self._negligible):
            state.update(loss=loss, epoch=trainer.epochs, step=trainer.steps)
        elif trainer.epochs - state["epoch"] >= _PATIENT_EPOCHS and trainer.steps - state["step"] >= _PATIENT_STEPS:
            run.stop()
