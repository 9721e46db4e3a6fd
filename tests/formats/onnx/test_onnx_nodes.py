"""The node tests of the onnx package: every op of the standard, with the results that its authors recorded."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import unfreeze as uf

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in collect_testcases()}

DRAWN = ("bernoulli", "random", "multinomial", "training_dropout")
"""These recorded one generator's numbers, so only their dtypes and shapes are compared."""

KNOWN_FAILURES = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "the record counts what ceil_mode overhangs as padding; ONNX Runtime, like us, does not"
    ),
}


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return [plain(item) for item in value] if isinstance(value, list) else None if value is None else np.asarray(value)


def assert_recorded(got, want, case):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        for item, wanted in zip(got, want, strict=True):
            assert_recorded(item, wanted, case)
    elif want.dtype.kind in "OSU":
        assert got.shape == want.shape
        assert list(got.flat) == [item.decode() if isinstance(item, bytes) else item for item in want.flat]
    else:
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if any(word in case.name for word in DRAWN) and "zero_ratio" not in case.name:
            return
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            # The recorded results of narrow floats were rounded after each step, and ours only once.
            rtol = max(case.rtol, {"bfloat16": 2**-6, "float16": 2**-9}.get(want.dtype.name, 0))
            wide = np.complex128 if want.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(got.astype(wide), want.astype(wide), rtol, max(case.atol, 1e-6))


def marked(name):
    reason = KNOWN_FAILURES.get(name)
    return pytest.param(name, marks=[pytest.mark.xfail(reason=reason, strict=True)] if reason else [])


@pytest.mark.parametrize("name", [marked(name) for name in sorted(CASES)])
def test_node(name):
    case = CASES[name]
    model = uf.onnx.prepare(case.model, engine="reference")
    for inputs, outputs in case.data_sets:
        assert_recorded(list(model.run(plain(list(inputs)))), plain(list(outputs)), case)
