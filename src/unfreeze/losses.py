"""Losses. Like ops, they compute at once on arrays and add nodes on variables.

`weights` broadcast to the unreduced losses and multiply them. `reduction` is "none", "sum", "mean" (divided by the
total weight) or "nonzero_mean" (divided by the number of weights that are not 0, which is SameDiff's default).

A loss that takes logits and is given the result of its own softmax or sigmoid uses the logits behind that.
"""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

from unfreeze import ops
from unfreeze.ops import (
    binary_cross_entropy,
    cosine_distance_loss,
    ctc_loss,
    hinge_loss,
    huber_loss,
    l1_loss,
    l2_penalty,
    mse_loss,
    pairwise_mse_loss,
    poisson_loss,
)
from unfreeze.ops.nn.losses import Reduction, reduce_losses
from unfreeze.passes.scores import undone

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "contrastive_loss",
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


_Loss = TypeVar("_Loss", bound=Callable[..., Any])


def _on_logits(op: _Loss, activation: Literal["softmax", "sigmoid"]) -> _Loss:
    """`op` applies the activation itself, and a second one would give a plausible and wrong loss."""

    @functools.wraps(op, assigned=("__name__", "__qualname__", "__doc__"), updated=())
    def loss(logits: Any, *args: Any, **kwargs: Any) -> Any:
        return op(undone(logits, activation, kwargs.get("axis", -1)), *args, **kwargs)

    return cast(_Loss, loss)


binary_cross_entropy_with_logits = _on_logits(ops.binary_cross_entropy_with_logits, "sigmoid")
cross_entropy = _on_logits(ops.cross_entropy, "softmax")
soft_cross_entropy = _on_logits(ops.soft_cross_entropy, "softmax")

_FAR_BELOW = -1e9
"""A score whose exponential is 0, and which unlike -inf has no NaN in its gradient."""


def contrastive_loss(
    queries: Any,
    candidates: Any,
    matches: Any = None,
    weights: Any = None,
    *,
    scale: float = 20.0,
    reduction: Reduction = "mean",
) -> Any:
    """The cross-entropy of picking each query's match among all candidates, by `scale` times their dot product.

    `queries` are `(n, width)` and `candidates` `(m, width)`, usually unit vectors. Candidate `i` is the match of query
    `i`, and all others are wrong for it. Where a batch may hold a text twice, give `matches`: `(n, m)` booleans that
    mark every right candidate.
    """
    scores = ops.matmul(queries, ops.transpose(candidates))
    wide = scale * (ops.cast(scores, "float32") if scores.dtype.itemsize < 4 else scores)
    if matches is None:
        matches = ops.equal(ops.expand_dims(ops.iota(ops.size(wide, 0)), 1), ops.iota(ops.size(wide, 1)))
    losses = ops.logsumexp(wide, -1) - ops.logsumexp(ops.where(matches, wide, _FAR_BELOW), -1)
    return reduce_losses(losses, weights, reduction, scores)
