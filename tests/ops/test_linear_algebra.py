"""What samples cannot show: refusals, gradients at degenerate matrices, and gradients through complex values."""

import numpy as np
import pytest

import unfreeze as uf
from tests.ops.test_ops import check_derivative
from tests.support.helpers import assert_matches, normal
from unfreeze import ops

SINGULAR = np.arange(1.0, 10).reshape(3, 3) / 10


def gradient(function, array):
    graph = uf.Graph()
    return graph.gradients({"x": array}, function(graph.placeholder("x", array.dtype, array.shape)), ["x"])["x"]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.fft(x, 5),
        lambda x: ops.ifft(ops.fft(x, axis=1) * ops.fft(x), 2),
        lambda x: ops.rfft(x, 4, axis=0),
        lambda x: ops.fft(ops.irfft(ops.rfft(x) * ops.rfft(x * x), 6)),
        lambda x: ops.eig(x)[0],
        lambda x: ops.eig(x)[1],
    ],
)
def test_two_derivatives_through_complex_values(function):
    graph, random = uf.Graph(), np.random.default_rng(0)
    feeds = {"x": normal(2, 3, 3, dtype=np.float64) + np.array([[0, 3, 0], [-3, 0, 0], [0, 0, 0]])}
    result = function(graph.placeholder("x", "float64", ["batch", "n", "n"]))
    check_derivative(graph, feeds, check_derivative(graph, feeds, [ops.real(result), ops.imag(result)], random), random)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.inv(SINGULAR), "invertible"),
        (lambda: ops.solve(np.stack([np.eye(3), SINGULAR]), np.ones(3)), "invertible"),
        (lambda: ops.triangular_solve(np.zeros((2, 2)), np.ones(2)), "invertible"),
        (lambda: ops.cholesky([[1.0, 2], [2, 1]]), "positive definite"),
        (lambda: ops.sqrtm([[-1.0, 0], [0, 1]]), "real square root"),
        (lambda: ops.sqrtm([[0.0, 1], [0, 0]]), "real square root"),
        (lambda: ops.svd([[np.nan]]), "finite"),
        (lambda: ops.det(np.ones((2, 3))), "square"),
        (lambda: ops.fft(np.ones(3), 0), "length"),
        (lambda: ops.einsum("ij,jk", np.ones((2, 3)), np.ones((4, 2))), "labelled 'j'"),
        (lambda: ops.einsum("i->ii", np.ones(2)), "each once"),
        (lambda: ops.einsum("...i->i", np.ones((2, 2))), "labels for all"),
        (lambda: ops.einsum("i,j", np.ones(2)), "2 operands"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(uf.OpError, match=message):
        call()


def test_a_badly_scaled_matrix_is_not_singular():
    scales = np.array([1e-30, 1e30])
    assert_matches(ops.inv([[2, 1], [1, 1]] * scales) * scales[:, None], np.array([[1.0, -1], [-1, 2]]))


def test_gradients_that_exist_at_degenerate_matrices():
    assert_matches(gradient(ops.det, np.array([[1.0, 2], [2, 4]])), np.array([[4.0, -2], [-2, 1]]))
    assert_matches(gradient(lambda x: ops.svd(x, full_matrices=True)[1], np.eye(3, 2)), np.eye(3, 2))
    assert_matches(gradient(lambda x: ops.eigh(x)[0], np.eye(3)), np.eye(3))


@pytest.mark.parametrize("op", [ops.qr, ops.svd])
def test_a_completed_basis_has_no_gradient(op):
    with pytest.raises(uf.GradientError, match="full_matrices=False"):
        gradient(lambda x: op(x, full_matrices=True)[0], normal(3, 2))


@pytest.mark.parametrize(
    "equation",
    ["ii", "iii->i", "i...i", "ij->", "ij,jk,kl,li", "a...b,b...->a...", "ij,ik,il->jkl", "Ba,aA", "i,i,i->i"],
)
def test_einsum_agrees_with_numpy(equation):
    terms = equation.partition("->")[0].replace("...", "zy").split(",")
    operands = [normal(*(2 + ord(label) % 3 for label in term), seed=seed) for seed, term in enumerate(terms)]
    assert_matches(ops.einsum(equation, *operands), np.einsum(equation, *operands))
