"""LoRA adapters as PEFT stores them: a folder, or here also its .safetensors file alone, with the settings inside."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from unfreeze._util.atomic import replacing
from unfreeze._util.errors import ModelFileError
from unfreeze._util.extras import import_extra
from unfreeze._util.text import listed
from unfreeze.passes.lora import Adapter

_WEIGHTS, _CONFIG, _PREFIX = "adapter_model.safetensors", "adapter_config.json", "base_model.model."
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


def _config(adapters: Mapping[str, Adapter]) -> dict[str, Any]:
    ranks = {name: adapter.first.shape[1] for name, adapter in adapters.items()}
    alphas = {name: adapter.scale * ranks[name] for name, adapter in adapters.items()}
    rank, alpha = (Counter(numbers.values()).most_common(1)[0][0] for numbers in (ranks, alphas))
    return {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": list(adapters),
        "rank_pattern": {name: own for name, own in ranks.items() if own != rank},
        "alpha_pattern": {name: own for name, own in alphas.items() if own != alpha},
    }


def write(adapters: Mapping[str, Adapter], path: Path) -> None:
    library, config = import_extra("safetensors.numpy", "language", "saving an adapter"), _config(adapters)
    tensors = {
        f"{_PREFIX}{name}.lora_{key}.weight": np.ascontiguousarray(array.T, np.float32)
        for name, adapter in adapters.items()
        for key, array in (("A", adapter.first), ("B", adapter.second))
    }
    files = {path: library.save(tensors, {"format": "pt", _CONFIG: json.dumps(config)})}
    if path.suffix.lower() != ".safetensors":
        files = {path / _WEIGHTS: files[path], path / _CONFIG: json.dumps(config, indent=2).encode()}
    try:
        for file, content in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            with replacing(file) as stream:
                stream.write(content)
    except OSError as error:
        raise ModelFileError(f"cannot save {str(path)!r}: {error.strerror}") from None


def read(path: Path) -> dict[str, Adapter]:
    library = import_extra("safetensors", "language", "loading an adapter")
    file = path / _WEIGHTS if path.is_dir() else path
    try:
        tensors = dict(library.deserialize(file.read_bytes()))
        with library.safe_open(file, "np") as opened:
            inside = None if path.is_dir() else (opened.metadata() or {}).get(_CONFIG)
        config = json.loads(inside or file.with_name(_CONFIG).read_bytes())
        return _adapters(tensors, config)
    except OSError as error:
        raise ModelFileError(f"cannot read {str(error.filename or file)!r}: {error.strerror}") from None
    except (library.SafetensorError, ValueError, TypeError, KeyError, AttributeError, re.error) as error:
        raise ModelFileError(f"cannot read {str(path)!r} as a LoRA adapter: {error}") from None


def _adapters(tensors: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Adapter]:
    if others := [key for key in tensors if not _KEY.fullmatch(key)]:
        raise ValueError(f"it also holds {listed(others, 3)}; only plain LoRA matrices can be applied")
    if config.get("peft_type") != "LORA" or config.get("alora_invocation_tokens") or config.get("layer_replication"):
        raise ValueError("its settings are not those of plain LoRA")
    if str(config.get("init_lora_weights")).lower().startswith(("pissa", "olora", "corda", "loftq")):
        raise ValueError("it was trained on changed weights; convert it to plain LoRA with PEFT first")
    pairs: dict[str, dict[str, Any]] = {}
    for key, tensor in tensors.items():
        name, part = _KEY.fullmatch(key).groups()  # type: ignore[union-attr]
        pairs.setdefault(name, {})[part] = np.frombuffer(tensor["data"], _DTYPES[tensor["dtype"]]).reshape(
            tensor["shape"]
        )
    adapters = {}
    for name, pair in pairs.items():
        if len(pair) < 2 or {array.ndim for array in pair.values()} != {2} or len(pair["A"]) != pair["B"].shape[1]:
            raise ValueError(f"expected two matrices of one rank for {name!r}")
        patterns = (config.get("alpha_pattern") or {}).items()
        alpha = next((own for key, own in patterns if re.fullmatch(rf"(.*\.)?({key})", name)), config["lora_alpha"])
        rank = math.sqrt(len(pair["A"])) if config.get("use_rslora") else len(pair["A"])
        adapters[name] = Adapter(pair["A"].T.astype("f"), pair["B"].T.astype("f"), alpha / max(rank, 1))
    return adapters
