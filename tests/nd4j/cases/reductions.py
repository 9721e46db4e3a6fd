import functools

import numpy as np
import scipy.spatial.distance
import scipy.special

from tests.nd4j.cases import case, finite_differences
from tests.ops.samples import f32, floats

x, y, g = floats(2, 3), floats(2, 3), floats(2)
p, q = floats(2, 3, low=0.1, high=0.9), floats(2, 3, low=0.1, high=0.9)
cube, sparse = floats(2, 3, 4), f32([[0, 2, 0], [1, 3, 4]])

for name, judge in {
    "sum": np.sum,
    "prod": np.prod,
    "max": np.max,
    "min": np.min,
    "mean": np.mean,
    "variance": np.var,
    "stdev": np.std,
    "norm1": functools.partial(np.linalg.norm, ord=1),
    "norm2": np.linalg.norm,
    "norm_max": functools.partial(np.linalg.norm, ord=np.inf),
    "sqnorm": lambda x, axis: (x * x).sum(axis),
}.items():
    case(f"reduce_{name}", [x], judge(x, axis=1)[:, None], i_args=[1], b_args=[True])
    gradient = finite_differences(functools.partial(judge, axis=1), [x], g)
    case(f"reduce_{name}_bp", [x, g, np.int32([1])], gradient)
case("reduce_sum", [x], x.sum(), i_args=[2**31 - 1])
case("reduce_variance", [x], x.var(0, ddof=1), i_args=[0], b_args=[False, True])
case("reduce_dot_bp", [x, y, g], (y * g[:, None], x * g[:, None]), i_args=[1])
for name, data, expected in [
    ("reduce_logsumexp", x, scipy.special.logsumexp(x, 1)),
    ("reduce_normmax", x, abs(x).max(1)),
    ("amax", x, abs(x).max(1)),
    ("amin", x, abs(x).min(1)),
    ("asum", x, abs(x).sum(1)),
    ("amean", x, abs(x).mean(1)),
    ("var", x, x.var(1, ddof=1)),
    ("std", x, x.std(1, ddof=1)),
    ("moments", x, (x.mean(1), x.var(1))),
    ("entropy", p, -(p * np.log(p)).sum(1)),
    ("logentropy", p, np.log(-(p * np.log(p)).sum(1))),
    ("shannonentropy", p, -(p * np.log2(p)).sum(1)),
    ("all", sparse, np.array([False, True])),
    ("any", sparse > 2, np.array([False, True])),
    ("hasinf", f32([[np.inf], [np.nan]]), np.array([True, False])),
    ("hasnan", f32([[np.inf], [np.nan]]), np.array([False, True])),
    ("countNonZero", sparse, np.int64([1, 3])),
    ("countZero", sparse, np.int64([2, 0])),
    ("argmax", x, x.argmax(1)),
    ("argmin", x, x.argmin(1)),
    ("argamax", x, abs(x).argmax(1)),
    ("argamin", x, abs(x).argmin(1)),
]:
    case(name, [data], expected, i_args=[1])
case("argmax", [cube], np.int64([cube[:, k].argmax() for k in range(3)]).reshape(1, 3, 1), i_args=[0, 2], b_args=[True])
for name, judge in {
    "dot": np.dot,
    "euclidean": scipy.spatial.distance.euclidean,
    "manhattan": scipy.spatial.distance.cityblock,
    "cosinedistance": lambda a, b: scipy.spatial.distance.cosine(np.float64(a), np.float64(b)),
    "cosinesimilarity": lambda a, b: 1 - scipy.spatial.distance.cosine(a, b),
}.items():
    case(name, [x, y], f32(list(map(judge, x, y))), i_args=[1])
case("hammingdistance", [f32([1, 2, 3, 4]), f32([1, 0, 3, 4])], f32(0.25))
case("jaccarddistance", [f32([1, 1, 0, 1]), f32([1, 0, 1, 0])], f32(0.75))
case("equals_with_eps", [p, p + f32([[0.01], [0.5]])], f32([1, 0]), i_args=[1], t_args=[0, 0, 0.1])
case("norm", [x], abs(x).sum(0), i_args=[0], t_args=[2])
for name, expected in {"match_condition": [2, 0], "first_index": [0, -1], "last_index": [2, -1]}.items():
    case(name, [sparse], np.int64(expected), i_args=[1], t_args=[0, 1e-5, 0])

for name, judge in {"cumsum": np.cumsum, "cumprod": np.cumprod}.items():
    case(name, [x], judge(x).reshape(2, 3), i_args=[0, 0])
    case(name, [x, np.int32([1])], judge(x[:, ::-1], 1)[:, ::-1], i_args=[0, 1])
    case(f"{name}_bp", [sparse, y], finite_differences(functools.partial(judge, axis=1), [sparse], y), i_args=[0, 0, 1])
case("sufficient_statistics", [x, np.int32([0]), f32(1)], (f32(2), (x - 1).sum(0), ((x - 1) ** 2).sum(0), f32(1)))
case("normalize_moments", [f32(2), x.sum(0), (x * x).sum(0)], (x.mean(0) + 1, x.var(0)), t_args=[1])
case("zero_fraction", [sparse], f32(1 / 3))
case("is_non_decreasing", [f32([[1, 2], [2, 3]])], np.array(True))
case("is_strictly_increasing", [f32([[1, 2], [2, 3]])], np.array(False))
case("is_numeric_tensor", [x], np.array(True))


def clipped(x):
    return x * np.minimum(1, 3 / np.linalg.norm(x, axis=1, keepdims=True))


for name, limit in {"clipbynorm": 3, "clipbyavgnorm": 1}.items():
    case(name, [sparse], clipped(sparse), i_args=[1], t_args=[limit])
    case(f"{name}_bp", [sparse, y], finite_differences(clipped, [sparse], y), i_args=[1], t_args=[limit])
case("clip_by_global_norm", [f32([3]), f32([0, 4])], (f32([0.6]), f32([0, 0.8]), f32(5)), t_args=[1])
for name, judge in {
    "mergeadd": lambda *items: np.sum(items, 0),
    "mergeavg": lambda *items: np.mean(items, 0),
    "mergemax": lambda *items: np.max(items, 0),
}.items():
    case(name, [x, y, p], judge(x, y, p))
    case(f"{name}_bp", [x, y, p, q], finite_differences(judge, [x, y, p], q))
case("mergemaxindex", [x, y, p], np.int32(np.argmax([x, y, p], 0)))


def java_hash(items):
    return functools.reduce(lambda total, item: (31 * total + item + 2**63) % 2**64 - 2**63, items, 1)


case("hashcode", [f32([1, 2])], np.int64(java_hash([0x3F800000, 0x40000000])))
case("hashcode", [np.arange(40)], np.int64(java_hash([java_hash(range(32)), java_hash(range(32, 40))])))
case("sufficient_statistics", [np.float32([1, 2]), np.int32([0])], tuple(np.float32([2, 3, 5, 0.5])), t_args=[0.5])
