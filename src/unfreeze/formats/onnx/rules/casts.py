"""Changes of dtype."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.tensors import dtype_of


@rule("Cast")
def _cast(node: Source, x: Variable) -> Any:
    node.ignore("saturate", "round_mode")  # they concern 8-bit floats only
    return ops.cast(x, dtype_of(node.require("to")))
