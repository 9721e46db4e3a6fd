"""The compiled engine: finds or builds the plan for the inputs, and splits programs where sizes depend on data."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from unfreeze.core.dtypes import Array
from unfreeze.core.program import Program
from unfreeze.core.variable import Node, Variable, map_operands
from unfreeze.core.walk import leaves
from unfreeze.engine import reference
from unfreeze.engine.compiler.lowering import StageBreakError
from unfreeze.engine.cpu.plan import Plan
from unfreeze.engine.summary import PlanSummary


class _Stage:
    """A run of nodes whose sizes all follow from the shapes of its inputs."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self._plans: dict[tuple[int, ...], list[Plan]] = {}
        self._building = threading.Lock()

    def plan_for(self, inputs: Sequence[Array]) -> Plan:
        shapes = [array.shape for array in inputs]
        with self._building:
            plans = self._plans.setdefault(tuple(map(len, shapes)), [])
            for plan in plans:
                if plan.arena_bytes(shapes) is not None:
                    return plan
            plans.append(Plan(self.program, shapes))
            return plans[-1]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        inputs = [
            array if array.flags.c_contiguous and array.flags.aligned else np.array(array, order="C")
            for array in inputs
        ]
        for plan in self._plans.get(tuple(array.ndim for array in inputs), ()):
            if (outputs := plan(inputs)) is not None:
                return outputs
        outputs = self.plan_for(inputs)(inputs)
        assert outputs is not None, "a plan must fit the shapes that it was built for"
        return outputs


def _split(program: Program, node: Node) -> list[_Stage | Node]:
    """The work before `node`, the node, and the work after it."""
    position = program.nodes.index(node)
    before, after = set(program.nodes[:position]), program.nodes[position + 1 :]
    given = set(program.inputs)
    crossing = [v for v in leaves([node, *after], program.roots) if v._node in before and v not in given]
    used = {variable for later in after for variable in later.inputs}.union(program.roots)
    later_inputs = [
        variable for variable in dict.fromkeys((*program.inputs, *crossing, *node.outputs)) if variable in used
    ]
    last = _Stage(replace(program, inputs=later_inputs))
    return [_Stage(Program(program.inputs, crossing)), node, last] if crossing else [node, last]


class CompiledProgram:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._parts: list[_Stage | Node] = [_Stage(program)]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        return self._walk(inputs, lambda stage, arrays, is_last: stage(arrays))

    def summary(self, inputs: Sequence[Array]) -> PlanSummary:
        """Runs only as much as later sizes depend on, and makes no update."""
        plans: list[tuple[Plan, int]] = []

        def visit(stage: _Stage, arrays: list[Array], is_last: bool) -> list[Array]:
            plan = stage.plan_for(arrays)
            plans.append((plan, plan.arena_bytes([array.shape for array in arrays]) or 0))
            return [] if is_last else stage(arrays)

        self._walk(inputs, visit)
        nodes = [step.call.node for plan, _ in plans for step in plan.fallbacks.values()]
        nodes += [part for part in self._parts if isinstance(part, Node)]
        return PlanSummary(
            sum(plan.kernel_count for plan, _ in plans),
            tuple(dict.fromkeys(map(repr, nodes))),
            sum(n for _, n in plans),
        )

    def _walk(self, inputs: Sequence[Array], visit: Callable[[_Stage, list[Array], bool], list[Array]]) -> list[Array]:
        known = dict(zip(self._program.inputs, inputs, strict=True))

        def array_of(variable: Variable) -> Array | None:
            return known.get(variable, variable._array)

        parts, position, results = self._parts, 0, []
        while position < len(parts):
            part = parts[position]
            if isinstance(part, Node):
                for variable, array in zip(
                    part.outputs, reference.evaluate(part, map_operands(array_of, part.operands)), strict=True
                ):
                    known.setdefault(variable, array)
            else:
                try:
                    results = visit(part, [known[variable] for variable in part.program.inputs], part is parts[-1])
                except StageBreakError as error:
                    self._parts = parts = [*parts[:position], *_split(part.program, error.node), *parts[position + 1 :]]
                    continue
                known.update(zip(part.program.outputs, results, strict=False))
            position += 1
        return results
