"""Preprocessing of images."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.formats.importing.borrowed import classic_resize
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.rules import Function, rule

_CLASSIC = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
_OTHERS = {"mitchellcubic": "mitchell", "bilinear": "linear", "bicubic": "cubic"}
_AUGMENTATIONS = (
    "AugMix CutMix MixUp Mosaic RandAugment Solarization RandomBrightness RandomColorDegeneration RandomColorJitter "
    "RandomContrast RandomElasticTransform RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomHeight "
    "RandomHue RandomInvert RandomPerspective RandomPosterization RandomRotation RandomSaturation RandomSharpness "
    "RandomShear RandomTranslation RandomWidth RandomZoom"
)


def resized(image: Any, size: Any, method: str, antialias: bool = False) -> Any:
    """As `tf.image.resize` does it, with channels last."""
    if method == "nearest" or (method in _CLASSIC and not antialias):
        return classic_resize(image, size, _CLASSIC[method], False, True)
    if method == "area":
        return classic_resize(image, size, method, False, False)
    options: dict[str, Any] = {"method": _OTHERS.get(method, method), "antialias": antialias}
    return ops.resize(image, size, axes=(-3, -2), exclude_outside=True, cubic_coefficient=-0.5, **options)


def with_channels_last(call: Call, x: Any, function: Function) -> Any:
    return ops.moveaxis(function(ops.moveaxis(x, -3, -1)), -1, -3) if call.is_channels_first else function(x)


def _middle(image: Any, height: Any, width: Any) -> Any:
    top, left = (ops.size(image, -3) - height) // 2, (ops.size(image, -2) - width) // 2
    return ops.slice(image, [top, left], [top + height, left + width], [-3, -2])


def _at_aspect(image: Any, height: int, width: int) -> tuple[Any, Any]:
    """The height that goes with the image's width, and the width that goes with its height."""
    return ops.size(image, -2) * height // width, ops.size(image, -3) * width // height


def _cropped_to_aspect(image: Any, height: int, width: int) -> Any:
    fitting = zip(_at_aspect(image, height, width), (-3, -2), strict=True)
    return _middle(image, *(ops.maximum(ops.minimum(size, ops.size(image, axis)), 1) for size, axis in fitting))


def _padded_to_aspect(image: Any, height: int, width: int, fill: float) -> Any:
    fitting = zip(_at_aspect(image, height, width), (-3, -2), strict=True)
    margins = [ops.maximum(size - ops.size(image, axis), 0) // 2 for size, axis in fitting]
    return ops.pad(image, [(margin, margin) for margin in margins], value=fill, axes=[-3, -2])


@rule("Resizing")
def resizing(call: Call, x: Any) -> Any:
    call.ignore("fill_mode")
    size, fill = [call.require("height"), call.require("width")], call.get("fill_value", 0.0)

    def resize(image: Any) -> Any:
        if call.get("crop_to_aspect_ratio"):
            image = _cropped_to_aspect(image, *size)
        elif call.get("pad_to_aspect_ratio"):
            image = _padded_to_aspect(image, size[0], size[1], fill)
        return resized(image, size, call.get("interpolation", "bilinear"), bool(call.get("antialias")))

    y = with_channels_last(call, call.floats(x), resize)
    if call.major == 3 and x.dtype.kind in "iu":
        return ops.cast(ops.clip(ops.round(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max), x.dtype)
    return y


@rule("CenterCrop")
def center_crop(call: Call, x: Any) -> Any:
    size = [call.require("height"), call.require("width")]

    def crop(image: Any) -> Any:
        if any(isinstance(had, int) and had < wanted for had, wanted in zip(image.shape[-3:], size, strict=False)):
            return resized(_cropped_to_aspect(image, *size), size, "bilinear")
        return ops.reshape(_middle(image, *size), [ops.shape(image)[:-3], *size, ops.size(image, -1)])

    return with_channels_last(call, call.floats(x), crop)


@rule("AutoContrast")
def auto_contrast(call: Call, x: Any) -> Any:
    (bottom, top), x = call.require("value_range"), call.floats(x)
    call.ignore("data_format")
    low, high = ops.min(x, (1, 2), keepdims=True), ops.max(x, (1, 2), keepdims=True)
    return ops.where(high > low, bottom + (top - bottom) * ops.divide_no_nan(x - low, high - low), x)


@rule(*_AUGMENTATIONS.split())
def augmentation(call: Call, x: Any) -> Any:
    """In inference these do nothing."""
    call.ignore(*call.attributes)
    call.translation.idle_in_training[f"{call.layer.kind} layers"] = None
    return call.floats(x)


@rule("RandomCrop")
def random_crop(call: Call, x: Any) -> Any:
    x, size = augmentation(call, x), [call.require("height"), call.require("width")]
    if call.major == 3:
        raise NotImplementedError("what it does in inference differs between releases of Keras 3; use CenterCrop")
    return resized(_cropped_to_aspect(x, *size), size, "bilinear")
