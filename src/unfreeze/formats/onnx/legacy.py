"""Restates the nodes of opsets before 7 in the terms of opset 7, which is the oldest that the rules know."""

from __future__ import annotations

from typing import Any

import onnx

from unfreeze import ops
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.onnx.import_rules import Source

FIRST_MODERN_OPSET = 7
_BROADCAST_ON_REQUEST = ("Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor")


def upgrade(node: Source, inputs: list[Any]) -> list[Any]:
    """Changes the attributes of `node`, and gives its inputs."""
    op, attributes = node.op_type, node.attributes
    node.ignore("consumed_inputs", "output_sequence")  # hints that never changed a result
    if op in _BROADCAST_ON_REQUEST and len(inputs) == 2:
        broadcast, axis = node.get("broadcast", 0), node.get("axis")
        if broadcast and axis is not None:
            return [inputs[0], _aligned(inputs[1], inputs[0], axis)]
    elif op == "PRelu" and len(inputs) == 2 and rank(inputs[1]) == 1 and rank(inputs[0]) > 2:
        return [inputs[0], _aligned(inputs[1], inputs[0], 1)]
    elif op == "Gemm":
        node.ignore("broadcast")
    elif op in ("BatchNormalization", "Dropout") and not node.get("is_test", 0):
        raise NotImplementedError("only is_test = 1 is supported before opset 7")
    elif op == "Cast" and isinstance(attributes.get("to"), str):
        attributes["to"] = onnx.TensorProto.DataType.Value(attributes["to"])
    elif op == "Concat" and node.opset < 4:
        attributes.setdefault("axis", 1)
    elif op == "Selu" and node.opset < 6:
        node.attributes = {"alpha": 1.6732, "gamma": 1.0507, **attributes}
    elif op == "Reshape" and node.opset < 5:
        return [*inputs, node.literal(node.require("shape"), "int64")]
    elif (
        op == "Upsample"
        or (op, node.opset) == ("Pad", 1)
        or (op in ("Split", "Tile") and len(inputs) > 1 + (op == "Tile"))
    ):
        raise NotImplementedError(f"its form in opset {node.opset} is not supported")
    return inputs


def _aligned(x: Variable, target: Variable, axis: int) -> Any:
    """`x`, so that it broadcasts to the axes of `target` from `axis` on."""
    trailing = rank(target) - axis % max(rank(target), 1) - rank(x)
    return ops.expand_dims(x, range(-trailing, 0)) if trailing > 0 else x
