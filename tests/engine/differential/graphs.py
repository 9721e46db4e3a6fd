"""Valid random graphs, each with two sets of feeds that differ in their symbolic sizes.

A graph grows by one move at a time, and its values are computed as it grows. So a move sees real shapes, and one that
an op refuses is taken back. A size is a pair here: its value in the first feeds and in the second.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import unfreeze as uf
from tests.engine.differential import moves
from unfreeze import ops
from unfreeze.core import dtypes
from unfreeze.core.variable import map_operands
from unfreeze.core.walk import nodes_between
from unfreeze.engine.reference import evaluate

SMALL_SIZES = (2, 3, 1, 5, 4, 7, 2, 3, 1, 8, 9, 0)
LARGE_SIZES = (16, 17, 15, 24, 31, 32, 33, 49, 64, 67, 97, 130, 259, 515)
"""Around and above the widths of vectors, tiles and blocks."""
LARGEST_INPUT, LARGEST_RESULT = 6_000, 40_000

INTEGERS = ("int32", "int64", "uint8", "int8", "int16", "uint16", "uint32", "uint64")
RARE = ("float16", "bfloat16", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2", "int4", "uint4", "string")
COMMON = (*["float32"] * 20, *["float64"] * 9, *INTEGERS[:3], "bool", "bool")
DTYPES = tuple(map(dtypes.as_dtype, (*COMMON, *INTEGERS, *RARE)))
SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 100.0, -100.0, 1e-40, 1e30)

LAYOUTS = {
    "contiguous": lambda x: x,
    "Fortran": lambda x: np.array(x, order="F"),
    "strided": lambda x: np.stack([x, x], -1)[..., 0],
    "reversed": lambda x: x[::-1].copy()[::-1] if x.ndim else x,
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()) if x.dtype.isbuiltin == 1 else x,
    "misaligned": lambda x: (
        x if x.dtype == object else np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    ),
}


@dataclass
class Case:
    graph: uf.Graph
    feeds: list
    outputs: list
    values: list
    """For each set of feeds, the value of every variable."""
    has_gradients: bool
    smooth: bool
    """False if a gradient is meant to differ from the slope, or the feeds have to stay on a kink."""
    seed: int
    """For what the comparisons draw."""

    @property
    def nodes(self):
        return nodes_between((), self.outputs)

    def __repr__(self):
        shapes = [{name: array.shape for name, array in feeds.items()} for feeds in self.feeds]
        listing = self.graph.extract(self.outputs).summary()
        return f"{listing}\noutputs: {[item.name for item in self.outputs]}\nfeeds: {shapes}"


class Draft:
    """A graph in the making. `below(n)` makes every choice, and 0 is always the plainest."""

    def __init__(self, below):
        self.below, self.seed = below, below(2**32)
        self.data = np.random.default_rng(self.seed)
        self.graph, self.feeds, self.values, self.pool = uf.Graph(), ({}, {}), ({}, {}), []
        self.hostile, self.smooth = self.one_in(4), True

    def pick(self, options):
        return options[self.below(len(options))]

    def one_in(self, count):
        return self.below(count) == count - 1

    def between(self, low, high):
        return low + self.below(high - low + 1)

    def shuffled(self, items):
        items = list(items)
        return [items.pop(self.below(len(items))) for _ in range(len(items))]

    def size(self, large=False):
        first = self.pick(LARGE_SIZES if large else SMALL_SIZES)
        return first, self.pick((*SMALL_SIZES, *LARGE_SIZES[:7])) if self.one_in(2) else first

    def new_shape(self, rank):
        shape = [self.size(self.one_in(3)) for _ in range(rank)]
        while max(math.prod(max(size[side], 1) for size in shape) for side in (0, 1)) > LARGEST_INPUT:
            shape[shape.index(max(shape, key=max))] = (3, 2)
        return shape

    def dtype(self, kinds="biufcT"):
        return self.pick([dtype for dtype in DTYPES if dtypes.kind(dtype) in kinds])

    def array(self, dtype, shape):
        kind, odd = dtypes.kind(dtype), self.data.random(shape) < self.hostile * self.data.choice([0.02, 0.3])
        if kind == "b":
            return np.array(self.data.random(shape) < 0.5)
        if kind == "T":
            return np.array(self.data.choice(["", "a", "Bc", "d e", "ünï"], shape), object)
        if kind in "iu":
            low, high = dtypes.integer_limits(dtype)
            wide = np.uint64 if kind == "u" else np.int64
            edges = self.data.choice(np.array([low, high, low + 1, high - 1, max(low, -1), 0], wide), shape)
            return np.where(odd, edges, self.data.integers(max(low, -7), 8, shape).astype(wide)).astype(dtype)
        values = np.where(odd, self.data.choice(SPECIAL, shape), self.data.standard_normal(shape))
        with np.errstate(all="ignore"):
            return np.array(values + 1j * self.data.standard_normal(shape) if kind == "c" else values).astype(dtype)

    def leaf(self, dtype, shape, stored=True):
        """A new placeholder, constant or parameter with random values."""
        shape = [size if isinstance(size, tuple) else (size, size) for size in shape]
        shapes = [tuple(size[side] for size in shape) for side in (0, 1)]
        moves.require(max(map(math.prod, shapes)) <= LARGEST_RESULT)
        if stored and shapes[0] == shapes[1] and self.one_in(2):
            store = self.graph.parameter if dtypes.is_float(dtype) and self.one_in(2) else self.graph.constant
            return store(self.graph._data.fresh_name("w"), self.array(dtype, shapes[0]))
        return self.fed(*(self.array(dtype, sizes) for sizes in shapes))

    def fed(self, first, second):
        declared = [
            a if a == b and not self.one_in(5) else None if self.one_in(4) else f"n{a}_{b}"
            for a, b in zip(first.shape, second.shape, strict=True)
        ]
        variable = self.graph.placeholder(self.graph._data.fresh_name("x"), first.dtype, declared)
        layout = self.pick(list(LAYOUTS.values()))
        for feeds, values, array in zip(self.feeds, self.values, (first, second), strict=True):
            feeds[variable.name], values[variable] = layout(array), array
        return variable

    def arrays(self, variable):
        """Its two values."""
        for values in self.values:
            for node in nodes_between(values, [variable]):
                operands = map_operands(lambda item, values=values: self._value(item, values), node.operands)
                values.update(zip(node.outputs, evaluate(node, operands), strict=True))
        return [self._value(variable, values) for values in self.values]

    def _value(self, variable, values):
        if variable is self.graph._data.run_counter:  # fed, so that every run draws the same random numbers
            values[variable] = np.array(3)
            self.feeds[values is self.values[1]][variable.name] = values[variable]
        return values.setdefault(variable, variable._array)

    def shape(self, variable):
        first, second = self.arrays(variable)
        moves.require(first.ndim == second.ndim)
        return list(zip(first.shape, second.shape, strict=True))

    def operand(self, kinds, rank=0):
        """Mostly a recent result, so that chains form. It is cast or given more axes if need be."""
        recent = [self.pool[-1]] * 3 + self.pool[::-1]
        x = self.pick([item for item in recent if dtypes.kind(item.dtype) in kinds] or recent)
        x = self.as_dtype(x, x.dtype if dtypes.kind(x.dtype) in kinds else self.dtype(kinds))
        while len(self.shape(x)) < rank:
            x = x[..., None] * self.leaf(x.dtype, [self.size()]) if "f" in kinds and x.dtype.kind == "f" else x[None]
        return x

    def as_dtype(self, x, dtype):
        if x.dtype == dtype:
            return x
        if x.dtype == object or dtype.kind == "O":
            return self.leaf(dtype, self.shape(x))
        return ops.cast(ops.real(x) if x.dtype.kind == "c" and dtype.kind != "c" else x, dtype)

    def partner(self, x, dtype=None):
        """Something that broadcasts with `x`: an earlier result, or a new leaf."""
        shape, dtype = self.shape(x), dtype or x.dtype

        def fits(other):
            pairs = zip(shape[::-1], self.shape(other)[::-1], strict=False)
            return all(a == b or 1 in (a, b) for pair in pairs for a, b in zip(*pair, strict=True))

        if (others := list(filter(fits, self.pool))) and not self.one_in(2):
            return self.as_dtype(self.pick(others), dtype)
        stretched = [self.pick([size, size, size, (1, 1), (size[0], 1), (1, size[1])]) for size in shape]
        return self.leaf(dtype, stretched[self.pick([0, 0, *range(len(shape) + 1)]) :])

    def attempt(self, move):
        """Returns the results of the move, or none if it does not fit."""
        try:
            results = move(self)
            results = list(results) if isinstance(results, tuple | list) else [results]
            for result in results:
                moves.require(len(self.shape(result)) <= 6)
                moves.require(max(array.size for array in self.arrays(result)) <= LARGEST_RESULT)
        except (moves.MisfitError, uf.OpError):
            return []
        self.pool += results
        return results

    def gradients(self, outputs):
        floats = [item for item in outputs if dtypes.is_float(item.dtype)]
        read = dict.fromkeys(item for node in nodes_between((), floats) for item in node.inputs)
        wrt = [item for item in read if item.kind in ("placeholder", "parameter") and dtypes.is_float(item.dtype)]
        moves.require(wrt)
        try:
            return uf.grad(floats, wrt[:2], [self.leaf(item.dtype, self.shape(item), False) for item in floats])
        except uf.GradientError:
            raise moves.MisfitError from None


def generate(below, chosen=()):
    """A case. It begins with the `chosen` moves, if they fit."""
    draft = Draft(below)
    draft.pool.append(draft.leaf(draft.dtype(), draft.new_shape(draft.pick([2, 3, 1, 2, 3, 4, 0])), stored=False))
    for move in chosen or [draft.pick(moves.WEIGHTED) for _ in range(draft.between(2, 7))]:
        draft.attempt(move)
    read = {item for node in nodes_between((), draft.pool) for item in node.inputs}
    outputs = [item for item in draft.pool if item not in read or draft.one_in(8)]
    gradients = draft.attempt(lambda draft: draft.gradients(outputs)) if draft.one_in(4) else []
    outputs = list(dict.fromkeys([*outputs, *gradients]))
    return Case(draft.graph, list(draft.feeds), outputs, list(draft.values), bool(gradients), draft.smooth, draft.seed)


def from_seed(seed, chosen=()):
    return generate(random.Random(seed).randrange, chosen)


@st.composite
def cases(draw):
    """Hypothesis makes each choice, and so can shrink a failing graph.

    It draws bits, as it would mix constants of whatever modules are loaded into integers, and runs would not repeat.
    """

    def below(count):
        return sum(draw(st.booleans()) << place for place in range(count.bit_length() + 1)) % count

    return generate(below)
