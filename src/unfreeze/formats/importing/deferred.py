"""Foreign nodes that cannot be translated until they run.

Some take as a fed input what our ops take as an attribute, such as the axes of a sum. Others need a rank that the file
does not declare. Such a node is kept as a recipe, and translated for each set of values and ranks that it meets.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from unfreeze._util import limits
from unfreeze._util.errors import OpError
from unfreeze.autodiff.control_flow import backward_body
from unfreeze.autodiff.reverse import PULLBACKS
from unfreeze.core import dtypes
from unfreeze.core.assumptions import DataDependentSizeError, UndecidedError
from unfreeze.core.body import Body
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.op import Composite
from unfreeze.core.schema import Anything, Tensor
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Attributes, Node, Operands, Variable, array_of, is_stored, trace_of, type_of
from unfreeze.formats import registry
from unfreeze.formats.files import MISFITS
from unfreeze.formats.importing.constants import NotConstantError, value_sources
from unfreeze.formats.importing.errors import cause_of


@dataclass(frozen=True)
class Recipe:
    format: str
    """The name of the `Format` that translates it. A saved recipe never names code."""
    payload: bytes
    """The foreign node, in whatever form its translator reads."""
    static: tuple[int, ...]
    """Inputs whose values the translation needs, which have no gradient. Others are found as it asks for them."""
    results: tuple[TensorType, ...]
    """Only the dtypes and containers count."""
    derivatives: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = ()
    """Pairs `(of, wrt)`. Each differentiates what came before it, and appends its cotangents to the inputs."""

    def __post_init__(self) -> None:
        places = [*self.static, *(place for pair in self.derivatives for side in pair for place in side)]
        is_sound = _translator(self.format) is not None and isinstance(self.payload, bytes)
        if not (is_sound and all(type(x) is int for x in places) and all(type(x) is TensorType for x in self.results)):
            raise ValueError(f"expected a foreign node with the places of its inputs, got {self!r:.200}")


def _translator(format_name: str) -> Any:
    format = registry.named(format_name)
    return format and format.translate_deferred


@limits.enforced()
def _translate(recipe: Recipe, types: Sequence[TensorType], constants: dict[int, Array]) -> Body | tuple[int, ...]:
    """The body, or else the places of more inputs whose values are needed."""
    count = len(types) - sum(len(of) for of, _ in recipe.derivatives)
    graph = GraphData()
    inputs = [graph.add_placeholder(f"input_{place}", type) for place, type in enumerate(types[:count])]
    operands = [
        graph.add_stored(f"static_{place}", "constant", constants[place]) if place in constants else item
        for place, item in enumerate(inputs)
    ]
    try:
        body = Body(inputs, [graph.adopt(result) for result in _translator(recipe.format)(recipe.payload, operands)])
    except (NotImplementedError, DecodeError, *MISFITS) as error:
        if isinstance(error, NotConstantError):
            sources = value_sources(error.operand)
            if needed := tuple(place for place, item in enumerate(inputs) if item in sources):
                return needed
            raise UndecidedError from None  # it follows from sizes that are still symbols
        raise (type(error) if isinstance(error, OpError) else OpError)(cause_of(error)) from None
    if not recipe.derivatives and len(body.program.outputs) != len(recipe.results):
        raise OpError(f"expected {len(recipe.results)} results, got {len(body.program.outputs)}")
    for of, wrt in recipe.derivatives:
        count += len(of)
        body = backward_body(body, types[:count], of, wrt)
        limits.require_nodes(len(body.program.nodes))
    return body


@functools.lru_cache(maxsize=2048)
def _translate_for_arrays(
    recipe: Recipe, types: tuple[TensorType, ...], static: tuple[tuple[int, tuple[Any, ...]], ...]
) -> Body | tuple[int, ...]:
    constants = {
        place: np.array(flat, types[place].dtype).reshape(types[place].static_shape or ()) for place, flat in static
    }
    return _translate(recipe, types, constants)


def _with_static(recipe: Recipe, translate: Callable[[tuple[int, ...]], Body | tuple[int, ...]]) -> Body:
    static = recipe.static
    while isinstance(outcome := translate(static), tuple):
        static += outcome
    return outcome


def _known_value(variable: Variable) -> Array:
    if is_stored(variable) and variable.kind == "constant":
        return array_of(variable)
    if type_of(variable).contents is not None and (array := type_of(variable).contents_array()).dtype != object:
        return array
    raise DataDependentSizeError


def deferred(values: Sequence[Anything], *, recipe: Recipe) -> tuple[Tensor, ...]:
    """A foreign node, translated once its operands are known well enough."""
    types = [type_of(value) for value in values]
    try:
        body = _with_static(
            recipe, lambda static: _translate(recipe, types, {place: _known_value(values[place]) for place in static})
        )
    except UndecidedError:
        raise DataDependentSizeError from None
    return tuple(body.replay(trace_of(values[0]), values))


class _Deferred(Composite):
    def _infer(self, types: Operands, attributes: Attributes) -> tuple[TensorType, ...]:
        with suppress(DataDependentSizeError, UndecidedError):
            return super()._infer(types, attributes)
        return tuple(result.without_shape() for result in attributes["recipe"].results)

    def evaluate(self, arrays: Operands, attributes: Attributes) -> tuple[Array, ...]:
        (values,), recipe = arrays, attributes["recipe"]
        types = tuple(replace(TensorType.of(value), contents=None) for value in values)

        def translate(static: tuple[int, ...]) -> Body | tuple[int, ...]:
            if any(types[place].containers for place in static):
                raise OpError("expected a tensor for an input that is read as an attribute, got a list")
            known = tuple((place, tuple(values[place].ravel().tolist())) for place in static)
            return _translate_for_arrays(recipe, types, known)

        try:
            body = _with_static(recipe, translate)
        except UndecidedError:
            raise OpError("expected sizes and attributes that follow from the node's inputs alone") from None
        return tuple(body(values))


deferred_node = _Deferred(deferred, None, broadcasts=False)


def _pullback(node: Node, cotangents: list[Variable | None], needed: Sequence[bool]) -> list[Variable | None]:
    (values,), recipe = node.operands, node.attributes["recipe"]
    of = tuple(place for place, cotangent in enumerate(cotangents) if cotangent is not None)
    wrt = tuple(
        place
        for place, value in enumerate(values)
        if needed[place] and place not in recipe.static and dtypes.carries_gradient(value.dtype)
    )
    if not wrt:
        return [None] * len(values)
    results = tuple(type_of(values[place]).without_shape() for place in wrt)
    derived = replace(recipe, results=results, derivatives=(*recipe.derivatives, (of, wrt)))
    gradients = dict(
        zip(wrt, deferred_node([*values, *(cotangents[place] for place in of)], recipe=derived), strict=True)
    )
    return [gradients.get(place) for place in range(len(values))]


PULLBACKS[deferred_node] = _pullback
