"""Restates the layers of Keras 1 in the words of Keras 2. Their weights stay as they are stored."""

from __future__ import annotations

import re
from typing import Any

from unfreeze.formats.keras.model import Layer

_KINDS = {
    "Deconvolution2D": "Conv2DTranspose",
    "SeparableConvolution2D": "SeparableConv2D",
    "TimeDistributedDense": "Dense",
}
_KEYS = {
    "nb_filter": "filters",
    "filter_length": "kernel_size",
    "pool_length": "pool_size",
    "length": "size",
    **dict.fromkeys(("subsample", "subsample_length", "stride"), "strides"),
    "atrous_rate": "dilation_rate",
    "border_mode": "padding",
    "bias": "use_bias",
    "inner_activation": "recurrent_activation",
    "dropout_W": "dropout",
    "dropout_U": "recurrent_dropout",
    "p": "rate",
    "sigma": "stddev",
    "W_regularizer": "kernel_regularizer",
    "U_regularizer": "recurrent_regularizer",
    "b_regularizer": "bias_regularizer",
    "W_constraint": "kernel_constraint",
    "b_constraint": "bias_constraint",
}
_WINDOWS = (("nb_row", "nb_col"), ("kernel_dim1", "kernel_dim2", "kernel_dim3"))
_FORMATS = {"tf": "channels_last", "th": "channels_first"}
_ONLY_FOR_BUILDING = ("consume_less", "input_length", "input_dim", "output_shape_type", "output_mask_type", "mode_type")


def upgraded(kind: str, stored: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    kind = _KINDS.get(kind) or re.sub("^(Atrous)?Convolution", "Conv", kind)
    config = {_KEYS.get(key, key): value for key, value in stored.items() if not key.endswith("init")}
    for key in _ONLY_FOR_BUILDING:
        config.pop(key, None)
    for keys in _WINDOWS:
        if keys[0] in config:
            config["kernel_size"] = [config.pop(key) for key in keys]
    if "dim_ordering" in config:
        config["data_format"] = _FORMATS.get(ordering := config.pop("dim_ordering"), ordering)
    if kind == "Embedding":
        config |= {key.replace("kernel", "embeddings"): config.pop(key) for key in list(config) if "kernel" in key}
    elif "output_dim" in config:
        config["units"] = config.pop("output_dim")
    elif kind.startswith("ZeroPadding"):
        config["padding"] = _paddings(config["padding"], kind)
    return kind, config


def complete_layouts(layers: list[Layer]) -> None:
    """Some layers did not store their layout, which was then a setting of the user's. The others tell what it was."""
    stated = next((layer.config["data_format"] for layer in layers if "data_format" in layer.config), None)
    for layer in layers:
        if re.fullmatch("(ZeroPadding|UpSampling|Cropping|SpatialDropout)[23]D", layer.kind):
            layer.config.setdefault("data_format", stated)


def _paddings(stored: Any, kind: str) -> Any:
    if isinstance(stored, dict):
        sides = ("left", "right") if kind.endswith("1D") else ("top", "bottom", "left", "right")
        stored = [stored.get(f"{side}_pad", 0) for side in sides]
    return [stored[:2], stored[2:]] if isinstance(stored, list) and len(stored) == 4 else stored
