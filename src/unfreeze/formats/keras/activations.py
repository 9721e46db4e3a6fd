"""Activations by name, each as the version that wrote the file meant it."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core.variable import rank
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.rules import USER_RULES, Function


def _glu(x: Any, axis: int = -1) -> Any:
    value, gate = ops.split(x, 2, axis)
    return value * ops.sigmoid(gate)


def _sparsemax(x: Any, axis: int = -1) -> Any:
    """Shifts the values down until those that stay positive sum to 1."""
    counts = ops.cast(ops.iota(ops.size(x, axis)) + 1, x.dtype)
    counts = ops.expand_dims(counts, tuple(range(1, rank(x) - axis % rank(x))))
    shifts = (ops.cumsum(ops.sort(x, axis, descending=True), axis) - 1) / counts
    return ops.relu(x - ops.max(shifts, axis, keepdims=True))


def _soft_shrink(x: Any, threshold: float = 0.5) -> Any:
    return ops.where(abs(x) > threshold, x - ops.sign(x) * threshold, 0)


_SAME_HERE = "celu elu gelu hard_sigmoid hard_swish log_sigmoid log_softmax mish relu relu6 selu sigmoid silu softmax"
ACTIVATIONS: dict[str, Function] = {
    **{name: getattr(ops, name) for name in (*_SAME_HERE.split(), "softplus", "softsign", "tanh")},
    "linear": lambda x: x,
    "exponential": ops.exp,
    "swish": ops.silu,
    "hard_silu": ops.hard_swish,
    "hard_tanh": lambda x: ops.hard_tanh(x),
    "leaky_relu": lambda x, negative_slope=0.2: ops.leaky_relu(x, negative_slope),
    "glu": _glu,
    "hard_shrink": lambda x, threshold=0.5: ops.where(abs(x) > threshold, x, 0),
    "soft_shrink": _soft_shrink,
    "tanh_shrink": lambda x: x - ops.tanh(x),
    "squareplus": lambda x, b=4: (x + ops.sqrt(x * x + b)) / 2,
    "sparse_plus": lambda x: ops.where(x <= -1, 0, ops.where(x < 1, (x + 1) * (x + 1) / 4, x)),
    "sparse_sigmoid": lambda x: ops.hard_sigmoid(x, 0.5),
    "sparsemax": _sparsemax,
}
_OLD_SLOPE = 0.2
"""That of `hard_sigmoid` before Keras 3, which made it 1/6."""
_BUILT_INTO_RECURRENT_OPS = ("tanh", "sigmoid", "relu", "elu", "softplus", "softsign")


def name_of(stored: Any) -> str:
    if isinstance(stored, dict):  # a function that Keras 3 knows to be the user's, or one from tf.nn
        stored = stored.get("config") if stored.get("class_name") == "function" else stored.get("class_name")
    return str(stored or "linear").rpartition(">")[2].removesuffix("_v2")


def activation(call: Call, key: str = "activation", default: str = "linear") -> Function:
    name = name_of(call.get(key, default))
    if key in call.layer.parts:
        return lambda x: call.run(key, x)
    if name in USER_RULES:
        return USER_RULES[name]
    if name == "hard_sigmoid" and call.major < 3:
        return lambda x: ops.hard_sigmoid(x, _OLD_SLOPE)
    if name not in ACTIVATIONS:
        raise NotImplementedError(
            f"its activation {name!r} is not one of Keras's; give its meaning in unfreeze.ops "
            f"with @unfreeze.keras.register({name!r}) on a function of x"
        )
    return ACTIVATIONS[name]


def for_recurrent_op(call: Call, key: str, default: str) -> Any:
    """The activation as `ops.lstm` and its kin take it, or None if they do not have it."""
    name = name_of(call.get(key, default))
    if name in USER_RULES or key in call.layer.parts:
        return None
    if name == "hard_sigmoid":
        return name, _OLD_SLOPE if call.major < 3 else 1 / 6, 0.5
    return "affine" if name == "linear" else name if name in _BUILT_INTO_RECURRENT_OPS else None
