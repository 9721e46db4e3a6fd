"""Rules for inputs, variables, assertions, calls, branches and loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.graph import GraphData
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, array_of, is_stored, rank, type_of
from unfreeze.formats.importing.effects import ABSENT, Branch, Cell, Effects, Outcome, Value, branch, loop, token_for
from unfreeze.formats.tensorflow import schemas, tensors
from unfreeze.formats.tensorflow.source import RULES
from unfreeze.formats.tensorflow.translation import STATEFUL_RULES, Step, stateful

_SCALAR_SHAPES_SINCE = 22
"""Before this version of the format, a placeholder's empty shape meant an unknown one."""


@stateful("Const", "HostConst")
def _const(step: Step) -> Any:
    step.ignore("value")
    return step.source(lambda graph, name: graph.add_stored(name, "constant", step.require("value")))


@stateful("Placeholder", "PlaceholderV2")
def _placeholder(step: Step) -> Any:
    shape = step.get("shape")
    if shape == () and step.op_type == "Placeholder" and step.translation.model.producer < _SCALAR_SHAPES_SINCE:
        shape = None
    return step.source(lambda graph, name: graph.add_placeholder(name, tensors.type_of(step.dtype("dtype"), shape)))


@stateful("Identity")
def _identity(step: Step, x: Value) -> Any:
    return [step.effects.dereference(x)]


@stateful("RefIdentity", "IdentityN")
def _identity_of_handles(step: Step, *inputs: Value) -> Any:
    return inputs


@stateful("Variable", "VariableV2", "VarHandleOp")
def _variable(step: Step) -> Any:
    step.ignore("container", "shared_name", "debug_name", "allowed_devices")
    model, declared = step.translation.model, tensors.type_of(step.dtype("dtype"), step.get("shape"))

    def make(graph: GraphData, name: str) -> Variable:
        if (array := model.stored_value(step.name)) is None:
            return graph.add_placeholder(name, declared)
        if array.dtype != declared.dtype or declared.static_shape not in (None, (), array.shape):
            raise ValueError(f"expected a stored value of {declared}, got {TensorType.of(array)}")
        return graph.add_stored(name, "constant", array)

    value = step.source(make)
    return [model.cells.setdefault(value, Cell(value, is_reference=step.op_type != "VarHandleOp"))]


def _read(step: Step, value: Value) -> Variable:
    """Freezing leaves some ops of variables in place, with a constant as their input."""
    tensor = step.effects.read(value) if isinstance(value, Cell) else value
    if not isinstance(tensor, Variable):
        raise ValueError("expected a variable or a tensor, got another kind of handle")
    return tensor


def _written(step: Step, target: Value, value: Variable) -> Any:
    if isinstance(target, Cell):
        step.effects = step.effects.writing([target], [value])
    if step.op_type.startswith("Resource") or step.op_type.endswith("VariableOp"):
        return ()
    return [target if isinstance(target, Cell) else value]


@stateful("ReadVariableOp")
def _read_variable(step: Step, variable: Value) -> Any:
    return _read(step, variable)


@stateful("Assign", "AssignVariableOp")
def _assign(step: Step, variable: Value, value: Value) -> Any:
    step.ignore("validate_shape")
    return _written(step, variable, _read(step, value))


@stateful("AssignAdd", "AssignSub", "AssignAddVariableOp", "AssignSubVariableOp")
def _assign_sum(step: Step, variable: Value, change: Value) -> Any:
    combine = ops.add if step.op_type.startswith("AssignAdd") else ops.subtract
    return _written(step, variable, combine(_read(step, variable), _read(step, change)))


def _scatter(step: Step, variable: Value, indices: Value, updates: Value) -> Any:
    """The plain rule gives the changed tensor, which this one also assigns."""
    node = schemas.Node()
    node.CopyFrom(step.translation.nodes.nodes[step.name])
    node.op = node.op.removeprefix("Resource")
    step.ignore(*node.attr)
    (result,) = step.translation.apply(node, [_read(step, item) for item in (variable, indices, updates)])
    return _written(step, variable, result)


STATEFUL_RULES.update(
    {
        prefix + op: _scatter
        for op in RULES
        if op.startswith("Scatter") and op not in ("ScatterNd", "ScatterNdNonAliasingAdd")
        for prefix in ("", "Resource")
    }
)


@stateful("ResourceGather")
def _resource_gather(step: Step, variable: Value, indices: Value) -> Any:
    step.ignore("validate_indices")
    batch_dims = step.get("batch_dims", 0)
    return ops.gather(_read(step, variable), _read(step, indices), batch_dims=batch_dims)


