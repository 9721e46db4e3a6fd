"""Turns the raw operands of a call (variables, arrays, lists, numbers) into variables of one trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.boxes import box
from unfreeze.core.dtypes import DType
from unfreeze.core.registry import OPS
from unfreeze.core.schema import Role, Schema
from unfreeze.core.sizes import Size
from unfreeze.core.types import MAX_CONTENTS, TensorType
from unfreeze.core.variable import Operands, Trace, Variable, open_body, rank, trace_of, type_of

_SEQUENCES = (list, tuple)


def find_trace(operands: Operands) -> Trace | None:
    """The trace of the variables among `operands`, or None if there are only arrays."""
    found: Variable | None = None
    body = open_body.get()
    for entry in operands:
        for item in entry if isinstance(entry, _SEQUENCES) else (entry,):
            if isinstance(item, Variable):
                if body is not None and trace_of(item).serial <= body.serial:
                    return body  # even an op on outer variables alone belongs to the branch or loop it is written in
                if found is not None and trace_of(found) is not trace_of(item):
                    raise OpError(
                        f"expected variables of one graph, but {found.name!r} and {item.name!r} belong to two"
                    )
                found = item
    return None if found is None else trace_of(found)


def _need_nothing(roles: Sequence[Role], operands: Operands, trace: Trace) -> bool:
    for role, entry in zip(roles, operands, strict=True):
        if entry is None and role.optional and not role.is_seed and role.form == "tensor":
            continue
        if type(entry) is not Variable or trace_of(entry) is not trace or role.many:
            return False
        if role.use == "sizes" and entry.dtype != dtypes.INT64:
            return False
    return True


def coerce(schema: Schema, operands: Operands, trace: Trace) -> Operands:
    if _need_nothing(schema.roles, operands, trace):
        return operands
    for role, entry in zip(schema.roles, operands, strict=True):
        if entry is None and not (role.optional or role.is_seed or role.form == "optional"):
            raise OpError(f"expected {role.name} to be a tensor, got None")
        if role.many and entry is not None and not (isinstance(entry, list | tuple) and (entry or role.form == "any")):
            raise OpError(f"expected {role.name} to be a list of at least one tensor, got {entry!r}")
    operands = tuple(
        trace.random_seed(_as_seed(entry)) if role.is_seed and not isinstance(entry, Variable | np.ndarray) else entry
        for role, entry in zip(schema.roles, operands, strict=True)
    )
    shared = _shared_dtype([(role, item) for role, item in schema.paired(operands) if role.shared])

    def variable(role: Role, item: Any) -> Variable:
        if isinstance(item, Variable):
            narrow = role.use == "sizes" and item.dtype != dtypes.INT64 and item.dtype.kind in "iu"
            return trace.lift(OPS["cast"](item, dtypes.INT64) if narrow else item)
        try:
            if (
                role.form == "list"
                and isinstance(item, list | tuple)
                and any(isinstance(part, Variable) for part in item)
            ):
                return trace.lift(OPS["make_list"](item))
            if role.form in ("list", "optional"):
                return trace.literal(box(item, shared or dtypes.FLOAT32, (role.form,)))
            if role.use == "sizes":
                return _size_vector(item, trace)
            array = dtypes.convert(item, shared) if role.shared and shared is not None else dtypes.as_array(item)
        except ValueError as error:
            raise OpError(f"{role.name}: {error}") from None
        if role.kinds == "iu" and array.size == 0 and not isinstance(item, np.ndarray):
            array = array.astype(np.int64)  # NumPy reads [] as floats
        return trace.literal(array)

    return tuple(
        None if entry is None else tuple(variable(role, item) for item in entry) if role.many else variable(role, entry)
        for role, entry in zip(schema.roles, operands, strict=True)
    )


def _as_seed(seed: Any) -> int | None:
    if seed is not None and not isinstance(seed, int | np.integer):
        raise OpError(f"expected seed to be an int, an integer variable or None, got {seed!r}")
    return None if seed is None else int(seed)


def _shared_dtype(operands: Sequence[tuple[Role, Any]]) -> DType | None:
    """A variable's dtype wins. Among arrays alone NumPy's promotion holds, with weak Python scalars."""
    for _, item in operands:
        for part in item if isinstance(item, list | tuple) else (item,):
            if isinstance(part, Variable):
                return part.dtype
    if not operands:
        return None
    items: list[Any] = []
    for role, item in operands:
        try:
            parts = [part for part in item if part is not None] if role.form == "list" else [item]
            items.extend(
                part if isinstance(part, bool | int | float | complex) else dtypes.as_array(part) for part in parts
            )
        except (TypeError, ValueError) as error:
            raise OpError(f"{role.name}: {error}") from None
    arrays: set[DType] = {item.dtype for item in items if isinstance(item, np.ndarray)}
    if len(arrays) == 1 and dtypes.is_narrow_float(*arrays):  # NumPy does not let bfloat16 win over a Python float
        return arrays.pop()
    try:
        dtype: DType = np.result_type(*items) if items else dtypes.FLOAT32
    except TypeError:
        raise OpError(f"expected operands with a common dtype, got {sorted(map(str, arrays))}") from None
    wants_fractions = operands[0][0].kinds in ("f", "fc")
    return dtypes.FLOAT64 if wants_fractions and dtypes.kind(dtype) in "biu" else dtype


def _size_vector(data: Any, trace: Trace) -> Variable:
    """One integer vector from ints, names of sizes and integer variables."""
    items = list(data) if isinstance(data, list | tuple) else [data]
    if (known := _known_sizes(items, trace)) is not None:
        if not any(isinstance(item, Variable) for item in items):
            return trace.literal(np.array(known, dtypes.INT64))
        if (vector := trace.known_vector(TensorType(dtypes.INT64, (len(known),), known))) is not None:
            return vector
    if not any(isinstance(item, Variable | str) for item in items):
        if any(item is None for item in items):
            raise ValueError("expected integers, got None; use ops.size(x, axis) for a size that has no name")
        array = dtypes.as_array(data)
        if array.size and array.dtype.kind not in "iu":
            raise ValueError(f"expected integers, got {data!r}")
        return trace.literal(np.atleast_1d(dtypes.convert(array, dtypes.INT64)))
    parts = []
    for item in items:
        if isinstance(item, str):
            if (place := trace.locate_size(item)) is None:
                raise ValueError(f"no variable has a size named {item!r}")
            item = OPS["size"](*place)
        if not isinstance(item, Variable):
            parts.append(_size_vector([item], trace))
            continue
        if item.dtype.kind not in "iu":
            raise ValueError(f"expected integers, got {item!r}")
        item = item if item.dtype == dtypes.INT64 else OPS["cast"](item, dtypes.INT64)
        item = OPS["reshape"](item, (-1,)) if item.shape is None else item
        parts.append(OPS["expand_dims"](item, 0) if item.shape == () else item)
    return trace.lift(parts[0] if len(parts) == 1 else OPS["concatenate"](parts))


def _known_sizes(items: Sequence[Any], trace: Trace) -> tuple[Size, ...] | None:
    known: list[Size] = []
    for item in items:
        if type(item) is int and abs(item) < 2**63:
            known.append(item)
        elif isinstance(item, Variable) and trace_of(item) is trace and item.dtype == dtypes.INT64:
            if (contents := type_of(item).contents) is None or rank(item) > 1:
                return None
            known += contents
        else:
            return None
    return tuple(known) if len(known) <= MAX_CONTENTS else None
