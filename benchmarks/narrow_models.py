"""Models in int8, 4 bits and float16, made once by ONNX Runtime's own tools where the hub has no such file."""

import functools
import logging

import models
import numpy as np

LLAMA_CACHE, SMOLLM_CACHE = (12, 4, 64), (60, 3, 64)
"""How many tensors of keys and values, and the heads and width of each."""


def _made_once(write):
    """`write` takes a path. The result gives that path, and calls `write` if nothing is there yet."""

    @functools.wraps(write)
    def file():
        path = models.FOLDER / f"{write.__name__.replace('_', '-')}.onnx"
        if not path.exists():
            models.FOLDER.mkdir(parents=True, exist_ok=True)
            logging.disable(logging.WARNING)
            write(path)
        return str(path)

    return file


def minilm_int8():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")


@_made_once
def minilm_float16(path):
    import onnx
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = OnnxModel(onnx.load(models.minilm_file()))
    model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(path))


def _write_static_int8(source, path):
    """Weights have 7 bits, since ONNX Runtime's and OpenVINO's sums saturate with 8 on a processor without VNNI."""
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        batches = iter(np.random.default_rng(1).standard_normal((2, 1, 3, 224, 224), np.float32))

        def get_next(self):
            return next(({"pixel_values": batch} for batch in self.batches), None)

    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    quantization.quantize_static(
        path, path, Images(), per_channel=True, reduce_range=True, activation_type=quantization.QuantType.QUInt8
    )


@_made_once
def resnet_int8(path):
    _write_static_int8(models.resnet_file(), path)


@_made_once
def mobilenet_int8(path):
    _write_static_int8(models.mobilenet_file(), path)


def _write_4_bits(name, build, cache, path):
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(models.step_file(name, build, cache)), block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def _llama():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "num_attention_heads": 12, "num_key_value_heads": 4}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=6, vocab_size=8000, **sizes))


def _smollm():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)


@_made_once
def llama_4_bits(path):
    _write_4_bits("llama", _llama, LLAMA_CACHE, path)


@_made_once
def smollm_4_bits(path):
    _write_4_bits("smollm2-135m", _smollm, SMOLLM_CACHE, path)
