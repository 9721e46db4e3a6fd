"""Puts a sample's op into a graph."""

import itertools

import numpy as np

import unfreeze as uf


def map_arrays(function, args):
    def visit(item):
        if isinstance(item, list):
            return [visit(entry) for entry in item]
        return function(item) if isinstance(item, np.ndarray) else item

    return [visit(item) for item in args]


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def is_float(item):
    return item.dtype.kind == "f" or item.dtype.name == "bfloat16"


def build(sample, sizes, widen=False):
    """The graph, its feeds and its outputs. `sizes` is "static", "symbolic" or "unknown rank"."""
    graph, feeds, numbers = uf.Graph(), {}, itertools.count()

    def placeholder(array):
        name = f"x{next(numbers)}"
        feeds[name] = array.astype(np.float64) if widen and is_float(array) else array
        shape = {"static": array.shape, "symbolic": [f"{name}_{axis}" for axis in range(array.ndim)]}.get(sizes)
        return graph.placeholder(name, feeds[name].dtype, shape)

    args = map_arrays(placeholder, sample.args)
    kwargs = dict(zip(sample.kwargs, map_arrays(placeholder, sample.kwargs.values()), strict=True))
    return graph, feeds, as_tuple(sample.op(*args, **kwargs))
