"""Losses. Each works out a loss for each element or example, multiplies by `weights`, and reduces.

The reductions are "none", "sum", "mean" (divided by the total weight) and "nonzero_mean" (divided by the number of
weights that are not 0). A mean over no weight at all is 0.
"""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal, TypeAlias

from unfreeze._util.errors import OpError
from unfreeze.core import assumptions
from unfreeze.core.op import composite
from unfreeze.core.schema import Float, Indices, Role, Tensor
from unfreeze.core.variable import rank, sizes_of, type_of
from unfreeze.ops._precision import restored, widened
from unfreeze.ops.elementwise.activations import log_softmax, relu, softplus
from unfreeze.ops.elementwise.arithmetic import maximum
from unfreeze.ops.elementwise.logic import equal, not_equal, where
from unfreeze.ops.elementwise.transcendental import exp, log, rsqrt
from unfreeze.ops.indexing.indexing import check_indices, require_shape, take
from unfreeze.ops.reductions import reductions
from unfreeze.ops.shapes.creation import cast, iota, shape, size, zeros_like
from unfreeze.ops.shapes.shapes import broadcast_to, expand_dims

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cosine_distance_loss",
    "cross_entropy",
    "hinge_loss",
    "huber_loss",
    "l1_loss",
    "l2_penalty",
    "mse_loss",
    "pairwise_mse_loss",
    "poisson_loss",
    "soft_cross_entropy",
]

Given: TypeAlias = Annotated[Any, Role("f", learned=False)]
"""Targets and the weights of examples, which training must not move."""
Reduction: TypeAlias = Literal["mean", "nonzero_mean", "sum", "none"]


def _ratio(total: Tensor, count: Tensor) -> Tensor:
    nothing = equal(count, 0)
    return where(nothing, 0, total / where(nothing, 1, count))


def _reduce_weighted(weighted: Tensor, weights: Tensor, reduction: Reduction) -> Tensor:
    if reduction in ("none", "sum"):
        return weighted if reduction == "none" else reductions.sum(weighted)
    counted = weights if reduction == "mean" else cast(not_equal(weights, 0), weights.dtype)
    return restored(_ratio(reductions.sum(widened(weighted)), reductions.sum(widened(counted))), weighted)


def reduce_losses(losses: Tensor, weights: Tensor | None, reduction: Reduction, like: Tensor) -> Tensor:
    """The result has the dtype of `like`, which may be narrower than that of `losses`."""
    losses = widened(losses)
    if weights is not None:
        weights = broadcast_to(widened(weights), shape(losses))
        losses = _reduce_weighted(losses * weights, weights, reduction)
    elif reduction != "none":
        losses = reductions.sum(losses) if reduction == "sum" else reductions.mean(losses)
    return restored(losses, like)


def _require_alike(predictions: Tensor, targets: Tensor) -> None:
    """Broadcasting (n, 1) against (n,) would give a plausible and wrong loss."""
    require_shape(type_of(predictions), sizes_of(targets), "the predictions and targets")


def _error(predictions: Tensor, targets: Tensor) -> Tensor:
    _require_alike(predictions, targets)
    return widened(predictions) - widened(targets)


def _require_share(label_smoothing: float) -> None:
    if not 0 <= label_smoothing <= 1:
        raise OpError(f"expected label_smoothing from 0 to 1, got {label_smoothing}")


@composite()
def l1_loss(
    predictions: Float, targets: Given, weights: Given | None = None, *, reduction: Reduction = "mean"
) -> Tensor:
    """The absolute error."""
    return reduce_losses(abs(_error(predictions, targets)), weights, reduction, predictions)


@composite()
def mse_loss(
    predictions: Float, targets: Given, weights: Given | None = None, *, reduction: Reduction = "mean"
) -> Tensor:
    """The squared error.

    In every loss, `weights` broadcast to the unreduced losses and multiply them. "mean" then divides by the total
    weight, and "nonzero_mean" by the number of weights that are not 0; if that is 0, so is the loss.
    """
    error = _error(predictions, targets)
    return reduce_losses(error * error, weights, reduction, predictions)


