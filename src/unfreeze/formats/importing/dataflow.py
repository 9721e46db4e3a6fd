"""Walks a foreign graph, and turns its Switch, Merge and loop frames into `cond` and `while_loop`.

A reader describes its nodes as `FlowNode`s, and translates those that are plain ops:

    walk = Dataflow(nodes).start(translator)
    walk.outcome("y").values

Each node lies in a frame, and is live under some conditions: the sides of the Switches that it descends from. It is
translated, on demand, in the outermost branch or loop body where those hold.
"""

from __future__ import annotations

import contextvars
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import OpError
from unfreeze.core.graph import GraphData
from unfreeze.core.variable import open_body
from unfreeze.formats.importing.effects import NOTHING, Effects, Outcome, Value, branch, combined, enforced, loop

Port: TypeAlias = tuple[str, int]
"""A node's name, and the index of one of its outputs."""
Role: TypeAlias = Literal["op", "identity", "switch", "merge", "enter", "exit", "next_iteration", "loop_cond"]
Predicate: TypeAlias = tuple[Port, int]
"""That the integer at a port has this value, or for -1, that the bool there is true."""
Conditions: TypeAlias = frozenset[tuple[Predicate, bool]]
Frame: TypeAlias = tuple[str, ...]
"""The names of the loops around a node, outermost first."""

_INPUT_COUNTS = {"identity": 1, "switch": 2, "enter": 1, "exit": 1, "next_iteration": 1, "loop_cond": 1}


@dataclass(frozen=True, slots=True)
class FlowNode:
    """A switch takes `(data, predicate)` and gives `(if false, if true)`. An identity is translated like an op."""

    name: str
    role: Role
    inputs: Sequence[Port]
    controls: Sequence[str] = ()
    """Nodes that must run first."""
    frame: str = ""
    """The loop that an `enter` leads into."""
    cases: int = 0
    """The number of outputs of a switch that takes an index as its predicate. The last is the default."""

    @property
    def sides(self) -> int:
        return (self.cases or 2) if self.role == "switch" else 1


class Translator(Protocol):
    @property
    def graph(self) -> GraphData: ...

    def translate(self, name: str, inputs: list[Value], effects: Effects) -> Outcome:
        """Adds what an op computes. Inside a loop it is called again each time the body is traced."""

    def publish(self, name: str, outcome: Outcome) -> Outcome:
        """Is given each node outside all branches and loops, whatever its role, to name the values."""

    def blaming(self, name: str) -> AbstractContextManager[None]:
        """Surrounds all work on a node, to explain errors."""


@dataclass
class _LoopParts:
    enters: list[str] = field(default_factory=list)
    merges: list[str] = field(default_factory=list)
    exits: list[str] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)


def _in_order(
    roots: Iterable[str], needs: Callable[[str], Iterable[str]], done: Callable[[str], bool]
) -> Iterator[str]:
    """Each node after those it needs, without recursion. The caller makes `done` true of each as it gets it."""
    for root in roots:
        path = {} if done(root) else {root: iter(needs(root))}
        while path:
            name = next(reversed(path))
            needed = next((other for other in path[name] if not done(other)), None)
            if needed is None:
                del path[name]
                if not done(name):
                    yield name
            elif needed in path:
                raise ValueError(f"expected no cycle other than a loop, but {needed!r} depends on itself")
            else:
                path[needed] = iter(needs(needed))


