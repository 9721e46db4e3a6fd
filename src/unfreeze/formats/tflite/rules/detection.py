"""Choosing among boxes. The results have a fixed length, with zeros after those that count."""

from __future__ import annotations

from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from unfreeze import ops
from unfreeze._util import limits
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.conversions import as_scalar, int64
from unfreeze.formats.tflite.source import Source, rule

_DEFAULTS = {"detections_per_class": 100, "use_regular_nms": False}
_SETTINGS = (
    *("max_detections", "max_classes_per_detection", "num_classes", "nms_score_threshold", "nms_iou_threshold"),
    *("y_scale", "x_scale", "h_scale", "w_scale", *_DEFAULTS),
)


def _padded(x: Any, length: Any) -> Any:
    padded = ops.pad(x, [(0, length - ops.size(x, 0))], axes=(0,))
    return ops.reshape(padded, [length, ops.shape(x)[1:]])


@rule("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def _suppression(
    node: Source,
    boxes: Variable,
    scores: Variable,
    limit: Variable,
    overlap: Variable,
    least: Variable,
    sigma: Any = 0.0,
) -> Any:
    """LiteRT also drops a box that overlaps by just the threshold, so a threshold of 0 leaves one."""
    length = int64(as_scalar(limit))
    most = ops.where(as_scalar(overlap) > 0, length, ops.minimum(length, 1))
    places, kept = ops.non_max_suppression(boxes, scores, most, ops.maximum(overlap - 1e-7, 0), least, sigma)
    results = [places, kept] if node.op_type.endswith("V5") else [places]
    return *(_padded(item, length) for item in results), ops.size(places)


def _settings(node: Source) -> dict[str, Any]:
    found: dict[str, Any] = dict(_DEFAULTS)
    try:
        options = flexbuffers.GetRoot(node.custom_options).AsMap
        for place in range(min(len(options), len(node.custom_options))):
            if (name := options.Keys[place].AsKey) in _SETTINGS:
                value = options[name]
                found[name] = value.AsFloat if value.IsFloat else value.AsInt
    except Exception:  # the library names no error of its own
        raise ValueError("expected a map of settings in its options, but they are damaged") from None
    if missing := [name for name in _SETTINGS if name not in found]:
        raise ValueError(f"expected the options {missing}")
    return found


def _corners(offsets: Any, anchors: Any, settings: dict[str, Any]) -> Any:
    """Both are (y, x, height, width) of a centre and its sides."""
    offsets = offsets[0, :, :4] / np.array([settings[f"{part}_scale"] for part in "yxhw"], np.float32)
    centres = offsets[:, :2] * anchors[:, 2:] + anchors[:, :2]
    halves = 0.5 * ops.exp(offsets[:, 2:]) * anchors[:, 2:]
    return ops.concatenate([centres - halves, centres + halves], 1)


@rule("TFLite_Detection_PostProcess")
def _post_process(node: Source, offsets: Variable, scores: Variable, anchors: Variable) -> Any:
    """Gives boxes, their classes, their scores and their number. A first class for the background is left out."""
    settings = _settings(node)
    most, each, count = (int(settings[name]) for name in _SETTINGS[:3])
    limits.reserve(24 * most * each, "the detections")
    offsets = ops.check(offsets, ops.equal(ops.size(offsets, 0), 1), "expected one image at a time")
    boxes, scores = _corners(offsets, anchors, settings), scores[0, :, -count:]
    least = np.nextafter(np.float32(settings["nms_score_threshold"]), np.float32(-np.inf))
    thresholds = float(settings["nms_iou_threshold"]), least
    if settings["use_regular_nms"]:
        by_class = ops.transpose(scores)[None]
        found, kept = ops.non_max_suppression(boxes[None], by_class, settings["detections_per_class"], *thresholds)
        best = ops.argsort(kept, descending=True)[:most]
        rows, classes, total = ops.take(found[:, 2], best), ops.take(found[:, 1], best), ops.size(best)
    else:  # by each box's best class, after which it is listed once for each of its best classes
        chosen, _ = ops.non_max_suppression(boxes, ops.max(scores, 1), most, *thresholds)
        classes = ops.top_k(ops.take(scores, chosen), min(each, count))[1]
        rows = ops.reshape(ops.broadcast_to(chosen[:, None], ops.shape(classes)), -1)
        classes, total = ops.reshape(classes, -1), ops.size(chosen)
    results = ops.take(boxes, rows), classes, ops.gather_nd(scores, ops.stack([rows, classes], 1))
    return *(_padded(item, most * each)[None] for item in results), ops.reshape(total, 1)
