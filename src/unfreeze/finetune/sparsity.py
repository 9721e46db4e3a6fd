"""Keeps the zeros of a pruned model at zero."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from unfreeze import ops
from unfreeze.api.graph import Graph, data_of
from unfreeze.core.variable import Variable
from unfreeze.finetune.data.examples import Say

_PRUNED_SHARE = 0.1
"""A matrix with fewer zeros may have them by chance."""


def _zero_shares(graph: Graph, new: Collection[Variable]) -> dict[Variable, float]:
    """A tensor of nothing but zeros was not pruned: it was never trained."""
    shares = {item: float(np.mean(item.value == 0)) for item in graph.parameters.values() if item not in new}
    return {item: share for item, share in shares.items() if 0 < share < 1}


def warn_if_pruned(graph: Graph, new: Collection[Variable], say: Say) -> None:
    shares = {item: share for item, share in _zero_shares(graph, new).items() if len(item.shape or ()) > 1}
    if shares and shares[sparsest := max(shares, key=shares.__getitem__)] >= _PRUNED_SHARE:
        say(
            f"Warning: the model looks pruned, as {shares[sparsest]:.0%} of {sparsest.name!r} is zero. "
            "Training fills the zeros in; --keep-sparse keeps them."
        )


def mask_zeros(graph: Graph, new: Collection[Variable], say: Say) -> dict[Variable, Variable]:
    """Hides them from the gradient, so that no optimiser moves them. Returns the weight behind each masked one."""
    masked, count = {}, 0
    for weight in _zero_shares(graph, new):
        kept = weight.value != 0
        graph.replace(weight, stand_in := ops.where(data_of(graph).literal(kept), weight, 0))
        masked[stand_in], count = weight, count + int((~kept).sum())
    say(f"{count:,} weights are zero, and stay so." + " The new head is dense." * bool(new))
    return masked


def unmask(graph: Graph, masked: dict[Variable, Variable]) -> None:
    for stand_in, weight in masked.items():
        graph.replace(stand_in, weight)
