"""What is timed. A contender takes a thread count and returns a function that works once and gives its result."""

from dataclasses import dataclass
from functools import partial

import models
import numpy as np

HIDDEN = "last_hidden_state"
ADAMW = {"lr": 1e-4, "weight_decay": 0.01}


@dataclass
class Workload:
    contenders: dict
    prepare: object
    """Fetches the model, in a process of its own, before any contender starts."""
    checked_calls: int = 1
    """How many results are compared. A training step shows its update only in the next loss."""
    tolerance: float = 1e-4
    """As a share of the largest magnitude in the result."""


def tokens(batch, length):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def images(batch):
    return {"pixel_values": np.random.default_rng(0).standard_normal((batch, 3, 224, 224), np.float32)}


def require_compiled(summary):
    if summary.fallbacks:
        raise SystemExit(f"these nodes fell back to NumPy: {summary.fallbacks}")


def unfreeze_inference(file, feeds, threads):
    import unfreeze as uf

    graph = uf.load(file())
    require_compiled(graph.explain(feeds))
    return lambda: next(iter(graph.run(feeds, engine="compiled").values()))


def onnxruntime_inference(file, feeds, threads):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file(), options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feeds)[0]


def pytorch_inference(module, feeds, threads):
    import torch

    torch.set_num_threads(threads)
    model, tensors = module(), {name: torch.from_numpy(array) for name, array in feeds.items()}
    return torch.inference_mode()(lambda: model(**tensors)[0].numpy())


def inference(file, module, feeds):
    contenders = {
        "unfreeze": partial(unfreeze_inference, file, feeds),
        "ONNX Runtime": partial(onnxruntime_inference, file, feeds),
        "PyTorch": partial(pytorch_inference, module, feeds),
    }
    return Workload(contenders, file)


def head_and_labels(batch):
    return 0.05 * np.random.default_rng(1).standard_normal((384, 3), np.float32), np.arange(batch) % 3


def unfreeze_step(feeds, threads):
    import unfreeze as uf

    head, labels = head_and_labels(len(feeds["input_ids"]))
    graph, feeds = uf.load(models.minilm_file()), feeds | {"labels": labels}
    graph.unfreeze()
    logits = uf.ops.mean(graph[HIDDEN], axis=1) @ graph.parameter("head", head)
    loss = uf.losses.cross_entropy(logits, graph.placeholder("labels", "int64", ("batch_size",)))
    trainer = uf.Trainer(loss, uf.optim.AdamW(**ADAMW), engine="compiled")
    require_compiled(trainer.explain(feeds))
    return lambda: trainer.step(feeds)


def pytorch_step(feeds, threads):
    import torch

    torch.set_num_threads(threads)
    head, labels = map(torch.from_numpy, head_and_labels(len(feeds["input_ids"])))
    model, tensors = models.minilm_module(), {name: torch.from_numpy(array) for name, array in feeds.items()}
    optimizer = torch.optim.AdamW([*model.parameters(), head.requires_grad_()], fused=True, **ADAMW)

    def step():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(**tensors)[0].mean(1) @ head, labels)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def training(feeds):
    contenders = {"unfreeze": partial(unfreeze_step, feeds), "PyTorch": partial(pytorch_step, feeds)}
    return Workload(contenders, models.minilm_file, checked_calls=4, tolerance=1e-3)


WORKLOADS = {
    "MiniLM inference, 1x16": inference(models.minilm_file, models.minilm_module, tokens(1, 16)),
    "MiniLM inference, 8x128": inference(models.minilm_file, models.minilm_module, tokens(8, 128)),
    "MiniLM AdamW step, 8x128": training(tokens(8, 128)),
    "ResNet-50 inference, batch 1": inference(models.resnet_file, models.resnet_module, images(1)),
}
