"""What is timed. A contender takes a thread count and returns a function that works once and gives its result."""

from dataclasses import dataclass, replace
from functools import partial

import inference
import models
import narrow_models
import training

RUNTIMES = {"unfreeze": inference.unfreeze, "ONNX Runtime": inference.onnxruntime, "OpenVINO": inference.openvino}


@dataclass
class Workload:
    contenders: dict
    prepare: object = int
    """Fetches the model, in a process of its own, before any contender starts."""
    checked_calls: int = 1
    """How many results are compared. A training step shows its update only in the next loss."""
    tolerance: float = 1e-4
    """As a share of the largest magnitude in the result."""


def on_each_runtime(contender, file, *arguments):
    return Workload({name: partial(contender, runtime, *arguments) for name, runtime in RUNTIMES.items()}, file)


def once(file, feeds):
    return on_each_runtime(inference.once, file, file, feeds)


def decoding(file, cache):
    return on_each_runtime(inference.decoding, file, file, cache)


def rounding(workload):
    """Each runtime rounds a few activations the other way, and later layers make more of that."""
    return replace(workload, tolerance=0.1)


def steps(contenders, prepare=int):
    return Workload(contenders, prepare, checked_calls=3, tolerance=1e-3)


def pooled_steps(file, module, feeds, time_axis):
    ours, theirs = partial(training.unfreeze_pooled, file), partial(training.pytorch_pooled, module)
    return steps({"unfreeze": partial(ours, feeds, time_axis), "PyTorch": partial(theirs, feeds, time_axis)}, file)


MINILM_TRAINERS = {"unfreeze": training.unfreeze_minilm, "PyTorch": training.pytorch_minilm}
MINILM_TRAINERS["torch.compile"] = partial(training.pytorch_minilm, compiled=True)
WORKLOADS = {
    "MiniLM inference, 1x16": once(models.minilm_file, inference.tokens(1, 16)),
    "MiniLM inference, 8x128": once(models.minilm_file, inference.tokens(8, 128)),
    "MiniLM, batch 2, 20 new lengths": on_each_runtime(inference.changing_lengths, models.minilm_file),
    "ResNet-50 inference, batch 1": once(models.resnet_file, inference.images(1)),
    "MobileNetV2 inference, batch 1": once(models.mobilenet_file, inference.images(1)),
    "LSTM 2x256, 100 steps, batch 1": once(models.lstm_file, inference.sequences(100, 1)),
    "distilgpt2, 32 tokens one by one": decoding(models.decoder_file, models.GPT2_CACHE),
    "MiniLM AdamW step, 8x128": steps(MINILM_TRAINERS, models.minilm_file),
    "ResNet-50 SGD step, batch 4": steps(
        {"unfreeze": training.unfreeze_resnet, "PyTorch": training.pytorch_resnet}, models.resnet_file
    ),
    "64-128-10 MLP, SGD step, batch 32": steps({"unfreeze": training.unfreeze_mlp, "JAX": training.jax_mlp}),
    "gradient over a million 3-vectors": Workload({"unfreeze": training.unfreeze_vectors, "JAX": training.jax_vectors}),
}
SEQUENCES, SOUND = inference.sequences(64, 16), inference.noise(1, 80, 3000)
WORKLOADS |= {
    "more: LSTM 2x256, 64 steps, batch 16": once(models.lstm_file, SEQUENCES),
    "more: U-Net with group norm, 128x128": once(models.unet_file, inference.noise(1, 3, 128, 128)),
    "more: Whisper's encoder": once(models.whisper_file, SOUND),
    "more: AdamW step of the LSTM": pooled_steps(models.lstm_file, models.lstm_module, SEQUENCES, 0),
    "more: AdamW step of Whisper": pooled_steps(models.whisper_file, models.whisper_module, SOUND, 1),
}
WORKLOADS |= {
    "narrow: MiniLM in dynamic int8, 4x64": rounding(once(narrow_models.minilm_int8, inference.tokens(4, 64))),
    "narrow: MiniLM in float16, 4x64": replace(
        once(narrow_models.minilm_float16, inference.tokens(4, 64)), tolerance=5e-3
    ),
    "narrow: ResNet-50 in static int8, batch 1": rounding(once(narrow_models.resnet_int8, inference.images(1))),
    "narrow: MobileNetV2 in static int8, batch 1": rounding(once(narrow_models.mobilenet_int8, inference.images(1))),
    "narrow: six-layer Llama in 4 bits, one token": once(
        narrow_models.llama_4_bits, inference.next_token(narrow_models.LLAMA_CACHE)
    ),
    "narrow: SmolLM2-135M in 4 bits, 32 tokens": decoding(narrow_models.smollm_4_bits, narrow_models.SMOLLM_CACHE),
}
