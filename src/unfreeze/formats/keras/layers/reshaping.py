"""Layers that only move values."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core.variable import rank
from unfreeze.formats.importing.borrowed import classic_resize
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.layers.images import resized, with_channels_last
from unfreeze.formats.keras.rules import each_rank, rule


@rule("Reshape")
def reshape(call: Call, x: Any) -> Any:
    shape = call.require("target_shape")
    if -1 in shape:  # worked out from one example, so that the size is known whatever the batch
        others = -ops.prod(shape)
        shape = [ops.size(x, range(1, rank(x))) // others if size == -1 else size for size in shape]
    return ops.reshape(x, [ops.size(x, 0), *shape])


@rule("Flatten")
def flatten(call: Call, x: Any) -> Any:
    return ops.flatten(ops.moveaxis(x, 1, -1) if call.is_channels_first and rank(x) > 2 else x)


@rule("Permute")
def permute(call: Call, x: Any) -> Any:
    return ops.transpose(x, [0, *call.require("dims")])


@rule("RepeatVector")
def repeat_vector(call: Call, x: Any) -> Any:
    return ops.broadcast_to(ops.expand_dims(x, 1), [ops.size(x, 0), call.require("n"), ops.size(x, 1)])


def _margins(call: Call, name: str) -> dict[int, list[int]]:
    """What goes before and after on each spatial axis."""
    stored = call.require(name)
    if call.rank == 1 or isinstance(stored, int):
        stored = [stored] * call.rank
    pairs = [[item, item] if isinstance(item, int) else item for item in stored]
    if len(pairs) != call.rank or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        raise ValueError(f"expected {name} to be {call.rank} pairs that are not negative, got {stored}")
    return dict(enumerate(pairs, 2 if call.is_channels_first else 1))


@rule(*each_rank("ZeroPadding{}D"))
def zero_padding(call: Call, x: Any) -> Any:
    margins = _margins(call, "padding")
    return ops.pad(x, list(margins.values()), axes=list(margins))


@rule(*each_rank("Cropping{}D"))
def cropping(call: Call, x: Any) -> Any:
    key = [slice(None)] * rank(x)
    for axis, (before, after) in _margins(call, "cropping").items():
        key[axis] = slice(before, -after or None)
    return x[tuple(key)]


@rule(*each_rank("UpSampling{}D"))
def up_sampling(call: Call, x: Any) -> Any:
    factors, method = call.per_axis("size"), call.get("interpolation", "nearest")
    first = 2 if call.is_channels_first else 1
    if method == "nearest":
        for axis, factor in enumerate(factors, first):
            x = ops.repeat(x, factor, axis)
        return x
    size = [ops.size(x, axis) * factor for axis, factor in enumerate(factors, first)]
    if call.translation.source.is_before_tensorflow_2:  # pixels had no centres then
        return with_channels_last(call, x, lambda image: classic_resize(image, size, "linear", False, False))
    return with_channels_last(call, x, lambda image: resized(image, size, method))
