"""Layers that only Keras 1 had."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.formats.keras.activations import activation
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.model import Layer
from unfreeze.formats.keras.rules import Slot, always, rule, with_bias


def _highway_slots(layer: Layer, major: int) -> list[Slot]:
    return list(map(Slot, ["kernel", "carry_kernel", "bias", "carry_bias"][: 4 if layer.config["use_bias"] else 2]))


@rule("Highway", slots=_highway_slots)
def highway(call: Call, x: Any) -> Any:
    call.ignore("use_bias", "transform_bias")
    gate = ops.sigmoid(ops.linear(x, call.weight("carry_kernel"), call.weight("carry_bias")))
    return gate * activation(call)(ops.linear(x, call.weight("kernel"), call.weight("bias"))) + (1 - gate) * x


@rule("MaxoutDense", slots=with_bias("kernel"))
def maxout(call: Call, x: Any) -> Any:
    call.ignore("use_bias")
    y = ops.einsum("bi,fio->bfo", x, call.weight("kernel", call.require("nb_feature"), None, call.require("units")))
    return ops.max(y if (bias := call.weight("bias")) is None else y + bias, 1)


@rule("ParametricSoftplus", slots=always("alphas", "betas"), passes_mask=True)
def parametric_softplus(call: Call, x: Any) -> Any:
    call.ignore("shared_axes")
    return ops.softplus(call.weight("betas") * x) * call.weight("alphas")


@rule("SReLU", slots=always("t_left", "a_left", "t_right", "a_right"), passes_mask=True)
def s_shaped_relu(call: Call, x: Any) -> Any:
    call.ignore("shared_axes")
    left = call.weight("t_left")
    right = left + abs(call.weight("t_right"))
    middle = ops.minimum(ops.maximum(x, left), right)
    return middle - call.weight("a_left") * ops.relu(left - x) + call.weight("a_right") * ops.relu(x - right)
