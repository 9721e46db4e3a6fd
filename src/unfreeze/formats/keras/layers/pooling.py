"""Pooling in windows, over whole axes, and to a given size."""

from __future__ import annotations

import functools
from typing import Any

from unfreeze import ops
from unfreeze._util import limits
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.layers.convolution import channels_first, in_layout
from unfreeze.formats.keras.rules import each_rank, rule


def _spatial_axes(call: Call) -> range:
    first = 2 if call.is_channels_first else 1
    return range(first, first + call.rank)


@rule(*each_rank("MaxPooling{}D"), *each_rank("AveragePooling{}D"))
def pooling(call: Call, x: Any) -> Any:
    pool: Any = ops.max_pool if call.layer.kind.startswith("Max") else ops.avg_pool
    image, window = channels_first(call, x), call.per_axis("pool_size")
    strides = call.per_axis("strides") if call.get("strides") else window
    padding = {"valid": 0, "same": "same"}[call.get("padding", "valid").lower()]
    if padding and call.translation.source.backend == "theano":  # it padded the start widely, and cut off the surplus
        starts = [taps - 2 if taps > 2 and taps % 2 else taps - 1 for taps in window]
        padding = [(start, taps - 1 - start) for start, taps in zip(starts, window, strict=True)]
        if pool is ops.avg_pool and (2,) <= call.version < (2, 2):
            pool = functools.partial(ops.avg_pool, count_padding=True)
    return in_layout(call, pool(image, window, strides=strides, padding=padding))


@rule(*each_rank("GlobalMaxPooling{}D"))
def global_max_pooling(call: Call, x: Any) -> Any:
    return ops.max(x, _spatial_axes(call), keepdims=bool(call.get("keepdims")))


@rule(*each_rank("GlobalAveragePooling{}D"))
def global_average_pooling(call: Call, x: Any) -> Any:
    axes, keepdims = _spatial_axes(call), bool(call.get("keepdims"))
    if call.mask is None or call.rank > 1:
        return ops.mean(x, axes, keepdims=keepdims)
    counts = ops.expand_dims(ops.cast(call.mask, x.dtype), 3 - axes[0])
    return ops.sum(x * counts, axes, keepdims=keepdims) / ops.sum(counts, axes, keepdims=keepdims)


@rule(*each_rank("AdaptiveMaxPooling{}D"), *each_rank("AdaptiveAveragePooling{}D"))
def adaptive_pooling(call: Call, x: Any) -> Any:
    reduce: Any = ops.max if "Max" in call.layer.kind else ops.mean
    for axis, count in zip(_spatial_axes(call), call.per_axis("output_size"), strict=True):
        limits.require_nodes(count, "windows")
        length = ops.size(x, axis)
        bounds = [([place * length // count], [((place + 1) * length + count - 1) // count]) for place in range(count)]
        x = ops.stack([reduce(ops.slice(x, start, stop, [axis]), axis) for start, stop in bounds], axis)
    return x
