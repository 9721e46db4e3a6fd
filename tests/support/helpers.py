import numpy as np
import onnx
import onnxruntime

ENGINES = ("reference", "compiled")
_TOLERANCES = {1: 1e-2, 2: 1e-2, 4: 2e-5, 8: 1e-10}


def assert_matches(got, want, tolerance=None):
    """Same shape and dtype. Floats agree to a share of each value, plus that share of the typical finite value."""
    want = np.asarray(want)
    assert isinstance(got, np.ndarray)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.kind in "biuOUST":
        np.testing.assert_array_equal(got, want)
        return
    tolerance = tolerance or _TOLERANCES[want.dtype.itemsize // (2 if want.dtype.kind == "c" else 1)]
    got, want = (array.astype(np.complex128 if array.dtype.kind == "c" else np.float64) for array in (got, want))
    finite = np.abs(want[np.isfinite(want)])
    np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * (finite.mean() if finite.size else 0))


def agree(graph, feeds, outputs):
    got, want = (graph.run(feeds, outputs, engine) for engine in ("compiled", "reference"))
    for name in want:
        assert_matches(got[name], want[name])


def run_in_onnxruntime(model, feeds, outputs=None):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(str(model), options, ["CPUExecutionProvider"])
    return session.run(outputs, {item.name: feeds[item.name] for item in session.get_inputs()})


def write_onnx(path, text, **initializers):
    """A model from ONNX's text syntax. Text that starts with the graph gets opset 21."""
    header = "" if text.lstrip().startswith("<") else '<ir_version: 10, opset_import: ["" : 21]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in initializers.items())
    onnx.save(model, path)
    return path


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)
