"""The compiled engine. It splits a program into compiled stages around what generated code cannot do.

That is lists, strings and sizes that depend on data. The bodies of loops and branches are programs too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from unfreeze._util.building import building
from unfreeze._util.errors import OpError
from unfreeze.core import dtypes, sizes
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.body import Body
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.op import Composite, Op, owned
from unfreeze.core.program import Program
from unfreeze.core.residency import on_host
from unfreeze.core.types import TensorType
from unfreeze.core.variable import (
    Attributes,
    Node,
    Variable,
    array_of,
    flatten,
    map_operands,
    producer,
    stored_value,
    type_of,
)
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.engine.compiler.ir.plans import StageBreakError
from unfreeze.engine.cpu.control_flow import script_for
from unfreeze.engine.cpu.planning import make_plan
from unfreeze.engine.cpu.runtime.plan import DirectCall, Plan
from unfreeze.engine.profile import timing
from unfreeze.engine.stages import AnyPlan, Planner, Stage, dense
from unfreeze.engine.summary import PlanSummary
from unfreeze.ops.control.flow_nodes import ControlFlow, cond_node, scan_node
from unfreeze.ops.shapes.creation import identity


class _Subprogram:
    """A body, compiled for the ranks that it is called with. Constant arguments are built in, and packed once."""

    def __init__(
        self,
        build: Callable[[GraphData, list[Variable]], Sequence[Variable]],
        declared: Sequence[TensorType],
        constants: Mapping[int, Array],
        invariant: int = 0,
        shares_rows: bool = False,
    ) -> None:
        """`invariant` counts the last arguments, which are the same in each iteration of a loop.

        With `shares_rows`, first axes of equal length are one size, so that work on a state and on an input can fuse.
        """
        self._shares_rows = shares_rows
        self._build, self._declared, self._constants, self._invariant = build, declared, constants, invariant
        self._programs: dict[Hashable, tuple[list[int], CompiledProgram]] = {}

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        places, program = self._compiled_for(arrays)
        return program([arrays[place] for place in places], own=False)

    def _key(self, arrays: Sequence[Any]) -> Hashable:
        ranks = [
            array.item_rank if type.containers else None if self._holds(type, array) else array.ndim
            for type, array in zip(self._declared, arrays, strict=True)
        ]
        return *ranks, *self._first_alike(arrays).values()

    def _first_alike(self, arrays: Sequence[Any]) -> dict[int, int]:
        """For each argument whose rows are shared, the first that has as many."""
        firsts: dict[int, int] = {}
        return {
            place: firsts.setdefault(len(arrays[place]), place)
            for place, type in enumerate(self._declared if self._shares_rows else ())
            if not type.containers and type.sizes and not isinstance(type.sizes[0], int) and arrays[place].ndim
        }

    def _compiled_for(self, arrays: Sequence[Any]) -> tuple[list[int], CompiledProgram]:
        if (key := self._key(arrays)) not in self._programs:
            with building:
                self._programs.setdefault(key, self._compile(arrays))
        return self._programs[key]

    @staticmethod
    def _holds(type: TensorType, array: Any) -> bool:
        if type.sizes is None or len(type.sizes) != array.ndim:
            return False
        return all(
            size == actual or not isinstance(size, int) for size, actual in zip(type.sizes, array.shape, strict=True)
        )

    def _compile(self, arrays: Sequence[Any]) -> tuple[list[int], CompiledProgram]:
        graph, arguments, alike = GraphData(), [], self._first_alike(arrays)
        for place, (type, array) in enumerate(zip(self._declared, arrays, strict=True)):
            rank = array.item_rank if type.containers else array.ndim
            known = type.shape if not type.containers and self._holds(type, array) else [None] * (rank or 0)
            shape = None if rank is None else tuple(size if isinstance(size, int) else sizes.symbol() for size in known)
            if shape and place in alike:
                shape = sizes.symbol(f"rows_{alike[place]}"), *shape[1:]
            if place in self._constants:
                arguments.append(graph.add_stored(f"argument_{place}", "constant", self._constants[place]))
            else:
                arguments.append(
                    graph.add_placeholder(
                        f"argument_{place}", TensorType(type.dtype, shape, containers=type.containers)
                    )
                )
        results = self._build(graph, arguments)
        used = set(leaves(nodes_between((), results), results))
        places = [
            place for place, argument in enumerate(arguments) if argument in used and argument.kind == "placeholder"
        ]
        planner = functools.partial(make_plan, invariant=set(arguments[len(arguments) - self._invariant :]))
        return places, CompiledProgram(Program([arguments[place] for place in places], results), planner)


class _CompiledBody(_Subprogram):
    def __init__(self, body: Body, captured: Sequence[Array | None], is_scripted: bool, op: Op) -> None:
        """A script needs each result in a buffer of its own."""
        inputs = body.program.inputs
        constants = {
            place: array for place, array in enumerate(captured, len(inputs) - len(captured)) if array is not None
        }

        def build(graph: GraphData, arguments: list[Variable]) -> list[Variable]:
            results = body.replay(graph, arguments)
            return [identity(item) if is_scripted and type_of(item).is_plain else item for item in results]

        invariant = len(captured) if is_scripted and op is not cond_node else 0
        super().__init__(build, [type_of(variable) for variable in inputs], constants, invariant, op is scan_node)
        self.infer, self.program = body.infer, body.program

    def only_plan(self, arrays: Sequence[Array]) -> tuple[Plan, list[int]] | None:
        try:
            places, program = self._compiled_for(arrays)
            plan = program.only_plan([arrays[place] for place in places])
        except OpError:  # perhaps in a loop that never runs; Python finds out
            return None
        return (plan, [places[number] for number in program.order]) if isinstance(plan, Plan) else None

    def has_plan(self, arrays: Sequence[Array]) -> bool:
        if (known := self._programs.get(self._key(arrays))) is None or (whole := known[1].whole) is None:
            return False
        places, program = known
        return whole.existing_plan([arrays[places[number]] for number in program.order]) is not None

    def sweep(
        self, carries: Sequence[Any], sequences: Sequence[Any], outer: Sequence[Any], stacks: Sequence[Any]
    ) -> list[Any] | None:
        """Runs the loop in generated code, if the body is a single stage."""
        if not all(
            isinstance(item, np.ndarray) and item.dtype != dtypes.STRING for item in (*carries, *outer, *sequences)
        ):
            return None
        rows = [x if x.flags.aligned and x[0, ...].flags.c_contiguous else np.array(x, order="C") for x in sequences]
        operands = [*map(dense, carries), *rows, *map(dense, outer)]
        last = [np.empty(carry.shape, carry.dtype) for carry in carries]
        arrays, attributes = [*operands, *last, *stacks], {"carried": len(carries), "captured": len(outer)}
        script = script_for(scan_node, {"body": self, "reverse": False, **attributes}, arrays, len(operands))
        if script is None:
            return None
        addresses = np.array([array.ctypes.data for array in arrays], np.int64)
        try:
            script(addresses.ctypes.data)
        finally:
            script.release()
        return last


def _with_compiled_bodies(
    op: Op, constants: Sequence[Array | None], attributes: Attributes, in_stage: bool = True
) -> Attributes:
    """`constants` has the value of each operand that cannot change, and None for the others."""
    if not isinstance(op, ControlFlow):
        return attributes
    captured, is_scripted = constants[len(constants) - attributes["captured"] :], in_stage or op is scan_node
    return {
        name: _CompiledBody(value, captured, is_scripted, op) if isinstance(value, Body) else value
        for name, value in attributes.items()
    }


class _HostStep:
    """A node that runs in Python, between stages."""

    def __init__(self, node: Node, fed: set[Variable]) -> None:
        self.node = node
        constants = [
            stored_value(item) if item.kind == "constant" and item not in fed else None for item in node.inputs
        ]
        self._attributes = _with_compiled_bodies(node.op, constants, node.attributes, in_stage=False)
        self._expanded: _Subprogram | None = None
        if isinstance(op := node.op, Composite) and any(isinstance(value, Body) for value in node.attributes.values()):
            self._expanded = _Subprogram(
                lambda graph, arguments: op.expand((tuple(arguments),), node.attributes),
                [type_of(item) for item in node.inputs],
                {place: array for place, array in enumerate(constants) if array is not None},
            )

    def __call__(self, arrays: tuple[Any, ...]) -> Sequence[Any]:
        with self.node.op.explaining_errors(arrays, self.node), timing(self.node):
            if expanded := self._expanded:
                try:
                    return expanded(flatten(arrays))
                except UndecidedError:  # a gradient that only the arrays' own sizes settle
                    self._expanded = None
            return self.node.op.evaluate(arrays, self._attributes)


class CompiledProgram:
    def __init__(self, program: Program, planner: Planner = make_plan) -> None:
        self._program, self._fed, self._planner = program, set(program.inputs), planner
        self._breaks = {
            node for node in program.nodes if not all(type_of(item).is_plain for item in (*node.inputs, *node.outputs))
        }
        self._made: dict[Hashable, Any] = {}
        self._parts = self._partition()
        only = self._parts[0] if len(self._parts) == 1 else None
        self.whole = only if isinstance(only, Stage) and list(only.program.outputs) == list(program.outputs) else None
        """The one stage that gives every output, if there is one; `order` picks its inputs."""
        place = {variable: number for number, variable in enumerate(program.inputs)}
        self.order = [place[variable] for variable in self.whole.program.inputs] if self.whole else []

    def _partition(self) -> list[Stage | _HostStep]:
        program, runs = self._program, [list[Node]()]
        for node in program.nodes:
            if node in self._breaks:
                runs += [[node], []]
            else:
                runs[-1].append(node)
        # A shape is worked out again wherever it is needed, as its symbolic contents would not survive in an array.
        shapes = {
            node
            for node in program.nodes
            if node not in self._breaks and all(type_of(out).contents is not None for out in node.outputs)
        }
        wanted = dict.fromkeys(program.outputs)
        parts: list[Stage | _HostStep] = []
        for run in reversed(runs):
            if run and run[0] in self._breaks:
                parts.append(self._once(run[0], lambda run=run: _HostStep(run[0], self._fed)))
                wanted |= dict.fromkeys(run[0].inputs)
                continue
            own = set(run)
            outputs = [item for item in wanted if producer(item) in own and item not in self._fed]
            is_last = run is runs[-1]
            roots = [*outputs, *(program.roots[len(program.outputs) :] if is_last else ())]
            if roots:
                inputs = self._inputs_of(roots, own, shapes)
                stage = Program(inputs, outputs, program.updates if is_last else {}, program.gate if is_last else None)
                parts.append(
                    self._once(
                        (tuple(inputs), tuple(roots)),
                        lambda stage=stage: Stage(stage, self._planner, _with_compiled_bodies),
                    )
                )
                wanted |= dict.fromkeys(inputs)
        return parts[::-1]

    def _break_at(self, node: Node) -> list[Stage | _HostStep]:
        with building:
            self._breaks.add(node)
            self.whole, self._parts = None, self._partition()
            return self._parts

    def _once(self, key: Hashable, make: Callable[..., Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _inputs_of(self, roots: Sequence[Variable], own: set[Node], shapes: set[Node]) -> list[Variable]:
        inputs, seen, pending = [], set(roots), list(dict.fromkeys(roots))
        while pending:
            variable = pending.pop()
            if variable in self._fed or not (
                producer(variable) is None or producer(variable) in own or producer(variable) in shapes
            ):
                inputs.append(variable)
            elif (source := producer(variable)) is not None:
                fresh = [item for item in dict.fromkeys(source.inputs) if item not in seen]
                seen.update(fresh)
                pending.extend(fresh)
        return inputs

    def __call__(self, inputs: Sequence[Array], own: bool = True) -> list[Any]:
        """Unless `own`, a result may share memory with an input or another result."""
        if (whole := self.whole) is not None:
            try:
                return whole([inputs[number] for number in self.order])
            except StageBreakError as error:
                self._break_at(error.node)
        known, fresh = self._walk(inputs, lambda stage, arrays, is_last: stage(arrays))
        results = []
        for variable in self._program.outputs:
            array = known[variable] if variable in known else array_of(variable)
            shared = own and variable not in fresh
            results.append(owned(array := on_host(array), [array]) if shared else array)
            fresh.discard(variable)
        return results

    def only_plan(self, inputs: Sequence[Array]) -> AnyPlan | None:
        """None unless the program is one stage."""
        try:
            return None if (whole := self.whole) is None else whole.plan_for([inputs[number] for number in self.order])
        except StageBreakError as error:
            self._break_at(error.node)
            return None

    def direct_call(self, inputs: Sequence[Array], places: Sequence[int]) -> DirectCall | None:
        """See `Runner.direct_call`. There is none unless the program is one stage."""
        if (whole := self.whole) is None:
            return None
        arrays = [inputs[number] for number in self.order]
        plan = whole.existing_plan(arrays)
        return plan.direct_call(arrays, [places[number] for number in self.order]) if isinstance(plan, Plan) else None

    def summary(self, inputs: Sequence[Array]) -> PlanSummary:
        """Runs only as much as later sizes depend on, and makes no update."""
        plans: dict[Stage, tuple[AnyPlan, int]] = {}

        def visit(stage: Stage, arrays: list[Array], is_last: bool) -> list[Array]:
            plan = stage.plan_for(arrays)
            plans[stage] = plan, plan.arena_bytes([array.shape for array in arrays]) or 0
            return [] if is_last else stage(arrays)

        self._walk(inputs, visit)
        nodes = [node for plan, _ in plans.values() for node in plan.fallbacks]
        nodes += [part.node for part in self._parts if isinstance(part, _HostStep)]
        kernels, nbytes = sum(plan.kernel_count for plan, _ in plans.values()), sum(n for _, n in plans.values())
        return PlanSummary(kernels, tuple(dict.fromkeys(map(repr, nodes))), nbytes)

    def _walk(
        self, inputs: Sequence[Array], visit: Callable[[Stage, list[Array], bool], list[Array]]
    ) -> tuple[dict[Variable, Any], set[Variable]]:
        """The values that were computed, and those among them that a stage wrote to memory of their own."""
        known, fresh = dict(zip(self._program.inputs, inputs, strict=True)), set[Variable]()
        parts, position = self._parts, 0

        def value_of(variable: Variable) -> Any:
            return on_host(known[variable]) if variable in known else stored_value(variable)

        while position < len(parts):
            part = parts[position]
            position += 1
            if isinstance(part, _HostStep):
                if not all(variable in known for variable in part.node.outputs):
                    results = part(map_operands(value_of, part.node.operands))
                    known |= {
                        item: array for item, array in zip(part.node.outputs, results, strict=True) if item not in known
                    }
            elif part.program.updates or not all(variable in known for variable in part.program.outputs):
                try:
                    results = visit(part, [known[variable] for variable in part.program.inputs], position == len(parts))
                except StageBreakError as error:
                    parts = self._break_at(error.node)
                    position = 0  # what is known by now is not computed again
                    continue
                known.update(zip(part.program.outputs, results, strict=False))
                fresh.update(part.program.outputs)
        return known, fresh
