"""Running sums and products. A task goes down the axis with the totals of some columns, floats in float64."""

from __future__ import annotations

from unfreeze.core import dtypes, sizes
from unfreeze.engine.compiler.ir import loops
from unfreeze.engine.compiler.ir.loops import (
    Apply,
    Buffer,
    Const,
    Counter,
    Kernel,
    Let,
    Load,
    Loop,
    Statement,
    Store,
    Temp,
)
from unfreeze.engine.compiler.ir.plans import Running
from unfreeze.engine.compiler.ir.scalar_math import converted
from unfreeze.engine.compiler.ir.values import Read, Value
from unfreeze.engine.compiler.passes.nests import cost, grid

_COLUMNS_PER_TASK = 64


def running_kernel(value: Value, plan: Running, target: Buffer, read: Read, lanes: int) -> Kernel:
    before, length, after = value.shape[: plan.axis], value.shape[plan.axis], value.shape[plan.axis + 1 :]
    step, column = Counter("step", length), Counter("j", sizes.product(after))
    task, (*at, block) = grid(*before, sizes.ceildiv(column.extent, _COLUMNS_PER_TASK))
    start, width = block * _COLUMNS_PER_TASK, sizes.minimum(column.extent, _COLUMNS_PER_TASK)

    def across(body: list[Statement]) -> Loop:
        return Loop(column, body, start, sizes.minimum(start + width, column.extent), 1 if width == 1 else lanes)

    wide = dtypes.accumulating(value.dtype)
    totals, first = loops.scratch(wide, width)
    place, old, new = first + column.size() - start, Temp(wide), Temp(wide)
    index = (*at, length - 1 - step.size() if plan.reverse else step.size(), *loops.unflatten(column.size(), after))
    term = converted(read(value.inputs[0], index), wide)
    advance: list[Statement] = [
        Let(old, Load(wide, totals, place)),
        Let(new, Apply(wide, plan.function, (old, term))),
        Store(totals, place, new),
        Store(target, loops.flat_offset(index, value.shape), converted(old if plan.exclusive else new, value.dtype)),
    ]
    neutral = Const(wide, 1 if plan.function == "multiply" else 0 if plan.exclusive else -0.0)
    return Kernel(
        task,
        [across([Store(totals, place, neutral)]), Loop(step, [across(advance)])],
        length * width * (4 + cost(term)),
    )
