"""Resampling, regions, boxes and image files."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import assumptions, dtypes
from unfreeze.core.variable import Variable, rank, sizes_of
from unfreeze.formats.importing.constants import constant_list
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules._reading import known_list, one_of
from unfreeze.ops.images.image_files import decode_image
from unfreeze.ops.quantized.quantization import differentiable, quantize
from unfreeze.ops.shapes.coordinates import extents

_METHODS = {"nearest": "nearest", "linear": "linear", "cubic": "cubic", "bilinear": "linear", "bicubic": "cubic"}


def _resampled(x: Variable, *operands: Any, **options: Any) -> Any:
    if options["method"] == "nearest" or dtypes.is_float(x.dtype):
        return ops.resize(x, *operands, **options)
    blended = ops.resize(ops.cast(levels := differentiable(x), "float64"), *operands, **options)
    return ops.cast(ops.round(blended), x.dtype) if levels is x else quantize(blended, 1.0, dtype=x.dtype)[0]


def _early_resize(node: Source, x: Variable, scales: Sequence[float]) -> Any:
    """Upsample, and Resize in opset 10."""
    options = {"method": one_of(node, "mode", _METHODS), "coordinates": "asymmetric"}
    if x.shape is not None and len(scales) != len(x.shape):
        raise ValueError(f"expected a scale for each of the {len(x.shape)} axes, got {scales}")
    for rounding, shrinks in (("ceil", True), ("floor", False)):
        if axes := [axis for axis, scale in enumerate(scales) if scale != 1 and (scale < 1) == shrinks]:
            x = _resampled(x, scale=[scales[axis] for axis in axes], axes=axes, rounding=rounding, **options)
    return x


@rule("Upsample")
def _upsample(node: Source, x: Variable, scales: Variable | None = None) -> Any:
    return _early_resize(node, x, node.require("scales") if scales is None else constant_list(scales))


def _unless_empty(operand: Variable | None) -> Variable | None:
    """Opset 11 leaves out an input by giving an empty tensor."""
    return None if operand is None or operand.shape == (0,) else operand


@rule("Resize")
def _resize(
    node: Source,
    x: Variable,
    region: Variable | None = None,
    scales: Variable | None = None,
    sizes: Variable | None = None,
) -> Any:
    if node.opset < 11:
        if region is None:
            raise ValueError("expected scales")
        return _early_resize(node, x, constant_list(region))
    scales, sizes = _unless_empty(scales), _unless_empty(sizes)
    if scales is not None and sizes is not None:
        scales, sizes = (item if constant_list(item) else None for item in (scales, sizes))
    if (scales is None) == (sizes is None):
        raise ValueError("expected either scales or sizes")
    coordinates, axes = node.get("coordinate_transformation_mode", "half_pixel"), node.get("axes") or range(rank(x))
    options = {
        "method": one_of(node, "mode", _METHODS),
        "rounding": node.get("nearest_mode", "round_prefer_floor"),
        "aspect": node.get("keep_aspect_ratio_policy", "stretch"),
        "antialias": bool(node.get("antialias", 0)),
        "exclude_outside": bool(node.get("exclude_outside", 0)),
        "cubic_coefficient": node.get("cubic_coeff_a", -0.75),
        "fill": node.get("extrapolation_value", 0.0),
    }
    if coordinates != "tf_crop_and_resize":
        options["coordinates"], region = coordinates, None
    elif _unless_empty(region) is None:
        region = node.literal([0] * len(axes) + [1] * len(axes), "float32")
    if scales is None or region is not None or (known := known_list(scales)) is None:
        return _resampled(x, sizes, scales, region, axes=axes, **options)
    if len(known) != len(axes):
        raise ValueError(f"expected a scale for each of the {len(axes)} axes, got {known}")
    changed = {axis: scale for axis, scale in zip(axes, known, strict=True) if scale != 1}
    return _resampled(x, scale=list(changed.values()), axes=list(changed), **options) if changed else x


@rule("CenterCropPad")
def _center_crop_pad(node: Source, x: Variable, shape: Variable) -> Any:
    axes = node.get("axes") or range(rank(x))
    if shape.shape is not None:
        assumptions.require_equal(sizes_of(shape)[0], len(axes), "the length of shape and the number of axes")
    for number, axis in enumerate(axes):
        extent, length = ops.size(x, axis), as_dtype(shape[number], "int64")
        start, missing = ops.maximum(extent - length, 0) // 2, ops.maximum(length - extent, 0)
        kept = ops.slice(x, [start], [start + length], (axis,))
        x = ops.pad(kept, (missing // 2, missing - missing // 2), axes=(axis,))
    return x


@rule("GridSample")
def _grid_sample(node: Source, x: Variable, grid: Variable) -> Any:
    method: Any = one_of(node, "mode", {"linear": "linear", **_METHODS})
    options = {"padding": node.get("padding_mode", "zeros"), "align_corners": bool(node.get("align_corners", 0))}
    real = x if dtypes.is_float(x.dtype) else ops.cast(x, "float64")
    return as_dtype(ops.grid_sample(real, grid, method=method, **options), x.dtype)


@rule("AffineGrid")
def _affine_grid(node: Source, theta: Variable, size: Variable) -> Any:
    return ops.affine_grid(theta, size[2:], align_corners=bool(node.get("align_corners", 0)))


@rule("RoiAlign")
def _roi_align(node: Source, x: Variable, boxes: Variable, images: Variable) -> Any:
    half_pixel = one_of(node, "coordinate_transformation_mode", {"half_pixel": True, "output_half_pixel": False})
    reduction: Any = one_of(node, "mode", {"avg": "mean", "max": "max"})
    return ops.roi_align(
        x,
        boxes,
        images,
        (node.get("output_height", 1), node.get("output_width", 1)),
        spatial_scale=node.get("spatial_scale", 1.0),
        samples=node.get("sampling_ratio", 0),
        reduction=reduction,
        half_pixel=half_pixel and node.opset >= 16,
    )


@rule("MaxRoiPool")
def _max_roi_pool(node: Source, x: Variable, regions: Variable) -> Any:
    scaled = regions[:, 1:] * node.get("spatial_scale", 1.0)
    corners = ops.cast(ops.sign(scaled) * ops.floor(abs(scaled) + 0.5), "int64")
    pixels, filled = [], []
    for axis, bins in enumerate(node.require("pooled_shape")):  # each array here is (regions, bins)
        first, extent = corners[:, 1 - axis, None], ops.size(x, axis + 2)
        length, numbers = ops.maximum(corners[:, 3 - axis, None] - first + 1, 1), np.arange(bins)
        start = ops.clip(first + length * numbers // bins, 0, extent)
        stop = ops.clip(first + (length * (numbers + 1) + bins - 1) // bins, 0, extent)
        taps = start[..., None] + ops.iota(ops.maximum(ops.max(stop - start), 1))
        pixels.append(ops.maximum(ops.minimum(taps, stop[..., None] - 1), 0))  # short bins repeat their last pixel
        filled.append(stop > start)
    batch, channels, height, width = extents(x)
    images = ops.expand_dims(ops.cast(regions[:, 0], "int64"), range(1, 5))
    rows = (images * height + ops.expand_dims(pixels[0], (2, 4))) * width + ops.expand_dims(pixels[1], (1, 3))
    largest = ops.max(ops.take(ops.reshape(ops.moveaxis(x, 1, -1), (batch * height * width, channels)), rows), (3, 4))
    return ops.where(filled[0][:, None, :, None] & filled[1][:, None, None, :], ops.moveaxis(largest, -1, 1), 0)


@rule("NonMaxSuppression")
def _non_max_suppression(
    node: Source,
    boxes: Variable,
    scores: Variable,
    limit: Variable | None = None,
    overlap: Variable | None = None,
    least_score: Variable | None = None,
) -> Any:
    box_format: Any = one_of(node, "center_point_box", {0: "corners", 1: "center"})
    settings = 0 if limit is None else limit, 0.0 if overlap is None else overlap, least_score
    return ops.non_max_suppression(boxes, scores, *settings, box_format=box_format)[0]


@rule("ImageDecoder")
def _image_decoder(node: Source, stream: Variable) -> Any:
    return decode_image(stream, node.get("pixel_format", "RGB"))
