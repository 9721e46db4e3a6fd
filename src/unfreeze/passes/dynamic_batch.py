"""Frees the batch size of a model that was exported for one example at a time.

The batch is followed through the graph as a symbolic size. Where a constant has taken it to be 1, the constant is made
to follow it. That is a guess, so it is tried on a copy first, and kept only if the rows come out as they did alone.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from unfreeze import ops
from unfreeze._util.errors import GraphError, OpError, UnfreezeError
from unfreeze.core import dtypes, editing, sizes
from unfreeze.core.assumptions import UndecidedError
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import checked_feeds, needed_feeds
from unfreeze.core.graph import Call, GraphData
from unfreeze.core.op import TypeTrace
from unfreeze.core.program import Program
from unfreeze.core.sizes import Size
from unfreeze.core.traits import Trait
from unfreeze.core.types import TensorType, normalize_axes, normalize_axis
from unfreeze.core.variable import Node, Variable, map_operands, rank, sizes_of, type_of
from unfreeze.ops.quantized.quantization import dynamic_quantize, quantize
from unfreeze.passes.copying import snapshot
from unfreeze.passes.dequantization import dequantize_graph
from unfreeze.passes.surgery import call_of, data_dependent

Repair: TypeAlias = Callable[[Variable, Variable], Variable]
"""`(operand, batch size)` -> what to use instead. At a batch of 1 it changes nothing."""

_ROWS, _OPEN_SIZE = 3, 7


def make_dynamic(graph: GraphData, axes: Mapping[Variable, int], name: str, examples: Mapping[Any, Any] | None) -> None:
    if not isinstance(name, str) or not name or graph.locate_size(name):
        raise GraphError(f"expected a name for the batch size that no other size has, got {name!r}")
    if not axes:
        raise GraphError("expected an input whose first axis has size 1; name the inputs and their batch axes")
    for item, axis in axes.items():
        shape = item.shape or ()
        if (
            item.kind != "placeholder"
            or type_of(item).containers
            or not -len(shape) <= axis < len(shape)
            or shape[axis] != 1
        ):
            raise GraphError(f"expected a placeholder whose axis {axis} has size 1, got {item!r}")
    places = {item.name: axis % len(item.shape or ()) for item, axis in axes.items()}
    trial = snapshot(graph)
    try:
        _free(trial, places, name)
        _verify(_unrounded(graph), _unrounded(trial), places, examples)
    except UnfreezeError as error:
        raise GraphError(f"cannot make the batch dynamic, and left the graph as it was: {error}") from None
    _free(graph, places, name)


def _unrounded(graph: GraphData) -> GraphData:
    """A batch changes the last digit of a float, which may tip a rounding, and later layers enlarge that."""
    used = {node.op for node in graph.nodes}
    if quantize not in used or dynamic_quantize in used:  # a range that is measured does mix the rows
        return graph
    twin = snapshot(graph)
    twin.derivations = []
    with suppress(GraphError):  # which says that nothing could be changed
        dequantize_graph(twin, keeps_limits=True)
    return twin


def narrow_to_one(graph: GraphData, inputs: Sequence[Variable], batch: Mapping[str, Array]) -> None:
    """Makes a fixed batch, of which `batch` is an example, one of 1. Its place is a guess, so a row must not change."""
    size = len(batch[inputs[0].name]) if inputs else 1
    types = {item: type_of(item).with_shape((1, *sizes_of(item)[1:])) for item in inputs}
    if size == 1:
        return graph.retype(types)
    together = _run(graph, batch)
    _open_reshapes(graph, size)
    graph.retype(types)
    first = {name: array[:1] if graph.find(name) in types else array for name, array in batch.items()}
    for alone, rows in zip(_run(graph, first), together, strict=True):
        if alone.shape != rows[:1].shape or not np.allclose(alone, rows[:1], 1e-2, 1e-3 * abs(alone).max()):
            raise GraphError("an example alone gives other scores than in a batch")


def _open_reshapes(graph: GraphData, size: int) -> None:
    """Lets each reshape to a known shape work out the axis that seems to hold a batch of `size`."""
    data, calls = data_dependent(graph.nodes), {}
    for node in graph.nodes:
        if node.op is ops.reshape and node.inputs[0] in data and node.inputs[1] not in data:
            shape = list(type_of(node.outputs[0]).static_shape or ())
            if axes := [axis for axis, n in enumerate(shape) if n % size == 0]:
                shape[shape.index(size) if size in shape else axes[0]] = -1
                calls[node] = call_of(node.op, node.inputs[0], graph.literal(np.array(shape)), **node.attributes)
    editing.rewire(graph, calls)


def _free(graph: GraphData, places: Mapping[str, int], name: str) -> None:
    batch, declared = sizes.symbol(name), {}
    for key, axis in places.items():
        item = graph.find(key)
        declared[item] = type_of(item).with_shape((*sizes_of(item)[:axis], batch, *sizes_of(item)[axis + 1 :]))
    tracker = _Tracker(declared, batch)
    repairs = {node: found for node in graph.nodes if (found := tracker.visit(node))}
    if repairs:
        size = ops.size(*next((graph.find(key), axis) for key, axis in places.items()))
        calls = {
            node: Call(node.op, _repaired(node, found, lambda x: x, size), node.attributes)
            for node, found in repairs.items()
        }
        editing.rewire(graph, calls)
    graph.retype(declared)


def _repaired(
    node: Node, repairs: Mapping[Variable, Repair], stand_in: Callable[[Variable], Variable], batch: Variable
) -> tuple[Any, ...]:
    return map_operands(lambda x: repairs[x](stand_in(x), batch) if x in repairs else stand_in(x), node.operands)


def _scaled(place: int, vector: Variable, batch: Variable) -> Any:
    is_batch = np.arange(len(type_of(vector).entries())) == place
    return vector * ops.cast(ops.where(is_batch, batch, 1), vector.dtype)


def _stretched(axis: int, x: Variable, batch: Variable) -> Any:
    return ops.broadcast_to(x, [batch if a == axis else ops.size(x, a) for a in range(rank(x))])


class _Tracker:
    """Infers the types that the graph would have, and finds the repairs that they call for."""

    def __init__(self, declared: Mapping[Variable, TensorType], batch: Size) -> None:
        self._types, self._trace, self._atom = dict(declared), TypeTrace(), sizes.as_atom(batch)
        self._batch = self._trace.stand_in(TensorType(dtypes.INT64, (), (batch,)))
        self._outer: dict[Variable, Size] = {}
        """For an axis that merges the batch with others: the product of those that vary more slowly."""

    def _type(self, x: Variable) -> TensorType:
        return self._types.get(x, type_of(x))

    def _follows(self, size: Size | None) -> bool:
        return size is not None and self._atom in sizes.atoms(size)

    def _axis(self, x: Variable) -> int | None:
        return next((axis for axis, size in enumerate(self._type(x).sizes or ()) if self._follows(size)), None)

    def visit(self, node: Node) -> dict[Variable, Repair]:
        if self._types.keys().isdisjoint(node.inputs):
            return {}
        try:
            repairs = self._repairs(node)
        except UndecidedError:
            repairs = {}
        try:
            operands = _repaired(node, repairs, lambda x: self._trace.stand_in(self._type(x)), self._batch)
            types = node.op.infer(map_operands(type_of, operands), node.attributes)
        except OpError as error:
            raise GraphError(f"{node}: {error}") from None
        self._types.update(zip(node.outputs, types, strict=True))
        for output in node.outputs if node.op.name != "reshape" else ():
            for item in node.inputs:
                if item in self._outer and self._batch_size(item) == self._batch_size(output):
                    self._outer[output] = self._outer[item]
        return repairs

    def _batch_size(self, x: Variable) -> Size | None:
        return None if (axis := self._axis(x)) is None else self._type(x).shape[axis]

    def _repairs(self, node: Node) -> dict[Variable, Repair]:
        name, x = node.op.name, node.operands[0]
        if name == "concatenate":
            axis = next((found for item in x if (found := self._axis(item)) is not None), None)
            if axis is None or axis == normalize_axis(node.attributes["axis"], rank(x[0])):
                return {}
            return self._stretching(x, axis)
        if not isinstance(x, Variable) or (axis := self._axis(x)) is None:
            return {}
        if node.op.has(Trait.RECURRENT):
            paired = node.op.schema.paired(node.operands)
            return self._stretching([item for role, item in paired if role.name in ("hidden", "cell")], -2)
        if name == "reshape":
            return self._scaling(node.operands[1], self._reshaped_axis(x, axis, node.outputs[0]))
        if name == "broadcast_to":
            return self._scaling(node.operands[1], axis + rank(node.outputs[0]) - rank(x))
        if name == "resize" and node.operands[1] is not None and node.attributes["axes"] is not None:
            resized = normalize_axes(node.attributes["axes"], rank(x))
            return self._scaling(node.operands[1], resized.index(axis) if axis in resized else None)
        return {}

    def _stretching(self, items: Sequence[Variable], axis: int) -> dict[Variable, Repair]:
        return {
            item: functools.partial(_stretched, axis % rank(item))
            for item in items
            if self._type(item).shape[axis] == 1
        }

    def _scaling(self, vector: Variable, place: int | None) -> dict[Variable, Repair]:
        entries = self._type(vector).entries()
        if place is None or entries[place] in (0, -1, None) or any(map(self._follows, entries)):
            return {}
        return {vector: functools.partial(_scaled, place)}

    def _reshaped_axis(self, x: Variable, axis: int, result: Variable) -> int | None:
        """The axis of `result` at which as many elements lie outside the batch as in `x`."""
        outside, shape = sizes.product(sizes_of(x)[:axis]) * self._outer.get(x, 1), sizes_of(result)
        place = next((place for place in range(len(shape) + 1) if sizes.product(shape[:place]) == outside), None)
        if place is None or place == 0 or (place < len(shape) and shape[place] == 1):
            return place if shape else None
        # The batch merges with a neighbour: (time, batch * heads, width), but (time * batch, features).
        if place < len(shape) - 1 and x not in self._outer:
            return place
        self._outer[result] = shape[place - 1]
        return place - 1


class _RowsMixError(GraphError):
    pass


def _made_up(graph: GraphData, places: Mapping[str, int]) -> dict[str, Array]:
    random, feeds = np.random.default_rng(0), {}
    for item in graph.of_kind("placeholder"):
        if item is graph.run_counter:
            continue
        if item.shape is None or not type_of(item).is_plain:
            raise GraphError(f"expected examples, as no data can be made up for {item!r}")
        shape = [size if isinstance(size, int) else _OPEN_SIZE for size in item.shape]
        if item.name in places:
            shape[places[item.name]] = _ROWS
        data: Array = random.random(shape) + 0.1 * random.random()
        if not dtypes.carries_gradient(item.dtype):
            data = data > 0.3
            if item.name in places and _rows_are_alike(data, places[item.name]):
                np.moveaxis(data, places[item.name], 0)[-1] ^= True
        feeds[item.name] = data.astype(item.dtype)
    return feeds


def _rows_are_alike(batch: Any, axis: int) -> bool:
    return bool(np.all(np.asarray(batch) == np.take(batch, [0], axis)))


def _run(graph: GraphData, feeds: Mapping[str, Array]) -> list[Array]:
    arrays, outputs = checked_feeds(graph, feeds), graph.default_outputs()
    fed = needed_feeds(arrays, outputs)
    return Program(fed, outputs).evaluate([arrays[item] for item in fed])


def _verify(graph: GraphData, trial: GraphData, places: Mapping[str, int], examples: Mapping[Any, Any] | None) -> None:
    feeds = _made_up(graph, places) if examples is None else {graph.find(k).name: v for k, v in examples.items()}
    counts = {np.shape(feeds.get(key, ()))[axis : axis + 1] for key, axis in places.items()}
    if len(counts) != 1 or min(counts) < (2,):
        raise GraphError(f"expected examples with one batch size of at least 2 for {list(places)}")
    (count,) = counts.pop()

    def rows(chosen: Sequence[int]) -> dict[str, Array]:
        return {key: np.take(value, chosen, places[key]) if key in places else value for key, value in feeds.items()}

    alone = [_run(graph, rows([row])) for row in range(count)]
    # Two sizes, so that a size which happens to equal another axis proves nothing.
    for chosen in (list(range(count)), [*reversed(range(count)), count - 1]):
        for place, (output, got) in enumerate(zip(graph.default_outputs(), _run(trial, rows(chosen)), strict=True)):
            _require_rows(output, got, [alone[row][place] for row in chosen])
    # Equal rows would hide that the model mixes them, as a maximum or a mean over the batch does.
    if examples is not None and all(_rows_are_alike(feeds[key], axis) for key, axis in places.items()):
        try:
            _verify(graph, trial, places, None)
        except _RowsMixError as error:
            raise GraphError(f"the examples are all alike, which proves nothing; on made-up data, {error}") from None
        except UnfreezeError as error:
            message = f"the examples are all alike, so they cannot show whether the model mixes rows; {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)


def _require_rows(output: Variable, got: Array, rows: Sequence[Array]) -> None:
    if not isinstance(got, np.ndarray):
        raise GraphError(f"expected tensors as outputs, got {output!r}")
    if dtypes.is_float(got.dtype) and rows[0].size and not any(np.isfinite(row).any() for row in rows):
        raise GraphError(f"{output.name!r} is not finite for the examples, which so prove nothing; give others")
    candidates = []
    if len({row.shape for row in rows}) == 1 and got.ndim == rows[0].ndim:
        grown = [axis for axis, size in enumerate(got.shape) if size != rows[0].shape[axis]]
        if len(grown) == 1 and got.size == len(rows) * rows[0].size:
            candidates = [np.concatenate(rows, grown[0])]
        elif not grown and all(np.array_equal(row, rows[0]) for row in rows):  # it does not depend on the examples
            candidates = [rows[0]]
    if not any(_agree(got, want) for want in candidates):
        raise _RowsMixError(f"in a batch, the rows of {output.name!r} are not what each example gives alone")


def _agree(got: Array, want: Array) -> bool:
    if not dtypes.carries_gradient(got.dtype):
        return np.array_equal(got, want)
    tolerance = {1: 0.25, 2: 2e-2, 4: 1e-4}.get(got.dtype.itemsize, 1e-6)
    got, want = (item.astype(np.complex128) for item in (got, want))
    finite = np.abs(want[np.isfinite(want)])
    return np.allclose(got, want, tolerance, tolerance * (finite.mean() if finite.size else 0), equal_nan=True)
