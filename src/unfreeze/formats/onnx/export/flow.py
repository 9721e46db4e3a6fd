"""Branches, loops and deferred foreign nodes. Calls and their gradients are written as their bodies."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes, sizes
from unfreeze.core.body import Body
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, sizes_of, type_of
from unfreeze.formats.importing.conversions import as_scalar
from unfreeze.formats.importing.deferred import Recipe
from unfreeze.formats.onnx.export.target import (
    LOOP_HEAD,
    OpsetError,
    Target,
    computed,
    known,
    rule,
)
from unfreeze.formats.onnx.verbatim import Dialect
from unfreeze.ops.control.flow_nodes import scan_parts, step_type


@rule("cond")
def _cond(
    target: Target, predicate: Variable, values: Sequence[Variable], then: Body, otherwise: Body, captured: int
) -> Any:
    if (decided := known(predicate)) is not None:
        return (then if decided.item() else otherwise).replay(target, values)
    types, predicate = target.results, as_scalar(predicate)

    def side(body: Body, is_taken: bool) -> Any:
        try:
            body.infer([type_of(value) for value in values])
        except OpError:  # these shapes must never reach this branch
            return [_failure(target, type, ~predicate if is_taken else predicate) for type in types]
        return body.replay(target, values)

    graphs = [target.subgraph(functools.partial(side, *pair))[0] for pair in ((then, True), (otherwise, False))]
    return target.emit_many("If", [predicate], types, then_branch=graphs[0], else_branch=graphs[1])


def _failure(target: Target, type: TensorType, false: Variable) -> Any:
    """Something of this type, which is an error to compute."""
    shape = [size if isinstance(size, int) else 1 for size in type.sizes or ()]
    zero = target.variable(np.full((), "" if type.dtype == dtypes.STRING else 0, type.dtype))
    value = ops.broadcast_to(target.guarded(zero, false), shape)
    for container in reversed(type.containers):
        value = ops.make_list([value]) if container == "list" else ops.make_optional(value)
    return value


@rule("while_loop")
def _while_loop(
    target: Target, values: Sequence[Variable], condition: Body, body: Body, captured: int, max_iterations: int | None
) -> Any:
    types = target.results
    start, outer = values[: len(types)], values[len(types) :]

    def goes_on(done: Any, carries: Sequence[Variable]) -> Any:
        flag = as_scalar(condition.replay(target, [*carries, *outer])[0])
        return flag if max_iterations is None else target.guarded(flag, ~flag | (done < max_iterations))

    def step(turn: Variable, _: Variable, *carries: Variable) -> Any:
        results = body.replay(target, [*carries, *outer])
        return [goes_on(turn + 1, results), *results]

    graph, _ = target.subgraph(step, [*LOOP_HEAD, *types])
    return target.emit_many("Loop", [None, goes_on(np.int64(0), start), *start], types, body=graph)


@rule("scan")
def _scan(target: Target, values: Sequence[Variable], body: Body, carried: int, captured: int, reverse: bool) -> Any:
    """Scan is faster, but only Loop can carry lists and take no step at all."""
    start, sequences, outer = scan_parts(values, carried, captured)
    types, stacked = target.results, len(target.results) - carried
    length = ops.size(sequences[0], 0)
    if known(length) and all(
        type.sizes is not None and type.is_plain for type in (*types, *(type_of(v) for v in sequences))
    ):
        graph, _ = target.subgraph(
            lambda *arguments: body.replay(target, [*arguments, *outer]),
            [*types[:carried], *(step_type(type_of(item)) for item in sequences)],
        )
        return target.emit_many(
            "Scan",
            [*start, *sequences],
            types,
            body=graph,
            num_scan_inputs=len(sequences),
            scan_input_directions=[1] * len(sequences) if reverse else None,
            scan_output_directions=[1] * stacked if reverse and stacked else None,
        )

    def step(turn: Variable, goes_on: Variable, *carries: Variable) -> Any:
        row = length - 1 - turn if reverse else turn
        return [goes_on, *body.replay(target, [*carries, *(ops.take(item, row) for item in sequences), *outer])]

    for other in sequences[1:]:
        if other.shape is None or sizes_of(other)[:1] != (type_of(sequences[0]).sizes or ())[:1]:
            length = target.guarded(length, ops.equal(length, ops.size(other, 0)))
    graph, _ = target.subgraph(step, [*LOOP_HEAD, *types[:carried]])
    results = target.emit_many("Loop", [length, np.True_, *start], types, body=graph)
    stacks = (_with_sizes(item, values) for item in results[carried:])
    return [*results[:carried], *(ops.flip(item, 0) if reverse else item for item in stacks)]


def _with_sizes(stack: Variable, values: Sequence[Variable]) -> Any:
    """After no step at all, a runtime gives 0 for each size that is not a number. Operands may tell it."""
    if stack.shape is None or all(isinstance(size, int) for size in stack.shape[1:]):
        return stack
    extents = {
        sizes.as_atom(size): ops.size(value, axis)
        for value in values
        if not type_of(value).containers
        for axis, size in enumerate(type_of(value).sizes or ())
    }
    shape = [ops.size(stack, axis) for axis in range(len(stack.shape))]
    for axis, size in enumerate(sizes_of(stack)):
        with suppress(KeyError):
            shape[axis] = computed(size, extents)
    return ops.reshape(stack, shape)


@rule("deferred")
def _deferred(target: Target, values: Sequence[Variable], recipe: Recipe) -> Any:
    if recipe.format != "onnx" or recipe.derivatives:
        return None
    model = onnx.ModelProto.FromString(recipe.payload)
    dialect, (node,) = Dialect(model), model.graph.node
    if not dialect.fits(node, target.opset):
        raise OpsetError(f"needs the opset of the file that its {node.op_type} came from")
    names = {info.name: target.name_of(value) for info, value in zip(model.graph.input, values, strict=True)}
    made = {name: target.fresh_name(name) for name in node.output if name}
    dialect.write(target, node, names | made, keeps_shapes=False)
    return [target.named(name, type) for name, type in zip(made.values(), target.results, strict=True)]
