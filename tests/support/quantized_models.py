"""A small network in each form that ONNX Runtime's quantisers write."""

import logging
import warnings

import onnx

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
