import numpy as np
import scipy.special

from samples import SPECIAL, bools, f32, floats, integers, sample
from unfreeze import ops
from unfreeze.ops._complex import imag_of_complex

UNIT, POSITIVE = {"low": -0.9, "high": 0.9}, {"low": 1.2, "high": 4}

for op, judge, domain in [
    (ops.sin, np.sin, {}),
    (ops.cos, np.cos, {}),
    (ops.tan, np.tan, UNIT),
    (ops.asin, np.arcsin, UNIT),
    (ops.acos, np.arccos, UNIT),
    (ops.atan, np.arctan, {}),
    (ops.sinh, np.sinh, {}),
    (ops.cosh, np.cosh, {}),
    (ops.asinh, np.arcsinh, {}),
    (ops.acosh, np.arccosh, POSITIVE),
    (ops.atanh, np.arctanh, UNIT),
    (ops.log1p, np.log1p, UNIT),
    (ops.expm1, np.expm1, {}),
    (ops.erfc, scipy.special.erfc, {}),
    (ops.trunc, np.trunc, POSITIVE),
]:
    sample(op, judge, floats(2, 9, **domain))
for op, judge in [
    (ops.sin, np.sin),
    (ops.cos, np.cos),
    (ops.log1p, np.log1p),
    (ops.expm1, np.expm1),
    (ops.erfc, scipy.special.erfc),
    (ops.trunc, np.trunc),
    (ops.round, np.rint),
    (ops.round_straight_through, np.rint),
    (ops.isinf, np.isinf),
]:
    sample(op, judge, SPECIAL, smooth=False)
sample(ops.round, np.copy, np.int64([2**62 + 1, -3]))
sample(ops.atan2, np.arctan2, floats(3, 1), floats(5))
sample(ops.hypot, np.hypot, floats(3, 1), floats(5))
sample(ops.xlogy, scipy.special.xlogy, f32([[0], [2], [-1]]), floats(5, **POSITIVE))
sample(ops.xlogy, scipy.special.xlogy, f32([[0], [2]]), SPECIAL, smooth=False)
sample(ops.divide_no_nan, np.divide, floats(3, 1), floats(5, **POSITIVE))
sample(ops.divide_no_nan, f32([0, 0, 0, 2]), f32([1, 0, np.inf, 4]), f32([0, 0, -0.0, 2]), smooth=False)
sample(ops.clip, np.clip, floats(3, 9), floats(9), floats(3, 1))
sample(ops.clip, np.clip, SPECIAL, None, 1, smooth=False)
sample(ops.clip, np.clip, integers(9), -2, None)
sample(ops.logical_xor, np.logical_xor, bools(3, 1), bools(11))
sample(ops.isclose, np.isclose, SPECIAL[:, None], SPECIAL, rtol=0.6, atol=0.1, equal_nan=True)

Z = floats(2, 3) + 1j * floats(2, 3)
sample(ops.complex, lambda x, y: x + 1j * y, floats(2, 1), floats(3))
sample(imag_of_complex, np.imag, Z)
for op, judge in [(ops.real, np.real), (ops.imag, np.imag), (ops.conj, np.conj), (ops.angle, np.angle)]:
    sample(op, judge, Z)
    sample(op, judge, floats(3))
for op, judge in [(ops.abs, np.abs), (ops.exp, np.exp), (ops.log, np.log), (ops.sqrt, np.sqrt)]:
    sample(op, judge, Z)
