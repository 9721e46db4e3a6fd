"""What the rules of several families have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from unfreeze import ops
from unfreeze.autodiff import reverse
from unfreeze.core.variable import Variable, rank
from unfreeze.formats.importing.conversions import as_dtype
from unfreeze.formats.tensorflow.source import rule

FRACTION_BITS = {"float64": 52, "float32": 23, "float16": 10, "bfloat16": 7}


def plain_rules(**functions: Callable[..., Any]) -> None:
    """Registers ops that have no attributes, each as a function of its inputs."""

    def register(op_type: str, function: Callable[..., Any]) -> None:
        rule(op_type)(lambda node, *inputs: function(*inputs))

    for op_type, function in functions.items():
        register(op_type, function)


def conjugate(x: Any) -> Any:
    return ops.conj(x) if x.dtype.kind == "c" else x


def adjoint(x: Variable, wanted: bool = True) -> Any:
    return conjugate(ops.moveaxis(x, -1, -2)) if wanted else x


def require_ranks(*tensors: Variable) -> None:
    """Puts the rule off until these ranks are known."""
    for tensor in tensors:
        rank(tensor)


def pull_back(function: Callable[..., Any], inputs: Sequence[Variable], cotangent: Variable) -> list[Variable]:
    """The gradients of `function`, from which TensorFlow's ops for gradients are derived."""
    stand_ins = [ops.identity(item) for item in inputs]
    result = function(*stand_ins)
    require_ranks(*inputs, cotangent, result)
    found = reverse.backpropagate([(result, as_dtype(cotangent, result.dtype))], stand_ins, stand_ins)
    return [found[item] if item in found else ops.zeros_like(item) for item in stand_ins]


def sparse(dense: Variable, present: Variable) -> tuple[Any, Any, Any]:
    """The indices, values and least shape of a sparse matrix whose rows are filled from the left."""
    require_ranks(dense, present)
    indices = ops.argwhere(present)
    width = ops.maximum(ops.max(indices[:, 1]), -1) + 1
    return indices, ops.gather_nd(dense, indices), ops.stack([ops.size(dense, 0), width])
