"""The CPU's own passes: from groups to a list of steps, each with its code and its memory."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, TypeAlias

from unfreeze.core.sizes import Size
from unfreeze.core.variable import Node, map_operands
from unfreeze.engine import progress
from unfreeze.engine.compiler.ir import printing
from unfreeze.engine.compiler.ir.groups import Group, Placement, Stage, counters_over, reader
from unfreeze.engine.compiler.ir.loops import THREADS, Buffer, Kernel
from unfreeze.engine.compiler.ir.plans import (
    Fallback,
    FieldProduct,
    IndexCheck,
    KernelCall,
    Panels,
    Product,
    RowScatter,
    Running,
    ScatterAdd,
)
from unfreeze.engine.compiler.ir.signature import signature
from unfreeze.engine.compiler.passes import nests
from unfreeze.engine.compiler.passes.chains import Chain, Chainer
from unfreeze.engine.compiler.passes.crosswise import crosswise_kernel
from unfreeze.engine.compiler.passes.memory import Arena, plan_arena
from unfreeze.engine.compiler.passes.pipeline import Compilation
from unfreeze.engine.compiler.passes.row_chains import RowChain, RowChainer
from unfreeze.engine.compiler.passes.running import running_kernel
from unfreeze.engine.compiler.passes.short_rows import short_rows_kernel
from unfreeze.engine.compiler.passes.sliding import sliding_kernel
from unfreeze.engine.cpu.codegen.emitter import KernelCode, emit_kernel
from unfreeze.engine.cpu.codegen.field_dots import field_kernel
from unfreeze.engine.cpu.codegen.matmul import product_kernel
from unfreeze.engine.cpu.codegen.target import Target

_MANY_INDICES = 4096


@dataclass
class Launch:
    kernel: Kernel
    kind: str
    nodes: tuple[Node, ...]
    """The user's nodes whose work is in this kernel."""
    operations: Size
    check: IndexCheck | None = None
    """What it means if the kernel fails."""
    is_invariant: bool = False
    """Whether only the first iteration of a loop has to run it."""


@dataclass
class Commit:
    """The program ends here unless `gate` is true. No step after this one can fail."""

    gate: Buffer


Step: TypeAlias = Launch | Fallback | Commit


@dataclass(eq=False, repr=False)
class CpuCompilation(Compilation):
    target: Target
    threads: int
    points_into_inputs: ClassVar[bool] = True
    has_quick_loops: ClassVar[bool] = True

    steps_of: dict[Group, list[Step]] = field(init=False)
    steps: list[Step] = field(init=False, default_factory=list)
    codes: list[KernelCode] = field(init=False, default_factory=list)
    """For each step, its buffers and sizes. Only a launch has text too."""
    lasting: list[Buffer] = field(init=False, default_factory=list)
    """Temporary buffers that must outlive an iteration."""
    arena: Arena | None = field(init=False, default=None)

    def lines(self) -> Iterator[str]:
        if not self.steps:
            yield from super().lines()
        for number, step in enumerate(self.steps):
            if isinstance(step, Launch):
                yield f"{step.kind}{' (once)' if step.is_invariant else ''} for {list(step.nodes)}"
                yield from [self.codes[number].text] if self.codes else printing.kernel_lines(step.kernel)
            else:
                yield f"numpy for {step.call.node}" if isinstance(step, Fallback) else f"commit if b{step.gate.number}"
        for buffer, slot in self.arena.slot_of.items() if self.arena else ():
            yield f"slot {slot} holds {printing.declared(buffer)}"


def write_kernels(work: CpuCompilation) -> None:
    work.steps_of = {}
    for number, group in enumerate(work.groups):
        progress.report("loop", number, len(work.groups))
        work.steps_of[group] = _steps(group, work)
    work.steps = [step for steps in work.steps_of.values() for step in steps]


def _steps(group: Group, work: CpuCompilation) -> list[Step]:
    plan = group.plan
    if isinstance(plan, KernelCall):
        return [Fallback(plan, map_operands(work.homes.__getitem__, plan.operands))]
    operations, check = plan.operations if plan else 0, plan if isinstance(plan, IndexCheck) else None
    return [Launch(kernel, group.kind, work.nodes(group), operations, check) for kernel in _kernels(group, work)]


