"""A small network in each form that ONNX Runtime's quantisers write."""

import logging
import warnings
from collections import Counter

import onnx
import onnxruntime

from tests.support.helpers import normal, write_onnx

FORMS = ("qdq", "qdq by channel", "operators", "dynamic", "blocks")
IMAGES = {"x": normal(64, 3, 8, 8)}
_NETWORK = """net (float[n, 3, 8, 8] x) => (float[n, 5] y) {
    [conv] a = Conv(x, w1, b1) [relu] r = Relu(a) [pool] p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    [flat] f = Flatten(p) [dense] h = Gemm<transB = 1>(f, w2, b2) [relu2] s = Relu(h) [head] y = MatMul(s, w3) }"""


def float_network(path):
    shapes = {"w1": (4, 3, 3, 3), "b1": (4,), "w2": (40, 36), "b2": (40,), "w3": (40, 5)}
    return write_onnx(path, _NETWORK, **{name: normal(*shape) / 5 for name, shape in shapes.items()})


def quantized(path, form, feeds=IMAGES, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        try:
            _quantize(path, target := path.with_name(f"{path.stem} {form}.onnx"), form, feeds, options)
        finally:
            logging.disable(logging.NOTSET)
    return target


def _quantize(path, target, form, feeds, options):
    from onnxruntime import quantization
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    class Batches(quantization.CalibrationDataReader):
        def __init__(self):
            self.left = [feeds]

        def get_next(self):
            return self.left.pop() if self.left else None

    if form == "dynamic":
        quantization.quantize_dynamic(path, target, weight_type=quantization.QuantType.QUInt8, **options)
    elif form == "blocks":
        quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=16, **options)
        quantizer.process()
        onnx.save(quantizer.model.model, target)
    elif form == "operators":
        options = {"op_types_to_quantize": ["Conv", "MatMul", "Relu", "MaxPool"]} | options
        kinds = {"quant_format": quantization.QuantFormat.QOperator, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(path, target, Batches(), reduce_range=True, **kinds, **options)
    else:
        quantization.quantize_static(path, target, Batches(), per_channel="channel" in form, **options)


def judged(path, feeds):
    """The first output in ONNX Runtime, with its integer kernels in their exact mode."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(path, options).run(None, feeds)[0]


def structure(path):
    graph = onnx.load(path).graph
    nodes = sorted((node.op_type, *node.input, *node.output) for node in graph.node)
    return nodes, sorted((item.name, item.data_type, *item.dims) for item in graph.initializer)


def kernels(path):
    """The ops that ONNX Runtime fuses the file into."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(path.with_name("fused.onnx"))
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    onnxruntime.InferenceSession(path, options)
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)
