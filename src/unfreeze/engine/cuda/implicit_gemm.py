"""A tiled product that reads its operands through their views, so that a convolution needs no im2col buffer.

A block owns a tile of the result. It fetches the next slices of both operands into registers while it multiplies those
that are in shared memory. The fused element-wise work follows on each sum.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from unfreeze.core import sizes
from unfreeze.core.sizes import Atom, Size
from unfreeze.engine.compiler.ir import loops
from unfreeze.engine.compiler.ir.groups import Group, Placement, Stage
from unfreeze.engine.compiler.ir.loops import Buffer, Counter, Expr, Load, Store, Temp, flat_offset, unflatten
from unfreeze.engine.compiler.ir.plans import Product
from unfreeze.engine.compiler.ir.values import Read
from unfreeze.engine.compiler.passes.nests import grid, pointwise_body
from unfreeze.engine.cuda import launches
from unfreeze.engine.cuda.arithmetic import c_type
from unfreeze.engine.cuda.emitter import Emitter
from unfreeze.engine.cuda.launches import BLOCK, DeviceKernel

HEIGHT, WIDTH, _DEPTH = 128, 64, 16
_SIDE = 16
"""The threads of a block form a square, and each sums a rectangle of neighbouring results."""
_ROWS, _COLUMNS = HEIGHT // _SIDE, WIDTH // _SIDE


@dataclass
class _Operand:
    name: str
    element: Expr
    place: Counter
    """The row of the left operand, or the column of the right."""
    first: Size
    """The tile's first place."""
    length: int

    def slots(self, k: Counter) -> tuple[str, str]:
        """The place and depth of a thread's `i`th element in a slice. Neighbouring threads get neighbouring memory."""
        if self._is_adjacent_along(k):
            return f"(thread / {_DEPTH} + i * {BLOCK // _DEPTH})", f"(thread % {_DEPTH})"
        return f"(thread % {self.length})", f"(thread / {self.length} + i * {BLOCK // self.length})"

    def _is_adjacent_along(self, k: Counter) -> bool:
        offset = next((part.offset for part in loops.walk(self.element) if isinstance(part, Load)), 0)
        origin: dict[Atom, Size] = {atom: 0 for atom in sizes.atoms(offset) if isinstance(atom, Counter)}
        return sizes.substitute(offset, origin | {k: 1}) - sizes.substitute(offset, origin) == 1


@contextmanager
def _unrolled(emitter: Emitter, name: str, count: int) -> Iterator[None]:
    emitter.line("#pragma unroll")
    with emitter.block(f"for (int {name} = 0; {name} < {count}; ++{name})"):
        yield


def product_kernel(group: Group, result: Buffer, read: Read, placement: Placement, gated: bool) -> DeviceKernel:
    plan = group.plan
    assert isinstance(plan, Product)
    task, (*batch, down, across) = grid(
        *plan.batch, sizes.ceildiv(plan.rows, HEIGHT), sizes.ceildiv(plan.columns, WIDTH)
    )
    at = tuple(batch)
    row, column, k = Counter("row", plan.rows), Counter("column", plan.columns), Counter("k", plan.depth)
    left = _Operand("left", plan.left(read, at, row.size(), k.size())[0], row, down * HEIGHT, HEIGHT)
    right = _Operand("right", plan.right(read, at, k.size(), column.size()), column, across * WIDTH, WIDTH)

    emitter, type = Emitter(), c_type(result.dtype)
    emitter.needs_success = gated
    emitter.define(task, "I", "blockIdx.x")
    emitter.line(f"const int thread = threadIdx.x, y = thread / {_SIDE} * {_ROWS}, x = thread % {_SIDE} * {_COLUMNS};")
    emitter.line(f"{type} sums[{_ROWS}][{_COLUMNS}] = {{}};")
    for operand in (left, right):
        # The margin spreads a column over the banks, and keeps rows aligned for wide loads.
        emitter.line(f"__shared__ __align__(16) {type} {operand.name}[{_DEPTH}][{operand.length + 4}];")
        emitter.line(f"{type} next_{operand.name}[{operand.length * _DEPTH // BLOCK}];")
        emitter.index(operand.first)

    # Each round fetches the slice at `start`, and multiplies the one before it.
    depth = emitter.index(plan.depth)
    with emitter.block(f"for (I start = 0; start < {depth} + {_DEPTH}; start += {_DEPTH})"):
        for operand in (left, right):
            _fetch(emitter, operand, k)
        with emitter.block("if (start > 0)"), _unrolled(emitter, "k", _DEPTH), _each_sum(emitter):
            fma = "fmaf" if type == "float" else "fma"
            emitter.line(f"sums[i][j] = {fma}(left[k][y + i], right[k][x + j], sums[i][j]);")
        emitter.line("__syncthreads();")
        for operand in (left, right):
            with _unrolled(emitter, "i", operand.length * _DEPTH // BLOCK):
                place, level = operand.slots(k)
                emitter.line(f"{operand.name}[{level}][{place}] = next_{operand.name}[i];")
        emitter.line("__syncthreads();")

    offset = flat_offset((*at, row.size(), column.size()), (*plan.batch, plan.rows, plan.columns))
    with _each_sum(emitter):
        emitter.define(row, "I", f"{emitter.index(left.first)} + y + i")
        emitter.define(column, "I", f"{emitter.index(right.first)} + x + j")
        with emitter.block(f"if ({emitter.within(((row.size(), plan.rows), (column.size(), plan.columns)))})"):
            emitter.define(total := Temp(result.dtype), type, "sums[i][j]")
            emitter.statements(_epilogue(group, result, total, offset, placement))
    return DeviceKernel(emitter.finish(BLOCK), launches.by_blocks, (task.extent,))


@contextmanager
def _each_sum(emitter: Emitter) -> Iterator[None]:
    with _unrolled(emitter, "i", _ROWS), _unrolled(emitter, "j", _COLUMNS):
        yield


def _fetch(emitter: Emitter, operand: _Operand, k: Counter) -> None:
    place, level = operand.slots(k)
    with _unrolled(emitter, "i", operand.length * _DEPTH // BLOCK):
        emitter.define(operand.place, "I", f"{emitter.index(operand.first)} + {place}")
        emitter.define(k, "I", f"start + {level}")
        bounds = tuple((counter.size(), counter.extent) for counter in (operand.place, k))
        element = loops.Guard(operand.element.dtype, bounds, operand.element, loops.Const(operand.element.dtype, 0))
        emitter.line(f"next_{operand.name}[i] = {emitter.expr(element)};")


def _epilogue(group: Group, result: Buffer, total: Temp, offset: Size, placement: Placement) -> list[loops.Statement]:
    def bind(stage: Stage) -> dict[Atom, Size]:
        return dict(zip(stage.counters, unflatten(offset, stage.shape), strict=True))

    body = pointwise_body(group.stages, bind, placement, lambda load: total if load.buffer is result else load)
    return [*body, Store(placement.home(result), offset, total)] if result in placement.needed else body