def _kernels(group: Group, work: CpuCompilation, task_rows: int | None = None) -> list[Kernel]:
    value, placement, lanes = group.anchor, work.placement, work.target.lanes
    if value is None:
        kernel = short_rows_kernel(group, placement, lanes) or sliding_kernel(group, placement, lanes)
        kernel = kernel or crosswise_kernel(group, placement, lanes, work.assumptions.example)
        return [kernel or nests.group_kernel(group, placement, lanes)]
    target, read = work.homes[value], reader(work.homes)
    match plan := value.plan:
        case Product():
            rows = work.assumptions.example(plan.rows)
            return [product_kernel(plan, group.stages, target, read, placement, work.target, rows, task_rows)]
        case FieldProduct():
            return [field_kernel(value, group.stages, target, read, placement, lanes)]
        case Panels():
            return [nests.panels_kernel(value, target, read, lanes)]
        case Running():
            return [running_kernel(value, plan, target, read, lanes)]
        case IndexCheck():
            are_many = work.assumptions.example(value.size) >= _MANY_INDICES
            has_rows = are_many and work.assumptions.example(counters_over(value.shape)[0][-1].extent) >= lanes
            return [nests.index_check_kernel(value, plan, target, read, lanes if has_rows else 1)]
        case RowScatter():
            return [nests.scatter_kernel(value, plan.axis, target, read, lanes, adds) for adds in (False, True)]
        case ScatterAdd():
            counters, index = counters_over(value.shape)
            start = Group.starting_with(Stage(target, counters, read(value.inputs[0], index)))
            fill = nests.group_kernel(start, Placement({target}, {}), lanes)
            return [fill, nests.scatter_kernel(value, plan.axis, target, read, lanes)]
    raise NotImplementedError(f"the CPU has no kernel for {plan}")


def chain_kernels(work: CpuCompilation) -> None:
    """Puts the steps in their last order, with the gate. Those before it are chained if the threads stay busy."""
    steps_of = work.steps_of
    alone = {group: steps[0] for group, steps in steps_of.items() if len(steps) == 1 and isinstance(steps[0], Launch)}
    kernels = {group: launch.kernel for group, launch in alone.items()}
    readers = Counter(buffer for group in work.groups for buffer in group.reads)
    readers.update(work.homes[value] for value in work.results)
    work.steps = []
    for part in _chained(work, kernels, readers):
        if isinstance(part, Group):
            work.steps += steps_of[part]
            continue
        links = [alone[group] for group in part.links]
        nodes = sorted({node for link in links for node in link.nodes}, key=lambda node: node.serial)
        operations = sum(link.operations for link in links)
        kind = "product" if operations != 0 else "loops"
        if isinstance(part, RowChain):
            kernel = part.kernel(readers, lambda group, rows: _kernels(group, work, rows)[0])
        else:
            kernel = part.kernel(readers)
        work.steps.append(Launch(kernel, kind, tuple(nodes), operations))
    if work.gate is not None:
        work.steps.append(Commit(work.homes[work.gate]))
    work.steps += [step for group in work.groups[work.commit :] for step in steps_of[group]]


def _chained(
    work: CpuCompilation, kernels: Mapping[Group, Kernel], readers: Mapping[Buffer, int]
) -> Iterator[Group | Chain | RowChain]:
    read, example = reader(work.homes), work.assumptions.example
    by_matrix, unchained = Chainer(kernels, read, example, work.threads), list[Group]()
    for part in RowChainer(kernels, read, readers, example, work.target.cache_bytes).chains(work.groups[: work.commit]):
        if isinstance(part, Group):
            unchained.append(part)
        else:
            yield from (*by_matrix.chains(unchained), part)
            unchained = []
    yield from by_matrix.chains(unchained)


def emit_code(work: CpuCompilation) -> None:
    """Kernels that differ only in their buffers are written once."""
    written: dict[Hashable, tuple[KernelCode, list[Buffer]]] = {}
    for number, step in enumerate(work.steps):
        progress.report("step", number, len(work.steps))
        if not isinstance(step, Launch):
            work.codes.append(KernelCode("", step.buffers if isinstance(step, Fallback) else [step.gate], []))
            continue
        key, buffers = signature(step.kernel)
        if (found := written.get(key)) is None:
            found = written[key] = emit_kernel(step.kernel, work.target), buffers
        code, own = found[0], dict(zip(found[1], buffers, strict=True))
        work.codes.append(KernelCode(code.text, [own.get(buffer, buffer) for buffer in code.buffers], code.sizes))


_MOST_HOISTED = 2**26
"""Bytes. What is hoisted shares its memory with nothing, which for a whole vocabulary's weights is too dear."""


def hoist_packing(work: CpuCompilation) -> None:
    """What a loop never changes is packed in its first iteration only."""
    steady = {buffer for item, buffer in zip(work.program.inputs, work.inputs, strict=True) if item in work.invariant}
    for step, code in zip(work.steps, work.codes, strict=True):
        if steady and isinstance(step, Launch) and step.kind == Panels.kind:
            changing = [buffer for buffer in code.buffers if buffer not in steady and buffer.home != "array"]
            is_huge = any(isinstance(buffer.nbytes, int) and buffer.nbytes > _MOST_HOISTED for buffer in changing)
            if [buffer.home for buffer in changing] == ["arena"] and not is_huge:
                step.is_invariant = True
                work.lasting += changing


def plan_memory(work: CpuCompilation) -> None:
    work.assumptions.examples = {**work.assumptions.examples, THREADS: 2}
    touched = [work.lasting, *(code.buffers for code in work.codes), work.lasting]
    work.arena = plan_arena(touched, work.assumptions.example)
