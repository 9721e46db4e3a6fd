"""The model files that the benchmark uses, fetched or exported once."""

import os
from pathlib import Path

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
FOLDER = Path(os.environ.get("UNFREEZE_BENCHMARK_MODELS", Path(__file__).parent.parent / "build" / "models"))


def minilm_file():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def minilm_module():
    from transformers import AutoModel

    return AutoModel.from_pretrained(MINILM, add_pooling_layer=False).eval()


def resnet_module():
    from transformers import AutoModelForImageClassification

    return AutoModelForImageClassification.from_pretrained(RESNET, return_dict=False).eval()


def resnet_file():
    path = FOLDER / "resnet-50.onnx"
    if not path.exists():
        import torch

        FOLDER.mkdir(parents=True, exist_ok=True)
        names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
        example = (torch.zeros(2, 3, 224, 224),)
        torch.onnx.export(resnet_module(), example, path, dynamic_shapes=({0: "batch"},), verbose=False, **names)
    return str(path)
