"""Ops that pass values on. The reader itself handles constants, placeholders, variables, lists and control flow."""

from __future__ import annotations

from typing import Any

from unfreeze import ops
from unfreeze.core.variable import Variable
from unfreeze.formats.tensorflow.source import Source, rule


@rule("Identity", "RefIdentity", "Snapshot", "DeepCopy")
def _identity(node: Source, x: Variable) -> Any:
    return x


@rule("IdentityN")
def _identity_n(node: Source, *inputs: Variable) -> Any:
    return inputs


@rule("PlaceholderWithDefault")
def _placeholder_with_default(node: Source, default: Variable) -> Any:
    node.ignore("shape")
    return default  # any variable can be fed


@rule("StopGradient")
def _stop_gradient(node: Source, x: Variable) -> Any:
    return ops.stop_gradient(x)


@rule("NoOp")
def _no_op(node: Source) -> Any:
    return ()


@rule("Add", "AddV2")
def _add(node: Source, x: Variable, y: Variable) -> Any:
    return x + y
