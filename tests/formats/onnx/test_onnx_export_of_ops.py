"""Every op, and its gradient, means the same in a saved file: to ONNX Runtime, and to us when we read it again."""

import numpy as np
import onnx

import unfreeze as uf
from tests.ops.samples import SAMPLES
from tests.ops.test_ops import differentiable_graph, is_differentiable, over
from tests.support.helpers import assert_matches, run_in_onnxruntime
from tests.support.sample_graphs import build, is_float, map_arrays

REFUSED = {
    *("eig", "eigh", "lstsq", "lu", "pinv", "qr", "solve_anticommutator", "sqrtm", "svd"),
    *("betainc", "betainc_derivative", "igamma", "igamma_derivative", "igammac", "zeta_derivative"),
    *("random_binomial", "random_gamma", "random_poisson"),
    *("binomial_quantile", "log_gamma_quantile", "poisson_quantile"),
    *("ctc_beam_search", "non_max_suppression"),
    *("decode_blocks", "decode_image"),
    *("number_to_string", "string_length", "string_lower", "string_upper"),
}
"""Ops of which ONNX can express no sample, or not all. docs/reference/onnx-export.md lists them too."""
REFUSED_GRADIENTS = {"list_set", "zeta"}
"""The sample of `list_set` carries a list through a loop."""


def arrays_of(sample):
    inputs = []
    map_arrays(inputs.append, [*sample.args, *sample.kwargs.values()])
    return [*inputs, *sample.expected]


def is_ordinary(sample):
    """ONNX Runtime cannot be given complex numbers or dtypes that NumPy lacks."""
    if sample.name.startswith("max_pool") and not np.isfinite(sample.args[0]).all():
        return False  # its fused pooling skips NaN and -inf
    return all(array.dtype.kind in "biufOU" and array.dtype.isbuiltin < 2 for array in arrays_of(sample))


ORDINARY = list(filter(is_ordinary, SAMPLES))


def saved(graph, outputs, path, may_refuse):
    try:
        graph.save(path, outputs)
    except uf.UnsupportedOpError:
        if may_refuse:
            return False
        raise
    if all(output.shape is not None for output in outputs):
        onnx.checker.check_model(path, full_check=True)
    return True


def assert_file_gives(path, feeds, outputs, expected, tolerance):
    names = [output.name for output in outputs]
    for got, want in zip(run_in_onnxruntime(path, feeds, names), expected, strict=True):
        assert_matches(got, want, tolerance)


@over(ORDINARY)
def test_values(sample, tmp_path):
    graph, feeds, outputs = build(sample, "static")
    if saved(graph, outputs, path := tmp_path / "op.onnx", sample.name in REFUSED):
        if sample.name != "decode_image":  # ONNX Runtime lacks it
            assert_file_gives(path, feeds, outputs, sample.expected, sample.tolerance)
        again = uf.load(path)
        results = again.run({item.name: feeds[item.name] for item in again.inputs}, engine="reference")
        for output, want in zip(outputs, sample.expected, strict=True):
            assert_matches(results[output.name], want, sample.tolerance)


@over(list(filter(is_differentiable, ORDINARY)))
def test_gradients(sample, tmp_path):
    graph, feeds, outputs = differentiable_graph(sample, widen=False)
    random = np.random.default_rng(0)
    cotangents = [random.standard_normal(array.shape) for array in sample.expected if is_float(array)]
    outputs += uf.grad(outputs, [name for name, array in feeds.items() if is_float(array)], cotangents)
    if saved(graph, outputs, path := tmp_path / "op.onnx", sample.name in REFUSED | REFUSED_GRADIENTS):
        expected = graph.run(feeds, outputs, "reference")
        assert_file_gives(path, feeds, outputs, [expected[output.name] for output in outputs], sample.tolerance)


def test_the_poles_of_digamma_and_the_end_of_its_derivative(tmp_path):
    graph, feeds = uf.Graph(), {"x": np.float32([0.0, -0.0, np.inf])}
    x = graph.placeholder("x", "float32", ("n",))
    outputs = [uf.ops.digamma(x), uf.ops.polygamma(np.float32(1), x)]
    graph.save(path := tmp_path / "op.onnx", outputs)
    assert_file_gives(path, feeds, outputs, np.float32([[-np.inf, np.inf, np.inf], [np.inf, np.inf, 0]]), 1e-6)
