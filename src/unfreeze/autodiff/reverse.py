"""Adds the nodes of vector-Jacobian products. They are ordinary ops, so they can be differentiated again."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from unfreeze import ops
from unfreeze._util.errors import GradientError
from unfreeze.autodiff import guards
from unfreeze.core import dtypes
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.op import Composite, Op, no_gradient
from unfreeze.core.schema import Role
from unfreeze.core.variable import Node, Variable, graph_of, map_operands, type_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.ops.control.lists import add_values, zeros_for
from unfreeze.ops.shapes.shapes import check_shape

Pullback: TypeAlias = Callable[[Node, list[Variable | None], Sequence[bool]], list[Variable | None]]
"""`(node, each output's cotangent or None, whether each input needs a gradient)` -> each input's gradient or None."""
PULLBACKS: dict[Op | None, Pullback] = {}
"""The rules that need autodiff themselves, and so cannot stand beside their ops. That for None waits for ranks."""


def require_differentiable(variables: Sequence[Variable], argument: str) -> None:
    for variable in variables:
        if not dtypes.is_float(variable.dtype) or (argument == "of" and type_of(variable).containers):
            raise GradientError(f"expected float variables in {argument}, got {variable!r}")


def backpropagate(
    seeds: Sequence[tuple[Variable, Variable]], wrt: Collection[Variable], boundary: Collection[Variable] = ()
) -> dict[Variable, Variable]:
    """The gradients of those of `wrt` that the `(output, cotangent)` seeds reach, back to `boundary` at most."""
    nodes = nodes_between(boundary, [output for output, _ in seeds])
    wanted = set(wrt)
    active = set(wanted)
    for node in nodes:
        if any(_carries_gradient(role, item, active) for role, item in node.op.schema.paired(node.operands)):
            active.update(output for output in node.outputs if dtypes.carries_gradient(output.dtype))

    totals: dict[Variable, Variable] = {}
    exposed: set[Variable] = set()
    """Those that the gradient reaches by a way on which no `where` hides them."""

    def accumulate(variable: Variable, part: Variable, is_hidden: bool = False) -> None:
        totals[variable] = add_values(totals[variable], part) if variable in totals else part
        if not is_hidden:
            exposed.add(variable)

    def may_skip(variable: Variable) -> bool:
        return variable not in wanted and variable not in boundary

    for output, cotangent in seeds:
        if output in active:
            accumulate(output, cotangent)
    for node in reversed(nodes):
        needed = [_carries_gradient(role, item, active) for role, item in node.op.schema.paired(node.operands)]
        if any(needed) and any(output in totals for output in node.outputs):
            with graph_of(node.outputs[0]).naming_nodes(node.name and f"{node.name}/gradient"):
                is_hidden = exposed.isdisjoint(node.outputs)
                parts = guards.shortcut(node, totals.get(node.outputs[0]), may_skip)
                for variable, part in parts or _pull_back(node, totals, needed, is_hidden):
                    if variable in active:
                        accumulate(variable, part, guards.hides(node, is_hidden))
    return {variable: totals[variable] for variable in wrt if variable in totals}


def reached_by_gradient(output: Variable) -> set[Variable]:
    """The variables that the gradient of `output` flows to. It needs no ranks, and leaves the graph as it is."""
    reached = {output}
    for node in reversed(nodes_between((), [output])):
        if node.op.gradient is not no_gradient and not reached.isdisjoint(node.outputs):
            paired = node.op.schema.paired(node.operands)
            reached.update(
                operand for role, operand in paired if role.use == "data" and dtypes.carries_gradient(operand.dtype)
            )
    return reached


def _carries_gradient(role: Role, operand: Variable, active: Collection[Variable]) -> bool:
    return role.use == "data" and operand in active


def _pull_back(
    node: Node, totals: Mapping[Variable, Variable], needed: Sequence[bool], is_hidden: bool
) -> list[tuple[Variable, Variable]]:
    """The gradient for each needed input of `node` that has one."""
    try:
        if node.op in PULLBACKS:
            parts = PULLBACKS[node.op](node, [totals.get(output) for output in node.outputs], needed)
        else:
            parts = (node.op.gradient is not None and _by_rule(node, totals)) or _through_body(node, totals, needed)
    except UndecidedError:
        sources = leaves(nodes_between((), node.outputs), node.outputs)
        if any(type_of(item).sizes is None and not type_of(item).containers for item in sources):
            raise GradientError(
                f"the gradient of {node} depends on a rank that is not known yet; "
                "declare it with set_shape, or use graph.gradients"
            ) from None
        parts = PULLBACKS[None](node, [totals.get(output) for output in node.outputs], needed)
        is_hidden = False  # those parts have been summed already
    found = []
    for operand, part, is_needed in zip(node.inputs, parts, needed, strict=True):
        if is_needed and part is not None:
            if len(node.outputs) == 1:
                part = guards.guarded(node, totals[node.outputs[0]], part, is_hidden)
            found.append((operand, ops.sum_like(part, operand) if node.op.broadcasts else part))
    return found


def _by_rule(node: Node, totals: Mapping[Variable, Variable]) -> list[Variable | None]:
    assert node.op.gradient is not None
    cotangents = tuple(totals[output] if output in totals else zeros_for(output) for output in node.outputs)
    seen = (cotangents, node.outputs) if node.op.schema.returns_many else (cotangents[0], node.outputs[0])
    given = node.op.gradient(*seen, *node.operands, **node.attributes)
    if given is NotImplemented:  # a composite's rule may leave some cases to the body
        return []
    entries = iter(given if isinstance(given, tuple) else (given,))
    parts: list[Variable | None] = []
    for operand in node.operands:
        entry = next(entries, None)
        if isinstance(operand, tuple):
            parts.extend([None] * len(operand) if entry is None else entry)
        elif operand is not None:
            parts.append(entry)
    return parts


def _through_body(node: Node, totals: Mapping[Variable, Variable], needed: Sequence[bool]) -> list[Variable | None]:
    if not isinstance(node.op, Composite):
        raise GradientError(f"{node} has no gradient; cut it off with ops.stop_gradient")
    # Stand-ins keep apart two operands that are one variable. The compiler merges this body with the forward one.
    operands = map_operands(ops.identity, node.operands)
    stand_ins = [item for _, item in node.op.schema.paired(operands)]
    results = node.op.expand(operands, node.attributes)
    seeds = [(result, totals[output]) for result, output in zip(results, node.outputs, strict=True) if output in totals]
    found = backpropagate(
        seeds, [item for item, is_needed in zip(stand_ins, needed, strict=True) if is_needed], stand_ins
    )
    return [found.get(item) for item in stand_ins]


def gradients(of: Sequence[Variable], wrt: Sequence[Variable], cotangents: Sequence[Variable | None]) -> list[Variable]:
    """One new variable for each of `wrt`: zeros where `of` does not depend on it. A cotangent of None means ones."""
    graph = graph_of(of[0])
    results: list[Variable] = []
    with graph.keeping_only(results):
        seeds = [
            (output, ops.ones_like(output) if cotangent is None else check_shape(cotangent, output))
            for output, cotangent in zip(of, cotangents, strict=True)
        ]
        found = backpropagate(seeds, wrt)
        results.extend(ops.identity(found[item]) if item in found else zeros_for(item) for item in wrt)
    graph.relies_on_ranks = True
    return results
