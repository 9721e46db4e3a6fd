import numpy as np
import scipy.signal
import scipy.special
import scipy.stats

from tests.ops.samples import f32, floats, integers, sample
from unfreeze import ops
from unfreeze.ops.nn.windows import overlap_add, windows

sample(ops.crelu, lambda x: np.concatenate([x.clip(0), (-x).clip(0)], -1), floats(2, 5))
sample(ops.crelu, f32([2, 0, 0, np.nan, 0, 3, 0, np.nan]), f32([2, -3, 0, np.nan]), smooth=False)
for op, judge in [(ops.softmax, scipy.special.softmax), (ops.log_softmax, scipy.special.log_softmax)]:
    sample(op, judge, floats(2, 3, 19), axis=-1)
    sample(op, judge, floats(3, 4, 2), axis=(0, 1))
    sample(op, judge, f32([[1000, 999, -np.inf]]), axis=1, smooth=False)


def layer_norm(x, scale, bias, axis, epsilon):
    axes = tuple(range(axis % x.ndim, x.ndim))
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon) * scale + bias


sample(ops.layer_norm, layer_norm, floats(2, 3, 17), floats(17), floats(17), axis=-1, epsilon=1e-2)
sample(ops.layer_norm, lambda x, **_: scipy.stats.zscore(x, axis=(1, 2)), floats(2, 3, 4), axis=1, epsilon=0)


def batch_norm(x, scale, bias, mean, variance):
    return ((x.T - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5) * scale[:, None] + bias[:, None]).T


sample(ops.batch_norm, batch_norm, floats(2, 3, 4), floats(3), floats(3), floats(3), floats(3, low=1, high=2))


def cross_entropy(logits, labels, reduction="mean"):
    losses = scipy.special.logsumexp(logits, -1) - np.take_along_axis(logits, labels[..., None], -1)[..., 0]
    return {"mean": np.mean, "sum": np.sum, "none": np.asarray}[reduction](losses)


sample(ops.cross_entropy, cross_entropy, floats(4, 5), integers(4, low=0, high=5))
sample(ops.cross_entropy, cross_entropy, floats(2, 3, 4), integers(2, 3, low=0, high=4), reduction="none")
sample(ops.cross_entropy, cross_entropy, f32([[1, -np.inf]]), np.array([0]), reduction="sum", smooth=False)


def _valid_correlation(x, kernel):
    """In one dtype: with two, SciPy casts its uninitialised result, and warns if that happens to hold a NaN."""
    return scipy.signal.correlate(x.astype(np.float64), kernel.astype(np.float64), "valid")


def correlate(x, weight, bias=None, *, pads, strides=1, dilations=1, groups=1):
    spread = np.zeros((*weight.shape[:2], *((np.array(weight.shape[2:]) - 1) * dilations + 1)))
    spread[:, :, *(slice(None, None, step) for step in np.broadcast_to(dilations, len(pads)))] = weight
    parts = np.split(np.pad(x, [(0, 0), (0, 0), *pads]), groups, axis=1)
    filters = [(parts[number * groups // len(weight)], kernel) for number, kernel in enumerate(spread)]
    full = np.stack([_valid_correlation(part, kernel[None])[:, 0] for part, kernel in filters], axis=1)
    result = full[:, :, *(slice(None, None, step) for step in np.broadcast_to(strides, len(pads)))]
    return f32(result if bias is None else result + bias.reshape(-1, *[1] * len(pads)))


for operands, padding, pads, options in [
    ((floats(2, 3, 6, 5), floats(4, 3, 3, 3), floats(4)), 1, [(1, 1)] * 2, {}),
    ((floats(2, 3, 7, 6), floats(2, 3, 3, 2)), ((0, 2), (1, 0)), [(0, 2), (1, 0)], {"strides": 2, "dilations": (1, 2)}),
    ((floats(2, 4, 5, 5), floats(3, 4, 1, 1)), 0, [(0, 0)] * 2, {"strides": 2}),
    ((floats(2, 4, 8), floats(6, 2, 3)), "same", [(0, 1)], {"strides": 2, "groups": 2}),
    ((floats(2, 3, 4, 4), floats(3, 1, 2, 2)), "same_lower", [(1, 0)] * 2, {"groups": 3}),
    ((floats(2, 1, 3, 4, 3), floats(2, 1, 2, 2, 2)), 0, [(0, 0)] * 3, {}),
]:
    sample(ops.conv, correlate(*operands, pads=pads, **options), *operands, padding=padding, **options)

image, line = floats(2, 3, 4, 6), f32([[[1, 5, 2, 8, 3]]])
sample(ops.max_pool, image.reshape(2, 3, 2, 2, 2, 3).max((3, 5)), image, window=(2, 3))
sample(ops.max_pool, f32([[[-1, -2, -3]]]), -line, window=3, strides=2, padding=1)
sample(ops.max_pool, f32([[[5, 8, 3]]]), line, window=2, ceil_mode=True)
sample(ops.max_pool, f32([[[2, 8, 3]]]), line, window=2, strides=1, dilations=2)
sample(ops.avg_pool, image.reshape(2, 3, 2, 2, 2, 3).mean((3, 5)), image, window=(2, 3))
sample(ops.avg_pool, f32([[[3, 5, 5.5]]]), line, window=3, strides=2, padding=1)
sample(ops.avg_pool, f32([[[2, 5, 11 / 3]]]), line, window=3, strides=2, padding=1, count_padding=True)
sample(
    ops.avg_pool, f32([[[2, 5, 4]]]), line[..., :4], window=3, strides=2, padding=1, count_padding=True, ceil_mode=True
)
sample(windows, f32([[[[7], [1]], [[2], [3]]]]), f32([[[1], [2], [3]]]), window=2, strides=2, padding=1, fill=7)
sample(overlap_add, f32([[[1], [5], [4]]]), f32([[[[1], [2]], [[3], [4]]]]), floats(1, 3, 1), window=2)
