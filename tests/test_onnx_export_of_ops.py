"""Every op, and its gradient, means the same in a saved file."""

import numpy as np
import onnx
from helpers import assert_matches, run_in_onnxruntime
from sample_graphs import build, is_float
from samples import SAMPLES
from test_ops import differentiable_graph, is_differentiable, over

import unfreeze as uf

# Runtimes differ on NaN, overflow and division by zero, and lack kernels for most other dtypes.
ORDINARY = [
    sample
    for sample in SAMPLES
    if is_differentiable(sample) and all(array.dtype == np.float32 and array.size for array in sample.expected)
]


@over(ORDINARY)
def test_values(sample, tmp_path):
    graph, feeds, outputs = build(sample, "static")
    graph.save(path := tmp_path / "op.onnx", outputs)
    for got, want in zip(run_in_onnxruntime(path, feeds), sample.expected, strict=True):
        assert_matches(got, want, sample.tolerance)


@over(ORDINARY)
def test_gradients(sample, tmp_path):
    graph, feeds, outputs = differentiable_graph(sample, widen=False)
    random = np.random.default_rng(0)
    cotangents = [random.standard_normal(array.shape) for array in sample.expected]
    gradients = uf.grad(outputs, [name for name, array in feeds.items() if is_float(array)], cotangents)
    graph.save(path := tmp_path / "gradient.onnx", gradients)
    onnx.checker.check_model(path, full_check=True)
    for got, want in zip(run_in_onnxruntime(path, feeds), graph.run(feeds, gradients).values(), strict=True):
        assert_matches(got, want, sample.tolerance)
