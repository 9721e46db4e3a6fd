"""Compares gradients with central differences in float64, and finds the nodes that are to blame."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from unfreeze._util.errors import GradientError
from unfreeze.api.differentiation import check_request, find_request
from unfreeze.autodiff import reverse
from unfreeze.core import dtypes, editing
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Feeds, checked_feeds, needed_feeds
from unfreeze.core.graph import GraphData
from unfreeze.core.program import Program
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Node, Variable, graph_of, type_of
from unfreeze.core.walk import nodes_between
from unfreeze.engine.reference import Interpreter
from unfreeze.passes import casts, copying
from unfreeze.passes.copying import copy_between

_DIRECTIONS = 3
_ROUNDING = 16 * float(np.finfo(np.float64).eps)


@dataclass(frozen=True)
class GradientMismatch:
    """A slope along a random direction, on which autodiff and central differences disagree."""

    of: str
    wrt: str
    order: int
    computed: float
    numerical: float

    def __str__(self) -> str:
        return (
            f"order {self.order} of {self.of!r} by {self.wrt!r}: "
            f"autodiff gives {self.computed:.8g}, and differences give {self.numerical:.8g}"
        )


@dataclass(frozen=True, repr=False)
class GradientReport:
    """True if all agrees, so that `assert uf.check_gradients(...)` works."""

    mismatches: tuple[GradientMismatch, ...]
    nodes: tuple[str, ...]
    """The nodes whose gradients disagree when they are checked alone."""

    def __bool__(self) -> bool:
        return not self.mismatches

    def __repr__(self) -> str:
        if self:
            return "the gradients agree with central differences"
        blamed = [f"{node} disagrees on its own" for node in self.nodes]
        return "\n  ".join(["the gradients disagree with central differences:", *map(str, self.mismatches), *blamed])


@dataclass
class _Check:
    order: int
    step: float
    tolerance: float
    random: np.random.Generator

    def mismatches(
        self, feeds: Mapping[Variable, Array], of: Sequence[Variable], wrt: Sequence[Variable]
    ) -> Iterator[GradientMismatch]:
        graph, twins = copy_between({item: TensorType.of(array) for item, array in feeds.items()}, [*of, *wrt])
        point = {twins[item]: array for item, array in feeds.items()}
        # An offset is added to each of wrt, since feeding an inner one would cut the paths through it.
        offsets: dict[Variable, str] = {}
        for item, value in zip(wrt, _values(point, [twins[item] for item in wrt]), strict=True):
            offset = graph.add_placeholder(graph.fresh_name("offset"), TensorType.of(value))
            point[offset], offsets[offset] = np.zeros_like(value), item.name
            editing.replace(graph, twins[item], moved := twins[item] + offset)
            twins[item] = moved
        for output in of:
            functions = [twins[output]]
            for order in range(1, self.order + 1):
                found, functions = self._compare(graph, point, functions, list(offsets))
                yield from (GradientMismatch(output.name, offsets[item], order, *found[item]) for item in found)
                if found:  # higher orders would only repeat it
                    break

    def _compare(
        self, graph: GraphData, point: dict[Variable, Array], functions: list[Variable], offsets: list[Variable]
    ) -> tuple[dict[Variable, tuple[float, float]], list[Variable]]:
        """The computed and numerical slopes that differ, and the gradients as the functions of the next order."""
        run = Interpreter(Program(list(point), functions))
        values = run(list(point.values()))
        weights = [np.asarray(self.random.standard_normal(value.shape)) for value in values]
        gradients = reverse.gradients(functions, offsets, [graph.literal(weight) for weight in weights])
        noise = _ROUNDING * sum(np.linalg.norm(a * b) for a, b in zip(values, weights, strict=True)) / self.step
        found = {}
        for offset, gradient in zip(offsets, _values(point, gradients), strict=True):
            for _ in range(_DIRECTIONS):
                direction = self.random.standard_normal(gradient.shape)
                ahead, behind = (
                    run(list((point | {offset: np.asarray(step * direction)}).values()))
                    for step in (self.step, -self.step)
                )
                change = sum(np.vdot(a - b, weight) for a, b, weight in zip(ahead, behind, weights, strict=True))
                computed, numerical = float(np.vdot(gradient, direction)), float(change / (2 * self.step))
                allowed = self.tolerance * np.linalg.norm(gradient * direction) + noise + self.step**1.5
                if not (np.isfinite(allowed) and abs(computed - numerical) <= allowed):
                    found[offset] = computed, numerical
                    break
        return found, gradients

    def culprits(self, feeds: Mapping[Variable, Array], of: list[Variable], wrt: list[Variable]) -> Iterator[Node]:
        active, suspects = set(wrt), []
        for node in nodes_between(feeds, of):
            if not active.isdisjoint(node.inputs) and (floats := [x for x in node.outputs if _is_float_tensor(x)]):
                active.update(floats)
                suspects.append(node)
        inputs = list(dict.fromkeys(item for node in suspects for item in node.inputs))
        values = dict(zip(inputs, _values(feeds, inputs), strict=True))
        for node in suspects:
            given = {item: values[item] for item in node.inputs}
            results, moving = ([item for item in side if item in active] for side in (node.outputs, given))
            if next(self.mismatches(given, results, moving), None):
                yield node


def _is_float_tensor(variable: Variable) -> bool:
    return dtypes.is_float(variable.dtype) and type_of(variable).is_plain


def _values(feeds: Mapping[Variable, Array], outputs: Sequence[Variable]) -> list[Array]:
    return Interpreter(Program(list(feeds), outputs))(list(feeds.values()))


def check_gradients(
    of: Any,
    wrt: Any,
    feeds: Feeds | None = None,
    *,
    order: int = 1,
    step: float = 1e-6,
    tolerance: float = 1e-5,
    seed: int = 0,
) -> GradientReport:
    """Checks the derivatives of `of` by `wrt` at `feeds`, up to `order`, on a float64 copy of their graph.

    Each pair is checked with a random cotangent along random directions. `tolerance` is relative. Slopes that
    differ by less than `step**1.5` always agree, so scale up a function whose gradients are as small as that.
    """
    outputs, inputs = find_request(of, wrt)
    check_request(outputs, inputs, None)
    if not inputs or not isinstance(order, int) or order < 1 or not step > 0:
        raise GradientError("expected at least one variable in wrt, an order of at least 1 and a positive step")
    source = graph_of(outputs[0])
    arrays = checked_feeds(source, feeds)
    fed = needed_feeds(arrays, [*outputs, *inputs])
    graph = casts.convert(copying.extract(source, [*outputs, *inputs], fed), dtypes.FLOAT64)
    point = checked_feeds(graph, {item.name: arrays[item] for item in fed})
    outputs, inputs = ([graph.find(item.name) for item in dict.fromkeys(side)] for side in (outputs, inputs))
    check = _Check(order, step, tolerance, np.random.default_rng(seed))
    with np.errstate(all="ignore"):
        mismatches = tuple(check.mismatches(point, outputs, inputs))
        return GradientReport(
            mismatches, tuple(map(repr, check.culprits(point, outputs, inputs))) if mismatches else ()
        )
