import itertools

import numpy as np
import scipy.spatial
import scipy.special

from tests.ops.samples import f32, floats, sample
from unfreeze import ops

x, y, p = floats(3, 4), floats(3, 4, low=0.1, high=0.9), floats(3, 4, low=0.1, high=0.9)
weights, rows = floats(3, 1, low=0.5, high=2), floats(3, low=0.5, high=2)
sample(ops.l1_loss, abs(x - y).mean(), x, y)
sample(ops.mse_loss, np.average((x - y) ** 2, weights=weights.repeat(4, 1)), x, y, weights)
sample(ops.mse_loss, f32(7), f32([1, 2, 3]), f32([0, 0, 0]), f32([2, 3, 0]), reduction="nonzero_mean", smooth=False)
sample(ops.mse_loss, f32(0), x, y, f32(0), smooth=False)
sample(ops.huber_loss, f32(scipy.special.huber(0.8, x - y) * weights), x, y, weights, delta=0.8, reduction="none")
sample(ops.hinge_loss, (1 - x * (2 * y.round() - 1)).clip(0).sum(), x, y.round(), reduction="sum")
pairs = f32([np.mean([(a - b) ** 2 for a, b in itertools.combinations(row, 2)]) for row in x - y])
sample(ops.pairwise_mse_loss, pairs, x, y, reduction="none")
sample(
    ops.cosine_distance_loss, f32(list(map(scipy.spatial.distance.cosine, x.T, y.T))), x, y, axis=0, reduction="none"
)
counts = 4 * y
stirling = np.where(counts > 1, counts * np.log(counts) - counts + np.log(2 * np.pi * counts) / 2, 0)
sample(ops.poisson_loss, (np.exp(x) - counts * x + stirling).mean(), x, counts, full=True)
sample(ops.binary_cross_entropy, -(y * np.log(p + 0.01) + (1 - y) * np.log(1.01 - p)).mean(), p, y, epsilon=0.01)
soft, chance = 0.8 * y + 0.1, scipy.special.expit(x)
expected = -(weights * (p[0] * soft * np.log(chance) + (1 - soft) * np.log(1 - chance))).sum()
sample(ops.binary_cross_entropy_with_logits, expected, x, y, weights, p[0], label_smoothing=0.2, reduction="sum")
scores = scipy.special.log_softmax(x, -1)
expected = np.average(-((0.8 * y + 0.05) * scores).sum(-1), weights=rows)
sample(ops.soft_cross_entropy, expected, x, y, rows, label_smoothing=0.2)
sample(ops.soft_cross_entropy, f32(0), f32([[2, -np.inf]]), f32([[1, 0]]), smooth=False)
sample(ops.l2_penalty, f32(12.5), f32([3, -4]))

labels, classes = np.array([2, -100, 0]), p[0]
total = -((0.9 * np.eye(4)[[2, 0]] + 0.025) * classes * scores[[0, 2]]).sum()
sample(
    ops.cross_entropy,
    f32(total / classes[[2, 0]].sum()),
    x,
    labels,
    None,
    classes,
    ignore_index=-100,
    label_smoothing=0.1,
)
sample(
    ops.cross_entropy,
    f32([-scores[0, 2], 0, -scores[2, 0]]) * rows,
    x,
    labels,
    rows,
    ignore_index=-100,
    reduction="none",
)
