"""Orders the work of a lowered program as a list of steps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from unfreeze.core import sizes
from unfreeze.core.sizes import Size
from unfreeze.core.variable import Node, Operands, map_operands
from unfreeze.engine.compiler import nests, values
from unfreeze.engine.compiler import structure_rules as structure_rules  # registers its rules
from unfreeze.engine.compiler.chains import Chain, Chainer
from unfreeze.engine.compiler.fusion import Fuser, Group, Stage, counters_over, reader
from unfreeze.engine.compiler.loops import Buffer, Kernel, Load, buffers_read, flat_offset
from unfreeze.engine.compiler.lowering import KernelCall, Lowered
from unfreeze.engine.compiler.nests import Placement
from unfreeze.engine.compiler.products import Panels, Product, Tiling
from unfreeze.engine.compiler.rules import IndexCheck
from unfreeze.engine.compiler.scatters import RowScatter, ScatterAdd
from unfreeze.engine.compiler.short_rows import short_rows_kernel
from unfreeze.engine.compiler.storage import choose_stored, reachable
from unfreeze.engine.compiler.values import Read, Value

_KINDS = {Product: "product", Panels: "pack", IndexCheck: "index check", ScatterAdd: "scatter"}


class Backend(Tiling, Protocol):
    @property
    def lanes(self) -> int: ...

    def product_kernel(self, group: Group, target: Buffer, read: Read, placement: Placement) -> Kernel: ...


@dataclass
class Launch:
    kernel: Kernel
    check: IndexCheck | None = None
    """What it means if the kernel fails."""
    kind: str = ""
    nodes: tuple[Node, ...] = ()
    """The user's nodes whose work is in this kernel."""
    operations: Size = 0
    """The multiplications and additions of a product."""
    is_invariant: bool = False
    """Whether only the first iteration of a loop has to run it."""


@dataclass
class Fallback:
    call: KernelCall
    operands: Operands


@dataclass
class Commit:
    """The program ends here unless `gate` is true. No step after this one can fail."""

    gate: Buffer


Step: TypeAlias = Launch | Fallback | Commit


@dataclass
class Schedule:
    steps: list[Step]
    outputs: list[Buffer]


@dataclass
class Arrangement:
    """The groups in running order, before any back end has made kernels of them."""

    groups: list[Group]
    commit: int
    """How many groups come before the gate."""
    gate: Buffer | None
    homes: Mapping[Value, Buffer]
    placement: Placement
    outputs: list[Buffer]

    def __post_init__(self) -> None:
        self._owners = {buffer: value for value, buffer in self.homes.items()}

    def nodes(self, group: Group) -> tuple[Node, ...]:
        """The user's nodes whose work is in `group`."""
        members = [self._owners[buffer] for buffer in group.writes if buffer in self._owners]
        seen = set(members)
        while members:
            members = [x for value in members for x in value.inputs if x not in self.homes and x not in seen]
            seen.update(members)
        return tuple(sorted({value.origin for value in seen if value.origin}, key=lambda node: node.serial))


def arrange(lowered: Lowered) -> Arrangement:
    taken: set[Value] = set()

    def own(value: Value) -> Value:
        """A value that can be given a buffer which nothing else claims."""
        value = values.copy(value) if value.buffer is not None or value in taken else value
        taken.add(value)
        return value

    outputs = list(map(own, lowered.outputs))
    updates = {target: own(value if value.element else values.copy(value)) for target, value in lowered.updates.items()}
    results = [*outputs, *([] if lowered.gate is None else [lowered.gate])]
    ordered = reachable([*results, *updates.values()])
    stored = choose_stored(ordered, [*results, *updates.values()])
    homes = {value: value.buffer or Buffer(value.dtype, value.shape) for value in ordered if value in stored}
    for value in outputs:
        homes[value].home = "output"

    early = set(reachable([*results, *(value for value in ordered if isinstance(value.plan, IndexCheck | KernelCall))]))
    fuser = Fuser()
    for value in homes:
        if value in early:
            _add(fuser, value, homes)
    commit = fuser.close()
    for value in homes:
        if value not in early:
            _add(fuser, value, homes)

    new_values = {homes[value]: target for target, value in updates.items()}
    moved = _in_place(fuser.groups, commit, new_values)
    for buffer, target in new_values.items():
        if buffer not in moved:
            counters, index = counters_over(target.shape)
            fuser.append(
                Group.starting_with(
                    Stage(target, counters, Load(buffer.dtype, buffer, flat_offset(index, buffer.shape)))
                )
            )

    needed = {buffer for group in fuser.groups for buffer in group.reads - group.writes}
    placement = Placement(needed.union(map(homes.__getitem__, results), new_values, updates), moved)
    gate = None if lowered.gate is None else homes[lowered.gate]
    return Arrangement(fuser.groups, commit, gate, homes, placement, [homes[value] for value in outputs])


