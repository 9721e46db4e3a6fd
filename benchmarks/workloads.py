"""What is timed. A contender takes a thread count and returns a function that works once and gives its result."""

from dataclasses import dataclass
from functools import partial

import inference
import models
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


def steps(contenders, prepare=int):
    return Workload(contenders, prepare, checked_calls=3, tolerance=1e-3)


MINILM_TRAINERS = {"unfreeze": training.unfreeze_minilm, "PyTorch": training.pytorch_minilm}
MINILM_TRAINERS["torch.compile"] = partial(training.pytorch_minilm, compiled=True)
WORKLOADS = {
    "MiniLM inference, 1x16": once(models.minilm_file, inference.tokens(1, 16)),
    "MiniLM inference, 8x128": once(models.minilm_file, inference.tokens(8, 128)),
    "MiniLM, batch 2, 20 new lengths": on_each_runtime(inference.changing_lengths, models.minilm_file),
    "ResNet-50 inference, batch 1": once(models.resnet_file, inference.images(1)),
    "MobileNetV2 inference, batch 1": once(models.mobilenet_file, inference.images(1)),
    "LSTM 2x256, 100 steps, batch 1": once(models.lstm_file, inference.sequences(100, 1)),
    "distilgpt2, 32 tokens one by one": on_each_runtime(inference.decoding, models.decoder_file),
    "MiniLM AdamW step, 8x128": steps(MINILM_TRAINERS, models.minilm_file),
    "ResNet-50 SGD step, batch 4": steps(
        {"unfreeze": training.unfreeze_resnet, "PyTorch": training.pytorch_resnet}, models.resnet_file
    ),
    "64-128-10 MLP, SGD step, batch 32": steps({"unfreeze": training.unfreeze_mlp, "JAX": training.jax_mlp}),
    "gradient over a million 3-vectors": Workload({"unfreeze": training.unfreeze_vectors, "JAX": training.jax_vectors}),
}
