"""What a program becomes on a GPU: steps, their CUDA C and their memory. Making one needs no GPU."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from unfreeze.core.dtypes import DType
from unfreeze.core.op import Composite
from unfreeze.core.program import Program
from unfreeze.core.registry import OPS
from unfreeze.core.sizes import Size
from unfreeze.core.variable import Node, map_operands
from unfreeze.engine.compiler.ir import printing
from unfreeze.engine.compiler.ir.groups import Group, reader
from unfreeze.engine.compiler.ir.loops import STATUS, Buffer, Load, flat_offset
from unfreeze.engine.compiler.ir.plans import Fallback, IndexCheck, KernelCall, Product, ScatterAdd
from unfreeze.engine.compiler.ir.references import References
from unfreeze.engine.compiler.ir.values import Value
from unfreeze.engine.compiler.passes.fusion import fuse, place_results
from unfreeze.engine.compiler.passes.lowering import lower
from unfreeze.engine.compiler.passes.pipeline import Compilation, Pass, run_passes
from unfreeze.engine.compiler.passes.storage import choose_storage, separate_results
from unfreeze.engine.compiler.rules.products import lower_matmul
from unfreeze.engine.compiler.rules.registry import RULES, Rule, Site
from unfreeze.engine.cuda import implicit_gemm, kernels, products
from unfreeze.engine.cuda.footprint import Packing, prefer_recomputing
from unfreeze.engine.cuda.launches import DeviceKernel, typical
from unfreeze.engine.cuda.products import Gemm
from unfreeze.engine.device import Precision


@dataclass
class CublasCall:
    plan: Gemm
    left: Buffer
    right: Buffer
    result: Buffer


@dataclass
class DeviceStep:
    work: DeviceKernel | CublasCall
    kind: str
    nodes: tuple[Node, ...] = ()
    operations: Size = 0
    check: tuple[IndexCheck, Buffer] | None = None
    """What it means if the step fails, and where the bad index is left."""


Step: TypeAlias = DeviceStep | Fallback


def buffers_of(step: Step) -> list[Buffer]:
    if isinstance(step, Fallback):
        return step.buffers
    work = step.work
    return [work.left, work.right, work.result] if isinstance(work, CublasCall) else work.code.buffers


class _NoRegisterTiles:
    lanes, byte_dot, has_saturating_dot = 1, None, False

    def tile(self, dtype: DType, rows: Size, columns: Size, spare: int = 0) -> tuple[int, int]:
        return 1, 1


def _rules(precision: Precision) -> Mapping[str, Rule]:
    """The compiler's own, without its shortcuts for composites, which suit a CPU."""

    def matmul(site: Site, x: Value, y: Value) -> Value:
        return lower_matmul(site, x, y, lambda a, b, batch: products.matmul(site, a, b, batch, precision))

    def scatter_add(site: Site, x: Value, *others: Value, axis: int) -> Value | None:
        has_atomics = x.dtype.itemsize >= 4
        return RULES["scatter_add"](site, x, *others, axis=axis) if has_atomics else None

    primitives = {name: rule for name, rule in RULES.items() if not isinstance(OPS.get(name), Composite)}
    for name in ("combine_rows", "cumsum", "cumprod"):  # their steps must be taken in order
        del primitives[name]
    return primitives | {"matmul": matmul, "scatter_add": scatter_add}


@dataclass(eq=False, repr=False)
class GpuCompilation(Compilation):
    steps: list[Step] = field(init=False, default_factory=list)

    def lines(self) -> Iterator[str]:
        if not self.steps:
            yield from super().lines()
        for step in self.steps:
            kind = step.call.kind if isinstance(step, Fallback) else step.kind
            yield f"{kind} on {printing.declared(*buffers_of(step))}"
            if isinstance(step, DeviceStep) and isinstance(step.work, DeviceKernel):
                yield step.work.code.text


def write_kernels(work: GpuCompilation) -> None:
    for number, group in enumerate(work.groups):
        if number == work.commit and work.gate is not None:
            work.steps.append(DeviceStep(kernels.gate_kernel(work.homes[work.gate]), "gate"))
        work.steps += _steps(group, work, gated=number >= work.commit)


def _steps(group: Group, work: Compilation, gated: bool) -> Sequence[Step]:
    value, homes, nodes, read = group.anchor, work.homes, work.nodes(group), reader(work.homes)
    if value is None:
        made = kernels.group_kernels(group, work.placement, work.assumptions.examples, gated)
        return [DeviceStep(kernel, "loops", nodes) for kernel in made]
    target, plan = homes[value], value.plan
    match plan:
        case KernelCall():
            return [Fallback(plan, map_operands(homes.__getitem__, plan.operands))]
        case Product():
            kernel = implicit_gemm.product_kernel(group, target, read, work.placement, gated)
            return [DeviceStep(kernel, "product", nodes, plan.operations)]
        case IndexCheck():
            return [
                DeviceStep(kernels.index_check_kernel(value, target, read), "index check", nodes, 0, (plan, target))
            ]
        case ScatterAdd():
            start = kernels.fill_kernel(target, lambda index: read(value.inputs[0], index), gated)
            steps = [DeviceStep(k, "scatter", nodes) for k in (start, kernels.scatter_add_kernel(value, target, read))]
        case _:
            assert isinstance(plan, Gemm)
            call = CublasCall(plan, homes[value.inputs[0]], homes[value.inputs[1]], target)
            steps = [DeviceStep(call, "product", nodes, plan.operations)]
    if (home := work.placement.home(target)) is not target:  # cuBLAS cannot heed the gate
        copy = kernels.fill_kernel(home, lambda at: Load(home.dtype, target, flat_offset(at, target.shape)), gated)
        steps.append(DeviceStep(copy, "loops", nodes))
    return steps


PASSES: list[Pass[GpuCompilation]] = [
    lower,
    prefer_recomputing,
    separate_results,
    choose_storage,
    fuse,
    place_results,
    write_kernels,
]


class Blueprint:
    def __init__(self, program: Program, shapes: Sequence[tuple[int, ...]], precision: Precision) -> None:
        work = GpuCompilation(program, shapes, References(program), _rules(precision), _NoRegisterTiles())
        run_passes(PASSES, work)
        self.inputs, self.updated = work.inputs, list(work.updates)
        self.outputs = [work.homes[value] for value in work.outputs]
        self.symbols, self.assumptions, self.steps = work.symbols, work.assumptions, work.steps

        touched = list(map(buffers_of, self.steps))
        self.buffers = list(dict.fromkeys(buffer for buffers in touched for buffer in buffers))
        self.has_status = STATUS in self.buffers
        # A run goes on past a failure, and the bad index must still be there at the end.
        checked = [step.check[1] for step in self.steps if isinstance(step, DeviceStep) and step.check]
        self.packing = Packing(
            [*touched, checked], functools.cache(lambda size: typical(size, self.assumptions.examples))
        )
        self.kernels = [s.work for s in self.steps if isinstance(s, DeviceStep) and isinstance(s.work, DeviceKernel)]
        self.indices = {value.size for value in work.values()}.union(*(k.code.indices for k in self.kernels))
        """Indices are of the order of these sizes at most."""
