import numpy as np
import scipy.special
from scipy.special import expit, log_softmax

from tests.nd4j.cases import case, finite_differences
from tests.ops.samples import f32, floats
from tests.ops.samples.sequences import beams, spellings

x, y, column = floats(3, 4), floats(3, 4, low=0.1, high=0.9), floats(3, 1, low=0.5, high=2)


def pair(name, judge, inputs, of=slice(None), **options):
    case(name, inputs, f32(judge(*inputs)), **options)
    case(f"{name}_grad", inputs, finite_differences(lambda *a: np.sum(judge(*a)), inputs, 1)[of], **options)


def weighted(name, losses, mode, *i_args, x=x, weights=column, **options):
    def judge(x, weights, y):
        each = losses(x, y) * weights
        spread = np.broadcast_to(weights, each.shape)
        return [each, each.sum(), each.sum() / spread.sum(), each.sum() / np.count_nonzero(spread)][mode]

    pair(name, judge, [x, weights, y], i_args=[mode, *i_args], **options)


def binary(p, y, epsilon=0):
    return -y * np.log(p + epsilon) - (1 - y) * np.log(1 - p + epsilon)


def pairwise(x, y):
    return (((x - y)[:, None] - (x - y)[..., None]) ** 2).sum((1, 2))[:, None] / 6


weighted("absolute_difference_loss", lambda x, y: abs(x - y), 0)
weighted("mean_sqerr_loss", lambda x, y: (x - y) ** 2, 2)
case("mean_sqerr_loss", [x, f32([[2], [0], [0]]), y], 2 * ((x - y)[0] ** 2).mean(), i_args=[3])
weighted("hinge_loss", lambda x, y: (1 - (2 * y - 1) * x).clip(0), 1)
weighted("huber_loss", lambda x, y: scipy.special.huber(0.7, x - y), 3, weights=f32([2]), t_args=[0.7])
weighted("log_loss", lambda p, y: binary(p, y, 0.01), 2, x=expit(x), t_args=[0.01])
weighted("log_poisson_loss", lambda x, y: np.exp(x) - x * y, 3)
weighted("cosine_distance_loss", lambda x, y: 1 - (x * y).sum(1, keepdims=True), 0, 1)
weighted("mean_pairwssqerr_loss", pairwise, 0)
weighted("sigm_cross_entropy_loss", lambda x, y: binary(expit(x), 0.8 * y + 0.1), 2, t_args=[0.2])
weighted(
    "softmax_cross_entropy_loss",
    lambda x, y: -((0.8 * y + 0.05) * log_softmax(x, 1)).sum(1),
    2,
    weights=column[:, 0],
    t_args=[0.2],
)
pair("softmax_cross_entropy_loss_with_logits", lambda x, y: -(y * log_softmax(x, 0)).sum(0), [x, y], i_args=[0])
pair(
    "sparse_softmax_cross_entropy_loss_with_logits",
    lambda y, x: -log_softmax(x, 1)[range(3), y],
    [np.array([3, 0, 1]), x],
    slice(1, 2),
)
case("weighted_cross_entropy_with_logits", [y, x, y[0]], -y * y[0] * np.log(expit(x)) - (1 - y) * np.log(expit(-x)))
case("l2_loss", [f32([3, 4])], f32(12.5))


def ctc(labels, logits, said, frames):
    return -np.log([spellings(logits[row, : frames[row]], 0)[tuple(labels[row, : said[row]])] for row in range(2)])


logits, frames = floats(2, 3, 3), np.array([3, 2])
pair("ctc_loss", ctc, [np.array([[1, 2], [2, 0]]), logits, np.array([2, 1]), frames], slice(1, 2), i_args=[0])
labels, counts, scores = beams(logits, frames, 2, 2)
case("ctc_beam", [logits, frames], (labels.clip(0), scores, counts), i_args=[2, 25, 2], b_args=[True])
case(
    "ctc_beam",
    [log_softmax(logits, -1) + 1, frames],
    (labels.clip(0), scores + f32([[3], [2]]), counts),
    i_args=[-1, 25, 2],
)
