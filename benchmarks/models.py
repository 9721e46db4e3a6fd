"""The models that the benchmarks use, as PyTorch modules and as ONNX files that are fetched or exported once."""

import os
import warnings
from pathlib import Path

FOLDER = Path(os.environ.get("UNFREEZE_BENCHMARK_MODELS", Path(__file__).parent.parent / "build" / "models"))
GPT2_CACHE = (12, 12, 64)
"""How many tensors of keys and values, and the heads and width of each."""


def _exported(name, build, example, axes):
    """`example` and `axes` go by input name. Weights that are not pretrained come from a fixed seed."""
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        import torch

        FOLDER.mkdir(parents=True, exist_ok=True)
        inputs = tuple(torch.ones(shape, dtype=getattr(torch, dtype)) for shape, dtype in example.values())
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(build(), inputs, path, dynamo=False, input_names=list(example), dynamic_axes=axes)
    return str(path)


def minilm_file():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm_module():
    from transformers import AutoModel

    return AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False).eval()


def resnet_module():
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=False).eval()


def folded_resnet_module():
    """With each batch norm folded into its convolution, as in the exported file."""
    import torch

    model = resnet_module()
    for layer in list(model.modules()):
        if hasattr(layer, "convolution"):
            layer.convolution = torch.nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization)
            layer.normalization = torch.nn.Identity()
    return model.requires_grad_()


def _image_model_file(name, build):
    return _exported(name, build, {"pixel_values": ((2, 3, 224, 224), "float32")}, {"pixel_values": {0: "batch"}})


def resnet_file():
    return _image_model_file("resnet-50", resnet_module)


def _resnet18_module():
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    sizes = {"layer_type": "basic", "depths": [2, 2, 2, 2], "hidden_sizes": [64, 128, 256, 512]}
    return ResNetForImageClassification(ResNetConfig(num_labels=1000, return_dict=False, **sizes)).eval()


def resnet18_file():
    return _image_model_file("resnet-18", _resnet18_module)


def _mobilenet_module():
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000, tf_padding=False, return_dict=False))
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
    return model.eval()


def mobilenet_file():
    return _image_model_file("mobilenet-v2", _mobilenet_module)


def lstm_module():
    import torch

    torch.manual_seed(0)
    return torch.nn.LSTM(128, 256, num_layers=2).eval()


def lstm_file():
    return _exported("lstm", lstm_module, {"x": ((5, 1, 128), "float32")}, {"x": {0: "time", 1: "batch"}})


def whisper_module():
    """The encoder of Whisper's tiny size, with random weights."""
    import torch
    from transformers import WhisperConfig
    from transformers.models.whisper.modeling_whisper import WhisperEncoder

    torch.manual_seed(0)
    return WhisperEncoder(WhisperConfig(return_dict=False)).eval()


def whisper_file():
    return _exported("whisper", whisper_module, {"x": ((1, 80, 3000), "float32")}, {"x": {0: "batch"}})


def _unet_module():
    import torch
    from torch import nn

    def block(inputs, outputs):
        layers = [(nn.Conv2d(n, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()) for n in (inputs, outputs)]
        return nn.Sequential(*layers[0], *layers[1])

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.ModuleList([block(3, 32), block(32, 64)])
            self.middle, self.up = block(64, 128), nn.ModuleList([block(192, 64), block(96, 32)])
            self.head = nn.Conv2d(32, 3, 1)

        def forward(self, x):
            skips = []
            for layer in self.down:
                skips.append(layer(x))
                x = nn.functional.max_pool2d(skips[-1], 2)
            x = self.middle(x)
            for layer in self.up:
                x = layer(torch.cat([nn.functional.interpolate(x, scale_factor=2), skips.pop()], 1))
            return self.head(x)

    torch.manual_seed(0)
    return UNet().eval()


def unet_file():
    return _exported("unet", _unet_module, {"x": ((2, 3, 128, 128), "float32")}, {"x": {0: "batch"}})


def _step_module(build):
    import torch
    import transformers

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = build()

        def forward(self, ids, mask, *past):
            cache = transformers.DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            result = self.model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True)
            return result.logits, *(part for kept in result.past_key_values.layers for part in (kept.keys, kept.values))

    return Step().eval()


def past_names(cache):
    return [f"past_{number}" for number in range(cache[0])]


def step_file(name, build, cache):
    """One step of the language model that `build` gives."""
    past, (_, heads, width) = past_names(cache), cache
    example = {"ids": ((2, 3), "int64"), "mask": ((2, 8), "int64")}
    example |= dict.fromkeys(past, ((2, heads, 5, width), "float32"))
    axes = {"ids": {0: "batch", 1: "new"}, "mask": {0: "batch", 1: "total"}}
    axes |= {item: {0: "batch", 2: "past"} for item in past}
    return _exported(name, lambda: _step_module(build), example, axes)


def _distilgpt2():
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def decoder_file():
    return step_file("distilgpt2", _distilgpt2, GPT2_CACHE)


VISION_TRANSFORMERS = {"Swin": "Swin", "MobileViT": "MobileViT", "SegFormer": "Segformer"}


def vision_module(name):
    """The default size of its configuration, with random weights."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = getattr(transformers, f"{VISION_TRANSFORMERS[name]}Config")(num_labels=10)
    return getattr(transformers, f"{VISION_TRANSFORMERS[name]}ForImageClassification")(config).eval()


def vision_file(name):
    return _image_model_file(name.lower(), lambda: vision_module(name))
