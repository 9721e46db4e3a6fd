"""From a node of a file to a call of its kernel. Legacy ops keep their arguments in several places."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.variable import Variable, trace_of
from unfreeze.formats.samediff import arrays, catalogue, table
from unfreeze.formats.samediff.records import RANDOM, REDUCTIONS, SCALAR_OPS, FlatNode

_FORMERLY_LEGACY = {"imax": "argmax", "imin": "argmin", "iamax": "argamax", "iamin": "argamin"}
_REDUCTIONS_WITH_FLOATS = ("match_condition", "first_index", "last_index", "equals_with_eps")
"""The others use their float arguments as scratch space."""
_PAIRWISE_REDUCTION = 16


@functools.cache
def _by_number() -> dict[tuple[int, int], list[catalogue.Entry]]:
    found: dict[tuple[int, int], list[catalogue.Entry]] = {}
    for entry in catalogue.entries():
        found.setdefault((entry.op_type, entry.number), []).append(entry)
    return found


def identify(node: FlatNode) -> catalogue.Entry | None:
    """A hash is dependable. Legacy numbers collide and have changed, so they count only for a node without a name."""
    is_legacy, numbered = node.op_type != catalogue.CUSTOM, _by_number().get((node.op_type, node.op_number), [])
    if len(numbered) == 1 and not (is_legacy and node.op_name):
        entry: catalogue.Entry | None = numbered[0]
    else:
        entry = catalogue.find(_FORMERLY_LEGACY.get(node.op_name, node.op_name), is_legacy)
    if entry is not None and entry.name == "linspace_random" and len(node.inputs) == 3:
        return catalogue.find("lin_space")
    return entry if entry is not None and entry.name != "While" and table.lookup(entry) else None


def _reduction(name: str, node: FlatNode, inputs: list[Variable], arguments: dict[str, Any]) -> None:
    count = 2 if node.op_type == _PAIRWISE_REDUCTION else 1
    arguments["i"] = node.dimensions
    arguments["b"] = [node.b_args[0] if node.b_args else node.setting("keepDims", False)]
    if name in ("var", "std"):
        arguments["b"].append(node.setting("biasCorrected", True))
    if name not in _REDUCTIONS_WITH_FLOATS:
        arguments["t"] = ()
    if inputs[count:] and inputs[count].shape == (0,):  # as in TensorFlow, an empty list of axes reduces none
        inputs[:] = [ops.expand_dims(x, 0) for x in inputs[:count]]
        arguments["i"], arguments["b"][0] = [0], False


def leading_constants(node: FlatNode) -> list[Any]:
    """The input that a legacy draw lacks: the shape of the array that it fills."""
    if node.op_type != RANDOM or node.inputs:
        return []
    if (shape := node.setting("shape", node.setting("length"))) is None:
        raise OpError("expected the shape of the result among its properties")
    return [np.array(shape, np.int64, ndmin=1)]


def call(entry: catalogue.Entry, node: FlatNode, operands: Sequence[Variable]) -> list[Any]:
    inputs, listed_dtypes = list(operands), [table.dtype_of(number) for number in node.d_args]
    arguments: dict[str, Any] = {
        "i": node.i_args,
        "t": node.t_args,
        "b": node.b_args,
        "d": listed_dtypes,
        "s": node.s_args,
    }
    if node.op_type in REDUCTIONS:
        _reduction(entry.name, node, inputs, arguments)
    elif node.op_type in SCALAR_OPS and node.scalar is not None and len(inputs) == 1:
        scalar = arrays.from_flat(node.scalar)
        if dtypes.is_float(scalar.dtype) or abs(scalar.item()) < 2**53:
            arguments["t"] = [float(scalar.item())]
        else:
            inputs.append(trace_of(inputs[0]).literal(scalar))
    elif node.op_type == RANDOM and not listed_dtypes:
        arguments["d"] = [table.dtype_of(number) for number in node.output_types if number in table.DTYPE_NAMES]
    kernel = table.lookup(entry)
    assert kernel is not None
    return kernel(inputs, arguments)
