import numpy as np
import scipy.special

from tests.ops.samples import SPECIAL, bools, f32, floats, integers, sample
from unfreeze import ops
from unfreeze.ops.elementwise.complex import imag_of_complex
from unfreeze.ops.elementwise.special import betainc_derivative, igamma_derivative, zeta_derivative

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

A, B, X = floats(2, 1, **POSITIVE), floats(3, **POSITIVE), floats(3, low=0.1, high=0.9)
sample(ops.lgamma, scipy.special.gammaln, f32([0.3, 4, -1.5]))
sample(ops.digamma, scipy.special.psi, f32([0.3, 4, -1.5]))
sample(ops.polygamma, f32([np.pi**2 / 2, np.pi**2 / 6]), 1, f32([0.5, 1]))
sample(ops.zeta, scipy.special.zeta, A, B)
sample(ops.igamma, scipy.special.gammainc, A, B)
sample(ops.igammac, scipy.special.gammaincc, A, B)
sample(ops.betainc, scipy.special.betainc, A, B, X)
sample(zeta_derivative, np.float64(-0.93754825431584375), np.array(2.0), np.array(1.0), order=1, smooth=False)
BY_SHAPE = -scipy.special.exp1(2) - np.exp(-2) * (np.log(2) + np.euler_gamma)
sample(igamma_derivative, BY_SHAPE, np.array(1.0), np.array(2.0), order=1, smooth=False)
sample(betainc_derivative, X**A * np.log(X), A, f32(1), X, by_a=1, by_b=0, smooth=False)  # betainc(a, 1, x) is x ** a

for op, judge in [
    (ops.bitwise_and, np.bitwise_and),
    (ops.bitwise_or, np.bitwise_or),
    (ops.bitwise_xor, np.bitwise_xor),
]:
    sample(op, judge, integers(3, 1), integers(17))
sample(ops.bitwise_xor, np.bitwise_xor, bools(9), bools(9))
for data in (integers(9), np.uint64([0, 5]), bools(3)):
    sample(ops.bitwise_not, np.invert, data)
COUNTS = np.int8([0, 1, 7, 8, 100, -1])
sample(ops.left_shift, np.int8([[-3, -6, -128, 0, 0, 0]]), np.int8([[-3]]), COUNTS)
sample(ops.right_shift, np.int8([[-3, -2, -1, -1, -1, -1], [6, 3, 0, 0, 0, 0]]), np.int8([[-3], [6]]), COUNTS)
sample(ops.right_shift, np.uint8([255, 127, 1, 0, 0, 0]), np.uint8([255]), COUNTS.view(np.uint8))
sample(ops.rotate_left, np.int8([-127, 3, -64, -127, 24, -64]), np.int8([-127]), COUNTS)
sample(ops.rotate_right, np.uint32([2**31 + 1, 3]), np.uint32([3]), np.uint32([1, 32]))
sample(ops.bitwise_count, np.int16([0, 3, 16]), np.int16([0, 7, -1]))
sample(ops.bitcast, np.int32([0x3F800000, -(2**31)]), f32([1, -0.0]), dtype="int32")
sample(ops.bitcast, np.uint16([0x3C00]), np.float16([1]), dtype="uint16")
sample(ops.bitcast, np.uint8([2, 1]), np.array(258, np.uint16), dtype="uint8")
sample(ops.bitcast, np.uint16([258]), np.uint8([[2, 1]]), dtype="uint16")

sample(ops.check, X, X, np.array([True, True]))
sample(ops.check_numerics, X, X)
sample(ops.fake_quantize, f32([0, 0, 0.25, 63.75]), f32([-1, 0.1, 0.2, 70]), f32(-0.1), f32(63.65), smooth=False)
sample(ops.fake_quantize, f32([-1, 0, 1]), f32([-3, 0.4, 0.6]), f32(-1), f32(1), 2, True, smooth=False)
