"""Resizing, colours and boxes. Images are `(batch, height, width, channels)`, and mostly may lack the batch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core.variable import Variable
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.constants import constant_scalar
from unfreeze.formats.samediff.promotion import as_float
from unfreeze.formats.samediff.settings import numbered
from unfreeze.formats.samediff.table import B, I, Is, MaybeI, MaybeT, T, kernel

_METHODS = ("linear", "nearest", "cubic", "area", "gaussian", "lanczos3", "lanczos5", "mitchell")
_COORDINATES = ("asymmetric", "half_pixel", "tf_half_pixel_for_nn")
_ROUNDINGS = ("floor", "round_prefer_floor", "round_prefer_ceil", "ceil")


def _scalar(given: Variable | None, otherwise: Any, dtype: Any) -> Any:
    """A setting that is either an input or an argument."""
    return otherwise if given is None else ops.reshape(ops.cast(given, dtype), ())


def _size(x: Variable, size: Variable | None, arguments: Sequence[int], keep_ratio: bool = False) -> Any:
    if size is None and len(arguments) < 2:
        raise OpError("expected the height and width as a second input or as i_args")
    pair = arguments[:2] if size is None else ops.reshape(ops.cast(size, "int64"), (2,))
    if not keep_ratio:
        return pair
    return pair[0], (pair[0] * ops.size(x, -2) + ops.size(x, -3) - 1) // ops.size(x, -3)


def _classic_kernel(name: str, method: str) -> None:
    @kernel(name)
    def resize(
        x: Variable, size: Variable | None = None, *, sizes: Is, align_corners: B = False, half_pixel: B = False
    ) -> Any:
        image = x if method == "nearest" else as_float(x) if method == "linear" else ops.cast(x, "float32")
        return borrowed.classic_resize(image, _size(x, size, sizes), method, align_corners, half_pixel)


_classic_kernel("resize_bilinear", "linear")
_classic_kernel("resize_nearest_neighbor", "nearest")
_classic_kernel("resize_bicubic", "cubic")
_classic_kernel("resize_area", "area")


@kernel("resize_images")
def resize_images(
    x: Variable,
    size: Variable | None = None,
    method: Variable | None = None,
    *,
    arguments: Is,
    align_corners: B = False,
    keep_ratio: B = False,
) -> Any:
    number = (*arguments[2 if size is None else 0 :], 0)[0] if method is None else constant_scalar(method)
    name = numbered(_METHODS[:4], number, "a method")
    return borrowed.classic_resize(
        ops.cast(x, "float32"), _size(x, size, arguments, keep_ratio), name, align_corners, False
    )


@kernel("image_resize")
def image_resize(
    x: Variable,
    size: Variable,
    *,
    method: I = 0,
    coordinates: MaybeI = None,
    rounding: I = 0,
    cubic_coefficient: T = -0.5,
    keep_ratio: B = False,
    antialias: B = False,
    exclude_outside: B = True,
) -> Any:
    name = numbered(_METHODS, method, "a method")
    if coordinates is None:
        coordinates = 2 if name == "nearest" else 1
    options: dict[str, Any] = {
        "method": name,
        "coordinates": numbered(_COORDINATES, coordinates, "a coordinate mode"),
        "rounding": numbered(_ROUNDINGS, rounding, "a nearest mode"),
        "subpixels": borrowed.CUBIC_TABLE if name == "cubic" and not antialias else 0,
    }
    return ops.resize(
        x if name == "nearest" else ops.cast(x, "float32"),
        _size(x, size, (), keep_ratio),
        axes=(-3, -2),
        antialias=antialias,
        exclude_outside=exclude_outside,
        cubic_coefficient=cubic_coefficient,
        **options,
    )


@kernel("crop_and_resize")
def crop_and_resize(
    x: Variable, boxes: Variable, images: Variable, size: Variable, *, method: I = 0, fill: T = 0.0
) -> Any:
    name: Any = numbered(_METHODS[:2], method, "a method")
    image, numbers = ops.moveaxis(as_float(x), -1, 1), ops.reshape(ops.cast(images, "int64"), (-1,))
    crops = ops.crop_and_resize(image, as_float(boxes), numbers, _size(x, size, ()), method=name, fill=fill)
    return ops.moveaxis(crops, 1, -1)


def _conversion(name: str, source: Any, target: Any) -> None:
    @kernel(name)
    def convert(x: Variable, *, axis: I = -1) -> Any:
        return ops.cast(ops.convert_color(as_float(x), source, target, axis=axis), x.dtype)


_conversion("rgb_to_grs", "rgb", "gray")
for _space in ("hsv", "yiq", "yuv"):
    _conversion(f"rgb_to_{_space}", "rgb", _space)
    _conversion(f"{_space}_to_rgb", _space, "rgb")


def _adjusted(op: Any, x: Variable, given: Variable | None, amount: float | None, **options: Any) -> Any:
    if given is None and amount is None:
        raise OpError("expected the amount as a second input or in t_args")
    image = as_float(x)
    return ops.cast(op(image, _scalar(given, amount, image.dtype), **options), x.dtype)


@kernel("adjust_contrast")
def adjust_contrast(x: Variable, factor: Variable | None = None, *, amount: MaybeT = None) -> Any:
    """The older op takes one mean for the whole batch."""
    pixels = ops.reshape(x, (-1, ops.size(x, -1)))
    return ops.reshape(_adjusted(ops.adjust_contrast, pixels, factor, amount, axes=0), ops.shape(x))


@kernel("adjust_contrast_v2")
def adjust_contrast_v2(x: Variable, factor: Variable | None = None, *, amount: MaybeT = None) -> Any:
    return _adjusted(ops.adjust_contrast, x, factor, amount)


@kernel("adjust_hue")
def adjust_hue(x: Variable, delta: Variable | None = None, *, axis: I = -1, amount: MaybeT = None) -> Any:
    return _adjusted(ops.adjust_hue, x, delta, amount, axis=axis)


@kernel("adjust_saturation")
def adjust_saturation(x: Variable, factor: Variable | None = None, *, axis: I = -1, amount: MaybeT = None) -> Any:
    return _adjusted(ops.adjust_saturation, x, factor, amount, axis=axis)


@kernel("draw_bounding_boxes")
def draw_bounding_boxes(x: Variable, boxes: Variable, colors: Variable | None = None) -> Any:
    return borrowed.outlined(x, as_float(boxes), colors)


def _suppression(box_format: Any, *names: str) -> None:
    @kernel(*names)
    def suppress(
        boxes: Variable,
        scores: Variable,
        limit: Variable | None = None,
        overlap_threshold: Variable | None = None,
        score_threshold: Variable | None = None,
        *,
        count: MaybeI = None,
        overlap: T = 0.5,
        score: MaybeT = None,
    ) -> Any:
        if limit is None and count is None:
            raise OpError("expected the largest number of boxes as a third input or in i_args")
        boxes = as_float(boxes)
        indices, _ = ops.non_max_suppression(
            boxes,
            ops.cast(scores, boxes.dtype),
            _scalar(limit, count, "int64"),
            _scalar(overlap_threshold, overlap, boxes.dtype),
            _scalar(score_threshold, None if score is None else ops.cast(np.float64(score), boxes.dtype), boxes.dtype),
            box_format=box_format,
        )
        return ops.cast(indices, "int32")


_suppression("corners", "non_max_suppression", "non_max_suppression_v3")
_suppression("overlaps", "non_max_suppression_overlaps")
