"""Ops that pass values on. Constants, placeholders, variables and control flow are in `stateful.py`."""

from __future__ import annotations

from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core.variable import Variable, rank, type_of
from unfreeze.formats.tensorflow.source import Source, rule


@rule("Snapshot", "DeepCopy")
def _identity(node: Source, x: Variable) -> Any:
    return x


@rule("Copy", "CopyHost", "GuaranteeConst", "PreventGradient", "DebugIdentity", "DebugGradientIdentity")
def _marked_identity(node: Source, x: Variable) -> Any:
    node.ignore("tensor_name", "debug_ops_spec", "message", "device_name", "debug_urls", "gated_grpc")
    return x


@rule("PlaceholderWithDefault")
def _placeholder_with_default(node: Source, default: Variable) -> Any:
    """Any variable can be fed, so all that is left to do is to forget the sizes that a feed may change."""
    declared = node.get("shape")
    if type_of(default).sizes in (None, ()) or (declared is not None and None not in declared):
        return default
    hidden = ops.cast(ops.cast(ops.shape(default), "float64"), "int64")  # types do not track the values of floats
    sizes = declared or [None] * rank(default)
    return ops.reshape(
        default, ops.stack([hidden[axis] if size is None else np.int64(size) for axis, size in enumerate(sizes)])
    )


@rule("StopGradient")
def _stop_gradient(node: Source, x: Variable) -> Any:
    return ops.stop_gradient(x)


@rule("NoOp")
def _no_op(node: Source) -> Any:
    return ()