def schedule(lowered: Lowered, backend: Backend, threads: int) -> Schedule:
    """Kernels are chained where that leaves enough tasks for this many `threads`."""
    work = arrange(lowered)
    steps_of = {group: _steps(group, work.homes, work.placement, backend) for group in work.groups}
    for group, own in steps_of.items():
        for launch in (step for step in own if isinstance(step, Launch)):
            _describe(launch, group, work.nodes(group))

    kernels = {group: own[0].kernel for group, own in steps_of.items() if len(own) == 1 and isinstance(own[0], Launch)}
    chainer = Chainer(kernels, reader(work.homes), lowered.assumptions.example, threads)
    readers = Counter(buffer for group in work.groups for buffer in group.reads)
    readers.update([*work.outputs, *filter(None, [work.gate])])
    steps: list[Step] = []
    for part in chainer.chains(work.groups[: work.commit]):
        steps += steps_of[part] if isinstance(part, Group) else [_chained(part, part.kernel(readers), steps_of)]
    if work.gate is not None:
        steps.append(Commit(work.gate))
    steps += [step for group in work.groups[work.commit :] for step in steps_of[group]]
    return Schedule(steps, work.outputs)


def _chained(chain: Chain, kernel: Kernel, steps_of: Mapping[Group, list[Step]]) -> Launch:
    links = [step for group in chain.links for step in steps_of[group] if isinstance(step, Launch)]
    nodes = sorted({node for link in links for node in link.nodes}, key=lambda node: node.serial)
    operations = sum(link.operations for link in links)
    return Launch(kernel, None, "product" if operations != 0 else "loops", tuple(nodes), operations)


def _describe(launch: Launch, group: Group, nodes: tuple[Node, ...]) -> None:
    plan = group.anchor and group.anchor.plan
    launch.kind = next((kind for type, kind in _KINDS.items() if isinstance(plan, type)), "loops")
    if isinstance(plan, Product):
        launch.operations = 2 * plan.taps * plan.depth * sizes.product((*plan.batch, plan.rows, plan.columns))
    launch.nodes = nodes


def _add(fuser: Fuser, value: Value, homes: Mapping[Value, Buffer]) -> None:
    if value.plan is not None:
        sources = [reader(homes)(source, counters_over(source.shape)[1]) for source in value.inputs]
        writes = set(value.plan.results) if isinstance(value.plan, KernelCall) else {homes[value]}
        fuser.append(Group(value, buffers_read(*sources), writes))
    elif value.starts_group:
        fuser.append(Group.starting_with(Stage.of(value, homes)))
    elif value.buffer is None:
        fuser.add(Stage.of(value, homes))


def _in_place(groups: list[Group], commit: int, new_values: Mapping[Buffer, Buffer]) -> dict[Buffer, Buffer]:
    """The new values that can be written straight over their parameters, as nothing reads those afterwards."""
    last_read = {buffer: number for number, group in enumerate(groups) for buffer in group.reads}
    moved = {}
    for number, group in enumerate(groups[commit:], commit):
        for buffer in group.writes & new_values.keys():
            target = new_values[buffer]
            alone = target not in group.reads or (
                group.is_one_loop() and all(s.reads_in_place({target}) for s in group.stages)
            )
            if alone and max(last_read.get(target, 0), last_read.get(buffer, 0)) <= number:
                moved[buffer] = target
    return moved


def _steps(group: Group, homes: Mapping[Value, Buffer], placement: Placement, backend: Backend) -> list[Step]:
    value, read = group.anchor, reader(homes)
    if value is None:
        kernel = short_rows_kernel(group, placement, backend.lanes)
        return [Launch(kernel or nests.group_kernel(group, placement, backend.lanes))]
    target = homes[value]
    match value.plan:
        case Product():
            return [Launch(backend.product_kernel(group, target, read, placement))]
        case Panels():
            return [Launch(nests.panels_kernel(value, target, read, backend.lanes))]
        case IndexCheck():
            return [Launch(nests.index_check_kernel(value, target, read), value.plan)]
        case RowScatter():
            return [Launch(nests.scatter_kernel(value, target, read, backend.lanes, adds)) for adds in (False, True)]
        case ScatterAdd():
            counters, index = counters_over(value.shape)
            start = Group.starting_with(Stage(target, counters, read(value.inputs[0], index)))
            fill = nests.group_kernel(start, Placement({target}, {}), backend.lanes)
            return [Launch(fill), Launch(nests.scatter_kernel(value, target, read, backend.lanes))]
    return [Fallback(value.plan, map_operands(homes.__getitem__, value.plan.operands))]
