"""What a SameDiff file declares."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress
from pathlib import Path

from unfreeze.core import sizes
from unfreeze.core.types import TensorType
from unfreeze.formats.format import Outline
from unfreeze.formats.samediff import arrays, calls, containers, records
from unfreeze.formats.samediff.table import DTYPE_NAMES, dtype_of


def _declared(variable: records.FlatVariable) -> TensorType | None:
    if variable.dtype not in DTYPE_NAMES:
        return None
    shape = tuple(size if size >= 0 else sizes.symbol() for size in variable.shape or ())
    return TensorType(dtype_of(variable.dtype), shape or None)


def _op_name(node: records.FlatNode) -> str:
    entry = None if node.op_name else calls.identify(node)
    return node.op_name or (entry.name if entry else f"op {node.op_number} of type {node.op_type}")


def outline(path: Path) -> Outline:
    flat, values = containers.unpack(path)
    result = Outline("SameDiff", ops=Counter(map(_op_name, flat.nodes)))
    used = {pair for node in flat.nodes for pair in node.inputs}
    for variable in flat.variables:
        if variable.kind == records.PLACEHOLDER:
            result.inputs[variable.name] = _declared(variable)
        elif variable.kind != records.ARRAY:
            with suppress(KeyError, ValueError):
                array = values[variable.name] if variable.array is None else arrays.from_flat(variable.array)
                result.stored[variable.name] = TensorType(array.dtype, array.shape)
        elif variable.id not in used:
            result.outputs[variable.name] = _declared(variable)
    return result