class Dataflow:
    """The structure of a set of nodes. Raises ValueError if they are not well formed."""

    def __init__(self, nodes: Iterable[FlowNode]) -> None:
        self.nodes: dict[str, FlowNode] = {}
        for node in nodes:
            if self.nodes.setdefault(node.name, node) is not node:
                raise ValueError(f"expected each name once, got two nodes named {node.name!r}")
        for node in self.nodes.values():
            self._check(node)
        self.read: set[Port] = {port for node in self.nodes.values() for port in node.inputs}
        self.with_readers = {name for name, _ in self.read}
        self.frames: dict[str, Frame] = {}
        self.loops: defaultdict[Frame, _LoopParts] = defaultdict(_LoopParts)
        self.conditions: dict[str, Conditions] = {}
        self.siblings: dict[str, list[str]] = {}
        """For a merge that ends branches, all that can be results of the same `cond`."""
        self._find_frames()
        self._find_conditions()

    def _check(self, node: FlowNode) -> None:
        for name in (*(name for name, _ in node.inputs), *node.controls):
            if name not in self.nodes:
                raise ValueError(f"expected a node named {name!r}, which {node.name!r} reads")
        if node.role != "merge" and any(map(self.is_back_edge, node.inputs)):
            raise ValueError(f"expected only a merge to read a loop's next iteration, but {node.name!r} does")
        if len(node.inputs) != _INPUT_COUNTS.get(node.role, len(node.inputs) or int(node.role == "merge")):
            raise ValueError(f"expected another number of inputs than {len(node.inputs)} for {node.name!r}")

    def is_back_edge(self, port: Port) -> bool:
        return self.nodes[port[0]].role == "next_iteration"

    def is_loop_merge(self, node: FlowNode) -> bool:
        return node.role == "merge" and any(map(self.is_back_edge, node.inputs))

    def is_loop_switch(self, node: FlowNode) -> bool:
        return node.role == "switch" and self.nodes[self.origin(node.inputs[1])[0]].role == "loop_cond"

    def origin(self, port: Port) -> Port:
        """What `port` is a plain copy of."""
        while (node := self.nodes[port[0]]).role == "identity":
            port = node.inputs[0]
        return port

    def sources_of(self, name: str) -> list[str]:
        node = self.nodes[name]
        return [*(port[0] for port in node.inputs if not self.is_back_edge(port)), *node.controls]

    def _find_frames(self) -> None:
        for name in _in_order(self.nodes, self.sources_of, self.frames.__contains__):
            node = self.nodes[name]
            frame = max((self.frames[source] for source in self.sources_of(name)), key=len, default=())
            if not frame and (node.role in ("exit", "loop_cond", "next_iteration") or self.is_loop_merge(node)):
                raise ValueError(f"expected {name!r} to be inside a loop")
            if node.role == "enter":
                frame = (*frame, node.frame)
                self.loops[frame].enters.append(name)
            elif node.role == "exit":
                self.loops[frame].exits.append(name)
                frame = frame[:-1]
            elif node.role == "loop_cond":
                self.loops[frame].conditions.append(name)
            elif self.is_loop_merge(node):
                self.loops[frame].merges.append(name)
            self.frames[name] = frame

    def loop_left_by(self, exit: str) -> Frame:
        return self.frames[self.nodes[exit].inputs[0][0]]

    def conditions_at(self, port: Port) -> Conditions:
        node = self.nodes[port[0]]
        if node.role != "switch" or self.is_loop_switch(node):
            return self.conditions[node.name]
        tested, side = self.origin(node.inputs[1]), port[1]
        if not node.cases:
            return self.conditions[node.name] | {((tested, -1), side == 1)}
        tests = range(min(side + 1, node.cases - 1))
        return self.conditions[node.name] | {((tested, case), case == side) for case in tests}

    def _find_conditions(self) -> None:
        def sources(name: str) -> list[str]:  # a loop is one node, whose results depend on all that enters it
            enters = self.loops[self.loop_left_by(name)].enters if self.nodes[name].role == "exit" else []
            return [*self.sources_of(name), *enters]

        depths: dict[str, int] = {}
        groups: defaultdict[object, list[str]] = defaultdict(list)
        for name in _in_order(self.nodes, sources, depths.__contains__):
            node = self.nodes[name]
            sides = [self.conditions_at(port) for port in node.inputs if not self.is_back_edge(port)]
            depths[name] = max((depths[source] for source in sources(name)), default=0)
            if node.role == "merge" and not self.is_loop_merge(node):
                shared = frozenset.intersection(*sides)
                predicates = frozenset(test for side in sides for test, _ in side - shared)
                self.conditions[name] = shared  # a control input need not be live
                depths[name] += 1  # merges at one depth cannot depend on each other
                self.siblings[name] = groups[self.frames[name], self.conditions[name], predicates, depths[name]]
                self.siblings[name].append(name)
            else:
                self.conditions[name] = frozenset().union(*sides, *(self.conditions[other] for other in sources(name)))

    def is_outermost(self, name: str) -> bool:
        """Whether the node lies outside all loops and branches."""
        return not self.frames[name] and not self.conditions[name]

    def start(
        self, translator: Translator, given: Mapping[str, Sequence[Value]] | None = None, effects: Effects = NOTHING
    ) -> Walk:
        """`given` holds the values of nodes that are not to be translated, such as a function's arguments."""
        walk = Walk(self, translator, None, (), frozenset(), effects)
        walk.outcomes.update({name: Outcome(values, effects) for name, values in (given or {}).items()})
        return walk


