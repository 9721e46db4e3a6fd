"""What a rule sees of a TensorFlow node, and the table of rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from unfreeze._util import limits
from unfreeze.core import dtypes
from unfreeze.core.dtypes import DType
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.nodes import ForeignNode, Rule, RuleTable
from unfreeze.formats.tensorflow import tensors

RULES: RuleTable[str, Rule] = RuleTable(f"{__package__}.rules")
"""Every input of such a rule is a variable."""
rule = RULES.register

_DECODERS: dict[str, Callable[[Any], Any]] = {
    "s": dtypes.text_or_bytes,
    "i": int,
    "f": float,
    "b": bool,
    "type": tensors.dtype_of,
    "shape": tensors.shape_of,
    "tensor": tensors.array_of,
    "func": lambda function: function,
}
_RESULT_COUNTS = ("num", "num_split", "num_partitions")
_KINDS = {
    **{"value": "tensor", "dtype": "type", "element_dtype": "type", "shape": "shape", "element_shape": "shape"},
    **dict.fromkeys(("f", "cond", "body", "then_branch", "else_branch"), "func"),
    **dict.fromkeys(_RESULT_COUNTS, "i"),
}
"""Attributes that are of one kind in every op."""
# Counts of inputs, which the inputs themselves tell, and hints about speed.
_MEANINGLESS = {"N", "use_cudnn_on_gpu", "use_locking", "grad_a", "grad_b", "grad_x", "grad_y"}


def _decode(attribute: Any) -> Any:
    kind = attribute.WhichOneof("value")
    if kind == "placeholder":
        raise NotImplementedError("functions with attributes of their own are not supported")
    if kind in _DECODERS:
        return _DECODERS[kind](getattr(attribute, kind))
    return [decode(item) for field, decode in _DECODERS.items() for item in getattr(attribute.list, field)]


class Source(ForeignNode):
    """Files leave out attributes that have their default, so a rule passes TensorFlow's default to `get`."""

    def __init__(self, node: Any, literal: Callable[[Any], Variable], seed: Callable[[], Variable]) -> None:
        super().__init__(node.op, node.attr)
        self.name: str = node.name
        self._literal, self._seed = literal, seed

    def _value(self, name: str) -> Any:
        """An int, float, bool, str, dtype, array, shape (with None for what is unknown), or a list of those."""
        attribute = self.attributes[name]
        if (kind := attribute.WhichOneof("value")) not in (wanted := _KINDS.get(name, kind), "placeholder"):
            raise ValueError(f"expected the attribute {name!r} to hold a value of kind {wanted!r}, got {kind!r}")
        if name in _RESULT_COUNTS:
            limits.require_nodes(attribute.i, f"results of {self.name!r}")
        return _decode(attribute)

    def dtype(self, name: str, default: Any = None) -> DType:
        dtype: DType = self.require(name) if default is None else self.get(name, np.dtype(default))
        return dtype

    def literal(self, value: Any, dtype: Any = None) -> Variable:
        return self._literal(np.asarray(value, dtype))

    def seed(self) -> Variable:
        """The seed for a random op. It follows from `seed` and `seed2`, and differs in each run and iteration."""
        self.ignore("seed", "seed2")
        return self._seed()

    def unread(self) -> list[str]:
        return [
            name
            for name in super().unread()
            if not (name in _MEANINGLESS or name.startswith("_") or _holds_types(self.attributes[name]))
        ]


def _holds_types(attribute: Any) -> bool:
    kind = attribute.WhichOneof("value")
    return kind == "type" or (kind in ("list", None) and (bool(attribute.list.type) or not attribute.list.ByteSize()))
