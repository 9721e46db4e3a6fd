import numpy as np
import scipy.special
import scipy.stats

from tests.ops.samples import bools, f32, floats, sample
from unfreeze import ops

sample(ops.linear, lambda x, w, b: x @ w + b, floats(2, 3, 4), floats(4, 5), floats(5))
sample(ops.standardize, scipy.stats.zscore, floats(3, 2, 4), axis=(0, 2))
sample(ops.standardize, f32([[0, 0, 0]]), f32([[0.1, 0.1, 0.1]]), smooth=False)
x, scale, bias = floats(2, 6, 3), floats(6), floats(6)
sample(ops.rms_norm, x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * scale[:3], x, scale[:3], epsilon=0.1)
grouped = scipy.stats.zscore(x.reshape(2, 2, 9), axis=2).reshape(x.shape)
sample(ops.group_norm, grouped * scale[:, None] + bias[:, None], x, scale, bias, groups=2, epsilon=0)
sample(ops.group_norm, scipy.stats.zscore(x, axis=1), x, groups=None, axis=-1, epsilon=0)
sample(ops.batch_statistics, (x.mean((0, 2)), x.var((0, 2))), x)


def local_response_norm(x, size, alpha, beta, bias):
    sums = [(x[:, max(c - (size - 1) // 2, 0) : c + size // 2 + 1] ** 2).sum(1) for c in range(x.shape[1])]
    return x / (bias + alpha / size * np.stack(sums, 1)) ** beta


sample(ops.local_response_norm, local_response_norm, x, size=4, alpha=0.5, beta=0.6, bias=2.0)


def attention_weights(query, key, mask=True, bias=0, causal=False, scale=None, softcap=None):
    key = key.repeat(query.shape[1] // key.shape[1], 1) if key.ndim == 4 else key
    scores = np.einsum("...qd,...kd->...qk", query, key) * (scale or query.shape[-1] ** -0.5)
    scores = (softcap * np.tanh(scores / softcap) if softcap else scores) + bias
    seen = mask & (np.tri(*scores.shape[-2:], dtype=bool) if causal else True)
    return np.nan_to_num(scipy.special.softmax(np.where(seen, scores, -np.inf), -1))


def attention(query, key, value, *masks, **options):
    value = value.repeat(query.shape[1] // value.shape[1], 1) if value.ndim == 4 else value
    return attention_weights(query, key, *masks, **options) @ value


def multi_head_attention(query, key, value, heads, key_heads, **options):
    def split(x, count):
        return np.stack(np.split(x, count, -1), 1)

    result = attention(split(query, heads), split(key, key_heads), split(value, key_heads), **options)
    return np.concatenate(list(result.swapaxes(0, 1)), -1)


mask = bools(2, 1, 3, 5)
mask[0, 0, 1] = False
sample(ops.attention, attention, floats(2, 4, 3, 2), floats(2, 2, 5, 2), floats(2, 2, 5, 3), mask, floats(3, 5))
sample(ops.attention_weights, attention_weights, floats(2, 3, 4), floats(2, 5, 4), causal=True, scale=0.7, softcap=1.5)
sample(
    ops.multi_head_attention,
    multi_head_attention,
    floats(2, 3, 8),
    floats(2, 5, 4),
    floats(2, 5, 6),
    heads=4,
    key_heads=2,
    causal=True,
)

x, angles = floats(2, 3, 5), floats(3, 2)
for interleaved, first, second in ((False, [0, 1], [2, 3]), (True, [0, 2], [1, 3])):
    expected, turned = x.copy(), (x[..., first] + 1j * x[..., second]) * np.exp(1j * angles)
    expected[..., first], expected[..., second] = turned.real, turned.imag
    sample(ops.rotary_embedding, expected, x, np.cos(angles), np.sin(angles), interleaved=interleaved)
