"""Resizing, warping, colours and boxes. Images are `(batch, height, width, channels)`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable
from unfreeze.formats.importing import borrowed
from unfreeze.formats.importing.conversions import as_dtype, as_scalar, choice, int64
from unfreeze.formats.tensorflow.idioms import plain_rules, pull_back, require_ranks
from unfreeze.formats.tensorflow.source import Source, rule


def _resizing(op_type: str, method: str) -> None:
    @rule(op_type)
    def resize(node: Source, x: Variable, size: Variable) -> Any:
        flags = node.get("align_corners", False), node.get("half_pixel_centers", False)
        return borrowed.classic_resize(x if method == "nearest" else as_dtype(x, "float32"), size, method, *flags)

    def gradient(node: Source, g: Variable, x: Variable) -> Any:
        require_ranks(g, x)
        if method == "nearest":  # it is given the size, not the image
            x = ops.zeros([ops.size(g, 0), x, ops.size(g, 3)], g.dtype)
        return pull_back(lambda x: resize(node, x, ops.shape(g)[1:3]), [x], g)

    if method != "area":
        rule(f"{op_type}Grad")(gradient)


_resizing("ResizeBilinear", "linear")
_resizing("ResizeNearestNeighbor", "nearest")
_resizing("ResizeBicubic", "cubic")
_resizing("ResizeArea", "area")


def _lanczos(radius: int) -> Callable[[Any], Any]:
    def kernel(x: Any) -> Any:
        angle = math.pi * ops.maximum(x, 1e-3)
        wave = radius * ops.sin(angle) * ops.sin(angle / radius) / (angle * angle)
        return ops.where(x > radius, 0, ops.where(x <= 1e-3, 1, wave))

    return kernel


def _cubic(near: tuple[float, ...], far: tuple[float, ...]) -> Callable[[Any], Any]:
    def kernel(x: Any) -> Any:
        inner, outer = (((a * x + b) * x + c) * x + d for a, b, c, d in (near, far))
        return ops.where(x >= 2, 0, ops.where(x >= 1, outer, inner))

    return kernel


_KERNELS: dict[str, Callable[[Any], Any]] = {
    **{f"lanczos{radius}": _lanczos(radius) for radius in (1, 3, 5)},
    "gaussian": lambda x: ops.where(x >= 1.5, 0, ops.exp(-2 * x * x)),
    "box": lambda x: (ops.sign(0.5 - x) + 1) / 2,
    "triangle": lambda x: ops.maximum(1 - x, 0),
    "keyscubic": _cubic((1.5, -2.5, 0, 1), (-0.5, 2.5, -4, 2)),
    "mitchellcubic": _cubic((7 / 6, -2, 0, 8 / 9), (-7 / 18, 2, -10 / 3, 16 / 9)),
}
"""The weight of a pixel by its distance."""


@rule("ScaleAndTranslate")
def _scale_and_translate(node: Source, x: Variable, size: Variable, scale: Variable, shift: Variable) -> Any:
    kernel, x = choice(node, "kernel_type", _KERNELS, "lanczos3"), as_dtype(x, "float32")
    scale, shift = ops.stop_gradient(scale), ops.stop_gradient(shift)
    for axis, equation in enumerate(("oh,bhwc->bowc", "ow,bhwc->bhoc")):
        extent, step = ops.size(x, axis + 1), 1 / scale[axis]
        places = ((ops.cast(ops.iota(size[axis]), "float32") + 0.5) * step - shift[axis] * step)[:, None]
        distances = ops.abs(ops.cast(ops.iota(extent), "float32") + 0.5 - places)
        weights = kernel(distances * (1 / ops.maximum(step, 1)) if node.get("antialias", True) else distances)
        weights = ops.where((places >= 0) & (places <= ops.cast(extent, "float32")), weights, 0)
        x = ops.einsum(equation, ops.divide_no_nan(weights, ops.sum(weights, 1, True)), x)
    return x


def _reflected(place: Any, extent: Any) -> Any:
    period = 2 * extent
    below = ops.where(place < -period, period * ops.trunc(-place / period) + place, place)
    below = ops.where(below < -extent, below + period, -below - 1)
    above = place - period * ops.trunc(place / period)
    above = ops.where(above >= extent, period - above - 1, above)
    return ops.where(place < 0, below, ops.where(place > extent - 1, above, place))


def _wrapped(place: Any, extent: Any) -> Any:
    last = ops.maximum(extent - 1, 1)
    below, above = place + extent * (ops.trunc(-place / last) + 1), place - extent * ops.trunc(place / last)
    return ops.where(place < 0, below, ops.where(place > extent - 1, above, place))


@rule("ImageProjectiveTransformV2", "ImageProjectiveTransformV3")
def _projective_transform(node: Source, x: Variable, maps: Variable, size: Variable, fill: Any = None) -> Any:
    require_ranks(x, maps, size)
    folds = {"CONSTANT": None, "NEAREST": lambda place, extent: place, "REFLECT": _reflected, "WRAP": _wrapped}
    fold: Any = choice(node, "fill_mode", folds, "CONSTANT")
    is_linear = choice(node, "interpolation", {"NEAREST": False, "BILINEAR": True})
    image = x if dtypes.is_float(x.dtype) or not is_linear else ops.cast(x, "float32")
    fill = 0 if fill is None else as_dtype(as_dtype(fill, x.dtype), image.dtype)
    terms = ops.unstack(ops.stop_gradient(maps)[:, :, None, None], 1, 8)
    y_out, x_out = ops.cast(ops.iota(size[0]), "float32")[:, None], ops.cast(ops.iota(size[1]), "float32")
    depth = terms[6] * x_out + terms[7] * y_out + 1
    taps: list[Any] = []
    for axis, (a, b, c) in ((1, terms[3:6]), (2, terms[:3])):
        place, extent = (a * x_out + b * y_out + c) / depth, ops.cast(ops.size(x, axis), "float32")
        place = ops.clip(fold(place, extent), 0, extent - 1) if fold else place
        place = ops.where(ops.equal(depth, 0), -2, place)
        floor = ops.floor(place)
        nearest = ops.trunc(place + 0.5 * ops.sign(place))
        taps.append([(floor, floor + 1 - place), (floor + 1, place - floor)] if is_linear else [(nearest, None)])
    bordered = ops.pad(image, 1, value=fill, axes=(1, 2))

    def pixels(*places: Any) -> Any:
        inside = [ops.clip(int64(place), -1, ops.size(x, axis)) + 1 for axis, place in enumerate(places, 1)]
        pairs = ops.broadcast_to(ops.stack(inside, -1), [ops.size(x, 0), size, 2])
        return ops.gather_nd(bordered, pairs, 1)

    if not is_linear:
        return pixels(taps[0][0][0], taps[1][0][0])
    parts = [pixels(row, at) * as_dtype(u * v, image.dtype)[..., None] for row, u in taps[0] for at, v in taps[1]]
    return as_dtype(parts[0] + parts[1] + parts[2] + parts[3], x.dtype)


@rule("CropAndResize")
def _crop_and_resize(node: Source, x: Variable, boxes: Variable, images: Variable, size: Variable) -> Any:
    method: Any = choice(node, "method", {"bilinear": "linear", "nearest": "nearest"}, "bilinear")
    x, fill = ops.moveaxis(as_dtype(x, "float32"), -1, 1), node.get("extrapolation_value", 0.0)
    return ops.moveaxis(ops.crop_and_resize(x, boxes, images, size, method=method, fill=fill), 1, -1)


plain_rules(
    RGBToHSV=lambda x: ops.convert_color(x, "rgb", "hsv"),
    HSVToRGB=lambda x: ops.convert_color(x, "hsv", "rgb"),
    AdjustHue=lambda x, delta: ops.adjust_hue(x, as_dtype(delta, x.dtype)),
    AdjustSaturation=lambda x, factor: ops.adjust_saturation(x, as_dtype(factor, x.dtype)),
    AdjustContrastv2=lambda x, factor: ops.adjust_contrast(x, as_dtype(factor, x.dtype)),
    AdjustContrast=lambda x, factor, low, high: ops.clip(
        ops.adjust_contrast(as_dtype(x, "float32"), factor), low, high
    ),
)


@rule("DrawBoundingBoxes", "DrawBoundingBoxesV2")
def _draw_boxes(node: Source, x: Variable, boxes: Variable, *colors: Variable) -> Any:
    require_ranks(*colors)
    return borrowed.outlined(x, boxes, colors[0] if colors else None)


@rule("NonMaxSuppressionWithOverlaps", *(f"NonMaxSuppression{suffix}" for suffix in ("", "V2", "V3", "V4", "V5")))
def _suppress(node: Source, boxes: Variable, scores: Variable, limit: Variable, *given: Variable) -> Any:
    settings = [as_dtype(item, boxes.dtype) for item in given] or [node.get("iou_threshold", 0.5)]
    if len(settings) == 3:  # soft suppression takes the place of the threshold
        settings[0] = ops.where(settings[2] > 0, np.inf, settings[0])
    box_format: Any = "overlaps" if node.op_type.endswith("Overlaps") else "corners"
    indices, kept = ops.non_max_suppression(boxes, scores, limit, *settings, box_format=box_format)
    results = [ops.cast(indices, "int32"), kept][: 2 if node.op_type.endswith("V5") else 1]
    if not node.op_type.endswith(("V4", "V5")):
        return results
    count = ops.size(indices)
    if node.get("pad_to_max_output_size", False):
        results = [ops.reshape(ops.pad(item, (0, int64(limit) - count)), [limit]) for item in results]
    return *results, ops.cast(count, "int32")


@rule("CombinedNonMaxSuppression")
def _suppress_by_class(
    node: Source, boxes: Variable, scores: Variable, per_class: Variable, total: Variable, *thresholds: Variable
) -> Any:
    require_ranks(boxes, scores, per_class, total)
    batch, count, classes = (ops.size(scores, axis) for axis in range(3))
    boxes = ops.broadcast_to(ops.moveaxis(boxes, 2, 1), [batch, classes, count, 4])
    rows = ops.reshape(ops.moveaxis(scores, 2, 1), [batch * classes, 1, count])
    chosen, kept = ops.non_max_suppression(
        ops.reshape(boxes, [batch * classes, count, 4]), rows, per_class, *thresholds
    )
    total = int64(as_scalar(total))
    if node.get("pad_per_class", False):
        total = ops.minimum(total, int64(per_class) * classes)
    survivors = ops.reshape(ops.scatter_nd(ops.full(ops.shape(rows), np.float32(-np.inf)), chosen, kept), [batch, -1])
    best, places = ops.top_k(ops.pad(survivors, (0, total), value=-np.inf, axes=[1]), total)
    is_valid = best > -np.inf
    places = ops.where(is_valid, places, 0)
    picked = ops.gather(ops.reshape(boxes, [batch, classes * count, 4]), places, 1, 1)
    picked = ops.clip(picked, 0, 1) if node.get("clip_boxes", True) else picked
    return (
        ops.where(is_valid[..., None], picked, 0),
        ops.where(is_valid, best, 0),
        ops.cast(places // count, "float32"),
        ops.cast(ops.count_nonzero(is_valid, 1), "int32"),
    )
