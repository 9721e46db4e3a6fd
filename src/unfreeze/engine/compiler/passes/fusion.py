"""Gathers the stored values into groups, in running order, and decides where each group's results go."""

from __future__ import annotations

from collections.abc import Mapping

from unfreeze.core import sizes
from unfreeze.engine.compiler.ir.groups import Group, Placement, Stage, counters_over, reader
from unfreeze.engine.compiler.ir.loops import Buffer, Load, buffers_read, flat_offset
from unfreeze.engine.compiler.ir.plans import KernelCall
from unfreeze.engine.compiler.ir.values import Value
from unfreeze.engine.compiler.passes.pipeline import Compilation, reachable


def fuse(work: Compilation) -> None:
    """The results, and all that can fail, come before the gate. What only the updates need comes after it."""
    fallible = [value for value in work.homes if value.plan is not None and value.plan.can_fail]
    early = set(reachable([*work.results, *fallible]))
    fuser = _Fuser()
    for value in work.homes:
        if value in early:
            _add(fuser, value, work.homes)
    work.commit = fuser.close()
    for value in work.homes:
        if value not in early:
            _add(fuser, value, work.homes)
    work.groups = fuser.groups


def place_results(work: Compilation) -> None:
    """Writes new values over their parameters: at once where that is safe, and otherwise by a copy at the end."""
    new_values = {work.homes[value]: target for target, value in work.updates.items()}
    moved = _in_place(work.groups, work.commit, new_values)
    for buffer, target in new_values.items():
        if buffer not in moved:
            counters, index = counters_over(target.shape)
            element = Load(buffer.dtype, buffer, flat_offset(index, buffer.shape))
            work.groups.append(Group.starting_with(Stage(target, counters, element)))
    needed = {buffer for group in work.groups for buffer in group.reads - group.writes}
    needed.update((work.homes[value] for value in work.results), new_values, work.updates)
    work.placement = Placement(needed, moved)


def _add(fuser: _Fuser, value: Value, homes: Mapping[Value, Buffer]) -> None:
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


class _Fuser:
    """Takes stages in running order, and puts each into the latest group that it depends on, if it can."""

    def __init__(self) -> None:
        self.groups: list[Group] = []
        self._producer: dict[Buffer, int] = {}
        self._first_open = 0

    def append(self, group: Group) -> None:
        self._producer.update(dict.fromkeys(group.writes, len(self.groups)))
        self.groups.append(group)

    def close(self) -> int:
        """Nothing more may join the groups so far. Returns how many they are."""
        self._first_open = len(self.groups)
        return self._first_open

    def add(self, stage: Stage) -> None:
        latest = max((self._producer.get(buffer, -1) for buffer in stage.reads), default=-1)
        last = len(self.groups) - 1
        if latest >= self._first_open and self.groups[latest].accepts(stage):
            position = latest
        elif last >= self._first_open and self._is_sibling(self.groups[last], stage):
            position = last
        else:
            self.append(Group.starting_with(stage))
            return
        self.groups[position].add(stage)
        self._producer[stage.buffer] = position

    @staticmethod
    def _is_sibling(group: Group, stage: Stage) -> bool:
        """Whether one loop could serve both, and save reading an input twice."""
        shared = any(sizes.product(buffer.shape) != 1 for buffer in group.reads & stage.reads)
        return shared and not stage.reduces and group.is_one_loop(stage) and group.accepts(stage)
