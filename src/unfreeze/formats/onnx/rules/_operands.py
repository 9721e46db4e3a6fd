"""Small conversions that rules of several families need."""

from __future__ import annotations

from typing import Any

from unfreeze.core.dtypes import DType
from unfreeze.core.variable import Variable
from unfreeze.formats.importing.conversions import as_scalar, int64
from unfreeze.formats.onnx.import_rules import Source
from unfreeze.formats.onnx.tensors import dtype_of


def dtype_attribute(node: Source, name: str, default: DType) -> DType:
    return default if (code := node.get(name)) is None else dtype_of(code)


def count(x: Variable) -> Any:
    return int64(as_scalar(x))
