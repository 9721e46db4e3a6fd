import numpy as np
import scipy.linalg

from tests.nd4j.cases import case, finite_differences
from tests.ops.samples import f32, floats

x, y, g = floats(4, 2), floats(4, 3), floats(3, 2)
options = {"i_args": [1, 0, 1], "t_args": [2.0, 0.0]}
case("matmul", [x, y], 2 * y.T @ x, **options)
case("mmul", [f32([1, 2]), np.array([[1.0], [3.0]])], np.array([7.0]))
case("matmul_bp", [x, y, g], finite_differences(lambda x, y: 2 * y.T @ x, [x, y], g), **options)
case(
    "batched_gemm",
    [f32([1, 2]), f32(0), x, -x, y, y],
    (x.T @ y, -2 * x.T @ y),
    i_args=[112, 111, 2, 3, 4, 4, 4, 2, 2],
)
case("tensormmul", [y, x], y.T @ x, i_args=[1, 0, 1, 0])
case("tensormmul_bp", [y, x, g], finite_differences(lambda y, x: y.T @ x, [y, x], g), i_args=[1, 0, 1, 0])

definite, swapped, b = f32([[4, 2], [2, 10]]), f32([[1, 2], [4, 4]]), f32([[1], [2]])
case("cholesky", [definite], f32([[2, 0], [1, 3]]))
case("logdet", [definite[None]], np.log(f32([36])))
case("matrix_determinant", [swapped], f32(-4))
case("log_matrix_determinant", [swapped], np.log(f32(4)))
case("matrix_inverse", [swapped], f32([[-1, 0.5], [1, -0.25]]))
case("sqrtm", [definite @ definite], definite)
case("solve", [swapped, b], np.linalg.solve(swapped.T, b), b_args=[True])
case("triangular_solve", [swapped, b], scipy.linalg.solve_triangular(swapped, b, "T", True), b_args=[True, True])
case("lstsq", [x, y], np.linalg.solve(x.T @ x + np.eye(2, dtype=np.float32), x.T @ y), t_args=[1.0])
case("solve_ls", [x, y], np.linalg.lstsq(x, y)[0])
cycled = f32([[0, 2, 0], [0, 1, 3], [4, 0, 0]])
case("lu", [cycled], (f32([[4, 0, 0], [0, 2, 0], [0, 0.5, 3]]), np.array([2, 0, 1], np.int32)))
case("qr", [x], tuple(np.linalg.qr(x, "complete")), b_args=[True])
u, s, vh = np.linalg.svd(y, full_matrices=False)
case("svd", [y], (s, u, vh.T), i_args=[0, 1, 16])
case("svd", [y], s, i_args=[0, 0, 16])
root = 0.2**0.5
vectors = f32([[[2 * root, 0], [2 * root, 0]], [[0, -root], [0, root]]])
case("eig", [f32([[0, -4], [1, 0]])], (f32([[0, 2], [0, -2]]), vectors))
