"""Makes up inputs that a model accepts."""

from __future__ import annotations

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from unfreeze._util.errors import FeedError
from unfreeze.api.graph import Graph, Keys, find_all
from unfreeze.core import dtypes
from unfreeze.core.dtypes import Array
from unfreeze.core.feeds import Feeds, converted_feed
from unfreeze.core.traits import Trait
from unfreeze.core.variable import Variable, graph_of, rank, type_of
from unfreeze.core.walk import leaves, nodes_between

Sizes: TypeAlias = Mapping[str, int | Sequence[int]]
"""A number under the name of a size, or a whole shape under the name of an input."""

_USUAL = {"channel": 3, "height|width": 224, "^past": 0}
_OTHERWISE = 16
_MOST_VALUES = 2**48
_PASSES_ON = Trait.ARRANGES | Trait.CONVERTS
_WORDS = np.array(["the", "model", "Reads", "one", "word", "12"], object)


class Shapes:
    """Gives each input a shape: from the sizes that were asked for, from other feeds, or else a usual one."""

    def __init__(self, graph: Graph, sizes: Sizes | None, given: Mapping[Variable, Array], batch: int = 1) -> None:
        self._batch = batch
        self.named: dict[str, int] = {}
        self._whole: dict[Variable, tuple[int, ...]] = {}
        self._by_axis: dict[int, int] = {}
        """Inputs that leave an axis open, such as tokens and their mask, mostly agree in it."""
        names = dict.fromkeys(size for item in graph.inputs for size in item.shape or () if isinstance(size, str))
        for name, value in (sizes or {}).items():
            shape = tuple(np.ravel(value).tolist())
            if not all(isinstance(size, int) and size >= 0 for size in shape):
                raise FeedError(f"expected whole numbers that are not negative as the size of {name!r}, got {value}")
            if name in names and np.ndim(value) == 0:
                self.named[name] = shape[0]
            elif name in graph and graph[name].kind == "placeholder":
                self._whole[graph[name]] = shape
            else:
                inputs = [item.name for item in graph.inputs]
                choices = f"a number for one of the sizes {list(names)}, or " if names else ""
                raise FeedError(f"expected {choices}a shape for one of the inputs {inputs}, got {name!r}")
        for item, shape in [*self._whole.items(), *((item, array.shape) for item, array in given.items())]:
            if item.shape is not None and not type_of(item).containers:
                self._learn(item, item.shape, shape)
        for axis, size in (pair for item in graph.inputs for pair in enumerate(item.shape or ())):
            if isinstance(size, str) and size in self.named:
                self._by_axis.setdefault(axis, self.named[size])

    def _learn(self, item: Variable, declared: Sequence[int | str | None], shape: tuple[int, ...]) -> None:
        for axis, (size, actual) in enumerate(zip(declared, shape, strict=False)):
            if not isinstance(size, int):
                self._by_axis.setdefault(axis, actual)
            if isinstance(size, str):
                self.named.setdefault(size, actual)
        wanted = tuple(self.named.get(size, size) if isinstance(size, str) else size for size in declared)
        if len(wanted) != len(shape) or any(size not in (None, n) for size, n in zip(wanted, shape, strict=True)):
            raise FeedError(f"{item.name!r}: expected shape {wanted}, got {shape}")

    def _size(self, item: Variable, axis: int, size: int | str | None) -> int:
        if isinstance(size, int):
            return size
        is_picture = dtypes.is_float(item.dtype) and rank(item) == 4 and 3 in (item.shape or ())[1::2]
        is_batch = axis == 0 and not any("batch" in str(other).lower() for other in (item.shape or ())[1:])
        usual = self._by_axis.get(axis, self._batch if is_batch else 224 if is_picture else _OTHERWISE)
        if size is None:
            return usual
        if size not in self.named and "+" in size:  # exporters name a size "past_length + length"
            terms = [term.strip() for term in size.split("+")]
            return sum(int(term) if term.isdecimal() else self._size(item, axis, term) for term in terms)
        by_name = (
            n
            for word, n in {"batch": usual if is_batch else self._batch, **_USUAL}.items()
            if re.search(word, size.lower())
        )
        return self.named.setdefault(size, next(by_name, usual))

    def of(self, item: Variable) -> tuple[int, ...]:
        if item in self._whole:
            return self._whole[item]
        if item.shape is None:
            raise FeedError(f"the model does not declare the rank of {item.name!r}; give its shape or its data")
        return tuple(self._size(item, axis, size) for axis, size in enumerate(item.shape))


def _table_length(indices: Variable) -> int:
    """That of the shortest table in which they are looked up, or 2."""
    lengths, pending = [], [indices]
    while pending:
        for node in graph_of(indices).readers(variable := pending.pop()):
            table = node.inputs[0]
            if node.op.has(_PASSES_ON) and table is variable:
                pending.extend(node.outputs)
            elif node.op.name in ("take", "gather") and table is not variable and table.shape:
                lengths.append(table.shape[node.attributes["axis"] or 0])
    return min((length for length in lengths if isinstance(length, int) and length), default=2)


def _sample(item: Variable, shape: tuple[int, ...], seed: int) -> Array:
    if math.prod(filter(None, shape)) > _MOST_VALUES:
        raise FeedError(f"no memory can hold {item.name!r} in the shape {shape}")
    random = np.random.default_rng([seed, zlib.crc32(item.name.encode(errors="replace"))])
    kind, name = dtypes.kind(item.dtype), item.name.lower()
    if kind == "T":
        return np.asarray(random.choice(_WORDS, shape), object)
    if "mask" in name:
        data: Array = np.ones(shape)
        if len(shape) == 2 and shape[0] > 1:  # one row is padded
            data[-1, shape[1] - shape[1] // 4 :] = 0
    elif kind in "fc":
        data = random.standard_normal(shape) + (1j * random.standard_normal(shape) if kind == "c" else 0)
    elif not shape or "length" in name:
        data = np.full(shape, kind != "b")
    else:
        is_picture = item.dtype == np.uint8 and len(shape) >= 3
        top = 1 if kind == "b" else min(dtypes.integer_limits(item.dtype)[1], _table_length(item) - 1)
        data = random.integers(0, 255 if is_picture else top, shape, endpoint=True)
    return np.asarray(data).astype(item.dtype)


def sample_feeds(
    graph: Graph,
    sizes: Sizes | None = None,
    *,
    given: Feeds | None = None,
    outputs: Keys | None = None,
    batch: int = 1,
    seed: int = 0,
) -> dict[str, Array]:
    """The feeds that are `given`, and random ones for the other inputs that `outputs` need.

    `sizes` has a number for a named size, or a shape for an input. Others follow from the given feeds, or are `batch`
    for a first axis, 224 for the sides of an image, and else 16. Indices stay within their tables.
    """
    feeds = {graph[key]: data for key, data in (given or {}).items()}
    shapes = Shapes(graph, sizes, {item: converted_feed(item, data) for item, data in feeds.items()}, batch)
    wanted = find_all(graph, outputs)
    needed = set(leaves(nodes_between(feeds, wanted), wanted))
    for item in graph.inputs:
        if item in needed and item not in feeds:
            containers = type_of(item).containers
            if containers and containers[0] == "optional" and item.shape is None:
                feeds[item] = None
            else:
                array = _sample(item, shapes.of(item), seed)
                feeds[item] = [array] if "list" in containers else array
    return {item.name: data for item, data in feeds.items()}
