"""TensorFlow 2.0 to 2.3 stored an op on a model's tensors as a node of a GraphDef, which that format's rules read."""

from __future__ import annotations

from typing import Any

import numpy as np
from google.protobuf import json_format

from unfreeze.core.variable import Variable
from unfreeze.formats.keras.calls import Call
from unfreeze.formats.keras.model import flattened
from unfreeze.formats.keras.rules import rule
from unfreeze.formats.tensorflow import schemas, source


@rule("TensorFlowOpLayer", casts=False)
def tensorflow_node(call: Call, tensors: Any) -> Any:
    try:
        node = json_format.ParseDict(call.require("node_def"), schemas.Node(), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise ValueError(f"expected a TensorFlow node ({error})") from None
    if node.op not in source.RULES:
        raise NotImplementedError(f"TensorFlow's op {node.op} is not supported")
    inputs = flattened(tensors)
    floats = next((x.dtype for x in inputs if x.dtype.kind == "f"), np.dtype("float32"))
    integers = next((x.dtype for x in inputs if x.dtype.kind == "i"), np.dtype("int32"))
    for place, constant in sorted((int(key), np.asarray(item)) for key, item in (call.get("constants") or {}).items()):
        inputs.insert(place, call.literal(constant, {"f": floats, "i": integers}.get(constant.dtype.kind)))

    def seed() -> Variable:
        return call.translation.graph.random_seed(None)

    return source.Source(node, call.literal, seed).apply(source.RULES[node.op], inputs)
