"""Counts the floating-point operations of matrix products and convolutions, wherever they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress

from unfreeze._util.errors import OpError
from unfreeze.core import sizes
from unfreeze.core.assumptions import DataDependentSizeError, UndecidedError
from unfreeze.core.body import Body
from unfreeze.core.op import Composite, Op, TypeTrace
from unfreeze.core.sizes import Size
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Attributes, Operands, Variable, map_operands, type_of
from unfreeze.ops.control.flow_nodes import scan_parts, step_type


class _Counter(TypeTrace):
    def __init__(self) -> None:
        super().__init__()
        self.total: Size = 0
        self.is_whole = True

    def apply(self, op: Op, operands: Operands, attributes: Attributes) -> tuple[Variable, ...]:
        before, types = self.total, map_operands(type_of, operands)
        if isinstance(op, Composite) and op.name != "conv":
            with suppress(UndecidedError, DataDependentSizeError):
                return op.expand(operands, attributes)
            self.total, self.is_whole = before, False
        results = super().apply(op, operands, attributes)
        try:
            self._add(self._cost(op.name, types, type_of(results[0]) if results else types[0], attributes))
        except UndecidedError:
            self.is_whole = False
        return results

    def _add(self, cost: Size) -> None:
        if any(isinstance(atom, sizes.Symbol) and atom.name is None for atom in sizes.atoms(cost)):
            self.is_whole = False
        else:
            self.total += cost

    def _inside(self, body: Body, types: Sequence[TensorType]) -> Size:
        with suppress(OpError):  # a branch may be there for other shapes
            cost, is_whole = _count(body, types)
            self.is_whole &= is_whole
            return cost
        return 0

    def _cost(self, name: str, types: Operands, result: TensorType, attributes: Attributes) -> Size:
        if name == "matmul":
            return 2 * sizes.product([*result.shape, types[0].shape[-1]])
        if name == "conv":  # its body spells the depthwise case without a product
            return 2 * sizes.product(result.shape) * sizes.product(types[1].shape[1:])
        if name == "scan":
            carried, sequences, outer = scan_parts(types[0], attributes["carried"], attributes["captured"])
            step = self._inside(attributes["body"], [*carried, *map(step_type, sequences), *outer])
            length: Size = step and sequences[0].shape[0]
            return step * length
        if name == "cond":
            branches = [attributes["otherwise"], attributes["then"]]
            taken = branches if types[0].contents is None else [branches[bool(types[0].contents[0])]]
            costs = [self._inside(body, types[1]) for body in taken]
            self.is_whole &= costs[0] == costs[-1]
            return sizes.minimum(costs[0], costs[-1])
        if name == "while_loop":
            step = self._inside(attributes["body"], types[0])
            self.is_whole &= step == 0
            return step
        return 0


def _count(body: Body, types: Sequence[TensorType]) -> tuple[Size, bool]:
    counter = _Counter()
    body.replay(counter, list(map(counter.stand_in, types)))
    return counter.total, counter.is_whole


def flops(inputs: Mapping[Variable, TensorType], outputs: Sequence[Variable]) -> tuple[Size, bool]:
    """The count for inputs of these types, and whether that is all of it.

    It is not where data decides a size, a branch or the length of a loop. Then what is of unknown size is left out,
    the cheaper branch counts, and a loop counts once.
    """
    return _count(Body(list(inputs), outputs), list(inputs.values()))
