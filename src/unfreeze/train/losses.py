"""Losses. Like ops, they compute at once on arrays and add nodes on variables.

`weights` broadcast to the unreduced losses and multiply them. `reduction` is "none", "sum", "mean" (divided by the
total weight) or "nonzero_mean" (divided by the number of weights that are not 0, which is SameDiff's default).
"""

from unfreeze.ops import (
    binary_cross_entropy,
    binary_cross_entropy_with_logits,
    cosine_distance_loss,
    cross_entropy,
    ctc_loss,
    hinge_loss,
    huber_loss,
    l1_loss,
    l2_penalty,
    mse_loss,
    pairwise_mse_loss,
    poisson_loss,
    soft_cross_entropy,
)

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_distance_loss",
    "cross_entropy",
    "ctc_loss",
    "hinge_loss",
    "huber_loss",
    "l1_loss",
    "l2_penalty",
    "mse_loss",
    "pairwise_mse_loss",
    "poisson_loss",
    "soft_cross_entropy",
]