@stateful("ResourceGatherNd")
def _resource_gather_nd(step: Step, variable: Value, indices: Value) -> Any:
    step.ignore("bad_indices_policy")
    return ops.gather_nd(_read(step, variable), _read(step, indices))


@stateful("VariableShape")
def _variable_shape(step: Step, variable: Value) -> Any:
    return ops.cast(ops.shape(_read(step, variable)), step.dtype("out_type", "int32"))


@stateful("VarIsInitializedOp", "IsVariableInitialized")
def _is_initialized(step: Step, variable: Value) -> Any:
    return np.array(True)


@stateful("DisableCopyOnRead", "PrintV2")
def _nothing(step: Step, *inputs: Value) -> Any:
    step.ignore("output_stream", "end")
    return ()


@stateful("Print")
def _print(step: Step, x: Value, *shown: Value) -> Any:
    step.ignore("message", "first_n", "summarize")
    return _read(step, x)


@stateful("OptionalNone", "FakeParam", "StringFormat")
def _absent(step: Step, *inputs: Value) -> Any:
    """Formatted text is only printed, or shown by an assertion; an op that computes with it is refused."""
    step.ignore("shape", "template", "placeholder", "summarize")
    return [ABSENT]


@stateful("Assert")
def _assert(step: Step, condition: Value, *data: Value) -> Any:
    step.ignore("summarize")
    condition = _read(step, condition)
    if type_of(condition).contents != (1,):
        texts = [
            str(array_of(item).item())
            for item in data
            if isinstance(item, Variable) and is_stored(item) and item.dtype == object and item.shape == ()
        ]
        message = f"the assertion {step.translation.prefix + step.name!r}: {' '.join(texts) or 'expected it to hold'}"
        step.effects = step.effects.having(token_for(condition, message))
    return ()


@stateful("CheckNumerics", "CheckNumericsV2")
def _check_numerics(step: Step, x: Value) -> Any:
    checked = ops.check_numerics(_read(step, x), step.get("message", ""))
    step.effects = step.effects.having(ops.all(ops.isfinite(checked)), pending=False)
    return checked


def _finished(step: Step, outcome: Outcome) -> Any:
    step.effects = outcome.effects
    return list(outcome.values)


@stateful("PartitionedCall", "StatefulPartitionedCall")
def _call(step: Step, *inputs: Value) -> Any:
    step.ignore("config", "config_proto", "executor_type")
    return _finished(step, step.call(step.require("f").name, inputs, step.effects))


def _truth(x: Variable) -> Variable:
    """A scalar counts as true unless it is zero or an empty string, and any other tensor unless it is empty."""
    if x.dtype == dtypes.BOOL and x.shape in (None, ()):
        return x
    truth: Variable = ops.not_equal(x, ops.zeros_like(x)) if rank(x) == 0 else ops.size(x) > 0
    return truth


def _calling(step: Step, function: Any, inputs: Sequence[Value], label: str) -> Branch:
    return lambda effects: step.call(function.name, inputs, effects, label)


@stateful("If", "StatelessIf")
def _if(step: Step, condition: Value, *inputs: Value) -> Any:
    step.ignore("output_shapes")
    then, otherwise = (_calling(step, step.require(f"{side}_branch"), inputs, side) for side in ("then", "else"))
    return _finished(step, branch(_truth(_read(step, condition)), then, otherwise, step.effects))


@stateful("Case", "StatelessCase")
def _case(step: Step, index: Value, *inputs: Value) -> Any:
    step.ignore("output_shapes")
    branches = [_calling(step, item, inputs, f"branch{place}") for place, item in enumerate(step.require("branches"))]
    if not branches:
        raise ValueError("expected at least one branch")

    def from_place(place: int) -> Branch:
        if place == len(branches) - 1:  # the last one also takes every index that is out of range
            return branches[place]
        return lambda effects: branch(
            ops.equal(_read(step, index), place), branches[place], from_place(place + 1), effects
        )

    return _finished(step, from_place(0)(step.effects))


@stateful("While", "StatelessWhile")
def _while(step: Step, *inputs: Value) -> Any:
    step.ignore("output_shapes", "parallel_iterations")
    condition, body = step.require("cond").name, step.require("body").name

    def goes_on(values: list[Value], effects: Effects) -> Outcome:
        outcome = step.call(condition, values, effects, "cond")
        return Outcome([_truth(value) for value in outcome.values], outcome.effects)

    def advance(values: list[Value], effects: Effects) -> Outcome:
        return step.call(body, values, effects, "body")

    unchanged = step.translation.model.library[body].unchanged()
    return _finished(step, loop(goes_on, advance, Outcome(inputs, step.effects), unchanged))
