"""A quantised file becomes the plain float graph again, which ONNX Runtime's quantisers take."""

from collections import Counter

import numpy as np
import onnx
import pytest

import unfreeze as uf
from tests.support.helpers import run_in_onnxruntime
from tests.support.quantized_models import FORMS, IMAGES, float_network, quantized


def op_types(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("keep_limits", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_it_can_be_quantised_again(form, keep_limits, tmp_path):
    original = float_network(tmp_path / "float.onnx")
    graph = uf.load(quantized(original, form))
    graph.dequantize(keep_limits=keep_limits)
    graph.save(plain := tmp_path / "plain.onnx")
    model = onnx.load(plain).graph
    assert set(op_types(plain)) <= {*op_types(original), "Clip", "Add", "Reshape", "Transpose"}
    assert not [name for node in model.node for name in (*node.input, *node.output) if "uantiz" in name]
    if form == "qdq" and not keep_limits:
        assert op_types(plain) == op_types(original)
    want = run_in_onnxruntime(original, IMAGES)[0]
    for path in (plain, quantized(plain, "qdq"), quantized(plain, "dynamic")):
        error = np.abs(run_in_onnxruntime(path, IMAGES)[0] - want).mean() / np.abs(want).mean()
        assert error < (0.2 if form == "blocks" else 0.05)
    assert op_types(quantized(plain, "dynamic"))["MatMulInteger"] == 2
