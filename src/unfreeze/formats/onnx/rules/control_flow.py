"""The ops that hold sub-graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes
from unfreeze.core.body import trace_body
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, type_of
from unfreeze.formats.importing.constants import NotConstantError, constant_scalar
from unfreeze.formats.importing.conversions import as_dtype, as_scalar
from unfreeze.formats.onnx import tensors
from unfreeze.formats.onnx.import_rules import Source, rule
from unfreeze.formats.onnx.rules.containers import empty_list_of, is_optional


def _subgraph(node: Source, name: str, extra_outputs: int = 0) -> onnx.GraphProto:
    graph = node.require(name)
    if not isinstance(graph, onnx.GraphProto):
        raise ValueError(f"expected the attribute {name!r} to be a graph")
    if len(graph.output) < (wanted := node.output_count + extra_outputs):
        raise ValueError(f"expected {name} to have {wanted} outputs, got {len(graph.output)}")
    return graph


def _trial(function: Callable[..., Sequence[Variable]], types: Sequence[TensorType] = ()) -> list[TensorType]:
    """The types that a body gives. Its nodes are thrown away."""
    return [type_of(result) for result in trace_body(lambda graph, *values: function(*values), types).results]


def _loose(x: Variable) -> TensorType:
    return replace(type_of(x), contents=None)


@rule("If")
def _if(node: Source, predicate: Variable) -> Any:
    then, otherwise = (
        functools.partial(node.scope.run, _subgraph(node, f"{name}_branch")) for name in ("then", "else")
    )
    if predicate.dtype == dtypes.BOOL and type_of(predicate).contents in ((0,), (1,)):
        return then() if constant_scalar(predicate) else otherwise()
    try:
        return ops.cond(predicate, then, otherwise)
    except OpError:
        # The predicate may be there to keep these shapes away from one branch, which then must never be translated.
        if _fits(then) == _fits(otherwise):
            raise
        raise NotConstantError(predicate) from None


def _fits(branch: Callable[[], Sequence[Variable]]) -> bool:
    try:
        _trial(branch)
    except OpError:
        return False
    return True


@rule("Loop")
def _loop(node: Source, trips: Variable | None = None, condition: Variable | None = None, *start: Variable) -> Any:
    body, count = _subgraph(node, "body", extra_outputs=1), len(start)
    if len(body.output) <= count:
        raise ValueError(f"expected the body to give a condition and {count} carried values")
    limit = None if trips is None else as_dtype(as_scalar(trips), dtypes.INT64)
    counts_only = condition is None and limit is not None  # the body's condition is then ignored

    def step(index: Variable, values: Sequence[Variable]) -> list[Variable]:
        return node.scope.in_iteration(index).run(body, [index, node.literal(True), *values])

    goes_on, *results = _trial(lambda index, *values: step(index, values), [_INDEX, *map(_loose, start)])
    before, after = list(map(_loose, start)), [replace(type, contents=None) for type in results[:count]]
    never_breaks = counts_only or (goes_on.contents == (1,) and _stays_true(body))
    keeps_shapes = before == after and all(type.sizes is not None and not type.containers for type in after)
    if limit is not None and never_breaks and keeps_shapes:

        def row(values: Sequence[Variable], index: Variable) -> tuple[Any, Any]:
            given = step(index, values)[1:]
            return given[:count], given[count:]

        length = (
            ops.maximum(limit, 0) if condition is None else ops.where(as_scalar(condition), ops.maximum(limit, 0), 0)
        )
        last, stacks = ops.scan(row, start, ops.iota(length))
        return (*last, *stacks)

    def test(index: Variable, flag: Variable, *values: Variable) -> Any:
        return flag if limit is None else index < limit if counts_only else flag & (index < limit)

    def advance(index: Variable, flag: Variable, *values: Variable) -> tuple[Any, ...]:
        flag, *given = step(index, values[:count])
        carried = map(_wrapped_like, given[:count], before)
        return index + 1, as_scalar(flag), *carried, *(map(_appended(index), values[count:], given[count:]))

    first = node.literal(True) if condition is None else as_scalar(condition)
    lists = [empty_list_of(node, type) for type in results[count:]]
    last = ops.while_loop(test, advance, (node.literal(0, dtypes.INT64), first, *start, *lists))[2:]
    stacks = map(functools.partial(_stacked, node), last[count:], results[count:], body.output[1 + count :])
    return (*map(_wrapped_like, last[:count], after), *stacks)


_INDEX = TensorType(dtypes.INT64, ())


def _stays_true(body: onnx.GraphProto) -> bool:
    """Whether the condition is passed on or constant, and not merely true for the shapes of the first iteration."""
    name, sources = body.output[0].name, {inner.output[0]: inner for inner in body.node if inner.output}
    while name in sources and sources[name].op_type in ("Identity", "Cast"):
        name = sources.pop(name).input[0]
    return name not in sources or sources[name].op_type == "Constant"


def _appended(index: Variable) -> Callable[[Variable, Variable], Any]:
    return lambda items, item: ops.list_set(items, index, item)


def _wrapped_like(x: Variable, model: TensorType) -> Any:
    """A loop may take an optional, and give what it holds."""
    if len(type_of(x).containers) == len(model.containers):
        return x
    return ops.optional_value(x) if is_optional(x) else ops.make_optional(x)


def _stacked(node: Source, items: Variable, item: TensorType, declared: onnx.ValueInfoProto) -> Any:
    """With no iterations there is no item to take the shape from, and sizes that only data could tell are 0."""
    known = type_of(items).sizes if type_of(items).sizes is not None else item.sizes
    if known is None and declared.type.tensor_type.elem_type:
        known = tensors.type_of(declared.type).sizes
    blank = np.zeros([0, *(size if isinstance(size, int) else 0 for size in known or ())], item.dtype)
    if known is not None and known == type_of(items).static_shape:
        return ops.list_stack(items, ops.zeros(node.literal(known, dtypes.INT64), item.dtype))
    return ops.cond(ops.list_length(items) > 0, lambda: ops.list_stack(items), lambda: node.literal(blank))


def _for_each(node: Source, name: str, count: int) -> list[int]:
    values: list[int] = node.get(name) or [0] * count
    if len(values) != count:
        raise ValueError(f"expected {count} values in {name}, got {values}")
    return values


def _scan_rows(
    node: Source, body: onnx.GraphProto, start: Sequence[Variable], rows: Sequence[Variable]
) -> tuple[Any, Any]:
    def step(values: Sequence[Variable], row: Sequence[Variable]) -> tuple[Any, Any]:
        scope = node.scope.in_iteration(row[-1]) if counted else node.scope
        given = scope.run(body, [*values, *row[: len(rows)]])
        return given[: len(start)], given[len(start) :]

    counted = [ops.iota(ops.size(rows[0], 0))] if node.scope.draws(body.node) else []
    return ops.scan(step, tuple(start), (*rows, *counted))


@rule("Scan")
def _scan(node: Source, *inputs: Variable) -> Any:
    body, count = _subgraph(node, "body"), node.require("num_scan_inputs")
    lengths, values = (inputs[0], inputs[1:]) if node.opset < 9 else (None, inputs)
    if not 1 <= count <= len(values):
        raise ValueError(f"expected num_scan_inputs to be from 1 to {len(values)}, got {count}")
    start, sequences = values[:-count], values[-count:]
    if node.opset < 9:
        return _scan_batches(node, body, start, sequences, lengths)

    def layouts(side: str, count: int) -> Any:
        return zip(*(_for_each(node, f"scan_{side}_{what}", count) for what in ("axes", "directions")), strict=True)

    rows = [
        _flipped(ops.moveaxis(x, axis, 0) if axis else x, backwards)
        for x, (axis, backwards) in zip(sequences, layouts("input", count), strict=True)
    ]
    last, stacks = _scan_rows(node, body, start, rows)
    outputs = [
        ops.moveaxis(_flipped(y, backwards), 0, axis) if axis else _flipped(y, backwards)
        for y, (axis, backwards) in zip(stacks, layouts("output", len(stacks)), strict=True)
    ]
    return (*last, *outputs)


def _flipped(x: Variable, backwards: int) -> Any:
    return ops.flip(x, 0) if backwards else x


def _scan_batches(
    node: Source,
    body: onnx.GraphProto,
    start: Sequence[Variable],
    sequences: Sequence[Variable],
    lengths: Variable | None,
) -> Any:
    """Opset 8 scans each entry of a batch by itself, for its own length."""
    directions = _for_each(node, "directions", len(sequences))

    def entry(nothing: None, values: Sequence[Variable]) -> tuple[None, Any]:
        rows = values[len(start) : len(start) + len(sequences)]
        longest = ops.size(rows[0], 0)
        if lengths is not None:
            rows = [ops.take(x, ops.iota(values[-1]), 0) for x in rows]
        last, stacks = _scan_rows(node, body, values[: len(start)], list(map(_flipped, rows, directions)))
        if lengths is not None:
            stacks = [ops.pad(y, [(0, longest - values[-1])], axes=[0]) for y in stacks]
        return None, (*last, *stacks)

    return ops.scan(entry, None, (*start, *sequences, *([] if lengths is None else [lengths])))[1]


@rule("SequenceMap")
def _sequence_map(node: Source, first: Variable, *others: Variable) -> Any:
    body, length = _subgraph(node, "body"), ops.list_length(first)

    def step(index: Variable) -> list[Variable]:
        items = [ops.list_get(x, index) if type_of(x).containers else x for x in (first, *others)]
        return node.scope.in_iteration(index).run(body, items)

    for other in others:
        if type_of(other).containers:
            length = ops.check(length, ops.equal(ops.list_length(other), length), "expected sequences of one length")
    return ops.while_loop(
        lambda index, *lists: index < length,
        lambda index, *lists: (index + 1, *map(_appended(index), lists, step(index))),
        (node.literal(0, dtypes.INT64), *(empty_list_of(node, type) for type in _trial(step, [_INDEX]))),
    )[1:]
