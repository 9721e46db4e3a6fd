"""Branches, loops and lists. Each sample is a small program that ends in tensors, filed under one op."""

import numpy as np

from tests.ops.samples import f32, floats, sample
from unfreeze import ops
from unfreeze.autodiff.control_flow import pull_back_node
from unfreeze.core.body import close, trace_body
from unfreeze.core.types import TensorType
from unfreeze.ops.control import lists as _lists


def program(name, function, expected, *args):
    function.__name__ = name
    sample(function, expected, *args)


def branch(flag, x, w):
    return ops.cond(flag, lambda: (ops.tanh(x * w), -x), lambda: (x + 1, w * w * x))


x, w = floats(2, 3), floats(3)
program("cond", branch, (np.tanh(x * w), -x), np.array(True), x, w)
program("cond", branch, (x + 1, w * w * x), np.array(False), x, w)
program("call", lambda x, w: ops.call(lambda y: ops.tanh(y * w), x), np.tanh(x * w), x, w)


def recurrence(state, rows, w, reverse=False):
    return ops.scan(lambda h, row: (ops.tanh(h @ w + row), h * row), state, rows, reverse=reverse)


def recurrence_judge(state, rows, w, reverse=False):
    outputs = np.zeros_like(rows)
    for t in range(len(rows))[:: -1 if reverse else 1]:
        state, outputs[t] = np.tanh(state @ w + rows[t]), state * rows[t]
    return state, outputs


program("scan", recurrence, recurrence_judge, floats(2, 3), floats(4, 2, 3), floats(3, 3))
program("scan", recurrence, recurrence_judge, floats(2, 3), floats(3, 2, 3), floats(3, 3), True)
program("scan", recurrence, recurrence_judge, floats(2, 3), floats(0, 2, 3), floats(3, 3))


def doubling(x, w, count):
    return ops.while_loop(lambda i, y: i < count, lambda i, y: (i + 1, ops.concatenate([ops.tanh(y * w), y])), (0, x))[
        1
    ]


once = np.concatenate([np.tanh(x * w), x])
program("while_loop", doubling, np.concatenate([np.tanh(once * w), once]), x, w, np.array(2))
program("while_loop", doubling, x, x, w, np.array(0))


def nested(rows, w):
    def step(total, row):
        power = ops.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * row), (0, w))[1]
        return ops.cond(row[0] > 0, lambda: total + power, lambda: total * power), None

    return ops.scan(step, w, rows)[0]


rows = f32([[0.5, 2, -1], [-1.5, 0.3, 2]])
program("scan", nested, (w + w * rows[0] ** 2) * w * rows[1] ** 2, rows, w)


def collected(rows, w):
    def step(i, items):
        return i + 1, ops.list_set(items, i, ops.take(rows, i) * w)

    return ops.list_stack(ops.while_loop(lambda i, _: i < ops.size(rows, 0), step, (0, ops.empty_list(w)))[1])


program("list_set", collected, rows * w, rows, w)
(square,), _ = close(trace_body(lambda graph, y: [y * y], [TensorType(np.dtype("f4"), None)]))
program(
    "pull_back",
    lambda x, g: pull_back_node([x, g], body=square, of=[0], wrt=[0]),
    lambda x, g: 2 * x * g,
    x,
    floats(2, 3),
)

a, b, c = floats(2), floats(3), floats(1)
joined = ops.list_concatenate
program("make_list", lambda a, b: joined(ops.make_list([b, a, b])), np.hstack([b, a, b]), a, b)
program("list_concatenate", lambda items: joined(items, -1), np.hstack([a, b]), [a, b])
program("list_length", lambda items: ops.list_length(items), np.int64(2), [a, b])
program("list_sizes", lambda items: _lists.list_sizes(items), np.int64([2, 3]), [a, b])
program(
    "list_take", lambda items, i: joined(ops.list_take(items, i)), np.hstack([b, a, b]), [a, b], np.array([1, 0, -1])
)
program("list_put", lambda old, new: joined(ops.list_put(old, [2, -2], new)), np.hstack([a, b, c]), [b, b], [c, a])
program("list_put", lambda old, new: joined(ops.list_put(old, [0, 0], new, add=True)), 3 * a, [a], [a, a])
program("list_get", lambda items, i: ops.list_get(items, i), b, [a, b, c], np.array(-2))
program("empty_list", lambda a: ops.list_length(ops.empty_list(a, 3)), np.int64(3), a)
program("sole_item", lambda a: _lists.sole_item([a]), a, a)
program("list_insert", lambda items, c: joined(ops.list_insert(items, c, -1)), np.hstack([a, c, b]), [a, b], c)
program("list_erase", lambda items: joined(ops.list_erase(items, 1)), np.hstack([a, c]), [a, b, c])
program("list_stack", lambda a: ops.list_stack(ops.list_put([a], [2], [a]), a), np.stack([a, 0 * a, a]), a)
program("list_unstack", lambda x: ops.list_get(ops.list_unstack(x), 1), x[1], x)
program("list_split", lambda x: ops.list_get(ops.list_split(x, (1, 2), 1), 1), x[:, 1:], x)
program(
    "list_fill", lambda a: joined(_lists.list_fill(ops.list_put([a], [2], [a]), [a] * 3)), np.hstack([a, 0 * a, a]), a
)
program("make_optional", lambda a: ops.optional_value(ops.make_optional(a)), a, a)
program("optional_value", lambda a: ops.optional_value(ops.make_optional(a * a)), a * a, a)
program(
    "relabel", lambda a: ops.optional_value(ops.make_optional(a)) * ops.optional_value(ops.make_optional(a)), a * a, a
)
program("optional_has_value", lambda a: ops.optional_has_value(ops.make_optional(a)), np.True_, a)
