"""Checks what the caller feeds against what the graph declares."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from unfreeze._util.errors import FeedError, GraphError
from unfreeze.core import dtypes, sizes
from unfreeze.core.boxes import box
from unfreeze.core.dtypes import Array
from unfreeze.core.graph import GraphData
from unfreeze.core.residency import Lent
from unfreeze.core.sizes import Size
from unfreeze.core.types import TensorType
from unfreeze.core.variable import Variable, type_of
from unfreeze.core.walk import leaves, nodes_between

Key: TypeAlias = str | Variable
Feeds: TypeAlias = Mapping[Any, Any]
"""Arrays, or what NumPy can make one of, under variables or their names."""

_last_accepted: list[Any] = []
"""A loop feeds the same shapes again and again, and checking them can take longer than a small model does."""


def checked_feeds(graph: GraphData, feeds: Feeds | None) -> dict[Variable, Array]:
    if feeds is not None and not isinstance(feeds, Mapping):
        raise FeedError(f"expected feeds as a mapping from names to arrays, got {type(feeds).__name__}")
    arrays: dict[Variable, Array] = {}
    for key, data in (feeds or {}).items():
        try:
            variable = graph.find(key)
            graph.require_changeable(variable)
        except GraphError as error:
            inputs = ", ".join(repr(item.name) for item in graph.of_kind("placeholder"))
            raise FeedError(f"cannot feed {key!r}: {error}\n  The graph's inputs are: {inputs or 'none'}") from None
        if variable in arrays:
            raise FeedError(f"{variable.name!r} is fed twice, by name and as a variable")
        arrays[variable] = converted_feed(variable, data)
    check_shapes(arrays)
    if graph.run_counter is not None and graph.run_counter not in arrays:
        arrays[graph.run_counter] = np.array(next(graph.runs), np.int64)
    return arrays


def converted_feed(variable: Variable, data: Any) -> Any:
    is_array = type(data) is np.ndarray or isinstance(data, Lent)
    if (
        is_array
        and data.dtype == type_of(variable).dtype
        and not type_of(variable).containers
        and data.dtype != dtypes.STRING
    ):
        return data
    try:
        return box(data, variable.dtype, type_of(variable).containers, dtypes.convert_feed)
    except ValueError as error:
        raise FeedError(f"the feed for {variable.name!r}: {error}") from None


def check_shapes(arrays: Mapping[Variable, Array]) -> None:
    global _last_accepted
    question = [
        (type_of(variable).sizes, variable.kind, array.shape)
        for variable, array in arrays.items()
        if not type_of(variable).containers
    ]
    if question != _last_accepted:
        named: dict[Size, tuple[int, Variable]] = {}
        for variable, array in arrays.items():
            _check_shape(variable, array.shape, named)
        _last_accepted = question


def _check_shape(variable: Variable, shape: tuple[int, ...], named: dict[Size, tuple[int, Variable]]) -> None:
    declared = type_of(variable).sizes
    if declared is None or type_of(variable).containers:
        return

    def refuse(reason: str = "") -> FeedError:
        return FeedError(f"the feed for {variable.name!r}: expected shape {variable.shape}{reason}, got {shape}")

    if len(shape) != len(declared):
        raise refuse()
    for size, actual in zip(declared, shape, strict=True):
        if isinstance(size, int):
            if size != actual:
                raise refuse()
        elif variable.kind == "placeholder":
            earlier, source = named.setdefault(size, (actual, variable))
            if earlier != actual:
                raise refuse(f" with {sizes.public_size(size)} = {earlier} as in {source.name!r}")


def needed_feeds(fed: Collection[Variable], outputs: Sequence[Variable]) -> list[Variable]:
    """Those of `fed` that `outputs` depend on. Raises FeedError if that leaves a placeholder without a value."""
    nodes = nodes_between(fed, outputs)
    missing = [
        variable for variable in leaves(nodes, outputs) if variable.kind == "placeholder" and variable not in fed
    ]
    if missing:
        listed = "; ".join(f"{variable.name!r}, expected {type_of(variable)}" for variable in missing)
        raise FeedError(f"missing {'a feed' if len(missing) == 1 else 'feeds'} for {listed}")
    read = {variable for node in nodes for variable in node.inputs}.union(outputs)
    return [variable for variable in fed if variable in read]


def feed_type(variable: Variable, array: Array) -> TensorType:
    """The type of a placeholder that stands for `variable`: all that holds for every feed of this rank, and no more."""
    declared = type_of(variable).sizes
    if type_of(variable).containers:
        return TensorType(variable.dtype, None, containers=type_of(variable).containers)
    if declared is not None and variable.kind == "placeholder":
        return type_of(variable)
    known = declared or [None] * array.ndim
    return TensorType(variable.dtype, tuple(size if isinstance(size, int) else sizes.symbol() for size in known))
