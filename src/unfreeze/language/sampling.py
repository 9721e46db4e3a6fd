"""Picks the next token."""

from __future__ import annotations

import math

import numpy as np

from unfreeze._util.errors import DataError, EngineError
from unfreeze.core.dtypes import Array


class Sampler:
    def __init__(self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None) -> None:
        if not (isinstance(temperature, int | float | np.number) and 0 <= temperature < math.inf):
            raise DataError(f"expected temperature to be a number that is not negative, got {temperature!r}")
        if top_k is not None and not (isinstance(top_k, int | np.integer) and top_k >= 1):
            raise DataError(f"expected top_k to be a positive integer or None, got {top_k!r}")
        if top_p is not None and not (isinstance(top_p, int | float | np.number) and 0 < top_p <= 1):
            raise DataError(f"expected top_p to be above 0 and at most 1, or None, got {top_p!r}")
        self._temperature, self._top_k, self._top_p = temperature, top_k, top_p
        self._random = np.random.default_rng(seed)

    def __call__(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise EngineError(f"the model's logits hold {logits[best]}, so it has no next token")
        if not self._temperature:
            return best
        tokens = np.arange(len(logits))
        if self._top_k is not None and self._top_k < len(logits):
            tokens = np.argpartition(-logits, self._top_k)[: self._top_k]
        with np.errstate(over="ignore"):
            chances = np.exp((logits[tokens].astype(np.float64) - logits[best]) / self._temperature)
        chances /= chances.sum()
        if self._top_p is not None:
            # Rarer ones cannot add up to what is cut off, so they need no sorting.
            order = np.flatnonzero(chances >= (1 - self._top_p) / len(chances))
            order = order[np.argsort(-chances[order], kind="stable")]
            order = order[: np.searchsorted(np.cumsum(chances[order]), self._top_p) + 1]
            tokens, chances = tokens[order], chances[order] / chances[order].sum()
        return int(self._random.choice(tokens, p=chances))
