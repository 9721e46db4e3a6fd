"""Programs with tensor lists. Each gives a graph, its feeds, and the right value of its output `y`."""

import numpy as np

import unfreeze as uf
from tests.support.helpers import normal
from unfreeze import ops


def _with(x, build):
    graph = uf.Graph()
    build(graph.placeholder("x", x.dtype, (None, *x.shape[1:]))).rename("y")
    return graph, {"x": x}


def gradient_of_a_loop():
    def build(x):
        _, power = ops.while_loop(lambda i, p: i < ops.size(x, 0), lambda i, p: (i + 1, p * x), (np.int64(0), x))
        return uf.grad(ops.sum(power), x)

    return *_with(x := normal(3, 2), build), 4 * x**3


def items_that_grow_in_a_loop():
    def build(x):
        def step(i, items):
            return i + 1, ops.list_insert(items, x[:, : i + 1], 0)

        _, items = ops.while_loop(lambda i, _: i < 3, step, (np.int64(1), ops.make_list([x])))
        return ops.list_concatenate(items, 1)

    return *_with(x := normal(2, 4), build), np.hstack([x[:, :3], x[:, :2], x])


def a_list_that_is_read_after_a_write():
    def build(x):
        rows = ops.list_unstack(x)
        changed = ops.cond(ops.sum(x * x) > 0, lambda: ops.list_set(rows, -1, -x[0]), lambda: rows)
        return ops.list_stack(changed) * ops.list_get(rows, 2)

    return *_with(x := normal(3, 2, 2), build), np.stack([x[0], x[1], -x[0]]) * x[2]


def a_stored_list():
    stored = [np.float32([[1, 2]]), np.float32([[3, 4], [5, 6]])]
    graph, feeds = _with(x := normal(3, 2), lambda x: ops.list_concatenate(ops.list_insert(stored, x, 1)))
    return graph, feeds, np.vstack([stored[0], x, stored[1]])


PROGRAMS = [gradient_of_a_loop, items_that_grow_in_a_loop, a_list_that_is_read_after_a_write, a_stored_list]