@composite()
def huber_loss(
    predictions: Float,
    targets: Given,
    weights: Given | None = None,
    *,
    delta: float = 1.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """Half the squared error up to an error of `delta`, and its tangent beyond."""
    if delta <= 0:
        raise OpError(f"expected a delta above 0, got {delta}")
    error = _error(predictions, targets)
    far = abs(error) > delta
    near = where(far, 0, error)
    return reduce_losses(where(far, (abs(error) - delta / 2) * delta, near * near / 2), weights, reduction, predictions)


@composite()
def pairwise_mse_loss(
    predictions: Float, targets: Given, weights: Given | None = None, *, reduction: Reduction = "mean"
) -> Tensor:
    """For each row (the last axis), the mean squared error of the differences between its pairs of elements."""
    error = _error(predictions, targets)
    centred = error - reductions.mean(error, -1, keepdims=True)
    variance = _ratio(reductions.sum(centred * centred, -1), cast(size(error, -1) - 1, error.dtype))
    return reduce_losses(2 * variance, weights, reduction, predictions)


@composite()
def cosine_distance_loss(
    predictions: Float,
    targets: Given,
    weights: Given | None = None,
    *,
    axis: int = -1,
    normalize: bool = True,
    reduction: Reduction = "mean",
) -> Tensor:
    """1 less the cosine of the angle between vectors along `axis`. Without `normalize`, they must have length 1."""
    _require_alike(predictions, targets)
    a, b = widened(predictions), widened(targets)
    if normalize:
        a, b = (x * rsqrt(maximum(reductions.sum(x * x, axis, keepdims=True), 1e-16)) for x in (a, b))
    return reduce_losses(1 - reductions.sum(a * b, axis), weights, reduction, predictions)


@composite()
def hinge_loss(logits: Float, targets: Given, weights: Given | None = None, *, reduction: Reduction = "mean") -> Tensor:
    """`relu(1 - logits)` where the target is 1, and `relu(1 + logits)` where it is 0."""
    _require_alike(logits, targets)
    return reduce_losses(relu(1 - (2 * targets - 1) * logits), weights, reduction, logits)


@composite()
def poisson_loss(
    log_rates: Float, targets: Given, weights: Given | None = None, *, full: bool = False, reduction: Reduction = "mean"
) -> Tensor:
    """`exp(log_rates) - targets * log_rates`. `full` adds Stirling's `log(targets!)` for targets above 1."""
    _require_alike(log_rates, targets)
    logs, targets = widened(log_rates), widened(targets)
    losses = exp(logs) - targets * logs
    if full:
        counts = where(targets > 1, targets, 1)
        losses = losses + where(targets > 1, (counts + 0.5) * log(counts) - counts + math.log(2 * math.pi) / 2, 0)
    return reduce_losses(losses, weights, reduction, log_rates)


@composite()
def binary_cross_entropy(
    probabilities: Float,
    targets: Given,
    weights: Given | None = None,
    *,
    epsilon: float = 1e-7,
    reduction: Reduction = "mean",
) -> Tensor:
    """`-targets * log(p + epsilon) - (1 - targets) * log(1 - p + epsilon)`. Where you have logits, use those."""
    _require_alike(probabilities, targets)
    p, y = widened(probabilities), widened(targets)
    losses = -(y * log(p + epsilon) + (1 - y) * log(1 - p + epsilon))
    return reduce_losses(losses, weights, reduction, probabilities)


@composite()
def binary_cross_entropy_with_logits(
    logits: Float,
    targets: Given,
    weights: Given | None = None,
    positive_weights: Given | None = None,
    *,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """The cross-entropy of `sigmoid(logits)`, exact at any size. `positive_weights` scale the term for target 1."""
    _require_alike(logits, targets)
    _require_share(label_smoothing)
    if label_smoothing:
        targets = targets * (1 - label_smoothing) + label_smoothing / 2
    positive = targets if positive_weights is None else targets * broadcast_to(positive_weights, shape(targets))
    return reduce_losses(positive * softplus(-logits) + (1 - targets) * softplus(logits), weights, reduction, logits)


@composite()
def soft_cross_entropy(
    logits: Float,
    targets: Given,
    weights: Given | None = None,
    *,
    axis: int = -1,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """The cross-entropy of `softmax(logits, axis)` against probabilities, such as one-hot rows."""
    _require_alike(logits, targets)
    _require_share(label_smoothing)
    scores, targets = log_softmax(widened(logits), axis), widened(targets)
    if label_smoothing:
        targets = targets * (1 - label_smoothing) + label_smoothing / cast(size(targets, axis), targets.dtype)
    ruled_out = equal(targets, 0) & equal(scores, -math.inf)
    return reduce_losses(-reductions.sum(targets * where(ruled_out, 0, scores), axis), weights, reduction, logits)


@composite()
def cross_entropy(
    logits: Float,
    labels: Indices,
    weights: Given | None = None,
    class_weights: Given | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """`-log_softmax(logits)` at each label. Classes run along the last axis; a label outside them is an error.

    The weight of an example is its entry of `weights` times its label's entry of `class_weights`, and 0 if the label
    is `ignore_index`. `label_smoothing` spreads that share of each label evenly over all classes.
    """
    _require_share(label_smoothing)
    return _class_loss(logits, labels, weights, class_weights, ignore_index, label_smoothing, reduction)


@composite()
def nll_loss(
    log_probabilities: Float,
    labels: Indices,
    class_weights: Given | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`cross_entropy` of scores that are taken as they are."""
    return _class_loss(log_probabilities, labels, None, class_weights, ignore_index, 0, reduction, normalized=True)


def _class_loss(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    class_weights: Tensor | None,
    ignore_index: int | None,
    label_smoothing: float,
    reduction: Reduction,
    normalized: bool = False,
) -> Tensor:
    assumptions.require_equal(rank(labels) + 1, rank(logits), "the rank of labels plus 1 and that of logits")
    for axis, (ours, theirs) in enumerate(zip(sizes_of(labels), sizes_of(logits), strict=False)):
        assumptions.require_equal(ours, theirs, f"the sizes of axis {axis} of labels and logits")
    kept = None
    if ignore_index is not None:
        kept = not_equal(cast(labels, "int64"), ignore_index)
        labels, logits = where(kept, labels, 0), where(expand_dims(kept, -1), logits, 0)
    labels = cast(check_indices(labels, logits, -1), "int64")
    scores = logits if normalized else log_softmax(logits)
    if class_weights is not None:
        assumptions.require_equal(rank(class_weights), 1, "the rank of class_weights and 1")
        assumptions.require_equal(sizes_of(class_weights)[0], sizes_of(logits)[-1], "the numbers of classes")
        scores = scores * class_weights
    losses = -reductions.sum(where(equal(expand_dims(labels, -1), iota(size(logits, -1))), scores, 0), axis=-1)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) - reductions.mean(scores, -1) * label_smoothing
    if kept is not None:
        weights = where(kept, 1 if weights is None else broadcast_to(weights, shape(losses)), zeros_like(losses))
    if class_weights is None:
        return reduce_losses(losses, weights, reduction, logits)
    shares = take(class_weights, labels)
    if weights is not None:
        weights = broadcast_to(weights, shape(losses))
        losses, shares = losses * weights, shares * weights
    return _reduce_weighted(losses, shares, reduction)


@composite()
def l2_penalty(x: Float) -> Tensor:
    """Half the sum of squares, which SameDiff and TensorFlow call the L2 loss."""
    wide = widened(x)
    return restored(reductions.sum(wide * wide) / 2, x)
