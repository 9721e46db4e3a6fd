import numpy as np
import scipy.special

from tests.ops.samples import f32, floats, sample
from unfreeze import ops


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def gelu_by_tanh(x, approximate=True):
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def rational_tanh(x):
    y = 2 * x / 3
    return 1.7159 * np.sign(y) * (1 - 1 / (1 + abs(y) + y**2 + 1.41645 * y**4))


JUDGES = {
    "relu6": lambda x: x.clip(0, 6),
    "thresholded_relu": lambda x, threshold: x * (x > threshold),
    "leaky_relu": lambda x, negative_slope: np.maximum(x, x * negative_slope),
    "elu": elu,
    "celu": lambda x, alpha: alpha * elu(x / alpha),
    "selu": lambda x: 1.050700987 * elu(x, 1.673263242),
    "softplus": lambda x: np.logaddexp(x, 0),
    "log_sigmoid": scipy.special.log_expit,
    "softsign": lambda x: x / (1 + abs(x)),
    "silu": lambda x: x * scipy.special.expit(x),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "gelu": gelu_by_tanh,
    "hard_tanh": lambda x, low=-1, high=1: x.clip(low, high),
    "hard_sigmoid": lambda x, slope, offset: (slope * x + offset).clip(0, 1),
    "hard_swish": lambda x: x * (x + 3).clip(0, 6) / 6,
    "rational_tanh": rational_tanh,
    "rectified_tanh": lambda x: np.tanh(x).clip(0),
}
OPTIONS = {
    "thresholded_relu": {"threshold": 0.7},
    "leaky_relu": {"negative_slope": 0.2},
    "elu": {"alpha": 0.6},
    "celu": {"alpha": 1.5},
    "gelu": {"approximate": True},
    "hard_tanh": {"low": -2.0, "high": 0.5},
    "hard_sigmoid": {"slope": 0.2, "offset": 0.4},
}

for name, judge in JUDGES.items():
    x, options = floats(3, 7, low=-8, high=8), OPTIONS.get(name, {})
    sample(getattr(ops, name), f32(judge(x.astype(np.float64), **options)), x, **options)
sample(ops.softsign, f32([1, -1, np.nan]), f32([np.inf, -np.inf, np.nan]), smooth=False)
sample(ops.prelu, lambda x, slope: x.clip(0) + x.clip(None, 0) * slope, floats(2, 3, 4), floats(3, 1))
