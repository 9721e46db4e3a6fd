import numpy as np
import scipy.linalg

from tests.ops.samples import f32, floats, sample
from unfreeze import ops
from unfreeze.core.registry import OPS


def regular(*shape):
    return floats(*shape, low=-1, high=1) + 3 * np.eye(*shape[-2:], dtype=np.float32)


def doubles(*shape):
    return floats(*shape, dtype=np.float64)


a = regular(2, 3, 3)
sample(ops.inv, np.linalg.inv, a)
sample(ops.inv, np.linalg.inv, floats(0, 0))
sample(ops.solve, np.linalg.solve, a, floats(3))
sample(ops.solve, np.linalg.solve, a, floats(2, 1, 3, 2))
b = floats(3, 2)
sample(ops.triangular_solve, np.linalg.solve(np.tril(a), b), a, b)
unit_upper = np.triu(a, 1) + np.eye(3, dtype=np.float32)
sample(ops.triangular_solve, np.linalg.solve(unit_upper, b[:, 0]), a, b[:, 0], lower=False, unit_diagonal=True)
sample(ops.pinv, np.linalg.pinv, doubles(2, 2, 4))
tall, right = doubles(4, 2), doubles(4, 3)
sample(ops.lstsq, np.linalg.lstsq(tall, right)[0], tall, right)
sample(ops.lstsq, np.linalg.solve(tall @ tall.T + np.eye(4) / 2, tall @ tall[0]), tall.T, tall[0], ridge=0.5)
sample(ops.lstsq, f32([1, 1]), f32([[1, 1], [2, 2]]), f32([2, 4]), smooth=False)
sample(ops.det, np.linalg.det, a)
sample(ops.det, np.linalg.det, floats(2, 0, 0))
sample(OPS["cofactors"], f32([[4, -2], [-2, 1]]), f32([[1, 2], [2, 4]]), smooth=False)
sample(ops.slogdet, tuple(np.linalg.slogdet(-a)), -a)
sample(ops.sqrtm, a, a @ a)
x = floats(2, 3, 3)
sample(OPS["solve_anticommutator"], x, a, a @ x + x @ a)

lower = np.tril(a)
sample(ops.cholesky, lower, lower @ lower.swapaxes(1, 2))
for shape in [(2, 3, 3), (4, 2), (2, 4)]:
    m = doubles(*shape)
    sample(ops.lu, scipy.linalg.lu, m)
    sample(ops.qr, tuple(np.linalg.qr(m)), m)
    sample(ops.svd, tuple(np.linalg.svd(m, full_matrices=False)), m)
sample(ops.lu, (np.eye(2), np.zeros((2, 0)), np.zeros((0, 0))), doubles(2, 0), smooth=False)
sample(ops.qr, tuple(np.linalg.qr(tall, "complete")), tall, full_matrices=True, smooth=False)
sample(ops.svd, tuple(np.linalg.svd(tall)), tall, full_matrices=True, smooth=False)
m = doubles(2, 3, 3)
sample(ops.eigh, tuple(np.linalg.eigh((m + m.swapaxes(1, 2)) / 2)), m)
rotation = np.array([2j, -2j], np.complex64), np.array([[4, 4], [-2j, 2j]], np.complex64) / np.float32(20**0.5)
sample(ops.eig, rotation, f32([[0, -4], [1, 0]]))

signal = floats(2, 5)
spectrum = (floats(4, 2) + 1j * floats(4, 2)).astype(np.complex64)
sample(OPS["fourier_transform"], np.fft.ifft(spectrum, axis=0), spectrum, axis=0, inverse=True)
sample(ops.fft, np.fft.fft, signal)
sample(ops.fft, np.fft.fft, spectrum, 6, 0)
sample(ops.ifft, np.fft.ifft, spectrum, 3, 0)
sample(ops.rfft, np.fft.rfft, signal)
sample(ops.rfft, np.fft.rfft, doubles(3, 2), 4, 0)
sample(ops.irfft, np.fft.irfft, spectrum, axis=0)
sample(ops.irfft, np.fft.irfft, spectrum, 7)
sample(ops.irfft, np.fft.irfft, signal, 3)
