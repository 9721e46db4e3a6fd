"""Parts of a private graph as functions of arrays, whose derivatives are such functions again."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from unfreeze import ops
from unfreeze._util.building import building, lazy
from unfreeze.autodiff import reverse
from unfreeze.core import dtypes, sizes
from unfreeze.core.dtypes import Array
from unfreeze.core.program import Program
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, graph_of, type_of
from unfreeze.core.walk import nodes_between
from unfreeze.engine.choice import Engine, Runner
from unfreeze.passes.copying import copy_between
from unfreeze.passes.surgery import data_dependent

Flags: TypeAlias = tuple[bool, ...]
"""One for each input of a function."""
Shapes: TypeAlias = tuple[tuple[int, ...], ...]

_COSTLY = Trait.CONTRACTS | Trait.CONVOLVES | Trait.ATTENDS
_KEPT_SHAPES = 256

BY_KEY: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
"""A traced program can hold a text, but no object."""


def registered(item: Any) -> str:
    """The key is unique across processes, as frameworks keep compiled programs on disk."""
    BY_KEY[key := uuid.uuid4().hex] = item
    return key


def flagged(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _placeholder_like(variable: Variable) -> Variable:
    graph, declared = graph_of(variable), type_of(variable).sizes
    shape = declared and tuple(size if isinstance(size, int) else sizes.symbol() for size in declared)
    return graph.add_placeholder(graph.fresh_name("seed"), TensorType(variable.dtype, shape))


class Function:
    """Takes the `inputs` and then the `hints`. Gives the `outputs` and then what is `kept`.

    What a forward pass keeps becomes the hints of its backward pass, which saves computing them again. They follow from
    the inputs, so no derivative goes through them.
    """

    def __init__(
        self,
        inputs: Sequence[Variable],
        outputs: Sequence[Variable],
        engine: Engine,
        hints: Sequence[Variable] = (),
        kept: Sequence[Variable] = (),
    ) -> None:
        self.inputs, self.outputs, self.hints, self.kept, self._engine = inputs, outputs, hints, kept, engine
        self.results = [*outputs, *kept]
        self.are_floats = tuple(dtypes.is_float(item.dtype) for item in outputs)
        self.key = registered(self)
        self._derived: dict[Hashable, Any] = {}
        self._shapes: dict[Shapes, Shapes] = {}

    @lazy
    def _runner(self) -> Runner:
        return Runner(Program([*self.inputs, *self.hints], self.results))

    def __call__(self, arrays: Sequence[Array]) -> list[Array]:
        return self._runner(arrays, self._engine)

    def result_shapes(self, shapes: Shapes) -> Shapes:
        """For inputs of these shapes. Where types do not tell, a run on zeros does."""
        if shapes not in self._shapes:
            types = {item: TensorType(item.dtype, shape) for item, shape in zip(self.inputs, shapes, strict=True)}
            _, twins = copy_between(types, self.results)
            found: list[Any] = [type_of(twins[item]).static_shape for item in self.results]
            if None in found:
                zeros = [np.zeros(shape, item.dtype) for item, shape in zip(self.inputs, shapes, strict=True)]
                found = [array.shape for array in Runner(Program(self.inputs, self.results))(zeros, self._engine)]
            self._shapes = dict([*list(self._shapes.items())[-_KEPT_SHAPES:], (shapes, tuple(found))])
        return self._shapes[shapes]

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Function:
        if key not in self._derived:
            with building:
                if key not in self._derived:
                    self._derived[key] = make()
        function: Function = self._derived[key]
        return function

    def _plain_pullback(self, needed: Flags) -> Function:
        def make() -> Function:
            floats = flagged(self.outputs, self.are_floats)
            seeds = list(map(_placeholder_like, floats))
            gradients = reverse.gradients(floats, flagged(self.inputs, needed), seeds)
            return Function([*self.inputs, *seeds], gradients, self._engine)

        return self._once(("plain", needed), make)

    def keeping(self, needed: Flags) -> Function:
        """The same function, which also keeps the costly results that the gradients of these inputs will read."""

        def make() -> Function:
            backward = set(nodes_between((), self._plain_pullback(needed).outputs))
            forward = nodes_between(self.hints, self.outputs)
            data = data_dependent(nodes_between((), self.outputs))
            costly = [node.outputs[0] for node in forward if node in backward and node.op.has(_COSTLY)]
            more = [item for item in costly if item in data and item not in self.results and item.shape is not None]
            function = Function(self.inputs, self.outputs, self._engine, self.hints, [*self.kept, *more])
            function._derived["plain", needed] = self._plain_pullback(needed)
            return function

        return self._once(("keeping", needed), make) if any(needed) and any(self.are_floats) else self

    def pullback(self, needed: Flags) -> Function:
        """From the inputs, a cotangent for each float output, and what was kept, to the `needed` gradients."""

        def make() -> Function:
            plain = self._plain_pullback(needed)
            return Function(plain.inputs, plain.outputs, self._engine, self.kept)

        return self._once(("pullback", needed), make)

    def pushforward(self, moving: Flags) -> Function:
        """From the inputs, and a tangent for each that is `moving`, to the tangents of the float outputs."""

        def make() -> Function:
            floats, wrt = flagged(self.outputs, self.are_floats), flagged(self.inputs, moving)
            # A gradient is linear in its cotangent, so differentiating it by that transposes it.
            cotangents, tangents = [ops.zeros_like(item) for item in floats], list(map(_placeholder_like, wrt))
            results = reverse.gradients(reverse.gradients(floats, wrt, cotangents), cotangents, tangents)
            return Function([*self.inputs, *tangents], results, self._engine)

        return self._once(("pushforward", moving), make)
