"""Preprocessing of numbers and categories."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import rank
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.layers.normalization import along, axes_of
from unfreeze.formats.keras.model import Layer
from unfreeze.formats.keras.penalties import EPSILON
from unfreeze.formats.keras.rules import Slot, rule


@rule("Rescaling")
def rescaling(call: Call, x: Any) -> Any:
    x = call.floats(x)
    scale, offset = (np.asarray(call.get(key, 0), x.dtype) for key in ("scale", "offset"))
    y = x * scale + offset if offset.any() else x * scale
    return call.with_mask(y, call.mask if call.major == 3 else None)


def _adapted_slots(layer: Layer, major: int) -> list[Slot]:
    is_given = layer.config.get("mean") is not None
    return [] if is_given else [Slot(name, is_learned=False) for name in ("mean", "variance", "count")]


@rule("Normalization", slots=_adapted_slots)
def normalization(call: Call, x: Any) -> Any:
    x = call.floats(x)
    axes = [] if call.get("axis", -1) is None else axes_of(call, x)

    def statistic(name: str) -> Any:
        if (given := call.get(name)) is None:
            return along(call.weight(name), x, axes)
        return along(call.literal(np.broadcast_to(given, [x.shape[axis] for axis in axes]), x.dtype), x, axes)

    mean, spread = statistic("mean"), ops.maximum(ops.sqrt(statistic("variance")), EPSILON)
    y = mean + x * spread if call.get("invert") else (x - mean) / spread
    return call.with_mask(y, call.mask if call.major == 3 else None)


def _encoded(call: Call, ids: Any, depth: int, default: str, weights: Any = None) -> Any:
    mode, dtype = call.get("output_mode", default), call.layer.dtype or "float32"
    if mode == "int":
        stated = call.get("dtype")
        return ops.cast(ids, stated if stated in ("int32", "int64") else "int32" if call.major == 3 else "int64")
    ids = ops.cast(ids, "int64")
    if mode == "one_hot":
        return ops.one_hot(ids[..., 0] if rank(ids) > 1 and ids.shape[-1] == 1 else ids, depth, dtype=dtype)
    hits = ops.one_hot(ids, depth, dtype=dtype)
    axis = min(1, rank(ids) - 1)
    if mode in ("multi_hot", "binary"):
        return ops.max(hits, axis)
    if mode != "count":
        raise NotImplementedError(f"the output_mode {mode!r} is not supported")
    return ops.sum(hits if weights is None else hits * ops.expand_dims(weights, -1), axis)


@rule("CategoryEncoding", casts=False)
def category_encoding(call: Call, x: Any, count_weights: Any = None) -> Any:
    return _encoded(call, x, call.require("num_tokens"), "multi_hot", count_weights)


@rule("Discretization", casts=False)
def discretization(call: Call, x: Any) -> Any:
    call.ignore("num_bins", "epsilon")
    if (bounds := call.get("bin_boundaries")) is None:
        raise NotImplementedError("its boundaries were adapted, and its config does not hold them")
    x = x if x.dtype.kind == "f" else ops.cast(x, "float64")
    ids = ops.sum(ops.cast(ops.expand_dims(x, -1) >= np.asarray(bounds, "float32").astype(x.dtype), "int64"), -1)
    return _encoded(call, ids, len(bounds) + 1, "int")
