"""The sub-graphs of branches, loops and calls. A body is closed: what it uses from outside becomes an input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from unfreeze._util import limits
from unfreeze._util.errors import OpError
from unfreeze.core.graph import GraphData
from unfreeze.core.op import TypeTrace
from unfreeze.core.program import Program
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Trace, Variable, array_of, map_operands, open_body, trace_of, type_of


class BodyGraph(GraphData):
    """A graph that stands in for outer variables as it meets them."""

    def __init__(self) -> None:
        super().__init__()
        self.stand_ins: dict[Variable, Variable] = {}
        self._originals: dict[Variable, Variable] = {}
        self.arguments: list[Variable] = []
        self.results: list[Variable] = []

    def lift(self, variable: Variable) -> Variable:
        if trace_of(variable) is self:
            return variable
        if variable not in self.stand_ins:
            self.stand_ins[variable] = self.add_placeholder(
                self.fresh_name(variable.name or "outer"), type_of(variable)
            )
            self._originals[self.stand_ins[variable]] = variable
        return self.stand_ins[variable]

    def captured_from(self, variable: Variable) -> Variable:
        outer = self._originals.get(variable, variable)
        owner = trace_of(outer)
        return owner.captured_from(outer) if outer is not variable and isinstance(owner, GraphData) else outer

    def forget_outer(self) -> None:
        self.stand_ins, self._originals = {}, {}

    def random_seed(self, seed: int | None) -> Variable:
        raise OpError(
            "expected an integer variable as the seed in a branch or loop, where a fixed one would repeat itself; "
            "take ops.random_seed outside, and add the iteration to it"
        )


def trace_body(function: Callable[..., Sequence[Variable]], types: Sequence[TensorType]) -> BodyGraph:
    """Calls `function(graph, *arguments)`. Every op on variables that it calls goes into the new graph."""
    graph = BodyGraph()
    graph.arguments = [graph.add_placeholder(graph.fresh_name("argument"), type) for type in types]
    token = open_body.set(graph)
    try:
        with limits.nested():
            graph.results = [graph.adopt(graph.lift(result)) for result in function(graph, *graph.arguments)]
    finally:
        open_body.reset(token)
    return graph


def close(*graphs: BodyGraph) -> tuple[list[Body], list[Variable]]:
    """Bodies that all take their own arguments and then the same outer variables, and those variables."""
    outer = list(dict.fromkeys(variable for graph in graphs for variable in graph.stand_ins))
    bodies = [Body([*graph.arguments, *map(graph.lift, outer)], graph.results) for graph in graphs]
    for graph in graphs:  # a body must not keep alive the trace that it was made in
        graph.forget_outer()
    return bodies, outer


class Body:
    """Never changed once made. Its own types are only those it was traced with: each use infers them again."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self.program = Program(tuple(inputs), tuple(outputs))

    def replay(self, trace: Trace, arguments: Sequence[Variable]) -> list[Variable]:
        program = self.program
        if len(arguments) != len(program.inputs):
            raise OpError(f"expected {len(program.inputs)} values for the body, got {len(arguments)}")
        twins = {variable: trace.literal(array_of(variable)) for variable in program.stored}
        twins.update(zip(program.inputs, arguments, strict=True))
        with limits.nested():
            for node in program.nodes:
                results = trace.apply(node.op, map_operands(twins.__getitem__, node.operands), node.attributes)
                twins.update(zip(node.outputs, results, strict=True))
        return [twins[variable] for variable in program.outputs]

    def infer(self, types: Sequence[TensorType]) -> list[TensorType]:
        trace = TypeTrace()
        return [type_of(result) for result in self.replay(trace, [trace.stand_in(type) for type in types])]

    def sweep(
        self, carries: Sequence[Any], sequences: Sequence[Any], outer: Sequence[Any], stacks: Sequence[Any]
    ) -> list[Any] | None:
        """An engine's body may do the steps of a scan at once: fill the stacks, and give the last carries."""
        return None

    def __call__(self, arrays: Sequence[Any]) -> list[Any]:
        limits.count_pass()
        return self.program.evaluate(arrays)