class Walk:
    """The nodes translated so far in one graph, branch or loop body."""

    def __init__(
        self,
        flow: Dataflow,
        translator: Translator,
        outer: Walk | None,
        frame: Frame,
        conditions: Conditions,
        effects: Effects,
    ) -> None:
        self._flow, self._translator, self.outer = flow, translator, outer
        self.frame, self.conditions, self._effects = frame, conditions, effects
        self._context = contextvars.copy_context()  # it tells ops which body they belong to
        self.outcomes: dict[str, Outcome] = {}

    def outcome(self, name: str) -> Outcome:
        """Translates the node, and all that it depends on."""
        for step in _in_order([name], self._needs, lambda other: other in self._home(other).outcomes):
            self._home(step).add(step)
        return self._home(name).outcomes[name]

    def gather(self, ports: Iterable[Port], controls: Iterable[str] = ()) -> Outcome:
        """The values at `ports`, with their effects and those of `controls`."""
        found = [(self.outcome(name), name, index) for name, index in ports]
        for outcome, name, index in found:
            if index >= len(outcome.values):
                raise ValueError(f"expected {name!r} to have an output {index}, but it has {len(outcome.values)}")
        effects = combined(
            [self._effects, *(outcome.effects for outcome, _, _ in found)],
            [self.outcome(name).effects for name in controls],
        )
        return Outcome([outcome.values[index] for outcome, _, index in found], effects)

    def if_live(self, port: Port) -> Value:
        """The value of a port inside a branch. Computing it fails unless that branch is taken."""
        return enforced(self.first_live([[port]], [False], ()), keep_constants=False).values[0]

    def _home(self, name: str) -> Walk:
        frame, conditions = self._flow.frames[name], self._flow.conditions[name]
        home: Walk | None = None
        walk: Walk | None = self
        while walk is not None:
            if walk.frame == frame and conditions <= walk.conditions:
                home = walk
            walk = walk.outer
        if home is None:
            raise ValueError(f"expected {name!r} to be read only inside its own branch or loop")
        return home

    def _needs(self, name: str) -> Iterable[str]:
        """What can be translated beforehand, so that only nesting leads to recursion."""
        flow, node = self._flow, self._flow.nodes[name]
        if node.role == "exit":
            enters = flow.loops[flow.loop_left_by(name)].enters
            return [source for enter in enters for source in flow.sources_of(enter)]
        if name in flow.siblings:
            return self._outside_branches(name)
        return flow.sources_of(name)

    def _outside_branches(self, merge: str) -> Iterator[str]:
        flow, seen = self._flow, {merge}
        pending = flow.sources_of(merge)
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                if flow.frames[name] == flow.frames[merge] and flow.conditions[name] <= flow.conditions[merge]:
                    yield name
                else:
                    pending.extend(flow.sources_of(name))

    def add(self, name: str) -> None:
        """Translates a node that belongs to this walk."""
        self._context.copy().run(self._add, name)

    def _add(self, name: str) -> None:
        flow, node = self._flow, self._flow.nodes[name]
        with self._translator.blaming(name):
            if node.role == "exit":
                outcomes = self._loop(flow.loop_left_by(name))
            elif name in flow.siblings:
                outcomes = self._merge(flow.siblings[name])
            else:
                inputs = self.gather(node.inputs, node.controls)
                if node.role in ("op", "identity"):
                    outcomes = {name: self._translator.translate(name, list(inputs.values), inputs.effects)}
                else:
                    outcomes = {name: Outcome([inputs.values[0]] * node.sides, inputs.effects)}
            for other, outcome in outcomes.items():
                outcome = enforced(outcome, keep_constants=other in flow.with_readers)
                if self.outer is None and node.role != "switch":
                    outcome = self._translator.publish(other, outcome)
                self.outcomes[other] = outcome

    def _merge(self, names: Sequence[str]) -> dict[str, Outcome]:
        merges = [self._flow.nodes[name] for name in names]
        numbered = [(name, 1) in self._flow.read for name in names]
        controls = [name for merge in merges for name in merge.controls]
        outcome = self.first_live([merge.inputs for merge in merges], numbered, controls)
        values, effects = iter(outcome.values), outcome.effects
        return {
            name: Outcome([next(values) for _ in range(1 + has_number)], effects)
            for name, has_number in zip(names, numbered, strict=True)
        }

    def first_live(
        self, choices: Sequence[Sequence[Port]], numbered: Sequence[bool], controls: Sequence[str]
    ) -> Outcome:
        """For each list of ports the value of the one that is live, followed by its place in the list if `numbered`."""
        flow, places = self._flow, []
        for ports in choices:
            open_conditions = {
                place: conditions
                for place, conditions in enumerate(flow.conditions_at(port) - self.conditions for port in ports)
                if not any((predicate, not side) in self.conditions for predicate, side in conditions)
            }
            if not open_conditions:
                raise OpError(
                    f"expected {' or '.join(repr(name) for name, _ in ports)} to be in a branch that is taken"
                )
            if all(open_conditions.values()):
                predicates = sorted(test for conditions in open_conditions.values() for test, _ in conditions)
                outermost = min(predicates, key=lambda test: len(flow.conditions_at(test[0]) - self.conditions))
                return self._branch(outermost, lambda walk: walk.first_live(choices, numbered, controls))
            places.append(next(place for place, conditions in open_conditions.items() if not conditions))
        live = [name for name in controls if flow.conditions[name] <= self.conditions]
        found = self.gather([ports[place] for ports, place in zip(choices, places, strict=True)], live)
        graph, values = open_body.get() or self._translator.graph, []
        for value, place, has_number in zip(found.values, places, numbered, strict=True):
            values += [value, graph.literal(np.array(place, np.int32))] if has_number else [value]
        return Outcome(values, found.effects)

    def _branch(self, predicate: Predicate, results: Callable[[Walk], Outcome]) -> Outcome:
        def side(is_true: bool) -> Callable[[Effects], Outcome]:
            conditions = self.conditions | {(predicate, is_true)}
            return lambda effects: results(Walk(self._flow, self._translator, self, self.frame, conditions, effects))

        port, case = predicate
        tested = self.gather([port])
        value = tested.effects.dereference(tested.values[0])
        holds: Any = value if case < 0 else ops.equal(value, case)
        return branch(holds, side(True), side(False), tested.effects)

    def _loop(self, frame: Frame) -> dict[str, Outcome]:
        flow, parts = self._flow, self._flow.loops[frame]
        if len(parts.conditions) != 1:
            raise ValueError(f"expected the loop {frame[-1]!r} to have one condition, got {len(parts.conditions)}")
        enters, steps = [], []
        for merge in (flow.nodes[name] for name in parts.merges):
            first, *others = sorted(merge.inputs, key=flow.is_back_edge)
            if len(others) != 1 or flow.nodes[flow.origin(first)[0]].role != "enter":
                raise ValueError(f"expected {merge.name!r} to merge what enters a loop with its next iteration")
            enters.append(flow.nodes[flow.origin(first)[0]])
            steps.append(others[0])

        def carrier(port: Port, side: int) -> int | None:
            """The place of the loop variable that `port` gives as it leaves the loop (0) or goes on (1)."""
            name, index = flow.origin(port)
            if not flow.is_loop_switch(flow.nodes[name]) or index != side:
                return None
            merge = flow.origin(flow.nodes[name].inputs[0])[0]
            return parts.merges.index(merge) if merge in parts.merges else None

        def inside(ports: Sequence[Port]) -> Callable[[list[Value], Effects], Outcome]:
            def step(values: list[Value], effects: Effects) -> Outcome:
                walk = Walk(flow, self._translator, self, frame, self.conditions, effects)
                for name, value in zip(parts.merges, values, strict=True):
                    walk.outcomes[name] = Outcome([value], effects)
                return walk.gather(ports)

            return step

        start = self.gather(
            [enter.inputs[0] for enter in enters], [name for enter in parts.enters for name in flow.sources_of(enter)]
        )
        unchanged = [place for place, (name, _) in enumerate(steps) if carrier(flow.nodes[name].inputs[0], 1) == place]
        last = loop(inside([(parts.conditions[0], 0)]), inside(steps), start, unchanged)
        outcomes = {}
        for name in parts.exits:
            if (place := carrier(flow.nodes[name].inputs[0], 0)) is None:
                raise ValueError(f"expected {name!r} to give the last value of a loop variable")
            outcomes[name] = Outcome([last.values[place]], last.effects)
        return outcomes
