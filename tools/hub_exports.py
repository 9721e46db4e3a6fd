"""Exports hub models with both of PyTorch's exporters, and records PyTorch's gradients, for compare_models.py.

python tools/hub_exports.py FOLDER [NAME ...]

Each model is exported for one size of inputs and recorded for another, so that its dynamic axes are put to use.
"""

import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import transformers


@dataclass
class Case:
    model: torch.nn.Module
    call: object
    """`call(model, *inputs)` gives a tuple of tensors."""
    inputs: object
    """`inputs(batch, length)` gives tensors by name."""
    axes: dict
    """The names of each input's dynamic axes."""
    fold: bool = True
    """Whether the exporters may fold constants, as they do by default. Folded weights have no twin to compare with."""


class Exported(torch.nn.Module):
    def __init__(self, case):
        super().__init__()
        self.model, self.call = case.model, case.call

    def forward(self, *inputs):
        return self.call(self.model, *inputs)


def tokens(batch, length):
    return torch.randint(100, 20000, (batch, length))


def mask(batch, length):
    """The first row has padding in it."""
    result = torch.ones(batch, length, dtype=torch.int64)
    result[0, 1:3] = 0
    return result


def minilm(repository):
    return Case(
        transformers.AutoModel.from_pretrained(repository),
        lambda model, ids, mask: model(input_ids=ids, attention_mask=mask).to_tuple(),
        lambda batch, length: {"ids": tokens(batch, length), "mask": mask(batch, length)},
        {name: {0: "batch", 1: "length"} for name in ("ids", "mask")},
    )


def gpt2(repository):
    model = transformers.AutoModelForCausalLM.from_pretrained(repository)
    past = [f"past_{layer}_{part}" for layer in range(model.config.n_layer) for part in ("key", "value")]

    def call(model, ids, mask, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True)
        return result.logits, *(part for layer in result.past_key_values.layers for part in (layer.keys, layer.values))

    def inputs(batch, length):
        new = length // 2
        cached = {name: torch.randn(batch, model.config.n_head, length, 64) for name in past}
        return {"ids": tokens(batch, new), "mask": mask(batch, length + new), **cached}

    axes = {"ids": {0: "batch", 1: "new"}, "mask": {0: "batch", 1: "total"}}
    return Case(model, call, inputs, axes | {name: {0: "batch", 2: "past"} for name in past})


def vision(model, call, scale, fold=True):
    def inputs(batch, length):
        return {"pixels": torch.randn(batch, 3, scale * length, scale * (length + 2))}

    return Case(model, call, inputs, {"pixels": {0: "batch", 2: "height", 3: "width"}}, fold)


def dinov2(repository):
    return vision(transformers.AutoModel.from_pretrained(repository), lambda model, x: model(x).to_tuple(), 14)


def resnet(repository):
    model = transformers.AutoModelForImageClassification.from_pretrained(repository)
    return vision(model, lambda model, x: (model(x).logits,), 11, fold=False)


def detr(repository):
    def call(model, pixels):
        result = model(pixels)
        return result.logits, result.pred_boxes

    return vision(transformers.AutoModelForObjectDetection.from_pretrained(repository), call, 16)


def whisper(repository):
    model, positions = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(repository), 100  # 2 seconds, not 30
    encoder = model.model.encoder
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:positions].clone())
    model.config.max_source_positions = positions

    def call(model, mel, ids, mask):
        return (model(input_features=mel, decoder_input_ids=ids, decoder_attention_mask=mask, use_cache=False).logits,)

    def inputs(batch, length):
        mel = torch.randn(batch, 80, 2 * positions) / 2
        return {"mel": mel, "ids": tokens(batch, length), "mask": mask(batch, length)}

    text = {0: "batch", 1: "length"}
    return Case(model, call, inputs, {"mel": {0: "batch"}, "ids": text, "mask": text})


CASES = {
    "sentence-transformers/all-MiniLM-L6-v2": minilm,
    "distilbert/distilgpt2": gpt2,
    "facebook/dinov2-small": dinov2,
    "microsoft/resnet-50": resnet,
    "facebook/detr-resnet-50": detr,
    "openai/whisper-tiny": whisper,
}


def record(module, inputs, path):
    floats = {name: x.requires_grad_() for name, x in inputs.items() if x.is_floating_point()}
    weights = dict(module.requires_grad_().named_parameters())
    outputs = module(*inputs.values())
    cotangents = [torch.randn_like(output) for output in outputs]
    torch.autograd.backward(outputs, cotangents)
    used = {name: weight for name, weight in weights.items() if weight.grad is not None}
    groups = {
        "feed": inputs,
        "cotangent": dict(enumerate(cotangents)),
        "input_gradient": {name: x.grad for name, x in floats.items()},
        "weight": used,
        "weight_gradient": {name: weight.grad for name, weight in used.items()},
    }
    np.savez(path, **{f"{kind} {name}": x.detach().numpy() for kind in groups for name, x in groups[kind].items()})


def export(repository, folder):
    torch.manual_seed(0)
    case = CASES[repository](repository)
    module, example = Exported(case).eval(), case.inputs(3, 8)
    folder.mkdir(parents=True, exist_ok=True)
    dynamic = tuple(dict.fromkeys(case.axes[name], torch.export.Dim.DYNAMIC) for name in example)
    exporters = {
        "torchscript": {"dynamo": False, "dynamic_axes": case.axes, "do_constant_folding": case.fold},
        "dynamo": {"dynamo": True, "dynamic_shapes": (dynamic,), "optimize": case.fold, "external_data": False},
    }
    for exporter, options in exporters.items():
        if not (path := folder / f"{exporter}.onnx").exists():
            partial = path.with_suffix(".partial")
            torch.onnx.export(module, tuple(example.values()), partial, input_names=list(example), **options)
            partial.rename(path)
            module.eval()
    record(module, case.inputs(2, 6), folder / "partial.npz")
    (folder / "partial.npz").rename(folder / "pytorch.npz")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in sys.argv[2:] or CASES:
        export(name, Path(sys.argv[1]) / name.split("/")[1])
