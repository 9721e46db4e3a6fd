"""Small ONNX models of layers, and ONNX Runtime as their judge."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import unfreeze as uf

MICROSOFT = "com.microsoft"
_random = np.random.default_rng(0)


def normal(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def levels(dtype, *shape, low=None, high=None):
    limits = np.iinfo(dtype)
    return _random.integers(limits.min if low is None else low, high or limits.max + 1, shape).astype(dtype)


def model_of(nodes, feeds, stored, outputs, opset=21):
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    tensors = [numpy_helper.from_array(np.asarray(x), name) for name, x in stored.items()]
    graph = helper.make_graph(nodes, "layers", inputs, [onnx.ValueInfoProto(name=name) for name in outputs], tensors)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def judged(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    results = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    return {output.name: result for output, result in zip(model.graph.output, results, strict=True)}


def assert_agrees(graph, model, feeds, engine="reference"):
    got = graph.run(feeds, engine=engine)
    for name, wanted in judged(model, feeds).items():
        assert (got[name].dtype, got[name].shape) == (wanted.dtype, wanted.shape), name
        np.testing.assert_allclose(got[name], wanted, rtol=1e-4, atol=2e-5, err_msg=name)


def check_layer(op, opset, *inputs, outputs="y", fed=1, **attributes):
    """One node, whose first `fed` inputs are fed and the others stored. `opset` may be MICROSOFT."""
    names = ["" if x is None else f"x{place}" for place, x in enumerate(inputs)]
    arrays = [(name, np.asarray(x)) for name, x in zip(names, inputs, strict=True) if name]
    feeds, results = dict(arrays[:fed]), outputs.split(",")
    node = helper.make_node(op, names, results, domain=MICROSOFT if opset == MICROSOFT else "", **attributes)
    model = model_of([node], feeds, dict(arrays[fed:]), filter(None, results), 21 if opset == MICROSOFT else opset)
    assert_agrees(graph := uf.onnx.from_model(model), model, feeds)
    return graph, feeds


def weight_names(graph):
    return {variable.name for variable in graph.unfreeze()}
