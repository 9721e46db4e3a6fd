"""Keeps weights of few bits from flipping between two levels to the end of a run."""

from __future__ import annotations

import math
from collections.abc import Sequence

from unfreeze.callbacks import Callback, Run
from unfreeze.passes.quantized_weights import QuantizedWeight

_PULL, _EVERY = 0.16, 8
"""A pull takes about as long as a step of a small model, and so several steps share one."""
BOLDNESS = 3
"""How many times as fast a master is best trained, if it is damped."""


class Damping(Callback):
    """Every few steps, draws each master a little towards the middle of its level.

    One whose best value lies between two levels then stays with either, and the other weights can make up for that.
    """

    def __init__(self, weights: Sequence[QuantizedWeight], steps: int) -> None:
        self._weights, self._steps, self._done = weights, steps, 0

    def on_start(self, run: Run) -> None:
        self._done = run.trainer.steps

    def on_step(self, run: Run, loss: float) -> None:
        if run.trainer.steps % _EVERY or self._done == run.trainer.steps:  # a batch may only add to a gradient
            return
        self._done = run.trainer.steps
        # It grows through the run, as a share of a learning rate that falls by a cosine.
        progress = self._done / self._steps
        pull = _PULL * progress * (1 + math.cos(math.pi * progress)) / 2
        for weight in self._weights:
            master = weight.master
            assert master is not None
            master.value = master.value + pull * (weight.real_values() - master.value)
