"""Rewrites a loss so that its values on the parts of a batch add up to its value on the whole.

Averaging the parts' losses would be wrong for a sum, for parts of unequal size, and wherever a mask or weights decide
what a mean divides by. So each count that the loss uses is first added up over all parts, and fed back in.
"""

from __future__ import annotations

from collections.abc import Collection

from unfreeze import ops
from unfreeze._util.errors import TrainingError
from unfreeze.autodiff.reverse import reached_by_gradient
from unfreeze.core import dtypes
from unfreeze.core.op import Composite
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Node, Variable, graph_of, map_operands, producer, type_of
from unfreeze.core.walk import leaves, nodes_between
from unfreeze.passes.matching import is_a

_LINEAR = (ops.add, ops.subtract, ops.negative, Trait.KEEPS_VALUES, ops.sum)


class Shares:
    def __init__(self, loss: Variable, trained: Collection[Variable]) -> None:
        self._graph, self._trained = graph_of(loss), trained
        self.portion = self.placeholder(TensorType(dtypes.FLOAT64, ()))
        """The part's fraction of the examples."""
        self.counts: dict[Variable, Variable] = {}
        """What each part counts, and the placeholder for the total."""
        self.loss = self._share(loss)

    def placeholder(self, type: TensorType) -> Variable:
        return self._graph.add_placeholder(self._graph.fresh_name("exchanged"), type)

    def _varies(self, variable: Variable) -> bool:
        sources = leaves(nodes_between((), [variable]), [variable])
        return any(item.kind == "placeholder" and item.shape != () for item in sources)

    def _is_factor(self, variable: Variable) -> bool:
        """Whether every part can know its value for the whole batch before any gradient is taken."""
        return not self._varies(variable) or reached_by_gradient(variable).isdisjoint(self._trained)

    def _of_scalars(self, node: Node) -> bool:
        return all(item.shape == () or not self._varies(item) for item in node.inputs)

    def _adds_examples(self, node: Node) -> bool:
        return node.op is ops.sum and type_of(node.inputs[0]).static_shape is None

    def _share(self, variable: Variable) -> Variable:
        if self._is_factor(variable):
            part: Variable = self._whole(variable) * ops.cast(self.portion, variable.dtype)
            return part
        node = producer(variable)
        assert node is not None
        if self._adds_examples(node):
            return variable
        if self._of_scalars(node):
            factors = [self._is_factor(item) for item in node.inputs]
            if is_a(node, _LINEAR):
                return self._again(variable, [self._share(item) for item in node.inputs])
            if (node.op is ops.multiply and any(factors)) or (node.op is ops.divide and factors[1]):
                parts = zip(node.inputs, factors, strict=True)
                return self._again(
                    variable, [self._whole(item) if is_it else self._share(item) for item, is_it in parts]
                )
            if node.op is ops.where:
                return self._again(variable, [self._whole(node.inputs[0]), *map(self._share, node.inputs[1:])])
        return self._share(self._expanded(variable))

    def _whole(self, variable: Variable) -> Variable:
        node = producer(variable)
        if node is None or not self._varies(variable):
            return variable
        if self._of_scalars(node):
            return self._again(variable, [self._whole(item) for item in node.inputs])
        if node.op is ops.size:
            axis, rank = node.attributes["axis"], len(node.inputs[0].shape or ())
            if axis is not None and all(item % rank for item in ([axis] if isinstance(axis, int) else axis)):
                return variable  # not that of the examples, so the same in every part
        elif not self._adds_examples(node):
            return self._whole(self._expanded(variable))
        if variable not in self.counts:
            self.counts[variable] = self.placeholder(TensorType(variable.dtype, ()))
        return self.counts[variable]

    def _again(self, variable: Variable, inputs: list[Variable]) -> Variable:
        node, replacements = producer(variable), iter(inputs)
        assert node is not None
        operands = map_operands(lambda _: next(replacements), node.operands)
        return self._graph.apply(node.op, operands, node.attributes)[node.outputs.index(variable)]

    def _expanded(self, variable: Variable) -> Variable:
        node = producer(variable)
        assert node is not None
        if not isinstance(node.op, Composite):
            raise TrainingError(
                "with workers, expected the loss to be made of sums and means over a batch of open size, added and "
                f"scaled; the {node!r} cannot be worked out from parts of the batch"
            )
        return node.op.expand(node.operands, node.attributes)[node.outputs.index(variable)]
