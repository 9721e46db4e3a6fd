"""Decoding image files, with Pillow."""

from __future__ import annotations

import io
from typing import Literal

import numpy as np

from unfreeze._util.errors import MissingExtraError, OpError
from unfreeze._util.extras import import_extra
from unfreeze.core import assumptions
from unfreeze.core.op import primitive
from unfreeze.core.schema import Integer, Tensor
from unfreeze.core.types import TensorType

__all__: list[str] = []

_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")  # some of Pillow's others run outside programs


class _MissingDecoderError(MissingExtraError, OpError):
    """Callers catch either."""


def _image_type(stream: TensorType, pixel_format: str) -> TensorType:
    if stream.dtype != np.uint8 or stream.ndim != 1:
        raise OpError(f"expected a vector of uint8, got {stream}")
    return stream.with_shape((assumptions.unknown(), assumptions.unknown(), 1 if pixel_format == "Grayscale" else 3))


@primitive(_image_type)
def decode_image(stream: Integer, pixel_format: Literal["RGB", "BGR", "Grayscale"] = "RGB") -> Tensor:
    """The (height, width, channels) pixels of an image file. As in ONNX, a damaged file gives an empty image."""
    pillow = import_extra("PIL.Image", "images", "decoding an image", _MissingDecoderError)
    gray = pixel_format == "Grayscale"
    try:
        with pillow.open(io.BytesIO(stream.tobytes()), formats=_FORMATS) as image:
            pixels = np.asarray(image.convert("L" if gray else "RGB"))
    except (OSError, ValueError, SyntaxError):
        return np.zeros((0, 0, 1 if gray else 3), np.uint8)
    return pixels[..., None] if gray else pixels[..., ::-1] if pixel_format == "BGR" else pixels
