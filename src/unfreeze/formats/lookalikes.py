"""Files that people take for a model we read: what each is, and how to get one that we do read."""

from __future__ import annotations

from pathlib import Path

from unfreeze.formats.files import zip_members

_FROM_PYTORCH = "load it in PyTorch, call torch.onnx.export(model, example_inputs, 'model.onnx'), and load that"
_PYTORCH = f"a PyTorch checkpoint, which needs the model's Python code; {_FROM_PYTORCH}"
_OLD_PYTORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def describe(path: Path, head: bytes) -> str | None:
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        return "a Git LFS pointer, not the model itself; run `git lfs install` and `git lfs pull` in its repository"
    if head.startswith(b"\x80") and _OLD_PYTORCH_MAGIC in head[:32]:
        return _PYTORCH
    if head[8:10] in (b'{"', b"{}", b"{ ", b"{\n") and head[4:8] == bytes(4):
        return (
            "a safetensors file, which holds weights but no graph; export the model to ONNX with its own code, "
            "for a Hugging Face model with `optimum-cli export onnx --model NAME folder`"
        )
    members = set(zip_members(path, head.lstrip(b"\0")))
    if models := sorted(name for name in members if name.endswith(".tflite")):
        return f"a bundle of models, such as a MediaPipe task; unzip it, and load one of {models[:5]}"
    inner = {name.partition("/")[2] for name in members}
    if {"data.pkl", "constants.pkl"} <= inner or "archive_format" in inner:
        return f"a TorchScript or torch.export archive from PyTorch; {_FROM_PYTORCH}"
    if "data.pkl" in inner:
        return _PYTORCH
    if "configuration.json" in members and not members.isdisjoint({"coefficients.bin", "noParams.marker"}):
        return (
            "a DL4J network (MultiLayerNetwork or ComputationGraph), which holds layers and not a SameDiff graph; "
            "rebuild it in SameDiff and save that as .fb, or if it came from Keras, load that file"
        )
    return None
