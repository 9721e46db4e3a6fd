import numpy as np
from scipy.special import log_softmax, softmax
from scipy.stats import zscore

from tests.nd4j.cases import case, finite_differences
from tests.ops.samples import f32, floats


def pair(name, judge, inputs, mask=(), **options):
    expected = f32(judge(*inputs))
    g = floats(*expected.shape)
    case(name, [*inputs, *mask], expected, **options)
    case(f"{name}_bp", [*inputs, g, *mask], finite_differences(judge, inputs, g), **options)


def batch_norm(x, mean, variance, scale, offset):
    return (x - mean[:, None]) / np.sqrt(variance[:, None] + 0.1) * scale[:, None] + offset[:, None]


def lrn(x):
    return x / (2 + 0.3 * np.stack([(x[..., max(c - 1, 0) : c + 2] ** 2).sum(-1) for c in range(4)], -1)) ** 0.6


x, scale, offset, mean, variance = floats(2, 3, 4), floats(3), floats(3), floats(3), floats(3, low=1, high=2)
pair("softmax", lambda x: softmax(x, 1), [x], i_args=[1])
pair("log_softmax", lambda x: log_softmax(x, -1), [x])
pair("biasadd", lambda x, b: x + b[:, None], [x, offset], b_args=[True])
case("biasadd", [x, x[0, 0]], x + x[0, 0])
pair("xw_plus_b", lambda x, w, b: x @ w.T + b, [floats(2, 4), x[0], offset], i_args=[1])
case("relu_layer", [x[0], x[1].T, offset], (x[0] @ x[1].T + offset).clip(0))
pair("standardize", lambda x: zscore(x, axis=(1, 2)), [x], i_args=[1, 2])
pair("layer_norm", lambda x, g, b: zscore(x, axis=(1, 2)) * g[:, None] + b[:, None], [x, scale, offset], i_args=[1, 2])
pair("batchnorm", batch_norm, [x, mean, variance, scale, offset], i_args=[1, 1, 1], t_args=[0.1])
case("batchnorm", [x, x[:1], x[1:] ** 2], (x - x[0]) / np.sqrt(x[1] ** 2 + 0.1), i_args=[0, 0, 1, 2], t_args=[0.1])
pair("lrn", lrn, [x[None]], i_args=[1], t_args=[2.0, 0.3, 0.6])
trained = batch_norm(x, x.mean((0, 2)), x.var((0, 2)), scale, offset)[..., None]
case(
    "fused_batch_norm",
    [x[..., None], scale, offset],
    (trained, x.mean((0, 2)), x.var((0, 2), ddof=1)),
    i_args=[1, 1],
    t_args=[0.1],
)

mask = f32([[1, 1, 0, 1], [0, 1, 1, 1]])


def attention(q, k, v):
    scores = np.einsum("bfq,bfk->bkq", q, k) / np.sqrt(q.shape[1])
    return v @ softmax(np.where(mask[..., None], scores, -np.inf), 1)


def multi_head(q, k, v, for_q, for_k, for_v, for_output):
    heads = [attention(a @ q, b @ k, c @ v) for a, b, c in zip(for_q, for_k, for_v, strict=True)]
    return for_output.T @ np.concatenate(heads, 1)


operands = [floats(2, 3, 2), x, floats(2, 2, 4)]
pair("dot_product_attention", attention, operands, [mask], i_args=[1, 0])
projections = [floats(2, 2, 3), floats(2, 2, 3), floats(2, 3, 2), floats(6, 3)]
pair("multi_head_dot_product_attention", multi_head, operands + projections, [mask], i_args=[1, 0])
